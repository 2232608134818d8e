"""Hessians from inputs and from gradients, and how far to trust each."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlaquant.algorithms.products import multiply
from mlaquant.utils.distributed import Ranks

DAMPING = 0.2
_BLOCK = {"cpu": 256, "cuda": 2048}
_NO_DATA = 1e3
"""The noise of a Hessian of no tokens."""


class Hessian(NamedTuple):
    """What an error costs on one side of B matrices."""

    matrix: Tensor
    """float32 [B, n, n], with a mean diagonal of 1."""
    damping: Tensor
    """[B] or [B, n]: added to the diagonal."""


class HessianAccumulator:
    """Sums z zᵀ over tokens, for each of a batch of matrices."""

    def __init__(self, count: int, width: int, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._sums = torch.zeros(count, width, width, dtype=dtype, device=device)
        self._squares = torch.zeros(count, dtype=torch.float64, device=device)
        self._block = _BLOCK[device.type]

    def add(self, index: int, vectors: Tensor, weights: Tensor | None = None) -> None:
        """Add [tokens, width], each token's product counting `weights` [tokens, 1] times."""
        z = vectors if weights is None else vectors * weights.sqrt().to(vectors.dtype)
        hessian = self._sums[index]
        self._squares[index] += norms(z).double().pow(4).sum()
        z = z.to(hessian.dtype) if z.is_cpu else z
        for start in range(0, len(hessian), self._block):  # only the blocks on and above the diagonal
            rows = slice(start, start + self._block)
            multiply(z[None, :, rows].mT, z[None, :, start:], hessian[None, rows, start:], beta=1)

    def combine(self, ranks: Ranks) -> None:
        """Add what the other ranks have gathered."""
        ranks.all_reduce(self._sums)
        ranks.all_reduce(self._squares)

    def finish(self) -> "HessianEstimate":
        """End the sums. The estimate takes over their memory."""
        hessian, width = self._sums.float(), self._sums.shape[1]
        del self._sums
        for start in range(self._block, width, self._block):
            rows = slice(start, start + self._block)
            hessian[:, rows, :start] = hessian[:, :start, rows].mT
        trace = hessian.diagonal(0, 1, 2).double().sum(1)
        noise = torch.where(trace > 0, (width * self._squares).sqrt() / trace, _NO_DATA)
        return HessianEstimate(hessian, noise.float())


class HessianEstimate:
    """Hessians scaled to a mean diagonal of 1. One of no tokens is the identity."""

    def __init__(self, hessian: Tensor, noise: Tensor) -> None:
        diagonal = hessian.diagonal(0, 1, 2)
        diagonal += diagonal.amax(1, keepdim=True) < 1e-30
        self.matrix = hessian.div_(diagonal.mean(1).view(-1, 1, 1))
        self.noise = noise
        """[B]: the root of width over effective tokens, which is how far sampling moves the eigenvalues."""

    def blend(self, pooled: "HessianEstimate") -> "HessianEstimate":
        """Blend in a layer's pooled Hessian: by half at a noise of 1, and wholly without tokens."""
        share = self.noise / (self.noise + 1)
        self.matrix.lerp_(pooled.matrix, share.view(-1, 1, 1))
        self.noise = torch.hypot((1 - share) * self.noise, share * pooled.noise)
        return self

    def damped(self, more: float = 0) -> Hessian:
        return Hessian(self.matrix, DAMPING * self.noise * (1 + self.noise) + more)


def norms(vectors: Tensor) -> Tensor:
    """The length of each vector, as float32 [tokens, 1]."""
    result: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=torch.float32)
    return result
