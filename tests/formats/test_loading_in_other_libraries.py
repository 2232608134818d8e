"""compressed-tensors, nvidia-modelopt and transformers read what we write, and we read what they write."""

import pytest
import torch

from mlaquant import dequantize, quantize
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from tests.helpers.oracles import relative_error, whole_model
from tests.helpers.toys import editing, json_of, shards_of, tensors_of

pytest.importorskip("compressed_tensors")
pytest.importorskip("modelopt")
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import INT4QTensor, NVFP4QTensor

MODULE = "model.layers.0.mlp.down_proj"


def our_values(folder, module=MODULE):
    return TensorIO(torch.device("cpu")).values(open_checkpoint(locate(folder)).weights[f"{module}.weight"])


def parts_of(folder):
    return {name.rpartition(".")[2]: x for name, x in tensors_of(folder).items() if name.startswith(f"{MODULE}.")}


def modelopt_values(parts):
    packed = NVFP4QTensor(torch.Size([128, 256]), torch.float32, parts["weight"])
    return packed.dequantize(scale=parts["weight_scale"], double_scale=parts["weight_scale_2"], block_sizes={-1: 16})


def install(source, parts):
    with editing(source) as tensors:
        del tensors[f"{MODULE}.weight"]
        tensors |= {f"{MODULE}.{part}": tensor for part, tensor in parts.items()}


@pytest.mark.parametrize(
    "settings",
    [{"layout": "compressed-tensors"}, *({"format": "int4", "group_size": g} for g in (32, 64, 128))],
    ids=str,
)
def test_compressed_tensors_decodes_ours(toy, out, settings):
    quantize(toy(), out, scope="mlp", **settings)
    config = QuantizationConfig.model_validate(json_of(out / "config.json")["quantization_config"])
    compressor = BaseCompressor.get_value_from_registry(config.format)
    theirs = compressor.decompress(parts_of(out), config.config_groups["group_0"])["weight"]
    # It computes in BF16: INT4 rounds once, and NVFP4 rounds the scale and then the product.
    tolerance = 2**-8 if "format" in settings else 2**-7
    torch.testing.assert_close(theirs.float(), our_values(out), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    "preset, packing",
    [
        ("NVFP4A16", "nvfp4-pack-quantized"),
        ("W4A16", "pack-quantized"),
        ("W4A16_ASYM", "pack-quantized"),
        ("FP8_DYNAMIC", "float-quantized"),
    ],
)
def test_we_decode_compressed_tensors(source, preset, packing):
    scheme, weight = preset_name_to_scheme(preset, ["Linear"]), tensors_of(source)[f"{MODULE}.weight"].float()
    groups = weight.view(128, -1, scheme.weights.group_size or 256)
    state = {"weight": weight}
    if preset == "NVFP4A16":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), scheme.weights, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(packing)
    parts = compressor.compress(state, scheme)
    install(source, parts)
    theirs = compressor.decompress(dict(parts), scheme)["weight"]
    torch.testing.assert_close(our_values(source), theirs.float(), rtol=2**-7, atol=0)
    assert relative_error(our_values(source), weight) < 0.13


def test_modelopt_decodes_ours(toy, out):
    quantize(toy(), out, scope="mlp", layout="modelopt")
    assert torch.equal(modelopt_values(parts_of(out)), our_values(out))


def test_we_decode_modelopt(source):
    packed, scales, global_scale = NVFP4QTensor.quantize(tensors_of(source)[f"{MODULE}.weight"], 16)
    parts = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale}
    install(source, parts)
    assert torch.equal(our_values(source), modelopt_values(parts))


def test_round_to_nearest_gives_modelopts_bytes(toy, tmp_path):
    for method in ("rtn", "modelopt"):
        quantize(toy(), tmp_path / method, scope="all", method=method, device="cpu")
    assert shards_of(tmp_path / "rtn") == shards_of(tmp_path / "modelopt")


def test_int4_by_modelopt(source, out):
    with editing(source) as tensors:
        weight = tensors[f"{MODULE}.weight"]
        weight[3] = 0
    quantize(source, out, scope="mlp", format="int4", method="modelopt", device="cpu")
    packed, scales = INT4QTensor.quantize(weight.float(), 32)
    theirs = packed.dequantize(scale=scales, block_sizes={-1: 32}).nan_to_num()
    torch.testing.assert_close(our_values(out), theirs, rtol=2**-8, atol=0)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_moe"])
@pytest.mark.parametrize("settings", [{}, {"scope": "all", "include": ["model.layers.0", "lm_head"]}], ids=str)
def test_transformers_loads_our_int4(toy, tmp_path, out, family, settings):
    assert quantize(toy(family), out, format="int4", **settings).engines["transformers"].loads
    dequantize(out, tmp_path / "plain")
    ids = torch.arange(64)[None]
    got, expected, original = (
        whole_model(folder, torch.bfloat16)(ids).logits for folder in (out, tmp_path / "plain", toy(family))
    )
    assert relative_error(got, expected) < 0.1 * relative_error(original, expected)
