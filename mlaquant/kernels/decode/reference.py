"""The decode kernels in plain PyTorch: their definition, their fallback, and all but the products on a CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from mlaquant.formats import fp8
from mlaquant.kernels.decode.delta_reference import gated_delta
from mlaquant.kernels.decode.operands import (
    Activation,
    AttentionMetadata,
    AttentionOutput,
    Chunks,
    DeltaRule,
    Heads,
    History,
    KVCache,
    Matrix,
    Norm,
    RoPE,
    RouterConfig,
    Routes,
)

_CHUNK_WEIGHTS = {"cpu": 2**18, "cuda": 2**25}
"""The weights that are dequantized at once. On a CPU they stay in its cache."""
_QUERY_CHUNK = 256


class ReferenceKernels:
    """The reference kernels. Results have the type `dtype`, but for the hidden state, which is summed in float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def fuses_norm(self, tokens: int) -> bool:
        """Whether a product applies its norm at no cost. If not, products that share one should `normalize` once."""
        return True

    def normalize(self, inputs: Tensor, norm: Norm | None) -> Tensor:
        return normalized(inputs, norm).to(self.dtype)

    def linear(
        self, inputs: Tensor, matrix: Matrix, norm: Norm | None = None, *, gated: bool = False, fp32: bool = False
    ) -> Tensor:
        """[tokens, N], or with `gated` the SiLU of its first half times its second. `fp32` gives float32."""
        result = self._product(normalized(inputs, norm), matrix, 0, gated)
        return result if fp32 else result.to(self.dtype)

    def add_linear(self, hidden: Tensor, inputs: Tensor, matrix: Matrix, factor: float) -> None:
        hidden.add_(self._product(inputs.float(), matrix, 0), alpha=factor)

    def linear_by_head(self, inputs: Tensor, matrix: Matrix) -> Tensor:
        """[tokens, E, N] from [tokens, E, K], for a plain matrix."""
        return torch.bmm(inputs.transpose(0, 1).float(), matrix.data.float().mT).transpose(0, 1).to(self.dtype)

    def route(
        self, logits: Tensor, bias: Tensor | None, router: RouterConfig, positions: Tensor, shared: bool
    ) -> Routes:
        """Choose the top k experts. Padding (a negative position) gets none. `shared` adds one more, at weight 1."""
        scores = logits.sigmoid() if router.sigmoid else logits.softmax(-1)
        ranked = (scores if bias is None else scores + bias).unflatten(1, (router.n_group, -1))
        if router.n_group > 1:
            best = ranked.topk(1 if bias is None else 2).values.sum(-1).topk(router.topk_group).indices
            left_out = torch.ones_like(ranked[..., 0], dtype=torch.bool).scatter_(1, best, False)
            ranked = ranked.masked_fill(left_out[..., None], -torch.inf)
        experts = ranked.flatten(1).topk(router.top_k).indices
        weights = scores.gather(1, experts)
        weights *= router.scaling_factor / (weights.sum(1, keepdim=True) + 1e-20 if router.renormalize else 1)
        if shared:
            experts = torch.cat([experts, torch.full_like(experts[:, :1], logits.shape[1])], 1)
            weights = torch.cat([weights, torch.ones_like(weights[:, :1])], 1)
        return Routes(experts.int().masked_fill_(positions[:, None] < 0, -1), weights)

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
        """Add the routed experts' outputs to `hidden`, which may be `inputs` too. The default activation is SwiGLU."""
        inputs, total = normalized(inputs, norm), torch.zeros_like(hidden)
        for expert, (tokens, slots) in _by_value(routes.experts):
            inner = (activation or swiglu)(self._product(inputs[tokens], gate_up, expert))
            outputs = self._product(inner, down, expert)
            total.index_add_(0, tokens, outputs * routes.weights[tokens, slots, None])
        hidden.add_(total, alpha=factor)

    def rope_and_cache(
        self, queries: Heads, keys: Heads, values: Heads, rope: RoPE, positions: Tensor, slots: Tensor, cache: KVCache
    ) -> Tensor:
        """Apply RoPE to queries and keys, and cache each token whose slot is not negative. It returns the queries."""
        q_rope, k_rope = (apply_rope(normalized(*x), rope, positions) for x in (queries, keys))
        entries = torch.cat([normalized(*values) / cache.v_scale, k_rope / cache.k_scale], -1)[slots >= 0]
        in_fp8 = cache.entries.dtype == torch.uint8
        cache.entries[slots[slots >= 0]] = fp8.encode(entries).view(torch.uint8) if in_fp8 else entries.to(self.dtype)
        return q_rope.to(self.dtype)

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
        """`rope_and_cache`, and `linear_by_head` of MLA's `q_nope`."""
        return self.rope_and_cache(queries, keys, values, rope, positions, slots, cache), self.linear_by_head(
            q_nope, matrix
        )

    def attend(
        self,
        queries: Tensor,
        q_latent: Tensor | None,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        sinks: Tensor | None = None,
    ) -> AttentionOutput:
        """Paged attention. `queries` [tokens, heads, k_dim] score the keys, and MLA's `q_latent` scores the values.

        `sinks`, float32 [heads], are the scores of one more key, whose value is zeros.
        """
        (count, heads, _), width = queries.shape, cache.v_dim
        whole = torch.cat([queries] if q_latent is None else [q_latent, queries], -1).float()
        results, lse = whole.new_zeros(count, heads, width), whole.new_full((count, heads), -torch.inf)
        for tokens, entries, hidden in _gather_kv(cache, metadata):
            grouped = whole[tokens].unflatten(1, (entries.shape[1], -1))
            scores = torch.einsum("tgrd,sgd->tgrs", grouped, entries[..., -whole.shape[2] :]).mul_(scale)
            scores.masked_fill_(hidden[:, None, None], -torch.inf)
            results[tokens] = torch.einsum("tgrs,sgd->tgrd", scores.softmax(-1), entries[..., :width]).flatten(1, 2)
            lse[tokens] = scores.logsumexp(-1).flatten(1)
        if sinks is not None:
            results *= (lse - sinks).sigmoid()[..., None]
            lse = lse.logaddexp(sinks)
        return AttentionOutput(results.to(self.dtype), lse)

    def merge_attn_states(self, parts: AttentionOutput) -> AttentionOutput:
        """Attention over the union of disjoint sets of keys. The parts lie along a new first axis."""
        lse = parts.lse.logsumexp(0)
        shares = (parts.lse - lse.nan_to_num(neginf=0)).exp()
        return AttentionOutput((parts.values * shares[..., None]).sum(0).to(self.dtype), lse)

    def index_scores(self, queries: Tensor, weights: Tensor, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        """The indexer's float32 [tokens, slots]: each key's Σ weight · relu(query · key), or minus infinity."""
        scores = weights.new_full((len(queries), metadata.block_table.shape[1] * metadata.block_size), -torch.inf)
        for tokens, entries, hidden in _gather_kv(cache, metadata):
            summed = (weights[tokens, None] @ (queries[tokens].float() @ entries[:, 0].T).relu_())[:, 0]
            scores[tokens, : len(entries)] = summed.masked_fill_(hidden, -torch.inf)
        return scores

    def gated_delta(self, inputs: History, gates: Tensor, rule: DeltaRule, states: Tensor, chunks: Chunks) -> Tensor:
        """Gated delta attention, normed and under `gates` [tokens, heads, v_dim]. Padding gets zeros.

        It updates `states`, float32 [rows, heads, k_dim, v_dim]. One that holds no token may hold anything.
        """
        return gated_delta(inputs, gates, rule, states, chunks).to(self.dtype)

    def remember(self, history: History, chunks: Chunks) -> None:
        """Put each sequence's last vectors of this step into its ring."""
        kept = chunks.positions >= (chunks.ends - history.size).clamp_min(0)
        history.ring[chunks.rows[kept], chunks.positions[kept] % history.size] = history.values[kept]

    def sinkhorn(self, logits: Tensor, rounds: int, eps: float) -> Tensor:
        """Make float32 matrices [tokens, n, n] doubly stochastic: by a softmax, then by columns and rows in turn."""
        shares = logits.softmax(2) + eps
        for axis in [1, *[2, 1] * (rounds - 1)]:
            shares = shares / (shares.sum(axis, keepdim=True) + eps)
        return shares

    def multiply(self, inputs: Tensor, matrix: Matrix, index: int) -> Tensor:
        """float32 [tokens, N] from float32 inputs and one matrix of the stack, without its bias or input rounding."""
        _, rows, columns = matrix.shape
        step = max(1, _CHUNK_WEIGHTS[inputs.device.type] // columns)
        return torch.cat([inputs @ matrix.decode(index, slice(i, i + step)).T for i in range(0, rows, step)], 1)

    def _product(self, inputs: Tensor, matrix: Matrix, index: int, gated: bool = False) -> Tensor:
        result = self.multiply(matrix.inputs(inputs) if matrix.inputs else inputs, matrix, index)
        if matrix.bias is not None:
            result += matrix.bias
        return swiglu(result) if gated else result


def swiglu(both: Tensor, limit: float | None = None) -> Tensor:
    """The SiLU of the first half times the second. `limit` caps the first, and the second's magnitude."""
    gate, up = both.chunk(2, -1)
    return silu(gate) * up if limit is None else silu(gate.clamp_max(limit)) * up.clamp(-limit, limit)


def normalized(values: Tensor, norm: Norm | None) -> Tensor:
    return rms_norm(values.float(), values.shape[-1:], norm.weight.float(), norm.eps) if norm else values.float()


def apply_rope(heads: Tensor, rope: RoPE, positions: Tensor) -> Tensor:
    cos, sin = rope.cos_sin[positions.clamp_min(0), :, None].unbind(1)
    half, result = cos.shape[-1], heads.clone()
    first, second = slice(0, half), slice(half, 2 * half)
    if rope.interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    result[..., first] = heads[..., first] * cos - heads[..., second] * sin
    result[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return result


def _by_value(numbers: Tensor) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
    """Each number that is not negative, with its places."""
    return ((x, (numbers == x).nonzero(as_tuple=True)) for x in numbers.unique().tolist() if x >= 0)


def _gather_kv(cache: KVCache, metadata: AttentionMetadata) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield some tokens of one sequence, the float32 entries that any of them attends to, and each one's mask."""
    starts = torch.zeros_like(metadata.seq_lens) if metadata.window_starts is None else metadata.window_starts
    for row, (tokens,) in _by_value(torch.where(metadata.seq_lens > starts, metadata.rows, -1)):
        places = torch.arange(int(starts[tokens].min()), int(metadata.seq_lens[tokens].max()), device=tokens.device)
        entries = cache.entries[
            metadata.block_table[row, places // metadata.block_size] * metadata.block_size
            + places % metadata.block_size
        ]
        if entries.dtype == torch.uint8:
            entries = entries.view(torch.float8_e4m3fn).float()
            entries[..., : cache.v_dim] *= cache.v_scale
            entries[..., cache.v_dim :] *= cache.k_scale
        for some in tokens.split(_QUERY_CHUNK):
            yield some, entries.float(), (places >= metadata.seq_lens[some, None]) | (places < starts[some, None])
