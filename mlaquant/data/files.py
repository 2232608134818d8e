"""The rows of JSON, JSON Lines, CSV, Parquet and Arrow files."""

import json
import re
from collections.abc import Callable, Collection, Generator, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from mlaquant.data.cells import parsed
from mlaquant.data.tables import lines_of, named_rows
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.parsing import open_text, parse_json

Row = tuple[str, Any]
"""A place such as "line 3", and what is there: a dict of cells, or one cell with no name."""

Rows = Generator[Row, None, None]

MAX_JSON_BYTES = 2**30
_STEP, _LONGEST_WORD = 2**20, 32
_FILLED = re.compile(r"\S")


def read_rows(path: Path, expected: Collection[str]) -> Rows:
    """Stream a file's rows. `expected` are columns in lower case, which tell a table's header from a title."""
    reader = ROW_READERS[path.suffix.lower()]
    return named_rows(path, expected) if reader is named_rows else reader(path)


def _json_lines(path: Path) -> Rows:
    with open_text(path) as file:
        for number, line in enumerate(lines_of(path, file), 1):
            if not line.isspace():
                try:
                    yield f"line {number}", parse_json(line)
                except ValueError as error:
                    raise InputError(
                        f"{path}, line {number} is not valid JSON ({getattr(error, 'msg', error)}). "
                        "JSON Lines has one whole record on each line."
                    ) from error


def _json(path: Path) -> Rows:
    """Read a list, an item at a time; one other value; or JSON Lines."""
    with open_text(path) as file:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(
                f"{path} is over {MAX_JSON_BYTES >> 30} GiB, the limit for a .json file. "
                "Save it as JSON Lines, named .jsonl, or as Parquet; those have no limit."
            )
        text = _JsonText(path, file)
        if text.peek() != "[" or text.is_whole_line():
            while text.peek():
                yield f"line {text.line}", text.value()
            return
        text.take("[")
        for number in count(1):
            if number == 1 and text.peek() == "]":
                break
            yield f"record {number}", text.value()
            if text.peek() != ",":
                break
            text.take(",")
        text.take("]")
        text.take("")


class _JsonText:
    """A buffer over a JSON file. `json.load` would hold the whole file, where only a few records are used."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file, self._text, self._at, self.line = path, file, "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while not (found := _FILLED.search(self._text, self._at)) and self._read():
            pass
        self._move(found.start() if found else len(self._text))
        return found[0] if found else ""

    def take(self, character: str) -> None:
        if self.peek() != character:
            raise self._refusal(f"Expecting {character!r}" if character else "Extra data")
        self._at += len(character)

    def is_whole_line(self) -> bool:
        """Whether the first line is a whole list with another below it, as in JSON Lines of chats."""
        line, _, rest = self._text[self._at :].partition("\n")
        return line.rstrip().endswith("]") and rest.lstrip()[:1] in ("[", "{", '"') and parsed(line) is not line

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                end = json.JSONDecoder().raw_decode(self._text, self._at)[1]
                if end < len(self._text) - _LONGEST_WORD or not self._read():
                    value = parse_json(self._text[self._at : end])
                    self._move(end)
                    return value
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _LONGEST_WORD or error.msg.startswith("Unterminated")
                if not (is_cut and self._read()):
                    self._move(error.pos)
                    raise self._refusal(error.msg) from error
            except (ValueError, RecursionError) as error:
                raise self._refusal(str(error) if isinstance(error, ValueError) else "nested too deeply") from error

    def _read(self) -> bool:
        if more := self._file.read(max(_STEP, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, to), to

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self._path}, line {self.line} is not valid JSON ({problem}).")


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    def batches(file: BinaryIO) -> Any:
        table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=_STEP)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        size = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
        return table.iter_batches(batch_size=_rows_at_once(size), use_threads=False)

    return _from_arrow(path, "a Parquet", batches)


def _arrow(path: Path) -> Rows:
    """Read Arrow's file format, which is Feather, or its stream format, which `datasets` saves."""
    import pyarrow.ipc

    def batches(file: BinaryIO) -> Any:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = pyarrow.ipc.open_file(file) if is_file else pyarrow.ipc.open_stream(file)
        return map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader

    return _from_arrow(path, "an Arrow", batches)


def _from_arrow(path: Path, kind: str, batches: Callable[[BinaryIO], Any]) -> Rows:
    import pyarrow

    with explained(f"reading {path}"), path.open("rb") as file:
        try:
            for number, row in enumerate(chain.from_iterable(map(arrow_rows, batches(file))), 1):
                yield f"record {number}", row
        except (pyarrow.ArrowException, ValueError, OverflowError, OSError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):  # the machine's fault
                raise
            raise InputError(f"{path} is damaged, or is not {kind} file: {error}") from error


def arrow_rows(batch: Any) -> Iterator[dict[str, Any]]:
    import pyarrow

    batch.validate(full=True)
    step, struct = _rows_at_once(batch.nbytes // max(1, len(batch))), pyarrow.struct(batch.schema)
    for start in range(0, len(batch), step):
        yield from (dict.fromkeys(row) | as_in_json(row, struct) for row in batch.slice(start, step).to_pylist())


def _rows_at_once(row_bytes: int) -> int:
    return max(1, min(256, _STEP // max(1, row_bytes)))


def as_in_json(value: Any, kind: Any) -> Any:
    """An Arrow value as JSON would hold it: without the nulls that fill up an object, and with maps as dicts.

    `kind` is its Arrow type, if known.
    """
    if not isinstance(value, dict | list):
        return parse_json(value) if value and getattr(kind, "extension_name", "") == "arrow.json" else value
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        return {key: as_in_json(x, kind and kind[key].type) for key, x in value.items() if x is not None}
    if hasattr(kind, "item_type"):
        return {str(key): as_in_json(x, kind.item_type) for key, x in value}
    if value and type(value[0]) in (int, float):
        return value
    return [as_in_json(x, kind and kind.value_type) for x in value]


ROW_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": named_rows,
    ".tsv": named_rows,
    ".parquet": _parquet,
    ".arrow": _arrow,
    ".feather": _arrow,
}
