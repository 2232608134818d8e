"""Which rank does which part of a stage."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, groupby
from typing import NamedTuple

from mlaquant.formats.tensors import TensorRef
from mlaquant.models import Architecture, Role
from mlaquant.quantization.passthrough import Copy
from mlaquant.quantization.stages import Stage
from mlaquant.quantization.steps import Encode, Quantize, Step
from mlaquant.utils.distributed import Ranks


class Part(NamedTuple):
    step: Step
    repeated: Sequence[TensorRef] = ()
    """What another rank's part of the same step reads too. The source's digest counts it once."""


def expert_number(module: str, architecture: Architecture) -> int | None:
    """The number of a routed expert, in an MTP layer too."""
    linear = architecture.linear(module)
    return int(module.split(".")[-2]) if linear and linear.role is Role.EXPERT else None


def own_parts(stage: Stage, architecture: Architecture, ranks: Ranks) -> tuple[dict[str, list[Part]], int]:
    """This rank's parts of each shard, and how many routed experts it quantizes in them.

    A rank has the same run of experts in every layer. Other steps go whole to the rank that has read the least.
    """
    parts: dict[str, list[Part]] = defaultdict(list)
    own_experts, bytes_read = ranks.share(architecture.experts), [0] * ranks.size
    experts: set[int | None] = set()
    for shard, steps in stage.shards.items():
        for step in steps:
            least_busy = bytes_read.index(min(bytes_read))
            groups = step.groups if isinstance(step, Quantize) else []
            numbers = [expert_number(next(iter(group)), architecture) for group in groups]
            if isinstance(step, Quantize) and any(number is not None for number in numbers):
                # A shared expert, which has no number, can be in a batch with routed ones.
                is_own = [ranks.rank == least_busy if x is None else x in own_experts for x in numbers]
                experts.update(compress(numbers, is_own))
                parts[shard] += _runs(step, is_own)
            else:
                bytes_read[least_busy] += sum(stored.nbytes for stored in step.reads)
                if least_busy == ranks.rank:
                    parts[shard].append(Part(step))
                    experts |= _copied_experts(step, architecture)
    return parts, len(experts - {None})


def _runs(step: Quantize, is_own: list[bool]) -> Iterator[Part]:
    """A part for each run of neighbouring groups that are this rank's."""
    start = 0
    for own, run in groupby(is_own):
        stop = start + len(list(run))
        if own:
            part = step if stop - start == len(is_own) else replace(step, groups=step.groups[start:stop])
            read_before = replace(step, groups=step.groups[:start]).reads if start else []
            yield Part(part, list(set(part.reads) & set(read_before)))
        start = stop


def _copied_experts(step: Step, architecture: Architecture) -> set[int | None]:
    """An expert that is copied or merely encoded counts for the rank that has its down_proj."""
    matrices = step.matrices if isinstance(step, Copy | Encode) else ()
    return {expert_number(name, architecture) for name in matrices if name.endswith(".down_proj")}
