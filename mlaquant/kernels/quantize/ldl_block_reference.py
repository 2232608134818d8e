"""Factoring a Hessian's diagonal blocks in plain PyTorch: the definition of the GPU's kernel, and what a CPU runs."""

import torch
from torch import Tensor


def ldl_block(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Factor [B, n, n] as R D Rᵀ, with R unit upper triangular. Gives R, its inverse, and D as [B, n].

    A block that is not positive definite gets an entry of D that is negative, zero or NaN.
    """
    # A lower Cholesky factor of a matrix in reverse order is, read backwards, an upper one.
    lower, info = torch.linalg.cholesky_ex(blocks.flip(1, 2))
    upper = lower.flip(1, 2)
    roots = upper.diagonal(0, 1, 2)
    factors, identity = upper / roots[:, None], torch.eye(blocks.shape[1], device=blocks.device).expand_as(blocks)
    inverses = torch.linalg.solve_triangular(factors, identity, upper=True, unitriangular=True)
    return factors, inverses, roots.square() * (info == 0)[:, None]
