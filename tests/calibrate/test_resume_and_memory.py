"""Calibrated jobs that are killed, or short of memory or disk."""

import os
import re
import shutil
import subprocess
import sys
from collections import namedtuple
from dataclasses import replace
from itertools import count

import pytest
import torch

from mlaquant import InputError, ResourceError, quantize
from mlaquant.algorithms.calibrated import ExpertStatistics
from mlaquant.calibrate import layer, passes
from mlaquant.quantization import calibrated
from tests.helpers.interrupting import interrupt
from tests.helpers.toys import editing, files_of, shards_of


@pytest.fixture(scope="module")
def job(toy, data):
    return {"source": toy(num_hidden_layers=6), "scope": "mlp", "format": "nvfp4", "device": "cpu", **data}


@pytest.fixture(scope="module")
def clean(job, tmp_path_factory):
    folders = {method: tmp_path_factory.mktemp(method) / "out" for method in ("gptq", "guided")}
    for method, folder in folders.items():
        quantize(output=folder, method=method, **job)
    return folders


@pytest.fixture
def layers_run(monkeypatch):
    """The layers that are run, each with its direction."""
    calls = []
    for name, real in (("forward", layer.LayerPass.forward), ("backward", layer.LayerPass.backward)):

        def counted(self, *args, name=name, real=real):
            calls.append(f"{name[0]}{self._layer.index}")
            return real(self, *args)

        monkeypatch.setattr(layer.LayerPass, name, counted)
    return calls


@pytest.mark.parametrize(
    "method, step, save_seconds, resumed, expected",
    [
        ("gptq", "layer 3", 0, 4, "f4 f5"),
        ("gptq", "layer 3", 1e9, 4, "f0 f1 f2 f3 f4 f5"),
        ("guided", "layer 2 forward pass", 0, 0, "f3 f4 f5 b5 b4 b3 b2 b1 b0"),
        ("guided", "layer 3", 0, 3, "b2 b1 b0"),
        ("guided", "layer 3", 1e9, 3, "f5 b5 b4 b3 b2 b1 b0"),
    ],
)
def test_a_stopped_run_goes_on_to_the_same_bytes(
    job, clean, out, monkeypatch, layers_run, method, step, save_seconds, resumed, expected
):
    monkeypatch.setattr(passes, "SAVE_SECONDS", save_seconds)
    interrupt(step=step, output=out, method=method, **job)
    finished = {path: path.stat().st_mtime_ns for path in out.glob("*.safetensors")}
    assert not (out / "config.json").exists()
    layers_run.clear()
    assert quantize(output=out, method=method, **job).resumed_layers == resumed
    assert " ".join(layers_run) == expected
    assert files_of(out) == files_of(clean[method])
    assert all(path.stat().st_mtime_ns == time for path, time in finished.items())
    assert list(out.parent.iterdir()) == [out]
    layers_run.clear()
    assert quantize(output=out, method=method, **job).nothing_to_do and not layers_run


@pytest.mark.parametrize("save_seconds, before, after", [(0, "f0 f1 f2 f3", "f4 f5"), (1e9, "f0 f1 f2 f3 f4", None)])
def test_a_layer_is_flushed_during_the_next_unless_the_passes_saved_their_place(
    job, clean, out, monkeypatch, layers_run, save_seconds, before, after
):
    monkeypatch.setattr(calibrated, "_OVERLAPPING", ("cpu",))
    monkeypatch.setattr(passes, "SAVE_SECONDS", save_seconds)
    interrupt(step="layer 3", output=out, method="gptq", **job)
    assert " ".join(layers_run) == before
    layers_run.clear()
    assert quantize(output=out, method="gptq", **job).resumed_layers == 4
    assert " ".join(layers_run) == (after or "f0 f1 f2 f3 f4 f5") and files_of(out) == files_of(clean["gptq"])


@pytest.mark.parametrize("line", ["layer 1 forward pass done", "layer 4 done"])
@pytest.mark.usefixtures("preloaded")
def test_a_killed_process_resumes(job, clean, out, line):
    flags = [x for key, value in job.items() if key != "source" for x in (f"--{key.replace('_', '-')}", str(value))]
    command = [sys.executable, "-m", "mlaquant", "quantize", job["source"], out, "--method", "guided", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        printed = next(x for x in process.stderr if x.startswith(line))
        process.kill()
        process.stderr.read()
    assert "left)" in printed and not (out / "config.json").exists()
    quantize(output=out, method="guided", **job)
    assert files_of(out) == files_of(clean["guided"])


def test_damaged_or_missing_work_is_done_again(job, clean, out, tmp_path):
    work = tmp_path / "scratch"
    work.mkdir()
    (work / "mine.txt").write_text("keep me")
    interrupt(step="layer 4", output=out, method="guided", work_dir=work, **job)
    (damaged,), (missing,) = work.rglob("input-2.*"), work.rglob("input-1.*")
    damaged.write_bytes(bytes(damaged.stat().st_size))
    missing.unlink()
    quantize(output=out, method="guided", work_dir=work, **job)
    assert files_of(out) == files_of(clean["guided"]) and files_of(work) == {"mine.txt": b"keep me"}


@pytest.mark.parametrize("method", ["gptq", "guided"])
def test_a_damaged_shard_is_solved_again(job, clean, out, method):
    shutil.copytree(clean[method], out)
    sorted(out.glob("*.safetensors"))[3].write_bytes(b"x")
    assert quantize(output=out, method=method, **job).resumed_layers == 5
    assert files_of(out) == files_of(clean[method])


def test_changed_data_settings_or_source_are_refused(job, out, text, source):
    job = job | {"source": source, "output": out, "method": "gptq"}
    interrupt(step="layer 0", **job)
    for change, words in [
        ({"calibration": text}, "other calibration data"),
        ({"samples": 5}, "--samples"),
        ({"seed": 1}, "seed"),
    ]:
        with pytest.raises(InputError, match=words):
            quantize(**job | change)
    with editing(source) as tensors:
        tensors["model.layers.1.input_layernorm.weight"] *= 2
    with pytest.raises(InputError, match="source"):
        quantize(**job)


@pytest.mark.parametrize("kept", [[], ["routed", "grad", "sums"]])
def test_spilled_activations_give_the_same_bytes(job, clean, out, monkeypatch, kept):
    real = calibrated.make_budget
    monkeypatch.setattr(calibrated, "make_budget", lambda *x: replace(real(*x), on_device=frozenset(kept)))
    quantize(output=out, method="guided", **job)
    assert shards_of(out) == shards_of(clean["guided"])


def test_too_little_disk_for_the_saved_inputs_is_reported_first(job, out, monkeypatch, layers_run):
    job = job | {"samples": 100}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2**24 + 11 * 10**6))
    with pytest.raises(ResourceError, match=r"--work-dir.*--method gptq"):
        quantize(output=out, method="guided", **job)
    assert not layers_run and not list(out.iterdir()) and list(out.parent.iterdir()) == [out]
    quantize(output=out, method="gptq", **job)


def test_running_out_of_memory_names_the_layer_and_resumes(job, clean, out, monkeypatch):
    real = layer.LayerPass.backward

    def failing(self, *args):
        if self._layer.index == 2:
            raise MemoryError
        real(self, *args)

    with monkeypatch.context() as patch, pytest.raises(ResourceError, match="layer 2"):
        patch.setattr(layer.LayerPass, "backward", failing)
        quantize(output=out, method="guided", **job)
    assert quantize(output=out, method="guided", **job).resumed_layers == 3
    assert files_of(out) == files_of(clean["guided"])


@pytest.mark.parametrize(
    "method, kept, step",
    [
        ("gptq", ["routed", "sums", "hidden"], "add"),
        ("guided", ["grad", "sums"], "solve"),
        ("guided", [], "index_add_"),
    ],
)
def test_a_chunk_that_does_not_fit_is_done_again_in_smaller_ones(job, clean, out, monkeypatch, method, kept, step):
    """The error comes when some of the chunk's experts are in the sums already."""
    owner = torch.Tensor if step == "index_add_" else ExpertStatistics
    real, real_budget, calls, budgets = getattr(owner, step), calibrated.make_budget, count(), []

    def budget(*arguments):
        budgets.append(replace(real_budget(*arguments), on_device=frozenset(kept)))
        return budgets[0]

    def failing(*arguments):
        if next(calls) in ((0, 2) if step == "solve" else (6, 12)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*arguments)

    monkeypatch.setattr(calibrated, "make_budget", budget)
    monkeypatch.setattr(owner, step, failing)
    quantize(output=out, method=method, **job)
    assert budgets[0].chunk_experts == 1 and files_of(out) == files_of(clean[method])


def test_one_expert_that_does_not_fit_ends_the_job(job, out, monkeypatch):
    monkeypatch.setattr(ExpertStatistics, "solve", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(ResourceError, match="Out of memory while calibrating layer 1"):
        quantize(output=out, method="gptq", **job)


def test_a_work_folder_inside_the_source_is_refused(job, out):
    with pytest.raises(InputError, match="--work-dir"):
        quantize(output=out, work_dir=job["source"] / "work", **job)


MEASURED = """
import atexit, re, sys
from mlaquant.cli.main import main
atexit.register(lambda: print(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0]))
main(sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_memory_that_a_refusal_names_is_enough_and_is_kept(toy, clean, out, tmp_path):
    (text := tmp_path / "long.txt").write_text("river stone " * 1500)
    source = toy("qwen3_moe", num_hidden_layers=1, hidden_size=1024, moe_intermediate_size=32, num_experts=16)
    command = [sys.executable, "-c", MEASURED, "quantize", source, out, "--device", "cpu", "--method", "gptq"]
    command += ["--calibration", text, "--seq-len", "128", "--max-memory"]
    options = {"capture_output": True, "text": True, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    limit = 0.1
    while (done := subprocess.run([*command, f"{limit}GiB"], **options)).returncode:
        assert done.returncode == 2 and not (out.exists() and list(out.iterdir()))
        limit, before = float(re.search(r"about ([\d.]+) GiB", done.stderr)[1]), limit
        assert limit > before
    assert limit > 0.1 and int(done.stdout.split()[-1]) < limit * 2**20
