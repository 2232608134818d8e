"""`gptq_block` for small groups, in Triton. One warp takes a tile, and rounds four groups of it at once.

A group waits only for those above it and to its left. So the warp's four lanes follow each other down neighbouring
strips of groups, a block of 16 rows apart. A lane has a thread for each candidate scale. Every tensor in the inner
loop has one entry for each thread, so a tuple of them lies in that thread's registers, and `tl.gather` is a shuffle.
"""

# Triton takes no annotations on local tuples.
# mypy: disable-error-code="assignment,misc,var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.formats.base import TINY
from mlaquant.formats.scheme import Scheme
from mlaquant.kernels.quantize.gptq_block_reference import Tiles
from mlaquant.kernels.quantize.pack_gpu import candidate, code_of, nearest_signed, number_of, on_device

LARGEST_GROUP = 32
_TINY = tl.constexpr(TINY)
_LANES, _TRIES, _BLOCK = tl.constexpr(4), tl.constexpr(8), tl.constexpr(16)
_RUN = 128
"""The rows of a program, where rows do not depend on each other."""


@triton.jit(do_not_specialize=["rows", "run"])
def _gptq_wavefront(
    targets: tl.tensor,
    down: tl.tensor,
    along: tl.tensor,
    costs: tl.tensor,
    global_scales: tl.tensor,
    choices: tl.tensor,
    residuals: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: int,
    run: int,
    kind: tl.constexpr,
    largest: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    two_sided: tl.constexpr,
) -> None:
    """`residuals` is scratch, like `targets`. It holds a block's targets with feedback, until they are rounded."""
    tile, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * run
    height, origin = tl.minimum(run, rows - first), (tile * rows + first) * width
    targets, residuals, codes = targets + origin, residuals + origin, codes + origin
    along, costs, scales = along + tile * width * width, costs + tile * width, scales + origin // size
    if two_sided:
        down += tile * rows * rows
    thread = tl.arange(0, _LANES * _TRIES)
    trial = thread % _TRIES
    leader = thread - trial
    global_scale, choice = tl.load(global_scales + tile), tl.load(choices + trial)
    divisor = global_scale * largest
    owned: tl.constexpr = size // _TRIES  # the columns that a thread loads and stores

    blocks = tl.cdiv(height, _BLOCK)
    period = tl.maximum(blocks, _LANES)
    waves = (width // size // _LANES - 1) * period + blocks + _LANES - 1
    wave = 0
    while wave < waves:
        _add_feedback(targets, down, along, residuals, wave, period, height, size, width, two_sided)
        tl.debug_barrier()
        top, start = _place(thread // _TRIES, wave, period, height, size, width)
        shares, prices = _coefficients(along + start * (width + 1) + trial, costs + start + trial, size, width)
        history = ()
        for _ in tl.static_range(owned * (_BLOCK - 1)):
            history += (tl.zeros_like(choice),)

        i, upcoming = 0, _load_row(targets, down, residuals, top, top, start, trial, height, size, width, two_sided)
        while i < tl.minimum(height, _BLOCK):
            row = top + i
            inside, at = row < height, row * width + start + trial
            loaded = upcoming  # a row ahead, since a lone warp has nothing else to do while it waits for memory
            upcoming = _load_row(targets, down, residuals, top, row + 1, start, trial, height, size, width, two_sided)
            pending = ()
            for m in tl.static_range(owned):
                x = loaded[m]
                if two_sided:
                    for p in tl.static_range(_BLOCK - 2, -1, -1):
                        share = tl.gather(loaded[2 * owned + p // _TRIES], leader + (p - p // _TRIES * _TRIES), 0)
                        x += share * history[p * owned + m]
                for k in tl.static_range(_TRIES):
                    pending += (tl.gather(x, leader + k, 0),)
            # Tied to the row, the shuffles stay in the loop. Those of a larger group would not fit the registers.
            source = leader if size == _BLOCK else leader + tl.minimum(i, 0)
            scale, values, left, best = _try_scales(
                pending, shares, prices, choice, divisor, global_scale, source, kind, largest, size
            )

            scale = tl.gather(scale, best, 0)
            tl.store(scales + (row * width + start) // size, scale, mask=inside & (trial == 0))
            errors = ()
            for m in tl.static_range(owned):
                value = _own_column(values, m, best, trial)
                errors += (loaded[owned + m] - value * (scale * global_scale),)
                code = code_of(value, kind, largest)
                tl.store(codes + at + m * _TRIES, code.to(tl.uint8), mask=inside)
                tl.store(targets + at + m * _TRIES, errors[m], mask=inside)
                tl.store(residuals + at + m * _TRIES, _own_column(left, m, best, trial), mask=inside)
            history = errors + history[: owned * (_BLOCK - 2)]
            i += 1
        tl.debug_barrier()
        wave += 1


@triton.jit
def _place(lane: tl.tensor, wave: int, period: int, height: int, size: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    """The first row and column of a lane's block in a wave. That of an idle lane lies below the tile."""
    turn = tl.maximum(wave - lane, 0)
    top, start = turn % period * _BLOCK, (turn // period * _LANES + lane) * size
    busy = (wave >= lane) & (start < width) & (top < height)
    return tl.where(busy, top, height), tl.where(busy, start, 0)


@triton.jit
def _add_feedback(
    targets: tl.tensor,
    down: tl.tensor,
    along: tl.tensor,
    residuals: tl.tensor,
    wave: int,
    period: int,
    height: int,
    size: tl.constexpr,
    width: tl.constexpr,
    two_sided: tl.constexpr,
) -> None:
    """Give each lane's block what the finished blocks to its left and above it pass on."""
    top, start = _place(tl.arange(0, _LANES)[:, None, None], wave, period, height, size, width)
    below, across = tl.arange(0, _BLOCK)[None, :, None], tl.arange(0, _BLOCK)[None, None, :]
    row, column = top + below, start + tl.arange(0, size)[None, None, :]
    inside, reach = row < height, start
    if two_sided:
        reach = tl.maximum(start, tl.where(top < height, top, 0))
    total = tl.load(targets + row * width + column, mask=inside, other=0)
    k, stop = 0, tl.max(reach)
    while k < stop:
        left = tl.load(residuals + row * width + k + across, mask=inside & (k < start), other=0)
        shares = tl.load(along + (k + below) * width + column, mask=k < start, other=0)
        if two_sided:
            taken = tl.load(down + row * height + k + across, mask=inside & (k < top), other=0)
            above = tl.load(targets + (k + below) * width + column, mask=k + below < top, other=0)
            total = tl.dot(taken, above, total)
        total = tl.dot(left, shares, total)
        k += _BLOCK
    tl.store(residuals + row * width + column, total, mask=inside)


@triton.jit
def _load_row(
    targets: tl.tensor,
    down: tl.tensor,
    residuals: tl.tensor,
    top: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    trial: tl.tensor,
    height: int,
    size: tl.constexpr,
    width: tl.constexpr,
    two_sided: tl.constexpr,
) -> tl.tuple:
    """A thread's columns of a row with feedback, the same without, and its part of the shares of the rows above."""
    inside, at = row < height, row * width + start + trial
    fed, plain, shares = (), (), ()
    for column in tl.static_range(0, size, _TRIES):
        fed += (tl.load(residuals + at + column, mask=inside, other=0),)
        plain += (tl.load(targets + at + column, mask=inside, other=0),)
    if two_sided:
        for distance in tl.static_range(1, _BLOCK, _TRIES):
            earlier = row - distance - trial
            shares += (tl.load(down + row * height + earlier, mask=inside & (earlier >= top), other=0),)
    return fed + plain + shares


@triton.jit
def _coefficients(along: tl.tensor, costs: tl.tensor, size: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    """A thread's own columns of a group's part of `along`, down to the diagonal, and of `costs`.

    Each load takes many rows, because Triton's time to compile grows with the square of their number.
    """
    shares, prices = (), ()
    for m in tl.static_range(size // _TRIES):
        prices += (tl.load(costs + m * _TRIES),)
        parts = (tl.load(along[:, None] + m * _TRIES + tl.arange(0, size)[None, :] * width),)
        for level in tl.static_range(4 if size == 16 else 5):
            evens, odds = (), ()
            for k in tl.static_range(2**level):
                even, odd = tl.split(tl.reshape(parts[k], (_LANES * _TRIES, size >> (level + 1), 2)))
                evens += (even,)
                odds += (odd,)
            parts = evens + odds
        column = ()
        for p in tl.static_range((m + 1) * _TRIES):
            column += (tl.reshape(parts[p], (_LANES * _TRIES,)),)
        shares += (column,)
    return shares, prices


@triton.jit
def _try_scales(
    pending: tl.tuple,
    shares: tl.tuple,
    prices: tl.tuple,
    choice: tl.tensor,
    divisor: tl.tensor,
    global_scale: tl.tensor,
    leader: tl.tensor,
    kind: tl.constexpr,
    largest: tl.constexpr,
    size: tl.constexpr,
) -> tl.tuple:
    """Round a group under each thread's scale. Gives the scale, values, residuals, and the lane's best thread."""
    amax = tl.abs(pending[0])
    for j in tl.static_range(1, size):
        amax = tl.maximum(amax, tl.abs(pending[j]))
    scale = candidate(tl.where(amax > 0, amax / divisor, 1.0), choice, kind)
    step = scale * global_scale
    inverse, unit, total = 1.0 / step, 1.0 / tl.maximum(amax, _TINY), tl.zeros_like(choice)
    values = ()
    left = ()
    for j in tl.static_range(size):
        x, owner = pending[j], leader + (j - j // _TRIES * _TRIES)
        for p in tl.static_range(j):
            x += left[p] * tl.gather(shares[j // _TRIES][p], owner, 0)
        values += (nearest_signed(x * inverse, kind, largest),)
        left += (x - values[j] * step,)
        relative = left[j] * unit
        total += relative * relative * tl.gather(prices[j // _TRIES], owner, 0)

    best, lowest = leader, tl.gather(total, leader, 0)
    for k in tl.static_range(1, _TRIES):
        other = tl.gather(total, leader + k, 0)
        best, lowest = tl.where(other < lowest, leader + k, best), tl.minimum(other, lowest)
    return scale, values, left, best


@triton.jit
def _own_column(columns: tl.tuple, part: tl.constexpr, best: tl.tensor, trial: tl.tensor) -> tl.tensor:
    """Hand each thread of a lane one of eight columns of its best thread."""
    own = tl.gather(columns[part * _TRIES], best, 0)
    for k in tl.static_range(1, _TRIES):
        own = tl.where(trial == k, tl.gather(columns[part * _TRIES + k], best, 0), own)
    return own


def gptq_block(tiles: Tiles, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """As `gptq_block_reference.gptq_block`, with TF32 products between blocks of rows and between groups."""
    count, rows, width = tiles.targets.shape
    size, two_sided, device = scheme.group_size, tiles.down is not None, tiles.targets.device
    codes = torch.empty_like(tiles.targets, dtype=torch.uint8)
    scales = tiles.targets.new_empty(count, rows, width // size)
    run, choices = rows if two_sided else _RUN, on_device(scheme.format.gptq_candidates, device)
    assert len(choices) == _TRIES.value
    with torch.cuda.device_of(codes):
        _gptq_wavefront[count, triton.cdiv(rows, run)](
            *tiles,
            choices,
            torch.empty_like(tiles.targets),
            codes,
            scales,
            rows,
            run,
            *number_of(scheme),
            size,
            width,
            two_sided,
            num_warps=1,
        )
    return codes, scales
