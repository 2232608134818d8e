"""A worker: a rank other than 0. It loads the model too, and repeats rank 0's steps on its share of the work."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint
from mlaquant.checkpoint.split_reader import open_rank
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.layerwise.activation_quantizer import ActivationQuantizer
from mlaquant.runtime.model import Model
from mlaquant.runtime.model_config import runs_natively
from mlaquant.runtime.model_runner import ModelRunner
from mlaquant.runtime.native_runner import NativeRunner
from mlaquant.runtime.weights import Weights
from mlaquant.utils.distributed import ALONE, Ranks, join_launched, join_started
from mlaquant.utils.errors import CheckFailed, InputError, MlaquantError, ResourceError, explained
from mlaquant.utils.progress import Progress
from mlaquant.utils.torchrun import launched_ranks
from mlaquant.utils.watch import watched


@contextmanager
def join_torchrun(device: torch.device) -> Iterator[Ranks]:
    """Give torchrun's ranks, if there are any, to rank 0. Every other rank serves it as a worker, and then exits."""
    if launched_ranks() == 1:
        yield ALONE
        return
    ranks, device = join_launched(device)
    if ranks.rank:
        serve(ranks, device)
        raise SystemExit(0)
    with leading(ranks) as ranks:
        yield ranks


@contextmanager
def leading(ranks: Ranks) -> Iterator[Ranks]:
    """Be rank 0 of workers. If any rank dies meanwhile, the others end, even from inside NCCL."""
    ranks.broadcast(("watch",))
    verdict = None
    with watched(ranks) as ranks:
        try:
            yield ranks
        except (InputError, CheckFailed) as error:  # the workers are sound, and may serve again
            verdict = error
        ranks.broadcast(("leave",))
    if verdict:
        raise verdict


def serve(ranks: Ranks, device: torch.device) -> None:
    """Repeat rank 0's calls until it has gone. Any failure is rank 0's to report."""
    runner = None
    while True:
        try:
            call, *arguments = ranks.broadcast()
        except ResourceError:
            return
        if call == "leave":
            return
        if call == "watch":
            try:
                with watched(ranks) as watching:
                    serve(watching, device)
            except MlaquantError:
                return
        elif call == "open":
            runner = None
            with suppress(MlaquantError), loading_together(ranks):
                runner = _open(ranks, device, *arguments)
        elif call == "close":
            runner = None
        else:
            getattr(runner, call)(*arguments)


@contextmanager
def loading_together(ranks: Ranks) -> Iterator[None]:
    """Raise any rank's failure to load on every rank, since each has files of its own."""
    own = None
    try:
        with explained("loading the model"):
            yield
    except MlaquantError as error:
        own = error
    failures = ranks.all_gather(own)
    if failure := own or next(filter(None, failures), None):
        raise failure


def load_runner(
    checkpoint: Checkpoint,
    device: torch.device,
    ranks: Ranks,
    gpu_experts: int | None,
    sharded: bool,
    as_reference: bool,
    progress: Progress | None = None,
) -> ModelRunner:
    """Load the runner that suits the model. Every rank does, rank 0 too."""
    weights = Weights(checkpoint, TensorIO(device), ActivationQuantizer(checkpoint, as_reference), ranks)
    return runner_for(weights, ranks, gpu_experts, sharded, progress)


def runner_for(
    weights: Weights,
    ranks: Ranks = ALONE,
    gpu_experts: int | None = None,
    sharded: bool = True,
    progress: Progress | None = None,
) -> ModelRunner:
    if runs_natively(weights.checkpoint.config, weights.checkpoint.architecture):
        return NativeRunner(Model(weights, gpu_experts, progress), ranks, sharded=sharded)
    from mlaquant.runtime.hf_runner import HFRunner  # transformers' layers take seconds to import

    return HFRunner(weights, gpu_experts, ranks, progress)


def _open(ranks: Ranks, device: torch.device, location: Location, split: bool, *settings: Any) -> ModelRunner:
    if location.repo and not location.folder.exists():  # on another machine
        location = locate(f"{location.repo}@{location.commit}")
    checkpoint = open_rank(location.folder.parent, ranks.rank) if split else open_checkpoint(location)
    return load_runner(checkpoint, device, ranks, *settings)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 gets it too, and ends this one
    try:
        serve(*join_started())
    except MlaquantError as error:
        print(f"Error on another rank: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
