"""How much of a layer to take at once, and whether activations stay on the device, under a memory limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.devices import Memory
from mlaquant.families import Role, split_layer

_CHUNK_BYTES = {"cpu": 2**29, "cuda": 2**35}
"""Past this, a larger chunk of experts is no faster."""
_LIBRARY_BYTES = {"cpu": 2**28, "cuda": 2**29}
"""Compiled kernels and the libraries' workspaces."""

Shape = tuple[int, int]


@dataclass(frozen=True)
class Budget:
    batch_tokens: int
    """Through transformers' layer at once."""
    slab_tokens: int
    """Whose activations the experts work on at once."""
    expert_tokens: int
    logit_tokens: int
    chunk_experts: int
    resident: bool
    """Whether the activations of all tokens stay on the device, or go to the work folder."""


def row_bytes(guided: bool) -> int:
    """For each token and channel: the hidden state, a spare, the experts' input, a float32 sum, and the gradient."""
    return 2 + 2 + 2 + 4 + 2 * guided


def make_budget(
    source: Checkpoint, solved: Sequence[Sequence[Shape]], tokens: int, length: int, guided: bool, memory: Memory
) -> Budget:
    """`solved` lists, for each layer, the fused groups outside its routed experts that get a solver."""
    architecture, device = source.architecture, memory.device
    hidden, width, on_gpu = architecture.hidden, architecture.expert_width, device.type == "cuda"
    number, vocabulary = (2 if on_gpu else 4), source.weights["model.embed_tokens.weight"].shape[0]
    # None of these follows the limit, so that on a CPU neither do the sums of a run.
    batch, slab = max(length, 2 ** (25 if on_gpu else 21) // hidden), 2 ** (27 if on_gpu else 23) // hidden
    batch, slab = min(batch, max(length, 2**14 if on_gpu else 2**11), tokens), min(slab, tokens)
    per_expert, logits = min(slab, 2**15 if on_gpu else 2**11), min(tokens, 2 ** (27 if on_gpu else 24) // vocabulary)

    held, outputs = _outside_experts(source)
    scores = 0 if on_gpu or "kv_lora_rank" not in source.config else 3 * architecture.heads * length
    running = number * batch * (scores + (3 if guided else 2) * outputs + 8 * hidden)
    grams = max((sum(_gram_bytes(shape, guided) for shape in layer) for layer in solved), default=0)
    solving = max((_solver_bytes(shape, guided) for layer in solved for shape in layer), default=0)
    outside = number * held + grams + max(running, solving)
    head = vocabulary * (hidden * (2 + number * guided) + 20 * logits * guided)

    shapes = ((2 * width, hidden), (hidden, width))
    expert = 6 * hidden * width + sum(_gram_bytes(x, guided) for x in shapes) + _solver_bytes(shapes[0], guided)
    beside = number * (held + per_expert * (4 * hidden + 12 * width)) + 8 * hidden**2 + 8 * slab * hidden
    least = max(outside, head, beside + expert) + _LIBRARY_BYTES[device.type] + 64 * tokens * 4
    room = memory.room(least, "to calibrate this model") - _LIBRARY_BYTES[device.type]

    rows = tokens * hidden * row_bytes(guided)
    resident = room - rows >= least + min(architecture.experts, 4) * expert
    spare = min(room - rows * resident - beside, _CHUNK_BYTES[device.type])
    slab = tokens if resident and on_gpu else slab  # fewer launches
    return Budget(batch, slab, per_expert, max(1, logits), max(1, spare // expert), resident)


def _outside_experts(source: Checkpoint) -> tuple[int, int]:
    """The most weights that a layer has outside its routed experts, and the most outputs of its matrices."""
    weights, outputs = torch.zeros(2, source.architecture.layers, dtype=torch.int64).tolist()
    for name, weight in source.weights.items():
        layer, _ = split_layer(name)
        if layer is not None and source.architecture.role(name.removesuffix(".weight")) not in (Role.EXPERT, Role.MTP):
            layer = min(layer, len(weights) - 1)
            weights[layer] += weight.numel
            outputs[layer] += weight.shape[0] if len(weight.shape) == 2 else 0
    return max(weights), max(outputs)


def _gram_bytes(shape: Shape, guided: bool) -> int:
    return 4 * (shape[1] ** 2 + guided * shape[0] ** 2)


def _solver_bytes(shape: Shape, guided: bool) -> int:
    return 3 * _gram_bytes(shape, guided) + (16 if guided else 12) * math.prod(shape)
