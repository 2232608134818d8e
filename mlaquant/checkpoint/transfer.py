"""Moving tensors between files and a device.

Files are read and written at offsets, never mapped, so resident memory is that of the tensors in hand.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from mlaquant.checkpoint.layouts import Packed
from mlaquant.checkpoint.tensors import DTYPES, Stored
from mlaquant.errors import InputError

CHUNK_BYTES = 4 * 2**20


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


class Lane:
    """One thread's buffer and GPU stream. `digest` sums a hash of each tensor read, so order is no matter."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.digest = 0
        on_gpu = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=on_gpu)

    def stream(self) -> AbstractContextManager[object]:
        """Inside this, the thread's GPU work overlaps with that of other lanes."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def chunks(self, stored: Stored, into: Tensor | None = None) -> Iterator[Tensor]:
        """A tensor's bytes on the host, piece by piece. Each piece overwrites the last, unless `into` is given."""
        digest, size = xxhash.xxh3_64(f"{stored.name} {stored.offset}".encode()), stored.nbytes
        with stored.path.open("rb") as file:
            file.seek(stored.offset)
            for start in range(0, size, CHUNK_BYTES):
                count = min(CHUNK_BYTES, size - start)
                chunk = self._buffer[:count] if into is None else into[start : start + count]
                memory = chunk.numpy().data
                if file.readinto(memory) != count:
                    raise InputError(f"{stored.path} was cut short while {stored.name} was being read.")
                digest.update(memory)
                yield chunk
        self.digest += digest.intdigest()

    def load(self, stored: Stored) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device=self.device)
        self._fill(_bytes_of(tensor), stored)
        return tensor

    def load_rows(self, matrices: Sequence[Stored]) -> Tensor:
        """Matrices of one width, one below the other; in float32 if their types differ."""
        if len({matrix.dtype for matrix in matrices}) > 1:
            return torch.cat([self.load(matrix).float() for matrix in matrices])
        rows, first = [matrix.shape[0] for matrix in matrices], matrices[0]
        whole = torch.empty(sum(rows), first.shape[1], dtype=DTYPES[first.dtype], device=self.device)
        for part, matrix in zip(whole.split(rows), matrices, strict=True):
            self._fill(_bytes_of(part), matrix)
        return whole

    def values(self, weight: Stored | Packed) -> Tensor:
        """A weight as it is stored, or decoded to float32 if it is packed."""
        return weight.decode(self.load) if isinstance(weight, Packed) else self.load(weight)

    def store(self, tensor: Tensor, path: Path, offset: int) -> None:
        data = _bytes_of(tensor)
        with path.open("r+b") as file:
            file.seek(offset)
            if data.is_cpu:
                file.write(data.numpy().data)
                return
            for piece in data.split(CHUNK_BYTES):
                file.write(self._buffer[: len(piece)].copy_(piece).numpy().data)

    def _fill(self, target: Tensor, stored: Stored) -> None:
        for index, chunk in enumerate(self.chunks(stored, target if target.is_cpu else None)):
            if not target.is_cpu:
                target.narrow(0, index * CHUNK_BYTES, len(chunk)).copy_(chunk)
