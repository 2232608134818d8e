"""`plan` against what `quantize` then writes, and against transformers' count of parameters."""

import json
import random
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from mlaquant import InputError, plan, quantize
from mlaquant.config.evaluation import SEQ_LEN
from mlaquant.quantization.cost.opening import without_counts
from tests.helpers import deepseek_v41
from tests.helpers.real_sizes import V3
from tests.helpers.releases import FOUR_BIT, IN_TRANSFORMERS, RELEASES, transformers_config
from tests.helpers.source_hub import serving_source
from tests.helpers.toys import FAMILIES, add_mtp_layer, json_of

GIB = 2**30


@pytest.fixture
def bare(tmp_path):
    """A config alone, under a name of its own."""

    def write(config):
        path = tmp_path / "some model.cfg"
        path.write_text(json.dumps(config if isinstance(config, dict) else json_of(config / "config.json")))
        return path

    return write


def assert_foretold(planned, done, tolerance=0.001):
    assert planned.output_bytes == pytest.approx(done.output_bytes, rel=tolerance)
    assert planned.bits_per_weight == pytest.approx(done.bits_per_weight, rel=tolerance)
    assert (planned.recipe, planned.quantized_matrices) == (done.recipe, done.quantized_matrices)
    assert planned.carried_matrices == done.carried_matrices
    assert planned.warnings == [without_counts(warning) for warning in done.warnings]
    for engine, verdict in done.engines.items():
        assert planned.engines[engine].loads == verdict.loads
        assert planned.engines[engine].problems == list(map(without_counts, verdict.problems))
    total = sum(part.parameters for part in planned.quantized + planned.not_quantized)
    assert total == planned.parameters + planned.mtp_parameters


@pytest.mark.parametrize("name", RELEASES)
def test_a_release_comes_out_as_planned(release, bare, out, name):
    source, options = release(name), {"format": FOUR_BIT.get(name)}
    done, planned = quantize(source, out, **options), plan(source, **options)
    assert_foretold(planned, done)
    assert planned.from_headers and planned.source_bytes == done.source_bytes

    def decoder(result):  # the toys' towers and MTP layers are not those of the releases
        parts = [x for x in result.quantized + result.not_quantized if x.what not in ("MTP layers", "vision towers")]
        return {x.what: x.source_format.split(",")[0] for x in parts if x.parameters > 20000}, sum(
            x.output_bytes for x in parts
        )

    (formats, size), (real_formats, real_size) = decoder(plan(bare(source), **options)), decoder(planned)
    assert formats == real_formats and size == pytest.approx(real_size, rel=0.005)


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_parameters_are_those_of_transformers(bare, name):
    config = RELEASES[name]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(transformers_config(config))
    planned = plan(bare(config))
    assert planned.parameters - planned.vision_parameters == pytest.approx(model.num_parameters(), rel=0.002)


@pytest.mark.parametrize("family", FAMILIES)
def test_from_the_config_alone(toy, bare, out, family):
    planned = plan(bare(toy(family)), scope="mlp")
    assert not planned.from_headers
    assert_foretold(planned, quantize(toy(family), out, scope="mlp"), 0.01)


@pytest.mark.parametrize("seed", range(12))
def test_any_recipe_is_planned_or_refused_as_quantize_does(toy, bare, tmp_path, out, seed):
    choose = random.Random(seed).choice
    source = add_mtp_layer(shutil.copytree(toy(), tmp_path / "source")) if seed % 3 else toy("granitemoe")
    settings = {
        "format": choose(["nvfp4a16", "int4"]),
        "scope": choose(["experts", "mlp", "all"]),
        "rest": choose([None, None, "fp8"]),
        "exclude": choose([[], ["*.1.*.3.up_proj"], ["*.[2].down_proj"], ["*.1.self_attn"], ["*.experts.4.*"]]),
        "include": choose([[], ["*o_proj"]]),
        "quantize_mtp": bool(seed % 3) and choose([False, True]),
        "tp": choose([None, None, 2, 4]),
        "ep": choose([None, 3]),
    }
    try:
        done = quantize(source, out, **settings)
    except InputError as error:
        with pytest.raises(InputError) as refusal:
            plan(bare(source), **settings)
        assert str(refusal.value) == without_counts(str(error))
    else:
        assert_foretold(plan(bare(source), **settings), done, 0.01)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_a_glob_for_one_expert_takes_its_layer(toy, bare, out, family):
    settings = {"exclude": ["*layers.1.*.3.up_proj"]}
    planned = plan(bare(toy(family)), **settings)
    assert_foretold(planned, quantize(toy(family), out, **settings), 0.01)
    assert planned.quantized_matrices == 12 and "--exclude" in [part.why for part in planned.not_quantized]


def test_scales_from_calibration_are_counted(toy, bare, out, data):
    settings = data | {"format": "nvfp4", "kv_cache": "fp8", "method": "rtn"}
    assert_foretold(plan(toy(), **settings), quantize(toy(), out, **settings))
    planned = plan(bare(toy()), calibration=data["calibration"], seq_len=100)
    assert planned.samples == data["calibration"].stat().st_size // 100


@pytest.mark.parametrize(
    "first", [{"scope": "all"}, {"format": "int4", "rest": "fp8"}, {"format": "int4", "group_size": 64}]
)
def test_our_own_output_is_read_from_its_config(toy, bare, out, first):
    quantize(toy(), out, **first)
    planned, real = plan(bare(out)), plan(out)
    formats = [{x.what: x.source_format for x in result.not_quantized} for result in (planned, real)]
    for of_result in formats:
        del of_result["routers"]  # transformers 5.27 saves the toy's in float32
    assert formats[0] == formats[1]
    assert planned.carried_matrices == planned.quantized_matrices == 12
    assert "quantize needs a --format" in planned.warnings[0]
    assert "Double rounding: matrices go" in plan(bare(out), format="int4", group_size=128).warnings[0]


def test_a_side_config_declares_the_format(toy, out, tmp_path):
    quantize(toy(), out, layout="modelopt")
    shutil.copy(toy() / "config.json", tmp_path / "named.json")
    assert plan(tmp_path / "named.json").carried_matrices == 0
    shutil.copy(out / "hf_quant_config.json", tmp_path / "named.hf_quant_config.json")
    assert plan(tmp_path / "named.json").carried_matrices == 12


def test_a_folder_that_is_still_downloading_is_planned_from_its_config(source):
    whole = plan(source, stream_source=True)
    assert whole.streaming is None and "does nothing" in whole.warnings[0]
    next(source.glob("*.safetensors")).unlink()
    partial = plan(source)
    assert not partial.from_headers and "cannot be read yet" in partial.warnings[0]
    assert partial.output_bytes == pytest.approx(whole.output_bytes, rel=0.01)


def test_a_hub_id_is_planned_without_its_weights(source, tmp_path, monkeypatch, capfd):
    with serving_source(source, tmp_path, monkeypatch, capfd) as hub:
        printed = hub.run("plan", "org/toy@v1", "--stream-source", "--json")
    planned = json.loads(printed.partition("\n")[0])
    assert set(hub.fetched) == {"config.json", "tokenizer_config.json"}
    assert planned["parameters"] == plan(source).parameters
    assert planned["streaming"]["shard_bytes"] == max(path.stat().st_size for path in source.glob("*.safetensors"))


def test_a_described_family(toy, bare):
    config = json_of(toy() / "config.json")
    with pytest.raises(InputError, match="A recipe can describe"):
        plan(bare(config | {"model_type": "novel"}))
    described = plan(bare(config | {"model_type": "novel"}), family={"attention": "mla"})
    assert described.output_bytes == plan(bare(config)).output_bytes


def test_deepseek_v3_at_full_size(bare):
    """Its report gives 671B parameters, 37B of them active, and 14B in the MTP layer."""
    job = {"calibration": "org/data", "samples": 128, "device": "cuda", "stream_source": True}
    planned = plan(bare(V3), **job)
    counts = (planned.parameters, planned.active_parameters, planned.mtp_parameters)
    assert counts == pytest.approx((671e9, 37e9, 14e9), abs=0.6e9)
    assert planned.quantized_matrices == 58 * 256 * 3 and planned.seq_len == SEQ_LEN
    assert planned.quantized[0].output_bytes == 58 * 256 * 3 * (7168 * 2048 * 9 // 16 + 4)
    assert "quantize needs --calibration" in plan(bare(V3), method="rtn", format="nvfp4").warnings[0]

    needs, streaming = planned.needs, planned.streaming
    assert 1 < needs.work_bytes / (61 * 128 * 2048 * 7168 * 2) < 1.25  # each layer's input, and the first-token samples
    assert streaming.downloaded_bytes == pytest.approx(2 * planned.source_bytes, rel=0.05)
    assert 2 < streaming.held_bytes / (256 * 3 * 7168 * 2048) < 4
    assert needs.disk_bytes == planned.output_bytes + needs.work_bytes + streaming.held_bytes

    once = plan(bare(V3), method="gptq", max_memory="24GiB", **job)
    assert once.streaming.downloaded_bytes == pytest.approx(planned.source_bytes, rel=0.02)
    assert once.needs.least_memory_bytes < once.needs.gpu_memory_bytes <= 24 * GIB
    assert once.needs.estimated_seconds < needs.estimated_seconds and once.needs.work_bytes < needs.work_bytes / 5
    assert "--max-memory of about" in plan(bare(V3), method="gptq", max_memory="1GiB").warnings[-1]


def test_cards_hold_the_weights_in_a_layout_that_loads(bare):
    cards = {x.card: x for x in plan(bare(V3)).cards}
    assert [cards[name].count for name in ("A100 or H100", "H200")] == [8, 4]
    assert all(
        x.count * x.weight_bytes_per_card > 400e9 and x.weight_bytes_per_card < 0.9 * x.memory_gib * GIB
        for x in cards.values()
    )
    assert {(x.tp, x.count) for x in plan(bare(V3), tp=2, ep=16).cards} == {(2, 16)}

    narrow = bare(V3 | {"moe_intermediate_size": 1408})  # 352 on each of 4 ranks, which SGLang's kernels refuse
    either, wanted = ({x.card: x for x in plan(narrow, engine=x, rest="bf16").cards}["H200"] for x in ([], ["sglang"]))
    assert (either.tp, either.ep, either.engines) == (4, 1, ["vllm"])
    assert (wanted.tp, wanted.ep) == (4, 4) and "sglang" in wanted.engines


def test_the_command_takes_the_flags_of_quantize(bare, run, tmp_path):
    flags = [
        "--recipe",
        "int4-experts",
        "--scope",
        "MLP",
        "--calibration",
        "org/data",
        "--samples",
        300,
        "--work-dir",
        tmp_path / "work",
    ]
    done = run("plan", bare(V3), *flags, "--stream-source", "--device", "cpu")
    assert round(done.json["parameters"] / 1e9) == 671 and done.json["recipe"]["scope"] == "mlp"
    assert done.json["needs"]["gpu_memory_bytes"] == 0 < done.json["needs_on_gpu"]["gpu_memory_bytes"]
    for words in ("671B", "shared experts, FP8 -> INT4", "300 x 2048", "an estimate", "to download", "4 x H200"):
        assert words in done.err
    assert [path.name for path in tmp_path.iterdir()] == ["some model.cfg"]


@pytest.mark.parametrize(
    "change, flags, words",
    [
        ({"model_type": "llama"}, [], "'llama' is not supported"),
        ({"vocab_size": None}, [], "model.embed_tokens.weight"),
        ({"kv_lora_rank": -1}, [], "kv_a_"),
        ({"num_hidden_layers": 10**9}, [], "past the limit"),
        ({"hidden_size": 2**40}, ["--stream-source"], "100 TB"),
        ({"n_routed_experts": 10**9}, [], "past the limit"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "'awq'"),
        ({"quantization_config": [1]}, [], "must be an object"),
        ({}, ["--engine", "ktransformers", "--layout", "compressed-tensors"], "--format int4 --group-size 32."),
        ({}, ["--method", "gptq", "--seq-len", 10**6], "max_position_embeddings"),
        ({}, ["--device", "tpu"], "--device 'tpu'"),
    ],
)
def test_refusals(bare, run, change, flags, words):
    assert words in run("plan", bare(RELEASES["deepseek_v32"] | change), *flags, code=2).json["error"]


def test_files_that_are_no_config(bare, run, tmp_path):
    assert "no model's config" in run("plan", bare({"quantization": {}}), code=2).json["error"]
    assert "does not exist" in run("plan", tmp_path / "absent.json", code=2).json["error"]
    (tmp_path / "binary").write_bytes(b"\xff\xfe\x00")
    assert "not valid JSON" in run("plan", tmp_path / "binary", code=2).json["error"]


def test_a_family_without_a_model_is_planned_but_not_calibrated(bare):
    with pytest.raises(InputError, match="cannot be run here"):
        plan(bare(deepseek_v41.CONFIG | {"text_config": deepseek_v41.TEXT}), format="int4", method="gptq")
