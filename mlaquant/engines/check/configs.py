"""Which of the quantization configs each engine reads, and whether they agree."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from mlaquant.checkpoint.declared import qweight_layout
from mlaquant.checkpoint.files import CONFIG, MODELOPT_CONFIG
from mlaquant.formats import quant_config
from mlaquant.formats.quant_config import PLAIN, Config, Declared, UnknownFormat, declare, is_modelopt, modelopt_fields
from mlaquant.formats.scheme import MODELOPT
from mlaquant.utils.engine_names import ON_SGLANG, SERVERS, VLLM
from mlaquant.utils.errors import InputError
from mlaquant.utils.faults import Fault

ReadConfig = Callable[[str], Config | None]
"""Parses one of a checkpoint's JSON files, by its name. None if there is no such file."""
_KEY = quant_config.KEYS[0]


@dataclass
class Quantization:
    inline: Config = field(default_factory=dict)
    side: Config = field(default_factory=dict)
    by_engine: dict[str, Declared] = field(default_factory=dict)
    """For vLLM and SGLang; empty if the config is malformed or of an unknown format."""
    known_format: bool = True
    unread: bool = False
    """Whether it declares anything that is not read, so that a matrix which is not recognised may be sound."""
    faults: list[Fault] = field(default_factory=list)


def read_quantization(read: ReadConfig, config: Config) -> Quantization:
    result, origin, unread = Quantization(), _KEY, []
    try:
        result.inline = inline = quant_config.inline_config(config)
        result.side = _read_side(read, inline, result.faults)
        origin = _KEY if inline else MODELOPT_CONFIG
        result.by_engine = by_engine = {engine: declare(config, result.side, engine) for engine in SERVERS}
        unread = by_engine[VLLM].unread
        result.faults += _side_alone(result.side) if result.side and not inline else ()
        result.faults += _not_served(by_engine[VLLM], origin)
    except InputError as error:
        result.faults.append(_malformed(origin, error))
    except UnknownFormat as error:
        result.known_format, unread = False, [str(error)]
    if unread:
        effect = "'check' has no rules for this" if qweight_layout(config) else "mlaquant does not read this"
        effect += ": such matrices and their scales were not checked"
        fix, result.unread = "rely on the engine's own checks for them", True
        result.faults.append(Fault("format-unknown", origin, effect, fix, blocks=False, detail=unread[0], unknown=True))
    return result


def _not_served(declared: Declared, origin: str) -> Iterator[Fault]:
    """One fault for each server, since such a checkpoint is sound for TensorRT-LLM."""
    unserved = {"a KV cache alone": PLAIN} if declared.encodings == [PLAIN] else quant_config.NOT_SERVED
    for name in (x for x in unserved if declared.method == MODELOPT and unserved[x] in declared.encodings):
        effect, fix = "the engine lacks this algorithm", "convert it with 'mlaquant quantize --format nvfp4a16'"
        yield from (Fault("format-unknown", origin, effect, fix, x, detail=name) for x in ((VLLM,), ON_SGLANG))


def _malformed(origin: str, error: InputError, blocks: bool = True) -> Fault:
    effect = "loading stops at the quantization config" if blocks else "tools that read this file stop at it"
    return Fault("quant-config", origin, effect, "correct it", blocks=blocks, detail=str(error))


def _read_side(read: ReadConfig, inline: Config, faults: list[Fault]) -> Config:
    try:
        if (side := read(MODELOPT_CONFIG)) is None:
            return {}
        modelopt_fields(side)
    except InputError as error:
        faults.append(_malformed(MODELOPT_CONFIG, error, blocks=not inline))
        return {}
    return side


def side_file_faults(quantization: Quantization, count_faults: Callable[[Quantization], int]) -> Iterator[Fault]:
    """Where the two configs disagree, the one that leaves fewer faults with the tensors is right."""
    inline, side = quantization.inline, quantization.side
    if not (inline and side and quantization.by_engine) or not (differences := list(_differences(inline, side))):
        return
    effect = "the engines follow config.json, as a rule, and other tools this file: one of them is wrong"
    fix = f"make {MODELOPT_CONFIG} and '{_KEY}' agree"
    with suppress(InputError, UnknownFormat):
        by_side = replace(quantization, by_engine={engine: declare({}, side, engine) for engine in SERVERS})
        if (excess := count_faults(quantization) - count_faults(by_side)) > 0:
            fix = f"keep {MODELOPT_CONFIG}, which fits the tensors, and make '{_KEY}' in {CONFIG} say the same"
        elif excess < 0 and "moe_quant_algo" not in inline:
            action = f"make {MODELOPT_CONFIG} say the same" if is_modelopt(inline) else f"delete {MODELOPT_CONFIG}"
            fix = f"{CONFIG} fits the tensors: {action}"
    for subject, detail in differences:
        yield Fault("modelopt-configs", subject, effect, fix, blocks=False, detail=detail)


def _differences(inline: Config, side: Config) -> Iterator[tuple[str, str]]:
    if not is_modelopt(inline) and "moe_quant_algo" not in inline:
        yield MODELOPT_CONFIG, f"config.json declares {inline.get('quant_method')!r}"
        return
    ours, theirs = modelopt_fields(inline), modelopt_fields(side)
    for key in ("quant_algo", "group_size", "kv_cache_quant_algo", "exclude_modules", "quantized_layers"):
        first, second = ours.get(key), theirs.get(key)
        if key == "exclude_modules":  # keep what only one of them has
            first, second = sorted({*ours[key]} - {*theirs[key]}), sorted({*theirs[key]} - {*ours[key]})
        if key in ours and key in theirs and first != second:
            yield key, f"{first!r:.80} in config.json, {second!r:.80} in {MODELOPT_CONFIG}"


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
