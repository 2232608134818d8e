"""What the name of a data source stands for, and its tokens."""

import os
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from mlaquant.errors import InputError, explained
from mlaquant.parsing import open_text
from mlaquant.stream.data_files import ROW_READERS, read_rows
from mlaquant.stream.hub_data import HubData
from mlaquant.stream.records import USUAL_COLUMNS, read_records, shuffled
from mlaquant.stream.tokenizer import Encoder

Source = str | os.PathLike[str]

_FILE_SUFFIXES = (*ROW_READERS, ".txt", ".text", ".md", ".raw", ".arrow", ".xls", ".xlsx", ".gz", ".zst", ".zip")
# Far more than any tokenizer packs into a token, so the records that are kept always suffice.
_CHARACTERS_PER_TOKEN = 64


def find_source(source: Source) -> Path | HubData:
    """A file that exists wins over a Hub data set of the same spelling."""
    name = os.fspath(source)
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
    raise InputError(f"'{name}' is neither a file nor a Hub data set of the form org/name[:subset][#split].")


def is_plain(source: Path | HubData) -> bool:
    return isinstance(source, Path) and source.suffix.lower() not in ROW_READERS


def tokens_of(
    source: Path | HubData, encoder: Encoder, count: int, column: str | None, seed: int
) -> Generator[list[int], None, None]:
    """A source's tokens in pieces, `count` or more if it has them. Records are tokenized as they are asked for."""
    if isinstance(source, HubData):
        with closing(source.rows(seed)) as rows:
            yield from map(encoder.record, read_records(source.name, rows, column))
    elif is_plain(source):
        _refuse_binary(source)
        yield encoder.first_tokens(source, count)
    else:
        with closing(read_rows(source, {*USUAL_COLUMNS, (column or "text").lower()})) as rows:
            records = shuffled(read_records(str(source), rows, column), seed, _CHARACTERS_PER_TOKEN * count)
        yield from map(encoder.record, records)


def _refuse_binary(path: Path) -> None:
    """An archive can be valid UTF-8, and plain text has no syntax that would show it."""
    if path.is_file():  # a pipe can be read only once
        with open_text(path) as file:
            if "\0" in file.read(4096):
                raise InputError(f"{path} is a binary file, not text. Unpack it, or save its text as UTF-8.")
