"""RMSNorm and activation quantization of a matrix's inputs, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.formats import fp8, nvfp4
from mlaquant.formats.activations import Rule
from mlaquant.kernels.decode import tiles
from mlaquant.kernels.decode.bits import to_e4m3, widen
from mlaquant.kernels.decode.launch import launch, pdl_wait
from mlaquant.kernels.decode.operands import Norm
from mlaquant.kernels.quantize.pack_gpu import nearest

_FP4_LARGEST, _FP8_LARGEST = tl.constexpr(nvfp4.LARGEST), tl.constexpr(fp8.LARGEST)


@triton.jit
def _prepare(
    results: tl.tensor,
    inputs: tl.tensor,
    norm_weight: tl.tensor,
    stride: int,
    eps: float,
    scale: float,
    width: tl.constexpr,
    group: tl.constexpr,
    groups_padded: tl.constexpr,
    group_padded: tl.constexpr,
    rounding: tl.constexpr,
    unit: tl.constexpr,
    padded: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    pdl_wait(pdl)
    member = tl.arange(0, group_padded)[None, :]
    column = tl.arange(0, groups_padded)[:, None] * group + member
    inside = (column < width) & (member < group)
    x = tl.load(inputs + tl.program_id(0) * stride + column, mask=inside, other=0.0).to(tl.float32)
    if norm_weight is not None:
        x *= tl.rsqrt(tl.sum(x * x) / width + eps)
        x *= tl.load(norm_weight + column, mask=inside, other=0.0).to(tl.float32)
    if rounding == "nvfp4":
        steps = widen(to_e4m3(tl.max(tl.abs(x), 1, keep_dims=True) / (_FP4_LARGEST * scale))) * scale
        x = nearest(tl.abs(x) / tl.maximum(steps, 1e-30), "nvfp4", _FP4_LARGEST) * tl.where(x < 0, -steps, steps)
    elif rounding == "fp8":
        x = widen(to_e4m3(x / scale)) * scale
    elif rounding == "dynamic":
        steps = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / _FP8_LARGEST, 1e-30)
        x = widen(to_e4m3(x / steps)) * steps
    place = tiles.shuffled(column, unit, tiles.OWN) if unit > 1 else column
    tl.store(results + tl.program_id(0) * padded + place, x.to(results.dtype.element_ty), mask=inside)


def prepare(inputs: Tensor, norm: Norm | None, rule: Rule | None, dtype: torch.dtype, unit: int = 1) -> Tensor:
    """Normalize and quantize. For `gemm` with `unit` weights in a word, also shuffle and pad with zeros."""
    if not norm and not rule and unit == 1 and inputs.dtype == dtype:
        return inputs
    if rule and rule.format not in ("nvfp4", "fp8"):  # the rarer rules run in PyTorch
        inputs, norm, rule = rule(prepare(inputs, norm, None, torch.float32)), None, None
    width, stretch = inputs.shape[-1], 4 * tiles.OWN.value * unit if unit > 1 else 1
    padded = triton.cdiv(width, stretch) * stretch
    results = (inputs.new_empty if padded == width else inputs.new_zeros)(*inputs.shape[:-1], padded, dtype=dtype)
    rounding, group, rows = "", width, inputs.view(-1, width)
    if rule:
        rounding = "dynamic" if rule.scale is None else rule.format
        group = (
            nvfp4.BLOCK if rule.format == "nvfp4" else rule.group if rule.group and width % rule.group == 0 else width
        )
    launch(
        _prepare,
        (len(rows),),
        results,
        rows,
        norm and norm.weight,
        rows.stride(0),
        norm.eps if norm else 0.0,
        (rule and rule.scale) or 1.0,
        width,
        group,
        *map(triton.next_power_of_2, (width // group, group)),
        rounding,
        unit,
        padded,
        num_warps=4 if width <= 4096 else 16,
    )
    return results
