"""Sorting a checkpoint's tensors into shards by the ranks that need them. No tensor is in two shards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

from mlaquant.checkpoint.copying import Contents
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.split_manifest import SplitManifest
from mlaquant.checkpoint.split_reader import CODES, expert_of
from mlaquant.checkpoint.tensors import Stored
from mlaquant.convert.stages import natural_order

SHARD_BYTES = 10**9
"""Small enough for several threads to share the work, and for a stopped job to lose little."""
_Tensor = TypeVar("_Tensor", bound=Contents)


def named_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Every tensor, with a stack of experts cut into its matrices."""
    tensors = {x.name: x for x in checkpoint.activation_scales}
    for name, weight in checkpoint.weights.items():
        tensors |= {name: weight} if isinstance(weight, Stored) else {part.name: part for part in weight.parts}
    return tensors


def sort_tensors(
    checkpoint: Checkpoint, tensors: Mapping[str, Stored], manifest: SplitManifest
) -> Iterator[tuple[str, list[int], dict[str, Stored]]]:
    """Each shard's name, its ranks and its tensors."""
    holders = defaultdict[tuple[int, int], set[int]](set)
    for layer in range(checkpoint.architecture.layers):
        for rank, experts in enumerate(manifest.by_rank(layer)):
            for expert in experts:
                holders[layer, expert].add(rank)
    kinds, everyone = defaultdict[tuple[str, tuple[int, ...]], dict[str, Stored]](dict), tuple(range(manifest.ranks))
    for name, tensor in tensors.items():
        if (place := expert_of(name, checkpoint.architecture)) is None:
            kinds["shared", everyone][name] = tensor
        elif name.rpartition(".")[2] not in CODES:
            kinds["scales", everyone][name] = tensor
        else:
            ranks = tuple(sorted(holders[place]))
            kinds["replicas" if len(ranks) > 1 else f"experts-{ranks[0]:02}", ranks][name] = tensor
    numbers = defaultdict[str, int](int)
    for (kind, ranks), held in sorted(kinds.items(), key=lambda item: item[0]):
        for shard in cut(held):
            numbers[kind] += 1
            yield f"{kind}-{numbers[kind]:05}.safetensors", list(ranks), shard


def cut(tensors: Mapping[str, _Tensor]) -> list[dict[str, _Tensor]]:
    shards, room = list[dict[str, _Tensor]](), -1
    for name in sorted(tensors, key=natural_order):
        if (size := sum(part.nbytes for part in tensors[name].parts)) > room:
            shards, room = [*shards, {}], SHARD_BYTES
        shards[-1][name], room = tensors[name], room - size
    return shards
