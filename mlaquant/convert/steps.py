"""The units of work of a conversion. Each reads some source tensors and writes whole output tensors."""

import math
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
from mlaquant.formats.floats import all_finite, largest_magnitude
from mlaquant.quant.data_free import quantize_matrix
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
        shard.put(self.spec.name, self._pieces(lane), lane)
        return Counter()

    def _pieces(self, lane: Lane) -> Iterator[Tensor]:
        for name, part in self.parts.items():
            checked = name.endswith(".weight") and self.spec.dtype in FLOATS
            pieces = [lane.values(part).to(torch.bfloat16)] if isinstance(part, Packed) else lane.chunks(part)
            for piece in pieces:
                if checked and not all_finite(piece.view(DTYPES[self.spec.dtype])):
                    raise not_finite(name)
                yield piece


@dataclass(frozen=True)
class Quantize:
    """The matrices of one fused group, quantized as one so that they share their global scale."""

    matrices: Mapping[str, Stored]
    gain: Stored | None
    """The weight of the norm that feeds them, for a method that uses it."""
    scheme: Scheme
    method: str

    @property
    def reads(self) -> list[Stored]:
        return [*self.matrices.values(), *([self.gain] if self.gain else [])]

    @cached_property
    def writes(self) -> list[Spec]:
        return [spec for name, x in self.matrices.items() for spec in packed_specs(name, x.shape, self.scheme)]

    def run(self, lane: Lane, shard: ShardWriter) -> Counter[str]:
        rows = [matrix.shape[0] for matrix in self.matrices.values()]
        weight = lane.load_rows(list(self.matrices.values()))
        amax = largest_magnitude(weight)
        if not math.isfinite(amax):
            parts = zip(self.matrices, weight.split(rows), strict=True)
            raise not_finite(next(f"{module}.weight" for module, part in parts if not all_finite(part)))
        fallbacks = Counter[str]()
        gain = lane.load(self.gain) if self.gain else None
        result = quantize_matrix(weight, amax, gain, self.scheme, self.method, fallbacks)
        tensors = [tensor for matrix in result.split(rows) for tensor in packed_tensors(matrix, self.scheme)]
        for spec, tensor in zip(self.writes, tensors, strict=True):
            shard.put(spec.name, [tensor], lane)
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
