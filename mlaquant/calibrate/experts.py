"""A layer's routed experts over all calibration tokens, a chunk of experts at a time, so that each is read once."""

import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear, pad

from mlaquant.algorithms.calibrated import ExpertGradients, ExpertStatistics, LinearStatistics, Pooled
from mlaquant.calibrate.activation_buffer import ActivationBuffer, FileBuffer
from mlaquant.calibrate.budget import Budget
from mlaquant.calibrate.expert_parallel import ExpertParallelGroup
from mlaquant.calibrate.statistics import LayerStatistics
from mlaquant.calibrate.tokens import Span
from mlaquant.formats.packing import Quantized
from mlaquant.layerwise.model import HeldLayer
from mlaquant.utils.devices import release_device_memory, release_host_memory
from mlaquant.utils.errors import is_out_of_memory
from mlaquant.utils.progress import log

COLD_EXPERTS = "experts that no calibration token chose; they are solved on the tokens of their whole layer"
RARE_EXPERTS = "experts with fewer calibration tokens than inputs; they lean on the tokens of their whole layer"
_TOKEN_STEP = {"cpu": 1, "cuda": 256}
"""An expert's tokens are padded to a multiple of this. cuBLAS takes longer to plan for a new shape than to run it."""


class RoutedTokens(NamedTuple):
    """What a layer hands its experts."""

    inputs: ActivationBuffer
    routes: Tensor
    """[tokens, top k]"""
    weights: Tensor
    """float32 [tokens, top k], times the layer's residual multiplier."""


class ExpertTokens(NamedTuple):
    """Some of the tokens that one expert has run on. The last may repeat, at a routing weight of zero."""

    expert: int
    rows: Tensor
    """Within the span, which is of all ranks' tokens."""
    span: Span
    inputs: Tensor
    inner: Tensor
    """The inputs of `down`."""
    routing: Tensor
    down: Tensor
    grads: ExpertGradients | None
    slots: Tensor
    """Within the span's routing slots, laid end to end."""
    added: Tensor | None
    """What goes into the sums, unless it is there already."""


class RoutedExperts:
    """Runs this rank's experts on all ranks' tokens. It sends nothing, so the ranks' chunks may differ in size."""

    def __init__(
        self,
        layer: HeldLayer,
        routed: RoutedTokens,
        ep: ExpertParallelGroup,
        budget: Budget,
        stats: LayerStatistics | None,
    ):
        assert layer.experts
        self._layer, self._experts, self._routed, self._stats = layer, layer.experts, routed, stats
        self._architecture, self._budget = layer.architecture, budget
        self._solving = bool(stats and self._experts.first_matrix in stats.groups)
        self._tokens, self._local_experts = ep.tokens.whole, ep.ranks.share(self._architecture.experts)
        if stats:
            routes = routed.routes[: self._tokens.real]
            if self._architecture.family.derived:  # a zero expert is given as another one, at a weight of zero
                routes = routes[routed.weights[: self._tokens.real] != 0]
            counts = stats.expert_tokens = self._count_by_expert(routes)
            if self._solving:
                counts = counts[self._local_experts.start : self._local_experts.stop]
                stats.fallbacks[COLD_EXPERTS] += counts.count(0)
                stats.fallbacks[RARE_EXPERTS] += sum(0 < count < self._architecture.expert_inputs for count in counts)

    def run(self, sums: ActivationBuffer | None, grad: ActivationBuffer | None = None) -> Tensor:
        """Add the experts' outputs to `sums` or, given the gradient of those outputs, the gradient of their inputs.

        It returns the gradient of the routing weights.
        """
        grad_weights = torch.zeros_like(self._routed.weights)
        if self._solving and isinstance(sums, FileBuffer):  # the solver's small chunks would each rewrite the file
            self._run_in_chunks(PassState(grad, sums, grad_weights, None), self._local_experts)
            sums = None
        pooled = self._layer_hessians(grad) if self._solving else None
        self._run_in_chunks(PassState(grad, sums, grad_weights, pooled), self._local_experts)
        return grad_weights

    def _run_in_chunks(self, state: "PassState", remaining: range) -> None:
        """Go through the experts in chunks. One that does not fit is done again in smaller ones."""
        budget = self._budget
        on_gpu = all(
            x is None or (isinstance(x, Tensor) and x.is_cuda) for x in (self._routed.inputs, state.grad, state.sums)
        )
        spans = self._tokens.spans(budget.chunk_tokens, whole_sequences=False)
        token_chunks = [
            (span, self._by_expert(self._routed.routes[span.rows]))
            for span in ([Span(slice(0, len(self._tokens)), 1, True)] if on_gpu else spans)
        ]
        while remaining:
            chunk = budget.first_chunk(remaining, solving := state.pooled is not None)
            later = remaining[len(chunk) :]
            try:
                solved = self._run_chunk(state, chunk, budget.first_chunk(later, solving), token_chunks)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or not budget.shrink(len(chunk)):
                    raise
                solved = None
            if solved is None:  # only out here has the traceback let go of the chunk's tensors
                log.info(
                    "Out of memory with %d experts at once in layer %d; taking less", len(chunk), self._layer.index
                )
                self._experts.prefetch()
                gc.collect()
                release_device_memory()
                continue
            while solved and self._stats:
                projection, result = solved.popitem()
                self._stats.deliver([f"{self._experts.name}.{e}.{projection}" for e in chunk], result)
            remaining = later
            release_host_memory()

    def _run_chunk(
        self,
        state: "PassState",
        chunk: range,
        following: range,
        token_chunks: Sequence[tuple[Span, Sequence[Tensor]]],
    ) -> dict[str, Quantized]:
        stored, hessians = self._experts.stacks(chunk), None
        self._experts.prefetch(following)
        gate_up, down = (x.to(self._layer.dtype) for x in stored)
        if state.pooled:
            _, hidden, width = down.shape
            hessians = ExpertStatistics(
                len(chunk), hidden, width, state.grad is not None, down.device, gate_up.shape[1]
            )
        for span, slots in token_chunks:
            tokens = _TokenChunk(span, self._routed.inputs[span.rows], _read(state.grad, span), _read(state.sums, span))
            summed = state.summed.copy() if isinstance(state.sums, FileBuffer) else state.summed
            for index, expert in enumerate(chunk):
                key = span.rows.start, expert
                again, new = slots[expert].tensor_split([summed[key]])
                for part, target in ((again, tokens._replace(sums=None)), (new, tokens)):
                    for some in part.split(self._budget.expert_tokens) if len(part) else ():
                        matrices = gate_up[index], down[index]
                        self._run_expert(target, some, *matrices, state.grad_weights, hessians, index, expert)
                        if part is new:
                            summed[key] += len(some)
            if isinstance(state.sums, FileBuffer) and tokens.sums is not None:
                state.sums[span.rows], state.summed = tokens.sums, summed
            del tokens
        del gate_up, down
        if not (hessians and state.pooled and self._stats):
            return {}
        scheme = self._stats.schemes[self._experts.first_matrix]
        solved = hessians.solve(*stored, state.pooled, scheme, fallbacks := Counter[str](), self._stats.expert_damping)
        self._stats.fallbacks += fallbacks
        return dict(zip((names[0] for names in self._experts.projections), solved, strict=True))

    def _run_expert(
        self,
        tokens: "_TokenChunk",
        slots: Tensor,
        gate_up: Tensor,
        down: Tensor,
        grad_weights: Tensor,
        hessians: ExpertStatistics | None,
        index: int,
        expert: int,
    ) -> None:
        """Run one expert on the tokens behind some of a chunk's routing slots."""
        routing = self._routed.weights[tokens.span.rows].flatten()[slots, None]
        if spare := -len(slots) % _TOKEN_STEP[slots.device.type]:  # the last slot again, at a weight of zero
            slots, routing = torch.cat([slots, slots[-1:].expand(spare)]), pad(routing, (0, 0, 0, spare))
        rows, dtype, grads, added = slots // self._routed.routes.shape[1], gate_up.dtype, None, None
        inputs = tokens.inputs.index_select(0, rows).to(dtype)
        if not self._experts.is_plain:
            grad = None if tokens.grad is None else tokens.grad.index_select(0, rows)
            inputs, inner, added, grads, grad_routing = self._by_autograd(expert, inputs, routing, gate_up, down, grad)
            if grad_routing is not None:  # the last slot's own row comes before its copies
                count = len(slots) - spare
                grad_weights[tokens.span.rows].view(-1)[slots[:count]] = grad_routing[:count, 0]
        elif tokens.grad is None:
            inner = self._experts.gate(linear(inputs, gate_up))
            if tokens.sums is not None:
                added = linear(inner * routing.to(dtype), down)
        else:
            with torch.enable_grad():
                raw = linear(inputs, gate_up).requires_grad_()
                inner = self._experts.gate(raw)
            (act_grad,) = torch.autograd.grad(inner, raw, torch.ones_like(inner))  # it acts entry by entry
            inner, outputs = inner.detach(), tokens.grad.index_select(0, rows).to(dtype)
            grad_inner = outputs @ down
            grad_weights[tokens.span.rows].view(-1)[slots] = (grad_inner * inner).sum(1, dtype=torch.float32)
            grad_gate_up = (act_grad.unflatten(1, (-1, inner.shape[1])) * grad_inner.mul_(routing)[:, None]).flatten(1)
            grads = ExpertGradients(outputs.mul_(routing), grad_gate_up, act_grad)
            if tokens.sums is not None:
                added = grad_gate_up @ gate_up
        seen = ExpertTokens(expert, rows, tokens.span, inputs, inner, routing, down, grads, slots, added)
        self._gather(hessians, index, seen)
        if self._stats:
            real = rows < self._tokens.real - tokens.span.rows.start
            self._stats.update_amax(f"{self._experts.name}.down_proj", vector_norm(inner, torch.inf, 1) * real)
        if tokens.sums is not None and added is not None:  # last, so that a failed allocation leaves the sums alone
            tokens.sums.index_add_(0, rows, added.to(tokens.sums.dtype))

    def _gather(self, hessians: ExpertStatistics | None, index: int, seen: ExpertTokens) -> None:
        """After running out of memory, a chunk's tokens come here again."""
        if hessians:
            hessians.add(index, seen.inputs, seen.inner, seen.routing, seen.grads)

    def _by_autograd(
        self, expert: int, inputs: Tensor, routing: Tensor, gate_up: Tensor, down: Tensor, grad: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, ExpertGradients | None, Tensor | None]:
        """For an expert that is not plain: its two matrices' inputs, what it adds to the sums, and the gradients."""
        seen: list[Tensor] = []

        def product(weight: Tensor, values: Tensor) -> Tensor:
            seen.extend([values, linear(values, weight)])
            return seen[-1]

        with torch.set_grad_enabled(grad is not None):
            ends = inputs.detach().requires_grad_(), routing.detach().requires_grad_()
            result = self._experts.run(expert, *ends, partial(product, gate_up), partial(product, down))
        inputs, raw, inner, outputs = seen
        if grad is None:
            return inputs.detach(), inner, result, None, None
        (act_grad,) = torch.autograd.grad(inner, raw, torch.ones_like(inner), retain_graph=True)
        added, grad_routing, *grads = torch.autograd.grad(result, [*ends, outputs, raw], grad.to(result.dtype))
        return inputs.detach(), inner.detach(), added, ExpertGradients(*grads, act_grad), grad_routing  # type: ignore[call-arg]

    def _layer_hessians(self, grad: ActivationBuffer | None) -> Pooled:
        hidden, dtype = self._architecture.expert_inputs, self._layer.dtype
        pool = LinearStatistics(hidden, hidden, grad is not None, self._routed.routes.device, combined=False)
        for span in self._tokens.spans(self._budget.chunk_tokens, whole_sequences=False):
            outputs = _read(grad, span)
            pool.add(self._routed.inputs[span.rows].to(dtype), None if outputs is None else outputs.to(dtype))
        return pool.finish()

    def _by_expert(self, routes: Tensor) -> Sequence[Tensor]:
        """List each expert's routing slots."""
        slots: Sequence[Tensor] = routes.flatten().argsort(stable=True).split(self._count_by_expert(routes))
        return slots

    def _count_by_expert(self, routes: Tensor) -> list[int]:
        return routes.flatten().bincount(minlength=self._architecture.experts).tolist()


@dataclass
class PassState:
    grad: ActivationBuffer | None
    sums: ActivationBuffer | None
    grad_weights: Tensor
    pooled: Pooled | None
    """Set if the pass solves."""
    summed: Counter[tuple[int, int]] = field(default_factory=Counter)
    """For each chunk of tokens and expert, how many routing slots are in `sums`. A retry leaves them out."""


class _TokenChunk(NamedTuple):
    span: Span
    inputs: Tensor
    grad: Tensor | None
    sums: Tensor | None


def _read(rows: ActivationBuffer | None, span: Span) -> Tensor | None:
    return None if rows is None else rows[span.rows]
