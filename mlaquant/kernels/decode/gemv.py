"""Products for a few tokens, without tensor cores. A program fetches all its weights before it reads an input."""

import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode.bits import FP4_UNIT, FP8_UNIT, unpack, widen_scale
from mlaquant.kernels.decode.launch import launch, take_turn
from mlaquant.kernels.decode.operands import PER_WORD, Matrix, Norm

_BOOST = tl.constexpr(2.0**96)
"""Inputs are raised by this, so that their products with unpacked floats do not underflow."""
_WARPS = 1024
"""Enough to keep a large card busy."""
_REGISTERS = 64
"""For the weights and scales of one thread."""


@triton.jit
def _load(places: tl.tensor, lane: tl.tensor, end: tl.constexpr, units: tl.constexpr) -> tl.tensor:
    return tl.load(places) if end <= units else tl.load(places, mask=lane < units, other=0)


@triton.jit
def _fetch(
    data: tl.tensor, scales: tl.tensor, first: tl.tensor, rows: tl.tensor, start: tl.constexpr, columns: tl.constexpr,
    format: tl.constexpr, group: tl.constexpr, unit: tl.constexpr, lanes: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """[lanes, rows, …]. Each thread takes `unit` weights of every row: one word, or one wide load of floats.

    With lanes first and no wider loads of words, Triton lays weights and inputs out alike, and moves neither.
    """
    units: tl.constexpr = columns // unit
    lane = (start + tl.arange(0, lanes))[:, None, None]
    if format == "plain":
        places = data + first * columns + lane * unit + rows * columns + tl.arange(0, unit)[None, None, :]
        codes = _load(places, lane, start + lanes, units)
        steps = codes
    else:
        groups: tl.constexpr = (columns + group - 1) // group
        codes = _load(
            data + first * units + tl.max_contiguous(lane + rows * units, [1, 1, 1]), lane, start + lanes, units
        )
        steps = _load(scales + first * groups + lane // (group // unit) + rows * groups, lane, start + lanes, units)
    return codes, steps


@triton.jit
def _gemv(
    results: tl.tensor, inputs: tl.tensor, gain: tl.tensor, data: tl.tensor, scales: tl.tensor,
    global_scales: tl.tensor, bias: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    token_stride: int, slot_stride: int, epsilon: float, factor: float,
    slots: tl.constexpr, summed: tl.constexpr, height: tl.constexpr, columns: tl.constexpr, format: tl.constexpr,
    group: tl.constexpr, unit: tl.constexpr, lanes: tl.constexpr, block: tl.constexpr,
    gated: tl.constexpr, adds: tl.constexpr, overlap: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `block` rows for one slot, or for all `summed` slots of a token."""
    units: tl.constexpr = columns // unit
    chunks: tl.constexpr = (units + lanes - 1) // lanes
    width: tl.constexpr = height // 2 if gated else height
    outputs: tl.constexpr = block // 2 if gated else block
    jobs = tl.num_programs(0) // (height // block)
    job, top, rows = tl.program_id(0) % jobs, tl.program_id(0) // jobs * outputs, tl.arange(0, block)
    if gated:
        rows = rows // 2 + rows % 2 * width

    if experts is not None:
        take_turn(overlap)
    indices, fetched = (), ()
    for part in tl.static_range(summed):
        index = job % slots if experts is None else tl.load(experts + job * summed + part)
        indices += (index,)
        first = tl.maximum(index, 0).to(tl.int64) * height + top
        for chunk in tl.static_range(chunks):
            fetched += (
                _fetch(data, scales, first, rows[None, :, None], chunk * lanes, columns, format, group, unit, lanes),
            )
    if experts is None:
        take_turn(overlap)

    tiny: tl.constexpr = FP4_UNIT if format == "nvfp4" else FP8_UNIT if format == "fp8" else 1.0
    place = tl.arange(0, unit)[None, None, :]
    total, squares = tl.zeros((lanes, block, 1), tl.float32), tl.zeros((lanes, 1, 1), tl.float32)
    for part in tl.static_range(summed):
        slot = job * summed + part
        share = 1.0 if weights is None else tl.load(weights + slot)
        if global_scales is not None:
            share *= tl.load(global_scales + tl.maximum(indices[part], 0))
        source, subtotal = inputs + slot // slots * token_stride + slot % slots * slot_stride, tl.zeros_like(total)
        for chunk in tl.static_range(chunks):
            lane = chunk * lanes + tl.arange(0, lanes)[:, None, None]
            x = _load(source + lane * unit + place, lane, (chunk + 1) * lanes, units).to(tl.float32)
            if gain is not None:
                squares += tl.sum(x * x, 2, keep_dims=True)
                x *= _load(gain + lane * unit + place, lane, (chunk + 1) * lanes, units).to(tl.float32)
            codes, steps = fetched[part * chunks + chunk]
            if format == "plain":
                subtotal += tl.sum(codes.to(tl.float32) * x, 2, keep_dims=True)
            else:
                x = x * _BOOST if tiny != 1 else x
                subtotal += tl.sum(unpack(codes, place, format) * x, 2, keep_dims=True) * widen_scale(steps)
        total += tl.where(indices[part] >= 0, subtotal * (share / (tiny * _BOOST) if tiny != 1 else share), 0)

    result = tl.sum(tl.sum(total, 2), 0)
    if gain is not None:
        result *= tl.rsqrt(tl.sum(tl.sum(squares, 2), 0) / columns + epsilon)
    if bias is not None:
        result += tl.load(bias + top + rows)
    if gated:
        gate, up = tl.split(tl.reshape(result, (outputs, 2)))
        result = gate * tl.sigmoid(gate) * up
    target = results + job * width + top + tl.arange(0, outputs)
    if adds:
        result = tl.load(target) + factor * result
    tl.store(target, result.to(results.dtype.element_ty))


def gemv(
    results: Tensor, inputs: Tensor, matrix: Matrix, norm: Norm | None = None, *, experts: Tensor | None = None,
    weights: Tensor | None = None, gated: bool = False, factor: float | None = None,
) -> None:  # fmt: skip
    """`inputs` is [tokens, slots, K]. Slot s meets matrix s, or the one that `experts` names.

    With `weights`, a token's slots are summed. With `factor`, the product is added to `results`.
    """
    (tokens, slots, columns), height = inputs.shape, matrix.shape[1]
    summed, plain = 1 if weights is None else slots, matrix.format == "plain"
    unit = min(8, columns & -columns) if plain else PER_WORD[matrix.format]
    units, jobs = columns // unit, tokens * slots // summed
    lanes = next((x for x in (128, 64) if units % x == 0 or units > 8 * x), 32)
    registers = summed * triton.cdiv(units, lanes) * (unit * matrix.data.itemsize // 4 if plain else 2)
    plenty = (
        slots // summed * height * lanes // 32 // _WARPS if not results.is_cpu else 16
    )  # the interpreter is slow by the program
    most = min(16, _REGISTERS // max(1, registers), plenty)
    block = min(max(2, triton.next_power_of_2(most + 1) // 2), height & -height)
    launch(
        _gemv, (jobs * height // block,), results, inputs, norm and norm.gain, matrix.data, matrix.scales,
        matrix.global_scales, matrix.bias, experts, weights, *inputs.stride()[:2], norm.epsilon if norm else 0.0,
        factor or 0.0, slots, summed, height, columns, matrix.format, matrix.group, unit, lanes, block,
        gated, factor is not None, num_warps=lanes // 32,
    )  # fmt: skip
