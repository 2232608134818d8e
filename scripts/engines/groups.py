"""Process groups for one rank whose peers do not exist."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


class Group:
    """In place of either engine's GroupCoordinator. It knows its ranks, and cannot communicate."""

    device = torch.device("cpu")
    device_communicator = None

    def __init__(self, group_ranks: list[list[int]], *_: object, **__: object) -> None:
        self.rank = self.local_rank = dist.get_rank()
        self.ranks = next(ranks for ranks in group_ranks if self.rank in ranks)
        self.world_size, self.rank_in_group = len(self.ranks), self.ranks.index(self.rank)
        self.is_first_rank, self.is_last_rank = self.rank == self.ranks[0], self.rank == self.ranks[-1]
        self.device_group = self.cpu_group = dist.new_group(self.ranks)

    def destroy(self) -> None:
        pass


@contextmanager
def alone(rank: int, ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
