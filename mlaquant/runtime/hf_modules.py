"""Replacements for transformers' linears and experts that keep their weights packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mlaquant.kernels.decode.operands import Matrix, Routes
from mlaquant.kernels.decode.reference import ReferenceKernels, swiglu
from mlaquant.layerwise.experts import Experts as ExpertsModule
from mlaquant.layerwise.patches import Call
from mlaquant.runtime import graphs
from mlaquant.runtime.experts import ExpertPlacement, Experts
from mlaquant.runtime.weights import Weights

CurrentKernels = Callable[[], ReferenceKernels]
_PROBE = torch.linspace(-7, 7, 64).repeat(2) ** 3
_FEWEST_ROWS = 16
"""An unquantized matrix of fewer rows is not worth a kernel, and stays transformers'."""


def linear(weights: Weights, name: str, module: nn.Linear, kernels: CurrentKernels) -> nn.Module:
    """Replace a linear. Inputs and outputs stay in float32."""
    rows, columns = module.weight.shape
    if groups := getattr(module, "n_groups", None):
        return _grouped(weights, name, (groups, rows // groups, columns), kernels)
    if type(module) is not nn.Linear or (rows < _FEWEST_ROWS and weights.kind(name) == ("plain",)):
        return module
    return Call(product(weights.linear("", {name: rows}, columns), kernels), module)


def product(matrix: Matrix, kernels: CurrentKernels) -> Callable[[Tensor], Tensor]:
    def multiply(inputs: Tensor) -> Tensor:
        return kernels().linear(inputs.flatten(0, -2).contiguous(), matrix, fp32=True).view(*inputs.shape[:-1], -1)

    return multiply


def _grouped(weights: Weights, name: str, shape: tuple[int, int, int], kernels: CurrentKernels) -> nn.Module:
    """Replace DeepSeek V4's `wo_a`, which has a block for each group of heads. It is dequantized once."""
    groups, rows, columns = shape
    matrix = Matrix("plain", weights.values(f"{name}.weight", groups * rows, columns).to(weights.dtype).view(shape))

    def multiply(inputs: Tensor) -> Tensor:
        flat = weights.activation_quantizer(name, inputs).reshape(-1, groups, columns).to(weights.dtype).contiguous()
        return kernels().linear_by_head(flat, matrix).float().view(*inputs.shape[:-1], rows)

    return Call(multiply)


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
        self._packed, self._kernels = Experts(weights, layer, placement, None, limit, None if fused else self), kernels
        family = weights.checkpoint.architecture.family
        self._repeats = family.routes_by_token or family.derived

    def forward(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if self._repeats:  # a table, or a zero expert, may name an expert twice, which the kernels do not take
            same = topk_ids[:, :, None] == topk_ids[:, None]
            topk_ids = topk_ids.masked_fill(same.tril(-1).any(2), -1)
            topk_weights = (same * topk_weights[:, None]).sum(2)
        routes, inputs = Routes(topk_ids.int().contiguous(), topk_weights.float().contiguous()), hidden.contiguous()
        sums, positions = torch.zeros_like(inputs), torch.arange(len(inputs), device=inputs.device)
        graphs.run_eagerly(self._packed.add(sums, inputs, None, routes, positions, self._kernels()))
        return sums
