"""Running again, being killed, and never destroying anything."""

import errno
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from mlaquant import InputError, quantize
from mlaquant.checkpoint.output import locked
from mlaquant.checkpoint.output.shard_writer import ShardWriter
from tests.helpers.interrupting import flip_last_weight_bit, interrupt
from tests.helpers.toys import editing, editing_json, files_of, json_of, shards_of

UP = "model.layers.1.mlp.experts.0.up_proj.weight"


def test_the_same_command_again_finds_nothing_to_do(source, out, run):
    first = run("quantize", source, out, "--validate", "--eval-samples", 1).json
    times = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    again = run("quantize", source, out, "--validate", "--eval-samples", 1, "--scope", "experts", "--engine", "vllm")
    assert (first["resumed_layers"], first["experts_per_rank"]) == (0, [4])
    assert (again.json["resumed_layers"], again.json["experts_per_rank"]) == (2, [0])
    assert "Nothing to do" in again.err and "Validating" not in again.err
    assert again.json["validation"] == first["validation"]
    assert times == {path: path.stat().st_mtime_ns for path in out.iterdir()}


def test_a_copy_of_the_source_is_the_same_source(source, tmp_path, out):
    quantize(source, out)
    assert quantize(shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile), out).nothing_to_do


@pytest.mark.usefixtures("preloaded")
def test_a_killed_run_is_not_whole_and_resumes_to_the_same_bytes(toy, tmp_path, out, run):
    source = toy(num_hidden_layers=6)
    script = """
import os, signal, sys, mlaquant
class Kill(mlaquant.Progress):
    def advance(self, amount, step):
        if step == "layer 2":
            os.kill(os.getpid(), signal.SIGKILL)
mlaquant.quantize(*sys.argv[1:], calibration="none", progress=Kill())
"""
    assert subprocess.run([sys.executable, "-c", script, source, out]).returncode == -signal.SIGKILL
    assert not (out / "config.json").exists() and not list(out.glob("*.index.json"))
    assert "did not finish" in run("validate", out, "--reference", source, code=2).err
    finished = {path: path.stat().st_mtime_ns for path in out.glob("*.safetensors")}

    resumed = run("quantize", source, out)
    assert resumed.json["resumed_layers"] == 3 and "layer 3 done" in resumed.err and "layer 2 done" not in resumed.err
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    quantize(source, tmp_path / "clean")
    assert files_of(out) == files_of(tmp_path / "clean")


def test_stopped_after_the_last_shard_there_is_no_config(source, out):
    interrupt(source, out, "layer 1")
    assert len(shards_of(out)) == 3 and not (out / "config.json").exists()
    assert quantize(source, out).resumed_layers == 2 and (out / "config.json").exists()


def test_damaged_or_missing_output_files_are_made_again(source, out):
    quantize(source, out)
    whole = files_of(out)
    flip_last_weight_bit(out)
    (out / "tokenizer.json").unlink()
    assert quantize(source, out).resumed_layers == 1
    assert files_of(out) == whole


def change_config(source):
    with editing_json(source / "config.json") as config:
        config["rms_norm_eps"] = 1e-3


@pytest.mark.parametrize(
    "change, words",
    [
        (flip_last_weight_bit, "weights have changed"),
        (change_config, "another config"),
        (lambda source: (source / "README.md").write_text("new"), "README.md has changed"),
    ],
)
def test_a_changed_source_is_refused(source, out, change, words):
    quantize(source, out)
    before = files_of(out)
    change(source)
    with pytest.raises(InputError, match=f"{words}.*--overwrite"):
        quantize(source, out)
    assert files_of(out) == before


def test_a_source_changed_in_a_layer_not_yet_reached_is_refused(source, out):
    with editing(source):
        pass
    interrupt(source, out, "layer 0")
    with editing(source) as tensors:
        tensors[UP][0, 0] += 1
    with pytest.raises(InputError, match="modified"):
        quantize(source, out)


def test_another_recipe_needs_overwrite_which_leaves_the_users_files(source, tmp_path, out, run):
    (source / "figures").mkdir()
    (source / "figures/a.png").write_text("a")
    run("quantize", source, out)
    (out / "notes.txt").write_text("mine")
    assert "format 'nvfp4a16', not 'int4'" in run("quantize", source, out, "--format", "int4", code=2).err
    run("quantize", source, out, "--format", "int4", "--overwrite")
    quantize(source, tmp_path / "clean", format="int4")
    assert files_of(out) == files_of(tmp_path / "clean") | {"notes.txt": b"mine"}
    assert not list(out.glob(".mlaquant*"))


def test_overwrite_keeps_the_old_output_until_the_new_one_is_whole(source, out):
    quantize(source, out)
    old = files_of(out)
    interrupt(source, out, "layer 0", format="int4", overwrite=True)
    assert old.items() <= files_of(out).items()
    with editing(source) as tensors:
        tensors[UP][0, 0] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        quantize(source, out, format="int4", overwrite=True)
    assert files_of(out) == old


def test_overwrite_of_an_unfinished_job_and_an_overwrite_given_up(source, out):
    interrupt(source, out, "layer 0", format="int4")
    assert quantize(source, out, overwrite=True).resumed_layers == 0
    whole = files_of(out)
    interrupt(source, out, "layer 0", format="int4", overwrite=True)
    assert quantize(source, out).nothing_to_do and files_of(out) == whole


def test_an_interrupted_overwrite_resumes(source, out):
    quantize(source, out)
    interrupt(source, out, "layer 0", format="int4", overwrite=True)
    assert quantize(source, out, format="int4", overwrite=True).resumed_layers == 1
    assert json_of(out / "config.json")["quantization_config"]["format"] == "pack-quantized"


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_folder_that_holds_something_else_is_refused(source, out, run, flags):
    out.mkdir()
    (out / "thesis.tex").write_text("years of work")
    assert "thesis.tex" in run("quantize", source, out, *flags, code=2).err
    (out / "thesis.tex").unlink()
    run("quantize", source, out)
    (out / "model-00009-of-00009.safetensors").write_text("old")
    before = files_of(out)
    assert "model-00009-of-00009" in run("quantize", source, out, *flags, code=2).err
    assert files_of(out) == before


def test_the_output_may_not_overlap_the_source(source, tmp_path, run):
    before = files_of(source)
    (tmp_path / "link").symlink_to(source)
    for output in (source, tmp_path / "link", tmp_path / "link/inside", tmp_path):
        assert "overlaps" in run("quantize", source, output, "--overwrite", code=2).err
    assert files_of(source) == before


@pytest.mark.parametrize(
    "change, words", [({"version": 2}, "Upgrade"), ({"files": ["../x"]}, "outside"), ({"stages": 1}, "damaged")]
)
def test_a_manifest_that_cannot_be_trusted(source, out, run, change, words):
    quantize(source, out)
    with editing_json(out / "mlaquant.json") as manifest:
        manifest |= change
    assert words in run("quantize", source, out, "--overwrite", "--method", "rtn", code=2).err


def test_two_jobs_cannot_share_a_folder(source, out):
    with locked(out), pytest.raises(InputError, match="Another mlaquant"):
        quantize(source, out)


def test_too_little_disk_is_reported_first(source, out, run, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert "Too little disk" in run("quantize", source, out, code=3).err
    assert not list(out.iterdir())


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left"), MemoryError(), torch.OutOfMemoryError("CUDA out of memory")]
)
def test_running_out_names_the_layer_and_resumes(source, out, run, monkeypatch, error):
    put = ShardWriter.put

    def failing(self, specs, *rest):
        if UP in [spec.name for spec in specs]:
            raise error
        put(self, specs, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "put", failing)
        assert "layer 1" in run("quantize", source, out, code=3).json["error"]
    assert run("quantize", source, out).json["resumed_layers"] == 1
