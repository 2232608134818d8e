"""Which of the quantization configs each engine reads, and whether they agree."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mlaquant.checkpoint.files import MODELOPT_CONFIG, read_json
from mlaquant.deploy.check.declared import MIXED, Config, Declared, UnknownFormat, declare, is_modelopt, modelopt_fields
from mlaquant.deploy.check.findings import ON_SGLANG, Fault
from mlaquant.deploy.check.sources import Folder
from mlaquant.engines import SERVERS, SGLANG, VLLM
from mlaquant.errors import InputError

_KEY = "quantization_config"
_KV_KEYS = {"kv_cache_quant_algo", "kv_cache_scheme"}


@dataclass
class Quantization:
    inline: Config = field(default_factory=dict)
    by_engine: dict[str, Declared] = field(default_factory=dict)
    """For vLLM and SGLang; empty if the config is malformed or of an unknown format."""
    known_format: bool = True
    faults: list[Fault] = field(default_factory=list)


def read_quantization(source: Folder, config: Config) -> Quantization:
    result, side = Quantization(), {}
    inline = config.get(_KEY) or {}
    own_experts = config.get("expert_dtype", "fp4") if config.get("model_type") == "deepseek_v4" else None
    origin = _KEY
    try:
        if not isinstance(inline, dict):
            raise InputError("it must be an object")
        result.inline = inline
        if source.size(MODELOPT_CONFIG) is not None:
            side = _read_side(source, inline, result.faults)
        by_engine = {}
        for engine in SERVERS:
            from_side = side and (not inline or (engine == SGLANG and _sglang_turns_away(inline)))
            origin = MODELOPT_CONFIG if from_side else _KEY
            by_engine[engine] = declare(side if from_side else inline, engine, own_experts)
        result.by_engine = by_engine
        if side:
            result.faults += _disagreements(inline, side) if inline else _side_alone(side)
    except InputError as error:
        result.faults.append(_malformed(origin, error))
    except UnknownFormat as error:
        effect = "this format is not read: its matrices, scales and ignore lists were not checked"
        fix = "rely on the engine's own checks for them"
        result.known_format = False
        result.faults.append(Fault("format-unknown", origin, effect, fix, blocks=False, detail=str(error)))
    return result


def _malformed(origin: str, error: InputError, blocks: bool = True) -> Fault:
    effect = "loading stops at the quantization config" if blocks else "tools that read this file stop at it"
    return Fault("quant-config", origin, effect, "correct it", blocks=blocks, detail=str(error))


def _read_side(source: Folder, inline: Config, faults: list[Fault]) -> Config:
    path = source.whole(MODELOPT_CONFIG)
    try:
        side = read_json(path)
        modelopt_fields(side)
    except InputError as error:
        faults.append(_malformed(MODELOPT_CONFIG, error, blocks=not inline))
        return {}
    return side


def _sglang_turns_away(inline: Config) -> bool:
    return inline.get("quant_algo") == MIXED and not ("quantized_layers" in inline and _KV_KEYS & inline.keys())


def _disagreements(inline: Config, side: Config) -> Iterator[Fault]:
    effect = "the engines follow config.json, as a rule, and other tools this file: one of them is wrong"
    fix = f"make {MODELOPT_CONFIG} and '{_KEY}' agree"
    if not is_modelopt(inline) and "moe_quant_algo" not in inline:
        detail = f"config.json declares {inline.get('quant_method')!r}"
        yield Fault("modelopt-configs", MODELOPT_CONFIG, effect, "delete it", blocks=False, detail=detail)
        return
    ours, theirs = modelopt_fields(inline), modelopt_fields(side)
    for key in ("quant_algo", "group_size", "kv_cache_quant_algo", "exclude_modules", "quantized_layers"):
        first, second = ours.get(key), theirs.get(key)
        if key == "exclude_modules":  # keep what only one of them has
            first, second = sorted({*ours[key]} - {*theirs[key]}), sorted({*theirs[key]} - {*ours[key]})
        if key in ours and key in theirs and first != second:
            detail = f"{first!r:.80} in config.json, {second!r:.80} in {MODELOPT_CONFIG}"
            yield Fault("modelopt-configs", key, effect, fix, blocks=False, detail=detail)


def _side_alone(side: Config) -> Iterator[Fault]:
    fix, algorithm = f"write '{_KEY}' into config.json too", modelopt_fields(side)["quant_algo"]
    if algorithm == "W4A16_NVFP4":
        effect = f"vLLM does not know this algorithm when only {MODELOPT_CONFIG} names it"
        yield Fault("modelopt-configs", "quant_algo", effect, fix, (VLLM,), detail=algorithm)
    for key in ("group_size", "kv_cache_quant_algo", "exclude_modules") if "NVFP4" in algorithm else ():
        if key not in (side.get("quantization") or side):
            effect = f"the key is required in {MODELOPT_CONFIG}, so loading stops"
            engines = (VLLM, *ON_SGLANG) if key == "group_size" else (VLLM,)
            yield Fault("modelopt-configs", key, effect, f"add it, or {fix}", engines, detail="absent")
