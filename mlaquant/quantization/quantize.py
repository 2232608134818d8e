"""`quantize`: every check that is cheap, then the writing, then validation, the split and the push."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from mlaquant.algorithms.modelopt import require_modelopt
from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.output.folder import check_destination
from mlaquant.checkpoint.reader import Checkpoint, read_config
from mlaquant.checkpoint.sensitivity import Sensitivity
from mlaquant.config.data import SELF
from mlaquant.config.gates import Gates
from mlaquant.config.job import JobConfig
from mlaquant.config.options import File, keywords_from
from mlaquant.config.recipe import Recipe
from mlaquant.config.recipe_file import resolve_recipe
from mlaquant.config.target import TargetConfig
from mlaquant.engines.check.checker import check
from mlaquant.engines.placement import SplitLayout
from mlaquant.formats.fp8 import FP8
from mlaquant.formats.scheme import MODELOPT
from mlaquant.hub.model_card import record_card, write_model_card
from mlaquant.quantization.budget_step import BudgetStep, require_reachable
from mlaquant.quantization.conversion import convert
from mlaquant.quantization.cost.needs import Machine
from mlaquant.quantization.method_step import MethodStep
from mlaquant.quantization.plan import Plan, make_plan, open_source
from mlaquant.quantization.preflight import require_sound_config, require_sound_plan
from mlaquant.quantization.pruning import pruned_architecture
from mlaquant.quantization.result import QuantizeResult, summarize
from mlaquant.quantization.scratch import expect, streaming, work_folder
from mlaquant.quantization.split_step import SplitStep
from mlaquant.transforms.rename.configs import check_rewrite, report_rewrite, rewritten_configs
from mlaquant.utils.devices import Memory, resolve_device
from mlaquant.utils.distributed import Ranks
from mlaquant.utils.errors import MlaquantError
from mlaquant.utils.progress import Progress, log
from mlaquant.utils.torchrun import local_ranks
from mlaquant.utils.watch import working_together

if TYPE_CHECKING:  # they bring in transformers and the Hub's client, which take seconds
    from mlaquant.quantization.calibrated import Calibrated
    from mlaquant.quantization.push_step import PushStep
    from mlaquant.quantization.validate_step import ValidateStep

T = TypeVar("T")


@keywords_from(Recipe, Gates, JobConfig)
def quantize(
    source: File,
    output: File,
    *,
    recipe: Recipe | File | None = None,
    distributed: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> QuantizeResult:
    """Write a 4-bit checkpoint from a folder or Hub id, check it and, on request, validate, split and push it.

    With no data, a GPU calibrates on text that the model writes itself; `calibration="none"` turns that off.
    Settings, such as `format="int4"` or `push="org/name"`, override the recipe. A failed check or gate sets the
    result's `passed` to False, and nothing is pushed. The same call again does only what is left. With `distributed`,
    the ranks that torchrun started all make the call and share the writing; rank 0 alone does the rest.
    """
    config, settings = JobConfig.take(options, also=Recipe.known_keys())
    recipe, progress = _recipe(recipe, settings), progress or Progress()
    with ExitStack() as until_done:
        with working_together(resolve_device(config.device), distributed) as (ranks, device):
            job = _Job(config, recipe, Path(output).expanduser(), ranks, device)
            location = locate(source)
            job.require_source(location)
            if config.stream_source:
                work = work_folder(Path(output).expanduser(), config.work_dir, location.folder)
                location = until_done.enter_context(streaming(location, work, ranks))
            plan = job.plan(location, progress)
            plan, result = job.write(plan, progress)
        return job.finish(plan, result, progress) if ranks.rank == 0 else result


class _Job:
    """One call of `quantize`, on one rank. Its methods are called in their order."""

    def __init__(self, config: JobConfig, recipe: Recipe, folder: Path, ranks: Ranks, device: torch.device) -> None:
        self._config, self._recipe, self._folder, self._ranks = config, recipe, folder, ranks
        ranks_per_device = 1 if ranks.on_gpus else min(ranks.size, local_ranks())
        self._memory = replace(Memory.parse(device, config.max_memory), ranks_per_device=ranks_per_device)
        self._split = None if config.ranks is None else SplitStep(folder, config.part(SplitLayout))
        self._needs_load = bool(self._split and self._split.needs_measured_load)
        self._validate: ValidateStep | None = None
        self._push: PushStep | None = None
        self._on_rank_0(self._make_steps)

    def require_source(self, location: Location) -> None:
        """Refuse what the source's config.json rules out, before any weight is downloaded."""
        check_destination(self._folder, location.folder)
        earlier = None if self._config.overwrite else Manifest.load(self._folder)
        was = earlier.recipe if earlier else {}
        if was.get("layout") == MODELOPT and was.get("rest") != FP8.name and not self._recipe.has_budget:
            self._recipe = self._recipe.preferring_modelopt()  # an output keeps its layout, unless one is named
        self._source_config, architecture = read_config(location, self._recipe.family)
        self._recipe.require_data(architecture.family)
        if self._config.rename_to is None:
            require_sound_config(architecture, location.name, self._recipe)
        else:  # the rewrite mends some faults
            check_rewrite(self._source_config, self._config.rename_to, location.name, moves_tensors=False)
        if self._split and self._recipe.prune and not self._recipe.ep:  # the experts that stay must divide evenly
            self._recipe = replace(self._recipe, ep=self._config.ranks)
        architecture = pruned_architecture(location, self._source_config, architecture, self._recipe)
        if self._split:
            self._recipe = self._split.fitted(location.folder, architecture, self._recipe)
        if self._recipe.has_budget and location.repo:
            require_reachable(location, self._recipe)
        streamed = self._config.stream_source
        self._on_rank_0(
            lambda: self._validate.require_source(location, architecture, streamed) if self._validate else None
        )
        if self._recipe.calibration or self._recipe.data_needs(architecture.family):
            work_folder(self._folder, self._config.work_dir, location.folder)

    def plan(self, location: Location, progress: Progress) -> Plan:
        """Choose the method and plan the output. Refuse it if it could not pass its check, its gates or its push."""
        opened = replace(self._recipe, format=str(self._recipe.format)) if self._recipe.has_budget else self._recipe
        source, machine = open_source(location, opened), Machine.here(self._memory, self._ranks.size)
        self._budget = BudgetStep.of(source, self._recipe)
        self._recipe = self._budget.recipe
        self._method = MethodStep(source, self._folder, self._config, machine)
        self._choice = self._ranks.broadcast(
            self._on_rank_0(lambda: self._method.choose(self._recipe, self._needs_load, self._budget.is_by_layer))
        )
        plan = self._chosen_plan(source)
        self._on_rank_0(lambda: self._preflight(plan, progress))
        return self._chosen_plan(self._pruned(plan, progress)) if source.parent else plan

    def write(self, plan: Plan, progress: Progress) -> tuple[Plan, QuantizeResult]:
        """Write the checkpoint, by `search` if a calibration that nobody asked for fails. It gives the plan it took."""
        if self._config.overwrite:
            self._on_rank_0(lambda: record_card(self._folder, plan.conversion.source.location.folder))
        try:
            plan = self._measured(plan, progress)
            return plan, self._write(plan, self._config.overwrite, progress)
        except Exception as error:
            if not (fallback := self._method.fallback(self._choice, error)):
                raise
        self._method.release()
        self._choice = fallback
        plan = self._chosen_plan(plan.conversion.source)
        return plan, self._write(plan, True, progress)  # in place of what the calibration left

    def finish(self, plan: Plan, result: QuantizeResult, progress: Progress) -> QuantizeResult:
        """Check the output, write its card, and validate, split and push it. Rank 0 does this alone."""
        source, recipe = plan.conversion.source, plan.recipe
        checked = check(self._folder, **vars(recipe.part(TargetConfig)), sample=0)
        write_model_card(self._folder, source.location.folder, checked.verdicts)
        engines = self._budget.commands(plan, self._folder) or checked.verdicts
        result = replace(result, check=checked, engines=engines, fit=self._budget.fit)
        if self._validate:
            expect(source, [], self._ranks)
            result = replace(result, validation=self._validate.run(progress))
        if self._split and (not result.validation or result.validation.passed):
            result = replace(result, split=self._split.run(recipe, self._config.overwrite, progress))
        if self._push and result.passed:
            result = replace(result, push=self._push.run(self._folder, recipe, progress))
        return result

    def _make_steps(self) -> None:
        recipe = self._recipe
        if recipe.validates:
            from mlaquant.quantization.validate_step import ValidateStep

            self._validate = ValidateStep(recipe, self._folder, self._memory, self._config.trust_remote_code)
        if recipe.push:
            from mlaquant.quantization.push_step import PushStep

            self._push = PushStep(recipe.push, recipe)

    def _pruned(self, plan: Plan, progress: Progress) -> Checkpoint:
        from mlaquant.quantization.prune_step import PruneStep

        step = PruneStep(self._calibration(plan, progress), self._folder, self._config.overwrite)
        return step.pruned(self._ranks.broadcast(self._on_rank_0(step.recorded)))

    def _measured(self, plan: Plan, progress: Progress) -> Plan:
        """The plan with the budget's formats chosen by their measured losses, in a job that runs `guided`."""
        if not (groups := self._budget.to_measure) or plan.recipe.chosen_method != "guided":
            return plan
        from mlaquant.quantization.extra_pass import recorded
        from mlaquant.quantization.measuring import measure

        def read(manifest: Manifest) -> Sensitivity | None:
            return (
                manifest.sensitivity if manifest.sensitivity and set(groups) <= {*manifest.sensitivity.losses} else None
            )

        job = self._calibration(plan, progress)
        earlier = self._on_rank_0(lambda: recorded(job, self._folder, self._config.overwrite, read))
        self._budget = self._budget.given(self._ranks.broadcast(earlier) or measure(job, groups, self._folder))
        self._recipe = self._budget.recipe
        plan = self._chosen_plan(plan.conversion.source)
        if not plan.recipe.calibration:  # no weight is rounded after all
            job.clean_up()
        self._on_rank_0(lambda: require_sound_plan(plan))
        return plan

    def _chosen_plan(self, source: Checkpoint) -> Plan:
        plan = make_plan(source, self._choice.applied(self._recipe), self._needs_load)
        plan = replace(plan, warnings=[*self._choice.warnings, *self._budget.warnings, *plan.warnings])
        return plan if self._config.rename_to is None else _renamed(plan, self._config.rename_to)

    def _write(self, plan: Plan, overwrite: bool, progress: Progress) -> QuantizeResult:
        config, conversion = self._config, replace(plan.conversion, sensitivity=self._budget.fitter.sensitivity)
        self._budget.announce()
        if plan.recipe.calibration:
            conversion = replace(conversion, calibrated=self._calibration(plan, progress))
        for warning in plan.warnings:
            log.warning("%s", warning)
        began = time.monotonic()
        done = convert(conversion, self._folder, self._memory, overwrite, progress, self._ranks)
        result = summarize(plan, done, self._folder, str(self._memory.device), time.monotonic() - began)
        result = replace(result, method_reason=self._choice.reason)
        if conversion.calibrated:
            result = replace(result, warnings=[*conversion.calibrated.sequences.warnings, *result.warnings])
        if self._ranks.size > 1:
            result = replace(result, experts_per_rank=done.experts_per_rank)
        if config.rename_to is not None:
            result = replace(result, renamed=report_rewrite(self._source_config, config.rename_to))
        return result

    def _preflight(self, plan: Plan, progress: Progress) -> None:
        require_sound_plan(plan)
        if self._push:
            self._push.require_room(plan.conversion)
        if self._validate:
            self._validate.prepare(plan.conversion.source.unpruned, progress)

    def _calibration(self, plan: Plan, progress: Progress) -> "Calibrated":
        from mlaquant.quantization.calibrated import Calibrated, load_calibration

        source, stages = plan.conversion.source, plan.conversion.stages
        data = load_calibration(source, plan.recipe, self._choice.samples, trusted := self._config.trust_remote_code)
        self._on_rank_0(lambda: self._validate.require_fit_text(data) if self._validate else None)
        return Calibrated(
            source, stages, plan.recipe, data, self._memory, self._method.work_folder, self._ranks, trusted, progress
        )

    def _on_rank_0(self, work: Callable[[], T]) -> T | None:
        """Do something on rank 0 alone. If it is refused there, every rank raises that error."""
        result, refusal = None, None
        if self._ranks.rank == 0:
            try:
                result = work()
            except MlaquantError as error:
                refusal = error
        if refusal := self._ranks.broadcast(refusal):
            raise refusal
        return result


def _recipe(given: Recipe | File | None, settings: dict[str, Any]) -> Recipe:
    """The recipe with the settings in place, if its data and libraries are there."""
    recipe = resolve_recipe(given).override(settings).without_none()
    recipe.require_steps(settings)
    recipe.require_data(None)
    if recipe.calibration:
        from mlaquant.data.sources import find_source

        for name in recipe.calibration:
            if name != SELF:
                find_source(name)
    if recipe.method == "modelopt":
        require_modelopt()
    return recipe


def _renamed(plan: Plan, family: str) -> Plan:
    job = plan.conversion
    configs, recipe = rewritten_configs(job.configs, family), job.recipe | {"rename_to": family.lower()}
    return replace(plan, conversion=replace(job, configs=configs, recipe=recipe))
