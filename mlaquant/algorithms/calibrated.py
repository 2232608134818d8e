"""The calibrated methods: which statistics `gptq` and `guided` gather, and the Hessians that they make of them.

An error E in a matrix costs about tr(G E H Eᵀ) of KL, where H comes from its inputs and G from the gradients at
its outputs. `gptq` has no gradients, and takes G = I. docs/benchmarks.md has what each choice gains.
"""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from mlaquant.algorithms.hessian import Hessian, HessianAccumulator, HessianEstimate, norms
from mlaquant.algorithms.solver import solve
from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import Scheme
from mlaquant.utils.devices import summing_dtype, tensor_cores
from mlaquant.utils.distributed import Ranks

ROUTER_PROBE = 3.0


def own_text_damping(tokens_per_channel: float) -> float:
    """What is added for the inputs of experts. They specialize, and a little of a model's own text misses much of
    what real text brings them.
    """
    return 0.3 * min(1, 8 / tokens_per_channel)


def logit_probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A random gradient whose covariance is the Hessian of the KL. A sampled label's has it too, but heavy tails."""
    probabilities = logits.float().softmax(-1)
    spread = _signs(probabilities, generator).mul_(probabilities.sqrt())
    return spread.addcmul_(probabilities, spread.sum(-1, keepdim=True), value=-1)


def router_probe(gradient: Tensor, generator: torch.Generator) -> Tensor:
    """Amplify the gradient of the routing weights, to stand for the changes of expert that no gradient sees."""
    return gradient * (1 + ROUTER_PROBE * _signs(gradient, generator))


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(like).bernoulli_(generator=generator).mul_(2).sub_(1)


def _token_weights(gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of each token's input and of its gradient.

    Both then count by the root of the gradient's length, not by its square, so that a few tokens do not rule.
    """
    sizes = norms(gradients)
    return sizes.sqrt(), sizes.clamp_min(1e-20).pow(-1.5)


class LinearStatistics:
    """Gathers the Hessians of one fused group outside the routed experts."""

    def __init__(self, rows: int, columns: int, guided: bool, device: torch.device, combined: bool = True) -> None:
        """`combined` says that each rank adds its own tokens."""
        dtype = summing_dtype(device.type) if combined else torch.float32
        self._inputs = HessianAccumulator(1, columns, device, dtype)
        self._outputs = HessianAccumulator(1, rows, device, dtype) if guided else None

    def add(self, inputs: Tensor, gradients: Tensor | None = None) -> None:
        weights = None
        if self._outputs and gradients is not None:
            weights, own = _token_weights(gradients)
            self._outputs.add(0, gradients, own)
        self._inputs.add(0, inputs, weights)

    def combine(self, ranks: Ranks) -> None:
        for accumulator in filter(None, (self._inputs, self._outputs)):
            accumulator.combine(ranks)

    def finish(self) -> "Pooled":
        return Pooled(self._inputs.finish(), self._outputs.finish() if self._outputs else None)

    def solve(self, weight: Tensor, scheme: Scheme, fallbacks: Counter[str]) -> Quantized:
        inputs, outputs = self.finish()
        return solve(weight, inputs.damped(), outputs.damped() if outputs else None, scheme, fallbacks)


class Pooled(NamedTuple):
    """The estimates at a matrix's two ends, or at those of all of a layer's experts."""

    inputs: HessianEstimate
    outputs: HessianEstimate | None


class ExpertGradients(NamedTuple):
    """The gradients for the tokens of one expert."""

    outputs: Tensor
    """At down_proj's outputs, routing weight included."""
    gate_up: Tensor
    activation_grads: Tensor
    """The derivative of the activation, by each output of gate_proj and up_proj."""


class ExpertStatistics:
    """Gathers the Hessians of a chunk of routed experts."""

    def __init__(self, count: int, hidden: int, width: int, guided: bool, device: torch.device, rows: int = 0) -> None:
        """`rows` are those of the first matrix, if not twice the width: an expert may have no gate."""
        self._inputs, self._inner = HessianAccumulator(count, hidden, device), HessianAccumulator(count, width, device)
        self._output_sides = (
            (HessianAccumulator(count, rows or 2 * width, device), HessianAccumulator(count, hidden, device))
            if guided
            else None
        )

    def add(self, expert: int, inputs: Tensor, inner: Tensor, routing: Tensor, grads: ExpertGradients | None) -> None:
        """`inner` is down_proj's input, and `routing` [tokens, 1] the router's weights."""
        first = second = routing.abs()
        if self._output_sides and grads:
            (first, _), (second, own) = _token_weights(grads.gate_up), _token_weights(grads.outputs)
            self._output_sides[0].add(expert, grads.activation_grads, second)
            self._output_sides[1].add(expert, grads.outputs, own)
        self._inputs.add(expert, inputs, first)
        self._inner.add(expert, inner, second)

    def solve(
        self, gate_up: Tensor, down: Tensor, pooled: Pooled, scheme: Scheme, fallbacks: Counter[str], damping: float = 0
    ) -> tuple[Quantized, Quantized]:
        """`damping` is added on the side of the inputs."""
        outputs = middle = None
        if self._output_sides and pooled.outputs:
            outputs = self._output_sides[1].finish().blend(pooled.outputs).damped()
            middle = _gate_up_hessian(down.float(), outputs, self._output_sides[0].finish())
        second = solve(down, self._inner.finish().damped(damping), outputs, scheme, fallbacks)
        del outputs
        inputs = self._inputs.finish().blend(pooled.inputs).damped(damping)
        return solve(gate_up, inputs, middle, scheme, fallbacks), second


def _gate_up_hessian(down: Tensor, outputs: Hessian, activation_grads: HessianEstimate) -> Hessian:
    """G of gate and up, from down_proj's G and the activation's derivatives. It is far less noisy than their own."""
    count, _, width = down.shape
    down = down / down.abs().amax((1, 2), keepdim=True).clamp_min(1e-30)
    with tensor_cores(down.device):
        inner = down.mT @ torch.addcmul(outputs.matrix @ down, outputs.damping.view(-1, 1, 1), down)
    parts = activation_grads.matrix.shape[1] // width
    activation_grads.matrix.view(count, parts, width, parts, width).mul_(inner[:, None, :, None])
    return HessianEstimate(activation_grads.matrix, activation_grads.noise).damped()
