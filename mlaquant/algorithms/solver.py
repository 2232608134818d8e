"""GPTQ with error feedback along rows and, given a second Hessian, along columns too, for a batch of matrices.

It lowers tr(G E H Eᵀ), where E is a matrix's error. H and G are factored by blocks, so that a matrix falls into
tiles whose targets depend only on tiles above them and to their left. Each anti-diagonal is one kernel call.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlaquant.algorithms.cholesky import TILE, Factor, factor
from mlaquant.algorithms.hessian import Hessian
from mlaquant.algorithms.products import multiply, padded
from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import Scheme
from mlaquant.kernels.quantize.dispatch import gptq_block
from mlaquant.kernels.quantize.gptq_block_reference import Tiles

HEADROOM = 1.75
"""A global scale leaves this much room above the largest weight, for feedback and for larger candidates."""
TILES_IN_PRODUCT = {"cpu": 1, "cuda": 16}
"""Neighbours on a diagonal that share a product. The shorter sums among them are padded with zeros."""


def solve(
    weight: Tensor, inputs: Hessian, outputs: Hessian | None, scheme: Scheme, fallbacks: Counter[str]
) -> Quantized:
    """Quantize [B, N, K]. Without `outputs`, all rows count alike and apart, as in GPTQ."""
    _, rows, columns = weight.shape
    amax = torch.linalg.vector_norm(weight, torch.inf, (1, 2)).float()
    global_scales = scheme.format.global_scales(amax * HEADROOM)
    along = factor(*inputs, scheme.group_size, fallbacks, from_right=outputs is not None)
    down = factor(*outputs, 1, fallbacks) if outputs else None

    ordered = _take(weight, down.order if down else None, along.order)
    if any(padding := (0, -columns % TILE, 0, -rows % TILE if down else 0)):
        ordered = pad(ordered, padding)
    gains = _gains(amax, along.between.dtype)
    if down:
        ordered = ordered.unflatten(1, (-1, TILE)).transpose(0, 1)
        codes, scales = _by_diagonals(ordered, gains, along, down, global_scales * gains, scheme, fallbacks)
    else:
        codes, scales = _by_columns(ordered, gains, along, global_scales * gains, scheme, fallbacks)
    del ordered

    row_places, places = down.order.argsort(1) if down else None, along.order.argsort(1)
    scales = _take(scales, row_places, places[:, :: scheme.group_size] // scheme.group_size)
    return scheme.format.packed(_take(codes, row_places, places), scales, global_scales.cpu())


def _take(batch: Tensor, rows: Tensor | None, columns: Tensor) -> Tensor:
    if rows is not None:
        batch = batch[torch.arange(len(batch), device=batch.device)[:, None], rows]
    return batch.gather(2, columns[:, None].expand(-1, batch.shape[1], -1))


def _gains(amax: Tensor, operands: torch.dtype) -> Tensor:
    """Powers of two for the weights, which put their errors in the middle of float16's range."""
    if operands is torch.float32:
        return torch.ones_like(amax)
    return torch.exp2(4.0 - amax.frexp().exponent.clamp_min(-100))


def _by_columns(
    weight: Tensor, gains: Tensor, along: Factor, global_scales: Tensor, scheme: Scheme, fallbacks: Counter[str]
) -> tuple[Tensor, Tensor]:
    """`errors` holds the weights of each finished strip, less their rounded values."""
    results, feedback = [], along.column_feedback()
    errors, gains = torch.zeros_like(weight, dtype=along.between.dtype), gains.view(-1, 1, 1)
    incoming = gains.new_empty(*weight.shape[:2], TILE)
    for j, start in enumerate(range(0, weight.shape[2], TILE)):
        strip, left = slice(start, start + TILE), padded(start, weight.shape[2], weight.device)
        multiply(errors[:, :, :left], along.between[j, :, :left], incoming)
        targets = torch.addcmul(incoming, weight[:, :, strip], gains)
        tiles = Tiles(targets, None, feedback[j], along.costs[j], global_scales)
        results.append(gptq_block(tiles, scheme, fallbacks))
        torch.sub(targets, incoming, out=errors[:, :, strip])
    codes, scales = zip(*results, strict=True)
    return torch.cat(codes, 2), torch.cat(scales, 2)


def _by_diagonals(
    weight: Tensor,
    gains: Tensor,
    along: Factor,
    down: Factor,
    global_scales: Tensor,
    scheme: Scheme,
    fallbacks: Counter[str],
) -> tuple[Tensor, Tensor]:
    """As `_by_columns`, but `weight` is [strips of rows, B, TILE, K], and `passed_down` holds what each finished tile
    passes on to the tiles below it. A diagonal runs down and to the left, so columns are listed from the right.
    """
    (height, count, _, line), run = weight.shape, TILES_IN_PRODUCT[weight.device.type]
    width, gains = line // TILE, gains.view(-1, 1, 1)
    errors = along.between.new_zeros(weight.shape)
    passed_down = errors.new_zeros(width, count, height * TILE, TILE)
    codes = weight.new_empty(count, height, TILE, line, dtype=torch.uint8).transpose(0, 1)
    scales = gains.new_empty(count, height, TILE, line // scheme.group_size).transpose(0, 1)
    column_feedback, costs = along.column_feedback().flip(0), along.costs.flip(0)
    row_feedback, global_scales = down.within.mT.contiguous(), global_scales.repeat(min(height, width))

    for wave in range(height + width - 1):
        first, last, shift = max(0, wave - width + 1), min(height, wave + 1), width - 1 - wave
        from_left, from_above = gains.new_empty(2, last - first, count, TILE, TILE)
        for i in range(first, last, run):
            stop = min(i + run, last)
            rows, columns, places = slice(i, stop), slice(i + shift, stop + shift), slice(i - first, stop - first)
            top = padded((stop - 1) * TILE, height * TILE, weight.device)
            left = padded((wave - i) * TILE, line, weight.device)
            _product(errors[rows, ..., :left], along.between[columns, :, :left], from_left[places])
            _product(down.between[rows, :, :top].mT, passed_down[columns, :, :top], from_above[places])
        weight_tiles, error_tiles, code_tiles, scale_tiles = (
            _diagonal(x[first:last], 3, width, wave - first, -1) for x in (weight, errors, codes, scales)
        )
        targets, across = (from_left + from_above).addcmul_(weight_tiles, gains), slice(first + shift, last + shift)
        factors = (x.flatten(0, 1) for x in (row_feedback[first:last], column_feedback[across], costs[across]))
        tiles = Tiles._make([targets.flatten(0, 1), *factors, global_scales[: count * len(targets)]])
        new_codes, new_scales = gptq_block(tiles, scheme, fallbacks)
        code_tiles.copy_(new_codes.view_as(code_tiles))
        scale_tiles.copy_(new_scales.view_as(scale_tiles))
        _diagonal(passed_down[across], 2, height, first, 1).copy_(targets.sub_(from_above))
        torch.sub(targets, from_left, out=error_tiles)
    return codes.transpose(0, 1).flatten(1, 2), scales.transpose(0, 1).flatten(1, 2)


def _product(left: Tensor, right: Tensor, result: Tensor) -> None:
    multiply(left.flatten(0, 1), right.flatten(0, 1), result.flatten(0, 1))


def _diagonal(strips: Tensor, axis: int, tiles: int, first: int, step: int) -> Tensor:
    """A view of one tile of each strip, which has `tiles` along `axis`: the `first`, then `step` further each time."""
    shape, strides = list(strips.shape), list(strips.stride())
    shape[axis] //= tiles
    apart = shape[axis] * strides[axis]
    strides[0] = abs(strides[0] + step * apart)  # a lone strip may have any stride
    return strips.as_strided(shape, strides, int(strips.storage_offset()) + first * apart)
