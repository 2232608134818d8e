"""The common names that mlaquant works in, and each family's own on disk.

The common names are those of transformers' modules in a text-only model, with a module for each expert:
`model.layers.3.mlp.experts.7.gate_proj`. Readers translate to them, and writers back.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

HEAD, EMBEDDING = "lm_head", "model.embed_tokens"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED = dict(zip(PROJECTIONS, ("w1", "w3", "w2"), strict=True))
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_OF_EXPERT = re.compile(r"((?:\w+\.)*experts\.\d+\.)([^.]+)(.*)")
_DOTTED_WORD = re.compile(r"\w+(?:\.\w+)+|\blm_head\b")


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


@lru_cache(2**16)
def split_layer(name: str) -> tuple[int | None, str]:
    """The layer that a module or tensor lies in, if any, and its name there."""
    match = _IN_LAYER.fullmatch(name)
    return (int(match[1]), match[2]) if match else (None, name)


@lru_cache(2**14)
def natural_order(name: str) -> list[str]:
    """A sort key that puts expert 2 before expert 10."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _replace_start(name: str, table: Mapping[str, str]) -> str:
    """Replace the longest run of whole leading segments that the table has."""
    start = name if table else ""
    while start and start not in table:
        start = start.rpartition(".")[0]
    return table[start] + name[len(start) :] if start else name


@dataclass(frozen=True, eq=False)
class Naming:
    """Each table maps the start of a common name to what the disk has there."""

    outer: Mapping[str, str] = field(default_factory=dict)
    local: Mapping[str, str] = field(default_factory=dict)
    """For names inside a layer."""
    projections: Mapping[str, str] = field(default_factory=dict)
    """For a routed expert's matrices."""

    def __bool__(self) -> bool:
        return bool(self.outer or self.local or self.projections)

    def common(self, name: str) -> str:
        """A name that is common already stays as it is."""
        if not self:
            return name
        layer, local = split_layer(name := _replace_start(name, self._inverse.outer))
        if layer is None:
            return name
        return layer_prefix(layer) + self._inverse.of_expert(_replace_start(local, self._inverse.local))

    def on_disk(self, name: str) -> str:
        """A name that is the disk's already stays as it is."""
        if not self:
            return name
        layer, local = split_layer(name)
        if layer is not None:
            name = layer_prefix(layer) + _replace_start(self.of_expert(local), self.local)
        return _replace_start(name, self.outer)

    def of_expert(self, local: str) -> str:
        match = _OF_EXPERT.fullmatch(local)
        return match[1] + self.projections.get(match[2], match[2]) + match[3] if match else local

    def in_text(self, message: str) -> str:
        """A message, with the names in it as users know them."""
        return _DOTTED_WORD.sub(lambda word: self.on_disk(word[0]), message) if self else message

    @cached_property
    def _inverse(self) -> "Naming":
        return Naming(
            *({disk: common for common, disk in x.items()} for x in (self.outer, self.local, self.projections))
        )


def under(prefix: str, head: str = HEAD) -> dict[str, str]:
    """The `outer` table of a model whose decoder lies under this prefix, in the place of `model.`."""
    return {f"model.{part}": prefix + part for part in ("layers", "embed_tokens", "norm")} | {HEAD: head}
