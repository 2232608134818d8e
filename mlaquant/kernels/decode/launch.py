"""Launching decode kernels so that each starts up while the one before it still runs."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def overlaps(device: torch.device) -> bool:
    """Programmatic dependent launch is on NVIDIA's cards from Hopper on."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 9


@cache
def is_roomy(device: torch.device) -> bool:
    """Whether a program may have well over 100 kB of shared memory, as on data-centre cards."""
    return device.type != "cuda" or torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor > 2**17


def launch(kernel: Any, grid: tuple[int, ...], result: Tensor, *arguments: Any, **options: Any) -> None:
    """Every kernel takes its result first and a constant `overlap`, and calls `take_turn`."""
    if result.numel():
        overlap = overlaps(result.device)
        with torch.cuda.device_of(result):
            kernel[grid](result, *arguments, overlap=overlap, **options, **{"launch_pdl": True} if overlap else {})


@triton.jit
def take_turn(overlap: tl.constexpr) -> None:
    """Wait for the kernels before. Until then, a program may only read, and only what is two kernels old.

    The next kernel starts once all programs of this one have stopped waiting, so no more than two ever overlap.
    """
    if overlap:
        gdc_wait()
        gdc_launch_dependents()
