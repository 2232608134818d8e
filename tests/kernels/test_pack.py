"""The Numba and Triton kernels against their reference. Without a GPU, Triton runs in its interpreter."""

from collections import Counter, namedtuple

import pytest
import torch

from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.registry import weight_only_schemes
from mlaquant.kernels.quantize import dispatch, pack_cpu, pack_gpu, pack_reference
from tests.helpers.oracles import E2M1, decode_int4, decode_nvfp4
from tests.helpers.toys import same_bits

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Matrix = namedtuple("Matrix", "codes scales global_scale")
SCHEMES = [x for x in weight_only_schemes() if x.format.bits == 4]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES[1:], ids=lambda scheme: f"{scheme.name}-{scheme.group_size}")
each_kernel = pytest.mark.parametrize(
    "kernel", [pack_cpu, pack_gpu, pack_reference], ids=["numba", "triton", "reference"]
)


def awkward_weights(seed, dtype=torch.bfloat16, rows=37):
    """Rows of very different sizes, zeros, an outlier and ties, in a shape that fills no tile."""
    torch.manual_seed(seed)
    weight = torch.randn(rows, 384) * 10 ** torch.empty(rows, 1).uniform_(-7, 0)
    weight[1], weight[2, :128], weight[3, 5] = 0, -0.0, 42
    weight[4] = torch.randint(-24, 25, (384,)) / 4
    weight[5] = torch.randint(-15, 16, (384,)) / 2
    return weight.to(dtype)


def pack(kernel, weight, scheme, importance=None, device=None):
    """Pack a matrix as the second of a batch, and give its codes, scales and global scale."""
    batch = torch.stack([weight.flip(0) / 3, weight])
    scales = NVFP4.global_scales(batch.abs().amax((1, 2))) if scheme.format is NVFP4 else torch.ones(2)
    device = device or ("cpu" if kernel is pack_cpu else DEVICE)
    result = kernel.pack(batch.to(device), scheme, scales, None if importance is None else importance.to(device))
    return Matrix(result.codes[1].cpu(), result.scales[1].cpu(), float(scales[1]))


def decode(result, scheme):
    if scheme.format is NVFP4:
        return decode_nvfp4(*result)
    return decode_int4(result.codes.view(torch.int32), result.scales)


def search_cost(result, weight, importance, scheme):
    groups = weight.double().view(len(weight), -1, scheme.group_size)
    emphasis = 1 + scheme.format.emphasis * (groups**2 / (groups**2).mean(-1, keepdim=True)).nan_to_num()
    error = decode(result, scheme).view_as(groups) - groups
    return (importance.view(-1, scheme.group_size) * emphasis * error**2).sum(-1)


@each_kernel
@each_scheme
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_round_to_nearest_gives_the_same_bytes_everywhere(kernel, scheme, dtype):
    for seed in range(3):
        weight = awkward_weights(seed, dtype, rows=4001 if DEVICE == "cuda" else 37)
        got, expected = pack(kernel, weight, scheme), pack(pack_reference, weight, scheme, device="cpu")
        assert same_bits(got.scales, expected.scales) and same_bits(got.codes, expected.codes)


@each_kernel
@each_scheme
@pytest.mark.parametrize("search", [False, True])
def test_each_code_is_the_nearest_under_its_scale(kernel, scheme, search):
    weight = awkward_weights(3)
    result = pack(kernel, weight, scheme, torch.ones(384) if search else None)
    scales = result.scales.double().repeat_interleave(scheme.group_size, 1) * result.global_scale
    grid = torch.cat([E2M1, -E2M1]) if scheme.format is NVFP4 else torch.arange(-8, 8)
    nearest = (weight.double()[..., None] - scales[..., None] * grid).abs().amin(-1)
    assert ((decode(result, scheme) - weight.double()).abs() <= nearest + 1e-6 * scales).all()


@each_kernel
@each_scheme
def test_search_finds_the_references_cost_and_beats_round_to_nearest(kernel, scheme):
    weight, importance = awkward_weights(4), torch.rand(384) ** 3 + 0.05
    got, expected, plain = (
        search_cost(result, weight, importance, scheme)
        for result in (
            pack(kernel, weight, scheme, importance),
            pack(pack_reference, weight, scheme, importance, "cpu"),
            pack(pack_reference, weight, scheme, None, "cpu"),
        )
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-30)
    assert (got <= plain * 1.0001).all() and (got / plain).nanmean() < 0.95


@each_kernel
@each_scheme
@pytest.mark.parametrize("size", [0, 1e-39, 1e-25, 1e30])
def test_scales_stay_positive_and_finite_at_any_size(kernel, scheme, size):
    weight = (awkward_weights(5, torch.float32) * size).bfloat16()
    for importance in (None, torch.ones(384)):
        result = pack(kernel, weight, scheme, importance)
        low, high = (2**-6, 448) if scheme.format is NVFP4 else (2**-126, 3e38)
        assert ((result.scales.float() >= low) & (result.scales.float() <= high)).all()
        assert 0 < 1 / result.global_scale < 3e38
        assert (decode(result, scheme) - weight.double()).abs().max() <= 42 * size / 5 + 1e-30


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_the_reference_takes_over_where_triton_fails(monkeypatch):
    def fail(*_):
        raise RuntimeError("no such architecture")

    weight, fallbacks = awkward_weights(6).cuda()[None], Counter()
    expected = pack_gpu.pack(weight, SCHEMES[0], torch.tensor([0.01]), None)
    monkeypatch.setattr(pack_gpu, "pack", fail)
    monkeypatch.setattr(dispatch, "_without_triton", set())
    assert same_bits(dispatch.pack(weight, SCHEMES[0], torch.tensor([0.01]), None, fallbacks).codes, expected.codes)
    assert fallbacks == {dispatch.PACK_FALLBACK: 1}
