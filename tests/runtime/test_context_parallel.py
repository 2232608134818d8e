"""The cache sharded over ranks, on loopback."""

import json
import queue
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from mlaquant import ResourceError, generate
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.config.generation import RuntimeConfig
from mlaquant.runtime.session import open_session
from mlaquant.utils import signals, watch
from mlaquant.utils.distributed import Ranks, started
from tests.helpers.oracles import relative_error
from tests.helpers.runtime_toys import CPU, NEW_TOKENS, PROMPTS, case, expected_logits, followed, has_mtp, session_of
from tests.helpers.toys import FAMILIES


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.usefixtures("preloaded")
def test_sharded_greedy_tokens_equal_transformers(toy, size):
    with started(size, CPU, "mlaquant.runtime.worker") as ranks:
        for family in FAMILIES:
            made = case(toy(family))
            draft = "mtp" if has_mtp(family) and size == 2 else str(made.source)
            session = session_of(made.folder, ranks=ranks, draft=draft, gpu_experts=2 if size == 3 else None)
            assert session.generate(PROMPTS, NEW_TOKENS) == made.answers, family
            got = followed(session, PROMPTS, made.answers)
            assert relative_error(got, expected_logits(made.model, PROMPTS, made.answers)) < 1e-5, family

        session.generate([[7]], 1)
        assert session.cached_tokens_per_rank == [1, 0, 0][:size]
        session.generate([PROMPTS[2]], 4)
        assert session.cached_tokens_per_rank == {2: [67, 66], 3: [45, 44, 44]}[size]


def kill_the_worker():
    (other,) = (x for x in psutil.Process().children() if "mlaquant.runtime.worker" in x.cmdline())
    assert {x.laddr.ip for x in other.net_connections("tcp")} == {"127.0.0.1"}
    other.kill()


def test_a_dead_rank_ends_one_that_waits_for_it_as_in_nccl(toy, monkeypatch, capsys):
    exits = queue.Queue()

    def never_told(*_):
        kill_the_worker()
        raise SystemExit(exits.get(timeout=300))

    monkeypatch.setattr(watch, "GRACE_SECONDS", 0)
    monkeypatch.setattr(signals, "os", SimpleNamespace(_exit=exits.put))
    monkeypatch.setattr(Ranks, "all_gather_tensor", never_told)
    with pytest.raises(SystemExit) as stopped:
        generate(toy(), "river", max_tokens=2, context_parallel=2, device="cpu")
    assert stopped.value.code == 3 and "Another rank has stopped" in capsys.readouterr().err


def test_a_dead_rank_is_an_error_and_no_hang(toy):
    checkpoint = open_checkpoint(locate(toy()))
    with pytest.raises(ResourceError, match="Another rank has stopped"):  # noqa: SIM117
        with open_session(checkpoint, CPU, RuntimeConfig(context_parallel=2)) as session:
            session.generate([[5]], 2)
            kill_the_worker()
            session.generate([[5]], 20)


@pytest.mark.usefixtures("preloaded")
def test_torchrun_prints_one_answer(toy, run):
    job = ["generate", str(toy()), "--prompt", "river", "--max-tokens", "6", "--device", "cpu"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "mlaquant"]
    done = subprocess.run(
        [*launcher, *job, "--context-parallel", "2", "--json"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["token_ids"] == run(*job).json["token_ids"] and result["cached_tokens_per_rank"] == [5, 5]
