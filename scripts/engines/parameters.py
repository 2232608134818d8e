"""An engine's parameters, marked so that those which its loader misses can be told."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.nn import Module

TOWER = re.compile(r"vision|visual|audio|mm_projector|multi_modal_projector|patch_merge")
"""Many toys' towers are no whole ones, so they are built and not loaded."""


def poison(model: Module) -> None:
    """All bits set: NaN in every float type, and codes that no whole matrix has."""
    for parameter in model.parameters():
        parameter.data.view(-1).view(torch.uint8).fill_(0xFF)


def held_by(model: Module) -> dict[str, torch.Tensor]:
    """Its parameters, and the buffers that may be loaded too. RoPE's are large, and -1 would pass for poison."""
    buffers = {name: x.clone() for name, x in model.named_buffers() if x.numel() < 1024 and (x != -1).any()}
    return buffers | {name: x.data for name, x in model.named_parameters()}


@contextmanager
def saving_errors(file: str) -> Iterator[None]:
    """If a loader stops before it has stored what the model holds, the file gets its error."""
    try:
        yield
    except Exception as error:
        if not Path(file).exists():
            traceback.print_exc()
            torch.save(f"{type(error).__name__}: {error}".splitlines()[0][:160], file)
