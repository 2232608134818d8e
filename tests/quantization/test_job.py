"""One command from the source to the push, against the mock of the Hub on loopback."""

import json
import random
import shutil
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import mlaquant
from mlaquant import Gates, InputError, Recipe, load_recipe
from mlaquant.eval import generative, validator
from tests.helpers.mock_hub import READ_TOKEN, mock_hub
from tests.helpers.processes import ENVIRONMENT, PIPES
from tests.helpers.toys import add_mtp_layer, editing, editing_json, files_of, json_of, shards_of

EXAMPLES = Path(__file__).parents[2] / "examples"
REPO = "org/toy"
WAITS = """
import os, sys, time
from mlaquant import Progress
from mlaquant.cli.main import main

def wait(_, __, step):
    if step == "layer 0" and os.environ.get("RANK", "0") == "0":
        os.write(1, b"waiting\\n")
        for _ in range(6000):  # one long sleep can miss the signal, which cli/test_signals.py is about
            time.sleep(0.1)

Progress.advance = wait
main(sys.argv[1:])
"""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def recipe(tmp_path, text):
    settings = {"method": "rtn", "eval_text": str(text), "eval_samples": 2, "eval_seq_len": 96, "push": REPO}
    settings |= {"gates": {"max_kl": 1, "min_top1": "10%"}, "private": True, "junit": str(tmp_path / "gates.xml")}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "job.yaml"


@pytest.fixture
def job(hub, run, source, out, recipe):
    return lambda *flags, code=0: run("quantize", source, out, "--recipe", recipe, *flags, code=code).json


@pytest.fixture
def measured(monkeypatch):
    """What has been run on a model, in order."""
    calls = []
    for owner, name in ((validator, "teacher_forced"), (generative.GenerativeEval, "run")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, real=real, name=name: calls.append(name) or real(*x))
    return calls


def published(hub, name=REPO):
    return {path: data for path, data in hub.repos[name].files().items() if path != ".gitattributes"}


def test_of_three_jobs_only_the_good_one_publishes(hub, run, source, recipe, tmp_path):
    broken = shutil.copytree(source, tmp_path / "broken")
    shard = max(broken.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])

    def job(source, name, *flags, code):
        return run(
            "quantize", source, tmp_path / f"{name}-out", "--recipe", recipe, "--push", f"org/{name}", *flags, code=code
        )

    failed = job(source, "failing", "--max-kl", 1e-9, code=1)
    assert failed.json["push"] is None and "above --max-kl" in failed.err
    assert "<failure" in (tmp_path / "gates.xml").read_text()
    assert shard.name in job(broken, "broken", code=2).json["error"] and not hub.writes

    good = job(source, "good", code=0).json
    assert list(hub.repos) == ["org/good"] and hub.repos["org/good"].private
    assert published(hub, "org/good") == files_of(tmp_path / "good-out")
    assert good["check"]["passed"] and good["push"]["gates"] == "passed"
    assert f"{good['validation']['kl']:.4g}" in published(hub, "org/good")["README.md"].decode()


def test_again_it_does_only_what_is_left(hub, job, out, measured, tmp_path, monkeypatch):
    monkeypatch.setattr("mlaquant.eval.report.page.datetime", SimpleNamespace(now=lambda _: datetime(2026, 1, 1)))
    report = ["--report", tmp_path / "report.html"]
    first = job(*report, "--max-kl", 1e-9, code=1)
    shards, failed_page = shards_of(out), report[1].read_text()

    hub.faults["/commit/"] = [403]
    assert "refused" in job(*report, code=2)["error"]
    mended = job(*report)
    assert mended["nothing_to_do"] and not mended["push"]["nothing_to_do"] and report[1].read_text() != failed_page
    assert mended["validation"]["details"] == first["validation"]["details"]

    times, page = {x: x.stat().st_mtime_ns for x in out.iterdir()}, report[1].read_text()
    hub.requests.clear()
    report[1].unlink()
    assert job(*report)["push"]["nothing_to_do"] and job()["push"]["nothing_to_do"] and not hub.writes
    assert times == {x: x.stat().st_mtime_ns for x in out.iterdir()} and report[1].read_text() == page

    assert job("--push", "org/other")["nothing_to_do"] and published(hub, "org/other") == published(hub)
    assert measured == ["teacher_forced"] and shards_of(out) == shards

    (tmp_path / ".mlaquant-report.html.json").write_text("{")
    job(*report, "--no-push")
    assert measured == ["teacher_forced"] * 2 and report[1].read_text() == page


def test_tasks_and_drafts_are_reused_only_where_they_are_the_same(job, source, measured):
    add_mtp_layer(source)
    tasks = ["--no-push", "--tasks", "arithmetic", "--task-max-tokens", 2, "--task-samples"]
    draft = ["--min-draft-acceptance", 0, "--decode-samples", 1, "--decode-tokens", 3]
    first = job(*tasks, 2, *draft)["validation"]
    assert [x["gate"] for x in first["gates"]] == ["max_kl", "min_top1", "min_draft_acceptance"]
    assert job(*tasks, 2, *draft)["validation"] == first
    drafts_alone = job("--no-push", *draft)["validation"]
    assert drafts_alone["decode"] == first["decode"] and not drafts_alone["tasks"]
    assert job(*tasks, 2, *draft)["validation"] == first and measured == ["teacher_forced", "run"]
    job(*tasks, 2, *draft, "--draft-tokens", 2)
    assert job(*tasks, 3)["validation"]["tasks"][0]["samples"] == 3 and measured == [
        "teacher_forced",
        "run",
        "run",
        "run",
    ]


def test_an_output_from_before_gates_is_up_to_date(hub, job, source, out, text, measured):
    mlaquant.quantize(source, out, method="rtn", validate=True, eval_text=text, eval_samples=2, eval_seq_len=96)
    with editing_json(out / "mlaquant.json") as manifest:
        del manifest["gates"], manifest["validations"][0]["reference_fingerprint"]
        for key in ("gates", "text_digest", "details"):
            del manifest["validations"][0]["result"][key]
        assert manifest["recipe"].keys() == {"format", "group_size", "layout", "scope", "include", "exclude", "method"}
    done = job()
    assert done["nothing_to_do"] and done["push"]["gates"] == "passed" and measured == ["teacher_forced"]


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--min-top1", "95"], "from 0 to 1"),
        (["--max-regression", "1%"], "needs --baseline"),
        (["--baseline", "absent.html"], "absent.html"),
        (["--eval-text", "absent.txt"], "absent.txt"),
        (["--eval-samples", 10_000], "longer text"),
        (["--tasks", "arithmetc"], "Did you mean 'arithmetic'"),
        (["--tasks", "json", "--min-task-score", "arithmetic=0.5", "--task-samples", 1], "not among --tasks"),
        (["--min-draft-acceptance", 0.5], "no MTP layer"),
        (["--report", __file__], "was not written by --report"),
        (["--push", "no-org"], "not a Hub id"),
        (["--base-model", "a b"], "--base-model"),
        (["--no-validate"], "drop --no-validate"),
        (["--push", "org/public"], "is public"),
        (["--push", "org/taken"], "--push-overwrite"),
    ],
)
def test_what_is_cheap_to_refuse_is_refused_before_any_work(hub, refused, toy, recipe, flags, words):
    hub.add("org/public")
    hub.add("org/taken", {"config.json": b"{}"}, private=True)
    assert words in refused(toy(), "--recipe", recipe, *flags) and not hub.writes


@pytest.mark.parametrize("token, words", [("", "No token"), ("hf_wrong", "refused"), (READ_TOKEN, "only read")])
def test_a_bad_token_is_refused_before_the_source_is_fetched(hub, refused, recipe, monkeypatch, token, words):
    monkeypatch.setenv("HF_TOKEN", token)
    assert words in refused("org/source", "--recipe", recipe)
    assert not any("org/source" in request for request in hub.requests)


def test_a_push_needs_gates_and_real_text(hub, refused, toy, text):
    assert "set a gate" in refused(toy(), "--push", REPO, "--eval-text", text)
    assert "need --push: --private" in refused(toy(), "--private") and not hub.requests
    assert "smoke test" in refused(toy(), "--push", REPO, "--max-kl", 1)


def test_overwrite_alone_does_not_replace_a_published_model(hub, job, out):
    job()
    before = published(hub)
    assert "--push-overwrite" in job("--method", "search", "--overwrite", code=2)["error"] and published(hub) == before
    assert job("--method", "search", "--push-overwrite")["nothing_to_do"] and published(hub) == files_of(out) != before


@pytest.mark.parametrize(
    "change, flags, words",
    [
        ({"moe_layer_freq": [0, 1]}, [], "moe_layer_freq"),
        ({"rope_interleave": False}, ["--engine", "vllm"], "rope_interleave"),
        ({"first_k_dense_replace": 0}, [], "model.layers.0.mlp"),
        ({"kv_lora_rank": 64}, [], "kv_a_"),
    ],
)
def test_a_fault_of_the_source_is_not_copied(source, refused, change, flags, words):
    with editing_json(source / "config.json") as config:
        config |= change
    assert not mlaquant.check(source, engine=flags[1:], sample=0).passed
    assert words in refused(source, *flags)


def test_an_output_that_fails_check_exits_1_and_is_not_pushed(hub, job, monkeypatch):
    """No source is known to get past the earlier tests, so the fault is put in after the writing."""

    def damaged_check(folder, **options):
        with editing(folder) as tensors:
            tensors["model.layers.1.mlp.experts.0.gate_proj.weight_scale_2"] *= 2
        return mlaquant.check(folder, **options)

    monkeypatch.setattr("mlaquant.quantization.quantize.check", damaged_check)
    done = job(code=1)
    assert done["check"]["findings"][0]["rule"] == "fused-scale" and not hub.writes


def test_settings_that_no_server_loads_are_written_on_demand_but_never_pass(hub, run, refused, release, recipe, out):
    flags = ["--format", "int4", "--method", "rtn", "--allow-unloadable"]
    assert "V4 class" in refused(release("deepseek_v4"), "--recipe", recipe, *flags)
    done = run("quantize", release("deepseek_v4"), out, *flags, code=1)
    assert "fails 'mlaquant check'" in done.err and (out / "config.json").exists()


def test_flags_override_gates_one_by_one(tmp_path):
    path = tmp_path / "r.yaml"
    path.write_text("Gates:\n  Max-KL: 1e-3\n  max_task_drop: {json: 5%}\nmin-top1: 90%\npush: a/b\ntasks: true")
    recipe = load_recipe(path).override({"max_kl": 0.5, "push": False})
    assert recipe == Recipe(gates=Gates(max_kl=0.5, min_top1=0.9, max_task_drop={"json": 0.05}), tasks=True)


@pytest.mark.parametrize(
    "text, words",
    [
        ("gates:\n  max_kl: 1\n  max_kl: 2", "twice, the second time on line 3"),
        ("gates:\n  min_task_score: {json: 1, json: 0}", "twice"),
        ("max_kl: 1\ngates: {max_kl: 2}", "twice"),
        ("gates: {max_lk: 1}", "Did you mean 'max_kl'"),
        ("gates: [max_kl]", "key: value"),
        ("push: true", "'push'"),
        ("private: 'no'", "true or false"),
        ("trust_remote_code: true", "Give --trust-remote-code on the command line"),
    ],
)
def test_bad_recipes(tmp_path, text, words):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        load_recipe(tmp_path / "r.yaml")


def test_what_follows_the_writing_is_no_part_of_its_recipe():
    rng, base = random.Random(0), Recipe(format="int4", calibration="a.txt", seed=3)
    later = {"max_kl": 1, "eval_text": "b.txt", "eval_seed": 5, "tasks": True, "push": REPO, "report": "r.html"}
    for _ in range(20):
        assert base.override(dict(rng.sample(sorted(later.items()), 3))).resolved() == base.resolved()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.usefixtures("preloaded")
def test_sigterm_stops_at_a_point_that_resumes(toy, out, tmp_path, ranks):
    source, script = toy(num_hidden_layers=6), tmp_path / "waits.py"
    script.write_text(WAITS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    job = [script, "quantize", source, out, "--method", "rtn", "--device", "cpu", "--json"]
    environment = ENVIRONMENT | {"PYTHONPATH": str(EXAMPLES.parent)}
    with subprocess.Popen([sys.executable, *torchrun * (ranks > 1), *job], env=environment, **PIPES) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGTERM)
        printed, errors = process.communicate(timeout=120)
    assert json.loads(printed)["exit_code"] == 143 and errors.count("Stopped by SIGTERM") == ranks, errors
    assert process.returncode != 0 if ranks > 1 else process.returncode == 143 and "Traceback" not in errors
    assert not (out / "config.json").exists()

    assert mlaquant.quantize(source, out, method="rtn", device="cpu").resumed_layers == 1
    mlaquant.quantize(source, tmp_path / "whole", method="rtn", device="cpu")
    assert shards_of(out) == shards_of(tmp_path / "whole") and json_of(out / "mlaquant.json")["complete"]


def test_the_example_workflow_keeps_expressions_out_of_the_shell_and_its_recipes_may_push():
    job = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]["quantize"]
    scripts = [step["run"] for step in job["steps"] if "run" in step]
    assert scripts and not any("${{" in script for script in scripts)
    for name in job["strategy"]["matrix"]["recipe"]:
        recipe = load_recipe(EXAMPLES / "recipes" / f"{name}.yaml")
        assert recipe.gates and recipe.eval_text and recipe.validates
