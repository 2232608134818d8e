"""Gates: the limits that a checkpoint must keep, from flags or from a recipe."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlaquant.config.options import Config, File, Section, flag_of, key_of, option
from mlaquant.utils.errors import InputError, did_you_mean

EVERY_TASK = "*"
DEFAULT_REGRESSION = 0.05

TaskLimits = float | str | Mapping[str, float] | Sequence[float | str]
"""One limit for every task, or limits by task, as a mapping or as texts like `json=0.5`."""

_BY_TASK = ("min_task_score", "max_task_drop")
_LOSSES = ("max_perplexity_increase", "max_regression", "max_task_drop", "max_draft_drop", "max_unfinished_increase")
"""Nobody allows these to be 100% or more without saying so: a bare 5 more likely means 5%."""
_SHARES = ("min_top1", "min_draft_acceptance", "max_draft_drop", "max_unfinished_increase", *_BY_TASK)


class _Percent(float):
    """A limit that was written with a percent sign, and so stays unambiguous when it is read again."""


def _file(gate: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{flag_of(gate)} must name a file.")
    return os.fspath(value)


def _task_limits(gate: str, value: object) -> dict[str, float] | None:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        items = value if isinstance(value, list | tuple) else [value]
        pairs = [x.rpartition("=")[::2] if isinstance(x, str) else ("", x) for x in items]
    limits: dict[str, float] = {}
    for written, limit in pairs:
        name = str(written).strip() or EVERY_TASK
        if name.lower() in map(str.lower, limits):
            raise InputError(f"{flag_of(gate)} has two limits for '{name}'. Keep one.")
        limits[name] = _number(gate, limit)
    return limits or None


def _number(gate: str, value: object) -> float:
    """Texts count too: YAML reads 1e-3 as one, and people write 95%."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise InputError(f"{flag_of(gate)} must be a number, not a {type(value).__name__}.")
    try:
        text = str(value).strip()
        number = float(text[:-1] + "e-2" if text.endswith("%") else text)
    except ValueError:
        raise InputError(f"{flag_of(gate)} must be a number, such as 0.05 or 5%.") from None
    is_percent = text.endswith("%") or isinstance(value, _Percent)
    if gate in _LOSSES and 1 <= number < math.inf and not is_percent:
        raise InputError(
            f"{flag_of(gate)} {text} is ambiguous: as a share, it is {number:.0%}. "
            f"For {number:g} percent, write {number:g}% or {number / 100:g}."
        )
    if gate == "max_perplexity" and (is_percent or number < 1):
        raise InputError(f"No perplexity is {text}. For a share of the reference's, use --max-perplexity-increase.")
    if gate in _SHARES and not 0 <= number <= 1:
        raise InputError(f"{flag_of(gate)} must be from 0 to 1, or from 0% to 100%, not {value}.")
    if not 0 <= number < math.inf:
        raise InputError(f"{flag_of(gate)} must be a finite number, 0 or more, not {value}.")
    return _Percent(number) if is_percent and number >= 1 else number


def _limit(help: str) -> Any:
    return option(Section.GATES, help, metavar="X", parse=_number)


def _limit_by_task(help: str) -> Any:
    return option(Section.GATES, f"{help} Implies --tasks.", metavar="[TASK=]X", parse=_task_limits)


@dataclass(frozen=True, kw_only=True)
class Gates(Config):
    """The limits that a checkpoint must keep. It is false if none is set."""

    max_kl: float | None = _limit("Exit 1 if the mean KL divergence from the reference is above this.")
    max_window_kl: float | None = _limit("The highest KL of any one sequence.")
    min_top1: float | None = _limit("The least top-1 agreement, such as 0.9 or 90%.")
    max_perplexity: float | None = _limit("The highest perplexity.")
    max_perplexity_increase: float | None = _limit("The most that it may be above the reference's, such as 2%.")
    min_task_score: TaskLimits | None = _limit_by_task("The least score, on every task or on one.")
    max_task_drop: TaskLimits | None = _limit_by_task("The most that a score may be below the reference's.")
    min_draft_acceptance: float | None = _limit("The least share of drafted tokens accepted. Implies --draft mtp.")
    max_draft_drop: float | None = _limit("The most that it may be below the reference's. Implies --draft mtp.")
    max_unfinished_increase: float | None = _limit(
        "The most that the share of long answers that loop or never end may rise. Implies --long-answers."
    )
    baseline: File | None = option(
        Section.GATES, "An earlier report, --json output or validated checkpoint.", metavar="FILE", parse=_file
    )
    max_regression: float | None = _limit(
        f"How much worse than the baseline's a figure may be. [default: {DEFAULT_REGRESSION:.0%}]"
    )

    def __bool__(self) -> bool:
        return bool(self.settings())

    @classmethod
    def from_mapping(cls, settings: object) -> "Gates":
        """From a recipe's or a function's `gates`. Keys ignore letter case, and take - for _."""
        if isinstance(settings, Gates):
            return settings
        if not isinstance(settings, Mapping | None):
            raise InputError("'gates' must hold lines of 'key: value', such as 'max_kl: 0.05'.")
        return cls().override(settings or {})

    def override(self, settings: Mapping[Any, Any]) -> "Gates":
        """These gates with the given ones in place of their own. None leaves a gate as it is."""
        known, given = list(self.options()), dict[str, Any]()
        for written, value in settings.items():
            if (key := key_of(written)) not in known:
                raise InputError(f"Unknown gate '{written}'.{did_you_mean(key, known)} The gates: {', '.join(known)}.")
            if key in given:
                raise InputError(f"The gate '{key}' is given twice. Keep one.")
            given[key] = value
        return Gates(**self.settings() | {key: value for key, value in given.items() if value is not None})

    def settings(self) -> dict[str, Any]:
        """Those that are set, as `from_mapping` takes them."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def by_task(self, gate: str) -> dict[str, float]:
        """The limits of `min_task_score` or `max_task_drop`. `EVERY_TASK` stands for the tasks not named."""
        return dict(getattr(self, gate) or {})

    @property
    def task_names(self) -> list[str]:
        return list(dict.fromkeys(name for gate in _BY_TASK for name in self.by_task(gate)))

    @property
    def needs_text(self) -> bool:
        return bool(self.settings().keys() - set(_BY_TASK))

    @property
    def needs_draft(self) -> bool:
        return self.min_draft_acceptance is not None or self.max_draft_drop is not None
