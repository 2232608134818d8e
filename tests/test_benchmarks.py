"""Each benchmark runs to its table on the CPU, at toy size. No time and no peak of memory is held to a limit."""

import functools
import importlib
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from mlaquant import dequantize, quantize, validate
from mlaquant.kernels.decode.reference import ReferenceKernels
from tests.helpers.oracles import decoded, whole_model, with_weights
from tests.helpers.processes import PIPES, ROOT
from tests.helpers.toys import add_mtp_layer

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "v_head_dim": 64,
}
SHORT = ["--samples", 2, "--seq-len", 32]
ON_CPU = ["--device", "cpu"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")


@pytest.fixture
def load(monkeypatch, preloaded):
    """Import a benchmark, and replace some of its constants."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(os, "sync", lambda: None)  # it would wait for every other test's files

    def call(name, **constants):
        module = importlib.import_module(name)
        for key, value in constants.items():
            monkeypatch.setattr(module, key, value)
        return module

    return call


@pytest.fixture
def printed(monkeypatch, capfd):
    def call(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__file__, *map(str, arguments)])
        try:
            module.main()
        except SystemExit as stopped:
            assert not stopped.code, capfd.readouterr()
        return capfd.readouterr().out

    return call


def rows_of(text):
    """The rows of Markdown tables that share a header."""
    header, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\| .*", text))
    assert {len(row) for row in rows} == {len(header)}
    return [dict(zip(header, row, strict=True)) for row in rows if row != header]


def column(text, name):
    return [row[name] for row in rows_of(text)]


def test_accuracy(load, printed, toy, text, out):
    flags = ["--formats", "int4-32", "--methods", "rtn", "search", *SHORT]
    rtn, search = rows_of(printed(load("bench_accuracy"), toy(), text, *flags))
    quantize(toy(), out, format="int4", scope="all", method="rtn")
    assert rtn["KL"] == f"{validate(out, toy(), text=text, samples=2, seq_len=32).kl:.4f}" != search["KL"]


def test_calibration_with_each_step_left_out(load, printed, toy, text, data, tmp_path):
    shutil.copytree(toy(), tmp_path / "models/tiny-mla")
    (tmp_path / "data").mkdir()
    shutil.copy(data["calibration"], tmp_path / "data/python-calib.txt")
    shutil.copy(text, tmp_path / "data/python-eval.txt")
    module = load("bench_calibration", SEQ_LEN=16)
    flags = ["--rows", "experts-2", "--methods", "guided", "--seeds", 1, *ON_CPU, "--without", *module.WITHOUT]
    kls = {row["Without"]: float(row["Mean"]) for row in rows_of(printed(module, tmp_path, *flags))}
    assert list(kls) == list(module.WITHOUT) and all(0 < kl < 0.1 for kl in kls.values())
    assert len(set(kls.values())) > 1


def test_budget_puts_together_what_guided_writes(load, printed, toy, text, data, tmp_path, out):
    shutil.copytree(toy(), tmp_path / "models/toy")
    for name, path in (("calibration", data["calibration"]), ("text", text)):
        (tmp_path / "data").mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / f"data/{name}.txt")
    models = {"toy": ("calibration", 4, "text", {})}
    module = load("bench_budget", SEQ_LEN=32, EVAL_SAMPLES=2, MODELS=models, LADDER=("int3-g128", "int4-g128"))
    table = printed(module, tmp_path, tmp_path / "work", "--model", "toy", *ON_CPU)
    quantize(toy(), out, format="int3", group_size=128, scope="all", **data | {"samples": 4, "seq_len": 32})
    first, *others = rows_of(table)
    assert float(first["KL"]) == pytest.approx(validate(out, toy(), text=text, samples=2, seq_len=32).kl, rel=0.01)
    assert any(row["Predicted"] for row in others)


def test_calibration_speed(load, printed, toy, text):
    flags = ["--formats", "nvfp4a16", "--methods", "gptq", "sampled", *SHORT, *ON_CPU]
    row, own = rows_of(printed(load("bench_calibration_speed", TOY=SMALL), toy(), text, *flags))
    assert row["Job"] == "nvfp4a16, gptq" and float(row["Host, GiB"]) > 0 and not row["GPU, GiB"]
    assert float(own["Of that, the part"]) <= float(own["Seconds"]) and not row["Of that, the part"]


def test_self_calibration(load, printed, toy, text, tmp_path):
    shutil.copytree(toy(), tmp_path / "models/tiny-mla")
    (tmp_path / "data").mkdir()
    shutil.copy(text, tmp_path / "data/python-eval.txt")
    table = printed(load("bench_self_calibration", SAMPLES=2, SEQ_LEN=16), tmp_path, "--rows", "experts", *ON_CPU)
    assert column(table, "Way") == ["search", "sampled", "streamed"] and len(set(column(table, "KL"))) == 3


@pytest.mark.parametrize(("shape", "layers"), [("glm-4.7-flash", 2), ("qwen3.5-35b", 4)])
def test_decode(load, printed, monkeypatch, shape, layers):
    module = load("bench_decode", CONTEXT=8, LONG_CONTEXT=16, STEPS=2, PROMPTS=[8], COPY_BYTES=2**16)
    sizes = SMALL
    if "qwen" in shape:
        sizes = {"hidden_size": 128, "head_dim": 32, "num_attention_heads": 2, "num_experts": 4}
        sizes |= {"num_experts_per_tok": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
        sizes |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    monkeypatch.setitem(module.SHAPES, shape, functools.partial(module.SHAPES[shape], vocab_size=64, **sizes))
    table = printed(module, "--shape", shape, "--layers", layers, "--batches", 2, *ON_CPU)
    ours = ["Batch 2 after 8", "Batch 1 after 16", "Prefill of 8"]
    assert column(table, "Job") == [*ours, "transformers in BF16, batch 2", "transformers in BF16, prefill"]
    assert all(float(x) > 0 for x in column(table, "ms a step")) and column(table, "Of the limit")[0].endswith("%")


def test_drafts(load, printed, source, text, tmp_path):
    """The others need the `speculators` package."""
    module = load("bench_drafts", PROMPT=8, ANSWER=4, GROUPS=2)
    flags = ["--drafts", "mtp", "--rows", "nvfp4-experts", "--prompts", 2]
    table = printed(module, add_mtp_layer(source), text, text, tmp_path / "work", *flags)
    assert column(table, "Model") == ["unquantized", "nvfp4-experts"]
    assert column(table, "Answers that a draft changed") == ["0", "0"]


def test_layer(load, printed):
    module = load("bench_layer", TOY=SMALL | {"n_group": 1, "topk_group": 1})
    report = printed(module, "guided", "--toy", *SHORT, *ON_CPU)
    assert re.search(r"(?m)^guided: [\d.]+ s, host", report)
    assert all(f" s  {phase}\n" in report for *_, phase in module.PHASES)


@pytest.mark.parametrize("model", ["glm5_next", "qwen4-linear"])
def test_a_layer_of_another_family_is_calibrated(load, tmp_path, out, model):
    pytest.importorskip("transformers.models.qwen4_moe")
    load("bench_layer", TOY=SMALL).make_layer(tmp_path / "layer", torch.device("cpu"), True, model, toy=True)
    text = load("shapes").write_random_text(tmp_path / "text.txt", 128)
    assert quantize(tmp_path / "layer", out, method="guided", calibration=text, samples=2, seq_len=32).check.passed


def test_memory(load, printed):
    (row,) = rows_of(printed(load("bench_memory", SIZES=SMALL), "--layers", 2, "--methods", "search"))
    assert list(row) == ["Layers", "Source, MiB", "`search`, MiB", "`validate`, MiB"]
    assert all(int(x) > 0 for x in row.values())


def test_peers(load, printed, toy, text):
    table = printed(load("bench_peers"), toy("qwen3_moe"), text, *SHORT)
    assert column(table, "Checkpoint") == ["ours, nvfp4a16", "ours, int4"]
    assert all(float(x) > 0 for x in column(table, "The other program"))


def test_peer_accuracy(load, printed, toy, text, tmp_path):
    """Our own outputs stand in for a peer's: one of the same tensors, and one of the experts alone."""
    shutil.copytree(toy(), source := tmp_path / "models/tiny-mla")
    (tmp_path / "data").mkdir()
    shutil.copy(text, tmp_path / "data/python-eval.txt")
    settings = {"gptq": {"scope": "all", "include": ["*kv_b_proj"]}, "qad-defaults": {}}
    for name, scope in settings.items():
        quantize(source, tmp_path / "work" / name, method="rtn", **scope)
    module = load("bench_peer_accuracy", SEQ_LEN=16, run_peer=lambda name, *_: name)
    table = printed(module, tmp_path, "--rows", *settings, "--work", tmp_path / "work")
    ours, same, fewer = map({row["Row"]: row for row in rows_of(table)}.get, ["search", *settings])
    assert same["KL"] == f"{validate(tmp_path / 'work/gptq', source, text=text, samples=16, seq_len=16).kl:.5f}"
    assert same["With the rest"] == ours["With the rest"] and not same["Differs in"]
    assert fewer["Quantized bytes"] == f"{4 * 3 * (128 * 128 * 9 // 16 + 4):,}"
    assert "self_attn.kv_b_proj" in fewer["Differs in"] and ".experts." not in fewer["Differs in"]


def test_our_choices_take_no_more_than_a_peers(load, printed, toy, text, data, tmp_path):
    """Our INT5 stands in for the peer's choice."""
    shutil.copytree(toy(), source := tmp_path / "models/tiny-mla")
    (tmp_path / "data").mkdir()
    shutil.copy(text, tmp_path / "data/python-eval.txt")
    shutil.copy(data["calibration"], tmp_path / "data/python-calib.txt")
    quantize(source, tmp_path / "work/autoscheme", method="rtn", format="int5", scope="all")
    rows = {"nvfp4": ("tiny-mla", "python-calib", 2, {"scope": "all"})}
    module = load("bench_peer_accuracy", SEQ_LEN=16, ROWS=rows, run_peer=lambda name, *_: name)
    table = printed(module, tmp_path, "--rows", "autoscheme", "--work", tmp_path / "work")
    _, peer, *ours = (int(x.replace(",", "")) for x in column(table, "With the rest"))
    assert len(ours) == 2 and all(0.9 * peer < size <= peer for size in ours)


def test_pruning(load, printed, toy, text, data, tmp_path):
    """Our own choice stands in for the peer's."""
    shutil.copytree(toy(), source := tmp_path / "models/tiny-mla")
    (tmp_path / "data").mkdir()
    for name in ("python-calib", "wikitext2-valid"):
        shutil.copy(data["calibration"], tmp_path / f"data/{name}.txt")
    shutil.copy(text, tmp_path / "data/python-eval.txt")

    def run_peer(_, output, __, share, ___, calibration, samples, seq_len):
        settings = {"calibration": calibration, "samples": samples, "seq_len": seq_len, "format": "int8"}
        quantize(source, made := tmp_path / output.name, prune=share, method="rtn", **settings)
        dequantize(made, output)

    module = load("bench_pruning", SEQ_LEN=16, SCORES_SEQ_LEN=16, run_peer=run_peer)
    flags = [tmp_path, "--samples", 2, "--eval-samples", 2, "--shares", 0.25]
    scores, peer = (rows_of(printed(module, table, *flags)) for table in ("scores", "peer"))
    assert len(scores) == 4 and all(0 < float(row["python-calib.txt"].split()[0]) < 1 for row in scores)
    assert len(peer) == 3 and "a tie" in peer[2]["Above the one before"]
    (bits,) = column(printed(module, "bits", *flags, "--rows", "int4-g128:25%"), "Bits")
    assert float(bits) == pytest.approx(0.75 * (4 + 16 / 128), abs=0.01)


def test_plan(load, printed, toy, tmp_path, monkeypatch):
    module, name = load("bench_plan", misses=[]), "plain_qwen3_moe"
    shutil.copy(toy() / "config.json", tmp_path)
    assert column(printed(module, "parameters", tmp_path), "Error") == ["+0.00%"]
    monkeypatch.setattr(module, "TOYS", {name: module.TOYS[name]})
    (error,) = column(printed(module, "sizes"), "From the folder")
    assert abs(float(error.removesuffix("%"))) < 1
    monkeypatch.setattr(module, "MEMORY_TOLERANCE", None)  # a forked process counts fewer of its libraries' pages
    (row,) = rows_of(printed(module, "runs", name, "--methods", "search", "--warm"))
    assert row["Size from the folder"] == error and re.fullmatch(r"[\d,]+ \(.*%\)", row["Host MiB (error)"])


def test_speed(load, printed, toy):
    flags = ["--formats", "nvfp4a16", "--repeats", 2, *ON_CPU, "--peer-workers"]
    table = printed(load("bench_speed", TOY=SMALL), toy(), *flags)
    assert column(table, "Job") == ["cp -r", "nvfp4a16, mlaquant rtn", "nvfp4a16, mlaquant search"]


def test_split(load, printed, out):
    module = load("bench_split")
    module.make_checkpoint(out, 1, **SMALL)
    table = printed(module, out, "--ranks", 2, "--repeats", 2)
    assert "medians of 2 turns" in table and column(table, "Job") == ["cp -r", "cp -r, then fsync", "split"]


def test_marlin(load, toy, out, monkeypatch, capfd):
    """Without a GPU, transformers' experts take Marlin's place, and nothing is timed."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    module = load("bench_marlin", TOKENS=[3], BATCHES=1, TritonKernels=ReferenceKernels, microseconds=len)
    quantize(toy(), out, format="int4", method="rtn", device="cpu")
    model = with_weights(whole_model(toy()), decoded(out))
    experts, factor = model.get_submodule(module.EXPERTS), model.config.routed_scaling_factor

    def marlin(inputs, routes, weights):
        return factor * experts(inputs.float(), routes.long(), weights)

    module.compare("int4", out, marlin, torch.device("cpu"))
    assert re.search(r"\| int4 \| 3 \| 1.0 \| 1.0 \| 0.\d% \|", capfd.readouterr().out)


def test_every_benchmark_has_its_test():
    names = [path.stem.replace("bench_", "test_") for path in ROOT.glob("benchmarks/bench_*.py")]
    assert names and all(any(test.startswith(name) for test in globals()) for name in names)


@pytest.mark.parametrize("name", ["placement", "renames", "runtime"])
def test_a_script_that_needs_an_engine_or_a_real_model_starts(python, name):
    done = subprocess.run([python, ROOT / f"scripts/check_{name}.py", "--help"], **PIPES)
    assert done.returncode == 0 and done.stdout.startswith("usage:"), done.stderr
