"""The native model."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlaquant.kernels.decode.operands import Matrix, Norm
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.models import EMBEDDING, HEAD
from mlaquant.runtime.block_manager import CacheSize
from mlaquant.runtime.experts import load_layers
from mlaquant.runtime.forward_context import ForwardContext
from mlaquant.runtime.graphs import Piecewise
from mlaquant.runtime.layer import Layer
from mlaquant.runtime.model_config import ModelConfig
from mlaquant.runtime.residuals import Residual
from mlaquant.runtime.weights import Weights
from mlaquant.utils.progress import Progress


class Tap(NamedTuple):
    """What a draft reads of the hidden states between the layers."""

    layers: Sequence[int]
    """It gets `Residual.between` of each one's input. The number of layers stands for the last one's output."""
    combine: Callable[[list[Tensor], ReferenceKernels], Tensor]
    """Makes [tokens, width] of them, within the model's step."""
    streams: bool = False
    """Whether it gets each state with all its streams instead."""


class Model:
    state_size = 0
    """Set for an MTP layer, which is given so many values of the state before each token."""

    def __init__(self, weights: Weights, gpu_experts: int | None = None, progress: Progress | None = None) -> None:
        self.weights, self.gpu_experts = weights, gpu_experts
        self.device, self.dtype = weights.device, weights.dtype
        self.config = config = ModelConfig.of(weights.checkpoint)
        self.embedding = weights.values(f"{EMBEDDING}.weight", config.vocab_size, config.hidden_size)
        self.head = Matrix("plain", self.embedding[None])
        if not config.tie_word_embeddings:
            self.head = weights.linear("", {HEAD: config.vocab_size}, config.hidden_size)
        self._norm = self._read_norm("model.norm") if config.norms_inputs else None
        self.residual = Residual.of(weights, config)
        self.tap: Tap | None = None
        """To be set before the first step, since graphs capture it."""
        self._layers = self._read_layers(range(weights.checkpoint.architecture.layers), progress)

    def allocate_caches(self, size: CacheSize) -> list[list[Any]]:
        return [layer.allocate_caches(size) for layer in self._layers]

    def forward(self, ctx: ForwardContext, caches: Sequence[list[Any]], states: Tensor | None) -> Piecewise[Tensor]:
        """Return the final hidden states, after the last norm, and behind them the `tap`'s. Padding has zeros."""
        kernels, config, padding = ctx.kernels, self.config, ctx.positions[:, None] < 0
        streams = self._begin(ctx, states, padding)
        sliding_ctx = ctx.with_sliding_window(config.sliding_window.size) if config.sliding_window else ctx
        tapped_layers, tapped = self.tap.layers if self.tap else (), list[Tensor]()
        read = Tensor.clone if self.tap and self.tap.streams else self.residual.between
        for index, (layer, layer_caches) in enumerate(zip(self._layers, caches, strict=True)):
            if index in tapped_layers:
                tapped.append(read(streams))
            chosen = yield from layer(streams, sliding_ctx if layer.attention.is_sliding else ctx, layer_caches)
            if config.indexer and chosen:
                ctx = ctx._replace(topk_metadata=chosen)
        if len(self._layers) in tapped_layers:
            tapped.append(read(streams))
        final = kernels.normalize(self.residual.end(streams, kernels), self._norm)
        if self.tap:
            final = torch.cat([final, self.tap.combine(tapped, kernels).to(final.dtype)], 1)
        return final.masked_fill_(padding, 0)

    def logits(self, states: Tensor, kernels: ReferenceKernels) -> Tensor:
        """Compute float32 logits from final hidden states."""
        logits = kernels.linear(states[:, : self.config.hidden_size].contiguous(), self.head, fp32=True)
        return logits if self.config.logits_scaling == 1 else logits.div_(self.config.logits_scaling)

    def _begin(self, ctx: ForwardContext, states: Tensor | None, padding: Tensor) -> Tensor:
        """The first layer's input, in float32."""
        hidden = self.embedding.index_select(0, ctx.ids).float().mul_(self.config.embedding_multiplier)
        return self.residual.begin(hidden.masked_fill_(padding, 0))

    def _read_norm(self, module: str) -> Norm:
        return self.weights.norm(module, self.config.hidden_size, self.config.rms_norm_eps)

    def _read_layers(self, indices: Iterable[int], progress: Progress | None) -> list[Layer]:
        read = partial(Layer, self.weights, self.config, self.residual)
        return load_layers(self.weights, indices, self.gpu_experts, read, progress)
