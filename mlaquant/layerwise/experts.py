"""Routed experts that stay on disk, and come into memory as they are needed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mlaquant.checkpoint.weights import STACKS
from mlaquant.layerwise.attention import Watcher
from mlaquant.layerwise.loader import Loader

ExpertsFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the hidden states [tokens, hidden], and the router's choices and weights [tokens, top k], to the output."""


class StreamedExperts(nn.Module):
    """Replaces transformers' experts module, and keeps its activation."""

    def __init__(self, loader: Loader, name: str, gate: Callable[[Tensor], Tensor], quantize_inputs: Watcher) -> None:
        super().__init__()
        self._loader, self._quantize_inputs, self.name, self.gate = loader, quantize_inputs, name, gate
        self.override: ExpertsFunction | None = None
        self.routes: Tensor | None = None
        """[tokens, top k]: the experts that the router chose in the last call."""
        self._reading: tuple[Sequence[int], Future[tuple[Tensor, Tensor]]] | None = None

    def prefetch(self, experts: Sequence[int] = ()) -> None:
        """Start to read what `stacks` will soon be asked for, and drop any earlier such reading."""
        if self._reading:
            wait([self._reading[1]])
        self._reading = None
        if experts:
            reader = ThreadPoolExecutor(1)
            self._reading = experts, reader.submit(self._read, experts)
            reader.shutdown(wait=False)

    def stacks(self, experts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The gate/up and the down matrices of some experts."""
        reading = self._reading[1] if self._reading and self._reading[0] == experts else None
        self.prefetch()
        return reading.result() if reading else self._read(experts)

    def _read(self, experts: Sequence[int]) -> tuple[Tensor, Tensor]:
        gate_up, down = (self._loader.stack([[f"{self.name}.{e}.{x}" for x in xs] for e in experts]) for xs in STACKS)
        return gate_up, down

    def forward(self, hidden: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
        if self.override:
            return self.override(hidden, routes, weights)
        self.routes = routes
        slots = routes.flatten().argsort(stable=True).split(routes.flatten().bincount().tolist())
        output, hidden = torch.zeros_like(hidden), self._quantize_inputs(f"{self.name}.gate_up_proj", hidden)
        for expert, taken in enumerate(slots):
            if len(taken):
                gate, up, down = (self._loader.read(f"{self.name}.{expert}.{x}.weight") for xs in STACKS for x in xs)
                tokens = taken // routes.shape[1]
                inner = self.gate(linear(hidden[tokens], torch.cat([gate, up])))
                result = linear(self._quantize_inputs(f"{self.name}.down_proj", inner), down)
                output.index_add_(0, tokens, result * weights.flatten()[taken, None])
        return output
