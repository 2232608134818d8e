"""The gated delta rule with its convolution, gates and norm in one kernel, and the ring of a layer's last inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode.launch import launch, pdl_wait
from mlaquant.kernels.decode.operands import Chunks, DeltaRule, History
from mlaquant.kernels.delta_rule import L2_EPS

_L2_EPS = tl.constexpr(L2_EPS)
_TILE, _COPIED = 16, 1024


@triton.jit
def _read(source: tl.tuple, place: tl.tensor, column: tl.tensor, real: tl.tensor) -> tl.tensor:
    """The inputs at some positions: the step's own from its start on, the ring's before that, and zeros before 0."""
    values, ring, start, stop, width, size = source
    is_own, is_kept = (place >= start) & (place < stop), (place >= 0) & (place < start) & (place < stop)
    own = tl.load(values + (place - start) * width + column, mask=real & is_own, other=0.0)
    return own + tl.load(ring + tl.maximum(place, 0) % size * width + column, mask=real & is_kept, other=0.0)


@triton.jit
def _tapped(
    source: tl.tuple,
    place: tl.tensor,
    column: tl.tensor,
    real: tl.tensor,
    conv: tl.tensor,
    taps: tl.constexpr,
    channels: tl.constexpr,
) -> tl.tensor:
    """The convolution. One token's taps stay apart, one in each warp, or every thread would convolve many channels."""
    if place.shape[0] == 1:
        tap = tl.arange(0, triton.next_power_of_2(max(8, taps)))[:, None]
        weight = tl.load(conv + tap * channels + column, mask=real & (tap < taps), other=0.0)
        x = _read(source, place + (tap + 1 - taps), column, real & (tap < taps)) * weight
    else:
        x = tl.zeros((place.shape[0], column.shape[1]), tl.float32)
        for tap in tl.static_range(taps):
            weight = tl.load(conv + tap * channels + column, mask=real, other=0.0)
            x += _read(source, place + (tap + 1 - taps), column, real) * weight
    return x


@triton.jit
def _activated(x: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    x = tl.sum(x, 0, keep_dims=True) if tile == 1 else x
    return x * tl.sigmoid(x)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _L2_EPS)


@triton.jit
def _take_token(state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor) -> tl.tuple:
    state *= tl.trans(tl.exp(g))
    state += tl.trans(k) * (beta * (v - tl.sum(state * tl.trans(k), 0, keep_dims=True)))
    return state, tl.sum(state * tl.trans(q), 0, keep_dims=True)


@triton.jit
def _take_tile(state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor) -> tl.tuple:
    """As `chunk_delta_rule`, for one chunk."""
    tile: tl.constexpr = q.shape[0]
    i, j = tl.arange(0, tile)[:, None], tl.arange(0, tile)[None, :]
    whole = tl.sum(g, 0, keep_dims=True)
    if g.shape[1] == 1:
        g = tl.sum(tl.where(j <= i, tl.trans(g), 0), 1, keep_dims=True)  # Triton 3.6 cannot compile `cumsum` here
        decays = tl.exp(tl.minimum(g - tl.trans(g), 0))
        qk, kk = tl.dot(q, tl.trans(k)) * decays, tl.dot(k, tl.trans(k)) * decays
    else:  # as a product of exp(g) and exp(-g), the decays could overflow
        g, qk, kk = tl.cumsum(g, 0), tl.zeros((tile, tile), tl.float32), tl.zeros((tile, tile), tl.float32)
        for n in range(tile):
            since = g - tl.sum(tl.where(i == n, g, 0), 0, keep_dims=True)
            key = tl.sum(tl.where(i == n, k, 0), 0, keep_dims=True) * tl.exp(tl.minimum(since, 0))
            qk = tl.where(j == n, tl.sum(q * key, 1, keep_dims=True), qk)
            kk = tl.where(j == n, tl.sum(k * key, 1, keep_dims=True), kk)
    inverse, system = (i == j).to(tl.float32), tl.trans(tl.where(i > j, beta * kk, 0))
    for n in range(1, tile):
        factors = tl.sum(tl.where(j == n, system, 0), 1, keep_dims=True)
        inverse -= tl.where(i == n, tl.sum(factors * inverse, 0, keep_dims=True), 0)
    updates = tl.dot(inverse, beta * (v - tl.dot(k * tl.exp(g), state)))
    outputs = tl.dot(tl.where(i >= j, qk, 0), updates, tl.dot(q * tl.exp(g), state))
    return tl.dot(tl.trans(k * tl.exp(whole - g)), updates, state * tl.trans(tl.exp(whole))), outputs


@triton.jit(do_not_specialize=["rollback", "size"])
def _gated_delta(
    results: tl.tensor,
    states: tl.tensor,
    values: tl.tensor,
    ring: tl.tensor,
    gates: tl.tensor,
    conv: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    norm_weight: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    settled: tl.tensor,
    rollback: int,
    size: int,
    gate_stride: int,
    gate_head_stride: int,
    eps: float,
    lower_bound: tl.constexpr,
    silu_gate: tl.constexpr,
    taps: tl.constexpr,
    decays: tl.constexpr,
    k_heads: tl.constexpr,
    heads: tl.constexpr,
    k_dim: tl.constexpr,
    v_dim: tl.constexpr,
    k_dim_padded: tl.constexpr,
    v_dim_padded: tl.constexpr,
    tile: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """The program of a chunk's first token takes one head through the whole chunk, with its state in registers."""
    channels: tl.constexpr = 2 * k_heads * k_dim + heads * v_dim
    width: tl.constexpr = channels + heads * decays + heads
    token, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads  # so all heads start together
    position, start, end = tl.load(positions + token), tl.load(starts + token), tl.load(ends + token)
    row, first = tl.load(rows + token).to(tl.int64), tl.load(settled + token)
    k_column, v_column = tl.arange(0, k_dim_padded)[None, :], tl.arange(0, v_dim_padded)[None, :]
    g_column = tl.arange(0, 1 if decays == 1 else k_dim_padded)[None, :]
    k_real, v_real, g_real = k_column < k_dim, v_column < v_dim, g_column < decays
    results += (token * heads + head) * v_dim
    pdl_wait(pdl)
    if position != start:
        zeros = tl.zeros(v_column.shape, results.dtype.element_ty)
        tl.store(results + v_column, zeros, mask=v_column < tl.where(position < 0, v_dim, 0))
        return

    held = states + ((row * heads + head) * k_dim + tl.trans(k_column)) * v_dim + v_column
    state = tl.load(held, mask=tl.trans(k_real) & (v_column < tl.where(first > 0, v_dim, 0)), other=0.0)
    rate, bias = tl.load(rates + head), tl.load(dt_bias + head * decays + g_column, mask=g_real, other=0.0)
    gain = tl.load(norm_weight + v_column, mask=v_real, other=0.0).to(tl.float32)
    settling, query = end - rollback, head // (heads // k_heads) * k_dim + k_column
    while first < end:
        stop = tl.minimum(first + tile, tl.where(first < settling, settling, end))
        source = values + token * width, ring + row * size * width, start, stop, width, size
        place = first + tl.arange(0, tile)[:, None]
        q = _tapped(source, place, query, k_real, conv, taps, channels)
        k = _tapped(source, place, k_heads * k_dim + query, k_real, conv, taps, channels)
        v = _tapped(source, place, 2 * k_heads * k_dim + head * v_dim + v_column, v_real, conv, taps, channels)
        g = _read(source, place, channels + head * decays + g_column, g_real) + bias
        beta = tl.sigmoid(_read(source, place, width - heads + head, place < stop))
        # No load can begin before a sum across warps that comes first has ended.
        q, k, v = _unit(_activated(q, tile)) * k_dim**-0.5, _unit(_activated(k, tile)), _activated(v, tile)
        if lower_bound is None:
            g = -rate * (tl.maximum(g, 0) + tl.log(1 + tl.exp(-tl.abs(g))))
        else:
            g = lower_bound * tl.sigmoid(rate * g)
        g, beta = tl.where(place < stop, g, 0), tl.where(place < stop, beta, 0)
        if tile == 1:
            state, outputs = _take_token(state, q, k, v, g, beta)
        else:
            state, outputs = _take_tile(state, q, k, v, g, beta)
        if stop == settling:
            tl.store(held, state, mask=tl.trans(k_real) & v_real)

        is_new = v_real & (place >= start) & (place < stop)
        gate = gates + (token + place - start) * gate_stride + head * gate_head_stride + v_column
        gate = tl.load(gate, mask=is_new, other=0.0).to(tl.float32)
        outputs *= tl.rsqrt(tl.sum(outputs * outputs, 1, keep_dims=True) / v_dim + eps) * gain * tl.sigmoid(gate)
        outputs = (outputs * gate if silu_gate else outputs).to(results.dtype.element_ty)
        tl.store(results + (place - start) * heads * v_dim + v_column, outputs, mask=is_new)
        first = stop


def gated_delta(
    inputs: History, gates: Tensor, rule: DeltaRule, states: Tensor, chunks: Chunks, dtype: torch.dtype
) -> Tensor:
    results = gates.new_empty(gates.shape, dtype=dtype)
    launch(
        _gated_delta,
        (len(gates) * gates.shape[1],),
        results,
        states,
        *inputs,
        gates,
        rule.conv,
        rule.rates,
        rule.dt_bias,
        rule.norm.weight,
        *chunks[:6],
        inputs.ring.shape[1],
        *gates.stride()[:2],
        rule.norm.eps,
        rule.lower_bound,
        rule.silu_gate,
        len(rule.conv),
        rule.dt_bias.shape[1],
        rule.k_heads,
        *states.shape[1:],
        *(max(16, triton.next_power_of_2(x)) for x in states.shape[2:]),
        _TILE if chunks.are_long else 1,
        num_warps=8,
    )
    return results


@triton.jit(do_not_specialize=["size"])
def _remember(
    ring: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    ends: tl.tensor,
    size: int,
    width: tl.constexpr,
    block: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    row, position, end = tl.load(rows + token).to(tl.int64), tl.load(positions + token), tl.load(ends + token)
    pdl_wait(pdl)
    if position >= tl.maximum(end - size, 0):
        own = tl.load(values + token * width + column, mask=column < width)
        tl.store(ring + (row * size + position % size) * width + column, own, mask=column < width)


def remember(history: History, chunks: Chunks) -> None:
    (values, ring), by_token = history, (chunks.rows, chunks.positions, chunks.ends)
    grid = len(values), triton.cdiv(ring.shape[2], _COPIED)
    launch(_remember, grid, ring, values, *by_token, *ring.shape[1:], _COPIED)
