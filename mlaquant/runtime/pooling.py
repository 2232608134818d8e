"""A cache with one entry for each group of consecutive tokens. Every rank has all of it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlaquant.kernels.decode.operands import AttentionMetadata, Heads, History, KVCache, RoPE
from mlaquant.runtime.block_manager import BLOCK_SIZE, CacheSize
from mlaquant.runtime.forward_context import ForwardContext


class PooledCache(NamedTuple):
    """A token that is taken back leaves an entry behind, which counts again only once it has been written anew."""

    kv: KVCache
    block_table: Tensor
    """Each sequence has one run of blocks."""
    ring: Tensor
    ratio: int
    """The tokens of a group."""
    span: int
    """The tokens that an entry is made of, which end with its group."""

    @classmethod
    def of(cls, size: CacheSize, ratio: int, span: int, width: int, make: Callable[[int], KVCache]) -> "PooledCache":
        """Each token gives `width` values. `make` allocates a number of entries."""
        blocks = -(-size.length // (ratio * BLOCK_SIZE))
        kv = make(size.rows * blocks * BLOCK_SIZE)
        table = torch.arange(size.rows * blocks, dtype=torch.int32, device=kv.entries.device).view(size.rows, blocks)
        return cls(kv, table, size.ring(span - 1, width, table.new_empty(0, dtype=torch.float32)), ratio, span)

    def update(
        self, values: Tensor, pool: Callable[[Tensor, Tensor], Tensor], ctx: ForwardContext
    ) -> AttentionMetadata:
        """Cache the groups that the step completes, and return those that are complete for each token.

        `pool` makes entries of their tokens' float32 values [groups, span, width], and each group's first position.
        """
        chunks, history, (rows, blocks) = ctx.chunks, History(values, self.ring), self.block_table.shape
        complete = (ctx.positions + 1) // self.ratio
        is_last = (complete * self.ratio == ctx.positions + 1) & (complete > 0)
        tokens = is_last.int().topk(min(len(values), len(values) // self.ratio + rows)).indices  # at most so many
        slots = torch.where(is_last, chunks.rows * (blocks * BLOCK_SIZE) + complete - 1, -1)[tokens]
        groups = history.around(tokens, torch.arange(1 - self.span, 1, device=values.device), chunks)
        store(pool(groups, (complete[tokens] - 1).clamp_min(0) * self.ratio), slots, self.kv, ctx)
        ctx.kernels.remember(history, chunks)
        return AttentionMetadata(self.block_table, chunks.rows, complete, BLOCK_SIZE, ctx.metadata.q_tile)

    def best(self, q: Tensor, weights: Tensor, count: int, metadata: AttentionMetadata, ctx: ForwardContext) -> Tensor:
        """Each token's groups with the highest `index_scores`. Those that are not complete come last."""
        scores = ctx.kernels.index_scores(q.to(ctx.kernels.dtype).contiguous(), weights, self.kv, metadata)
        return scores.topk(min(count, scores.shape[1])).indices


def store(entries: Tensor, slots: Tensor, cache: KVCache, ctx: ForwardContext) -> None:
    """Cache entries [count, width] as they are, with zeros behind them. A negative slot leaves one out."""
    whole = pad(entries, (0, cache.entries.shape[2] - entries.shape[1]))[:, None]
    keys, values, rope = Heads(whole[..., cache.v_dim :]), Heads(whole[..., : cache.v_dim]), ctx.cos_sin[..., :0]
    ctx.kernels.rope_and_cache(keys, keys, values, RoPE(rope, False), ctx.positions[: len(slots)], slots, cache)
