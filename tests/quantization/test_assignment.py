"""Several formats in one checkpoint: the steps and the quantization config follow from `layer_format`."""

import re
import shlex

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig

from mlaquant import (
    InputError,
    Recipe,
    check,
    dequantize,
    generate,
    load_recipe,
    merge,
    plan,
    quantize,
    split,
    validate,
)
from tests.helpers.toys import editing_json, json_of, same_bits, shards_of, tensors_of

MIX = {
    "model.layers.2.mlp.experts": "int4-g64",
    "model.layers.3.mlp.experts": "fp8",
    "model.layers.0.mlp.gate_up_proj": "int4-g128",
    "*.shared_experts": "nvfp4a16",
    "model.layers.1.mlp.shared_experts.down_proj": "bf16",
    "model.layers.1.self_attn.fused_qkv_a_proj": "int4-g32",
    "*.o_proj": "fp8",
}


@pytest.fixture(scope="module")
def deep(toy):
    return toy(num_hidden_layers=4)


@pytest.fixture(scope="module")
def mixed(deep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix") / "out"
    return folder, quantize(deep, folder, layer_format=MIX, method="rtn")


@pytest.mark.parametrize("rest", [None, "fp8"])
def test_precision_can_vary_by_layer(toy, tmp_path, out, rest):
    source = toy(num_hidden_layers=3)
    settings = {"layout": "compressed-tensors", "rest": rest, "method": "rtn"}
    quantize(source, tmp_path / "nvfp4", **settings)
    quantize(source, tmp_path / "int4", format="int4", **settings)
    assert quantize(source, out, layer_format={"*.2.mlp.experts": "int4"}, **settings).passed

    nvfp4, int4 = tensors_of(tmp_path / "nvfp4"), tensors_of(tmp_path / "int4")
    for name, tensor in tensors_of(out).items():
        assert same_bits(tensor, (int4 if ".layers.2." in name else nvfp4)[name]), name


@pytest.mark.parametrize("method", ["gptq", "guided"])
def test_calibration_solves_each_layer_in_its_own_scheme(toy, out, data, method):
    mix = {"model.layers.2.mlp.experts": "int4-g64", "*.2.*.o_proj": "int4-g128", "*.2.*.q_b_proj": "nvfp4a16"}
    assert quantize(toy(num_hidden_layers=3), out, format="int4", layer_format=mix, method=method, **data).passed
    modules = "1.mlp.experts.0.up_proj", "2.mlp.experts.0.up_proj", "2.self_attn.o_proj", "2.self_attn.q_b_proj"
    assert [tensors_of(out)[f"model.layers.{x}.weight_scale"].shape[1] for x in modules] == [4, 2, 1, 8]


def test_each_module_has_the_format_of_the_last_glob_that_reaches_it(mixed):
    tensors = {name.removeprefix("model.layers."): x for name, x in tensors_of(mixed[0]).items()}
    scales = {
        "1.mlp.experts.3.down_proj": (128, 8),
        "2.mlp.experts.3.down_proj": (128, 2),
        "3.mlp.experts.3.down_proj": (1, 1),
        "0.mlp.up_proj": (256, 1),
        "1.mlp.shared_experts.up_proj": (128, 8),
        "1.self_attn.kv_a_proj_with_mqa": (144, 4),
        "2.self_attn.o_proj": (1, 1),
    }
    assert {module: tensors[f"{module}.weight_scale"].shape for module in scales} == scales
    for module in ("0.mlp.down_proj", "1.mlp.shared_experts.down_proj", "2.self_attn.q_a_proj"):
        assert tensors[f"{module}.weight"].dtype == torch.bfloat16


def test_the_config_of_a_mix_is_one_that_both_servers_take(mixed):
    folder, result = mixed
    config = json_of(folder / "config.json")["quantization_config"]
    QuantizationConfig.model_validate(config)
    *named, last = config["config_groups"].values()
    assert config["format"] == "pack-quantized"
    assert (last["targets"], last["format"]) == (["Linear"], "float-quantized")
    assert not any("Linear" in group["targets"] for group in named)
    assert "model.layers.9999.mlp.shared_experts.down_proj" in config["ignore"]
    assert result.engines["vllm"].loads and result.engines["sglang"].loads
    assert check(folder, engine=["vllm", "sglang"], thorough=True).passed


def test_a_mix_is_measured_as_its_decoded_copy_is(deep, out, tmp_path, text):
    quantize(deep, out, layer_format={name: x for name, x in MIX.items() if x != "fp8"})
    dequantize(out, tmp_path / "plain")
    packed, plain = (validate(x, deep, text=text, samples=2, seq_len=48).kl for x in (out, tmp_path / "plain"))
    assert packed == pytest.approx(plain, rel=0.1)


def test_plan_foresees_a_mix(deep, mixed):
    planned, (_, done) = plan(deep, layer_format=MIX, method="rtn"), mixed
    assert (planned.recipe, planned.quantized_matrices) == (done.recipe, done.quantized_matrices)
    assert planned.output_bytes == pytest.approx(done.output_bytes, rel=0.01)
    by_one_expert = plan(deep, layer_format={"model.layers.2.mlp.experts.3.up_proj": "bf16"})
    assert by_one_expert.quantized_matrices == 2 * 4 * 3


def test_the_cards_command_makes_the_mix_again(deep, mixed, out, run):
    [line] = [x for x in (mixed[0] / "README.md").read_text().splitlines() if x.startswith("mlaquant quantize")]
    run("quantize", deep, out, *shlex.split(line)[4:])
    assert shards_of(out) == shards_of(mixed[0])
    assert quantize(deep, out, layer_format=MIX, method="rtn").nothing_to_do
    with pytest.raises(InputError, match="another layer_format"):
        quantize(deep, out, layer_format=dict(reversed(MIX.items())), method="rtn")


def test_a_recipe_and_the_flags_say_the_same(tmp_path):
    (tmp_path / "r.yaml").write_text("layer_format:\n  '*.o_proj': INT4\n  lm_head: fp8\n")
    recipe = load_recipe(tmp_path / "r.yaml")
    assert recipe == Recipe(layer_format=["*.o_proj=int4-g32", "lm_head=fp8"])
    assert recipe.scheme.layout == "compressed-tensors"
    assert Recipe(layer_format="*.o_proj=bf16").scheme.layout == "modelopt"


@pytest.mark.parametrize(
    "flags, words",
    [
        (["int4"], "gives each glob a format"),
        (["*.o_proj=int9"], "'int9' names no format"),
        (["model.layers.7=fp8"], "--layer-format 'model.layers.7' matches no module"),
        (["*.mlp.gate=fp8"], "routers are never quantized"),
        (["*.q_b_proj=fp8"], "192 outputs, which blocks of 128 do not divide. Give it another --layer-format"),
        (["*=bf16"], "narrow --layer-format"),
        (["*.o_proj=int4", "--layout", "modelopt"], "The modelopt layout does not hold int4-g32"),
        (["*.o_proj=nvfp4", "--calibration", "none"], "needs calibration data"),
    ],
)
def test_a_bad_entry_is_refused(toy, refused, flags, words):
    assert words in refused(toy(), "--layer-format", *flags)


def test_the_summary_the_card_and_the_reports_show_the_mix(deep, mixed, out, run, text, tmp_path):
    rows = [(x.label, x.layers) for x in mixed[1].mix if x.part in ("mlp.experts", "mlp.shared_experts.down_proj")]
    assert rows == [("nvfp4a16", "1"), ("int4-g64", "2"), ("fp8", "3"), ("bf16", "1"), ("nvfp4a16", "2-3")]
    assert "mlp.down_proj" not in [x.part for x in mixed[1].mix]

    page, summary = tmp_path / "r.html", tmp_path / "s.md"
    flags = ["--eval-text", text, "--eval-samples", 1, "--eval-seq-len", 16, "--report", page, "--summary", summary]
    printed = run("quantize", deep, out, "--recipe", mixed[0] / "mlaquant.json", *flags).err
    assert shards_of(out) == shards_of(mixed[0])
    assert re.search(r"self_attn.o_proj +fp8 +0-3\n", printed) and f"--recipe {out}/mlaquant.json" in printed
    for file in (out / "README.md", summary):
        assert "| `self_attn.o_proj` | `fp8` | `0-3` |" in file.read_text()
    assert "<td>self_attn.o_proj</td><td>fp8</td><td>0-3</td>" in page.read_text()


def test_the_card_leaves_a_long_mix_to_the_manifest(deep, out):
    mix = {f"model.layers.{layer}.self_attn.{x}_proj": "int8" for layer in range(4) for x in ("o", "q_a", "q_b")}
    quantize(deep, out, layer_format=mix, method="rtn")
    card = (out / "README.md").read_text()
    assert "--recipe mlaquant.json" in card and "--layer-format" not in card
    with editing_json(out / "mlaquant.json") as record:
        record["recipe"]["push"] = "org/name"
    with pytest.raises(InputError, match="Unknown key 'push'"):
        load_recipe(out / "mlaquant.json")


def test_a_mix_is_split_and_decoded(deep, out, tmp_path):
    mix = {"*.1.mlp.experts": "int8-g64", "*.2.mlp.experts": "int3-g32", "*.o_proj": "int4-g64"}
    quantize(deep, out, layer_format=mix, method="rtn")
    split(out, parts := tmp_path / "parts", ranks=2)
    assert check(parts).passed
    merge(parts, tmp_path / "merged")
    whole, merged = tensors_of(out), tensors_of(tmp_path / "merged")
    assert all(same_bits(x, merged[name]) for name, x in whole.items())
    dequantize(out, plain := tmp_path / "plain")
    packed, decoded = (generate(x, prompt="river", max_tokens=3).token_ids for x in (out, plain))
    assert packed == decoded
