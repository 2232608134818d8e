import json
import math
import random
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from xml.etree import ElementTree

import pytest
import torch

from mlaquant import CheckFailed, InputError, quantize, validate
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.split_reader import open_model
from mlaquant.config.gates import Gates
from mlaquant.eval.judging import judge
from mlaquant.eval.store.baseline import Baselines
from mlaquant.eval.store.entries import Entries
from mlaquant.eval.store.evidence import recorded_evidence
from tests.helpers.sessions import forbid_work
from tests.helpers.toys import add_mtp_layer, editing, editing_json

SMALL = {"samples": 2, "seq_len": 96}


@pytest.fixture(scope="module")
def quantized(toy, tmp_path_factory):
    quantize(toy(), folder := tmp_path_factory.mktemp("gates") / "quantized")
    return folder


@pytest.fixture
def own(quantized, out):
    return shutil.copytree(quantized, out)


@pytest.fixture(scope="module")
def drafting(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafting")
    quantize(add_mtp_layer(shutil.copytree(toy(), folder / "source")), folder / "out")
    return folder / "out", folder / "source"


@pytest.fixture(scope="module")
def measured(drafting, text):
    """The gates alone turn on the draft and the task."""
    gates = {"min_draft_acceptance": 0, "max_task_drop": "Arithmetic=10%"}
    sizes = {"decode_samples": 2, "decode_tokens": 4, "task_samples": 2, "task_max_tokens": 2}
    return validate(*drafting, text=text, gates=gates, **sizes, **SMALL)


@pytest.fixture
def planted(measured):
    (task,) = measured.tasks
    return replace(
        measured,
        passed=True,
        kl=0.02,
        kl_worst_window=0.07,
        top1_agreement=0.93,
        perplexity=10.3,
        reference_perplexity=10.0,
        tasks=[
            replace(task, score=0.85, reference_score=0.9),
            replace(task, name="mine.csv", score=1, reference_score=1),
        ],
        decode=replace(measured.decode, draft_acceptance=0.7, reference_draft_acceptance=0.8),
    )


def failed(result):
    return [gate.figure for gate in result.gates if not gate.passed]


def evidence(folder):
    return recorded_evidence(open_model(folder))


def test_gates_read_the_same_from_a_recipe_and_from_flags():
    recipe = Gates.from_mapping({"Max-KL": "1e-2", "min_top1": "95%", "min_task_score": {"*": 0.5, "a=b.csv": "7%"}})
    assert recipe == Gates(max_kl=0.01, min_top1=0.95, min_task_score=("0.5", "a=b.csv=0.07"))
    assert recipe.override({"max_kl": 0, "min_top1": None}).settings() == recipe.settings() | {"max_kl": 0}
    assert Gates(max_kl=0) and not Gates.from_mapping(None) and not Gates(max_task_drop=())


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"max_kll": 1}, "Did you mean 'max_kl'"),
        ({"max_kl": 1, "MAX-KL": 2}, "twice"),
        ({"max_kl": True}, "--max-kl must be a number"),
        ({"max_kl": "nan"}, "finite"),
        ({"max_kl": 10**400}, "finite"),
        ({"max_window_kl": -1}, "0 or more"),
        ({"min_top1": 95}, "from 0 to 1"),
        ({"max_task_drop": "json"}, "must be a number"),
        ({"min_task_score": ["json=0.5", "JSON=0.6"]}, "two limits"),
        ({"baseline": 3}, "name a file"),
        (["max_kl"], "key: value"),
    ],
)
def test_a_bad_gate_is_named(settings, words):
    with pytest.raises(InputError, match=words):
        Gates.from_mapping(settings)


def test_gates_need_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, mlaquant.config.gates; assert 'torch' not in sys.modules"], check=True
    )


def test_only_gates_on_real_text_and_these_files_count(toy, own, text):
    def status_after(**options):
        validate(own, toy(), **SMALL, **options)
        return evidence(own).status

    def on_real_text():
        return [x for x in Entries.read(Manifest.load(own)).on_files(evidence(own).files) if not x.result.smoke_test]

    assert evidence(own).status == "none" and status_after() == "none"
    assert status_after(max_kl=9) == "smoke_test" and not on_real_text()
    assert status_after(text=text, max_kl=0) == "failed" and "above --max-kl 0" in evidence(own).reason
    assert status_after(text=text) == "failed" and status_after(max_kl=9) == "failed"
    assert status_after(text=text, max_kl=9) == "passed" and len(on_real_text()) == 1
    assert status_after(max_kl=0) == "failed" and status_after(max_kl=9) == "passed"
    with editing(own) as tensors:
        tensors["model.norm.weight"] *= 1.1
    assert evidence(own).status == "stale" and not on_real_text()
    assert status_after(text=text) == "stale" and status_after(max_kl=9) == "smoke_test"


def test_a_damaged_verdict_is_named(own):
    with editing_json(own / "mlaquant.json") as manifest:
        manifest["gates"] = [7]
    with pytest.raises(InputError, match="damaged"):
        evidence(own)


def test_a_gate_turns_on_what_it_needs(measured):
    assert [task.name for task in measured.tasks] == ["arithmetic"]
    assert {x.figure: x.value for x in measured.gates} == {
        "Drop on arithmetic": None,  # the toy cannot add
        "Draft acceptance": measured.decode.draft_acceptance,
    }


@pytest.mark.parametrize(
    "gate, edge, figure",
    [
        ("max_kl", 0.02, "KL"),
        ("max_window_kl", 0.07, "KL of the worst window"),
        ("min_top1", 0.93, "Top-1 agreement"),
        ("max_perplexity", 10.3, "Perplexity"),
        ("max_perplexity_increase", 0.03, "Increase in perplexity"),
        ("min_task_score", 0.85, "Score on arithmetic"),
        ("max_task_drop", 0.05, "Drop on arithmetic"),
        ("min_draft_acceptance", 0.7, "Draft acceptance"),
        ("max_draft_drop", 0.1, "Drop in draft acceptance"),
    ],
)
def test_each_gate_holds_at_its_limit_and_fails_past_it(planted, gate, edge, figure):
    assert judge(planted, Gates(**{gate: edge})).passed
    result = judge(planted, Gates(**{gate: edge * (0.999 if gate.startswith("max") else 1.001)}))
    assert not result.passed and failed(result) == [figure]


def test_a_tasks_own_limit_wins_and_a_missing_figure_fails(planted):
    assert judge(planted, Gates(min_task_score=[1, "arithmetic=0.8"])).passed
    bare = replace(planted, tasks=[], decode=None, kl=math.nan)
    assert len(failed(judge(bare, Gates(max_kl=1, min_task_score=0, min_draft_acceptance=0)))) == 3
    smoke = judge(replace(planted, smoke_test=True), Gates(min_task_score="mine.csv=1", min_draft_acceptance=0))
    assert [gate.smoke_test for gate in smoke.gates] == [False, True]


def test_every_figure_is_held_against_a_baseline(planted):
    def against(tolerance=None, **changes):
        return judge(replace(planted, **changes), Gates(max_regression=tolerance), planted)

    assert len(against(0).gates) == 7 and against(0).passed and against(kl=0.0209, top1_agreement=0.89).passed
    assert failed(against(kl=0.0211, top1_agreement=0.88)) == ["KL", "Top-1 agreement"]
    assert against("10%", kl=0.0211).passed
    lower = replace(planted.tasks[0], score=0.8)
    assert failed(against(tasks=[lower, planted.tasks[1]])) == ["Score on arithmetic"]
    other = against(tasks=[replace(lower, digest="other problems"), planted.tasks[1]])
    assert other.passed and "Score on arithmetic" in other.warnings[-1]


def test_a_baseline_in_each_form(toy, own, text, tmp_path, run):
    command = ["validate", own, "--reference", toy(), "--text", text, "--samples", 2, "--seq-len", 96]
    first = run(*command, "--report", page := tmp_path / "new" / "report.html").json
    (printed := tmp_path / "printed.json").write_text(json.dumps(first), "utf-16")
    keys = list(first)
    (old := tmp_path / "old.json").write_text(json.dumps({key: first[key] for key in keys[: keys.index("gates")]}))
    earlier = shutil.copytree(own, tmp_path / "earlier")
    for path in (page, printed, old, earlier):
        assert Baselines.load(path).choose("any", first["text_digest"], (2, 96)).kl == first["kl"]
    assert len(run(*command, "--baseline", old, "--max-regression", 0).json["gates"]) == 4
    (other := tmp_path / "other.txt").write_text("Quite different words. " * 9)
    assert "another text" in run(*command, "--text", other, "--baseline", old, code=1).err
    assert "other tokens" in run(*command, "--text", other, "--baseline", page, code=2).err
    with editing(own) as tensors:
        tensors["model.layers.1.mlp.experts.0.down_proj.weight_scale_2"] *= 3
    assert "worse than the baseline's" in run(*command, "--baseline", page, code=1).err
    assert evidence(own).status == "failed"


def test_a_damaged_baseline_is_refused_or_still_works(planted, tmp_path):
    draw, path, refusals = random.Random(0), tmp_path / "baseline.json", 0
    for _ in range(200):
        data = json.loads(json.dumps(asdict(planted)))
        place = draw.choice([data, data, data["decode"], data["tasks"][0], data["gates"][0]])
        place[draw.choice([*place, "version"])] = draw.choice([None, "x", [], {}, [1], math.inf, 0, -1, 10**400])
        path.write_text(json.dumps(data))
        try:
            baseline = Baselines.load(path).choose("any", planted.text_digest, (2, 96))
        except InputError as error:
            refusals += str(path) in str(error)
        else:
            assert json.dumps(asdict(judge(planted, Gates(), baseline)), allow_nan=False)
    assert refusals > 30


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--min-top1", 95], "from 0 to 1"),
        (["--max-regression", "1%"], "needs --baseline"),
        (["--baseline", "absent.json"], "absent.json"),
        (["--baseline", "notes.html"], "not a report"),
        (["--baseline", "r.html", "--report", "r.html"], "both name"),
        (["--junit", "r", "--summary", "r"], "both name"),
        (["--report", "notes.html"], "not written by --report"),
        (["--report", "notes.html/r.html"], "not a folder"),
        (["--summary", ""], "--summary is empty"),
        (["--summary", "."], "name of a file"),
        (["--tasks", "arithmetic", "--task-samples", 1, "--max-task-drop", "aritmetic=0"], "mean 'arithmetic'"),
        (["--min-draft-acceptance", 0.5], "no MTP layer"),
        (["--no-cache", "--cache-dir", "x"], "no effect"),
    ],
)
def test_bad_gates_and_paths_are_refused_before_any_work(toy, run, tmp_path, monkeypatch, flags, words):
    forbid_work(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.html").write_text("<p>mine</p>")
    assert words in run("validate", toy(), "--reference", toy(), *flags, code=2).json["error"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.html": "<p>mine</p>"}


def test_several_checkpoints_each_get_a_verdict(toy, own, text, tmp_path, run, monkeypatch):
    broken, worse = (shutil.copytree(own, tmp_path / name / "out") for name in ("a", "b"))
    with editing(broken) as tensors:
        tensors["model.layers.1.input_layernorm.weight"].fill_(torch.nan)
    with editing(worse) as tensors:
        tensors["model.layers.1.mlp.experts.0.down_proj.weight_scale_2"] *= 1.2
    alone = validate(own, toy(), text=text, **SMALL)
    (summary := tmp_path / "step").write_text("Earlier output")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    flags = ["--reference", toy(), "--text", text, "--samples", 2, "--seq-len", 96, "--max-kl", alone.kl * 1.01]
    flags += ["--junit", xml := tmp_path / "gates.xml", "--report", page := tmp_path / "page", "--summary", summary]
    done = run("validate", broken, worse, own, *flags, code=1)

    names = [x["name"] for x in done.json["checkpoints"]]
    assert names == ["a/out", "b/out", f"{tmp_path.name}/out"] and not done.json["passed"]
    assert done.json["checkpoints"][2]["validation"]["kl"] == alone.kl < done.json["kl"]
    assert "a/out: The checkpoint gives NaN" in done.err and "b/out: KL" in done.err
    assert [evidence(x).status for x in (broken, worse, own)] == ["failed", "failed", "passed"]
    root = ElementTree.parse(xml).getroot()
    assert (root.get("tests"), root.get("failures")) == ("3", "2")
    assert [(x.get("name"), len(x.findall("testcase/failure"))) for x in root] == [*zip(names, [1, 1, 0], strict=True)]
    assert summary.read_text().startswith("Earlier output\n") and "2 of 3 checkpoints failed" in summary.read_text()
    assert "Size against KL" in page.read_text() and str(tmp_path) not in page.read_text()
    baselines = Baselines.load(page)
    assert baselines.choose(names[2], alone.text_digest, (2, 96)).kl == alone.kl
    with pytest.raises(InputError, match="but not c"):
        baselines.choose("c", alone.text_digest, (2, 96))
    assert "twice" in run("validate", own, own, *flags, code=2).err
    with pytest.raises(CheckFailed, match="layer 1"):
        validate(broken, toy(), junit=xml, **SMALL)
    assert "layer 1" in ElementTree.parse(xml).find(".//failure").get("message")


@pytest.mark.parametrize("field, value", [("from_the_future", 1), ("kl", "0.1"), ("faults", {"unknown": "x"})])
def test_a_damaged_or_newer_result_is_named(toy, own, text, field, value):
    validate(own, toy(), text=text, max_kl=9, **SMALL)
    with editing_json(own / "mlaquant.json") as manifest:
        manifest["validations"][0]["result"][field] = value
    with pytest.raises(InputError, match=rf"mlaquant\.json is damaged \('validations\.0\.result\.{field}.*upgrade"):
        evidence(own)
