"""Reading text files, and the rows of JSON, JSON Lines, CSV and Parquet files."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from mlaquant.errors import InputError, explained

Row = tuple[str, Any]
"""A place such as "line 3", and what is there: a dict of cells, or one cell with no name."""

Rows = Generator[Row, None, None]

MAX_JSON_BYTES = 2**30
SEPARATORS = ",;\t|"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    advice = "Save it as UTF-8, unpacked if it is compressed."
    with explained(f"reading {path}"), path.open("rb") as raw:
        start = raw.peek(4096)[:4096]
        encoding = json.detect_encoding(start)  # UTF-8, or what a BOM says
        if "\0" in start.decode(encoding, "ignore"):
            raise InputError(f"{path} is a binary file, not UTF-8 or UTF-16 text. {advice}")
        try:
            yield io.TextIOWrapper(raw, encoding)
        except UnicodeError as error:
            raise InputError(f"{path} is not UTF-8 or UTF-16 text ({error}). {advice}") from error


def _json_lines(path: Path) -> Rows:
    with open_text(path) as file:
        yield from _parsed_lines(path, file)


def _parsed_lines(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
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
        data = json.loads(text) if text and not text.isspace() else []
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or "\n" in text[: error.pos].strip():
            raise InputError(f"{path}, line {error.lineno} is not valid JSON ({error.msg}).") from error
        yield from _parsed_lines(path, text.split("\n"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}).") from error
    else:
        yield from _numbered(data if isinstance(data, list) else [data])


def _table(path: Path) -> Rows:
    with open_text(path) as file:
        start: list[str] = []
        for line in file:
            start.append(line)
            if line.strip(SEPARATORS + ' "\n'):
                break
        separator = "\t" if path.suffix.lower() == ".tsv" else _separator(path, "".join(start[-1:]))
        header: list[str] = []
        for place, cells in filled_rows(path, chain(start, file), separator):
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                    raise InputError(f"{path}, {place} names the column '{twice[0]}' twice. Rename one.")
            elif len(cells) != len(header):
                raise InputError(
                    f"{path}, {place} has {len(cells)} cells, but the header has {len(header)}. "
                    f"A cell that holds {separator!r} or a line break must be in double quotes."
                )
            else:
                yield place, dict(zip(header, cells, strict=True))


def _separator(path: Path, header: str) -> str:
    """Only the header is asked, since prose in the rows is full of commas and semicolons."""
    unquoted = re.sub('"[^"]*"', "", header)
    found = [separator for separator in SEPARATORS if separator in unquoted]
    if len(found) > 1:
        raise InputError(
            f"The header of {path} holds both {found[0]!r} and {found[1]!r}, so its separator is unclear. "
            "The first line must name the columns; put a name that holds either in double quotes."
        )
    return found[0] if found else ","


def filled_rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[tuple[str, list[str]]]:
    reader, line = csv.reader(lines, delimiter=separator, strict=True), 1
    usual_limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line} has broken quotes ({error}). Put the cell in double quotes, and double those in it."
        ) from error
    finally:
        csv.field_size_limit(usual_limit)


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    with explained(f"reading {path}"), path.open("rb") as file:
        try:
            batches = pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(batch_size=256)
            yield from _numbered(row for batch in batches for row in batch.to_pylist())
        except (pyarrow.ArrowException, ValueError, OSError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):  # the machine's fault
                raise
            raise InputError(f"{path} is damaged, or is not a Parquet file: {error}") from error


def _numbered(records: Iterable[Any]) -> Iterator[Row]:
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


ROW_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
