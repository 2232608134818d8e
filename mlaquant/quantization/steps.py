"""The units of work of a conversion. Each reads some source tensors and writes whole output tensors.

Steps are made from the source's headers alone. Every output header is therefore known in advance, and workers write
their results at fixed offsets, in any order.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from mlaquant.algorithms.data_free import quantize_batch
from mlaquant.checkpoint.output.shard_writer import ShardWriter
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.stacks import FUSED
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.checkpoint.weights import Weight, module_of
from mlaquant.config.quantization import SOLVERS
from mlaquant.formats.base import Format
from mlaquant.formats.floats import all_finite, largest_magnitudes
from mlaquant.formats.layouts import Packed, packed_specs
from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import Scheme
from mlaquant.formats.tensors import DTYPES, FLOATS, TensorRef, TensorSpec
from mlaquant.models import Naming, Role
from mlaquant.models.linears import Stack
from mlaquant.utils.errors import InputError, not_finite


class Step(Protocol):
    @property
    def reads(self) -> Sequence[TensorRef]:
        """Exactly what `run` reads."""

    @property
    def writes(self) -> Sequence[TensorSpec]: ...

    @property
    def needs_calibration(self) -> bool:
        """Whether calibration supplies the bytes, in the place of `run`."""

    def run(self, io: TensorIO, shard: ShardWriter) -> Counter[str]:
        """Do the work, and count the fallbacks."""


def on_disk(specs: list[TensorSpec], naming: Naming) -> list[TensorSpec]:
    """Steps are planned under the common names, and get their family's naming last."""
    return [replace(spec, name=naming.on_disk(spec.name)) for spec in specs] if naming else specs


@dataclass(frozen=True)
class Plain:
    """Writes one unquantized tensor, from weights that are copied bit for bit or turned into BF16."""

    spec: TensorSpec
    parts: Mapping[str, Weight]
    naming: Naming = field(default_factory=Naming)
    stack: Stack | None = None
    """Set if the parts are experts' matrices, and do not just lie end to end."""
    needs_calibration: ClassVar[bool] = False

    @property
    def reads(self) -> list[TensorRef]:
        return [x for part in self.parts.values() for x in part.parts]

    @property
    def writes(self) -> list[TensorSpec]:
        return on_disk([self.spec], self.naming)

    def run(self, io: TensorIO, shard: ShardWriter) -> Counter[str]:
        shard.put(self.writes, self._experts(io, self.stack) if self.stack else self._pieces(io), io)
        return Counter()

    def _experts(self, io: TensorIO, stack: Stack) -> Iterator[Tensor]:
        names, count = list(self.parts), len(stack.projections)
        for group in (names[start : start + count] for start in range(0, len(names), count)):
            matrices = [io.values(self.parts[name]).to(DTYPES[self.spec.dtype]) for name in group]
            if damaged := [name for name, x in zip(group, matrices, strict=True) if not all_finite(x)]:
                raise not_finite(self.naming.on_disk(damaged[0]))
            matrix = torch.stack(matrices, int(stack.interleaved)).flatten(0, 1)
            yield matrix.T.contiguous() if stack.transposed else matrix

    def _pieces(self, io: TensorIO) -> Iterator[Tensor]:
        for name, part in self.parts.items():
            checked = name.endswith(".weight") and self.spec.dtype in FLOATS
            copied = isinstance(part, TensorRef) and part.dtype == self.spec.dtype
            pieces = io.chunks(part.parts) if copied else iter([io.values(part).to(torch.bfloat16)])
            for piece in pieces:
                if checked and not all_finite(piece.view(DTYPES[self.spec.dtype])):
                    raise not_finite(self.naming.on_disk(name))
                yield piece


@dataclass(frozen=True)
class Quantize:
    """Quantizes a batch of fused groups of one shape, each as one matrix with one global scale."""

    groups: Sequence[Mapping[str, Weight]]
    gain: TensorRef | None
    """The weight of the norm that feeds them, for a method that uses it."""
    scheme: Scheme
    method: str
    gain_offset: float = 0.0
    naming: Naming = field(default_factory=Naming)
    fused: bool = False
    """Whether each group is an expert's, and is written as one matrix in which their rows alternate."""

    @cached_property
    def matrices(self) -> dict[str, Weight]:
        return {module: matrix for group in self.groups for module, matrix in group.items()}

    @property
    def reads(self) -> list[TensorRef]:
        return [
            *(part for matrix in self.matrices.values() for part in matrix.parts),
            *([self.gain] if self.gain else []),
        ]

    @cached_property
    def writes(self) -> list[TensorSpec]:
        """All codes, then all scales, then the small tensors, so that each kind is written at once."""
        specs = [packed_specs(module, matrix.shape, self.scheme) for module, matrix in self.matrices.items()]
        if self.fused:
            specs = [_fused_specs(group, self.scheme) for group in self.groups]
        return on_disk([spec for kind in zip(*specs, strict=True) for spec in kind], self.naming)

    @property
    def needs_calibration(self) -> bool:
        return self.method in SOLVERS

    def run(self, io: TensorIO, shard: ShardWriter) -> Counter[str]:
        weight, amax = _load_groups(io, self.matrices, len(self.groups), self.naming)
        fallbacks = Counter[str]()
        gain = io.load(self.gain).float() + self.gain_offset if self.gain else None
        for specs, tensor in self.pieces(0, quantize_batch(weight, amax, gain, self.scheme, self.method, fallbacks)):
            shard.put(specs, [tensor], io)
        return fallbacks

    def pieces(self, first: int, result: Quantized) -> Iterator[tuple[Sequence[TensorSpec], Tensor]]:
        """The tensors and their bytes, for a run of the groups that starts at `first`."""
        rows = [matrix.shape[0] for matrix in self.groups[0].values()]
        tensors = self.scheme.format.serialize(result, rows, self.scheme)
        if self.fused:
            tensors = [x.unflatten(1, (len(rows), -1)).transpose(1, 2).contiguous() for x in tensors[:2]]
        return self.with_specs(first, tensors)

    def with_specs(self, first: int, tensors: Sequence[Tensor]) -> Iterator[tuple[Sequence[TensorSpec], Tensor]]:
        """`tensors` has the codes of a run of the groups, then their scales, and so on."""
        modules = 1 if self.fused else len(self.groups[0])
        for kind, tensor in enumerate(tensors):
            start = (kind * len(self.groups) + first) * modules
            yield self.writes[start : start + len(tensors[0]) * modules], tensor


def _fused_specs(group: Mapping[str, Weight], scheme: Scheme) -> list[TensorSpec]:
    """Codes and scales, under vLLM's names."""
    module, (rows, columns) = next((module, matrix.shape) for module, matrix in group.items())
    start = f"{module_of(module)}.{next(name for name, members in FUSED.items() if len(members) == len(group))}"
    parts = list(scheme.format.parts(module, (rows * len(group), columns), scheme).items())
    return [TensorSpec(f"{start}_{part}", *form) for part, form in parts[:2]]


def _load_groups(io: TensorIO, matrices: Mapping[str, Weight], count: int, naming: Naming) -> tuple[Tensor, Tensor]:
    """[count, N, K], and each entry's largest magnitude. Quantized matrices are decoded, exactly."""
    weights = list(matrices.values())
    weight = io.values_flat(weights).view(count, -1, weights[0].shape[1])
    amax = largest_magnitudes(weight)
    if not all_finite(amax):
        damaged = next(module for module, x in matrices.items() if not all_finite(io.values(x)))
        raise not_finite(naming.on_disk(f"{damaged}.weight"))
    return weight, amax


@dataclass(frozen=True)
class Encode:
    """Rounds a fused group to nearest, in a format so wide that it takes no method."""

    group: Mapping[str, Weight]
    scheme: Scheme
    naming: Naming = field(default_factory=Naming)
    needs_calibration: ClassVar[bool] = False

    @property
    def matrices(self) -> Mapping[str, Weight]:
        return self.group

    @property
    def reads(self) -> list[TensorRef]:
        return [part for matrix in self.group.values() for part in matrix.parts]

    @cached_property
    def writes(self) -> list[TensorSpec]:
        specs = [spec for module, x in self.group.items() for spec in packed_specs(module, x.shape, self.scheme)]
        return on_disk(specs, self.naming)

    def run(self, io: TensorIO, shard: ShardWriter) -> Counter[str]:
        (weight,), amax = _load_groups(io, self.group, 1, self.naming)
        matrices = weight.split([x.shape[0] for x in self.group.values()])
        for spec, tensor in zip(self.writes, self.scheme.format.encode_group(matrices, amax, self.scheme), strict=True):
            shard.put([spec], [tensor], io)
        return Counter()


class Scale(NamedTuple):
    place: str
    """Where calibration measures the largest magnitude."""
    format: Format
    reciprocal: bool = False


@dataclass(frozen=True)
class Scales:
    """A layer's input and KV cache scales."""

    scales: Mapping[TensorSpec, Scale]
    naming: Naming = field(default_factory=Naming)
    reads: ClassVar[Sequence[TensorRef]] = ()
    needs_calibration: ClassVar[bool] = True

    @property
    def writes(self) -> list[TensorSpec]:
        return on_disk(list(self.scales), self.naming)

    def run(self, io: TensorIO, shard: ShardWriter) -> Counter[str]:
        return Counter()

    def values(self, amax: Mapping[str, Tensor]) -> Tensor:
        found = {}
        for scale in set(self.scales.values()):
            value = scale.format.input_scales(amax[scale.place]).cpu()
            found[scale] = 1 / value if scale.reciprocal else value
        return torch.stack([found[scale] for scale in self.scales.values()])


@dataclass(frozen=True)
class Ones:
    """A layer's scales that a loader demands, and nothing reads."""

    specs: list[TensorSpec]
    naming: Naming = field(default_factory=Naming)
    reads: ClassVar[Sequence[TensorRef]] = ()
    needs_calibration: ClassVar[bool] = False

    @property
    def writes(self) -> list[TensorSpec]:
        return on_disk(self.specs, self.naming)

    def run(self, io: TensorIO, shard: ShardWriter) -> Counter[str]:
        shard.put(self.writes, [torch.ones(len(self.specs))], io)
        return Counter()


def plain_steps(checkpoint: Checkpoint, weights: Mapping[str, Weight]) -> list[Plain]:
    """Steps that write weights unquantized, under the names and shapes that engines and transformers load."""
    architecture = checkpoint.architecture
    family = architecture.family

    def is_routed(name: str) -> bool:
        return name.endswith(".weight") and architecture.role(module_of(name)) is Role.EXPERT

    quantized = (x for x in checkpoint.weights if x not in weights and is_routed(x) and not architecture.mtp_prefix(x))
    one_by_one = family.quirks.mix_no_stacks and any(quantized)
    steps, stacked = [], []
    for name, weight in weights.items():
        if family.stacked and is_routed(name) and (not one_by_one or architecture.mtp_prefix(name)):
            stacked.append(architecture.scheme_group(module_of(name)))
        else:
            steps.append(Plain(TensorSpec(name, _plain_dtype(weight), weight.shape), {name: weight}))
    for experts in dict.fromkeys(stacked):
        for name in family.stacked or ():
            projections = (stack := family.stacks[name]).projections
            names = [f"{experts}.{e}.{p}.weight" for e in range(architecture.experts) for p in projections]
            parts = {x: weights[x] for x in names if x in weights}  # `plan` has only a sample
            dtype, *others = {_plain_dtype(part) for part in parts.values()}
            if others:
                raise InputError(f"{experts} mixes {dtype} and {others[0]} matrices, which cannot be stacked.")
            rows, columns = parts[names[0]].shape
            sides = (columns, rows * len(projections)) if stack.transposed else (rows * len(projections), columns)
            spec = TensorSpec(
                experts.removesuffix(family.experts) + name, dtype, (len(parts) // len(projections), *sides)
            )
            steps.append(Plain(spec, parts, stack=stack if stack.transposed or stack.interleaved else None))
    return steps


def _plain_dtype(weight: Weight) -> str:
    return "BF16" if isinstance(weight, Packed) else weight.dtype
