"""What each engine's own classes have loaded of our outputs. `scripts/test-engines` records that in two files."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import yaml

from mlaquant.engines.deployment import Deployment
from mlaquant.models import Architecture, Role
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


def kinds(d: Deployment) -> set[str]:
    """What a class must have loaded, where the rules do not know its code and so cannot go from one run to the rest."""
    if not d.architecture.family.derived:
        return set()
    others = {
        "FP8 linears": d.in_fp8,
        "an FP8 KV cache": d.kv_cache,
        "unquantized experts among quantized ones": d.plain_experts,
        "this mix of formats": d.other_formats,
        "quantized MTP layers": any(map(d.architecture.mtp_prefix, d.quantized)),
    }
    held = {(d.architecture.role(module), d.schemes[module]) for module in d.quantized}
    alone = " alone" * ({role for role, _ in held} == {Role.EXPERT})
    found = {f"{role}{alone} in {scheme.name} ({scheme.layout})" for role, scheme in held}
    # A mix names its modules, and a class may know some of them by other names.
    found |= {f"{role} in a mix of formats" for role, _ in held if d.is_mix}
    return found | {kind for kind, has in others.items() if has}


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
