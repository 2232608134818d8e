"""Holding a result against gates, and against an earlier result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mlaquant.config.gates import DEFAULT_REGRESSION, EVERY_TASK, Gates
from mlaquant.config.options import flag_of
from mlaquant.data.overlap import MAX_OVERLAP
from mlaquant.eval.results import MANDATORY_GATES, GateResult, Validation
from mlaquant.utils.errors import InputError, did_you_mean
from mlaquant.utils.progress import log

_ONLY_BASELINE = "Only the baseline has these, on the same problems or prompts: "
_OWN_REFERENCE = "the reference is a copy of the checkpoint. Give the model that it was made from"
_TOO_HARD = "the reference does no better than guessing. Choose a task that it can do, or give more problems"
_NO_DRAFTS = "the reference accepts no drafted token"
_NEVER_FINISHES = "the reference finishes under half of its answers. Raise --long-tokens"
_LEAST_TOKENS = 20
_BROKEN_KL = 1.0
"""The poorest honest checkpoint that was measured has a third of this."""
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
    no_signal: str | None = None
    """Why it says nothing about the checkpoint, if it does not."""

    @property
    def at_most(self) -> bool:
        return self.gate.startswith("max_")


def _figures(result: Validation) -> Iterator[_Figure]:
    text = unfit_text(result.distinct_tokens, result.calibration_overlap)
    itself = _OWN_REFERENCE if result.own_reference else None
    either, increase = itself or text, result.perplexity / result.reference_perplexity - 1
    yield _Figure("max_kl", "KL", result.kl, no_signal=either)
    yield _Figure("max_window_kl", "KL of the worst window", result.kl_worst_window, no_signal=either)
    yield _Figure("min_top1", "Top-1 agreement", result.top1_agreement, share=True, no_signal=either)
    if result.replies:  # on those it says how sure the reference is, and not how good
        yield _Figure("max_perplexity", "Perplexity on the built-in text", result.replies.built_in.perplexity)
    else:
        yield _Figure("max_perplexity", "Perplexity", result.perplexity, no_signal=text)
    yield _Figure("max_perplexity_increase", "Increase in perplexity", increase, True, relative=True, no_signal=either)
    for x in result.tasks:
        too_hard = None if x.beats_chance(x.reference_score) else _TOO_HARD
        neither = None if x.beats_chance(x.score) else too_hard
        yield _Figure("min_task_score", f"Score on {x.name}", x.score, True, x.name, x.digest, no_signal=neither)
        lost = x.reference_score - x.score
        yield _Figure(
            "max_task_drop", f"Drop on {x.name}", lost, True, x.name, relative=True, no_signal=itself or too_hard
        )
    steps = result.decode
    got, expected = (steps.draft_acceptance, steps.reference_draft_acceptance) if steps else (None, None)
    prompts = str([steps.prompt_lengths, len(steps.kl_by_step)]) if steps else ""
    yield _Figure("min_draft_acceptance", "Draft acceptance", got, share=True, digest=prompts, no_signal=text)
    drop = None if got is None or expected is None else expected - got
    no_signal = either or (_NO_DRAFTS if expected == 0 else None)
    yield _Figure("max_draft_drop", "Drop in draft acceptance", drop, share=True, relative=True, no_signal=no_signal)
    answers = result.long_answers
    no_signal = itself or (_NEVER_FINISHES if answers and not answers.reference_finishes else None)
    name, value = "Increase in unfinished answers", answers.increase if answers else None
    yield _Figure("max_unfinished_increase", name, value, share=True, relative=True, no_signal=no_signal)


def unfit_text(distinct_tokens: int | None, calibration_overlap: float) -> str | None:
    """Why no gate can pass on a text, if none can."""
    if distinct_tokens is not None and distinct_tokens < _LEAST_TOKENS:
        return "the text is only a few tokens, or repeats them. Give a longer one"
    if calibration_overlap >= MAX_OVERLAP:
        return f"about {calibration_overlap:.0%} of the text is in the calibration data. Give other text"
    return None


def _faults(result: Validation, gates: Gates) -> Iterator[GateResult]:
    faults: list[tuple[str, str]] = list(result.faults.items())
    kl = max(result.kl_median_window, result.replies.built_in.kl_median_window if result.replies else 0)
    if kl > _BROKEN_KL and gates.max_kl is None and not unfit_text(result.distinct_tokens, 0):
        errors = [0, *(layer.relative_error for layer in result.layers)]
        layer = max(range(len(result.layers)), key=lambda i: errors[i + 1] - errors[i], default=0)
        note = (
            f"The checkpoint is broken: its KL is {kl:.2f} in the median window, where rounding gives well under "
            f"{_BROKEN_KL:g}. The error of its hidden states grows most in layer {layer}."
        )
        faults.append(("outputs", note))
    for gate, note in faults:
        yield replace(GateResult.failure(gate, MANDATORY_GATES[gate], note), smoke_test=result.smoke_test)


def judge(result: Validation, gates: Gates, baseline: Validation | None = None) -> Validation:
    """The result with these gates' verdicts in place of any earlier ones. A gate without its figure fails."""
    verdicts = list(_faults(result, gates))
    verdicts += [
        _check(result, figure, figure.gate, limit)
        for figure in _figures(result)
        if (limit := _limit(gates, figure)) is not None
    ]
    measured = {task.name.lower() for task in result.tasks} | ({EVERY_TASK} if result.tasks else set())
    for gate in ("min_task_score", "max_task_drop"):
        for name, limit in gates.by_task(gate).items():
            if name.lower() not in measured:
                verdicts.append(_check(result, _Figure(gate, f"Score on {name}", None, True, name), gate, limit))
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


def _check(result: Validation, figure: _Figure, gate: str, limit: float) -> GateResult:
    value, note = None if figure.no_signal else figure.value, ""
    if figure.value is None:
        note = f"{figure.name} was not measured, and {flag_of(gate)} needs it."
    elif figure.no_signal:
        note = f"{figure.name} says nothing here, so {flag_of(gate)} has not passed: {figure.no_signal}."
    slack = _ROUNDING if figure.share else 0
    return GateResult(
        gate=gate,
        figure=figure.name,
        value=value,
        limit=limit,
        at_most=figure.at_most,
        share=figure.share,
        passed=value is not None and (value - limit if figure.at_most else limit - value) <= slack,
        smoke_test=(result.smoke_test and figure.task is None) or (gate == "max_perplexity" and bool(result.replies)),
        note=note,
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
            gate = _check(result, now, "baseline", limit)
            note = gate.note or f"{100 * tolerance:g}% worse than the baseline's {gate.shown(was.value)}"
            if not (now.task and now.no_signal):  # nobody asked for a gate on this very task
                yield replace(gate, note=note)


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
