"""An embedding that stays on the disk."""

import torch
from torch import Tensor, nn

from mlaquant.checkpoint.ngram import Table
from mlaquant.formats.floats import all_finite
from mlaquant.utils.errors import not_finite


class RowReader(nn.Module):
    """In the place of an n-gram table's nn.Embedding. It reads the rows that it is asked for, and keeps none."""

    def __init__(self, table: Table, scale: float, dtype: torch.dtype) -> None:
        super().__init__()
        self._table, self._scale, self._dtype = table, scale, dtype
        self.weight = torch.empty(0, device="cpu")
        """transformers moves the ids to its device."""

    def forward(self, ids: Tensor) -> Tensor:
        rows, places = ids.unique(return_inverse=True)
        if not all_finite(values := self._table.read_rows(rows).float() * self._scale):
            raise not_finite(self._table.name)
        return values.to(self._dtype)[places]
