"""The rows of JSON, JSON Lines, CSV and Parquet files."""

import json
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from mlaquant.errors import InputError, explained
from mlaquant.parsing import open_text, parse_json
from mlaquant.stream.tables import lines_of, named_rows

Row = tuple[str, Any]
"""A place such as "line 3", and what is there: a dict of cells, or one cell with no name."""

Rows = Generator[Row, None, None]

MAX_JSON_BYTES = 2**30


def read_rows(path: Path, expected: Collection[str]) -> Rows:
    """`expected` are columns in lower case, which tell a table's header from a title."""
    reader = ROW_READERS[path.suffix.lower()]
    return named_rows(path, expected) if reader is named_rows else reader(path)


def _json_lines(path: Path) -> Rows:
    with open_text(path) as file:
        yield from _parsed_lines(path, lines_of(path, file))


def _parsed_lines(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield f"line {number}", parse_json(line)
            except ValueError as error:
                raise InputError(
                    f"{path}, line {number} is not valid JSON ({getattr(error, 'msg', error)}). "
                    "JSON Lines has one whole record on each line."
                ) from error


def _json(path: Path) -> Rows:
    with open_text(path) as file:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(
                f"{path} is over {MAX_JSON_BYTES >> 30} GiB, and a .json file is read whole. "
                "Save it as JSON Lines, named .jsonl, or as Parquet; those have no limit."
            )
        text = file.read()
    try:
        data = parse_json(text) if text and not text.isspace() else []
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or "\n" in text[: error.pos].strip():
            raise InputError(f"{path}, line {error.lineno} is not valid JSON ({error.msg}).") from error
        yield from _parsed_lines(path, text.split("\n"))
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}).") from error
    else:
        yield from _numbered(data if isinstance(data, list) else [data])


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    with explained(f"reading {path}"), path.open("rb") as file:
        try:
            batches = pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(batch_size=256)
            yield from _numbered(row for batch in batches for row in batch.to_pylist())
        except (pyarrow.ArrowException, ValueError, OverflowError, OSError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):  # the machine's fault
                raise
            raise InputError(f"{path} is damaged, or is not a Parquet file: {error}") from error


def _numbered(records: Iterable[Any]) -> Iterator[Row]:
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


ROW_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": named_rows,
    ".tsv": named_rows,
    ".parquet": _parquet,
}
