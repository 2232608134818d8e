"""What the two 4-bit formats share: nibbles, and one scale for each run of inputs."""

from typing import NamedTuple

import torch
from torch import Tensor


class Quantized(NamedTuple):
    """A matrix of N outputs and K inputs, packed."""

    codes: Tensor
    """uint8 [N, K/2]; even columns take the low nibble."""
    scales: Tensor
    """[N, K/group]: float8_e4m3fn for NVFP4, bfloat16 for INT4."""
    global_scale: float
    """A float32 value that multiplies every scale. It is 1 for INT4."""

    def split(self, rows: list[int]) -> list["Quantized"]:
        parts = zip(self.codes.split(rows), self.scales.split(rows), strict=True)
        return [Quantized(codes, scales, self.global_scale) for codes, scales in parts]


def pack_nibbles(nibbles: Tensor) -> Tensor:
    nibbles = nibbles.to(torch.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def look_up_nibbles(codes: Tensor, values: tuple[float, ...]) -> Tensor:
    """float32 [N, K] from uint8 [N, K/2] and the value of each of the 16 nibbles."""
    table = torch.tensor(values, dtype=torch.float32, device=codes.device)
    # Seen as int64, a byte's two floats come with one look-up.
    pairs = torch.stack([table.repeat(16), table.repeat_interleave(16)], 1).view(torch.int64).flatten()
    return pairs.index_select(0, codes.flatten().int()).view(torch.float32).view(len(codes), -1)


def grouped(matrix: Tensor, groups: int) -> Tensor:
    """A view [N, groups, K/groups] of a matrix [N, K]."""
    return matrix.view(len(matrix), groups, -1)
