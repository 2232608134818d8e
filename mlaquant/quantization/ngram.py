"""Steps that turn an n-gram table into FP8 with one scale, as the engines take it, or back into BF16."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from mlaquant.checkpoint.ngram import DTYPE_KEY, FP8_NAME, FP8_TYPE, SCALE, Table, tables_in
from mlaquant.checkpoint.output.shard_writer import ShardWriter
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.checkpoint.weights import Weight
from mlaquant.formats import fp8
from mlaquant.formats.floats import all_finite
from mlaquant.formats.fp8 import FP8
from mlaquant.formats.tensors import DTYPES, TensorRef, TensorSpec
from mlaquant.models import Naming
from mlaquant.models.config import Config, with_keys
from mlaquant.quantization.steps import on_disk
from mlaquant.utils.errors import not_finite


def _values(shard: TensorRef, io: TensorIO) -> Iterator[Tensor]:
    for chunk in io.chunks([shard]):
        if not all_finite(values := chunk.to(io.device).view(DTYPES[shard.dtype]).float()):
            raise not_finite(shard.name)
        yield values


class _Scale:
    """A table's own, or one from its largest magnitude. The first step that needs it reads the table for that."""

    def __init__(self, table: Table) -> None:
        self._table, self._lock, self._value = table, threading.Lock(), 0.0

    def get(self, device: torch.device) -> float:
        with self._lock:
            self._value = self._value or self._read(TensorIO(device))
        return self._value

    def _read(self, io: TensorIO) -> float:
        if self._table.scale:
            return float(next(_values(self._table.scale, io)))
        amax = max(float(x.abs().max()) for shard in self._table.shards.values() for x in _values(shard, io))
        return float(fp8.scale_for(torch.tensor(amax)).bfloat16())  # SGLang holds it in BF16


@dataclass(frozen=True)
class Retype:
    """Writes one shard of a table in the other type or, with nothing to read, the new scale."""

    spec: TensorSpec
    reads: list[TensorRef]
    scale: _Scale
    naming: Naming = field(default_factory=Naming)
    needs_calibration: ClassVar[bool] = False

    @property
    def writes(self) -> list[TensorSpec]:
        return on_disk([self.spec], self.naming)

    def run(self, io: TensorIO, shard: ShardWriter) -> Counter[str]:
        shard.put(self.writes, self._pieces(io, self.scale.get(io.device)), io)
        return Counter()

    def _pieces(self, io: TensorIO, scale: float) -> Iterator[Tensor]:
        if not self.reads:
            yield torch.tensor([scale]).bfloat16()
        elif self.spec.dtype == FP8_TYPE:
            yield from (fp8.encode(x / scale) for x in _values(self.reads[0], io))
        else:
            io.load(self.reads[1])  # so that a resumed job sees if it has changed
            yield from ((x * scale).bfloat16() for x in _values(self.reads[0], io))


def table_steps(
    weights: Mapping[str, Weight], config: Config, dtype: str | None
) -> tuple[list[Retype], dict[str, Weight], Config]:
    """The steps for the tables that are not in `dtype`, the weights that these leave, and the config for both.

    Without a `dtype`, every table stays as it is.
    """
    if not (tables := tables_in(weights)):
        return [], dict(weights), config
    changed = [table for table in tables if dtype and bool(table.scale) != (dtype == FP8.name)]
    names = {name for table in changed for name in (*table.shards, f"{table.name}.{SCALE}")}
    in_fp8 = dtype == FP8.name or (not dtype and any(table.scale for table in tables))
    steps = [step for table in changed for step in _retyping(table)]
    rest = {name: weight for name, weight in weights.items() if name not in names}
    return steps, rest, with_keys(config, {DTYPE_KEY: FP8_NAME if in_fp8 else None})


def _retyping(table: Table) -> list[Retype]:
    scale, own = _Scale(table), [table.scale] if table.scale else []
    dtype = "BF16" if own else FP8_TYPE
    steps = [Retype(TensorSpec(name, dtype, x.shape), [x, *own], scale) for name, x in table.shards.items()]
    return steps if own else [*steps, Retype(TensorSpec(f"{table.name}.{SCALE}", "BF16", (1,)), [], scale)]
