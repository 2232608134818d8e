"""Checkpoints whose KL we measured, which reports set beside a result to give it a scale."""

from typing import NamedTuple


class Example(NamedTuple):
    kl: float
    """As docs/benchmarks.md has it, with its method."""
    what: str


EXAMPLES = (
    Example(0.00023, "an unquantized 16M model served by vLLM in BF16"),
    Example(0.0021, "a 16M model's experts in calibrated NVFP4"),
    Example(0.025, "Granite 1B in calibrated NVFP4"),
    Example(0.094, "Granite 1B in NVFP4 without data"),
    Example(0.234, "Granite 1B in INT4 g128 without data"),
    Example(0.306, "Granite 1B without a quarter of its experts"),
    Example(0.87, "a 16M model whose experts' codes are swapped"),
)
"""From the least KL up."""
MEANING = (
    "On text that the reference would write, a KL of 0.01 raises the perplexity by 1%, and one of 0.1 by about 10%. "
    "The examples are small models on their own kinds of text. A KL depends on the model and the text, so they give "
    "only a scale, and do not predict a task's score."
)


def placed(kl: float) -> str:
    """The examples on either side of a KL, in words."""
    below, above = [x for x in EXAMPLES if x.kl <= kl][-1:], [x for x in EXAMPLES if x.kl > kl][:1]
    word = "between" if below and above else "above" if below else "below"
    return f"{word} {' and '.join(f'{x.kl:g} ({x.what})' for x in below + above)}"
