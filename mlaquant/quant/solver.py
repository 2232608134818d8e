"""Rounding with feedback on both sides, for a batch of matrices.

It lowers tr(G E H Eᵀ), where E is a matrix's error. H and G are factored by blocks, so that a matrix falls into
tiles whose targets depend only on tiles above them and to their left. Each anti-diagonal is one kernel call.
"""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlaquant.formats import nvfp4
from mlaquant.formats.packing import Quantized, pack_nibbles
from mlaquant.kernels.dispatch import sweep
from mlaquant.kernels.sweep_twin import Tiles
from mlaquant.quant.factors import TILE, Factor, factor
from mlaquant.scheme import Scheme

HEADROOM = 1.75
"""NVFP4's global scale leaves this much room above the largest weight, for feedback and for larger candidates."""


class Curvature(NamedTuple):
    """What an error costs on one side of B matrices."""

    gram: Tensor
    """float32 [B, n, n], with a mean diagonal of 1."""
    damping: Tensor
    """[B] or [B, n]: added to the diagonal."""


def solve(
    weight: Tensor, inputs: Curvature, outputs: Curvature | None, scheme: Scheme, fallbacks: Counter[str]
) -> Quantized:
    """Quantize [B, N, K]. Without `outputs`, all rows count alike and apart, as in GPTQ."""
    _, rows, columns = weight.shape
    amax = torch.linalg.vector_norm(weight, torch.inf, (1, 2)).float()
    global_scales = nvfp4.global_scales(amax * HEADROOM) if scheme.is_nvfp4 else torch.ones_like(amax)
    along = factor(*inputs, scheme.group_size, fallbacks)
    down = factor(*outputs, 1, fallbacks) if outputs else None

    ordered = _take(weight, down.order if down else None, along.order).float()
    if any(padding := (0, -columns % TILE, 0, -rows % TILE if down else 0)):
        ordered = pad(ordered, padding)
    if down:
        codes, scales = _by_diagonals(ordered, along, down, global_scales, scheme, fallbacks)
    else:
        codes, scales = _by_columns(ordered, along, global_scales, scheme, fallbacks)

    row_places, places = down.order.argsort(1) if down else None, along.order.argsort(1)
    scales = _take(scales, row_places, places[:, :: scheme.group_size] // scheme.group_size)
    scales = scales.to(torch.float8_e4m3fn if scheme.is_nvfp4 else torch.bfloat16)
    return Quantized(pack_nibbles(_take(codes, row_places, places)), scales, global_scales.cpu())


def _take(batch: Tensor, rows: Tensor | None, columns: Tensor) -> Tensor:
    if rows is not None:
        batch = batch[torch.arange(len(batch), device=batch.device)[:, None], rows]
    return batch.gather(2, columns[:, None].expand(-1, batch.shape[1], -1))


def _by_columns(
    errors: Tensor, along: Factor, global_scales: Tensor, scheme: Scheme, fallbacks: Counter[str]
) -> tuple[Tensor, Tensor]:
    """`errors` starts as the weights. Each finished strip becomes the weights less their rounded values."""
    results, feedback = [], along.column_feedback()
    for j, start in enumerate(range(0, errors.shape[2], TILE)):
        strip = slice(start, start + TILE)
        incoming = errors[:, :, :start] @ along.between[:, :start, strip]
        targets = incoming + errors[:, :, strip]
        tiles = Tiles(targets, None, feedback[j], along.costs[j], global_scales)
        results.append(sweep(tiles, scheme, fallbacks))
        torch.sub(targets, incoming, out=errors[:, :, strip])
    codes, scales = zip(*results, strict=True)
    return torch.cat(codes, 2), torch.cat(scales, 2)


def _by_diagonals(
    errors: Tensor, along: Factor, down: Factor, global_scales: Tensor, scheme: Scheme, fallbacks: Counter[str]
) -> tuple[Tensor, Tensor]:
    """As `_by_columns`, and `carried` holds what each finished tile passes on to the tiles below it."""
    count, height, width = len(errors), errors.shape[1] // TILE, errors.shape[2] // TILE
    carried, codes = torch.empty_like(errors), torch.empty_like(errors, dtype=torch.uint8)
    scales = errors.new_empty(count, errors.shape[1], errors.shape[2] // scheme.group_size)
    # A diagonal runs down and to the left, so the columns' factors are listed from the right.
    column_feedback, costs = along.column_feedback().flip(0), along.costs.flip(0)
    row_feedback, global_scales = down.within.mT.contiguous(), global_scales.repeat(min(height, width))

    for wave in range(height + width - 1):
        first, last = max(0, wave - width + 1), min(height, wave + 1)
        from_left, from_above = errors.new_empty(2, last - first, count, TILE, TILE)
        for t, i in enumerate(range(first, last)):
            top, left = i * TILE, (wave - i) * TILE
            rows, columns = slice(top, top + TILE), slice(left, left + TILE)
            torch.bmm(errors[:, rows, :left], along.between[:, :left, columns], out=from_left[t])
            torch.bmm(down.between[:, :top, rows].mT, carried[:, :top, columns], out=from_above[t])
        error_tiles, carried_tiles, code_tiles, scale_tiles = (
            _diagonal(x, height, width, first, wave - first, last - first) for x in (errors, carried, codes, scales)
        )
        targets = (from_left + from_above).add_(error_tiles)
        across = slice(width - 1 - wave + first, width - 1 - wave + last)
        factors = (x.flatten(0, 1) for x in (row_feedback[first:last], column_feedback[across], costs[across]))
        tiles = Tiles._make([targets.flatten(0, 1), *factors, global_scales[: count * len(targets)]])
        new_codes, new_scales = sweep(tiles, scheme, fallbacks)
        code_tiles.copy_(new_codes.view_as(code_tiles))
        scale_tiles.copy_(new_scales.view_as(scale_tiles))
        carried_tiles.copy_(targets.sub_(from_above))
        error_tiles.copy_(targets.sub_(from_left))
    return codes, scales


def _diagonal(batch: Tensor, height: int, width: int, row: int, column: int, length: int) -> Tensor:
    """A view [length, B, R, C] of the tiles that run down and to the left from tile (row, column)."""
    line = batch.shape[2]
    rows, columns = batch.shape[1] // height, line // width
    strides = (rows * line - columns, batch.stride(0), line, 1)
    return batch.as_strided((length, len(batch), rows, columns), strides, row * rows * line + column * columns)
