"""A checkpoint's weights on a device, under the names that transformers' modules have."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensors import Stored
from mlaquant.checkpoint.transfer import Lane
from mlaquant.errors import InputError, not_finite
from mlaquant.families import EMBEDDING, HEAD, layer_prefix, split_layer
from mlaquant.formats.floats import all_finite

_GPU_READERS = 8


class Loader:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, tied: bool, checked: bool):
        """With `checked`, a weight that holds NaN is an error."""
        self._checkpoint, self._dtype, self._checked = checkpoint, dtype, checked
        self._lanes = [Lane(device) for _ in range(_GPU_READERS if checked and device.type == "cuda" else 1)]
        self._names = {self._module_name(name): name for name in checkpoint.weights}
        if tied:
            self._names.setdefault(f"{HEAD}.weight", f"{EMBEDDING}.weight")

    def require(self, name: str, shape: Sequence[int]) -> None:
        source = self._checkpoint.location.name
        if name not in self._names:
            raise InputError(f"{source}: {name} is missing, and the config calls for it.")
        if (found := list(self._checkpoint.weights[self._names[name]].shape)) != list(shape):
            raise InputError(f"{source}: {name} has the shape {found}, but the config says {list(shape)}.")

    def stored(self, name: str) -> Tensor:
        """In its type on disk, or in float32 if it is packed."""
        values = self._lanes[0].values(self._checkpoint.weights[self._names[name]])
        if self._checked and values.is_floating_point() and not all_finite(values):
            raise not_finite(self._names[name])
        return values

    def read(self, name: str) -> Tensor:
        values = self.stored(name)
        return values.to(self._dtype, copy=values.is_cpu)  # torch aligns its copy, and sums depend on alignment

    def fill(self, module: nn.Module, prefix: str) -> None:
        """Buffers, such as a router's bias, stay in float32."""
        buffers = dict(module.named_buffers())
        state = {
            x: self.stored(prefix + x).float() if x in buffers else self.read(prefix + x) for x in module.state_dict()
        }
        module.load_state_dict(state, assign=True)

    def stack(self, groups: Sequence[Sequence[str]]) -> Tensor:
        """[B, N, K] from B fused groups of unquantized modules, in their type on disk."""
        names = [f"{module}.weight" for group in groups for module in group]
        matrices = [x for name in names if isinstance(x := self._checkpoint.weights[name], Stored)]
        step = -(-len(matrices) // len(self._lanes))
        parts = [matrices[start : start + step] for start in range(0, len(matrices), step)]
        with ThreadPoolExecutor(len(parts)) as readers:
            flats = list(readers.map(Lane.load_flat, self._lanes, parts))
        batch = (torch.cat(flats) if len(flats) > 1 else flats[0]).view(len(groups), -1, matrices[0].shape[1])
        if not all_finite(batch):
            raise not_finite(
                next(x for x in names if not all_finite(self._lanes[0].values(self._checkpoint.weights[x])))
            )
        return batch

    def _module_name(self, name: str) -> str:
        layer, local = split_layer(name)
        renames = self._checkpoint.architecture.family.renames
        return name if layer is None else layer_prefix(layer) + renames.get(local, local)
