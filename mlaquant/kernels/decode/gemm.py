"""Matrix products for many tokens, on tensor cores. Weights are unpacked a tile at a time, and never leave the chip."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode import tiles
from mlaquant.kernels.decode.launch import launch, pdl_wait, prefetch
from mlaquant.kernels.decode.operands import PER_WORD, Matrix

_PROGRAMS = 256
"""Sums are split into up to this many."""
_LEAST_SPLIT = 512
"""Columns. Below this, gathering costs more than it saves. Two parts need four times as many."""
_PREFETCHED = 24 * 2**20
"""A matrix of up to this many bytes is on its way to the L2 cache before its inputs are ready."""


@triton.jit
def _load(places: tl.tensor, index: tl.tensor, count: tl.constexpr, even: tl.constexpr) -> tl.tensor:
    return tl.load(places) if even else tl.load(places, mask=index < count, other=0)


@triton.jit
def _fetch(
    data: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    columns: tl.constexpr,
    group: tl.constexpr,
    unit: tl.constexpr,
    width: tl.constexpr,
    even: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the sum over splits, and whether this program has it. The last to arrive adds them, in order."""
    groups: tl.constexpr = (columns + group - 1) // group
    span: tl.constexpr = min(width * unit, group & -group)  # the columns of a tile that surely share a scale
    word = tile * width + tl.arange(0, width)[None, :]
    which = (tile * (width * unit // span) + tl.arange(0, width * unit // span)[None, :]) // (group // span)
    codes = _load(data + (rows * (columns // unit) + word), word, columns // unit, even)
    return codes, _load(scales + (rows * groups + which), which, groups, even)


@triton.jit
def _reduce_split_k(
    acc: tl.tensor, partial: tl.tensor, counters: tl.tensor, tile: tl.tensor, split: tl.tensor, split_k: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the sum over splits, and whether this program has it. The last to arrive adds them in a fixed order."""
    places = tl.arange(0, acc.shape[0])[:, None] * acc.shape[1] + tl.arange(0, acc.shape[1])
    partial += tile * split_k * acc.numel + places
    tl.store(partial + split * acc.numel, acc)
    tl.debug_barrier()
    last = tl.atomic_add(counters + tile, 1) == split_k - 1
    if last:
        tl.store(counters + tile, 0)
        acc = tl.zeros_like(acc)
        for other in tl.static_range(split_k):
            acc += tl.load(partial + other * acc.numel, cache_modifier=".cg")
    return acc, last


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    results: tl.tensor,
    inputs: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    expert_slots: tl.tensor,
    partial: tl.tensor,
    counters: tl.tensor,
    tokens: int,
    token_stride: int,
    slot_stride: int,
    factor: float,
    slots: tl.constexpr,
    height: tl.constexpr,
    columns: tl.constexpr,
    format: tl.constexpr,
    group: tl.constexpr,
    unit: tl.constexpr,
    block_n: tl.constexpr,
    block_m: tl.constexpr,
    block_k: tl.constexpr,
    split_k: tl.constexpr,
    gated: tl.constexpr,
    adds: tl.constexpr,
    native: tl.constexpr,
    padded: tl.constexpr,
    prefetches: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """A program takes one split of `block_n` rows of one matrix, for `block_m` of its slots at a time."""
    index = tl.num_programs(2) - 1 - tl.program_id(2)  # a shared expert is the last, and has the most to do
    row_tile, split = tl.program_id(0) // split_k, tl.program_id(0) % split_k
    row = row_tile * block_n + tl.arange(0, block_n)
    rows = tl.minimum(row, height - 1)
    width: tl.constexpr = height // 2 if gated else height
    if gated:
        rows, row = rows // 2 + rows % 2 * width, row_tile * (block_n // 2) + tl.arange(0, block_n // 2)
    groups: tl.constexpr = (columns + group - 1) // group
    data += index.to(tl.int64) * height * (columns // unit)
    if scales is not None:
        scales += index.to(tl.int64) * height * groups
    if prefetches:
        lowest = row_tile * block_n + split * (block_n // split_k)
        some = tl.minimum(block_n // split_k, height - lowest)
        prefetch(data + lowest * (columns // unit), some * (columns // unit), pdl)
        if scales is not None:
            prefetch(scales + lowest * groups, some * groups, pdl)
    pdl_wait(pdl)
    count = tokens if expert_slots is None else tl.load(expert_slots + index * (tokens + 1))
    share: tl.constexpr = (columns + split_k * block_k - 1) // (split_k * block_k) * block_k

    first = tl.program_id(1) * block_m
    while first < count:
        turn = first + tl.arange(0, block_m)
        kept = tl.minimum(turn, count - 1)
        slot = kept * slots + index if expert_slots is None else tl.load(expert_slots + index * (tokens + 1) + 1 + kept)
        source = inputs + slot // slots * token_stride + slot % slots * slot_stride
        acc = tl.zeros((block_n, block_m), tl.float32)
        for done in range(0, share, block_k):
            start = tl.multiple_of(split * share + done, block_k)
            column = start + tl.arange(0, block_k)[None, :]
            x = tl.load(source[:, None] + column, mask=(column < padded) & (turn < count)[:, None], other=0.0)
            if format == "plain":
                tile = tl.load(data + rows[:, None] * columns + column, mask=column < columns, other=0.0).to(x.dtype)
            else:
                codes, steps = _fetch(
                    data,
                    scales,
                    rows[:, None],
                    start // block_k,
                    columns,
                    group,
                    unit,
                    block_k // unit,
                    columns == split_k * share,
                )
                tile = tiles.unpack(codes, steps, format, unit, tiles.OWN, x.dtype, native)
            acc = tl.dot(tile, tl.trans(x), acc)

        whole = True
        if split_k > 1:
            place = (index * tl.num_programs(1) + tl.program_id(1)) * (tl.num_programs(0) // split_k) + row_tile
            acc, whole = _reduce_split_k(acc, partial, counters, place, split, split_k)
        if whole:
            acc *= tiles.lift(format) * (1.0 if global_scales is None else tl.load(global_scales + index))
            if bias is not None:
                acc += tl.load(bias + rows)[:, None]
            result = tl.trans(acc)
            if gated:
                gate, up = tl.split(tl.reshape(result, (block_m, block_n // 2, 2)))
                result = gate * tl.sigmoid(gate) * up
            target = results + slot[:, None].to(tl.int64) * width + row
            inside = (turn < count)[:, None] & (row < width)
            if adds:
                result = tl.load(target, mask=inside) + factor * result
            tl.store(target, result.to(results.dtype.element_ty), mask=inside)
        first += tl.num_programs(1) * block_m


@cache
def _counters(device: torch.device) -> Tensor:
    """A counter for each tile, which every kernel leaves at 0."""
    return torch.zeros(_PROGRAMS, dtype=torch.int32, device=device)


def gemm(
    results: Tensor,
    inputs: Tensor,
    matrix: Matrix,
    *,
    expert_slots: Tensor | None = None,
    gated: bool = False,
    factor: float | None = None,
) -> None:
    """`inputs` is [tokens, slots, K]. Slot s is multiplied by matrix s, or as `expert_slots` assigns it.

    For a packed matrix they are as `prepare` shuffles them. With `factor`, the product is added to `results`.
    """
    (tokens, slots, _), (count, height, columns) = inputs.shape, matrix.shape
    usual, unit = tokens * slots // count, PER_WORD[matrix.format]
    block_m = next((x for x in (16, 32, 64) if usual <= x), 64 if unit == 8 else 128)
    if usual > 64:
        block_n, block_k, warps, stages = (128, 128, 4, 3) if unit == 8 else (128, 64, 8, 3)
    else:
        block_n = 32 if unit == 1 and count * height < 32 * _PROGRAMS else 64
        if unit == 8 and expert_slots is not None and count * height >= 512 * _PROGRAMS:
            block_n = 128
        block_k, warps, stages = 128, 4, 3 if block_m == 64 else 4
    turns = triton.cdiv(tokens if expert_slots is None else min(tokens, 2 * usual + 1), block_m)
    jobs = triton.cdiv(height, block_n) * turns * count
    most = min(_PROGRAMS // max(1, jobs), columns // _LEAST_SPLIT) if expert_slots is None else 1
    split_k = next(x for x in (8, 4, 2, 1) if x <= max(1, most) and (x != 2 or columns >= 8 * _LEAST_SPLIT))
    partial = results.new_empty(jobs, split_k, block_n, block_m, dtype=torch.float32) if split_k > 1 else None
    prefetches = expert_slots is None and turns == 1 and matrix.nbytes <= _PREFETCHED
    launch(
        _gemm,
        (triton.cdiv(height, block_n) * split_k, turns, count),
        results,
        inputs,
        matrix.data,
        matrix.scales,
        matrix.global_scales,
        matrix.bias,
        expert_slots,
        partial,
        _counters(results.device),
        tokens,
        *inputs.stride()[:2],
        factor or 0.0,
        slots,
        height,
        columns,
        matrix.format,
        matrix.group,
        unit,
        block_n,
        block_m,
        block_k,
        split_k,
        gated,
        factor is not None,
        tiles.is_native(results.device),
        inputs.shape[2],
        prefetches,
        num_warps=warps,
        num_stages=stages,
    )
