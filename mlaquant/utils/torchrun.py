"""What torchrun says of this process. The command line asks before it has imported torch."""

import os


def launched_ranks() -> int:
    """How many ranks torchrun started, or 1. The test is that of `torch.distributed.is_torchelastic_launched`."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def launched_rank() -> int:
    return int(os.environ["RANK"]) if launched_ranks() > 1 else 0


def local_ranks() -> int:
    """How many of torchrun's ranks run on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if launched_ranks() > 1 else 1
