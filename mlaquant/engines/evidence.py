"""What each engine's own classes have loaded of our outputs. `scripts/test-engines` records that in two files."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import yaml

from mlaquant.engines.deployment import Deployment
from mlaquant.engines.support import support_for
from mlaquant.formats.scheme import Scheme
from mlaquant.models import Architecture, Role, split_layer
from mlaquant.utils.engine_names import TRANSFORMERS
from mlaquant.utils.faults import Fault

FILE, DERIVED_FILE = (Path(__file__).with_name(name) for name in ("loaded.yaml", "loaded_derived.yaml"))
NOT_KNOWN = "try it, and name no --engine"


@cache
def loaded() -> dict[str, dict[str, list[str]]]:
    """The `kinds` that were loaded, by class and engine."""
    first, second = (yaml.safe_load(file.read_bytes()) for file in (FILE, DERIVED_FILE))
    return {name: first.get(name, {}) | second.get(name, {}) for name in first | second}


def class_name(model: Architecture) -> str:
    """The class that engines build."""
    return str(model.config.entry("architectures", 0) or next(iter(model.family.classes), "this model"))


def has_loaded(model: Architecture, engine: str) -> bool:
    """Whether it has loaded any output of this class."""
    return engine in loaded().get(class_name(model), {})


def kinds(d: Deployment) -> set[str]:
    """What a class must have loaded, where the rules do not know its code and so cannot go from one run to the rest."""
    if not d.architecture.family.derived:
        return set()
    role, layout = d.architecture.role, d.scheme.layout
    others = {
        f"an FP8 KV cache ({layout})": d.kv_cache,
        f"unquantized experts among quantized ones ({layout})": d.plain_experts,
        "this mix of formats": d.other_formats,
        "quantized MTP layers": any(map(d.architecture.mtp_prefix, d.quantized)),
    }
    held = {(role(module), d.schemes[module]) for module in d.quantized}
    alone = " alone" * ({part for part, _ in held} == {Role.EXPERT})
    found = {f"{part}{alone} in {_format_name(scheme)} ({scheme.layout})" for part, scheme in held}
    # A mix names its modules, and a class may know some of them by other names. Beside FP8, other linears are named.
    found |= {f"{part} in a mix of formats" for part, _ in held if d.is_mix or (d.in_fp8 and part is not Role.EXPERT)}
    found |= {f"{_fp8_part(d.architecture, module)} in FP8 ({layout})" for module in d.in_fp8}
    return found | {kind for kind, has in others.items() if has}


def _format_name(scheme: Scheme) -> str:
    """The widths that only vLLM has share one class there, and their tensors' names."""
    return scheme.name if support_for(scheme.format).sglang_experts else "2, 3, 5 or 6 bits"


def _fp8_part(model: Architecture, module: str) -> str:
    """Each linear counts by itself, since a source's FP8 also stays in those that mlaquant would not quantize."""
    if model.mtp_prefix(module):
        return "MTP layers"
    return str(Role.EXPERT) if model.role(module) is Role.EXPERT else split_layer(module)[1]


def evidence_faults(d: Deployment, engine: str) -> Iterator[Fault]:
    """An engine is said to load only what its class has loaded in the tests."""
    name = class_name(d.architecture)
    tried = loaded().get(name, {}).get(engine)
    if d.architecture.family.described:
        effect = "the family is described by a recipe, so whether it has a class for this model is not known"
    elif engine == TRANSFORMERS and not (d.quantized or d.in_fp8 or d.other_formats):
        return  # the tests of every family that it has run it on dequantized outputs
    elif tried is None:
        effect = f"it has not loaded {name:.80} in mlaquant's tests"
    elif untried := kinds(d).difference(tried):
        effect = f"it has not loaded {name} with {min(untried)} in mlaquant's tests"
    else:
        return
    yield Fault("family-class", "model_type", effect, NOT_KNOWN, blocks=False, unknown=True)
