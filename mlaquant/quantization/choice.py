"""The method of a job whose recipe leaves it open, and the amount of text. `quantize` and `plan` both ask here."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from rich.filesize import decimal

from mlaquant.checkpoint.manifest import DataRecord, Manifest
from mlaquant.config.data import SELF
from mlaquant.config.quantization import CALIBRATION_SAMPLES
from mlaquant.config.recipe import Recipe
from mlaquant.models import Role
from mlaquant.quantization.amount import amount, within_data
from mlaquant.quantization.cost.needs import Machine, Needs, needs
from mlaquant.quantization.cost.sample import Sample
from mlaquant.quantization.cost.work import Work
from mlaquant.quantization.passthrough import Copy, rounds
from mlaquant.quantization.plan import make_plan
from mlaquant.quantization.steps import Encode, Quantize
from mlaquant.utils.errors import MlaquantError
from mlaquant.utils.progress import duration

SELF_BY_DEFAULT = ("cuda",)
"""The kinds of device on which a job without data calibrates, whatever its settings."""
_LONGEST_ON_CPU = 12 * 3600
_RECORDED = "The output keeps the method that it recorded; --calibration {} with --overwrite makes it anew."


@dataclass(frozen=True)
class Choice:
    reason: str
    """In whole sentences."""
    own_text: bool = False
    """Whether the model writes text, alone or beside the recipe's data."""
    samples: int = 0
    """The most that calibration takes."""
    seq_len: int = 0
    optional: bool = False
    """Whether nothing asked for the calibration, so that `search` takes over if it fails."""
    is_fallback: bool = False

    @classmethod
    def fallback(cls, obstacle: str) -> "Choice":
        return cls(f"Calibration cannot run, so the method is search, which loses more. {obstacle}", is_fallback=True)

    @property
    def warnings(self) -> list[str]:
        return [self.reason] if self.is_fallback else []

    def applied(self, recipe: Recipe) -> Recipe:
        if self.own_text:
            return replace(
                recipe, calibration=recipe.calibration or (SELF,), samples=self.samples, seq_len=self.seq_len
            )
        return recipe if recipe.calibration else recipe.without_data()


@dataclass(frozen=True)
class Chooser:
    sample: Sample
    recipe: Recipe
    machine: Machine
    streamed: bool = False
    """Whether the source's shards pass through the disk a few at a time."""
    needs_load: bool = False
    by_layer: bool = False
    """Whether a budget's formats are chosen by layer."""
    earlier: Manifest | None = None
    """Of the output that the job goes on with."""
    require_disk: Callable[[Work, Needs], None] = lambda *_: None

    def choose(self) -> Choice:
        recipe, family = self.recipe, self.sample.source.architecture.family
        recipe.require_data(family)
        if recipe.self_calibrates:
            return self._own_text("")
        if recipe.calibration:
            return self._given_data()
        if not recipe.allows_data:
            return Choice("")
        if flags := [*recipe.data_needs(family), *(["--placement balanced"] if self.needs_load else [])]:
            return self._own_text(f"{flags[0]} needs data, and none is given.")
        return self._default()

    def work(self, choice: Choice) -> Work:
        plan = make_plan(self.sample.source, choice.applied(self.recipe), self.needs_load)
        if not plan.recipe.calibration:
            return Work(self.sample, plan)
        samples = within_data(plan.recipe, choice.samples, choice.seq_len)
        measures = self.by_layer and not plan.recipe.sensitivity and plan.recipe.chosen_method == "guided"
        return Work(self.sample, plan, samples, choice.seq_len, measures)

    def needs(self, work: Work) -> Needs:
        return needs(work, self.machine, self.streamed)

    def announcement(self, choice: Choice) -> str:
        """The line with which a job starts."""
        cost, reason = self.needs(self.work(choice)), "" if choice.is_fallback else choice.reason  # that is a warning
        time = "" if self.earlier else f": {duration(cost.estimated_seconds)} on {cost.description}, plus start-up"
        return f"Method {cost.method_line}{time}. {reason}".strip()

    def _default(self) -> Choice:
        """For a recipe that names neither data nor a method, and can do without data."""
        if self.earlier:
            recorded = self.earlier.recipe.get("method"), [x.kind for x in DataRecord.of(self.earlier).sources]
            if recorded == ("guided", [SELF]):
                return self._own_text(_RECORDED.format("none"))
            if recorded[0] == "search" and not self.earlier.calibration:
                return Choice(_RECORDED.format(SELF))
        plain = self.work(Choice(""))
        rounded = [step for step in plain.plan.quantized if rounds(step)]
        if not rounded:
            return self._search("No weight is rounded, so calibration has nothing to do.")
        if not (reason := self._reason_to_calibrate(rounded)):
            return self._search(f"That is the default on a CPU. {self._offer()}".strip())
        quick = duration(self.needs(plain).estimated_seconds)
        choice = self._own_text(f"{reason} --calibration none takes {quick}, and loses twice as much or more.")
        obstacle = self._obstacle(choice)
        return Choice.fallback(obstacle) if obstacle else replace(choice, optional=True)

    def _reason_to_calibrate(self, rounded: list[Quantize | Copy | Encode]) -> str | None:
        role = self.sample.source.architecture.role
        for step in rounded:
            if step.scheme.format.attention_collapses and Role.ATTENTION in map(role, step.matrices):
                return f"{step.scheme.format.title} attention can make some texts collapse without calibration."
        if self.machine.kind in SELF_BY_DEFAULT:
            return "That is the default on a GPU."
        with suppress(MlaquantError):
            if self.by_layer and self.needs(self.work(self._own_text(""))).estimated_seconds <= _LONGEST_ON_CPU:
                return "A budget's formats are chosen by what each layer loses, and that is measured."
        return None

    def _search(self, reason: str) -> Choice:
        replace(self.recipe, method="search").require_data(self.sample.source.architecture.family)
        return Choice(reason)

    def _offer(self) -> str:
        """What the model's own text would gain and cost, if it can be had."""
        try:
            cost = self.needs(self.work(self._own_text("")))
        except MlaquantError:
            return ""
        return (
            f"--calibration self would lose half as much or less, and take {duration(cost.estimated_seconds)} "
            f"and {decimal(cost.work_bytes)} more of disk."
        )

    def _own_text(self, reason: str) -> Choice:
        recipe = replace(self.recipe, calibration=self.recipe.calibration or (SELF,))
        if self.earlier and (data := self.earlier.calibration) and data.get("self_text"):
            recipe = replace(recipe, **{key: getattr(recipe, key) or data[key] for key in ("samples", "seq_len")})
        return Choice(reason, True, *amount(self.sample.source, recipe, self.machine.kind, self.machine.ranks))

    def _given_data(self) -> Choice:
        """A model that asks for more than the usual amount gets it only if there is room."""
        choice = Choice("", False, *amount(self.sample.source, self.recipe, self.machine.kind, self.machine.ranks))
        if self.recipe.samples or choice.samples <= CALIBRATION_SAMPLES:
            return choice
        if self.earlier and (data := self.earlier.calibration):
            return replace(choice, samples=CALIBRATION_SAMPLES) if data["samples"] == CALIBRATION_SAMPLES else choice
        if obstacle := self._obstacle(choice):
            reason = f"The model's size asks for {choice.samples} sequences, which do not fit. {obstacle}"
            return replace(choice, reason=reason, samples=CALIBRATION_SAMPLES)
        return choice

    def _obstacle(self, choice: Choice) -> str | None:
        """Why the family, the memory or the disk rules a calibration out, as far as that shows beforehand."""
        family = self.sample.source.architecture.family
        if not family.runs:
            return f"transformers has no {family.title}, and mlaquant never runs a checkpoint's model code."
        try:
            cost = self.needs(work := self.work(choice))
            self.require_disk(work, cost)
        except MlaquantError as error:
            return str(error)
        if cost.least_memory_bytes <= self.machine.capacity:
            return None
        limit = "--max-memory allows" if self.machine.memory.limit else "this machine has"
        return (
            f"It needs about {cost.least_memory_bytes / 2**30:.2f} GiB of memory, and {limit} "
            f"{self.machine.capacity / 2**30:.2f} GiB."
        )
