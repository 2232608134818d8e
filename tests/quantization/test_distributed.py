"""One job shared among Gloo ranks, on loopback."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from mlaquant import quantize, validate
from mlaquant.calibrate.tokens import Tokens
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import read_config
from mlaquant.utils.distributed import Ranks
from tests.helpers.interrupting import interrupt
from tests.helpers.processes import ENVIRONMENT, PIPES
from tests.helpers.toys import add_mtp_layer, editing, files_of, json_of, shards_of, tensors_of

JOBS = """
import json, os, sys
from dataclasses import replace
import mlaquant
from mlaquant.calibrate import passes
from mlaquant.quantization import calibrated
from mlaquant.utils.distributed import Ranks

rank, budget, moved, passes.SAVE_SECONDS = os.environ["RANK"], calibrated.make_budget, [], 0
if rank == "1":  # each rank may have other chunks, and keep its activations elsewhere
    calibrated.make_budget = lambda *x: replace(budget(*x), on_device=frozenset(), chunk_experts=1)
for name in ("broadcast_tensor", "reduce"):
    setattr(Ranks, name, lambda *x, real=getattr(Ranks, name): (moved.append(x[2].nbytes), real(*x)))
results = {}
for name, job in json.loads(sys.argv[1]).items():
    own = job.pop("by_rank", {}).get(rank, {})
    moved.clear()
    try:
        result = mlaquant.quantize(**job | own, distributed=True)
        results[name] = {"experts": result.experts_per_rank, "fallbacks": result.fallbacks, "moved": sum(moved)}
    except mlaquant.InputError as error:
        results[name] = str(error)
print(json.dumps(results))
"""
KILLED = """
import os, signal, sys
from mlaquant import Progress
from mlaquant.cli.main import main

if os.environ["RANK"] == "1":
    Progress.advance = lambda _, __, step: step == "layer 4" and os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""
FALLS_SILENT = """
import os, signal, time, torch
from mlaquant.utils import watch

watch.SILENCE_SECONDS, watch.GRACE_SECONDS = 3, 0.1
torch.distributed.init_process_group("gloo")
with watch.working_together(torch.device("cpu"), True) as (ranks, _):
    ranks.barrier()
    if ranks.rank:
        os.kill(os.getpid(), signal.SIGSTOP)
    ranks.barrier()
"""


@contextmanager
def machines(python, size, *arguments):
    """Ranks as on several machines, where no torchrun ends the others when one dies."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": 1}
    common |= {"LOCAL_RANK": 0, "TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": True}
    with ExitStack() as stack:
        ranks = []
        for rank in range(size):
            settings = ENVIRONMENT | {key: str(value) for key, value in (common | {"RANK": rank}).items()}
            ranks.append(stack.enter_context(subprocess.Popen([python, *arguments], env=settings, **PIPES)))
            stack.callback(ranks[-1].kill)
        yield ranks


def same_codes(a, b):
    """The least share in any matrix. Sums in another order move near ties, and all that follows from them."""
    got, expected = tensors_of(a), tensors_of(b)
    return min((x == expected[name]).float().mean() for name, x in got.items() if x.dtype == torch.uint8)


@pytest.fixture(scope="module")
def shared(python, toy, data, tmp_path_factory):
    """Jobs that two ranks ran, in one launch."""
    folder = tmp_path_factory.mktemp("ranks")
    source = add_mtp_layer(shutil.copytree(toy(n_routed_experts=5), folder / "source"))
    with editing(shutil.copytree(source, folder / "damaged")) as tensors:
        tensors["model.layers.1.mlp.experts.4.up_proj.weight"][0, 0] = torch.nan
    everything = data | {"samples": 7, "scope": "all", "format": "nvfp4", "quantize_mtp": True}
    jobs = {
        "search": {"scope": "all"},
        "int4": {"format": "int4", "rest": "fp8", "source": toy("granitemoe")},
        "gptq": everything | {"method": "gptq", "include": ["lm_head"]},
        "guided": everything | {"method": "guided", "kv_cache": "fp8"},
        "again": everything | {"method": "guided", "kv_cache": "fp8", "output": folder / "guided"},
        "resumed": data | {"method": "gptq"},
        **{way: data | {"calibration": "self", "self_text": way, "method": "gptq"} for way in ("sampled", "streamed")},
        "pruned": data | {"calibration": "self", "method": "gptq", "prune": "40%"},
        "budget": data | {"max_size": "1.9MB"},
        "other recipe": {"by_rank": {1: {"scope": "all"}}},
        "other folder": {"by_rank": {1: {"output": folder / "elsewhere"}}},
        "one sequence": data | {"samples": 1},
        "nan": {"source": folder / "damaged"},  # last, since rank 0 waits until rank 1 has exited
    }
    jobs = {name: {"source": source, "output": folder / name, "device": "cpu"} | job for name, job in jobs.items()}
    interrupt(step="layer 0", **jobs["resumed"])
    with machines(python, 2, "-c", JOBS, json.dumps(jobs, default=str)) as ranks:
        printed = [rank.communicate(timeout=600) for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], printed
    return SimpleNamespace(folder=folder, jobs=jobs, results=[json.loads(out) for out, _ in printed])


@pytest.mark.parametrize("name, experts", [("search", [2, 3]), ("int4", [4, 4])])
def test_without_data_the_files_are_those_of_one_rank(shared, out, name, experts):
    alone = quantize(**shared.jobs[name] | {"output": out})
    assert files_of(shared.folder / name) == files_of(out)
    assert [x[name]["experts"] for x in shared.results] == [experts] * 2 and alone.experts_per_rank == [sum(experts)]


@pytest.mark.parametrize("method", ["gptq", "guided"])
def test_with_data_the_loss_is_that_of_one_rank(shared, out, text, method):
    job, result, folder = shared.jobs[method], shared.results[0][method], shared.folder / method
    alone = quantize(**job | {"output": out})
    kls = [validate(x, job["source"], text=text, samples=16, seq_len=64).kl for x in (folder, out)]
    assert kls[0] == pytest.approx(kls[1], rel=0.05)
    assert result["experts"] == [4, 6] and result["fallbacks"] == alone.fallbacks
    assert json_of(folder / "mlaquant-expert-load.json") == json_of(out / "mlaquant-expert-load.json")

    got, expected = tensors_of(folder), tensors_of(out)
    assert same_codes(folder, out) > 0.5
    for name in (name for name in got if name.endswith(("input_scale", "k_scale"))):
        assert float(got[name]) == pytest.approx(float(expected[name]), rel=0.02), name
    assert shared.results[1]["again"]["experts"] == [0, 0] and not list(shared.folder.glob("*work*"))

    architecture, tokens = read_config(locate(job["source"]))[1], 7 * 64 * 17 // 16
    one_way = 2 + 8  # as in docs/benchmarks.md: BF16 inputs, and sums that a CPU makes in float64
    per_entry = (2 * one_way + 2 if method == "guided" else one_way) + one_way  # the MTP layer gets gptq
    assert result["moved"] == per_entry * tokens * architecture.hidden


@pytest.mark.parametrize("way", ["sampled", "streamed"])
def test_the_models_own_text_is_that_of_one_rank(shared, out, way):
    quantize(**shared.jobs[way] | {"output": out})
    together, alone = (json_of(x / "mlaquant.json")["calibration"] for x in (shared.folder / way, out))
    assert together == alone and alone["self_text"] == way


def test_the_ranks_measure_the_losses_that_one_does(shared, out):
    quantize(**shared.jobs["budget"] | {"output": out})
    together, alone = (json_of(x / "mlaquant.json")["sensitivity"] for x in (shared.folder / "budget", out))
    assert together["curve"] == pytest.approx(alone["curve"], rel=0.05, abs=1e-4)
    for group, losses in alone["losses"].items():  # each rank solves a few of its own experts
        assert together["losses"][group] == pytest.approx(losses, rel=0.3)


def test_the_ranks_prune_the_experts_that_one_does(shared, out):
    quantize(**shared.jobs["pruned"] | {"output": out})
    together, alone = (json_of(x / "mlaquant.json")["kept_experts"] for x in (shared.folder / "pruned", out))
    assert together == alone and list(map(len, alone.values())) == [3, 3] and alone["1"] != [0, 1, 2]


@pytest.mark.parametrize(
    "name, words",
    [
        ("other recipe", "Ranks 0 and 1 differ in their recipe"),
        ("other folder", "Rank 1 does not see"),
        ("one sequence", "2 ranks cannot share 1 calibration sequences"),
        ("nan", "experts.4.up_proj.weight holds NaN"),
    ],
)
def test_every_rank_hears_of_bad_input(shared, name, words):
    assert all(words in results[name] for results in shared.results)
    assert not list((shared.folder / name).glob("*"))


def test_ranks_go_on_with_what_one_process_began(shared, out):
    quantize(**shared.jobs["resumed"] | {"output": out})
    assert shared.results[0]["resumed"]["experts"] == [2, 3] and same_codes(shared.folder / "resumed", out) > 0.5


def test_a_killed_rank_ends_the_job_and_nothing_is_lost(python, toy, data, out, tmp_path):
    source = toy(num_hidden_layers=6)
    flags = [x for key, value in data.items() for x in (f"--{key.replace('_', '-')}", str(value))]
    with machines(python, 2, "-c", KILLED, "quantize", source, out, "--device", "cpu", *flags, "--json") as (first, _):
        printed, _ = first.communicate(timeout=300)
    assert first.returncode == 3 and "Another rank has stopped" in json.loads(printed)["error"]
    finished = shards_of(out)
    assert not (out / "config.json").exists()

    assert quantize(source, out, device="cpu", **data).resumed_layers == 2
    assert finished.items() <= shards_of(out).items() and list(tmp_path.iterdir()) == [out]
    quantize(source, tmp_path / "alone", device="cpu", **data)
    assert same_codes(out, tmp_path / "alone") > 0.5


def test_torchrun_replaces_an_output_and_prints_one_result(python, toy, out, tmp_path):
    quantize(toy(), out, method="rtn")
    launcher = [python, "-m", "torch.distributed.run", "--nproc-per-node", "3", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "mlaquant"]
    job = ["quantize", toy(), out, "--device", "cpu", "--overwrite", "--json"]
    done = subprocess.run([*launcher, *job], env=ENVIRONMENT, timeout=300, **PIPES)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["experts_per_rank"] == [1, 1, 2] and done.stderr.count("layer 1 done") == 1
    quantize(toy(), tmp_path / "alone", device="cpu")
    assert files_of(out) == files_of(tmp_path / "alone")


def test_a_rank_that_falls_silent_ends_the_job(python):
    with machines(python, 2, "-c", FALLS_SILENT) as (first, _):
        _, printed = first.communicate(timeout=300)
    assert first.returncode == 3 and "cannot be reached" in printed


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_the_shares_hold_every_token_once(size):
    whole = Tokens(torch.arange(7 * 16).view(7, 16), 1000, 0, first_token_samples=True)
    by_place, by_overlap = torch.zeros(2, len(whole), dtype=torch.int64)
    for own in (whole.share(Ranks(rank, size)) for rank in range(size)):
        for span in own.spans(40):
            by_place[own.global_rows(span)] += own.ids[span.rows]
        for span in whole.spans(9, whole_sequences=False):
            if held := own.overlap(span):
                by_overlap[span.rows][held[1]] += own.ids[held[0]]
    assert torch.equal(by_place, whole.ids) and torch.equal(by_overlap, whole.ids)
