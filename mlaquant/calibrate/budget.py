"""How much of a layer to take at once, and whether activations stay on the device, under a memory limit."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch

from mlaquant.checkpoint.ngram import is_table_part
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.formats.tensors import DTYPES
from mlaquant.layerwise.row_layout import RowLayout
from mlaquant.models import EMBEDDING, Architecture, Role, split_layer
from mlaquant.utils.devices import Memory, release_device_memory, summing_dtype

_CHUNK_BYTES = {"cpu": 2**29, "cuda": 2**35}
"""Past this, a larger chunk of experts is no faster."""
_LIBRARY_BYTES = {"cpu": 2**28, "cuda": 2**29}
"""Compiled kernels and the libraries' workspaces."""

SUMS_DTYPE = {"cpu": "F64", "cuda": "BF16"}
"""Of the sum over a token's experts. In float64 their order leaves no mark. A GPU sums as transformers does."""

_FEWEST_EXPERT_TOKENS = 256
_IN_LAYER = frozenset({"routed", "grad_outputs", "sums", "outputs"})

Shape = tuple[int, int]


@dataclass
class Budget:
    batch_tokens: int
    """The tokens that go through transformers' layer at once."""
    chunk_tokens: int
    """The tokens whose activations the experts work on at once, unless all are on a GPU."""
    expert_tokens: int
    logit_tokens: int
    chunk_experts: int
    """The experts that are solved at once."""
    pass_experts: int
    """The experts that are run at once, without solving."""
    on_device: frozenset[str]
    """The buffers of `buffer_bytes` that stay on the device. The others go to the work folder."""
    reads_early: bool = False
    """Whether there is room to read a layer's first experts while its attention runs."""
    cache_bytes: int = 0
    """How much torch's cache may hold between the parts of a layer. To allocate it all again takes time."""

    def trim_cache(self, device: torch.device) -> None:
        if device.type == "cuda" and torch.cuda.memory_reserved(device) > self.cache_bytes:
            release_device_memory()

    def first_chunk(self, experts: range, solving: bool) -> range:
        """The first of the fewest equal chunks. None is larger than the one before, whose memory it can reuse."""
        chunks = -(-len(experts) // (self.chunk_experts if solving else self.pass_experts))
        return experts[: -(-len(experts) // max(1, chunks))]

    def shrink(self, experts: int) -> bool:
        """Take less from now on, since so many experts did not fit. False if there is no less to take."""
        if experts > 1:
            fewer = 3 * experts // 4  # a miss is mostly narrow, and small chunks leave a GPU's solver idle
            self.chunk_experts, self.pass_experts = min(self.chunk_experts, fewer), min(self.pass_experts, fewer)
        elif self.expert_tokens > _FEWEST_EXPERT_TOKENS:
            self.expert_tokens //= 2
        else:
            return False
        return True


@dataclass(frozen=True)
class Sizes:
    """What a model's need for memory depends on."""

    architecture: Architecture
    vocabulary: int
    held: int
    """The most weights that a layer has outside its routed experts."""
    outputs: int
    """The most outputs of a layer's matrices outside them."""
    solved: Sequence[Sequence[Shape]] = ()
    """For each layer, the fused groups outside its routed experts that get a solver."""
    width: int | None = None
    """Of the state that layers hand on, if that is not the hidden size."""

    @classmethod
    def of(cls, source: Checkpoint, solved: Sequence[Sequence[Shape]], length: int) -> "Sizes":
        vocabulary = source.weights[f"{EMBEDDING}.weight"].shape[0]
        width = RowLayout.of(source.architecture, length).width
        return cls(source.architecture, vocabulary, *_outside_experts(source), solved, width)


def adds_experts(architecture: Architecture, width: int) -> bool:
    """Whether rows of this width are the hidden state, to which a layer just adds its routed experts' output."""
    return architecture.family.adds_experts and width == architecture.hidden


def buffer_bytes(sizes: Sizes, tokens: int, guided: bool, ranks: int = 1, device: str = "cuda") -> dict[str, int]:
    """The size of each of a rank's activation buffers, in the order of their claim to the device.

    Every chunk of experts goes through their inputs, their gradient and a sum, for all ranks' tokens.
    The hidden state is read once a layer. A spare copy lets it move to and from the disk in the background.
    """
    architecture, width = sizes.architecture, sizes.width or sizes.architecture.hidden
    whole, own = tokens * architecture.expert_inputs, -(-tokens // ranks) * width
    sums = DTYPES[SUMS_DTYPE[device]].itemsize * whole
    states = {"hidden": 2 * own, "spare": 2 * own}
    if not guided:
        return {"routed": 2 * whole, "sums": sums} | states
    if not adds_experts(architecture, width):
        states = {"outputs": 2 * whole} | states
    elif ranks == 1:  # the experts take the layer's own gradient
        return {"routed": 2 * whole, "grad": 2 * own, "sums": sums} | states
    return {"routed": 2 * whole, "grad_outputs": 2 * whole, "sums": sums, "grad": 2 * own} | states


def work_bytes(
    sizes: Sizes, tokens: int, guided: bool, on_device: Container[str], ranks: int = 1, device: str = "cuda"
) -> int:
    """The most that a rank has in the work folder: saved activations, and those that the device has no room for."""
    rows = buffer_bytes(sizes, tokens, guided, ranks, device)
    copies = 3 + (sizes.architecture.layers if guided else 0)
    return copies * rows.pop("spare") + sum(size for name, size in rows.items() if name not in on_device)


class Footprint:
    """The bytes that calibration holds on a device. None of the batch sizes follows the limit, so that on a CPU
    neither do the sums of a run.
    """

    def __init__(self, sizes: Sizes, tokens: int, length: int, guided: bool, device: str, ranks: int = 1) -> None:
        """`device` is `cpu` or `cuda`."""
        architecture, on_gpu = sizes.architecture, device == "cuda"
        hidden, width, itemsize = architecture.hidden, architecture.expert_width, 2 if on_gpu else 4
        batch = min(2**25 // hidden, 2**14) if on_gpu else min(2**21 // hidden, 2**11)
        # Linear attention takes some 800 bytes for each number of the hidden state, and Kimi's 640 for each channel.
        recurrent = max(hidden, architecture.kda_channels * 5 // 6)
        if on_gpu and architecture.recurrent_layers:
            batch = min(batch, 2**24 // recurrent)
        batch = min(max(batch, length), tokens)
        token_chunk = min(2 ** (27 if on_gpu else 23) // hidden, tokens)
        per_expert = min(token_chunk, 2**15 if on_gpu else 2**11)
        logits = max(1, min(tokens, 2 ** (27 if on_gpu else 24) // sizes.vocabulary))
        self._batches = batch, token_chunk, per_expert, logits
        self._device, self._experts = device, -(-architecture.experts // ranks)
        self._buffers = buffer_bytes(sizes, tokens, guided, ranks, device)

        unfused = architecture.family.sinks or (architecture.family.is_mla and not on_gpu)
        scores = 3 * architecture.heads * length if unfused else 0
        if architecture.recurrent_layers:  # the delta rule's products within its chunks, in float32
            scores = max(scores, 12 * 16 * recurrent * 4 // itemsize)
        running = itemsize * batch * (scores + (3 if guided else 2) * sizes.outputs + 8 * (sizes.width or hidden))
        hessians = max((sum(_hessian_bytes(shape, guided) for shape in layer) for layer in sizes.solved), default=0)
        solving = max((_solver_bytes(shape, guided, itemsize) for layer in sizes.solved for shape in layer), default=0)
        self._outside = itemsize * sizes.held + hessians * summing_dtype(device).itemsize // 4 + max(running, solving)
        self._head = sizes.vocabulary * (hidden * (2 + itemsize) + 20 * logits if guided else 2 * hidden)

        hidden = architecture.expert_inputs
        shapes = ((2 * width, hidden), (hidden, width))
        self._weights = 3 * hidden * width * (4 if on_gpu else 8)  # as stored, the next chunk's, and a CPU's floats
        self._gathering = self._weights + sum(_hessian_bytes(shape, guided) for shape in shapes)
        self._solving = self._gathering + _solver_bytes(shapes[0], guided, itemsize)
        self._layer = itemsize * sizes.held + 8 * hidden**2
        self._running = itemsize * per_expert * (4 * hidden + 12 * width) + (8 if on_gpu else 12) * token_chunk * hidden
        self._fixed = _LIBRARY_BYTES[device] + 64 * tokens * 4

    @property
    def least(self) -> int:
        return self._peak(frozenset(), 1)

    def budget(self, room: int) -> Budget:
        names, few = list(self._buffers), min(self._experts, 3)
        choices = (frozenset(names[:count]) for count in range(len(names), 0, -1))
        kept = next((x for x in choices if self._peak(x, few) <= room), frozenset())
        spare = room - self._fixed - self._layer - sum(self._buffers[name] for name in kept)
        if self._device == "cuda":
            spare -= spare // 10  # for the gaps in torch's cache
        most = _CHUNK_BYTES[self._device]
        chunk = min(min(spare, most) // self._solving, (spare - self._running) // self._gathering)
        passing = min(spare - self._running, most // 8 if "sums" in kept else most) // self._weights
        chunk, passing = max(1, chunk), max(1, passing)
        early = min(max(chunk, passing), self._experts) * self._weights + self._outside - self._layer
        return Budget(*self._batches, chunk, passing, kept, self._device == "cuda" and early <= spare, room // 3)

    def taken(self, budget: Budget) -> int:
        chunks = -(-self._experts // budget.chunk_experts)
        return self._peak(budget.on_device, -(-self._experts // chunks))

    def _peak(self, kept: frozenset[str], chunk: int) -> int:
        experts = self._layer + max(self._running + chunk * self._gathering, chunk * self._solving)
        in_layer = sum(self._buffers[name] for name in kept & _IN_LAYER) + max(self._outside, experts)
        return self._fixed + sum(self._buffers[name] for name in kept - _IN_LAYER) + max(in_layer, self._head)


def make_budget(sizes: Sizes, tokens: int, length: int, guided: bool, memory: Memory, ranks: int = 1) -> Budget:
    footprint = Footprint(sizes, tokens, length, guided, memory.device.type, ranks)
    return footprint.budget(memory.room(footprint.least, "to calibrate this model"))


def _outside_experts(source: Checkpoint) -> tuple[int, int]:
    """The most weights that a layer has outside its routed experts, and the most outputs of its matrices."""
    weights, outputs = torch.zeros(2, source.architecture.layers, dtype=torch.int64).tolist()
    for name, weight in source.weights.items():
        layer = None if is_table_part(name) else split_layer(name)[0]
        if layer is not None and source.architecture.role(name.removesuffix(".weight")) not in (Role.EXPERT, Role.MTP):
            layer = min(layer, len(weights) - 1)
            weights[layer] += weight.numel
            outputs[layer] += weight.shape[0] if len(weight.shape) == 2 else 0
    return max(weights), max(outputs)


def _hessian_bytes(shape: Shape, guided: bool) -> int:
    return 4 * (shape[1] ** 2 + (shape[0] ** 2 if guided else 0))


def _solver_bytes(shape: Shape, guided: bool, itemsize: int) -> int:
    """What the solver adds to the Hessians: their factors, and either a copy of one or the errors."""
    factors, largest = _hessian_bytes(shape, guided) * itemsize // 4, 4 * max(shape if guided else shape[1:]) ** 2
    return factors + max(largest, (5 + (2 if guided else 1) * itemsize) * math.prod(shape))
