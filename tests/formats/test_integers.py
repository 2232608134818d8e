"""Integers of every width, against compressed-tensors' own packing and against the reference kernels."""

import json
from collections import Counter

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

from mlaquant import dequantize, quantize, validate
from mlaquant.algorithms.hessian import Hessian
from mlaquant.algorithms.solver import solve
from mlaquant.formats.packing import Quantized, pack_codes, unpack_codes
from mlaquant.formats.registry import labelled_scheme
from mlaquant.kernels.quantize import pack_cpu, pack_gpu, pack_reference
from mlaquant.utils.errors import InputError
from tests.helpers.hessians import loss, random_gram
from tests.helpers.oracles import decode_nvfp4, relative_error
from tests.helpers.toys import tensors_of

EXPERT = "model.layers.1.mlp.experts.0.up_proj"
LABELS = ["int2-g32", "int3-g128", "int5-g64", "int6-g32", "int8-g32"]


def theirs(words, scales, bits):
    shape = torch.Size([len(words), words.shape[1] * 32 // bits])
    values = unpack_from_int32(words, bits, shape).double()
    return (values.unflatten(1, (scales.shape[1], -1)) * scales.double()[..., None]).flatten(1)


@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_are_packed_as_compressed_tensors_packs_them(bits):
    codes = torch.randint(2**bits, (5, 96), dtype=torch.uint8, generator=torch.Generator().manual_seed(bits))
    words = pack_to_int32((codes.int() - 2 ** (bits - 1)).to(torch.int8), bits)
    assert torch.equal(pack_codes(codes, bits).view(torch.int32), words)
    assert torch.equal(unpack_codes(words.view(torch.uint8), bits), codes)


@pytest.mark.parametrize("label", LABELS)
def test_zero_points_are_read_along_the_rows(label):
    format, generator = labelled_scheme(label).format, torch.Generator().manual_seed(0)
    values, zeros = (torch.randint(-format.offset, format.offset, x, generator=generator) for x in ((13, 64), (13, 2)))
    words, packed = pack_to_int32(values.char(), format.bits), pack_to_int32(zeros.char(), format.bits, 0)
    decoded = format.scaled(words.view(torch.uint8), torch.full((13, 2), 0.5), packed)
    assert torch.equal(decoded, (values - zeros.repeat_interleave(32, 1)) / 2)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("searches", [False, True])
@pytest.mark.parametrize("kernel", [pack_cpu, pack_gpu], ids=["numba", "triton"])
def test_the_kernels_pack_as_the_reference_does(kernel, label, searches):
    torch.manual_seed(0)
    scheme, weight = labelled_scheme(label), torch.randn(2, 37, 256).bfloat16()
    weight[0, 0] = 0
    arguments = weight, scheme, torch.ones(2), torch.rand(256) + 0.1 if searches else None
    plain = pack_reference.pack(*arguments)
    device = "cuda" if kernel is pack_gpu and torch.cuda.is_available() else "cpu"
    fast = kernel.pack(weight.to(device), scheme, torch.ones(2), arguments[3].to(device) if searches else None)
    fast = Quantized(*(x.cpu() for x in fast))
    assert (fast.codes == plain.codes).double().mean() >= (0.99 if searches else 1)
    assert (fast.scales == plain.scales).double().mean() >= (0.99 if searches else 1)
    values = scheme.format.dequantize(fast, scheme)
    assert torch.equal(values[1].double(), theirs(fast.codes[1].view(torch.int32), fast.scales[1], scheme.format.bits))
    assert relative_error(values, weight) < (1.6 if searches else 2.1) / 2**scheme.format.bits


def test_nvfp4_is_dequantized_with_its_global_scale():
    torch.manual_seed(0)
    scheme, weight = labelled_scheme("nvfp4a16"), torch.randn(2, 5, 64) * torch.tensor([1, 9]).view(2, 1, 1)
    batch = pack_cpu.pack(weight, scheme, scheme.format.global_scales(weight.abs().amax((1, 2))), None)
    expected = decode_nvfp4(batch.codes[1], batch.scales[1], float(batch.global_scales[1]))
    assert relative_error(scheme.format.dequantize(batch, scheme)[1], expected) < 1e-6


@pytest.mark.parametrize("label", LABELS)
def test_each_side_of_the_feedback_lowers_the_loss(label):
    torch.manual_seed(0)
    scheme, weight = labelled_scheme(label), torch.randn(1, 140, 256)
    h, g = (Hessian(random_gram(size)[None], torch.tensor([0.05])) for size in (256, 140))
    results = [pack_cpu.pack(weight, scheme, torch.ones(1), torch.ones(256))]
    results += [solve(weight, h, side, scheme, Counter()) for side in (None, g)]
    errors = ((scheme.format.dequantize(x, scheme) - weight)[0].double() for x in results)
    none, one, both = (loss(error, h.matrix[0], g.matrix[0]) for error in errors)
    assert both < 0.9 * one < 0.9**2 * none


@pytest.mark.parametrize("bits, group_size", [(2, 64), (3, 32), (8, 32)])
def test_a_checkpoint_is_written_and_read(toy, out, tmp_path, text, bits, group_size):
    """The words of the first and the last could be INT4's."""
    settings = {"format": f"int{bits}", "group_size": group_size, "allow_unloadable": True}
    result = quantize(toy(), out, **settings)
    dequantize(out, plain := tmp_path / "plain")
    stored = tensors_of(out)
    expected = theirs(stored[f"{EXPERT}.weight_packed"], stored[f"{EXPERT}.weight_scale"], bits)
    assert torch.equal(tensors_of(plain)[f"{EXPERT}.weight"], expected.bfloat16())
    assert relative_error(expected, tensors_of(toy())[f"{EXPERT}.weight"]) < 1.7 / 2**bits
    assert validate(out, toy(), text=text, samples=1, seq_len=32).kl > 0
    assert quantize(out, tmp_path / "again", **settings).carried_matrices == result.quantized_matrices


def test_a_config_that_declares_another_width_is_refused(toy, out, tmp_path):
    quantize(toy(), out, format="int8", allow_unloadable=True)
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["num_bits"] = 4
    (out / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="has the shape"):
        dequantize(out, tmp_path / "plain")
