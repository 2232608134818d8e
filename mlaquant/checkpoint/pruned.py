"""A view of a checkpoint without some of its routed experts. Nothing is read or written to make it.

The experts that stay are numbered from 0. A router's rows, and whatever else has an entry for each expert, follow.
MTP layers count as further layers, wherever they lie.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mlaquant.checkpoint.files import CONFIG
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.weights import Weight
from mlaquant.formats.tensors import Edited, Picked, TensorRef
from mlaquant.models import Architecture, layer_prefix, split_layer
from mlaquant.models.architecture import MTP_TREE
from mlaquant.models.config import Config, with_keys
from mlaquant.models.derived.family import Derived
from mlaquant.utils.errors import InputError

Kept = Mapping[int, Sequence[int]]
"""For each layer, the source's numbers of the experts that stay, in their new order."""
HASH_TABLE = ".tid2eid"
_OF_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_COUNT_KEY = re.compile(r"(num|n)_(local_|routed_)?experts|moe_num_experts")


def layer_of(name: str, architecture: Architecture) -> int | None:
    if (layer := split_layer(name)[0]) is not None or not MTP_TREE.match(name):
        return layer
    index = re.search(r"\.(\d+)\.", name.partition(".experts.")[0])
    return architecture.layers + int(index[1] if index else 0)


def routed_layers(source: Checkpoint) -> list[int]:
    """The layers that the config's count of experts holds for. A draft may have a count of its own."""
    architecture = source.architecture
    layers = {layer_of(name, architecture) for name in source.weights if ".experts." in name}
    own_count = architecture.config.number(architecture.family.draft_count_key)
    return sorted(x for x in layers if x is not None and not (own_count and x >= architecture.layers))


def without_experts(source: Checkpoint, kept: Kept) -> Checkpoint:
    """The view. Only an MTP layer may be absent from `kept`, and then stays as it is."""
    (count,), architecture = {len(experts) for experts in kept.values()}, source.architecture
    config, pruned = with_count(source, count)
    numbers = {layer: {old: new for new, old in enumerate(experts)} for layer, experts in kept.items()}
    by_expert, weights = tensors_by_expert(source, pruned), dict[str, Weight]()
    if lacking := [x for x in kept if all(".experts." in name for name in by_expert.get(x, ()))]:
        raise _refusal(source, f"layer {lacking[0]} has no router with a row for each of its experts")
    for name, weight in source.weights.items():
        if (layer := layer_of(name, architecture)) is None or layer not in kept:
            weights[name] = weight
        elif old := _OF_EXPERT.search(name):
            if (new := numbers[layer].get(int(old[0]))) is not None:
                weights[f"{name[: old.start()]}{new}{name[old.end() :]}"] = weight
        elif name not in by_expert[layer] and not name.endswith(HASH_TABLE):
            weights[name] = weight
        elif not isinstance(weight, TensorRef):
            raise _refusal(source, f"{name} is quantized. Run 'mlaquant dequantize' first")
        elif name.endswith(HASH_TABLE):
            weights[name] = _edited(weight, weight.shape, partial(_rerouted, kept[layer], architecture.experts))
        else:
            axis = by_expert[layer][name]  # entries for shared or zero experts may follow the routed ones
            weights[name] = _selected(weight, axis, (*kept[layer], *range(architecture.experts, weight.shape[axis])))
    return replace(source, config=config, architecture=pruned, weights=weights, parent=source, kept_experts=kept)


def tensors_by_expert(source: Checkpoint, pruned: Architecture) -> dict[int, dict[str, int]]:
    """Each layer's tensors that have an entry for each expert, with the axis of those entries."""
    architecture, family = source.architecture, source.architecture.family
    axes: dict[str, int] = {}

    def spellings(local: str) -> tuple[str, str]:
        """An MTP layer in a tree of its own has the disk's names."""
        return local, family.naming.on_disk(layer_prefix(0) + local).partition(".0.")[2]

    if isinstance(family, Derived) and isinstance(pruned.family, Derived):
        for name, shape in family.tensors.items():
            after = pruned.family.tensors.get(name, ())
            changes = [old - new for old, new in zip(shape, after, strict=False)]
            if shape == after:
                continue
            layer, local = split_layer(name)
            if layer is None or [*filter(None, changes)] != [architecture.experts - pruned.experts]:
                raise _refusal(source, f"{name} depends on the count of experts, and has no one entry for each")
            axes |= dict.fromkeys(spellings(local), changes.index(max(changes)))
    routers = [] if family.derived else [f".{x}." for router in family.routers for x in spellings(router)]
    found = defaultdict[int, dict[str, int]](dict)
    for name, weight in source.weights.items():
        if _OF_EXPERT.search(name) or (layer := layer_of(name, architecture)) is None or name.endswith(HASH_TABLE):
            continue
        axis = next((axis for local, axis in axes.items() if name.endswith(f".{local}")), None)
        is_drafts_stack = layer >= architecture.layers and ".experts." in name
        if axis is not None and len(weight.shape) > axis and weight.shape[axis] >= architecture.experts:
            found[layer][name] = axis
        elif weight.shape[:1] == (architecture.experts,) and (is_drafts_stack or any(x in name for x in routers)):
            found[layer][name] = 0
    return found


def with_count(source: Checkpoint, count: int) -> tuple[Config, Architecture]:
    """The config and the architecture for so many experts. It needs none of the source's weights."""
    old, keys = source.architecture, Config()
    for key, value in source.text_config.items():
        if key in old.family.expert_count_keys or _COUNT_KEY.fullmatch(key):
            if value == old.experts:
                keys[key] = count
            elif isinstance(value, list):
                keys[key] = [count if x == old.experts else x for x in value]
    config = with_keys(source.config, keys)
    new = Architecture.from_config(config, str(source.location.folder / CONFIG))
    if new.experts != count:
        raise _refusal(source, f"no key of {CONFIG} or its 'text_config' is known to count the experts")
    return config, new if new.family.naming.outer == old.family.naming.outer else new.with_mtp_names()


def _selected(whole: TensorRef, axis: int, indices: tuple[int, ...]) -> TensorRef:
    shape = (*whole.shape[:axis], len(indices), *whole.shape[axis + 1 :])
    if math.prod(whole.shape[:axis]) == 1:
        size = whole.nbytes // whole.shape[axis]
        return Picked(whole.name, whole.dtype, shape, whole.path, whole.offset, whole, indices, size)
    return _edited(whole, shape, partial(_along, axis, indices))


def _edited(whole: TensorRef, shape: tuple[int, ...], edit: partial[Tensor]) -> Edited:
    return Edited(whole.name, whole.dtype, shape, whole.path, whole.offset, whole, edit)


def _along(axis: int, indices: Sequence[int], values: Tensor) -> Tensor:
    return values.index_select(axis, torch.tensor(indices))


def _rerouted(kept: Sequence[int], experts: int, table: Tensor) -> Tensor:
    """A table [tokens, top k] of experts. A token that loses one gets another that it lacks, spread evenly over all."""
    numbers = torch.full((experts,), -1).index_put_((torch.tensor(kept),), torch.arange(len(kept)))
    routes = numbers[table.long().clamp(0, experts - 1)]
    for slot in range(routes.shape[1]):
        tokens = (routes[:, slot] < 0).nonzero()[:, 0]
        choices = (torch.arange(len(tokens))[:, None] + torch.arange(routes.shape[1])) % len(kept)
        free = (choices[:, :, None] != routes[tokens, None]).all(2)
        routes[tokens, slot] = choices.gather(1, free.byte().argmax(1, keepdim=True))[:, 0]
    return routes.to(table.dtype)


def _refusal(source: Checkpoint, cause: str) -> InputError:
    return InputError(f"{source.location.name} cannot be pruned: {source.architecture.family.naming.in_text(cause)}.")
