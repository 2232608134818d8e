"""A layer's MLP: dense, or routed experts with shared experts beside them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from mlaquant.kernels.decode.operands import Norm, Routes
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.models import layer_prefix
from mlaquant.runtime.experts import ExpertPlacement, Experts, MlpWeights, without_repeats
from mlaquant.runtime.forward_context import ForwardContext
from mlaquant.runtime.graphs import Piecewise
from mlaquant.runtime.model_config import ModelConfig
from mlaquant.runtime.weights import Weights
from mlaquant.utils.errors import InputError

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softmax": lambda x: x.softmax(1),
    "sqrtsoftplus": lambda x: softplus(x).sqrt(),
}


class _Router:
    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        layer, architecture, self._config = layer_prefix(index), weights.checkpoint.architecture, config
        routers, count = architecture.family.routers, architecture.experts
        router = next((x for x in routers if weights.has(f"{layer}{x}.weight")), routers[0])
        self.matrix = weights.linear(layer, {router: count}, config.hidden_size)
        self._bias = self._table = None
        if config.compresses and config.fields["mlp_layer_types"][index : index + 1] == ["hash_moe"]:
            self._table = weights.integers(name := f"{layer}{router}.tid2eid", config.vocab_size, config.router.top_k)
            if not 0 <= self._table.min() <= self._table.max() < count:
                raise InputError(f"{name} names experts beyond the config's {count}.")
        elif config.router.sigmoid or config.compresses:
            self._bias = weights.values(f"{layer}{router}.e_score_correction_bias", count).float()

    def __call__(self, logits: Tensor, ctx: ForwardContext, shared: bool) -> Routes:
        router = self._config.router
        if not self._config.compresses:
            return ctx.kernels.route(logits, self._bias, router, ctx.positions, shared)
        scores = _SCORES[self._config.fields["scoring_func"]](logits)  # V4's, whose first layers go by the token's id
        biased = scores if self._bias is None else scores + self._bias
        experts = biased.topk(router.top_k).indices if self._table is None else self._table[ctx.ids]
        weights = scores.gather(1, experts)
        weights *= router.scaling_factor / (weights.sum(1, keepdim=True) + 1e-20)
        experts.masked_fill_(ctx.positions[:, None] < 0, -1)
        return Routes(experts.int(), weights) if self._table is None else without_repeats(experts, weights)


class _Latent:
    """The projections around Kimi K3's routed experts, which work in a narrower space."""

    def __init__(self, weights: Weights, config: ModelConfig, prefix: str) -> None:
        width, has_norm = weights.checkpoint.architecture.expert_inputs, config.fields["latent_moe_use_norm"]
        self.down = weights.linear(prefix, {"down_proj": width}, config.hidden_size)
        self.norm = weights.norm(f"{prefix}norm", width, config.rms_norm_eps) if has_norm else None
        self.up = weights.linear(prefix, {"up_proj": config.hidden_size}, width)


class Mlp:
    def __init__(self, weights: Weights, config: ModelConfig, index: int, placement: ExpertPlacement) -> None:
        layer, hidden_size = layer_prefix(index), config.hidden_size
        norm, shared_size = f"{layer}post_attention_layernorm", config.shared_expert_intermediate_size
        self._norm = weights.norm(norm, hidden_size, config.rms_norm_eps) if config.norms_inputs else None
        self.config, self._dense, self._experts, self._shared_gate, self._latent = config, None, None, None, None
        if weights.has(f"{layer}mlp.gate_proj.weight"):
            self._dense = MlpWeights.dense(weights, f"{layer}mlp.", hidden_size, config.intermediate_size)
            return
        self._router, shared = _Router(weights, config, index), f"{layer}mlp.shared_experts."
        if config.delta and not config.mla:  # Qwen's
            shared = f"{layer}mlp.shared_expert."
            self._shared_gate = weights.linear(layer, {"mlp.shared_expert_gate": 1}, hidden_size)
        if "latent_moe_use_norm" in config.fields and "attn_res_block_size" in config.fields:
            self._latent = _Latent(weights, config, f"{layer}mlp.routed_expert_")
        is_apart = self._latent or config.compresses
        is_alike = shared_size == weights.checkpoint.architecture.expert_width and not is_apart
        self._experts = Experts(weights, layer, placement, shared if is_alike else None, config.activation)
        if shared_size and not self._experts.fuses_shared:
            self._dense = MlpWeights.dense(weights, shared, hidden_size, shared_size)

    def __call__(self, hidden: Tensor, sums: Tensor, ctx: ForwardContext) -> Piecewise[None]:
        """Add the MLP's output to `sums`, which may be `hidden` too."""
        kernels, factor, norm = ctx.kernels, self.config.residual_multiplier, self._norm
        if self._experts and not kernels.fuses_norm(len(hidden)):
            hidden, norm = kernels.normalize(hidden, norm), None
        inner = self._dense and self._activated(hidden, norm, self._dense, kernels)
        gate = kernels.linear(hidden, self._shared_gate, norm, fp32=True) if self._shared_gate else None
        if self._experts:
            logits = kernels.linear(hidden, self._router.matrix, norm, fp32=True)
            routes = self._router(logits, ctx, self._experts.fuses_shared)
            if gate is not None and self._experts.fuses_shared:
                torch.sigmoid(gate, out=routes.weights[:, -1:])
            if latent := self._latent:
                outputs = torch.zeros_like(inputs := kernels.linear(hidden, latent.down, norm, fp32=True))
                yield from self._experts.add(outputs, inputs, None, routes, ctx.positions, kernels)
                kernels.add_linear(sums, kernels.normalize(outputs, latent.norm), latent.up, factor)
            else:
                yield from self._experts.add(sums, hidden, norm, routes, ctx.positions, kernels, factor)
        if self._dense and inner is not None and gate is not None:
            sums.addcmul_(kernels.linear(inner, self._dense.down, fp32=True), gate.sigmoid(), value=factor)
        elif self._dense and inner is not None:
            kernels.add_linear(sums, inner, self._dense.down, factor)

    def _activated(self, hidden: Tensor, norm: Norm | None, mlp: MlpWeights, kernels: ReferenceKernels) -> Tensor:
        if activation := self.config.activation:
            return activation(kernels.linear(hidden, mlp.gate_up, norm, fp32=True))
        return kernels.linear(hidden, mlp.gate_up, norm, gated=True)
