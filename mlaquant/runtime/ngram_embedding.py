"""Qwen4's per-layer embedding: rows of a table on disk, picked by hashes of the last few tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from mlaquant.checkpoint.ngram import MODULE, tables_in
from mlaquant.kernels.decode.operands import History
from mlaquant.layerwise.ngram import RowReader
from mlaquant.models import layer_prefix
from mlaquant.runtime.block_manager import CacheSize
from mlaquant.runtime.forward_context import ForwardContext
from mlaquant.runtime.graphs import Piecewise
from mlaquant.runtime.model_config import ModelConfig
from mlaquant.runtime.residuals import stream_norm
from mlaquant.runtime.weights import Weights
from mlaquant.utils.errors import InputError


class NgramEmbedding:
    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        fields, prefix, hidden = config.fields, f"{layer_prefix(index)}ple.", config.hidden_size
        size, self._heads_each, end = fields["ngram_size"], fields["heads_per_ngram"], fields["eos_token_id"]
        self._end = end[0] if isinstance(end, list) else end
        heads, self._dim, own = (size - 1) * self._heads_each, fields["ple_embed_dim"], f"{prefix}ple_embedding."
        self._multipliers = weights.integers(f"{own}layer_multipliers", size)
        self._moduli, self._offsets = (
            weights.integers(f"{own}ngram_heads_{x}", heads) for x in ("vocab_sizes", "offsets")
        )
        table = next((x for x in tables_in(weights.checkpoint.weights) if x.name == own + MODULE), None)
        if not table or table.shape[1] * heads != self._dim or table.shape[0] < (self._moduli + self._offsets).max():
            raise InputError(
                f"{weights.checkpoint.location.name}: {own}{MODULE} is missing or does not fit the config."
            )
        self._table = RowReader(table, float(weights.io.load(table.scale)) if table.scale else 1.0, weights.dtype)

        width, taps = fields["hc_count"] * hidden, fields["ple_conv_kernel_size"]
        self._key_proj = weights.linear(prefix, {"key_proj": width}, self._dim)
        self._value_proj = weights.linear(prefix, {"value_proj": hidden}, self._dim)
        self._norms = [stream_norm(weights, config, f"{prefix}norm_{x}") for x in ("key", "query", "conv")]
        self._conv = weights.values(f"{prefix}conv1d.weight", width, 1, taps)[:, 0].T.float()
        self._ngram_offsets = -torch.arange(size, device=weights.device)
        self._conv_offsets = size * torch.arange(1 - taps, 1, device=weights.device)

    def allocate_caches(self, size: CacheSize) -> list[Tensor]:
        """The last tokens, and the last inputs of the convolution."""
        count, (taps, width) = len(self._multipliers), self._conv.shape
        return [size.ring(count - 1, 1, self._multipliers), size.ring(count * (taps - 1), width, self._conv)]

    def __call__(self, streams: Tensor, ctx: ForwardContext, rings: Sequence[Tensor]) -> Piecewise[None]:
        """Add to the streams. The host reads the table, so a graph is cut here."""
        kernels, (norm_key, norm_query, norm_conv) = ctx.kernels, self._norms
        ids = _recent(ctx.ids[:, None].long(), self._ngram_offsets, rings[0], ctx)[..., 0]
        is_cut = ((ids == self._end) | (ctx.positions[:, None] + self._ngram_offsets < 0)) & (self._ngram_offsets < 0)
        terms = ids.masked_fill(is_cut.cumsum(1) > 0, self._end) * self._multipliers  # none reaches past an end token
        hashes = [terms[:, 0]]
        for term in terms.unbind(1)[1:]:
            hashes.append(hashes[-1] ^ term)
        rows = torch.stack([x for x in hashes[1:] for _ in range(self._heads_each)], 1) % self._moduli + self._offsets
        embedded = streams.new_empty(len(streams), self._dim, dtype=kernels.dtype)

        def read() -> None:
            embedded.copy_(self._table(rows.cpu()).flatten(1))

        yield read
        keys = norm_key(kernels.linear(embedded, self._key_proj, fp32=True).view_as(streams))
        scores = (keys * norm_query(streams)).sum(2, keepdim=True) * streams.shape[2] ** -0.5
        gates = (scores.abs().clamp_min(1e-6).sqrt() * scores.sign()).sigmoid()
        gated = gates * kernels.linear(embedded, self._value_proj, fp32=True)[:, None]
        taps = _recent(norm_conv(gated).flatten(1), self._conv_offsets, rings[1], ctx)
        streams += gated + silu((taps * self._conv).sum(1)).view_as(streams)


def _recent(values: Tensor, offsets: Tensor, ring: Tensor, ctx: ForwardContext) -> Tensor:
    history = History(values, ring)
    found = history.around(torch.arange(len(values), device=values.device), offsets, ctx.chunks)
    ctx.kernels.remember(history, ctx.chunks)
    return found
