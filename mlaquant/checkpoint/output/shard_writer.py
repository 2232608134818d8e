"""Writing a safetensors file whose tensors arrive in any order, from any thread.

The header is known beforehand, so each tensor goes straight to its place and no shard is held in memory.
"""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from torch import Tensor

from mlaquant.checkpoint.files import INDEX, partial_of, write_json
from mlaquant.checkpoint.headers import read_header
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.formats.tensors import DTYPES, TensorSpec


class ShardWriter:
    """Fills the partial file for `path`."""

    def __init__(self, path: Path, specs: Iterable[TensorSpec]) -> None:
        self.path = path
        self._partial = partial_of(path)
        self._spans: dict[str, tuple[int, int]] = {}
        # Widest types first, so that every tensor is aligned.
        self._specs = sorted(specs, key=lambda spec: -DTYPES[spec.dtype].itemsize)
        end = 0
        for spec in self._specs:
            self._spans[spec.name] = (end, end := end + spec.nbytes)
        self._data_bytes = end

    @cached_property
    def header(self) -> bytes:
        entries = {
            spec.name: {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": self._spans[spec.name]}
            for spec in self._specs
        }
        text = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    @property
    def nbytes(self) -> int:
        return len(self.header) + self._data_bytes

    def create(self) -> None:
        with self._partial.open("wb") as file:
            file.write(self.header)
            file.truncate(self.nbytes)

    def offset(self, name: str) -> int:
        return len(self.header) + self._spans[name][0]

    def put(self, specs: Sequence[TensorSpec], pieces: Iterable[Tensor], io: TensorIO) -> None:
        """Write the bytes of whole tensors that have one type and were listed one after the other."""
        position, end = self._spans[specs[0].name][0], self._spans[specs[-1].name][1]
        for piece in pieces:
            io.store(piece, self._partial, len(self.header) + position)
            position += piece.nbytes
        assert position == end, f"{specs[0].name} does not have the planned size"


def write_index(folder: Path, shards: Sequence[str]) -> None:
    """Write the index from the shards' real headers."""
    tensors = [tensor for shard in shards for tensor in read_header(folder / shard).values()]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors)},
        "weight_map": {tensor.name: tensor.path.name for tensor in tensors},
    }
    write_json(folder / INDEX, index)
