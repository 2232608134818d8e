"""MXFP8: E4M3 weights with MXFP4's scales, a power of two for every 32 inputs.

In DeepSeek V4.1, 32 rows share each one, and they are called `scale`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlaquant.formats import fp8
from mlaquant.formats.base import EXPONENT_SCALES, Format, Load, Parts, Shape
from mlaquant.formats.encoding import Encoding, QuantizationArgs
from mlaquant.formats.mxfp4 import BLOCK, powers
from mlaquant.formats.scheme import Scheme

if TYPE_CHECKING:
    from torch import Tensor

    from mlaquant.formats.layouts import Packed
    from mlaquant.formats.tensors import TensorRef


class Mxfp8(Format):
    """It is read, but not written."""

    name = "mxfp8"
    bits = 8
    group_sizes = (BLOCK,)

    def parts(self, module: str, shape: Shape, scheme: Scheme) -> Parts:
        return {"weight": ("F8_E4M3", shape), "weight_scale": ("U8", (shape[0], shape[1] // BLOCK))}

    def declared_parts(self, module: str, shape: Shape, encoding: Encoding) -> Parts:
        codes, scales = super().declared_parts(module, shape, encoding).values()
        by_blocks = scales[0], (-(-shape[0] // BLOCK), scales[1][1])
        return {"weight": codes, encoding.scale: by_blocks if encoding.scale == "scale" else scales}

    def recognise(self, codes: TensorRef, scales: TensorRef, others: Mapping[str, TensorRef]) -> Shape | None:
        if codes.dtype != "F8_E4M3" or scales.dtype not in EXPONENT_SCALES or others:
            return None
        (rows, columns), grid = codes.shape, scales.shape
        fits = len(grid) == 2 and grid[0] in (rows, -(-rows // BLOCK)) and 0 < BLOCK * grid[1] == columns
        return codes.shape if fits else None

    def decode(self, weight: Packed, load: Load) -> Tensor:
        scales, rows = powers(load(weight.scales)), weight.shape[0]
        by_row = scales if len(scales) == rows else scales.repeat_interleave(BLOCK, 0)[:rows]
        return fp8.decode(load(weight.codes).view(-1, BLOCK), by_row.view(-1, 1)).view(weight.shape)

    def declared(self, args: QuantizationArgs) -> Encoding | None:
        return super().declared(args) if args.group == BLOCK and args.exponents else None


MXFP8 = Mxfp8()
