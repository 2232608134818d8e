"""Programmatic dependent launch (PDL): each kernel starts up while the one before it still runs."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def has_pdl(device: torch.device) -> bool:
    """Whether the device has PDL, as NVIDIA's GPUs do from Hopper on."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 9


@cache
def shared_memory(device: torch.device) -> int:
    """The shared memory of a multiprocessor, in KiB. Triton's interpreter counts as an H100."""
    if device.type != "cuda":
        return 228
    return int(torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor) >> 10


def launch(kernel: Any, grid: tuple[int, ...], result: Tensor, *arguments: Any, **options: Any) -> None:
    """Launch a kernel. Each takes its result first and a constant `pdl`, and calls `pdl_wait`."""
    if result.numel():
        pdl = has_pdl(result.device)
        with torch.cuda.device_of(result):
            kernel[grid](result, *arguments, pdl=pdl, **options, **{"launch_pdl": True} if pdl else {})


@triton.jit
def pdl_wait(pdl: tl.constexpr, eager: tl.constexpr = False) -> None:
    """Wait for the kernels before. Until then, a program may only read, and only what none of them may still write.

    The next kernel starts once all programs of this one have stopped waiting, so that all earlier ones have ended.
    With `eager` it starts at once. That pays for small kernels; a large one would crowd into the few free places.
    """
    if pdl:
        if eager:
            gdc_launch_dependents()
        gdc_wait()
        if not eager:
            gdc_launch_dependents()


@triton.jit
def pdl_launch_dependents(pdl: tl.constexpr) -> None:
    """Let the next kernel start now. The compiler may put off an eager `pdl_wait` until the loads before it arrive."""
    if pdl:
        gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor, pdl: tl.constexpr) -> None:
    """Have `count` entries brought into the L2 cache. It is only a hint, so it may come before `pdl_wait`."""
    if pdl:
        size = tl.cast(count * (start.dtype.element_ty.primitive_bitwidth // 8), tl.int32)
        tl.inline_asm_elementwise(
            "{.reg .pred first; mov.u32 $0, %tid.x; setp.lt.s32 first, $0, $3;"
            "@first cp.async.bulk.prefetch.L2.global [$1], $2;}",
            "=&r,l,r,r",
            [start.to(tl.int64) & -16, size & -16, (size >= 16).to(tl.int32)],
            tl.int32,
            False,
            1,
        )
