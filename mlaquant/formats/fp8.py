"""FP8: E4M3 weights, multiplied by a scale for the tensor, for each row or for each block."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from mlaquant.formats.base import EXPONENT_SCALES, FLOAT_SCALES, TINY, Format, Load, Operands, Parts, Shape, Stack
from mlaquant.formats.encoding import Encoding, QuantizationArgs
from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import COMPRESSED_TENSORS, MODELOPT, Scheme
from mlaquant.utils.errors import not_finite
from mlaquant.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

    from mlaquant.formats.layouts import Packed
    from mlaquant.formats.tensors import TensorRef

BLOCK = 128
LARGEST = 448.0
STATIC_ARGS = {"num_bits": 8, "type": "float", "dynamic": False}
"""In a quantization config, for whatever has stored scales."""
SMALLEST_NORMAL = 2.0**-6
_NAN_BITS = 0x7F
_MAGNITUDES = (*(math.ldexp(code % 8 + 8 * (code > 7), max(code // 8, 1) - 10) for code in range(_NAN_BITS)), math.nan)


def block_grid(weight_shape: Shape) -> tuple[int, int]:
    rows, columns = weight_shape
    return -(-rows // BLOCK), -(-columns // BLOCK)


def scale_grid(weight_shape: Shape, scales: Shape) -> tuple[int, int] | None:
    """The rows and columns that scales of this shape form, if they fit the weight at all.

    A count alone can mislead: with 16384 columns, there are as many blocks as rows.
    """
    grids = ((1, 1), (weight_shape[0], 1), block_grid(weight_shape))
    sizes = [size for size in scales if size != 1]
    return next((grid for grid in grids if [size for size in grid if size != 1] == sizes), None)


def decode(weight: Tensor, scales: Tensor) -> Tensor:
    """float32 [N, K] from scales in their grid. Blocks at the edges may be partial."""
    (rows, columns), scales, values = weight.shape, scales.float(), _floats(weight)
    if len(scales) not in (1, rows):
        scales = scales.repeat_interleave(BLOCK, 0)[:rows]
    if scales.shape[1] == 1:
        return values.mul_(scales)
    whole = columns // BLOCK
    values[:, : whole * BLOCK].unflatten(1, (whole, BLOCK)).mul_(scales[:, :whole, None])
    values[:, whole * BLOCK :].mul_(scales[:, -1:])
    return values


def _floats(codes: Tensor) -> Tensor:
    if not codes.is_cpu:
        return codes.float()
    return torch.from_numpy(_values().numpy().take(codes.view(torch.uint8).numpy()))  # faster than torch's cast


@cache
def _values() -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()


def is_nan(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) & _NAN_BITS == _NAN_BITS


def scale_for(amax: Tensor) -> Tensor:
    """The scale that puts a largest magnitude at the top of the range. That of zeros is 1."""
    return torch.where(amax == 0, 1.0, (amax.float() / LARGEST).clamp_min(TINY))


def encode(scaled: Tensor) -> Tensor:
    return scaled.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def power_below(sizes: Tensor) -> Tensor:
    """The largest power of two that is no larger, for positive float32 numbers."""
    return (sizes.view(torch.int32) & 0x7F800000).view(torch.float32)


def encode_blocks(weight: Tensor, powers: bool = False) -> tuple[Tensor, Tensor]:
    """E4M3 [N, K], and a float32 scale for each block. The last row of blocks may be partial.

    With `powers`, scales are rounded up to powers of two, so that values of four significant bits stay as they are.
    """
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, 0, 0, -rows % BLOCK))
    blocks = padded.view(-1, BLOCK, columns // BLOCK, BLOCK)
    scales = scale_for(blocks.abs().amax((1, 3), keepdim=True))
    if powers:
        below = power_below(scales)
        scales = torch.where(below < scales, 2 * below, below)
    return encode(blocks / scales).view(-1, columns)[:rows], scales[:, 0, :, 0]


def rounded(values: Tensor, scale: Tensor | float) -> Tensor:
    return encode(values / scale).float() * scale


class Fp8(Format):
    name = "fp8"
    bits = 8
    packing = "float-quantized"
    # Only compressed-tensors carries block FP8 to both vLLM and SGLang, so --format has no other layout.
    options = ("fp8",)
    group_sizes = (BLOCK,)

    values = _MAGNITUDES + tuple(-value for value in _MAGNITUDES)
    largest = LARGEST
    # A float's error hardly depends on its scale. This leaves room for feedback, and the kernels want eight.
    search_candidates, gptq_candidates = (4.0,), (4.0,) * 8

    def scheme(self, layout: str) -> Scheme:
        """modelopt's has one scale for a fused group, and one for its inputs. The others have blocks."""
        return Scheme(self, 0, layout, static_inputs=True) if layout == MODELOPT else Scheme(self, BLOCK, layout)

    def parts(self, module: str, shape: Shape, scheme: Scheme) -> Parts:
        return {"weight": ("F8_E4M3", shape), "weight_scale": ("F32", block_grid(shape) if scheme.group_size else ())}

    def declared_parts(self, module: str, shape: Shape, encoding: Encoding) -> Parts:
        grids: dict[int | str, Shape] = {"block": block_grid(shape), "channel": (shape[0], 1)}
        return {"weight": ("F8_E4M3", shape), encoding.scale: ("F32", grids.get(encoding.group, ()))}

    def recognise(self, codes: TensorRef, scales: TensorRef, others: Mapping[str, TensorRef]) -> Shape | None:
        if codes.dtype != "F8_E4M3" or scales.dtype not in FLOAT_SCALES + EXPONENT_SCALES or others:
            return None
        return codes.shape if scale_grid(codes.shape, scales.shape) else None

    def decode(self, weight: Packed, load: Load) -> Tensor:
        return decode(load(weight.codes), weight.fp8_scales(load))

    def operands(self, stack: Stack, routed: bool) -> Operands:
        """Each row has a scale for each block of columns, so that matrices of any height can be fused."""
        words, by_row = stack.codes().view(torch.int32), []
        for weight in stack.weights:
            (rows, columns), scales = weight.shape, weight.fp8_scales(stack.io.load)
            if len(scales) not in (1, rows):
                scales = scales.repeat_interleave(BLOCK, 0)[:rows]
            by_row.append(scales.expand(rows, -(-columns // BLOCK)))
        return Operands(self.name, words, torch.cat(by_row).view(stack.groups, words.shape[1], -1), BLOCK)

    def config_args(self, scheme: Scheme) -> tuple[dict[str, Any], dict[str, Any] | None]:
        if not scheme.group_size:
            return STATIC_ARGS, STATIC_ARGS
        symmetric = STATIC_ARGS | {"symmetric": True}
        weights = symmetric | {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
        return weights, symmetric | {"strategy": "group", "group_size": BLOCK, "dynamic": True}

    def modelopt_fields(self, scheme: Scheme) -> dict[str, Any]:
        return {"quant_algo": "FP8"}

    def declared(self, args: QuantizationArgs) -> Encoding | None:
        known_grid = args.strategy in ("tensor", "channel") or args.blocks == [BLOCK, BLOCK]
        if args.number == "FP8" and args.symmetric and known_grid:
            return Encoding(self, "weight_scale", args.strategy)
        return None

    def passes_through(self, weight: Packed, scheme: Scheme) -> bool:
        return scheme.format is self and scheme.group_size == BLOCK and weight.has_blocks

    def copied_parts(self, weight: Packed, scheme: Scheme) -> Parts:
        """compressed-tensors has the block scales in float32, and under its own name."""
        parts = super().copied_parts(weight, scheme)
        if scheme.layout != COMPRESSED_TENSORS:
            return parts
        codes = next(iter(parts))
        return {codes: parts[codes], "weight_scale": ("F32", block_grid(weight.shape))}

    def copy(self, weight: Packed, scheme: Scheme, load: Load) -> Iterator[Tensor]:
        for part, tensor in zip(weight.parts, super().copy(weight, scheme, load), strict=True):
            yield weight.factors(tensor) if part is weight.scales and scheme.layout == COMPRESSED_TENSORS else tensor

    def require_sound(self, weight: Packed, part: TensorRef, tensor: Tensor) -> None:
        if part is weight.codes and (tensor.view(torch.uint8) & _NAN_BITS).max() == _NAN_BITS:
            raise not_finite(part.name)

    def input_scales(self, amax: Tensor) -> Tensor:
        return scale_for(amax)

    def encode_group(self, matrices: Sequence[Tensor], amax: Tensor, scheme: Scheme) -> Iterator[Tensor]:
        scale = scale_for(amax).to(matrices[0].device)
        for matrix in matrices:
            yield from encode_blocks(matrix) if scheme.group_size else (encode(matrix.float() / scale), scale)

    # The solver reorders rows, so it gives each row of a block its own power of two. `serialize` finds a common one.

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float32

    def candidate_scales(self, ideal: Tensor, candidates: Sequence[float]) -> list[Tensor]:
        return [power_below((ideal * ratio).clamp_min(TINY)) for ratio in candidates]

    def encode(self, scaled: Tensor) -> Tensor:
        return encode(scaled).view(torch.uint8)

    def serialize(self, batch: Quantized, rows: Sequence[int], scheme: Scheme) -> list[Tensor]:
        """Only values below 2^-13 of their block's largest can change."""
        codes, grids = torch.empty_like(batch.codes), []
        for index in range(len(codes)):
            values = self.dequantize(Quantized(*(x[index : index + 1] for x in batch)), scheme)[0]
            own_codes, own_grids = zip(*(encode_blocks(x, powers=True) for x in values.split(list(rows))), strict=True)
            codes[index] = torch.cat([x.view(torch.uint8) for x in own_codes])
            grids.append(torch.cat(own_grids))
        return [codes, torch.stack(grids)]


FP8 = Fp8()
