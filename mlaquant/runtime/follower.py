"""A rank other than the first. It loads the model too, and repeats rank 0's steps on its share of the work."""

import signal
import sys

import torch

from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.split_reader import open_rank
from mlaquant.checkpoint.transfer import Lane
from mlaquant.errors import MlaquantError, ResourceError
from mlaquant.ranks import Ranks, join_started
from mlaquant.runtime.decoder import Decoder
from mlaquant.runtime.model import Model
from mlaquant.runtime.weights import Weights


def serve(ranks: Ranks, device: torch.device) -> None:
    """Until rank 0 has gone. If that was a failure, it is rank 0's to report."""
    decoder = None
    while True:
        try:
            call, *arguments = ranks.announce()
        except ResourceError:
            return
        if call == "open":
            decoder = _open(ranks, device, *arguments)
        elif call == "close":
            decoder = None
        else:
            getattr(decoder, call)(*arguments)


def _open(
    ranks: Ranks, device: torch.device, location: Location, split: bool, gpu_experts: int | None, sharded: bool
) -> Decoder:
    if location.repo and not location.folder.exists():  # on another machine
        location = locate(f"{location.repo}@{location.commit}")
    checkpoint = open_rank(location.folder.parent, ranks.rank) if split else open_checkpoint(location)
    return Decoder(Model(Weights(checkpoint, Lane(device), ranks=ranks), gpu_experts), ranks, sharded=sharded)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 gets it too, and ends this one
    try:
        serve(*join_started())
    except MlaquantError as error:
        print(f"Error on another rank: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
