"""What the engines' loaders were seen to need."""

import re

import pytest

from mlaquant import quantize
from tests.helpers.toys import add_mtp_layer, json_of, make_toy, tensors_of

LATENTS = [f"model.layers.0.self_attn.{name}" for name in ("q_a_proj", "kv_a_proj_with_mqa")]


@pytest.mark.parametrize("format", ["nvfp4a16", "int4"])
def test_fp8_shared_experts_are_kept_apart_by_a_name_in_a_numbered_layer(toy, out, format):
    quantize(toy(), out, format=format, rest="fp8", method="rtn")
    ignore = json_of(out / "config.json")["quantization_config"]["ignore"]
    (layer,) = (x[1] for name in ignore if (x := re.fullmatch(r"(model\.layers\.\d+\.)mlp\.shared_experts\..*", name)))
    assert not any(name.startswith(f"{layer}mlp.experts") for name in ignore)
    assert not any(name.startswith(layer) for name in tensors_of(out))


@pytest.mark.parametrize("part", ["input_global_scale", "weight_global_scale"])
def test_the_fused_latent_projections_have_scalar_scales(toy, out, data, part):
    quantize(toy(), out, format="nvfp4", layout="compressed-tensors", scope="all", method="rtn", **data)
    tensors = tensors_of(out)
    first, second = (tensors[f"{module}.{part}"] for module in LATENTS)
    assert first.shape == second.shape == () and first == second
    assert tensors[f"model.layers.0.self_attn.o_proj.{part}"].shape == (1,)


def test_the_head_of_a_quantized_draft_is_ignored_under_vllms_name(tmp_path, out):
    source = add_mtp_layer(make_toy(tmp_path / "source"))
    quantize(source, out, layout="modelopt", quantize_mtp=True, method="rtn")
    assert "model.layers.2.head" in json_of(out / "config.json")["quantization_config"]["ignore"]
    assert "model.layers.2.head" in json_of(out / "hf_quant_config.json")["quantization"]["exclude_modules"]
