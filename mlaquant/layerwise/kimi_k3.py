"""Kimi K3's language model, which transformers lacks: its Kimi Linear, with what vLLM and SGLang do differently.

Layers pass on [sequences, length, streams, hidden]. Stream 0 is the running sum of the outputs since the last block
of layers began. Stream 1 + b is what that sum was when block b began, and zeros until then.
"""

import math
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, silu, softplus
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.kimi_linear import KimiLinearConfig
from transformers.models.kimi_linear import modeling_kimi_linear as kimi


class KimiK3Config(KimiLinearConfig):
    """Absent keys mean what they do in vLLM."""

    model_type = "mlaquant_kimi_k3"

    def __init__(self, hidden_act: str = "silu", **keys: Any) -> None:
        defaults = dict.fromkeys(("activation_situ_beta", "activation_situ_linear_beta"))
        defaults |= dict.fromkeys(("latent_moe_use_norm", "mla_use_output_gate"), False)
        self.mlp_act = hidden_act
        """`hidden_act` stays SiLU, since Kimi Linear's modules also take it for their convolution."""
        super().__init__(**defaults | {"routed_scaling_factor": 1.0, "rms_norm_eps": 1e-6} | keys)
        if self.mlp_act not in ("silu", "situ"):
            raise ValueError(f"'hidden_act' must be 'situ' or 'silu', not {self.mlp_act!r}")
        if keys.get("moe_router_activation_func", "sigmoid") != "sigmoid":
            raise ValueError("'moe_router_activation_func' must be 'sigmoid'")


def _activate(config: KimiK3Config, gate: Tensor, up: Tensor) -> Tensor:
    """SiTU is SwiGLU with a soft cap on each of its two linear factors."""
    if config.mlp_act == "silu":
        return silu(gate) * up
    dtype, beta, linear_beta = gate.dtype, config.activation_situ_beta or 1.0, config.activation_situ_linear_beta
    gate, up = gate.float(), up.float()
    up = linear_beta * torch.tanh(up / linear_beta) if linear_beta else up
    return (beta * torch.tanh(gate / beta) * gate.sigmoid() * up).to(dtype)


def attend_to_streams(streams: Tensor, norm: Any, proj: Any) -> Tensor:
    """Mix streams [..., count, hidden] by a softmax over one score for each."""
    values = streams.float()
    query: Tensor = norm.weight.float() * proj.weight[0]
    scores = rms_norm(values, values.shape[-1:], eps=norm.variance_epsilon) @ query
    return (scores.softmax(-1)[..., None, :] @ values)[..., 0, :].to(streams.dtype)


def _scorer(config: KimiK3Config) -> tuple[nn.Module, nn.Module]:
    """The norm and the projection that `attend_to_streams` takes."""
    return kimi.KimiLinearRMSNorm(config.hidden_size, config.rms_norm_eps), nn.Linear(config.hidden_size, 1, bias=False)


class KimiK3MLP(kimi.KimiLinearMLP):
    def forward(self, hidden: Tensor) -> Any:
        return self.down_proj(_activate(self.config, self.gate_proj(hidden), self.up_proj(hidden)))


class KimiK3Experts(nn.Module):
    """Stacked as transformers' are. They work in the latent space."""

    def __init__(self, config: KimiK3Config) -> None:
        super().__init__()
        self.config, self.num_experts = config, config.num_local_experts
        latent, width = config.routed_expert_hidden_size, config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * width, latent))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, latent, width))

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        return _activate(self.config, *gate_up.chunk(2, -1))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        sums = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique():
            tokens, slots = torch.where(top_k_index == expert)
            outputs = self._apply_gate(hidden_states[tokens] @ self.gate_up_proj[expert].T) @ self.down_proj[expert].T
            sums.index_add_(0, tokens, (outputs * top_k_weights[tokens, slots, None]).to(sums.dtype))
        return sums


class KimiK3MoE(nn.Module):
    """The router and the shared experts see the whole hidden state."""

    def __init__(self, config: KimiK3Config) -> None:
        super().__init__()
        hidden, latent = config.hidden_size, config.routed_expert_hidden_size
        self.gate, self.experts = kimi.KimiLinearTopkRouter(config), KimiK3Experts(config)
        self.routed_expert_down_proj = nn.Linear(hidden, latent, bias=False)
        normed = config.latent_moe_use_norm
        self.routed_expert_norm = kimi.KimiLinearRMSNorm(latent, config.rms_norm_eps) if normed else nn.Identity()
        self.routed_expert_up_proj = nn.Linear(latent, hidden, bias=False)
        self.shared_experts = KimiK3MLP(config, config.moe_intermediate_size * config.n_shared_experts)

    def forward(self, hidden: Tensor) -> Any:
        _, weights, routes = self.gate(hidden)
        latent = self.routed_expert_down_proj(hidden)
        routed = self.experts(latent.flatten(0, -2), routes, weights).view_as(latent)
        return self.routed_expert_up_proj(self.routed_expert_norm(routed)) + self.shared_experts(hidden)


class KimiK3Attention(kimi.KimiLinearAttention):
    """MLA with a gate on the heads' outputs."""

    def __init__(self, config: KimiK3Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.g_proj = nn.Linear(config.hidden_size, self.o_proj.in_features, bias=False)

    def forward(self, hidden_states: Tensor, **arguments: Any) -> Any:
        gate = self.g_proj(hidden_states).sigmoid()
        with self.o_proj.register_forward_pre_hook(lambda _, heads: heads[0] * gate, prepend=True):
            return super().forward(hidden_states, **arguments)


class KimiK3ForgetGate(kimi.KimiLinearForgetGate):
    """The log of the state's decay, which lies between `gate_lower_bound` and 0."""

    A_log: Tensor
    dt_bias: Tensor

    def __init__(self, config: KimiK3Config) -> None:
        super().__init__(config)
        self.lower_bound = config.linear_attn_config.get("gate_lower_bound")
        del self.A_log, self.dt_bias  # as buffers, they stay in float32
        self.A_log = nn.Buffer(torch.zeros(self.num_heads, dtype=torch.float32))
        self.dt_bias = nn.Buffer(torch.zeros(self.qkv_dim, dtype=torch.float32))

    def forward(self, hidden: Tensor) -> Tensor:
        raw = (self.f_b_proj(self.f_a_proj(hidden)).float() + self.dt_bias).unflatten(-1, (self.num_heads, -1))
        rate = self.A_log.exp()[:, None]
        return self.lower_bound * (rate * raw).sigmoid() if self.lower_bound else -rate * softplus(raw)


class KimiK3DeltaAttention(kimi.KimiLinearDeltaAttention):
    """Its output gate is one matrix, where Kimi Linear's is the product of two."""

    def __init__(self, config: KimiK3Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        del self.g_a_proj, self.g_b_proj
        self.g_proj = nn.Linear(config.hidden_size, self.qkv_dim, bias=False)
        self.forget_gate = KimiK3ForgetGate(config)

    def g_a_proj(self, hidden: Tensor) -> Tensor:
        return hidden

    def g_b_proj(self, hidden: Tensor) -> Any:
        return self.g_proj(hidden)


class KimiK3DecoderLayer(kimi.KimiLinearDecoderLayer):
    def __init__(self, config: KimiK3Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        if self.block_type == "linear_attention":
            self.self_attn = KimiK3DeltaAttention(config, layer_idx)
        elif config.mla_use_output_gate:
            self.self_attn = KimiK3Attention(config, layer_idx)
        self.mlp = KimiK3MoE(config) if config.mlp_layer_types[layer_idx] == "sparse" else KimiK3MLP(config)
        self.self_attention_res_norm, self.self_attention_res_proj = _scorer(config)
        self.mlp_res_norm, self.mlp_res_proj = _scorer(config)
        self._begins_block = layer_idx % config.attn_res_block_size == 0
        self._streams = 1 + math.ceil(layer_idx / config.attn_res_block_size)
        """How many of its input's streams are in use."""

    def forward(self, hidden_states: Tensor, position_ids: Any = None, use_cache: Any = None, **arguments: Any) -> Any:
        used = hidden_states[:, :, : self._streams]
        mixed = attend_to_streams(used, self.self_attention_res_norm, self.self_attention_res_proj)
        attended = self.self_attn(hidden_states=self.input_layernorm(mixed), **arguments)
        running = (attended if self.block_type == "linear_attention" else attended[0])[:, :, None]
        if self._begins_block:
            saved = torch.cat([used[:, :, 1:], used[:, :, :1]], 2)
        else:
            running, saved = used[:, :, :1] + running, used[:, :, 1:]
        mixed = attend_to_streams(torch.cat([running, saved], 2), self.mlp_res_norm, self.mlp_res_proj)
        running = running + self.mlp(self.post_attention_layernorm(mixed))[:, :, None]
        return _padded(torch.cat([running, saved], 2), hidden_states.shape[2])


def _padded(streams: Tensor, count: int) -> Tensor:
    return pad(streams, (0, 0, 0, count - streams.shape[2]))


class KimiK3Model(kimi.KimiLinearModel):
    def __init__(self, config: KimiK3Config) -> None:
        kimi.KimiLinearPreTrainedModel.__init__(self, config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(KimiK3DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.output_attn_res_norm, self.output_attn_res_proj = _scorer(config)
        self.norm = kimi.KimiLinearRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.norm.register_forward_pre_hook(self._join_streams)
        self.post_init()

    def _join_streams(self, _: nn.Module, streams: tuple[Tensor]) -> Tensor:
        return attend_to_streams(streams[0], self.output_attn_res_norm, self.output_attn_res_proj)

    @wraps(kimi.KimiLinearModel.forward)
    def forward(self, input_ids: Tensor | None = None, inputs_embeds: Tensor | None = None, **arguments: Any) -> Any:
        embedded = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        streams = 1 + math.ceil(self.config.num_hidden_layers / self.config.attn_res_block_size)
        return super().forward(inputs_embeds=_padded(embedded[:, :, None], streams), **arguments)


class KimiK3ForCausalLM(kimi.KimiLinearForCausalLM):
    config_class = KimiK3Config

    def __init__(self, config: KimiK3Config) -> None:
        kimi.KimiLinearPreTrainedModel.__init__(self, config)
        self.model = KimiK3Model(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()


AutoConfig.register(KimiK3Config.model_type, KimiK3Config)
AutoModelForCausalLM.register(KimiK3Config, KimiK3ForCausalLM)
