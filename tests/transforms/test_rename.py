"""Renaming: the same model under another name, or a refusal with the reason."""

import errno
import os
import re
import shutil
from copy import deepcopy
from fnmatch import fnmatchcase
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from mlaquant import InputError, Progress, ResourceError, quantize, rename
from mlaquant.checkpoint.location import Location
from mlaquant.transforms.rename.configs import check_rewrite, rewritten_configs
from tests.helpers.oracles import whole_model
from tests.helpers.runtime_toys import followed, logits_of, random_prompts, session_of
from tests.helpers.toys import INDEX, editing, editing_json, files_of, json_of, same_bits, shards_of, tensors_of

V3, GLM, WRAPPER = "deepseek_v3", "glm4_moe_lite", "language_model."
VISION = ("vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight")
PROMPT, ANSWER = random_prompts(40, 2)  # longer than the toy's index_topk
SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "n_routed_experts": 8,
    "moe_intermediate_size": 32,
    "kv_lora_rank": 16,
}
INDEXER = {"index_topk": 8, "index_n_heads": 2, "index_head_dim": 16}
AUTO_MAP = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}


@pytest.fixture
def glm(toy, tmp_path):
    """In several shards, and with as few keys as GLM's own code needs."""
    folder = shutil.copytree(toy(GLM, shard_size="400KB"), tmp_path / "glm")
    with editing_json(folder / "config.json") as config:
        for key in ("first_k_dense_replace", "n_group", "topk_group", "routed_scaling_factor", "rms_norm_eps"):
            del config[key]
    return folder


def wrapped(text, folder):
    """A Kimi K2 checkpoint as K2.5 holds it. Vision tensors share a shard with text, and have one of their own."""
    shutil.copytree(text, folder, ignore=shutil.ignore_patterns("*.safetensors*", "mlaquant*", "config.json"))
    config = json_of(text / "config.json") | {"auto_map": AUTO_MAP}
    outer = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "pad_token_id": 7}
    write(folder / "config.json", outer | {"text_config": config, "vision_config": {"patch_size": 14}})
    tensors = {WRAPPER + name: x for name, x in tensors_of(text).items()}
    first = {name: x for name, x in tensors.items() if ".layers.0." in name}
    rest = {name: x for name, x in tensors.items() if name not in first}
    shards = [first, {VISION[0]: torch.ones(3, 4)}, rest | {VISION[1]: torch.ones(5)}]
    names = [f"model-{number}-of-3.safetensors" for number in (1, 2, 3)]
    for name, shard in zip(names, shards, strict=True):
        save_file(shard, folder / name)
    write(folder / INDEX, {"weight_map": {x: name for name, shard in zip(names, shards, strict=True) for x in shard}})
    return folder


def write(path, content):
    path.write_text("{}")
    with editing_json(path) as data:
        data |= content


def our_logits(folder):
    return followed(session_of(folder), [PROMPT], [ANSWER])


def assert_same_model(before, after):
    torch.testing.assert_close(logits_of(whole_model(after), PROMPT), logits_of(whole_model(before), PROMPT))
    assert torch.equal(our_logits(after), our_logits(before))


def assert_same_tensors(before, after):
    expected, got = tensors_of(before), tensors_of(after)
    assert got.keys() == expected.keys() == json_of(after / INDEX)["weight_map"].keys()
    assert all(same_bits(got[name], x) for name, x in expected.items())


def test_glm_gets_the_keys_that_v3_would_read_otherwise(glm, out, run):
    before = files_of(glm)
    done = run("rename", glm, out, "--to", "DeepSeek_V3")
    needed = {"model_type": V3, "architectures": ["DeepseekV3ForCausalLM"], "first_k_dense_replace": 1}
    needed |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    assert needed.items() <= json_of(out / "config.json").items()
    assert_same_model(glm, out)
    assert files_of(glm) == before and shards_of(out) == shards_of(glm)
    assert done.json["linked_shards"] == len(shards_of(glm)) > 1
    assert 'scoring_func: added as "sigmoid"' in done.err and done.err.count("not sparse") == 3


def test_every_default_of_glm_survives():
    config = SIZES | {"model_type": GLM}
    renamed = rewritten_configs({"config.json": config}, V3)["config.json"]
    was, now = (AutoConfig.for_model(**x).to_dict() for x in (config, renamed))
    assert {key for key in was.keys() & now.keys() if was[key] != now[key]} == {"model_type", "architectures"}


def test_v32_changes_in_its_architecture_alone_and_stays_sparse(toy, out):
    source = toy("deepseek_v32")
    report = rename(source, out, to=V3).rewrite
    assert json_of(out / "config.json") == json_of(source / "config.json") | {
        "architectures": ["DeepseekV3ForCausalLM"]
    }
    assert_same_model(source, out)
    assert all(found.sparse for found in report.engines.values()) and "--tokenizer-mode" in " ".join(report.notes)
    with pytest.raises(InputError, match="nothing to rename"):
        rename(out, out.with_name("again"), to=V3)


def test_kimi_loses_its_model_code_and_keeps_its_tokenizer(toy, tmp_path, out):
    source = shutil.copytree(toy("kimi_k2"), tmp_path / "kimi")
    (source / "tokenization_kimi.py").write_text("raise SystemExit\n")
    with editing_json(source / "config.json") as config:
        config |= {"auto_map": AUTO_MAP, "index_topk": None}
    rename(source, out, to=V3)
    config = json_of(out / "config.json")
    assert config["model_type"] == V3 and not config.keys() & {"auto_map", "index_topk"}
    for name in ("tokenization_kimi.py", "tokenizer.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes() and not (out / name).samefile(source / name)
    assert_same_model(toy("kimi_k2"), out)


@pytest.mark.parametrize("to", ["kimi_k2", V3])
def test_k25_becomes_its_text_model(toy, tmp_path, out, to):
    text = toy("kimi_k2")
    result = rename(wrapped(text, tmp_path / "k25"), out, to=to)
    config = json_of(out / "config.json")
    assert (config["model_type"], "auto_map" in config, config["pad_token_id"]) == (to, to == "kimi_k2", 7)
    assert not config.keys() & {"text_config", "vision_config"}
    assert sorted(shards_of(out)) == [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert (result.rewritten_shards, result.dropped_tensors, result.renamed_tensors) == (2, 2, len(tensors_of(text)))
    assert_same_tensors(text, out)
    assert_same_model(text, out)


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_a_quantized_k25_gets_the_patterns_of_its_text_model(toy, tmp_path, out, layout):
    def prefixed(patterns):
        texts = [f"re:{re.escape(WRAPPER)}{x[3:]}" if x.startswith("re:") else WRAPPER + x for x in patterns]
        return texts + (["vision_tower*", "mm_projector*"] if layout == "modelopt" else ["re:vision_tower.*"])

    text = tmp_path / "text"
    quantize(toy("kimi_k2"), text, layout=layout, method="rtn", device="cpu")
    source = wrapped(text, tmp_path / "k25")
    with editing_json(source / "config.json") as config:
        inner = config["text_config"]["quantization_config"]
        config["quantization_config"] = inner | {"ignore": prefixed(inner["ignore"])}
        inner["ignore"] = ["stale"]
    if layout == "modelopt":
        with editing_json(source / "hf_quant_config.json") as side:
            side["quantization"]["exclude_modules"] = prefixed(side["quantization"]["exclude_modules"])
    rename(source, out, to=V3)
    assert json_of(out / "config.json")["quantization_config"] == json_of(text / "config.json")["quantization_config"]
    if layout == "modelopt":
        assert json_of(out / "hf_quant_config.json") == json_of(text / "hf_quant_config.json")
    assert_same_tensors(text, out)
    assert torch.equal(our_logits(out), our_logits(text))


MODULES = ["lm_head", "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.o_proj"]
MODULES += ["model.layers.1.mlp.experts.0.up_proj", "model.layers.1.self_attn.o_proj"]


def renamed_quantization(quantization):
    configs = {"config.json": {"model_type": "kimi_k25", "text_config": SIZES | {"model_type": "kimi_k2"}}}
    configs["config.json"]["text_config"]["quantization_config"] = quantization
    untouched = deepcopy(configs)
    result = rewritten_configs(configs, V3, [*VISION, *(f"{WRAPPER}{module}.weight" for module in MODULES)])
    assert configs == untouched
    return result["config.json"]["quantization_config"]


@pytest.mark.parametrize(
    "pattern",
    [
        "language_model.lm_head",
        "language_model.model.layers.1.self_attn*",
        "*.lm_head",
        "*.model.layers.0.*",
        "re:.*self_attn.*",
        r"re:.*\.lm_head$",
        r"re:^language_model\.model\.layers\.\d+\.mlp\.experts.*",
        "re:language_model.model.layers.0.*",
        "re:.*language_model.*o_proj",
        r"re:(vision_tower|language_model\.lm_head).*",
    ],
)
def test_a_pattern_matches_the_same_tensors(pattern):
    def matches(pattern, name):
        return bool(re.match(pattern[3:], name)) if pattern.startswith("re:") else fnmatchcase(name, pattern)

    (new,) = renamed_quantization({"ignore": [pattern]})["ignore"]
    expected = [module for module in MODULES if matches(pattern, WRAPPER + module)]
    assert expected and [module for module in MODULES if matches(new, module)] == expected


def test_patterns_change_wherever_a_format_keeps_them():
    eight = {"quant_algo": "FP8"}
    assert renamed_quantization(
        {
            "ignore": ["lm_head", "re:(?!language_model).*", "vision_tower.absent", "language_model.layers.0.mlp*"],
            "config_groups": {"text": {"targets": ["Linear"]}, "vision": {"targets": ["re:.*wqkv"]}},
            "quantized_layers": {"model.language_model.layers.1.mlp.experts": eight, "mm_projector.proj.0": eight},
            "dynamic": {r"-:language_model\.lm_head": {}},
            "block_name_to_quantize": "language_model.model.layers",
            "weight_block_size": [128, 128],
        }
    ) == {
        "ignore": ["lm_head", "model.layers.0.mlp*"],
        "config_groups": {"text": {"targets": ["Linear"]}},
        "quantized_layers": {"model.layers.1.mlp.experts": eight},
        "dynamic": {"-:lm_head": {}},
        "block_name_to_quantize": "model.layers",
        "weight_block_size": [128, 128],
    }


@pytest.mark.parametrize(("pattern", "reason"), [(r"re:\w+\.lm_head", "treat lm_head differently"), ("re:(", "is no")])
def test_a_pattern_that_cannot_be_carried_over_is_refused(pattern, reason):
    with pytest.raises(InputError, match=f"config.json: the quantization pattern .*{reason}"):
        renamed_quantization({"ignore": [pattern]})


@pytest.mark.parametrize(
    ("keys", "dense"),
    [
        ({"mlp_layer_types": ["dense", "dense", "sparse", "sparse"]}, 2),
        ({"moe_layer_freq": [0, 0, 0, 1]}, 3),
        ({"first_k_dense_replace": 0}, 0),
        ({}, 1),
    ],
)
def test_the_dense_prefix_is_spelled_as_the_engines_read_it(keys, dense):
    config = rewritten_configs({"config.json": SIZES | {"model_type": GLM} | keys}, V3)["config.json"]
    assert (config["first_k_dense_replace"], config["moe_layer_freq"]) == (dense, 1)


@pytest.mark.parametrize(
    ("family", "to", "keys", "reason"),
    [
        ("glm_moe_dsa", "deepseek_v32", INDEXER, "indexer by another RoPE"),
        ("deepseek_v4", V3, {}, "compressed attention"),
        ("kimi_k3", V3, {}, "linear attention"),
        ("deepseek_v2", V3, {}, "softmax"),
        ("qwen3_moe", V3, {"kv_lora_rank": None}, "not MLA"),
        (V3, V3, {}, "nothing to rename"),
        (V3, "deepseek_v32", {}, "known to be sound are deepseek_v32 -> deepseek_v3"),
        (None, V3, {}, "'model_type' must be a name"),
        (GLM, "llama", {}, "only to deepseek_v3"),
        (GLM, V3, {"mlp_layer_types": ["dense", "sparse", "dense", "sparse"]}, "no prefix"),
        (GLM, V3, {"mlp_layer_types": ["dense"]}, "each of 4 layers"),
        (GLM, V3, {"mlp_layer_types": ["sparse"] * 4, "first_k_dense_replace": 1}, "0 by 'mlp_layer_types'"),
        (GLM, V3, {"first_k_dense_replace": "1"}, "whole number"),
        (GLM, V3, {"moe_layer_freq": 2}, "no prefix"),
        (GLM, V3, {"rope_interleave": False}, "always interleaves"),
        (GLM, V3, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "'partial_rotary_factor'"),
        (GLM, V3, {"scoring_func": "softmax"}, "'scoring_func' is 'softmax'"),
        (GLM, V3, {"kv_lora_rank": None}, "would not find MLA"),
        (GLM, V3, INDEXER, "would build an indexer"),
        ("kimi_k2", V3, {"topk_method": "greedy"}, "'topk_method' is 'greedy'"),
        ("deepseek_v32", V3, INDEXER | {"index_topk": None}, "no 'index_topk'"),
        ("kimi_k25", V3, {"text_config": {"model_type": "qwen3"}}, "'text_config' must hold"),
    ],
)
def test_an_unsound_rewrite_is_refused_before_any_download(tmp_path, out, run, monkeypatch, family, to, keys, reason):
    config = SIZES | {"model_type": family} | keys
    (source := tmp_path / "source").mkdir()
    write(source / "config.json", config)
    monkeypatch.setattr(Location, "fetch", lambda *_: pytest.fail("weights were asked for"))
    assert reason in run("rename", source, out, "--to", to, code=2).json["error"] and not out.exists()
    with pytest.raises(InputError, match=f"^there: .*{re.escape(reason)}"):
        check_rewrite(config, to, "there")


def test_tensors_that_contradict_the_config_are_refused(glm, toy, tmp_path, out):
    with editing_json(glm / "config.json") as config:
        config["mlp_layer_types"] = ["sparse", "sparse"]
    with pytest.raises(InputError, match=r"model\.layers\.0\.\* has no experts"):
        rename(glm, out, to=V3)
    source = wrapped(toy("kimi_k2"), tmp_path / "k25")
    for name, reason in (("audio.weight", "audio.weight is none of"), (f"{WRAPPER}layers.1.mlp.gate.weight", "both")):
        with editing(source) as tensors:
            tensors.pop("audio.weight", None)
            tensors[name] = torch.ones(1)
        with pytest.raises(InputError, match=reason):
            rename(source, out, to=V3)
    assert not out.exists()


def test_any_format_passes_with_its_calibration_record(glm, tmp_path, out):
    ours = tmp_path / "ours"
    quantize(glm, ours, method="rtn", device="cpu", layout="modelopt")
    with editing(ours) as tensors:
        tensors["model.layers.0.mlp.up_proj.qweight"] = tensors.pop("model.layers.0.mlp.up_proj.weight").int()
    with editing_json(ours / "mlaquant.json") as manifest:
        manifest["calibration"] = record = {"digest": "0", "samples": 1, "seq_len": 2, "sketch": "ff:AAA="}
    (ours / "mlaquant-expert-load.json").write_text('{"version":1}')
    rename(ours, out, to=V3)
    assert json_of(out / "mlaquant.json")["calibration"] == record
    for name in ("mlaquant-expert-load.json", "hf_quant_config.json"):
        assert (out / name).read_bytes() == (ours / name).read_bytes()
    assert json_of(out / "config.json")["quantization_config"] == json_of(ours / "config.json")["quantization_config"]


def test_links_go_to_the_files_behind_a_hub_snapshot(glm, tmp_path, out):
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in glm.iterdir():
        (snapshot / path.name).symlink_to(f"../glm/{path.name}")
    rename(snapshot, out, to=V3)
    assert not any(path.is_symlink() for path in out.iterdir())
    assert {x.name for x in glm.iterdir() if x.samefile(out / x.name)} == shards_of(glm).keys()


def test_damage_that_reached_the_hub_cache_through_a_link_is_not_linked_again(glm, out, monkeypatch):
    monkeypatch.setattr("mlaquant.transforms.rename.rename.locate", lambda name: Location(name, glm, name))
    monkeypatch.setattr(Location, "fetch", lambda *_: None)
    rename("org/toy", out, to=V3)
    shard = min(out.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    with pytest.raises(InputError, match="download it again"):
        rename("org/toy", out, to=V3)
    assert not (out / "config.json").exists()


def test_links_need_no_room_and_copies_do(glm, tmp_path, out, monkeypatch):
    def no_link(*_):
        raise OSError(errno.EXDEV, "another device")

    with monkeypatch.context() as patch:
        free = 16 * 2**20 + sum(map(len, shards_of(glm).values())) // 2
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
        assert rename(glm, tmp_path / "linked", to=V3).copied_shards == 0
        monkeypatch.setattr(os, "link", no_link)
        with pytest.raises(ResourceError, match="Too little disk"):
            rename(glm, out, to=V3)
    assert not list(out.iterdir())
    assert rename(glm, out, to=V3).copied_shards == len(shards_of(glm)) and shards_of(out) == shards_of(glm)


def test_a_stopped_job_resumes_and_a_finished_one_is_mended(glm, out):
    class Stop(Progress):
        def advance(self, amount, step):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rename(glm, out, to=V3, progress=Stop())
    assert not (out / "config.json").exists()
    assert rename(glm, out, to=V3).resumed_shards >= 1  # they are written side by side
    assert rename(glm, out, to=V3).nothing_to_do
    first, second, *others = sorted(out.glob("*.safetensors"))
    for path in (first, second, out / "tokenizer.json"):
        path.unlink()
    second.write_bytes(b"damaged")
    assert rename(glm, out, to=V3).resumed_shards == len(others)
    assert shards_of(out) == shards_of(glm) and (out / "tokenizer.json").is_file()


def test_another_job_needs_overwrite_and_never_alters_the_source(glm, toy, tmp_path, out):
    rename(glm, out, to=V3)
    shard = min(glm.glob("*.safetensors"))
    changed = {name: x + 1 for name, x in load_file(shard).items()}
    shard.unlink()
    save_file(changed, shard, {"format": "pt"})
    with pytest.raises(InputError, match=f"weights have changed, in {shard.name}.*--overwrite"):
        rename(glm, out, to=V3)
    rename(glm, out, to=V3, overwrite=True)
    assert shards_of(out) == shards_of(glm)

    before = files_of(glm)
    rename(wrapped(toy("kimi_k2"), tmp_path / "k25"), out, to="kimi_k2", overwrite=True)
    assert files_of(glm) == before
    assert_same_tensors(toy("kimi_k2"), out)
    with pytest.raises(InputError, match="has to 'kimi_k2', not 'deepseek_v3'"):
        rename(tmp_path / "k25", out, to=V3)


def test_a_foreign_folder_and_the_source_are_refused(glm, out):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    for folder, reason in ((out, "did not write"), (glm, "overlaps")):
        with pytest.raises(InputError, match=reason):
            rename(glm, folder, to=V3, overwrite=True)
