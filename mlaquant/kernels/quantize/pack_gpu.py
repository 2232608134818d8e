"""The packing kernel for GPUs, in Triton: one pass from the weights to packed codes and scales.

FP8 and FP4 are made with integer operations, so GPUs without those types run it too.
"""

import threading
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.formats import fp8, nvfp4
from mlaquant.formats.base import TINY
from mlaquant.formats.packing import Quantized, pack_codes
from mlaquant.formats.scheme import Scheme

WEIGHTS_PER_PROGRAM = 2048
_LOWEST, _HIGHEST = tl.constexpr(nvfp4.MIN_SCALE), tl.constexpr(nvfp4.MAX_SCALE)
_FP8_NORMAL = tl.constexpr(fp8.SMALLEST_NORMAL)
_TINY = tl.constexpr(TINY)
_launching = threading.Lock()  # or every worker would compile the kernel for itself


def number_of(scheme: Scheme) -> tuple[str, float]:
    """The kernels' `kind`, and their `largest`, which for integers also says where their range ends."""
    format = scheme.format
    kind = "int with signed scales" if format.signed_scales else "int"
    return format.name if format.number_type == "float" else kind, format.largest


@triton.jit
def _round_bits(value: tl.tensor, dropped: tl.constexpr) -> tl.tensor:
    """The bits of a positive float32 without its last `dropped`, rounded to nearest even."""
    bits = value.to(tl.int32, bitcast=True)
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped


@triton.jit
def candidate(ideal: tl.tensor, choice: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == "nvfp4":
        stepped = _round_bits(tl.minimum(tl.maximum(ideal, _LOWEST), _HIGHEST), 20) + choice.to(tl.int32)
        scale = tl.minimum(tl.maximum((stepped << 20).to(tl.float32, bitcast=True), _LOWEST), _HIGHEST)
    elif kind == "fp8":
        scale = (tl.maximum(ideal * choice, _TINY).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    elif kind == "int":
        scale = (_round_bits(tl.maximum(ideal * choice, _TINY), 16) << 16).to(tl.float32, bitcast=True)
    else:
        scale = (_round_bits(tl.maximum(ideal * tl.abs(choice), _TINY), 16) << 16).to(tl.float32, bitcast=True)
        scale = tl.where(choice < 0, -scale, scale)
    return scale


@triton.jit
def nearest(scaled: tl.tensor, kind: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    """Adding and subtracting a large number rounds to nearest even. For FP4, `scaled` is a magnitude."""
    if kind == "nvfp4":
        kept = tl.minimum(scaled, largest)
        power = tl.maximum(kept, 1.0).to(tl.int32, bitcast=True) & 0x7F800000
        shift = (power + (22 << 23)).to(tl.float32, bitcast=True)
    elif kind == "fp8":
        kept = tl.minimum(tl.maximum(scaled, -largest), largest)
        power = tl.maximum(tl.abs(kept), _FP8_NORMAL).to(tl.int32, bitcast=True) & 0x7F800000
        shift = (power + (20 << 23 | 1 << 22)).to(tl.float32, bitcast=True)
    else:
        kept = tl.minimum(tl.maximum(scaled, -largest - 0.5), largest - 0.5)
        shift = 1.5 * 2**23
    return (kept + shift) - shift


@triton.jit
def nearest_signed(scaled: tl.tensor, kind: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    if kind == "nvfp4":
        magnitude = nearest(tl.abs(scaled), kind, largest)
        value = tl.where(scaled < 0, -magnitude, magnitude)
    else:
        value = nearest(scaled, kind, largest)
    return value


@triton.jit
def e2m1_code(magnitude: tl.tensor, negative: tl.tensor) -> tl.tensor:
    code = tl.where(magnitude < 1, (magnitude * 2).to(tl.int32), (magnitude.to(tl.int32, bitcast=True) >> 22) - 252)
    return code | tl.where(negative, 8, 0)


@triton.constexpr_function
def _offset(largest: float) -> int:
    return round(largest + 0.5)


@triton.jit
def code_of(value: tl.tensor, kind: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    """Of a value that `nearest_signed` gave."""
    if kind == "nvfp4":
        code = e2m1_code(tl.abs(value), value < 0)
    elif kind == "fp8":
        size = tl.abs(value)
        code = tl.where(size < _FP8_NORMAL, (size * 512).to(tl.int32), (size.to(tl.int32, bitcast=True) >> 20) - 960)
        code |= tl.where(value < 0, 128, 0)
    else:
        code = value.to(tl.int32) + _offset(largest)
    return code


@triton.jit(do_not_specialize=["count", "groups_in_row"])
def _pack(
    source: tl.tensor,
    global_scales: tl.tensor,
    importance: tl.tensor,
    choices: tl.tensor,
    codes: tl.tensor,
    scale_bits: tl.tensor,
    count: int,
    groups_in_row: int,
    emphasis: float,
    kind: tl.constexpr,
    largest: tl.constexpr,
    nibbles: tl.constexpr,
    size: tl.constexpr,
    tile: tl.constexpr,
    tries: tl.constexpr,
) -> None:
    """Each program takes `tile` of the `count` groups of one matrix. Without `nibbles`, a code takes a byte."""
    matrix = tl.program_id(1).to(tl.int64)
    in_matrix = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    group, inside, column = matrix * count + in_matrix, in_matrix < count, tl.arange(0, size)[None, :]
    global_scale = tl.load(global_scales + matrix)
    divisor = global_scale * largest
    weight = tl.load(source + group * size + column, mask=inside, other=0)
    if weight.dtype == tl.int16:  # BF16
        weight = (weight.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        weight = weight.to(tl.float32)

    # div_rn, since Triton's `/` is approximate and the CPU must give the same bytes.
    amax = tl.max(tl.abs(weight), 1, keep_dims=True)
    ideal = tl.where(amax > 0, tl.div_rn(amax, tl.zeros_like(amax) + divisor), 1.0)
    scale = candidate(ideal, tl.load(choices), kind)

    if tries > 1:
        unit = 1.0 / tl.maximum(amax, _TINY)
        squares = (weight * unit) * (weight * unit)
        factor = emphasis / tl.maximum(tl.sum(squares, 1, keep_dims=True) / size, _TINY)
        weights = tl.load(importance + (in_matrix % groups_in_row) * size + column) * (1.0 + factor * squares)
        lowest = tl.full((tile, 1), float("inf"), tl.float32)
        for index in tl.static_range(tries):
            trial = candidate(ideal, tl.load(choices + index), kind)
            scaled = (tl.abs(weight) if kind == "nvfp4" else weight) * (1.0 / (trial * global_scale))
            error = nearest(scaled, kind, largest) - scaled
            step = trial * global_scale * unit
            cost = tl.sum(weights * error * error, 1, keep_dims=True) * step * step
            scale = tl.where(cost < lowest, trial, scale)
            lowest = tl.minimum(cost, lowest)

    scaled = tl.div_rn(weight, tl.zeros_like(weight) + scale * global_scale)
    bits = scale.to(tl.int32, bitcast=True)
    if kind == "nvfp4":
        code = e2m1_code(nearest(tl.abs(scaled), kind, largest), scaled < 0)
        tl.store(scale_bits + group, ((bits >> 20) - (120 << 3)).to(tl.uint8), mask=inside)
    else:
        code = code_of(nearest(scaled, kind, largest), kind, largest)
        tl.store(scale_bits + group, (bits >> 16).to(tl.int16), mask=inside)
    if nibbles:
        even, odd = tl.split(tl.reshape(code, (tile, size // 2, 2)))
        pair = tl.arange(0, size // 2)[None, :]
        tl.store(codes + group * (size // 2) + pair, (even | odd << 4).to(tl.uint8), mask=inside)
    else:
        tl.store(codes + group * size + column, code.to(tl.uint8), mask=inside)


@cache
def on_device(choices: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(choices, dtype=torch.float32, device=device)


def pack(weight: Tensor, scheme: Scheme, global_scales: Tensor, importance: Tensor | None) -> Quantized:
    """As `pack_reference.pack`."""
    count, rows, columns = weight.shape
    size, fp4, nibbles = scheme.group_size, scheme.format is nvfp4.NVFP4, scheme.format.bits == 4
    codes = weight.new_empty(count, rows, columns // (1 + nibbles), dtype=torch.uint8)
    scales = weight.new_empty(count, rows, columns // size, dtype=scheme.format.scale_dtype)
    tile, groups = WEIGHTS_PER_PROGRAM // size, rows * columns // size
    source = weight.view(torch.int16) if weight.dtype == torch.bfloat16 else weight
    globals_there, scale_bits = global_scales.to(weight.device), scales.view(torch.uint8 if fp4 else torch.int16)
    with _launching, torch.cuda.device_of(weight):
        choices = on_device(scheme.format.search_candidates, weight.device)
        tries = 1 if importance is None else len(choices)
        _pack[triton.cdiv(groups, tile), count](
            source,
            globals_there,
            importance,
            choices,
            codes,
            scale_bits,
            groups,
            columns // size,
            scheme.format.emphasis,
            *number_of(scheme),
            nibbles,
            size,
            tile,
            tries,
        )
    return Quantized(codes if nibbles else pack_codes(codes, scheme.format.bits), scales, global_scales)
