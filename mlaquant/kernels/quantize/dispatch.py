"""Choosing the kernel for a tensor's device."""

from collections import Counter
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor

from mlaquant.formats.fp8 import FP8
from mlaquant.formats.integer import Integer
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import Scheme
from mlaquant.kernels.quantize.gptq_block_reference import Tiles
from mlaquant.utils.progress import log

PACK_FALLBACK = "matrices packed in plain PyTorch, because the Triton kernel did not run"
GPTQ_FALLBACK = "tiles solved in plain PyTorch, because the Triton kernel did not run"
LDL_FALLBACK = "blocks factored in plain PyTorch, because the Triton kernel did not run"
_without_triton: set[tuple[str, torch.device]] = set()


def pack(
    weight: Tensor, scheme: Scheme, global_scales: Tensor, importance: Tensor | None, fallbacks: Counter[str]
) -> Quantized:
    """As `pack_reference.pack`."""
    arguments = weight, scheme, global_scales, importance
    variant = _variant(weight, scheme) if scheme.packs_codes else "reference"  # FP8 is little more than a cast
    return cast(Quantized, _run("pack", variant, arguments, weight, fallbacks, PACK_FALLBACK))


def gptq_block(tiles: Tiles, scheme: Scheme, fallbacks: Counter[str]) -> tuple[Tensor, Tensor]:
    """As `gptq_block_reference.gptq_block`."""
    variant = _variant(tiles.targets, scheme)
    codes, scales = _run("gptq_block", variant, (tiles, scheme), tiles.targets, fallbacks, GPTQ_FALLBACK)
    return codes, scales


def ldl_block(blocks: Tensor, fallbacks: Counter[str]) -> tuple[Tensor, Tensor, Tensor]:
    """As `ldl_block_reference.ldl_block`."""
    variant = "reference" if blocks.is_cpu else "gpu"
    factors, inverses, pivots = _run("ldl_block", variant, (blocks,), blocks, fallbacks, LDL_FALLBACK)
    return factors, inverses, pivots


def _variant(batch: Tensor, scheme: Scheme) -> str:
    """A format that the Numba and Triton kernels do not know runs on the reference kernels."""
    if scheme.format not in (NVFP4, FP8) and not isinstance(scheme.format, Integer):
        return "reference"
    return "cpu" if batch.is_cpu else "gpu"


def _run(
    kernel: str, variant: str, arguments: tuple[object, ...], batch: Tensor, fallbacks: Counter[str], label: str
) -> Any:
    """Numba and Triton are slow to import, so only the one in use is."""

    def call(variant: str) -> Any:
        return getattr(import_module(f"mlaquant.kernels.quantize.{kernel}_{variant}"), kernel)(*arguments)

    if variant != "gpu":
        return call(variant)
    if (kernel, batch.device) not in _without_triton:
        try:
            return call("gpu")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no Triton, no C compiler, or a GPU that it does not know
            _without_triton.add((kernel, batch.device))
            log.warning("The Triton kernel did not run on %s, so PyTorch takes over: %s", batch.device, error)
    fallbacks[label] += len(batch)
    return call("reference")
