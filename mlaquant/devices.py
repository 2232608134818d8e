"""The device to compute on, and its memory."""

import ctypes
import re

import numpy as np
import torch

from mlaquant.errors import InputError


def host_bytes(count: int) -> torch.Tensor:
    """An empty buffer. NumPy asks Linux for huge pages; torch's small ones take longer to fault in than to fill."""
    return torch.from_numpy(np.empty(max(count, 1), np.uint8))[:count]


def release_host_memory() -> None:
    """Hand freed pages back. glibc's heap fragments around small objects, and would grow with every layer."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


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
