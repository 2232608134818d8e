"""The tokens of a calibration run, laid end to end as rows, and the runs of rows that are worked on at once."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

OPENING_SHARE = 1 / 16
"""How many one-token windows are added, against the tokens of the data."""


class Span(NamedTuple):
    rows: slice
    length: int
    """Of each window in it."""
    real: bool
    """False for openings, which count towards no range and no expert's load."""


class Tokens:
    """The windows, then the openings: windows of one token, drawn from the data and from the whole vocabulary.

    Models turn a window's first token into an attention sink, by a path that the other tokens do not take and
    that rounding can break. The data alone holds too few first tokens to protect it.
    """

    def __init__(self, windows: Tensor, vocabulary: int, seed: int, openings: bool) -> None:
        self.real, self._length = windows.numel(), windows.shape[1]
        half, generator = int(self.real * OPENING_SHARE / 2) * openings, torch.Generator().manual_seed(seed)
        seen = windows.flatten()[torch.randint(self.real, (half,), generator=generator)]
        self.ids = torch.cat([windows.flatten(), seen, torch.randint(vocabulary, (half,), generator=generator)])

    def __len__(self) -> int:
        return len(self.ids)

    def spans(self, size: int, whole_windows: bool = True) -> Iterator[Span]:
        """Runs of at most `size` rows, or of one window if whole windows are longer."""
        for first, last, length in ((0, self.real, self._length), (self.real, len(self), 1)):
            step = max(1, size // length) * length if whole_windows else size
            for start in range(first, last, step):
                yield Span(slice(start, min(start + step, last)), length, first == 0)
