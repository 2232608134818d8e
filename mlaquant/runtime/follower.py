"""A rank other than the first. It loads the model too, and repeats rank 0's steps on its share of the cache."""

import signal
import sys

import torch

from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.reader import open_checkpoint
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


def _open(ranks: Ranks, device: torch.device, location: Location, gpu_experts: int | None) -> Decoder:
    if location.repo and not location.folder.exists():  # on another machine
        location = locate(f"{location.repo}@{location.commit}")
    return Decoder(Model(Weights(open_checkpoint(location), Lane(device)), gpu_experts), ranks)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 gets it too, and ends this one
    try:
        serve(*join_started())
    except MlaquantError as error:
        print(f"Error on another rank: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
