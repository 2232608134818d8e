"""INT4: values -8 to 7, stored plus 8, and a scale for each group of inputs."""

import torch
from torch import Tensor

from mlaquant.formats.packing import grouped, look_up_nibbles

HALF_RANGE = 7.5
"""Round to nearest takes a group's largest magnitude over this as its scale."""
MIN_SCALE = 2.0**-100
VALUES = tuple(map(float, range(-8, 8)))


def encode(scaled: Tensor) -> Tensor:
    """The nearest code to each value. Ties go to the even value, and larger values saturate."""
    return (scaled.round().clamp(-8, 7) + 8).to(torch.uint8)


def decode(codes: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Tensor:
    """float32 [N, K] from uint8 codes. Zero points are int32 [ceil(N/8), groups], packed along N."""
    weight = look_up_nibbles(codes, VALUES)
    groups = grouped(weight, scales.shape[1])
    if zero_points is not None:
        along_rows = zero_points.T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        groups -= look_up_nibbles(along_rows, VALUES).T[: len(weight), :, None]
    groups *= scales.float()[..., None]
    return weight
