"""A decoder layer: the kind of attention that its config calls for, and its MLP."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mlaquant.kernels.decode.operands import AttentionMetadata
from mlaquant.runtime.attention import Attention, GroupedQueryAttention, MlaAttention
from mlaquant.runtime.block_manager import CacheSize
from mlaquant.runtime.compressed_attention import CompressedAttention
from mlaquant.runtime.delta_attention import GatedDeltaNet, KimiDeltaAttention
from mlaquant.runtime.experts import ExpertPlacement
from mlaquant.runtime.forward_context import ForwardContext
from mlaquant.runtime.graphs import Piecewise
from mlaquant.runtime.mlp import Mlp
from mlaquant.runtime.model_config import ModelConfig
from mlaquant.runtime.ngram_embedding import NgramEmbedding
from mlaquant.runtime.residuals import Residual
from mlaquant.runtime.weights import Weights


class Layer:
    def __init__(
        self, weights: Weights, config: ModelConfig, residual: Residual, index: int, placement: ExpertPlacement
    ) -> None:
        self.attention, self._mlp = _attention(weights, config, index), Mlp(weights, config, index, placement)
        self._around_attention, self._around_mlp = (residual.connection(index, x) for x in ("attention", "mlp"))
        has_ngrams = index + 1 in config.fields.get("ple_layer_ids", ())
        self._ngrams = NgramEmbedding(weights, config, index) if has_ngrams else None

    def allocate_caches(self, size: CacheSize) -> list[Any]:
        return self.attention.allocate_caches(size) + (self._ngrams.allocate_caches(size) if self._ngrams else [])

    def __call__(
        self, streams: Tensor, ctx: ForwardContext, caches: Sequence[Any]
    ) -> Piecewise[AttentionMetadata | None]:
        """Update the hidden state in place, and return what its attention does."""
        if self._ngrams:
            yield from self._ngrams(streams, ctx, caches[-2:])
        with self._around_attention(streams, ctx.kernels) as (hidden, sums):
            chosen = yield from self.attention(hidden, sums, ctx, caches)
        with self._around_mlp(streams, ctx.kernels) as (hidden, sums):
            yield from self._mlp(hidden, sums, ctx)
        return chosen


def _attention(weights: Weights, config: ModelConfig, index: int) -> Attention:
    if config.delta and index in config.delta.layers:
        return (KimiDeltaAttention if config.mla else GatedDeltaNet)(weights, config, index)
    if config.compresses:
        return CompressedAttention(weights, config, index)
    return (MlaAttention if config.mla else GroupedQueryAttention)(weights, config, index)
