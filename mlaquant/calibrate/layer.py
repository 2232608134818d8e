"""One decoder layer over all calibration tokens, forward or backward.

transformers' layer runs on a few sequences at a time, with a stand-in for the routed experts, which run apart on all.
Where a layer just adds their output to its own, the stand-in returns zeros and that output is added afterwards. Any
other layer first runs up to its router, and then again with a stand-in that returns what the experts gave.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from mlaquant.algorithms.calibrated import LinearStatistics, router_probe
from mlaquant.calibrate.activation_buffer import ActivationBuffer, WorkFolder
from mlaquant.calibrate.budget import SUMS_DTYPE, Budget, adds_experts
from mlaquant.calibrate.expert_parallel import ExpertParallelGroup
from mlaquant.calibrate.experts import RoutedExperts, RoutedTokens
from mlaquant.calibrate.statistics import LayerStatistics
from mlaquant.calibrate.tokens import Span
from mlaquant.formats.packing import Quantized
from mlaquant.layerwise.attention import watching_cache
from mlaquant.layerwise.experts import ExpertsFunction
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
        self._adds_experts = adds_experts(layer.architecture, layer.row_layout.width)
        self._multiplier = layer.residual_multiplier if self._adds_experts else 1.0
        self._sums_dtype = SUMS_DTYPE[layer.device.type]
        if layer.experts and budget.reads_early:
            solving = bool(stats and layer.experts.first_matrix in stats.groups)
            layer.experts.prefetch(budget.first_chunk(ep.ranks.share(layer.architecture.experts), solving))

    def forward(self, hidden: ActivationBuffer) -> None:
        """Turn the layer's inputs into its outputs, in place."""
        adds, outputs = bool(self._layer.experts) and self._adds_experts, None
        if adds:
            inputs, sums = self._expert_buffer("routed", "BF16"), self._expert_buffer("sums", self._sums_dtype)
        elif self._layer.experts:
            inputs, outputs = self._route(hidden)
            self._run_experts(inputs, outputs, self._stats)
        hessians = self._new_hessians(guided=False)
        for span in self._spans:
            with self._capturing(span):
                experts_stub = partial(self._capture_routing, inputs, span, False) if adds else None
                result = self._layer(self._sequences(hidden, span), experts_stub or self._known(outputs, span, []))
            target, rows = (sums, self._global_rows(span)) if adds else (hidden, span.rows)
            target[rows] = self._require_finite(result.flatten(0, 1))
            for name, accumulator in hessians.items():
                accumulator.add(self._captured[name][0].flatten(0, -2))
            self._captured.clear()
        self._solve(hessians)
        if adds:
            self._run_experts(inputs, sums, self._stats)
            for span in self._spans:
                hidden[span.rows] = self._require_finite(sums[self._global_rows(span)])

    def _probed(self, grad_weights: Tensor, generator: torch.Generator) -> Tensor:
        return router_probe(grad_weights, generator)

    def backward(self, hidden: ActivationBuffer, grad: ActivationBuffer, generator: torch.Generator) -> None:
        """Turn the gradient of the layer's outputs into that of its inputs, in place."""
        outputs, grad_experts = None, []
        if self._layer.experts:
            inputs, sums = self._route(hidden)
            if not self._adds_experts:
                outputs = self._expert_outputs(inputs, sums)
            grad_weights = self._run_experts(inputs, sums, self._stats, self._grad_outputs(hidden, grad, outputs))
            self._ep.ranks.all_reduce(grad_weights)
            grad_experts = [sums, self._probed(grad_weights, generator) * self._multiplier]
            del inputs

        hessians = self._new_hessians(guided=True)
        members = [module for group in self._groups.values() for module in group]
        for span in self._spans:
            ends: list[Tensor] = []
            sequences = self._sequences(hidden, span).detach().requires_grad_()
            with torch.enable_grad(), self._capturing(span):
                ends.append(self._layer(sequences, self._known(outputs, span, ends)))
            known = [*(x[self._global_rows(span)] for x in grad_experts), grad[span.rows]]
            grad_ends = [x.view_as(y).to(y.dtype) for x, y in zip(known, ends, strict=True) if y.requires_grad]
            ends = [end for end in ends if end.requires_grad]
            wanted = [sequences, *(self._captured[name][1] for name in members)]
            grad_hidden, *found = torch.autograd.grad(ends, wanted, grad_ends, materialize_grads=True)
            grad_by_module = dict(zip(members, found, strict=True))
            for name, group in self._groups.items():
                grads = torch.cat([grad_by_module[module].flatten(0, -2) for module in group], 1)
                self._gather(name, hessians[name], span, self._captured[name][0].flatten(0, -2), grads)
            # Only now, since in BF16 the gradient of an MLP's down_proj is these very rows.
            grad[span.rows] = self._require_finite(grad_hidden.flatten(0, 1))
            self._captured.clear()
        self._solve(hessians)

    def _gather(self, name: str, hessians: LinearStatistics, span: Span, inputs: Tensor, grads: Tensor) -> None:
        hessians.add(inputs, grads)

    def _routed_experts(self, routed: RoutedTokens, stats: LayerStatistics | None) -> RoutedExperts:
        return RoutedExperts(self._layer, routed, self._ep, self._budget, stats)

    def _sequences(self, hidden: ActivationBuffer, span: Span) -> Tensor:
        rows = hidden[span.rows]
        return rows.to(self._layer.dtype).view(-1, span.length, rows.shape[1])

    def _route(self, hidden: ActivationBuffer) -> tuple[ActivationBuffer, ActivationBuffer]:
        """Run the layer up to its router. It gives the experts' inputs, and zeros for them to add to."""
        inputs, sums = self._expert_buffer("routed", "BF16"), self._expert_buffer("sums", self._sums_dtype)
        for span in self._spans:
            with suppress(_RouterDone):
                self._layer(self._sequences(hidden, span), partial(self._capture_routing, inputs, span, True))
            sums[self._global_rows(span)] = torch.zeros_like(inputs[self._global_rows(span)])
        return inputs, sums

    def _expert_outputs(self, inputs: ActivationBuffer, sums: ActivationBuffer) -> ActivationBuffer:
        """Run the experts forward, without solving them. `sums` holds zeros before and after."""
        self._run_experts(inputs, sums, None)
        outputs = self._expert_buffer("outputs", "BF16")
        for rows in map(self._global_rows, self._spans):
            outputs[rows] = sums[rows]
            sums[rows] = torch.zeros_like(outputs[rows])
        return outputs

    def _grad_outputs(
        self, hidden: ActivationBuffer, grad: ActivationBuffer, outputs: ActivationBuffer | None
    ) -> ActivationBuffer:
        """The gradient of the experts' outputs. Where the layer just adds them, they are None and it is `grad`."""
        if outputs is None and self._ep.ranks.size == 1:
            return grad
        grad_outputs = self._expert_buffer("grad_outputs", "BF16")
        for span in self._spans:
            rows, found = self._global_rows(span), grad[span.rows]
            if outputs is not None:
                given = outputs[rows].to(self._layer.dtype).detach().requires_grad_()
                with torch.enable_grad():
                    result = self._layer(self._sequences(hidden, span), lambda *_, given=given: given.clone())
                (found,) = torch.autograd.grad(result, given, found.view_as(result).to(result.dtype))
            grad_outputs[rows] = found
        return grad_outputs

    def _known(self, outputs: ActivationBuffer | None, span: Span, ends: list[Tensor]) -> ExpertsFunction:
        """A stand-in that returns the experts' outputs or zeros, and adds their inputs and weights to `ends`."""

        def experts_stub(states: Tensor, _: Tensor, weights: Tensor) -> Tensor:
            ends.extend([states, weights])
            if outputs is None:
                return torch.zeros_like(states)
            return outputs[self._global_rows(span)].to(states.dtype, copy=True)

        return experts_stub

    def _capture_routing(
        self, inputs: ActivationBuffer, span: Span, stop: bool, states: Tensor, routes: Tensor, weights: Tensor
    ) -> Tensor:
        inputs[self._global_rows(span)] = states
        self._routing.append((routes, weights.float() * self._multiplier))
        if self._stats and self._layer.experts and span.real:
            self._stats.update_amax(f"{self._layer.experts.name}.{self._layer.experts.first}", states)
        if stop:
            raise _RouterDone
        return torch.zeros_like(states)

    def _expert_buffer(self, name: str, dtype: str) -> ActivationBuffer:
        return self._work.scratch(name, dtype, (len(self._ep.tokens.whole), self._layer.architecture.expert_inputs))

    def _run_experts(
        self,
        inputs: ActivationBuffer,
        sums: ActivationBuffer,
        stats: LayerStatistics | None,
        grad: ActivationBuffer | None = None,
    ) -> Tensor:
        """Call `RoutedExperts.run` on every rank, and sum all ranks' experts into this rank's rows of `sums`."""
        self._budget.trim_cache(self._layer.device)
        routes, weights = (self._ep.all_gather(torch.cat(parts)) for parts in zip(*self._routing, strict=True))
        self._ep.all_gather_rows(inputs)
        if grad is not None:
            self._ep.all_gather_rows(grad)
        self._ep.zero_other_ranks(sums)
        grad_weights = self._routed_experts(RoutedTokens(inputs, routes, weights), stats).run(sums, grad)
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
                stack.enter_context(watching_cache(self._layer.attentions, observe))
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
            self._deliver(name, weight, accumulator.solve(weight, self._stats.schemes[name], self._stats.fallbacks))

    def _deliver(self, name: str, weight: Tensor, solved: Quantized) -> None:
        assert self._stats
        self._stats.deliver([name], solved)

    def _require_finite(self, values: Tensor) -> Tensor:
        if not values.sum(dtype=torch.float32).isfinite():
            raise InputError(
                f"The calibration data gives NaN or infinity in layer {self._layer.index}. The weights there "
                "overflow: check the source with 'mlaquant validate SOURCE --reference SOURCE'."
            )
        return values
