"""Opening a checkpoint: its config, its tensors and its other files, checked against one another."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from mlaquant.checkpoint.declared import naming_unread_formats
from mlaquant.checkpoint.files import CONFIG, MANIFEST, read_json
from mlaquant.checkpoint.finetuned.adapters import adapter_files, refuse_adapter
from mlaquant.checkpoint.finetuned.saved import Change
from mlaquant.checkpoint.finetuned.stale import as_released, follow_weights
from mlaquant.checkpoint.index import read_tensors
from mlaquant.checkpoint.location import Location
from mlaquant.checkpoint.split_manifest import SplitManifest, is_split
from mlaquant.checkpoint.weights import Weight, gather_weights
from mlaquant.checkpoint.widths import DeclaredWidths
from mlaquant.formats.tensors import Strided, TensorRef
from mlaquant.models import FAMILY_KEY, Architecture, text_config
from mlaquant.models.config import with_keys
from mlaquant.utils.engine_names import ENGINES
from mlaquant.utils.errors import InputError, MlaquantError, explained


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    config: dict[str, Any]
    architecture: Architecture
    shards: list[str]
    weights: dict[str, Weight]
    """Every tensor, under its common name, per expert and with its scales, however it is stored."""
    activation_scales: list[TensorRef]
    """Input and KV cache scales, which belong to no weight."""
    split: SplitManifest | None = None
    """Set if `location` is a rank's folder, and the checkpoint is read as the split that lies around it."""
    changes: tuple[Change, ...] = ()
    """How `config` and the tensors' names differ from the files, which a training tool left unlike a release's."""
    saved_config: dict[str, Any] | None = None
    """As in the file, where `config` may differ."""
    uncut: Mapping[str, TensorRef] | None = None
    """The tensors on disk, if some hold experts transposed or interleaved, so that no run of bytes is one matrix."""
    parent: "Checkpoint | None" = None
    """Set if this is a view of that checkpoint without some of its experts."""
    kept_experts: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """In such a view, for each layer: the parent's number of each expert."""

    @property
    def unpruned(self) -> "Checkpoint":
        return self.parent or self

    @cached_property
    def text_config(self) -> dict[str, Any]:
        return text_config(self.config)

    @property
    def plain_config(self) -> dict[str, Any]:
        """An output's config: with what the engines do not assume, and without the source's quantization or index."""
        dropped = dict.fromkeys(("quantization_config", "compression_config", "transformers_weights"))
        assumed = self.architecture.family.assumed_keys(self.text_config)
        return with_keys(self.config, assumed | dropped) | {key: None for key in assumed if assumed[key] is None}

    def with_mtp_names(self) -> "Checkpoint":
        common = (architecture := self.architecture.with_mtp_names()).family.naming.common
        return replace(self, architecture=architecture, weights={common(name): x for name, x in self.weights.items()})

    def require_loadable(self) -> None:
        """Refuse a checkpoint that no engine loads as it is saved: no verdict may rest on what was mended here."""
        if fatal := [change for change in self.changes if change.fails_in == ENGINES]:
            raise InputError(
                f"No engine loads {self.location.name} as it is saved: {fatal[0].subject} {fatal[0].found}. "
                "Correct that, or quantize its source again."
            )

    def require_weight(self, name: str, shape: Sequence[int] | None = None) -> Weight:
        """Return a weight that a model needs. It is an error if it is missing or has another shape."""
        weight = self.weights.get(name)
        if weight is not None and (shape is None or list(weight.shape) == list(shape)):
            return weight
        subject = f"{self.location.name}: {self.architecture.family.naming.on_disk(name)}"
        if weight is None:
            raise InputError(f"{subject} is missing, and the config calls for it.")
        raise InputError(f"{subject} has the shape {list(weight.shape)}, but the config says {list(shape or ())}.")

    def tensors(self) -> dict[str, TensorRef]:
        """Every tensor under its name on disk, with a stack of experts cut into its matrices where it can be."""
        if self.uncut is not None:
            return dict(self.uncut)
        tensors, naming = {x.name: x for x in self.activation_scales}, self.architecture.family.naming
        for name, weight in self.weights.items():
            if isinstance(weight, TensorRef) and weight.name != name and naming.common(weight.name) != name:
                tensors[naming.on_disk(name)] = weight
            else:
                tensors.update((part.name, part) for part in weight.parts)
        return tensors

    @property
    def nbytes(self) -> int:
        return sum(self.location.size(shard) or 0 for shard in self.shards)


Description = Mapping[str, Any] | None
"""A recipe's `family`, for a checkpoint that is not in the table and whose config has none."""


def read_config(location: Location, described: Description = None) -> tuple[dict[str, Any], Architecture]:
    path = location.folder / CONFIG
    with explained(f"reading {path}"):
        config = read_json(path) | ({} if described is None else {FAMILY_KEY: dict(described)})
    if "speculators_model_type" in config:
        raise InputError(f"{location.name} is a draft, not a model. Give it as --draft to 'generate' or 'validate'.")
    if not isinstance(text_config(config).get("quantization_config") or {}, dict):
        raise InputError(f"{path}: 'quantization_config' must be an object.")
    return config, Architecture.from_config(config, str(path))


def open_checkpoint(location: Location, described: Description = None) -> Checkpoint:
    """Read every header. A Hub checkpoint is downloaded once its config has passed."""
    with explained(f"reading {location.name}"):
        require_merged(location, read_config(location, described)[0])
        location.fetch()
        shards, tensors = read_tensors(location)
    try:
        return assemble(location, shards, tensors, described)
    except InputError as error:
        if not is_split(location.folder):
            raise
        raise InputError(
            f"{location.name} is one part of a split, and lacks other ranks' experts. Give the split's own folder, "
            "or run 'mlaquant merge' on that first."
        ) from error


def require_merged(location: Location, config: Mapping[str, Any]) -> None:
    """Refuse a PEFT adapter, except in a subfolder of our own output, where it was put to be served with it."""
    names = adapter_files(location.folder)
    with suppress(MlaquantError):  # offline, the cache is all there is
        names += location.listing(foreign=True) if location.repo else ()
    ours = config.get("quantization_config") and (MANIFEST in names or (location.folder / MANIFEST).exists())
    refuse_adapter(location.name, (name for name in names if not ours or "/" not in name))


def assemble(
    location: Location, shards: list[str], tensors: Mapping[str, TensorRef], described: Description = None
) -> Checkpoint:
    """Make a Checkpoint from the config and the tensors, under the names and keys of the family's release."""
    config, architecture = read_config(location, described)
    try:
        with naming_unread_formats(location.folder, config, tensors):
            saved = as_released(config, tensors, CONFIG)
            architecture = saved.architecture
            with explained(f"reading {location.name}"):
                follow_weights(saved)
            widths = DeclaredWidths(config, (architecture := saved.architecture).family.naming)
            weights, activation_scales = gather_weights(saved.tensors, architecture, widths)
    except InputError as error:
        raise InputError(f"{location.name}: {architecture.family.naming.in_text(str(error))}") from error
    made = Checkpoint(location, saved.config, architecture, shards, weights, activation_scales)
    strided = any(isinstance(weight.parts[0], Strided) for weight in weights.values())
    return replace(made, changes=tuple(saved.changes), saved_config=config, uncut=saved.tensors if strided else None)
