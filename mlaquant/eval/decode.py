"""KL step by step through the cache, with one model in memory at a time."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import torch
from torch import Tensor

from mlaquant.checkpoint.files import require_room
from mlaquant.config.evaluation import DECODE_SAMPLES, DECODE_TOKENS, MetricsConfig
from mlaquant.eval.metrics import kl_divergence, standard_error
from mlaquant.eval.reference_cache import ReferenceCache
from mlaquant.eval.results import DecodeReport
from mlaquant.eval.store.logits_file import TOP_TOKENS, Answer, Passage, Top
from mlaquant.formats.floats import all_finite
from mlaquant.utils.errors import CheckFailed, InputError
from mlaquant.utils.records import parse_record

if TYPE_CHECKING:
    from mlaquant.runtime.session import Session

CACHED_TOKENS = 2**17
"""Prompts are decoded together only while a cache of this many tokens gives each the room of the longest."""
_LEAST_ACCEPTANCE = 0.05


@dataclass(frozen=True)
class Prompts:
    ids: list[list[int]]
    """The shortest come first."""
    steps: int

    def batches(self) -> Iterator[slice]:
        first = 0
        for index, prompt in enumerate(self.ids):
            if index > first and (index + 1 - first) * (len(prompt) + self.steps) > CACHED_TOKENS:
                yield slice(first, index)
                first = index
        yield slice(first, len(self.ids))


def cut_prompts(sequences: Tensor, context: int, config: MetricsConfig) -> Prompts:
    """The starts of the sequences in turn, at evenly spread lengths, so that a batch is ragged as it is in service.

    A prompt that is longer than a sequence goes on with the next, and after the last with the first.
    """
    (rows, seq_len), reach = sequences.shape, config.decode_context
    steps = config.decode_tokens or max(1, min(DECODE_TOKENS, context // 2, (reach or context) // 2))
    limit = f"the model's context of {context} ('max_position_embeddings')"
    if reach and reach > context:
        raise InputError(f"--decode-context {reach} is past {limit}.")
    longest = min(reach - steps if reach else seq_len, context - steps - 1)  # a server may keep the last position
    if longest < 1:
        limit = f"--decode-context {reach}" if reach else limit
        raise InputError(f"--decode-tokens {steps} leaves no room for a prompt in {limit}. Lower it.")
    if longest > sequences.numel():  # a model would copy from a text that is repeated
        raise InputError(
            f"--decode-context {reach} needs {longest:,} tokens of text, and the sequences hold {rows} x {seq_len:,}. "
            "Lower it, or measure on more sequences."
        )
    count, tokens = config.decode_samples or DECODE_SAMPLES, sequences.flatten()
    cuts = [(index % rows * seq_len, math.ceil(longest * (index + 1) / count)) for index in range(count)]
    return Prompts([tokens.roll(-start)[:length].tolist() for start, length in dict.fromkeys(cuts)], steps)


def require_spill_room(prompts: Prompts, vocabulary: int) -> None:
    note = "The reference's logits wait there; set TMPDIR, or lower --decode-samples or --decode-tokens."
    require_room(Path(tempfile.gettempdir()), 4 * len(prompts.ids) * prompts.steps * vocabulary, note)


class Decoding:
    """Compares the reference's decoding, then the checkpoint's. The reference's logits wait in `spill` as float32."""

    def __init__(self, prompts: Prompts, spill: IO[bytes]) -> None:
        self._prompts, self._spill = prompts, spill
        self._kl = torch.full((len(prompts.ids), prompts.steps), math.nan, dtype=torch.float64)

    def run_reference(self, session: Session) -> None:
        self._reference, self._reference_acceptance = self._generate(session)
        for prompt, step, logits in self._follow(session, self._reference):
            if not all_finite(logits):
                raise InputError(f"The reference gives NaN or infinity at step {step} of prompt {prompt}.")
            self._spill.write(logits.cpu().numpy().tobytes())

    def save_reference(self, cache: ReferenceCache) -> None:
        size = self._spill.seek(0, os.SEEK_END)
        cache.write(json.dumps([[asdict(x) for x in self._reference], self._reference_acceptance]).encode())
        self._spill.seek(0)
        for _ in self._prompts.ids:
            cache.write(self._spill.read(size // len(self._prompts.ids)))

    def load_reference(self, cache: ReferenceCache) -> None:
        answers, self._reference_acceptance = json.loads(cache.read())
        self._reference = parse_record(list[Answer], answers, "The reference's cache", "Pass --no-cache.")
        for _ in self._prompts.ids:
            self._spill.write(cache.read())

    def run_checkpoint(self, session: Session) -> None:
        self._checkpoint, self._acceptance = self._generate(session)
        for prompt, step, logits in self._follow(session, self._checkpoint):
            if not all_finite(logits):
                raise CheckFailed(f"The checkpoint gives NaN or infinity at step {step} of prompt {prompt}.")
            stored = torch.frombuffer(bytearray(self._spill.read(logits.nbytes)), dtype=torch.float32)
            expected, got = stored.to(logits.device).double().log_softmax(-1), logits.double().log_softmax(-1)
            self._kl[prompt, step] = kl_divergence(expected, got)

    def passages(self) -> list[Passage]:
        return [Passage(*parts) for parts in zip(self._prompts.ids, self._reference, self._checkpoint, strict=True)]

    def report(self) -> DecodeReport:
        means, pairs = self._kl.mean(1), list(zip(self._reference, self._checkpoint, strict=True))
        same = sum(x.tokens[0] == y.tokens[0] for a, b in pairs for x, y in zip(a.top, b.top, strict=True))
        return DecodeReport(
            kl=float(means.mean()),
            kl_standard_error=standard_error(means),
            kl_by_step=self._kl.mean(0).tolist(),
            kl_by_prompt=means.tolist(),
            top1_agreement=same / self._kl.numel(),
            prompt_lengths=[len(prompt) for prompt in self._prompts.ids],
            first_differences=[_first_difference(a.tokens, b.tokens) for a, b in pairs],
            draft_acceptance=self._acceptance,
            reference_draft_acceptance=self._reference_acceptance,
        )

    def _generate(self, session: Session) -> tuple[list[Answer], float | None]:
        """Answer greedily. Answers run on past an end token, so that every step has the same prompts behind it."""
        prompts = self._prompts
        answers = [x for batch in prompts.batches() for x in session.generate(prompts.ids[batch], prompts.steps)]
        return [Answer(tokens, [Top([], [])] * len(tokens)) for tokens in answers], session.draft_acceptance

    def _follow(self, session: Session, answers: list[Answer]) -> Iterator[tuple[int, int, Tensor]]:
        """Each step's logits along the reference's answers, with the file at that step's place."""
        prompts, continuations = self._prompts, [answer.tokens for answer in self._reference]
        for batch in prompts.batches():
            for index, step, logits in session.follow(prompts.ids[batch], continuations[batch]):
                prompt = batch.start + index
                self._spill.seek((prompt * prompts.steps + step) * logits.nbytes)
                yield prompt, step, logits
                answers[prompt].top[step] = _top(logits)


def _top(logits: Tensor) -> Top:
    # A stable sort breaks ties as argmax does, and BF16 logits tie often.
    values, tokens = logits.log_softmax(-1).sort(descending=True, stable=True)
    return Top(tokens[:TOP_TOKENS].tolist(), [round(value, 6) for value in values[:TOP_TOKENS].tolist()])


def _first_difference(expected: list[int], got: list[int]) -> int | None:
    return next((step for step, pair in enumerate(zip(expected, got, strict=True)) if pair[0] != pair[1]), None)


def caveats(report: DecodeReport) -> Iterator[str]:
    got, expected = report.draft_acceptance, report.reference_draft_acceptance
    if got is None or expected is None:
        return
    if expected < _LEAST_ACCEPTANCE:
        yield (
            f"The reference itself accepts only {expected:.1%} of the draft's tokens, so they cannot show a loss. "
            "Check that the draft was trained for this model"
        )
    elif got < expected / 2:
        yield (
            f"The checkpoint accepts {got:.0%} of the draft's tokens, where the reference accepts {expected:.0%}. "
            "If the draft is the MTP layer, check that it is whole, and leave it unquantized"
        )
