"""The mixing matrices of hyper-connections in one kernel, where PyTorch would launch over a hundred."""

import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode.launch import launch, pdl_wait


@triton.jit
def _sinkhorn(
    results: tl.tensor,
    logits: tl.tensor,
    stride: int,
    eps: float,
    rounds: tl.constexpr,
    count: tl.constexpr,
    padded: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    pdl_wait(pdl)
    row, column = tl.arange(0, padded)[:, None], tl.arange(0, padded)[None, :]
    real = (row < count) & (column < count)
    x = tl.load(logits + tl.program_id(0) * stride + row * count + column, mask=real, other=-1e30)
    x = tl.exp(x - tl.max(x, 1, keep_dims=True))
    x = tl.where(real, x / tl.sum(x, 1, keep_dims=True) + eps, 0)
    x /= tl.sum(x, 0, keep_dims=True) + eps
    for _ in range(rounds - 1):
        x /= tl.sum(x, 1, keep_dims=True) + eps
        x /= tl.sum(x, 0, keep_dims=True) + eps
    tl.store(results + (tl.program_id(0) * count + row) * count + column, x, mask=real)


def sinkhorn(logits: Tensor, rounds: int, eps: float) -> Tensor:
    results, (tokens, count, _) = logits.new_empty(logits.shape), logits.shape
    padded = triton.next_power_of_2(count)
    launch(_sinkhorn, (tokens,), results, logits, logits.stride(0), eps, rounds, count, padded, num_warps=1)
    return results
