"""Choosing the device to compute on."""

import re

import torch

from mlaquant.errors import InputError


def resolve_device(name: str) -> torch.device:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`. A GPU always comes with its index."""
    name = name.lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise InputError(f"Unknown --device '{name}'. Use auto, cpu, cuda or cuda:N.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"--device {name} is not there: torch sees {count} GPUs. Use --device auto or cpu.")
    return torch.device("cuda", index)
