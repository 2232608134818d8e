"""A checkpoint's weights on a device, under the names that transformers' modules have."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import torch
from torch import Tensor, nn

from mlaquant.checkpoint.ngram import Table, tables_in
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.formats.floats import all_finite
from mlaquant.formats.tensors import DTYPES, TensorRef
from mlaquant.layerwise.ngram import RowReader
from mlaquant.models import EMBEDDING, HEAD, layer_prefix, split_layer
from mlaquant.utils.devices import wait_for_stream
from mlaquant.utils.errors import not_finite

_GPU_READERS = 8


class Loader:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, checked: bool) -> None:
        """With `checked`, a weight that holds NaN is an error."""
        self._checkpoint, self.device, self._dtype, self._checked = checkpoint, device, dtype, checked
        self._io, self._stacking = TensorIO(device), threading.Lock()
        self._family = family = checkpoint.architecture.family
        self._on_disk, self._tables = family.naming.on_disk, defaultdict[str, list[Table]](list)
        for table in tables_in(checkpoint.weights):
            self._tables[layer_prefix(split_layer(table.name)[0] or 0)].append(table)
        self._names = {self._module_name(name): [name] for name in checkpoint.weights}
        if checkpoint.architecture.tied_head:
            self._names.setdefault(f"{HEAD}.weight", [f"{EMBEDDING}.weight"])
        for layer in map(layer_prefix, range(checkpoint.architecture.layers)):
            for name, pieces in family.joined.items():
                self._names.setdefault(layer + name, [layer + piece for piece in pieces])

    def require(self, name: str, shape: Sequence[int]) -> None:
        if name in self._family.conversions:  # the reader has checked its sources
            return
        if name.endswith(self._family.padded) and self._checkpoint.require_weight(name).numel >= shape[0]:
            return
        pieces = self._names.get(name, [name])
        expected = [shape[0] // len(pieces), *shape[1:]] if len(pieces) > 1 else list(shape)
        for piece in pieces:
            self._checkpoint.require_weight(piece, expected)

    def require_all(self, module: nn.Module, prefix: str) -> None:
        for name, tensor in module.state_dict().items():
            self.require(prefix + name, tensor.shape)

    def stored(self, name: str) -> Tensor:
        """In its type on disk, or in float32 if it is packed."""
        if conversion := self._family.conversions.get(name):
            return conversion(self._values(source) for source, _ in conversion.sources)[name]
        pieces = list(map(self._values, self._names[name]))
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def _values(self, name: str) -> Tensor:
        values = self._io.values(self._checkpoint.weights[name])
        if self._checked and values.is_floating_point() and not all_finite(values):
            raise not_finite(self._on_disk(name))
        return values

    def read(self, name: str) -> Tensor:
        values = self.stored(name)
        return values.to(self._dtype, copy=values.is_cpu)  # torch aligns its copy, and sums depend on alignment

    def fill(self, module: nn.Module, prefix: str) -> None:
        """Buffers, such as a router's bias, stay in float32, or whole numbers. An n-gram table stays on disk."""
        for table in self._tables.get(prefix, ()):
            scale = float(self._io.load(table.scale)) if table.scale else 1.0
            module.set_submodule(table.name.removeprefix(prefix), RowReader(table, scale, self._dtype))
        buffers = {name: x for name, x in module.named_buffers() if x.dim() < 3}  # others take part in products
        if self._family.derived:  # and so do the parameters that its code keeps in float32
            buffers |= {name: x for name, x in module.named_parameters() if x.dtype == torch.float32 != self._dtype}
        state = {x: self.stored(prefix + x) if x in buffers else self.read(prefix + x) for x in module.state_dict()}
        state |= {x: state[x].float() for x in state.keys() & buffers if state[x].is_floating_point()}
        padded = {name: len(x) for name, x in module.state_dict().items() if name.endswith(self._family.padded)}
        state |= {name: state[name].flatten()[:size] for name, size in padded.items()}
        module.load_state_dict(state, assign=True)

    def stack(self, groups: Sequence[Sequence[str]]) -> Tensor:
        """[B, N, K] from B fused groups of modules: in their type on disk or, if decoded, in the working one.

        It may run in the background. Its copies to a GPU have their own streams, and wait for no computing.
        """
        names = [f"{module}.weight" for group in groups for module in group]
        matrices = [self._checkpoint.weights[name] for name in names]
        types = {DTYPES[x.dtype] if isinstance(x, TensorRef) else None for x in matrices}
        dtype = self._dtype if None in types else types.pop() if len(types) == 1 else torch.float32
        sizes, device = [matrix.numel for matrix in matrices], self._io.device
        batch = torch.empty(sum(sizes), dtype=dtype, device=device)
        jobs = list(zip(matrices, batch.split(sizes), strict=True))

        def read(reader: int, io: TensorIO) -> None:
            with io.stream():
                for matrix, place in jobs[reader :: len(self._readers)]:
                    place.copy_(io.values(matrix).flatten())
                wait_for_stream(device)

        wait_for_stream(device)  # for the work that last used the batch's memory
        with self._stacking, ThreadPoolExecutor(len(self._readers)) as threads:
            list(threads.map(read, range(len(jobs)), self._readers))
        with self._io.stream():
            if not all_finite(batch):
                damaged = next(name for name, (_, place) in zip(names, jobs, strict=True) if not all_finite(place))
                raise not_finite(self._on_disk(damaged))
        return batch.view(len(groups), -1, matrices[0].shape[1])

    @cached_property
    def _readers(self) -> list[TensorIO]:
        return [TensorIO(self._io.device) for _ in range(_GPU_READERS if self._io.device.type == "cuda" else 1)]

    def _module_name(self, name: str) -> str:
        layer, local = split_layer(name)
        renames = self._checkpoint.architecture.family.renames
        return name if layer is None else layer_prefix(layer) + renames.get(local, local)
