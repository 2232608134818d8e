"""A layer's MLP: dense, or routed experts on the GPU and the CPU, with shared experts beside them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlaquant.checkpoint.transfer import Lane
from mlaquant.errors import InputError
from mlaquant.kernels.decode.operands import Matrix, Norm, Routes
from mlaquant.kernels.decode.twin import Kernels
from mlaquant.runtime.blueprint import Blueprint
from mlaquant.runtime.step import Pausing, Step
from mlaquant.runtime.weights import Weights


class Share(NamedTuple):
    """A layer's routed experts, by where this rank keeps them."""

    on_device: Sequence[int]
    on_host: Sequence[int]
    by_rank: Sequence[Sequence[int]] | None
    """Every rank's slots, if the experts are split."""


class _Pair(NamedTuple):
    gate_up: Matrix
    down: Matrix

    @classmethod
    def dense(cls, weights: Weights, prefix: str, hidden: int, width: int) -> "_Pair":
        gate_up = weights.linear(prefix, {"gate_proj": width, "up_proj": width}, hidden)
        return cls(gate_up, weights.linear(prefix, {"down_proj": hidden}, width))

    @classmethod
    def stacked(cls, weights: Weights, prefixes: Sequence[str], hidden: int, width: int) -> "_Pair":
        gate_up = weights.stack(prefixes, {"gate_proj": width, "up_proj": width}, hidden)
        return cls(gate_up, weights.stack(prefixes, {"down_proj": hidden}, width))


class Mlp:
    def __init__(self, weights: Weights, plan: Blueprint, layer: str, share: Share) -> None:
        self._norm = Norm(weights.values(f"{layer}post_attention_layernorm.weight", plan.hidden), plan.epsilon)
        self._factor, self._dense, self._routed = plan.residual_factor, None, None
        if weights.has(f"{layer}mlp.gate_proj.weight"):
            self._dense = _Pair.dense(weights, f"{layer}mlp.", plan.hidden, plan.dense_width)
            return
        self._routed = _Routed(weights, plan, layer, share)
        if plan.shared_width and not self._routed.holds_shared:
            self._dense = _Pair.dense(weights, f"{layer}mlp.shared_experts.", plan.hidden, plan.shared_width)

    def __call__(self, hidden: Tensor, step: Step) -> Pausing[None]:
        """Add to the hidden state."""
        inner = self._dense and step.kernels.linear(hidden, self._dense.gate_up, self._norm, gated=True)
        if self._routed:
            yield from self._routed(hidden, self._norm, step)
        if self._dense and inner is not None:
            step.kernels.add_linear(hidden, inner, self._dense.down, self._factor)


class _Routed:
    def __init__(self, weights: Weights, plan: Blueprint, layer: str, share: Share) -> None:
        architecture, self._plan = weights.checkpoint.architecture, plan
        family, count, sizes = architecture.family, architecture.experts, (plan.hidden, architecture.expert_width)
        router = next((x for x in family.routers if weights.has(f"{layer}{x}.weight")), family.routers[0])
        self._router, bias = (
            weights.linear(layer, {router: count}, plan.hidden),
            f"{layer}{router}.e_score_correction_bias",
        )
        self._bias = weights.values(bias, count).float() if plan.routing.sigmoid else None

        near, far = sorted(share.on_device), sorted(share.on_host)
        names, shared = [f"{layer}{family.experts}.{expert}." for expert in range(count)], f"{layer}mlp.shared_experts."
        self.holds_shared = (
            len(near) == count
            and not share.by_rank
            and plan.shared_width == sizes[1]
            and _alike(weights, names[0], shared)
        )
        """Whether the shared expert is one more of the stack, which saves two kernels."""
        held = [names[expert] for expert in near] + [shared] * self.holds_shared
        self._near = _Pair.stacked(weights, held, *sizes) if held else None
        self._far = None
        if far:
            on_host = Weights(weights.checkpoint, Lane(torch.device("cpu")), weights.rounding)
            self._far = _Pair.stacked(on_host, [names[expert] for expert in far], *sizes)
        self._near_places, self._far_places = _places(near, count).to(weights.device), _places(far, count)
        self._ranks = weights.ranks
        self._turns = _Turns(share.by_rank, weights.ranks.rank, count, weights.device) if share.by_rank else None

    def __call__(self, hidden: Tensor, norm: Norm, step: Step) -> Pausing[None]:
        kernels, factor = step.kernels, self._plan.residual_factor
        logits = kernels.linear(hidden, self._router, norm, wide=True)
        routes = kernels.route(logits, self._bias, self._plan.routing, step.positions, self.holds_shared)
        if self._near and not self._far and not self._turns:
            kernels.add_experts(hidden, hidden, norm, *self._near, routes, factor)
            return

        experts = self._turns.own(routes.experts, step.positions) if self._turns else routes.experts
        inputs, sums = kernels.normalize(hidden, norm), torch.zeros_like(hidden)
        if self._near:
            kernels.add_experts(
                sums, inputs, None, *self._near, Routes(self._near_places[experts], routes.weights), factor
            )

        def on_host() -> None:
            if self._far:
                chosen, held = Routes(self._far_places[experts.cpu()], routes.weights.cpu()), sums.cpu()
                Kernels(torch.float32).add_experts(held, inputs.cpu(), None, *self._far, chosen, factor)
                sums.copy_(held)
            if self._turns:
                self._ranks.add(sums)

        yield on_host
        hidden += sums


class _Turns:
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

    def own(self, experts: Tensor, positions: Tensor) -> Tensor:
        return torch.where(self._mine[experts, positions[:, None] % self._copies[experts]], experts, -1)


def _alike(weights: Weights, expert: str, shared: str) -> bool:
    return all(
        weights.kind(expert + name) == weights.kind(shared + name)
        and weights.rounding.rule(expert + name) == weights.rounding.rule(shared + name)
        and not weights.has(f"{shared}{name}.bias")
        for name in ("gate_proj", "up_proj", "down_proj")
    )


def _places(held: Sequence[int], count: int) -> Tensor:
    """Each expert's place in a stack, or -1. One more entry keeps a route of -1 as it is."""
    places = torch.full((count + 1,), -1, dtype=torch.int32)
    places[list(held)] = torch.arange(len(held), dtype=torch.int32)
    return places
