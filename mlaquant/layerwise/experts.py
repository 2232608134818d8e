"""Routed experts that stay on disk, and come into memory as they are needed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mlaquant.layerwise.attention import Watcher
from mlaquant.layerwise.loader import Loader
from mlaquant.models.derived.meta_model import WEIGHS_INPUTS

ExpertsFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the hidden states [tokens, hidden], and the router's choices and weights [tokens, top k], to the output."""
Product = Callable[[Tensor], Tensor]


class Experts(nn.Module):
    """All of transformers' experts module but its two stacks: its activation, its biases and its norm.

    Here the outputs of gate_proj come before those of up_proj, however that module has them.
    """

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._gated, self._weighs_inputs = hasattr(module, "gate_up_proj"), type(module).__name__ == WEIGHS_INPUTS
        self.projections = ("gate_proj", "up_proj") if self._gated else ("up_proj",), ("down_proj",)
        self.first = "gate_up_proj" if self._gated else "up_proj"
        """What the engines call the first of the two matrices."""
        self._interleaved, self._biased = (
            not getattr(module, "is_concatenated", True),
            getattr(module, "has_bias", False),
        )
        self._norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
        self._activation = getattr(module, "_apply_gate", None) if self._gated else module.act_fn.forward
        self.is_plain = not (self._biased or self._norm or self._weighs_inputs)
        """Whether an expert is just its two products and the activation, with the router's weight on its output."""
        for name in (self.first, "down_proj"):
            del module._parameters[name]
        self._parameters, self._buffers, self._modules = module._parameters, module._buffers, module._modules

    def gate(self, raw: Tensor) -> Tensor:
        """The activation. It acts entry by entry."""
        if self._activation is None:
            gate, up = raw.chunk(2, -1)
            return self.get_submodule("act_fn")(gate) * up  # type: ignore[no-any-return]
        if self._interleaved:
            raw = raw.unflatten(-1, (2, -1)).mT.flatten(-2)
        inner: Tensor = self._activation(raw)
        return inner

    def run(self, expert: int, inputs: Tensor, routing: Tensor, first: Product, second: Product) -> Tensor:
        """One expert's output, weighed by `routing` [tokens, 1], given the products with its two matrices."""
        raw = first(inputs * routing.to(inputs.dtype) if self._weighs_inputs else inputs)
        if self._biased:
            bias = self.get_parameter(f"{self.first}_bias")[expert]
            raw = raw + (bias.view(-1, 2).T.flatten() if self._interleaved else bias)
        outputs = second(self.gate(raw))
        if self._biased:
            outputs = outputs + self.get_parameter("down_proj_bias")[expert]
        if self._norm:
            outputs = self._norm(outputs, torch.full((len(outputs),), expert, device=outputs.device))
        return outputs if self._weighs_inputs else outputs * routing


class StreamedExperts(Experts):
    """Replaces transformers' experts module."""

    def __init__(self, module: Any, loader: Loader, name: str, quantize_inputs: Watcher) -> None:
        super().__init__(module)
        self._loader, self._quantize_inputs, self.name = loader, quantize_inputs, name
        self.first_matrix = f"{name}.0.{self.projections[0][0]}"
        self.override: ExpertsFunction | None = None
        self.routes: Tensor | None = None
        """[tokens, top k]: the experts that the router chose in the last call."""
        self._reading: tuple[Sequence[int], Future[tuple[Tensor, Tensor]]] | None = None

    def prefetch(self, experts: Sequence[int] = ()) -> None:
        """Start to read what `stacks` will soon be asked for, and drop any earlier such reading."""
        if self._reading:
            wait([self._reading[1]])
        self._reading = None
        if experts:
            reader = ThreadPoolExecutor(1)
            self._reading = experts, reader.submit(self._read, experts)
            reader.shutdown(wait=False)

    def stacks(self, experts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The gate/up and the down matrices of some experts."""
        reading = self._reading[1] if self._reading and self._reading[0] == experts else None
        self.prefetch()
        return reading.result() if reading else self._read(experts)

    def _read(self, experts: Sequence[int]) -> tuple[Tensor, Tensor]:
        groups = ([[f"{self.name}.{expert}.{x}" for x in names] for expert in experts] for names in self.projections)
        gate_up, down = map(self._loader.stack, groups)
        return gate_up, down

    def forward(self, hidden: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
        if self.override:
            return self.override(hidden, routes, weights)
        self.routes, output = routes, torch.zeros_like(hidden)
        slots = routes.flatten().argsort(stable=True).split(routes.flatten().bincount().tolist())
        for expert, taken in enumerate(slots):
            if len(taken):
                tokens = taken // routes.shape[1]
                places = zip((self.first, "down_proj"), self.projections, strict=True)
                first, second = (partial(self._product, expert, place, names) for place, names in places)
                weighted = self.run(expert, hidden[tokens], weights.flatten()[taken, None], first, second)
                output.index_add_(0, tokens, weighted.to(output.dtype))  # some routers' weights are float32
        return output

    def _product(self, expert: int, place: str, projections: Sequence[str], inputs: Tensor) -> Tensor:
        weight = torch.cat([self._loader.read(f"{self.name}.{expert}.{x}.weight") for x in projections])
        return linear(self._quantize_inputs(f"{self.name}.{place}", inputs), weight)
