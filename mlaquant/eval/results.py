"""The result of a validation, and its parts. The field names are keys in --json and in stored files."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from mlaquant.config.options import flag_of

Fault = Literal["weights", "config", "tokenizer"]
MANDATORY_GATES = {
    "weights": "Same weights as the reference",
    "config": "Same settings as the reference",
    "tokenizer": "Same tokenizer as the reference",
    "outputs": "Outputs near the reference's",
    "finite": "Finite outputs",
    "readable": "Readable, and of the reference's model",
}
"""The gates that every checkpoint must pass. A result lists them only where they fail."""
_VERDICTS = {
    None: "The server agrees with our runtime, and the file with the reference.",
    "file": "The file is at fault: it is far from the reference in our runtime too, and the server runs it as we do.",
    "engine": "The engine is at fault, if it serves this very file: our runtime runs the file well, and it differs.",
    "both": "The file is far from the reference in our runtime, and the server differs from our runtime as well.",
}
_GARBAGE_DISTANCE = 0.25
_OTHER_WEIGHTS = "It is nearer to the reference: it may run other weights, or leave W4A4's activations unrounded."
_MORE_ROUNDING = "It may round activations or the KV cache, or have noisy kernels; --max-distance allows for that."


@dataclass(frozen=True, kw_only=True)
class DecodeReport:
    """KL is KL(reference ‖ checkpoint) over the full vocabulary, along the reference's greedy answers."""

    kl: float
    kl_standard_error: float | None
    """From the spread of the prompts' means; None with one prompt."""
    kl_by_step: list[float]
    """Step 0 comes from the prefill, and the others through the cache."""
    kl_by_prompt: list[float]
    top1_agreement: float
    prompt_lengths: list[int]
    first_differences: list[int | None]
    """For each prompt, the step at which the models' own greedy answers part; None if they never do."""
    draft_acceptance: float | None
    reference_draft_acceptance: float | None


@dataclass(frozen=True, kw_only=True)
class LongAnswersReport:
    """An answer is unfinished if it loops, or is cut off at `max_tokens`."""

    digest: str
    """A hash of the prompts, the limit and the seed."""
    samples: int
    max_tokens: int
    reference_looped: int
    looped: int
    reference_cut_off: int
    cut_off: int
    reference_mean_tokens: float
    mean_tokens: float
    increase: float
    """The checkpoint's share of unfinished answers less the reference's."""
    increase_low: float
    increase_high: float
    """The ends of the paired 95% confidence interval."""

    @property
    def reference_finishes(self) -> bool:
        return 2 * (self.reference_looped + self.reference_cut_off) <= self.samples

    @property
    def summary(self) -> str:
        return (
            f"Of {self.samples} long answers, {self.looped} loop and {self.cut_off} are cut off at {self.max_tokens:,} "
            f"tokens, against the reference's {self.reference_looped} and {self.reference_cut_off}"
        )


@dataclass(frozen=True, kw_only=True)
class Flip:
    """A problem that only one model got right."""

    place: str
    prompt: str
    lost: bool
    reference_reply: str
    reply: str


@dataclass(frozen=True, kw_only=True)
class TaskReport:
    """Scores are the shares of problems answered right."""

    name: str
    digest: str
    """A hash of the prompts, answers and token limits. Scores with the same digest can be compared."""
    samples: int
    reference_score: float
    score: float
    difference: float
    """The checkpoint's score less the reference's."""
    difference_low: float
    difference_high: float
    """The ends of the paired 95% confidence interval."""
    lost: int
    """Problems that only the reference got right."""
    gained: int
    reference_cut_off: int
    cut_off: int
    """Replies that were still going at the token limit."""
    chance: float = 0.0
    """The score of guessing."""
    flips: list[Flip] = field(default_factory=list)
    """The first few. They quote the user's data, so they are never stored."""

    def beats_chance(self, score: float) -> bool:
        """By two standard errors."""
        return score > self.chance + 2 * math.sqrt(self.chance * (1 - self.chance) / self.samples)

    @property
    def points(self) -> str:
        return f"{100 * self.difference:+.1f} ({100 * self.difference_low:+.1f} to {100 * self.difference_high:+.1f})"


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """How near two sets of top log-probabilities are. A distance is 0 if they are equal, and 1 at most."""

    distance: float
    top1_agreement: float
    worst_prompt: int
    worst_prompt_distance: float
    prefill_distance: float
    decode_distance: float | None
    """None if no step past a request's first could be compared."""


@dataclass(frozen=True, kw_only=True)
class EndpointReport:
    url: str
    model: str
    steps: int
    """The steps on which all three pairs were compared."""
    runtime_to_reference: Agreement
    server_to_runtime: Agreement
    server_to_reference: Agreement
    max_distance: float
    fault: Literal["file", "engine", "both"] | None
    conclusive: bool = True
    """False if the server passes, but one with the reference would too."""

    @property
    def verdict(self) -> str:
        if self.fault is None and not self.conclusive:
            return "The server shows no fault, but the file is too near the reference to tell which of them it runs."
        if self.fault == "engine" and self.server_to_runtime.distance < _GARBAGE_DISTANCE:
            nearer = self.server_to_reference.distance < self.server_to_runtime.distance
            return f"{_VERDICTS[self.fault]} {_OTHER_WEIGHTS if nearer else _MORE_ROUNDING}"
        return _VERDICTS[self.fault]


@dataclass(frozen=True, kw_only=True)
class GateResult:
    """One figure, held against one limit."""

    gate: str
    """The field of `Gates` that set the limit, `endpoint`, or one of `MANDATORY_GATES`."""
    figure: str
    """What was measured, in words."""
    value: float | None
    """None if it could not be measured; `note` then says why."""
    limit: float | None
    at_most: bool
    """Whether the limit is an upper one."""
    share: bool = False
    """Whether the figure reads best as a percentage."""
    passed: bool
    smoke_test: bool
    """Whether the figure comes from a smoke test. Task scores do not depend on the text."""
    note: str = ""

    @classmethod
    def failure(cls, gate: str, figure: str, note: str) -> "GateResult":
        """Of a gate that has no figure to hold against a limit."""
        return cls(
            gate=gate, figure=figure, value=None, limit=None, at_most=True, passed=False, smoke_test=False, note=note
        )

    @classmethod
    def not_finite(cls, message: str) -> "GateResult":
        return cls.failure("finite", MANDATORY_GATES["finite"], message)

    def shown(self, number: float | None) -> str:
        return "none" if number is None else f"{100 * number:.4g}%" if self.share else f"{number:.5g}"

    @property
    def bound(self) -> str:
        if self.limit is None:
            return "none"
        return f"{'at most' if self.at_most else 'at least'} {self.shown(self.limit)}"

    def sentence(self) -> str:
        if self.value is None or self.gate == "endpoint":
            return self.note
        side = "within" if self.passed else "above" if self.at_most else "below"
        limit = self.shown(self.limit)
        source = f"{limit} ({self.note})" if self.note else f"{flag_of(self.gate)} {limit}"
        return f"{self.figure} {self.shown(self.value)} is {side} {source}."


@dataclass(frozen=True)
class Guess:
    text: str
    probability: float


@dataclass(frozen=True)
class Piece:
    """A token of the text, and what both models expected in its place."""

    text: str
    kl: float
    reference: list[Guess]
    checkpoint: list[Guess]


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    window: int
    start: int
    """The position of its first piece."""
    kl: float
    lead: str
    """Some of the text before it."""
    pieces: list[Piece]


@dataclass(frozen=True, kw_only=True)
class ExpertsReport:
    layer: int
    load: list[int]
    """How many tokens chose each expert, in the reference."""
    error: list[float | None]
    """Of each expert's output, relative to the reference's on the same inputs. None if it is not finite."""


@dataclass(frozen=True, kw_only=True)
class Details:
    """Measured only for a report. It quotes the user's text, so it is never recorded."""

    kl_by_position: list[float]
    kl_by_window: list[float]
    kl_by_layer: list[float]
    """Between the predictions that the heads make from the states after each layer."""
    layer_tokens: int
    """The size of the sample behind `kl_by_layer`."""
    experts: list[ExpertsReport]
    excerpts: list[Excerpt]


@dataclass(frozen=True)
class LayerReport:
    layer: int
    relative_error: float
    """The root mean square, over a sample of the tokens, of |h - h_ref| / |h_ref|, after this layer."""
    router_agreement: float | None
    """The share of the reference's chosen experts that the checkpoint chose too; None in a dense layer."""


@dataclass(frozen=True, kw_only=True)
class BuiltInFigures:
    """On the built-in text, as those of `Validation` of the same names."""

    kl: float
    kl_median_window: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float


@dataclass(frozen=True, kw_only=True)
class Replies:
    """The replies of the reference that a result was measured on, and what was measured beside them."""

    reference: str
    """Its fingerprint."""
    seed: int
    sampled_tokens: int
    tokens: str
    """Packed, so that a later run with this one as its baseline measures on the same."""
    built_in: BuiltInFigures


@dataclass(frozen=True, kw_only=True)
class TextFigures:
    """On the sequences of one of several texts."""

    name: str
    """Of a file, without its folder."""
    samples: int
    kl: float
    kl_standard_error: float | None


@dataclass(frozen=True, kw_only=True)
class Validation:
    """KL is KL(reference ‖ checkpoint) in nats per token, over the full vocabulary."""

    kl: float
    kl_standard_error: float | None
    """From the spread of the sequences' means; None with one sequence."""
    kl_median_window: float
    kl_worst_window: float
    worst_window: int
    kl_p99_token: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float
    layers: list[LayerReport]
    samples: int
    seq_len: int
    smoke_test: bool
    """True if it counts for no push: on the built-in text or a short one, or of a rewritten copy of the reference."""
    warnings: list[str]
    simulated: list[str] = field(default_factory=list)
    """What was rounded beside the weights: `activations`, `kv_cache`."""
    sink_layer: int | None = None
    """The layer in which the reference turns first tokens into attention sinks, if it does."""
    lost_sinks: float | None = None
    """The share of first tokens that the checkpoint does not turn into one."""
    max_kl: float | None = None
    passed: bool = True
    """False if a gate failed, or if the comparison with a server found a fault."""
    decode: DecodeReport | None = None
    tasks: list[TaskReport] = field(default_factory=list)
    long_answers: LongAnswersReport | None = None
    endpoint: EndpointReport | None = None
    gates: list[GateResult] = field(default_factory=list)
    text_digest: str | None = None
    """A hash of the tokens. Results with the same one can be compared."""
    faults: dict[Fault, str] = field(default_factory=dict)
    """What is broken. Each fails the checkpoint, whatever the gates."""
    distinct_tokens: int | None = None
    """How many tokens follow a run of tokens that is new in the text."""
    calibration_overlap: float = 0.0
    """The share of the text that the checkpoint was calibrated on."""
    own_reference: bool = False
    """Whether the reference is the checkpoint, or a copy of it."""
    replies: Replies | None = None
    """None if the text was given, or is the built-in one."""
    details: Details | None = None
    """Measured only for a report."""
    kl_by_window: list[float] = field(default_factory=list)
    """Each sequence's mean. Results on the same tokens are paired by these."""
    texts: list[TextFigures] = field(default_factory=list)
    """Empty unless several texts were measured."""

    def for_storing(self) -> "Validation":
        """Without what tells of a server, or quotes or names the user's data."""
        tasks = [replace(x, flips=[]) for x in self.tasks]
        passed = all(gate.passed for gate in self.gates)
        return replace(self, passed=passed, tasks=tasks, endpoint=None, details=None, texts=[])
