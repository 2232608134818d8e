"""What rounding a matrix costs in KL, in each format.

An error E costs about half the mean of (gᵀ E x)² over the tokens, where x is a token's input and g the probe's gradient
at its output. The matrix is solved once, and judged so on tokens that the solver did not see. That takes in all that
error feedback gains. The other formats follow from how their plain errors compare on the same weights.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mlaquant.algorithms.data_free import quantize_batch
from mlaquant.algorithms.hessian import norms
from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import Scheme

FP8_ERROR = 7e-4
"""E4M3's mean squared error, relative to the mean square."""
_COMPARED_ROWS = 256
_FEEDBACK_LEAVES = 0.25
"""Of the plain error's cost, for a matrix that no held-out token reached."""
_CLIPPING = 1.6
"""Feedback pushes weights past the ends of a coarse grid, and so gains less there. The share of the cost that it leaves
is raised to the power of 1 less so many times the relative squared error: about 0.94 in 3 bits and 0.78 in 2."""


def exposure(inputs: Tensor, grads: Tensor) -> Tensor:
    """For each token, twice what independent errors of variance 1 in all weights would cost."""
    return (norms(inputs) * norms(grads)).double().square().flatten()


@dataclass
class Tally:
    """The sums for a fused group, or for one matrix of all of a layer's experts."""

    exposure: float = 0
    """Of all tokens."""
    held_exposure: float = 0
    held_cost: float = 0
    """Of the solver's errors, on the held-out tokens of the solved matrices."""
    errors: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Mean squared errors of `search` by label, summed over those matrices."""
    squares: float = 0
    matrices: int = 0

    def add_solved(
        self, weight: Tensor, solved: Quantized, scheme: Scheme, held: Iterable[Sequence[tuple[Tensor, Tensor]]]
    ) -> None:
        """`held` has pieces of inputs and gradients for each matrix of `weight` [B, N, K]."""
        for index, pieces in enumerate(held):
            one = Quantized(*(x[index : index + 1] for x in solved))
            error = scheme.format.dequantize(one, scheme)[0].sub_(weight[index])
            for piece in pieces:
                inputs, grads = (x.to(error.device, torch.float32) for x in piece)
                self.held_cost += (inputs @ error.T * grads).sum(1).double().square().sum().item()
                self.held_exposure += exposure(inputs, grads).sum().item()

    def add_errors(self, weight: Tensor, schemes: Iterable[Scheme]) -> None:
        amax = torch.linalg.vector_norm(weight, torch.inf, (1, 2)).float()
        rows = weight[:, :: max(1, len(weight) * weight.shape[1] // _COMPARED_ROWS)].contiguous()
        for scheme in schemes:
            if scheme.packs_codes and rows.shape[2] % scheme.group_size == 0:
                rounded = scheme.format.dequantize(
                    quantize_batch(rows, amax, None, scheme, "search", Counter()), scheme
                )
                self.errors[scheme.label] += len(rows) * rounded.sub_(rows).square().mean().item()
        self.squares += len(rows) * rows.float().square().mean().item()
        self.matrices += len(rows)

    def merge(self, other: "Tally") -> None:
        for label, error in other.errors.items():
            self.errors[label] += error
        for name in vars(self).keys() - {"errors"}:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def losses(self, solved: Scheme, schemes: Iterable[Scheme], tokens: int) -> dict[str, float]:
        """The KL for each token, by label."""
        scale, plain = self.exposure / (2 * tokens * self.matrices), self.errors[solved.label] / self.matrices
        left = self.held_cost / (self.held_exposure * plain) if self.held_exposure * plain else _FEEDBACK_LEAVES
        losses = {}
        for scheme in schemes:
            if not scheme.packs_codes:  # engines round FP8's inputs too
                losses[scheme.label] = scale * (1 + left) * FP8_ERROR * self.squares
            elif scheme.label in self.errors:
                coarser = (self.errors[scheme.label] - self.errors[solved.label]) / (self.squares or 1)
                losses[scheme.label] = scale * left ** (1 - _CLIPPING * coarser) * self.errors[scheme.label]
        return losses
