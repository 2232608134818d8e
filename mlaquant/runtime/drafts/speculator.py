"""What the drafts in the `speculators` format share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from mlaquant.kernels.decode.operands import KVCache
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime.block_manager import CacheSize
from mlaquant.runtime.drafts.drafter import Drafter
from mlaquant.runtime.drafts.layers import DraftWeights
from mlaquant.runtime.drafts.speculator_config import SpeculatorConfig
from mlaquant.runtime.model import Model, Tap
from mlaquant.utils.errors import InputError

_Config = TypeVar("_Config", bound=SpeculatorConfig)


class Speculator(Drafter, Generic[_Config]):
    config_class: type[_Config]
    unused: ClassVar[tuple[str, ...]] = ("t2d", "d2t", "verifier_")
    """How the names begin of tensors that may be stored and not needed."""

    def __init__(self, config: _Config, weights: DraftWeights, layer_ids: Sequence[int]) -> None:
        self.config, self._layer_ids, sizes = config, layer_ids, config.transformer_layer_config
        self.hidden_size, self.rope = sizes.hidden_size, sizes.rope(weights.name)
        self.block_tokens = config.most_tokens or 0
        self._fc = weights.linear({"fc": self.hidden_size}, len(layer_ids) * config.target_size)
        self._norm = weights.norm("norm", self.hidden_size)
        can_borrow = self.hidden_size == config.target_size
        self._embedding = self._head = self._target_ids = None
        if weights.has("embed_tokens.weight") or not can_borrow:
            self._embedding = weights.values("embed_tokens.weight", sizes.vocab_size, self.hidden_size)
        if weights.has("lm_head.weight") or not can_borrow:
            self._head = weights.linear({"lm_head": config.vocab_size}, self.hidden_size)
        if config.vocab_size != sizes.vocab_size:
            offsets = weights.integers("d2t", config.vocab_size)
            self._target_ids = ids = offsets + torch.arange(len(offsets), device=offsets.device)
            if not 0 <= ids.min() <= ids.max() < sizes.vocab_size:
                raise InputError(
                    f"The draft {weights.name}: d2t leads outside the vocabulary of {sizes.vocab_size}. It must hold "
                    "what is added to each of the draft's ids."
                )

    def attach(self, model: Model) -> None:
        """Have the model's steps feed this draft, and lend it the embedding and head that it lacks."""
        self._model, model.tap = model, Tap(self._layer_ids, self.combine)

    @abstractmethod
    def combine(self, states: list[Tensor], kernels: ReferenceKernels) -> Tensor:
        """Make one state of the draft's size from those of the model's layers, in their order."""

    def allocate_caches(self, size: CacheSize) -> list[KVCache]:
        sizes, model = self.config.transformer_layer_config, self._model
        shape = sizes.num_hidden_layers, size.slots, sizes.kv_heads, 2 * sizes.head_size
        return [KVCache(x, sizes.head_size) for x in torch.empty(shape, dtype=model.dtype, device=model.device)]

    def choose(self, logits: Tensor) -> Tensor:
        """The model's id of the likeliest token in the draft's vocabulary."""
        ids = logits.argmax(-1)
        return ids if self._target_ids is None else self._target_ids[ids]

    def _embed(self, ids: Tensor) -> Tensor:
        return (self._model.embedding if self._embedding is None else self._embedding).index_select(0, ids).float()

    def _logits(self, final: Tensor, kernels: ReferenceKernels) -> Tensor:
        logits = kernels.linear(final, self._head or self._model.head, fp32=True)
        return logits if self._head or self._target_ids is None else logits.index_select(1, self._target_ids)
