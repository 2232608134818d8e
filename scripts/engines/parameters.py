"""An engine's parameters, marked so that those which its loader misses can be told."""

import torch
from torch.nn import Module


def poison(model: Module) -> None:
    """All bits set: NaN in every float type, and codes that no whole matrix has."""
    for parameter in model.parameters():
        parameter.data.view(-1).view(torch.uint8).fill_(0xFF)
