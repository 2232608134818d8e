"""What every kind of attention does, and two with a paged KV cache: MLA and grouped-query attention."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlaquant.kernels.decode.operands import AttentionMetadata, AttentionOutput, Heads, KVCache, Matrix, Norm, RoPE
from mlaquant.models import layer_prefix
from mlaquant.runtime.block_manager import CacheSize
from mlaquant.runtime.forward_context import ForwardContext, SequenceSpan
from mlaquant.runtime.graphs import Piecewise
from mlaquant.runtime.indexer import GlmIndexer, Indexer, QwenIndexer
from mlaquant.runtime.model_config import ModelConfig
from mlaquant.runtime.weights import Weights

EXPANDED_VALUES = 2**28
"""The most keys and values that MLA's cache is expanded to at once. A long one goes a few heads at a time."""
_SINK_NAMES = "attention_sink_bias", "sinks"
_ALL_HEADS = slice(None)
Attended = Piecewise[tuple[Tensor, AttentionMetadata | None]]


class Attention(ABC):
    """A layer's attention, which owns its caches. A step's tokens replace what they held from that position on."""

    is_sliding = False

    def __init__(self, weights: Weights, config: ModelConfig, index: int, module: str) -> None:
        self.config, self._weights, self._prefix = config, weights, f"{layer_prefix(index)}{module}."
        norm = f"{layer_prefix(index)}input_layernorm"
        self._input_norm = self._read_norm(norm, config.hidden_size) if config.norms_inputs else None

    @abstractmethod
    def allocate_caches(self, size: CacheSize) -> list[Any]:
        """Allocate them uninitialized."""

    @abstractmethod
    def __call__(
        self, hidden: Tensor, sums: Tensor, ctx: ForwardContext, caches: Sequence[Any]
    ) -> Piecewise[AttentionMetadata | None]:
        """Add the output to `sums`, which may be `hidden` too. Return the slots that later layers may attend to."""

    def _read_norm(self, module: str, size: int) -> Norm:
        return self._weights.norm(module, size, self.config.rms_norm_eps)


class PagedAttention(Attention):
    def __init__(self, weights: Weights, config: ModelConfig, index: int, width: int, o_proj: str = "o_proj") -> None:
        """`width` counts the inputs of the output's projection."""
        super().__init__(weights, config, index, "self_attn")
        window = config.sliding_window
        self._heads = config.num_attention_heads
        self.is_sliding = bool(window and index in window.layers)
        self._kv_heads = window.num_key_value_heads if window and self.is_sliding else config.num_key_value_heads
        required = _SINK_NAMES[0] if self.is_sliding else None
        sinks = next((name for name in _SINK_NAMES if weights.has(self._prefix + name)), required)
        self._sinks = weights.values(self._prefix + sinks, self._heads).float() if sinks else None
        self._o_proj = weights.linear(self._prefix, {o_proj: config.hidden_size}, width)

    def allocate_caches(self, size: CacheSize) -> list[Any]:
        return [self._allocate_kv(size.slots)]

    def _allocate_kv(self, slots: int) -> KVCache:
        """It is in FP8 if the checkpoint declares that."""
        config, weights = self.config, self._weights
        k_rule = weights.activation_quantizer.rule(f"{self._prefix}k")
        v_rule = k_rule if config.mla or config.compresses else weights.activation_quantizer.rule(f"{self._prefix}v")
        shape = slots, self._kv_heads, config.v_dim + config.k_dim
        entries = torch.empty(shape, dtype=torch.uint8 if k_rule else weights.dtype, device=weights.device)
        k_scale, v_scale = ((rule and rule.scale) or 1.0 for rule in (k_rule, v_rule))
        return KVCache(entries, config.v_dim, k_scale, v_scale)

    def __call__(
        self, hidden: Tensor, sums: Tensor, ctx: ForwardContext, caches: Sequence[Any]
    ) -> Piecewise[AttentionMetadata | None]:
        output, metadata = yield from self._forward(hidden, ctx, caches)
        ctx.kernels.add_linear(sums, output.flatten(1), self._o_proj, self.config.residual_multiplier)
        return metadata

    @abstractmethod
    def _forward(self, hidden: Tensor, ctx: ForwardContext, caches: Sequence[Any]) -> Attended:
        """Return each head's output, before `o_proj`, and the slots that later layers may attend to."""

    def _rope(self, ctx: ForwardContext) -> RoPE:
        return RoPE(ctx.cos_sin, self.config.rope_interleave)

    def _attend(
        self,
        q: Tensor,
        q_latent: Tensor | None,
        ctx: ForwardContext,
        cache: KVCache,
        metadata: AttentionMetadata,
        heads: slice = _ALL_HEADS,
    ) -> Piecewise[AttentionOutput]:
        """Attend to this rank's part of the cache, and merge the ranks' results. Only rank 0 counts the sinks."""
        sinks = None if ctx.ranks.rank or self._sinks is None else self._sinks[heads]
        local = ctx.kernels.attend(q, q_latent, cache, metadata, self.config.softmax_scale, sinks)
        if ctx.ranks.size == 1:
            return local
        gathered = yield from ctx.all_gather(torch.cat([local.values.float(), local.lse[..., None]], -1))
        parts = AttentionOutput(gathered[..., :-1].contiguous(), gathered[..., -1].contiguous())
        return ctx.kernels.merge_attn_states(parts)


class GroupedQueryAttention(PagedAttention):
    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        super().__init__(weights, config, index, config.num_attention_heads * config.v_dim)
        self._rows = {
            "q_proj": self._heads * config.k_dim * (1 + config.gates_output),
            "k_proj": self._kv_heads * config.k_dim,
            "v_proj": self._kv_heads * config.v_dim,
        }
        self._qkv_proj = weights.linear(self._prefix, self._rows, config.hidden_size)
        self._q_norm = self._k_norm = None
        if config.delta or weights.has("model.layers.0.self_attn.q_norm.weight"):
            self._q_norm = self._read_norm(f"{self._prefix}q_norm", config.k_dim)
            self._k_norm = self._read_norm(f"{self._prefix}k_norm", config.k_dim)
        self._indexer = QwenIndexer(weights, config, f"{self._prefix}indexer.") if config.indexer else None

    def allocate_caches(self, size: CacheSize) -> list[Any]:
        return super().allocate_caches(size) + ([self._indexer.allocate_cache(size)] if self._indexer else [])

    def _forward(self, hidden: Tensor, ctx: ForwardContext, caches: Sequence[Any]) -> Attended:
        q, k, v = ctx.kernels.linear(hidden, self._qkv_proj, self._input_norm).split(list(self._rows.values()), 1)
        q, k, v = q.unflatten(1, (self._heads, -1)), *(x.unflatten(1, (self._kv_heads, -1)) for x in (k, v))
        if self.config.attention_value_scale != 1:
            v.mul_(self.config.attention_value_scale)
        metadata = self._indexer(hidden, ctx, caches[1]) if self._indexer else ctx.metadata
        q, gates = q[..., : self.config.k_dim], q[..., self.config.k_dim :]
        qkv = Heads(q, self._q_norm), Heads(k, self._k_norm), Heads(v)
        q = ctx.kernels.rope_and_cache(*qkv, self._rope(ctx), ctx.positions, ctx.slots, caches[0])
        output, _ = yield from self._attend(q, None, ctx, caches[0], metadata)
        return output * gates.sigmoid() if self.config.gates_output else output, None


class MlaAttention(PagedAttention):
    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        assert config.mla
        self._mla = mla = config.mla
        super().__init__(weights, config, index, width := config.num_attention_heads * mla.v_head_dim)
        prefix, q_size = self._prefix, self._heads * (mla.qk_nope_head_dim + mla.qk_rope_head_dim)
        rows = {"kv_a_proj_with_mqa": mla.kv_lora_rank + mla.qk_rope_head_dim}
        if mla.q_lora_rank:
            rows = {"q_a_proj": mla.q_lora_rank} | rows
            self._q_proj = weights.linear(prefix, {"q_b_proj": q_size}, mla.q_lora_rank)
            self._q_norm: Norm | None = self._read_norm(f"{prefix}q_a_layernorm", mla.q_lora_rank)
        else:
            self._q_proj = weights.linear(prefix, {"q_proj": q_size}, config.hidden_size)
            self._q_norm = self._input_norm
        self._qkv_a_proj = weights.linear(prefix, rows, config.hidden_size)
        self._kv_norm = self._read_norm(f"{prefix}kv_a_layernorm", mla.kv_lora_rank)

        # Absorbing runs across the groups of a quantized kv_b_proj, so it is dequantized once, as engines do.
        sizes = [mla.qk_nope_head_dim, mla.v_head_dim]
        kv_b_proj = weights.values(f"{prefix}kv_b_proj.weight", self._heads * sum(sizes), mla.kv_lora_rank)
        w_uk, w_uv = kv_b_proj.to(weights.dtype).view(self._heads, -1, mla.kv_lora_rank).split(sizes, 1)
        self._w_uk_t, self._w_uv = Matrix("plain", w_uk.mT.contiguous()), Matrix("plain", w_uv.contiguous())
        self._g_proj = weights.linear(prefix, {"g_proj": width}, config.hidden_size) if config.gates_output else None
        self._indexer = None
        if config.indexer and index not in config.indexer.shared_layers:
            self._indexer = (GlmIndexer if config.indexer.pool else Indexer)(weights, config, f"{prefix}indexer.")

    def allocate_caches(self, size: CacheSize) -> list[Any]:
        return super().allocate_caches(size) + ([self._indexer.allocate_cache(size)] if self._indexer else [])

    def _forward(self, hidden: Tensor, ctx: ForwardContext, caches: Sequence[Any]) -> Attended:
        kernels, mla, nope = ctx.kernels, self._mla, self._mla.qk_nope_head_dim
        sizes = [mla.q_lora_rank or 0, mla.kv_lora_rank, mla.qk_rope_head_dim]
        q_lora, latent, k_rope = kernels.linear(hidden, self._qkv_a_proj, self._input_norm).split(sizes, 1)
        q_input = q_lora if mla.q_lora_rank else hidden
        q = kernels.linear(q_input, self._q_proj, self._q_norm).unflatten(1, (self._heads, -1))
        metadata = ctx.topk_metadata or ctx.metadata
        if self._indexer:
            metadata = yield from self._indexer(hidden, self._input_norm, q_input, self._q_norm, ctx, caches[1])
        if not mla.qk_rope_head_dim:  # the kernels need some keys beside the latent
            q, k_rope = pad(q, (0, self.config.k_dim)), k_rope.new_zeros(len(q), self.config.k_dim)
        qkv = Heads(q[..., nope:]), Heads(k_rope[:, None]), Heads(latent[:, None], self._kv_norm)
        to_cache = *qkv, self._rope(ctx), ctx.positions, ctx.slots, caches[0]
        if ctx.expanded_spans:
            q[..., nope:] = kernels.rope_and_cache(*to_cache)
            outputs = []
            for span in ctx.expanded_spans:
                outputs.append((yield from self._attend_expanded(q[span.tokens], ctx, caches[0], span)))
            output = torch.cat(outputs)
        else:
            q_rope, q_latent = kernels.rope_cache_and_absorb(q[..., :nope], self._w_uk_t, *to_cache)
            output, _ = yield from self._attend(q_rope, q_latent, ctx, caches[0], metadata)
            output = kernels.linear_by_head(output, self._w_uv)
        if self._g_proj:
            output = output.flatten(1) * kernels.linear(hidden, self._g_proj, self._input_norm).sigmoid()
        return output, metadata

    def _attend_expanded(self, q: Tensor, ctx: ForwardContext, cache: KVCache, span: SequenceSpan) -> Piecewise[Tensor]:
        """Attend with a key and a value for each head. A pair of tokens then costs a half to a third as much."""
        mla, block_size = self._mla, ctx.metadata.block_size
        cached = cache.entries.unflatten(0, (-1, block_size))[span.blocks].flatten(0, 2)
        if cached.dtype == torch.uint8:
            cached = cached.view(torch.float8_e4m3fn).to(q.dtype) * cache.v_scale
        sizes = [mla.v_head_dim, mla.qk_nope_head_dim, self.config.k_dim]
        most = max(1, EXPANDED_VALUES // (len(cached) * sum(sizes)))
        count = next(x for x in range(min(most, self._heads), 0, -1) if self._heads % x == 0)
        block_table = torch.arange(len(span.blocks), dtype=torch.int32, device=cached.device)[None]
        seq_lens = ctx.metadata.seq_lens[span.tokens]
        metadata = AttentionMetadata(block_table, torch.zeros_like(seq_lens), seq_lens, block_size, ctx.metadata.q_tile)
        expanded = KVCache(cached.new_empty(len(cached), count, sum(sizes)), mla.v_head_dim)
        v, k_nope, k_rope = expanded.entries.transpose(0, 1).split(sizes, 2)
        k_rope.copy_(cached[:, mla.kv_lora_rank :])
        latents = cached[:, : mla.kv_lora_rank].expand(count, -1, -1)
        outputs = []
        for first in range(0, self._heads, count):
            heads = slice(first, first + count)
            torch.bmm(latents, self._w_uv.data[heads].mT, out=v)
            torch.bmm(latents, self._w_uk_t.data[heads], out=k_nope)
            output, _ = yield from self._attend(q[:, heads].contiguous(), None, ctx, expanded, metadata, heads)
            outputs.append(output)
        return torch.cat(outputs, 1)
