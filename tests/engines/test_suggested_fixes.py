"""What the engines' loaders were seen to need."""

import re

import pytest
from compressed_tensors.utils.match import match_name

from mlaquant import check, dequantize, plan, quantize
from tests.helpers.named import make_named
from tests.helpers.number_formats import with_fp8_linears
from tests.helpers.releases import to_fp8
from tests.helpers.toys import add_mtp_layer, editing, editing_json, json_of, make_toy, same_bits, tensors_of

LATENTS = [f"model.layers.0.self_attn.{name}" for name in ("q_a_proj", "kv_a_proj_with_mqa")]


@pytest.mark.parametrize("format", ["nvfp4a16", "int4"])
def test_fp8_shared_experts_are_kept_apart_by_a_name_in_a_numbered_layer(toy, out, format):
    quantize(toy(), out, format=format, rest="fp8", method="rtn")
    ignore = json_of(out / "config.json")["quantization_config"]["ignore"]
    (layer,) = (x[1] for name in ignore if (x := re.fullmatch(r"(model\.layers\.\d+\.)mlp\.shared_experts\..*", name)))
    assert not any(name.startswith(f"{layer}mlp.experts") for name in ignore)
    assert not any(name.startswith(layer) for name in tensors_of(out))


@pytest.mark.parametrize("part", ["input_global_scale", "weight_global_scale"])
def test_the_fused_latent_projections_have_scalar_scales(toy, out, data, part):
    quantize(toy(), out, format="nvfp4", layout="compressed-tensors", scope="all", method="rtn", **data)
    tensors = tensors_of(out)
    first, second = (tensors[f"{module}.{part}"] for module in LATENTS)
    assert first.shape == second.shape == () and first == second
    assert tensors[f"model.layers.0.self_attn.o_proj.{part}"].shape == (1,)


def test_the_head_of_a_quantized_draft_is_ignored_under_vllms_name(tmp_path, out):
    source = add_mtp_layer(make_toy(tmp_path / "source"))
    quantize(source, out, layout="modelopt", quantize_mtp=True, method="rtn")
    assert "model.layers.2.head" in json_of(out / "config.json")["quantization_config"]["ignore"]
    assert "model.layers.2.head" in json_of(out / "hf_quant_config.json")["quantization"]["exclude_modules"]


@pytest.mark.parametrize(
    "family, module, built_as",
    [
        ("axk2", "2.self_attn.q_gate_proj", "model.layers.2.self_attn.q_gate_proj"),
        ("bailing_hybrid", "1.self_attn.o_proj", "model.layers.1.attention.o_proj"),
        ("gemma4", "2.experts", "model.language_model.layers.2.moe.experts.0.up_proj"),
        ("glm5_next", "2.mlp.experts", "model.layers.2.mlp.experts.0.up_proj"),
        ("minimax_m2", "2.mlp.experts", "model.layers.2.mlp.experts.0.up_proj"),
        ("minimax_m3_vl", "2.mlp.experts", "language_model.model.layers.2.mlp.experts.0.up_proj"),
        ("nemotron_h", "1.mixer.experts", "model.layers.1.mixer.experts.0.up_proj"),
    ],
)
def test_a_mix_names_a_module_as_the_engine_builds_it(tmp_path, out, family, module, built_as):
    """Beside FP8, which takes the target `Linear`, every other format names its modules."""
    source = make_named(tmp_path / "source", family)
    labels = {f"model.layers.{module}": "int8"}
    quantize(source, out, format="fp8", layer_format=labels, method="rtn", allow_unloadable=True)
    groups = json_of(out / "config.json")["quantization_config"]["config_groups"].values()
    (group,) = (x for x in groups if any(match_name(built_as, target) for target in x["targets"]))
    assert (group["weights"]["type"], group["weights"]["num_bits"]) == ("int", 8)


@pytest.mark.parametrize(
    "family, layer, engine", [("qwen3_5_moe", 0, "sglang"), ("qwen3_vl_moe", 1, "sglang"), ("llama4", 1, "vllm")]
)
def test_no_stack_lies_beside_quantized_experts_where_a_loader_trips_on_it(
    release, tmp_path, out, family, layer, engine
):
    source = release(family, quantized=False) if layer == 0 else make_named(tmp_path / "source", family)
    excluded = re.compile(rf"model\.layers\.{layer}\..*experts\.").search
    kept = {name: x for name, x in tensors_of(source).items() if excluded(name)}
    assert len(kept) == 2
    made = quantize(source, out, format="int4", exclude=[f"model.layers.{layer}.*experts"], method="rtn")
    assert made.engines["vllm"].loads and made.engines["sglang"].loads and kept.keys().isdisjoint(tensors_of(out))
    dequantize(out, tmp_path / "plain")
    assert all(same_bits(tensors_of(tmp_path / "plain")[name], x) for name, x in kept.items())

    with editing(out) as tensors:
        for name in list(filter(excluded, tensors)):
            del tensors[name]
        tensors |= kept
    verdicts = check(out).verdicts
    assert [x for x in ("vllm", "sglang") if not verdicts[x].loads] == [engine]
    assert "silently skips" in verdicts[engine].problems[0]


@pytest.mark.parametrize("family", ["granitemoe", "mimo_v2_flash"])
def test_cache_scales_are_kept_out_of_projections_that_sglang_would_take_them_for(toy, release, out, data, family):
    source = toy(family) if family == "granitemoe" else release(family, quantized=False)
    made = quantize(source, out, kv_cache="fp8", method="rtn", device="cpu", **data)
    attention = "model.layers.0.self_attn"
    assert made.engines["sglang"].loads and json_of(out / "config.json")["quantization_config"]["quant_algo"]
    assert {re.sub(r"\d", "0", x) for x in tensors_of(out) if x.endswith("k_scale")} == {f"{attention}.k_scale"}

    with editing(out) as tensors:
        tensors[f"{attention}.k_proj.k_scale"] = tensors.pop(f"{attention}.k_scale")
    verdicts = check(out).verdicts
    assert verdicts["vllm"].loads and verdicts["sglang"].loads is False and "qkv_proj" in verdicts["sglang"].problems[0]


def test_a_cache_that_needs_its_scales_gets_a_warning_for_sglang(toy, out, data):
    quantize(toy("qwen3_moe"), out, kv_cache="fp8", method="rtn", device="cpu", **data)
    for scale, details in ((1.0, []), (2.0, ["made for 896"])):
        with editing(out) as tensors:
            tensors["model.layers.0.self_attn.k_proj.k_scale"].fill_(scale)
        result = check(out)
        assert result.verdicts["sglang"].loads
        assert [
            x for y in result.findings if y.rule == "kv-scale" for x in re.findall(r"made for \d+", str(y))
        ] == details


@pytest.mark.parametrize("settings", [{"quantize_mtp": True}, {"engine": ["vllm"]}], ids=["quantized", "kept in FP8"])
def test_an_mtp_layer_gets_no_cache_scales(tmp_path, out, data, settings):
    source = with_fp8_linears(add_mtp_layer(make_toy(tmp_path / "source", "glm4_moe", num_key_value_heads=4)))
    with editing(source) as tensors, editing_json(source / "config.json") as config:
        for module in [x.removesuffix(".weight") for x in tensors if re.search(r"layers\.2\.mlp\.experts", x)]:
            tensors[f"{module}.weight"], tensors[f"{module}.weight_scale_inv"] = to_fp8(tensors[f"{module}.weight"])
            config["quantization_config"]["ignored_layers"].remove(module)
    quantize(source, out, format="int4", kv_cache="fp8", method="rtn", device="cpu", **settings, **data)
    tensors, attention = tensors_of(out), "model.layers.{}.self_attn".format
    assert sorted(x for x in tensors if x.endswith("k_scale")) == [f"{attention(layer)}.k_scale" for layer in (0, 1)]
    assert "model.layers.2.mlp.experts.0.up_proj.weight_scale" in tensors and check(out).verdicts["vllm"].loads

    with editing(out) as tensors:
        tensors[f"{attention(2)}.k_scale"] = tensors[f"{attention(1)}.k_scale"].clone()
    verdicts = check(out).verdicts
    assert verdicts["sglang"].loads and verdicts["vllm"].loads is False and "MTP layer" in verdicts["vllm"].problems[0]


@pytest.mark.parametrize("label, bits", [("int4", 4), ("int8", 8)])
def test_qwens_head_is_a_target_under_the_name_that_vllm_gives_it(release, out, label, bits):
    quantize(release("qwen3_5_moe"), out, format="int4", layer_format={"lm_head": label}, method="rtn")
    groups = json_of(out / "config.json")["quantization_config"]["config_groups"].values()
    for name in ("lm_head", "language_model.lm_head"):
        assert [x["weights"]["num_bits"] for x in groups if name in x["targets"]] == [bits]
    assert check(out).verdicts["vllm"].loads

    with editing_json(out / "config.json") as config:
        for group in config["quantization_config"]["config_groups"].values():
            group["targets"] = [x for x in group["targets"] if x != "language_model.lm_head"]
    verdicts = check(out).verdicts
    assert verdicts["sglang"].loads and verdicts["vllm"].loads is False


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_vllm_speculates_beside_a_packed_head_only_where_its_draft_skips_that(release, out, layout):
    made = quantize(release("mimo_v2_flash", quantized=False), out, layout=layout, include=["lm_head"], method="rtn")
    for verdict in (made.engines["vllm"], check(out).verdicts["vllm"]):
        assert verdict.loads and ("--speculative-config" in verdict.command) == (layout != "modelopt")


def test_an_nvfp4_head_gets_the_layout_in_which_sglang_repacks_it(toy, out):
    job = {"include": ["lm_head"], "method": "rtn"}
    assert plan(toy(), engine=["sglang"], **job).recipe["layout"] == "modelopt"
    assert plan(toy(), engine=["sglang"], format="int4", **job).engines["sglang"].loads
    made = quantize(toy(), out, layout="compressed-tensors", **job)
    for verdicts in (made.engines, check(out).verdicts):
        assert verdicts["vllm"].loads and "repacks lm_head" in verdicts["sglang"].problems[0]
