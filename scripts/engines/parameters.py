"""An engine's parameters, before and after loading."""

import re

import torch
from torch import Tensor
from torch.nn import Module


def poison(model: Module) -> None:
    """All bits set: NaN in every float type, and codes that no whole matrix has."""
    for parameter in model.parameters():
        parameter.data.view(-1).view(torch.uint8).fill_(0xFF)


def renamed(tensors: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    """Plain tensors, with each regular expression in `names` replaced in turn."""
    result = {}
    for name, tensor in tensors.items():
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        result[name] = tensor.data
    return result
