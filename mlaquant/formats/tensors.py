"""Tensors as safetensors files describe them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
}
FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * DTYPES[self.dtype].itemsize


@dataclass(frozen=True, slots=True)
class TensorRef(TensorSpec):
    """A tensor, or a run of its rows, and where its bytes start."""

    path: Path
    offset: int

    @property
    def parts(self) -> tuple["TensorRef", ...]:
        return (self,)

    def rows(self, start: int, stop: int) -> "TensorRef":
        """Rows of the tensor seen as a matrix; for a stack of matrices, they run through the stack."""
        width = self.shape[-1]
        offset = self.offset + start * width * DTYPES[self.dtype].itemsize
        return replace(self, shape=(stop - start, width), offset=offset)


@dataclass(frozen=True, slots=True)
class Strided(TensorRef):
    """Every `step`-th row from `first` on of another matrix, or of its transpose. `TensorIO` gathers its bytes.

    Its `offset` marks out a share of that matrix's bytes, for those who read them in any order.
    """

    matrix: TensorRef
    transposed: bool
    first: int
    step: int

    def rows(self, start: int, stop: int) -> "Strided":
        return replace(self, shape=(stop - start, self.shape[-1]), first=self.first + start * self.step)


@dataclass(frozen=True, slots=True)
class Picked(TensorRef):
    """Some of the equal slices that lie end to end in another tensor. `TensorIO` reads them one after the other."""

    whole: TensorRef
    indices: tuple[int, ...]
    slice_bytes: int


@dataclass(frozen=True, slots=True)
class Edited(TensorRef):
    """What a function makes of a small tensor. `TensorIO` calls it at each reading."""

    whole: TensorRef
    edit: Callable[[torch.Tensor], torch.Tensor]
