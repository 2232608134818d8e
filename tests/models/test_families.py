"""Each released family through each command, judged by transformers on the decoded weights."""

import json
import re
import shutil
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from mlaquant import InputError, check, dequantize, merge, quantize, rename, split, validate
from mlaquant.layerwise.row_layout import RowLayout
from mlaquant.models import FAMILIES
from tests.helpers.layerwise import streamed_logits
from tests.helpers.oracles import relative_error, token_kl
from tests.helpers.releases import FOUR_BIT, RELEASES, RUNNABLE, judge, make_release, plain_tensors, transformers_config
from tests.helpers.toys import editing, editing_json, json_of, same_bits, tensors_of

CPU = torch.device("cpu")
TRUST = {"trust_remote_code": True}
ROUTED = re.compile(r"^(?!mtp).*layers\.\d+\.\w+\.experts\.")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A function that gives a release and our output for it, made once."""

    @cache
    def get(name, quantized=True, **settings):
        source = make_release(tmp_path_factory.mktemp(name), name, quantized)
        folder = source.with_name(f"{source.name}-out")
        settings = {"format": FOUR_BIT.get(name), "allow_unloadable": True} | settings
        return source, folder, quantize(source, folder, device="cpu", **settings)

    return get


def errors_of(folder, **target):
    found = check(folder, sample=0, **target).findings
    return [(x.rule, x.subject) for x in found if x.severity == "error" or x.rule.startswith(("tensor", "ignore"))]


@pytest.mark.parametrize("name", RUNNABLE)
def test_logits_are_those_of_transformers(made, name):
    """The windows are longer than every toy's sliding window, `index_topk` and compression ratio."""
    ids = torch.randint(256, (2, 140), generator=torch.Generator().manual_seed(0))
    for folder in made(name, **{"rest": "bf16"} if name == "deepseek_v4" else {})[:2]:  # FP8 would round its inputs
        assert relative_error(streamed_logits(folder, ids), judge(folder)(ids, use_cache=False).logits) < 1e-4


@pytest.mark.parametrize("name", RELEASES)
def test_everything_but_the_routed_experts_comes_through_whole(made, name):
    source, folder, result = made(name)
    before, after = plain_tensors(source), plain_tensors(folder)
    layers = transformers_config(RELEASES[name]).num_hidden_layers
    routed = {key for key in before if ROUTED.match(key) and f"layers.{layers}." not in key}
    assert {key for key in after if not ROUTED.match(key)} == {key for key in before if not ROUTED.match(key)}
    for key in before.keys() - routed:
        decoded = before[key].dtype == torch.float64 and after[key].dtype != torch.float64
        assert same_bits(after[key], before[key].float().bfloat16() if decoded else before[key]), key
    for key in routed:
        if key in after and name in FOUR_BIT:
            assert torch.equal(after[key], before[key]), key
        elif key in after:
            assert 0 < relative_error(after[key], before[key]) < 0.11, key
    assert routed <= after.keys() or name == "qwen3_5_moe"
    assert not [kind.example for kind in result.left_alone if kind.what == "unknown tensors"]
    assert all(kind.example in before for kind in result.left_alone)
    config, written = json_of(source / "config.json"), json_of(folder / "config.json")
    for holder in (config, config.get("text_config", {}), written):
        holder.pop("quantization_config", None)
    assert written == config


@pytest.mark.parametrize("name", RELEASES)
def test_check_passes_the_release_and_the_output(made, name):
    source, folder, result = made(name)
    for engine in ("vllm", "sglang"):
        assert result.engines[engine].loads
        assert errors_of(source, engine=engine) == errors_of(folder, engine=engine) == []


@pytest.mark.parametrize("name", RELEASES)
@pytest.mark.parametrize(
    "settings", [{"format": "nvfp4a16", "scope": "all"}, {"format": "int4", "rest": "fp8"}], ids=["all", "int4-fp8"]
)
def test_other_settings_declare_what_they_wrote(made, name, settings):
    source, folder, result = made(name, **settings)
    verdicts = check(folder, sample=0).engines
    assert verdicts == {engine: verdict.loads is not False for engine, verdict in result.engines.items()}
    assert {rule for rule, _ in errors_of(folder, engine=["vllm", "sglang"])} <= {"family-class", "moe-kernel"}
    assert verdicts["sglang"] == (name != "deepseek_v4" and (name, settings["format"]) != ("kimi_k3", "int4"))
    before, after = plain_tensors(source), plain_tensors(folder)
    assert all(relative_error(after[key], before[key]) < 0.15 for key in before.keys() & after.keys())


@pytest.mark.parametrize("name", RUNNABLE)
def test_validate_measures_the_loss_against_the_release(made, text, name):
    source, folder, _ = made(name, format="nvfp4a16", scope="all")
    result = validate(folder, reference=source, text=text, samples=2, seq_len=48, device="cpu", **TRUST)
    tokenizer = AutoTokenizer.from_pretrained(source, config=transformers_config(RELEASES["glm_reap"]), **TRUST)
    ids = torch.tensor(tokenizer(text.read_text(), add_special_tokens=False).input_ids[:96]).view(2, 48)
    expected = token_kl(*(judge(x)(ids, use_cache=False).logits for x in (source, folder))).mean()
    assert result.kl == pytest.approx(float(expected), rel=1e-3)
    assert all(0 < layer.relative_error < 1 for layer in result.layers)


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.parametrize("method", ["gptq", "guided"])
def test_calibration_loses_less_than_rounding(made, data, out, name, method):
    """4-bit releases go to the other format, so that there is something to solve."""
    settings = {
        "format": "int4" if name in ("deepseek_v4", "kimi_k3") else "nvfp4a16",
        "scope": "all",
        "allow_unloadable": True,
    }
    source, plain, _ = made(name, **settings)
    result = quantize(source, out, method=method, device="cpu", **settings, **data, **TRUST)
    assert result.calibration.median_expert_tokens > 0
    tokenizer = AutoTokenizer.from_pretrained(source, config=transformers_config(RELEASES["glm_reap"]), **TRUST)
    ids = torch.tensor(tokenizer(data["calibration"].read_text()).input_ids[-256:]).view(4, 64)
    expected, rounded, solved = (judge(x)(ids, use_cache=False).logits for x in (source, plain, out))
    assert token_kl(expected, solved).mean() < 0.7 * token_kl(expected, rounded).mean()


@pytest.mark.parametrize("name", RELEASES)
def test_split_and_merge(made, tmp_path, name):
    _, folder, _ = made(name)
    ranks = 3 if name == "glm_reap" else 2
    split(folder, tmp_path / "parts", ranks=ranks)
    whole = tensors_of(folder)
    held = [tensors_of(tmp_path / "parts" / f"rank-0{rank}").keys() for rank in range(ranks)]
    assert set().union(*held) == whole.keys() and all(own < whole.keys() for own in held)
    only = {"engine": "vllm"} if ranks == 3 else {}  # SGLang would cut the MLPs in three
    assert errors_of(tmp_path / "parts", **only) == errors_of(tmp_path / "parts" / "rank-01", **only) == []
    merge(tmp_path / "parts", tmp_path / "merged")
    merged = tensors_of(tmp_path / "merged")
    assert merged.keys() == whole.keys() and all(same_bits(merged[key], whole[key]) for key in whole)


@pytest.mark.parametrize("name", RELEASES)
def test_dequantize_gives_the_names_of_a_bf16_release(made, out, name):
    source, folder, _ = made(name)
    dequantize(folder, out)
    restored, decoded = tensors_of(out), plain_tensors(folder)
    assert restored.keys() == plain_tensors(source).keys()
    for key in restored.keys() & decoded.keys():
        assert relative_error(restored[key], decoded[key]) < 2**-8, key
    assert "quantization_config" not in (out / "config.json").read_text()
    assert errors_of(out) == []


@pytest.mark.parametrize("name", [name for name in RUNNABLE if name not in ("deepseek_v4", "kimi_linear", "kimi_k3")])
def test_transformers_itself_loads_int4(made, name):
    pytest.importorskip("compressed_tensors")
    _, folder, result = made(name, format="int4")
    assert result.engines["transformers"].loads
    config, ids = json_of(folder / "config.json"), torch.arange(16)[None]
    if "text_config" in config:  # the toys' towers are no whole ones
        options = {"ignore_mismatched_sizes": True, "trust_remote_code": False}
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **options)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = judge(folder)(ids, use_cache=False).logits
    errors = (model(input_ids=ids, use_cache=False).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.03  # it decodes to BF16, which can send a token to another expert


def test_qwen_stacks_are_cut_with_gate_rows_first(made):
    source, folder, _ = made("qwen3_5_moe")
    experts = "model.language_model.layers.1.mlp.experts"
    gate, up = tensors_of(source)[f"{experts}.gate_up_proj"][3].chunk(2)
    after = plain_tensors(folder)
    assert relative_error(after[f"{experts}.3.gate_proj.weight"], gate) < 0.11
    assert relative_error(after[f"{experts}.3.up_proj.weight"], up) < 0.11


def test_v4_is_declared_as_nvidias_release_is(made):
    source, folder, result = made("deepseek_v4", rest="fp8")
    declared = json_of(folder / "config.json")["quantization_config"]
    assert (declared["quant_method"], declared["moe_quant_algo"]) == ("fp8", "NVFP4")
    assert (declared["quant_algo"], declared["group_size"]) == ("MIXED_PRECISION", 16)
    assert list(declared["quantized_layers"]) == [f"layers.{layer}.ffn.experts" for layer in range(3)]
    before, after = tensors_of(source), tensors_of(folder)
    assert all(same_bits(after[key], x) for key, x in before.items() if not ROUTED.match(key))
    assert after["layers.0.ffn.experts.0.w1.weight"].dtype == torch.uint8
    assert errors_of(folder, engine=["vllm", "sglang"]) == []
    assert not [note for note in result.engines["sglang"].notes if "wo_a" in note]


def test_k3_takes_its_decay_rates_in_each_stored_shape(made, out):
    source, ids, name = made("kimi_k3")[0], torch.arange(9)[None], "language_model.model.layers.1.self_attn.A_log"
    with editing(shutil.copytree(source, out)) as tensors:
        tensors[name] = tensors[name][:2].view(1, 1, 2, 1)
    assert torch.equal(streamed_logits(out, ids), streamed_logits(source, ids))
    with editing(out) as tensors:
        tensors[name] = torch.zeros(1)
    with pytest.raises(InputError, match="A_log"):
        streamed_logits(out, ids)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"dsa_config": {"dsa_layers": [3]}}, "with sparse attention cannot be run"),
        ({"hidden_act": "gelu"}, "'hidden_act' must be"),
        ({"moe_router_activation_func": "softmax"}, "must be 'sigmoid'"),
    ],
)
def test_a_k3_that_our_layers_would_run_wrongly_is_refused(made, out, keys, words):
    with editing_json(shutil.copytree(made("kimi_k3")[0], out) / "config.json") as config:
        config["text_config"] |= keys
    with pytest.raises(InputError, match=words):
        streamed_logits(out, torch.arange(2)[None])


@pytest.mark.parametrize("hoisted", [False, True])
def test_k3s_language_model_is_known_by_itself(made, tmp_path, out, hoisted):
    whole, ids = made("kimi_k3", quantized=False)[0], torch.arange(9)[None]
    with editing(source := shutil.copytree(whole, tmp_path / "text")) as tensors:
        for key in list(tensors):
            tensor = tensors.pop(key)
            if key.startswith("language_model."):
                tensors[key.removeprefix("language_model." * hoisted)] = tensor
    if hoisted:
        (source / "config.json").write_text(json.dumps(json_of(whole / "config.json")["text_config"]))
    assert torch.equal(streamed_logits(source, ids), streamed_logits(whole, ids))
    result = quantize(source, out, format="nvfp4a16", device="cpu")
    assert json_of(out / "config.json")["model_type"] == "kimi_linear" and errors_of(out) == []
    assert "model.output_attn_res_proj.weight" in tensors_of(out)
    assert [result.engines[x].loads for x in ("vllm", "sglang")] == [True, False]


def test_glm_5_gets_the_indexers_rope_that_transformers_assumes(made, tmp_path, out):
    with editing_json((source := shutil.copytree(made("glm_5")[0], tmp_path / "source")) / "config.json") as config:
        del config["indexer_rope_interleave"]
    quantize(source, out, device="cpu")
    assert json_of(out / "config.json")["indexer_rope_interleave"] is True
    assert ["config-rope" in [x.rule for x in check(y, sample=0).findings] for y in (source, out)] == [True, False]


def test_kimis_tokenizer_runs_only_when_trusted(made, run):
    source, folder, _ = made("kimi_k25")
    assert "--trust-remote-code" in run("validate", folder, "--reference", source, code=2).json["error"]
    for name in ("tiktoken.model", "tokenization_kimi.py"):
        assert (folder / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("deepseek_v4", "layers.1.ffn.experts.2.w3"),
        ("deepseek_v4", "layers.2.attn.wo_b"),
        ("kimi_k25", "language_model.model.layers.1.mlp.experts.0.up_proj"),
        ("kimi_k3", "language_model.model.layers.2.block_sparse_moe.experts.3.w2"),
        ("qwen3_5_moe", "model.language_model.layers.1.self_attn.k_proj"),
    ],
)
def test_a_missing_matrix_is_named_as_on_disk(made, tmp_path, refused, name, tensor):
    source = shutil.copytree(made(name)[0], tmp_path / "source")
    with editing(source) as tensors:
        for key in [key for key in tensors if key.startswith(f"{tensor}.")]:
            del tensors[key]
    assert f"{tensor}.weight is missing" in refused(source, "--format", "int4")
    assert [subject for _, subject in errors_of(source)] == [f"{tensor}.weight"]


@pytest.mark.parametrize(
    ("name", "lost", "subject"),
    [
        ("deepseek_v4", "layers.0.ffn.gate.tid2eid", None),
        ("deepseek_v4", "layers.1.hc_ffn_scale", None),
        ("deepseek_v4", "layers.1.attn.indexer.compressor.wkv.weight", None),
        ("kimi_linear", "model.layers.0.self_attn.A_log", None),
        ("kimi_linear", "model.layers.1.self_attn.k_conv1d.weight", None),
        ("glm_52", "model.layers.0.self_attn.indexer.wk.weight", None),
        ("mimo_v2_flash", "model.layers.1.self_attn.attention_sink_bias", None),
        ("qwen3_5_moe", "model.language_model.layers.0.linear_attn.in_proj_a.weight", None),
        ("kimi_k25", "vision_tower.", "vision_tower.*"),
    ],
)
def test_check_misses_no_part_of_a_family(made, out, name, lost, subject):
    with editing(shutil.copytree(made(name)[1], out)) as tensors:
        for key in [key for key in tensors if key.startswith(lost)]:
            del tensors[key]
    assert errors_of(out) == [("tensor-missing", subject or lost)]


def test_check_matches_ignore_lists_by_the_names_on_disk(made, out):
    shutil.copytree(made("kimi_k25")[1], out)
    with editing_json(out / "config.json") as config:
        declared = config["quantization_config"]
        declared["ignore"] = [name.removeprefix("language_model.") for name in declared["ignore"]]
    assert ("ignore-list", "language_model.model.layers.0.mlp.down_proj") in errors_of(out, engine="vllm")


@pytest.mark.parametrize("settings", [{"format": "int4"}, {"format": "nvfp4a16", "scope": "all"}])
def test_kimis_output_can_still_be_renamed(made, out, refused, settings):
    source, folder, _ = made("kimi_k25", **settings)
    assert "mlaquant rename" in refused(source, "--format", "int4", "--rename-to", "deepseek_v3")
    rename(folder, out, to="deepseek_v3")
    assert errors_of(out, engine=["vllm", "sglang"]) == []


@pytest.mark.parametrize("name", ["glm_5", "glm_52"])
def test_a_draft_layer_is_calibrated_on_request(made, data, out, name):
    source = made(name)[0]
    quantize(source, out, format="int4", quantize_mtp=True, method="gptq", device="cpu", **data)
    key = f"model.layers.{RELEASES[name]['num_hidden_layers']}.mlp.experts.1.up_proj.weight"
    assert 0 < relative_error(plain_tensors(out)[key], plain_tensors(source)[key]) < 0.3
    assert errors_of(out) == []


def test_patterns_take_the_names_on_disk(made, out):
    quantize(made("kimi_linear")[0], out, exclude=["model.layers.1.block_sparse_moe.experts.*.w1"])
    assert {key.split(".")[2] for key in tensors_of(out) if key.endswith("weight_scale")} == {"2"}
    with pytest.raises(InputError, match="never quantized"):
        quantize(made("kimi_linear")[0], out, include=["*.0.self_attn.k_proj"])


@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5_moe"])
def test_only_layers_with_a_cache_get_its_scales(made, data, out, name):
    quantize(made(name)[0], out, format="nvfp4", kv_cache="fp8", method="rtn", device="cpu", **data, **TRUST)
    layers = {re.search(r"layers\.(\d)", key)[1] for key in tensors_of(out) if key.endswith("k_scale")}
    assert layers == (set() if name == "kimi_linear" else {"1"})  # MLA gets none
    assert errors_of(out) == [] and not [x for x in check(out, sample=0).findings if x.rule == "kv-scale"]


@pytest.mark.parametrize("name", RELEASES)
def test_names_go_there_and_back(made, name):
    naming = FAMILIES[RELEASES[name]["model_type"]].naming
    for folder in made(name)[:2]:
        names = list(tensors_of(folder))
        assert [naming.on_disk(naming.common(key)) for key in names] == names
        assert [naming.on_disk(key) for key in names] == names


def test_rows_carry_whole_numbers_through_bf16():
    state, generator = RowLayout(8, streams=2, index_count=3, digits=3), torch.Generator().manual_seed(0)
    numbers, values = torch.randint(2**24, (50, 3), generator=generator), torch.randn(50, 16, generator=generator)
    rows = state.rows(values, numbers).bfloat16()
    assert rows.shape[1] == state.width and torch.equal(state.indices(rows), numbers)
