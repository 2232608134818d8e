"""Other tools' checkpoints are measured as they would run, or refused by their cause, and `check` passes them."""

import functools
import json
import shutil

import pytest
import torch

from mlaquant import InputError, check, dequantize, plan, quantize, validate
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.formats.activations import Rule
from mlaquant.formats.quant_config import declare
from mlaquant.layerwise.activation_quantizer import ActivationQuantizer
from tests.helpers.oracles import relative_error, sequences_of, token_kl, whole_model
from tests.helpers.other_tools import by_compressed_tensors, by_modelopt
from tests.helpers.runtime_toys import followed, session_of
from tests.helpers.toys import editing, editing_json, json_of, tensors_of

quantization = pytest.importorskip("compressed_tensors.quantization")

SIDE, SMALL = "hf_quant_config.json", {"samples": 2, "seq_len": 64}
L0, EXPERT = "model.layers.0.", "model.layers.1.mlp.experts.1."
VALUES = torch.randn(40, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 2, 40)[:, None]


def scheme(preset, *targets):
    return quantization.preset_name_to_scheme(preset, list(targets) or ["Linear"])


@pytest.fixture(scope="module")
def made(toy, tmp_path_factory):
    """A function from a preset's name to a folder, and a model that rounds as the library does."""

    @functools.cache
    def get(name):
        folder = tmp_path_factory.mktemp("other") / "model"
        if name.endswith("_CFG"):
            recipe = getattr(pytest.importorskip("modelopt.torch.quantization"), name)
            return folder, by_modelopt(toy(), folder, recipe)
        if name == "by layer":
            groups = {x: scheme(x, rf"re:.*layers\.{i}.*(_proj|mqa)$") for i, x in enumerate(["NVFP4A16", "NVFP4"])}
            return folder, by_compressed_tensors(toy(), folder, groups)
        return folder, by_compressed_tensors(toy(), folder, {"group_0": scheme(name.split()[0])}, " " not in name)

    return get


@pytest.fixture(scope="module")
def w4a4(toy, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("w4a4") / "model"
    quantize(toy(), folder, format="nvfp4", scope="all", kv_cache="fp8", method="rtn", **data)
    (folder / "mlaquant.json").unlink()
    return folder


def rounding_of(folder):
    return ActivationQuantizer(open_checkpoint(locate(folder)))


def edited(source, folder, change):
    with editing_json(shutil.copytree(source, folder) / "config.json") as config:
        change(config["quantization_config"])
    return folder


@pytest.mark.parametrize(
    "name", ["NVFP4", "MXFP4", "MXFP4XFP8", "MXFP8", "FP8", "FP8_BLOCK", "FP8_DYNAMIC", "by layer"]
)
def test_the_kl_is_that_of_compressed_tensors_own_model(toy, made, text, name):
    folder, model = made(name)
    ids = sequences_of(toy(), text, **SMALL)
    result = validate(folder, toy(), text=text, device="cpu", **SMALL)
    assert result.kl == pytest.approx(float(token_kl(whole_model(toy())(ids).logits, model(ids).logits).mean()), 0.02)
    assert result.simulated == ["activations"] and check(folder, sample=0).passed


def test_the_runtime_rounds_the_inputs_of_mxfp4(made):
    folder, model = made("MXFP4")
    ids = torch.arange(40, 52)[None]
    got = followed(session_of(folder), ids[:, :8].tolist(), ids[:, 8:].tolist())
    assert relative_error(got, model(ids).logits[0, 7:-1]) < 1e-3


@pytest.mark.parametrize("name", ["FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG"])
def test_a_linear_computes_what_modelopts_own_does(made, name):
    folder, model = made(name)
    checkpoint, module = open_checkpoint(locate(folder)), f"{L0}mlp.down_proj"
    weight = TensorIO(torch.device("cpu")).values(checkpoint.weights[f"{module}.weight"])
    got = ActivationQuantizer(checkpoint)(module, VALUES) @ weight.T
    assert relative_error(got, model.get_submodule(module)(VALUES[None])[0]) < 1e-3
    assert check(folder, sample=0).passed


def test_modelopts_mxfp4_is_measured_but_no_server_is_said_to_load_it(made):
    folder, _ = made("MXFP4_DEFAULT_CFG")
    result = check(folder, sample=0)
    assert result.passed and not any(verdict.loads for verdict in result.verdicts.values())
    assert rounding_of(folder).rule(f"{EXPERT}up_proj") == Rule("mxfp4", group=32)


def test_dynamic_rules_against_float64():
    exact = VALUES.double()
    steps = exact.abs().amax(1, keepdim=True) / 127
    assert relative_error(Rule("int8")(VALUES), (exact / steps).round() * steps) < 1e-4
    blocks = exact.view(40, -1, 32)
    steps = 2 ** (blocks.abs().amax(2, keepdim=True) / 448).log2().ceil()
    expected = (blocks / steps).to(torch.float8_e4m3fn).double() * steps
    assert torch.equal(Rule("mxfp8", group=32)(VALUES).double(), expected.flatten(1))
    for kind in ("fp8", "mxfp8", "mxfp4", "int8"):
        assert not Rule(kind, group=32)(torch.zeros(2, 64)).any()


@pytest.mark.parametrize(
    "keys, rule",
    [
        ({}, Rule("fp8")),
        ({"weight_block_size": [128, 128]}, Rule("fp8", group=128)),
        ({"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}, Rule("mxfp8", group=128)),
    ],
)
def test_the_inputs_of_an_fp8_release(keys, rule):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"} | keys
    assert declare({"quantization_config": config}, {}).default.inputs == rule


def test_mxfp8_as_minimax_releases_it_decodes_as_in_modelopt(source, out, tmp_path):
    theirs = pytest.importorskip("modelopt.torch.quantization.qtensor").MXFP8QTensor
    with editing(source) as tensors, editing_json(source / "config.json") as config:
        expected = {}
        for name in [name for name in tensors if "_proj" in name]:
            packed, scales = theirs.quantize(tensors[name])
            tensors[name], tensors[f"{name}_scale_inv"] = packed._quantized_data, scales
            expected[name] = packed.dequantize(scale=scales)
        config["quantization_config"] = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    dequantize(source, out)
    assert all(torch.equal(x, expected[name]) for name, x in tensors_of(out).items() if "_proj" in name)
    assert check(source, sample=0).passed and plan(source / "config.json").source_bytes < 0.7 * plan(out).source_bytes
    assert quantize(source, tmp_path / "nvfp4", method="rtn").check.passed


@pytest.mark.parametrize(
    "name, cause",
    [
        ("W8A8", "INT8 per channel"),
        ("W4A16 uncompressed", "'dense'"),
        ("INT4_BLOCKWISE_WEIGHT_ONLY_CFG", "W4A16_AWQ"),
        ("NVFP4_MLP_WEIGHT_ONLY_CFG", "NVFP4 weights in groups of 32"),
    ],
)
def test_weights_that_are_not_read_are_refused_by_name_and_pass_check(toy, made, out, name, cause):
    folder, _ = made(name)
    for command, other in ((validate, toy()), (dequantize, out), (quantize, out)):
        with pytest.raises(InputError, match=cause):
            command(folder, other)
    result = check(folder, sample=0)
    assert result.passed and any(x.rule == "format-unknown" and cause in x.detail for x in result.findings)
    assert result.verdicts["vllm"].loads is None and not check(folder, sample=0, engine=["vllm"]).passed


def group(**changes):
    return lambda config: config["config_groups"]["group_0"].update(changes)


def keys(**changes):
    return lambda config: config.update(changes)


def transform(*places):
    steps = [{"targets": ["Linear"], "location": place} for place in places]
    return keys(transform_config={"config_groups": {"R1": {"type": "hadamard", "apply": steps}}})


INT8 = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}


@pytest.mark.parametrize(
    "change, cause, sound",
    [
        (group(input_activations=INT8 | {"num_bits": 4}), "input activations of Linear in INT4 per token", True),
        (group(input_activations=INT8 | {"symmetric": False}), "asymmetric", True),
        (group(output_activations=INT8), "output activations", True),
        (keys(kv_cache_scheme=INT8), "KV cache in INT8", True),
        (keys(kv_cache_scheme=FP8 | {"strategy": "attn_head"}), "KV cache in FP8 per attn_head", True),
        (transform("input", "weight_input"), "transform_config", True),
        (keys(sparsity_config={"format": "sparse-24-bitmask"}), "sparse weights", True),
        (group(input_activations=FP8), r"lacks model\.layers.*input_scale", False),
        (lambda x: x["config_groups"]["group_0"]["weights"].update(actorder="group"), "actorder", False),
        (lambda x: x["config_groups"]["group_0"]["weights"].update(group_size=32), "declares it INT4 in .* 32", False),
        (keys(ignore=["lm_head"]), "kv_b_proj is unquantized, but", False),
        (dict.clear, "declares it unquantized", False),
    ],
)
def test_what_is_not_simulated_is_refused_by_name(toy, made, tmp_path, change, cause, sound):
    folder = edited(made("W4A16")[0], tmp_path / "x", change)
    with pytest.raises(InputError, match=cause):
        rounding_of(folder)
    assert check(folder, sample=0).passed == sound


def test_what_changes_no_answer_is_read(made, tmp_path):
    source, _ = made("W4A16")
    for number, change in enumerate([transform("weight_input", "weight_output"), keys(sparsity_config={})]):
        assert not rounding_of(edited(source, tmp_path / str(number), change)).simulated
    with editing_json(edited(source, tmp_path / "old", group(input_activations=INT8)) / "config.json") as config:
        config["compression_config"] = config.pop("quantization_config")
    assert rounding_of(tmp_path / "old").rule(f"{L0}mlp.up_proj") == Rule("int8")
    assert check(tmp_path / "old", sample=0).passed
    dequantize(tmp_path / "old", tmp_path / "plain")
    assert "compression_config" not in json_of(tmp_path / "plain" / "config.json")


def test_weights_that_tell_their_own_format_are_decoded_under_any_config(toy, made, tmp_path):
    folder = edited(made("FP8")[0], tmp_path / "x", keys(quant_method="quark"))
    with pytest.raises(InputError, match="'quark'"):
        validate(folder, toy())
    assert dequantize(folder, tmp_path / "plain").decoded_matrices == 26


def test_an_unquantized_copy_that_kept_a_config_is_a_source_and_a_reference(source, toy, out):
    with editing_json(source / "config.json") as config:
        config["quantization_config"] = {"quant_method": "awq"}
    quantize(source, out, method="rtn")
    assert validate(out, source, **SMALL).kl > 0
    with pytest.raises(InputError, match="'quantization_config' is stale"):
        validate(source, toy())


@pytest.mark.parametrize(
    "part, cause", [("mlp.up_proj.pre_quant_scale", "AWQ or SmoothQuant"), ("self_attn.k_proj.k_bias", "offsets")]
)
def test_tensors_that_no_config_announces_are_refused_by_name(w4a4, tmp_path, part, cause):
    with editing(shutil.copytree(w4a4, tmp_path / "x")) as tensors:
        tensors[L0 + part] = torch.ones(128)
    with pytest.raises(InputError, match=cause):
        rounding_of(tmp_path / "x")


def test_the_side_file_alone_gives_the_same_figures(toy, w4a4, tmp_path):
    both, side = (validate(x, toy(), **SMALL) for x in (w4a4, edited(w4a4, tmp_path / "x", dict.clear)))
    assert side.kl == both.kl and side.simulated == ["activations", "kv_cache"]


def test_config_json_overrules_the_side_file_and_that_is_said(w4a4, tmp_path):
    rounding = rounding_of(edited(w4a4, tmp_path / "x", keys(kv_cache_scheme=None, kv_cache_quant_algo=None)))
    assert rounding.simulated == ["activations"] and SIDE in rounding.caveats[0]


def test_a_mixed_config_may_leave_its_layers_to_the_side_file(toy, out, data, tmp_path):
    quantize(toy(), out, rest="fp8", layout="modelopt", method="rtn", **data)
    (out / "mlaquant.json").unlink()
    folder = edited(out, tmp_path / "x", lambda x: x.pop("quantized_layers"))
    assert check(folder, sample=0).passed
    assert rounding_of(folder).rule(f"{L0}mlp.up_proj") == rounding_of(out).rule(f"{L0}mlp.up_proj") != None  # noqa: E711


def test_check_keeps_the_config_that_fits_the_tensors(made, w4a4, tmp_path):
    def advice(folder):
        return {x.fix for x in check(folder, sample=0).findings if x.rule == "modelopt-configs"}

    stale = edited(w4a4, tmp_path / "stale", keys(quant_method="fp8", activation_scheme="dynamic"))
    [fix] = advice(stale)
    assert fix.startswith(f"keep {SIDE}")
    with pytest.raises(InputError, match=r"NVFP4, but .* declares it FP8"):
        rounding_of(stale)
    shutil.copy(w4a4 / SIDE, shutil.copytree(made("W4A16")[0], tmp_path / "stray"))
    assert advice(tmp_path / "stray") == {f"config.json fits the tensors: delete {SIDE}"}

    folder = edited(w4a4, tmp_path / "cache", keys(kv_cache_scheme="NVFP4", kv_cache_quant_algo=None))
    (folder / SIDE).write_text(json.dumps(json_of(folder / SIDE)).replace('"FP8"', '"NVFP4"'))
    assert not advice(folder)


@pytest.mark.parametrize("name", ["ours", "NVFP4", "FP8"])
def test_check_finds_inverted_input_scales(made, w4a4, tmp_path, name):
    source = w4a4 if name == "ours" else made(name)[0]
    assert check(source, sample=0).passed
    with editing(shutil.copytree(source, tmp_path / "x")) as tensors:
        inverted = {n: 1 / x for n, x in tensors.items() if ".input_" in n and n.endswith("_scale")}
        tensors |= inverted
    [error] = [x for x in check(tmp_path / "x", sample=0).findings if x.severity == "error"]
    assert error.rule == "scale-range" and "inverted" in error.fix
    assert error.count == len(inverted) if name != "FP8" else error.count >= sum("up_proj" in x for x in inverted)


def test_an_input_scale_of_one_or_a_massive_activation_is_sound(w4a4, tmp_path):
    with editing(shutil.copytree(w4a4, tmp_path / "x")) as tensors:
        tensors |= {name: torch.ones(()) for name in tensors if name.endswith(".input_scale")}
        tensors[f"{L0}mlp.down_proj.input_scale"] = torch.tensor(60_000 / 2688)
    assert check(tmp_path / "x", sample=0).passed
