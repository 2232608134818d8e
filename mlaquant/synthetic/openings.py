"""The tokens that a model's own samples start from: chats in its template, documents, and random tokens."""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.data.tokenizer import detokenize, end_tokens, load_tokenizer
from mlaquant.models import EMBEDDING
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import log

_WRITTEN = Path(__file__).with_name("openings.yaml")
_KINDS = {
    # Held out, has a chat template. Random tokens reach what nobody thought to write down.
    # Replies are long and alike, so they get fewer openings than the prose and code that prompts hold.
    (False, True): {"questions": 8, "tools": 1, "documents": 11, "code": 7, "random": 5},
    (False, False): {"documents": 1, "code": 1, "random": 6},
    (True, True): {"questions": 1},
    (True, False): {"documents": 1},
}
_WORD_DRAWS = 2048
_FIXED_DATE = "{% macro strftime_now(format) %}2025-01-01{% endmacro %}\n"
"""Some templates print the date, and the text must not depend on the day."""


class Openings:
    """A seeded supply of openings. Held-out ones come from other lines and another stream of random numbers."""

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool, seed: int, held_out: bool = False) -> None:
        """Calibration does without a tokenizer that cannot be loaded: it then has only random tokens to start from."""
        part = "held_out" if held_out else "calibration"
        self.random = random.Random(f"{part} {seed}")
        self._lists: dict[str, list[Any]] = yaml.safe_load(_WRITTEN.read_bytes())[part]
        self._decks: dict[str, Iterator[Any]] = {}
        self._tokenizer: Any = None
        try:
            self._tokenizer = load_tokenizer(checkpoint, trust_remote_code)
        except InputError as error:
            if held_out:
                raise
            log.warning("The model's own text starts from random tokens alone, and holds no chats. %s", error)
        rows = checkpoint.weights[f"{EMBEDDING}.weight"].shape[0]
        self.vocabulary = min(rows, len(self._tokenizer)) if self._tokenizer else rows
        """An embedding is often padded past the last token."""
        self.ends = sorted(x for x in end_tokens(checkpoint, self._tokenizer) if 0 <= x < self.vocabulary)
        self._lists["kinds"] = ["random"]
        self._start: list[int] = []
        if self._tokenizer:
            self._start = self._leading_tokens()
            shares = _KINDS[held_out, self._has_chats(checkpoint.location.name)]
            self._lists["kinds"] = [kind for kind, count in shares.items() for _ in range(count)]
            self._lists["word"] = self._words() or self._lists["topic"]

    def take(self, count: int, longest: int) -> list[list[int]]:
        """The next openings. One that is too long keeps its end, which is what asks for a reply."""
        drawn = ([token for token in self._opening() if token < self.vocabulary] for _ in range(count))
        return [tokens[-longest:] or self._random_tokens(1) for tokens in drawn]

    def _opening(self) -> list[int]:
        kind = self._draw("kinds")
        if kind == "random":
            return self._start + self._random_tokens(self.random.randint(1, 3))
        if kind in ("documents", "code"):
            return self._start + self._encode(self._filled(self._draw(kind)))
        tools = None
        if kind == "tools":
            name, arguments, question = self._draw(kind)
            tools = [_tool(name, arguments)]
        else:
            question = self._draw(kind)
        user = [{"role": "user", "content": self._filled(question)}]
        # Without a system prompt many templates put in a long one of their own, which must not fill the text.
        has_system = "systems" in self._lists and self.random.random() < 2 / 3
        system = [{"role": "system", "content": self._filled(self._draw("systems"))}] if has_system else []
        thinking = self.random.random() < 1 / 2
        for chat, offered in ((system + user, tools), (user, tools), (user, None)):
            with suppress(Exception):  # a template can raise anything
                return self._chat(chat, offered, thinking)
        return self._start + self._encode(user[0]["content"])

    def _chat(self, chat: list[dict[str, str]], tools: list[dict[str, Any]] | None, thinking: bool) -> list[int]:
        encoded = self._tokenizer.apply_chat_template(
            chat,
            tools=tools,
            chat_template=_FIXED_DATE + self._tokenizer.get_chat_template(tools=tools),
            add_generation_prompt=True,
            tokenizer_kwargs={"verbose": False},
            enable_thinking=thinking,
            thinking=thinking,
        )
        return list(encoded["input_ids"])

    def _has_chats(self, name: str) -> bool:
        if not self._tokenizer.chat_template:
            return False
        try:
            return bool(self._chat([{"role": "user", "content": "Hello"}], None, False))
        except Exception as error:
            log.warning("The chat template of %s fails, so the model's own text holds no chats: %s", name, error)
            return False

    def _draw(self, name: str) -> Any:
        """Draw from a list, with no repeat until all of it is used."""
        if (item := next(self._decks.get(name, iter(())), None)) is not None:
            return item
        self._decks[name] = iter(self.random.sample(self._lists[name], len(self._lists[name])))
        return next(self._decks[name])

    def _filled(self, text: str) -> str:
        def value(slot: re.Match[str]) -> str:
            return str(self.random.randint(10, 99) if slot[1] == "number" else self._draw(slot[1]))

        return re.sub(r"\$([a-z]+)", value, text)

    def _random_tokens(self, count: int) -> list[int]:
        return [self.random.randrange(self.vocabulary) for _ in range(count)]

    def _words(self) -> list[str]:
        pieces = (detokenize(self._tokenizer, [token]) for token in self._random_tokens(_WORD_DRAWS))
        return [word for word in map(str.strip, pieces) if word.isalpha() and len(word.encode()) > 4]

    def _leading_tokens(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        plain, whole = self._encode("a"), self._tokenizer("a")["input_ids"]
        return list(whole[: whole.index(plain[0])]) if plain and plain[0] in whole else []

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _tool(name: str, arguments: Sequence[str]) -> dict[str, Any]:
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    function = {"name": name, "description": name.replace("_", " ").capitalize(), "parameters": parameters}
    return {"type": "function", "function": function}
