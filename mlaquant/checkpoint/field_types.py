"""Holding a dataclass that was filled from JSON to its annotations."""

from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

_hints = cache(get_type_hints)


def require_types(record: Any) -> None:
    """Raises TypeError, naming the field."""
    for name, kind in _hints(type(record)).items():  # type: ignore[arg-type]
        if not _fits(getattr(record, name), kind):
            raise TypeError(f"'{name}' has a value of the wrong kind")


def _fits(value: Any, kind: Any) -> bool:
    if kind is int or kind is float:
        return abs(value) < 2**63 if type(value) is int else type(value) is kind
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(_fits(value, x) for x in inner)
    if origin is list:
        return isinstance(value, list) and all(_fits(x, inner[0]) for x in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(x, inner[1]) for x in value.values())
    if is_dataclass(value):
        require_types(value)
    return kind is Any or origin is not None or isinstance(value, kind)
