"""A client for the completions of an OpenAI-compatible server, such as vLLM's, SGLang's or llama.cpp's."""

import math
import os
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx

from mlaquant.eval.store.logits_file import TOP_TOKENS
from mlaquant.utils.errors import InputError
from mlaquant.utils.retry import TransientError, retry

KEY_VARIABLE = "MLAQUANT_API_KEY"
"""Not OPENAI_API_KEY, which would hand a key for another service to whatever server is named."""
RETRY_SECONDS = (1.0, 4.0)
_TIMEOUT = httpx.Timeout(300, connect=10)
_TOKEN_ID = re.compile(r"token_id:(\d+)")
_SETTINGS = {
    "temperature": 0,
    "repetition_penalty": 1.0,  # or the model's generation_config.json sets one
    "ignore_eos": True,
    "logprobs": TOP_TOKENS,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}


@dataclass(frozen=True)
class ServedToken:
    """One step of a completion. A token is its id where the server gives that, and otherwise its text."""

    token: int | str
    probabilities: dict[int | str, float]


class Server:
    def __init__(self, url: str, model: str | None) -> None:
        """Ask what it serves, and for one token, so that a server that will not do is refused before any work."""
        address = _address(url)
        self.url, self._key = str(address), os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no HTTP header can. Set it again.")
        self._proxied = address.host not in ("localhost", "127.0.0.1", "::1")
        self._tls = httpx.create_ssl_context()
        self.model, self._context = self._choose(model)
        self.complete([1], 1)

    def require_context(self, tokens: int) -> None:
        if isinstance(self._context, int) and tokens > self._context:
            raise InputError(
                f"The longest prompt and its answer take {tokens} tokens, past the context of {self._context} at "
                f"{self.url} ('max_model_len'). Serve a longer one, or measure with a lower --seq-len."
            )

    def complete(self, prompt: list[int], count: int) -> list[ServedToken]:
        """Ask for a greedy completion. The steps end before any that the server does not report."""
        sent = prompt if any(prompt) else [prompt]  # SGLang takes zeros for an empty prompt, unless in a batch
        reply = self._request("completions", {"model": self.model, "prompt": sent, "max_tokens": count} | _SETTINGS)
        try:
            steps = _steps_of_llama_cpp(reply["choices"][0]) if "timings" in reply else _steps(reply["choices"][0])
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise self.no_logprobs() from error
        if not all(step.probabilities for step in steps):
            raise self.no_logprobs()
        return steps[:count]

    def no_logprobs(self) -> InputError:
        return InputError(
            f"{self.url}/completions gives no 'logprobs' with 'tokens' and 'top_logprobs' for each step. "
            "The comparison needs them; speculative decoding turns them off in some servers."
        )

    def _choose(self, wanted: str | None) -> tuple[str, Any]:
        reply = self._request("models", None)
        try:
            contexts = {str(card["id"]): card.get("max_model_len") for card in reply["data"]}
        except (LookupError, TypeError) as error:
            raise InputError(f"{self.url}/models gives no list of models. Check the address.") from error
        if wanted is None and len(contexts) == 1:
            (wanted,) = contexts
        if wanted is None or wanted not in contexts:
            listed = self._quoted(", ".join(contexts)) or "no model"
            raise InputError(f"{self.url} serves {listed}. Name one that it serves with --endpoint-model.")
        return wanted, contexts[wanted]

    def _request(self, path: str, body: dict[str, Any] | None) -> Any:
        return retry(partial(self._request_once, f"{self.url}/{path}", body), RETRY_SECONDS)

    def _request_once(self, url: str, body: dict[str, Any] | None) -> Any:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            with httpx.Client(timeout=_TIMEOUT, trust_env=self._proxied, verify=self._tls) as client:
                response = client.request("POST" if body else "GET", url, json=body, headers=headers)
        except httpx.RequestError as error:
            failure = self._quoted(f"{type(error).__name__}: {error}")
        else:
            failure = f"HTTP {response.status_code}: {self._quoted(response.text)}"
            if not response.is_server_error and response.status_code not in (408, 429):
                return self._content(response, url, failure)
        raise TransientError(f"{url} failed ({failure})", "Check the server, and run the same command again.")

    def _content(self, response: httpx.Response, url: str, failure: str) -> Any:
        if response.status_code in (401, 403):
            problem = f"refuses the key in {KEY_VARIABLE}" if self._key else f"needs a key; set {KEY_VARIABLE}"
            raise InputError(f"{url} {problem} (HTTP {response.status_code}).")
        if response.is_redirect:
            raise InputError(f"{url} redirects, which is not followed. Give the final address as --endpoint.")
        if not response.is_success:
            raise InputError(f"{url} refuses the request ({failure}).")
        try:
            return response.json()
        except (ValueError, RecursionError) as error:
            raise InputError(f"{url} does not answer in JSON. Give an OpenAI-compatible server's address.") from error

    def _quoted(self, text: str) -> str:
        """A server's words, fit for a message. It may echo the key."""
        text = text.replace(self._key, "[key]") if self._key else text
        return "".join(filter(str.isprintable, " ".join(text.split())))[:300]


def _address(url: str) -> httpx.URL:
    """The API's root. The messages do not quote the address, in case it holds a secret."""
    try:
        address = httpx.URL(url.strip())
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host or not 0 <= (address.port or 0) < 2**16:
        raise InputError("--endpoint must be an address such as http://localhost:8000.")
    if address.userinfo or address.query or address.fragment:
        raise InputError(f"--endpoint takes no password or query. Put a key in {KEY_VARIABLE}.")
    return address.copy_with(path=re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", address.path) + "/v1")


def _steps(choice: dict[str, Any]) -> list[ServedToken]:
    tokens = choice.get("token_ids") or [_token(name) for name in choice["logprobs"]["tokens"]]
    return [
        ServedToken(token, {_token(name): _probability(value) for name, value in top.items()})
        for token, top in zip(tokens, choice["logprobs"]["top_logprobs"], strict=True)
    ]


def _steps_of_llama_cpp(choice: dict[str, Any]) -> list[ServedToken]:
    """It leaves out a token that ends inside a character, and puts its bytes before those of the next one."""
    steps = []
    for step in (choice["logprobs"] or {"content": []})["content"]:
        if any(x["id"] == step["id"] and x["bytes"] != step["bytes"] for x in step["top_logprobs"]):
            break
        steps.append(ServedToken(step["id"], {x["id"]: _probability(x["logprob"]) for x in step["top_logprobs"]}))
    return steps


def _token(name: str) -> int | str:
    return int(found[1]) if (found := _TOKEN_ID.fullmatch(name)) else name


def _probability(logprob: float | None) -> float:
    """The probability, or 0 for a kernel's NaN, which arrives as NaN or as null."""
    return 0.0 if logprob is None or math.isnan(logprob) else math.exp(min(logprob, 0))
