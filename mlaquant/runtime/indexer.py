"""The indexers, which pick the cached tokens that each token attends to: singly, or by groups."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from mlaquant.kernels.decode.operands import AttentionMetadata, Heads, KVCache, Matrix, Norm, RoPE
from mlaquant.kernels.decode.reference import apply_rope, normalized
from mlaquant.runtime.block_manager import CacheSize
from mlaquant.runtime.forward_context import ForwardContext
from mlaquant.runtime.graphs import Piecewise
from mlaquant.runtime.model_config import IndexerConfig, ModelConfig
from mlaquant.runtime.pooling import PooledCache
from mlaquant.runtime.weights import Weights

_LAYER_NORM_EPS = 1e-6


class Indexer:
    """DeepSeek V3.2's."""

    def __init__(self, weights: Weights, model: ModelConfig, prefix: str) -> None:
        assert model.indexer and model.mla
        self.config = config = model.indexer
        self._allocate = key_cache(weights, model)
        q_inputs = model.mla.q_lora_rank or model.hidden_size
        self._wq_b = weights.linear(prefix, {"wq_b": config.n_heads * config.head_dim}, q_inputs)
        self._wk = weights.linear(prefix, {"wk": config.head_dim}, model.hidden_size)
        self._weights_proj = weights.linear(prefix, {"weights_proj": config.n_heads}, model.hidden_size)
        self._k_norm_weight = weights.values(f"{prefix}k_norm.weight", config.head_dim).float()
        self._k_norm_bias = weights.values(f"{prefix}k_norm.bias", config.head_dim).float()

    def allocate_cache(self, size: CacheSize) -> Any:
        return self._allocate(size.slots)

    def __call__(
        self, hidden: Tensor, norm: Norm | None, q_input: Tensor, q_norm: Norm | None, ctx: ForwardContext, cache: Any
    ) -> Piecewise[AttentionMetadata]:
        """Return each token's top k slots."""
        kernels, config, metadata = ctx.kernels, self.config, ctx.metadata
        q, k, head_weights = self._project(hidden, norm, q_input, q_norm, ctx)
        rope = RoPE(ctx.cos_sin, config.rope_interleave)
        q = kernels.rope_and_cache(
            Heads(q), Heads(k[:, None]), Heads(k[:, None, :0]), rope, ctx.positions, ctx.slots, cache
        )

        scores = kernels.index_scores(q, head_weights, cache, metadata)  # their positive factors change no order
        scores, indices = scores.topk(min(config.topk, scores.shape[1]))
        counts = torch.full_like(metadata.seq_lens, config.topk)
        if ctx.ranks.size > 1:  # each rank keeps as many of its best as are among the best of all
            gathered = (yield from ctx.all_gather(scores)).transpose(0, 1).flatten(1)
            best = gathered.argsort(dim=1, descending=True, stable=True)[:, : config.topk]
            counts = (best // scores.shape[1] == ctx.ranks.rank).sum(1, dtype=torch.int32)
        return metadata.narrowed(indices, counts.minimum(metadata.seq_lens))

    def _project(
        self, hidden: Tensor, norm: Norm | None, q_input: Tensor, q_norm: Norm | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, the keys and the heads' weights."""
        q = ctx.kernels.linear(q_input, self._wq_b, q_norm).unflatten(1, (self.config.n_heads, -1))
        k = ctx.kernels.linear(hidden, self._wk, norm, fp32=True)
        head_weights = ctx.kernels.linear(hidden, self._weights_proj, norm, fp32=True)
        return q, layer_norm(k, k.shape[1:], self._k_norm_weight, self._k_norm_bias, _LAYER_NORM_EPS), head_weights


class GlmIndexer(Indexer):
    """GLM-5.3-Flash's. A group's key is a mean of its tokens' keys, by a softmax for each channel."""

    def __init__(self, weights: Weights, model: ModelConfig, prefix: str) -> None:
        super().__init__(weights, model, prefix)
        prefix, dim = f"{prefix}index_kpool_compress", self.config.head_dim
        self._gate = Matrix("plain", weights.values(f"{prefix}_gate", dim, model.hidden_size)[None])
        self._bias = weights.values(f"{prefix}_ape", self.config.pool, dim).float()

    def allocate_cache(self, size: CacheSize) -> PooledCache:
        return PooledCache.of(size, self.config.pool, self.config.pool, 2 * self.config.head_dim, self._allocate)

    def __call__(
        self, hidden: Tensor, norm: Norm | None, q_input: Tensor, q_norm: Norm | None, ctx: ForwardContext, cache: Any
    ) -> Piecewise[AttentionMetadata]:
        def pool(groups: Tensor, _: Tensor) -> Tensor:
            keys, scores = groups.chunk(2, 2)
            return (keys * (scores + self._bias).softmax(1)).sum(1)

        q, k, head_weights = self._project(hidden, norm, q_input, q_norm, ctx)
        groups = cache.update(torch.cat([k, ctx.kernels.linear(hidden, self._gate, norm, fp32=True)], 1), pool, ctx)
        yield from ()
        return _best_groups(q, head_weights, self.config, cache, groups, ctx)


class QwenIndexer:
    """Qwen4's. A group's key is the normed mean of its tokens' keys, at the position of the first."""

    def __init__(self, weights: Weights, model: ModelConfig, prefix: str) -> None:
        assert model.indexer
        self.config = config = model.indexer
        self._allocate, dim = key_cache(weights, model), config.head_dim
        self._qk_proj = weights.linear(prefix, {"index_qk_proj": (config.n_heads + 1) * dim}, model.hidden_size)
        self._q_norm, self._k_norm = (weights.norm(f"{prefix}{x}_layernorm", dim, model.rms_norm_eps) for x in "qk")

    def allocate_cache(self, size: CacheSize) -> PooledCache:
        return PooledCache.of(size, self.config.pool, self.config.pool, self.config.head_dim, self._allocate)

    def __call__(self, hidden: Tensor, ctx: ForwardContext, cache: PooledCache) -> AttentionMetadata:
        def pool(groups: Tensor, firsts: Tensor) -> Tensor:
            return apply_rope(normalized(groups.mean(1, keepdim=True), self._k_norm), rope, firsts)[:, 0]

        rope = RoPE(ctx.cos_sin, False)
        heads = ctx.kernels.linear(hidden, self._qk_proj, fp32=True).unflatten(1, (-1, self.config.head_dim))
        q = apply_rope(normalized(heads[:, :-1], self._q_norm), rope, ctx.positions)
        groups = cache.update(heads[:, -1].contiguous(), pool, ctx)
        return _best_groups(q, q.new_ones(q.shape[:2]), self.config, cache, groups, ctx)


def key_cache(weights: Weights, model: ModelConfig) -> Callable[[int], KVCache]:
    """Return what allocates a number of an indexer's keys."""
    assert model.indexer
    dim = model.indexer.head_dim
    return lambda slots: KVCache(torch.empty(slots, 1, dim, dtype=weights.dtype, device=weights.device), v_dim=0)


def _best_groups(
    q: Tensor,
    weights: Tensor,
    config: IndexerConfig,
    cache: PooledCache,
    groups: AttentionMetadata,
    ctx: ForwardContext,
) -> AttentionMetadata:
    """This rank's slots of the tokens in the best groups, and of those after the last complete one."""
    best, complete = cache.best(q, weights, config.topk // config.pool, groups, ctx), groups.seq_lens[:, None]
    members = torch.arange(config.pool, device=best.device)
    places = torch.cat([best, complete.long()], 1)[..., None] * config.pool + members
    wanted = torch.cat([best < complete, torch.full_like(complete, config.with_tail, dtype=torch.bool)], 1)[..., None]
    is_here = (places <= ctx.positions[:, None, None]) & (places % ctx.ranks.size == ctx.ranks.rank)
    wanted = (wanted & is_here).flatten(1)
    order = wanted.int().argsort(dim=1, descending=True, stable=True)
    entries = (places.flatten(1) * wanted).gather(1, order) // ctx.ranks.size
    return ctx.metadata.narrowed(entries, wanted.sum(1, dtype=torch.int32))
