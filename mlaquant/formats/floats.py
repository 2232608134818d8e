"""Magnitudes of BF16, FP16 and FP32 tensors."""

import math

import numpy as np
import torch
from torch import Tensor


def largest_magnitude(values: Tensor) -> float:
    """max(|x|), which is NaN or infinite if any value is."""
    if not values.numel():
        return 0.0
    if not values.is_cpu:
        return float(torch.linalg.vector_norm(values, math.inf))
    # Floats of one sign sort as their bits do, with NaN on top. Signed, the largest bits are the largest
    # positive value; unsigned, the most negative one. NumPy does this at memory speed, on one thread.
    bits = values.view(torch.int16 if values.itemsize == 2 else torch.int32).numpy()
    unsigned, mask = bits.view(f"u{values.itemsize}"), np.iinfo(bits.dtype).max
    largest = max(int(bits.max()), int(unsigned.max()) & mask)
    return float(torch.from_numpy(np.array(largest, bits.dtype)).view(values.dtype))


def all_finite(values: Tensor) -> bool:
    return math.isfinite(largest_magnitude(values))
