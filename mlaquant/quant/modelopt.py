"""Quantization by nvidia-modelopt itself."""

import warnings

import torch
from torch import Tensor

from mlaquant.errors import InputError
from mlaquant.formats import int4, nvfp4
from mlaquant.formats.packing import Quantized
from mlaquant.scheme import Scheme


def require_modelopt() -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # about plugins that play no part here
            import modelopt.torch.quantization.qtensor  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"--method modelopt needs nvidia-modelopt ({error}). Install it, or choose another --method."
        ) from error


def quantize_with_modelopt(weight: Tensor, scheme: Scheme, global_scale: float) -> Quantized:
    from modelopt.torch.quantization.qtensor import INT4QTensor, NVFP4QTensor

    if scheme.is_nvfp4:
        shared = torch.tensor(global_scale, device=weight.device)
        scales, _ = NVFP4QTensor.get_weights_scaling_factor(weight, scheme.group_size, shared)
        # modelopt goes down to 2^-9, which Marlin cannot hold.
        scales = scales.float().clamp_min(nvfp4.MIN_SCALE).to(torch.float8_e4m3fn)
        packed, *_ = NVFP4QTensor.quantize(weight, scheme.group_size, scales, shared)
        return Quantized(packed._quantized_data, scales, global_scale)

    packed, reciprocals = INT4QTensor.quantize(weight.float(), scheme.group_size)
    pairs = packed._quantized_data.view(len(reciprocals), -1)
    usable = reciprocals < 1 / int4.MIN_SCALE  # it divides by zero on an all-zero group
    codes = torch.where(usable, pairs << 4 | pairs >> 4, 0x88)  # it puts even columns in the high nibble
    scales = torch.where(usable, 1 / reciprocals, 1.0).bfloat16()
    return Quantized(codes.view(len(weight), -1), scales.view(len(weight), -1), 1.0)
