"""What the formats share: codes that lie end to end in a row of bytes, and one scale for each run of inputs."""

from __future__ import annotations

from typing import NamedTuple

from mlaquant.utils.lazy import torch


class Quantized(NamedTuple):
    """A batch of B packed matrices, each of N outputs and K inputs."""

    codes: torch.Tensor
    """uint8 [B, N, K * bits / 8]; the first column takes the lowest bits."""
    scales: torch.Tensor
    """[B, N, K/group], in the format's `scale_dtype`."""
    global_scales: torch.Tensor
    """float32 [B], on the host. Each multiplies its matrix's scales; they are 1 in a format that has none."""


def pack_nibbles(nibbles: torch.Tensor) -> torch.Tensor:
    nibbles = nibbles.to(torch.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def look_up_nibbles(codes: torch.Tensor, values: tuple[float, ...]) -> torch.Tensor:
    """float32 [N, K] from uint8 [N, K/2] and the value of each of the 16 nibbles."""
    table = torch.tensor(values, dtype=torch.float32, device=codes.device)
    # Seen as int64, a byte's two floats come with one look-up.
    pairs = torch.stack([table.repeat(16), table.repeat_interleave(16)], 1).view(torch.int64).flatten()
    return pairs.index_select(0, codes.flatten().int()).view(torch.float32).view(len(codes), -1)


_FIELDS = ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0x00000000FFFFFFFF))
"""Widths into which an int64 is cut, each with the mask of its even fields."""


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [..., K * bits / 8] from a byte for each code. K is a multiple of eight."""
    if bits in (4, 8):
        return pack_nibbles(codes) if bits == 4 else codes
    eights = codes.contiguous().view(torch.int64)
    for width, even in _FIELDS:  # each odd field moves down to the end of its neighbour's codes
        eights = eights & even | (eights >> width & even) << width * bits // 8
    return eights[..., None].view(torch.uint8)[..., :bits].flatten(-2)


def unpack_codes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """A byte for each code. A row that ends within a run of eight codes gets zeros up to that run's end."""
    if bits == 8:
        return packed
    if spare := -packed.shape[-1] % bits:
        packed = torch.nn.functional.pad(packed, (0, spare))
    eights = torch.nn.functional.pad(packed.unflatten(-1, (-1, bits)), (0, 8 - bits)).view(torch.int64)
    for width, even in reversed(_FIELDS):
        used = width * bits // 8
        mask = even // ((1 << width) - 1) * ((1 << used) - 1)
        eights = eights & mask | (eights >> used & mask) << width
    return eights.view(torch.uint8).flatten(-2)


def look_up(packed: torch.Tensor, values: tuple[float, ...]) -> torch.Tensor:
    """float32 [N, K] from rows of packed codes, and the value of every code."""
    if (bits := len(values).bit_length() - 1) == 4:
        return look_up_nibbles(packed, values)
    table = torch.tensor(values, dtype=torch.float32, device=packed.device)
    return table.index_select(0, unpack_codes(packed, bits).flatten().int()).view(len(packed), -1)


def grouped(matrix: torch.Tensor, groups: int) -> torch.Tensor:
    """A view [N, groups, K/groups] of a matrix [N, K]."""
    return matrix.view(len(matrix), groups, -1)
