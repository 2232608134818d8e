"""`check` on our own outputs, on what is no checkpoint, and at scale. test_check_rules.py has the rules."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest
import torch

from mlaquant import check, plan, quantize
from mlaquant.config.recipe_file import recipe_names
from mlaquant.engines.check import values
from mlaquant.engines.findings import RULES
from tests.helpers.toys import FAMILIES, add_mtp_layer, editing, editing_json, json_of


def assert_as_promised(source, out, **settings):
    """It passes, and each engine is stopped exactly if the plan said so."""
    promised = plan(source, method="rtn", **settings).engines
    quantize(source, out, method="rtn", **settings)
    result = check(out, sample=0)
    assert result.passed and not result.not_checked, result.findings
    assert result.engines == {engine: x.loads is not False for engine, x in promised.items()}, result.findings
    assert [x.command for x in result.verdicts.values()] == [x.command for x in promised.values()]
    assert not {x.rule for x in result.findings} & {"tensor-unexpected", "kv-scale", "input-scale", "modelopt-configs"}


@pytest.fixture
def drafted(toy, tmp_path):
    return add_mtp_layer(shutil.copytree(toy(), tmp_path / "drafted"))


@pytest.mark.parametrize("recipe", recipe_names())
def test_every_named_recipe_passes(drafted, out, recipe):
    assert_as_promised(drafted, out, recipe=recipe)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_before_and_after(toy, tmp_path, family):
    loading = check(toy(family), engine=["vllm", "sglang", "transformers"]).engines
    assert loading == {"vllm": True, "sglang": True, "transformers": family != "kimi_k2"}  # which needs renaming
    assert_as_promised(toy(family), tmp_path / "a", scope="all")
    assert_as_promised(toy(family), tmp_path / "b", format="int4", scope="mlp")


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize(
    "settings",
    [
        {"format": "nvfp4", "scope": "all", "kv_cache": "fp8", "quantize_mtp": True, "include": ["lm_head"]},
        {"format": "nvfp4", "rest": "fp8", "kv_cache": "fp8"},
        {"scope": "mlp", "rest": "fp8", "quantize_mtp": True},
    ],
    ids=str,
)
def test_calibrated_and_mixed_outputs_pass(drafted, out, data, layout, settings):
    assert_as_promised(drafted, out, layout=layout, **settings, **data | {"samples": 1})


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_the_kv_scales_of_grouped_attention_are_found(toy, out, data, layout):
    assert_as_promised(toy("qwen3_moe"), out, layout=layout, kv_cache="fp8", **data | {"samples": 1})


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_output_has_no_warning(toy, out, family):
    quantize(toy(family), out, method="rtn")
    assert not check(out, sample=0).findings and not check(out, engine="vllm", sample=0).findings


def test_tp_must_fit_the_kv_heads(toy, tmp_path):
    with editing_json(shutil.copytree(toy("qwen3_moe"), tmp_path / "x") / "config.json") as config:
        config |= {"num_attention_heads": 12, "num_key_value_heads": 3}
    assert "num_key_value_heads" in [x.subject for x in check(tmp_path / "x", tp=2).findings]


def test_stacked_experts_of_another_shape_are_one_finding(toy, tmp_path):
    with editing(folder := shutil.copytree(toy("granitemoe"), tmp_path / "x")) as tensors:
        name = "model.layers.1.block_sparse_moe.input_linear.weight"
        tensors[name] = tensors[name][:3]
    assert [(x.rule, x.subject) for x in check(folder, engine="vllm").findings] == [("tensor-shape", name)]


def test_what_is_no_checkpoint_is_bad_input(toy, run, tmp_path):
    assert "neither a folder nor a Hub id" in run("check", tmp_path / "nowhere", code=2).json["error"]
    assert "not a checkpoint folder" in run("check", tmp_path, code=2).json["error"]
    shutil.copy(toy() / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"pickle")
    assert "never opened" in run("check", tmp_path, code=2).json["error"]


def test_a_name_cannot_steer_the_terminal(source, run):
    with editing(source) as tensors:
        tensors["\x1b[2J.weight"] = torch.ones(1)
    assert "\\x1b[2J" in run("check", source).err


def test_a_sample_says_what_it_left_out_and_thorough_reads_it(source, monkeypatch):
    monkeypatch.setattr(values, "FOLDER_BYTES", 2**18)
    with editing(source) as tensors:
        tensors["lm_head.weight"][-1, -1] = torch.nan
    quick, thorough = check(source), check(source, thorough=True)
    assert quick.passed and "--thorough" in quick.not_checked[0] and quick.bytes_read < 2**19
    assert not thorough.not_checked and thorough.findings[0].subject == "lm_head.weight"


def test_the_manual_lists_every_rule():
    manual = (Path(__file__).parents[2] / "docs/check.md").read_text()
    assert set(re.findall(r"^\| `([a-z0-9][a-z0-9.-]+)` \| [EW]\b", manual, re.MULTILINE)) == set(RULES)


def test_as_many_tensors_as_deepseek_v3_take_seconds(toy, tmp_path):
    sizes = {"num_hidden_layers": 61, "n_routed_experts": 256, "moe_intermediate_size": 1, "n_shared_experts": 0}
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json_of(toy() / "config.json") | sizes | {"quantization_config": declared}
    (tmp_path / "config.json").write_text(json.dumps(config))
    header, size = {}, 0

    def add(name, dtype, shape, width):
        nonlocal size
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [size, size := size + width]}

    for layer in range(1, 61):
        for expert in range(255 if layer == 40 else 256):
            for projection, shape in {"gate": [1, 128], "up": [1, 128], "down": [128, 1]}.items():
                add(
                    name := f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj.weight", "F8_E4M3", shape, 128
                )
                add(f"{name}_scale_inv", "F32", [1, 1], 4)
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + b"\x38" * size)

    began = time.process_time()
    result = check(tmp_path, sample=0)
    assert time.process_time() - began < 20 and result.tensors > 90_000
    [missing] = [x for x in result.findings if x.rule == "expert-missing"]
    assert (missing.subject, missing.count) == ("model.layers.40.mlp.experts.255.gate_proj.weight", 3)
