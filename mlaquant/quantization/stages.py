"""Sorting steps into stages, one for each layer, and each stage into shards of its own."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from mlaquant.checkpoint.files import numbered_shards
from mlaquant.models import split_layer
from mlaquant.models.names import natural_order
from mlaquant.quantization.steps import Step

MIN_SHARD_BYTES, MAX_SHARD_BYTES = 10**8, 5 * 10**9
PARALLEL_SHARDS = 4
"""Linux lets one thread at a time write a file, so a layer of any size is spread over several."""
OUTSIDE_LAYERS = "embeddings and head"


@dataclass(frozen=True, eq=False)
class Stage:
    layer: int | None
    shards: dict[str, list[Step]]

    @property
    def name(self) -> str:
        return OUTSIDE_LAYERS if self.layer is None else f"layer {self.layer}"

    @property
    def steps(self) -> list[Step]:
        return [step for steps in self.shards.values() for step in steps]

    @cached_property
    def read_bytes(self) -> int:
        return sum(stored.nbytes for step in self.steps for stored in step.reads)

    @cached_property
    def written_bytes(self) -> int:
        return sum(spec.nbytes for step in self.steps for spec in step.writes)


def into_stages(steps: Iterable[Step], consolidated: bool = False) -> list[Stage]:
    """The order follows from names alone, so the source's sharding leaves no mark on the output."""
    layers: dict[int, list[Step]] = defaultdict(list)
    for step in sorted(steps, key=lambda step: natural_order(step.writes[0].name)):
        layer, _ = split_layer(step.writes[0].name)
        layers[-1 if layer is None else layer].append(step)
    cut = {layer: _cut(layers[layer]) for layer in sorted(layers)}
    names = iter(numbered_shards(sum(map(len, cut.values())), consolidated))
    return [
        Stage(None if layer < 0 else layer, {next(names): shard for shard in shards}) for layer, shards in cut.items()
    ]


def _cut(steps: list[Step]) -> list[list[Step]]:
    """Runs of steps of about equal size."""
    sizes = [sum(spec.nbytes for spec in step.writes) for step in steps]
    total = max(1, sum(sizes))
    count = max(min(PARALLEL_SHARDS, -(-total // MIN_SHARD_BYTES)), -(-total // MAX_SHARD_BYTES))
    shards: dict[int, list[Step]] = defaultdict(list)
    for step, start in zip(steps, accumulate(sizes, initial=0), strict=False):
        shards[start * count // total].append(step)
    return list(shards.values())
