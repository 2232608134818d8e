"""Long sampled answers of both models, and how many of them loop or never end."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from mlaquant.checkpoint.files import digest_of
from mlaquant.config.evaluation import LONG_SAMPLES, LONG_TOKENS, EvalConfig
from mlaquant.eval.results import LongAnswersReport
from mlaquant.eval.tasks.paired import paired_interval
from mlaquant.eval.tasks.problems import TEXT, Problem
from mlaquant.eval.tasks.prompting import Prompter
from mlaquant.runtime.sampling import SamplingParams
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import Progress

if TYPE_CHECKING:
    from mlaquant.runtime.session import Session

_TEMPERATURE, _TOP_P = 0.6, 0.95
"""As reasoning models are usually served. Greedy answers loop in the best of them."""
LOOP_TOKENS, _LOOP_ROUNDS = 256, 3
_CHECK_EVERY = 64
_QUESTIONS = (
    "How many whole numbers from 1 to {large} have digits that add up to {small}? Check your count in a second way.",
    "Find the last three digits of {small} to the power of {large}, and show every step.",
    "In how many ways can {medium} cents be paid with coins of 1, 5, 10 and 25 cents? Explain your count.",
    "Find all pairs of positive integers with x^2 - y^2 = {large}, or prove that there are none.",
    "A fair die is rolled until the sum exceeds {small}. Work out the likeliest final sum, and its probability.",
    "Write a Python function for the {medium}th number whose only prime factors are 2, 3 and 5. Prove it right.",
    "{medium} people stand in a circle, and every {small}th one leaves until one remains. Who is it, and why?",
    "Jugs hold {medium} and {small} litres. Can they measure out exactly 1 litre? Give the fewest steps, or a proof.",
)

Outcome = Literal["ended", "looped", "cut_off"]


@dataclass(frozen=True)
class LongAnswers:
    prompts: list[list[int]]
    max_tokens: int
    end_tokens: list[int]
    seed: int

    @classmethod
    def of(cls, config: EvalConfig, prompter: Prompter, context: int) -> LongAnswers:
        numbers, prompts = random.Random(config.seed), []
        for index in range(config.long_samples or LONG_SAMPLES):
            small, medium, large = numbers.randint(7, 19), numbers.randint(24, 99), numbers.randint(1000, 9999)
            question = _QUESTIONS[index % len(_QUESTIONS)].format(small=small, medium=medium, large=large)
            prompts.append(prompter.prompt(Problem("", question, TEXT, None), "a long answer", thinking=True))
        room = context - max(map(len, prompts))
        if room < (config.long_tokens or 1):
            raise InputError(
                f"The model's context of {context} ('max_position_embeddings') leaves {max(room, 0)} tokens for a long "
                "answer. Lower --long-tokens, or drop --long-answers."
            )
        return cls(prompts, config.long_tokens or min(LONG_TOKENS, room), sorted(prompter.end_tokens), config.seed)

    @property
    def digest(self) -> str:
        return digest_of(vars(self))

    def run(self, session: Session, progress: Progress) -> list[tuple[Outcome, int]]:
        """How each answer ends, and its length. One that loops is stopped. Both models get the same random numbers."""

        def finished(_: int, answer: list[int]) -> bool:
            stops = not len(answer) % _CHECK_EVERY and loops(answer)
            if stops or answer[-1] in self.end_tokens or len(answer) == self.max_tokens:
                progress.advance(1, "long answers")
            return stops

        sampling = SamplingParams(temperature=_TEMPERATURE, top_p=_TOP_P, seed=self.seed)
        answers = session.generate(
            self.prompts, self.max_tokens, end_tokens=self.end_tokens, finished=finished, sampling=sampling
        )
        return [("ended" if x[-1] in self.end_tokens else "looped" if loops(x) else "cut_off", len(x)) for x in answers]

    def report(
        self, reference: Sequence[tuple[Outcome, int]], checkpoint: Sequence[tuple[Outcome, int]]
    ) -> LongAnswersReport:
        expected, got = ([outcome for outcome, _ in answers] for answers in (reference, checkpoint))
        ended = [(a == "ended", b == "ended") for a, b in zip(expected, got, strict=True)]
        only_checkpoint, only_reference = ended.count((True, False)), ended.count((False, True))
        low, high = paired_interval(only_checkpoint, only_reference, len(got))
        return LongAnswersReport(
            digest=self.digest,
            samples=len(got),
            max_tokens=self.max_tokens,
            reference_looped=expected.count("looped"),
            looped=got.count("looped"),
            reference_cut_off=expected.count("cut_off"),
            cut_off=got.count("cut_off"),
            reference_mean_tokens=sum(length for _, length in reference) / len(got),
            mean_tokens=sum(length for _, length in checkpoint) / len(got),
            increase=(only_checkpoint - only_reference) / len(got),
            increase_low=low,
            increase_high=high,
        )


def loops(tokens: list[int]) -> bool:
    """Whether the end is one run of tokens over and over: at least three times, and for at least 256 tokens."""
    if len(tokens) < LOOP_TOKENS:
        return False
    for period in range(1, len(tokens) // _LOOP_ROUNDS + 1):
        span = max(LOOP_TOKENS, _LOOP_ROUNDS * period)
        if tokens[-1] == tokens[-1 - period] and tokens[-span:-period] == tokens[period - span :]:
            return True
    return False


def caveats(report: LongAnswersReport) -> Iterator[str]:
    if not report.reference_finishes:
        yield (
            f"The reference finishes under half of its long answers within {report.max_tokens} tokens, so they cannot "
            "show a loss. Raise --long-tokens, if it is a chat model and its context has room"
        )
    elif report.increase_low > 0:
        yield f"The checkpoint finishes fewer long answers than the reference, beyond chance. {report.summary}"
