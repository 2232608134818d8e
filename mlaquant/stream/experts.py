"""Routed experts that stay on disk, and come into memory a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

CHUNK_BYTES = 64 * 2**20
"""The float32 weights held at once, or one expert's if that is more."""


class StreamedExperts(nn.Module):
    """Stands in for transformers' experts module, and keeps its activation."""

    def __init__(
        self, read: Callable[[str], Tensor], name: str, expert_bytes: int, gate: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self._read, self._name, self._gate = read, name, gate
        self._chunk = max(1, CHUNK_BYTES // expert_bytes)
        self.routes: Tensor | None = None
        """[tokens, top k]: the experts that the router chose in the last call."""

    def chunks(self, experts: Sequence[int]) -> Iterator[dict[int, tuple[Tensor, Tensor]]]:
        """Each expert's gate/up and down matrices. A chunk is emptied before the next is read."""
        for start in range(0, len(experts), self._chunk):
            chunk = {expert: self._matrices(expert) for expert in experts[start : start + self._chunk]}
            yield chunk
            chunk.clear()

    def forward(self, hidden: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
        self.routes = routes
        slots = routes.flatten().argsort(stable=True).split(routes.flatten().bincount().tolist())
        output = torch.zeros_like(hidden)
        for chunk in self.chunks([expert for expert, taken in enumerate(slots) if len(taken)]):
            for expert, (gate_up, down) in chunk.items():
                tokens = slots[expert] // routes.shape[1]
                result = linear(self._gate(linear(hidden[tokens], gate_up)), down)
                output.index_add_(0, tokens, result * weights.flatten()[slots[expert], None])
        return output

    def _matrices(self, expert: int) -> tuple[Tensor, Tensor]:
        gate, up, down = (self._read(f"{self._name}.{expert}.{x}_proj.weight") for x in ("gate", "up", "down"))
        return torch.cat([gate, up]), down
