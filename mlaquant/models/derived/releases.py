"""What transformers' model does not tell of a derived family: a release's quirks, and what an engine demands.

The tables go by model type, and hold for its `_text` twin too.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mlaquant.models.derived.family import Derived
from mlaquant.models.families.qwen import MTP_NAMES, QWEN35
from mlaquant.models.names import HEAD, Naming, under
from mlaquant.utils.engine_names import ON_SGLANG, SGLANG, VLLM
from mlaquant.utils.faults import Fault, launch_with

_VIA_TRANSFORMERS = {"sglang_via_transformers": True, "mix_no_stacks": ON_SGLANG}
_QWEN_VL = {"model.layers": "language_model.model.language_model.layers"}


def _ling(family: Derived) -> Derived:
    """Only MLA's output projection is called `dense`, although transformers saves that of linear attention so too."""
    starts = [f"model.layers.{layer}.attention" for layer in family.sizes["recurrent_layers"]]
    naming = replace(family.naming, outer={**family.naming.outer, **{f"{x}.dense": f"{x}.o_proj" for x in starts}})
    flag = f"""--hf-overrides '{{"head_dim": {family.settings["linear_head_dim"]}}}'"""
    advice = launch_with("family-class", "head_dim", "launch with {}: transformers overwrites that key", VLLM, flag)
    mlp = {f"mlp.{x}": x for x in ("gate_proj", "up_proj", "gate_up_proj", "down_proj", "experts", "shared_experts")}
    head = {HEAD: "$"}  # SGLang builds it without a name, which only this pattern matches
    attention = {"self_attn": "attention", "self_attn.o_proj": "attention.o_proj"}
    return _in_sglang(replace(family, naming=naming, faults=[advice]), head, **attention, **mlp)


def _not_in_sglang(family: Derived, subject: str, effect: str) -> Derived:
    return replace(family, faults=[Fault("family-class", subject, effect, "use vLLM", ON_SGLANG)])


def _with(family: Derived, **quirks: Any) -> Derived:
    return replace(family, quirks=replace(family.quirks, **quirks))


def _in_sglang(family: Derived, outer: Mapping[str, str], **local: str) -> Derived:
    """With the names under which SGLang looks its modules up. It renames a config's plain names, and no pattern."""
    own = replace(family.naming, outer=outer, local={**family.naming.local, **local})
    return _with(family, sglang_naming=own, sglang_takes_disk_names=True)


def _mistral(family: Derived) -> Derived:
    advice = "launch with {}: its own class finds none for the language model"
    fault = launch_with("family-class", "text_config", advice, VLLM, "--model-impl transformers")
    effect = "it fails on a path that has 'mistral-small-4' in it, where it looks for Mistral's own files"
    path = Fault("family-class", "params.json", effect, "serve it under another name", (SGLANG,), blocks=False)
    naming = Naming(under("model.language_model.") | {x: f"model.{x}" for x in family.towers})
    return _with(replace(family, faults=[fault, path]), transformers_naming=naming, **_VIA_TRANSFORMERS)


def _qwen(family: Derived) -> Derived:
    """Qwen4's MTP layer goes on from the model's streams, and has its own module to join them."""
    mixer, names, last = "hyper_connection_mixer", QWEN35.mtp_names, QWEN35.draft_names
    if "hc_count" in family.settings:
        names = MTP_NAMES | {"e_proj": "mtp.fc_embedding", "h_proj": "mtp.fc_hidden", mixer: f"mtp.{mixer}"}
        last = {f"model.{mixer}": f"mtp.{mixer}"}
    family = replace(family, mtp_names=names, draft_names=last)
    return replace(family, native_attention=True, norm_offset=1.0, routing={"scoring_func": "softmax"})


RELEASES: dict[str, Callable[[Derived], Derived]] = {
    **dict.fromkeys(("axk2", "minimax_m2"), lambda x: _with(x, vllm_naming=Naming())),
    "bailing_hybrid": _ling,
    "gemma4": lambda x: _with(x, sglang_naming=replace(x.naming, local={"experts": "moe.experts"})),
    "glm5_next": lambda x: _in_sglang(replace(x, native_attention=True, routing={"scoring_func": "sigmoid"}), {}),
    "gpt_oss": lambda x: replace(x, fuses_experts=True),
    "hy_v4": lambda x: _not_in_sglang(x, "weight_scale", "it renames every 'weight_scale' as block FP8's"),
    "llama4": lambda x: _with(x, mix_no_stacks=(VLLM,)),
    "longcat_flash": lambda x: (
        x if x.config.get("rope_scaling") else _not_in_sglang(x, "rope_scaling", "its class needs 'rope_scaling'")
    ),
    "minimax_m3_vl": lambda x: _in_sglang(x, x.naming.outer, **{"mlp.experts": "mlp.experts"}),
    "mistral3": _mistral,
    "mistral4": lambda x: _with(x, **_VIA_TRANSFORMERS),
    "mistral_large4": lambda x: _with(x, consolidated=True, sglang_naming=Naming()),
    "mixtral": lambda x: _in_sglang(x, {"model.layers": "layers"}),
    "nemotron_h": lambda x: _in_sglang(x, {}),
    # SGLang would build its MTP layer in the formats of the model's first.
    "qwen3_next": lambda x: _with(replace(_qwen(x), uncounted_mtp_layers=1), sglang_speculation=""),
    "qwen3_vl_moe": lambda x: _in_sglang(_with(x, mix_no_stacks=ON_SGLANG), _QWEN_VL),
    **dict.fromkeys(("qwen4_exp", "qwen4_moe"), _qwen),
}
UNQUANTIZED = {
    # SGLang joins these two as if each were one tensor.
    **dict.fromkeys(("bailing_hybrid", "glm5_next", "longcat_flash"), "q_a_proj|kv_a_proj_with_mqa"),
    "llama4": r"\.[qkv]_proj",  # SGLang reorders the rows of only unquantized ones for RoPE
    "minimax_m3_vl": "self_attn",  # vLLM fuses it with the indexer
    "mistral_large4": "kv_a_proj_with_mqa",
    **dict.fromkeys(("qwen3_next", "qwen4_exp", "qwen4_moe"), r"\.[qkv]_proj"),  # in the modelopt layout
}
"""Patterns for the linears that an engine loads only unquantized."""
_HY = {r"hc_pre\.(?=hc_head)": "", r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre", r"(?<!attn)\.linear_gate": ".gate_proj"}
MISSAVED = dict.fromkeys(("hy_v4", "hy_v4_vl"), _HY)
"""Patterns for the names that save_pretrained gets wrong, and the release's, which alone the engines load."""
