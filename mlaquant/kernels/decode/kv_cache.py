"""One kernel that normalizes a projection's outputs, applies RoPE and writes the KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode.bits import to_e4m3
from mlaquant.kernels.decode.launch import launch, pdl_launch_dependents, pdl_wait
from mlaquant.kernels.decode.operands import Heads, KVCache, Matrix, RoPE

_ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(64)
"""The rows of MLA's absorbed query that one program computes, and the columns of each of its loads."""


@triton.jit
def _write_head(
    target: tl.tensor,
    source: tl.tensor,
    norm_weight: tl.tensor,
    cos_sin: tl.tensor,
    slot: tl.tensor,
    eps: float,
    scale: float,
    width: tl.constexpr,
    padded: tl.constexpr,
    half: tl.constexpr,
    interleaved: tl.constexpr,
) -> None:
    """Normalize, rotate and write one head. Nothing is written if `slot` is negative."""
    place = tl.arange(0, padded)
    x, inv_rms = tl.load(source + place, mask=place < width, other=0.0).to(tl.float32), 1.0
    if norm_weight is not None:
        inv_rms = tl.rsqrt(tl.sum(x * x) / width + eps)
        x *= tl.load(norm_weight + place, mask=place < width, other=0.0).to(tl.float32)
    if half > 0:
        rotated = place < 2 * half
        if interleaved:
            partner, pair, first = place ^ 1, place // 2, place % 2 == 0
        else:
            partner, pair, first = (place + half) % (2 * half), place % half, place < half
        y = tl.load(source + partner, mask=rotated, other=0.0).to(tl.float32)
        if norm_weight is not None:
            y *= tl.load(norm_weight + partner, mask=rotated, other=0.0).to(tl.float32)
        cos, sin = (
            tl.load(cos_sin + pair, mask=rotated, other=1.0),
            tl.load(cos_sin + half + pair, mask=rotated, other=0.0),
        )
        x = x * cos + tl.where(first, -y, y) * sin
    x *= inv_rms
    x = to_e4m3(x / scale) if target.dtype.element_ty == tl.uint8 else x.to(target.dtype.element_ty)
    tl.store(target + place, x, mask=place < tl.where(slot >= 0, width, 0))


@triton.jit
def _absorb(
    q_latent: tl.tensor,
    source: tl.tensor,
    matrix: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    row, column, weights = first + tl.arange(0, _ROWS), tl.arange(0, _COLUMNS)[:, None], ()
    for start in tl.static_range(0, width, _COLUMNS):
        weights += (tl.load(matrix + row * width + start + column, mask=start + column < width, other=0.0),)
    pdl_wait(pdl, eager=True)
    sums = tl.zeros((_COLUMNS, _ROWS), tl.float32)
    for start in tl.static_range(0, width, _COLUMNS):
        x = tl.load(tl.broadcast_to(source + start + column, sums.shape), mask=start + column < width, other=0.0)
        sums += weights[start // _COLUMNS].to(tl.float32) * x.to(tl.float32)
    tl.store(q_latent + row, tl.sum(sums, 0).to(q_latent.dtype.element_ty))


@triton.jit
def _rope_and_cache(
    q_rope: tl.tensor,
    entries: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    q_norm: tl.tensor,
    query_stride: int,
    query_head_stride: int,
    keys: tl.tensor,
    k_norm: tl.tensor,
    key_stride: int,
    key_head_stride: int,
    values: tl.tensor,
    v_norm: tl.tensor,
    value_stride: int,
    value_head_stride: int,
    q_latent: tl.tensor,
    q_nope: tl.tensor,
    matrix: tl.tensor,
    nope_dim: tl.constexpr,
    eps: float,
    k_scale: float,
    v_scale: float,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    k_dim: tl.constexpr,
    v_dim: tl.constexpr,
    k_dim_padded: tl.constexpr,
    v_dim_padded: tl.constexpr,
    half: tl.constexpr,
    interleaved: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """A program takes one head of one token: the queries', the keys', then the values'. Later ones absorb some rows."""
    pdl_launch_dependents(pdl and matrix is not None)
    token, job = tl.program_id(0), tl.program_id(1)
    if matrix is not None and job >= heads + 2 * kv_heads:
        first = (job - heads - 2 * kv_heads) * _ROWS
        source = q_nope + token * query_stride + first // v_dim * query_head_stride
        _absorb(q_latent + token * heads * v_dim, source, matrix, first, nope_dim, pdl)
        return
    cos_sin += tl.maximum(tl.load(positions + token), 0) * 2 * half
    slot, head = tl.load(slots + token), (job - heads) % kv_heads
    entry = entries + (slot.to(tl.int64) * kv_heads + head) * (v_dim + k_dim)
    pdl_wait(pdl, eager=matrix is not None)
    if job < heads:
        _write_head(
            q_rope + (token * heads + job) * k_dim,
            queries + token * query_stride + job * query_head_stride,
            q_norm,
            cos_sin,
            token,
            eps,
            1.0,
            k_dim,
            k_dim_padded,
            half,
            interleaved,
        )
    elif job < heads + kv_heads:
        _write_head(
            entry + v_dim,
            keys + token * key_stride + head * key_head_stride,
            k_norm,
            cos_sin,
            slot,
            eps,
            k_scale,
            k_dim,
            k_dim_padded,
            half,
            interleaved,
        )
    elif v_dim > 0:
        _write_head(
            entry,
            values + token * value_stride + head * value_head_stride,
            v_norm,
            cos_sin,
            slot,
            eps,
            v_scale,
            v_dim,
            v_dim_padded,
            0,
            False,
        )


def can_absorb(q_nope: Tensor, queries: Heads, matrix: Matrix) -> bool:
    """Whether `rope_and_cache` can also multiply `q_nope` by the matrix."""
    return matrix.shape[1] % _ROWS.value == 0 and q_nope.stride() == queries.values.stride()


def rope_and_cache(
    queries: Heads,
    keys: Heads,
    values: Heads,
    rope: RoPE,
    positions: Tensor,
    slots: Tensor,
    cache: KVCache,
    dtype: torch.dtype,
    product: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    """As the reference. With `product`, which is `q_latent`, `q_nope` and the weights, it also absorbs the queries."""
    (tokens, heads, k_dim), kv_heads = queries.values.shape, keys.values.shape[1]
    q_rope, parts = queries.values.new_empty(queries.values.shape, dtype=dtype), (queries, keys, values)
    sources = (x for part, norm in parts for x in (part, norm and norm.weight, *part.stride()[:2]))
    eps = next((norm.eps for _, norm in parts if norm), 0.0)
    jobs = heads + 2 * kv_heads + (heads * cache.v_dim // _ROWS.value if product else 0)
    nope_dim = product[1].shape[2] if product else 0
    launch(
        _rope_and_cache,
        (tokens, jobs),
        q_rope,
        cache.entries,
        rope.cos_sin,
        positions,
        slots,
        *sources,
        *product or [None] * 3,
        nope_dim,
        eps,
        cache.k_scale,
        cache.v_scale,
        heads,
        kv_heads,
        k_dim,
        cache.v_dim,
        triton.next_power_of_2(k_dim),
        triton.next_power_of_2(max(1, cache.v_dim)),
        rope.cos_sin.shape[2],
        rope.interleaved,
        num_warps=1,
    )
    return q_rope
