"""The packing kernel in plain PyTorch: the definition of what the fast ones compute, and their fallback."""

import torch
from torch import Tensor

from mlaquant.formats.base import TINY
from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import Scheme


def pack(weight: Tensor, scheme: Scheme, global_scales: Tensor, importance: Tensor | None) -> Quantized:
    """Round [B, N, K] to nearest or, given an importance [K] for each input, search the scales."""
    groups: Tensor = weight.float().unflatten(2, (-1, scheme.group_size))
    global_scale = global_scales.to(weight.device).view(-1, 1, 1, 1)
    amax = groups.abs().amax(-1, keepdim=True)
    scales, *candidates = candidate_scales(amax, scheme, global_scale, scheme.format.search_candidates)

    def scaled(scales: Tensor) -> Tensor:
        return groups / (scales.float() * global_scale)

    if importance is not None and candidates:
        unit = amax.clamp_min(TINY)  # costs are relative to it, so that no square overflows
        squares = (groups / unit).square()
        emphasis = 1 + scheme.format.emphasis * squares / squares.mean(-1, keepdim=True).clamp_min(TINY)
        weights = importance.view(-1, scheme.group_size) * emphasis

        def cost(scales: Tensor) -> Tensor:
            error = _rounding_error(scaled(scales), scheme) * (scales.float() * global_scale / unit)
            return (weights * error.square()).sum(-1, keepdim=True)

        lowest = cost(scales)
        for candidate in candidates:
            better = (candidate_cost := cost(candidate)) < lowest
            lowest = torch.where(better, candidate_cost, lowest)
            scales = torch.where(better, candidate, scales)

    codes = scheme.format.encode(scaled(scales))
    return scheme.format.packed(codes.flatten(2), scales.squeeze(-1), global_scales)


def candidate_scales(amax: Tensor, scheme: Scheme, global_scale: Tensor, choices: tuple[float, ...]) -> list[Tensor]:
    """float32 scales that the stored type holds exactly. An all-zero group's scale is 1."""
    ideal = torch.where(amax == 0, 1.0, amax / (global_scale * scheme.format.largest))
    return scheme.format.candidate_scales(ideal, choices)


def _rounding_error(scaled: Tensor, scheme: Scheme) -> Tensor:
    return scaled.new_tensor(scheme.format.values)[scheme.format.encode(scaled).int()] - scaled
