"""Which of the reference's experts a pruned checkpoint has: by our manifest, or else by its routers' rows."""

from dataclasses import replace

import torch

from mlaquant.checkpoint.manifest import Manifest, SourceIdentity
from mlaquant.checkpoint.pruned import HASH_TABLE, Kept, tensors_by_expert, without_experts
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.models import misfit_routing
from mlaquant.models.config import with_keys
from mlaquant.utils.errors import InputError, explained

_MAX_ROW_ERROR = 0.5
"""Pruning copies the rows. Rounding moves one by about 0.1 of its length, and an unrelated one is off by 1.4."""
_GROUP_KEYS = ("n_group", "num_expert_group", "topk_group")


def pruned_alike(reference: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
    """The reference with only the checkpoint's experts, in its order. Configs and weights are compared with this."""
    if (count := checkpoint.architecture.experts) >= reference.architecture.experts:
        return reference
    manifest, kept = Manifest.load(checkpoint.location.folder), None
    if manifest and manifest.source.fingerprint == SourceIdentity.of(reference).fingerprint:
        kept = manifest.kept_of(reference, count)
    with explained("matching the routers"):
        view = without_experts(reference, kept or _by_routers(reference, checkpoint))
    if kept:
        return view
    # Each tool has its own way with the tokens that lose an expert, and with groups that no longer divide the rest.
    tables = {name: x for name, x in checkpoint.weights.items() if name.endswith(HASH_TABLE) and name in view.weights}
    groups = {key: checkpoint.text_config.get(key) for key in _GROUP_KEYS}
    config = with_keys(view.config, groups) if any(misfit_routing(view.text_config, count)) else view.config
    return replace(view, config=config, weights=view.weights | tables)


def _by_routers(reference: Checkpoint, checkpoint: Checkpoint) -> Kept:
    """An MTP layer is left out if the checkpoint lacks it, or has all of its experts."""
    io, kept = TensorIO(torch.device("cpu")), {}
    whole, count = reference.architecture.experts, checkpoint.architecture.experts
    for layer, axes in tensors_by_expert(reference, checkpoint.architecture).items():
        name = max(axes, key=lambda name: (".experts." not in name, reference.weights[name].numel))
        shape, own = list(reference.weights[name].shape), checkpoint.weights.get(name)
        shape[axes[name]] -= whole - count
        if own and list(own.shape) == shape:
            rows, original = (
                io.values(x).double().movedim(axes[name], 0)[:size].reshape(size, -1)
                for x, size in ((own, count), (reference.weights[name], whole))
            )
            errors, nearest = torch.cdist(rows, original).min(1)
            if (errors <= _MAX_ROW_ERROR * original[nearest].norm(dim=1)).all() and len(nearest.unique()) == count:
                kept[layer] = nearest.tolist()
                continue
        elif layer >= reference.architecture.layers:
            continue
        raise _unrelated(reference, checkpoint, f"the rows of {reference.architecture.family.naming.on_disk(name)}")
    if not kept:
        raise _unrelated(reference, checkpoint, "its routers' rows")
    return kept


def _unrelated(reference: Checkpoint, checkpoint: Checkpoint, rows: str) -> InputError:
    return InputError(
        f"{checkpoint.location.name} was not made from {reference.location.name}: their configs differ in 'experts' "
        f"({checkpoint.architecture.experts} and {reference.architecture.experts}), and {rows} are not among the "
        "reference's, as they would be after pruning. Give its source as --reference."
    )
