"""What each engine builds, against what is on disk."""

from collections import defaultdict
from collections.abc import Iterator

from mlaquant.checkpoint.matching import Built, Matcher, Refused, built_as, fits
from mlaquant.engines.check.configs import Quantization
from mlaquant.engines.check.modules import INPUT_SCALES, REQUANTIZE, Model, Module
from mlaquant.engines.support import support_for
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.layouts import Packed
from mlaquant.formats.nvfp4 import idle_input_scale
from mlaquant.formats.quant_config import PLAIN
from mlaquant.formats.scheme import COMPRESSED_TENSORS, MODELOPT
from mlaquant.models import Architecture, Role
from mlaquant.utils.engine_names import ENGINES, ON_SGLANG, SERVERS, SERVING, SGLANG, VLLM
from mlaquant.utils.faults import Fault

_REFUSED = "the engine raises while it builds the module"
_BUILT_PLAIN = "the module is built unquantized: loading stops, or takes codes for weights"
_BUILT_PACKED = "the module is built quantized: loading stops, or its scales stay uninitialised"
_OTHER_FORMAT = "the config declares another format: loading stops, or scales are misread"
_NO_INPUT_SCALE = "inputs are declared quantized, and this scale is missing: it stays uninitialised or becomes 1"
_NO_IDLE_SCALE = "its class for this family demands this scale even of weight-only NVFP4, and it is missing"
_SPARE_INPUT_SCALE = "the config declares no such scale: it goes unused, or its name stops the load"
_FIXES = {
    _REFUSED: "give every matrix of the module the same place in the ignore list or the targets",
    _BUILT_PLAIN: "declare its format in the quantization config, and narrow any ignore pattern that reaches it",
    _BUILT_PACKED: "add the name that it is built under to the ignore list; if nothing is quantized, drop the config",
    _OTHER_FORMAT: "declare the format that is on disk",
    _NO_INPUT_SCALE: "calibrate again, or declare the weights alone quantized",
    _NO_IDLE_SCALE: "give it to 'mlaquant quantize --format nvfp4a16', which keeps the codes",
    _SPARE_INPUT_SCALE: "declare the inputs quantized, or drop the tensor",
}


def agreement_faults(model: Model, architecture: Architecture, quantization: Quantization) -> Iterator[Fault]:
    matchers = {engine: Matcher(declared, engine) for engine, declared in quantization.by_engine.items()}
    for name, unit in model.units.items():
        first = unit[0]
        if odd := next((module for module in unit if module.storage != first.storage), None):
            detail = f"{odd.storage}, but {first.name} is {first.storage}"
            effect = "engines merge these into one module with one format, so some load wrongly or not at all"
            fix = "quantize all of a fused group, and all of a layer's experts, or none"
            yield Fault("fused-format", odd.name, effect, fix, SERVING, detail=detail)
            continue
        following = _following_the_config(architecture, first)
        if isinstance(first.weight, Packed) and following is not None and SGLANG not in following:
            effect, fix = "engines build it unquantized whatever the config says", f"{REQUANTIZE}, leaving it out"
            engines = ON_SGLANG if following else SERVING
            yield Fault("never-quantized", first.name, effect, fix, engines, detail=first.storage)

        problems: dict[tuple[str, str, str, bool], list[tuple[str, str]]] = defaultdict(list)
        for engine in matchers.keys() & set(following or ()):
            declared, draft = quantization.by_engine[engine], architecture.mtp_prefix(name)
            if draft and engine == SGLANG and declared.method == MODELOPT and not declared.targets:
                continue  # it builds the layer unquantized: see the rule mtp-quantized
            names = built_as([x.name for x in unit], architecture, engine, declared.method)
            stored = first.weight.format if isinstance(first.weight, Packed) else BF16
            idle = idle_input_scale(architecture, first.name, stored, declared.method)
            for fault in min((list(_compare(matchers[engine], x, unit, idle)) for x in names), key=len):
                if fault.effect == _NO_IDLE_SCALE and engine != VLLM:
                    continue
                rule = "mtp-ignore" if draft and fault.rule == "ignore-list" else fault.rule
                problems[rule, fault.subject, fault.effect, fault.blocks].append((engine, fault.detail))
        yield from _merged(problems)
    yield from _top_level_format(model, quantization)


def _following_the_config(architecture: Architecture, module: Module) -> tuple[str, ...] | None:
    """The servers that may quantize a module. None if that is not known."""
    if architecture.linear(module.name) or module.name.endswith((".indexer.wq_b", ".indexer.q_b_proj", ".o_a_proj")):
        return SERVERS
    if module.role is Role.ROUTER:
        return (VLLM,) if architecture.family.quirks.vllm_quantizes_router else ()
    packed = isinstance(module.weight, Packed) and module.weight.packs_codes
    return () if packed and module.name.endswith((".indexer.wk", ".indexer.weights_proj")) else None


def _compare(matcher: Matcher, built: Built, unit: list[Module], idle: str | None) -> Iterator[Fault]:
    first = unit[0]
    subject = first.name.rsplit(".", 2)[0] if built.experts else first.name
    try:
        encoding = matcher.encoding(built)
    except Refused as error:
        yield Fault("ignore-list", subject, _REFUSED, "", detail=f"{built.name}: {error}")
        return
    detail = f"{first.storage} on disk, but {built.name} is built {encoding}"
    if (encoding == PLAIN) == isinstance(first.weight, Packed):
        yield Fault("ignore-list", subject, _BUILT_PLAIN if encoding == PLAIN else _BUILT_PACKED, "", detail=detail)
    elif encoding != PLAIN:
        if not all(fits(encoding, module.weight) and encoding.scale in module.parts for module in unit):
            yield Fault("format-mismatch", subject, _OTHER_FORMAT, "", detail=detail)
            return
        for module in unit:
            if encoding.input_scale and encoding.input_scale not in module.parts:
                yield Fault("input-scale", f"{module.name}.{encoding.input_scale}", _NO_INPUT_SCALE, "")
            elif idle and idle not in module.parts:
                yield Fault("input-scale", f"{module.name}.{idle}", _NO_IDLE_SCALE, "")
            for part in (x for x in INPUT_SCALES if x in module.parts and x not in (encoding.input_scale, idle)):
                yield Fault("input-scale", f"{module.name}.{part}", _SPARE_INPUT_SCALE, "", blocks=False)


def _merged(problems: dict[tuple[str, str, str, bool], list[tuple[str, str]]]) -> Iterator[Fault]:
    """A module that neither server loads is everyone's error, even if they fail in different ways."""
    failing: dict[str, set[str]] = defaultdict(set)
    for (_, subject, _, blocks), cases in problems.items():
        failing[subject] |= {engine for engine, _ in cases if blocks}
    reported = set()
    for (rule, subject, effect, blocks), cases in sorted(problems.items()):
        engine, detail = max(cases)
        engines: tuple[str, ...] = (VLLM,) if engine == VLLM else ON_SGLANG
        if len(cases) > 1 or len(failing[subject]) > 1:
            engines = SERVERS if rule == "mtp-ignore" else ENGINES
        elif rule == "mtp-ignore":
            engines = (engine,)
        if (subject, engines) not in reported:
            reported.add((subject, engines))
            prefix = "with speculation, " if rule == "mtp-ignore" else ""
            yield Fault(rule, subject, prefix + effect, _FIXES[effect], engines, blocks, detail)


def _top_level_format(model: Model, quantization: Quantization) -> Iterator[Fault]:
    declared, packing = quantization.by_engine.get(SGLANG), quantization.inline.get("format")
    if not declared or declared.method != COMPRESSED_TENSORS:
        return
    experts = (unit[0].weight for unit in model.units.values() if unit[0].role is Role.EXPERT)
    for format in dict.fromkeys(weight.format for weight in experts if isinstance(weight, Packed)):
        if support_for(format).sglang_reads_top_format and packing != format.packing:
            effect = f"SGLang raises on {format.title} experts under any other top-level format"
            yield Fault("quant-config", "format", effect, f'write "{format.packing}"', (SGLANG,), detail=repr(packing))
