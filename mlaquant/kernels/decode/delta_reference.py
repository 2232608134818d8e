"""The gated delta rule in PyTorch, a chunk of tokens at a time.

A head's state S [k_dim, v_dim] takes a token as S ← exp(g) S, then S ← S + β k (v - kᵀ S)ᵀ, and gives it qᵀ S.
"""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from mlaquant.kernels.decode.operands import Chunks, DeltaRule, History

L2_EPS = 1e-6
_CHUNK_TOKENS, _CHANNEL_CHUNK_TOKENS = 64, 16
"""The latter is for a decay for each channel, which every pair of a chunk's tokens then has too."""


def gated_delta(inputs: History, gates: Tensor, rule: DeltaRule, states: Tensor, chunks: Chunks) -> Tensor:
    """Chunks of one shape, as those of a decode step mostly are, make one batch."""
    outputs, taps = gates.new_zeros(gates.shape, dtype=torch.float32), len(rule.conv)
    step = _CHUNK_TOKENS if rule.dt_bias.shape[1] == 1 else _CHANNEL_CHUNK_TOKENS
    by_shape = defaultdict[tuple[int, int, int], list[int]](list)
    by_token = torch.stack([chunks.positions, chunks.starts, chunks.ends, chunks.settled], 1).tolist()
    for token, (position, start, end, settled) in enumerate(by_token):
        if position == start:
            by_shape[start - settled, end - start, max(0, end - chunks.rollback - settled)].append(token)
    for (repeated, count, settling), tokens in by_shape.items():
        firsts, offsets = (
            torch.tensor(tokens).to(gates.device),
            torch.arange(1 - taps - repeated, count).to(gates.device),
        )
        parts, rows = (
            _prepared(inputs.around(firsts, offsets, chunks), rule, states.shape[2]),
            chunks.rows[firsts].long(),
        )
        state, found = states.index_select(0, rows), []
        state.index_fill_(0, (chunks.settled[firsts] == 0).nonzero()[:, 0], 0)
        for begin, stop in ((0, settling), (settling, repeated + count)):
            for first in range(begin, stop, step):
                found.append(_advance(state, *(x[:, :, first : min(first + step, stop)] for x in parts)))
            if begin < stop == settling:
                states.index_copy_(0, rows, state)
        outputs[firsts[:, None] + offsets[-count:]] = torch.cat(found, 2)[:, :, repeated:].transpose(1, 2)
    normed = rms_norm(outputs, outputs.shape[2:], rule.norm.weight.float(), rule.norm.eps)
    return normed * (silu(gates.float()) if rule.silu_gate else gates.float().sigmoid())


def _prepared(raw: Tensor, rule: DeltaRule, k_dim: int) -> list[Tensor]:
    """q, k, v, g and β as [sequences, heads, tokens, width], for all tokens but those that begin the convolution."""
    (taps, channels), heads, keys = rule.conv.shape, len(rule.rates), rule.k_heads * k_dim
    count = raw.shape[1] - taps + 1
    mixed = silu(torch.stack([raw[:, i : i + count, :channels] * rule.conv[i] for i in range(taps)]).sum(0))
    qk = mixed[..., : 2 * keys].unflatten(2, (-1, k_dim))
    qk = qk * (qk.square().sum(3, keepdim=True) + L2_EPS).rsqrt()
    q, k = qk.repeat_interleave(heads // rule.k_heads, 2).chunk(2, 2)
    decay, beta = raw[:, -count:, channels:-heads].unflatten(2, (heads, -1)) + rule.dt_bias, raw[:, -count:, -heads:]
    rates = rule.rates[:, None]
    g = -rates * softplus(decay) if rule.lower_bound is None else rule.lower_bound * (rates * decay).sigmoid()
    parts = q * k_dim**-0.5, k, mixed[..., 2 * keys :].unflatten(2, (heads, -1)), g, beta.sigmoid()[..., None]
    return [x.transpose(1, 2) for x in parts]


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Take some tokens into the state, and return their outputs.

    Each token's update β (v - kᵀ S) is linear in those before it, so one triangular system gives them all.
    """
    g, count = g.cumsum(2), g.shape[2]
    both = torch.stack([q, k], 3)
    from_state = ((both * g.exp()[:, :, :, None]).flatten(2, 3) @ state).unflatten(2, (count, 2))
    later = torch.ones(count, count, dtype=torch.bool, device=g.device).triu(1)[..., None]
    decays = (g[:, :, :, None] - g[:, :, None]).masked_fill_(later, -torch.inf).exp_()
    if g.shape[3] == 1:
        pairs = (both.flatten(2, 3) @ k.mT).unflatten(2, (count, 2)) * decays.mT
    else:
        pairs = both @ (decays * k[:, :, None]).mT
    updates = beta * (v - from_state[:, :, :, 1])
    if count > 1:
        updates = torch.linalg.solve_triangular(beta * pairs[:, :, :, 1], updates, upper=False, unitriangular=True)
    state.mul_(g[:, :, -1, :, None].exp())
    state.flatten(0, 1).baddbmm_((k * decays[:, :, -1]).flatten(0, 1).mT, updates.flatten(0, 1))
    outputs: Tensor = from_state[:, :, :, 0] + pairs[:, :, :, 0] @ updates
    return outputs
