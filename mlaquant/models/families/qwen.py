"""Qwen3-MoE, and Qwen3.5, where most layers have Gated DeltaNet, a kind of linear attention."""

from dataclasses import replace

from mlaquant.models.architecture import Architecture
from mlaquant.models.attention import gqa
from mlaquant.models.family import Family
from mlaquant.models.linears import GQA, MLPS, Linear, Role, mlp_linears
from mlaquant.models.names import Naming, under
from mlaquant.models.parsers import Parser, Parsers
from mlaquant.models.quirks import Quirks
from mlaquant.models.shapes import Shapes, mlp, prefixed
from mlaquant.utils.engine_names import ON_SGLANG


class Qwen35(Family):
    def attention_modules(self, model: Architecture, layer: int) -> Shapes:
        config, hidden = model.config, model.hidden
        if layer not in model.recurrent_layers:
            return gqa(config, hidden, gated=config.get("attn_output_gate", True), qk_norm=True)
        heads, v_head_dim = config.number("linear_num_value_heads"), config.number("linear_value_head_dim")
        keys, values = config.number("linear_num_key_heads") * config.number("linear_key_head_dim"), heads * v_head_dim
        qkv = 2 * keys + values if keys and values else 0
        rows = {"qkv": qkv, "z": values, "b": heads, "a": heads}
        shapes: Shapes = {f"in_proj_{name}": (count, hidden) for name, count in rows.items()}
        shapes["conv1d"] = (qkv, 1, config.number("linear_conv_kernel_dim") or 4)
        return prefixed("linear_attn.", shapes | {"out_proj": (hidden, values), "norm": (v_head_dim,)})

    def shared_modules(self, model: Architecture) -> Shapes:
        width = model.config.number("shared_expert_intermediate_size")
        return mlp("mlp.shared_expert.", width, model.hidden) | {"mlp.shared_expert_gate": (1, model.hidden)}


_TOOLS = (Parser(("<function=",), "qwen3_coder", "qwen3_coder"), Parser(("<tool_call>",), "hermes", "qwen"))
_THINKING = Parser((r"assistant\n<think>",), "deepseek_r1", "qwen3-thinking")  # the prompt always opens it
_PARSERS = Parsers(_TOOLS, (Parser(("enable_thinking",), "qwen3", "qwen3"), _THINKING))
_QKVZ = Linear(Role.RECURRENT, "outputs", "input_layernorm", ("in_proj_qkvz",))
_DELTA_NET = {f"linear_attn.in_proj_{x}": _QKVZ for x in ("qkv", "z")}
_DELTA_NET["linear_attn.out_proj"] = Linear(Role.RECURRENT, "inputs")
MTP_NAMES = {"": "mtp.layers.{}", "enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
QWEN35 = Qwen35(
    "Qwen3.5",
    GQA | mlp_linears("mlp.shared_expert.", Role.SHARED) | _DELTA_NET,
    classes=("Qwen3_5MoeForCausalLM",),
    fixed=("mlp.shared_expert_gate",),
    stacked=("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    linear_attention="linear_attn",
    norm_offset=1.0,
    respellings={r"^model\.(language_model\.)+": "model."},
    mtp_names=MTP_NAMES | {"eh_proj": "mtp.fc"},
    draft_names={"{}.shared_head.norm": "mtp.norm"},
    mtp_kinds={"layer_types": "full_attention"},
    shared_count_keys=(),
    routing={"scoring_func": "softmax", "norm_topk_prob": True},
    ties_head=True,
    parsers=_PARSERS,
    quirks=Quirks(fuses_attention=True, mix_no_stacks=ON_SGLANG, sglang_maps_gate_up=True, in_sglang_kt=False),
)

FAMILIES = {
    "qwen3_moe": Family(
        "Qwen3-MoE",
        GQA | MLPS,
        classes=("Qwen3MoeForCausalLM",),
        qk_norm=True,
        routing={"scoring_func": "softmax"},
        parsers=_PARSERS,
        quirks=Quirks(vllm_quantizes_router=True, sglang_maps_gate_up=True),
    ),
    "qwen3_5_moe": replace(
        QWEN35,
        classes=("Qwen3_5MoeForConditionalGeneration", *QWEN35.classes),
        towers=("model.visual",),
        naming=Naming(under("model.language_model.")),
        respellings={r"^model\.(language_model\.)+(?=visual\.|language_model\.)": "model."},
        build_as="qwen3_5_moe_text",
        text_model="qwen3_5_moe_text",
        quirks=replace(QWEN35.quirks, vllm_moves="model.language_model.", in_sglang_kt=True),
    ),
    "qwen3_5_moe_text": QWEN35,
}
