"""Files that users keep must open whole in every later release.

`fixtures/v1` holds one of each format as commit e5bc70f wrote it. Never write them again: a new version of a format
gets a new folder. The model is a one-layer Mixtral with random weights, which the recipe describes. The commands:

    mlaquant quantize source checkpoint --recipe recipe.yaml
    mlaquant validate checkpoint --reference source --text text.txt --samples 2 --seq-len 96 --seed 3 --max-kl 0.5
        --min-top1 20% --decode-samples 1 --decode-tokens 2 --save-logits logits.json --report report.html
    mlaquant split checkpoint split --ranks 2 --redundant 2 --placement balanced
"""

import gzip
import shutil
from pathlib import Path

import pytest
import torch

from mlaquant import Gates, check, dequantize, load_recipe, merge, quantize, split, validate
from tests.helpers.mock_engine import serving
from tests.helpers.mock_hub import mock_hub
from tests.helpers.releases import judge
from tests.helpers.toys import editing, editing_json, json_of, same_bits, tensors_of

V1 = Path(__file__).parent / "fixtures/v1"
MANIFEST = json_of(V1 / "checkpoint/mlaquant.json")
RESULT = MANIFEST["validations"][0]["result"]
SPLIT = {"ranks": 2, "redundant": 2, "placement": "balanced"}
TEXT = {"text": V1 / "text.txt", "samples": 2, "seq_len": 96, "seed": 3, "device": "cpu"}


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(V1 / "checkpoint", tmp_path / "checkpoint")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """It stands in for the source, which is not stored. Nothing is recorded against a mere copy, so it has noise."""
    folder = tmp_path_factory.mktemp("stored") / "plain"
    dequantize(V1 / "checkpoint", folder)
    torch.manual_seed(0)
    with editing(folder) as tensors:
        tensors |= {name: x + 0.01 * torch.randn_like(x) for name, x in tensors.items() if ".experts." in name}
    return folder


def holds(now, stored):
    """Whether every stored value is still there. A later release may add keys."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


def test_a_recipe_gives_the_same_settings(plain, out, monkeypatch):
    monkeypatch.chdir(V1)
    recipe = load_recipe("recipe.yaml")
    assert recipe.gates == Gates(max_kl=0.5, min_top1=0.2)
    assert (recipe.eval_samples, recipe.eval_seq_len) == (2, 96)
    assert [Path(name).name for name in recipe.eval_text] == ["text.txt"]
    quantize(plain, out, recipe=recipe, device="cpu")
    written = json_of(out / "mlaquant.json")
    assert written["recipe"] == MANIFEST["recipe"] and MANIFEST["calibration"].items() <= written["calibration"].items()


def test_a_described_family_needs_no_recipe(checkpoint, plain):
    assert check(checkpoint, sample=0).passed
    assert tensors_of(plain)["model.layers.0.block_sparse_moe.experts.3.w2.weight"].shape == (32, 32)
    with editing_json(checkpoint / "config.json") as config:
        config["mlaquant_family"]["projections"] = ["w1", "w3", "w4"]
    assert not check(checkpoint, sample=0).passed


def test_passed_gates_still_allow_a_push(checkpoint, run, monkeypatch, tmp_path):
    push = ["push", checkpoint, "org/name", "--dry-run", "--require-gates"]
    with mock_hub(monkeypatch, tmp_path / "home"):
        assert run(*push).json["gates"] == "passed"
        with editing_json(checkpoint / "config.json") as config:
            config["rms_norm_eps"] = 0.1
        run(*push, code=1)


def test_a_manifest_loses_nothing_when_a_validation_is_added(checkpoint, plain):
    validate(checkpoint, plain, **TEXT)
    written = json_of(checkpoint / "mlaquant.json")
    assert written["validations"].pop()["result"]["kl"] != RESULT["kl"]
    assert holds(written, MANIFEST)


def test_an_expert_load_gives_the_same_placement(checkpoint, out):
    load = shutil.copy(checkpoint / "mlaquant-expert-load.json", out.with_name("load.json"))
    result = split(checkpoint, out, load=load, **SPLIT)
    busiest = 205 / 2 + 48 + 106
    assert result.imbalance == pytest.approx(busiest / 256)
    assert json_of(out / "mlaquant-split.json")["physical_to_logical"] == [[0, 2, 2, 0, 1, 3]]


def test_a_split_merges(checkpoint, out, tmp_path):
    """The shards are written again, and the stored manifest's checksums show that they are the same."""
    split(checkpoint, out, **SPLIT)
    shutil.copy(V1 / "mlaquant-split.json", out)
    merge(out, tmp_path / "merged")
    merged, original = tensors_of(tmp_path / "merged"), tensors_of(checkpoint)
    assert merged.keys() == original.keys() and all(same_bits(x, original[name]) for name, x in merged.items())


def test_saved_logits_are_compared_with_a_server(run, monkeypatch):
    monkeypatch.delenv("MLAQUANT_API_KEY", raising=False)
    with serving(judge(V1 / "checkpoint"), V1 / "checkpoint") as engine:
        result = run("validate", "--load-logits", V1 / "logits.json", "--endpoint", engine.url).json
    assert result["endpoint"]["steps"] == 2 and result["endpoint"]["server_to_runtime"]["distance"] < 1e-4
    verdicts = ("gates", "max_kl", "endpoint")
    assert holds(result, {key: value for key, value in RESULT.items() if key not in verdicts})


@pytest.mark.parametrize("name", ["report.html", "logits.json", "checkpoint"])
def test_a_result_serves_as_a_baseline(checkpoint, plain, tmp_path, name):
    (tmp_path / "report.html").write_bytes(gzip.decompress((V1 / "report.html.gz").read_bytes()))
    shutil.copy(V1 / "logits.json", tmp_path)
    result = validate(checkpoint, plain, gates=Gates(baseline=tmp_path / name, max_regression=0), **TEXT)
    stored = [RESULT[key] for key in ("kl", "kl_worst_window", "top1_agreement", "perplexity")]
    assert [gate.limit for gate in result.gates] == stored
