"""A checkpoint's tokenizer, and the tokens that it makes of text files and records."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from mlaquant.checkpoint.files import read_json
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.resaved import as_plain_utf8
from mlaquant.errors import InputError
from mlaquant.parsing import open_text
from mlaquant.stream.config import build_config
from mlaquant.stream.records import Chat, Record

# Cutting a text changes only its last few tokens, so a start this much longer than needed reads as the whole.
_SPARE_TOKENS = 1024


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    folder, name = checkpoint.location.folder, checkpoint.location.name
    config = build_config(checkpoint)
    settings = folder / "tokenizer_config.json"
    own_code = settings.is_file() and "auto_map" in read_json(settings)
    if own_code and not trust_remote_code:
        raise InputError(
            f"The tokenizer of {name} is Python code in the checkpoint ('auto_map' in {settings.name}). "
            "Read it, then pass --trust-remote-code to run it."
        )
    absent = InputError(f"{name} has no tokenizer. Copy the model's tokenizer.json and {settings.name} there.")
    try:
        with as_plain_utf8(folder) as plain:
            tokenizer = AutoTokenizer.from_pretrained(plain, config=config, trust_remote_code=trust_remote_code)
            tokenizer("a", verbose=False)  # some settings of the wrong type fail only in use
    except Exception as error:  # tokenizers raises plain Exceptions
        if not any(folder.glob("tokenizer*")):  # transformers would advise installing other libraries
            raise absent from error
        raise InputError(
            f"The tokenizer of {name} does not load; check tokenizer.json and {settings.name}. {error}"
        ) from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes up an empty one
        raise absent
    return tokenizer


def end_tokens(checkpoint: Checkpoint, tokenizer: Any) -> set[int]:
    """The tokens that end an answer, by the tokenizer or either config."""
    path = checkpoint.location.folder / "generation_config.json"
    configs = [checkpoint.config, checkpoint.text_config, read_json(path) if path.is_file() else {}]
    listed = [tokenizer.eos_token_id, *(config.get("eos_token_id") for config in configs)]
    return {token for x in listed for token in (x if isinstance(x, list) else [x]) if isinstance(token, int)}


def chat_tokens(tokenizer: Any, model: str, chat: Chat, place: str, **options: bool) -> list[int]:
    if not tokenizer.chat_template:
        raise InputError(
            f"{place} is a chat, but {model} has no chat template. "
            "Copy the model's chat_template.jinja there, or give plain text."
        )
    try:
        return list(tokenizer.apply_chat_template(chat, tokenizer_kwargs={"verbose": False}, **options)["input_ids"])
    except Exception as error:  # a template can raise anything
        raise InputError(f"The chat template of {model} fails on {place}: {error}") from error


class Encoder:
    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
        self._model, self._tokenizer = checkpoint.location.name, load_tokenizer(checkpoint, trust_remote_code)
        end = self._tokenizer.eos_token_id
        end = checkpoint.text_config.get("eos_token_id") if end is None else end
        self._end: list[int] = [end] if isinstance(end, int) else list(end or [])[:1]

    def first_tokens(self, path: Path, count: int) -> list[int]:
        """The start of a text file, without special tokens."""
        text, step = "", 5 * (count + _SPARE_TOKENS)
        with open_text(path) as file:
            while True:
                more = file.read(step)
                text += more
                tokens: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
                if len(more) < step or len(tokens) >= count + _SPARE_TOKENS:
                    return tokens[:count]
                step *= 2

    def record(self, record: Record) -> list[int]:
        """A whole record, with the special tokens that set it apart from the next."""
        if not isinstance(record.content, str):
            return chat_tokens(self._tokenizer, self._model, record.content, record.place)
        tokens: list[int] = self._tokenizer(record.content, verbose=False)["input_ids"]
        if tokens[:2] == [self._tokenizer.bos_token_id] * 2:  # a chat that was saved with its template applied
            del tokens[0]
        return tokens if tokens[-1:] == self._end else tokens + self._end
