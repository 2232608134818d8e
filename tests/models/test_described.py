"""A model that is not in the table, described by a recipe. Mixtral stands for it."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mlaquant import check, dequantize, quantize, split, validate
from tests.helpers.oracles import sequences_of, token_kl
from tests.helpers.releases import judge
from tests.helpers.toys import COMMON, GQA, editing, editing_json, save_tokenizer, tensors_of

RECIPE = """
family:
  experts: block_sparse_moe.experts
  router: block_sparse_moe.gate
  projections: [w1, w3, w2]
  expert_width: intermediate_size
"""


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    torch.manual_seed(0)
    folder, config = (
        tmp_path_factory.mktemp("mixtral"),
        AutoConfig.for_model("mixtral", **COMMON, **GQA, num_local_experts=4),
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture
def recipe(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(RECIPE)
    return path


def test_an_unknown_moe_is_pointed_to_recipes(mixtral, tmp_path, refused):
    with editing_json(shutil.copytree(mixtral, tmp_path / "source") / "config.json") as config:
        config["model_type"] = "newtral"
    assert "'newtral' is not supported" in (message := refused(tmp_path / "source")) and "'family:'" in message


@pytest.mark.parametrize("calibrated", [False, True])
def test_the_output_needs_no_recipe(mixtral, recipe, out, tmp_path, text, data, calibrated):
    quantize(mixtral, out, recipe=recipe, scope="all", **data if calibrated else {})
    recipe.unlink()
    assert "model.layers.1.block_sparse_moe.experts.3.w3.weight_scale_2" in tensors_of(out)
    ids = sequences_of(mixtral, text, 2, 32)
    expected = token_kl(judge(mixtral)(ids).logits, judge(out)(ids).logits).mean()
    assert validate(out, reference=mixtral, text=text, samples=2, seq_len=32).kl == pytest.approx(
        float(expected), rel=1e-3
    )
    split(out, tmp_path / "parts", ranks=2)
    assert check(out, sample=0).passed and check(tmp_path / "parts", sample=0).passed
    dequantize(out, tmp_path / "plain")
    assert tensors_of(tmp_path / "plain").keys() == tensors_of(mixtral).keys()
    with editing(out) as tensors:
        del tensors[lost := "model.layers.0.block_sparse_moe.experts.1.w2.weight"]
    assert [x.subject for x in check(out, sample=0).findings if x.severity == "error"] == [lost]


def test_a_model_that_transformers_lacks(mixtral, recipe, out, tmp_path, run):
    source = shutil.copytree(mixtral, tmp_path / "source")
    with editing_json(source / "config.json") as config, editing(source) as tensors:
        config["model_type"] = "novel_moe"
        for key in list(tensors):
            tensors[key.replace("model.layers", "decoder.h").replace("self_attn", "attn")] = tensors.pop(key)
    recipe.write_text(f"{RECIPE}  layers: decoder.h\n  names: {{self_attn: attn}}")
    result = quantize(source, out, recipe=recipe, format="int4", scope="all")
    assert result.quantized_matrices == 32 and "decoder.h.1.attn.q_proj.weight_packed" in tensors_of(out)
    assert "'build_as'" in run("validate", out, "--reference", source, code=2).json["error"]
    recipe.write_text(f"{recipe.read_text()}\n  build_as: mixtral")
    assert 0 < quantize(source, out, recipe=recipe, overwrite=True, validate=True).validation.kl < 0.1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("experts: block", "expert: block", "Did you mean 'experts'"),
        ("[w1, w3, w2]", "[w1, w1, w2]", "gate, up and down"),
        ("block_sparse_moe.gate", "'*.gate'", "without wildcards"),
        ("block_sparse_moe.gate", "block_sparse_moe.experts", "the same name"),
        ("block_sparse_moe.experts", "moe.experts", "model.layers.0.moe.experts.0.w1.weight is missing"),
        ("[w1, w3, w2]", "[w1, w2, w3]", "experts.0.w2.weight has the shape"),
        ("intermediate_size", "width", "'width' must be a positive"),
        ("family:", "family:\n  version: 2", "Upgrade"),
    ],
)
def test_a_wrong_description(mixtral, recipe, refused, old, new, message):
    recipe.write_text(RECIPE.replace(old, new))
    assert message in refused(mixtral, "--recipe", recipe)
