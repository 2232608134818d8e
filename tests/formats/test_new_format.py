"""A format that the source does not know takes one class and one entry in the registry."""

import pytest
import torch

from mlaquant import Recipe, dequantize, generate, quantize, validate
from mlaquant.formats import registry
from mlaquant.formats.base import Format, group_count
from mlaquant.formats.packing import grouped, look_up_nibbles
from tests.helpers.oracles import relative_error
from tests.helpers.toys import tensors_of

EXPERT = "model.layers.1.mlp.experts.0.up_proj"


class Square4(Format):
    """Signed squares, with a BF16 scale for every 32 inputs."""

    name, number_type, packing = "square4", "square", "square4-pack-quantized"
    options, group_sizes = ("square4",), (32,)
    values, largest = tuple(x * abs(x) for x in torch.arange(-7.5, 8).tolist()), 7.5**2

    def parts(self, module, shape, scheme):
        rows, columns = shape
        return {"weight_packed": ("U8", (rows, columns // 2)), "weight_scale": ("BF16", (rows, columns // 32))}

    def recognise(self, codes, scales, others):
        fits = (codes.dtype, scales.dtype) == ("U8", "BF16") and codes.shape[1] == 16 * group_count(codes, scales)
        return (codes.shape[0], 2 * codes.shape[1]) if fits and not others else None

    def decode(self, weight, load):
        matrix = look_up_nibbles(load(weight.codes), self.values)
        return (grouped(matrix, weight.scales.shape[1]) * load(weight.scales).float()[..., None]).flatten(1)


@pytest.fixture
def registered():
    choices = vars(Recipe.options()["format"].option)  # they were listed on import
    registry.FORMATS.append(Square4())
    before, choices["choices"] = choices["choices"], tuple(registry.format_options())
    yield
    registry.FORMATS.pop()
    choices["choices"] = before


def test_it_is_written_read_and_run(registered, toy, out, tmp_path, text):
    result = quantize(toy(), out, format="square4", allow_unloadable=True, method="rtn")
    assert not any(verdict.loads for verdict in result.engines.values())

    dequantize(out, plain := tmp_path / "plain")
    groups = tensors_of(toy())[f"{EXPERT}.weight"].double().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / Square4.largest).bfloat16().double()
    grid = scales[..., None] * torch.tensor(Square4.values)
    nearest = grid.expand(*groups.shape, 16).take_along_dim((grid - groups[..., None]).abs().argmin(-1, True), -1)
    assert relative_error(tensors_of(plain)[f"{EXPERT}.weight"], nearest.flatten(1)) < 0.01

    packed, decoded = (validate(x, toy(), text=text, samples=2, seq_len=48).kl for x in (out, plain))
    assert packed > 0 and packed == pytest.approx(decoded, rel=0.2)
    answers = [generate(x, prompt="river", max_tokens=2, trust_remote_code=True) for x in (out, plain)]
    assert answers[0].token_ids == answers[1].token_ids

    assert (
        quantize(out, tmp_path / "again", format="square4", allow_unloadable=True).carried_matrices
        == result.quantized_matrices
    )


def test_the_calibrated_methods_take_it(registered, toy, out, tmp_path, data):
    quantize(toy(), out, format="square4", allow_unloadable=True, method="gptq", **data)
    dequantize(out, tmp_path / "plain")
    before, after = (tensors_of(x)[f"{EXPERT}.weight"] for x in (toy(), tmp_path / "plain"))
    assert 0 < relative_error(after, before) < 0.2
