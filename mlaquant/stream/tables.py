"""CSV and TSV files as spreadsheets save them: which separator they have, and which row is the header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from mlaquant.errors import InputError
from mlaquant.parsing import open_text
from mlaquant.progress import log

SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 5
MAX_LINE = 2**26
"""In characters, of a line or a cell."""
_LINES_SEEN = 100
_DECLARED = re.compile(r'("?)sep=([^"\n])\1[,;\t| ]*\n?', re.IGNORECASE)


def lines_of(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise InputError(
                f"{path}, line {number} is longer than the limit of {MAX_LINE:,} characters. "
                "Put each record on a line of its own."
            )
        yield line


def named_rows(path: Path, expected: Collection[str] = ()) -> Generator[tuple[str, dict[str, str]], None, None]:
    """The rows under the header. `expected` are columns in lower case, which tell a header from a title."""
    with open_text(path) as file:
        lines = lines_of(path, file)
        top, declared = _top_of(lines)
        start = _header_line(top, declared or SEPARATORS, expected)
        if any(map(_is_filled, top[:start])):
            log.info("Reading line %d of %s as its header, and what is above it as a title", start + 1, path)
        separator = declared or _separator(path, "".join(top[start : start + 1]))
        rows = filled_rows(path, chain(["\n"] * start, top[start:], lines), separator)
        header_place, header = next(rows, ("", []))
        header = [cell.strip() for cell in header]
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            raise InputError(f"{path}, {header_place} names the column {twice[0]!r:.80} twice. Rename one.")
        named = len(trimmed(header))
        if named == 1 and header[0].lower() not in expected:
            log.warning(
                "%s has one column, and %s, %.80r, is taken for its name and not for a title or a record. "
                "If the name is further down, give it with --column; if there is none, add a first line 'text'",
                path,
                header_place,
                header[0],
            )
        for place, cells in rows:
            if len(cells) != len(header) and (len(cells) < named or len(trimmed(cells)) > len(header)):
                raise InputError(
                    f"{path}, {place} has {len(cells)} cells, but the header has {len(header)}. "
                    f"A cell that holds {separator!r} or a line break must be in double quotes. "
                    f"If {header_place} is a title and not the header, remove it."
                )
            yield place, dict(zip(header, cells, strict=False))


def bare_rows(path: Path, separator: str) -> Generator[tuple[str, list[str]], None, None]:
    """The rows of a table with several columns and no header, without titles or empty cells at their ends."""
    with open_text(path) as file:
        lines = lines_of(path, file)
        top, declared = _top_of(lines)
        titles = 0
        for index, (place, cells) in enumerate(filled_rows(path, chain(top, lines), declared or separator)):
            if len(cells := trimmed(cells)) == 1 and index == titles < MAX_TITLE_ROWS:
                titles += 1
            else:
                yield place, cells


def filled_rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[tuple[str, list[str]]]:
    reader, line = csv.reader(lines, delimiter=separator, strict=True), 1
    usual_limit = csv.field_size_limit(MAX_LINE)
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


def trimmed(cells: list[str]) -> list[str]:
    return cells[: next((end for end in range(len(cells), 0, -1) if cells[end - 1].strip()), 0)]


def _top_of(lines: Iterator[str]) -> tuple[list[str], str | None]:
    """The first lines, and the separator that Excel's `sep=` declares. What is skipped stays as a blank line."""
    top: list[str] = []
    for line in lines:
        if declared := _DECLARED.fullmatch(line):
            return [*top, "\n", *islice(lines, _LINES_SEEN)], declared[2]
        if _is_filled(line):
            return [*top, line, *islice(lines, _LINES_SEEN)], None
        top.append("\n")
    return top, None


def _is_filled(line: str) -> bool:
    return bool(line.strip(SEPARATORS + ' "\n'))


def _held(line: str, separators: str) -> list[str]:
    unquoted = re.sub('"[^"]*"', "", line)
    return [separator for separator in separators if separator in unquoted]


def _separator(path: Path, header: str) -> str:
    """Only the header is asked, since prose in the rows is full of commas and semicolons."""
    usual, found = "\t" if path.suffix.lower() == ".tsv" else ",", _held(header, SEPARATORS)
    if not found or (usual == "\t" and usual in found):
        return usual
    if len(found) > 1:
        raise InputError(
            f"The header of {path} holds both {found[0]!r} and {found[1]!r}, so its separator is unclear. "
            "The first line must name the columns; put a name that holds either in double quotes."
        )
    return found[0]


def _header_line(top: list[str], separators: str, expected: Collection[str]) -> int:
    """A title has one cell. So has each row of a table of one column, so what follows must look like a header."""
    filled = [index for index, line in enumerate(top) if _is_filled(line)]
    for titles, index in enumerate(filled[: MAX_TITLE_ROWS + 1]):
        line = top[index].rstrip(" \n")
        padded = line[-1] in separators  # then another separator in it is only text
        found = _held(line.rstrip(line[-1]), line[-1]) if padded else _held(line, separators)
        rows = _sample(top[index:], found[0] if found else line[-1] if padded else separators[0])
        is_named = any(cell.strip().lower() in expected for row in rows[:1] for cell in row)
        if not found and (not is_named or _names_columns(top[index + 1 :], separators, expected)):
            continue
        # The sample's last row may be cut short.
        is_even = len(rows) > 1 and len({len(row) for row in rows[: max(2, len(rows) - 1)]}) == 1
        return index if (is_named and (found or titles == 1)) or (found and is_even) else filled[0]
    return filled[0] if filled else 0


def _names_columns(lines: list[str], separators: str, expected: Collection[str]) -> bool:
    """Whether they open with a header of several columns. Above one, even a cell that says "Text" is a title."""
    first = next(filter(_is_filled, lines), "")
    rows = [trimmed(row) for separator in _held(first, separators) for row in _sample([first], separator)]
    return any(len(row) > 1 and cell.strip().lower() in expected for row in rows for cell in row)


def _sample(lines: list[str], separator: str) -> list[list[str]]:
    usual_limit = csv.field_size_limit(2**31 - 1)
    try:
        return [row for row in csv.reader(lines, delimiter=separator) if trimmed(row)]
    except csv.Error:
        return []
    finally:
        csv.field_size_limit(usual_limit)
