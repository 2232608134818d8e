"""Config keys that still count the experts or list the layers of before a pruning."""

import re
from collections.abc import Mapping

from mlaquant.checkpoint.finetuned.saved import Change, Saved
from mlaquant.formats.tensors import TensorRef
from mlaquant.models import MTP_KEYS, layer_prefix, misfit_routing, split_layer
from mlaquant.utils.engine_names import ENGINES, VLLM

_PER_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "hybrid_layer_pattern", "moe_layer_freq")


def follow_experts(saved: Saved, layers: Mapping[int, Mapping[str, TensorRef]]) -> None:
    """Routers and experts must agree. A config that asks for fewer in every key may mean a pruning not yet done."""
    text, family = saved.text, saved.architecture.family
    routers = {x.shape[:1] for held in layers.values() for name in family.routers if (x := held.get(f"{name}.weight"))}
    stated = {key: text[key] for key in family.expert_count_keys if type(text.get(key)) is int}
    if (
        len(routers) != 1
        or not stated
        or not (rows := routers.pop())
        or {*stated.values()} == {*rows}
        or max(stated.values()) < rows[0]
    ):
        return
    numbers = (re.search(r"\.experts\.(\d+)\.", name) for name in saved.tensors)
    stacks = (x.shape[0] for name, x in saved.tensors.items() if name.endswith(tuple(family.stacks)) and x.shape)
    if max([*(int(number[1]) + 1 for number in numbers if number), *stacks], default=0) != rows[0]:
        return
    if any(misfit_routing(text, rows[0])):  # how to group the experts that are left is the user's choice
        return
    read = family.expert_keys_read(text)
    for key in stated:
        saved.set(key, rows[0], f"the weights have {rows[0]} experts", ENGINES if key in read else ())


def drop_unpruned_drafts(saved: Saved) -> None:
    """llm-compressor copies the MTP layers of a model that it prunes. Engines build them with the config's count."""
    architecture, family = saved.architecture, saved.architecture.family
    routers = ((layer, held.get(f"{x}.weight")) for layer, held in saved.layers().items() for x in family.routers)
    rows = {layer: router.shape[0] for layer, router in routers if router and router.shape}
    in_drafts = [rows.pop(layer) for layer in list(rows) if layer >= architecture.layers]
    if architecture.config.number(family.draft_count_key) or {*rows.values()} != {architecture.experts}:
        return
    if in_drafts and min(in_drafts) > architecture.experts:
        layers = {name: split_layer(family.naming.common(name))[0] or 0 for name in saved.tensors}
        saved.tensors = {name: x for name, x in saved.tensors.items() if layers[name] < architecture.layers}
        found = f"is an MTP layer that still has {in_drafts[0]} experts, where pruning left {architecture.experts}"
        fails_in = () if any(map(saved.text.get, MTP_KEYS)) else (VLLM,)  # it skips only the layers that are declared
        saved.changes.append(Change(f"{layer_prefix(architecture.layers)}*", found, "it is left out", fails_in))


def follow_layers(saved: Saved, layers: Mapping[int, Mapping[str, TensorRef]]) -> None:
    """After layers were pruned, `num_hidden_layers` is often the only key that says so."""
    architecture = saved.architecture
    count, family, why = architecture.layers, architecture.family, f"there are {architecture.layers} layers"
    if count > len(layers) or any(layer not in layers for layer in range(count)) or not family.built_in:
        return
    shapes = [{name: tensor.shape for name, tensor in layers[layer].items()} for layer in range(count)]
    found = family.per_layer_keys(architecture, shapes)
    for key, value, fails_in in family.stale_keys(architecture, shapes):
        saved.set(key, value, why, fails_in)
    if family.linear_attention:
        attention = found["layer_types"]
        recurrent = {layer for layer in range(count) if attention[layer] == "linear_attention"}
        linear = saved.text.get("linear_attn_config")
        full = linear.get("full_attn_layers") if isinstance(linear, dict) else None
        too_many = isinstance(full, list) and len(full) + len(recurrent) > count
        if architecture.recurrent_layers != recurrent or too_many:
            saved.set("layer_types", attention, "the layers' tensors are of other kinds")
    for key in _PER_LAYER:
        if isinstance(listed := saved.text.get(key), list) and len(listed) != count:
            saved.set(key, found.get(key, listed[:count]), why)
