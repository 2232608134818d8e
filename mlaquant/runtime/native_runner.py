"""The runner of the native model. It pads steps to a few sizes, and replays them as CUDA graphs."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlaquant.kernels.decode.operands import AttentionMetadata, Chunks
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime import graphs
from mlaquant.runtime.block_manager import BLOCK_SIZE, INPUTS, BlockManager, SequenceChunk, upload
from mlaquant.runtime.forward_context import ForwardContext, SequenceSpan
from mlaquant.runtime.graphs import Piecewise
from mlaquant.runtime.model import Model
from mlaquant.runtime.model_config import Limits
from mlaquant.runtime.model_runner import ModelRunner, RunnerOutput
from mlaquant.utils.distributed import ALONE, Ranks
from mlaquant.utils.errors import explained

CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
"""The token counts that steps are padded to. Each gets a graph when it is first needed."""
Q_TILE, EXPANDED_Q_TILE = 16, 64
"""Longer chunks are padded to tiles of this many tokens, which read the KV cache together. The latter is for MLA's
expanded cache.
"""
DECODE_TOKENS = 256
"""A step of short chunks with up to this many tokens is a decode step, and gives the logits of them all."""
EXPANDING_TOKENS, EXPANDING_PAIRS = 256, 2**21
"""Expanding a cache costs as much as that many tokens save, and launching it eagerly as much as that many pairs."""


class _Buffers(NamedTuple):
    tokens: int
    inputs: Tensor
    states: Tensor | None


class NativeRunner(ModelRunner):
    def __init__(self, model: Model, ranks: Ranks = ALONE, *, sharded: bool = True, use_graphs: bool = True) -> None:
        """Without `sharded`, every rank keeps the whole KV cache."""
        super().__init__(Limits(model.config.vocab_size, model.config.max_position_embeddings), model.device, ranks)
        self.model, self._kv_ranks = model, ranks if sharded else ALONE
        self.use_graphs = use_graphs and model.device.type == "cuda"
        self.async_scheduling = model.device.type == "cuda" and ranks.size == 1
        # A graph keeps what it hands to the host in every layer, which is too much for a prompt.
        self.pads_prompts = self.async_scheduling and model.gpu_experts is None
        self.prefill_factor = 2 if model.device.type == "cuda" and not model.config.indexer else 1
        self.buffers: dict[int, _Buffers] = {}
        self.cuda_graphs: dict[tuple[int, int], graphs.PiecewiseGraph[RunnerOutput]] = {}
        self.kv_caches: list[list[Any]] = []
        self._block_manager: BlockManager | None = None

    def reserve(self, rows: int, length: int, rollback: int = 0) -> None:
        self._broadcast_call("reserve", rows, length, rollback)
        held, rollback = self._block_manager, rollback if self.model.config.keeps_states else 0
        if held and rows <= held.size.rows and length <= held.size.length and rollback == held.size.rollback:
            for row in range(held.size.rows):
                held.release(row, 0)
            return
        self.kv_caches, self.cuda_graphs, self._block_manager, device = [], {}, None, self.model.device
        manager = BlockManager(rows, -(-length // BLOCK_SIZE) * BLOCK_SIZE, rollback, self._kv_ranks, device)
        with explained(f"making a cache for {rows} x {length} tokens; --batch-size sets the first"):
            self.kv_caches = self.model.allocate_caches(manager.size)
            self._cos_sin = self.model.config.rope.cos_sin(manager.size.length, device)
            window = self.model.config.sliding_window
            self._window_cos_sin = window.rope.cos_sin(manager.size.length, device) if window else None
        self._block_manager = manager
        self._graph_pool = graphs.GraphPool(device) if device.type == "cuda" else None

    def release(self, row: int, length: int) -> list[int]:
        assert self._block_manager
        self._broadcast_call("release", row, length)
        return self._ranks.all_gather_int(self._block_manager.release(row, length))

    @torch.no_grad()
    def step(
        self,
        chunks: Sequence[SequenceChunk],
        states: Tensor | None = None,
        last_only: bool = False,
        ids: Tensor | None = None,
    ) -> RunnerOutput:
        self._broadcast_call("step", chunks, None, last_only)
        sizes = [len(chunk.tokens) for chunk in chunks]
        is_decode = max(sizes, default=0) <= Q_TILE and sum(sizes) <= DECODE_TOKENS
        q_tile = 1
        if not is_decode:
            q_tile = EXPANDED_Q_TILE if self._should_expand(chunks) else Q_TILE
        *offsets, total = accumulate((-(-size // q_tile) * q_tile for size in sizes), initial=0)
        padded = is_decode or (self.pads_prompts and q_tile == Q_TILE and total <= CAPTURE_SIZES[-1])
        buffers = self._bucket(total) if padded else self._new_buffers(total)
        real: slice | Tensor = slice(sum(sizes))
        if not is_decode:
            real = self._indices(
                [i for offset, size in zip(offsets, sizes, strict=True) for i in range(offset, offset + size)]
            )
        assert self._block_manager
        if self.model.config.keeps_states and any(0 < x.start < self._block_manager.settled[x.row] for x in chunks):
            raise ValueError("A chunk takes back more tokens than the 'rollback' that was reserved.")
        self._block_manager.prepare_inputs(chunks, offsets, buffers.inputs)
        if ids is not None:
            buffers.inputs[INPUTS.index("ids"), real] = ids
        if buffers.states is not None and states is not None:
            buffers.states[real] = states[:, -self.model.state_size :]
        spans = [
            SequenceSpan(slice(*ends), self._block_manager.blocks_of(row, start + len(tokens)))
            for (row, start, tokens), ends in zip(chunks, pairwise([*offsets, total]), strict=True)
            if q_tile == EXPANDED_Q_TILE and tokens
        ]

        with explained("decoding"):
            output = self._run(buffers, q_tile, spans, padded, any(chunk.start for chunk in chunks))
            kept = real
            if last_only and sum(sizes) > len(sizes):
                kept = self._indices([offset + size - 1 for offset, size in zip(offsets, sizes, strict=True)])
            logits = output.logits[kept] if is_decode else self.model.logits(output.states[kept], self.kernels)
        return RunnerOutput(output.states[real], logits)

    @torch.no_grad()
    def step_rows(self, ids: Tensor, position: int) -> Tensor:
        assert self._block_manager
        buffers, rows = self._bucket(len(ids)), range(len(ids))
        if position % BLOCK_SIZE == 0:
            self._block_manager.prepare_inputs([SequenceChunk(x, position, [0]) for x in rows], rows, buffers.inputs)
        else:  # within a block, the slots follow one another
            buffers.inputs[INPUTS.index("positions") :, : len(ids)].add_(1)
        buffers.inputs[INPUTS.index("ids"), : len(ids)] = ids
        return self._run(buffers, 1, [], True, position > 0).logits[: len(ids)]

    def _should_expand(self, chunks: Sequence[SequenceChunk]) -> bool:
        """Whether MLA's cache is worth expanding. The few keys of an indexer or a window never are."""
        config = self.model.config
        if not config.mla or config.indexer or config.sliding_window:
            return False
        pairs = sum((len(x.tokens) - EXPANDING_TOKENS) * (x.start + len(x.tokens) // 2) for x in chunks)
        return pairs > EXPANDING_PAIRS * len(chunks)

    def _run(
        self, buffers: _Buffers, q_tile: int, spans: Sequence[SequenceSpan], padded: bool, goes_on: bool
    ) -> RunnerOutput:
        shape = buffers.tokens, q_tile
        replayable = self.use_graphs and padded and type(self.kernels) is not ReferenceKernels
        if replayable and shape in self.cuda_graphs:
            return self.cuda_graphs[shape].replay()
        try:
            output = graphs.run_eagerly(self._forward(buffers, q_tile, spans))
        except Exception as error:
            if (goes_on and self.model.config.keeps_states) or not self._fall_back(error):  # a state is half changed
                raise
            return self._run(buffers, q_tile, spans, padded, goes_on)
        if replayable and self._graph_pool:
            self.cuda_graphs[shape] = graphs.PiecewiseGraph(
                lambda: self._forward(buffers, q_tile, spans), self._graph_pool
            )
        return output

    def _forward(self, buffers: _Buffers, q_tile: int, spans: Sequence[SequenceSpan]) -> Piecewise[RunnerOutput]:
        assert self._block_manager
        ids, rows, positions, starts, ends, settled, slots, seq_lens = buffers.inputs[:, : buffers.tokens]
        chunks = Chunks(rows, positions, starts, ends, settled, self._block_manager.size.rollback, q_tile > 1)
        metadata = AttentionMetadata(self._block_manager.block_table, rows, seq_lens, BLOCK_SIZE, q_tile)
        ctx = ForwardContext(
            ids, chunks, slots, metadata, self._cos_sin, self.kernels, self._kv_ranks, self._window_cos_sin, spans
        )
        states = yield from self.model.forward(ctx, self.kv_caches, buffers.states)
        return RunnerOutput(states, self.model.logits(states if q_tile == 1 else states[:0], self.kernels))

    def _bucket(self, tokens: int) -> _Buffers:
        size = next(bucket for bucket in CAPTURE_SIZES if bucket >= tokens)
        if size not in self.buffers:
            self.buffers[size] = self._new_buffers(size)
        return self.buffers[size]

    def _new_buffers(self, tokens: int) -> _Buffers:
        # Rows start on 16 bytes at every size, or Triton would compile its kernels anew for each.
        inputs = torch.empty(len(INPUTS), -(-tokens // 4) * 4, dtype=torch.int32, device=self.model.device)
        states = inputs.new_empty(tokens, self.model.state_size, dtype=self.model.dtype)
        return _Buffers(tokens, inputs, states if self.model.state_size else None)

    def _indices(self, numbers: Sequence[int]) -> Tensor:
        upload(indices := torch.empty(len(numbers), dtype=torch.int64, device=self.model.device), np.array(numbers))
        return indices
