"""W4A4, the FP8 KV cache, FP8 beside 4 bits, and quantized MTP layers."""

import re

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from mlaquant import CheckFailed, dequantize, quantize, validate
from mlaquant.formats import nvfp4
from tests.helpers.oracles import (
    E2M1,
    decoded,
    expert_inner,
    relative_error,
    sequences_of,
    token_kl,
    watched,
    whole_model,
)
from tests.helpers.toys import add_mtp_layer, editing, json_of, same_bits, tensors_of

LAYOUTS = ["modelopt", "compressed-tensors"]
NEAR = 0.06 if torch.cuda.is_available() else 0.02
EXPERTS = "model.layers.1.mlp.experts"


def config_of(folder):
    return json_of(folder / "config.json")["quantization_config"]


def input_scales(folder):
    found = {n.rpartition(".")[::2]: x for n, x in tensors_of(folder).items() if ".input_" in n and "scale" in n}
    return {module: float(x) if part == "input_scale" else 1 / float(x) for (module, part), x in found.items()}


def round_fp4(x, global_scale):
    blocks = x.double().unflatten(-1, (-1, 16))
    steps = (blocks.abs().amax(-1, keepdim=True) / 6 / global_scale).clamp_max(448).to(torch.float8_e4m3fn).double()
    scaled = (blocks / (steps * global_scale)).nan_to_num(0, 0, 0)
    return (
        (E2M1[(scaled.abs()[..., None] - E2M1).abs().argmin(-1)] * scaled.sign() * steps * global_scale)
        .flatten(-2)
        .float()
    )


def round_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def plain_kl(source, model, text):
    ids = sequences_of(source, text, 6, 64)
    return float(token_kl(whole_model(source)(ids).logits, model(ids).logits).mean())


def dequantized(folder, tmp_path):
    dequantize(folder, tmp_path / "plain")
    return whole_model(tmp_path / "plain")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["rtn", "gptq", "guided"])
def test_input_scales_come_from_the_data_and_are_shared_as_engines_fuse_them(toy, out, data, layout, method):
    quantize(toy(), out, format="nvfp4", layout=layout, method=method, scope="all", include=["lm_head"], **data)
    model, scales = whole_model(toy()), input_scales(out)
    _, seen = watched(model, sequences_of(toy(), data["calibration"], 6, 64))
    inputs, routes, _ = seen[EXPERTS][0]
    inner = [expert_inner(model.get_submodule(EXPERTS), e, inputs[(routes == e).any(1)]).flatten() for e in range(4)]
    assert scales.keys() == decoded(out).keys()
    for module, scale in scales.items():
        values = seen[module][0][0] if module in seen else torch.cat(inner) if "down" in module else inputs
        assert scale == pytest.approx(float(values.detach().abs().max()) / 2688, rel=NEAR), module
    assert len({scale for module, scale in scales.items() if module.startswith(EXPERTS)}) == 2

    config, tensor = config_of(out), next(x for n, x in tensors_of(out).items() if ".input_" in n and "scale" in n)
    declared = config["config_groups"]["group_0"]["input_activations"]
    assert (declared["num_bits"], declared["group_size"], tensor.dtype) == (4, 16, torch.float32)
    if layout == "modelopt":
        assert config["quant_algo"] == json_of(out / "hf_quant_config.json")["quantization"]["quant_algo"] == "NVFP4"
    assert (tensor.shape, declared["dynamic"]) == (((), False) if layout == "modelopt" else ((1,), "local"))


def test_activations_round_as_compressed_tensors_rounds_them():
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    torch.manual_seed(0)
    values, linear = torch.randn(1, 50, 64) * torch.rand(1, 50, 1) ** 3, torch.nn.Linear(64, 1)
    linear.quantization_status = quantization.QuantizationStatus.FROZEN
    linear.input_global_scale = 2688 / values.abs().max()[None] * 1.3
    arguments = quantization.preset_name_to_scheme("NVFP4", []).input_activations
    expected = forward_quantize(linear, values, "input", arguments)
    got = nvfp4.rounded(values, 1 / float(linear.input_global_scale))
    assert torch.isclose(got, expected, rtol=1e-5, atol=1e-9).float().mean() > 0.999


@pytest.mark.parametrize("layout", LAYOUTS)
def test_validate_rounds_the_activations(toy, out, data, text, tmp_path, layout):
    quantize(toy(), out, format="nvfp4", layout=layout, method="rtn", scope="all", **data)
    result, model, scales = (
        validate(out, toy(), text=text, samples=6, seq_len=64),
        dequantized(out, tmp_path),
        input_scales(out),
    )
    weights_only = plain_kl(toy(), model, text)
    for name, module in model.named_modules():
        if name in scales:
            module.register_forward_pre_hook(lambda _, args, name=name: round_fp4(args[0], scales[name]))
    experts = model.get_submodule(EXPERTS)

    def forward(inputs, routes, weights):
        inputs, result = round_fp4(inputs, scales[f"{EXPERTS}.0.gate_proj"]), 0
        for e in range(4):
            inner = round_fp4(expert_inner(experts, e, inputs), scales[f"{EXPERTS}.0.down_proj"])
            result += inner @ experts.down_proj[e].T * (weights * (routes == e)).sum(1, keepdim=True)
        return result

    experts.forward = forward
    assert result.kl == pytest.approx(plain_kl(toy(), model, text), rel=0.1) and result.kl > 1.4 * weights_only
    assert result.simulated == ["activations"] and not result.warnings


def test_a_bad_input_scale_fails_validation(toy, out, data):
    quantize(toy(), out, format="nvfp4", method="rtn", **data)
    with editing(out) as tensors:
        tensors[f"{EXPERTS}.2.up_proj.input_scale"].zero_()
    with pytest.raises(CheckFailed, match=r"experts\.2\.up_proj\.input_scale"):
        validate(out, toy())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mlas_cache_is_measured_at_a_scale_of_1_as_vllm_runs_it(source, out, data, text, layout):
    with editing(source) as tensors:
        tensors["model.layers.1.self_attn.kv_a_layernorm.weight"][7] = 400  # so that 448 clips
    quantize(source, out, kv_cache="fp8", layout=layout, method="rtn", **data)
    assert config_of(out)["kv_cache_scheme"]["num_bits"] == 8 and "k_scale" not in str(list(tensors_of(out)))
    kls = [validate(out, source, text=text, samples=2, seq_len=64).kl]
    for scale in (1.0, 8.0):
        with editing(out) as tensors:
            names = (f"model.layers.{i}.self_attn.{x}_proj.{x}_scale" for i in (0, 1) for x in "kv")
            tensors |= {name: torch.tensor(scale) for name in names}
        kls.append((result := validate(out, source, text=text, samples=2, seq_len=64)).kl)
    assert len(set(kls)) == 1 and result.simulated == ["kv_cache"]


@pytest.mark.parametrize("layout, name", [("modelopt", "{0}_proj.{0}_scale"), ("compressed-tensors", "{0}_scale")])
def test_validate_rounds_the_cache(toy, out, data, text, tmp_path, layout, name):
    source = toy("qwen3_moe")
    quantize(source, out, kv_cache="fp8", layout=layout, method="rtn", **data)
    with editing(out) as tensors:  # so small that the cache clips, which shows in the KL
        scales = [[tensors[f"model.layers.{i}.self_attn.{name.format(x)}"].div_(4) for x in "kv"] for i in (0, 1)]

    def attend(module, query, key, value, *args, **kwargs):
        key, value = map(round_fp8, (key, value), scales[module.layer_idx])
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    AttentionInterface.register("rounded", attend)
    result, model = validate(out, source, text=text, samples=6, seq_len=64), dequantized(out, tmp_path)
    weights_only = plain_kl(source, model, text)
    model.config._attn_implementation = "rounded"
    assert result.kl == pytest.approx(plain_kl(source, model, text), rel=0.03) and result.kl > 3 * weights_only
    assert result.simulated == ["kv_cache"]


@pytest.mark.parametrize("settings", [{}, {"format": "int4"}], ids=str)
def test_block_fp8_beside_four_bits(toy, out, text, tmp_path, settings):
    source = toy(qk_rope_head_dim=32)
    result = quantize(source, out, rest="fp8", exclude=["model.layers.0.self_attn.o_proj"], **settings)
    original, tensors = tensors_of(source), tensors_of(out)
    eight = [
        name.removesuffix(".weight") for name, x in tensors.items() if name.endswith(".weight") and x.itemsize == 1
    ]
    assert len(eight) == result.rest_matrices == 13 and not any(
        re.search(r"kv_b|\.experts|0.*o_proj", x) for x in eight
    )
    for module in eight:
        matrix, scales = original[f"{module}.weight"].float(), tensors[f"{module}.weight_scale"]
        blocks = [[block.abs().max() / 448 for block in row.split(128, 1)] for row in matrix.split(128)]
        assert torch.allclose(scales, torch.tensor(blocks))
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(matrix)]
        assert torch.equal(tensors[f"{module}.weight"].float() * spread, round_fp8(matrix, spread))

    config = config_of(out)
    four, rest = config["config_groups"].values()
    assert config["format"] == four["format"] and rest["targets"] == ["Linear"]
    assert re.match(four["targets"][0][3:], f"{EXPERTS}.0.gate_proj") and not set(eight) & set(config["ignore"])
    assert not re.match(four["targets"][0][3:], "model.layers.1.mlp.shared_experts.gate_proj")
    assert any("shared_experts" in name for name in config["ignore"])

    model = dequantized(out, tmp_path)
    for module in eight:

        def by_groups(_, args):
            groups = args[0].unflatten(-1, (-1, 128))
            return round_fp8(groups, groups.abs().amax(-1, keepdim=True) / 448).flatten(-2)

        model.get_submodule(module).register_forward_pre_hook(by_groups)
    measured = validate(out, source, text=text, samples=6, seq_len=64)
    assert measured.kl == pytest.approx(plain_kl(source, model, text), rel=0.15) and measured.simulated == [
        "activations"
    ]


def test_compressed_tensors_accepts_every_config(toy, tmp_path, data):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    quantize(toy("qwen3_moe"), tmp_path / "a", format="nvfp4", rest="fp8", kv_cache="fp8", method="rtn", **data)
    parsed = quantization.QuantizationConfig.model_validate(config_of(tmp_path / "a"))
    presets = [quantization.preset_name_to_scheme(name, []) for name in ("NVFP4", "FP8_BLOCK")]
    fields = {"num_bits", "type", "strategy", "group_size", "block_structure", "dynamic", "symmetric"}
    for group, preset in zip(parsed.config_groups.values(), presets, strict=True):
        for side in ("weights", "input_activations"):
            assert getattr(group, side).model_dump(include=fields) == getattr(preset, side).model_dump(include=fields)
    assert parsed.kv_cache_scheme.strategy == "tensor"


def test_per_tensor_fp8_in_the_modelopt_layout(toy, out, data):
    quantize(toy(), out, rest="fp8", layout="modelopt", method="rtn", **data)
    config, tensors, original = config_of(out), tensors_of(out), tensors_of(toy())
    layers = config["quantized_layers"]
    assert config["quant_algo"] == "MIXED_PRECISION" and "kv_cache_quant_algo" in config
    assert layers == json_of(out / "hf_quant_config.json")["quantization"]["quantized_layers"]
    assert layers[EXPERTS] == {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    assert (
        layers["model.layers.0.mlp.gate_up_proj"] == layers["model.layers.1.self_attn.o_proj"] == {"quant_algo": "FP8"}
    )
    first, second = (f"model.layers.0.self_attn.{x}" for x in ("q_a_proj", "kv_a_proj_with_mqa"))
    for part in ("weight_scale", "input_scale"):
        assert tensors[f"{first}.{part}"].shape == () and same_bits(
            tensors[f"{first}.{part}"], tensors[f"{second}.{part}"]
        )
    values = tensors[f"{second}.weight"].float() * tensors[f"{second}.weight_scale"]
    assert relative_error(values, original[f"{second}.weight"]) < 0.035
    assert validate(out, toy()).simulated == ["activations"]


def test_rest_names_what_it_cannot_take(toy, out, refused):
    assert "finds no linear" in refused(toy(), "--rest", "fp8", "--scope", "all")
    assert "FP8 blocks of 128" in refused(toy(), "--rest", "fp8", "--tp", 2, "--ep", 2)
    result = quantize(toy(intermediate_size=192), out, rest="fp8")
    assert ("dense MLPs", "FP8 blocks of 128 do not divide it") in [(x.what, x.why) for x in result.left_alone]
    assert "model.layers.0.mlp.gate_up_proj" in config_of(out)["ignore"]


def test_rest_bf16_narrows_only_the_linears(toy, out):
    source = toy(dtype=torch.float32)
    quantize(source, out, rest="bf16")
    name, original, tensors = "model.layers.0.mlp.up_proj.weight", tensors_of(source), tensors_of(out)
    assert same_bits(tensors[name], original[name].bfloat16())
    assert all(same_bits(tensors[x], original[x]) for x in ("model.norm.weight", "model.layers.1.mlp.gate.weight"))


@pytest.mark.parametrize("method", ["rtn", "gptq", "guided"])
def test_the_mtp_layer_is_calibrated_on_its_own_inputs(toy, source, out, data, method):
    original, draft = tensors_of(add_mtp_layer(source)), "model.layers.2."
    result = quantize(source, out, format="nvfp4", scope="all", quantize_mtp=True, method=method, **data)
    matrices, tensors, ignore = decoded(out), tensors_of(out), config_of(out)["ignore"]
    assert {x.replace(draft, "model.layers.1.") for x in matrices if draft in x} == {
        x for x in matrices if "layers.1" in x
    }
    assert all(relative_error(x, original[f"{module}.weight"]) < 0.2 for module, x in matrices.items())
    assert same_bits(tensors[f"{draft}eh_proj.weight"], original[f"{draft}eh_proj.weight"])
    assert {f"{draft}eh_proj", f"{draft}mlp.gate", "model.decoder.self_attn.kv_b_proj"} <= set(ignore)
    assert not any("*" in name for name in ignore) and not result.engines["sglang"].loads

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (128,), original[f"{draft}{name}.weight"].float(), 1e-6)

    model, ids = whole_model(toy()), sequences_of(source, data["calibration"], 6, 64)
    parts = norm(model.model.embed_tokens(ids[:, 1:]), "enorm"), norm(model.model(ids)[0][:, :-1], "hnorm")
    inputs = norm(torch.cat(parts, -1) @ original[f"{draft}eh_proj.weight"].float().T, "input_layernorm")
    assert input_scales(out)[f"{draft}self_attn.q_a_proj"] == pytest.approx(float(inputs.abs().max()) / 2688, rel=NEAR)


def test_quantize_mtp_without_data_or_without_an_mtp_layer(source, out, refused):
    assert "--quantize-mtp finds nothing" in refused(source, "--quantize-mtp")
    result = quantize(add_mtp_layer(source), out, format="int4", quantize_mtp=True)
    assert result.quantized_matrices == 24 and result.engines["sglang"].loads
    assert "model.decoder.self_attn.o_proj" in config_of(out)["ignore"]
