"""Matrix products for a few tokens. A program fetches all its weights before it reads an input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode import tiles
from mlaquant.kernels.decode.launch import launch, pdl_wait
from mlaquant.kernels.decode.operands import PER_WORD, Matrix, Norm

_SLICES = tl.constexpr(16)
_WARPS, _PROGRAMS = 1024, 384
"""Enough to keep a large GPU busy."""
_REGISTERS = 64
"""For the weights of one thread."""


@triton.jit
def _row(local: tl.tensor, height: tl.constexpr, gated: tl.constexpr) -> tl.tensor:
    """Map to a row of the matrix. With `gated`, gate and up rows alternate."""
    return local // 2 + local % 2 * (height // 2) if gated else local


@triton.jit
def _load(places: tl.tensor, column: tl.tensor, end: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    return tl.load(places + column) if end <= columns else tl.load(places + column, mask=column < columns, other=0)


@triton.jit
def _by_slice(loaded: tl.tensor, warps: tl.constexpr) -> tl.tensor:
    """[4, lines] to [rows * slices, 4]. Lines are loaded in the order in which this moves nothing between threads."""
    parts = tl.reshape(loaded, (4, loaded.shape[1] // (_SLICES * warps), 2, warps, 8))
    return tl.reshape(tl.permute(parts, 1, 3, 2, 4, 0), (loaded.shape[1], 4))


@triton.jit
def _fetch(
    data: tl.tensor,
    scales: tl.tensor,
    firsts: tl.tuple,
    offset: tl.tensor,
    height: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
    unit: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
    gated: tl.constexpr,
    warps: tl.constexpr,
) -> tl.tuple:
    """Load the codes and scales of each chunk of `block` rows, from `offset` past each of the stack's rows `firsts`."""
    groups: tl.constexpr = (columns + group - 1) // group
    fetched = ()
    for part in tl.static_range(len(firsts)):
        first = firsts[part] + offset
        for chunk in tl.static_range((columns // unit + lanes - 1) // lanes):
            if scales is None:
                column = (chunk * lanes + tl.arange(0, lanes))[:, None, None] * unit + tl.arange(0, unit)
                rows = _row(tl.arange(0, block), height, gated)[None, :, None]
                codes = _load(data + first * columns + rows * columns, column, (chunk + 1) * lanes * unit, columns)
                fetched += ((codes, codes),)
            else:
                line = tl.arange(0, block * _SLICES)
                rows = _row(line // (_SLICES * warps) * warps + line // 8 % warps, height, gated)
                lane = chunk * lanes + (line // (8 * warps) % 2 * 8 + line % 8) * 4 + tl.arange(0, 4)[:, None]
                place = tl.max_contiguous(rows * (columns // unit) + lane, [1, 1])
                inside = lane < columns // unit if (chunk + 1) * lanes * unit > columns else None
                codes = tl.load(data + first * (columns // unit) + place, inside, None if inside is None else 0)
                place = tl.max_contiguous(rows * groups + lane // (group // unit), [1, 1])
                steps = tl.load(scales + first * groups + place, inside, None if inside is None else 0)
                fetched += ((_by_slice(codes, warps), _by_slice(steps, warps)),)
    return fetched


@triton.jit
def _gemv(
    results: tl.tensor,
    inputs: tl.tensor,
    norm_weight: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    tokens: int,
    token_stride: int,
    slot_stride: int,
    eps: float,
    factor: float,
    slots: tl.constexpr,
    summed: tl.constexpr,
    height: tl.constexpr,
    columns: tl.constexpr,
    format: tl.constexpr,
    group: tl.constexpr,
    unit: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
    rounds: tl.constexpr,
    gated: tl.constexpr,
    adds: tl.constexpr,
    warps: tl.constexpr,
    dtype: tl.constexpr,
    native: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """A program takes `rounds` of `block` rows for one slot, or for all `summed` slots, in chunks of `lanes` units.

    Plain weights need no tensor cores. Packed ones would cost more to multiply and sum than to read, so a chunk of a
    row is cut into slices, each is multiplied by every slice of the input, and those of equal slices are kept.
    """
    chunks: tl.constexpr = (columns // unit + lanes - 1) // lanes
    stride: tl.constexpr = block // 2 if gated else block
    outputs: tl.constexpr = rounds * stride
    job, first_row = (
        tl.program_id(0) % tokens * (slots // summed) + tl.program_id(1),
        tl.program_id(0) // tokens * outputs,
    )
    early: tl.constexpr = experts is None or weights is not None  # the product before a sum has waited for the routes

    if scales is None:
        column = tl.arange(0, lanes)[:, None, None] * unit + tl.arange(0, unit)
    else:
        column = tl.arange(0, _SLICES)[:, None] * (4 * unit) + tl.arange(0, 4 * unit)
    norm_weights = ()
    for chunk in tl.static_range(0 if norm_weight is None else chunks):
        norm_weights += (_load(norm_weight, chunk * lanes * unit + column, (chunk + 1) * lanes * unit, columns),)
    if not early:
        pdl_wait(pdl)
    route_weights, firsts = (), ()
    for part in tl.static_range(summed):
        index = tl.program_id(1) if experts is None else tl.load(experts + job * summed + part)
        route_weight = 1.0 if weights is None else tl.load(weights + job * summed + part)
        route_weight *= tiles.lift(format)
        if global_scales is not None:
            route_weight *= tl.load(global_scales + tl.maximum(index, 0))
        route_weights += ((index >= 0, route_weight),)
        firsts += (tl.maximum(index, 0).to(tl.int64) * height + first_row,)
    fetched = _fetch(data, scales, firsts, 0, height, columns, group, unit, lanes, block, gated, warps)
    if early:
        pdl_wait(pdl, eager=True)

    read, squares = (), tl.zeros(column.shape, tl.float32)
    for part in tl.static_range(summed):
        source = inputs + (job * summed + part) // slots * token_stride + (job * summed + part) % slots * slot_stride
        for chunk in tl.static_range(chunks):
            x = _load(source, chunk * lanes * unit + column, (chunk + 1) * lanes * unit, columns)
            if norm_weight is not None:
                x = x.to(tl.float32)
                squares += x * x
                x *= norm_weights[chunk].to(tl.float32)
            read += (x.to(tl.float32) if scales is None else tl.trans(tiles.shuffle(x.to(dtype), unit // 2, 2)),)
    target = results + job * (height // block * stride) + first_row + tl.arange(0, outputs)
    before = tl.load(target) if adds else 0

    sums = tl.zeros((block, rounds), tl.float32)
    for turn in range(rounds):
        held = fetched
        if rounds > 1:
            offset = tl.minimum(turn + 1, rounds - 1) * stride
            fetched = _fetch(data, scales, firsts, offset, height, columns, group, unit, lanes, block, gated, warps)
            tl.debug_barrier()  # or the compiler puts off those loads until they are needed
        acc = tl.zeros((lanes, block, 1) if scales is None else (block * _SLICES, _SLICES), tl.float32)
        for part in tl.static_range(summed):
            subtotal = tl.zeros_like(acc)
            for chunk in tl.static_range(chunks):
                codes, steps = held[part * chunks + chunk]
                if scales is None:
                    subtotal += tl.sum(codes.to(tl.float32) * read[part * chunks + chunk], 2, keep_dims=True)
                else:
                    words = tl.interleave(codes.to(tl.int32), (codes >> 32).to(tl.int32))
                    tile = tiles.unpack(words, steps, format, unit // 2, 2, dtype, native)
                    subtotal = tl.dot(tile, read[part * chunks + chunk], subtotal)
            acc += tl.where(route_weights[part][0], subtotal * route_weights[part][1], 0)
        if scales is None:
            own = tl.sum(tl.sum(acc, 2), 0)
        else:
            equal = tl.arange(0, block * _SLICES)[:, None] % _SLICES == tl.arange(0, _SLICES)
            own = tl.sum(tl.reshape(tl.where(equal, acc, 0), (block, _SLICES * _SLICES)), 1)
        sums = tl.where(tl.arange(0, rounds) == turn, own[:, None], sums)

    result = tl.reshape(tl.trans(sums), (rounds * block,))
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(squares) / columns + eps)
    if bias is not None:
        result += tl.load(bias + first_row + _row(tl.arange(0, rounds * block), height, gated))
    if gated:
        gate, up = tl.split(tl.reshape(result, (outputs, 2)))
        result = gate * tl.sigmoid(gate) * up
    tl.store(target, (before + factor * result if adds else result).to(results.dtype.element_ty))


def gemv_supports(matrix: Matrix) -> bool:
    """Whether `gemv` takes this matrix: a thread reads two words under one scale."""
    return matrix.scales is None or matrix.group % 16 == 0


def gemv(
    results: Tensor,
    inputs: Tensor,
    matrix: Matrix,
    norm: Norm | None = None,
    *,
    experts: Tensor | None = None,
    weights: Tensor | None = None,
    gated: bool = False,
    factor: float | None = None,
) -> None:
    """`inputs` is [tokens, slots, K]. Slot s is multiplied by matrix s, or by the one that `experts` names.

    With `weights`, a token's slots are summed. With `factor`, the product is added to `results`.
    """
    (tokens, slots, columns), height = inputs.shape, matrix.shape[1]
    summed, data, rounds = 1 if weights is None else slots, matrix.data, 1
    rows = slots // summed * height
    if matrix.format == "plain":
        unit = min(8, columns & -columns)
        lanes = next((x for x in (128, 64) if columns // unit % x == 0 or columns // unit > 8 * x), 32)
        registers = summed * triton.cdiv(columns // unit, lanes) * unit * matrix.data.itemsize // 4
        warps, plenty = lanes // 32, rows * lanes // 32 // _WARPS
        most = min(16, _REGISTERS // max(1, registers), 16 if results.is_cpu else plenty)  # interpreting is slow
        block = max(2, triton.next_power_of_2(most + 1) // 2)
    else:  # a program prepares its input once, so a long input is shared by more warps, and a short one by more rounds
        data, unit, lanes = data.view(torch.int64), 2 * PER_WORD[matrix.format], 4 * _SLICES.value
        chunks = summed * triton.cdiv(columns, lanes * unit)
        block = 4 if chunks > 12 else 16 if 4 < chunks <= 8 else 8
        rounds = 4 if chunks <= 4 and rows >= 4 * block * _PROGRAMS else 1
        warps = 4 if chunks == 1 or rounds > 1 else block
    block = min(block, height & -height)
    rounds = min(rounds, (height & -height) // block)
    grid = tokens * height // (rounds * block), slots // summed
    launch(
        _gemv,
        grid,
        results,
        inputs,
        norm and norm.weight,
        data,
        matrix.scales,
        matrix.global_scales,
        matrix.bias,
        experts,
        weights,
        tokens,
        *inputs.stride()[:2],
        norm.eps if norm else 0.0,
        factor or 0.0,
        slots,
        summed,
        height,
        columns,
        matrix.format,
        matrix.group,
        unit,
        lanes,
        block,
        rounds,
        gated,
        factor is not None,
        min(warps, block),
        tl.float32 if results.is_cpu else tl.bfloat16,
        tiles.is_native(results.device),
        num_warps=warps if matrix.scales is None else max(4, min(warps, block)),
    )
