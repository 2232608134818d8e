import math

import pytest
import torch

from mlaquant.formats import fp8, int4, nvfp4
from mlaquant.formats.floats import largest_magnitudes
from mlaquant.formats.layouts import recognise
from mlaquant.formats.packing import pack_nibbles
from mlaquant.formats.tensors import TensorRef
from tests.helpers.oracles import decode_int4, decode_nvfp4


def test_nvfp4_packs_as_the_other_libraries_do():
    values = torch.tensor([[0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6, 0]])
    packed = pack_nibbles(nvfp4.NVFP4.encode(values))
    assert bytes(packed[0].tolist()).hex(" ") == "21 43 65 07 a9 cb ed 0f"
    assert torch.equal(nvfp4.decode(packed, torch.ones(1, 1)), values)


def test_nvfp4_ties_go_to_the_even_code_and_large_values_saturate():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100, -0.1, -0.0])
    assert nvfp4.NVFP4.encode(values).tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 8, 0]


def test_int4_packs_as_compressed_tensors_does():
    packed = pack_nibbles(int4.INT4.encode(torch.tensor([[-8.0, -7, -1, 0, 1, 2, 6, 7]])))
    assert packed.view(torch.uint32).item() == 0xFEA98710


def test_every_byte_decodes_as_in_float64():
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32)
    scales = torch.rand(8, 4, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    assert torch.equal(nvfp4.decode(codes, scales).double(), decode_nvfp4(codes, scales, 1))
    assert torch.equal(int4.INT4.scaled(codes, scales).double(), decode_int4(codes.view(torch.int32), scales))


def test_fp8_blocks_may_be_partial():
    weight, scales = torch.randn(576, 256).to(torch.float8_e4m3fn), torch.rand(5, 2)
    expected = weight.float() * scales[torch.arange(576) // 128][:, torch.arange(256) // 128]
    assert torch.equal(fp8.decode(weight, scales), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_largest_magnitude(dtype):
    values = torch.randn(999, generator=torch.Generator().manual_seed(0)).to(dtype)
    batch = torch.stack([values, -values, values.abs(), -values.abs(), values * 0])
    assert torch.equal(largest_magnitudes(batch), batch.abs().amax(1))
    for bad in (math.nan, -math.nan, math.inf, -math.inf):
        values[500] = bad
        assert not math.isfinite(largest_magnitudes(values[None]))


@pytest.mark.parametrize("grid", [(2, 128), (256, 1), (2, 1, 128, 1), (256,)])
def test_fp8_with_as_many_blocks_as_rows(grid):
    """As in DeepSeek-V3's o_proj, of 16384 inputs."""
    codes, scales = torch.ones(256, 16384).to(torch.float8_e4m3fn), torch.arange(256.0).view(grid)
    parts = {
        "weight": TensorRef("w", "F8_E4M3", (256, 16384), None, 0),
        "weight_scale": TensorRef("s", "F32", grid, None, 0),
    }
    weight = recognise("o_proj", parts)
    values = weight.decode(lambda stored: codes if stored.name == "w" else scales)
    assert weight.has_blocks == (grid[0] == 2)
    assert values[130, 300] == (128 + 2 if grid[0] == 2 else 130) and values[5, 300] == (2 if grid[0] == 2 else 5)
