"""The device to compute on, and its memory."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from mlaquant.utils.errors import InputError
from mlaquant.utils.sizes import parse_size

CONTEXT_BYTES = 768 * 2**20
"""What a GPU's driver and libraries take beside the tensors."""
_OWN_CGROUP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_bytes(count: int) -> torch.Tensor:
    """An empty buffer. NumPy asks Linux for huge pages; torch's small ones take longer to fault in than to fill."""
    return torch.from_numpy(np.empty(max(count, 1), np.uint8))[:count]


def host_memory() -> int:
    """The machine's memory, or less where a container or a Slurm job is killed at a limit of its cgroup."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        group = Path(_OWN_CGROUP.read_text().rpartition("0::/")[2].strip())
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # it is "max" where there is no limit
                limits.append(int((_CGROUPS / folder / "memory.max").read_text()))
    return int(min(limits))


def working_dtype(device: torch.device) -> torch.dtype:
    """Many CPUs have no BF16 arithmetic."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def summing_dtype(device: str) -> torch.dtype:
    """For sums whose order depends on the number of ranks. In float64 it leaves no mark, but GPUs are slow at that."""
    return torch.float64 if device == "cpu" else torch.float32


@contextmanager
def tensor_cores(device: torch.device) -> Iterator[None]:
    """Let a GPU round the operands of float32 products to TF32, which has 11 bits. Sums stay in float32."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if device.type == "cuda":
        matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def wait_for_stream(device: torch.device) -> None:
    """Finish this thread's GPU work, before another thread's stream touches its tensors."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def release_device_memory() -> None:
    """Hand torch's cache back. A small tensor cut from a large free block would keep all of it from other uses."""
    torch.cuda.empty_cache()


def release_host_memory() -> None:
    """Hand freed pages back. glibc's heap fragments around small objects, and would grow with every layer."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@dataclass(frozen=True)
class Memory:
    """A device, and the most that the process may hold on the host and on that device, each."""

    device: torch.device
    limit: int | None = None
    ranks_per_device: int = 1
    """How many ranks use the device. With no limit, each takes its share."""

    @classmethod
    def parse(cls, device: torch.device, size: str | int | None) -> "Memory":
        return cls(device, None if size is None else parse_size("--max-memory", size))

    def host_room(self, needed: int, purpose: str) -> int:
        """The bytes left for tensors. With no limit, that is half the machine's memory, or what is needed."""
        if self.limit is None:
            return max(needed, host_memory() // (2 * self.ranks_per_device))
        return self._within(self.limit, psutil.Process().memory_info().rss, needed, f"on the host {purpose}")

    def room(self, needed: int, purpose: str) -> int:
        """The same on the device. With no limit, a GPU gives most of its free memory."""
        if self.device.type == "cpu":
            return self.host_room(needed, purpose)
        if self.limit is None:
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            return max(needed, int(0.8 * (torch.cuda.mem_get_info(self.device)[0] + unused) / self.ranks_per_device))
        self.host_room(CONTEXT_BYTES, purpose)
        return self._within(self.limit, CONTEXT_BYTES, needed, f"on the GPU {purpose}")

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Make torch give its cached GPU memory back rather than pass the limit."""
        if self.device.type == "cpu" or self.limit is None:
            yield
            return
        before, total = torch.cuda.get_per_process_memory_fraction(self.device), torch.cuda.mem_get_info(self.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(before, (self.limit - CONTEXT_BYTES) / total), self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.device)

    @staticmethod
    def _within(limit: int, used: int, needed: int, where: str) -> int:
        if limit < used + needed:
            raise InputError(
                f"--max-memory is {limit / 2**30:.2f} GiB, but about {1.03 * (used + needed) / 2**30:.2f} GiB are "
                f"needed {where}. Raise it; a shorter --seq-len, a narrower --scope and --method gptq each need less."
            )
        return limit - used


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
