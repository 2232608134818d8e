"""Deriving a family from transformers' model. What cannot be derived is refused by its cause."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

from torch import nn

from mlaquant.models.architecture import MTP_KEYS
from mlaquant.models.derived.disk import DiskLayout, own_stack
from mlaquant.models.derived.family import Derived
from mlaquant.models.derived.meta_model import MetaModel, is_experts
from mlaquant.models.derived.releases import MISSAVED, RELEASES, UNQUANTIZED
from mlaquant.models.derived.roles import attention_names, block_linears
from mlaquant.models.linears import EXPERT_LINEARS, Linear, Role
from mlaquant.models.names import HEAD, Naming, layer_prefix, split_layer
from mlaquant.models.quirks import Quirks
from mlaquant.utils.errors import InputError

_T = TypeVar("_T")
_ROUTERS = ("gate", "router")
_RECURRENT = ("linear_attention", "conv")
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


@lru_cache(maxsize=4)
def derive(config: str) -> Derived:
    """From the text of a config.json. An InputError's message ends the sentence "... is not supported: "."""
    try:
        keys = json.loads(config)
        release = keys["model_type"].removesuffix("_text")
        return RELEASES.get(release, replace)(_derive(keys, release))
    except InputError:
        raise
    except Exception as error:  # its validators and its models raise classes of several libraries
        raise InputError(f"transformers cannot build it from this config: {error!r}") from error


def _derive(keys: dict[str, Any], release: str) -> Derived:
    model = MetaModel.of(keys)
    layers, config = list(model.decoder.layers), model.decoder.config
    routed = {(i, name): x for i, layer in enumerate(layers) for name, x in layer.named_modules() if is_experts(x)}
    if not routed:
        raise InputError("no layer of it has experts behind transformers' common interface for them")
    path = _one({name for _, name in routed}, "a layer has several sets of routed experts")
    if path.rpartition(".")[2] != "experts":
        raise InputError(f"its experts are under {path}, where engines look for 'experts'")
    first = next(iter(routed.values()))
    own = {name: own_stack(first, name) for name in ("gate_up_proj", "up_proj", "down_proj") if hasattr(first, name)}
    count, *sides = _one({x.down_proj.shape for x in routed.values()}, "its layers' experts differ in number or size")
    inputs, width = sides[::-1] if own["down_proj"].transposed else sides

    disk = DiskLayout(model, {f"{model.decoder_name}.layers.{i}.{path}": x for (i, _), x in routed.items()})
    disk.read(MISSAVED.get(release, {}))
    naming = disk.naming()
    settings = _settings(config)
    kinds = settings.get("layer_types") or ()
    recurrent = frozenset(layer for layer, kind in enumerate(kinds[: len(layers)]) if kind in _RECURRENT)
    attentions = [() if index in recurrent else attention_names(layer) for index, layer in enumerate(layers)]
    modules = {split_layer(name)[1].rpartition(".")[0] or split_layer(name)[1]: x for name, x in disk.tensors.items()}
    routers = tuple(f"{path.removesuffix('experts')}{name}." for name in _ROUTERS)
    linears, gated = _linears(layers, attentions, disk, naming), "gate_up_proj" in own
    if kept := UNQUANTIZED.get(release):
        linears |= {name: replace(x, role=Role.FIXED) for name, x in linears.items() if re.search(kept, name)}
    return Derived(
        type(model.whole).__name__.split("For")[0],
        linears,
        (type(model.whole).__name__,),
        experts=path,
        expert_linears={
            name: replace(x, norm=None, fused=x.fused if gated else ())
            for name, x in EXPERT_LINEARS.items()
            if gated or name != "gate_proj"
        },
        routers=tuple(x for x in modules if f"{x}.".startswith(routers)),
        fixed=tuple(x for x in modules if x not in linears),
        towers=disk.towers(),
        stacked=tuple(disk.stacks) or None,
        sinks=not model.decoder._supports_sdpa or any(name.endswith("sinks") for name in disk.tensors),
        naming=naming,
        joined=disk.joined,
        conversions=disk.conversions,
        native_attention=False,
        ties_head=True,
        routing={},
        quirks=Quirks(fuses_attention=True, sglang_maps_gate_up=True),
        config=keys,
        sizes={
            "layers": len(layers),
            "hidden": config.hidden_size,
            "heads": settings["num_attention_heads"],
            "experts": count,
            "expert_width": width,
            "expert_inputs": inputs,
            "mtp_layers": next((settings[key] for key in MTP_KEYS if settings.get(key)), 0),
            "tied_head": f"{HEAD}.weight" not in disk.tensors,
            "recurrent_layers": recurrent,
        },
        settings=settings,
        tensors=disk.tensors,
        moe_layers=frozenset(index for index, _ in routed),
        attention_names=attentions,
        layouts={f"{path}.{name}": stack for name, stack in own.items()} | disk.stacks,
        disk=disk,
    )


def _one(values: Iterable[_T], otherwise: str) -> _T:
    value, *others = values
    if others:
        raise InputError(otherwise)
    return value


def _settings(config: Any) -> dict[str, Any]:
    settings: dict[str, Any] = config.to_dict()
    settings |= {alias: settings[key] for alias, key in config.attribute_map.items() if key in settings}
    settings["layer_types"] = getattr(config, "layer_types", None)
    top_k = next((settings[key] for key in _TOP_K_KEYS if type(settings.get(key)) is int), None)
    return settings | {"num_experts_per_tok": top_k}


def _linears(
    layers: list[nn.Module], attentions: list[tuple[str, ...]], disk: DiskLayout, naming: Naming
) -> dict[str, Linear]:
    """Those that lie on disk as transformers runs them, whole or as runs of rows."""
    found = dict[str, Linear]()

    def on_disk(local: str) -> str:
        return naming.on_disk(layer_prefix(0) + local)

    for index, layer in enumerate(layers):
        for block, module in layer.named_modules():
            own = [f"{block}.{name}.weight" for name, x in module.named_children() if type(x) is nn.Linear]
            stored = [piece for name in own for piece in disk.joined.get(name, [name])]
            full = [layer_prefix(index) + name for name in stored]
            names = [x.split(".")[-2] for x in full if x in disk.tensors and x not in disk.conversions]
            for name, linear in block_linears(block, names, block in attentions[index], on_disk).items():
                found[name] = found[name] if name in found and found[name].fused else linear
    return found
