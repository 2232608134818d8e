"""Steps that pass a source's quantized matrices through to the output, without rounding them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from mlaquant.algorithms.data_free import quantize_batch
from mlaquant.checkpoint.output.shard_writer import ShardWriter
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.checkpoint.weights import Weight
from mlaquant.formats.base import Stack
from mlaquant.formats.layouts import Packed, specs_of
from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import Scheme
from mlaquant.formats.tensors import TensorRef, TensorSpec
from mlaquant.models import Naming
from mlaquant.quantization.steps import Encode, Quantize, Step, on_disk


def passes_through(group: Mapping[str, Weight], scheme: Scheme) -> bool:
    """Whether a fused group's codes mean the same in the scheme, so that they need no rounding."""
    packed = only_packed(group).values()
    alike = len({(x.format, x.scales.dtype) for x in packed}) == 1 or not scheme.packs_codes
    return len(packed) == len(group) and alike and all(x.format.passes_through(x, scheme) for x in packed)


def rounds(step: Step) -> bool:
    """Whether a step quantizes its matrices, and does not pass them through."""
    return type(step) in (Quantize, Encode)


def only_packed(matrices: Mapping[str, Weight]) -> dict[str, Packed]:
    return {module: matrix for module, matrix in matrices.items() if isinstance(matrix, Packed)}


@dataclass(frozen=True)
class Copy:
    """Copies quantized matrices bit for bit, under the names of a scheme's layout."""

    matrices: Mapping[str, Packed]
    scheme: Scheme
    naming: Naming = field(default_factory=Naming)
    needs_calibration: ClassVar[bool] = False

    @property
    def reads(self) -> list[TensorRef]:
        return [part for matrix in self.matrices.values() for part in matrix.parts]

    @cached_property
    def writes(self) -> list[TensorSpec]:
        specs = []
        for module, matrix in self.matrices.items():
            specs += specs_of(module, matrix.format.copied_parts(matrix, self.scheme))
        return on_disk(specs, self.naming)

    def run(self, io: TensorIO, shard: ShardWriter) -> Counter[str]:
        tensors = (tensor for x in self.matrices.values() for tensor in x.format.copy(x, self.scheme, io.load))
        for spec, tensor in zip(self.writes, tensors, strict=True):
            shard.put([spec], [tensor], io)
        return Counter()


@dataclass(frozen=True)
class Convert(Quantize):
    """Keeps the codes of fused groups, and rewrites their scales. Only what the scheme cannot hold is rounded."""

    @property
    def needs_calibration(self) -> bool:
        return False

    def run(self, io: TensorIO, shard: ShardWriter) -> Counter[str]:
        stack = Stack(list(only_packed(self.matrices).values()), len(self.groups), io)
        fallbacks = Counter[str]()

        def quantize(matrix: Tensor) -> Quantized:
            amax = matrix.abs().max()[None].cpu()
            return quantize_batch(matrix[None], amax, None, self.scheme, self.method, fallbacks)

        tensors = stack.weights[0].format.convert(stack, self.scheme, quantize, fallbacks)
        for specs, tensor in self.with_specs(0, tensors):
            shard.put(specs, [tensor], io)
        return +fallbacks
