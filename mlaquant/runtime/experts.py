"""A layer's routed experts, packed: on the GPU, on the CPU, or shared among ranks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from mlaquant.checkpoint.files import EXPERT_LOAD, read_json
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.kernels.decode.cpu import CpuKernels
from mlaquant.kernels.decode.operands import Activation, Matrix, Norm, Routes
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime.graphs import Piecewise
from mlaquant.runtime.weights import Weights
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.progress import Progress

if TYPE_CHECKING:
    from mlaquant.layerwise.experts import Experts as ExpertsModule

_Layer = TypeVar("_Layer")


class ExpertPlacement(NamedTuple):
    """Where this rank keeps a layer's routed experts."""

    on_device: Sequence[int]
    on_host: Sequence[int]
    by_rank: Sequence[Sequence[int]] | None
    """Every rank's slots, if the experts are split."""

    @classmethod
    def of(
        cls, weights: Weights, layer: int, gpu_experts: int | None, loads: Sequence[Sequence[int]]
    ) -> "ExpertPlacement":
        split, architecture = weights.checkpoint.split, weights.checkpoint.architecture
        by_rank = split.by_rank(layer) if split and layer < architecture.layers else None
        experts = sorted(set(by_rank[weights.ranks.rank] if by_rank else range(architecture.experts)))
        if layer < len(loads):
            experts.sort(key=loads[layer].__getitem__, reverse=True)
        device_experts = experts[:gpu_experts]
        return cls(device_experts, experts[len(device_experts) :], by_rank)


class MlpWeights(NamedTuple):
    gate_up: Matrix
    down: Matrix

    @classmethod
    def dense(cls, weights: Weights, prefix: str, hidden: int, width: int) -> "MlpWeights":
        gate_up = weights.linear(prefix, {"gate_proj": width, "up_proj": width}, hidden)
        return cls(gate_up, weights.linear(prefix, {"down_proj": hidden}, width))

    @classmethod
    def stacked(cls, weights: Weights, prefixes: Sequence[str], hidden: int, width: int) -> "MlpWeights":
        first = [name for name in weights.checkpoint.architecture.family.expert_linears if name != "down_proj"]
        gate_up = weights.stack(prefixes, dict.fromkeys(first, width), hidden)
        return cls(gate_up, weights.stack(prefixes, {"down_proj": hidden}, width))


class Experts:
    def __init__(
        self,
        weights: Weights,
        layer: str,
        placement: ExpertPlacement,
        shared: str | None = None,
        activation: Activation | None = None,
        module: "ExpertsModule | None" = None,
    ) -> None:
        """`shared` is the prefix of a shared expert of the same width, and the default activation is SwiGLU.

        Experts that are not the kernels' SwiGLU are run one by one, through their `module`.
        """
        architecture = weights.checkpoint.architecture
        count, sizes = architecture.experts, (architecture.expert_inputs, architecture.expert_width)
        device_experts, host_experts = sorted(placement.on_device), sorted(placement.on_host)
        names = [f"{layer}{architecture.family.experts}.{expert}." for expert in range(count)]
        whole = len(device_experts) == count and not placement.by_rank
        extra = [shared] if shared and whole and _can_fuse(weights, names[0], shared) else []
        self.fuses_shared = bool(extra)
        """Whether the shared expert is one more of the stack, which saves two kernels."""
        held = [names[expert] for expert in device_experts] + extra
        self._on_device = MlpWeights.stacked(weights, held, *sizes) if held else None
        self._on_host = None
        if host_experts:
            on_host = Weights(weights.checkpoint, TensorIO(torch.device("cpu")), weights.activation_quantizer)
            self._on_host = MlpWeights.stacked(on_host, [names[expert] for expert in host_experts], *sizes)
        self._device_map = _expert_map(device_experts, count).to(weights.device)
        self._host_map = _expert_map(host_experts, count)
        self._ranks, self._activation, self._module = weights.ranks, activation, module
        self._held = device_experts, host_experts
        by_rank = placement.by_rank
        self._replicas = _Replicas(by_rank, weights.ranks.rank, count, weights.device) if by_rank else None

    def add(
        self,
        hidden: Tensor,
        inputs: Tensor,
        norm: Norm | None,
        routes: Routes,
        positions: Tensor,
        kernels: ReferenceKernels,
        factor: float = 1.0,
    ) -> Piecewise[None]:
        """Add the experts' outputs to `hidden`, which may be `inputs` too."""
        if self._on_device and not self._on_host and not self._replicas and not self._module:
            kernels.add_experts(hidden, inputs, norm, *self._on_device, routes, factor, self._activation)
            return

        experts = self._replicas.local_routes(routes.experts, positions) if self._replicas else routes.experts
        inputs, sums = kernels.normalize(inputs, norm), torch.zeros_like(hidden)
        if self._module:
            self._add_one_by_one(self._module, sums, inputs, Routes(experts, routes.weights), kernels)
        elif self._on_device:
            chosen = Routes(self._device_map[experts], routes.weights)
            kernels.add_experts(sums, inputs, None, *self._on_device, chosen, factor, self._activation)

        def on_host() -> None:
            if self._on_host and not self._module:
                chosen, held = Routes(self._host_map[experts.cpu()], routes.weights.cpu()), sums.cpu()
                CpuKernels().add_experts(held, inputs.cpu(), None, *self._on_host, chosen, factor, self._activation)
                sums.copy_(held)
            if self._replicas:
                self._ranks.all_reduce(sums)

        yield on_host
        hidden += sums

    def _add_one_by_one(
        self, module: "ExpertsModule", sums: Tensor, inputs: Tensor, routes: Routes, kernels: ReferenceKernels
    ) -> None:
        chosen = set(routes.experts.flatten().tolist())
        for held, stacks, own in zip(
            self._held, (self._on_device, self._on_host), (kernels, CpuKernels()), strict=True
        ):
            for index, expert in enumerate(held):
                if stacks and expert in chosen:
                    tokens, slots = torch.where(routes.experts == expert)
                    products = (partial(_product, own, matrix, index) for matrix in stacks)
                    outputs = module.run(expert, inputs[tokens].float(), routes.weights[tokens, slots, None], *products)
                    sums.index_add_(0, tokens, outputs)


def without_repeats(experts: Tensor, weights: Tensor) -> Routes:
    """A table, or a zero expert, may name an expert twice for a token, which the kernels do not take."""
    same = experts[:, :, None] == experts[:, None]
    experts, weights = experts.masked_fill(same.tril(-1).any(2), -1), (same * weights[:, None]).sum(2)
    return Routes(experts.int().contiguous(), weights.float().contiguous())


def _product(kernels: ReferenceKernels, stack: Matrix, index: int, inputs: Tensor) -> Tensor:
    """With one matrix of a stack, wherever that lies."""
    parts = {x: getattr(stack, x) for x in ("data", "scales", "global_scales") if getattr(stack, x) is not None}
    matrix = replace(stack, **{name: x[index : index + 1] for name, x in parts.items()})
    return kernels.linear(inputs.to(stack.data.device).contiguous(), matrix, fp32=True).to(inputs.device)


class _Replicas:
    """An expert's replicas take its tokens in turn, by position."""

    def __init__(self, by_rank: Sequence[Sequence[int]], rank: int, count: int, device: torch.device) -> None:
        owners = [list[bool]() for _ in range(count)]
        for holder, experts in enumerate(by_rank):
            for expert in experts:
                owners[expert].append(holder == rank)
        if [] in owners:
            raise InputError(f"No rank of the split has expert {owners.index([])}. Split the checkpoint again.")
        owners.append([False])  # for a route of -1
        self._copies, most = torch.tensor(list(map(len, owners)), device=device), max(map(len, owners))
        self._mine = torch.tensor([x + [False] * (most - len(x)) for x in owners], device=device)

    def local_routes(self, experts: Tensor, positions: Tensor) -> Tensor:
        return torch.where(self._mine[experts, positions[:, None] % self._copies[experts]], experts, -1)


def load_layers(
    weights: Weights,
    indices: Iterable[int],
    gpu_experts: int | None,
    load: Callable[[int, ExpertPlacement], _Layer],
    progress: Progress | None,
) -> list[_Layer]:
    """Call `load` for each layer, with its `gpu_experts` busiest experts placed on the device."""
    loads, layers = [] if gpu_experts is None else _expert_loads(weights.checkpoint), []
    for index in indices:
        with explained(f"loading layer {index}; --gpu-experts keeps experts off the GPU"):
            layers.append(load(index, ExpertPlacement.of(weights, index, gpu_experts, loads)))
        if progress:
            progress.advance(1, f"loading of layer {index}")
    return layers


def _can_fuse(weights: Weights, expert: str, shared: str) -> bool:
    return all(
        weights.kind(expert + name) == weights.kind(shared + name)
        and weights.activation_quantizer.rule(expert + name) == weights.activation_quantizer.rule(shared + name)
        and not weights.has(f"{shared}{name}.bias")
        for name in ("gate_proj", "up_proj", "down_proj")
    )


def _expert_map(held: Sequence[int], count: int) -> Tensor:
    """Map each expert to its index in a stack, or to -1. One more entry keeps a route of -1 as it is."""
    expert_map = torch.full((count + 1,), -1, dtype=torch.int32)
    expert_map[list(held)] = torch.arange(len(held), dtype=torch.int32)
    return expert_map


def _expert_loads(checkpoint: Checkpoint) -> list[list[int]]:
    """Read how many tokens each expert of each layer saw in calibration, if there was one."""
    path = checkpoint.location.folder / EXPERT_LOAD
    loads = read_json(path).get("logical_count") if path.is_file() else []
    count = checkpoint.architecture.experts
    if not isinstance(loads, list) or any(not isinstance(x, list) or [*map(type, x)] != [int] * count for x in loads):
        raise InputError(f"{path}: 'logical_count' must hold {count} whole numbers for each layer. Remove the file.")
    return loads
