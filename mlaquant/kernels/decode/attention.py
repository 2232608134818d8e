"""Attention over a paged cache, split along the sequence. MLA has one cached head, whose value is a key too."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode.bits import widen
from mlaquant.kernels.decode.launch import is_roomy, launch, take_turn
from mlaquant.kernels.decode.operands import Attended, Reach, Store

_NEVER = tl.constexpr(float("-inf"))
_PROGRAMS, _MOST_SPLITS, _WINDOW_SPLITS = 256, 32, 4
_KEYS = 32
"""Read at once."""


@triton.jit
def _cached(places: tl.tensor, seen: tl.tensor, width: tl.constexpr, room: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """[keys, room]. Slots out of reach may hold anything, so they are not read."""
    column = tl.arange(0, room)[None, :]
    stored = tl.load(places[:, None] + column, mask=seen[:, None] & (column < width), other=0)
    return (widen(stored) if stored.dtype == tl.uint8 else stored).to(like.dtype)


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    results: tl.tensor, log_sums: tl.tensor, queries: tl.tensor, absorbed: tl.tensor, entries: tl.tensor,
    table: tl.tensor, rows: tl.tensor, lengths: tl.tensor, starts: tl.tensor, sinks: tl.tensor, table_stride: int,
    scale: float, key_scale: float, value_scale: float, heads: tl.constexpr, cached_heads: tl.constexpr,
    key_width: tl.constexpr, value_width: tl.constexpr, key_room: tl.constexpr, value_room: tl.constexpr,
    page: tl.constexpr, run: tl.constexpr, block_heads: tl.constexpr, block: tl.constexpr, overlap: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `block_heads` query heads of `run` tokens, against one split of one cached head."""
    sharing: tl.constexpr = heads // cached_heads
    line, cached_head = tl.arange(0, run * block_heads), tl.program_id(1) % cached_heads
    token = tl.program_id(0) * run + line // block_heads
    head = tl.program_id(1) // cached_heads * block_heads + line % block_heads
    real, query = head < sharing, token * heads + cached_head * sharing + head
    own = tl.load(lengths + token)
    length, table = tl.max(own), table + tl.load(rows + tl.program_id(0) * run) * table_stride
    if starts is None:
        share = tl.cdiv(length, tl.num_programs(2) * block) * block
        start, stop = tl.program_id(2) * share, tl.minimum(tl.program_id(2) * share + share, length)
    else:
        skipped = tl.load(starts + token)
        start = tl.min(tl.where(own > skipped, skipped, length)) // block * block
        share = tl.cdiv(length - start, tl.num_programs(2) * block) * block
        start += tl.program_id(2) * share
        stop = tl.minimum(start + share, length)
    take_turn(overlap)

    of_key, of_value = tl.arange(0, key_room)[None, :], tl.arange(0, value_room)[None, :]
    in_value = real[:, None] & (of_value < value_width)
    asking = tl.load(
        queries + query[:, None] * key_width + of_key, mask=real[:, None] & (of_key < key_width), other=0.0
    )
    if absorbed is not None:
        latent = tl.load(absorbed + query[:, None] * value_width + of_value, mask=in_value, other=0.0)
    top, mass = tl.full((run * block_heads,), -1e30, tl.float32), tl.zeros((run * block_heads,), tl.float32)
    if sinks is not None:
        counted = head < tl.where(tl.program_id(2) == 0, sharing, 0)
        top, mass = tl.load(sinks + cached_head * sharing + head, mask=counted, other=-1e30), counted.to(tl.float32)
    total = tl.zeros((run * block_heads, value_room), tl.float32)
    for first in range(start, stop, block):
        key = first + tl.arange(0, block)
        if page % block == 0:
            slot = tl.load(table + first // page).to(tl.int64) * page + first % page + tl.arange(0, block)
        else:
            slot = tl.load(table + key // page, mask=key < stop, other=0).to(tl.int64) * page + key % page
        places = entries + (slot * cached_heads + cached_head) * (value_width + key_width)
        keys = _cached(places + value_width, key < stop, key_width, key_room, asking)
        values = _cached(places, key < stop, value_width, value_room, asking)
        scores = tl.dot(asking, tl.trans(keys)) * (scale * key_scale)
        if absorbed is not None:
            scores += tl.dot(latent, tl.trans(values)) * (scale * value_scale)
        scores = tl.where(key[None, :] < own[:, None], scores, _NEVER)
        if starts is not None:
            scores = tl.where(key[None, :] >= skipped[:, None], scores, _NEVER)
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
        top, mass = new_top, mass * fade + tl.sum(weights, 1)

    place, some = tl.program_id(2) * tl.num_programs(0) * run * heads + query, tl.where(mass == 0, 1, mass)
    total *= (value_scale / some)[:, None]
    tl.store(results + place[:, None] * value_width + of_value, total.to(results.dtype.element_ty), mask=in_value)
    tl.store(log_sums + place, tl.where(mass == 0, _NEVER, top + tl.log(some)), mask=real)


def attend(
    queries: Tensor, absorbed: Tensor | None, store: Store, reach: Reach, scale: float, sinks: Tensor | None = None
) -> Attended:
    (tokens, heads, key_width), cached_heads = queries.shape, store.entries.shape[1]
    sharing = heads // cached_heads
    block_heads = 16 if reach.run == 1 else min(4 if is_roomy(queries.device) else 2, triton.next_power_of_2(sharing))
    grid = tokens // reach.run, cached_heads * triton.cdiv(sharing, block_heads)
    most = min(_MOST_SPLITS, _PROGRAMS // max(1, grid[0] * grid[1]), reach.table.shape[1] * reach.page // _KEYS)
    most = most if reach.starts is None else min(most, _WINDOW_SPLITS)
    splits = max(1, triton.next_power_of_2(most + 1) // 2)
    log_sums = queries.new_empty(splits, tokens, heads, dtype=torch.float32)
    results = (log_sums if splits > 1 else queries).new_empty(splits, tokens, heads, store.value_width)
    stages = 5 if reach.run == 1 and splits < _MOST_SPLITS // 2 else 2  # 5 hold two blocks, behind their pages' numbers
    launch(
        _attend, (*grid, splits), results, log_sums, queries, absorbed, store.entries, reach.table, reach.rows,
        reach.lengths, reach.starts, sinks, reach.table.stride(0), scale, store.key_scale, store.value_scale, heads,
        cached_heads, key_width, store.value_width, _room(key_width), _room(store.value_width), reach.page, reach.run,
        block_heads, _KEYS, num_warps=8 if reach.run * block_heads * store.value_width > 2**14 else 4,
        num_stages=stages,
    )  # fmt: skip
    return merge(Attended(results, log_sums), queries.dtype) if splits > 1 else Attended(results[0], log_sums[0])


@triton.jit(do_not_specialize=["parts"])
def _merge(
    results: tl.tensor, merged_sums: tl.tensor, values: tl.tensor, log_sums: tl.tensor, parts: int,
    width: tl.constexpr, parts_room: tl.constexpr, block: tl.constexpr, overlap: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(overlap)
    query, part, column = tl.program_id(0), tl.arange(0, parts_room), tl.program_id(1) * block + tl.arange(0, block)
    place = part * tl.num_programs(0) + query
    logs = tl.load(log_sums + place, mask=part < parts, other=_NEVER)
    held = tl.load(values + place[:, None] * width + column, mask=(part < parts)[:, None] & (column < width), other=0.0)
    top = tl.maximum(tl.max(logs), -1e30)
    shares = tl.exp(logs - top)
    mass = tl.sum(shares)
    some = tl.where(mass == 0, 1, mass)
    total = tl.sum(held.to(tl.float32) * shares[:, None], 0) / some
    tl.store(results + query * width + column, total.to(results.dtype.element_ty), mask=column < width)
    tl.store(merged_sums + query, tl.where(mass == 0, _NEVER, top + tl.log(some)), mask=tl.program_id(1) == 0)


def merge(parts: Attended, dtype: torch.dtype) -> Attended:
    count, tokens, heads, width = parts.values.shape
    merged = Attended(parts.values.new_empty(tokens, heads, width, dtype=dtype), torch.empty_like(parts.log_sums[0]))
    room = max(4, triton.next_power_of_2(count))
    block, warps = (_room(width), 4) if room == 4 else (max(16, 512 // room), 1)  # no sum crosses warps
    grid = tokens * heads, triton.cdiv(width, block)
    launch(_merge, grid, *merged, *parts, count, width, room, block, num_warps=warps)
    return merged


@triton.jit(do_not_specialize=["pages"])
def _index(
    scores: tl.tensor, queries: tl.tensor, weights: tl.tensor, entries: tl.tensor, table: tl.tensor, rows: tl.tensor,
    lengths: tl.tensor, pages: int, heads: tl.constexpr, width: tl.constexpr, heads_room: tl.constexpr,
    room: tl.constexpr, page: tl.constexpr, overlap: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one page for one token."""
    take_turn(overlap)
    token, key = tl.program_id(0), tl.program_id(1) * page + tl.arange(0, page)
    length, summed = tl.load(lengths + token), tl.zeros((page,), tl.float32)
    if tl.program_id(1) * page < length:
        head, column = tl.arange(0, heads_room)[:, None], tl.arange(0, room)[None, :]
        query = token * heads + head
        asking = tl.load(queries + query * width + column, mask=(head < heads) & (column < width), other=0.0)
        slot = tl.load(table + tl.load(rows + token) * pages + tl.program_id(1)).to(tl.int64) * page + key % page
        products = tl.dot(asking, tl.trans(_cached(entries + slot * width, key < length, width, room, asking)))
        summed = tl.sum(tl.maximum(products, 0) * tl.load(weights + query, mask=head < heads, other=0), 0)
    tl.store(scores + token.to(tl.int64) * pages * page + key, tl.where(key < length, summed, _NEVER))


def index(queries: Tensor, weights: Tensor, store: Store, reach: Reach) -> Tensor:
    (tokens, heads, width), pages = queries.shape, reach.table.shape[1]
    scores = weights.new_empty(tokens, pages * reach.page)
    launch(
        _index, (tokens, pages), scores, queries, weights, store.entries, reach.table, reach.rows, reach.lengths,
        pages, heads, width, _room(heads), _room(width), reach.page,
    )  # fmt: skip
    return scores


def _room(width: int) -> int:
    """Tensor cores take powers of two, from 16 on."""
    return max(16, int(triton.next_power_of_2(width)))
