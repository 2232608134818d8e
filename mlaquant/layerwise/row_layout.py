"""What passes from one layer to the next, as one row for each token.

For most families a row is the hidden state. DeepSeek V4 has several streams of it, and routes its first layers by
token id. GLM-5.2 hands on the positions that a sparse layer picked. Such indices follow the streams as digits
of base 256, which BF16 holds exactly, so that rows are saved, cut and sent alike for every family.
What the rows of a derived family hold is found by `trace`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlaquant.models import Architecture
from mlaquant.models.derived.family import Derived

_ID_DIGITS = 3


@dataclass(frozen=True)
class RowLayout:
    hidden: int
    streams: int = 1
    index_count: int = 0
    """How many indices each token has: its id, or the positions that an indexer picked."""
    digits: int = 0
    """Of each index."""

    @classmethod
    def of(cls, architecture: Architecture, length: int) -> "RowLayout":
        """For sequences of up to this many tokens. Within `index_topk`, a sparse layer picks every position."""
        if isinstance(family := architecture.family, Derived):
            from mlaquant.layerwise.trace import FIRST_INPUT, trace  # it brings in transformers

            values = (found := trace(family, length)).width(FIRST_INPUT)
            return cls(architecture.hidden, values // architecture.hidden, found.row_width - values, 1)
        if architecture.family.routes_by_token:
            return cls(architecture.hidden, architecture.streams, 1, _ID_DIGITS)
        if 0 < architecture.shared_indices < length:
            return cls(architecture.hidden, 1, architecture.shared_indices, 2 if length <= 2**16 else 3)
        return cls(architecture.hidden, architecture.streams)

    @property
    def width(self) -> int:
        return self.streams * self.hidden + self.index_count * self.digits

    def values(self, rows: Tensor) -> Tensor:
        """The streams, side by side."""
        return rows if rows.shape[-1] == self.hidden else rows[..., : self.streams * self.hidden]

    def indices(self, rows: Tensor) -> Tensor:
        """The indices, as int64 [..., index_count]."""
        return from_digits(rows[..., self.streams * self.hidden :], self.digits)

    def rows(self, values: Tensor, indices: Tensor | None = None) -> Tensor:
        """Make rows from the streams side by side. Indices that are not given are 0."""
        if not self.index_count:
            return values
        tail = values.new_zeros(*values.shape[:-1], self.index_count * self.digits)
        if indices is not None:
            tail[..., : indices.shape[-1] * self.digits] = to_digits(indices, self.digits)
        return torch.cat([values, tail], -1)


def to_digits(numbers: Tensor, digits: int) -> Tensor:
    return (numbers[..., None] >> 8 * torch.arange(digits, device=numbers.device) & 255).flatten(-2)


def from_digits(values: Tensor, digits: int) -> Tensor:
    shifts = 8 * torch.arange(digits, device=values.device)
    return torch.sum(values.detach().long().unflatten(-1, (-1, digits)) << shifts, -1)
