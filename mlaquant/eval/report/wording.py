"""What the three kinds of report say alike."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from mlaquant.eval.comparison import Candidate
from mlaquant.eval.examples import EXAMPLES
from mlaquant.eval.results import Validation

SMOKE_TEST = (
    "A smoke test. For figures to quote, and gates that count towards a push, give the source and enough --text."
)
# Controls, halves of characters, what XML forbids, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Verdict:
    tone: Literal["passed", "failed", "open"]
    title: str
    detail: str


def verdict(candidates: list[Candidate]) -> Verdict:
    gates = [gate for candidate in candidates for gate in candidate.gates]
    if failed := sum(not candidate.passed for candidate in candidates):
        if len(candidates) > 1:
            return Verdict("failed", "Failed", f"{failed} of {len(candidates)} checkpoints failed.")
        failed = sum(not gate.passed for gate in gates)
        return Verdict("failed", "Failed", f"{failed} of {counted(len(gates), 'gate')} failed.")
    if not gates:
        return Verdict("open", "No gates", "Measured, but no limit was set to pass or fail.")
    held = "The gate held" if len(gates) == 1 else f"All {len(gates)} gates held"
    if any(gate.smoke_test for gate in gates):
        return Verdict("open", "Smoke test passed", f"{held}, but only in a smoke test.")
    return Verdict("passed", "Passed", f"{held}.")


def measured_on(result: Validation) -> str:
    size = f"{counted(result.samples, 'window')} of {counted(result.seq_len, 'token')}"
    return f"{size} of the reference's own held-out replies" if result.replies else size


def built_in_figures(result: Validation) -> str:
    """A sentence on what was measured beside the replies, or nothing."""
    if not result.replies:
        return ""
    x = result.replies.built_in
    return (
        f"On a short built-in text, the KL is {figure(x.kl)}, and the perplexity goes from "
        f"{figure(x.reference_perplexity, 4)} to {figure(x.perplexity, 4)}."
    )


def among_examples(candidates: list[Candidate]) -> list[tuple[str, str, bool]]:
    """The measured checkpoints and the examples, in order of KL: that, the name, and whether it is a checkpoint."""
    rows = [(x.validation.kl, figure(x.validation.kl), x.name, True) for x in candidates if x.validation]
    return [row[1:] for row in sorted(rows + [(x.kl, f"{x.kl:g}", x.what, False) for x in EXAMPLES])]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure(value: float, digits: int = 3) -> str:
    """Format to significant digits, with an exponent only where there would be a row of zeros."""
    if not 1e-5 <= abs(value) < 1e7:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def escape_controls(text: str) -> str:
    """Replace each character that a page cannot show, or XML hold, by its escape in Python."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
