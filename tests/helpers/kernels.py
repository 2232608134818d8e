"""The decode kernels on the device that the tests run on."""

import torch

from mlaquant.kernels.decode.gpu import TritonKernels
from mlaquant.kernels.decode.reference import ReferenceKernels
from tests.helpers.oracles import relative_error

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
TOLERANCE = 1e-2 if ON_GPU else 1e-5
REFERENCE, FAST = ReferenceKernels(DTYPE), TritonKernels(DTYPE)


def close(got, expected, tolerance=TOLERANCE):
    assert got.shape == expected.shape and relative_error(got.cpu(), expected.cpu()) < tolerance
