"""Model families as rows of data, and what they say about each module's name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

from mlaquant.errors import InputError


class Role(StrEnum):
    EXPERT = "routed experts"
    SHARED = "shared experts"
    DENSE = "dense MLPs"
    ATTENTION = "attention"
    KV_B = "kv_b_proj"
    HEAD = "output head"
    ROUTER = "routers"
    EMBEDDING = "embeddings"
    NORM = "norms"
    MTP = "MTP layers"
    UNKNOWN = "unknown tensors"


@dataclass(frozen=True)
class Linear:
    """A linear layer of a decoder layer."""

    role: Role
    split: Literal["outputs", "inputs"] | None
    """The side that tensor parallelism divides; None where every rank holds a copy."""
    norm: str | None = None
    """The norm whose output it reads."""
    fused: tuple[str, ...] = ()
    """What the engines call the one matrix that they merge this with its siblings into."""


def _mlp(prefix: str, role: Role) -> dict[str, Linear]:
    gate_up = Linear(role, "outputs", "post_attention_layernorm", ("gate_up_proj",))
    return {
        f"{prefix}gate_proj": gate_up,
        f"{prefix}up_proj": gate_up,
        f"{prefix}down_proj": Linear(role, "inputs"),
    }


EXPERT_LINEARS = _mlp("", Role.EXPERT)
HEAD, EMBEDDING = "lm_head", "model.embed_tokens"

_MLPS = _mlp("mlp.", Role.DENSE) | _mlp("mlp.shared_experts.", Role.SHARED)
_LATENTS = Linear(Role.ATTENTION, None, "input_layernorm", ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"))
_MLA = {
    "self_attn.q_proj": Linear(Role.ATTENTION, "outputs", "input_layernorm"),
    "self_attn.q_a_proj": _LATENTS,
    "self_attn.kv_a_proj_with_mqa": _LATENTS,
    "self_attn.q_b_proj": Linear(Role.ATTENTION, "outputs", "self_attn.q_a_layernorm"),
    "self_attn.kv_b_proj": Linear(Role.KV_B, "outputs", "self_attn.kv_a_layernorm"),
    "self_attn.o_proj": Linear(Role.ATTENTION, "inputs"),
}
_QKV = Linear(Role.ATTENTION, "outputs", "input_layernorm", ("qkv_proj",))
_GQA = {
    **{f"self_attn.{x}_proj": _QKV for x in "qkv"},
    "self_attn.o_proj": Linear(Role.ATTENTION, "inputs"),
}


@dataclass(frozen=True)
class Family:
    """Module names are relative to a decoder layer."""

    title: str
    linears: Mapping[str, Linear]
    experts: str = "mlp.experts"
    routers: tuple[str, ...] = ("mlp.gate",)
    expert_count_keys: tuple[str, ...] = ("n_routed_experts", "num_experts", "num_local_experts")
    expert_width_key: str = "moe_intermediate_size"
    stacked: tuple[str, str] | None = None
    """The 3-D gate/up and down tensors, where unquantized experts load under no other names."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Tensors that transformers' modules know by another name than the disk's."""
    build_as: str | None = None
    """The transformers model type to build, where the family's own needs remote code."""
    residual_key: str | None = None
    """The config key that multiplies the MLP's output before it joins the hidden state."""
    movable_experts: bool = True
    """Whether the engines' code for it can replicate experts and move them between ranks."""
    routing: Mapping[str, Any] = field(default_factory=lambda: {"scoring_func": "sigmoid"})
    """What the family's code assumes of routing keys that its config may lack."""

    @property
    def is_mla(self) -> bool:
        return any(linear.role is Role.KV_B for linear in self.linears.values())


_SOFTMAX = {"scoring_func": "softmax"}
_DEEPSEEK = Family("DeepSeek V3", _MLA | _MLPS)

FAMILIES = {
    "deepseek_v2": replace(_DEEPSEEK, title="DeepSeek V2", routing=_SOFTMAX),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": replace(_DEEPSEEK, title="DeepSeek V3.2"),
    "kimi_k2": replace(_DEEPSEEK, title="Kimi K2", build_as="deepseek_v3"),
    "glm4_moe": Family("GLM-4.5 to 4.7", _GQA | _MLPS),
    "glm4_moe_lite": replace(_DEEPSEEK, title="GLM-4.7-Flash"),
    "qwen3_moe": Family("Qwen3-MoE", _GQA | _MLPS, routing=_SOFTMAX),
    "granitemoe": Family(
        "Granite MoE",
        _GQA,
        experts="block_sparse_moe.experts",
        routers=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        expert_width_key="intermediate_size",
        residual_key="residual_multiplier",
        movable_experts=False,
        routing=_SOFTMAX | {"norm_topk_prob": True},
        stacked=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        renames={"block_sparse_moe.router.layer.weight": "block_sparse_moe.router.weight"},
    ),
}

_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")
_MTP_TREE = re.compile(r"(model\.)?mtp\.")


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def split_layer(name: str) -> tuple[int | None, str]:
    """The layer that a module or tensor lies in, if any, and its name there."""
    match = _IN_LAYER.fullmatch(name)
    return (int(match[1]), match[2]) if match else (None, name)


@dataclass(frozen=True)
class Architecture:
    """A family with one model's sizes."""

    family: Family
    layers: int
    hidden: int
    heads: int
    experts: int
    expert_width: int
    mtp_layers: int
    tied_head: bool
    open_mtp: bool = False
    """Whether the linears of MTP layers have roles like any other layer's."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any], origin: str) -> "Architecture":
        model_type = config.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise InputError(f"{origin}: model_type {model_type!r} is not supported. These are: {', '.join(FAMILIES)}.")
        family = FAMILIES[model_type]

        def size(*keys: str) -> int:
            key = next((key for key in keys if config.get(key)), keys[0])
            value = config.get(key)
            if type(value) is not int or value <= 0:
                raise InputError(f"{origin}: '{key}' must be a positive whole number, not {value!r}.")
            return value

        return cls(
            family,
            layers=size("num_hidden_layers"),
            hidden=size("hidden_size"),
            heads=size("num_attention_heads"),
            experts=size(*family.expert_count_keys),
            expert_width=size(family.expert_width_key),
            mtp_layers=size(*_MTP_KEYS) if any(config.get(key) for key in _MTP_KEYS) else 0,
            tied_head=bool(config.get("tie_word_embeddings")),
        )

    def mtp_prefix(self, name: str) -> str | None:
        """The start of the names of the draft layer that `name` belongs to, if it does."""
        layer, _ = split_layer(name)
        if layer is not None:
            return layer_prefix(layer) if layer >= self.layers else None
        tree = _MTP_TREE.match(name)
        return tree[0] if tree else None

    def linear(self, module: str) -> Linear | None:
        """What kind of linear layer a module is, if it is one that can be quantized."""
        layer, local = split_layer(module)
        if layer is None:
            return Linear(Role.HEAD, "outputs") if module == HEAD and not self.tied_head else None
        owner, _, projection = local.rpartition(".")
        experts, _, number = owner.rpartition(".")
        if experts == self.family.experts and number.isdigit():
            return EXPERT_LINEARS.get(projection)
        return self.family.linears.get(local)

    def role(self, module: str) -> Role:
        linear = self.linear(module)
        if self.mtp_prefix(module) and not (linear and self.open_mtp):
            return Role.MTP
        if linear:
            return linear.role
        if split_layer(module)[1] in self.family.routers:
            return Role.ROUTER
        if module in (EMBEDDING, HEAD):  # engines ignore a tied head's tensor
            return Role.EMBEDDING
        return Role.NORM if module.endswith("norm") else Role.UNKNOWN

    def fused_group(self, module: str) -> str:
        """A name shared by the modules that engines merge, which need one scheme and one global scale."""
        linear = self.linear(module)
        return f"{module.rpartition('.')[0]}.{linear.fused[0]}" if linear and linear.fused else module

    def input_place(self, module: str) -> str:
        """A name shared by the modules whose inputs get one scale: a fused group, across all of a layer's experts."""
        module = self.fused_group(module)
        if (linear := self.linear(module.replace("gate_up_proj", "gate_proj"))) and linear.role is Role.EXPERT:
            experts, _, projection = module.rsplit(".", 2)
            return f"{experts}.{projection}"
        return module

    def scheme_group(self, module: str) -> str:
        """A name shared by the modules that engines load only if all or none of them are quantized."""
        return module.rsplit(".", 2)[0] if self.role(module) is Role.EXPERT else self.fused_group(module)
