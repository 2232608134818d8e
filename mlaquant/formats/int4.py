"""INT4: the integer format that nvidia-modelopt writes too."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from mlaquant.formats.base import TINY
from mlaquant.formats.integer import Integer
from mlaquant.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

    from mlaquant.formats.layouts import Packed
    from mlaquant.formats.scheme import Scheme


class Int4(Integer):
    in_modelopt = True

    def __init__(self) -> None:
        # Feedback makes up for clipping, so the solver's go lower.
        search = (1.0, 1.12, 1.08, 1.04, 0.97, 0.94, 0.91, 0.88)
        super().__init__(4, search, gptq=(0.99, 1.035, 0.945, 0.9, 0.855, 0.81, 0.765, 0.72))

    def passes_through(self, weight: Packed, scheme: Scheme) -> bool:
        """W4A8 has the same tensors."""
        return isinstance(scheme.format, Int4) and super().passes_through(weight, replace(scheme, format=self))

    def quantize_with_modelopt(self, matrix: Tensor, group_size: int, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        from modelopt.torch.quantization.qtensor import INT4QTensor

        packed, reciprocals = INT4QTensor.quantize(matrix.float(), group_size)
        pairs = packed._quantized_data.view(len(reciprocals), -1)
        usable = reciprocals < 1 / TINY  # it divides by zero on an all-zero group
        codes = torch.where(usable, pairs << 4 | pairs >> 4, 0x88)  # it puts even columns in the high nibble
        scales = torch.where(usable, 1 / reciprocals, 1.0).bfloat16()
        return codes.view(len(matrix), -1), scales.view(len(matrix), -1)


INT4 = Int4()
