"""Batched products that a GPU does on its tensor cores: float16 operands, and float32 sums."""

import torch
from torch import Tensor

OPERANDS = {"cpu": torch.float32, "cuda": torch.float16}
"""float16 has the 11 bits of TF32 in half the bytes, which are what limits these products."""
SIZE_STEP = {"cpu": 1, "cuda": 512}
"""A product's sizes are padded with zeros to multiples of this: cuBLAS takes longer to plan for a new shape than to
run it."""


def padded(size: int, limit: int, device: torch.device) -> int:
    return min(limit, size + -size % SIZE_STEP[device.type])


def multiply(left: Tensor, right: Tensor, result: Tensor, alpha: float = 1, beta: float = 0) -> Tensor:
    """result = alpha left @ right + beta result, in place."""
    if result.is_cpu:
        return result.baddbmm_(left.to(result.dtype), right.to(result.dtype), alpha=alpha, beta=beta)
    if not left.shape[2]:
        return result.mul_(beta) if beta else result.zero_()
    return torch.baddbmm(result, left, right, torch.float32, alpha=alpha, beta=beta, out=result)


class SplitMatrices:
    """float32 matrices, each kept as a sum of two in float16 where those are the operands. That holds 22 bits."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        dtype = OPERANDS[device.type]
        self._high = torch.zeros(shape, dtype=dtype, device=device)
        self._low = None if dtype is torch.float32 else torch.zeros_like(self._high)

    def put(self, rows: slice, values: Tensor) -> None:
        """Set the first columns of some rows."""
        place = slice(None), rows, slice(values.shape[2])
        self._high[place] = values
        if self._low is not None:
            torch.sub(values, self._high[place], out=self._low[place])

    def subtract_product(self, result: Tensor, columns: slice) -> None:
        """result -= A[:, columns]ᵀ A[:, : its width], where only the rows from `columns.stop` on have been set."""
        high, low, size = self._high, self._low, self._high.shape[1]
        rows = slice(size - padded(size - columns.stop, size, result.device), size)
        for left, right in [(high, high)] if low is None else [(high, high), (high, low), (low, high)]:
            multiply(left[:, rows, columns].mT, right[:, rows, : result.shape[2]], result, -1, 1)
