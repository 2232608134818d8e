"""Choosing experts, listing each expert's slots and summing their outputs, with no word from the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode.launch import launch, take_turn
from mlaquant.kernels.decode.operands import Routes, Routing

_NEVER = tl.constexpr(float("-inf"))
_SCANNED, _SUMMED = 1024, 512


@triton.jit
def _route(
    experts: tl.tensor, weights: tl.tensor, logits: tl.tensor, bias: tl.tensor, positions: tl.tensor, factor: float,
    count: tl.constexpr, top: tl.constexpr, sigmoid: tl.constexpr, groups: tl.constexpr, top_groups: tl.constexpr,
    renormalize: tl.constexpr, slots: tl.constexpr, group_room: tl.constexpr, member_room: tl.constexpr,
    slot_room: tl.constexpr, overlap: tl.constexpr,
) -> None:  # fmt: skip
    token, group, member = tl.program_id(0), tl.arange(0, group_room), tl.arange(0, member_room)[None, :]
    expert, real = group[:, None] * (count // groups) + member, (group[:, None] < groups) & (member < count // groups)
    live = tl.load(positions + token) >= 0
    offsets = 0 if bias is None else tl.load(bias + expert, mask=real, other=0)
    take_turn(overlap)
    scores = tl.load(logits + token * count + expert, mask=real, other=_NEVER)
    if sigmoid:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranked = tl.where(real, scores + offsets, _NEVER)
    ranked = tl.where(ranked == ranked, ranked, _NEVER)  # NaN too must lead to experts that exist
    if groups > 1:
        merits, best = tl.max(ranked, 1, return_indices=True)
        if bias is not None:
            merits += tl.max(tl.where(member == best[:, None], _NEVER, ranked), 1)
        ahead = (merits[None, :] > merits[:, None]) | (merits[None, :] == merits[:, None]) & (group < group[:, None])
        ranked = tl.where(tl.sum(ahead.to(tl.int32), 1, keep_dims=True) < top_groups, ranked, _NEVER)

    slot = tl.arange(0, slot_room)
    chosen, shares = tl.full((slot_room,), count, tl.int32), tl.zeros((slot_room,), tl.float32)
    # Floats as integers of the same order, which leaves room below minus infinity for experts that are taken.
    order = ranked.to(tl.int32, bitcast=True)
    order = tl.where(real, order ^ (order >> 31) & 0x7FFFFFFF, -(2**31))
    for turn in tl.static_range(top):
        winner = tl.min(tl.where(order == tl.max(order), expert, count))
        taken = (expert == winner) & real
        chosen = tl.where(slot == turn, winner, chosen)
        shares = tl.where(slot == turn, tl.sum(tl.where(taken, scores, 0)), shares)
        order = tl.where(taken, -(2**31), order)
    shares *= factor / (tl.sum(shares) + 1e-20) if renormalize else factor
    tl.store(experts + token * slots + slot, tl.where(live, chosen, -1), mask=slot < slots)
    tl.store(weights + token * slots + slot, tl.where(slot < top, shares, 1), mask=slot < slots)


def route(logits: Tensor, bias: Tensor | None, rule: Routing, positions: Tensor, shared: bool) -> Routes:
    (tokens, count), slots = logits.shape, rule.top + shared
    routes = Routes(logits.new_empty(tokens, slots, dtype=torch.int32), logits.new_empty(tokens, slots))
    rooms = map(triton.next_power_of_2, (rule.groups, count // rule.groups, slots))
    launch(
        _route, (tokens,), *routes, logits, bias, positions, rule.factor, count, *rule[:5], slots, *rooms, num_warps=1
    )
    return routes


@triton.jit(do_not_specialize=["tokens"])
def _list_members(
    members: tl.tensor, experts: tl.tensor, tokens: int, slots: tl.constexpr, block: tl.constexpr, overlap: tl.constexpr
) -> None:
    take_turn(overlap)
    members += tl.program_id(0) * (tokens + 1)
    start, found = 0, 0
    while start < tokens * slots:
        slot = start + tl.arange(0, block)
        own = tl.load(experts + slot, mask=slot < tokens * slots, other=-1) == tl.program_id(0)
        tl.store(members + found + tl.cumsum(own.to(tl.int32), 0), slot, mask=own)
        start, found = start + block, found + tl.sum(own.to(tl.int32))
    tl.store(members, found)


def list_members(experts: Tensor, count: int) -> Tensor:
    """int32 [count, 1 + tokens]: how many slots each expert has, then those slots."""
    members = experts.new_empty(count, 1 + len(experts))
    launch(_list_members, (count,), members, experts, *experts.shape, _SCANNED)
    return members


@triton.jit
def _add_slots(
    hidden: tl.tensor, outputs: tl.tensor, experts: tl.tensor, weights: tl.tensor, factor: float,
    slots: tl.constexpr, width: tl.constexpr, block: tl.constexpr, overlap: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(overlap)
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
