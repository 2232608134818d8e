"""The job's budget: the settings that it chooses, checked against the exact size of the output."""

from dataclasses import dataclass
from pathlib import Path

from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.output.shard_writer import ShardWriter
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.config.recipe import Recipe
from mlaquant.engines import Verdict
from mlaquant.engines.judge import with_commands
from mlaquant.engines.launch import Launch
from mlaquant.quantization.cost.opening import sample_at
from mlaquant.quantization.cost.sample import sample_of
from mlaquant.quantization.fit import Fit, Fitter
from mlaquant.quantization.plan import Plan, make_plan
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import log

_CONFIG_ERROR = 0.03
"""How far sizes from a config may be off."""


def require_reachable(location: Location, recipe: Recipe) -> None:
    """Refuse a budget that the config puts out of reach, before any weight is downloaded."""
    try:
        fitter = Fitter(sample_at(location, recipe), recipe)
        if next(fitter.choices(), None):
            return
    except InputError:  # the tensors will tell
        return
    fit = fitter.nearest()
    too_large = recipe.max_size is not None and (1 - _CONFIG_ERROR) * fit.output_bytes > int(recipe.max_size)
    if too_large or (fit.missing_bytes_per_card or 0) > _CONFIG_ERROR * (fit.weight_bytes_per_card or 0):
        raise InputError(fitter.shortfall())


@dataclass(frozen=True)
class BudgetStep:
    fitter: Fitter
    fit: Fit | None
    """None without a budget."""

    @classmethod
    def of(cls, source: Checkpoint, recipe: Recipe) -> "BudgetStep":
        fitter = Fitter(sample_of(source, recipe), recipe, lambda settings: _file_bytes(make_plan(source, settings)))
        if not recipe.has_budget:
            return cls(fitter, None)
        if not (fit := next(fitter.choices(), None)):
            raise InputError(fitter.shortfall())
        log.info("These settings lose least of those that fit: %s", fit.flags)
        return cls(fitter, fit)

    @property
    def recipe(self) -> Recipe:
        return self.fitter.recipe.override(self.fit.settings) if self.fit else self.fitter.recipe

    @property
    def warnings(self) -> list[str]:
        return list(self.fitter.warnings(self.fit))

    def commands(self, plan: Plan, output: Path) -> dict[str, Verdict] | None:
        """The verdicts with commands for these GPUs and this context, if either was given."""
        if plan.recipe.fit is None and plan.recipe.context is None:
            return None
        return with_commands(plan.engines, self.fitter.launch(Launch.of(plan.deployment, locate(output)), self.fit))


def _file_bytes(plan: Plan) -> int:
    shards = (steps for stage in plan.conversion.stages for steps in stage.shards.values())
    return sum(ShardWriter(Path("shard"), (x for step in steps for x in step.writes)).nbytes for steps in shards)
