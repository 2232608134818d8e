"""--scope, --include and --exclude, and the ignore lists that tell engines the outcome."""

import re
from fnmatch import fnmatch

import pytest
import torch

from mlaquant import quantize
from tests.helpers.oracles import decoded
from tests.helpers.toys import add_mtp_layer, editing, json_of, tensors_of


def kinds(folder):
    return {re.sub(r"^model\.layers\.\d+\.|\.\d+|\.[a-z]+_proj$", "", module) for module in decoded(folder)}


def test_scopes(toy, tmp_path):
    attention = {"self_attn", "self_attn.q_a_proj", "self_attn.q_b_proj", "self_attn.kv_a_proj_with_mqa"}
    mlps = {"mlp.experts", "mlp.shared_experts", "mlp"}
    for scope, expected in {"experts": {"mlp.experts"}, "mlp": mlps, "all": mlps | attention}.items():
        quantize(toy(), tmp_path / scope, scope=scope)
        assert kinds(tmp_path / scope) == expected


def test_a_pattern_never_takes_a_router(source, out):
    with editing(source) as tensors:
        tensors["model.layers.1.mlp.shared_expert_gate.weight"] = torch.randn(1, 128).bfloat16()
    quantize(source, out, include=["*gate*"])
    assert {module.rpartition(".")[2] for module in decoded(out)} == {"gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--include", "*nothing"], "'*nothing' matches no module"),
        (["--exclude", "kv_b_proj"], "'kv_b_proj' matches no module"),
        (["--include", "*.mlp.gate"], "routers are never quantized"),
        (["--include", "model.layers.2.*"], "MTP layers are never quantized"),
        (["--exclude", "*down_proj"], "Nothing is left"),
    ],
)
def test_useless_patterns_are_refused(source, refused, flags, words):
    assert words in refused(add_mtp_layer(source), *flags)


def test_half_a_fused_group_or_one_expert_extends_to_the_whole(toy, out):
    result = quantize(toy("deepseek_v3", num_hidden_layers=3), out, scope="all", exclude=["*mqa", "*1.mlp.experts.2"])
    assert not [module for module in decoded(out) if re.search(r"q_a_proj|mqa|1\.mlp\.experts", module)]
    assert "model.layers.2.mlp.experts.2.up_proj" in decoded(out)
    assert "q_a_proj" in result.warnings[0] and "experts.0" in result.warnings[1]


FUSED = {
    "gate_up_proj": ["gate_proj", "up_proj"],
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
}


def vllm_modelopt(name, ignore):
    return any(pattern in name or fnmatch(name, pattern) for pattern in ignore)


def sglang_modelopt(name, ignore):
    everywhere = {p.split(".")[-1] for p in ignore} & {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}
    by_ending = any(ending in name.split(".")[-1] for ending in everywhere)
    return by_ending or any(fnmatch(part, pattern) for pattern in ignore for part in [name, *name.split(".")])


def compressed_tensors(name, ignore):
    name += ".0.gate_proj" if name.endswith(".experts") else ""
    return any(re.match(p[3:], name) if p.startswith("re:") else p == name for p in ignore)


def engine_modules(folder):
    """The engines' names for the linears, each with whether its tensors on disk are quantized."""
    tensors, modules = tensors_of(folder), {}
    for module in {name.rpartition(".")[0] for name in tensors if re.search(r"_proj|lm_head|\.gate\.weight", name)}:
        stem, _, last = module.rpartition(".")
        names = [f"{stem}.{fused}" for fused, members in FUSED.items() if last in members] or [module]
        for name in [module.rsplit(".", 2)[0]] if ".experts." in module else names:
            quantized = f"{module}.weight_scale" in tensors
            assert modules.setdefault(name, quantized) == quantized
    return modules


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scope": "all", "include": ["lm_head"]},
        {"scope": "all", "exclude": ["model.layers.1"]},
        {"scope": "experts", "include": ["model.layers.1.self_attn"], "exclude": ["*.10.mlp.experts.1.up_proj"]},
    ],
    ids=str,
)
def test_both_engines_ignore_exactly_what_is_unquantized(toy, out, family, layout, settings):
    quantize(toy(family, num_hidden_layers=11), out, layout=layout, method="rtn", **settings)
    ignore = json_of(out / "config.json")["quantization_config"]["ignore"]
    for ignored in (vllm_modelopt, sglang_modelopt) if layout == "modelopt" else (compressed_tensors,):
        for name, quantized in engine_modules(out).items():
            assert ignored(name, ignore) != quantized, (ignored.__name__, name)


def test_the_draft_layer_is_ignored_without_hiding_the_others(source, tmp_path):
    add_mtp_layer(source)
    for layout, ignored in (("modelopt", sglang_modelopt), ("compressed-tensors", compressed_tensors)):
        quantize(source, tmp_path / layout, layout=layout, scope="all", include=["*kv_b_proj"])
        ignore = json_of(tmp_path / layout / "config.json")["quantization_config"]["ignore"]
        assert ignored("model.decoder.mlp.experts", ignore)
        assert all(ignored(name, ignore) != packed for name, packed in engine_modules(tmp_path / layout).items())


def test_the_two_modelopt_configs_agree(toy, out):
    quantize(toy(), out, layout="modelopt")
    inline, side = json_of(out / "config.json")["quantization_config"], json_of(out / "hf_quant_config.json")
    assert inline["quant_method"] == side["producer"]["name"] == "modelopt"
    assert side["quantization"] == {
        "quant_algo": "W4A16_NVFP4",
        "group_size": 16,
        "kv_cache_quant_algo": None,
        "exclude_modules": inline["ignore"],
    }
    assert (inline["quant_algo"], inline["group_size"]) == ("W4A16_NVFP4", 16)
