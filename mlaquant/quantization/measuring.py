"""The job's measuring pass, which finds what each scheme group loses in each format."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from mlaquant.calibrate.sensitivity import Measuring, Roles
from mlaquant.calibrate.tokens import Tokens
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.sensitivity import Sensitivity
from mlaquant.checkpoint.weights import Weight, module_of
from mlaquant.formats.int4 import INT4
from mlaquant.formats.layouts import Packed
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.scheme import COMPRESSED_TENSORS, Scheme
from mlaquant.models.names import natural_order
from mlaquant.quantization.assignment import misfit
from mlaquant.quantization.batching import steps_for
from mlaquant.quantization.calibrated import Calibrated, solved_groups
from mlaquant.quantization.extra_pass import ExtraPass
from mlaquant.quantization.menu import candidates
from mlaquant.quantization.stages import Stage, into_stages
from mlaquant.quantization.steps import Quantize


def measure(job: Calibrated, groups: Iterable[str], output: Path) -> Sensitivity:
    """Of these scheme groups, on the data of a `guided` job. All ranks call it."""
    groups = sorted(groups)
    measuring = _MeasuringPass(**{x.name: getattr(job, x.name) for x in fields(job)})
    return replace(measuring, stages=_stages(job.source, set(groups))).run(groups, output)


class _MeasuringPass(ExtraPass):
    def run(self, groups: list[str], output: Path) -> Sensitivity:
        stages, roles, schemes = {stage.layer: stage for stage in self.stages}, self._roles, candidates()

        def of_layer(calibration: Measuring, layer: int) -> dict[str, Any]:
            stage, calibration.roles = stages.get(layer) or Stage(layer, {}), roles
            solved = {
                next(iter(x)): step.scheme for step in stage.steps if isinstance(step, Quantize) for x in step.groups
            }
            return calibration.measure(layer, solved, solved_groups(stage), schemes, self._expert_damping)

        settings = groups, [x.label for x in schemes]
        layers = self.by_layer("Measuring what each layer loses", Measuring, of_layer, output, settings)
        losses = {group: x for layer in layers for group, x in layer["losses"].items()}
        return Sensitivity.of(losses, list(map(sum, zip(*(x["sums"] for x in layers), strict=True))), layers[-1]["kls"])

    @property
    def _roles(self) -> Roles:
        return Roles(*self.sequences.ids.shape)

    @cached_property
    def _tokens(self) -> Tokens:
        ids = self.sequences.ids
        return self._tokens_of(torch.cat([ids, ids[self._roles.originals]]))


def _stages(source: Checkpoint, groups: set[str]) -> list[Stage]:
    """They solve in NVFP4, unless a matrix has its values already."""
    architecture, by_scheme = source.architecture, defaultdict[Scheme, dict[str, Weight]](dict)
    for name in sorted(source.weights, key=natural_order):
        module, matrix = module_of(name), source.weights[name]
        if name.endswith(".weight") and architecture.scheme_group(module) in groups:
            is_fp4 = isinstance(matrix, Packed) and matrix.format.passthrough_format is NVFP4
            if not misfit(module, matrix, scheme := (INT4 if is_fp4 else NVFP4).scheme(COMPRESSED_TENSORS)):
                by_scheme[scheme][module] = matrix
    return into_stages(step for x, of in by_scheme.items() for step in steps_for(source, architecture, of, x, "guided"))
