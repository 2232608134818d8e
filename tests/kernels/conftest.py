import pytest
import torch

from tests.helpers.kernels import DEVICE


@pytest.fixture
def seeded():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield
