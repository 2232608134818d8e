"""An OpenAI-compatible server on loopback that runs a transformers model."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import torch
from transformers import PreTrainedTokenizerFast


@contextmanager
def serving(model, tokenizer_folder):
    """It answers as vLLM does; with `no_ids` "top" or "all", as newer and older SGLang do; or as llama.cpp does.

    It refuses what any of them refuses. llama.cpp takes the tokens in `fragments` for the start of a character.
    """
    tokenizer, lock = PreTrainedTokenizerFast.from_pretrained(tokenizer_folder), threading.Lock()
    state = SimpleNamespace(model=model, cards=[{"id": "toy", "max_model_len": 512}], no_ids=None, key=None)
    state.spoil, state.refusals, state.edit = lambda prompt, step, logits: logits, [], lambda choice: choice
    state.llama_cpp, state.fragments = False, set()

    def refusal(request):
        prompt = request["prompt"]
        if not any(prompt):
            return "Prompt cannot be empty"
        ids = request["prompt"] = prompt[0] if isinstance(prompt[0], list) else prompt
        if max(ids) >= state.model.config.vocab_size:
            return "Token id is out of vocabulary"
        if len(ids) + request["max_tokens"] > 512 or request["max_tokens"] < 1 or request["logprobs"] > 20:
            return "Out of range"
        return None

    def as_llama_cpp(tokens, tops):
        content, pending = [], []
        for token, top in zip(tokens, tops, strict=True):
            pending.append(token)
            if token not in state.fragments:
                listed = [{"id": x, "bytes": [x], "logprob": value} for x, value in top.items()]
                content.append({"id": token, "bytes": pending, "logprob": top[token], "top_logprobs": listed})
                pending = []
        return {"choices": [{"logprobs": {"content": content} if content else None}], "timings": {}}

    def complete(request):
        assert request["temperature"] == 0 and request["ignore_eos"]
        assert request["model"] in [card["id"] for card in state.cards]
        by_id = request["return_tokens_as_token_ids"] and not state.no_ids
        name, tokens, tops = "token_id:{}".format if by_id else tokenizer.decode, [], []
        for step in range(request["max_tokens"]):
            logits = state.model(torch.tensor([request["prompt"] + tokens]), use_cache=False).logits[0, -1]
            top = state.spoil(request["prompt"], step, logits).log_softmax(-1).topk(request["logprobs"])
            tokens.append(int(top.indices[0]))
            tops.append(dict(zip(top.indices.flip(0).tolist(), top.values.flip(0).tolist(), strict=True)))
        if state.llama_cpp:
            return as_llama_cpp(tokens, tops)
        tops = [{name(token): value for token, value in top.items()} for top in tops]
        choice = {"logprobs": {"tokens": list(map(name, tokens)), "top_logprobs": tops}}
        return {"choices": [state.edit(choice | {"token_ids": None if state.no_ids == "all" else tokens})]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers["Authorization"] != (state.key and f"Bearer {state.key}"):
                self.reply(401, {"error": self.headers["Authorization"]})
            elif state.refusals:
                self.reply(state.refusals.pop(), {"error": f"no, {self.headers['Authorization']}"})
            elif (self.command, self.path) == ("GET", "/v1/models"):
                self.reply(200, {"object": "list", "data": state.cards})
            elif (self.command, self.path) == ("POST", "/v1/completions"):
                if message := refusal(request := json.loads(body)):
                    return self.reply(400, {"message": message})
                with lock:
                    self.reply(200, complete(request))
            else:
                self.reply(404, {"detail": "Not Found"})

        do_POST = do_GET

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("Location", "/v1/models")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        yield state
        server.shutdown()
