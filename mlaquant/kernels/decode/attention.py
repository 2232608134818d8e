"""Paged attention, split along the sequence. MLA has one KV head, whose value is a key too."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from mlaquant.kernels.decode.bits import widen
from mlaquant.kernels.decode.launch import has_pdl, launch, pdl_wait, prefetch, shared_memory
from mlaquant.kernels.decode.operands import AttentionMetadata, AttentionOutput, KVCache

_NEG_INF, _LOG2_E = tl.constexpr(float("-inf")), tl.constexpr(math.log2(math.e))
_PROGRAMS, _WINDOW_SPLITS = 132, 4


@triton.jit
def _log(x: tl.tensor, pdl: tl.constexpr) -> tl.tensor:
    """A GPU that has PDL is NVIDIA's, where one instruction does for thirty."""
    return libdevice.fast_logf(x) if pdl else tl.log(x)


@triton.jit
def _cast_like(stored: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (widen(stored) if stored.dtype == tl.uint8 else stored).to(other.dtype)


@triton.jit
def _load_rows(places: tl.tensor, seen: tl.tensor, width: tl.constexpr, padded: tl.constexpr) -> tl.tensor:
    """Load [keys, padded]. Slots that are not attended to may hold anything, so they are masked."""
    column = tl.arange(0, padded)[None, :]
    return tl.load(places[:, None] + column, mask=seen[:, None] & (column < width), other=0)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor, transposed: tl.constexpr) -> tl.tensor:
    """`tl.dot`, optionally into a transposed `acc`: Hopper's tensor cores take 64 rows, but as few as 16 columns."""
    return tl.dot(tl.trans(right), tl.trans(left), acc) if transposed else tl.dot(left, right, acc)


@triton.jit(do_not_specialize=["block_table_stride"])
def _attend(
    results: tl.tensor,
    lse: tl.tensor,
    queries: tl.tensor,
    q_latent: tl.tensor,
    entries: tl.tensor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    block_table: tl.tensor,
    rows: tl.tensor,
    seq_lens: tl.tensor,
    window_starts: tl.tensor,
    sinks: tl.tensor,
    block_table_stride: int,
    scale: float,
    k_scale: float,
    v_scale: float,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    k_dim: tl.constexpr,
    v_dim: tl.constexpr,
    k_dim_padded: tl.constexpr,
    v_dim_padded: tl.constexpr,
    block_size: tl.constexpr,
    q_tile: tl.constexpr,
    block_h: tl.constexpr,
    block_n: tl.constexpr,
    transposed: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """A program takes `block_h` query heads of `q_tile` tokens, against one split of one KV head."""
    group_size: tl.constexpr = heads // kv_heads
    block_m: tl.constexpr = q_tile * block_h
    entry: tl.constexpr = v_dim + k_dim
    m, kv_head = tl.arange(0, block_m), tl.program_id(1) % kv_heads
    first_token = (tl.num_programs(0) - 1 - tl.program_id(0)) * q_tile  # the last tokens have the most to do
    token, head = first_token + m // block_h, tl.program_id(1) // kv_heads * block_h + m % block_h
    real, query = head < group_size, token * heads + kv_head * group_size + head
    own, block_table = tl.load(seq_lens + token), block_table + tl.load(rows + first_token) * block_table_stride
    length, start = (tl.load(seq_lens + first_token) if q_tile == 1 else tl.max(own)), 0
    if window_starts is not None:
        skipped = tl.load(window_starts + token)
        start = tl.min(tl.where(own > skipped, skipped, length)) // block_n * block_n
    share = tl.cdiv(length - start, tl.num_programs(2) * block_n) * block_n
    start += tl.program_id(2) * share
    stop = tl.minimum(start + share, length)
    if q_tile == 1 and kv_heads == 1 and block_size % block_n == 0:  # or the first block would wait for the queries
        lowest = (
            tl.load(block_table + start // block_size, mask=start < stop, other=0).to(tl.int64) * block_size
            + start % block_size
        )
        prefetch(entries + lowest * entry, tl.minimum(stop - start, block_n) * entry, pdl)
    pdl_wait(pdl)

    place = tl.program_id(2) * tl.num_programs(0) * q_tile * heads + query
    if tl.program_id(2) > 0 and start >= stop:
        tl.store(lse + place, _NEG_INF, mask=real)
        return
    q = _load_rows(queries + query * k_dim, real, k_dim, k_dim_padded)
    if q_latent is not None:
        q_absorbed = _load_rows(q_latent + query * v_dim, real, v_dim, v_dim_padded)
    row_max, exp_sum = tl.full((block_m,), -1e30, tl.float32), tl.zeros((block_m,), tl.float32)
    if sinks is not None:
        counted = head < tl.where(tl.program_id(2) == 0, group_size, 0)
        row_max = tl.load(sinks + kv_head * group_size + head, mask=counted, other=-1e30) * _LOG2_E
        exp_sum = counted.to(tl.float32)
    acc = tl.zeros((v_dim_padded, block_m) if transposed else (block_m, v_dim_padded), tl.float32)
    if transposed:  # the keys lie across warps, so they are summed once, at the end
        exp_sum = tl.where(tl.arange(0, block_n)[None, :] == 0, exp_sum[:, None], 0)
    scale *= _LOG2_E * (k_scale if q_latent is None else v_scale)
    # What LICM would hoist does not fit in registers.
    for first in tl.range(start, stop, block_n, disable_licm=transposed):
        key = first + tl.arange(0, block_n)
        if k_desc is None:
            if block_size % block_n == 0:
                slot = (
                    tl.load(block_table + first // block_size).to(tl.int64) * block_size
                    + first % block_size
                    + tl.arange(0, block_n)
                )
            else:
                slot = (
                    tl.load(block_table + key // block_size, mask=key < stop, other=0).to(tl.int64) * block_size
                    + key % block_size
                )
            places = entries + (slot * kv_heads + kv_head) * entry
            keys = _load_rows(places + v_dim, key < stop, k_dim, k_dim_padded)
            values = _load_rows(places, key < stop, v_dim, v_dim_padded)
        else:  # a last block is read from before its start, which gives zeros and leaves out what it does not hold
            which = tl.load(block_table + first // block_size) * (block_size // block_n) + first % block_size // block_n
            shift = tl.minimum(stop - first - block_n, 0)
            keys = tl.reshape(k_desc.load([which, kv_head, shift, 0]), (block_n, k_dim_padded))
            values = tl.reshape(v_desc.load([which, kv_head, shift, 0]), (block_n, v_dim_padded))
            key = tl.where(key + shift < first, length, key + shift)
        keys, values = _cast_like(keys, q), _cast_like(values, q)
        scores = _dot(q, tl.trans(keys), None, transposed)
        if q_latent is not None:
            scores = _dot(q_absorbed, tl.trans(values), scores * (k_scale / v_scale), transposed)
        scores = tl.trans(scores) if transposed else scores
        if window_starts is not None:
            scores = tl.where(key[None, :] >= skipped[:, None], scores, _NEG_INF)
        scores = tl.where(key[None, :] < own[:, None], scores, _NEG_INF)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        alpha, weights = tl.exp2(row_max - new_max), tl.exp2(scores * scale - new_max[:, None])
        acc = _dot(
            weights.to(values.dtype), values, acc * (alpha[None, :] if transposed else alpha[:, None]), transposed
        )
        exp_sum = exp_sum * alpha[:, None] + weights if transposed else exp_sum * alpha + tl.sum(weights, 1)
        row_max = new_max

    if transposed:
        exp_sum = tl.sum(exp_sum, 1)
    some, column = tl.where(exp_sum == 0, 1, exp_sum), tl.arange(0, v_dim_padded)[None, :]
    acc = ((tl.trans(acc) if transposed else acc) * (v_scale / some)[:, None]).to(results.dtype.element_ty)
    tl.store(results + place[:, None] * v_dim + column, acc, mask=real[:, None] & (column < v_dim))
    tl.store(lse + place, tl.where(exp_sum == 0, _NEG_INF, row_max / _LOG2_E + _log(some, pdl)), mask=real)


def _can_use_tma(cache: KVCache, metadata: AttentionMetadata) -> bool:
    """Whether the GPU has TMA, and shared memory for its tiles. TMA needs rows that start on 16 bytes."""
    entries, width = cache.entries, cache.v_dim
    suits = metadata.block_size % 64 == 0 and math.gcd(width, entries.shape[2]) * entries.itemsize % 16 == 0
    fits = shared_memory(entries.device) >= 228 and _padded(width) + _padded(entries.shape[2] - width) <= 576
    return suits and fits and (entries.is_cpu or has_pdl(entries.device))


def _descriptor(entries: Tensor, block_n: int) -> TensorDescriptor:
    blocks = entries.unflatten(0, (-1, block_n)).transpose(1, 2)
    return TensorDescriptor.from_tensor(blocks, [1, 1, block_n, _padded(entries.shape[2])])


class _Tiling(NamedTuple):
    heads: int
    keys: int
    stages: int
    transposed: bool = False


def _tiling(queries: Tensor, cache: KVCache, metadata: AttentionMetadata, use_tma: bool) -> _Tiling:
    """Choose the tiling that is fastest on Hopper. Other GPUs get what fits in their shared memory."""
    (tokens, heads, k_dim), (_, kv_heads, _) = queries.shape, cache.entries.shape
    group_size, narrow = heads // kv_heads, _padded(cache.v_dim) + _padded(k_dim) <= 512
    if metadata.q_tile > 1:
        block_m = 64 if shared_memory(queries.device) > 128 else 32
        some = min(max(1, block_m // metadata.q_tile), triton.next_power_of_2(group_size))
        return _Tiling(some, 64, 5 if narrow else 2) if use_tma else _Tiling(some, 32, 2)
    if not use_tma:
        return _Tiling(16, 32, 5)  # 5 stages hold two tiles, behind their block table entries
    if narrow or cache.entries.dtype == torch.uint8:
        return _Tiling(16, 64 if narrow else 32, 3)
    if tokens * triton.cdiv(heads, 16) * metadata.block_table.shape[1] * metadata.block_size <= 32 * _PROGRAMS:
        return _Tiling(16, 32, 2)
    return _Tiling(32 if group_size > 16 and tokens * group_size >= 64 else 16, 64, 3, transposed=True)


def attend(
    queries: Tensor,
    q_latent: Tensor | None,
    cache: KVCache,
    metadata: AttentionMetadata,
    scale: float,
    sinks: Tensor | None = None,
) -> AttentionOutput:
    (tokens, heads, k_dim), (_, kv_heads, _), width = queries.shape, cache.entries.shape, cache.v_dim
    q_tile, use_tma = metadata.q_tile, _can_use_tma(cache, metadata)
    block_h, block_n, stages, transposed = _tiling(queries, cache, metadata, use_tma)
    grid = tokens // q_tile, kv_heads * triton.cdiv(heads // kv_heads, block_h)
    programs = _PROGRAMS if transposed or q_tile > 1 else 2 * _PROGRAMS
    most = min(programs // max(1, grid[0] * grid[1]), metadata.block_table.shape[1] * metadata.block_size // block_n)
    splits = max(1, most if metadata.window_starts is None else min(most, _WINDOW_SPLITS))
    blocks = (
        _descriptor(x, block_n) if use_tma else None for x in (cache.entries[..., width:], cache.entries[..., :width])
    )
    lse = queries.new_empty(splits, tokens, heads, dtype=torch.float32)
    results = queries.new_empty(splits, tokens, heads, width)
    launch(
        _attend,
        (*grid, splits),
        results,
        lse,
        queries,
        q_latent,
        cache.entries,
        *blocks,
        metadata.block_table,
        metadata.rows,
        metadata.seq_lens,
        metadata.window_starts,
        sinks,
        metadata.block_table.stride(0),
        scale,
        cache.k_scale,
        cache.v_scale,
        heads,
        kv_heads,
        k_dim,
        width,
        _padded(k_dim),
        _padded(width),
        metadata.block_size,
        q_tile,
        block_h,
        block_n,
        transposed,
        num_warps=8 if q_tile * block_h * width > 2**14 else 4,
        num_stages=stages,
    )
    if splits > 1:
        return merge_attn_states(AttentionOutput(results, lse), queries.dtype)
    return AttentionOutput(results[0], lse[0])


@triton.jit(do_not_specialize=["parts"])
def _merge_attn_states(
    results: tl.tensor,
    merged_lse: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    parts: int,
    width: tl.constexpr,
    rounds: tl.constexpr,
    some: tl.constexpr,
    block_n: tl.constexpr,
    eager: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """A program takes `block_n` columns of one query, `some` parts at a time. An empty part may hold anything."""
    pdl_wait(pdl, eager)
    query, column = tl.program_id(0), tl.program_id(1) * block_n + tl.arange(0, block_n)
    loaded, maxima = (), tl.full((some, 1), -1e30, tl.float32)
    for i in tl.static_range(rounds):
        part = i * some + tl.arange(0, some)[:, None]
        place = part * tl.num_programs(0) + query
        part_lse = tl.load(lse + place, mask=part < parts, other=_NEG_INF)
        loaded += (
            (part_lse, tl.load(values + place * width + column, mask=(part < parts) & (column < width), other=0.0)),
        )
        maxima = tl.maximum(maxima, part_lse)
    row_max, exp_sums, accs = tl.max(maxima), tl.zeros_like(maxima), tl.zeros((some, block_n), tl.float32)
    for i in tl.static_range(rounds):
        part_lse, held = loaded[i]
        shares = tl.exp(part_lse - row_max)
        exp_sums += shares
        accs += tl.where(part_lse > _NEG_INF, held, 0).to(tl.float32) * shares
    exp_sum = tl.sum(exp_sums)
    divisor = tl.where(exp_sum == 0, 1, exp_sum)
    acc = (tl.sum(accs, 0) / divisor).to(results.dtype.element_ty)
    tl.store(results + query * width + column, acc, mask=column < width)
    tl.store(
        merged_lse + query, tl.where(exp_sum == 0, _NEG_INF, row_max + _log(divisor, pdl)), mask=tl.program_id(1) == 0
    )


def merge_attn_states(parts: AttentionOutput, dtype: torch.dtype) -> AttentionOutput:
    count, tokens, heads, width = parts.values.shape
    merged = AttentionOutput(parts.values.new_empty(tokens, heads, width, dtype=dtype), torch.empty_like(parts.lse[0]))
    some = min(16, max(4, triton.next_power_of_2(count)))
    block_n = min(_padded(width), max(16, 2048 // max(some, triton.next_power_of_2(count))))
    grid, rounds = (tokens * heads, triton.cdiv(width, block_n)), triton.cdiv(count, some)
    launch(_merge_attn_states, grid, *merged, *parts, count, width, rounds, some, block_n, tokens <= 4, num_warps=1)
    return merged


@triton.jit(do_not_specialize=["max_blocks"])
def _index_scores(
    scores: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    entries: tl.tensor,
    block_table: tl.tensor,
    rows: tl.tensor,
    seq_lens: tl.tensor,
    max_blocks: int,
    heads: tl.constexpr,
    width: tl.constexpr,
    heads_padded: tl.constexpr,
    padded: tl.constexpr,
    block_size: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """A program takes one block of the KV cache for one token."""
    pdl_wait(pdl)
    token, key = tl.program_id(0), tl.program_id(1) * block_size + tl.arange(0, block_size)
    length, summed = tl.load(seq_lens + token), tl.zeros((block_size,), tl.float32)
    if tl.program_id(1) * block_size < length:
        head, column = tl.arange(0, heads_padded)[:, None], tl.arange(0, padded)[None, :]
        query = token * heads + head
        q = tl.load(queries + query * width + column, mask=(head < heads) & (column < width), other=0.0)
        slot = (
            tl.load(block_table + tl.load(rows + token) * max_blocks + tl.program_id(1)).to(tl.int64) * block_size
            + key % block_size
        )
        products = tl.dot(q, tl.trans(_cast_like(_load_rows(entries + slot * width, key < length, width, padded), q)))
        summed = tl.sum(tl.maximum(products, 0) * tl.load(weights + query, mask=head < heads, other=0), 0)
    tl.store(scores + token.to(tl.int64) * max_blocks * block_size + key, tl.where(key < length, summed, _NEG_INF))


def index_scores(queries: Tensor, weights: Tensor, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
    (tokens, heads, width), max_blocks = queries.shape, metadata.block_table.shape[1]
    scores = weights.new_empty(tokens, max_blocks * metadata.block_size)
    launch(
        _index_scores,
        (tokens, max_blocks),
        scores,
        queries,
        weights,
        cache.entries,
        metadata.block_table,
        metadata.rows,
        metadata.seq_lens,
        max_blocks,
        heads,
        width,
        _padded(heads),
        _padded(width),
        metadata.block_size,
    )
    return scores


def _padded(width: int) -> int:
    """Round up to what tensor cores take: a power of two, from 16 on."""
    return max(16, int(triton.next_power_of_2(width)))
