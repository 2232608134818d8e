"""Moving tensors between files and a device.

Files are read and written at offsets, never mapped, so resident memory is that of the tensors in hand.
Every torch call and system call hands the GIL to another worker, which costs more than a small tensor's
bytes do, so runs of tensors move together and are sliced as memoryviews.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from mlaquant.checkpoint.files import opened
from mlaquant.checkpoint.shard_store import ShardStore, StreamedRef
from mlaquant.formats.layouts import Packed
from mlaquant.formats.tensors import DTYPES, Edited, Picked, Strided, TensorRef
from mlaquant.utils.devices import host_bytes
from mlaquant.utils.errors import InputError

CHUNK_BYTES = 16 * 2**20


class TensorIO:
    """Reads and writes tensors for one thread, with its own buffer and GPU stream.

    `digest` sums a hash of each tensor read, so it does not depend on their order.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.digest = 0
        on_gpu = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=on_gpu)

    def stream(self) -> AbstractContextManager[object]:
        """Inside this, the thread's GPU work overlaps with that of other threads."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def chunks(self, tensors: Sequence[TensorRef], buffer: Tensor | None = None) -> Iterator[Tensor]:
        """The tensors' bytes, end to end, a buffer at a time. Each chunk overwrites the last."""
        buffer = self._buffer if buffer is None else buffer
        memory, filled = buffer.numpy().data, 0
        for (path, store), run in groupby(tensors, _file_of):
            with store.reading(path) if store else nullcontext(), opened(path, os.O_RDONLY) as file:
                for stored in run:
                    digest = xxhash.xxh3_64(f"{stored.name} {stored.offset}".encode())
                    read = _reader(file, stored)
                    position, end = stored.offset, stored.offset + stored.nbytes
                    while position < end:
                        count = read(memory[filled : filled + end - position], position)
                        if not count:
                            raise InputError(f"{path} was cut short while {stored.name} was being read.")
                        digest.update(memory[filled : filled + count])
                        position, filled = position + count, (filled + count) % len(memory)
                        if not filled:
                            yield buffer
                    self.digest += digest.intdigest()
        if filled:
            yield buffer[:filled]

    def load_flat(self, tensors: Sequence[TensorRef]) -> Tensor:
        """The tensors' values, end to end, on the device; in float32 if their types differ."""
        if len({stored.dtype for stored in tensors}) > 1:
            return torch.cat([self.load_flat([stored]).float() for stored in tensors])
        size = sum(stored.nbytes for stored in tensors)
        if self.device.type == "cpu":
            deque(self.chunks(tensors, whole := host_bytes(size)), maxlen=0)
        else:
            whole = torch.empty(size, dtype=torch.uint8, device=self.device)
            for index, chunk in enumerate(self.chunks(tensors)):
                whole[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES] = chunk
        return whole.view(DTYPES[tensors[0].dtype])

    def load(self, stored: TensorRef) -> Tensor:
        return self.load_flat([stored]).view(stored.shape)

    def values(self, weight: TensorRef | Packed) -> Tensor:
        """A weight as it is stored, or decoded to float32 if it is packed."""
        return weight.decode(self.load) if isinstance(weight, Packed) else self.load(weight)

    def values_flat(self, weights: Sequence[TensorRef | Packed], decoded: torch.dtype = torch.float32) -> Tensor:
        """Many weights' values, end to end: in their type on disk or, if any is packed, as `decoded`."""
        plain = [weight for weight in weights if isinstance(weight, TensorRef)]
        if len(plain) == len(weights):
            return self.load_flat(plain)
        sizes = [weight.numel for weight in weights]
        values = torch.empty(sum(sizes), dtype=decoded, device=self.device)
        for weight, place in zip(weights, values.split(sizes), strict=True):
            place.copy_(self.values(weight).flatten())
        return values

    def store(self, tensor: Tensor, path: Path, offset: int) -> None:
        data = tensor.flatten().view(torch.uint8)
        staged = (self._buffer[: piece.nbytes].copy_(piece) for piece in data.split(CHUNK_BYTES))
        with opened(path, os.O_WRONLY) as file:
            for piece in [data] if data.is_cpu else staged:
                memory = piece.numpy().data
                while memory:
                    count = os.pwrite(file, memory, offset)
                    memory, offset = memory[count:], offset + count


def _read(file: int, target: memoryview, position: int) -> int:
    return os.preadv(file, [target], position)


def _reader(file: int, stored: TensorRef) -> Callable[[memoryview, int], int]:
    """Like `_read`, as if the tensor lay whole at its offset."""
    if isinstance(stored, Strided):
        return _computed(file, stored, stored.matrix, partial(_strided_rows, stored))
    if isinstance(stored, Edited):
        return _computed(file, stored, stored.whole, stored.edit)
    return partial(_read_picked, file, stored) if isinstance(stored, Picked) else partial(_read, file)


def _read_picked(file: int, stored: Picked, target: memoryview, position: int) -> int:
    index, inside = divmod(position - stored.offset, size := stored.slice_bytes)
    return _read(file, target[: size - inside], stored.whole.offset + stored.indices[index] * size + inside)


def _strided_rows(stored: Strided, values: Tensor) -> Tensor:
    return (values.T if stored.transposed else values)[stored.first :: stored.step][: stored.shape[0]]


def _computed(
    file: int, stored: TensorRef, whole: TensorRef, compute: Callable[[Tensor], Tensor]
) -> Callable[[memoryview, int], int]:
    """Nothing comes of a file that is cut short."""
    if _read(file, (data := host_bytes(whole.nbytes)).numpy().data, whole.offset) < whole.nbytes:
        return lambda *_: 0
    values = compute(data.view(DTYPES[whole.dtype]).view(whole.shape))
    memory = values.contiguous().flatten().view(torch.uint8).numpy().data

    def read(target: memoryview, position: int) -> int:
        target[:] = memory[position - stored.offset :][: len(target)]
        return len(target)

    return read


def _file_of(tensor: TensorRef) -> tuple[Path, ShardStore | None]:
    tensor = tensor.whole if isinstance(tensor, Picked | Edited) else tensor
    tensor = tensor.matrix if isinstance(tensor, Strided) else tensor
    return tensor.path, tensor.store if isinstance(tensor, StreamedRef) else None
