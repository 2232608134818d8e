"""A layer's routed experts over all calibration tokens, a chunk of experts at a time, so that each is read once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from mlaquant.calibrate.budget import Budget
from mlaquant.calibrate.findings import Findings
from mlaquant.calibrate.rows import Rows
from mlaquant.calibrate.tokens import Span, Tokens
from mlaquant.devices import release_host_memory
from mlaquant.quant.calibrated import ExpertGradients, ExpertStatistics, LinearStatistics, Pooled
from mlaquant.stream.model import HeldLayer

COLD_EXPERTS = "experts that no calibration token chose; they are solved on the tokens of their whole layer"
RARE_EXPERTS = "experts with fewer calibration tokens than inputs; they lean on the tokens of their whole layer"


class Routed(NamedTuple):
    """What a layer hands its experts."""

    inputs: Rows
    routes: Tensor
    """[tokens, top k]"""
    weights: Tensor
    """float32 [tokens, top k], times the layer's residual multiplier."""


class RoutedExperts:
    def __init__(self, layer: HeldLayer, routed: Routed, tokens: Tokens, budget: Budget, findings: Findings | None):
        assert layer.experts
        self._layer, self._experts, self._routed, self._findings = layer, layer.experts, routed, findings
        self._architecture, self._budget = layer.architecture, budget
        self._solving = bool(findings and f"{self._experts.name}.0.gate_proj" in findings.groups)
        self._spans = list(tokens.spans(budget.slab_tokens, whole_windows=False))
        self._slots = [self._by_expert(routed.routes[span.rows]) for span in self._spans]
        if findings:
            counts = routed.routes[: tokens.real].flatten().bincount(minlength=self._architecture.experts).tolist()
            findings.expert_tokens = counts
            if self._solving:
                findings.fallbacks[COLD_EXPERTS] += counts.count(0)
                findings.fallbacks[RARE_EXPERTS] += sum(0 < count < self._architecture.hidden for count in counts)

    def run(self, sums: Rows | None, gradient: Rows | None = None) -> Tensor:
        """Add the experts' outputs to `sums` or, given the gradient of those outputs, the gradient of their inputs.

        It gives the gradient of the routing weights.
        """
        of_weights, hidden = torch.zeros_like(self._routed.weights), self._architecture.hidden
        pooled = self._pool(gradient) if self._solving else None
        for chunk in self._chunks():
            stored = self._experts.stacks(chunk)
            gate_up, down = (x.to(self._layer.dtype, copy=x.is_cpu) for x in stored)
            statistics = None
            if pooled:
                statistics = ExpertStatistics(len(chunk), hidden, down.shape[2], gradient is not None, down.device)
            for span, slots in zip(self._spans, self._slots, strict=True):
                slab = _Slab(span, self._routed.inputs[span.rows], _read(gradient, span), _read(sums, span))
                for place, expert in enumerate(chunk):
                    for some in slots[expert].split(self._budget.expert_tokens) if len(slots[expert]) else ():
                        self._take(slab, some, gate_up[place], down[place], of_weights, statistics, place)
                if sums is not None and slab.sums is not None:
                    sums[span.rows] = slab.sums
            del gate_up, down
            if statistics and pooled and self._findings:
                solved = statistics.solve(*stored, pooled, self._findings.scheme, self._findings.fallbacks)
                for projection, result in zip(("gate_proj", "down_proj"), solved, strict=True):
                    self._findings.deliver([f"{self._experts.name}.{e}.{projection}" for e in chunk], result)
            del stored, statistics
            release_host_memory()
        return of_weights

    def _take(
        self, slab: "_Slab", slots: Tensor, gate_up: Tensor, down: Tensor, of_weights: Tensor,
        statistics: ExpertStatistics | None, place: int,
    ) -> None:  # fmt: skip
        """Run one expert on the tokens behind some of a slab's routing slots."""
        rows, dtype, back, added = slots // self._routed.routes.shape[1], gate_up.dtype, None, None
        inputs = slab.inputs.index_select(0, rows).to(dtype)
        routing = self._routed.weights[slab.span.rows].flatten()[slots, None]
        if slab.gradient is None:
            inner = self._experts.gate(linear(inputs, gate_up))
            if slab.sums is not None:
                added = linear(inner, down) * routing
        else:
            with torch.enable_grad():
                raw = linear(inputs, gate_up).requires_grad_()
                inner = self._experts.gate(raw)
            (slopes,) = torch.autograd.grad(inner, raw, torch.ones_like(inner))  # it acts entry by entry
            inner, outputs = inner.detach(), slab.gradient.index_select(0, rows).to(dtype)
            of_inner = outputs @ down
            of_weights[slab.span.rows].view(-1)[slots] = (of_inner * inner).sum(1, dtype=torch.float32)
            of_gate_up = (slopes.unflatten(1, (2, -1)) * of_inner.mul_(routing)[:, None]).flatten(1)
            back = ExpertGradients(outputs.mul_(routing), of_gate_up, slopes)
            added = (of_gate_up @ gate_up).float()
        if slab.sums is not None and added is not None:
            slab.sums.index_add_(0, rows, added)
        if statistics:
            statistics.add(place, inputs, inner, routing, back)
        if self._findings and slab.span.real:
            self._findings.widen(f"{self._experts.name}.down_proj", inner)

    def _pool(self, gradient: Rows | None) -> Pooled:
        hidden, dtype = self._architecture.hidden, self._layer.dtype
        pool = LinearStatistics(hidden, hidden, gradient is not None, self._routed.routes.device)
        for span in self._spans:
            outputs = _read(gradient, span)
            pool.add(self._routed.inputs[span.rows].to(dtype), None if outputs is None else outputs.to(dtype))
        return pool.finish()

    def _chunks(self) -> Iterator[range]:
        count = self._architecture.experts
        chunks = -(-count // self._budget.chunk_experts)
        return (range(count * i // chunks, count * (i + 1) // chunks) for i in range(chunks))

    def _by_expert(self, routes: Tensor) -> Sequence[Tensor]:
        sizes = routes.flatten().bincount(minlength=self._architecture.experts).tolist()
        slots: Sequence[Tensor] = routes.flatten().argsort(stable=True).split(sizes)
        return slots


class _Slab(NamedTuple):
    span: Span
    inputs: Tensor
    gradient: Tensor | None
    sums: Tensor | None


def _read(rows: Rows | None, span: Span) -> Tensor | None:
    return None if rows is None else rows[span.rows]
