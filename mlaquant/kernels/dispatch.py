"""Choosing the kernel for a tensor's device."""

from collections import Counter

import torch
from torch import Tensor

from mlaquant.formats.packing import Quantized
from mlaquant.kernels import twin
from mlaquant.progress import log
from mlaquant.scheme import Scheme

TWIN_FALLBACK = "matrices packed in plain PyTorch, because the Triton kernel did not run"
_without_triton: set[torch.device] = set()


def pack(
    weight: Tensor, scheme: Scheme, global_scales: Tensor, importance: Tensor | None, fallbacks: Counter[str]
) -> Quantized:
    """As `twin.pack`. Numba and Triton are slow to import, so only the one in use is."""
    if weight.is_cpu:
        from mlaquant.kernels import cpu

        return cpu.pack(weight, scheme, global_scales, importance)
    if weight.device not in _without_triton:
        try:
            from mlaquant.kernels import gpu

            return gpu.pack(weight, scheme, global_scales, importance)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no Triton, no C compiler, or a card that it does not know
            _without_triton.add(weight.device)
            log.warning("The Triton kernel did not run on %s, so PyTorch takes over: %s", weight.device, error)
    fallbacks[TWIN_FALLBACK] += len(weight)
    return twin.pack(weight, scheme, global_scales, importance)
