"""What a quantization config declares, in one form for modelopt, compressed-tensors and DeepSeek's FP8."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlaquant.engines import SGLANG, VLLM
from mlaquant.errors import InputError
from mlaquant.formats import mxfp4
from mlaquant.formats.fp8 import BLOCK
from mlaquant.scheme import COMPRESSED_TENSORS, MODELOPT, NVFP4_BLOCK

Config = dict[str, Any]
FP8, MIXED = "fp8", "MIXED_PRECISION"


class UnknownFormat(Exception):
    """The config may be sound, but declares something that is not read here."""


@dataclass(frozen=True)
class Encoding:
    """The tensors that an engine allocates for a matrix."""

    format: str
    scale: str = ""
    """The name of the global scale, or else of the only one."""
    group: int | str = 0
    """The inputs that share a scale; or "tensor", "channel" or "block"."""
    zero_points: bool = False
    input_scale: str | None = None

    def __str__(self) -> str:
        if self == PLAIN:
            return "unquantized"
        extent = f"in groups of {self.group}" if isinstance(self.group, int) else f"per {self.group}"
        return f"{self.format.upper()} {extent}, with {self.scale}" + " and zero points" * self.zero_points


PLAIN = Encoding("plain")
_W4A16 = Encoding("nvfp4", "weight_scale_2", NVFP4_BLOCK)
_BOTH = {
    "W4A16_NVFP4": _W4A16,
    "NVFP4": replace(_W4A16, input_scale="input_scale"),
    "FP8": Encoding(FP8, "weight_scale", "tensor", input_scale="input_scale"),
}
_ALGORITHMS = {
    VLLM: _BOTH
    | {
        "FP8_PB_WO": Encoding(FP8, "weight_scale", "block"),
        "FP8_PER_CHANNEL_PER_TOKEN": Encoding(FP8, "weight_scale", "channel"),
    },
    SGLANG: _BOTH | dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), Encoding(FP8, "weight_scale_inv", "block")),
}


@dataclass(frozen=True)
class Declared:
    """A config as one engine reads it."""

    method: str | None = None
    ignore: tuple[str, ...] = ()
    default: Encoding = PLAIN
    """For whatever is not ignored, where there are no targets."""
    targets: Mapping[str, Encoding] = field(default_factory=dict)
    """compressed-tensors' targets, or a mixed modelopt config's modules."""
    kv_cache: bool = False
    experts: Encoding | None = None
    """For the routed experts, where an FP8 config leaves them to another format."""


def declare(config: Config, engine: str, expert_dtype: str | None = None) -> Declared:
    """From `quantization_config`, or hf_quant_config.json. Raises InputError if it is malformed."""
    if not config:
        return Declared()
    if is_modelopt(config):
        return _modelopt(modelopt_fields(config), engine)
    method = str(config.get("quant_method", "")).lower().replace("_", "-")
    if method == COMPRESSED_TENSORS:
        return _compressed_tensors(config)
    if method == FP8:
        return replace(_fp8(config, expert_dtype), experts=_v4_experts(config) if expert_dtype == "fp4" else None)
    if not method:
        raise InputError("'quant_method' is missing")
    raise UnknownFormat(f"'quant_method' is {method!r}")


def is_modelopt(config: Config) -> bool:
    method = str(config.get("quant_method", "")).lower()
    return method.startswith(MODELOPT) or (not method and bool({"quantization", "quant_algo"} & config.keys()))


def modelopt_fields(config: Config) -> Config:
    """Either spelling of a modelopt config, under the keys of the side file."""
    fields = dict(_typed(config, "quantization", dict) or config)
    fields["exclude_modules"] = _patterns(fields, "ignore" if "ignore" in fields else "exclude_modules")
    fields["quant_algo"] = _typed(fields, "quant_algo", str).upper()
    cache = _typed(fields, "kv_cache_quant_algo", str).upper()
    fields["kv_cache_quant_algo"] = "FP8" if _is_fp8(fields.get("kv_cache_scheme")) else cache or None
    return fields


def _typed(config: Config, key: str, kind: type) -> Any:
    """The key's value, or an empty one."""
    if (value := config.get(key)) is None:
        return kind()
    if not isinstance(value, kind):
        raise InputError(f"'{key}' cannot be {value!r:.60}")
    return value


def _patterns(config: Config, key: str) -> tuple[str, ...]:
    patterns = tuple(_typed(config, key, list))
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InputError(f"'{key}' holds {pattern!r:.60}, which is no text")
        if pattern.startswith("re:"):
            try:
                re.compile(pattern[3:])
            except (re.error, OverflowError, RecursionError) as error:
                raise InputError(f"'{pattern}' in '{key}' is no regular expression: {error}") from error
    return patterns


def _is_fp8(arguments: object) -> bool:
    return isinstance(arguments, dict) and (arguments.get("type"), arguments.get("num_bits")) == ("float", 8)


def _modelopt(fields: Config, engine: str) -> Declared:
    algorithm = fields["quant_algo"]
    declared = Declared(MODELOPT, fields["exclude_modules"], kv_cache=fields["kv_cache_quant_algo"] == "FP8")
    if not algorithm:
        raise InputError("'quant_algo' is missing")
    if algorithm == MIXED:
        if not (layers := _typed(fields, "quantized_layers", dict)):
            raise InputError(f"'quantized_layers' is empty, but 'quant_algo' is {MIXED}")
        chosen = {name: _typed(_typed(layers, name, dict), "quant_algo", str).upper() for name in layers}
        for name, algorithm in chosen.items():
            if algorithm not in (_BOTH if ".experts" in name else _ALGORITHMS[VLLM].keys() | _ALGORITHMS[SGLANG]):
                raise UnknownFormat(f"'quant_algo' of {name} is {algorithm!r}")
        return replace(declared, targets={name: _ALGORITHMS[engine].get(x, PLAIN) for name, x in chosen.items()})
    if algorithm not in _BOTH:
        raise UnknownFormat(f"'quant_algo' is {algorithm!r}")
    groups = _typed(fields, "config_groups", dict)
    weights_only = groups and not any(_typed(groups, name, dict).get("input_activations") for name in groups)
    if engine == VLLM and algorithm == "NVFP4" and weights_only:
        algorithm = "W4A16_NVFP4"
    encoding = _BOTH[algorithm]
    if encoding.format == "nvfp4":
        encoding = replace(encoding, group=_typed(fields, "group_size", int) or NVFP4_BLOCK)
    return replace(declared, default=encoding)


def _compressed_tensors(config: Config) -> Declared:
    groups = _typed(config, "config_groups", dict)
    targets: dict[str, Encoding] = {}
    for name in groups:
        group = _typed(groups, name, dict)
        if not (names := _patterns(group, "targets")):
            raise InputError(f"'{name}' has no 'targets'")
        targets |= dict.fromkeys(names, _group(name, group))
    ignore = _patterns(config, "ignore")
    return Declared(COMPRESSED_TENSORS, ignore, targets=targets, kv_cache=_is_fp8(config.get("kv_cache_scheme")))


def _group(name: str, group: Config) -> Encoding:
    weights, inputs = _typed(group, "weights", dict), _typed(group, "input_activations", dict)
    kind, size = (weights.get("type", "int"), weights.get("num_bits")), _typed(weights, "group_size", int)
    strategy = weights.get("strategy") or ("group" if size > 0 else "channel" if size else "tensor")
    static = "input_scale" if inputs and not inputs.get("dynamic") else None
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise InputError(f"'actorder' of '{name}' is {weights['actorder']!r}, which compressed-tensors now rejects")
    if kind == ("float", 4) and strategy == "tensor_group":
        return Encoding("nvfp4", "weight_global_scale", size, input_scale="input_global_scale" if inputs else None)
    if kind == ("float", 4) and strategy == "group" and size == mxfp4.BLOCK:
        return Encoding("mxfp4", "weight_scale", size)
    if kind == ("int", 4) and strategy in ("group", "channel") and not inputs:
        extent = size if strategy == "group" else strategy
        return Encoding("int4", "weight_scale", extent, zero_points=not weights.get("symmetric", True))
    blocks = strategy == "block" and weights.get("block_structure") == [BLOCK, BLOCK]
    if kind == ("float", 8) and (blocks or strategy in ("tensor", "channel")):
        return Encoding(FP8, "weight_scale", strategy, input_scale=static)
    raise UnknownFormat(f"'{name}' has {kind[1]}-bit {kind[0]} weights by {strategy}")


def _v4_experts(config: Config) -> Encoding:
    if _typed(config, "moe_quant_algo", str).upper() != "NVFP4":
        return Encoding("mxfp4", "scale", mxfp4.BLOCK)
    layers = _typed(config, "quantized_layers", dict)
    weights_only = layers and all(_typed(layers, name, dict).get("quant_algo") == "W4A16_NVFP4" for name in layers)
    return _BOTH["W4A16_NVFP4" if weights_only else "NVFP4"]


def _fp8(config: Config, expert_dtype: str | None) -> Declared:
    blocks, inputs = config.get("weight_block_size"), config.get("activation_scheme")
    if inputs not in ("static", "dynamic"):
        raise InputError(f"'activation_scheme' must be 'static' or 'dynamic', not {inputs!r:.60}")
    foreign = not expert_dtype and {"moe_quant_algo", "expert_dtype", "store_dtype"} & config.keys()
    if blocks not in (None, [BLOCK, BLOCK]) or foreign:
        raise UnknownFormat("it is FP8 with other blocks than 128 x 128, or with experts in another format")
    scale = "scale" if expert_dtype else "weight_scale_inv"
    encoding = Encoding(FP8, scale, "block") if blocks else Encoding(FP8, "weight_scale", "tensor")
    ignore = _patterns(config, "ignored_layers") or _patterns(config, "modules_to_not_convert")
    return Declared(FP8, ignore, replace(encoding, input_scale="input_scale" if inputs == "static" else None))
