"""What mlaquant says that an engine loads, against what scripts/test-engines stored of the real engines."""

import shutil
from collections import defaultdict
from importlib import import_module

import pytest

from mlaquant import check, plan, quantize, split
from mlaquant.engines.evidence import loaded
from tests.helpers.processes import ROOT
from tests.helpers.toys import FAMILIES, add_mtp_layer, editing_json


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return import_module("engines.cases")


@pytest.fixture
def works(cases):
    """By engine and case, whether each run of the engine itself went well."""
    found = defaultdict(list)
    for result in import_module("engines.results").stored():
        if result.evidence != "read" and not cases.CASES[result.case].damage:
            found[result.engine, result.case].append(result.works)
    return found


@pytest.fixture
def verdicts(cases, toy, release, tmp_path):
    def get(case):
        if case.family == cases.LARGE:  # this and the next with whole FP8 blocks
            source = toy(**cases.LARGE_SIZES, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
        elif case.family == "kimi_k3":
            source = release(case.family, quantized=False, routed_expert_hidden_size=128)
        else:
            source = toy(case.family) if case.family in FAMILIES else release(case.family, quantized=False)
        if case.draft:
            source = add_mtp_layer(shutil.copytree(source, tmp_path / "drafted", dirs_exist_ok=True))
        sizes = {"tp": case.ranks, "ep": case.ranks} if case.split else {}
        return plan(source, **case.options | sizes, method="rtn", allow_unloadable=True).engines

    return get


def test_nothing_is_said_to_load_that_the_engine_only_failed_on(cases, works, verdicts):
    failed = [key for key, outcomes in works.items() if not any(outcomes)]
    assert failed
    for engine, name in failed:
        verdict = verdicts(case := cases.CASES[name])[engine]
        assert not verdict.loads or (case.flagless and verdict.flags), (engine, name)


def test_a_format_is_said_to_load_only_where_the_engine_took_it(cases, works, verdicts):
    said = [(engine, name) for name in cases.FORMATS for engine, x in verdicts(cases.CASES[name]).items() if x.loads]
    tried = {engine for engine, _ in works}
    assert {"vllm", "sglang"} <= tried and not [key for key in said if key[0] in tried and not any(works[key])]


def test_a_mix_is_said_to_load_where_the_servers_took_it(cases, works, verdicts):
    names = [name for name, case in cases.CASES.items() if "layer_format" in case.options and not case.damage]
    for name in (name for name in names if cases.CASES[name].family == cases.LARGE):
        found = verdicts(cases.CASES[name])
        for engine in ("vllm", "sglang"):
            assert found[engine].loads is any(works[engine, name]), (engine, name)


def test_a_class_is_listed_for_the_engines_that_took_it(cases, works):
    for family, name in {"granitemoe": "GraniteMoeForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}.items():
        took = {engine for (engine, case), x in works.items() if cases.CASES[case].family == family and all(x)}
        assert loaded()[name].keys() == took


def test_a_class_that_was_never_run_is_unknown_and_passes_no_engine_flag(source, out, tmp_path, run, refused):
    with editing_json(source / "config.json") as config:
        config["architectures"] = ["NovelForCausalLM"]
    message = refused(source, "--engine", "vllm", "--method", "rtn")
    assert "not known to load" in message and "NovelForCausalLM" in message
    made = quantize(source, out, method="rtn")
    assert made.check.passed and [made.engines[x].loads for x in ("vllm", "sglang")] == [None, None]
    named = check(out, engine=["sglang"], sample=0)
    assert not named.passed and named.engines == {"sglang": False} and made.check.engines["sglang"] is True
    assert split(out, tmp_path / "parts", ranks=2).engines["vllm"].loads is None
    for command in (["plan", source], ["split", out, tmp_path / "refused", "--ranks", 2]):
        assert "NovelForCausalLM" in run(*command, "--engine", "vllm", code=2).json["error"]
