"""Comparing every tensor with the reference's: experts that no token chooses, MTP layers and vision towers too."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from statistics import median, median_low

import torch
from torch import Tensor

from mlaquant.checkpoint.ngram import MODULE, SCALE, is_table_part
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.checkpoint.weights import Weight, module_of
from mlaquant.eval.equivalence.distance import UNRELATED, Distance, distance
from mlaquant.eval.equivalence.transforms import TransformedLayer, find_rotation
from mlaquant.formats.layouts import Packed
from mlaquant.models import EMBEDDING, HEAD, Role, layer_prefix, split_layer
from mlaquant.utils.errors import first_of

_OUTLIER_ERROR, _OUTLIER_RATIO = 0.3, 2.5
"""An expert is an outlier if its median row error is above the first, and so many times that of its layer's median."""
_COPY_ERROR = 0.004
"""What writing decoded weights as BF16 can add."""
_EMBEDDING, _HEAD = f"{EMBEDDING}.weight", f"{HEAD}.weight"
_TABLE_SCALE, _TABLE_ROWS = f"{MODULE}.{SCALE}", 4096
_IN_LAYER = re.compile(r"(.*?\.\d+\.)(.+)")
_SHARED_WITH_DRAFT = re.compile(r"embed|\.emb\.|head\.weight|inv_freq")


class WeightComparison:
    """Compares the tensors. Call `compare_layer` while a layer's files are at hand, and `finish` for the rest."""

    def __init__(self, checkpoint: Checkpoint, reference: Checkpoint, device: torch.device) -> None:
        self._io, self._architecture = TensorIO(device), reference.architecture
        self._naming = checkpoint.architecture.family.naming
        self._got, self._original = dict(checkpoint.weights), dict(reference.weights)
        for model, weights in ((checkpoint, self._got), (reference, self._original)):
            if model.architecture.tied_head:
                weights[_HEAD] = weights[_EMBEDDING]
        if checkpoint.architecture.tied_head and reference.architecture.tied_head:
            del self._got[_HEAD], self._original[_HEAD]
        self._broken: dict[str, Distance] = {}
        self._unexplained: list[str] = []
        self._errors: dict[str, float] = {}
        self._layers: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self._original:
            if name in self._got and name != _EMBEDDING and not name.endswith(_TABLE_SCALE):
                prefix, local = self._place(name)
                self._layers[prefix][local] = name
        self._rotation = self._compare_embedding()

    def compare_layer(self, layer: int) -> None:
        self._compare(self._layers.pop(layer_prefix(layer), {}))

    def finish(self) -> None:
        while self._layers:
            self._compare(self._layers.pop(next(iter(self._layers))))

    @property
    def fault(self) -> str | None:
        if missing := self._missing():
            return f"{self._shown(missing)} is missing, though the rest of that part of the model is there."
        if not self._broken:
            return None
        error = next(iter(self._broken.values())).error
        size = f" by {error:.0%}" if _OUTLIER_ERROR < error < math.inf else ""
        return (
            f"{self._shown(list(self._broken))} differs from the reference's{size} in a way "
            "that no rounding, rescaling or rotation explains. It is damaged, or was made from another model."
        )

    @property
    def is_copy(self) -> bool:
        """Whether the reference has the checkpoint's values already, so that no loss can show against it."""
        quantized = [error for name, error in self._errors.items() if isinstance(self._got[name], Packed)]
        return median(quantized) <= _COPY_ERROR if quantized else not any(self._errors.values())

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self._unexplained:
            names = self._shown(self._unexplained)
            warnings.append(f"The weights were rescaled or rotated, so {names} could not be compared one by one")
        in_mtp = self._architecture.mtp_prefix
        if any(map(in_mtp, self._original)) and not any(map(in_mtp, self._got)):
            warnings.append("The checkpoint lacks the reference's MTP layers, so engines cannot draft with them")
        if extra := [name for name in self._got if name not in self._original and not name.endswith(_TABLE_SCALE)]:
            warnings.append(f"The reference lacks {self._shown(extra)}, so that could not be compared")
        return warnings

    def _compare_embedding(self) -> Tensor | None:
        """Compare the embeddings, and give the rotation of the hidden state if there is one."""
        got, original = self._io.values(self._got[_EMBEDDING]), self._io.values(self._original[_EMBEDDING])
        if (found := distance(got, original)).is_rounding:
            return None
        rotation = find_rotation(got, original) if found.median_row_error > _OUTLIER_ERROR else None
        if rotation is None or not (found := distance(got, original.float() @ rotation)).is_rounding:
            self._broken[_EMBEDDING] = found
        return rotation

    def _compare(self, names: dict[str, str]) -> None:
        """Compare one layer. `names` holds the full names by those inside the layer."""
        direct = {name: self._distance(name) for name in names.values()}
        self._errors |= {name: found.error for name, found in direct.items()}
        if not (changed := self._beyond_rounding(direct)):
            return
        modules = {
            module_of(local): name
            for local, name in names.items()
            if local.endswith(".weight") and self._got[name].shape == self._original[name].shape
        }
        got, original = (partial(self._load, weights, modules) for weights in (self._got, self._original))
        compared = list(TransformedLayer(modules, got, original, self._architecture, self._rotation).compare())
        failed = self._beyond_rounding({modules[group[0]]: found for group, found in compared})
        explained: set[str] = set()
        for group, found in compared:
            suspects = [modules[module] for module in group if modules[module] in changed]
            if modules[group[0]] in failed:
                for name in suspects or [modules[group[0]]]:
                    self._broken.setdefault(name, changed.get(name, found) if self._rotation is None else found)
            else:
                explained.update(suspects)
        transformed = self._rotation is not None or bool(explained - self._broken.keys())
        for name, found in changed.items():
            if name not in explained and name not in self._broken:
                if transformed and found is not UNRELATED and not self._is_in_tower(name):
                    self._unexplained.append(name)
                else:
                    self._broken[name] = found

    def _beyond_rounding(self, distances: dict[str, Distance]) -> dict[str, Distance]:
        """Those that rounding does not explain.

        Experts that began as copies of one MLP stay alike, so each is also held against its layer's others.
        """

        def kind(name: str) -> tuple[str, ...]:
            parts = (*self._got[name].parts, *self._original[name].parts)
            return (re.sub(r"experts\.\d+", "experts", name), *(f"{part.dtype}{part.shape}" for part in parts))

        errors = defaultdict(list)
        for name, found in distances.items():
            errors[kind(name)].append(found.median_row_error)
        limits = {key: max(_OUTLIER_ERROR, _OUTLIER_RATIO * median_low(x)) for key, x in errors.items()}
        return {
            name: x for name, x in distances.items() if not x.is_rounding or x.median_row_error > limits[kind(name)]
        }

    def _distance(self, name: str) -> Distance:
        return distance(self._values(self._got, name), self._values(self._original, name))

    def _values(self, weights: Mapping[str, Weight], name: str) -> Tensor:
        """Of a shard of an n-gram table, only the first rows."""
        if not is_table_part(name):
            return self._io.values(weights[name])
        shard, scale = weights[name].parts[0], weights.get(f"{module_of(module_of(name))}.{SCALE}")
        rows = self._io.values(shard.rows(0, min(shard.shape[0], _TABLE_ROWS))).float()
        return rows * self._io.values(scale).float() if scale else rows

    def _load(self, weights: Mapping[str, Weight], names: Mapping[str, str], module: str) -> Tensor:
        return self._values(weights, names[module]).float()

    def _place(self, name: str) -> tuple[str, str]:
        """The start of the names in a tensor's layer, and its common name there. Draft layers count as layers."""
        if (split_layer(name)[0] is None and not self._architecture.mtp_prefix(name)) or not (
            found := _IN_LAYER.fullmatch(name)
        ):
            return "", name
        return found[1], split_layer(self._naming.common(layer_prefix(0) + found[2]))[1]

    def _is_in_tower(self, name: str) -> bool:
        return self._architecture.role(module_of(name)) is Role.VISION

    def _missing(self) -> list[str]:
        """Tensors that a draft layer or the towers lack. Tools may drop those whole. The loader checks the rest."""

        def part(name: str) -> str | None:
            return self._architecture.mtp_prefix(name) or ("towers" if self._is_in_tower(name) else None)

        lacking = [name for name in self._original if name not in self._got and not _SHARED_WITH_DRAFT.search(name)]
        held = {part(name) for name in self._got} - {None} if lacking else set()
        return [name for name in lacking if part(name) in held]

    def _shown(self, names: list[str]) -> str:
        return first_of(map(self._naming.on_disk, names))


def unequal_global_scales(checkpoint: Checkpoint) -> str | None:
    """The fault, if a fused group has several global scales. Engines keep one, so they would run other weights."""
    io, groups = TensorIO(torch.device("cpu")), defaultdict(list)
    for name, weight in checkpoint.weights.items():
        if isinstance(weight, Packed) and weight.format.has_global_scale:
            (scale,) = weight.others.values()
            groups[checkpoint.architecture.fused_group(module_of(name))].append(float(io.load(scale)))
    if unequal := [
        group for group, scales in groups.items() if not math.isclose(min(scales), max(scales), rel_tol=0.01)
    ]:
        return (
            f"The matrices of {first_of(unequal)} have unequal global scales. Engines keep one for each fused group, "
            "so they would run other weights than these. Quantize again, with a scale that they share."
        )
    return None
