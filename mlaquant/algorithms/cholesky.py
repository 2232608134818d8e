"""Ordering, damping and factoring one side's Hessians, for the solver."""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlaquant.algorithms.products import OPERANDS, SplitMatrices, padded
from mlaquant.kernels.quantize.dispatch import ldl_block

TILE = 128
DAMPING_RAISED = "Gram matrices that factored only with more damping"
NOT_FACTORED = "Gram matrices that did not factor, so that their matrices were rounded without feedback"
_RETRY_DAMPING = (0.01, 0.1, 1.0)
_SMALLEST_PIVOT = 1e-5
"""Of its diagonal entry. Below this a pivot is float32's rounding noise, and the feedback would be too."""


class Factor(NamedTuple):
    """The factors of Hessian = R D Rᵀ in the order given, with R unit upper triangular and padded to whole tiles."""

    order: Tensor
    """[B, n]"""
    within: Tensor
    """[tiles, B, TILE, TILE]: R's diagonal blocks."""
    inverses: Tensor
    """The inverses of those."""
    between: Tensor
    """[tiles, B, padded n, TILE]: R's block columns above their diagonal blocks, times those blocks' inverses."""
    costs: Tensor
    """[tiles, B, TILE]: D."""

    def column_feedback(self) -> Tensor:
        return self.inverses.triu(1).neg_().contiguous()


def factor(hessian: Tensor, damping: Tensor, group: int, fallbacks: Counter[str], from_right: bool = False) -> Factor:
    """Order and factor a batch of Hessians.

    Groups of `group` stay whole, ordered by their largest diagonal entry, as are the entries within each.
    With `from_right`, `between` lists the last block column first.
    """
    count, size, _ = hessian.shape
    diagonal = hessian.diagonal(0, 1, 2).reshape(count, -1, group)
    starts = group * diagonal.amax(2).argsort(dim=1, descending=True, stable=True)
    inner = diagonal.argsort(dim=2, descending=True, stable=True).take_along_dim(starts[..., None] // group, 1)
    order = (inner + starts[..., None]).flatten(1)

    indices, damping = order, damping.view(count, -1).expand(count, size).gather(1, order)
    if spare := -size % TILE:
        hessian, damping = pad(hessian, (0, spare, 0, spare)), pad(damping, (0, spare), value=1)
        indices = torch.cat([order, torch.arange(size, size + spare, device=order.device).expand(count, -1)], 1)
    parts, sound = _attempt(hessian, damping, indices, from_right, fallbacks)
    for index in (~sound).nonzero().flatten().tolist():
        one = slice(index, index + 1)
        for more in accumulate(_RETRY_DAMPING):
            retried, sound = _attempt(hessian[one], damping[one] + more, indices[one], from_right, fallbacks)
            if sound:
                fallbacks[DAMPING_RAISED] += 1
                break
        else:
            zeros, ones = torch.zeros_like(hessian[one]), torch.ones_like(damping[one])
            retried, _ = _attempt(zeros, ones, indices[one], from_right, fallbacks)
            fallbacks[NOT_FACTORED] += 1
        for whole, part in zip(parts, retried, strict=True):
            whole[:, one] = part
    return Factor(order, *parts)


def _attempt(
    hessian: Tensor, damping: Tensor, order: Tensor, from_right: bool, fallbacks: Counter[str]
) -> tuple[tuple[Tensor, ...], Tensor]:
    """The fields of `Factor` after `order`, and for each matrix whether they are sound.

    A blocked Cholesky factorization from the last tile to the first, with nearly all its work in batched products.
    It reads each strip of rows from the Hessian when it gets there, so no ordered copy is made.
    """
    (count, size), device = order.shape, order.device
    lower, matrices = SplitMatrices(hessian.shape, device), torch.arange(count, device=device)[:, None]
    between = torch.zeros(size // TILE, count, size, TILE, dtype=OPERANDS[device.type], device=device)
    corners = []
    for j in reversed(range(size // TILE)):
        tile = slice(j * TILE, (j + 1) * TILE)
        columns = order[:, None, : padded(tile.stop, size, device)].expand(-1, TILE, -1)
        strip = hessian[matrices, order[:, tile]].gather(2, columns)
        strip[:, :, tile].diagonal(0, 1, 2).add_(damping[:, tile])
        lower.subtract_product(strip, tile)
        corners.append(ldl_block(strip[:, :, tile], fallbacks))
        if j:
            _, inverse, pivots = corners[-1]
            inverse = inverse * pivots.rsqrt()[:, :, None]
            lower.put(tile, (solved := inverse @ strip)[:, :, : tile.start])
            between[-1 - j if from_right else j, :, : tile.start] = (solved.mT @ inverse)[:, : tile.start]
    within, inverses, costs = (torch.stack(parts[::-1]) for parts in zip(*corners, strict=True))
    diagonal = hessian.diagonal(0, 1, 2).gather(1, order) + damping
    sound = (costs.transpose(0, 1).flatten(1) > _SMALLEST_PIVOT * diagonal.abs()).all(1)
    return (within, inverses, between, costs), sound
