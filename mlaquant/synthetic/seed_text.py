"""The text that the streamed way starts from: openings, with random tokens in the place of their replies."""

import numpy as np
import torch
from torch import Tensor

from mlaquant.synthetic.decoding import Text, require_drawn
from mlaquant.synthetic.openings import Openings

_REPLY_TOKENS = 64, 256


class SeedText:
    """Its first sequences do not depend on how many there are."""

    def __init__(self, openings: Openings, samples: int, seq_len: int) -> None:
        numbers = np.random.default_rng(openings.random.getrandbits(64))
        ids, sampled = np.empty((samples, seq_len), np.int64), np.ones((samples, seq_len), np.bool_)
        uniform = np.empty((samples, seq_len), np.float32)
        for row in range(samples):
            ids[row] = numbers.integers(openings.vocabulary, size=seq_len)
            uniform[row] = numbers.random(seq_len, np.float32)
            start = 0
            while start < seq_len:
                (opening,) = openings.take(1, max(1, seq_len // 2))
                given = (openings.ends[: bool(start)] + opening)[: seq_len - start]
                ids[row, start : start + len(given)], sampled[row, start : start + len(given)] = given, False
                start += len(given) + int(numbers.integers(*_REPLY_TOKENS))
        self.text, self.uniform = Text(torch.from_numpy(ids), torch.from_numpy(sampled)), torch.from_numpy(uniform)

    def replaced(self, next_tokens: Tensor) -> Tensor:
        """The text with each random token replaced by what the model drew for its place."""
        require_drawn(next_tokens)
        return torch.where(self.text.sampled, next_tokens.view_as(self.uniform).roll(1, 1), self.text.ids)
