"""Keys of config.json that the engines read differently, or not at all."""

from collections.abc import Iterator
from typing import Any

from mlaquant.models import Architecture, misfit_routing
from mlaquant.utils.engine_names import ENGINES, ON_SGLANG, SERVING, TRANSFORMERS
from mlaquant.utils.faults import Fault


def quirk_faults(config: dict[str, Any], architecture: Architecture | None) -> Iterator[Fault]:
    names = config.get("architectures")
    if not (isinstance(names, list) and names and isinstance(names[0], str)):
        effect, fix = "SGLang chooses the model's class, and detects MLA, by its first entry", "name the model's class"
        yield Fault("config-architectures", "architectures", effect, fix, ON_SGLANG, detail=repr(names))
    elif (
        architecture
        and not architecture.family.derived
        and (classes := architecture.family.classes)
        and names[0] not in classes
    ):
        effect = "the engines choose the model's class by it, and SGLang detects MLA by it; this is not the family's"
        fix = f"name a class that fits the tensors, such as {classes[0]}; 'mlaquant rename' makes the sound changes"
        yield Fault("config-architectures", "architectures", effect, fix, SERVING, False, f"{names[0]!r:.80}")
    yield from _rope(config)
    if architecture:
        yield from _layer_types(config, architecture)
        yield from _routing(config, architecture)
        yield from architecture.family.config_faults(architecture)


def _rope(config: dict[str, Any]) -> Iterator[Fault]:
    old, new = config.get("rope_scaling"), config.get("rope_parameters")
    thetas = (place.get("rope_theta") for place in (config, new) if isinstance(place, dict))
    if old and new and old != new:
        effect = "'rope_scaling' replaces all of 'rope_parameters', its 'rope_theta' included"
        yield Fault("config-rope", "rope_scaling", effect, "keep only one of the two", blocks=False)
    elif len({theta for theta in thetas if isinstance(theta, int | float)}) > 1:
        effect = "the value in 'rope_parameters' wins over this one"
        yield Fault("config-rope", "rope_theta", effect, "keep only one of the two", blocks=False)


def _layer_types(config: dict[str, Any], architecture: Architecture) -> Iterator[Fault]:
    kinds = config.get("mlp_layer_types")
    for layer, kind in enumerate(kinds[: architecture.layers] if isinstance(kinds, list) else ()):
        if architecture.is_moe(layer) not in (None, kind != "dense"):
            effect = "transformers follows this list, and the other engines 'first_k_dense_replace', which differs"
            subject = f"mlp_layer_types[{layer}]"
            yield Fault("layer-kind", subject, effect, "make the two agree", (TRANSFORMERS,), detail=repr(kind))


def _routing(config: dict[str, Any], architecture: Architecture) -> Iterator[Fault]:
    for key, problem in misfit_routing(config, architecture.experts):
        # vLLM routes without groups where they do not fit.
        engines = (*ON_SGLANG, TRANSFORMERS) if "group" in key else ENGINES
        effect, fix = "the router fails at the first token", "make it fit the count of experts"
        yield Fault("config-routing", key, effect, fix, engines, detail=problem)
