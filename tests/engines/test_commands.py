"""The printed commands. scripts/test-engines gives them to the engines' own argument parsers."""

# ruff: noqa: RUF001

import json
import re
import shlex
import shutil

import pytest

from mlaquant import check, plan, rename
from tests.helpers.toys import add_mtp_layer, editing_json

SGLANG = 'python -m sglang.launch_server --model-path "$MODEL"'
TOOLS, REASONING = "--tool-call-parser", "--reasoning-parser"


def value(command, flag):
    words = shlex.split(command)
    return words[words.index(flag) + 1] if flag in words else None


@pytest.mark.parametrize(
    "settings, vllm, sglang",
    [
        ({}, "", ""),
        ({"tp": 2}, " --tensor-parallel-size 2", " --tp-size 2"),
        ({"ep": 2}, " --data-parallel-size 2 --enable-expert-parallel", " --tp-size 2 --ep-size 2 --attn-dp-size 2"),
        (
            {"tp": 2, "eplb": True, "format": "int4"},
            " --tensor-parallel-size 2 --enable-expert-parallel --enable-eplb --moe-backend triton",
            " --tp-size 2 --ep-size 2 --enable-eplb",
        ),
    ],
    ids=str,
)
def test_the_sizes_are_those_asked_for(toy, settings, vllm, sglang):
    engines = plan(toy(), layout="compressed-tensors", **settings).engines
    assert (engines["vllm"].command, engines["sglang"].command) == (f'vllm serve "$MODEL"{vllm}', SGLANG + sglang)


def test_ktransformers_gets_physical_cores_and_what_w4a4_needs(toy):
    command = plan(toy(), format="nvfp4").engines["ktransformers"].command
    assert command.startswith("KT_MXFP4_BACKEND=avx2 SGLANG_APPLY_CONFIG_BACKUP=none python ")
    assert value(command, "--quantization") == "modelopt_fp4"
    assert "lscpu -p=Core" in value(command, "--kt-cpuinfer")
    assert "lscpu -p=Node" in value(command, "--kt-threadpool-count")


@pytest.mark.parametrize(
    "family, template, names",
    [
        ("deepseek_v3", "{{ messages }}", [None] * 4),
        ("deepseek_v3", "<｜Assistant｜> <｜tool▁sep｜> ```json", ["deepseek_v3", None, "deepseekv3", None]),
        (
            "deepseek_v3",
            "<｜Assistant｜> <｜tool▁sep｜> ```json </think>",
            ["deepseek_v3", "deepseek_r1", "deepseekv3", "deepseek-r1"],
        ),
        (
            "deepseek_v3",
            "<｜Assistant｜> <｜tool▁sep｜> {% if thinking %} </think>",
            ["deepseek_v31", "deepseek_v3", "deepseekv31", "deepseek-v3"],
        ),
        ("kimi_k2", "<|im_middle|> <|tool_calls_section_begin|>", ["kimi_k2", None, "kimi_k2", None]),
        ("glm4_moe", "[gMASK] <think> <tool_call>{name}\n<arg_key>", ["glm45", "glm45", "glm", "glm45"]),
        ("glm4_moe", "[gMASK] <think> <tool_call>{name}<arg_key>", ["glm47", "glm45", "glm47", "glm45"]),
        ("qwen3_moe", "<tool_call> enable_thinking", ["hermes", "qwen3", "qwen", "qwen3"]),
        ("qwen3_moe", "<tool_call> <function=", ["qwen3_coder", None, "qwen3_coder", None]),
    ],
)
def test_the_chat_template_picks_the_parsers(toy, tmp_path, family, template, names):
    with editing_json(shutil.copytree(toy(family), tmp_path / "x") / "tokenizer_config.json") as settings:
        settings["chat_template"] = [{"name": "default", "template": template}]
    engines = check(tmp_path / "x", sample=0).verdicts
    assert [value(engines[x].command, flag) for x in ("vllm", "sglang") for flag in (TOOLS, REASONING)] == names
    assert ("--enable-auto-tool-choice" in engines["vllm"].command) == bool(names[0])


def test_a_template_file_wins_and_broken_settings_stop_nothing(toy, tmp_path):
    folder = shutil.copytree(toy("qwen3_moe"), tmp_path / "x")
    (folder / "chat_template.jinja").write_text("<tool_call>", "utf-16")
    (folder / "tokenizer_config.json").write_text("[1")
    assert value(check(folder, sample=0).verdicts["vllm"].command, TOOLS) == "hermes"


@pytest.mark.parametrize("family, speculates", [("deepseek_v3", True), ("deepseek_v2", False)])
def test_mtp_flags_need_the_layer_and_a_class_for_it(toy, tmp_path, family, speculates):
    engines = check(add_mtp_layer(shutil.copytree(toy(family), tmp_path / "x")), sample=0).verdicts
    assert json.loads(value(engines["vllm"].command, "--speculative-config") or "{}") == (
        {"method": "mtp", "num_speculative_tokens": 1} if speculates else {}
    )
    assert value(engines["sglang"].command, "--speculative-algorithm") == ("NEXTN" if speculates else None)
    with editing_json(shutil.copytree(toy(family), tmp_path / "y") / "config.json") as config:
        config["num_nextn_predict_layers"] = 1
    assert "--speculative" not in check(tmp_path / "y", sample=0).verdicts["vllm"].command


def test_v32_under_v3s_class_keeps_its_chat_encoding(toy, out):
    rename(toy("deepseek_v32"), out, to="deepseek_v3")
    modes = [value(check(x, sample=0).verdicts["vllm"].command, "--tokenizer-mode") for x in (toy("deepseek_v32"), out)]
    assert modes == [None, "deepseek_v32"]


@pytest.mark.parametrize(
    ("format", "flags"), [("nvfp4a16", {}), ("int4", {"vllm": "fp8", "ktransformers": "fp8_e4m3"})]
)
def test_an_fp8_cache_is_asked_for_where_the_engine_does_not_take_it_from_the_config(toy, format, flags):
    engines = plan(toy(), format=format, kv_cache="fp8", method="rtn").engines
    found = {name: re.search(r"--kv-cache-dtype (\S+)", x.command or "") for name, x in engines.items()}
    assert {name: x[1] for name, x in found.items() if x} == flags
