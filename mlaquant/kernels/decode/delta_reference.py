"""A step of gated delta attention in PyTorch: the convolution, the delta rule and the gated norm."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from mlaquant.kernels.decode.operands import Chunks, DeltaRule, History
from mlaquant.kernels.delta_rule import chunk_delta_rule, l2norm

_TOKENS = 64
"""Of each sequence at once, which bounds the memory."""


def gated_delta(inputs: History, gates: Tensor, rule: DeltaRule, states: Tensor, chunks: Chunks) -> Tensor:
    """Chunks of one shape, as those of a decode step mostly are, make one batch."""
    outputs, taps = gates.new_zeros(gates.shape, dtype=torch.float32), len(rule.conv)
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
            for first in range(begin, stop, _TOKENS):
                q, k, v, g, beta = (x[:, :, first : min(first + _TOKENS, stop)] for x in parts)
                output, state = chunk_delta_rule(q, k, v, g, beta, state)
                found.append(output)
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
    qk = l2norm(mixed[..., : 2 * keys].unflatten(2, (-1, k_dim)))
    q, k = qk.repeat_interleave(heads // rule.k_heads, 2).chunk(2, 2)
    decay, beta = raw[:, -count:, channels:-heads].unflatten(2, (heads, -1)) + rule.dt_bias, raw[:, -count:, -heads:]
    rates = rule.rates[:, None]
    g = -rates * softplus(decay) if rule.lower_bound is None else rule.lower_bound * (rates * decay).sigmoid()
    parts = q * k_dim**-0.5, k, mixed[..., 2 * keys :].unflatten(2, (heads, -1)), g, beta.sigmoid()[..., None]
    return [x.transpose(1, 2) for x in parts]
