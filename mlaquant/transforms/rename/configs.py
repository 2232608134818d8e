"""Applying a rewrite to config files, and refusing a config for which it is not sound."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from mlaquant.checkpoint.files import CONFIG
from mlaquant.models import FAMILIES, Architecture
from mlaquant.models.rewrites import ARCHITECTURE, Rewrite, Wrapper
from mlaquant.transforms.rename.detection import Detection, detections
from mlaquant.transforms.rename.patterns import Patterns
from mlaquant.utils.errors import InputError

Config = dict[str, Any]

_QUANTIZATION = ("quantization_config", "compression_config")
_INHERITED = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "transformers_version")
_INDEXER = ("index_topk", "index_n_heads", "index_head_dim")


@dataclass(frozen=True)
class RewriteReport:
    source_family: str
    family: str
    changes: list[str]
    """One line for each config key that changed."""
    engines: dict[str, Detection]
    notes: list[str]
    """What is different when the result is served."""


def find_rewrite(config: Mapping[str, Any], to: str, origin: str) -> Rewrite:
    source, to = config.get("model_type"), to.lower()
    if not isinstance(source, str):
        raise InputError(f"{origin}: 'model_type' must be a name, not {source!r}.")
    family = FAMILIES.get(source)
    if family and to in family.rewrites:
        return family.rewrites[to]
    if source == to:
        raise InputError(f"{origin}: 'model_type' is {to} already, so there is nothing to rename.")
    refusal = f"{origin}: {source} cannot be renamed to {to}"
    if family and family.rewrites:
        raise InputError(f"{refusal}, only to {' or '.join(family.rewrites)}.")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    if family and family.why_no_rewrite:
        reason = family.why_no_rewrite
    elif not text.get("kv_lora_rank"):
        reason = "its attention is not MLA (it has no 'kv_lora_rank'), so its tensors do not fit DeepSeek's code"
    else:
        sound = (f"{name} -> {target}" for name, known in FAMILIES.items() for target in known.rewrites)
        reason = f"the rewrites known to be sound are {', '.join(sound)}"
    raise InputError(f"{refusal}: {reason}. Serve it under its own name.")


def check_rewrite(config: Config, to: str, origin: str, moves_tensors: bool = True) -> None:
    """Raise InputError, naming `origin`, unless the rewrite is sound for this config."""
    _rewritten(config, to, origin)
    if not moves_tensors and find_rewrite(config, to, origin).wrapper:
        raise InputError(
            f"--rename-to changes only the config, but as {to.lower()}, {origin} needs other tensor names and loses "
            "its vision tower. Run 'mlaquant rename' on the output."
        )


def rewritten_configs(configs: Mapping[str, Config], to: str, tensors: Iterable[str] = ()) -> dict[str, Config]:
    """config.json and the quantization files beside it, by name. The arguments are left as they are.

    Where tensor names change, patterns are checked against `tensors`, the source's names.
    """
    config, wrapper = _rewritten(configs[CONFIG], to, CONFIG), find_rewrite(configs[CONFIG], to, CONFIG).wrapper
    if not wrapper:
        return {**configs, CONFIG: config}
    patterns = Patterns(wrapper, tensors)
    config |= {key: patterns.rewritten(config[key], CONFIG) for key in _QUANTIZATION if key in config}
    return {name: config if name == CONFIG else patterns.rewritten(file, name) for name, file in configs.items()}


def report_rewrite(config: Config, to: str) -> RewriteReport:
    """What a rewrite does to the source's config, and what engines make of the result."""
    rewrite, new = find_rewrite(config, to, CONFIG), _rewritten(config, to, CONFIG)
    changes, old = [], config
    if rewrite.wrapper:
        changes.append("text_config is now the whole config")
        old = _hoisted(config, rewrite.wrapper, CONFIG) | {x: config.get(x) for x in ("model_type", "architectures")}
    changes += _changes(old, new)
    return RewriteReport(config["model_type"], to.lower(), changes, detections(new), list(rewrite.notes))


def _changes(old: Config, new: Config) -> Iterator[str]:
    for key in old | new:
        if key not in new:
            yield f"{key}: removed"
        elif key not in old:
            yield f"{key}: added as {json.dumps(new[key])}"
        elif old[key] != new[key]:
            yield f"{key}: {json.dumps(old[key])} -> {json.dumps(new[key])}"


def _rewritten(source: Config, to: str, origin: str) -> Config:
    rewrite = find_rewrite(source, to, origin)
    config = _hoisted(source, rewrite.wrapper, origin) if rewrite.wrapper else dict(source)
    layers = Architecture.from_config(config | {"model_type": rewrite.model_type}, origin).layers
    refusal = f"{origin}: this {source['model_type']} cannot be renamed to {to.lower()}"
    if reason := next(_objections(config, rewrite), None):
        raise InputError(f"{refusal}: {reason}.")
    config |= _dense_prefix(config, layers, refusal)
    config |= {"architectures": [ARCHITECTURE], "model_type": rewrite.model_type}
    defaults = _own_defaults(source["model_type"], rewrite.model_type) if rewrite.keeps_defaults else {}
    config |= {key: value for key, value in {**defaults, **rewrite.defaults}.items() if key not in config}
    config |= rewrite.assumed
    for key in [*rewrite.removed, *(() if rewrite.sparse else ["index_topk"])]:  # vLLM takes a null one for sparse
        config.pop(key, None)
    if config == source:
        raise InputError(f"{origin}: 'architectures' is {ARCHITECTURE} already, so there is nothing to rename.")
    return config


def _own_defaults(source: str, target: str) -> Config:
    """The defaults of one model type's config class, where the other's has the same key and another value."""
    from transformers import CONFIG_MAPPING  # it takes seconds

    ours, theirs = ({x.name: x.default for x in fields(CONFIG_MAPPING[name])} for name in (source, target))
    return {key: value for key, value in ours.items() if theirs.get(key, value) != value}


def _hoisted(config: Config, wrapper: Wrapper, origin: str) -> Config:
    text = config.get("text_config")
    if not isinstance(text, dict) or text.get("model_type") not in wrapper.text_types:
        raise InputError(f"{origin}: 'text_config' must hold a config of {' or '.join(wrapper.text_types)}.")
    inherited = {key: config[key] for key in _INHERITED if key in config and text.get(key) is None}
    return text | inherited | {key: config[key] for key in _QUANTIZATION if config.get(key)}  # the outer one wins


def _objections(config: Config, rewrite: Rewrite) -> Iterator[str]:
    if not config.get("kv_lora_rank"):
        yield "it has no 'kv_lora_rank', so vLLM would not find MLA"
    if not config.get("rope_interleave", True):
        yield "'rope_interleave' is off, and vLLM's DeepSeek code always interleaves RoPE"
    for rope in (config, config.get("rope_parameters"), config.get("rope_scaling")):
        if isinstance(rope, dict) and rope.get("partial_rotary_factor") not in (None, 1):
            yield "'partial_rotary_factor' is not 1, and DeepSeek's code turns all of 'qk_rope_head_dim'"
    for key, value in rewrite.assumed.items():
        if config.get(key) not in (None, value):
            yield f"'{key}' is {config[key]!r}, which vLLM's V3 would follow while transformers' assumes {value!r}"
    if rewrite.sparse:
        yield from (f"it has no '{key}', which the indexer needs" for key in _INDEXER if not config.get(key))
    elif config.get("index_topk") is not None:
        yield "it sets 'index_topk', for which the engines would build an indexer that this family does not have"


def _dense_prefix(config: Config, layers: int, refusal: str) -> Config:
    """The keys by which V3 tells dense layers from the others, from the three ways of saying so."""
    frequency, types = config.get("moe_layer_freq"), config.get("mlp_layer_types")
    only_prefix = "its dense layers form no prefix, and transformers' V3 has no other way to place them"
    counts, keys = {}, {}
    if "moe_layer_freq" in config:
        if not isinstance(frequency, list) and frequency not in (None, 1):
            raise InputError(f"{refusal}: 'moe_layer_freq' is {frequency!r}, so {only_prefix}.")
        keys["moe_layer_freq"] = 1
    if (stated := config.get("first_k_dense_replace")) is not None:
        if type(stated) is not int or stated < 0:
            raise InputError(f"{refusal}: 'first_k_dense_replace' must be a whole number, not {stated!r}.")
        counts["first_k_dense_replace"] = min(stated, layers)
    listed = frequency if isinstance(frequency, list) else None
    for key, kinds, dense, routed in (("mlp_layer_types", types, "dense", "sparse"), ("moe_layer_freq", listed, 0, 1)):
        if kinds is None:
            continue
        if not isinstance(kinds, list) or len(kinds) != layers or any(x not in (dense, routed) for x in kinds):
            raise InputError(f"{refusal}: '{key}' must list {dense!r} or {routed!r} for each of {layers} layers.")
        counts[key] = kinds.count(dense)
        if routed in kinds[: counts[key]]:
            raise InputError(f"{refusal}: by '{key}', {only_prefix}.")
    if len(set(counts.values())) > 1:
        each = " and ".join(f"{count} by '{key}'" for key, count in counts.items())
        raise InputError(f"{refusal}: its dense layers number {each}. Correct the one that is wrong.")
    if stated is None and counts:
        keys["first_k_dense_replace"] = max(counts.values())
    return keys
