"""The arguments and results of the decode kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mlaquant.formats import nvfp4
from mlaquant.formats.activations import Rule
from mlaquant.formats.int4 import INT4
from mlaquant.formats.integer import INT8

PER_WORD = {"nvfp4": 8, "int4": 8, "int8": 4, "fp8": 4, "plain": 1}
"""The weights in one entry of `Matrix.data`."""
Activation = Callable[[Tensor], Tensor]
"""From the float32 outputs of gate and up, side by side, to the inputs of down."""


@dataclass(frozen=True)
class Matrix:
    """A stack of E matrices of N outputs and K inputs, in the bytes that they have on disk, unless widened."""

    format: Literal["nvfp4", "int4", "int8", "fp8", "plain"]
    data: Tensor
    """[E, N, K] floats, or int32 words of codes."""
    scales: Tensor | None = None
    """[E, N, ceil(K / group)]. NVFP4's are E4M3 numbers, seen as uint8."""
    group: int = 1
    global_scales: Tensor | None = None
    """float32 [E]"""
    bias: Tensor | None = None
    """float32 [N]"""
    inputs: Rule | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        count, rows, words = self.data.shape
        return count, rows, words * PER_WORD[self.format]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def decode(self, index: int, rows: slice = slice(None)) -> Tensor:
        """Dequantize some rows of one matrix, in float32."""
        data = self.data[index, rows]
        if self.scales is None:
            return data.float()
        codes, scales = data.view(torch.uint8), self.scales[index, rows]
        if self.global_scales is not None:
            return nvfp4.decode(codes, scales.view(torch.float8_e4m3fn).float() * self.global_scales[index])
        if self.format != "fp8":
            return (INT4 if self.format == "int4" else INT8).scaled(codes, scales)
        values = codes.view(torch.float8_e4m3fn).float()
        return values.mul_(scales.repeat_interleave(self.group, 1)[:, : values.shape[1]])


class Norm(NamedTuple):
    """RMSNorm"""

    weight: Tensor
    eps: float


class RouterConfig(NamedTuple):
    top_k: int
    sigmoid: bool
    """Or else softmax."""
    n_group: int
    topk_group: int
    """Groups rank by their two best experts where the router has a bias, and otherwise by their best."""
    renormalize: bool
    scaling_factor: float


class Routes(NamedTuple):
    experts: Tensor
    """int32 [tokens, slots]. A negative entry is no expert, and no token has an expert twice."""
    weights: Tensor
    """float32 [tokens, slots]"""


class RoPE(NamedTuple):
    """Rotary position embedding of the first 2R entries of a head."""

    cos_sin: Tensor
    """float32 [positions, 2, R]: cosines, then sines."""
    interleaved: bool


class Heads(NamedTuple):
    values: Tensor
    """[tokens, heads, width], with any strides but for the last."""
    norm: Norm | None = None


class KVCache(NamedTuple):
    """One layer's paged KV cache."""

    entries: Tensor
    """[slots, KV heads, v_dim + k_dim]. In FP8 it is uint8. MLA's value is its latent."""
    v_dim: int
    k_scale: float = 1.0
    v_scale: float = 1.0


class AttentionMetadata(NamedTuple):
    """The slots that each token attends to: the first `seq_lens[t]` of the blocks in `block_table[rows[t]]`."""

    block_table: Tensor
    """int32 [sequences, blocks]"""
    rows: Tensor
    seq_lens: Tensor
    block_size: int
    q_tile: int = 1
    """Query tokens come in tiles of this many, each of one sequence."""
    window_starts: Tensor | None = None
    """For a sliding window: how many of its first slots each token skips. They must hold entries too."""

    def narrowed(self, places: Tensor, counts: Tensor) -> "AttentionMetadata":
        """Attend only to the first `counts` of each token's `places` in its sequence, by blocks of one slot."""
        blocks = self.block_table[self.rows].gather(1, places // self.block_size)
        slots = blocks * self.block_size + (places % self.block_size).int()
        rows = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
        return AttentionMetadata(slots, rows, counts, block_size=1)


class AttentionOutput(NamedTuple):
    """A token that attends to nothing has zeros, and an `lse` of minus infinity or its sink."""

    values: Tensor
    """[tokens, heads, v_dim]"""
    lse: Tensor
    """float32 [tokens, heads]: the natural log of the softmax's denominator."""


class Chunks(NamedTuple):
    """Where each token lies in its sequence, as int32. A sequence's tokens of one step follow one another."""

    rows: Tensor
    positions: Tensor
    """Negative for padding."""
    starts: Tensor
    ends: Tensor
    """The positions of the sequence's first token in this step, and after its last."""
    settled: Tensor
    """How many tokens its recurrent state holds. The step brings that up to `ends - rollback`, if that is more."""
    rollback: int
    are_long: bool


class History(NamedTuple):
    """A vector for each token of a step, and a ring with those of each sequence's last tokens before it."""

    values: Tensor
    """Contiguous [tokens, width]"""
    ring: Tensor
    """[rows, size, width], with position p at p mod size"""

    def around(self, tokens: Tensor, offsets: Tensor, chunks: Chunks) -> Tensor:
        """[tokens, offsets, width]: the vectors so far from some of the step's tokens. Before the first are zeros."""
        tokens = tokens[:, None]
        places = chunks.positions[tokens] + offsets
        own, earlier = self.values[(tokens + offsets).clamp_min(0)], self.ring[chunks.rows[tokens], places % self.size]
        return own.where((places >= chunks.starts[tokens])[..., None], earlier).masked_fill_(places[..., None] < 0, 0)

    @property
    def size(self) -> int:
        return self.ring.shape[1]


class DeltaRule(NamedTuple):
    """A layer of gated delta attention, in float32. A token's inputs are q, k, v, the decay and β, end to end."""

    conv: Tensor
    """[taps, channels] of the causal convolution over q, k and v. The last tap is the token's own."""
    rates: Tensor
    """[heads]: exp(A_log)"""
    dt_bias: Tensor
    """[heads, 1], or [heads, k_dim] for a decay for each channel"""
    norm: Norm
    k_heads: int
    lower_bound: float | None
    """The log decay is this times sigmoid(rate · x), or without it -rate · softplus(x)."""
    silu_gate: bool
    """Or else the output's gate is a sigmoid."""
