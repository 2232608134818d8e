"""What drafts in the `speculators` format are built from: their tensors, their KV cache and a dense layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.formats.tensors import FLOATS, TensorRef
from mlaquant.kernels.decode.operands import AttentionMetadata, Heads, Matrix, Norm, RoPE
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime.block_manager import BLOCK_SIZE
from mlaquant.runtime.drafts.speculator_config import LayerConfig
from mlaquant.utils.errors import InputError


class DraftWeights:
    """Loads a draft's tensors. On the meta device it only checks them, so a draft is refused before a model loads."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, eps: float) -> None:
        self.name, self.device, self._eps = checkpoint.location.name, device, eps
        self._tensors = {name: x for name, x in checkpoint.weights.items() if isinstance(x, TensorRef)}
        self._io = TensorIO(torch.device("cpu") if device.type == "meta" else device)
        self.unread = set(self._tensors)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def values(self, name: str, *shape: int) -> Tensor:
        return self._joined([self._find(name, shape)]).view(shape)

    def integers(self, name: str, count: int) -> Tensor:
        """Load a table. It is small, and is read on the meta device too."""
        return self._io.load(self._find(name, (count,), ("I64", "I32"))).long()

    def norm(self, module: str, size: int) -> Norm:
        return Norm(self.values(f"{module}.weight", size), self._eps)

    def linear(self, rows: Mapping[str, int], columns: int) -> Matrix:
        """Load one module, or several as one. `rows` gives each one's name and outputs."""
        data = self._joined([self._find(f"{x}.weight", (count, columns)) for x, count in rows.items()])
        bias = None
        if any(self.has(f"{x}.bias") for x in rows):
            bias = self._joined([self._find(f"{x}.bias", (count,)) for x, count in rows.items()]).float()
        return Matrix("plain", data.view(1, -1, columns), bias=bias)

    def _joined(self, tensors: Sequence[TensorRef]) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(sum(x.numel for x in tensors), device=self.device)
        return self._io.load_flat(tensors)

    def _find(self, name: str, shape: Sequence[int], types: Sequence[str] = tuple(FLOATS)) -> TensorRef:
        subject, stored = f"The draft {self.name}: {name}", self._tensors.get(name)
        if stored is None:
            raise InputError(f"{subject} is missing, and the config calls for it.")
        if stored.dtype not in types:
            raise InputError(f"{subject} has the type {stored.dtype}, which the runtime does not run.")
        if list(stored.shape) != list(shape):
            raise InputError(f"{subject} has the shape {list(stored.shape)}, but the config says {list(shape)}.")
        self.unread.discard(name)
        return stored


class DraftCache(NamedTuple):
    """A draft's KV cache. Each row has a fixed run of slots, so that the device can find a token's by itself."""

    layers: list[Any]
    block_table: Tensor
    cos_sin: Tensor


class Places(NamedTuple):
    """Where the tokens of one pass lie. Each tensor has an int32 for every token, and padding a negative position."""

    rows: Tensor
    positions: Tensor
    slots: Tensor
    cache: DraftCache
    kernels: ReferenceKernels

    @classmethod
    def of(cls, rows: Tensor, positions: Tensor, cache: DraftCache, kernels: ReferenceKernels) -> "Places":
        slots = torch.where(positions < 0, -1, rows * (cache.block_table.shape[1] * BLOCK_SIZE) + positions)
        return cls(rows, positions, slots, cache, kernels)

    def following(self, count: int) -> "Places":
        """The places of the `count` tokens after each of these."""
        own = self.positions[:, None]
        ahead = own + torch.arange(1, count + 1, dtype=own.dtype, device=own.device)
        positions = torch.where(own < 0, -1, ahead).flatten()
        return self.of(self.rows[:, None].repeat(1, count).flatten(), positions, self.cache, self.kernels)

    def seeing(self, first: Tensor | None, last: Tensor) -> AttentionMetadata:
        """Let each token attend to the positions from `first`, or from the start, to `last` itself."""
        seq_lens, starts = torch.where(self.positions < 0, 0, last + 1), None if first is None else first.clamp_min(0)
        return AttentionMetadata(self.cache.block_table, self.rows, seq_lens, BLOCK_SIZE, window_starts=starts)


class DraftLayer:
    """A Llama or Qwen3 layer. Its caller normalizes the inputs of attention, since the kinds of draft differ there."""

    def __init__(self, weights: DraftWeights, config: LayerConfig, index: int, inputs: int, qk_norm: bool) -> None:
        prefix, hidden_size, width = f"layers.{index}.", config.hidden_size, config.intermediate_size
        self._index, self._head_size, self.window = index, config.head_size, config.window(index)
        q_size, kv_size = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
        self._sizes = [q_size, kv_size, kv_size]
        rows = {f"{prefix}self_attn.{x}_proj": size for x, size in zip("qkv", self._sizes, strict=True)}
        self._qkv_proj = qkv = weights.linear(rows, inputs)
        self._kv_proj = replace(qkv, data=qkv.data[:, q_size:], bias=None if qkv.bias is None else qkv.bias[q_size:])
        self._q_norm, self._k_norm = (
            weights.norm(f"{prefix}self_attn.{x}_norm", config.head_size) if qk_norm else None for x in "qk"
        )
        self._o_proj = weights.linear({f"{prefix}self_attn.o_proj": hidden_size}, q_size)
        self.input_norm = weights.norm(f"{prefix}input_layernorm", hidden_size)
        self._mlp_norm = weights.norm(f"{prefix}post_attention_layernorm", hidden_size)
        self._gate_up = weights.linear({f"{prefix}mlp.{x}_proj": width for x in ("gate", "up")}, hidden_size)
        self._down = weights.linear({f"{prefix}mlp.down_proj": hidden_size}, width)

    def remember(self, inputs: Tensor, at: Places) -> None:
        """Only cache the keys and values of these inputs."""
        k, v = at.kernels.linear(inputs, self._kv_proj).chunk(2, 1)
        self._rope_and_cache(k, k, v, at)  # the kernel needs some queries

    def __call__(self, hidden: Tensor, inputs: Tensor, at: Places, seen: AttentionMetadata) -> None:
        """Add the outputs of attention and the MLP to the hidden state."""
        kernels = at.kernels
        q, k, v = kernels.linear(inputs, self._qkv_proj).split(self._sizes, 1)
        q = self._rope_and_cache(q, k, v, at)
        attended = kernels.attend(q, None, at.cache.layers[self._index], seen, self._head_size**-0.5).values
        kernels.add_linear(hidden, attended.flatten(1), self._o_proj, 1.0)
        kernels.add_linear(hidden, kernels.linear(hidden, self._gate_up, self._mlp_norm, gated=True), self._down, 1.0)

    def _rope_and_cache(self, q: Tensor, k: Tensor, v: Tensor, at: Places) -> Tensor:
        q, k, v = (x.unflatten(1, (-1, self._head_size)) for x in (q, k, v))
        qkv, rope = (Heads(q, self._q_norm), Heads(k, self._k_norm), Heads(v)), RoPE(at.cache.cos_sin, False)
        return at.kernels.rope_and_cache(*qkv, rope, at.positions, at.slots, at.cache.layers[self._index])
