"""The derived families that are known by name, in their releases' own names and number formats."""

import functools
import json
import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING

from mlaquant import InputError, check, dequantize, generate, merge, plan, quantize, split, validate
from mlaquant.checkpoint.split_reader import open_model, open_rank
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.engines import evidence
from mlaquant.eval.teacher_forced.reference import embed
from mlaquant.layerwise.model import StreamedModel
from tests.helpers.named import make_named
from tests.helpers.number_formats import RELEASED, as_released, with_fp8_linears
from tests.helpers.oracles import relative_error, sequences_of, token_kl
from tests.helpers.processes import ROOT
from tests.helpers.shrunk import make_shrunk, model_class
from tests.helpers.toys import editing, editing_json, json_of, same_bits, shards_of, tensors_of

SMALL = {"samples": 2, "seq_len": 32}
TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding"
EXPERT = "model.layers.1.mlp.experts."
pytestmark = pytest.mark.skipif("mistral_large4" not in CONFIG_MAPPING, reason="transformers lacks them")


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    return functools.cache(lambda name: make_named(tmp_path_factory.mktemp(name), name))


def assert_same_tensors(ours, theirs):
    ours, theirs = tensors_of(ours), tensors_of(theirs)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize("name", RELEASED)
def test_a_release_is_read_as_its_bf16_twin(named, tmp_path, name):
    release, plain = as_released(named(name), name, tmp_path)
    dequantize(release, tmp_path / "decoded")
    assert_same_tensors(tmp_path / "decoded", plain)
    assert check(release, sample=0).passed
    for source in (release, plain):
        assert quantize(source, tmp_path / f"int4-{source.name}", format="int4", method="rtn").check.passed
    assert shards_of(tmp_path / "int4-a") == shards_of(tmp_path / "int4-b")


def test_a_stack_whose_scales_are_lost_or_misshapen_is_refused(named, tmp_path, refused):
    release, _ = as_released(named("gpt_oss"), "gpt_oss", tmp_path)
    with editing(release) as tensors:
        scales = tensors[name := f"{EXPERT}down_proj_scales"]
        tensors[name] = scales[:, :, 1:]
    assert f"{name} has the shape" in refused(release, "--format", "int4")
    with editing(release) as tensors:
        del tensors[name]
    assert "a scale is missing" in refused(release, "--format", "int4") and not check(release).passed


def test_gpt_oss_keeps_its_values_in_nvfp4_and_is_fused_in_int4(named, tmp_path, out, data):
    release, plain = as_released(named("gpt_oss"), "gpt_oss", tmp_path)
    made = quantize(release, out, format="nvfp4a16", allow_unloadable=True)
    assert [made.engines[x].loads for x in ("vllm", "sglang")] == [False, False]
    dequantize(out, tmp_path / "same")
    assert_same_tensors(tmp_path / "same", plain)

    made = quantize(plain, out, format="int4", method="gptq", overwrite=True, **data)
    dequantize(out, tmp_path / "rounded")
    packed, name = tensors_of(out), f"{EXPERT}gate_up_proj"
    codes = packed[f"{EXPERT}2.w13_weight_packed"].view(torch.uint8).int()
    values = torch.stack([codes & 15, codes >> 4], -1).flatten(1) - 8
    values = values * packed[f"{EXPERT}2.w13_weight_scale"].repeat_interleave(32, 1)
    assert torch.equal(values.T, tensors_of(tmp_path / "rounded")[name][2])
    assert relative_error(values.T, tensors_of(plain)[name][2]) < 0.25
    assert plan(plain, format="int4").bits_per_weight < 8
    split(out, parts := tmp_path / "parts", ranks=2)
    held = [tensors_of(parts / f"rank-0{rank}") for rank in range(2)]
    assert [f"{EXPERT}2.w13_weight_packed" in x for x in held] == [False, True] and check(parts, sample=0).passed
    assert open_rank(parts, 0).weights.keys() == open_model(out).weights.keys()
    merge(parts, tmp_path / "merged")
    assert_same_tensors(tmp_path / "merged", out)


@pytest.fixture
def large(named, tmp_path):
    """Mistral Large 4 in its release's files, with a tensor of its draft."""
    folder = shutil.copytree(named("mistral_large4"), tmp_path / "large")
    tensors = tensors_of(folder) | {"mtp_dspark.layers.0.attention.wq.weight": torch.ones(128, 128).bfloat16()}
    (folder / "model.safetensors").unlink()
    places = {name: f"consolidated-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: x for name, x in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "consolidated.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with editing_json(folder / "config.json") as config:
        config["transformers_weights"] = "consolidated.safetensors.index.json"
    params = {"moe": {"num_experts": 4}, "mtp": {"n_layers": 1}, "quantization": {"qformat_weight": "fp8_e4m3"}}
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def test_mistral_large_is_written_in_its_releases_files(large, tmp_path, out):
    made = quantize(large, out, format="int4", method="rtn", engine=["vllm", "sglang"])
    params, config = json_of(out / "params.json"), json_of(out / "config.json")
    assert made.check.passed and check(out, thorough=True).passed and "transformers_weights" not in config
    assert params["quantization_config"] == config["quantization_config"]
    assert params["mtp"] == {"n_layers": 1} and "quantization" not in params
    assert {x.name.partition("-")[0] for x in out.glob("*.safetensors")} == {"consolidated"}

    dequantize(out, plain := tmp_path / "plain")
    assert tensors_of(plain).keys() == tensors_of(large).keys()
    assert "quantization_config" not in json_of(plain / "params.json")
    assert not model_class("mistral_large4").from_pretrained(plain, output_loading_info=True)[1]["missing_keys"]

    assert split(out, tmp_path / "parts", ranks=2).engines["vllm"].loads is False
    merge(tmp_path / "parts", merged := tmp_path / "merged")
    assert json_of(merged / "params.json") == params and check(merged, sample=0, engine=["vllm"]).passed
    (out / "params.json").unlink()
    assert "params.json" in check(out, sample=0).verdicts["sglang"].problems[0]


def test_a_split_of_mistral_large_does_not_name_the_releases_index(large, tmp_path):
    split(large, parts := tmp_path / "parts", ranks=2)
    merge(parts, merged := tmp_path / "merged")
    assert not any("transformers_weights" in json_of(x / "config.json") for x in (parts / "rank-01", merged))
    assert_same_tensors(merged, large)
    assert not model_class("mistral_large4").from_pretrained(merged, output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize("layout, part", [("modelopt", "input_scale"), ("compressed-tensors", "input_global_scale")])
def test_mistral_large_has_the_input_scales_that_vllm_demands(large, tmp_path, out, layout, part):
    made = quantize(large, out, layout=layout, method="rtn", engine=["vllm", "sglang"])
    found = check(out, thorough=True, engine=["vllm", "sglang"])
    assert {x.rule for x in found.findings} <= {"moe-kernel"}
    assert found.verdicts["sglang"].flags == made.engines["sglang"].flags
    scales = [x.item() for name, x in tensors_of(out).items() if name.endswith(part)]
    assert scales == [1.0] * 3 * 4 * 3  # layers, experts and matrices
    quantize(out, again := tmp_path / "again", format="nvfp4a16", layout=layout)
    assert shards_of(again) == shards_of(out)
    with editing(out) as tensors:
        del tensors[f"layers.1.experts.0.w1.{part}"]
    assert [x.engines for x in check(out, sample=0).findings if x.rule == "input-scale"] == [["vllm"]]


def test_mistral_large_gets_params_from_its_config_and_refuses_foreign_ones(large, out, refused):
    (large / "params.json").write_text('{"learning_rate": 1}')
    assert "params.json has no 'moe'" in refused(large, "--format", "int4")
    (large / "params.json").unlink()
    quantize(large, out, method="rtn")
    params = json_of(out / "params.json")
    assert params["nope"] == "rope,rope,rope,nope" and params["kv_sharing"] == {"source_layers_str": "0,0,0,3"}
    assert params["dsa"]["sharing"] == "full,shared,full,shared" and not params["yarn"]["apply_scale"]


def test_experts_run_in_bf16_behind_a_float32_router(named, monkeypatch):
    monkeypatch.setattr("mlaquant.layerwise.model.working_dtype", lambda _: torch.bfloat16)
    source, ids = open_model(named("minimax_m2")), torch.arange(32)[None]
    models = [StreamedModel(source, torch.device("cpu"), calibrating=x) for x in (True, False)]
    with torch.no_grad():
        rounded, exact = (x.run_layer(0, *embed(x, [ids]))[0][0] for x in models)
    assert rounded.dtype == torch.bfloat16 and relative_error(rounded.float(), exact) < 0.05


def test_transposed_stacks_stay_whole_in_a_split(named, tmp_path, out, caplog):
    quantize(named("llama4"), out, method="rtn", scope="mlp", exclude=["*.experts"])
    split(out, parts := tmp_path / "parts", ranks=2)
    whole, held = tensors_of(out), tensors_of(parts / "rank-01")
    stack = "language_model.model.layers.1.feed_forward.experts.gate_up_proj"
    assert same_bits(held[stack], whole[stack]) and held.keys() <= whole.keys() and "every rank gets" in caplog.text
    assert check(parts, sample=0).passed
    merge(parts, tmp_path / "merged")
    merged = tensors_of(tmp_path / "merged")
    assert merged.keys() == whole.keys() and all(same_bits(merged[name], whole[name]) for name in whole)


@pytest.mark.parametrize(
    "name, released",
    [
        ("hy_v4", ["0.hc_attn_layer.hc_pre.hc_fn", "0.mlp.gate_proj.weight", "0.self_attn.linear_gate.weight"]),
        ("bailing_hybrid", ["0.attention.o_proj.weight", "1.attention.dense.weight"]),
    ],
)
def test_names_that_transformers_saves_wrongly_become_the_releases(named, tmp_path, name, released):
    for index, source in enumerate([named(name), make_shrunk(tmp_path / "saved", name)]):
        assert quantize(source, output := tmp_path / str(index), method="rtn").check.passed
        assert {f"model.layers.{x}" for x in released} <= tensors_of(output).keys()


def test_an_ngram_table_is_read_by_rows_and_stored_in_fp8_on_request(named, tmp_path, out, text, data, monkeypatch):
    source, load = named("qwen4_exp"), TensorIO.load_flat

    def load_flat(io, tensors):
        assert not any(".shard_" in tensor.name and tensor.shape[0] > 8 for tensor in tensors)
        return load(io, tensors)

    monkeypatch.setattr("mlaquant.eval.equivalence.weights._TABLE_ROWS", 8)
    monkeypatch.setattr(TensorIO, "load_flat", load_flat)
    assert quantize(source, out, method="gptq", ngram_dtype="fp8", **data).check.passed
    assert json_of(out / "config.json")["text_config"]["ple_embedding_dtype"] == "float8_e4m3fn"
    before, after = (
        torch.cat([tensors_of(x)[f"{TABLE}.shard_{i}.weight"].float() for i in range(4)]) for x in (source, out)
    )
    scale = tensors_of(out)[f"{TABLE}.weight_scale"].float()
    assert after.abs().max() == 448 and torch.allclose(after * scale, before, rtol=2**-4, atol=float(scale) * 2**-10)

    dequantize(out, plain := tmp_path / "plain")
    assert tensors_of(plain).keys() == tensors_of(source).keys()
    assert "ple_embedding_dtype" not in str(json_of(plain / "config.json"))
    ids = sequences_of(source, text, **SMALL)
    logits = [model_class("qwen4_exp").from_pretrained(x, dtype=torch.float32)(ids).logits for x in (source, plain)]
    measured = validate(out, source, text=text, **SMALL)
    assert measured.passed and measured.kl == pytest.approx(token_kl(*logits).mean().item(), rel=0.03)
    assert generate(out, "Hello", max_tokens=2).text is not None

    quantize(out, again := tmp_path / "again", format="int4", method="rtn")
    assert all(same_bits(x, tensors_of(again)[name]) for name, x in tensors_of(out).items() if TABLE in name)
    with editing(out) as tensors:
        del tensors[f"{TABLE}.weight_scale"]
    assert not check(out).passed
    with pytest.raises(InputError, match="weight_scale"):
        dequantize(out, tmp_path / "broken")


def test_a_model_without_ngram_tables_refuses_their_flag(toy, refused):
    assert "no n-gram table" in refused(toy(), "--ngram-dtype", "fp8")


@pytest.mark.parametrize(
    "name, kept", [("llama4", "k_proj"), ("glm5_next", "kv_a_proj_with_mqa"), ("qwen3_next", "v_proj")]
)
def test_linears_that_an_engine_loads_only_unquantized_stay_so(named, out, name, kept):
    quantize(named(name), out, scope="all", method="rtn", engine=["vllm", "sglang"])
    packed = {key.split(".")[-2] for key in tensors_of(out) if key.endswith(".weight_scale")}
    assert "o_proj" in packed and kept not in packed


def test_sglang_finds_mistral_small_under_plain_names(named, out):
    made = quantize(named("mistral3"), out, format="int4", method="rtn", engine=["sglang"])
    targets = json_of(out / "config.json")["quantization_config"]["config_groups"]["group_0"]["targets"]
    assert "language_model.model.layers.1.mlp.experts.0.up_proj" in targets
    assert "--model-impl transformers" in made.engines["sglang"].command
    assert check(named("mistral3"), sample=0).verdicts["sglang"].loads is None


def test_longcat_is_not_promised_to_sglang_without_rope_scaling(named, tmp_path):
    with editing_json(shutil.copy(named("longcat_flash") / "config.json", tmp_path / "x.json")) as config:
        del config["rope_scaling"]
    assert "rope_scaling" in plan(tmp_path / "x.json").engines["sglang"].problems[0]


@pytest.mark.parametrize("name", ["glm5_next", "qwen4_moe"])
def test_plan_counts_a_config_of_real_size_as_transformers_does(tmp_path, name):
    tables = {"ple_layer_ids": [2], "eos_token_id": 0} if name == "qwen4_moe" else {}
    config = CONFIG_MAPPING[name](text_config=tables | {"num_hidden_layers": 4}, vision_config={"depth": 1})
    (tmp_path / "x.json").write_text(json.dumps(config.to_dict() | {"architectures": [model_class(name).__name__]}))
    with torch.device("meta"):
        sizes = {key: x.numel() for key, x in model_class(name)(config).state_dict().items()}
    planned, table = plan(tmp_path / "x.json", device="cuda"), sum(x for key, x in sizes.items() if "ngram_emb" in key)
    assert planned.parameters == sum(sizes.values())
    assert planned.needs.least_memory_bytes < 24 * 2**30
    if table:
        assert planned.active_parameters < table / 4
        assert planned.output_bytes - plan(tmp_path / "x.json", ngram_dtype="fp8").output_bytes == pytest.approx(table)


@pytest.mark.parametrize("family", ["mixtral", "gemma4", "glm5_next"])
def test_a_budget_mixes_a_derived_family_for_both_servers(named, family):
    size = sum(plan(named(family), format=x, method="rtn").output_bytes for x in ("int4", "int8")) // 2
    both, one = (plan(named(family), max_size=size, method="rtn", engine=x) for x in ([], ["vllm"]))
    assert both.engines["vllm"].loads and both.engines["sglang"].loads and one.engines["vllm"].loads
    assert both.choices[0].is_mix and one.choices[0].is_mix


@pytest.mark.parametrize("family, keeps_fp8", [("minimax_m2", True), ("glm5_next", True), ("bailing_hybrid", False)])
def test_a_budget_keeps_a_sources_fp8_only_where_both_servers_have_loaded_that(tmp_path, family, keeps_fp8):
    source = with_fp8_linears(make_named(tmp_path, family, num_key_value_heads=4))
    size = int(1.02 * plan(source, format="int4", method="rtn").output_bytes)
    planned = plan(source, max_size=size, method="rtn")
    assert planned.fits and planned.engines["vllm"].loads and planned.engines["sglang"].loads
    assert (planned.recipe.get("rest") == "fp8") == keeps_fp8


def test_an_fp8_cache_that_no_server_has_loaded_is_the_last_choice(named, monkeypatch):
    planned = functools.partial(plan, named("mixtral"), fit="1x2.24GiB", method="gptq", device="cuda")
    assert planned(context=16000).recipe["kv_cache"] == "fp8"
    record = evidence.loaded()["MixtralForCausalLM"]
    for engine, kinds in record.items():
        monkeypatch.setitem(record, engine, [x for x in kinds if "KV cache" not in x])
    fitting, needing = planned(context=16000), planned(context=24000)
    assert planned(context=16000, allow_unloadable=True).recipe["kv_cache"] == "fp8"  # it leaves room for more bits
    assert "kv_cache" not in fitting.recipe and fitting.engines["vllm"].loads and fitting.engines["sglang"].loads
    assert needing.fits and needing.recipe["kv_cache"] == "fp8" and needing.engines["vllm"].loads is None


def test_a_derived_family_is_said_to_load_only_as_its_class_did(named):
    results = json_of(ROOT / "scripts/engines/results/loaders.json")
    for family, scope in product(("glm5_next", "hy_v4", "mixtral"), ("experts", "all")):
        verdicts = plan(named(family), format="int4", scope=scope, method="rtn").engines
        case = f"{family}-int4{'-all' * (scope == 'all')}"
        assert all(bool(verdicts[engine].loads) == (not faults[case]) for engine, faults in results.items())
    for format, in_sglang in (("nvfp4a16", True), ("int4", None)):  # it stops at compressed-tensors' names
        verdicts = plan(named("qwen3_next"), format=format, kv_cache="fp8", method="rtn").engines
        assert verdicts["vllm"].loads and verdicts["sglang"].loads is in_sglang


def test_sglang_is_said_to_serve_mistral_4_on_one_gpu_only(named):
    results = json_of(ROOT / "scripts/engines/results/loaders.json")
    assert results["sglang"]["mistral4-tp2-served-sglang"] and not results["vllm"]["mistral4-tp2-served-vllm"]
    for ranks, in_sglang in (({}, True), ({"tp": 2}, False), ({"ep": 2}, None)):
        verdicts = plan(named("mistral4"), format="int4", method="rtn", **ranks).engines
        assert verdicts["vllm"].loads and verdicts["sglang"].loads is in_sglang
