"""Block FP8 as the format of experts."""

from collections import Counter

import pytest
import torch

from mlaquant import check, quantize, validate
from mlaquant.algorithms.hessian import Hessian
from mlaquant.algorithms.solver import solve
from mlaquant.formats.fp8 import FP8, encode_blocks
from mlaquant.formats.registry import labelled_scheme
from tests.helpers.hessians import loss, random_gram
from tests.helpers.oracles import decode_fp8, relative_error
from tests.helpers.toys import json_of, same_bits, tensors_of

EXPERT = "model.layers.1.mlp.experts.2.up_proj"


def test_the_values_are_torchs():
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(torch.tensor(FP8.values), every, rtol=0, atol=0, equal_nan=True)


def test_the_stored_blocks_keep_what_the_feedback_gains():
    """The rows differ in size, and the second matrix of the fused group ends in a partial block."""
    torch.manual_seed(0)
    scheme, weight = labelled_scheme("fp8"), torch.randn(1, 168, 256) * 10 ** -torch.rand(168, 1)
    h, g = (Hessian(random_gram(size)[None], torch.tensor([0.05])) for size in (256, 168))
    results = [torch.cat([decode_fp8(*encode_blocks(x)) for x in weight[0].split(128)])]
    for side in (None, g):
        solved = solve(weight, h, side, scheme, Counter())
        (codes,), (scales,) = FP8.serialize(solved, [128, 40], scheme)
        results.append(decode_fp8(codes, scales))
        assert relative_error(results[-1], FP8.dequantize(solved, scheme)[0]) < 1e-4
    none, one, both = (loss(x - weight[0], h.matrix[0], g.matrix[0]) for x in results)
    assert both < 0.9 * one < 0.9**2 * none


def test_calibration_solves_experts_and_leaves_the_rest_to_nearest(toy, tmp_path, data):
    kl, stored = {}, {}
    for method, settings in (("rtn", {}), ("guided", data)):
        quantize(toy(), folder := tmp_path / method, format="fp8", method=method, rest="fp8", **settings)
        stored[method] = tensors_of(folder)
        assert check(folder, engine=["vllm", "sglang"]).passed
        got = decode_fp8(stored[method][f"{EXPERT}.weight"], stored[method][f"{EXPERT}.weight_scale"])
        assert relative_error(got, tensors_of(toy())[f"{EXPERT}.weight"]) < 0.05
        kl[method] = validate(folder, toy(), text=data["calibration"], samples=2, seq_len=64).kl
    differing = {name for name, x in stored["rtn"].items() if not same_bits(x, stored["guided"][name])}
    assert len(differing) == 4 * 3 * 2 and all(".experts." in name for name in differing)
    assert 0 < kl["guided"] < 1.5 * kl["rtn"]
    (group,) = json_of(folder / "config.json")["quantization_config"]["config_groups"].values()
    assert group["targets"] == ["Linear"] and group["weights"]["block_structure"] == [128, 128]


def test_one_layer_in_fp8_is_solved_beside_another_format(toy, out, data):
    source = toy(num_hidden_layers=3)
    result = quantize(source, out, format="int4", layer_format={"*.1.mlp.experts": "fp8"}, method="gptq", **data)
    stored = tensors_of(out)
    assert torch.frexp(stored[f"{EXPERT}.weight_scale"]).mantissa.item() == 0.5  # the solver's are powers of two
    assert "model.layers.2.mlp.experts.0.up_proj.weight_packed" in stored
    assert result.engines["vllm"].loads and result.engines["sglang"].loads


def test_experts_in_fp8_are_copied(release, out, data):
    source = release("deepseek_v32")
    result = quantize(source, out, format="fp8", **data)
    before, after = tensors_of(source), tensors_of(out)
    assert same_bits(after[f"{EXPERT}.weight"], before[f"{EXPERT}.weight"])
    assert same_bits(after[f"{EXPERT}.weight_scale"], before[f"{EXPERT}.weight_scale_inv"])
    assert result.carried_matrices == result.quantized_matrices and any("skipped" in x for x in result.warnings)


@pytest.mark.parametrize("flags, said", [(["--layout", "modelopt"], "holds NVFP4 only"), ([], "do not divide")])
def test_what_fp8_cannot_hold_is_refused(toy, refused, flags, said):
    assert said in refused(toy(moe_intermediate_size=64), "--format", "fp8", *flags)
