"""The decode kernels in Triton. None waits for the host, so a whole step can be captured in a graph."""

import torch
from torch import Tensor

from mlaquant.kernels.decode import attention, delta, kv_cache, routing
from mlaquant.kernels.decode.gemm import gemm
from mlaquant.kernels.decode.gemv import gemv, gemv_supports
from mlaquant.kernels.decode.inputs import prepare
from mlaquant.kernels.decode.operands import (
    PER_WORD,
    Activation,
    AttentionOutput,
    Chunks,
    DeltaRule,
    Heads,
    History,
    KVCache,
    Matrix,
    Norm,
    RoPE,
    Routes,
)
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.kernels.decode.sinkhorn import sinkhorn
from mlaquant.kernels.decode.skinny_gemm import BLOCK_M, skinny_gemm, skinny_gemm_supports

GEMV_TOKENS = 2
"""Up to this many tokens, each reads the weights for itself, in `gemv`."""


def _uses_gemv(inputs: Tensor, matrix: Matrix) -> bool:
    return len(inputs) <= GEMV_TOKENS and gemv_supports(matrix)


class TritonKernels(ReferenceKernels):
    route = staticmethod(routing.route)
    attend = staticmethod(attention.attend)
    index_scores = staticmethod(attention.index_scores)
    remember = staticmethod(delta.remember)
    sinkhorn = staticmethod(sinkhorn)

    def fuses_norm(self, tokens: int) -> bool:
        return tokens <= GEMV_TOKENS

    def normalize(self, inputs: Tensor, norm: Norm | None) -> Tensor:
        return prepare(inputs, norm, None, self.dtype)

    def linear(
        self, inputs: Tensor, matrix: Matrix, norm: Norm | None = None, *, gated: bool = False, fp32: bool = False
    ) -> Tensor:
        dtype = torch.float32 if fp32 else self.dtype
        results = inputs.new_empty(len(inputs), matrix.shape[1] // (1 + gated), dtype=dtype)
        self._multiply(results, inputs, matrix, norm, gated, None)
        return results

    def add_linear(self, hidden: Tensor, inputs: Tensor, matrix: Matrix, factor: float) -> None:
        self._multiply(hidden, inputs, matrix, None, False, factor)

    def linear_by_head(self, inputs: Tensor, matrix: Matrix) -> Tensor:
        results = inputs.new_empty(len(inputs), *matrix.shape[:2])
        (gemv if _uses_gemv(inputs, matrix) else gemm)(results, inputs, matrix)
        return results

    def add_experts(
        self,
        hidden: Tensor,
        inputs: Tensor,
        norm: Norm | None,
        gate_up: Matrix,
        down: Matrix,
        routes: Routes,
        factor: float,
        activation: Activation | None = None,
    ) -> None:
        (tokens, slots), (count, height, width) = routes.experts.shape, down.shape
        use_gemv = _uses_gemv(inputs, gate_up) and _uses_gemv(inputs, down)
        use_gemm = not use_gemv and not all(skinny_gemm_supports(x, tokens * slots) for x in (gate_up, down))
        if not use_gemv or gate_up.inputs:
            inputs, norm = self._prepare(inputs, gate_up, norm, use_gemm), None
        inputs, gated = inputs[:, None].expand(-1, slots, -1), activation is None  # the products know only SwiGLU
        inner = inputs.new_empty(tokens, slots, width if gated else 2 * width, dtype=self.dtype)

        def activated() -> Tensor:
            return self._prepare(activation(inner.float()) if activation else inner, down, None, use_gemm)

        if use_gemv:
            gemv(inner, inputs, gate_up, norm, experts=routes.experts, gated=gated)
            gemv(hidden, activated(), down, experts=routes.experts, weights=routes.weights, factor=factor)
            return
        outputs = inner.new_empty(tokens, slots, height)
        if use_gemm:
            expert_slots = routing.slots_by_expert(routes.experts, count)
            gemm(inner, inputs, gate_up, expert_slots=expert_slots, gated=gated)
            gemm(outputs, activated(), down, expert_slots=expert_slots)
        else:
            blocks = routing.align_block_size(routes.experts, count, BLOCK_M.value)
            skinny_gemm(inner, inputs, gate_up, blocks, gated)
            skinny_gemm(outputs, activated(), down, blocks)
        routing.add_slots(hidden, outputs, routes, factor)

    def rope_and_cache(
        self, queries: Heads, keys: Heads, values: Heads, rope: RoPE, positions: Tensor, slots: Tensor, cache: KVCache
    ) -> Tensor:
        return kv_cache.rope_and_cache(queries, keys, values, rope, positions, slots, cache, self.dtype)

    def rope_cache_and_absorb(
        self,
        q_nope: Tensor,
        matrix: Matrix,
        queries: Heads,
        keys: Heads,
        values: Heads,
        rope: RoPE,
        positions: Tensor,
        slots: Tensor,
        cache: KVCache,
    ) -> tuple[Tensor, Tensor]:
        cache_arguments = queries, keys, values, rope, positions, slots, cache
        if not _uses_gemv(q_nope, matrix) or not kv_cache.can_absorb(q_nope, queries, matrix):
            return super().rope_cache_and_absorb(q_nope, matrix, *cache_arguments)
        q_latent = q_nope.new_empty(len(q_nope), *matrix.shape[:2])
        return kv_cache.rope_and_cache(*cache_arguments, self.dtype, (q_latent, q_nope, matrix.data)), q_latent

    def merge_attn_states(self, parts: AttentionOutput) -> AttentionOutput:
        return attention.merge_attn_states(parts, self.dtype)

    def gated_delta(self, inputs: History, gates: Tensor, rule: DeltaRule, states: Tensor, chunks: Chunks) -> Tensor:
        return delta.gated_delta(inputs, gates, rule, states, chunks, self.dtype)

    def _multiply(
        self, results: Tensor, inputs: Tensor, matrix: Matrix, norm: Norm | None, gated: bool, factor: float | None
    ) -> None:
        use_gemv = _uses_gemv(inputs, matrix)
        if not use_gemv or matrix.inputs:
            inputs, norm = self._prepare(inputs, matrix, norm, not use_gemv), None
        if use_gemv:
            gemv(results, inputs[:, None], matrix, norm, gated=gated, factor=factor)
        else:
            gemm(results, inputs[:, None], matrix, gated=gated, factor=factor)

    def _prepare(self, inputs: Tensor, matrix: Matrix, norm: Norm | None, for_gemm: bool) -> Tensor:
        """Only `gemm` needs its inputs shuffled."""
        return prepare(inputs, norm, matrix.inputs, self.dtype, PER_WORD[matrix.format] if for_gemm else 1)
