"""Replacements for transformers' linears and experts that keep their weights packed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mlaquant.kernels.decode.operands import Matrix
from mlaquant.kernels.decode.reference import ReferenceKernels, swiglu
from mlaquant.layerwise.experts import Experts as ExpertsModule
from mlaquant.layerwise.patches import Call
from mlaquant.runtime import graphs
from mlaquant.runtime.experts import ExpertPlacement, Experts, without_repeats
from mlaquant.runtime.weights import Weights

CurrentKernels = Callable[[], ReferenceKernels]
_PROBE = torch.linspace(-7, 7, 64).repeat(2) ** 3
_FEWEST_ROWS = 16
"""An unquantized matrix of fewer rows is not worth a kernel, and stays transformers'."""


def linear(weights: Weights, name: str, module: nn.Linear, kernels: CurrentKernels) -> nn.Module:
    """Replace a linear. Inputs and outputs stay in float32."""
    rows, columns = module.weight.shape
    if type(module) is not nn.Linear or (rows < _FEWEST_ROWS and weights.kind(name) == ("plain",)):
        return module
    return Call(product(weights.linear("", {name: rows}, columns), kernels), module)


def product(matrix: Matrix, kernels: CurrentKernels) -> Callable[[Tensor], Tensor]:
    def multiply(inputs: Tensor) -> Tensor:
        return kernels().linear(inputs.flatten(0, -2).contiguous(), matrix, fp32=True).view(*inputs.shape[:-1], -1)

    return multiply


class PackedExperts(ExpertsModule):
    """Replaces transformers' experts module. Its router stays transformers'."""

    def __init__(
        self, weights: Weights, layer: str, module: Any, placement: ExpertPlacement, kernels: CurrentKernels
    ) -> None:
        super().__init__(module)
        limit, probe = getattr(module, "limit", None) or getattr(module, "swiglu_limit", None), _PROBE[None]
        fused = (
            self.is_plain and len(self.projections[0]) == 2 and torch.allclose(self.gate(probe), swiglu(probe, limit))
        )
        activation = None if limit is None else partial(swiglu, limit=limit)
        self._packed = Experts(weights, layer, placement, None, activation, None if fused else self)
        self._kernels = kernels

    def forward(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        routes, inputs = without_repeats(topk_ids, topk_weights), hidden.contiguous()
        sums, positions = torch.zeros_like(inputs), torch.arange(len(inputs), device=inputs.device)
        graphs.run_eagerly(self._packed.add(sums, inputs, None, routes, positions, self._kernels()))
        return sums
