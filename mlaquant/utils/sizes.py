"""Sizes as people write them."""

import re

from mlaquant.utils.errors import InputError


def parse_size(flag: str, size: object) -> int:
    """The bytes of a text such as 24GiB or 500MB, or of a number. A small number in a text has lost its unit."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    if not match or (isinstance(size, str) and not match[2] and float(match[1]) < 2**20):
        raise InputError(f"{flag} cannot be '{size}'. Give a size with its unit, such as 24GiB or 500MB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
