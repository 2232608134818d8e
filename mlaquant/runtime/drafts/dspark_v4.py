"""The DSpark that a DeepSeek V4 holds in the place of its MTP layers. Its layers are V4's, with only the window."""

from dataclasses import dataclass
from functools import partial
from itertools import count as counting
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from mlaquant.checkpoint.files import CONFIG
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.kernels.decode.operands import AttentionMetadata, Chunks
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.models import layer_prefix
from mlaquant.runtime import graphs
from mlaquant.runtime.block_manager import CacheSize
from mlaquant.runtime.compressed_attention import CompressedAttention
from mlaquant.runtime.drafts.drafter import Drafter
from mlaquant.runtime.drafts.layers import Places
from mlaquant.runtime.drafts.mtp import draft_weights, with_draft_names
from mlaquant.runtime.experts import load_layers
from mlaquant.runtime.forward_context import ForwardContext
from mlaquant.runtime.layer import Layer
from mlaquant.runtime.model import Model, Tap
from mlaquant.runtime.model_config import Limits
from mlaquant.runtime.residuals import Residual
from mlaquant.utils.distributed import ALONE
from mlaquant.utils.errors import InputError
from mlaquant.utils.records import parse_record

_FIRST_MODULES = "main_proj", "main_norm"
_LAST_MODULES = "markov_head.markov_w1", "markov_head.markov_w2"


@dataclass(frozen=True, kw_only=True)
class V4DSparkConfig:
    dspark_block_size: Annotated[int, Field(ge=1, le=256)]
    dspark_noise_token_id: NonNegativeInt
    dspark_markov_rank: PositiveInt
    dspark_target_layer_ids: Annotated[list[NonNegativeInt], Field(min_length=1)]
    """The layers whose outputs it reads."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "V4DSparkConfig":
        """It also refuses a checkpoint that lacks the draft's own modules."""
        name, advice, layers = checkpoint.location.name, "Drop --draft.", checkpoint.architecture.layers
        config = parse_record(cls, checkpoint.text_config, f"{name}/{CONFIG}", advice, ignore_unknown=True)
        ids = config.dspark_target_layer_ids
        if ids != sorted(set(ids)) or ids[-1] >= layers:
            raise InputError(f"{name}: 'dspark_target_layer_ids' must rise, and stay below {layers}. {advice}")
        if config.dspark_noise_token_id >= Limits.of(checkpoint).vocab_size:
            raise InputError(f"{name}: 'dspark_noise_token_id' lies outside the vocabulary. {advice}")
        last = max(0, _layer_count(checkpoint) - 1)
        for module in (*(f"mtp.0.{x}" for x in _FIRST_MODULES), *(f"mtp.{last}.{x}" for x in _LAST_MODULES)):
            if f"{module}.weight" not in checkpoint.weights:
                raise InputError(f"{name} has no whole DSpark draft: {module}.weight is missing. {advice}")
        return config


class V4DSpark(Drafter):
    """Each place of a block predicts the token after it, and sees the whole block and the window before the block."""

    def __init__(self, config: V4DSparkConfig, model: Model) -> None:
        assert model.config.sliding_window
        source, self._config, self._model = model.weights.checkpoint, config, model
        indices = range(source.architecture.layers, source.architecture.layers + _layer_count(source))
        names = {layer_prefix(index)[:-1]: f"mtp.{stage}" for stage, index in enumerate(indices)}
        end = f"mtp.{len(indices) - 1}"
        names |= {f"model.hc_head.hc_{x}": f"{end}.hc_head_{x}" for x in ("fn", "base", "scale")}
        weights = draft_weights(with_draft_names(source, names), model)

        self.hidden_size = hidden = model.config.hidden_size
        self.rope, self._window = model.config.sliding_window.rope, model.config.sliding_window.size
        self.block_tokens, self.waits_for_host = config.dspark_block_size, model.gpu_experts is not None
        first, last, eps = layer_prefix(indices[0]), layer_prefix(indices[-1]), model.config.rms_norm_eps
        self._main_proj = weights.linear(first, {"main_proj": hidden}, hidden * len(config.dspark_target_layer_ids))
        self._main_norm, self._norm = (weights.norm(x, hidden, eps) for x in (f"{first}main_norm", f"{last}norm"))
        vocab_size, rank = model.config.vocab_size, config.dspark_markov_rank
        self._w1 = weights.values(f"{last}markov_head.markov_w1.weight", vocab_size, rank)
        self._w2 = weights.linear(last, {"markov_head.markov_w2": vocab_size}, rank)
        self._residual = Residual.of(weights, model.config)
        read = partial(Layer, weights, model.config, self._residual)
        self._layers = load_layers(weights, indices, model.gpu_experts, read, None)

    def attach(self, model: Model) -> None:
        model.tap = Tap([index + 1 for index in self._config.dspark_target_layer_ids], self._combine)

    def allocate_caches(self, size: CacheSize) -> list[Any]:
        return [layer.allocate_caches(size) for layer in self._layers]

    def read(self, ids: Tensor, states: Tensor, at: Places) -> None:
        ctx = _context(ids, at, at.seeing(None, at.positions))
        for layer, caches in zip(self._layers, at.cache.layers, strict=True):
            assert isinstance(layer.attention, CompressedAttention)
            layer.attention.remember(states, ctx, caches)

    def draft(self, ids: Tensor, states: Tensor, at: Places, count: int) -> Tensor:
        size, kernels = self.block_tokens, at.kernels
        block, start = at.following(size), (at.positions[:, None] + 1).repeat(1, size).flatten()
        tokens = ids.new_full((len(ids), size), self._config.dspark_noise_token_id)
        tokens[:, 0] = ids
        ctx = _context(tokens.flatten(), block, block.seeing(start - self._window, start + size - 1))
        streams = self._residual.begin(self._model.embedding.index_select(0, ctx.ids).float())
        for layer, caches in zip(self._layers, at.cache.layers, strict=True):
            graphs.run_eagerly(layer(streams, ctx, caches))
        final = torch.unflatten(kernels.normalize(self._residual.end(streams, kernels), self._norm), 0, (-1, size))
        logits, columns = self._model.logits(final[:, :count].flatten(0, 1), kernels), []
        for own in torch.unflatten(logits, 0, (-1, count)).unbind(1):
            bias = kernels.linear(self._w1.index_select(0, ids).float(), self._w2, fp32=True)
            columns.append(ids := self.choose(own + bias))
        return torch.stack(columns, 1)

    def _combine(self, states: list[Tensor], kernels: ReferenceKernels) -> Tensor:
        return kernels.normalize(kernels.linear(torch.cat(states, 1), self._main_proj, fp32=True), self._main_norm)


def _layer_count(checkpoint: Checkpoint) -> int:
    """The config need not have it."""
    return next(stage for stage in counting() if f"mtp.{stage}.attn_norm.weight" not in checkpoint.weights)


def _context(ids: Tensor, at: Places, metadata: AttentionMetadata) -> ForwardContext:
    chunks = Chunks(at.rows, at.positions, at.positions, at.positions, at.positions, 0, False)  # no layer has a state
    return ForwardContext(ids, chunks, at.slots, metadata, at.cache.cos_sin, at.kernels, ALONE, at.cache.cos_sin)
