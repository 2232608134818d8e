"""The value of an option that takes data: names of files and Hub data sets, or records held in memory."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from mlaquant.utils.errors import InputError

SELF, NONE = "self", "none"
KEYWORDS = (SELF, NONE)
"""Names that stand for no file."""
SAMPLED, STREAMED = "sampled", "streamed"
"""The ways in which a model writes its own text."""
STREAM_RECORDS = 100_000
"""The most that are taken of a stream, which may have no end."""
_LONGEST_NAME = 255
_SUFFIX = r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow|feather|txt|text|md|raw|xlsx?|gz|zst|zip)"
_NAME = re.compile(
    r"((~|\.\.?)?/[\w.]|[a-z]:[/\\]|(\.\.?|\\)\\\w).*"  # it starts as a path does
    rf"|(?!.*://)(.*[/\\].*|\S*( \S+){{0,3}}){_SUFFIX}"
    rf"|(?=.*[a-z])\w[\w.-]*(/[\w.-]+)+/?([:#]\S+)?|{'|'.join(KEYWORDS)}",
    re.ASCII | re.IGNORECASE,
)
_SENTENCE = re.compile(r"(\S+\s+){2,}\S*\w[.!?]|.+[\u3002\uff01\uff1f]")


class Name(str):
    """A string that is known to name a source, as all do on the command line."""


@dataclass(frozen=True, eq=False)
class Records:
    """A list, or a Dataset or an IterableDataset. No message shows what it holds."""

    rows: Any = field(repr=False)
    name: str

    def __str__(self) -> str:
        return self.name


Data = str | os.PathLike[str] | Records | Iterable[Any]


def parse_data(option: str, value: object) -> tuple[Name | Records, ...]:
    """The sources in an option's value. One that is given twice is kept."""
    if _is_source(value) or isinstance(value, Mapping):
        return (_source(option, value),)
    items = _items(option, value)
    if items and not _are_sources(option, items):
        return (Records(items, f"'{option}'"),)
    return tuple(_source(f"{option}[{index}]", item) for index, item in enumerate(items))


def parse_distinct_data(option: str, value: object) -> tuple[Name | Records, ...]:
    return tuple(dict.fromkeys(parse_data(option, value)))


def is_dataset(value: object, *kinds: str) -> bool:
    """Whether it is of one of these classes of `datasets`, which takes seconds to import."""
    return any(isinstance(value, getattr(sys.modules.get("datasets"), kind, ())) for kind in kinds)


def _is_source(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Records) or is_dataset(value, "Dataset", "IterableDataset")


def _source(label: str, value: Any) -> Name | Records:
    if isinstance(value, str) and value.lower() in KEYWORDS and label.startswith("calibration"):
        return Name(value.lower())
    if isinstance(value, Name | Records):
        return value
    if isinstance(value, os.PathLike):
        name = os.fsdecode(value)
        return Name(f"./{name}" if name.lower() in KEYWORDS else name)
    if isinstance(value, str):
        if not os.path.lexists(value) and ("\n" in value.strip() or max(map(len, value.split("/"))) > _LONGEST_NAME):
            raise InputError(f"'{label}' is a text, where one string names a file or a data set. Put it in a list.")
        return Name(value)
    if is_dataset(value, "DatasetDict", "IterableDatasetDict"):
        first = str(next(iter(value), "train"))
        raise InputError(f"'{label}' has the splits {', '.join(map(str, value))}. Give one, as in data[{first!r}].")
    if _is_source(value):
        return Records(value, f"'{label}'")
    if isinstance(value, Mapping):  # a list for each column, as a slice of a Dataset is
        return Records([value], f"'{label}'")
    if any(map(_is_name, items := _items(label, value))):
        raise InputError(f"'{label}' is a list within a list, and names a source. Put that name in the outer list.")
    return Records(items, f"'{label}'")


def _items(label: str, value: Any) -> list[Any]:
    if hasattr(value, "columns"):  # to iterate over a table would give its columns
        raise InputError(f"'{label}' is a table. Give a list of its rows, or datasets.Dataset.from_pandas(table).")
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise InputError(
            f"'{label}' must be a file, a Hub data set, a datasets.Dataset, or a list of texts, chats or records."
        )
    return list(islice(value, STREAM_RECORDS) if isinstance(value, Iterator) else value)


def _are_sources(option: str, items: list[Any]) -> bool:
    """Whether a list is of sources, and not of records. Strings are names unless they show that they are text."""
    strings = [x for x in items if isinstance(x, str)]
    name = next((index for index, item in enumerate(items) if _is_name(item)), None)
    if _hold_text([x for x in strings if not _is_name(x)]):
        if name is not None:
            raise InputError(
                f"'{option}' has texts, but its item {name} looks like a file or a data set. To mix sources, give the "
                "texts a list of their own within it. If all are texts, give [{'text': x} for x in texts]."
            )
        return False
    return name is not None or any(x.strip() for x in strings) or all(isinstance(x, int | bytes) for x in items)


def _is_name(item: object) -> bool:
    if isinstance(item, Name) or not isinstance(item, str):
        return _is_source(item) or is_dataset(item, "DatasetDict", "IterableDatasetDict")
    line = item.strip()
    return len(line) <= 4096 and "\n" not in line and bool(_NAME.fullmatch(line) or os.path.isfile(item))  # noqa: PTH113


def _hold_text(strings: list[str]) -> bool:
    """Whether they cannot all be mistyped paths: by a line break, a sentence, or more words than names have."""
    size = 0
    for line in map(str.strip, strings):
        may_be_path = len(line) <= _LONGEST_NAME and re.search(rf"[/\\]|^[!-~]*$|{_SUFFIX}$", line, re.IGNORECASE)
        size += 0 if may_be_path else len(line)
        if size > _LONGEST_NAME or "\n" in line or (not may_be_path and _SENTENCE.fullmatch(line)):
            return True
    return False
