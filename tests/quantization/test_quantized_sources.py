"""Sources in FP8, INT4, MXFP4 and NVFP4."""

import shutil
from functools import cache

import pytest
import torch

from mlaquant import InputError, check, dequantize, plan, quantize
from mlaquant.formats import fp8, mxfp4
from tests.helpers.oracles import decode_nvfp4, relative_error
from tests.helpers.releases import make_release, plain_tensors, to_fp8, to_mxfp4
from tests.helpers.toys import editing, editing_json, json_of, same_bits, tensors_of

V4_EXPERT = "layers.1.ffn.experts.2.w1"
EXPERT = "model.layers.1.mlp.experts.2.up_proj"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return cache(lambda name, **sizes: make_release(tmp_path_factory.mktemp(name), name, **sizes))


@pytest.fixture
def copy(released, tmp_path):
    return lambda name, **sizes: shutil.copytree(released(name, **sizes), tmp_path / "source")


def rounded_twice(result):
    return [warning for warning in result.warnings if warning.startswith("Double rounding")]


@pytest.mark.parametrize("shape", [(128, 128), (144, 256), (300, 200), (40, 130), (1, 1)])
def test_fp8_blocks_may_be_partial_on_both_edges(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.arange(1, shape[1] + 1)
    codes, scales = to_fp8(weight)
    rows, columns = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    assert torch.equal(fp8.decode(codes, scales), codes.float() * scales[rows // 128, columns // 128])


def test_exponents_decode_as_torch_has_them():
    every = torch.arange(256, dtype=torch.uint8)
    torch.testing.assert_close(
        mxfp4.powers(every), every.view(torch.float8_e8m0fnu).float(), rtol=0, atol=0, equal_nan=True
    )


def test_mxfp4_decodes_as_compressed_tensors_has_it():
    helpers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")
    codes, exponents = to_mxfp4(torch.randn(8, 64, generator=torch.Generator().manual_seed(0)))
    values = helpers.unpack_fp4_from_uint8(codes, 8, 64, torch.float32)
    expected = values * exponents.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    assert torch.equal(mxfp4.decode(codes, exponents), expected)


@pytest.mark.parametrize("seed", range(6))
def test_mxfp4_to_nvfp4_changes_only_blocks_out_of_range(seed):
    generator, span = torch.Generator().manual_seed(seed), 15 if seed % 2 else 22
    codes = torch.randint(256, (3, 16, 64), dtype=torch.uint8, generator=generator)
    scales = (60 + 20 * seed + torch.randint(span, (3, 16, 4), generator=generator)).byte()
    codes[0, 0, :16], scales[0, 0, 0] = 0x80, 254  # zeros of either sign, under an exponent that means nothing
    codes[2] = 0
    result, changed = mxfp4.to_nvfp4(codes, scales)
    wrong = 0
    for i in range(3):
        expected = decode_nvfp4(codes[i], 2 ** (scales[i].double() - 127).repeat_interleave(2, 1), 1)
        got = decode_nvfp4(result.codes[i], result.scales[i], result.global_scales[i].double())
        wrong += int((got != expected).view(-1, 32).any(1).sum())
        assert (got - expected).abs().max() <= expected.abs().max() * 2**-15
    assert changed == wrong and (changed == 0) == (span == 15)
    assert result.scales.float().min() >= 2**-6 and result.scales.float().max() <= 448


@pytest.mark.parametrize("format", ["nvfp4a16", "int4"])
def test_an_fp8_source_gives_what_its_exact_values_would(released, tmp_path, format):
    """Its experts' last blocks are partial, and every scale lies in another shard than its weight."""
    source = released("glm_5", moe_intermediate_size=192)
    exact = shutil.copytree(source, tmp_path / "exact")
    with editing(exact) as tensors:
        tensors.clear()
        tensors |= {key: x.float() if x.dtype == torch.float64 else x for key, x in plain_tensors(source).items()}
    result = quantize(source, tmp_path / "a", format=format)
    quantize(exact, tmp_path / "b", format=format)
    ours, expected = tensors_of(tmp_path / "a"), tensors_of(tmp_path / "b")
    assert ours.keys() == expected.keys() and result.decoded_matrices and not rounded_twice(result)
    assert all(same_bits(ours[key], expected[key]) for key in ours if "layers.1.mlp.experts" in key)
    assert ours["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    "name, settings, rest",
    [
        ("deepseek_v32", {"format": "int4"}, "fp8"),
        ("deepseek_v4", {"format": "nvfp4a16"}, "fp8"),
        ("deepseek_v32", {"format": "int4", "engine": ["ktransformers"]}, None),
        ("deepseek_v32", {"layout": "modelopt"}, None),
        ("deepseek_v32", {"tp": 2, "ep": 2}, None),
        ("deepseek_v32", {"rest": "bf16"}, "bf16"),
        ("deepseek_v32", {"engine": []}, None),  # the layout would change
        ("deepseek_v32", {"engine": [], "format": "int4"}, None),  # KTransformers would not load it
        ("deepseek_v32", {"engine": [], "format": "int8"}, "fp8"),
        ("deepseek_v4", {"engine": [], "format": "nvfp4a16"}, "fp8"),
    ],
    ids=str,
)
def test_fp8_is_kept_for_an_engine_where_that_rounds_nothing_and_loads(released, name, settings, rest):
    planned = plan(released(name), **{"engine": ["vllm"]} | settings)
    assert planned.recipe.get("rest") == rest
    assert ("twice their size" in " ".join(planned.warnings)) == (settings.get("engine") == [] and not rest)


@pytest.mark.parametrize("settings", [{"rest": "fp8"}, {"engine": ["vllm", "sglang"]}], ids=str)
def test_a_sources_fp8_keeps_its_blocks(released, out, settings):
    source = released("deepseek_v32", intermediate_size=192)
    quantize(source, out, **settings)
    before, after = tensors_of(source), tensors_of(out)
    for module in (
        "0.self_attn.kv_a_proj_with_mqa",
        "0.self_attn.kv_b_proj",
        "0.mlp.up_proj",
        "1.mlp.shared_experts.down_proj",
        "2.self_attn.o_proj",
        "2.mlp.experts.0.up_proj",
    ):
        assert same_bits(after[f"model.layers.{module}.weight"], before[f"model.layers.{module}.weight"])
        assert same_bits(
            after[f"model.layers.{module}.weight_scale"], before[f"model.layers.{module}.weight_scale_inv"]
        )
    for module in ("0.self_attn.indexer.wk", "2.self_attn.indexer.wk", "2.eh_proj"):
        assert after[f"model.layers.{module}.weight"].dtype == torch.bfloat16
    assert check(out, engine=["vllm", "sglang"], sample=0).passed


def test_an_mtp_layer_in_bf16_is_recorded_and_repeated(released, tmp_path, out, refused, toy):
    source = released("deepseek_v32")
    assert "--mtp-dtype fp8 keeps" in refused(toy(), "--mtp-dtype", "fp8")
    quantize(source, out, rest="fp8", mtp_dtype="bf16")
    assert tensors_of(out)["model.layers.2.mlp.experts.0.up_proj.weight"].dtype == torch.bfloat16
    assert quantize(source, out, recipe=out).nothing_to_do
    assert "rest" not in quantize(source, other := tmp_path / "other", format="int8", tp=2, ep=2).recipe
    assert quantize(source, other, recipe=other).nothing_to_do
    with pytest.raises(InputError, match="mtp_dtype"):
        quantize(source, out, rest="fp8")
    assert "mtp_dtype" not in plan(source, rest="fp8", format="int4", engine=["transformers"]).recipe


def test_fp8_that_was_kept_unasked_is_kept_again(released, out):
    assert quantize(released("deepseek_v4"), out, format="nvfp4a16").recipe["rest"] == "fp8"
    assert quantize(released("deepseek_v4"), out, format="nvfp4a16").nothing_to_do
    assert quantize(released("deepseek_v4"), out, recipe=out).nothing_to_do


def test_mimo_blocks_that_restart_at_each_head(copy, tmp_path):
    sizes = {"head_dim": 192, "v_head_dim": 128, "swa_head_dim": 192, "swa_v_head_dim": 128}
    source, attention = copy("mimo_v2_flash", **sizes), "model.layers.0.self_attn"
    heads = torch.randn(2, 320, 128, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 321)[:, None]
    codes, scales = (torch.stack(parts) for parts in zip(*map(to_fp8, heads), strict=True))
    with editing(source) as tensors:
        for name, rows, blocks in (("k", slice(192), slice(2)), ("v", slice(192, 320), slice(2, 3))):
            tensors[f"{attention}.{name}_proj.weight"] = codes[:, rows].flatten(0, 1)
            tensors[f"{attention}.{name}_proj.weight_scale_inv"] = scales[:, blocks].flatten(0, 1)
    assert check(source, sample=0).passed
    dequantize(source, tmp_path / "plain")
    assert f"{attention}.k_proj" in rounded_twice(quantize(source, tmp_path / "fp8", rest="fp8"))[0]
    for folder in ("plain", "fp8"):
        after = plain_tensors(tmp_path / folder)
        assert relative_error(after[f"{attention}.k_proj.weight"], heads[:, :192].flatten(0, 1)) < 0.05
        assert relative_error(after[f"{attention}.v_proj.weight"], heads[:, 192:].flatten(0, 1)) < 0.05


@pytest.mark.parametrize(("name", "kind"), [("kimi_k25", "INT4"), ("deepseek_v4", "MXFP4"), ("kimi_k3", "MXFP4")])
def test_a_4_bit_source_needs_a_format(released, refused, name, kind):
    assert f"quantized already, to {kind}" in (message := refused(released(name))) and "--format" in message


def test_a_recipes_format_counts_as_given(released, tmp_path, refused):
    (recipe := tmp_path / "recipe.yaml").write_text("scope: experts")
    assert "--format" in refused(released("kimi_k3"), "--recipe", recipe)
    recipe.write_text("format: nvfp4a16")
    assert quantize(released("kimi_k3"), tmp_path / "done", recipe=recipe).carried_matrices == 24


def test_matching_int4_is_copied_and_calibration_skipped(released, data, out):
    source = released("kimi_k25")
    result = quantize(source, out, format="int4", **data)  # its tokenizer is not trusted, and not needed
    before, after = tensors_of(source), tensors_of(out)
    assert before.keys() == after.keys() and all(same_bits(after[key], x) for key, x in before.items())
    assert any("calibration has nothing to do" in warning for warning in result.warnings)
    assert result.calibration is None and not rounded_twice(result)
    assert quantize(source, out, format="int4", **data).nothing_to_do


def test_a_wider_scope_is_calibrated_around_copied_experts(released, data, out):
    source = released("kimi_k25")
    result = quantize(source, out, format="int4", scope="mlp", method="gptq", trust_remote_code=True, **data)
    before, after = tensors_of(source), tensors_of(out)
    assert all(same_bits(after[key], x) for key, x in before.items() if ".experts." in key)
    assert (result.carried_matrices, result.quantized_matrices) == (12, 18) and result.calibration


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("kimi_k25", {"format": "int4", "group_size": 64}),
        ("kimi_k25", {"format": "nvfp4a16"}),
        ("kimi_k3", {"format": "int4"}),
    ],
)
def test_another_format_warns_of_double_rounding(released, out, name, settings):
    result = quantize(released(name), out, **settings)
    assert len(rounded_twice(result)) == 1 and not result.carried_matrices
    before, after = plain_tensors(released(name)), plain_tensors(out)
    assert all(0 < relative_error(after[key], x) < 0.15 for key, x in before.items() if ".experts." in key)


def test_far_exponents_are_rounded_and_counted(copy, out):
    source = copy("deepseek_v4")
    with editing(source) as tensors:
        tensors[f"{V4_EXPERT}.scale"].view(torch.uint8)[5, :3] -= 30
    result = quantize(source, out, format="nvfp4a16")
    assert rounded_twice(result)[0].startswith("Double rounding: 3 MXFP4 blocks")
    changed = plain_tensors(source)[f"{V4_EXPERT}.weight"] != plain_tensors(out)[f"{V4_EXPERT}.weight"]
    assert changed[5, :96].any() and changed.sum() == changed[5, :96].sum()


def test_w4a4_from_mxfp4_measures_only_the_inputs(released, data, out):
    source = released("deepseek_v4")
    result = quantize(source, out, format="nvfp4", rest="fp8", **data)
    assert torch.equal(plain_tensors(out)[f"{V4_EXPERT}.weight"], plain_tensors(source)[f"{V4_EXPERT}.weight"])
    assert tensors_of(out)[f"{V4_EXPERT}.input_scale"] > 0
    assert any("only measures activations" in warning for warning in result.warnings)
    assert check(out, engine=["vllm", "sglang"], sample=0).passed


@pytest.mark.parametrize("first", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("second", ["modelopt", "compressed-tensors"])
def test_nvfp4_is_copied_into_either_layout(toy, tmp_path, out, first, second):
    quantize(toy(), source := tmp_path / "first", layout=first)
    result = quantize(source, out, format="nvfp4a16", layout=second)
    before, after = tensors_of(source), tensors_of(out)
    assert result.carried_matrices == 12 and not rounded_twice(result)
    assert all(same_bits(after[key], before[key]) for key in before.keys() & after.keys())
    assert (before.keys() == after.keys()) == (first == second)
    assert relative_error(plain_tensors(out)[f"{EXPERT}.weight"], plain_tensors(source)[f"{EXPERT}.weight"]) < 1e-6
    assert (out / "hf_quant_config.json").exists() == (second == "modelopt")


def test_unequal_global_scales_are_mended(toy, tmp_path, out):
    quantize(toy(), source := tmp_path / "first")
    with editing(source) as tensors:
        tensors[f"{EXPERT}.weight_scale_2"] *= 1.7
    result = quantize(source, out, format="nvfp4a16")
    assert rounded_twice(result)[0].startswith("Double rounding: 1 NVFP4 fused groups")
    assert not check(source, sample=0).passed and check(out, sample=0).passed
    assert relative_error(plain_tensors(out)[f"{EXPERT}.weight"], plain_tensors(source)[f"{EXPERT}.weight"]) < 0.1


def spoil(tensor, byte):
    tensor.view(-1).view(torch.uint8)[: tensor.itemsize] = byte


@pytest.mark.parametrize(
    ("name", "tensor", "byte", "flags"),
    [
        ("deepseek_v4", f"{V4_EXPERT}.scale", 0xFF, []),
        ("deepseek_v4", "layers.0.attn.wkv.scale", 0xFF, ["--rest", "fp8"]),
        ("deepseek_v4", "layers.0.attn.wkv.scale", 0xFF, []),
        ("glm_5", f"{EXPERT}.weight", 0x7F, []),
        ("glm_5", f"{EXPERT}.weight_scale_inv", 0xFF, []),
        ("glm_5", "model.layers.0.self_attn.o_proj.weight", 0xFF, ["--rest", "fp8"]),
        ("kimi_k25", f"language_model.{EXPERT}.weight_scale", 0xFF, ["--format", "int4"]),
    ],
)
def test_nan_in_a_quantized_source(copy, refused, name, tensor, byte, flags):
    with editing(source := copy(name)) as tensors:
        spoil(tensors[tensor], byte)
    message = refused(source, "--format", "nvfp4a16", *flags)
    assert tensor.rpartition(".")[0] in message and "NaN" in message
    assert not check(source, sample=0).passed


@pytest.mark.parametrize("damage", ["missing", "transposed"])
def test_an_fp8_scale_that_does_not_fit(copy, refused, damage):
    with editing(source := copy("glm_5", intermediate_size=384, hidden_size=256)) as tensors:
        scales = tensors.pop(name := "model.layers.0.mlp.up_proj.weight_scale_inv")
        tensors |= {name: scales.T} if damage == "transposed" else {}
    assert "model.layers.0.mlp.up_proj is not a whole" in refused(source)


def test_a_bf16_copy_that_kept_a_nested_4_bit_config(released, tmp_path, out):
    dequantize(released("kimi_k25"), source := tmp_path / "plain")
    with editing_json(source / "config.json") as config:
        config["text_config"] = json_of(released("kimi_k25") / "config.json")["text_config"]
    assert any("none of its tensors is quantized" in warning for warning in quantize(source, out).warnings)
    assert "quantization_config" not in json_of(out / "config.json")["text_config"]
