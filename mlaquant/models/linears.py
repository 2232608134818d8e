"""The kinds of module in a model, and the linear layers of the usual blocks, by their common names in a layer."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple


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
    RECURRENT = "linear attention"
    FIXED = "fixed parts"
    """Known modules that are never quantized, such as an indexer."""
    VISION = "vision towers"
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


class Stack(NamedTuple):
    """A 3-D tensor with a matrix for each of a layer's experts."""

    projections: tuple[str, ...]
    """What it holds for one expert, in the order of the outputs."""
    transposed: bool = False
    """Whether the inputs come before the outputs."""
    interleaved: bool = False
    """Whether the outputs of its projections alternate."""
    either_way: bool = False
    """Whether it is read in the other orientation too, where only that has its shape."""


STACKS = {
    "gate_up_proj": Stack(("gate_proj", "up_proj")),
    "up_proj": Stack(("up_proj",)),
    "down_proj": Stack(("down_proj",)),
}


def mlp_linears(prefix: str, role: Role) -> dict[str, Linear]:
    gate_up = Linear(role, "outputs", "post_attention_layernorm", ("gate_up_proj",))
    return {
        f"{prefix}gate_proj": gate_up,
        f"{prefix}up_proj": gate_up,
        f"{prefix}down_proj": Linear(role, "inputs"),
    }


EXPERT_LINEARS = mlp_linears("", Role.EXPERT)

MLPS = mlp_linears("mlp.", Role.DENSE) | mlp_linears("mlp.shared_experts.", Role.SHARED)
_LATENTS = Linear(Role.ATTENTION, None, "input_layernorm", ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"))
MLA = {
    "self_attn.q_proj": Linear(Role.ATTENTION, "outputs", "input_layernorm"),
    "self_attn.q_a_proj": _LATENTS,
    "self_attn.kv_a_proj_with_mqa": _LATENTS,
    "self_attn.q_b_proj": Linear(Role.ATTENTION, "outputs", "self_attn.q_a_layernorm"),
    "self_attn.kv_b_proj": Linear(Role.KV_B, "outputs", "self_attn.kv_a_layernorm"),
    "self_attn.o_proj": Linear(Role.ATTENTION, "inputs"),
}
_QKV = Linear(Role.ATTENTION, "outputs", "input_layernorm", ("qkv_proj",))
GQA = {
    **{f"self_attn.{x}_proj": _QKV for x in "qkv"},
    "self_attn.o_proj": Linear(Role.ATTENTION, "inputs"),
}
