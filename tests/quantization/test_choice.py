"""The method and the amount of text that a job gets when its recipe leaves them open."""

import errno
import json
import logging
import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import torch

from mlaquant import InputError, ResourceError, load_recipe, plan, quantize, validate
from mlaquant.calibrate import layer
from mlaquant.checkpoint import files
from mlaquant.checkpoint.output import locked
from mlaquant.quantization import amount, choice
from mlaquant.quantization.calibrated import Calibrated
from mlaquant.quantization.cost import needs
from mlaquant.utils import devices
from mlaquant.utils.retry import TransientError
from tests.helpers.deepseek_v41 import make_v41
from tests.helpers.interrupting import interrupt
from tests.helpers.real_sizes import V3
from tests.helpers.toys import editing, files_of, json_of, shards_of

SHIPPED = choice.Chooser._reason_to_calibrate
CPU, SMALL = {"device": "cpu"}, {"samples": 4, "seq_len": 16}
UNSOUND = {"format": "int4", "scope": "all"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def shipped_default(monkeypatch):
    """conftest.py turns it off for all other tests."""
    monkeypatch.setattr(choice.Chooser, "_reason_to_calibrate", SHIPPED)


def act_as_gpu(monkeypatch):
    """The CPU gets a GPU's default, with 4 x 16 tokens."""
    monkeypatch.setattr(choice, "SELF_BY_DEFAULT", ("cpu",))
    monkeypatch.setattr(amount, "SELF_SAMPLES", {"cpu": 4})
    monkeypatch.setattr(amount, "SELF_SEQ_LEN", 16)
    monkeypatch.setattr(amount, "MAX_TOKENS", 1)


@pytest.fixture
def as_gpu(monkeypatch):
    act_as_gpu(monkeypatch)


@pytest.fixture(scope="module")
def made(toy, tmp_path_factory):
    """What each method writes when it is asked for."""
    folders = {name: tmp_path_factory.mktemp(name) / "out" for name in ("search", "guided")}
    quantize(toy(), folders["search"], method="search", **CPU)
    quantize(toy(), folders["guided"], calibration="self", **SMALL, **CPU)
    return folders


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (tmp_path / "model.json").write_text(json.dumps(V3 | changes))
        return tmp_path / "model.json"

    return write


def free_disk(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2**24 + size))


@pytest.mark.parametrize(
    "device, settings, method, own_text, words",
    [
        ("cuda", {}, "guided", True, "default on a GPU"),
        ("cpu", {}, "search", False, "--calibration self would lose"),
        ("cpu", {"format": "int4", "scope": "mlp"}, "search", False, "default on a CPU"),
        ("cpu", {"scope": "all"}, "search", False, "default on a CPU"),
        ("cpu", UNSOUND, "guided", True, "INT4 attention"),
        ("cpu", {"recipe": "int4-smallest"}, "guided", True, "INT4 attention"),
        ("cpu", {"format": "int4", "include": "*o_proj"}, "guided", True, "INT4 attention"),
        ("cpu", {"format": "nvfp4"}, "guided", True, "--format nvfp4 needs data"),
        ("cpu", {"kv_cache": "fp8"}, "search", False, "default on a CPU"),
        ("cpu", {"rest": "fp8", "layout": "modelopt"}, "guided", True, "--rest fp8"),
        ("cpu", {"method": "gptq"}, "gptq", True, "--method gptq needs data"),
        ("cuda", {"calibration": "none"}, "search", False, ""),
        ("cuda", UNSOUND | {"calibration": "NONE"}, "search", False, ""),
        ("cuda", {"method": "rtn"}, "rtn", False, ""),
        ("cuda", {"calibration": "org/data"}, "guided", False, ""),
        ("cuda", {"max_memory": "1GiB"}, "search", False, "--max-memory allows 1.00 GiB"),
    ],
)
def test_the_choice(toy, device, settings, method, own_text, words):
    planned = plan(toy(), device=device, **settings)
    assert planned.recipe["method"] == planned.needs.method == method
    assert bool(planned.needs.self_text) == own_text and words in planned.method_reason


@pytest.mark.parametrize(
    "changes, settings, expected",
    [
        ({}, {"device": "cuda"}, (7168 * 256 // 8 * 4 // 2048, 2048)),
        ({}, {"device": "cuda", "seq_len": 1024}, (896, 1024)),
        ({}, {"device": "cuda", "samples": 3}, (3, 2048)),
        ({}, {"device": "cuda", "calibration": "org/data"}, (448, 2048)),
        ({"n_routed_experts": 2048}, {"device": "cuda"}, (1024, 2048)),
        ({"n_routed_experts": 64, "moe_intermediate_size": 14336}, {"device": "cuda"}, (224, 2048)),
        ({"n_routed_experts": 8}, {"device": "cuda"}, (256, 512)),
        ({"n_routed_experts": 8}, {"device": "cuda", "calibration": "org/data"}, (256, 2048)),
        ({"n_routed_experts": 8}, {"device": "cpu", "calibration": "self"}, (64, 512)),
        ({"n_routed_experts": 16}, {"device": "cpu", "calibration": "self"}, (112, 512)),
    ],
)
def test_the_amount_follows_the_model(config, monkeypatch, changes, settings, expected):
    monkeypatch.setattr(needs.Machine, "capacity", 80 * 2**30)
    planned = plan(config(**changes), **settings)
    assert (planned.samples, planned.seq_len) == expected


def test_a_plan_counts_the_writing_of_the_text(config):
    job = {"device": "cuda", "stream_source": True, "max_memory": "80GiB"}
    own, given = plan(config(), **job), plan(config(), calibration="org/data", **job)
    assert own.needs.self_text == "streamed" and given.needs.self_text_seconds == 0
    assert own.needs.self_text_seconds >= own.source_bytes / needs.DISK_BYTES_PER_SECOND
    assert own.needs.estimated_seconds > given.needs.estimated_seconds + own.needs.self_text_seconds - 1
    assert own.streaming.downloaded_bytes == pytest.approx(3 * own.source_bytes, rel=0.05)

    small = plan(config(num_hidden_layers=10), **job)
    assert small.needs.self_text == "sampled" and small.needs.gpu_memory_bytes > 7 * 256 * 3 * 7168 * 2048 * 9 / 16
    on_cpu = plan(config(num_hidden_layers=10), **job | CPU)
    assert (on_cpu.needs.method, on_cpu.needs.work_bytes) == ("search", 0) and on_cpu.needs_on_gpu == small.needs


def test_the_plain_command_says_first_what_it_chose(toy, out, made, run, as_gpu):
    done = run("quantize", toy(), out, "--device", "cpu")
    assert done.err.startswith("Method guided, on 4 x 16 tokens with the model's own text: about ")
    assert "--calibration none" in done.json["method_reason"] and done.json["warnings"] == []
    assert files_of(out) == files_of(made["guided"]) and list(out.parent.iterdir()) == [out]


def test_a_cpu_offers_the_models_own_text(toy, out, made, run):
    first = run("quantize", toy(), out, "--device", "cpu").err.partition("\n")[0]
    assert first.startswith("Method search: about ") and "--calibration self would lose" in first
    assert files_of(out) == files_of(made["search"])


def test_none_is_no_file_and_turns_off_a_recipes_data(toy, out, made, tmp_path, monkeypatch, data, as_gpu):
    monkeypatch.chdir(tmp_path)
    shutil.copy(data["calibration"], "none")
    Path("data.yaml").write_text("{calibration: absent.txt, method: gptq, samples: 8, seq_len: 32, column: text}")
    Path("none.yaml").write_text("calibration: none")
    quantize(toy(), out, recipe="data.yaml", calibration="none", **CPU)
    assert files_of(out) == files_of(made["search"])
    assert quantize(toy(), out, recipe=load_recipe("none.yaml"), **CPU).nothing_to_do
    for name in ("./none", Path("none")):
        assert plan(toy(), recipe="none.yaml", calibration=name).recipe["method"] == "guided"


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"calibration": ["none", "self"]}, "cannot be mixed"),
        ({"calibration": "none", "method": "gptq"}, "--method gptq needs calibration data"),
        ({"calibration": "none", "format": "nvfp4"}, "Give --calibration self or a file, or use --format nvfp4a16"),
        ({"method": "rtn", "ranks": 2, "placement": "balanced"}, "needs measured load"),
        ({"samples": 4}, "--samples needs"),
        ({"self_text": "streamed"}, "--self-text needs"),
        ({"self_text": "streamed", "calibration": Path(__file__)}, "--self-text is for --calibration self"),
        ({"format": "nvfp4", "column": "text"}, "--column"),
    ],
)
def test_settings_that_rule_out_what_they_need(toy, out, settings, words):
    with pytest.raises(InputError, match=words):
        quantize(toy(), out, **settings, **CPU)
    assert not out.exists()


def test_an_fp8_cache_needs_data_only_where_it_gets_scales(toy, release, out, data):
    assert "--kv-cache needs data" in plan(toy("qwen3_moe"), kv_cache="fp8", **CPU).method_reason
    with pytest.raises(InputError, match="--kv-cache needs"):
        quantize(toy("qwen3_moe"), out, method="rtn", kv_cache="fp8", **CPU)
    assert quantize(toy(), out, method="rtn", kv_cache="fp8", **CPU).calibration is None
    assert json_of(out / "config.json")["quantization_config"]["kv_cache_scheme"]["num_bits"] == 8
    carried = plan(release("kimi_k25"), format="int4", kv_cache="fp8", **data, **CPU)
    assert carried.samples is None and any("is skipped" in warning for warning in carried.warnings)


def test_settings_that_need_data_get_it(toy, out):
    result = quantize(toy(), out, format="nvfp4", kv_cache="fp8", ranks=2, placement="balanced", **SMALL, **CPU)
    assert result.passed and result.split and result.recipe["method"] == "guided"
    balanced = quantize(toy(), out.with_name("balanced"), ranks=2, placement="balanced", **SMALL, **CPU)
    assert "--placement balanced needs data" in balanced.method_reason and balanced.split


def fail_in_backward(monkeypatch, error):
    real = layer.LayerPass.backward

    def failing(self, *args):
        if self._layer.index == 0:
            raise error
        real(self, *args)

    monkeypatch.setattr(layer.LayerPass, "backward", failing)


OBSTACLES = {
    "Too little disk": lambda patch, job: (free_disk(patch, 3 * 10**6), job.update(samples=64, seq_len=256)),
    "this machine has 0.12 GiB": lambda patch, job: patch.setattr(needs, "host_memory", lambda: 2**27),
    "Out of memory while calibrating layer 0": lambda patch, job: fail_in_backward(patch, torch.OutOfMemoryError()),
    "quota": lambda patch, job: fail_in_backward(patch, OSError(errno.EDQUOT, "Disk quota exceeded")),
    "KeyError: 'rope'": lambda patch, job: fail_in_backward(patch, KeyError("rope")),
    "--work-dir": lambda patch, job: job.update(work_dir=job["source"] / "work"),
}


@pytest.mark.parametrize("words", OBSTACLES)
def test_a_job_that_cannot_calibrate_uses_search(toy, out, made, monkeypatch, as_gpu, words):
    job = {"source": toy(), "output": out, "device": "cpu"}
    OBSTACLES[words](monkeypatch, job)
    result = quantize(**job)
    assert result.recipe["method"] == "search" and result.calibration is None
    assert words in result.method_reason and result.warnings == [result.method_reason]
    assert files_of(out) == files_of(made["search"]) and list(out.parent.iterdir()) == [out]
    assert quantize(**job).nothing_to_do


def test_activations_that_overflow_stop_only_a_calibration_that_was_asked_for(source, out, as_gpu):
    with editing(source) as tensors:
        tensors["model.layers.1.post_attention_layernorm.weight"].fill_(3e38)
    for asked in ({"calibration": "self"}, {"format": "nvfp4"}):
        with pytest.raises(InputError, match="NaN or infinity"):
            quantize(source, out, **asked, **CPU)
    result = quantize(source, out, **UNSOUND, **CPU)
    assert result.recipe["method"] == "search" and "NaN or infinity" in result.method_reason
    assert any("collapse" in warning for warning in result.warnings)


def test_an_explicit_self_never_falls_back(toy, tmp_path, out, monkeypatch):
    with pytest.raises(InputError, match="cannot be run here"):
        quantize(make_v41(tmp_path / "v41"), out, format="int4", calibration="self", **CPU)
    free_disk(monkeypatch, 3 * 10**6)
    with pytest.raises(ResourceError, match="Too little disk"):
        quantize(toy(), out, calibration="self", **CPU)


def test_sources_that_calibration_cannot_serve(tmp_path, out, made, as_gpu):
    unable = quantize(make_v41(tmp_path / "v41"), out, format="int4", allow_unloadable=True, **CPU)
    assert unable.recipe["method"] == "search" and "transformers has no" in unable.warnings[0]
    carried = quantize(made["search"], out.with_name("again"), format="nvfp4a16", layout="modelopt", **CPU)
    assert carried.calibration is None and "No weight is rounded" in carried.method_reason and not carried.warnings


@pytest.mark.parametrize("error", [TransientError("No Hub", "Retry."), OSError(errno.ESTALE, "Stale file handle")])
def test_a_failure_that_may_pass_keeps_the_layers(toy, out, made, monkeypatch, as_gpu, error):
    with monkeypatch.context() as patch, pytest.raises(ResourceError):
        fail_in_backward(patch, error)
        quantize(toy(), out, **CPU)
    with monkeypatch.context() as patch, pytest.raises(ResourceError, match="Out of memory"):
        fail_in_backward(patch, MemoryError())  # the layers of an earlier run are never given up
        quantize(toy(), out, **CPU)
    assert quantize(toy(), out, **CPU).resumed_layers == 1 and files_of(out) == files_of(made["guided"])


def test_no_fallback_touches_what_another_job_wrote(toy, out, data, as_gpu):
    interrupt(toy(), out, "layer 1", **data, **CPU)
    before = files_of(out.parent)
    with pytest.raises(InputError, match="--overwrite"):
        quantize(toy(), out, **CPU)
    with locked(out), pytest.raises(InputError, match="Another mlaquant"):
        quantize(toy(), out, overwrite=True, **CPU)
    assert files_of(out.parent) == before


def test_a_fallback_replaces_an_output_only_once_it_is_whole(toy, out, made, monkeypatch, as_gpu):
    quantize(toy(), out, method="rtn", **CPU)
    fail_in_backward(monkeypatch, MemoryError())
    before = shards_of(out)
    interrupt(toy(), out, "layer 0", overwrite=True, **CPU)
    assert shards_of(out) == before
    quantize(toy(), out, overwrite=True, **CPU)
    assert shards_of(out) == shards_of(made["search"])


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("method", ["search", "guided"])
def test_an_output_keeps_its_method_on_the_other_device(toy, out, made, monkeypatch, method, overwrite):
    with monkeypatch.context() as patch:
        if method == "guided":
            act_as_gpu(patch)
        interrupt(toy(), out, "layer 1" if method == "guided" else "layer 0", **CPU)
    if method == "search":
        act_as_gpu(monkeypatch)
    result = quantize(toy(), out, overwrite=overwrite, **CPU)
    assert result.resumed_layers == 1 and "keeps the method" in result.method_reason
    assert files_of(out) == files_of(made[method])
    assert quantize(toy(), out, overwrite=overwrite, **CPU).nothing_to_do


@pytest.mark.parametrize(
    "step",
    [
        "loading of layer 1",
        "token 16 in each of 4 rows",
        "storing",
        "layer 0 forward pass",
        "embeddings and head",
        "layer 1",
        "layer 0",
    ],
)
def test_the_default_job_resumes_from_any_point_to_the_same_bytes(toy, out, made, monkeypatch, as_gpu, step):
    def half_stored(path, data):
        files.partial_of(path).write_bytes(data[: len(data) // 2])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Calibrated, "clean_up", lambda _: None)  # a kill tidies nothing
        if step == "storing":
            patch.setattr("mlaquant.quantization.own_text.write_whole", half_stored)
        interrupt(toy(), out, step, **CPU)
    assert not (out / "config.json").exists()
    quantize(toy(), out, **CPU)
    assert files_of(out) == files_of(made["guided"]) and list(out.parent.iterdir()) == [out]


def test_a_job_of_the_last_release_keeps_its_layout_too(toy, out, as_gpu):
    interrupt(toy(), out, "layer 0", layout="modelopt", method="search", **CPU)
    result = quantize(toy(), out, **CPU)
    assert (result.recipe["layout"], result.recipe["method"], result.resumed_layers) == ("modelopt", "search", 1)


def test_an_output_of_other_settings_has_no_say(toy, out, made, as_gpu):
    shutil.copytree(made["search"], out)
    with pytest.raises(InputError, match="its recipe has scope 'experts'"):
        quantize(toy(), out, scope="mlp", **CPU)
    assert quantize(toy(), out, scope="mlp", overwrite=True, **CPU).recipe["method"] == "guided"


def test_given_data_keeps_the_amount_of_the_last_release(toy, out, tmp_path, data, monkeypatch, caplog):
    """The toy asks for 1024 tokens, which are 512 sequences of 2."""
    job = {"source": toy(), "calibration": data["calibration"], "seq_len": 2, "method": "gptq", "device": "cpu"}
    assert quantize(output=tmp_path / "new", **job).calibration.samples == 512
    interrupt(output=out, step="layer 0", samples=256, **job)
    manifest = json_of(out / "mlaquant.json")
    manifest["calibration"] = {key: manifest["calibration"][key] for key in ("digest", "samples", "seq_len", "sketch")}
    (out / "mlaquant.json").write_text(json.dumps(manifest))
    resumed = quantize(output=out, **job)
    assert (resumed.calibration.samples, resumed.resumed_layers) == (256, 1)

    free_disk(monkeypatch, resumed.output_bytes + plan(**job).needs.work_bytes - 10**5)
    with caplog.at_level(logging.INFO, "mlaquant"):
        assert quantize(output=tmp_path / "tight", **job).calibration.samples == 256
    assert "asks for 512 sequences, which do not fit. Too little disk" in caplog.text


def test_a_cgroup_limits_the_memory(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {"own": "1:cpu:/x\n0::/job/step", "job/memory.max": "4096", "job/step/memory.max": "max"}.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(devices, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    assert devices.host_memory() == 4096


@needs_gpu
def test_a_gpu_does_it_all_unasked(toy, out, made, run, text):
    interrupt(toy(), out, "layer 1")
    digest = json_of(out / "mlaquant.json")["calibration"]
    done = run("quantize", toy(), out).json
    assert (done["recipe"]["method"], done["resumed_layers"], done["warnings"]) == ("guided", 1, [])
    assert digest == json_of(out / "mlaquant.json")["calibration"]
    assert (digest["self_text"], digest["samples"], digest["seq_len"]) == ("sampled", 256, 512)
    own, plain = (
        validate(x, toy(), text=text, samples=4, seq_len=256).kl
        for x in (out, shutil.copytree(made["search"], out.with_name("plain")))
    )
    assert own < plain
    assert quantize(toy(), out, **CPU).nothing_to_do
