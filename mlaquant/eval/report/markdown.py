"""A summary in GitHub's Markdown. Text that is not ours goes in as code, where no link, mention or tag forms."""

from collections.abc import Iterable, Iterator

from rich.filesize import decimal

from mlaquant.checkpoint.files import REPORT_MARK
from mlaquant.eval.comparison import Candidate, Comparison
from mlaquant.eval.examples import MEANING
from mlaquant.eval.report.wording import SMOKE_TEST, among_examples, built_in_figures, figure, measured_on, verdict
from mlaquant.eval.results import TaskReport
from mlaquant.formats.mix import mix_table
from mlaquant.utils.quoting import code, table

_SIGNS = {"passed": "✅", "failed": "❌", "open": "⚪"}


def markdown(comparison: Comparison) -> str:
    overall = verdict(comparison.checkpoints)
    results = [x.validation for x in comparison.checkpoints if x.validation]
    tokens = f", on {measured_on(results[0])}" if results else ""
    parts = [
        REPORT_MARK,
        f"## {_SIGNS[overall.tone]} mlaquant: {overall.title}",
        f"{overall.detail} Compared with {code(comparison.reference)}{tokens}.",
        *([f"> {SMOKE_TEST}"] if results and results[0].smoke_test else []),
        table(
            ("Checkpoint", "Verdict", "Size", "KL", "Worst window", "Top-1", "Perplexity"),
            *(_row(candidate) for _, candidate in comparison.ranked),
        ),
        *_ranking(comparison),
    ]
    for candidate in comparison.checkpoints:
        if own := list(_details(candidate)):
            parts += [f"### {code(candidate.name)}", *own]
    if results:
        rows = [(kl, code(name) if own else name) for kl, name, own in among_examples(comparison.checkpoints)]
        parts += ["### What the KL means", MEANING, table(("KL", "Checkpoint or example"), *rows)]
    return "\n\n".join(parts) + "\n"


def task_table(tasks: Iterable[TaskReport], checkpoint_title: str) -> str:
    rows = [(code(x.name), f"{x.samples:,}", f"{x.reference_score:.1%}", f"{x.score:.1%}", x.points) for x in tasks]
    return table(("Task", "Problems", "Reference", checkpoint_title, "Points (95% interval)"), *rows)


def _row(candidate: Candidate) -> tuple[str, ...]:
    own, size = verdict([candidate]), decimal(candidate.bytes, precision=2) if candidate.bytes else ""
    start = (code(candidate.name), f"{_SIGNS[own.tone]} {own.title}", size)
    if not (x := candidate.validation):
        return (*start, "", "", "", "")
    perplexity = f"{figure(x.reference_perplexity, 4)} → {figure(x.perplexity, 4)}"
    return (*start, figure(x.kl), figure(x.kl_worst_window), f"{x.top1_agreement:.1%}", perplexity)


def _ranking(comparison: Comparison) -> Iterator[str]:
    measured = [(x, x.validation) for _, x in comparison.ranked if x.validation]
    if len(comparison.checkpoints) > 1 and measured:
        rows = [(str(x.rank), code(x.name), x.behind.shown if x.behind else "", x.loads_in) for x, _ in measured]
        yield table(("Rank", "Checkpoint", "KL above the one before (paired 95% interval)", "Engines"), *rows)
    if comparison.texts:
        by_text = [(code(x.name), *(figure(text.kl) for text in result.texts)) for x, result in measured]
        yield table(("KL on", *map(code, comparison.texts)), *by_text)


def _details(candidate: Candidate) -> Iterator[str]:
    if gates := candidate.gates:
        rows = [
            (
                "✅ passed" if x.passed else "❌ failed",
                code(x.figure),
                x.shown(x.value),
                x.bound,
                code(x.note) if x.note else "",
            )
            for x in gates
        ]
        yield table(("Verdict", "Gate", "Measured", "Limit", "Note"), *rows)
    if candidate.mix:
        yield mix_table(candidate.mix)
    if not (result := candidate.validation):
        return
    if result.replies:
        yield built_in_figures(result)
    if result.tasks:
        yield task_table(result.tasks, "Checkpoint")
    if steps := result.decode:
        got, expected = steps.draft_acceptance, steps.reference_draft_acceptance
        draft = "" if got is None or expected is None else f" Draft acceptance is {got:.1%}, from {expected:.1%}."
        yield f"KL while decoding is {figure(steps.kl)}.{draft}"
    if result.long_answers:
        yield f"{result.long_answers.summary}."
    if result.warnings:
        yield "\n".join(f"- ⚠️ {code(warning)}" for warning in result.warnings)
