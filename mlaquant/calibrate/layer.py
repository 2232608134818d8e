"""One decoder layer over all calibration tokens, forward or backward.

transformers' layer runs on a few sequences at a time, with a stand-in for the routed experts that returns zeros.
Their part is added apart, which is exact because a layer adds their output to its own, or to each stream.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from mlaquant.algorithms.calibrated import LinearStatistics, router_probe
from mlaquant.calibrate.activation_buffer import ActivationBuffer, WorkFolder
from mlaquant.calibrate.budget import SUMS_DTYPE, Budget
from mlaquant.calibrate.expert_parallel import ExpertParallelGroup
from mlaquant.calibrate.experts import RoutedExperts, RoutedTokens
from mlaquant.calibrate.statistics import LayerStatistics
from mlaquant.calibrate.tokens import Span
from mlaquant.layerwise.attention import watching_cache
from mlaquant.layerwise.model import HeldLayer
from mlaquant.utils.errors import InputError


class _RouterDone(Exception):
    """Ends a layer's call once its router has run."""


class LayerPass:
    """Runs one layer. With `stats`, it also gathers statistics, solves the layer's matrices and delivers them."""

    def __init__(
        self,
        layer: HeldLayer,
        ep: ExpertParallelGroup,
        work: WorkFolder,
        budget: Budget,
        stats: LayerStatistics | None,
    ):
        self._layer, self._ep, self._work, self._budget, self._stats = layer, ep, work, budget, stats
        self._spans, self._global_rows = list(ep.tokens.spans(budget.batch_tokens)), ep.tokens.global_rows
        self._linears = {name: x for name, x in layer.modules.items() if isinstance(x, nn.Linear)}
        self._groups = {k: x for k, x in stats.groups.items() if k in self._linears} if stats else {}
        self._captured: dict[str, tuple[Tensor, Tensor]] = {}
        self._routing: list[tuple[Tensor, Tensor]] = []
        self._mixings: list[Tensor | None] = []
        self._sums_dtype = SUMS_DTYPE[layer.device.type]
        if layer.experts and budget.reads_early:
            solving = bool(stats and f"{layer.experts.name}.0.gate_proj" in stats.groups)
            layer.experts.prefetch(budget.first_chunk(ep.ranks.share(layer.architecture.experts), solving))
        self._is_plain = layer.row_layout.width == layer.architecture.hidden
        """Whether a row is just the hidden state."""

    def forward(self, hidden: ActivationBuffer) -> None:
        """Turn the layer's inputs into its outputs, in place."""
        hessians = self._new_hessians(guided=False)
        if self._layer.experts:
            inputs, sums = self._expert_buffer("routed", "BF16"), self._expert_buffer("sums", self._sums_dtype)
        for span in self._spans:
            with self._capturing(span):
                experts_stub = partial(self._capture_routing, inputs, span, False) if self._layer.experts else None
                result = self._layer(self._sequences(hidden, span), experts_stub).flatten(0, 1)
            if self._layer.experts and self._is_plain:
                sums[self._global_rows(span)] = self._require_finite(result)
            else:
                hidden[span.rows] = self._require_finite(result)
                if self._layer.experts:
                    sums[self._global_rows(span)] = torch.zeros_like(inputs[self._global_rows(span)])
            for name, accumulator in hessians.items():
                accumulator.add(self._captured[name][0].flatten(0, -2))
            self._captured.clear()
        self._solve(hessians)
        if self._layer.experts:
            self._run_experts(inputs, sums)
            for span, mixing in zip(self._spans, self._mixings, strict=True):
                result = sums[self._global_rows(span)]
                if not self._is_plain:
                    result = self._layer.row_layout.add_output(hidden[span.rows], result, mixing)
                hidden[span.rows] = self._require_finite(result)

    def backward(self, hidden: ActivationBuffer, grad: ActivationBuffer, generator: torch.Generator) -> None:
        """Turn the gradient of the layer's outputs into that of its inputs, in place."""
        if self._layer.experts:
            inputs, grad_inputs = self._expert_buffer("routed", "BF16"), self._expert_buffer("sums", self._sums_dtype)
            grad_outputs = (
                grad if self._is_plain and self._ep.ranks.size == 1 else self._expert_buffer("grad_outputs", "BF16")
            )
            for span in self._spans:
                try:
                    self._layer(self._sequences(hidden, span), partial(self._capture_routing, inputs, span, True))
                except _RouterDone:
                    grad_inputs[self._global_rows(span)] = torch.zeros_like(inputs[self._global_rows(span)])
                if grad_outputs is not grad:
                    grad_outputs[self._global_rows(span)] = self._layer.row_layout.output_grad(
                        grad[span.rows], self._mixings[-1]
                    )
            grad_weights = self._run_experts(inputs, grad_inputs, grad_outputs)
            self._ep.ranks.all_reduce(grad_weights)
            grad_weights = router_probe(grad_weights, generator) * self._layer.residual_multiplier
            del inputs, grad_outputs

        hessians = self._new_hessians(guided=True)
        members = [module for group in self._groups.values() for module in group]
        for span in self._spans:
            ends: list[Tensor] = []

            def experts_stub(states: Tensor, _: Tensor, weights: Tensor, ends: list[Tensor] = ends) -> Tensor:
                ends += [states, weights]
                return torch.zeros_like(states)

            sequences = self._sequences(hidden, span).detach().requires_grad_()
            with torch.enable_grad(), self._capturing(span):
                ends.append(self._layer(sequences, experts_stub))
            known = (
                [grad_inputs[self._global_rows(span)], grad_weights[self._global_rows(span)]]
                if self._layer.experts
                else []
            )
            grad_ends = [x.view_as(end).to(end.dtype) for x, end in zip([*known, grad[span.rows]], ends, strict=True)]
            wanted = [sequences, *(self._captured[name][1] for name in members)]
            grad_hidden, *found = torch.autograd.grad(ends, wanted, grad_ends, materialize_grads=True)
            grad_by_module = dict(zip(members, found, strict=True))
            for name, group in self._groups.items():
                outputs = torch.cat([grad_by_module[module].flatten(0, -2) for module in group], 1)
                hessians[name].add(self._captured[name][0].flatten(0, -2), outputs)
            # Only now, since in BF16 the gradient of an MLP's down_proj is these very rows.
            grad[span.rows] = self._require_finite(grad_hidden.flatten(0, 1))
            self._captured.clear()
        self._solve(hessians)

    def _sequences(self, hidden: ActivationBuffer, span: Span) -> Tensor:
        rows = hidden[span.rows]
        return rows.to(self._layer.dtype).view(-1, span.length, rows.shape[1])

    def _capture_routing(
        self, inputs: ActivationBuffer, span: Span, stop: bool, states: Tensor, routes: Tensor, weights: Tensor
    ) -> Tensor:
        inputs[self._global_rows(span)] = states
        self._routing.append((routes, weights.float() * self._layer.residual_multiplier))
        self._mixings.append(self._layer.mixing)
        if self._stats and self._layer.experts and span.real:
            self._stats.update_amax(f"{self._layer.experts.name}.gate_up_proj", states)
        if stop:
            raise _RouterDone
        return torch.zeros_like(states)

    def _expert_buffer(self, name: str, dtype: str) -> ActivationBuffer:
        return self._work.scratch(name, dtype, (len(self._ep.tokens.whole), self._layer.architecture.hidden))

    def _run_experts(
        self, inputs: ActivationBuffer, sums: ActivationBuffer, grad: ActivationBuffer | None = None
    ) -> Tensor:
        """Call `RoutedExperts.run` on every rank, and sum all ranks' experts into this rank's rows of `sums`."""
        self._budget.trim_cache(self._layer.device)
        routes, weights = (self._ep.all_gather(torch.cat(parts)) for parts in zip(*self._routing, strict=True))
        self._ep.all_gather_rows(inputs)
        if grad is not None:
            self._ep.all_gather_rows(grad)
        self._ep.zero_other_ranks(sums)
        experts = RoutedExperts(self._layer, RoutedTokens(inputs, routes, weights), self._ep, self._budget, self._stats)
        grad_weights = experts.run(sums, grad)
        self._ep.reduce_scatter(sums)
        return grad_weights

    @contextmanager
    def _capturing(self, span: Span) -> Iterator[None]:
        """Keep each linear's input and output in `_captured`, and update the amax."""

        def observe(name: str, values: Tensor) -> Tensor:
            if self._stats and span.real and values.numel():  # 'n_shared_experts' may be 0
                self._stats.update_amax(name, values)
            return values

        def capture(name: str, _: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
            self._captured[name] = observe(self._layer.architecture.input_place(name), arguments[0].detach()), output

        with ExitStack() as stack:
            if self._stats:
                stack.enter_context(watching_cache(self._layer.modules, observe))
                for name, module in self._linears.items():
                    stack.enter_context(module.register_forward_hook(partial(capture, name)))
            yield

    def _new_hessians(self, guided: bool) -> dict[str, LinearStatistics]:
        shapes = {name: [matrix.shape for matrix in group.values()] for name, group in self._groups.items()}
        return {
            name: LinearStatistics(sum(rows for rows, _ in members), members[0][1], guided, self._layer.device)
            for name, members in shapes.items()
        }

    def _solve(self, hessians: dict[str, LinearStatistics]) -> None:
        """Sum the Hessians over the ranks, which then solve the fused groups in turn."""
        ranks = self._ep.ranks
        for accumulator in hessians.values():
            accumulator.combine(ranks)
        while self._stats and hessians:
            name, accumulator = hessians.popitem()
            if len(hessians) % ranks.size != ranks.rank:
                continue
            weight = self._layer.stack([list(self._groups[name])])
            scheme = self._stats.schemes[name]
            self._stats.deliver([name], accumulator.solve(weight, scheme, self._stats.fallbacks))

    def _require_finite(self, values: Tensor) -> Tensor:
        if not values.sum(dtype=torch.float32).isfinite():
            raise InputError(
                f"The calibration data gives NaN or infinity in layer {self._layer.index}. The weights there "
                "overflow: check the source with 'mlaquant validate SOURCE --reference SOURCE'."
            )
        return values
