"""Granite MoE, whose release stacks the experts of a layer in two tensors."""

from mlaquant.models.family import Family
from mlaquant.models.linears import GQA
from mlaquant.models.parsers import Parser, Parsers
from mlaquant.models.quirks import Quirks

FAMILIES = {
    "granitemoe": Family(
        "Granite MoE",
        GQA,
        classes=("GraniteMoeForCausalLM",),
        experts="block_sparse_moe.experts",
        routers=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        stacked=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        renames={"block_sparse_moe.router.layer.weight": "block_sparse_moe.router.weight"},
        expert_width_key="intermediate_size",
        residual_key="residual_multiplier",
        routing={"scoring_func": "softmax", "norm_topk_prob": True},
        ties_head=True,
        moves_experts=(),
        parsers=Parsers(tools=(Parser(("<|tool_call|>",), "granite", ""),)),
        quirks=Quirks(sglang_attention_dp=False, sglang_fuses_kv_scales=True, transformers_maps_experts=False),
    ),
}
