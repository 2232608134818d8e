"""The statistics that the teacher-forced comparison and decoding share."""

import math

import torch
from torch import Tensor


def kl_divergence(reference: Tensor, logprobs: Tensor) -> Tensor:
    """KL(reference ‖ checkpoint) for each token, from log-probabilities. It is in float64, on the CPU."""
    return (reference.exp() * (reference - logprobs)).sum(-1).double().cpu()


def standard_error(values: Tensor) -> float | None:
    """The standard error of the mean, or None for a single value."""
    return float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else None


def interval_radius(values: Tensor) -> float | None:
    """Half of the mean's 95% confidence interval, by Student's t, or None for a single value."""
    if (error := standard_error(values)) is None:
        return None
    # With t = sqrt(freedom) tan(angle), the density is in proportion to cos(angle) ** (freedom - 1).
    freedom, angles = len(values) - 1, torch.linspace(0, math.pi / 2, 2**17, dtype=torch.float64)
    mass = angles.cos().pow(freedom - 1).cumsum(0)
    return error * math.sqrt(freedom) * math.tan(angles[torch.searchsorted(mass, 0.95 * mass[-1])])
