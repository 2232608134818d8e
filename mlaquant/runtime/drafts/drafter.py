"""A draft that is fed the states between the model's layers, and the proposer that runs any such draft."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime import graphs
from mlaquant.runtime.block_manager import BLOCK_SIZE, CacheSize, upload
from mlaquant.runtime.drafts.layers import DraftCache, Places
from mlaquant.runtime.drafts.proposer import Text
from mlaquant.runtime.model import Model
from mlaquant.runtime.native_runner import CAPTURE_SIZES, NativeRunner
from mlaquant.runtime.rope import RoPEConfig
from mlaquant.utils.errors import explained


class Drafter(ABC):
    """Its passes get, for each position, the state that its tap made there and the id of the next token."""

    hidden_size: int
    rope: RoPEConfig
    block_tokens: int
    """How many positions a proposal fills, if that does not follow from the tokens that are asked for."""
    waits_for_host = False
    """Whether a pass does. Otherwise it is captured as a graph."""

    @abstractmethod
    def attach(self, model: Model) -> None:
        """Set the model's tap."""

    @abstractmethod
    def allocate_caches(self, size: CacheSize) -> list[Any]:
        """One for each layer."""

    @abstractmethod
    def read(self, ids: Tensor, states: Tensor, at: Places) -> None:
        """Cache positions that the model has verified."""

    @abstractmethod
    def draft(self, ids: Tensor, states: Tensor, at: Places, count: int) -> Tensor:
        """Propose [texts, count] of the model's ids, from each text's last position that was read."""

    def choose(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)


class _Pass(NamedTuple):
    """The inputs of a pass at one padded size, and its graph."""

    inputs: Tensor
    """int32 [3, tokens]: ids, rows and positions."""
    states: Tensor
    graph: graphs.PiecewiseGraph[Any] | None = None


class SpeculatorProposer:
    """Runs a draft beside the model's runner. A proposal takes two graphs, and the host waits only for its end."""

    reads_states = True

    def __init__(self, speculator: Drafter, runner: NativeRunner) -> None:
        self.speculator, self._runner = speculator, runner
        self.passes: dict[tuple[int, int], _Pass] = {}
        """By their padded size and the tokens that they propose."""
        self._cache: DraftCache | None = None
        speculator.attach(runner.model)

    def reserve(self, rows: int, length: int) -> None:
        speculator, model = self.speculator, self._runner.model
        blocks = -(-(length + speculator.block_tokens) // BLOCK_SIZE)
        if self._cache and rows <= len(self._cache.block_table) and blocks <= self._cache.block_table.shape[1]:
            return
        self._cache, self.passes = None, {}
        with explained(f"making the draft's cache for {rows} x {length} tokens; --batch-size sets the first"):
            layers = speculator.allocate_caches(CacheSize(rows * blocks * BLOCK_SIZE, rows, blocks * BLOCK_SIZE, 0))
            table = torch.arange(rows * blocks, dtype=torch.int32, device=model.device).view(rows, blocks)
            cos_sin = speculator.rope.cos_sin(blocks * BLOCK_SIZE, model.device)
        self._cache = DraftCache(layers, table, cos_sin)
        captures = self._runner.use_graphs and not speculator.waits_for_host
        self._graph_pool = graphs.GraphPool(model.device) if captures else None

    @torch.no_grad()
    def propose(self, texts: Sequence[Text], count: int) -> list[list[int]]:
        speculator, most = self.speculator, CAPTURE_SIZES[-1]
        states = torch.cat([x[:, -speculator.hidden_size :] for text in texts for x in text.states])
        inputs, lasts = list[tuple[int, int, int]](), []
        for text in texts:
            end = len(text.tokens) - 1
            inputs += [(text.tokens[x + 1], text.row, x) for x in range(end - sum(map(len, text.states)), end)]
            lasts.append(len(inputs) - 1)
        proposals = []
        with explained("drafting"):
            upload(indices := torch.empty(len(lasts), dtype=torch.int64, device=states.device), np.array(lasts))
            for first in range(0, len(inputs), most):
                self._run(inputs[first : first + most], states[first : first + most], 0)
            for first in range(0, len(texts), most):
                some = [inputs[x] for x in lasts[first : first + most]]
                proposals += self._run(some, states[indices[first : first + most]], count)[: len(some)].tolist()
        return proposals

    def release(self, row: int) -> None:
        """The row's next text overwrites its slots."""

    def _run(self, inputs: Sequence[tuple[int, int, int]], states: Tensor, count: int) -> Any:
        """Propose `count` tokens after these positions, or with 0 read them."""
        size, kernels = next(x for x in CAPTURE_SIZES if x >= len(inputs)), self._runner.kernels
        if (size, count) not in self.passes:  # rows start on 16 bytes, or Triton would compile its kernels anew
            numbers = states.new_empty(3, -(-size // 4) * 4, dtype=torch.int32)
            self.passes[size, count] = _Pass(numbers, states.new_zeros(size, states.shape[1]))
        held = self.passes[size, count]
        padded = np.array([*inputs, *[(0, 0, -1)] * (held.inputs.shape[1] - len(inputs))], np.int32)
        upload(held.inputs, np.ascontiguousarray(padded.T))
        held.states[: len(inputs)] = states
        if held.graph:
            return held.graph.replay()

        def work() -> Tensor | None:
            assert self._cache
            ids, rows, positions = held.inputs[:, :size]
            at = Places.of(rows, positions, self._cache, kernels)
            if count:
                return self.speculator.draft(ids, held.states, at, count)
            self.speculator.read(ids, held.states, at)
            return None

        result = work()
        if self._graph_pool and type(kernels) is not ReferenceKernels:
            self.passes[size, count] = held._replace(
                graph=graphs.PiecewiseGraph(lambda: _whole(work), self._graph_pool)
            )
        return result


def _whole(work: Callable[[], Tensor | None]) -> graphs.Piecewise[Tensor | None]:
    yield from ()
    return work()
