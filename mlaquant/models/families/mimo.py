"""MiMo-V2-Flash, where most layers attend to a sliding window and a sink, with sizes of their own."""

from collections.abc import Sequence

from mlaquant.models.architecture import Architecture
from mlaquant.models.attention import gqa
from mlaquant.models.config import Config, LenientConfig
from mlaquant.models.families.deepseek import SIGMOID_ROUTING
from mlaquant.models.family import Family, layer_kinds
from mlaquant.models.linears import GQA, Role, mlp_linears
from mlaquant.models.parsers import Parser, Parsers
from mlaquant.models.quirks import Quirks
from mlaquant.models.shapes import Shapes

_SINK = "self_attn.attention_sink_bias"
_LISTS = {
    "hybrid_layer_pattern": ("layer_types", "full_attention", "sliding_attention"),
    "moe_layer_freq": ("mlp_layer_types", "dense", "sparse"),
}
"""The release's lists of layers, and transformers' key and its words for 0 and 1."""
# vLLM's parser takes thinking to be on unless it is told, and the template takes it to be off.
_REASONING = Parser(
    ("enable_thinking",), """mimo --default-chat-template-kwargs '{"enable_thinking": false}'""", "mimo"
)


class Mimo(Family):
    def is_moe(self, model: Architecture, layer: int) -> bool | None:
        if isinstance(kinds := model.config.get("moe_layer_freq"), list):
            return bool(kinds[layer]) if layer < len(kinds) else None
        return super().is_moe(model, layer)

    def attention_modules(self, model: Architecture, layer: int) -> Shapes:
        config = model.config
        if _slides(model, layer):
            own = filter(config.number, (key for key in config if key.startswith("swa_")))
            config = LenientConfig(config | {key.removeprefix("swa_"): config[key] for key in own})
        return gqa(config, model.hidden, config.number("v_head_dim"))

    def layer_parameters(self, model: Architecture, layer: int) -> Shapes:
        has_sink = model.config.get(f"add_{'swa' if _slides(model, layer) else 'full'}_attention_sink_bias")
        return super().layer_parameters(model, layer) | ({_SINK: (model.heads,)} if has_sink else {})

    def _from_transformers(self, saved: Config) -> Config:
        full, sliding = (saved["rope_parameters"][f"{kind}_attention"] for kind in ("full", "sliding"))
        keys = {
            **{key: [int(kind == one) for kind in saved[theirs]] for key, (theirs, _, one) in _LISTS.items()},
            "layernorm_epsilon": saved["rms_norm_eps"],
            "sliding_window_size": saved["sliding_window"] - 1,
            **{f"swa_{key}": saved[key] for key in ("num_attention_heads", "head_dim", "v_head_dim")},
            "swa_num_key_value_heads": 2 * saved["num_key_value_heads"],
            "add_swa_attention_sink_bias": True,
            "partial_rotary_factor": full["partial_rotary_factor"],
            **SIGMOID_ROUTING,
        }
        thetas = {"rope_theta": full["rope_theta"], "swa_rope_theta": sliding["rope_theta"]}
        return {key: x for key, x in keys.items() if key not in saved} | thetas

    def transformers_keys(self, release: Config) -> Config:
        """transformers reads none of the release's keys for these, and has MiMo-V2-Flash's values as defaults."""
        keys: Config = {"rms_norm_eps": release["layernorm_epsilon"]} if "layernorm_epsilon" in release else {}
        for key, (theirs, *kinds) in _LISTS.items():
            keys |= {theirs: [kinds[bool(x)] for x in release[key]]} if isinstance(release.get(key), list) else {}
        if window := release.get("sliding_window_size"):
            keys["sliding_window"] = window + 1  # SGLang's window, which does not count the token itself
        if "swa_rope_theta" in release and not release.get("rope_parameters"):
            rope = {"rope_type": "default", "partial_rotary_factor": release["partial_rotary_factor"]}
            thetas = {"full_attention": release["rope_theta"], "sliding_attention": release["swa_rope_theta"]}
            keys["rope_parameters"] = {kind: rope | {"rope_theta": float(theta)} for kind, theta in thetas.items()}
        return keys

    def per_layer_keys(self, model: Architecture, layers: Sequence[Shapes]) -> dict[str, list[object]]:
        keys = super().per_layer_keys(model, layers)
        if not model.config.get("add_full_attention_sink_bias"):  # so a sink tells a sliding window
            keys["moe_layer_freq"] = layer_kinds(layers, "mlp.up_proj.", 0, 1)
            keys["hybrid_layer_pattern"] = layer_kinds(layers, _SINK, 1, 0)
            keys["layer_types"] = layer_kinds(layers, _SINK, "sliding_attention", "full_attention")
        return keys


def _slides(model: Architecture, layer: int) -> bool:
    return layer >= model.layers or bool(model.config.entry("hybrid_layer_pattern", layer))


FAMILIES = {
    "mimo_v2_flash": Mimo(
        "MiMo-V2-Flash",
        GQA | mlp_linears("mlp.", Role.DENSE),
        classes=("MiMoV2FlashForCausalLM",),
        sinks=True,
        fp8_by_heads=True,
        renames={_SINK: "self_attn.sinks"},
        mtp_names={"": "model.mtp.layers.{}", "post_attention_layernorm": "model.mtp.layers.{}.pre_mlp_layernorm"},
        draft_names={"{}.shared_head.norm": "model.mtp.layers.0.final_layernorm"},
        mtp_kinds={"layer_types": "sliding_attention", "mlp_layer_types": "dense"},
        mtp_fixed=("self_attn.o_proj",),
        uncounted_mtp_layers=3,
        parsers=Parsers((Parser(("<function=",), "mimo", "mimo"),), (_REASONING,)),
        quirks=Quirks(
            sglang_maps_gate_up=True,
            sglang_fuses_kv_scales=True,
            sglang_quantizes_draft=True,
            vllm_draft_reads_head=True,
        ),
    ),
}
