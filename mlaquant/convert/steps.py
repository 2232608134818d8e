"""The units of work of a conversion. Each reads some source tensors and writes whole output tensors."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from mlaquant.checkpoint.layouts import Packed, packed_specs, packed_tensors
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensors import DTYPES, FLOATS, Spec, Stored
from mlaquant.checkpoint.transfer import Lane
from mlaquant.checkpoint.weights import STACKS, Weight, module_of
from mlaquant.checkpoint.writer import ShardWriter
from mlaquant.errors import InputError
from mlaquant.families import Role
from mlaquant.formats.floats import all_finite, largest_magnitudes
from mlaquant.quant.data_free import quantize_batch
from mlaquant.scheme import Scheme


class Step(Protocol):
    @property
    def reads(self) -> Sequence[Stored]:
        """Exactly what `run` reads."""

    @property
    def writes(self) -> Sequence[Spec]: ...

    def run(self, lane: Lane, shard: ShardWriter) -> Counter[str]:
        """Do the work, and count the fallbacks."""


def not_finite(name: str) -> InputError:
    return InputError(f"{name} holds NaN or infinity. The checkpoint is damaged: mend it, or download it again.")


@dataclass(frozen=True)
class Plain:
    """One unquantized tensor, put together from weights that are copied bit for bit or decoded to BF16."""

    spec: Spec
    parts: Mapping[str, Weight]

    @property
    def reads(self) -> list[Stored]:
        return [x for part in self.parts.values() for x in part.parts]

    @property
    def writes(self) -> list[Spec]:
        return [self.spec]

    def run(self, lane: Lane, shard: ShardWriter) -> Counter[str]:
        shard.put(self.writes, self._pieces(lane), lane)
        return Counter()

    def _pieces(self, lane: Lane) -> Iterator[Tensor]:
        for name, part in self.parts.items():
            checked = name.endswith(".weight") and self.spec.dtype in FLOATS
            pieces = [lane.values(part).to(torch.bfloat16)] if isinstance(part, Packed) else lane.chunks([part])
            for piece in pieces:
                if checked and not all_finite(piece.view(DTYPES[self.spec.dtype])):
                    raise not_finite(name)
                yield piece


@dataclass(frozen=True)
class Quantize:
    """A batch of fused groups of one shape. Each is quantized as one matrix, with one global scale."""

    groups: Sequence[Mapping[str, Stored]]
    gain: Stored | None
    """The weight of the norm that feeds them, for a method that uses it."""
    scheme: Scheme
    method: str

    @cached_property
    def matrices(self) -> dict[str, Stored]:
        return {module: matrix for group in self.groups for module, matrix in group.items()}

    @property
    def reads(self) -> list[Stored]:
        return [*self.matrices.values(), *([self.gain] if self.gain else [])]

    @cached_property
    def writes(self) -> list[Spec]:
        """All codes, then all scales, then the small tensors, so that each kind is written at once."""
        specs = [packed_specs(module, matrix.shape, self.scheme) for module, matrix in self.matrices.items()]
        return [spec for kind in zip(*specs, strict=True) for spec in kind]

    def run(self, lane: Lane, shard: ShardWriter) -> Counter[str]:
        rows, count = [matrix.shape[0] for matrix in self.groups[0].values()], len(self.matrices)
        weight = lane.load_flat(self.reads[:count]).view(len(self.groups), sum(rows), -1)
        amax = largest_magnitudes(weight)
        if not all_finite(amax):
            raise not_finite(next(f"{m}.weight" for m, x in self.matrices.items() if not all_finite(lane.load(x))))
        fallbacks = Counter[str]()
        gain = lane.load(self.gain) if self.gain else None
        result = quantize_batch(weight, amax, gain, self.scheme, self.method, fallbacks)
        for kind, tensor in enumerate(packed_tensors(result, rows, self.scheme)):
            shard.put(self.writes[kind * count : (kind + 1) * count], [tensor], lane)
        return fallbacks


def plain_steps(checkpoint: Checkpoint, weights: Mapping[str, Weight]) -> list[Plain]:
    """Steps that write weights unquantized, under the names and shapes that engines and transformers load."""
    architecture = checkpoint.architecture
    family = architecture.family
    steps, stacked = [], []
    for name, weight in weights.items():
        if family.stacked and name.endswith(".weight") and architecture.role(module_of(name)) is Role.EXPERT:
            stacked.append(architecture.scheme_group(module_of(name)))
        else:
            steps.append(Plain(Spec(name, _plain_dtype(weight), weight.shape), {name: weight}))
    for experts in dict.fromkeys(stacked):
        for stack, projections in zip(family.stacked or (), STACKS, strict=True):
            names = [f"{experts}.{e}.{p}.weight" for e in range(architecture.experts) for p in projections]
            parts = {name: weights[name] for name in names}
            dtype, *others = {_plain_dtype(part) for part in parts.values()}
            if others:
                raise InputError(f"{experts} mixes {dtype} and {others[0]} matrices, which cannot be stacked.")
            rows, columns = parts[names[0]].shape
            shape = (architecture.experts, rows * len(projections), columns)
            steps.append(Plain(Spec(experts.removesuffix(family.experts) + stack, dtype, shape), parts))
    return steps


def _plain_dtype(weight: Weight) -> str:
    return "BF16" if isinstance(weight, Packed) else weight.dtype
