"""Gated delta attention, whose cache is one state for each sequence: Qwen's Gated DeltaNet, and Kimi's KDA."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mlaquant.kernels.decode.operands import DeltaRule, History, Matrix, Norm
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime.attention import Attention
from mlaquant.runtime.block_manager import CacheSize
from mlaquant.runtime.forward_context import ForwardContext
from mlaquant.runtime.graphs import Piecewise
from mlaquant.runtime.model_config import ModelConfig
from mlaquant.runtime.weights import Weights


class DeltaAttention(Attention):
    """A state cannot give a token back. So it stays `rollback` tokens behind, and the inputs since then are kept.

    A step takes those that still stand once more. It thus reads and writes one state, however long a draft is.
    """

    _rule: DeltaRule
    _o_proj: Matrix

    def __init__(self, weights: Weights, config: ModelConfig, index: int, module: str) -> None:
        assert config.delta
        super().__init__(weights, config, index, module)
        self._delta = delta = config.delta
        self._keys, self._values = delta.k_heads * delta.k_dim, delta.heads * delta.v_dim

    def allocate_caches(self, size: CacheSize) -> list[Any]:
        delta, rule = self._delta, self._rule
        ring = size.ring(delta.taps - 1, rule.conv.shape[1] + rule.dt_bias.numel() + delta.heads, rule.conv)
        return [rule.conv.new_empty(size.rows, delta.heads, delta.k_dim, delta.v_dim), ring]

    def __call__(self, hidden: Tensor, sums: Tensor, ctx: ForwardContext, caches: Sequence[Any]) -> Piecewise[None]:
        parts, gates = self._project(hidden, ctx.kernels)
        inputs, gates = History(torch.cat(parts, 1), caches[1]), gates.unflatten(1, (self._delta.heads, -1))
        output = ctx.kernels.gated_delta(inputs, gates, self._rule, caches[0], ctx.chunks)
        ctx.kernels.remember(inputs, ctx.chunks)
        ctx.kernels.add_linear(sums, output.flatten(1), self._o_proj, 1.0)
        yield from ()

    @abstractmethod
    def _project(self, hidden: Tensor, kernels: ReferenceKernels) -> tuple[list[Tensor], Tensor]:
        """Return the pieces of the rule's inputs in float32, and the output's gates."""

    def _read_rule(self, gate: str, decays: int, norm: str) -> DeltaRule:
        """`gate` is the prefix of the decay's parameters, which has `decays` values for each head."""
        weights, prefix, delta, a_log = self._weights, self._prefix, self._delta, f"{self._prefix}{gate}A_log"
        sizes = {"": 2 * self._keys + self._values}
        if not weights.has(f"{prefix}conv1d.weight"):
            sizes = {"q_": self._keys, "k_": self._keys, "v_": self._values}
        conv = torch.cat([weights.values(f"{prefix}{x}conv1d.weight", n, 1, delta.taps) for x, n in sizes.items()])
        return DeltaRule(
            conv[:, 0].T.float().contiguous(),
            weights.leading(a_log, delta.heads).float().exp(),
            weights.values(f"{prefix}{gate}dt_bias", delta.heads * decays).float().view(delta.heads, decays),
            Norm(weights.values(f"{prefix}{norm}.weight", delta.v_dim), self.config.rms_norm_eps),  # never offset
            delta.k_heads,
            delta.lower_bound,
            delta.silu_gate,
        )


class GatedDeltaNet(DeltaAttention):
    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        super().__init__(weights, config, index, "linear_attn")
        prefix, heads, channels = self._prefix, self._delta.heads, 2 * self._keys + self._values
        wide, narrow = {"in_proj_qkv": channels, "in_proj_z": self._values}, {"in_proj_a": heads, "in_proj_b": heads}
        self._by_key_head = weights.has(f"{prefix}in_proj_qkvz.weight")
        """Qwen3-Next has all rows that belong to one key head together."""
        if self._by_key_head:
            wide, narrow = {"in_proj_qkvz": channels + self._values}, {"in_proj_ba": 2 * heads}
        self._in_projs = [weights.linear(prefix, rows, config.hidden_size) for rows in (wide, narrow)]
        self._rule = self._read_rule("", 1, "norm")
        self._o_proj = weights.linear(prefix, {"out_proj": config.hidden_size}, self._values)

    def _project(self, hidden: Tensor, kernels: ReferenceKernels) -> tuple[list[Tensor], Tensor]:
        wide, narrow = (kernels.linear(hidden, x, self._input_norm, fp32=True) for x in self._in_projs)
        if not self._by_key_head:
            return [wide[:, : -self._values], narrow], wide[:, -self._values :]
        groups = self._delta.k_heads
        sizes = [self._delta.k_dim] * 2 + [self._values // groups] * 2
        *qkv, z = (x.flatten(1) for x in wide.unflatten(1, (groups, -1)).split(sizes, 2))
        b, a = (x.flatten(1) for x in narrow.unflatten(1, (groups, -1)).chunk(2, 2))
        return [*qkv, a, b], z


class KimiDeltaAttention(DeltaAttention):
    """Each channel of the keys has a decay of its own."""

    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        super().__init__(weights, config, index, "self_attn")
        prefix, hidden, width, rank = self._prefix, config.hidden_size, self._values, self._delta.k_dim

        def low_rank(name: str) -> list[Matrix]:
            first = weights.linear(prefix, {f"{name}_a_proj": rank}, hidden)
            return [first, weights.linear(prefix, {f"{name}_b_proj": width}, rank)]

        has_whole_gate = weights.has(f"{prefix}g_proj.weight")
        self._products = [
            [weights.linear(prefix, {f"{x}_proj": width for x in "qkv"}, hidden)],
            low_rank("forget_gate.f"),
            [weights.linear(prefix, {"b_proj": self._delta.heads}, hidden)],
            [weights.linear(prefix, {"g_proj": width}, hidden)] if has_whole_gate else low_rank("g"),
        ]
        self._rule = self._read_rule("forget_gate.", rank, "o_norm")
        self._o_proj = weights.linear(prefix, {"o_proj": hidden}, width)

    def _project(self, hidden: Tensor, kernels: ReferenceKernels) -> tuple[list[Tensor], Tensor]:
        parts = []
        for first, *second in self._products:
            inner = kernels.linear(hidden, first, self._input_norm, fp32=True)
            parts.append(kernels.linear(inner, second[0], fp32=True) if second else inner)
        return parts[:-1], parts[-1]
