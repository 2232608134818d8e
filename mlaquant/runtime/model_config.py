"""The numbers that shape a model's computation. They come from the config's fields, never from its name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.kernels.decode.operands import Activation, RouterConfig
from mlaquant.kernels.decode.reference import swiglu
from mlaquant.layerwise.config import build_config
from mlaquant.models import FAMILIES, Architecture
from mlaquant.runtime.rope import RoPEConfig
from mlaquant.utils.errors import InputError

_NO_ROPE, _NO_KEYS = RoPEConfig(torch.zeros(1, device="cpu")), 16
"""The kernels always take a rotation and a part of the keys that is no value. These have no effect."""
_SWITCHES = "swiglu_limit", "hc_mult", "hc_count", "ple_layer_ids", "compress_rates"
"""Keys that change the computation only where transformers' class of the config has them."""


class MlaConfig(NamedTuple):
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


class IndexerConfig(NamedTuple):
    n_heads: int
    head_dim: int
    topk: int
    rope_interleave: bool
    shared_layers: frozenset[int]
    """The layers that have no indexer, and take the choice of the last one before them."""
    pool: int = 0
    """Set if it picks groups of so many tokens."""
    with_tail: bool = True
    """Whether the tokens after the last complete group are then attended to as well."""


class DeltaConfig(NamedTuple):
    """The layers of gated delta attention. The last two fields are those of `DeltaRule`."""

    layers: frozenset[int]
    k_heads: int
    heads: int
    k_dim: int
    v_dim: int
    taps: int
    lower_bound: float | None
    silu_gate: bool


class SlidingWindowConfig(NamedTuple):
    """The layers that attend to the last few tokens and a sink, and how else they differ."""

    layers: frozenset[int]
    size: int
    """With the token itself."""
    num_key_value_heads: int
    rope: RoPEConfig


class Limits(NamedTuple):
    """What prompts are checked against, with either runner."""

    vocab_size: int
    max_position_embeddings: int

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Limits":
        config = build_config(checkpoint)
        return cls(config.vocab_size, config.max_position_embeddings)


def runs_natively(config: Mapping[str, Any], architecture: Architecture) -> bool:
    """Whether a model's attention runs on our kernels. Otherwise it runs in transformers' layers."""
    if not (family := architecture.family).described:
        return family.native_attention
    row = FAMILIES.get(family.build_as or config["model_type"])  # a description has only plain layers
    return row is not None and not row.linear_attention and not row.streams_key


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    fields: Mapping[str, Any]
    """All keys, for the parts that only one family has."""
    vocab_size: int
    max_position_embeddings: int
    hidden_size: int
    rms_norm_eps: float
    num_attention_heads: int
    num_key_value_heads: int
    k_dim: int
    """Of a cached key: `head_dim`, or MLA's `qk_rope_head_dim`."""
    v_dim: int
    """Of a cached value: `v_head_dim`, or MLA's `kv_lora_rank`."""
    attention_value_scale: float
    softmax_scale: float
    sliding_window: SlidingWindowConfig | None
    mla: MlaConfig | None
    indexer: IndexerConfig | None
    delta: DeltaConfig | None
    gates_output: bool
    """Whether the heads of softmax attention pass a sigmoid gate."""
    activation: Activation | None
    """That of the MLPs, unless it is SwiGLU."""
    rope: RoPEConfig
    rope_interleave: bool
    router: RouterConfig
    intermediate_size: int
    shared_expert_intermediate_size: int
    tie_word_embeddings: bool
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float

    @property
    def compresses(self) -> bool:
        """Whether attention and the router are DeepSeek V4's."""
        return "compress_rates" in self.fields

    @property
    def norms_inputs(self) -> bool:
        """Qwen4 norms its streams instead."""
        return "hc_count" not in self.fields

    @property
    def keeps_states(self) -> bool:
        """Whether some caches hold only a sequence's last tokens, or a sum over all."""
        return bool(self.delta or self.compresses or (self.indexer and self.indexer.pool) or not self.norms_inputs)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ModelConfig":
        """Read a checkpoint's config. transformers supplies the defaults, and one spelling of the RoPE settings."""
        config, architecture, name = build_config(checkpoint), checkpoint.architecture, checkpoint.location.name
        fields = {"rope_interleave": architecture.family.is_mla, **architecture.family.routing}
        aliases = {alias: getattr(config, alias, None) for alias in config.attribute_map}
        fields |= {key: x for key, x in (checkpoint.text_config | config.to_dict() | aliases).items() if x is not None}
        fields = {key: x for key, x in fields.items() if key not in _SWITCHES or hasattr(type(config), key)}
        scorings = ["sigmoid", "softmax", *["sqrtsoftplus"] * ("compress_rates" in fields)]
        for key, known in (("hidden_act", ["silu"]), ("scoring_func", scorings)):
            if fields[key] not in known:
                raise InputError(f"{name}: the runtime has no '{key}' called {fields[key]!r}.")
        if getattr(config, "sliding_window", None) and fields.get("use_sliding_window"):
            raise InputError(f"{name}: the runtime has no sliding window ('use_sliding_window').")

        parameters, max_positions = fields.get("rope_parameters", {}), fields["max_position_embeddings"]
        has_delta, is_qwen = "linear_conv_kernel_dim" in fields, "linear_num_value_heads" in fields
        k_dim = head_dim = fields.get("head_dim", architecture.hidden // architecture.heads)
        v_dim, mla, window = fields.get("v_head_dim", head_dim), None, None

        def partial_rope(own: Mapping[str, Any]) -> RoPEConfig:
            return RoPEConfig.of(own, int(head_dim * own.get("partial_rotary_factor", 1)), max_positions)

        if architecture.family.is_mla:
            mla = MlaConfig(getattr(config, "q_lora_rank", None), *(fields[key] for key in MlaConfig._fields[1:]))
            k_dim, v_dim = mla.qk_rope_head_dim or _NO_KEYS, mla.kv_lora_rank
            rope = _NO_ROPE if has_delta else RoPEConfig.of(parameters, k_dim, max_positions)
            scale = (mla.qk_nope_head_dim + mla.qk_rope_head_dim) ** -0.5 * rope.softmax_factor
        elif "compress_rates" in fields:
            k_dim, v_dim, scale, rope = _NO_KEYS, head_dim, head_dim**-0.5, partial_rope(parameters["compress"])
            window = SlidingWindowConfig(frozenset(), fields["sliding_window"], 1, partial_rope(parameters["main"]))
        else:
            rope = partial_rope(parameters.get("full_attention", parameters))
            if "sliding_attention" in parameters:
                window = SlidingWindowConfig(
                    _layers_of_type(fields["layer_types"], "sliding_attention"),
                    fields["sliding_window"],
                    fields.get("swa_num_key_value_heads", 2 * fields["num_key_value_heads"]),
                    partial_rope(parameters["sliding_attention"]),
                )
            scale = fields.get("attention_multiplier", k_dim**-0.5)

        shared_size = fields.get("n_shared_experts", 0) * architecture.expert_width
        return cls(
            fields=fields,
            vocab_size=fields["vocab_size"],
            max_position_embeddings=max_positions,
            hidden_size=architecture.hidden,
            rms_norm_eps=fields["rms_norm_eps"],
            num_attention_heads=architecture.heads,
            num_key_value_heads=1 if mla else fields["num_key_value_heads"],
            k_dim=k_dim,
            v_dim=v_dim,
            attention_value_scale=fields.get("attention_value_scale", 1.0),
            softmax_scale=scale,
            sliding_window=window,
            mla=mla,
            indexer=_indexer_config(fields, architecture, name),
            delta=_delta_config(fields, name) if has_delta else None,
            gates_output=is_qwen or bool(has_delta and "mlp_act" in fields and fields["mla_use_output_gate"]),
            activation=_activation(fields),
            rope=rope,
            rope_interleave=fields["rope_interleave"],
            router=_router_config(fields, architecture.experts, name),
            intermediate_size=fields.get("intermediate_size", 0),
            shared_expert_intermediate_size=fields["shared_expert_intermediate_size"] if is_qwen else shared_size,
            tie_word_embeddings=fields["tie_word_embeddings"],
            embedding_multiplier=fields.get("embedding_multiplier", 1.0),
            residual_multiplier=fields.get("residual_multiplier", 1.0),
            logits_scaling=fields.get("logits_scaling", 1.0),
        )


def _indexer_config(fields: Mapping[str, Any], architecture: Architecture, name: str) -> IndexerConfig | None:
    if "hc_count" in fields:
        sizes = fields["indexer_n_heads"], fields["indexer_head_dim"], fields["indexer_budget"]
        return IndexerConfig(*sizes, False, frozenset(), fields["indexer_compress_ratio"])
    if not fields.get("index_topk") or not (architecture.family.is_mla or "compress_rates" in fields):
        return None
    shared = _layers_of_type(fields.get("indexer_types", []), "shared")
    if (first := min(architecture.cached_layers, default=-1)) in shared:
        raise InputError(f"{name}: 'indexer_types' gives layer {first} no indexer to share.")
    sizes = fields["index_n_heads"], fields["index_head_dim"], fields["index_topk"]
    pool, with_tail = fields.get("index_kpool", 0), fields.get("index_kpool_always_select_tail", True)
    return IndexerConfig(*sizes, fields.get("indexer_rope_interleave", False), shared, pool, with_tail)


def _delta_config(fields: Mapping[str, Any], name: str) -> DeltaConfig:
    layers, taps = _layers_of_type(fields["layer_types"], "linear_attention"), fields["linear_conv_kernel_dim"]
    if "linear_num_value_heads" not in fields:
        heads, dim = fields["linear_num_heads"], fields["linear_head_dim"]
        of_k3 = fields["linear_attn_config"].get("gate_lower_bound") or None if "mlp_act" in fields else None
        return DeltaConfig(layers, heads, heads, dim, dim, taps, fields.get("linear_lower_bound", of_k3), False)
    k_heads, heads = fields["linear_num_key_heads"], fields["linear_num_value_heads"]
    if k_heads < 1 or heads % k_heads:
        raise InputError(f"{name}: 'linear_num_value_heads' must be a multiple of 'linear_num_key_heads'.")
    dims = fields["linear_key_head_dim"], fields["linear_value_head_dim"]
    has_sigmoid = "hc_count" in fields and fields.get("output_gate_type") == "sigmoid"
    return DeltaConfig(layers, k_heads, heads, *dims, taps, None, not has_sigmoid)


def _activation(fields: Mapping[str, Any]) -> Activation | None:
    if fields.get("mlp_act") == "situ":
        return partial(_situ, fields.get("activation_situ_beta") or 1.0, fields.get("activation_situ_linear_beta"))
    return partial(swiglu, limit=fields["swiglu_limit"]) if "swiglu_limit" in fields else None


def _situ(gate_cap: float, up_cap: float | None, both: Tensor) -> Tensor:
    """Kimi K3's SwiGLU, with a soft cap on each of its two linear factors."""
    gate, up = both.chunk(2, -1)
    return gate_cap * (gate / gate_cap).tanh() * gate.sigmoid() * (up_cap * (up / up_cap).tanh() if up_cap else up)


def _router_config(fields: Mapping[str, Any], experts: int, name: str) -> RouterConfig:
    top_k, topk_group = fields["num_experts_per_tok"], fields.get("topk_group") or 1
    n_group = 1 if fields.get("topk_method") == "greedy" else fields.get("n_group") or 1
    if experts % n_group or not 0 < top_k <= experts // n_group * min(n_group, topk_group):
        raise InputError(f"{name}: 'num_experts_per_tok', 'n_group' and 'topk_group' do not fit {experts} experts.")
    sigmoid, renormalize = fields["scoring_func"] == "sigmoid", bool(fields.get("norm_topk_prob"))
    return RouterConfig(top_k, sigmoid, n_group, topk_group, renormalize, fields.get("routed_scaling_factor", 1.0))


def _layers_of_type(layer_types: Sequence[str], wanted: str) -> frozenset[int]:
    return frozenset(layer for layer, layer_type in enumerate(layer_types) if layer_type == wanted)
