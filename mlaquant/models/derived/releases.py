"""What transformers' model does not tell of a derived family: a release's quirks, and what an engine demands."""

from collections.abc import Callable
from dataclasses import replace

from mlaquant.models.derived.family import Derived
from mlaquant.models.linears import Role
from mlaquant.models.names import HEAD, Naming, under
from mlaquant.utils.engine_names import ON_SGLANG, VLLM
from mlaquant.utils.faults import Fault, launch_with


def _ling(family: Derived) -> Derived:
    """Only MLA's output projection is called `dense`, although transformers saves that of linear attention so too."""
    starts = [f"model.layers.{layer}.attention" for layer in family.sizes["recurrent_layers"]]
    naming = replace(family.naming, outer={**family.naming.outer, **{f"{x}.dense": f"{x}.o_proj" for x in starts}})
    flag = f"""--hf-overrides '{{"head_dim": {family.settings["linear_head_dim"]}}}'"""
    advice = launch_with("family-class", "head_dim", "launch with {}: transformers overwrites that key", VLLM, flag)
    mlp = {f"mlp.{x}": x for x in ("gate_proj", "up_proj", "gate_up_proj", "down_proj", "experts", "shared_experts")}
    head = {HEAD: "$"}  # SGLang builds it without a name, which only this pattern matches
    return _in_sglang(replace(family, naming=naming, faults=[advice]), head, self_attn="attention", **mlp)


def _longcat(family: Derived) -> Derived:
    fault = Fault("family-class", "rope_scaling", "its class fails without 'rope_scaling'", "use vLLM", ON_SGLANG)
    return family if family.config.get("rope_scaling") else replace(family, faults=[fault])


def _hunyuan(family: Derived) -> Derived:
    fault = Fault("family-class", "weight_scale", "its class takes every scale for block FP8's", "use vLLM", ON_SGLANG)
    return replace(family, faults=[fault])


def _in_sglang(family: Derived, outer: dict[str, str], **local: str) -> Derived:
    """With the names under which SGLang looks its modules up in an ignore list."""
    names = family.naming
    own = replace(names, outer=outer, local={**names.local, **local})
    return replace(family, quirks=replace(family.quirks, sglang_naming=own, sglang_takes_disk_names=True))


def _minimax_m3(family: Derived) -> Derived:
    """vLLM fuses the indexer's matrices with those of attention."""
    return replace(family, linears={name: x for name, x in family.linears.items() if x.role is not Role.ATTENTION})


def _mistral(family: Derived) -> Derived:
    advice = "launch with {}: its own class finds none for the language model"
    fault = launch_with("family-class", "text_config", advice, VLLM, "--model-impl transformers")
    naming = Naming(under("model.language_model.") | {x: f"model.{x}" for x in family.towers})
    return replace(family, faults=[fault], quirks=replace(family.quirks, transformers_naming=naming))


def _mistral_large(family: Derived) -> Derived:
    """vLLM builds the projection into the latent KV unquantized."""
    linears = {name: x for name, x in family.linears.items() if name != "self_attn.kv_a_proj_with_mqa"}
    return replace(family, linears=linears, quirks=replace(family.quirks, consolidated=True, sglang_naming=Naming()))


def _qwen(family: Derived) -> Derived:
    """Qwen4's MTP layer goes on from the model's streams, and has its own module to join them."""
    mixer, norms = "hyper_connection_mixer", {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
    own, last = {"eh_proj": "mtp.fc"}, {"{}.shared_head.norm": "mtp.norm"}
    if "hc_count" in family.settings:
        own = {"e_proj": "mtp.fc_embedding", "h_proj": "mtp.fc_hidden", mixer: f"mtp.{mixer}"}
        last = {f"model.{mixer}": f"mtp.{mixer}"}
    family = replace(family, has_draft_class=True, mtp_names={"": "mtp.layers.{}"} | own | norms, draft_names=last)
    return replace(family, native_attention=True, norm_offset=1.0, routing={"scoring_func": "softmax"})


def _qwen3_next(family: Derived) -> Derived:
    """SGLang would build its MTP layer in the formats of the model's first."""
    return replace(_qwen(family), uncounted_mtp_layers=1, quirks=replace(family.quirks, sglang_speculation=""))


RELEASES: dict[str, Callable[[Derived], Derived]] = {
    "bailing_hybrid": _ling,
    "glm5_next": lambda family: replace(family, native_attention=True, routing={"scoring_func": "sigmoid"}),
    "gpt_oss": lambda family: replace(family, fuses_experts=True),
    "hy_v4": _hunyuan,
    "longcat_flash": _longcat,
    **dict.fromkeys(("minimax_m3_vl", "minimax_m3_vl_text"), _minimax_m3),
    "mistral3": _mistral,
    "mistral_large4": _mistral_large,
    "qwen3_next": _qwen3_next,
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"), _qwen),
    "mixtral": lambda family: _in_sglang(family, {"model.layers": "layers"}),
    "qwen3_vl_moe": lambda family: _in_sglang(family, {"model.layers": "language_model.model.language_model.layers"}),
}
_HY = {r"hc_pre\.(?=hc_head)": "", r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre", r"(?<!attn)\.linear_gate": ".gate_proj"}
MISSAVED = dict.fromkeys(("hy_v4", "hy_v4_vl"), _HY)
"""Patterns for the names that save_pretrained gets wrong, and the release's, which alone the engines load."""
