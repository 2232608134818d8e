"""What the drafts in the `speculators` format share, and the proposer that runs any of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mlaquant.kernels.decode.operands import KVCache
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime import graphs
from mlaquant.runtime.block_manager import BLOCK_SIZE, upload
from mlaquant.runtime.drafts.layers import DraftCache, DraftWeights, Places
from mlaquant.runtime.drafts.proposer import Text
from mlaquant.runtime.drafts.speculator_config import SpeculatorConfig
from mlaquant.runtime.model import Model, Tap
from mlaquant.runtime.native_runner import CAPTURE_SIZES, NativeRunner
from mlaquant.utils.errors import InputError, explained

_Config = TypeVar("_Config", bound=SpeculatorConfig)


class Speculator(ABC, Generic[_Config]):
    """A small model that is fed the hidden states of some of the model's layers.

    Its passes get, for each position, the state that `combine` made there and the id of the next token. They must not
    wait for the host, since they are captured as graphs.
    """

    config_class: type[_Config]
    unused: ClassVar[tuple[str, ...]] = ("t2d", "d2t", "verifier_")
    """How the names begin of tensors that may be stored and not needed."""

    def __init__(self, config: _Config, weights: DraftWeights, layer_ids: Sequence[int]) -> None:
        self.config, self._layer_ids, sizes = config, layer_ids, config.transformer_layer_config
        self.hidden_size, self.rope = sizes.hidden_size, sizes.rope(weights.name)
        self._fc = weights.linear({"fc": self.hidden_size}, len(layer_ids) * config.target_size)
        self._norm = weights.norm("norm", self.hidden_size)
        can_borrow = self.hidden_size == config.target_size
        self._embedding = self._head = self._target_ids = None
        if weights.has("embed_tokens.weight") or not can_borrow:
            self._embedding = weights.values("embed_tokens.weight", sizes.vocab_size, self.hidden_size)
        if weights.has("lm_head.weight") or not can_borrow:
            self._head = weights.linear({"lm_head": config.vocab_size}, self.hidden_size)
        if config.vocab_size != sizes.vocab_size:
            offsets = weights.integers("d2t", config.vocab_size)
            self._target_ids = ids = offsets + torch.arange(len(offsets), device=offsets.device)
            if not 0 <= ids.min() <= ids.max() < sizes.vocab_size:
                raise InputError(
                    f"The draft {weights.name}: d2t leads outside the vocabulary of {sizes.vocab_size}. It must hold "
                    "what is added to each of the draft's ids."
                )

    def attach(self, model: Model) -> None:
        """Have the model's steps feed this draft, and lend it the embedding and head that it lacks."""
        self._model, model.tap = model, Tap(self._layer_ids, self.combine)

    @abstractmethod
    def combine(self, states: list[Tensor], kernels: ReferenceKernels) -> Tensor:
        """Make one state of the draft's size from those of the model's layers, in their order."""

    @abstractmethod
    def read(self, ids: Tensor, states: Tensor, at: Places) -> None:
        """Cache positions that the model has verified."""

    @abstractmethod
    def draft(self, ids: Tensor, states: Tensor, at: Places, count: int) -> Tensor:
        """Propose [texts, count] of the model's ids, from each text's last position that was read."""

    def choose(self, logits: Tensor) -> Tensor:
        """The model's id of the likeliest token in the draft's vocabulary."""
        ids = logits.argmax(-1)
        return ids if self._target_ids is None else self._target_ids[ids]

    def _embed(self, ids: Tensor) -> Tensor:
        return (self._model.embedding if self._embedding is None else self._embedding).index_select(0, ids).float()

    def _logits(self, final: Tensor, kernels: ReferenceKernels) -> Tensor:
        logits = kernels.linear(final, self._head or self._model.head, fp32=True)
        return logits if self._head or self._target_ids is None else logits.index_select(1, self._target_ids)


class _Pass(NamedTuple):
    """The inputs of a pass at one padded size, and its graph."""

    inputs: Tensor
    """int32 [3, tokens]: ids, rows and positions."""
    states: Tensor
    graph: graphs.PiecewiseGraph[Any] | None = None


class SpeculatorProposer:
    """Runs a draft beside the model's runner. A proposal takes two graphs, and the host waits only for its end."""

    reads_states = True

    def __init__(self, speculator: Speculator[Any], runner: NativeRunner) -> None:
        self.speculator, self._runner = speculator, runner
        self.passes: dict[tuple[int, int], _Pass] = {}
        """By their padded size and the tokens that they propose."""
        self._cache: DraftCache | None = None
        speculator.attach(runner.model)

    def reserve(self, rows: int, length: int) -> None:
        config, model = self.speculator.config, self._runner.model
        blocks, sizes = -(-(length + (config.most_tokens or 0)) // BLOCK_SIZE), config.transformer_layer_config
        if self._cache and rows <= len(self._cache.block_table) and blocks <= self._cache.block_table.shape[1]:
            return
        self._cache, self.passes = None, {}
        shape = rows * blocks * BLOCK_SIZE, sizes.kv_heads, 2 * sizes.head_size
        with explained(f"making the draft's cache for {rows} x {length} tokens; --batch-size sets the first"):
            entries = torch.empty(sizes.num_hidden_layers, *shape, dtype=model.dtype, device=model.device)
            table = torch.arange(rows * blocks, dtype=torch.int32, device=model.device).view(rows, blocks)
            cos_sin = self.speculator.rope.cos_sin(blocks * BLOCK_SIZE, model.device)
        self._cache = DraftCache([KVCache(x, sizes.head_size) for x in entries], table, cos_sin)
        self._graph_pool = graphs.GraphPool(model.device) if self._runner.use_graphs else None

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
