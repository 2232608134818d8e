"""Sampling text from a model at temperature 1, many rows at once.

Every row gains one token in each step: the next of its opening, or else a draw. After an end token it goes on with
another opening, so a row is samples laid end to end, as calibration takes them. The batch never changes, and the host
never waits for a token.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.runtime.model_runner import ModelRunner
from mlaquant.runtime.session import free_memory
from mlaquant.runtime.worker import load_runner, runner_for
from mlaquant.synthetic.openings import Openings
from mlaquant.synthetic.packed_copy import PackedCopy
from mlaquant.synthetic.sizes import row_count, row_length
from mlaquant.utils.distributed import ALONE, Ranks
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.progress import Progress

_SAMPLE_TOKENS = 256
"""A row gets one opening of its own for so many tokens. If its samples are shorter, it takes the next row's."""
_LOOP_WINDOW, _LOOP_STEPS, _LOOP_PAIRS = 96, 16, 24
"""A row is in a loop if its last 96 tokens hold at most 24 different pairs. That is looked at every 16 steps."""
_REPORTS = 8
_FREE = -1


class Text(NamedTuple):
    ids: Tensor
    """int64 [rows, length]"""
    sampled: Tensor
    """False where a token was given, not drawn."""


def write_calibration(
    checkpoint: Checkpoint,
    openings: Openings,
    samples: int,
    seq_len: int,
    batch: int,
    device: torch.device,
    progress: Progress,
    ranks: Ranks = ALONE,
) -> list[Tensor]:
    """Sample this rank's share of the batches from a 4-bit copy. All ranks' rows, in order, make up the sequences."""
    rows, length = row_count(samples, seq_len), row_length(samples, seq_len)
    firsts = range(0, rows, batch)
    if not (batches := [slice(firsts[index], firsts[index] + batch) for index in ranks.share(len(firsts))]):
        return []
    script = _Script(openings, rows, length, device)
    progress.start("Making a 4-bit copy in memory", checkpoint.architecture.layers)
    checkpoint.location.prefetch(None)
    runner = runner_for(PackedCopy(checkpoint, device), progress=progress)
    progress.start(f"The model writes {samples * seq_len:,} tokens of calibration text", len(batches) * length)
    return [script.decode(runner, some, progress).ids for some in batches]


def write_held_out(
    checkpoint: Checkpoint,
    device: torch.device,
    count: int,
    length: int,
    seed: int,
    trust_remote_code: bool,
    progress: Progress,
) -> Text:
    """Sample rows from a model as it is stored, from openings that calibration never uses."""
    script = _Script(Openings(checkpoint, trust_remote_code, seed, held_out=True), count, length, device)
    try:
        progress.start(f"Loading {checkpoint.location.name}", checkpoint.architecture.layers)
        runner = load_runner(checkpoint, device, ALONE, None, True, True, progress)
        progress.start(f"The reference writes {count * length:,} tokens", length)
        text = script.decode(runner, slice(count), progress)
        del runner
        return text
    finally:
        free_memory()


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """Draw a token from each row of logits, by a number in [0, 1). A row that is not finite gives -1."""
    cdf = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    tokens = torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:], right=True)[:, 0].clamp_max_(cdf.shape[1] - 1)
    return tokens.masked_fill_(cdf[:, -1].isnan(), -1)


def require_drawn(tokens: Tensor) -> None:
    if (tokens < 0).any():
        raise InputError(
            "The model gives NaN or infinity, so it cannot write text. "
            "'mlaquant validate SOURCE --reference SOURCE --text FILE' names the layer where that starts."
        )


class _Script:
    """All rows' openings as one ring of tokens, with a mark after each, and all their random numbers."""

    def __init__(self, openings: Openings, rows: int, length: int, device: torch.device) -> None:
        each = -(-length // _SAMPLE_TOKENS) + 1
        marked = [[*tokens, _FREE] for tokens in openings.take(rows * each, max(1, length // 2))]
        self._ring = torch.tensor([token for tokens in marked for token in tokens], device=device)
        self._starts = torch.tensor([0, *accumulate(map(len, marked))][:-1:each], device=device)
        numbers = np.random.default_rng(openings.random.getrandbits(64)).random((length, rows), np.float32)
        self._uniform, self._vocabulary, self._ends = (
            torch.from_numpy(numbers).to(device),
            openings.vocabulary,
            openings.ends,
        )

    @torch.no_grad()
    def decode(self, runner: ModelRunner, rows: slice, progress: Progress) -> Text:
        place, uniform = self._starts[rows].clone(), self._uniform[:, rows]
        ids, sampled = torch.empty_like(uniform, dtype=torch.int64), torch.empty_like(uniform, dtype=torch.bool)
        is_end, lowest = _is_among(self._ends, self._vocabulary).to(place.device), torch.zeros_like(place)
        length, reported = len(ids), 0
        with explained("writing the model's own text"):
            runner.reserve(len(place), length)
            for step in range(length):
                tokens = self._ring[place]
                free = torch.eq(tokens, _FREE, out=sampled[step])
                if step:
                    drawn = draw(runner.step_rows(ids[step - 1], step - 1)[:, : self._vocabulary], uniform[step])
                    lowest = torch.minimum(lowest, drawn)
                    tokens = torch.where(free, drawn.clamp_min_(0), tokens)
                moves = ~free | is_end[tokens]
                if step >= _LOOP_WINDOW and step % _LOOP_STEPS == 0:
                    stuck = self._is_looping(ids[step - _LOOP_WINDOW : step]) & sampled[
                        step - _LOOP_WINDOW : step + 1
                    ].all(0)
                    if self._ends:
                        tokens = tokens.masked_fill(stuck, self._ends[0])
                    moves |= stuck
                ids[step] = tokens
                place = (place + moves) % len(self._ring)
                if (step + 1) * _REPORTS // length > step * _REPORTS // length:
                    require_drawn(lowest)
                    progress.advance(step + 1 - reported, f"token {step + 1} in each of {len(place)} rows")
                    reported = step + 1
        return Text(ids.T.contiguous().cpu(), sampled.T.contiguous().cpu())

    def _is_looping(self, window: Tensor) -> Tensor:
        pairs = (window[:-1] * self._vocabulary + window[1:]).sort(0).values
        return (pairs[1:] != pairs[:-1]).sum(0) < _LOOP_PAIRS


def _is_among(tokens: Sequence[int], vocabulary: int) -> Tensor:
    return torch.zeros(vocabulary, dtype=torch.bool).index_fill_(0, torch.tensor(tokens, dtype=torch.int64), True)
