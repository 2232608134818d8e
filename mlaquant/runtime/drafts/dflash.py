"""DFlash: the model's states are every layer's keys and values, and one pass fills in a block of mask tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime.drafts.layers import DraftLayer, DraftWeights, Places
from mlaquant.runtime.drafts.speculator import Speculator
from mlaquant.runtime.drafts.speculator_config import SpeculatorConfig

_LARGEST_BLOCK = 256


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(SpeculatorConfig):
    aux_hidden_state_layer_ids: list[int]
    mask_token_id: int
    block_size: int = 8
    """With the anchor, which is the text's last token."""
    sample_from_anchor: bool = False
    """Whether each place in the block predicts the token after it. Otherwise each mask predicts its own."""
    sliding_window_non_causal: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.mask_token_id < self.transformer_layer_config.vocab_size:
            raise ValueError("'mask_token_id' lies outside the vocabulary")
        if not self.first_place < self.block_size <= _LARGEST_BLOCK:
            raise ValueError(f"'block_size' must be from {self.first_place + 1} to {_LARGEST_BLOCK}")

    @property
    def first_place(self) -> int:
        """The first in the block that proposes a token."""
        return 0 if self.sample_from_anchor else 1

    @property
    def most_tokens(self) -> int:
        return self.block_size - self.first_place

    def layer_ids(self, layers: int) -> list[int]:
        return self.aux_hidden_state_layer_ids


_Config = TypeVar("_Config", bound=DFlashConfig)


class DFlash(Speculator[_Config], Generic[_Config]):
    config_class = DFlashConfig  # type: ignore[assignment]

    def __init__(self, config: _Config, weights: DraftWeights, layer_ids: Sequence[int]) -> None:
        super().__init__(config, weights, layer_ids)
        sizes = config.transformer_layer_config
        self._hidden_norm = weights.norm("hidden_norm", self.hidden_size)
        self._layers = [
            DraftLayer(weights, sizes, x, self.hidden_size, qk_norm=True) for x in range(sizes.num_hidden_layers)
        ]

    def combine(self, states: list[Tensor], kernels: ReferenceKernels) -> Tensor:
        joined = kernels.normalize(torch.cat(states, 1), None)
        return kernels.normalize(kernels.linear(joined, self._fc, fp32=True), self._hidden_norm)

    def read(self, ids: Tensor, states: Tensor, at: Places) -> None:
        for layer in self._layers:
            layer.remember(states, at)

    def draft(self, ids: Tensor, states: Tensor, at: Places, count: int) -> Tensor:
        return self.choose(self._block_logits(self._block(ids, at), count, at.kernels))

    def _block(self, anchors: Tensor, last: Places) -> Tensor:
        """Return the final states, [texts, block, hidden]. The block is whole, as in training, however few are used."""
        size, kernels = self.config.block_size, last.kernels
        at, start = last.following(size), (last.positions[:, None] + 1).repeat(1, size).flatten()
        ids = anchors.new_full((len(anchors), size), self.config.mask_token_id)
        ids[:, 0] = anchors
        hidden = self._embed(ids.flatten())
        for layer in self._layers:
            is_causal = layer.window and not self.config.sliding_window_non_causal
            seen = at.seeing(
                start - layer.window if layer.window else None, at.positions if is_causal else start + size - 1
            )
            layer(hidden, kernels.normalize(hidden, layer.input_norm), at, seen)
        return torch.unflatten(kernels.normalize(hidden, self._norm), 0, (-1, size))

    def _block_logits(self, final: Tensor, count: int, kernels: ReferenceKernels) -> Tensor:
        used = final[:, self.config.first_place :][:, :count].flatten(0, 1).contiguous()
        return torch.unflatten(self._logits(used, kernels), 0, (-1, count))
