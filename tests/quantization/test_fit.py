"""--fit, --context and --max-size, against the files that are written and the caches that transformers fills."""

import json
import re
import shlex

import pytest
import torch

from mlaquant import InputError, Recipe, load_recipe, plan, quantize
from mlaquant.config.gpus import Gpus
from mlaquant.engines import evidence
from mlaquant.models import Architecture
from mlaquant.models.kv_cache import cache_size
from tests.helpers.named import make_named
from tests.helpers.oracles import whole_model
from tests.helpers.real_sizes import V3
from tests.helpers.source_hub import serving_source
from tests.helpers.toys import json_of

GIB = 2**30
SHALLOW = V3 | {"num_hidden_layers": 8}
"""About 42 GB in NVFP4."""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(SHALLOW))
    return tmp_path / "model.json"


def written(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("text", "number", "gib"),
    [
        ("4xRTX-PRO-6000", 4, 95),
        (" 4 X NVIDIA rtx_pro_6000 Blackwell", 4, 95),
        ("8\N{MULTIPLICATION SIGN}H100-80GB", 8, 80),
        ("2xA100-40GB", 2, 40),
        ("5090", 1, 32),
        ("2xDGX-Spark", 2, 119),
        ("2x96GiB", 2, 96),
        ("24GB", 1, 24),
        ("24 GB", 1, 24),
        ("8 H100s", 8, 80),
        ("h100x8", 8, 80),
        ("H100:4", 4, 80),
        ("L40S", 1, 45),
        ("8x NVIDIA H100 80GB HBM3", 8, 80),
        ("4xNVIDIA A100-SXM4-40GB", 4, 40),
        ("2x NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 2, 95),
        ("4x RTX 6000 Pro (96 GB)", 4, 95),
        ("NVIDIA RTX 6000 Ada Generation", 1, 48),
        ("8xH200 141GB", 8, 140),
        ("2x4090 48GB", 2, 48),
        ("GB10", 1, 119),
    ],
)
def test_gpus_as_people_write_them(text, number, gib):
    assert (Gpus.parse(text).number, Gpus.parse(text).gib) == (number, gib)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"fit": "4xH1000"}, "Did you mean 'H100'"),
        ({"fit": "0xH100"}, "from 1 to 1024"),
        ({"fit": "2x96"}, "2x96GiB"),
        ({"fit": "2x0GB"}, "2x96GiB"),
        ({"fit": "8xMI300X"}, "2x96GiB"),
        ({"fit": "2xH100", "tp": 4}, "--tp 4 needs 4 GPUs"),
        ({"fit": "2x" + "9" * 400 + "GB"}, "2x96GiB"),
        ({"fit": "H100", "engine": ["ktransformers"]}, "Give --max-size"),
        ({"context": "long"}, "128k"),
        ({"context": 0}, "128k"),
        ({"context": "1.5"}, "128k"),
        ({"max_size": "350"}, "its unit"),
    ],
)
def test_bad_budgets_are_refused(setting, words):
    with pytest.raises(InputError, match=words):
        Recipe(**setting)


def test_tokens_and_labels_are_read_alike_everywhere():
    recipe = Recipe(decode_context="32K", long_tokens="1.5k", layer_format="*.o_proj=INT4_G128")
    assert (recipe.decode_context, recipe.long_tokens, recipe.layer_format) == (32768, 1536, {"*.o_proj": "int4-g128"})


def test_a_recipe_holds_a_budget(tmp_path):
    (tmp_path / "r.yaml").write_text("fit: 4xH100\ncontext: 128K\nmax-size: 350 GB\n")
    recipe = load_recipe(tmp_path / "r.yaml").override({"scope": "all"})
    assert (recipe.fit, recipe.context, recipe.max_size) == ("4xH100", 131072, 350 * 10**9)


def test_the_size_is_never_exceeded_down_to_the_least_that_is_named(toy, tmp_path):
    def size_within(budget):
        assert quantize(toy(), tmp_path / str(budget), method="rtn", max_size=budget).passed
        return written(tmp_path / str(budget))

    with pytest.raises(InputError, match="least size") as refusal:
        size_within(1000)
    rounded, exact = re.search(r"is (.*) \(([\d,]+) bytes", str(refusal.value)).groups()
    least = int(exact.replace(",", ""))
    assert size_within(least) == least <= Recipe(max_size=rounded).max_size
    with pytest.raises(InputError, match="least size"):
        size_within(least - 1)
    assert [x.name for x in tmp_path.iterdir()] == [str(least)]
    for budget in (int(1.2 * least), int(1.9 * least)):
        assert 0.97 * budget < (size := size_within(budget)) <= budget
        assert size_within(size - 1) < size


def test_what_is_given_stays(toy):
    planned = plan(toy(), max_size=1, scope="mlp", format="int4")
    assert planned.fits is False and not planned.choices and planned.command is None
    assert (planned.recipe["scope"], planned.recipe["group_size"]) == ("mlp", 128)
    assert plan(toy()).fits is None


def test_a_source_keeps_its_fp8_and_its_four_bit_codes(release, out):
    assert plan(release("deepseek_v32"), max_size="1TB").recipe["rest"] == "fp8"
    result = quantize(release("kimi_k25"), out, max_size="1TB")
    assert result.carried_matrices == result.quantized_matrices > 0


def test_the_gpus_generation_decides_what_loads(release, toy):
    source, asked = release("deepseek_v32"), {"format": "int4", "method": "search"}
    for engines, rest in (([], None), (["sglang"], None), (["vllm"], "fp8")):
        planned = plan(source, fit="A100", engine=engines, **asked)
        assert planned.recipe.get("rest") == rest and planned.engines["sglang"].loads == (rest is None)
    assert plan(source, fit="H100", engine=["sglang"], **asked).recipe["rest"] == "fp8"
    assert plan(toy(), fit="H100", format="w4a8", engine=["sglang"]).fits
    with pytest.raises(InputError, match="needs Hopper"):
        plan(toy(), fit="B200", format="w4a8", engine=["sglang"])


def test_a_budget_loses_no_server_and_needs_no_data_without_cause(toy):
    in_fp8 = plan(toy(), format="nvfp4", rest="fp8")
    tight = in_fp8.output_bytes
    assert in_fp8.engines["sglang"].loads is False
    assert plan(toy(), format="nvfp4", max_size=tight).engines["sglang"].loads
    planned = plan(toy(), layout="modelopt", method="rtn", max_size=tight)
    assert planned.fits and not planned.recipe.get("rest")


def test_pruning_is_not_offered_where_a_mix_of_4_bits_fits(toy):
    source = toy(intermediate_size=192)  # so groups of 128 do not fit every matrix
    planned = plan(source, max_size=plan(source, format="int4", group_size=64, scope="all").output_bytes - 5000)
    assert planned.fits and planned.engines["sglang"].loads and not planned.pruned


def test_warnings_are_of_the_named_engine_and_of_a_choice_that_fits(toy):
    size = plan(toy(), scope="all").output_bytes
    planned = plan(toy(), max_size=int(0.8 * size), engine=["vllm"])
    assert planned.engines["sglang"].loads is False and "sglang" not in " ".join(planned.warnings).lower()
    assert "Nothing that SGLang loads fits" not in " ".join(plan(toy(), max_size=1).warnings)


def test_a_source_that_fits_as_it_is_gets_a_warning(toy):
    size = written(toy())
    for budget, fits in (({"max_size": size}, True), ({"max_size": int(0.9 * size)}, False), ({"fit": "L4"}, True)):
        assert ("fits this budget as it is" in " ".join(plan(toy(), **budget).warnings)) == fits


def test_large_mtp_layers_are_named_as_a_way_to_a_smaller_size(config):
    planned = plan(config, max_size="1GB", engine=["sglang"])
    assert "--quantize-mtp" in planned.shortfall
    assert plan(config, max_size=int(0.9 * planned.output_bytes), engine=["sglang"], quantize_mtp=True).fits


def test_a_mix_that_only_vllm_has_loaded_is_offered(tmp_path, monkeypatch):
    source = make_named(tmp_path, "gemma4")
    known = evidence.loaded()["Gemma4ForConditionalGeneration"]
    monkeypatch.setitem(known, "sglang", [kind for kind in known["sglang"] if not re.search("mix|int8|FP8|unq", kind)])
    budget = int(1.05 * plan(source).output_bytes)
    portable, for_vllm = plan(source, max_size=budget), plan(source, max_size=budget, engine=["vllm"])
    assert portable.output_bytes < 0.97 * budget < for_vllm.output_bytes <= budget
    assert "--engine vllm spends more" in " ".join(portable.warnings) and portable.engines["sglang"].loads


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe"])
def test_the_cache_is_that_of_the_model(toy, family):
    model, config = whole_model(toy(family)), json_of(toy(family) / "config.json")
    numbers = []
    for name, module in model.named_modules():
        if name.endswith(("kv_a_proj_with_mqa", "k_proj", "v_proj")):
            module.register_forward_hook(lambda _, __, output: numbers.append(output.numel()))
    model(torch.zeros(1, 7, dtype=torch.long))
    architecture = Architecture.from_config(config, "toy")
    assert cache_size(architecture, 1, False)(7) == 2 * cache_size(architecture, 1, True)(7) == 2 * sum(numbers)
    divided = 1 if family == "deepseek_v3" else config["num_key_value_heads"]
    assert cache_size(architecture, 8, False)(7) == 2 * sum(numbers) // divided


def test_a_sliding_window_stops_growing(release):
    config = json_of(release("mimo_v2_flash") / "config.json")
    size = cache_size(Architecture.from_config(config, "toy"), 1, False)
    entry = 2 * config["num_key_value_heads"] * (config["head_dim"] + config["v_head_dim"])
    assert size(50_001) - size(50_000) == config["hybrid_layer_pattern"].count(0) * entry < size(2) - size(1)


def test_plan_gives_the_room_left_and_both_commands(config, run):
    planned = run("plan", config, "--fit", "2xRTX-5090", "--context", "128k").json
    best = planned["choices"][0]
    assert planned["fits"] and best["settings"]["tp"] == best["gpus"] == 2
    free = int(0.9 * 32 * GIB) - 2 * GIB - best["weight_bytes_per_card"]
    assert best["kv_tokens"] == free // (8 * 576 * 2) >= 131072
    assert "--max-model-len 131072" in planned["engines"]["vllm"]["command"]
    assert "--context-length 131072" in planned["engines"]["sglang"]["command"]
    again = run("plan", config, *shlex.split(planned["command"])[4:]).json
    assert (again["recipe"], again["choices"][0]) == (planned["recipe"], best)


def test_where_nothing_fits_plan_says_what_would(config):
    asked = {"engine": ["sglang"], "context": "1M"}
    planned = plan(config, fit="40GiB", **asked)
    assert planned.fits is False
    context, gpus = re.search(r"short.* --context (\w+), or with (.*?)\.", planned.shortfall).groups()
    assert plan(config, fit="40GiB", **asked | {"context": context}).fits and plan(config, fit=gpus, **asked).fits
    assert planned.pruned.flags in planned.shortfall and not planned.recipe.get("prune")
    assert plan(config, fit="40GiB", prune=planned.pruned.settings["prune"], **asked).fits
    assert "163,840 tokens" in " ".join(planned.warnings)


def test_the_job_prints_commands_for_its_gpus(toy, out):
    result = quantize(toy(), out, fit="2xDGX-Spark", context=64)
    assert result.fit.gpus == 2 and result.passed
    assert all(x in result.engines["vllm"].command for x in ("--max-model-len 64", "--nnodes 2"))


def test_a_hub_source_is_refused_before_its_weights_are_downloaded(source, tmp_path, out, monkeypatch, capfd):
    with serving_source(source, tmp_path, monkeypatch, capfd) as hub:
        assert "least size" in hub.run("quantize", "org/toy@v1", out, "--max-size", "10kB", code=2)
    assert set(hub.fetched) == {"config.json"} and not out.exists()
