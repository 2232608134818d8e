"""The tokens of text files and records. No more of one is tokenized than is needed."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.data.cells import require_whole_characters
from mlaquant.data.chats import Chat
from mlaquant.data.columns import Warn
from mlaquant.data.records import Record
from mlaquant.data.tokenizer import chat_template_errors, load_tokenizer
from mlaquant.layerwise.config import build_config
from mlaquant.utils.errors import InputError
from mlaquant.utils.parsing import open_text

# Cutting a text changes only its last few tokens, so a start this much longer than needed reads as the whole.
_SPARE_TOKENS = 1024
_PIECE, _AROUND_CUT, _WORD_END = 2**15, 256, re.compile(r"\w(?= \w)")
_MARK = "7391{}1937"
_ARGUMENTS = {"key": "value"}


class Encoder:
    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool, warn: Warn) -> None:
        self._model, self._tokenizer = checkpoint.location.name, load_tokenizer(checkpoint, trust_remote_code)
        self._vocabulary, self.warn = build_config(checkpoint).vocab_size, warn
        end = self._tokenizer.eos_token_id
        end = checkpoint.text_config.get("eos_token_id") if end is None else end
        self._eos: list[int] = [end] if isinstance(end, int) else list(end or [])[:1]

    def first_tokens(self, path: Path, count: int) -> list[int]:
        """The start of a text file, without special tokens."""
        with open_text(path) as file:
            return self._prefix_tokens(lambda text, size: text + file.read(size - len(text)), count, special=False)[
                :count
            ]

    def record(self, record: Record, count: int) -> list[int]:
        """Up to `count` tokens of a record, with the special tokens that set it apart from the next."""
        if record.ids:
            return self._stored_ids(record)[:count]
        if not isinstance(content := record.content, str):
            return self._chat(record, content, count)[:count]
        tokens = self._prefix_tokens(lambda _, size: content[:size], count, special=True)
        if tokens[:2] == [self._tokenizer.bos_token_id] * 2:  # a chat that was saved with its template applied
            del tokens[0]
        return (tokens if tokens[-1:] == self._eos else tokens + self._eos)[:count]

    def _prefix_tokens(self, extended: Callable[[str, int], str], count: int, special: bool) -> list[int]:
        """Tokenize ever longer starts of a text, until its first `count` tokens are sure or it ends.

        `extended(start, size)` gives the text's first `size` characters, from a shorter start.
        """
        text, size = "", 5 * (count + _SPARE_TOKENS)
        while True:
            text = extended(text, size)
            tokens = self._tokens([text], special)[0] if special else self._plain_tokens(text)
            if len(text) < size or len(tokens) >= count + _SPARE_TOKENS:
                return tokens
            size *= 2

    def _plain_tokens(self, text: str) -> list[int]:
        """Tokenize pieces of a long text on all cores, if no cut changes the tokens around it."""
        found = (_WORD_END.search(text, start, start + _PIECE // 2) for start in range(_PIECE, len(text), _PIECE))
        cuts = [match.end() for match in found if match]
        for left, right in ((text[cut - _AROUND_CUT : cut], text[cut : cut + _AROUND_CUT]) for cut in cuts):
            before, after, both = self._tokens([left, right, left + right])
            if before + after != both:
                return self._tokens([text])[0]
        pieces = self._tokens([text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])])
        return [token for piece in pieces for token in piece]

    def _tokens(self, texts: list[str], special: bool = False) -> list[list[int]]:
        ids: list[list[int]] = self._tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"]
        return ids

    def _stored_ids(self, record: Record) -> list[int]:
        """A record's own token ids, checked and without padding."""
        ids, tokenizer = record.ids, self._tokenizer
        if (wrong := next((x for x in ids if not 0 <= x < self._vocabulary), None)) is not None:
            raise InputError(
                f"{record.place} has the token id {wrong}, but those of {self._model} run from 0 to "
                f"{self._vocabulary - 1}. Give the text, or the 'input_ids' that this model's tokenizer makes of it."
            )
        if not record.may_be_padded:
            return ids

        def padding(end: Iterable[int], own: list[int]) -> int:
            """The run of one special token at an end, less one if a text starts or ends with that token."""
            token, run = next((x, len(list(same))) for x, same in groupby(end))
            is_padding = token == tokenizer.pad_token_id or (run > 1 and token in tokenizer.all_special_ids + own)
            return run - (token in own) if is_padding else 0

        return ids[padding(ids, [tokenizer.bos_token_id]) : len(ids) - padding(reversed(ids), self._eos)]

    def _chat(self, record: Record, chat: Chat, count: int) -> list[int]:
        marked, parts = _marked(chat)
        if any("tool_calls" in message for message in chat) and not self._takes_objects(record, marked):
            chat, marked = _with_json_arguments(chat), _with_json_arguments(marked)
        text = self._apply(record, chat)
        require_whole_characters(text, record.place)
        self._require_parts(record, marked, parts)
        if getattr(self._tokenizer, "sanitize_control_tokens", False):  # the rendered text would not show which
            return list(self._apply(record, chat, tokenize=True)["input_ids"])
        return self._prefix_tokens(lambda _, size: text[:size], count, special=False)

    def _takes_objects(self, record: Record, marked: Chat) -> bool:
        """Whether the template takes a call's arguments as an object, as GLM's does. DeepSeek's needs a string."""
        with suppress(InputError):
            return repr(_ARGUMENTS) not in self._apply(record, marked)
        return False

    def _require_parts(self, record: Record, marked: Chat, parts: list[tuple[str, int]]) -> None:
        """Refuse a chat whose turns the template skips. Some leave out tools or reasoning by design: that warns."""
        text = self._apply(record, marked)
        shown = {int(index) for index in re.findall(_MARK.format(r"(\d+?)x"), text)}
        lost = [part for index, part in enumerate(parts) if index not in shown]
        if record.tools and text == self._apply(Record(record.place), marked):
            lost.append(("the list of tools", 0))
        for part, number in lost:
            if number:
                raise InputError(
                    f"The chat template of {self._model} leaves out {part} of {record.place}. "
                    "Give the model a template that knows it, or rewrite or remove such turns."
                )
            self.warn(f"The chat template of {self._model} has no place for {part}, which the data has")

    def _apply(self, record: Record, chat: Chat, tokenize: bool = False) -> Any:
        options = {"tools": record.tools or None, "tokenize": tokenize, "add_generation_prompt": False}
        with chat_template_errors(self._tokenizer, self._model, record.place):
            return self._tokenizer.apply_chat_template(chat, **options)


def _marked(chat: Chat) -> tuple[Chat, list[tuple[str, int]]]:
    """The chat with a numbered mark for each part; and each part's name, with its turn if it must be shown."""
    parts: list[tuple[str, int]] = []

    def mark(part: str, number: int) -> str:
        parts.append((part, number))
        return _MARK.format(f"{len(parts) - 1}x")

    def messages() -> Iterator[dict[str, Any]]:
        for number, message in enumerate(map(dict, chat), 1):
            if calls := message.get("tool_calls"):
                part = f"the tool call ('tool_calls' or 'function_call') in turn {number}"
                functions = ({"name": mark(part, number), "arguments": _ARGUMENTS} for _ in calls)
                message["tool_calls"] = [call | {"function": x} for call, x in zip(calls, functions, strict=True)]
            if message["content"].strip():
                role = "'tool' or 'observation'" if message["role"] == "tool" else repr(message["role"][:60])
                part = "the text beside a tool call" if calls else f"turn {number}, with the role {role},"
                message["content"] = mark(part, 0 if calls else number)
            if "reasoning_content" in message:  # that of earlier turns is not meant to be shown
                message["reasoning_content"] = mark("reasoning", 0) if number == len(chat) else "Thoughts"
            yield message

    return list(messages()), parts


def _with_json_arguments(chat: Chat) -> Chat:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(arguments := call["function"]["arguments"], str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [x | {"tool_calls": list(map(written, x["tool_calls"]))} if "tool_calls" in x else x for x in chat]
