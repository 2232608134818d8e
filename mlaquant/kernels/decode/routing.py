"""Choosing experts, listing each expert's slots and summing their outputs, without a host sync."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode.launch import launch, pdl_wait
from mlaquant.kernels.decode.operands import RouterConfig, Routes

_NEG_INF = tl.constexpr(float("-inf"))
_SCANNED, _SUMMED = 1024, 512


@triton.jit
def _route(
    experts: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    factor: float,
    count: tl.constexpr,
    top_k: tl.constexpr,
    sigmoid: tl.constexpr,
    n_group: tl.constexpr,
    topk_group: tl.constexpr,
    renormalize: tl.constexpr,
    slots: tl.constexpr,
    groups_padded: tl.constexpr,
    members_padded: tl.constexpr,
    slots_padded: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    token, group, member = tl.program_id(0), tl.arange(0, groups_padded), tl.arange(0, members_padded)[None, :]
    expert, real = (
        group[:, None] * (count // n_group) + member,
        (group[:, None] < n_group) & (member < count // n_group),
    )
    live = tl.load(positions + token) >= 0
    offsets = 0 if bias is None else tl.load(bias + expert, mask=real, other=0)
    pdl_wait(pdl)
    scores = tl.load(logits + token * count + expert, mask=real, other=_NEG_INF)
    if sigmoid:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranked = tl.where(real, scores + offsets, _NEG_INF)
    ranked = tl.where(ranked == ranked, ranked, _NEG_INF)  # NaN too must lead to experts that exist
    if n_group > 1:
        group_scores, best = tl.max(ranked, 1, return_indices=True)
        if bias is not None:
            group_scores += tl.max(tl.where(member == best[:, None], _NEG_INF, ranked), 1)
        ahead = (group_scores[None, :] > group_scores[:, None]) | (group_scores[None, :] == group_scores[:, None]) & (
            group < group[:, None]
        )
        ranked = tl.where(tl.sum(ahead.to(tl.int32), 1, keep_dims=True) < topk_group, ranked, _NEG_INF)

    slot = tl.arange(0, slots_padded)
    chosen, shares = tl.full((slots_padded,), count, tl.int32), tl.zeros((slots_padded,), tl.float32)
    # Floats as integers of the same order, which leaves room below minus infinity for experts that are taken.
    order = ranked.to(tl.int32, bitcast=True)
    order = tl.where(real, order ^ (order >> 31) & 0x7FFFFFFF, -(2**31))
    for turn in tl.static_range(top_k):
        winner = tl.min(tl.where(order == tl.max(order), expert, count))
        taken = (expert == winner) & real
        chosen = tl.where(slot == turn, winner, chosen)
        shares = tl.where(slot == turn, tl.sum(tl.where(taken, scores, 0)), shares)
        order = tl.where(taken, -(2**31), order)
    shares *= factor / (tl.sum(shares) + 1e-20) if renormalize else factor
    tl.store(experts + token * slots + slot, tl.where(live, chosen, -1), mask=slot < slots)
    tl.store(weights + token * slots + slot, tl.where(slot < top_k, shares, 1), mask=slot < slots)


def route(logits: Tensor, bias: Tensor | None, router: RouterConfig, positions: Tensor, shared: bool) -> Routes:
    (tokens, count), slots = logits.shape, router.top_k + shared
    routes = Routes(logits.new_empty(tokens, slots, dtype=torch.int32), logits.new_empty(tokens, slots))
    padded = map(triton.next_power_of_2, (router.n_group, count // router.n_group, slots))
    launch(
        _route,
        (tokens,),
        *routes,
        logits,
        bias,
        positions,
        router.scaling_factor,
        count,
        *router[:5],
        slots,
        *padded,
        num_warps=1,
    )
    return routes


@triton.jit(do_not_specialize=["tokens"])
def _slots_by_expert(
    expert_slots: tl.tensor,
    experts: tl.tensor,
    tokens: int,
    slots: tl.constexpr,
    block: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    pdl_wait(pdl)
    expert_slots += tl.program_id(0) * (tokens + 1)
    start, found = 0, 0
    while start < tokens * slots:
        slot = start + tl.arange(0, block)
        own = tl.load(experts + slot, mask=slot < tokens * slots, other=-1) == tl.program_id(0)
        tl.store(expert_slots + found + tl.cumsum(own.to(tl.int32), 0), slot, mask=own)
        start, found = start + block, found + tl.sum(own.to(tl.int32))
    tl.store(expert_slots, found)


def slots_by_expert(experts: Tensor, count: int) -> Tensor:
    """int32 [count, 1 + tokens]: how many slots each expert has, then those slots."""
    expert_slots = experts.new_empty(count, 1 + len(experts))
    launch(_slots_by_expert, (count,), expert_slots, experts, *experts.shape, _SCANNED)
    return expert_slots


@triton.jit(do_not_specialize=["total", "length"])
def _align_block_size(
    blocks: tl.tensor,
    experts: tl.tensor,
    total: int,
    length: int,
    size: tl.constexpr,
    count_padded: tl.constexpr,
    total_padded: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """A program fills one expert's blocks, and its share of the empty ones."""
    pdl_wait(pdl)
    own, slot, expert = tl.program_id(0), tl.arange(0, total_padded), tl.arange(0, count_padded)
    chosen = tl.load(experts + slot, mask=slot < total, other=-1)
    needed = tl.cdiv(tl.histogram(chosen, count_padded, mask=chosen >= 0), size)
    first, is_own = tl.sum(tl.where(expert < own, needed, 0)), chosen == own
    found = tl.sum(is_own.to(tl.int32))
    rank = tl.cumsum(is_own.to(tl.int32), 0) - 1
    block = blocks + (first + rank // size) * (1 + size)
    tl.store(block, own, mask=is_own & (rank % size == 0))
    tl.store(block + 1 + rank % size, slot, mask=is_own)
    spare = found + tl.arange(0, size)
    is_spare = spare < tl.cdiv(found, size) * size
    tl.store(blocks + (first + spare // size) * (1 + size) + 1 + spare % size, -1, mask=is_spare)
    for empty in range(tl.sum(needed) + own, length, tl.num_programs(0)):
        tl.store(blocks + empty * (1 + size), -1)


def align_block_size(experts: Tensor, count: int, size: int) -> Tensor:
    """int32 [blocks, 1 + size]: an expert, then some of its slots and -1 for the rest. Unused blocks have expert -1."""
    total = experts.numel()
    blocks = experts.new_empty(min(total, (total + count * (size - 1)) // size), 1 + size)
    padded = map(triton.next_power_of_2, (max(32, count), max(128, total)))
    launch(_align_block_size, (count,), blocks, experts, total, len(blocks), size, *padded)
    return blocks


@triton.jit
def _add_slots(
    hidden: tl.tensor,
    outputs: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    factor: float,
    slots: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    pdl_wait(pdl)
    token, column = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for part in tl.static_range(slots):
        slot = token * slots + part
        used = tl.load(experts + slot) >= 0
        output = tl.load(outputs + slot * width + column, mask=column < tl.where(used, width, 0), other=0.0)
        total += tl.where(used, tl.load(weights + slot), 0) * output.to(tl.float32)
    target = hidden + token * width + column
    tl.store(target, tl.load(target, mask=column < width) + factor * total, mask=column < width)


def add_slots(hidden: Tensor, outputs: Tensor, routes: Routes, factor: float) -> None:
    tokens, slots, width = outputs.shape
    launch(_add_slots, (tokens, triton.cdiv(width, _SUMMED)), hidden, outputs, *routes, factor, slots, width, _SUMMED)
