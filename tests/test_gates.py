import shutil
import subprocess
import sys

import pytest

from mlaquant import InputError, quantize, validate
from mlaquant.checkpoint.split_reader import open_model
from mlaquant.evaluate.record import recorded_evidence
from mlaquant.gates import Gates
from tests.toys import editing, editing_json

SMALL = {"samples": 2, "seq_len": 16}


@pytest.fixture(scope="module")
def quantized(toy, tmp_path_factory):
    quantize(toy(), folder := tmp_path_factory.mktemp("gates") / "quantized")
    return folder


@pytest.fixture
def own(quantized, out):
    return shutil.copytree(quantized, out)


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
    subprocess.run([sys.executable, "-c", "import sys, mlaquant.gates; assert 'torch' not in sys.modules"], check=True)


def test_only_gates_on_real_text_and_these_files_count(toy, own, text):
    def status_after(**options):
        validate(own, toy(), **SMALL, **options)
        return evidence(own).status

    assert evidence(own).status == "none" and status_after() == "none"
    assert status_after(max_kl=9) == "smoke_test" and not evidence(own).validations
    assert status_after(text=text, max_kl=0) == "failed" and "above --max-kl 0" in evidence(own).reason
    assert status_after(text=text) == "failed" and status_after(max_kl=9) == "failed"
    assert status_after(text=text, max_kl=9) == "passed" and len(evidence(own).validations) == 1
    assert status_after(max_kl=0) == "failed" and status_after(max_kl=9) == "passed"
    with editing(own) as tensors:
        tensors["model.norm.weight"] *= 2
    assert evidence(own).status == "stale" and not evidence(own).validations
    assert status_after(text=text) == "stale" and status_after(max_kl=9) == "smoke_test"


def test_a_manifest_without_gates_keeps_its_verdict(toy, own, text):
    kl = validate(own, toy(), text=text, max_kl=0, **SMALL).kl
    with editing_json(own / "mlaquant.json") as manifest:
        result = manifest["validations"][0]["result"]
        keys = list(result)
        manifest["validations"][0]["result"] = {key: result[key] for key in keys[: keys.index("endpoint") + 1]}
        del manifest["gates"]
    assert evidence(own).status == "failed" and evidence(own).validations[0].kl == kl
    validate(own, toy(), text=text, **SMALL)
    assert evidence(own).status == "failed" and quantize(toy(), own).nothing_to_do
    with editing_json(own / "mlaquant.json") as manifest:
        manifest["gates"] = [7]
    with pytest.raises(InputError, match="damaged"):
        evidence(own)
