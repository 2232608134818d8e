"""Families that are derived from transformers' own models. scripts/sweep_models.py takes every type."""

import functools
import shutil

import pytest
import torch

from mlaquant import check, dequantize, quantize
from mlaquant.layerwise.input_norms import input_norms
from mlaquant.models import family_of
from tests.helpers.shrunk import make_shrunk, model_class, shrunk_config
from tests.helpers.sweep import STEPS, Sweep
from tests.helpers.toys import editing, editing_json, json_of, same_bits, shards_of, tensors_of

SAMPLE = {
    "gpt_oss": "transposed, interleaved and biased",
    "llama4": "weighted before the expert",
    "longcat_flash": "zero experts, and two attentions",
    "mistral_large4": "shared keys and shared positions",
    "muse_spark": "a norm after each expert",
    "nemotron_h": "latent and without a gate, beside Mamba",
    "qwen4_moe": "several streams, linear attention and token ids",
}


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    return functools.cache(lambda model_type: make_shrunk(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture
def mixtral(shrunk, tmp_path):
    return shutil.copytree(shrunk("mixtral"), tmp_path / "source")


@pytest.mark.parametrize("model_type", SAMPLE)
def test_every_command_agrees_with_transformers(model_type, tmp_path):
    sweep = Sweep(tmp_path, model_type)
    for step in STEPS:
        getattr(sweep, step)()


@pytest.mark.parametrize(
    "model_type, cause",
    [("jetmoe", "common interface"), ("ernie4_5_vl_moe", "several sets of routed experts"), ("dbrx", "'layers'")],
)
def test_what_cannot_be_derived_is_refused_by_its_cause(model_type, cause, tmp_path, refused):
    shrunk_config(model_type).save_pretrained(tmp_path / "source")
    assert cause in refused(tmp_path / "source")


def test_transposed_stacks_come_back_bit_for_bit(shrunk, out, tmp_path):
    quantize(shrunk("gpt_oss"), out, exclude=["model.layers.1.mlp.experts"], allow_unloadable=True)
    dequantize(out, tmp_path / "plain")
    source, plain = tensors_of(shrunk("gpt_oss")), tensors_of(tmp_path / "plain")
    assert source.keys() == plain.keys()
    assert all(same_bits(x, plain[name]) for name, x in source.items() if "layers.1." in name)


def test_the_names_of_transformers_modules_give_the_same_output(mixtral, out, tmp_path):
    quantize(mixtral, out)
    model = model_class("mixtral").from_pretrained(mixtral, dtype=torch.bfloat16)
    (mixtral / "model.safetensors").unlink()
    model.save_pretrained(mixtral, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in tensors_of(mixtral)
    quantize(mixtral, tmp_path / "again")
    assert shards_of(out) == shards_of(tmp_path / "again")


def test_a_training_tools_names_are_mended(mixtral, out, tmp_path):
    quantize(mixtral, out)
    with editing(mixtral) as tensors, editing_json(mixtral / "config.json") as config:
        tensors |= {f"base_model.model.{name}": tensors.pop(name) for name in list(tensors)}
        config["architectures"] = ["FSDPMixtralForCausalLM"]
    quantize(mixtral, tmp_path / "again")
    assert shards_of(out) == shards_of(tmp_path / "again")
    assert json_of(tmp_path / "again/config.json")["architectures"] == ["MixtralForCausalLM"]


@pytest.mark.parametrize(
    "model_type, reader, expected",
    [
        ("mixtral", "mlp.experts", ("model.layers.1.post_attention_layernorm", 0)),
        ("gemma4", "experts", ("model.layers.1.pre_feedforward_layernorm_2", 0)),
        ("qwen3_next", "mlp.shared_expert.up_proj", ("model.layers.1.post_attention_layernorm", 1)),
        ("flex_olmo", "mlp.experts", None),  # its norms come after the blocks
    ],
)
def test_the_norm_before_a_matrix_is_found(model_type, reader, expected):
    family = family_of(shrunk_config(model_type).to_diff_dict(), "config.json")
    assert input_norms(family).get(f"model.layers.1.{reader}") == expected


def test_the_search_weighs_columns_as_for_a_built_in_family(toy, out, tmp_path):
    """Mellum has the tensors of Qwen3-MoE."""
    with editing_json(shutil.copytree(toy("qwen3_moe"), tmp_path / "source") / "config.json") as config:
        config |= {"model_type": "mellum", "rope_parameters": None}
    quantize(toy("qwen3_moe"), out, scope="all")
    quantize(tmp_path / "source", tmp_path / "derived", scope="all")
    assert shards_of(out) == shards_of(tmp_path / "derived")


@pytest.mark.parametrize("lost", ["block_sparse_moe.experts.1.w3", "block_sparse_moe.gate", "input_layernorm"])
def test_a_missing_tensor_is_named_as_on_disk(mixtral, refused, lost):
    with editing(mixtral) as tensors:
        del tensors[name := f"model.layers.2.{lost}.weight"]
    assert name in refused(mixtral)
    assert name in [finding.subject for finding in check(mixtral, sample=0).findings if finding.severity == "error"]


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"num_hidden_layers": 3}, "beyond the config's 3 layers"),
        ({"num_hidden_layers": 10**9}, "past the limit"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 64}, "the config says [64, 128]"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(mixtral, refused, keys, cause):
    with editing_json(mixtral / "config.json") as config:
        config |= keys
    assert cause in refused(mixtral)


@pytest.mark.parametrize("model_type", ["nemotron_h", "mixtral"])
def test_a_model_calibrates_on_its_own_text_with_a_cache_in_fp8(shrunk, out, model_type):
    quantize(shrunk(model_type), out, calibration="self", samples=2, seq_len=16, kv_cache="fp8", device="cpu")
    attention = {"nemotron_h": "backbone.layers.2.mixer", "mixtral": "model.layers.2.self_attn"}[model_type]
    assert tensors_of(out)[f"{attention}.k_proj.k_scale"] > 0 and check(out, sample=0).passed
    assert json_of(out / "mlaquant.json")["calibration"]["self_text"] == "sampled"
