"""Products for many tokens, on tensor cores. Weights are unpacked a tile at a time, and never leave the chip."""

import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode.bits import FP4_UNIT, FP8_UNIT, unpack, widen_scale
from mlaquant.kernels.decode.launch import launch, take_turn
from mlaquant.kernels.decode.operands import PER_WORD, Matrix

_PROGRAMS = 128
"""Tiles shrink until there are this many."""
_FP4_LIFT = tl.constexpr(2.0**118)
"""The most that leaves E4M3's largest scale finite. The rest of `FP4_UNIT` is undone at the end."""


@triton.jit
def _woven(
    codes: tl.tensor, steps: tl.tensor, place: tl.constexpr, stride: tl.constexpr, unit: tl.constexpr,
    format: tl.constexpr, like: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Every `stride`th weight of each word, from `place` on. Joining keeps a word's weights in one thread."""
    if stride == unit:
        values = unpack(codes, place, format)
        values = ((values * (1 / FP8_UNIT) if format == "fp8" else values) * steps).to(like.dtype)
    else:
        values = tl.join(
            _woven(codes, steps, place, 2 * stride, unit, format, like),
            _woven(codes, steps, place + stride, 2 * stride, unit, format, like),
        )
    return values


@triton.jit
def _tile(
    data: tl.tensor, scales: tl.tensor, rows: tl.tensor, start: tl.tensor, like: tl.tensor, columns: tl.constexpr,
    format: tl.constexpr, group: tl.constexpr, unit: tl.constexpr, block: tl.constexpr, depth: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[block, depth]. NVFP4's values are exact in BF16, since the global scale is left for the end."""
    if format == "plain":
        column = start + tl.arange(0, depth)[None, :]
        values = tl.load(data + rows[:, None] * columns + column, mask=column < columns, other=0.0).to(like.dtype)
    else:
        groups: tl.constexpr = (columns + group - 1) // group
        span: tl.constexpr = min(depth, group & -group)  # the columns of a tile that surely share a scale
        word = tl.multiple_of(start // unit, depth // unit) + tl.arange(0, depth // unit)[None, :]
        codes = tl.load(data + rows[:, None] * (columns // unit) + word, mask=word < columns // unit, other=0)
        which = (tl.multiple_of(start // span, depth // span) + tl.arange(0, depth // span)[None, :]) // (group // span)
        steps = widen_scale(tl.load(scales + rows[:, None] * groups + which, mask=which < groups, other=0))
        if format == "nvfp4":
            steps = tl.interleave(steps * _FP4_LIFT, steps * _FP4_LIFT)
        else:
            steps = tl.reshape(tl.broadcast_to(steps[:, :, None], (block, depth // span, span // unit)), codes.shape)
        values = tl.reshape(_woven(codes, steps, 0, 1, unit, format, like), (block, depth))
    return values


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    results: tl.tensor, inputs: tl.tensor, data: tl.tensor, scales: tl.tensor, global_scales: tl.tensor,
    bias: tl.tensor, members: tl.tensor, tokens: int, token_stride: int, slot_stride: int, factor: float,
    slots: tl.constexpr, height: tl.constexpr, columns: tl.constexpr, format: tl.constexpr, group: tl.constexpr,
    unit: tl.constexpr, block: tl.constexpr, breadth: tl.constexpr, depth: tl.constexpr,
    gated: tl.constexpr, adds: tl.constexpr, overlap: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `block` rows of one matrix, for `breadth` of its slots at a time."""
    take_turn(overlap)
    index = tl.num_programs(2) - 1 - tl.program_id(2)  # a shared expert is the last, and has the most to do
    row = tl.program_id(0) * block + tl.arange(0, block)
    rows = tl.minimum(row, height - 1)
    width: tl.constexpr = height // 2 if gated else height
    if gated:
        rows, row = rows // 2 + rows % 2 * width, tl.program_id(0) * (block // 2) + tl.arange(0, block // 2)
    data += index.to(tl.int64) * height * (columns // unit)
    if scales is not None:
        scales += index.to(tl.int64) * height * ((columns + group - 1) // group)
    count = tokens if members is None else tl.load(members + index * (tokens + 1))

    first = tl.program_id(1) * breadth
    while first < count:
        turn = first + tl.arange(0, breadth)
        kept = tl.minimum(turn, count - 1)
        slot = kept * slots + index if members is None else tl.load(members + index * (tokens + 1) + 1 + kept)
        source = inputs + slot // slots * token_stride + slot % slots * slot_stride
        total = tl.zeros((block, breadth), tl.float32)
        for start in range(0, columns, depth):
            column = tl.multiple_of(start, depth) + tl.arange(0, depth)[:, None]
            x = tl.load(source[None, :] + column, mask=column < columns, other=0.0)
            total = tl.dot(_tile(data, scales, rows, start, x, columns, format, group, unit, block, depth), x, total)

        if global_scales is not None:
            total *= tl.load(global_scales + index) / (FP4_UNIT * _FP4_LIFT)
        if bias is not None:
            total += tl.load(bias + rows)[:, None]
        result = tl.trans(total)
        if gated:
            gate, up = tl.split(tl.reshape(result, (breadth, block // 2, 2)))
            result = gate * tl.sigmoid(gate) * up
        target, inside = results + slot[:, None].to(tl.int64) * width + row, (turn < count)[:, None] & (row < width)
        if adds:
            result = tl.load(target, mask=inside) + factor * result
        tl.store(target, result.to(results.dtype.element_ty), mask=inside)
        first += tl.num_programs(1) * breadth


def gemm(
    results: Tensor, inputs: Tensor, matrix: Matrix, *, members: Tensor | None = None, gated: bool = False,
    factor: float | None = None,
) -> None:  # fmt: skip
    """`inputs` is [tokens, slots, K]. Slot s meets matrix s, or each matrix meets the slots that `members` lists.

    With `factor`, the product is added to `results`.
    """
    (tokens, slots, columns), (count, height, _) = inputs.shape, matrix.shape
    usual = tokens * slots // count
    breadth = next((x for x in (16, 32, 64) if usual <= x), 128)
    turns = triton.cdiv(tokens if members is None else min(tokens, 2 * usual + 1), breadth)
    large = breadth == 128
    block = next((x for x in (128, 64, 32) if count * turns * height >= _PROGRAMS * x and (x < 128 or large)), 16)
    depth = min(256, 8192 // max(block, breadth), max(64, triton.next_power_of_2(columns)))
    launch(
        _gemm, (triton.cdiv(height, block), turns, count), results, inputs, matrix.data, matrix.scales,
        matrix.global_scales, matrix.bias, members, tokens, *inputs.stride()[:2], factor or 0.0, slots, height,
        columns, matrix.format, matrix.group, PER_WORD[matrix.format], block, breadth, depth, gated,
        factor is not None, num_warps=8 if block == 128 else 4, num_stages=3,
    )  # fmt: skip
