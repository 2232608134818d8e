"""What the name of a data source stands for, and its tokens."""

import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from mlaquant.config.data import Data, Records
from mlaquant.data.columns import ID_COLUMNS, USUAL_COLUMNS
from mlaquant.data.encoder import Encoder
from mlaquant.data.files import ROW_READERS, read_rows
from mlaquant.data.hub import HubData
from mlaquant.data.memory import rows_in_memory
from mlaquant.data.records import CHARACTERS_PER_TOKEN, Record, read_records, shuffled
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.parsing import open_text

Source = Path | HubData | Records

_FILE_SUFFIXES = (*ROW_READERS, ".txt", ".text", ".md", ".raw", ".xls", ".xlsx", ".gz", ".zst", ".zip")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def find_source(source: Data) -> Source:
    """Resolve a name to a file or a Hub data set. A file that exists wins over a data set of the same spelling."""
    if isinstance(source, Records):
        return source
    name = str(source)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on an unknown user)
    with explained(f"reading {path}"):
        if name and path.is_dir():
            raise InputError(f"{path} is a folder. Give a file in it; several can be given.")
        if name and path.exists():
            return path
    if path.suffix.lower() in _FILE_SUFFIXES:
        raise InputError(f"The file {path} does not exist.")
    if hub_data := HubData.parse(name):
        return hub_data
    raise InputError(
        f"'{name}' is neither a file nor a Hub data set of the form org/name[:subset][#split]."
        + (" In Python, a few short texts are given as [{'text': x} for x in texts]." if " " in name else "")
    )


def is_plain(source: Source) -> bool:
    return isinstance(source, Path) and source.suffix.lower() not in ROW_READERS


def tokens_of(
    source: Source, encoder: Encoder, count: int, column: str | None, seed: int
) -> Generator[list[int], None, None]:
    """A source's first `count` tokens, in pieces. Records are tokenized as they are asked for."""
    if isinstance(source, HubData):
        with closing(source.rows(seed)) as rows:
            yield from _encoded(read_records(source.name, rows, column, encoder.warn), encoder, count)
    elif isinstance(source, Path) and is_plain(source):
        _require_text(source)
        yield encoder.first_tokens(source, count)
    else:
        named = (column or "text").lower()
        expected = {*USUAL_COLUMNS, *ID_COLUMNS, named, *named.split(",")}
        with closing(rows_in_memory(source) if isinstance(source, Records) else read_rows(source, expected)) as rows:
            records = shuffled(
                read_records(str(source), rows, column, encoder.warn), seed, CHARACTERS_PER_TOKEN * count
            )
        yield from _encoded(records, encoder, count)


def _encoded(records: Iterable[Record], encoder: Encoder, count: int) -> Iterator[list[int]]:
    for record in records:
        yield (tokens := encoder.record(record, count))
        if not (count := count - len(tokens)):
            return


def _require_text(path: Path) -> None:
    """Refuse a binary or JSON file. An archive can be valid UTF-8, and plain text has no syntax to show it."""
    if path.is_file():  # a pipe can be read only once
        with open_text(path) as file:
            start = file.read(4096)
        if "\0" in start:
            raise InputError(f"{path} is a binary file, not text. Unpack it, or save its text as UTF-8.")
        if _JSON.match(start) and path.suffix.lower() not in _FILE_SUFFIXES:
            raise InputError(
                f"{path} starts like JSON. Name it .json to read its records, or .txt to read it as it is."
            )
