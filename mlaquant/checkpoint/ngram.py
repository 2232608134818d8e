"""Qwen4's n-gram tables. One outweighs the rest of its 4-bit model, so none is ever held whole."""

import mmap
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from mlaquant.checkpoint.files import opened
from mlaquant.checkpoint.shard_store import StreamedRef
from mlaquant.formats.layouts import Packed
from mlaquant.formats.tensors import DTYPES, FLOATS, TensorRef
from mlaquant.models.names import natural_order
from mlaquant.utils.errors import InputError

MODULE, FP8_TYPE, SCALE = "ngram_embedding", "F8_E4M3", "weight_scale"
DTYPE_KEY, FP8_NAME = "ple_embedding_dtype", "float8_e4m3fn"
"""The config key, and its value, by which engines build the tables in FP8."""
_READERS = 16
"""A drive answers scattered reads faster side by side."""
_MAPPED_ROWS = 256
"""The pages around these count as the process's memory, until they are let go."""
_PART = re.compile(rf"(.+\.{MODULE})\.((shard_\d+\.)?weight|{SCALE})")


@dataclass(frozen=True)
class Table:
    name: str
    shards: Mapping[str, TensorRef]
    """Runs of its rows in their order, by their common names."""
    scale: TensorRef | None
    """The one factor of a table in FP8."""

    @property
    def shape(self) -> tuple[int, int]:
        return sum(shard.shape[0] for shard in self.shards.values()), next(iter(self.shards.values())).shape[1]

    def read_rows(self, rows: Tensor) -> Tensor:
        """Rows in their type on disk, without the scale. `rows` are in ascending order."""
        shards = list(self.shards.values())
        starts = torch.tensor([*accumulate((shard.shape[0] for shard in shards), initial=0)])
        runs = rows.tensor_split(torch.searchsorted(rows, starts[1:-1]))
        jobs = [(shard, run - start) for shard, run, start in zip(shards, runs, starts, strict=False) if len(run)]
        with ThreadPoolExecutor(_READERS) as threads:
            data = bytearray().join(threads.map(_read, *zip(*jobs, strict=True)))
        return torch.frombuffer(data, dtype=DTYPES[shards[0].dtype]).view(len(rows), -1)


def _read(shard: TensorRef, rows: Tensor) -> bytes:
    """Through a mapping, since threads that make a system call for each row queue for the interpreter."""
    present = shard.store.reading(shard.path) if isinstance(shard, StreamedRef) else nullcontext()
    with present, opened(shard.path, os.O_RDONLY) as file:
        if os.fstat(file).st_size < shard.offset + shard.nbytes:
            raise InputError(f"{shard.path} was cut short while {shard.name} was being read.")
        mapping = mmap.mmap(file, 0, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_RANDOM)
        table, pieces = np.frombuffer(mapping, np.uint8, shard.nbytes, shard.offset).reshape(shard.shape[0], -1), []
        for some in rows.split(_MAPPED_ROWS):
            pieces.append(table.take(some.numpy(), 0).tobytes())
            mapping.madvise(mmap.MADV_DONTNEED)
    return b"".join(pieces)


def is_table_part(name: str) -> bool:
    return MODULE in name and bool(_PART.fullmatch(name))


def is_looked_up(name: str) -> bool:
    """Whether engines only look rows up in a tensor, which they can do on the host. DeepSeek V4.1 has such too."""
    return is_table_part(name) or ".engram.embed." in name


def tables_in(weights: Mapping[str, TensorRef | Packed]) -> list[Table]:
    """Raises if one is in another format than a float type, or FP8 with one scale."""
    found = defaultdict[str, dict[str, TensorRef]](dict)
    for name in sorted(filter(is_table_part, weights), key=natural_order):
        found[name.rpartition(f".{MODULE}.")[0] + f".{MODULE}"][name] = weights[name].parts[0]
    tables = []
    for name, shards in found.items():
        scale = shards.pop(f"{name}.{SCALE}", None)
        if not _is_sound(list(shards.values()), scale):
            raise InputError(f"{name} is neither a table of floats, nor one in FP8 with a single '{SCALE}'.")
        tables.append(Table(name, shards, scale))
    return tables


def _is_sound(shards: Sequence[TensorRef], scale: TensorRef | None) -> bool:
    kinds = {(shard.dtype, shard.shape[1:]) for shard in shards}
    if len(kinds) != 1 or len(shards[0].shape) != 2:
        return False
    if scale is None:
        return shards[0].dtype in FLOATS
    return shards[0].dtype == FP8_TYPE and scale.numel == 1 and scale.dtype in FLOATS
