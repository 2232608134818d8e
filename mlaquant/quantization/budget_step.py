"""The job's budget: the settings that it chooses, checked against the exact size of the output."""

from dataclasses import dataclass, replace
from pathlib import Path

from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.output.shard_writer import ShardWriter
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.sensitivity import Sensitivity
from mlaquant.config.recipe import Recipe
from mlaquant.engines import Verdict
from mlaquant.engines.judge import with_commands
from mlaquant.engines.launch import Launch
from mlaquant.quantization.cost.opening import sample_at
from mlaquant.quantization.cost.sample import sample_of
from mlaquant.quantization.fit import Fit, Judge
from mlaquant.quantization.fit_messages import budget_warnings, shortfall
from mlaquant.quantization.fitter import Fitter
from mlaquant.quantization.plan import Plan, make_plan
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import log

_CONFIG_ERROR = 0.03
"""How far sizes from a config may be off."""


def require_reachable(location: Location, recipe: Recipe) -> None:
    """Refuse a budget that the config puts out of reach, before any weight is downloaded."""
    try:
        fitter = Fitter(Judge(sample_at(location, recipe), recipe))
        if fitter.best:
            return
    except InputError:  # the tensors will tell
        return
    fit = fitter.nearest.fit
    too_large = recipe.max_size is not None and (1 - _CONFIG_ERROR) * fit.output_bytes > int(recipe.max_size)
    if too_large or (fit.missing_bytes_per_card or 0) > _CONFIG_ERROR * (fit.weight_bytes_per_card or 0):
        raise InputError(shortfall(fitter))


@dataclass(frozen=True)
class BudgetStep:
    fitter: Fitter
    fit: Fit | None
    """None without a budget."""

    @classmethod
    def of(cls, source: Checkpoint, recipe: Recipe) -> "BudgetStep":
        fitter = Fitter.of(sample_of(source, recipe), recipe, lambda x: _file_bytes(make_plan(source, x)))
        return cls._best(fitter) if recipe.has_budget else cls(fitter, None)

    @classmethod
    def _best(cls, fitter: Fitter) -> "BudgetStep":
        if not fitter.best:
            raise InputError(shortfall(fitter))
        return cls(fitter, fitter.best.fit)

    def given(self, sensitivity: Sensitivity) -> "BudgetStep":
        """The choice by these losses."""
        return self._best(replace(self.fitter, sensitivity=sensitivity))

    @property
    def is_by_layer(self) -> bool:
        return bool(self.fit and self.fitter.menu)

    @property
    def to_measure(self) -> list[str]:
        """The scheme groups whose losses would better the choice."""
        menu = self.fitter.menu if self.fit and not self.fitter.sensitivity else None
        return list(menu.measured()) if menu else []

    def announce(self) -> None:
        if self.fit:
            log.info("This loses least of what fits: %s", self.fit.flags)

    @property
    def recipe(self) -> Recipe:
        return self.fitter.recipe.override(self.fit.settings) if self.fit else self.fitter.recipe

    @property
    def warnings(self) -> list[str]:
        return list(budget_warnings(self.fitter))

    def commands(self, plan: Plan, output: Path) -> dict[str, Verdict] | None:
        """The verdicts with commands for these GPUs and this context, if either was given."""
        if plan.recipe.fit is None and plan.recipe.context is None:
            return None
        return with_commands(plan.engines, self.fitter.launch(Launch.of(plan.deployment, locate(output)), self.fit))


def _file_bytes(plan: Plan) -> int:
    shards = (steps for stage in plan.conversion.stages for steps in stage.shards.values())
    return sum(ShardWriter(Path("shard"), (x for step in steps for x in step.writes)).nbytes for steps in shards)
