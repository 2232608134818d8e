"""DSpark: DFlash, where each token of the block biases the logits of the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from mlaquant.runtime.drafts.dflash import DFlash, DFlashConfig
from mlaquant.runtime.drafts.layers import DraftWeights, Places


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    markov_rank: NonNegativeInt = 256
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"


class DSpark(DFlash[DSparkConfig]):
    config_class = DSparkConfig
    unused = (*DFlash.unused, "confidence_head.")  # with it, a busy server verifies fewer of the same tokens

    def __init__(self, config: DSparkConfig, weights: DraftWeights, layer_ids: Sequence[int]) -> None:
        super().__init__(config, weights, layer_ids)
        if not (rank := config.markov_rank):
            return
        self._w1 = weights.values("markov_head.markov_w1.weight", config.transformer_layer_config.vocab_size, rank)
        self._w2 = weights.linear({"markov_head.markov_w2": config.vocab_size}, rank)
        if config.markov_head_type == "gated":
            self._gate_proj = weights.linear({"markov_head.gate_proj": rank}, self.hidden_size + rank)
        elif config.markov_head_type == "rnn":
            self._joint_proj = weights.linear({"markov_head.joint_proj": 3 * rank}, 2 * rank + self.hidden_size)

    def draft(self, ids: Tensor, states: Tensor, at: Places, count: int) -> Tensor:
        config, kernels = self.config, at.kernels
        if not config.markov_rank:
            return super().draft(ids, states, at, count)
        final, columns = self._block(ids, at), list[Tensor]()
        logits, state = self._block_logits(final, count, kernels), final.new_zeros(len(ids), config.markov_rank).float()
        for place in range(config.first_place + count):
            features, own = self._w1.index_select(0, ids).float(), final[:, place].float()
            if config.markov_head_type == "gated":
                features *= kernels.linear(torch.cat([own, features], 1), self._gate_proj, fp32=True).sigmoid()
            elif config.markov_head_type == "rnn":
                joint = kernels.linear(torch.cat([state, features, own], 1), self._joint_proj, fp32=True)
                kept, candidate, output = joint.chunk(3, 1)
                state, features = candidate.tanh().lerp(state, kept.sigmoid()), output.tanh()
            if place >= config.first_place:
                bias = kernels.linear(features, self._w2, fp32=True)
                columns.append(ids := self.choose(logits[:, len(columns)] + bias))
        return torch.stack(columns, 1)
