"""EAGLE-3: layers that join a token and the state before it, and go on from their own state a token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime.drafts.layers import DraftLayer, DraftWeights, Places
from mlaquant.runtime.drafts.speculator import Speculator
from mlaquant.runtime.drafts.speculator_config import SpeculatorConfig


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(SpeculatorConfig):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_residual: bool = True
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def layer_ids(self, layers: int) -> list[int]:
        return self.eagle_aux_hidden_state_layer_ids or [2, layers // 2, layers - 3]


class Eagle3(Speculator[Eagle3Config]):
    config_class = Eagle3Config
    unused = (*Speculator.unused, "input_norm.")

    def __init__(self, config: Eagle3Config, weights: DraftWeights, layer_ids: Sequence[int]) -> None:
        super().__init__(config, weights, layer_ids)
        sizes, count = config.transformer_layer_config, len(layer_ids)
        self._input_norm = weights.norm("input_norm", count * config.target_size) if config.norm_before_fc else None
        self._fc_norms = [weights.norm(f"fc_norm.{x}", config.target_size) for x in range(count) if config.fc_norm]
        self._hidden_norm = weights.norm("layers.0.hidden_norm", self.hidden_size)
        self._layers = [
            DraftLayer(weights, sizes, x, self.hidden_size * (1 if x else 2), qk_norm=sizes.model_type == "qwen3")
            for x in range(sizes.num_hidden_layers)
        ]

    def combine(self, states: list[Tensor], kernels: ReferenceKernels) -> Tensor:
        joined = kernels.normalize(torch.cat(states, 1), self._input_norm)
        if self._fc_norms:
            parts = zip(joined.chunk(len(states), 1), self._fc_norms, strict=True)
            joined = torch.cat([kernels.normalize(x, norm) for x, norm in parts], 1)
        return kernels.linear(joined, self._fc)

    def read(self, ids: Tensor, states: Tensor, at: Places) -> None:
        self._forward(ids, states, at, at.positions, caches_only=True)

    def draft(self, ids: Tensor, states: Tensor, at: Places, count: int) -> Tensor:
        columns, verified = [], at.positions
        for _ in range(count):
            hidden = self._forward(ids, states, at, verified)
            final = at.kernels.normalize(hidden, self._norm)
            columns.append(ids := self.choose(self._logits(final, at.kernels)))
            states, at = final if self.config.norm_output else hidden, at.following(1)
        return torch.stack(columns, 1)

    def _forward(self, ids: Tensor, states: Tensor, at: Places, verified: Tensor, caches_only: bool = False) -> Tensor:
        """As in training, a sliding window stays where it was at the last `verified` position."""
        kernels = at.kernels
        normalized = kernels.normalize(states, self._hidden_norm)
        inputs = torch.cat([kernels.normalize(self._embed(ids), self._layers[0].input_norm), normalized], 1)
        hidden = (normalized if self.config.norm_before_residual else states).to(torch.float32, copy=True)
        for index, layer in enumerate(self._layers):
            if index:
                inputs = kernels.normalize(hidden, layer.input_norm)
            if caches_only and layer is self._layers[-1]:
                layer.remember(inputs, at)
            else:
                layer(
                    hidden, inputs, at, at.seeing(verified + 1 - layer.window if layer.window else None, at.positions)
                )
        return hidden
