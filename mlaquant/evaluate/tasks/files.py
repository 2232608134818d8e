"""Reading problems from the user's files: the GSM8K and MMLU formats, and prompts with answers or schemas."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase as LETTERS
from typing import Any

from mlaquant.errors import InputError, explained
from mlaquant.evaluate.tasks.problems import (
    TEXT,
    WORKED,
    Problem,
    as_number,
    choice_problem,
    schema_problem,
    worked_problem,
)
from mlaquant.evaluate.tasks.schemas import check_schema
from mlaquant.parsing import parse_json
from mlaquant.progress import log
from mlaquant.stream.data_files import ROW_READERS, Rows, read_rows
from mlaquant.stream.records import clean_text
from mlaquant.stream.tables import SEPARATORS, bare_rows

_PROMPTS, _ANSWERS = {"question", "prompt"}, {"answer", "schema"}
_COLUMNS = {*_PROMPTS, *_ANSWERS, "choices", *LETTERS}
_BARE_COLUMNS = ("question", "a", "b", "c", "d", "answer")
_LIKE_CHOICES = re.compile(r"options|(option|choice|answer)[ _-]?[a01]", re.IGNORECASE)
MAX_TASK_BYTES = 2**30
_EXPECTED = (
    "A problem is a 'question' or 'prompt' with an 'answer' or a 'schema'; "
    "a table with no header has six cells to a row: the question, four choices and a letter."
)


def read_problems(path: Path) -> list[Problem]:
    """Every problem of a file, checked to its end."""
    if path.suffix.lower() not in ROW_READERS:
        raise InputError(f"{path} is not a task file: its name must end in one of {', '.join(ROW_READERS)}.")
    with explained(f"reading {path}"):
        if path.stat().st_size > MAX_TASK_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 GiB for a task file. Keep a sample of it.")
    problems, unread = [], set[str]()
    with closing(_rows(path)) as rows:
        for place, row in rows:
            if problem := _problem(row, place, f"{path}, {place}"):
                problems.append(problem)
                if problem.kind is TEXT:
                    unread.update(column for column in row if _LIKE_CHOICES.fullmatch(column.strip()))
    if unread:
        log.warning(
            "%s has the column %r, which is not read, so its questions are asked without choices. "
            "To show them, name a list 'choices', or the columns 'A', 'B' and so on",
            path,
            min(unread),
        )
    if not problems:
        raise InputError(f"{path} has no problems. {_EXPECTED}")
    worked, plain = (next((x.place for x in problems if x.kind is kind), None) for kind in (WORKED, TEXT))
    if worked and plain:
        raise InputError(f"{path}, {plain} has no '#### <number>' at the end of its answer, though {worked} has.")
    return problems


def _rows(path: Path) -> Rows:
    separator = _bare_separator(path) if path.suffix.lower() in (".csv", ".tsv") else None
    if separator is None:
        yield from read_rows(path, _PROMPTS | _ANSWERS)
        return
    with closing(bare_rows(path, separator)) as rows:
        for place, cells in rows:
            if len(cells) != len(_BARE_COLUMNS):
                raise InputError(
                    f"{path}, {place} has {len(cells)} cells, not the question, four choices and a letter. "
                    "A cell that holds the separator or a line break must be in double quotes."
                )
            yield place, dict(zip(_BARE_COLUMNS, cells, strict=True))


def _bare_separator(path: Path) -> str | None:
    """The separator, if the table opens with a problem as MMLU's own files do, and not with a header."""
    for separator in SEPARATORS:
        with closing(bare_rows(path, separator)) as rows:
            try:
                _, first = next(rows, ("", []))
            except InputError:  # quotes look broken under the wrong separator
                continue
        cells = [cell.strip().lower() for cell in first]
        is_header = _PROMPTS.intersection(cells) and _ANSWERS.intersection(cells)
        if len(cells) == len(_BARE_COLUMNS) and cells[-1] in ("a", "b", "c", "d") and not is_header:
            return separator
    return None


def _problem(row: Any, place: str, where: str) -> Problem | None:
    if not isinstance(row, dict):
        raise InputError(f"{where} is not an object with named fields. {_EXPECTED}")
    if all(map(_is_blank, row.values())):
        return None
    cells = _known_cells(row, where)
    prompt = _text(cells, _one_of(_PROMPTS, cells, row, where), where)
    if _one_of(_ANSWERS, cells, row, where) == "schema":
        return schema_problem(place, prompt, _schema(cells["schema"], where))
    if cells.keys() & {"choices", "a", "b"}:
        choices = _choices(cells, where)
        return choice_problem(place, prompt, choices, _right_choice(cells, len(choices), where))
    answers = list(_texts(cells, "answer", where))
    if len(answers) == 1 and "####" in answers[0]:
        if as_number(number := answers[0].rpartition("####")[2].strip()) is None:
            raise InputError(f"{where} has {number[:40]!r} after '####', where a number should be.")
        return worked_problem(place, prompt, number)
    return Problem(place, prompt, TEXT, answers)


def _is_blank(cell: Any) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def _known_cells(row: dict[str, Any], where: str) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for column, cell in row.items():
        if (name := column.strip().lower()) in _COLUMNS and not _is_blank(cell):
            if name in cells:
                raise InputError(f"{where} has '{name}' twice, in different spellings. Keep one.")
            cells[name] = cell
    return cells


def _one_of(names: set[str], cells: dict[str, Any], row: dict[str, Any], where: str) -> str:
    first, second = sorted(names)
    if names <= cells.keys():
        raise InputError(f"{where} has both '{first}' and '{second}', so it is unclear which counts. Keep one.")
    if not names & cells.keys():
        filled = ", ".join([repr(column[:40]) for column, cell in row.items() if not _is_blank(cell)][:12])
        raise InputError(f"{where} has no '{first}' or '{second}', only {filled}. {_EXPECTED}")
    return first if first in cells else second


def _texts(cells: dict[str, Any], name: str, where: str) -> Iterator[str]:
    for value in cells[name] if isinstance(cells[name], list) else [cells[name]]:
        yield _text({name: value}, name, where)


def _text(cells: dict[str, Any], name: str, where: str) -> str:
    if _is_blank(cell := cells[name]) or isinstance(cell, list | dict | bytes):
        raise InputError(f"{where} has {cell!r:.40} in '{name}', where text or a number should be.")
    return clean_text(str(cell), where).strip()


def _schema(cell: Any, where: str) -> Any:
    try:
        schema = parse_json(cell if isinstance(cell, str) else json.dumps(cell))
    except (ValueError, TypeError) as error:
        raise InputError(f"{where} has a 'schema' that is not valid JSON ({error}).") from error
    check_schema(schema, where)
    return schema


def _choices(cells: dict[str, Any], where: str) -> list[str]:
    lettered = list(takewhile(cells.__contains__, LETTERS))
    if "choices" not in cells:
        if len(lettered) < 2 or cells.keys() & set(LETTERS[len(lettered) : len(lettered) + 3]):
            raise InputError(f"{where} has nothing for choice {LETTERS[len(lettered)].upper()}.")
        return [_text(cells, letter, where) for letter in lettered]
    if lettered:
        raise InputError(f"{where} has both 'choices' and lettered columns, so it is unclear which count. Keep one.")
    choices = _written_list(cells["choices"]) if isinstance(cells["choices"], str) else cells["choices"]
    if not isinstance(choices, list) or not 2 <= len(choices) <= len(LETTERS):
        raise InputError(f"""{where} needs a list of 2 to 26 'choices', written as in JSON: ["one", "two"].""")
    return list(_texts({"choices": choices}, "choices", where))


def _written_list(cell: str) -> Any:
    """A table's cell holds a list as JSON or, from pandas, as Python writes it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _right_choice(cells: dict[str, Any], count: int, where: str) -> int:
    answer, letters = _text(cells, "answer", where), list(LETTERS[:count])
    if (letter := answer.lower().strip("().")) in letters:
        return letters.index(letter)
    expected = f"a letter from A to {letters[-1].upper()}"
    if "choices" in cells:
        if (index := as_number(answer)) is not None and index in range(count):
            return int(index)
        expected += f", or an index from 0 to {count - 1}"
    elif as_number(answer) is not None:
        expected += ": beside lettered columns, a number could count from 0 or from 1"
    raise InputError(f"{where} has the answer {answer[:40]!r}. It must be {expected}.")
