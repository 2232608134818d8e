"""From rows to records: choosing the column, reading its cells as text or chats, and shuffling."""

import heapq
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from mlaquant.errors import InputError, did_you_mean
from mlaquant.parsing import parse_json
from mlaquant.progress import log
from mlaquant.stream.data_files import Row

Chat = list[dict[str, Any]]

_TEXT_NAMES, _CHAT_NAMES = ("text", "content"), ("messages", "conversations")
USUAL_COLUMNS = _TEXT_NAMES + _CHAT_NAMES
_MESSAGE_KEYS = ("role", "from", "content", "value", "tool_calls")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant"}
_ROWS_SEEN = 1000
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL | re.IGNORECASE)
# A CSV has no types, so its numbers and truth values are told from text by their spelling.
_NOT_PROSE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|true|false|nan|", re.IGNORECASE)
_KINDS = {int: "a number", float: "a number", bool: "true or false", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class Record:
    place: str
    """For messages, such as "data.jsonl, line 3"."""
    content: str | Chat

    @property
    def characters(self) -> int:
        return len(self.content) if isinstance(self.content, str) else sum(len(x["content"]) for x in self.content)


def read_records(name: str, rows: Iterator[Row], column: str | None) -> Iterator[Record]:
    """The records of the source `name`, without the empty ones."""
    first = list(islice(rows, _ROWS_SEEN))
    named = [row for _, row in first if isinstance(row, dict) and row]
    chosen = _choose_column(name, named, column) if named else None
    if chosen is not None and column is None:
        log.info("Reading the column '%s' of %s", chosen, name)
    found = skipped = 0
    for place, row in chain(first, rows):
        where = f"{name}, {place}"
        cell = row.get(chosen) if isinstance(row, dict) else row
        if content := _content(cell, chosen, where):
            found += 1
            yield Record(where, content)
        elif isinstance(row, dict) and any(map(_holds_text, row.values())):
            skipped += 1
    if not found:
        raise InputError(f"{name} has no text" + (f" in '{chosen}'. Choose another --column." if skipped else "."))
    if skipped:
        log.warning("%d of the %d records of %s have nothing in '%s'", skipped, found + skipped, name, chosen)


def shuffled(records: Iterable[Record], seed: int, characters: int) -> list[Record]:
    """The start of a shuffle of all the records, `characters` long or more. Only that much is held in memory."""
    draw, held, ceiling = random.Random(seed).random, 0, 1.0
    heap: list[tuple[float, int, Record]] = []
    for index, record in enumerate(records):
        if (rank := draw()) < ceiling:
            heapq.heappush(heap, (-rank, index, record))
            held += record.characters
            while held - heap[0][2].characters >= characters:
                negated, _, last = heapq.heappop(heap)
                held, ceiling = held - last.characters, -negated
    return [record for _, _, record in sorted(heap, reverse=True)]


def _choose_column(name: str, rows: list[dict[str, Any]], wanted: str | None) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if wanted in columns:
        return wanted
    if wanted is None:
        texts = [column for column in columns if any(_holds_text(row.get(column)) for row in rows)]
        usual = [column for column in columns if column.lower() in USUAL_COLUMNS]
        matches = [column for column in usual if column in texts] or usual or texts or columns
        problem = f"It is unclear which column of {name} holds the text."
    else:
        matches = [column for column in columns if column.lower() == wanted.lower()]
        problem = f"{name} has no column '{wanted}'.{did_you_mean(wanted, columns)}"
    if len(matches) != 1:
        listed = ", ".join(repr(column[:60]) for column in columns[:40]) + (", ..." if len(columns) > 40 else "")
        raise InputError(f"{problem} Its columns are {listed}; name one with --column.")
    return matches[0]


def _holds_text(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() != "[]" and not _NOT_PROSE.fullmatch(cell.strip())
    return _is_chat(cell)


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and any(
        key.lower() in ("role", "from") for x in cell if isinstance(x, dict) for key in x
    )


def _content(cell: Any, column: str | None, where: str) -> str | Chat:
    if isinstance(cell, str):
        cell = _decoded(cell, column, where)
    if cell is None or cell == []:
        return ""
    if isinstance(cell, str):
        return clean_text(cell, where) if cell.strip() else ""
    if not _is_chat(cell):
        kind = _KINDS.get(type(cell), f"a value of type {type(cell).__name__}")
        inside = "" if column is None else f" in '{column}'"
        raise InputError(
            f"{where} has {kind}{inside}, where text or chat messages should be. "
            "Correct it, or choose another --column."
        )
    chat = [_message(message, f"{where}, message {number}") for number, message in enumerate(cell, 1)]
    return chat if any(message["content"].strip() or message.get("tool_calls") for message in chat) else ""


def _decoded(cell: str, column: str | None, where: str) -> Any:
    """The messages that a string holds as JSON, or else the string."""
    if cell.strip() == "[]":
        return None
    if not _WRITTEN_CHAT.match(cell):
        return cell
    try:
        return chat if _is_chat(chat := parse_json(cell)) else cell
    except ValueError as error:
        if column is None or column.lower() in _TEXT_NAMES:  # a corpus of code may start like a chat
            return cell
        raise InputError(
            f"{where} has chat messages in '{column}' that are not valid JSON ({error}). Write them with json.dumps."
        ) from error


def _message(message: Any, where: str) -> dict[str, Any]:
    pairs = message.items() if isinstance(message, dict) else ()
    keys, fields = set(), {}
    for written, value in pairs:
        keys.add(key := written.lower() if written.lower() in _MESSAGE_KEYS else written)
        if value is not None:  # Parquet gives each message every key that any has, as null
            if key in fields:
                raise InputError(f"{where} has '{key}' twice, in different spellings. Keep one.")
            fields[key] = value
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", ""))
    if not isinstance(role, str) or not keys & {"content", "value", "tool_calls"}:
        raise InputError(f"{where} needs 'role' and 'content', or 'from' and 'value'.")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{where} has content that is not text. Only text, or a list of text parts, is read.")
    role = clean_text(role.lower(), where)
    return fields | {"role": _ROLES.get(role, role), "content": clean_text("".join(map(str, texts)), where)}


def require_whole_characters(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where} holds half of a character, {text[error.start]!a}. Remove it.") from error


def clean_text(text: str, where: str) -> str:
    require_whole_characters(text, where)
    return text.replace("\r\n", "\n").replace("\r", "\n")  # as a text or CSV file is read
