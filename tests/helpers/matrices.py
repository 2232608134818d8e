"""Random packed matrices for the decode kernels, and their values by an independent decoder."""

import torch

from mlaquant.kernels.decode.operands import Matrix
from tests.helpers.oracles import decode_int4, decode_nvfp4

FORMATS = ["nvfp4", "int4", "int8", "fp8", "plain"]


def random_matrix(number_format, count, rows, columns, **more):
    def random_bytes(width, low=0, high=256):
        return torch.randint(low, high, (count, rows, width), dtype=torch.uint8)

    if number_format == "plain":
        return Matrix("plain", torch.randn(count, rows, columns).bfloat16() / 16, **more)
    if number_format == "fp8":
        words = (random_bytes(columns, high=127) | random_bytes(columns) & 128).view(torch.int32)
        return Matrix("fp8", words, torch.rand(count, rows, -(-columns // 128)) / 1000, 128, **more)
    words = random_bytes(columns if number_format == "int8" else columns // 2).view(torch.int32)
    if number_format != "nvfp4":  # the scales of some narrower widths have either sign
        scales = (torch.rand(count, rows, columns // 32) - 0.3) / (800 if number_format == "int8" else 50)
        return Matrix(number_format, words, scales.bfloat16(), 32, **more)
    return Matrix("nvfp4", words, random_bytes(columns // 16, high=127), 16, (1 + torch.rand(count)) / 5000, **more)


def in_float64(matrix, index=0):
    words, scales = matrix.data[index].cpu(), None if matrix.scales is None else matrix.scales[index].cpu()
    if matrix.format == "nvfp4":
        return decode_nvfp4(
            words.view(torch.uint8), scales.view(torch.float8_e4m3fn), float(matrix.global_scales[index])
        )
    if matrix.format == "fp8":
        return words.view(torch.float8_e4m3fn).double() * scales.repeat_interleave(128, 1)[:, : matrix.shape[2]]
    if matrix.format == "int8":
        return (words.view(torch.uint8).double() - 128) * scales.repeat_interleave(matrix.group, 1)
    return words.double() if scales is None else decode_int4(words, scales)
