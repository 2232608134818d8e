"""Refusing, before any work, an output that `check` would call an error."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlaquant.checkpoint.files import json_bytes
from mlaquant.checkpoint.split_reader import expert_places
from mlaquant.config.recipe import Recipe
from mlaquant.engines.check.inspection import Inspection
from mlaquant.engines.check.quirks import quirk_faults
from mlaquant.engines.check.shards import Contents
from mlaquant.engines.findings import fold
from mlaquant.engines.judge import describe
from mlaquant.formats.tensors import TensorRef
from mlaquant.models import Architecture
from mlaquant.quantization.plan import Plan
from mlaquant.utils.errors import InputError
from mlaquant.utils.quoting import printable

_SHOWN = 5


def require_sound_config(architecture: Architecture, source: str, target: Recipe) -> None:
    """What the config alone shows, since a download may take hours."""
    findings = fold(quirk_faults(architecture.config, architecture), target.engine)
    errors = [finding for finding in findings if finding.severity == "error"]
    _refuse(source, [f"'{x.subject}' in config.json is {x.detail}: {x.effect} ({x.fix})" for x in errors])


def require_sound_plan(plan: Plan, sampled: bool = False) -> None:
    """Run `check`'s rules on the configs and the headers that will be written.

    What the plan says that no server loads was allowed by the user, and is written unless it is to be pushed.
    A `sampled` plan has only some of each layer's experts.
    """
    conversion, target = plan.conversion, plan.recipe
    architecture = conversion.source.architecture
    configs = {name: json.loads(json_bytes(content)) for name, content in conversion.configs.items()}
    tensors = {}
    for spec in (spec for stage in conversion.stages for step in stage.steps for spec in step.writes):
        is_stack = sampled and spec.name.endswith(tuple(architecture.family.stacks))
        shape = (architecture.experts, *spec.shape[1:]) if is_stack else spec.shape
        tensors[spec.name] = TensorRef(spec.name, spec.dtype, shape, Path(), 0)
    contents = Contents.sample(tensors, expert_places(tensors, replace(architecture, open_mtp=sampled)))
    faults = Inspection(configs.get, contents, target).faults()
    findings = fold((x for x in faults if x.blocks or not target.allow_unloadable), target.engine)
    errors = dict.fromkeys(describe(finding) for finding in findings if finding.severity == "error")
    warned = [] if target.push else [problem for verdict in plan.engines.values() for problem in verdict.problems]
    _refuse(conversion.source.location.name, [error for error in errors if error not in warned])


def _refuse(source: str, errors: Sequence[str]) -> None:
    if errors:
        lines = [f"What would be made from {source} would fail 'mlaquant check', so nothing was written."]
        lines += errors[:_SHOWN]
        if len(errors) > _SHOWN:
            lines.append(f"And {len(errors) - _SHOWN} more.")
        way_out = "Correct a copy of the source, or change the settings."
        raise InputError("\n  ".join(map(printable, lines)) + f"\n{way_out}")
