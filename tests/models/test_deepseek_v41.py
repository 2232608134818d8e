"""DeepSeek V4.1 converts, checks and splits."""

import shutil

import pytest
import torch

from mlaquant import check, dequantize, merge, plan, quantize, split
from tests.helpers.deepseek_v41 import make_v41
from tests.helpers.oracles import decode_nvfp4
from tests.helpers.toys import editing, editing_json, json_of, same_bits, tensors_of

JOB = {"format": "nvfp4a16", "device": "cpu"}
TABLE = "layers.1.engram.embed"


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    source, folder = make_v41(tmp_path_factory.mktemp("v41")), tmp_path_factory.mktemp("v41-out") / "out"
    return source, folder, quantize(source, folder, rest="fp8", **JOB)


def faults_of(folder):
    found = check(folder).findings
    return [(x.rule, x.subject) for x in found if x.severity == "error" or x.rule.startswith(("tensor", "ignore"))]


def powers(scales):
    return 2 ** (scales.view(torch.uint8).double() - 127)


def test_the_experts_keep_their_values_and_all_else_its_bits(v41):
    before, after = map(tensors_of, v41[:2])
    routed = {key for key in before if key.startswith("layers.") and ".experts." in key}
    assert all(same_bits(after[key], before[key]) for key in before.keys() - routed)
    for module in {key.rpartition(".")[0] for key in routed}:
        scales = powers(before[f"{module}.scale"]).repeat_interleave(2, 1)
        got = decode_nvfp4(*(after[f"{module}.weight{x}"] for x in ("", "_scale", "_scale_2")))
        assert torch.equal(got, decode_nvfp4(before[f"{module}.weight"].view(torch.uint8), scales, 1))
    assert json_of(v41[1] / "config.json")["quantization_config"]["weight_block_size"] == [32, 32]
    assert faults_of(v41[0]) == faults_of(v41[1]) == []
    assert not [kind.example for kind in v41[2].left_alone if kind.what == "unknown tensors"]


@pytest.mark.parametrize("write", [dequantize, lambda *folders: quantize(*folders, **JOB)])
def test_blocks_of_32_are_decoded_and_the_tables_never(v41, out, write):
    write(v41[0], out)
    before, after, module = tensors_of(v41[0]), tensors_of(out), "layers.1.engram.wkv"
    scales = torch.kron(powers(before[f"{module}.scale"]), torch.ones(32, 32))
    assert torch.equal(after[f"{module}.weight"].double(), before[f"{module}.weight"].double() * scales)
    assert all(same_bits(after[f"{TABLE}.{x}"], before[f"{TABLE}.{x}"]) for x in ("weight", "scale"))
    assert faults_of(out) == []


def test_split_and_merge(v41, tmp_path):
    split(v41[1], tmp_path / "parts", ranks=2)
    assert faults_of(tmp_path / "parts") == []
    assert "layers.0.ffn.experts.3.w1.weight" not in tensors_of(tmp_path / "parts" / "rank-00")
    merge(tmp_path / "parts", tmp_path / "merged")
    whole, merged = tensors_of(v41[1]), tensors_of(tmp_path / "merged")
    assert merged.keys() == whole.keys() and all(same_bits(merged[key], whole[key]) for key in whole)


@pytest.mark.parametrize(
    "lost", [f"{TABLE}.scale", "layers.1.attn.compressor.wgate.weight", "layers.2.attn.indexer.wk.weight"]
)
def test_check_misses_none_of_its_own_parts(v41, out, lost):
    with editing(shutil.copytree(v41[1], out)) as tensors:
        del tensors[lost]
    assert faults_of(out) == [("tensor-missing", lost)]


@pytest.mark.parametrize("file", ["", "config.json"])
def test_it_comes_out_as_planned(v41, file):
    stored = sum(x.nbytes for x in tensors_of(v41[1]).values())
    planned = plan(v41[0] / file, rest="fp8", **JOB)
    assert sum(x.output_bytes for x in planned.quantized + planned.not_quantized) == pytest.approx(stored, rel=0.02)


def test_its_tables_take_no_room_on_a_gpu(v41, tmp_path):
    small = plan(file := shutil.copy(v41[0] / "config.json", tmp_path / "x.json"), **JOB)
    with editing_json(file) as config:
        config["text_config"]["engram_num_embeddings"][0] += 10**9
    large = plan(file, **JOB)
    assert large.parameters - small.parameters == 64 * 10**9 and large.active_parameters == small.active_parameters
    assert large.cards == small.cards != [] and "--engram-config" in large.engines["sglang"].command


def test_it_says_why_it_cannot_be_run(v41, run, refused):
    source, folder, _ = v41
    messages = [
        refused(source, "--format", "int4", "--calibration", "self"),
        refused(source, "--format", "nvfp4a16", "--validate"),
        run("validate", folder, "--reference", source, code=2).json["error"],
        run("generate", folder, "--prompt", "a", code=2).json["error"],
    ]
    assert all("DeepSeek V4.1 cannot be run" in message and "transformers" in message for message in messages)
