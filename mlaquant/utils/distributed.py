"""Several processes as ranks of torch.distributed: started here on loopback, or by torchrun."""

import atexit
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mlaquant.utils.errors import ResourceError
from mlaquant.utils.torchrun import launched_rank, launched_ranks, local_ranks

T = TypeVar("T")
TIMEOUT = timedelta(days=7)
"""A rank may wait hours for another's work. utils/watch.py notices one that dies."""
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class Ranks:
    """This process's rank in a group, and the group's collectives. The default is a group of one."""

    rank: int = 0
    size: int = 1
    on_gpus: bool = False
    """Whether each rank has a GPU of its own, and tensors go by NCCL. Otherwise they go through the host."""
    group: dist.ProcessGroup | None = None
    cause: Callable[[], BaseException | None] = field(default=lambda: None, compare=False)
    """Why another rank has stopped, if it said so."""

    def share(self, count: int, rank: int | None = None) -> range:
        """The range of `count` items that a rank owns. The default is this rank's."""
        rank = self.rank if rank is None else rank
        return range(count * rank // self.size, count * (rank + 1) // self.size)

    def all_gather_tensor(self, results: Tensor, own: Tensor) -> None:
        """Fill `results` [ranks, …] with every rank's tensor."""
        sent = own.contiguous() if self.on_gpus else own.cpu().contiguous()
        received = results if self.on_gpus else torch.empty_like(results, device="cpu")
        with self.alive():
            dist.all_gather(list(received), sent, self.group)
        results.copy_(received)

    def all_reduce(self, values: Tensor) -> None:
        """Replace every rank's tensor by the sum of all."""
        if self.size > 1:
            summed = values if self.on_gpus else values.cpu()
            with self.alive():
                dist.all_reduce(summed, group=self.group)
            values.copy_(summed)

    def reduce(self, rank: int, values: Tensor) -> None:
        """Replace one rank's tensor by the sum of all. The others' are left undefined."""
        summed = values if self.on_gpus else values.cpu()
        with self.alive():
            dist.reduce(summed, rank, group=self.group)
        if rank == self.rank:
            values.copy_(summed)

    def broadcast_tensor(self, rank: int, values: Tensor) -> None:
        """Replace every rank's tensor by that of one."""
        moved = values if self.on_gpus else values.cpu()
        with self.alive():
            dist.broadcast(moved.view(torch.uint8), rank, self.group)
        if rank != self.rank:
            values.copy_(moved)

    def all_gather(self, message: T) -> list[T]:
        """Every rank's message. No rank goes on before all have called this."""
        messages = [message] * self.size
        if self.size > 1:
            with self.alive():
                dist.all_gather_object(messages, message, self.group)
        return messages

    def barrier(self) -> None:
        """Wait for every rank."""
        self.all_gather(None)

    def all_gather_int(self, number: int) -> list[int]:
        """Every rank's number, without the cost of pickling."""
        if self.size == 1:
            return [number]
        numbers = torch.empty(self.size, 1, dtype=torch.int64)
        with self.alive():
            dist.all_gather(list(numbers), torch.tensor([number]), self.group)
        return numbers.flatten().tolist()

    def broadcast(self, message: Any = None) -> Any:
        """Rank 0's message, on every rank."""
        box = [message]
        if self.size > 1:
            with self.alive():
                dist.broadcast_object_list(box, 0, self.group, device=torch.device("cpu"))
        return box[0]

    @contextmanager
    def alive(self) -> Iterator[None]:
        """Turn the failure of a collective into its cause."""
        try:
            yield
        except RuntimeError as error:
            unknown = ResourceError(f"Another rank has stopped; it may have run out of memory. {error}")
            raise self.cause() or unknown from error


ALONE = Ranks()


def join_launched(device: torch.device, timeout: timedelta = TIMEOUT) -> tuple[Ranks, torch.device]:
    """Join torchrun's group, which lasts as long as the process."""
    ranks = Ranks(launched_rank(), launched_ranks(), _each_has_a_gpu(device, local_ranks()))
    device = device_of(ranks, device, int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        _join(ranks, device, None, timeout)
        atexit.register(dist.destroy_process_group)
    return ranks, device


@contextmanager
def started(size: int, device: torch.device, module: str) -> Iterator[Ranks]:
    """Be rank 0, and run the others as `python -m module`, which must call `join_started`."""
    ranks, threads = Ranks(0, size, _each_has_a_gpu(device, size)), torch.get_num_threads()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(max(1, threads // size))
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONPATH": path}
        others = []
        for rank in range(1, size):
            # -P keeps the working folder, which may be a checkpoint, off the import path.
            command = [sys.executable, "-P", "-m", module, *map(str, (folder, rank, size, device))]
            others.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
            stack.callback(others[-1].wait)
            stack.callback(others[-1].kill)
        while len(list(folder.glob("ready-*"))) < size - 1:
            if any(other.poll() is not None for other in others):
                raise ResourceError("Another rank stopped before it could join; its message, if any, is above.")
            time.sleep(0.05)
        _join(ranks, device, folder)
        stack.callback(dist.destroy_process_group)
        yield ranks


def join_started() -> tuple[Ranks, torch.device]:
    folder, rank, size, first = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), torch.device(sys.argv[4])
    ranks = Ranks(rank, size, _each_has_a_gpu(first, size))
    (folder / f"ready-{rank}").touch()
    _join(ranks, device := device_of(ranks, first, rank), folder)
    return ranks, device


def device_of(ranks: Ranks, first: torch.device, local_rank: int) -> torch.device:
    """With fewer GPUs than ranks, they share the first."""
    return torch.device("cuda", first.index + local_rank) if ranks.on_gpus else first


def _each_has_a_gpu(first: torch.device, count: int) -> bool:
    return first.type == "cuda" and first.index + count <= torch.cuda.device_count()


def _join(ranks: Ranks, device: torch.device, folder: Path | None, timeout: timedelta = TIMEOUT) -> None:
    """Ranks that meet in a folder listen on loopback alone."""
    if ranks.on_gpus:
        torch.cuda.set_device(device)
    before = {name: os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if folder}
    os.environ.update(dict.fromkeys(before, _LOOPBACK))
    try:
        dist.init_process_group(
            backend="cpu:gloo,cuda:nccl" if ranks.on_gpus else "gloo",
            init_method=(folder / "store").as_uri() if folder else None,
            timeout=timeout,
            world_size=ranks.size,
            rank=ranks.rank,
            device_id=device if ranks.on_gpus else None,
        )
    finally:
        for name, value in before.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})
