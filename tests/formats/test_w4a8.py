"""W4A8: INT4's tensors, a config that rounds each token's inputs to FP8, and the engines' limits on it."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from mlaquant import check, plan, quantize, split, validate
from mlaquant.checkpoint.split_reader import open_model
from mlaquant.layerwise.activation_quantizer import ActivationQuantizer
from tests.helpers.layerwise import streamed_logits
from tests.helpers.runtime_toys import followed, random_prompts, session_of
from tests.helpers.toys import json_of, same_bits, tensors_of

EXPERT = "model.layers.1.mlp.experts.2.down_proj"


@pytest.fixture(scope="module")
def wide(toy):
    return toy(hidden_size=256, moe_intermediate_size=256)


@pytest.fixture(scope="module")
def made(wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("w4a8")
    quantize(wide, folder / "int4", format="int4", group_size=128)
    quantize(wide, folder / "w4a8", format="w4a8")
    return folder / "w4a8", folder / "int4"


def test_its_tensors_are_those_of_int4_which_it_takes_over(made, out):
    ours, int4 = map(tensors_of, made)
    assert ours.keys() == int4.keys() and all(same_bits(x, int4[name]) for name, x in ours.items())
    result = quantize(made[1], out, format="w4a8")
    assert result.carried_matrices == result.quantized_matrices == 12


def test_inputs_are_rounded_as_compressed_tensors_reads_the_config(made, wide, text):
    config = QuantizationConfig.model_validate(json_of(made[0] / "config.json")["quantization_config"])
    args = config.config_groups["group_0"].input_activations
    inputs = torch.randn(1, 5, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 3, 5)[:, None]
    expected = fake_quantize(inputs, *compute_dynamic_scales_and_zp(inputs, args, torch.nn.Linear(1, 1)), args)
    rounded = ActivationQuantizer(open_model(made[0]))(EXPERT, inputs)
    assert not torch.equal(rounded, inputs)
    torch.testing.assert_close(rounded, expected, rtol=1e-5, atol=0)

    ours, int4 = (validate(x, wide, text=text, samples=2, seq_len=32) for x in made)
    assert (ours.simulated, int4.simulated) == (["activations"], []) and ours.kl != int4.kl


def test_guided_solves_it_as_int4(made, wide, data, tmp_path):
    quantize(wide, tmp_path / "w4a8", format="w4a8", method="guided", **data)
    quantize(wide, tmp_path / "int4", format="int4", group_size=128, method="guided", **data)
    folders = tmp_path / "w4a8", tmp_path / "int4", made[0]
    ours, int4, searched = (tensors_of(x)[f"{EXPERT}.weight_packed"] for x in folders)
    assert same_bits(ours, int4) and not same_bits(ours, searched)


def test_the_runtime_rounds_the_inputs_too(made):
    (tokens,) = random_prompts(16)
    expected = streamed_logits(made[0], torch.tensor([tokens]))[0, :-1]
    ours, int4 = (followed(session_of(x), [tokens[:1]], [tokens[1:]]) for x in made)
    assert (ours - expected).norm(dim=1).median() < 0.1 * (int4 - expected).norm(dim=1).median()


def test_a_split_stays_w4a8(made, out):
    assert split(made[0], out, ranks=2).engines["vllm"].loads
    found = check(out)
    assert found.passed and any("W4A8" in note for note in found.verdicts["sglang"].notes)


def test_check_tells_it_from_int4_by_the_config(made):
    ours, int4 = (check(x, tp=2).verdicts for x in made)
    assert int4["vllm"].loads and "divisible by 256, not 256 and 128" in ours["vllm"].problems[0]
    assert ours["sglang"].loads and "W4A8" in ours["ktransformers"].problems[0]


@pytest.mark.parametrize(
    "settings, loading",
    [
        ({}, ["vllm", "sglang"]),
        ({"scope": "all"}, ["vllm"]),
        ({"tp": 2, "ep": 2}, ["vllm", "sglang"]),
        ({"tp": 2, "eplb": True}, ["sglang"]),
    ],
    ids=str,
)
def test_verdicts(wide, settings, loading):
    assert [name for name, x in plan(wide, format="w4a8", **settings).engines.items() if x.loads] == loading
