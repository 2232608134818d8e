"""The layouts of GPTQ and AWQ, as a packer writes them that works on Python's integers."""

import shutil

import numpy as np
import pytest
import torch

from mlaquant import InputError, check, dequantize, generate, quantize, validate
from tests.helpers.oracles import sequences_of, token_kl, whole_model, with_weights
from tests.helpers.toys import editing, editing_json, json_of, tensors_of

EXPERT = "model.layers.1.mlp.experts.2.down_proj"
GPTQ, AWQ, AUTO_ROUND = ({"quant_method": name} for name in ("gptq", "awq", "auto-round"))


def words(rows, bits):
    """int32. Each row is one little-endian number."""
    numbers = (sum(code << bits * place for place, code in enumerate(row)) for row in rows.tolist())
    data = b"".join(number.to_bytes(rows.shape[1] * bits // 8, "little") for number in numbers)
    return torch.from_numpy(np.frombuffer(data, "<i4").reshape(len(rows), -1).copy())


def awq_words(rows):
    return words(rows.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)


def packed(source, folder, config, *, widths=(4, 4), less=0, awq=False, g_idx=None, size=32):
    """A copy whose experts and dense MLP are packed in the two `widths`, and the matrices that they stand for."""
    generator, matrices = torch.Generator().manual_seed(0), {}
    with editing(shutil.copytree(source, folder)) as tensors:
        for module in [x.removesuffix(".weight") for x in tensors if ".experts." in x or ".0.mlp." in x]:
            weight, bits = tensors.pop(f"{module}.weight").double().T, widths[".experts." not in module]
            groups = torch.arange(len(weight)) // size
            groups = groups[torch.randperm(len(groups), generator=generator)] if g_idx == "shuffled" else groups
            shape = int(groups.max()) + 1, weight.shape[1]
            zeros = torch.randint(2**bits, shape, generator=generator)
            scales = ((1 + torch.rand(shape, generator=generator)) * 0.3 / 2**bits).half()
            codes = (weight / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1).long()
            matrices[module] = ((codes - zeros[groups]) * scales[groups].double()).T
            parts = {
                "qweight": awq_words(codes) if awq else words(codes.T, bits).T.contiguous(),
                "qzeros": awq_words(zeros) if awq else words((zeros - less) % 2**bits, bits),
                "scales": scales,
            }
            if g_idx:  # as AutoGPTQ does, which gives every linear a bias
                parts |= {"g_idx": groups.int(), "bias": torch.zeros(shape[1]).half()}
            tensors |= {f"{module}.{part}": x for part, x in parts.items()}
    with editing_json(folder / "config.json") as fields:
        fields["quantization_config"] = config | {"bits": widths[0], "group_size": size}
    return folder, matrices


@pytest.mark.parametrize(
    "config, form",
    [
        (GPTQ | {"desc_act": True}, {"less": 1, "g_idx": "shuffled", "widths": (4, 8)}),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, {"g_idx": "plain", "widths": (3, 2)}),
        (AWQ | {"version": "GEMM"}, {"awq": True}),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, {"less": 1, "widths": (2, 3), "size": 96}),
        (AUTO_ROUND | {"packing_format": "auto_round"}, {"widths": (5, 6)}),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, {"awq": True, "size": 64}),
    ],
    ids=["act-order", "v2", "awq", "a partial group", "auto-round", "auto-round awq"],
)
def test_it_is_decoded_exactly(toy, tmp_path, out, config, form):
    folder, matrices = packed(toy(), tmp_path / "theirs", config, **form)
    assert dequantize(folder, out).decoded_matrices == len(matrices) == 15
    plain = tensors_of(out)
    assert all(torch.equal(plain[f"{module}.weight"], x.float().bfloat16()) for module, x in matrices.items())
    assert "quantization_config" not in json_of(out / "config.json")


@pytest.fixture(scope="module")
def act_order(toy, tmp_path_factory):
    return packed(toy(), tmp_path_factory.mktemp("gptq") / "theirs", GPTQ, less=1, g_idx="shuffled")


def test_it_is_validated_and_run(toy, act_order, text, out):
    folder, matrices = act_order
    model, ids = with_weights(whole_model(toy()), matrices), sequences_of(toy(), text, 2, 32)
    expected = float(token_kl(whole_model(toy())(ids).logits, model(ids).logits).mean())
    assert validate(folder, toy(), text=text, samples=2, seq_len=32).kl == pytest.approx(expected, rel=1e-3)
    dequantize(folder, out)
    assert len({tuple(generate(x, prompt="river", max_tokens=3).token_ids) for x in (folder, out)}) == 1


def test_check_gives_no_verdict_and_quantize_needs_a_format(act_order, refused, tmp_path):
    result = check(act_order[0])
    assert result.verdicts["vllm"].loads is None and "no rules" in result.findings[0].effect
    assert "to GPTQ INT4" in refused(act_order[0])
    assert any("Double rounding" in x for x in quantize(act_order[0], tmp_path / "ours", format="int4").warnings)


@pytest.mark.parametrize(
    "config, change, said",
    [
        ({}, {"g_idx": lambda x: x + 1}, "names groups beyond the 4"),
        ({}, {"qzeros": lambda x: x[:, :8].contiguous()}, "qzeros I32"),
        ({"checkpoint_format": "marlin"}, {}, "does not read"),
        (AWQ | {"version": "gemv"}, {}, "does not read"),
        (AWQ, {}, "qweight I32"),
    ],
)
def test_what_would_be_misread_is_refused(act_order, tmp_path, out, config, change, said):
    with editing(folder := shutil.copytree(act_order[0], tmp_path / "changed")) as tensors:
        tensors |= {f"{EXPERT}.{part}": edit(tensors[f"{EXPERT}.{part}"]) for part, edit in change.items()}
    with editing_json(folder / "config.json") as fields:
        fields["quantization_config"] |= config
    with pytest.raises(InputError, match=said):
        dequantize(folder, out)
