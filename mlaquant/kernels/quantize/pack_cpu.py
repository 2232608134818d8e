"""The packing kernel for CPUs, in Numba. It releases the GIL, so the layer loop's threads run it at once.

A tile of groups is transposed, so that each inner loop runs across groups: it then holds no reduction and
no branch, and compiles to vector instructions.
"""

from typing import Any

import numpy as np
import torch
from numba import njit, types
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import int32 as i32
from numpy.typing import NDArray
from torch import Tensor

from mlaquant.formats import nvfp4
from mlaquant.formats.base import TINY
from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import Scheme
from mlaquant.utils.devices import host_bytes

Array = NDArray[Any]
TILE = 64
# No "arcp" or "reassoc": division must be exact, and adding then subtracting a constant must round.
kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath={"nnan", "ninf", "nsz", "contract"})


@intrinsic
def bits_of(context: Any, value: Any = None) -> Any:
    return types.int32(types.float32), lambda c, builder, _, a: builder.bitcast(a[0], c.get_value_type(types.int32))


@intrinsic
def from_bits(context: Any, bits: Any = None) -> Any:
    """A float32 from its bits, or from a BF16 value's if they are 16."""

    def generate(c: Any, builder: Any, _: Any, arguments: Any) -> Any:
        (value,), word = arguments, c.get_value_type(types.int32)
        if bits.bitwidth == 16:
            value = builder.shl(builder.zext(value, word), word(16))
        return builder.bitcast(value, c.get_value_type(types.float32))

    return types.float32(bits), generate


@kernel
def _round_bits(value: Any, dropped: int) -> Any:
    """The bits of a positive float32 without its last `dropped`, rounded to nearest even."""
    bits = bits_of(value)
    return i32((bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped)


@kernel
def _nearest_e2m1(size: Any) -> Any:
    """Adding 2^22 times the value's power of two pushes out all but its first mantissa bit."""
    size = min(size, f32(nvfp4.LARGEST))
    shift = from_bits(i32((bits_of(max(size, f32(1))) & 0x7F800000) + (22 << 23)))
    return (size + shift) - shift


@kernel
def _nearest_integer(scaled: Any, offset: Any) -> Any:
    return np.rint(min(max(scaled, -offset), offset - f32(1)))


@kernel
def e2m1_code(magnitude: Any, negative: Any) -> Any:
    code = i32(magnitude + magnitude) if magnitude < 1 else i32((bits_of(magnitude) >> 22) - 252)
    return i32(code | (8 if negative else 0))


@kernel
def candidate(ideal: Any, fp4: bool, choice: Any) -> Any:
    if fp4:
        low, high = f32(nvfp4.MIN_SCALE), f32(nvfp4.MAX_SCALE)
        stepped = _round_bits(min(max(ideal, low), high), 20) + i32(choice)
        return min(max(from_bits(i32(stepped << 20)), low), high)
    size = from_bits(i32(_round_bits(max(ideal * abs(choice), f32(TINY)), 16) << 16))
    return size if choice > 0 else -size


@kernel
def _candidate(amax: Array, fp4: bool, divisor: Any, choice: Any, scales: Array) -> None:
    for b in range(TILE):
        scales[b] = candidate(amax[b] / divisor if amax[b] > 0 else f32(1), fp4, choice)


@kernel
def _pack(
    source: Array,
    fp4: bool,
    code_bits: int,
    global_scale: Any,
    choices: Array,
    importance: Array,
    emphasis: Any,
    words: Array,
    scale_bits: Array,
) -> None:
    """`source` [groups, size] holds float bits, and `words` [groups, size * code_bits / 32] takes the codes.

    `importance` is [size, groups in a row + TILE]: transposed, and wrapped around by one tile.
    """
    count, size = source.shape
    offset = f32(1 << code_bits - 1)
    divisor = f32(nvfp4.LARGEST) * global_scale if fp4 else offset - f32(0.5)
    tile, weights = np.zeros((size, TILE), f32), np.zeros((size, TILE), f32)
    amax, scales, trial = np.zeros(TILE, f32), np.zeros(TILE, f32), np.zeros(TILE, f32)
    unit, factor, inverse = np.zeros(TILE, f32), np.zeros(TILE, f32), np.zeros(TILE, f32)
    cost, lowest, word, code = np.zeros(TILE, f32), np.zeros(TILE, f32), np.zeros(TILE, i32), np.zeros(TILE, i32)

    for first in range(0, count, TILE):
        here = min(TILE, count - first)
        rows = source[first : first + here]
        for j in range(size):
            for b in range(here):
                tile[j, b] = from_bits(rows[b, j])
        for b in range(TILE):
            amax[b] = 0
        for j in range(size):
            for b in range(TILE):
                amax[b] = max(amax[b], abs(tile[j, b]))
        _candidate(amax, fp4, divisor, choices[0], scales)

        if len(choices) > 1:
            for b in range(TILE):
                unit[b] = f32(1) / max(amax[b], f32(TINY))
                factor[b] = 0
            for j in range(size):
                for b in range(TILE):
                    relative = tile[j, b] * unit[b]
                    weights[j, b] = relative * relative
                    factor[b] += relative * relative
            for b in range(TILE):
                factor[b] = emphasis / max(factor[b] / f32(size), f32(TINY))
            column = first % (importance.shape[1] - TILE)
            for j in range(size):
                of_inputs = importance[j, column:]
                for b in range(TILE):
                    weights[j, b] = of_inputs[b] * (f32(1) + factor[b] * weights[j, b])

            for index in range(len(choices)):
                _candidate(amax, fp4, divisor, choices[index], trial)
                for b in range(TILE):
                    inverse[b] = f32(1) / (trial[b] * global_scale)
                    cost[b] = 0
                for j in range(size):
                    if fp4:
                        for b in range(TILE):
                            scaled = abs(tile[j, b]) * inverse[b]
                            error = _nearest_e2m1(scaled) - scaled
                            cost[b] += weights[j, b] * error * error
                    else:
                        for b in range(TILE):
                            scaled = tile[j, b] * inverse[b]
                            error = _nearest_integer(scaled, offset) - scaled
                            cost[b] += weights[j, b] * error * error
                for b in range(TILE):
                    step = trial[b] * global_scale * unit[b]
                    total = cost[b] * step * step
                    better = (index == 0) | (total < lowest[b])
                    lowest[b] = total if better else lowest[b]
                    scales[b] = trial[b] if better else scales[b]

        for b in range(here):
            bits = bits_of(scales[b])
            scale_bits[first + b] = (bits >> 20) - (120 << 3) if fp4 else bits >> 16
        for j in range(size):
            if fp4:
                for b in range(TILE):
                    scaled = tile[j, b] / (scales[b] * global_scale)
                    code[b] = e2m1_code(_nearest_e2m1(abs(scaled)), scaled < 0)
            else:
                for b in range(TILE):
                    code[b] = i32(_nearest_integer(tile[j, b] / scales[b], offset) + offset)
            place = i32(j * code_bits & 31)
            for b in range(TILE):
                word[b] |= i32(code[b] << place)
            if place + code_bits >= 32:  # the next word starts with what did not fit
                for b in range(here):
                    words[first + b, j * code_bits >> 5] = word[b]
                for b in range(TILE):
                    word[b] = code[b] >> i32(32 - place)


def pack(weight: Tensor, scheme: Scheme, global_scales: Tensor, importance: Tensor | None) -> Quantized:
    """As `pack_reference.pack`."""
    count, rows, columns = weight.shape
    size, fp4, bits = scheme.group_size, scheme.format is nvfp4.NVFP4, scheme.format.bits
    source = weight.view(torch.int16) if weight.dtype == torch.bfloat16 else weight.float().view(torch.int32)
    codes = host_bytes(count * rows * columns * bits // 8).view(count, rows, -1)
    scales = torch.empty(count, rows, columns // size, dtype=scheme.format.scale_dtype)
    choices = np.array(scheme.format.search_candidates, f32)
    if importance is None:
        choices, by_group = choices[:1], np.empty((size, 0), f32)
    else:
        by_group = importance.numpy().reshape(-1, size).T.take(range(columns // size + TILE), 1, mode="wrap")
    matrices = source.numpy().reshape(count, -1, size)
    words = codes.view(torch.int32).numpy().reshape(count, -1, size * bits // 32)
    scale_bits = scales.view(torch.uint8 if fp4 else torch.int16).numpy().reshape(count, -1)
    emphasis = f32(scheme.format.emphasis)
    for i, global_scale in enumerate(global_scales.numpy()):
        _pack(matrices[i], fp4, bits, global_scale, choices, by_group, emphasis, words[i], scale_bits[i])
    return Quantized(codes, scales, global_scales)
