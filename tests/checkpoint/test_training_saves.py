"""A source as a training tool saves it gives the output of the release, or a message that names the cause."""

import functools
import re
import shutil
from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import mlaquant
from mlaquant import InputError, check, generate, plan, quantize, validate
from tests.helpers.oracles import decoded, relative_error, sequences_of, whole_model, with_weights
from tests.helpers.releases import RELEASES, YARN, judge
from tests.helpers.toys import INDEX, editing, editing_json, json_of, make_toy, save_tokenizer, shards_of, tensors_of

RTN = {"format": "nvfp4a16", "method": "rtn"}
IDS = torch.arange(5, 45)[None]
L1 = "model.layers.1."
# What a config has only if it was loaded from the release's.
RELEASE_KEYS = {
    "deepseek_v4": ["compress_ratios", "num_hash_layers", "topk_method"],
    "kimi_linear": ["linear_attn_config", "first_k_dense_replace", "mla_use_nope"],
    "mimo_v2_flash": [
        *("hybrid_layer_pattern", "moe_layer_freq", "layernorm_epsilon", "sliding_window_size", "rope_theta"),
        *("swa_rope_theta", "swa_head_dim", "swa_v_head_dim", "swa_num_attention_heads", "swa_num_key_value_heads"),
        *("partial_rotary_factor", "add_swa_attention_sink_bias", "scoring_func", "topk_method"),
    ],
    "glm_52": ["scoring_func", "topk_method", "moe_layer_freq"],
    "glm_reap": ["first_k_dense_replace"],
    "qwen3_5_moe": [],
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A function that gives the output of a source that nothing has touched."""
    return functools.cache(lambda source: quantize(source, out := tmp_path_factory.mktemp("clean"), **RTN) and out)


@pytest.fixture
def v3(toy):
    return toy(shard_size="400KB")


def config_of(folder):
    return json_of(folder / "config.json")


def set_keys(folder, **keys):
    with editing_json(folder / "config.json") as config:
        config |= keys


def rename(folder, new_name):
    with editing(folder) as tensors:
        renamed = {new_name(name): x for name, x in tensors.items() if new_name(name)}
        tensors.clear()
        tensors |= renamed


def gives(source, out, expected):
    """The source's output is the expected one, tensor for tensor and key for key. Gives the warnings."""
    result = quantize(source, out, **RTN)
    assert result.passed and shards_of(out) == shards_of(expected) and config_of(out) == config_of(expected)
    return " ".join(result.warnings)


def refusals(source, out, reference_of=None):
    """The message, which every command that reads a source must give."""
    calls = [lambda: quantize(source, out, **RTN), lambda: plan(source), lambda: generate(source, "a")]
    messages = set()
    for call in calls + [lambda: validate(reference_of, reference=source)] * bool(reference_of):
        with pytest.raises(InputError) as refusal:
            call()
        messages.add(str(refusal.value))
    assert len(messages) == 1 and not out.exists()
    return messages.pop()


def rules(folder):
    return {(x.rule, x.severity) for x in check(folder, sample=0).findings if x.rule != "config-routing"}


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("name", RELEASE_KEYS)
def test_a_family_as_transformers_saves_it(release, clean, tmp_path, out, text, name, original_format):
    model, source = judge(released := release(name, quantized=False)), tmp_path / "saved"
    model.save_pretrained(source, save_original_format=original_format)
    save_tokenizer(source)
    with editing_json(source / "config.json") as config:
        for key in RELEASE_KEYS[name]:
            config.pop(key, None)
    result = quantize(source, out, **RTN)

    assert result.passed and not result.engines["vllm"].problems and not result.engines["sglang"].problems
    assert torch.allclose(judge(out)(IDS).logits, judge(clean(released))(IDS).logits, atol=1e-5)
    names = {x.replace("model.language_model.", "model.") for x in tensors_of(clean(released))}
    assert set(tensors_of(out)) <= names
    wanted = {key: RELEASES[name][key] for key in RELEASE_KEYS[name]}
    assert {key: config_of(out)[key] for key in wanted} == wanted
    assert not {"tensor-missing", "expert-missing"} & {rule for rule, _ in rules(source)}
    assert not {"mtp-missing", "tensor-names", "config-stale"} & {rule for rule, _ in rules(out)}
    if original_format:
        ids, measured = (
            sequences_of(source, text, 1, 32),
            validate(out, reference=source, text=text, samples=1, seq_len=32),
        )
        assert measured.reference_perplexity == pytest.approx(float(model(ids, labels=ids).loss.exp()), rel=1e-4)


@pytest.mark.parametrize("whole_config", [False, True])
def test_transformers_loads_a_text_only_qwen(release, tmp_path, out, whole_config):
    model = judge(release("qwen3_5_moe", quantized=False))
    model.save_pretrained(source := tmp_path / "saved")
    save_tokenizer(source)
    if whole_config:
        shutil.copy(release("qwen3_5_moe", quantized=False) / "config.json", source)
    assert quantize(source, out, format="int4", method="rtn").passed
    assert all(name.startswith(("model.layers.", "model.embed", "model.norm", "lm_head")) for name in tensors_of(out))
    loaded, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()) and config_of(out)["architectures"] == ["Qwen3_5MoeForCausalLM"]
    assert torch.allclose(loaded(IDS).logits, judge(out)(IDS).logits, atol=0.02)


def test_kimi_k25_as_transformers_saves_it(tmp_path, out):
    config = deepcopy(RELEASES["kimi_k25"]) | {"projection_hidden_size": 32}
    del config["auto_map"], config["text_config"]["quantization_config"]
    config["vision_config"] |= {"intermediate_size": 64, "num_hidden_layers": 1}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(config.pop("model_type"), **config)).eval()
    experts = model.requires_grad_(False).model.language_model.layers[1].mlp.experts
    model.save_pretrained(source := tmp_path / "saved")
    save_tokenizer(source)
    assert quantize(source, out, **RTN).passed
    assert config_of(out)["architectures"] == ["KimiK25ForConditionalGeneration"]
    tensors = tensors_of(out)
    assert {"mm_projector.pre_norm.weight", "vision_tower.patch_embed.proj.weight"} <= tensors.keys()
    loaded = judge(out)
    for ours, theirs in zip(loaded.model.layers[1].mlp.experts.parameters(), experts.parameters(), strict=True):
        assert relative_error(ours, theirs) < 0.11
        theirs.copy_(ours)
    assert torch.allclose(loaded(IDS).logits, model(IDS).logits, atol=1e-3)

    model.save_pretrained(source, save_original_format=False)
    assert "save_original_format" in refusals(source, tmp_path / "other")


def test_kimi_k25_without_its_tower(release, clean, tmp_path, out):
    source = shutil.copytree(whole := release("kimi_k25", quantized=False), tmp_path / "source")
    rename(source, lambda name: name.startswith("language_model.") and name)
    assert "text-only" in " ".join(quantize(source, out, **RTN).warnings)
    assert config_of(out)["architectures"] == ["DeepseekV3ForCausalLM"] and "model.norm.weight" in tensors_of(out)
    assert torch.equal(judge(out)(IDS).logits, judge(clean(whole))(IDS).logits)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: f"model.{name}",
        lambda name: f"pretrained_model.{name}",
        lambda name: "_fsdp_wrapped_module." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_names_under_a_wrapper(source, v3, clean, out, wrapped):
    rename(source, wrapped)
    set_keys(source, architectures=["FSDPDeepseekV3ForCausalLM"])
    with editing(source) as tensors:
        tensors["v_head.summary.weight"] = torch.ones(1, 128)
    warnings = gives(source, out, clean(v3))
    assert "wrapper" in warnings and "v_head.summary.weight" in warnings
    assert ("tensor-names", "error") in rules(source) and "tensor-missing" not in dict(rules(source))


def test_generate_reads_what_quantize_reads(source, v3):
    rename(source, lambda name: f"_orig_mod.{name}")
    set_keys(source, vocab_size=300, num_local_experts=256)
    texts = [generate(x, "river", max_tokens=4).token_ids for x in (source, v3)]
    assert texts[0] == texts[1]


def test_renaming_names_the_wrapper(toy, tmp_path, out):
    rename(source := shutil.copytree(toy("kimi_k2"), tmp_path / "source"), lambda name: f"module.{name}")
    with pytest.raises(InputError, match="has a wrapper's name"):
        mlaquant.rename(source, out, to="deepseek_v3")


def test_two_models_in_one_file(source, out):
    with editing(source) as tensors:
        both = {f"{role}.{name}": x.clone() for name, x in tensors.items() for role in ("student", "teacher")}
        tensors.clear()
        tensors |= both
    assert "several models, under student. and teacher." in refusals(source, out)


def test_a_decoder_saved_without_its_head(source, toy, clean, tmp_path, out):
    def alone(name):
        return name != "lm_head.weight" and name.removeprefix("model.")

    rename(source, alone)
    assert "saved as AutoModel" in refusals(source, out)
    rename(tied := shutil.copytree(toy("granitemoe"), tmp_path / "tied"), alone)
    set_keys(tied, architectures=["GraniteMoeModel"])
    gives(tied, out, clean(toy("granitemoe")))


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "checkpoint-500/default/adapter_model.bin"])
def test_an_adapter_beside_the_base(source, v3, out, file):
    (source / file).parent.mkdir(parents=True, exist_ok=True)
    save_file({f"base_model.model.{L1}self_attn.o_proj.lora_A.weight": torch.ones(8, 128)}, source / file)
    message = refusals(source, out, reference_of=v3)
    assert file in message and "merge_and_unload" in message
    assert ("adapter-unmerged", "warning") in rules(source)
    for path in [*source.glob("model*"), source / "config.json"]:
        path.unlink()
    assert "merge_and_unload" in refusals(source, out)
    with pytest.raises(InputError, match="merge_and_unload"):
        check(source)


def test_an_adapter_inside_the_weights(source, out):
    rename(source, lambda name: "base_model.model." + name.replace("o_proj.", "o_proj.base_layer."))
    assert "merge_and_unload" in refusals(source, out)
    assert "merge_and_unload" in check(source).findings[0].detail


def test_a_model_that_qlora_left_in_4_bits(source, out):
    with editing(source) as tensors:
        name = f"{L1}mlp.shared_experts.gate_proj.weight"
        tensors |= {name: torch.zeros(8192, 1, dtype=torch.uint8), f"{name}.absmax": torch.ones(256)}
    assert "bitsandbytes" in refusals(source, out)


def test_an_adapters_config_left_after_merging(source, v3, clean, out):
    (source / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    gives(source, out, clean(v3))
    assert not (out / "adapter_config.json").exists()


@pytest.mark.parametrize("shard_size", ["1GB", "700KB"])
def test_an_index_of_an_earlier_save(source, v3, clean, out, shard_size):
    index = (source / INDEX).read_bytes()
    make_toy(source, shard_size=shard_size)
    (source / INDEX).write_bytes(index)
    gives(source, out, clean(v3))
    assert [(x.rule, x.subject) for x in check(source, sample=0).findings if x.severity == "error"] == [
        ("index-invalid", INDEX)
    ]


def test_shards_saved_over_one_file(tmp_path, out):
    source = make_toy(make_toy(tmp_path / "source"), shard_size="400KB")
    assert "two saves" in refusals(source, out)
    assert [x.fix for x in check(source, sample=0).findings if x.severity == "error"] == ["remove the older save"]


@pytest.mark.parametrize(
    "keys",
    [
        {"n_routed_experts": 256},
        {"vocab_size": 300},
        {"num_nextn_predict_layers": 1},
        {"architectures": None},
        {"dtype": "float32"},
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_key_that_the_weights_show_to_be_stale(source, v3, clean, out, keys):
    set_keys(source, **keys)
    assert f"'{next(iter(keys))}'" in gives(source, out, clean(v3))


def test_a_stray_count_of_experts(release, tmp_path, out):
    source = shutil.copytree(sound := release("glm_52", quantized=False), tmp_path / "source")
    set_keys(source, num_experts=256)
    assert validate(sound, reference=source, samples=1, seq_len=32).kl < 1e-9
    with pytest.raises(InputError, match=r"No engine loads .* 'num_experts' is 256"):
        validate(source, reference=sound)
    assert quantize(source, out, **RTN).passed and AutoConfig.from_pretrained(out).n_routed_experts == 4
    found = check(source, sample=0).findings[0]
    assert (found.rule, found.severity, found.subject) == ("config-stale", "error", "'num_experts'")


def test_a_pruned_layer_that_the_lists_still_have(release, tmp_path, out):
    model = judge(released := release("kimi_linear", quantized=False))
    source = shutil.copytree(released, tmp_path / "source")
    rename(source, lambda name: not name.startswith(L1) and name.replace("layers.2.", "layers.1."))
    assert "'num_hidden_layers' is 3" in refusals(source, out)
    set_keys(source, num_hidden_layers=2)
    assert quantize(source, out, **RTN).passed
    linear = config_of(out)["linear_attn_config"]
    assert (linear["kda_layers"], linear["full_attn_layers"]) == ([1], [2])
    kept = judge(out).model.layers[1].self_attn.o_proj.weight
    assert torch.equal(kept, model.model.layers[2].self_attn.o_proj.weight)


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"num_hidden_layers": 1}, "'num_hidden_layers' is 1, but the weights have 2"),
        ({"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, "set it to 2"),
        ({"n_routed_experts": 2}, "has 4 experts, its router 4 rows, and the config counts 2 ('n_routed_experts')"),
        ({"n_routed_experts": 256, "n_group": 8}, "'n_group'"),
        ({"vocab_size": 400, "pad_token_id": 399}, "'pad_token_id' is 399"),
        ({"first_k_dense_replace": 2}, "'first_k_dense_replace' is 2"),
        ({"n_shared_experts": 0}, "'n_shared_experts' is 0"),
        ({"moe_intermediate_size": 64}, "'moe_intermediate_size'"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}, "'rope_theta' of 1000000.0 would be lost"),
    ],
)
def test_a_key_that_may_be_the_right_one(source, out, keys, words):
    set_keys(source, **keys)
    assert words in refusals(source, out)


@pytest.mark.parametrize("name", ["deepseek_v4", "mimo_v2_flash"])
def test_kinds_of_attention_follow_the_layers_that_are_left(release, tmp_path, out, name):
    source = shutil.copytree(release(name, quantized=False), tmp_path / "source")
    rename(
        source,
        lambda x: (
            not re.match(r"(model\.)?layers\.0", x)
            and re.sub(r"(?<!mtp\.layers\.)(?<=layers\.)\d", lambda n: str(int(n[0]) - 1), x)
        ),
    )
    set_keys(source, num_hidden_layers=2)
    assert quantize(source, out, **RTN).passed
    wanted = {
        "compress_ratios": [4, 128, 0],
        "num_hash_layers": 0,
        "hybrid_layer_pattern": [1, 1],
        "moe_layer_freq": [1, 1],
    }
    assert [config_of(out)[key] == x for key, x in wanted.items() if key in RELEASES[name]] == [True, True]


def test_one_table_resized(source, out):
    with editing(source) as tensors:
        tensors["lm_head.weight"] = tensors["lm_head.weight"][:300]
    assert "resize_token_embeddings" in refusals(source, out)


@pytest.mark.parametrize("dropped", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_tied_tables(source, out, dropped):
    """vLLM's DeepSeek class never ties, so the output needs both tensors."""
    set_keys(source, tie_word_embeddings=True)
    rename(source, lambda name: name != dropped and name)
    model = whole_model(source)
    assert quantize(source, out, **RTN).passed and config_of(out)["tie_word_embeddings"] == bool(dropped)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert torch.equal(tensors_of(out)[name].float(), model.get_parameter(name))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("empty_tensors", [True, False])
def test_no_shared_experts(toy, tmp_path, out, text, empty_tensors):
    model = whole_model(source := shutil.copytree(toy(n_shared_experts=0), tmp_path / "source"))
    rename(source, lambda name: (empty_tensors or "shared" not in name) and name)
    settings = {"format": "int4", "scope": "mlp"}
    planned, result = (
        plan(source, **settings),
        quantize(source, out, calibration=text, samples=1, seq_len=32, **settings),
    )
    assert result.passed and planned.quantized_matrices == result.quantized_matrices == 15
    loaded, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True, dtype=torch.float32)
    assert all(loaded.get_parameter(name).numel() == 0 for name in report["missing_keys"])
    assert not any("shared" in name for name in tensors_of(out))
    assert torch.allclose(
        loaded(IDS).logits, with_weights(whole_model(toy(n_shared_experts=0)), decoded(out))(IDS).logits, atol=0.02
    )
    ids, measured = (
        sequences_of(source, text, 1, 32),
        validate(source, reference=source, text=text, samples=1, seq_len=32),
    )
    assert measured.reference_perplexity == pytest.approx(float(model(ids, labels=ids).loss.exp()), rel=1e-4)
    assert generate(out, "river", max_tokens=2).token_ids
