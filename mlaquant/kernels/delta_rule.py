"""The gated delta rule in PyTorch, a chunk of tokens at a time. Autograd can go through it.

A head's state S [k_dim, v_dim] takes a token as S ← exp(g) S, then S ← S + β k (v - kᵀ S)ᵀ, and gives it qᵀ S.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

L2_EPS = 1e-6
_CHUNK_TOKENS, _CHANNEL_CHUNK_TOKENS = 64, 16
"""The latter is for a decay for each channel, which every pair of a chunk's tokens then has too."""


def l2norm(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()


def chunk_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs and the next state. The rest are [sequences, heads, tokens, width], and g may have width 1.

    Each token's update β (v - kᵀ S) is linear in those before it and in the state that its chunk begins with. So
    triangular systems give them for all chunks at once, and only the state goes from one chunk to the next.
    """
    shape, tokens = state.shape, q.shape[2]
    size = min(tokens, _CHUNK_TOKENS if g.shape[3] == 1 else _CHANNEL_CHUNK_TOKENS)
    q, k, v, g, beta = (_by_chunk(x, size) for x in (q, k, v, g, beta))
    g = g.cumsum(2)
    later = torch.ones(size, size, dtype=torch.bool, device=g.device).triu(1)[..., None]
    decays = (g[:, :, :, None] - g[:, :, None]).masked_fill_(later, -torch.inf).exp_()
    both = torch.stack([q, k], 3)
    if g.shape[3] == 1:
        qk, kk = ((both.flatten(2, 3) @ k.mT).unflatten(2, (size, 2)) * decays.mT).unbind(3)
    else:
        qk, kk = (both @ (decays * k[:, :, None]).mT).unbind(3)
    solved = beta * torch.cat([v, k * g.exp()], 3)
    if size > 1:
        solved = torch.linalg.solve_triangular(beta * kk, solved, upper=False, unitriangular=True)
    u, w = solved.split([v.shape[3], k.shape[3]], 3)
    whole = g[:, :, -1:]
    by_chunk = torch.cat([q * g.exp(), w], 2), u, qk, (k * (whole - g).exp()).mT, whole.exp().mT

    state, outputs = state.flatten(0, 1), []
    # Not by index, whose gradient is a tensor of all chunks for each of them.
    for reading, values, scores, keys, decay in zip(*(x.unbind() for x in by_chunk), strict=True):
        read, known = (reading @ state).chunk(2, 1)
        updates = values - known
        outputs.append(read.baddbmm(scores, updates))
        state = (state * decay).baddbmm_(keys, updates)
    return torch.cat(outputs, 1)[:, :tokens].unflatten(0, shape[:2]), state.view(shape)


def _by_chunk(x: Tensor, size: int) -> Tensor:
    """[chunks, sequences * heads, size, width]. The zeros that fill the last chunk leave a state as it is."""
    chunks: Tensor = pad(x, (0, 0, 0, -x.shape[2] % size)).unflatten(2, (-1, size))
    return chunks.movedim(2, 0).flatten(1, 2).contiguous()
