"""What transformers' model does not tell of a derived family: a release's quirks, and what an engine demands."""

from collections.abc import Callable
from dataclasses import replace

from mlaquant.models.derived.family import Derived
from mlaquant.models.linears import Role
from mlaquant.utils.engine_names import ON_SGLANG, VLLM
from mlaquant.utils.faults import Fault, launch_with


def _ling(family: Derived) -> Derived:
    """Only MLA's output projection is called `dense`, although transformers saves that of linear attention so too."""
    starts = [f"model.layers.{layer}.attention" for layer in family.sizes["recurrent_layers"]]
    naming = replace(family.naming, outer={**family.naming.outer, **{f"{x}.dense": f"{x}.o_proj" for x in starts}})
    flag = f"""--hf-overrides '{{"head_dim": {family.settings["linear_head_dim"]}}}'"""
    advice = launch_with("family-class", "head_dim", "launch with {}: transformers overwrites that key", VLLM, flag)
    mlp = {f"mlp.{x}": x for x in ("gate_proj", "up_proj", "gate_up_proj", "down_proj", "experts", "shared_experts")}
    return _in_sglang(replace(family, naming=naming, faults=[advice]), self_attn="attention", **mlp)


def _longcat(family: Derived) -> Derived:
    fault = Fault("family-class", "rope_scaling", "its class fails without 'rope_scaling'", "use vLLM", ON_SGLANG)
    return family if family.config.get("rope_scaling") else replace(family, faults=[fault])


def _hunyuan(family: Derived) -> Derived:
    fault = Fault("family-class", "weight_scale", "its class drops the scales of 4-bit matrices", "use vLLM", ON_SGLANG)
    return replace(family, faults=[fault])


def _in_sglang(family: Derived, layers: str = "", **local: str) -> Derived:
    """With the names under which SGLang looks its modules up in an ignore list."""
    names = family.naming
    own = replace(names, outer={"model.layers": layers} if layers else {}, local={**names.local, **local})
    return replace(family, quirks=replace(family.quirks, sglang_naming=own, sglang_takes_disk_names=True))


def _minimax_m3(family: Derived) -> Derived:
    """vLLM fuses the indexer's matrices with those of attention."""
    return replace(family, linears={name: x for name, x in family.linears.items() if x.role is not Role.ATTENTION})


def _glm_flash(family: Derived) -> Derived:
    return replace(family, native_attention=True, routing={"scoring_func": "sigmoid"})


def _qwen(family: Derived) -> Derived:
    return replace(family, native_attention=True, norm_offset=1.0, routing={"scoring_func": "softmax"})


_QWEN_DRAFT = {"{}.enorm": "mtp.pre_fc_norm_embedding", "{}.hnorm": "mtp.pre_fc_norm_hidden"}


def _qwen3_next(family: Derived) -> Derived:
    mtp_names = {"": "mtp.layers.{}", "eh_proj": "mtp.fc"}
    draft_names = _QWEN_DRAFT | {"{}.shared_head.norm": "mtp.norm"}
    return replace(_qwen(family), has_draft_class=True, mtp_names=mtp_names, draft_names=draft_names)


def _qwen4(family: Derived) -> Derived:
    own = {"{}": "mtp.layers.0", "{}.e_proj": "mtp.fc_embedding", "{}.h_proj": "mtp.fc_hidden"}
    mixer = {"model.hyper_connection_mixer": "mtp.hyper_connection_mixer"}
    return replace(_qwen(family), draft_names=_QWEN_DRAFT | own | mixer)


RELEASES: dict[str, Callable[[Derived], Derived]] = {
    "bailing_hybrid": _ling,
    "glm5_next": _glm_flash,
    "gpt_oss": lambda family: replace(family, fuses_experts=True),
    "hy_v4": _hunyuan,
    "longcat_flash": _longcat,
    "minimax_m3_vl": _minimax_m3,
    "qwen3_next": _qwen3_next,
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"), _qwen4),
    "mixtral": lambda family: _in_sglang(family, "layers"),
    "qwen3_vl_moe": lambda family: _in_sglang(family, "language_model.model.language_model.layers"),
}
_HY = {r"hc_pre\.(?=hc_head)": "", r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre", r"(?<!attn)\.linear_gate": ".gate_proj"}
MISSAVED = dict.fromkeys(("hy_v4", "hy_v4_vl"), _HY)
"""Patterns for the names that save_pretrained gets wrong, and the release's, which alone the engines load."""
