"""DeepSeek V4's attention: to a sliding window, and to the compressed groups of all earlier tokens, or their best."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from mlaquant.kernels.decode.operands import AttentionMetadata, AttentionOutput, KVCache, Matrix, Norm
from mlaquant.kernels.decode.reference import normalized
from mlaquant.runtime.attention import Attended, PagedAttention
from mlaquant.runtime.block_manager import BLOCK_SIZE, CacheSize
from mlaquant.runtime.forward_context import ForwardContext
from mlaquant.runtime.graphs import Piecewise
from mlaquant.runtime.indexer import key_cache
from mlaquant.runtime.model_config import ModelConfig
from mlaquant.runtime.pooling import PooledCache, store
from mlaquant.runtime.weights import Weights

_SPARSE = "compressed_sparse_attention"
RING_TOKENS = 2048
"""What a sequence's ring holds beside its window. A longer step of prompts is cached and attended in such parts."""


class _Ring(NamedTuple):
    """The cache of a sliding window. Each sequence has one run of blocks, through which its table goes in circles."""

    kv: KVCache
    block_table: Tensor

    @classmethod
    def of(cls, size: CacheSize, window: int, make: Callable[[int], KVCache]) -> "_Ring":
        blocks = size.slots // (size.rows * BLOCK_SIZE)
        held = min(blocks, -(-(window + RING_TOKENS) // BLOCK_SIZE))
        kv = make(size.rows * held * BLOCK_SIZE)
        rows, places = (torch.arange(x, dtype=torch.int32, device=kv.entries.device) for x in (size.rows, blocks))
        return cls(kv, rows[:, None] * held + places % held)

    def slots(self, ctx: ForwardContext) -> Tensor:
        length = len(self.kv.entries) // len(self.block_table)
        return torch.where(ctx.slots < 0, -1, ctx.chunks.rows * length + ctx.positions // ctx.ranks.size % length)


class _Compressor:
    """An entry is a mean of its tokens' values, by a softmax for each channel.

    With `overlaps`, a token gives twice the values: the first half to the next group, and the second to its own.
    """

    def __init__(self, weights: Weights, config: ModelConfig, prefix: str, dim: int, ratio: int, overlaps: bool):
        self._ratio, self._overlaps, self._width = ratio, overlaps, dim * (1 + overlaps)
        self._proj = weights.linear(prefix, {"kv_proj": self._width, "gate_proj": self._width}, config.hidden_size)
        self._bias = weights.values(f"{prefix}position_bias", ratio, self._width).float().repeat(1 + overlaps, 1)
        self._norm = weights.norm(f"{prefix}kv_norm", dim, config.rms_norm_eps)

    def allocate_cache(self, size: CacheSize, make: Callable[[int], KVCache]) -> PooledCache:
        return PooledCache.of(size, self._ratio, len(self._bias), 2 * self._width, make)

    def __call__(self, hidden: Tensor, norm: Norm | None, ctx: ForwardContext, cache: PooledCache) -> AttentionMetadata:
        def pool(groups: Tensor, firsts: Tensor) -> Tensor:
            values, scores = groups.chunk(2, 2)
            scores, ratio, half = scores + self._bias, self._ratio, self._width // 2
            if self._overlaps:
                values, scores = (torch.cat([x[:, :ratio, :half], x[:, ratio:, half:]], 1) for x in (values, scores))
                scores[:, :ratio].masked_fill_(firsts[:, None, None] == 0, -torch.inf)
            entries = normalized((values * scores.softmax(1)).sum(1), self._norm)
            return _rotate_(entries[:, None], _turns(ctx.cos_sin, firsts))[:, 0]

        return cache.update(ctx.kernels.linear(hidden, self._proj, norm, fp32=True), pool, ctx)


class CompressedAttention(PagedAttention):
    """One vector is both key and value of all heads. Its end is rotated, so the output's end is rotated back."""

    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        fields, hidden, dim, eps = config.fields, config.hidden_size, config.v_dim, config.rms_norm_eps
        groups, rank, q_rank = fields["o_groups"], fields["o_lora_rank"], fields["q_lora_rank"]
        super().__init__(weights, config, index, groups * rank, "o_b_proj")
        prefix, width = self._prefix, self._heads * dim
        self._qkv_a_proj = weights.linear(prefix, {"q_a_proj": q_rank, "kv_proj": dim}, hidden)
        self._q_proj = weights.linear(prefix, {"q_b_proj": width}, q_rank)
        self._q_norm = weights.norm(f"{prefix}q_a_norm", q_rank, eps)
        self._kv_norm = weights.norm(f"{prefix}kv_norm", dim, eps)
        # It has a block for each group of heads, so it is dequantized once.
        o_a_proj = weights.values(f"{prefix}o_a_proj.weight", groups * rank, width // groups)
        self._o_a_proj = Matrix("plain", o_a_proj.to(weights.dtype).view(groups, rank, -1))

        kind = dict(enumerate(fields["layer_types"])).get(index)  # an MTP layer has none
        ratio, prefix = fields["compress_rates"].get(kind), f"{prefix}compressor."
        self._compressor = _Compressor(weights, config, prefix, dim, ratio, kind == _SPARSE) if ratio else None
        self._indexer = None
        if kind == _SPARSE and (own := config.indexer):
            prefix = f"{prefix}indexer."
            self._indexer = _Compressor(weights, config, prefix, own.head_dim, ratio, True)
            self._index_q_proj = weights.linear(prefix, {"q_b_proj": own.n_heads * own.head_dim}, q_rank)
            self._index_weights = weights.linear(prefix, {"scorer.weights_proj": own.n_heads}, hidden)

    def allocate_caches(self, size: CacheSize) -> list[Any]:
        assert self.config.sliding_window
        caches: list[Any] = [_Ring.of(size, self.config.sliding_window.size, self._allocate_kv)]
        if self._compressor:
            caches.append(self._compressor.allocate_cache(size, self._allocate_kv))
        if self._indexer:
            caches.append(self._indexer.allocate_cache(size, key_cache(self._weights, self.config)))
        return caches

    def remember(self, inputs: Tensor, ctx: ForwardContext, caches: Sequence[Any]) -> None:
        """Only cache the entries of these normalized inputs, in a layer that has nothing but the window."""
        assert ctx.window_cos_sin is not None
        kv = ctx.kernels.linear(inputs, self._qkv_a_proj, fp32=True)[:, None, -self.config.v_dim :]
        entries = _rotate_(normalized(kv, self._kv_norm), _turns(ctx.window_cos_sin, ctx.positions))
        store(entries[:, 0], caches[0].slots(ctx), caches[0].kv, ctx)

    def _forward(self, hidden: Tensor, ctx: ForwardContext, caches: Sequence[Any]) -> Attended:
        config, kernels, dim = self.config, ctx.kernels, self.config.v_dim
        assert config.sliding_window
        window = ctx.with_sliding_window(config.sliding_window.size) if ctx.metadata.window_starts is None else ctx
        turns = _turns((ctx if self._compressor else window).cos_sin, ctx.positions)
        both = kernels.linear(hidden, self._qkv_a_proj, self._input_norm, fp32=True)
        q_lora, kv = both[:, :-dim], normalized(both[:, None, -dim:], self._kv_norm)
        q = kernels.linear(q_lora, self._q_proj, self._q_norm, fp32=True).unflatten(1, (-1, dim))
        q = _rotate_(rms_norm(q, [dim], eps=config.rms_norm_eps), turns).to(kernels.dtype)
        groups = self._compressor(hidden, self._input_norm, ctx, caches[1]) if self._compressor else None
        if self._indexer:
            groups = self._choose(self._indexer, hidden, q_lora, turns, ctx, caches[2])
        no_keys = q.new_zeros(*q.shape[:2], config.k_dim)
        output = yield from self._attend_window(no_keys, q, _rotate_(kv, turns)[:, 0], window, caches[0])
        if groups:
            far = kernels.attend(no_keys, q, caches[1].kv, groups, config.softmax_scale)
            output = kernels.merge_attn_states(AttentionOutput(*map(torch.stack, zip(output, far, strict=True))))
        heads = _rotate_(output.values.float(), turns.conj()).reshape(len(q), len(self._o_a_proj.data), -1)
        heads = self._weights.activation_quantizer(f"{self._prefix}o_a_proj", heads)
        return kernels.linear_by_head(heads.to(kernels.dtype), self._o_a_proj), None

    def _attend_window(
        self, no_keys: Tensor, q: Tensor, entries: Tensor, ctx: ForwardContext, ring: _Ring
    ) -> Piecewise[AttentionOutput]:
        slots, (_, rows, seq_lens, _, q_tile, starts), outputs = ring.slots(ctx), ctx.metadata, []
        assert starts is not None
        size = RING_TOKENS if q_tile > 1 else len(q)  # a decode step has few tokens of each sequence
        for part in (slice(first, first + size) for first in range(0, len(q), size)):
            store(entries[part], slots[part], ring.kv, ctx)
            metadata = AttentionMetadata(ring.block_table, rows[part], seq_lens[part], BLOCK_SIZE, q_tile, starts[part])
            outputs.append((yield from self._attend(no_keys[part], q[part], ctx, ring.kv, metadata)))
        return outputs[0] if len(outputs) == 1 else AttentionOutput(*map(torch.cat, zip(*outputs, strict=True)))

    def _choose(
        self, keys: _Compressor, hidden: Tensor, q_lora: Tensor, turns: Tensor, ctx: ForwardContext, cache: PooledCache
    ) -> AttentionMetadata:
        """Each token's best groups, as a block table whose blocks hold one. Both pooled caches have the same slots."""
        own = self.config.indexer
        assert own
        groups = keys(hidden, self._input_norm, ctx, cache)
        q = ctx.kernels.linear(q_lora, self._index_q_proj, self._q_norm, fp32=True).unflatten(1, (own.n_heads, -1))
        weights = ctx.kernels.linear(hidden, self._index_weights, self._input_norm, fp32=True)
        best = cache.best(_rotate_(q, turns), weights, own.topk, groups, ctx)
        return groups.narrowed(best, groups.seq_lens.clamp_max(own.topk))


def _turns(cos_sin: Tensor, positions: Tensor) -> Tensor:
    """RoPE's factors as complex numbers [tokens, 1, pairs]."""
    return torch.complex(*cos_sin[positions.clamp_min(0), :, None].unbind(1))


def _rotate_(heads: Tensor, turns: Tensor) -> Tensor:
    """Rotate the last pairs of each float32 head in place."""
    torch.view_as_complex(heads[..., -2 * turns.shape[2] :].unflatten(2, (-1, 2))).mul_(turns)
    return heads
