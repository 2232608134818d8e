"""What passes from one layer to the next, as one row for each token.

For most families a row is the hidden state. DeepSeek V4 has several streams of it, and routes its first layers by
token id. GLM-5.2 hands on the positions that a sparse layer picked. Such indices follow the streams as digits
of base 256, which BF16 holds exactly, so that rows are saved, cut and sent alike for every family.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlaquant.models import Architecture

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
        if architecture.family.routes_by_token:
            return cls(architecture.hidden, architecture.streams, 1, _ID_DIGITS)
        if 0 < architecture.shared_indices < length:
            return cls(architecture.hidden, 1, architecture.shared_indices, 2 if length <= 2**16 else 3)
        return cls(architecture.hidden)

    @property
    def width(self) -> int:
        return self.streams * self.hidden + self.index_count * self.digits

    def values(self, rows: Tensor) -> Tensor:
        """The streams, side by side."""
        return rows if rows.shape[-1] == self.hidden else rows[..., : self.streams * self.hidden]

    def indices(self, rows: Tensor) -> Tensor:
        """The indices, as int64 [..., index_count]."""
        digits = rows.detach()[..., self.streams * self.hidden :].long().unflatten(-1, (self.index_count, self.digits))
        return torch.sum(digits << self._shifts(rows), -1)

    def rows(self, values: Tensor, indices: Tensor | None = None) -> Tensor:
        """Make rows from the streams side by side. Indices that are not given are 0."""
        if not self.index_count:
            return values
        tail = values.new_zeros(*values.shape[:-1], self.index_count * self.digits)
        if indices is not None:
            tail[..., : indices.shape[-1] * self.digits] = (indices[..., None] >> self._shifts(tail) & 255).flatten(-2)
        return torch.cat([values, tail], -1)

    def _shifts(self, like: Tensor) -> Tensor:
        return 8 * torch.arange(self.digits, device=like.device)
