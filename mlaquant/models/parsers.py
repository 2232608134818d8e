"""The engines' parsers that find tool calls and reasoning in a model's output.

Releases of one family differ in these, and a parser fails on a model that lacks its tokens. So a family lists its
parsers, and the checkpoint's chat template picks among them.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Parser(NamedTuple):
    markers: tuple[str, ...]
    """What the chat template, or the tokenizer's first token, must contain."""
    vllm: str
    """Its name there, followed by any flags that it needs."""
    sglang: str


class Parsers(NamedTuple):
    tools: tuple[Parser, ...] = ()
    reasoning: tuple[Parser, ...] = ()


def fitting(parsers: Iterable[Parser], template: str) -> Parser:
    """The first whose markers are all there, or one without names."""
    return next((x for x in parsers if all(marker in template for marker in x.markers)), Parser((), "", ""))
