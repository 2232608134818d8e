"""`ldl_block` for GPUs, in Triton. One program takes a block; cuSOLVER's batches take far longer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_STRIP = tl.constexpr(16)


@triton.jit(do_not_specialize=["block_stride", "row_stride"])
def _ldl_block(
    blocks: tl.tensor,
    factors: tl.tensor,
    inverses: tl.tensor,
    pivots: tl.tensor,
    block_stride: int,
    row_stride: int,
    size: tl.constexpr,
) -> None:
    """Gaussian elimination from the last row up, 16 rows at a time.

    It works in `inverses`. A finished row there has D Rᵀ up to the diagonal, and the inverse after it.
    """
    block, every, few = tl.program_id(0).to(tl.int64), tl.arange(0, size), tl.arange(0, _STRIP)
    rows, columns = every[:, None], every[None, :]
    blocks, pivots = blocks + block * block_stride, pivots + block * size
    factors, inverses = factors + block * size * size, inverses + block * size * size
    stop = tl.full((), size, tl.int32)
    while stop > 0:
        own = stop - _STRIP + few
        corner = tl.load(blocks + own[:, None] * row_stride + own[None, :])
        strip = tl.load(blocks + own[:, None] * row_stride + columns, mask=columns < stop, other=0)
        first = stop
        while first < size:
            below, across = first + few[:, None], first + few[None, :]
            raw = tl.load(inverses + across * size + own[:, None])
            shares = -raw / tl.load(inverses + across * (size + 1))
            finished = tl.load(inverses + below * size + columns, mask=(columns < stop) | (columns > below), other=0)
            corner += tl.dot(shares, tl.trans(raw), input_precision="tf32x3")
            strip += tl.dot(shares, tl.where(below == columns, 1, finished), input_precision="tf32x3")
            first += _STRIP
        corner = _eliminate(corner)
        strip = tl.dot(_unit_upper(corner, few), strip, input_precision="tf32x3")
        tl.store(inverses + own[:, None] * size + columns, strip, mask=(columns < stop - _STRIP) | (columns >= stop))
        tl.store(inverses + own[:, None] * size + own[None, :], corner)
        tl.debug_barrier()
        stop -= _STRIP

    matrix, diagonal = tl.load(inverses + rows * size + columns), tl.load(inverses + every * (size + 1))
    tl.debug_barrier()
    tl.store(pivots + every, diagonal)
    lower = tl.where(rows > columns, matrix / diagonal[:, None], (rows == columns).to(tl.float32))
    tl.store(factors + rows * size + columns, lower)
    tl.store(inverses + rows * size + columns, _unit_upper(matrix, every))


@triton.jit
def _eliminate(matrix: tl.tensor) -> tl.tensor:
    """The same on 16 x 16, row by row. Each column that it clears makes room for one of the inverse."""
    rows, columns = tl.arange(0, _STRIP)[:, None], tl.arange(0, _STRIP)[None, :]
    for step in range(_STRIP):
        last = _STRIP - 1 - step
        row = tl.sum(tl.where(rows == last, matrix, 0), 0, keep_dims=True)
        column = tl.sum(tl.where(columns == last, matrix, 0), 1, keep_dims=True)
        shares = column / tl.sum(tl.where(columns == last, row, 0), 1, keep_dims=True)
        matrix = tl.where(rows < last, tl.where(columns == last, -shares, matrix - shares * row), matrix)
    return matrix


@triton.jit
def _unit_upper(matrix: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.where(index[:, None] < index[None, :], matrix, (index[:, None] == index[None, :]).to(tl.float32))


def ldl_block(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `ldl_block_reference.ldl_block`."""
    count, size, _ = blocks.shape
    (factors, inverses), pivots = blocks.new_empty(2, count, size, size), blocks.new_empty(count, size)
    with torch.cuda.device_of(blocks):
        _ldl_block[(count,)](blocks, factors, inverses, pivots, *blocks.stride()[:2], size, num_warps=8)
    return factors.mT, inverses, pivots
