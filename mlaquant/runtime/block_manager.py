"""Which blocks of the paged KV cache each sequence holds, and the slots of a step's tokens."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mlaquant.utils.distributed import Ranks

BLOCK_SIZE = 64
INPUTS = "ids", "rows", "positions", "starts", "ends", "settled", "slots", "seq_lens"
"""What a step is told of each token, as the rows of one int32 tensor."""
_PADDING = np.array([[0], [0], [-1], [0], [0], [0], [-1], [0]], np.int32)
_Count = TypeVar("_Count", int, np.ndarray, Tensor)


class SequenceChunk(NamedTuple):
    """Consecutive tokens of one sequence. They replace whatever the KV cache held from `start` on."""

    row: int
    """The sequence's row of the block table."""
    start: int
    tokens: Sequence[int]


class CacheSize(NamedTuple):
    """What a layer's caches must hold."""

    slots: int
    """This rank's, in the paged KV cache."""
    rows: int
    length: int
    rollback: int
    """How many of a sequence's last tokens may be taken back."""

    def ring(self, lookback: int, width: int, like: Tensor) -> Tensor:
        """Allocate a `History.ring` for tokens that read so many before them."""
        return like.new_empty(self.rows, max(1, lookback + self.rollback), width)


class BlockManager:
    """Hands out blocks as sequences grow. Token p lives on rank p mod N, as that rank's entry p // N."""

    def __init__(self, rows: int, length: int, rollback: int, ranks: Ranks, device: torch.device) -> None:
        self._ranks = ranks
        self._host_table = np.zeros((rows, self._blocks_for(length)), np.int32)
        self.block_table = torch.zeros(self._host_table.shape, dtype=torch.int32, device=device)
        self.size = CacheSize(self._host_table.size * BLOCK_SIZE, rows, length, rollback)
        self._free = list(range(self._host_table.size))[::-1]
        self._allocated = [0] * rows
        self.settled = [0] * rows
        """How many of each row's tokens can no longer be taken back."""

    def prepare_inputs(self, chunks: Sequence[SequenceChunk], offsets: Sequence[int], inputs: Tensor) -> None:
        """Allocate blocks, and fill `inputs` [INPUTS, tokens] with each chunk at its offset and padding elsewhere."""
        grew, by_token = False, list[tuple[int, ...]]()
        for (row, start, tokens), offset in zip(chunks, offsets, strict=True):
            while self._allocated[row] * BLOCK_SIZE < local_length(start + len(tokens), self._ranks):
                self._host_table[row, self._allocated[row]] = self._free.pop()
                self._allocated[row] += 1
                grew = True
            end, rollback = start + len(tokens), self.size.rollback
            settled = min(start, max(self.settled[row], start - rollback))
            self.settled[row] = max(settled, end - rollback)
            by_token += [(offset + i, token, row, start + i, start, end, settled) for i, token in enumerate(tokens)]
        columns, ids, rows, positions, *extents = np.array(by_token, np.int32).reshape(-1, 7).T
        entries, owners = np.divmod(positions, self._ranks.size)
        slots = self._host_table[rows, entries // BLOCK_SIZE] * BLOCK_SIZE + entries % BLOCK_SIZE
        slots = np.where(owners == self._ranks.rank, slots, -1)
        values = _PADDING.repeat(inputs.shape[1], 1)
        values[:, columns] = ids, rows, positions, *extents, slots, local_length(positions + 1, self._ranks)
        upload(inputs, values)
        if grew:
            upload(self.block_table, self._host_table)

    def blocks_of(self, row: int, length: int) -> Tensor:
        """The blocks of a sequence's first tokens. Every rank gets as many."""
        return self.block_table[row, : self._blocks_for(length)]

    def release(self, row: int, length: int) -> int:
        """Free a sequence's blocks, and return how many of its first `length` tokens this rank had."""
        count, self._allocated[row] = self._allocated[row], 0
        self._free += self._host_table[row, :count].tolist()
        return min(local_length(length, self._ranks), count * BLOCK_SIZE)

    def _blocks_for(self, length: int) -> int:
        return -(-length // (self._ranks.size * BLOCK_SIZE))


def local_length(count: _Count, ranks: Ranks) -> _Count:
    """How many of the first `count` positions are this rank's. This is the causal mask."""
    local: _Count = (count + (ranks.size - 1 - ranks.rank)) // ranks.size
    return local


def upload(target: Tensor, values: np.ndarray) -> None:
    """Copy to the device without waiting for it. torch reuses pinned memory only once its copy is done."""
    source = torch.from_numpy(values)
    target.copy_(source if target.is_cpu else source.pin_memory(), non_blocking=True)
