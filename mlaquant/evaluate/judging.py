"""Holding a result against gates, and against an earlier result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mlaquant.errors import InputError, did_you_mean
from mlaquant.evaluate.metrics import Validation
from mlaquant.evaluate.results import GateResult
from mlaquant.gates import DEFAULT_REGRESSION, EVERY_TASK, Gates, flag_of
from mlaquant.progress import log

_ONLY_BASELINE = "Only the baseline has these, on the same problems or prompts: "
_ROUNDING = 1e-12
"""So that a drop from 0.9 to 0.85 is within 0.05."""


@dataclass(frozen=True)
class _Figure:
    gate: str
    name: str
    value: float | None
    share: bool = False
    task: str | None = None
    digest: str = ""
    """Figures with the same name and digest can be compared."""
    relative: bool = False
    """A difference from the reference. It may be near 0, so a share of it is no tolerance."""

    @property
    def at_most(self) -> bool:
        return self.gate.startswith("max_")


def _figures(result: Validation) -> Iterator[_Figure]:
    yield _Figure("max_kl", "KL", result.kl)
    yield _Figure("max_window_kl", "KL of the worst window", result.kl_worst_window)
    yield _Figure("min_top1", "Top-1 agreement", result.top1_agreement, share=True)
    yield _Figure("max_perplexity", "Perplexity", result.perplexity)
    increase = result.perplexity / result.reference_perplexity - 1
    yield _Figure("max_perplexity_increase", "Increase in perplexity", increase, share=True, relative=True)
    for x in result.tasks:
        yield _Figure("min_task_score", f"Score on {x.name}", x.score, True, x.name, x.digest)
        yield _Figure("max_task_drop", f"Drop on {x.name}", x.reference_score - x.score, True, x.name, relative=True)
    steps = result.decode
    got, expected = (steps.draft_acceptance, steps.reference_draft_acceptance) if steps else (None, None)
    prompts = str([steps.prompt_lengths, len(steps.kl_by_step)]) if steps else ""
    yield _Figure("min_draft_acceptance", "Draft acceptance", got, share=True, digest=prompts)
    drop = None if got is None or expected is None else expected - got
    yield _Figure("max_draft_drop", "Drop in draft acceptance", drop, share=True, relative=True)


def judge(result: Validation, gates: Gates, baseline: Validation | None = None) -> Validation:
    """The result with these gates' verdicts in place of any earlier ones. A gate without its figure fails."""
    verdicts = [
        _held(result, figure, figure.gate, limit)
        for figure in _figures(result)
        if (limit := _limit(gates, figure)) is not None
    ]
    measured = {task.name.lower() for task in result.tasks} | ({EVERY_TASK} if result.tasks else set())
    for gate in ("min_task_score", "max_task_drop"):
        for name, limit in gates.by_task(gate).items():
            if name.lower() not in measured:
                verdicts.append(_held(result, _Figure(gate, f"Score on {name}", None, True, name), gate, limit))
    result = replace(result, warnings=[x for x in result.warnings if not x.startswith(_ONLY_BASELINE)])
    if baseline:
        verdicts += _against(result, baseline, gates)
        if missing := [was.name for was, now in _paired(result, baseline) if not now]:
            warning = _ONLY_BASELINE + ", ".join(missing)
            log.warning("%s", warning)
            result = replace(result, warnings=[*result.warnings, warning])
    return replace(result, max_kl=gates.max_kl, gates=verdicts, passed=all(gate.passed for gate in verdicts))


def _limit(gates: Gates, figure: _Figure) -> float | None:
    if figure.task is None:
        limit: float | None = getattr(gates, figure.gate)
        return limit
    limits = {name.lower(): x for name, x in gates.by_task(figure.gate).items()}
    return limits.get(figure.task.lower(), limits.get(EVERY_TASK))


def _held(result: Validation, figure: _Figure, gate: str, limit: float, note: str = "") -> GateResult:
    value = figure.value
    return GateResult(
        gate=gate,
        figure=figure.name,
        value=value,
        limit=limit,
        at_most=figure.at_most,
        share=figure.share,
        passed=value is not None and (value - limit if figure.at_most else limit - value) <= _ROUNDING * figure.share,
        smoke_test=result.smoke_test and figure.task is None,
        note=f"{figure.name} was not measured, and {flag_of(gate)} needs it." if value is None else note,
    )


def _against(result: Validation, baseline: Validation, gates: Gates) -> Iterator[GateResult]:
    known = result.text_digest and baseline.text_digest
    if not known and not math.isclose(result.reference_perplexity, baseline.reference_perplexity, rel_tol=1e-3):
        note = "The baseline was measured on another text or reference: the reference's perplexity differs."
        yield GateResult.failure("baseline", "Same text as the baseline", note)
        return
    tolerance = DEFAULT_REGRESSION if gates.max_regression is None else gates.max_regression
    for was, now in _paired(result, baseline):
        if now and was.value is not None:
            limit = max(0, was.value * (1 + tolerance if now.at_most else 1 - tolerance))
            gate = _held(result, now, "baseline", limit)
            yield replace(gate, note=f"{100 * tolerance:g}% worse than the baseline's {gate.shown(was.value)}")


def _paired(result: Validation, baseline: Validation) -> Iterator[tuple[_Figure, _Figure | None]]:
    figures = {(x.name, x.digest): x for x in _figures(result) if x.value is not None}
    for was in _figures(baseline):
        if was.value is not None and not was.relative:
            yield was, figures.get((was.name, was.digest))


def require_tasks(gates: Gates, tasks: Sequence[str]) -> None:
    for name in gates.task_names:
        if name != EVERY_TASK and name.lower() not in map(str.lower, tasks):
            raise InputError(
                f"A gate names the task '{name}', which is not among --tasks ({', '.join(tasks)})."
                + did_you_mean(name, tasks)
            )
