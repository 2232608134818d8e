"""The one parser of quantization configs: modelopt's two, compressed-tensors', and those of the releases."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlaquant.formats import mxfp4, nvfp4
from mlaquant.formats.activations import Rule
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.encoding import Encoding, QuantizationArgs
from mlaquant.formats.fp8 import BLOCK, FP8
from mlaquant.formats.mxfp4 import MXFP4
from mlaquant.formats.mxfp8 import MXFP8
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.registry import FORMATS
from mlaquant.formats.scheme import COMPRESSED_TENSORS, DEEPSEEK_FP8, MODELOPT
from mlaquant.models import FAMILIES
from mlaquant.utils.engine_names import SGLANG, VLLM
from mlaquant.utils.errors import InputError

Config = Mapping[str, Any]
KEYS = ("quantization_config", "compression_config")
"""Where config.json has it. Early compressed-tensors used the second."""
MIXED = "MIXED_PRECISION"
_UNPACKED = ("int-quantized", "naive-quantized", "marlin-24")
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number"}


class UnknownFormat(Exception):
    """The config may be sound, but declares weights that are not read here."""


PLAIN = Encoding(BF16)
_W4A16 = Encoding(NVFP4, "weight_scale_2", nvfp4.BLOCK)
_MXFP4 = Encoding(MXFP4, "weight_scale", mxfp4.BLOCK)
V4_EXPERTS = replace(_MXFP4, scale="scale", inputs=Rule("mxfp8", group=mxfp4.BLOCK))
"""As DeepSeek V4 was released. SGLang always builds its MTP layer so."""
_BLOCKS = Encoding(FP8, "weight_scale_inv", "block", inputs=Rule("fp8", group=BLOCK))
_MXFP8 = Encoding(MXFP8, "weight_scale", mxfp4.BLOCK, inputs=Rule("mxfp8", group=mxfp4.BLOCK))
_BOTH = {
    "MXFP8": _MXFP8,
    "W4A16_NVFP4": _W4A16,
    "NVFP4": replace(_W4A16, inputs=Rule("nvfp4"), input_scale="input_scale"),
    "FP8": Encoding(FP8, "weight_scale", "tensor", inputs=Rule("fp8"), input_scale="input_scale"),
}
_ALGORITHMS = {
    VLLM: _BOTH
    | {
        "FP8_PB_WO": replace(_BLOCKS, scale="weight_scale"),  # whatever the name says, engines round the inputs
        "FP8_PER_CHANNEL_PER_TOKEN": Encoding(FP8, "weight_scale", "channel", inputs=Rule("fp8")),
    },
    SGLANG: _BOTH | dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), _BLOCKS),
}
NOT_SERVED = {
    "W4A16_MXFP4": _MXFP4,
    "MXFP4": replace(_MXFP4, inputs=Rule("mxfp4", group=mxfp4.BLOCK)),
    "W4A8_MXFP4_FP8": replace(_MXFP4, inputs=Rule("fp8"), input_scale="input_scale"),
}
"""modelopt's algorithms that are read here, and by neither vLLM nor SGLang."""
_ANY = _ALGORITHMS[SGLANG] | _ALGORITHMS[VLLM] | NOT_SERVED


@dataclass
class Declared:
    """A config as one engine reads it."""

    method: str | None = None
    ignore: tuple[str, ...] = ()
    default: Encoding = PLAIN
    """For whatever is not ignored, where there are no targets."""
    targets: dict[str, Encoding] = field(default_factory=dict)
    """compressed-tensors' targets, or a mixed modelopt config's modules."""
    experts: Encoding | None = None
    """For the routed experts, where an FP8 config leaves them to another format."""
    kv_cache: bool = False
    """Whether it is FP8, with one stored scale for the keys and one for the values."""
    unread: list[str] = field(default_factory=list)
    """What keeps the weights from being read, although the rest of the config is understood."""
    unsimulated: list[str] = field(default_factory=list)
    """What keeps the model from being run, although its weights can be read."""

    @property
    def encodings(self) -> list[Encoding]:
        return list(dict.fromkeys([self.experts or self.default, self.default, *self.targets.values()]))

    @property
    def is_release(self) -> bool:
        """Whether it declares nothing, or only what DeepSeek's FP8 releases do."""
        return self.method in (DEEPSEEK_FP8, None) and all(x.format is not NVFP4 for x in self.encodings)


def inline_config(model: Config) -> Config:
    """The quantization config in a model's config, whose `text_config` is hoisted."""
    return next(filter(None, (_typed(model, key, dict) for key in KEYS)), {})


def _follows_side_file(inline: Config, engine: str) -> bool:
    """Whether the engine reads hf_quant_config.json, if there is one, in the place of config.json."""
    if inline.get("quant_algo") != MIXED:
        return not inline
    has_cache_key = bool({"kv_cache_quant_algo", "kv_cache_scheme"} & inline.keys())
    return "quantized_layers" not in inline or (engine == SGLANG and not has_cache_key)


def declare(model: Config, side: Config, engine: str = VLLM) -> Declared:
    """From a model's config and its hf_quant_config.json. Raises InputError if what the engine reads is malformed."""
    inline = inline_config(model)
    if not (config := side if side and _follows_side_file(inline, engine) else inline):
        return Declared()
    method = str(config.get("quant_method", "")).lower().replace("_", "-")
    if is_modelopt(config):
        declared = _modelopt(config := modelopt_fields(config), engine)
    elif method == COMPRESSED_TENSORS:
        declared = _compressed_tensors(config)
    elif method == DEEPSEEK_FP8:
        family = FAMILIES.get(str(model.get("model_type")))
        default = family.quirks.expert_dtype if family else None
        declared = _fp8(config, model.get("expert_dtype", default) if default else None)
    elif method == MXFP8.name:
        declared = Declared(DEEPSEEK_FP8, _not_converted(config), replace(_MXFP8, scale=_BLOCKS.scale))
    elif method == MXFP4.name:  # the routed experts alone
        declared = Declared(DEEPSEEK_FP8, experts=_MXFP4)
    elif method:
        raise UnknownFormat(f"weights of the 'quant_method' {method!r:.60}")
    else:
        raise InputError("'quant_method' is missing")
    cache = _kv_cache(config)
    declared.kv_cache = cache == "FP8"
    if cache and not declared.kv_cache:
        declared.unsimulated.append(f"a KV cache in {cache:.60}")
    groups = {x.group for x in declared.encodings if x.format is NVFP4} - {nvfp4.BLOCK}
    declared.unread += [f"NVFP4 weights in groups of {group}, not {nvfp4.BLOCK}" for group in groups]
    return declared


def is_modelopt(config: Config) -> bool:
    method = str(config.get("quant_method", "")).lower()
    return method.startswith(MODELOPT) or (not method and bool({"quantization", "quant_algo"} & config.keys()))


def modelopt_fields(config: Config) -> Config:
    """Either spelling of a modelopt config, under the keys of the side file."""
    fields = dict(_typed(config, "quantization", dict) or config)
    fields["exclude_modules"] = _patterns(fields, "ignore" if "ignore" in fields else "exclude_modules")
    fields["quant_algo"] = _typed(fields, "quant_algo", str).upper()
    return fields | {"kv_cache_quant_algo": _kv_cache(fields)}


def _typed(config: Config, key: str, kind: type) -> Any:
    """The key's value, or an empty one."""
    if (value := config.get(key)) is None:
        return kind()
    if not isinstance(value, kind):
        raise InputError(f"'{key}' must be {_KINDS[kind]}, not {value!r:.60}")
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


def _arguments(config: Config) -> QuantizationArgs:
    """With compressed-tensors' defaults."""
    size = _typed(config, "group_size", int)
    implied = "group" if size > 0 else "channel" if size else "tensor"
    return QuantizationArgs(
        QuantizationArgs.number_of(_typed(config, "type", str) or "int", _typed(config, "num_bits", int) or 8),
        _typed(config, "strategy", str).lower() or implied,
        max(size, 0),
        bool(config.get("dynamic")),
        bool(config.get("symmetric", True)),
        config.get("scale_dtype") == "torch.uint8",
        config.get("block_structure"),
    )


def _kv_cache(config: Config) -> str | None:
    """modelopt's name for it, or a description."""
    if not isinstance(scheme := config.get("kv_cache_scheme"), dict) or not scheme:
        return (_typed(config, "kv_cache_scheme", str) or _typed(config, "kv_cache_quant_algo", str)).upper() or None
    cache = _arguments(scheme)
    return "FP8" if cache == QuantizationArgs("FP8", "tensor") else str(cache)


def _modelopt(fields: Config, engine: str) -> Declared:
    def encoding(entry: Config, algorithm: str, known: Mapping[str, Encoding]) -> Encoding:
        if algorithm not in _ANY:
            raise UnknownFormat(f"weights of the 'quant_algo' {algorithm!r:.60}")
        found = known.get(algorithm, PLAIN)
        return replace(found, group=_typed(entry, "group_size", int) or nvfp4.BLOCK) if "NVFP4" in algorithm else found

    declared, known = Declared(MODELOPT, fields["exclude_modules"]), _ALGORITHMS[engine] | NOT_SERVED
    if not (algorithm := fields["quant_algo"]):
        if not fields["kv_cache_quant_algo"]:
            raise InputError("'quant_algo' is missing")
    elif algorithm == MIXED:
        if not (layers := _typed(fields, "quantized_layers", dict)):
            raise InputError(f"'quantized_layers' is empty, but 'quant_algo' is {MIXED}")
        for name in layers:
            entry = _typed(layers, name, dict)
            declared.targets[name] = encoding(entry, _typed(entry, "quant_algo", str).upper(), known)
    else:
        groups = _typed(fields, "config_groups", dict)
        weights_only = groups and not any(_typed(groups, name, dict).get("input_activations") for name in groups)
        if engine == VLLM and algorithm == "NVFP4" and weights_only:
            algorithm = "W4A16_NVFP4"
        declared.default = encoding(fields, algorithm, _ANY)
    return declared


def _compressed_tensors(config: Config) -> Declared:
    declared, groups = Declared(COMPRESSED_TENSORS, _patterns(config, "ignore")), _typed(config, "config_groups", dict)
    if (sparse := _typed(config, "sparsity_config", dict).get("format")) not in (None, "dense"):
        raise UnknownFormat(f"sparse weights, as {sparse!r:.60} ('sparsity_config')")
    transforms = _typed(_typed(config, "transform_config", dict), "config_groups", dict)
    steps = [step for name in transforms for step in _typed(_typed(transforms, name, dict), "apply", list)]
    # A rotation at these two places is in the weights already.
    if any(not isinstance(x, dict) or x.get("location") not in ("weight_input", "weight_output") for x in steps):
        declared.unread.append("transforms that run with the model ('transform_config')")
    for name in groups:
        group = _typed(groups, name, dict)
        if not (targets := _patterns(group, "targets")):
            raise InputError(f"'{name}' has no 'targets'")
        weights, inputs = _typed(group, "weights", dict), _typed(group, "input_activations", dict)
        encoding = _weights(weights, group.get("format") or config.get("format")) if weights else PLAIN
        if inputs and weights:
            encoding = _with_inputs(encoding, _arguments(inputs))
        if inputs and not encoding.inputs:
            declared.unsimulated.append(f"input activations of {targets[0]} in {_arguments(inputs)}")
        if outputs := _typed(group, "output_activations", dict):
            declared.unsimulated.append(f"output activations of {targets[0]} in {_arguments(outputs)}")
        declared.targets |= dict.fromkeys(targets, encoding)
    return declared


def _weights(config: Config, packing: object) -> Encoding:
    if config.get("actorder") in (True, "group", "dynamic"):
        raise InputError(f"'actorder' is {config['actorder']!r}, which compressed-tensors now rejects")
    x = _arguments(config)
    if packing == "dense" or (x.number.startswith("INT") and packing in _UNPACKED):
        raise UnknownFormat(f"weights in {x}, stored in the format {packing!r}")
    for format in FORMATS:
        if encoding := format.declared(x):
            return encoding
    raise UnknownFormat(f"weights in {x}, with blocks of {x.blocks!r:.60}" if x.blocks else f"weights in {x}")


def _with_inputs(weights: Encoding, x: QuantizationArgs) -> Encoding:
    """`inputs` stays None for a form that is not simulated."""
    rule, scale = None, None if x.dynamic else "input_scale"
    if x.strategy == "tensor_group":
        scale = "input_global_scale"
        rule = Rule("nvfp4") if (x.number, x.group, weights.format) == ("FP4", nvfp4.BLOCK, NVFP4) else None
    elif not x.dynamic:
        rule = Rule("fp8") if (x.number, x.strategy) == ("FP8", "tensor") else None
    elif x.number == "FP8" and weights.format is FP8:  # engines go by the weights
        rule = Rule("fp8", group=BLOCK if weights.group == "block" else None)
    elif x.number == "FP8" and x.strategy != "tensor":
        rule = Rule("mxfp8" if x.exponents else "fp8", group=x.group or None)
    elif (x.number, x.group, weights.format) == ("FP4", mxfp4.BLOCK, MXFP4):
        rule = Rule("mxfp4", group=x.group)
    elif (x.number, x.strategy) == ("INT8", "token"):
        rule = Rule("int8")
    return replace(weights, inputs=rule if x.symmetric else None, input_scale=scale)


def _fp8(config: Config, expert_dtype: str | None) -> Declared:
    """`expert_dtype` is set for DeepSeek V4 and V4.1 alone."""
    blocks, inputs = config.get("weight_block_size"), config.get("activation_scheme")
    if inputs not in ("static", "dynamic"):
        raise InputError(f"'activation_scheme' must be 'static' or 'dynamic', not {inputs!r:.60}")
    if blocks == [mxfp4.BLOCK] * 2 and expert_dtype == "fp4":  # DeepSeek V4.1
        encoding = Encoding(MXFP8, "scale", mxfp4.BLOCK, inputs=Rule("mxfp8", group=mxfp4.BLOCK))
        return Declared(DEEPSEEK_FP8, _not_converted(config), encoding, experts=_v4_experts(config))
    if blocks not in (None, [BLOCK, BLOCK]):
        raise UnknownFormat(f"weights in FP8 with blocks of {blocks!r:.60}, not {BLOCK} x {BLOCK}")
    if not expert_dtype and (foreign := {"moe_quant_algo", "expert_dtype", "store_dtype"} & config.keys()):
        raise UnknownFormat(f"experts in {config[min(foreign)]!r:.60} inside an FP8 config ('{min(foreign)}')")
    encoding = replace(_BLOCKS, scale="scale" if expert_dtype else _BLOCKS.scale) if blocks else _BOTH["FP8"]
    if inputs == "static":
        encoding = replace(encoding, inputs=Rule("fp8"), input_scale="input_scale")
    elif not blocks:
        encoding = replace(encoding, input_scale=None)
    elif config.get("scale_fmt") == "ue8m0":
        encoding = replace(encoding, inputs=Rule("mxfp8", group=BLOCK))
    experts = _v4_experts(config) if expert_dtype == "fp4" else None
    return Declared(DEEPSEEK_FP8, _not_converted(config), encoding, experts=experts)


def _not_converted(config: Config) -> tuple[str, ...]:
    return _patterns(config, "ignored_layers") or _patterns(config, "modules_to_not_convert")


def _v4_experts(config: Config) -> Encoding:
    if _typed(config, "moe_quant_algo", str).upper() != "NVFP4":
        return V4_EXPERTS
    layers = _typed(config, "quantized_layers", dict)
    weights_only = layers and all(_typed(layers, name, dict).get("quant_algo") == "W4A16_NVFP4" for name in layers)
    return _BOTH["W4A16_NVFP4" if weights_only else "NVFP4"]
