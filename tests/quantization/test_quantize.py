"""What `quantize` writes."""

import shutil

import pytest
import torch

from mlaquant import quantize
from mlaquant.quantization import stages
from tests.helpers.oracles import decoded, relative_error
from tests.helpers.toys import (
    FAMILIES,
    INDEX,
    add_mtp_layer,
    editing,
    editing_json,
    files_of,
    json_of,
    same_bits,
    shards_of,
    tensors_of,
)

EXPERT = "model.layers.1.mlp.experts.0"
SCHEMES = [{}, {"layout": "compressed-tensors"}, {"format": "int4"}, {"format": "int4", "group_size": 64}]


def unstacked(tensors):
    """Granite's experts under per-expert names."""
    result = {}
    for name, tensor in tensors.items():
        stem = name.rsplit(".", 2)[0] + ".experts"
        if "input_linear" in name:
            for projection, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                result |= {f"{stem}.{e}.{projection}_proj.weight": matrix for e, matrix in enumerate(half)}
        elif "output_linear" in name:
            result |= {f"{stem}.{e}.down_proj.weight": matrix for e, matrix in enumerate(tensor)}
        else:
            result[name] = tensor
    return result


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("settings", SCHEMES, ids=str)
def test_every_tensor_is_quantized_or_copied(toy, out, family, settings):
    before = files_of(toy(family))
    result = quantize(toy(family), out, scope="all", **settings)
    written, matrices = tensors_of(out), decoded(out)
    for name, tensor in unstacked(tensors_of(toy(family))).items():
        module = name.removesuffix(".weight")
        if module.endswith(("_proj", "_mqa")) and "kv_b" not in module and "indexer" not in module:
            assert 0.04 < relative_error(matrices.pop(module), tensor) < 0.12
        else:
            assert same_bits(written[name], tensor)
    assert not matrices
    assert len(written) == 3 * result.quantized_matrices + sum(kind.tensors for kind in result.left_alone)
    assert json_of(out / INDEX)["weight_map"].keys() == written.keys()
    assert json_of(out / INDEX)["metadata"]["total_size"] == sum(tensor.nbytes for tensor in written.values())
    assert files_of(toy(family)) == before


@pytest.mark.parametrize(
    "settings, expected",
    [
        (SCHEMES[0], {"weight": "uint8 128 64", "weight_scale": "float8_e4m3fn 128 8", "weight_scale_2": "float32"}),
        (
            SCHEMES[1],
            {
                "weight_packed": "uint8 128 64",
                "weight_scale": "float8_e4m3fn 128 8",
                "weight_global_scale": "float32 1",
            },
        ),
        (SCHEMES[2], {"weight_packed": "int32 128 16", "weight_scale": "bfloat16 128 4", "weight_shape": "int64 2"}),
    ],
)
def test_names_types_and_shapes(toy, out, settings, expected):
    quantize(toy(), out, **settings)
    prefix = f"{EXPERT}.down_proj."
    assert expected == {
        name.removeprefix(prefix): " ".join(map(str, (tensor.dtype, *tensor.shape))).removeprefix("torch.")
        for name, tensor in tensors_of(out).items()
        if name.startswith(prefix)
    }


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_float_types(toy, out, dtype):
    quantize(toy(dtype=dtype), out, format="int4")
    original, written = tensors_of(toy(dtype=dtype)), tensors_of(out)
    assert relative_error(decoded(out)[f"{EXPERT}.up_proj"], original[f"{EXPERT}.up_proj.weight"]) < 0.1
    assert written[f"{EXPERT}.up_proj.weight_scale"].dtype == torch.bfloat16  # KTransformers reads no other
    assert same_bits(written["lm_head.weight"], original["lm_head.weight"])


def test_a_fused_group_of_mixed_types(source, out):
    with editing(source) as tensors:
        tensors[f"{EXPERT}.up_proj.weight"] = tensors[f"{EXPERT}.up_proj.weight"].float()
    quantize(source, out)
    assert relative_error(decoded(out)[f"{EXPERT}.up_proj"], tensors[f"{EXPERT}.up_proj.weight"]) < 0.1


@pytest.mark.parametrize("width", [64, 128, 192], ids=["square gate and up", "square down", "neither"])
def test_stacked_and_per_expert_sources_give_the_same_output(toy, tmp_path, width):
    separate = toy("qwen3_moe", moe_intermediate_size=width, shard_size="400KB")
    stacked = shutil.copytree(separate, tmp_path / "stacked")
    with editing(stacked) as tensors:
        for experts in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            gate, up, down = (
                torch.stack([tensors.pop(f"{experts}.{e}.{x}_proj.weight") for e in range(4)])
                for x in ("gate", "up", "down")
            )
            tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    for source, name in ((separate, "a"), (stacked, "b")):
        quantize(source, tmp_path / name, exclude=["model.layers.0"])
    assert shards_of(tmp_path / "a") == shards_of(tmp_path / "b")


def test_granite_experts_that_stay_unquantized_keep_their_names(toy, out):
    quantize(toy("granitemoe"), out, exclude=["model.layers.0"])
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    assert same_bits(tensors_of(out)[name], tensors_of(toy("granitemoe"))[name])


@pytest.mark.parametrize("method", ["rtn", "search"])
@pytest.mark.parametrize(
    "family, stem, members",
    [
        ("deepseek_v3", EXPERT, ["gate_proj", "up_proj"]),
        ("deepseek_v3", "model.layers.0.mlp", ["gate_proj", "up_proj"]),
        ("deepseek_v3", "model.layers.1.mlp.shared_experts", ["gate_proj", "up_proj"]),
        ("deepseek_v3", "model.layers.0.self_attn", ["q_a_proj", "kv_a_proj_with_mqa"]),
        ("qwen3_moe", "model.layers.0.self_attn", ["q_proj", "k_proj", "v_proj"]),
    ],
)
def test_a_fused_group_shares_one_global_scale(toy, tmp_path, out, method, family, stem, members):
    source = shutil.copytree(toy(family), tmp_path / "source")
    with editing(source) as tensors:
        largest = tensors[f"{stem}.{members[-1]}.weight"].mul_(10).abs().max().float()
    quantize(source, out, scope="all", method=method, layout="modelopt")
    written, matrices = tensors_of(out), decoded(out)
    for member in members:
        assert written[f"{stem}.{member}.weight_scale_2"] == largest / 2688
        assert relative_error(matrices[f"{stem}.{member}"], tensors[f"{stem}.{member}.weight"]) < 0.11


@pytest.mark.parametrize("method", ["rtn", "search", "modelopt"])
def test_block_scales_stay_in_the_range_that_marlin_holds(source, out, method):
    if method == "modelopt":
        pytest.importorskip("modelopt")
    with editing(source) as tensors:
        tensors[f"{EXPERT}.gate_proj.weight"][0, 0] = 1e4
        tensors[f"{EXPERT}.down_proj.weight"].zero_()
    result = quantize(source, out, method=method)
    written = tensors_of(out)
    scales = torch.cat([x.float().flatten() for name, x in written.items() if name.endswith("weight_scale")])
    assert scales.min() == 2**-6 and scales.max() == 448
    assert list(result.fallbacks.values()) == [(scales == 2**-6).sum()]
    assert written[f"{EXPERT}.down_proj.weight_scale_2"] == 1 and not decoded(out)[f"{EXPERT}.down_proj"].any()


def test_search_spends_its_precision_on_inputs_with_a_large_norm_gain(source, tmp_path):
    with editing(source) as tensors:
        tensors["model.layers.1.post_attention_layernorm.weight"][::16] = 30
    errors = {}
    for method in ("rtn", "search"):
        quantize(source, tmp_path / method, method=method)
        matrix = decoded(tmp_path / method)[f"{EXPERT}.up_proj"]
        errors[method] = relative_error(matrix[:, ::16], tensors[f"{EXPERT}.up_proj.weight"][:, ::16])
    assert errors["search"] < 0.5 * errors["rtn"]


@pytest.mark.parametrize("prefix", ["model.layers.2.", "mtp.", "model.mtp.layers.0."])
def test_mtp_layers_and_unknown_tensors_come_through(source, out, prefix):
    with editing(add_mtp_layer(source, prefix)) as tensors:
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = 7 + 0.001 * torch.arange(4)
        odd = {"step": torch.tensor(3), "a.empty": torch.empty(0, 4), "adapter.weight": torch.rand(8, 32)}
        tensors |= odd | {"model.layers.1.mask": torch.ones(3, dtype=torch.bool)}
    result = quantize(source, out, scope="all", include=["*kv_b_proj", "*_proj"])
    written = tensors_of(out)
    for name, tensor in tensors.items():
        if name.startswith(prefix) or "_proj" not in name:
            assert same_bits(written[name], tensor), name
    assert {"MTP layers", "unknown tensors"} <= {kind.what for kind in result.left_alone}
    assert json_of(out / "config.json")["num_nextn_predict_layers"] == 1


@pytest.mark.parametrize("stored", [0, 1])
def test_mtp_layers_that_the_config_miscounts_are_reported(source, out, stored):
    with editing_json((add_mtp_layer(source) if stored else source) / "config.json") as config:
        config["num_nextn_predict_layers"] = 1 - stored
    assert "MTP" in quantize(source, out, scope="mlp").warnings[0]
    assert json_of(out / "config.json")["num_nextn_predict_layers"] == stored


def test_side_files_arrive_byte_for_byte_and_are_never_run(source, out):
    sides = {"NOTICE.md": b"\xef\xbb\xbfcard\r\n", "modeling.py": b"raise SystemExit(9)", "figures/a.png": b"\0\1"}
    (source / "README.md").write_text("![A figure](figures/a.png)")
    others = {"pytorch_model.bin": b"pickle", "old/model.safetensors": b"old", ".git/HEAD": b"ref"}
    for name, data in (sides | others).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(data)
    result = quantize(source, out, validate=True, eval_samples=1, eval_seq_len=32)
    before, after = files_of(source), files_of(out)
    for name in [*sides, "tokenizer.json", "tokenizer_config.json", "generation_config.json"]:
        assert after[name] == before[name]
    assert not after.keys() & others and list(result.files_left_out) == ["old/model.safetensors", "pytorch_model.bin"]
    config = json_of(out / "config.json")
    routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    assert config.pop("quantization_config") and config == json_of(source / "config.json") | routing


def test_a_large_layer_is_cut_into_shards(toy, tmp_path, monkeypatch):
    quantize(toy(), tmp_path / "whole")
    monkeypatch.setattr(stages, "MAX_SHARD_BYTES", 100_000)
    quantize(toy(), tmp_path / "cut")
    whole, cut = tensors_of(tmp_path / "whole"), tensors_of(tmp_path / "cut")
    assert len(shards_of(tmp_path / "cut")) > 6 and whole.keys() == cut.keys()
    assert all(same_bits(whole[name], cut[name]) for name in whole)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("settings", SCHEMES, ids=str)
def test_the_gpu_and_the_cpu_write_the_same_files(toy, tmp_path, settings):
    source = toy(hidden_size=1024, intermediate_size=4608)  # tensors larger than the transfer buffer
    for device in ("cpu", "cuda"):
        assert not quantize(source, tmp_path / device, scope="all", method="rtn", device=device, **settings).fallbacks
    assert files_of(tmp_path / "cpu") == files_of(tmp_path / "cuda")
