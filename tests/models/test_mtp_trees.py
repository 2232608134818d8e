"""`--quantize-mtp` on the families whose MTP layers lie in a tree of their own."""

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import rms_norm

from mlaquant import check, dequantize, plan, quantize, validate
from tests.helpers.named import add_draft, make_named
from tests.helpers.oracles import relative_error, sequences_of
from tests.helpers.releases import judge, plain_tensors
from tests.helpers.shrunk import make_shrunk
from tests.helpers.toys import editing, editing_json, tensors_of

JOB = {"quantize_mtp": True, "device": "cpu"}
DRAFTS = {
    "deepseek_v4": ("mtp.0.ffn.experts.1.w3", {"format": "nvfp4a16"}),
    "mimo_v2_flash": ("model.mtp.layers.0.mlp.up_proj", {"format": "int4", "scope": "mlp"}),
    "qwen3_5_moe": ("mtp.layers.0.mlp.experts.1.up_proj", {"format": "int4"}),
}


def errors_of(folder):
    found = check(folder, sample=0, engine="vllm").findings
    return [x.rule for x in found if x.severity == "error" or x.rule.startswith(("tensor", "ignore", "mtp-ignore"))]


@pytest.mark.parametrize("name", DRAFTS)
def test_the_draft_is_quantized_under_its_own_names(release, out, text, name):
    source, (module, settings) = release(name), DRAFTS[name]
    result = quantize(source, out, **settings, **JOB)
    assert f"{module}.weight_scale" in tensors_of(out) and errors_of(out) == [] and result.engines["vllm"].loads
    assert "--speculative-config" in result.engines["vllm"].command
    for planned in (plan(source, **settings, **JOB), plan(source / "config.json", **settings, **JOB)):
        assert planned.quantized_matrices >= result.quantized_matrices
    assert validate(out, source, text=text, samples=1, seq_len=32, device="cpu").passed
    dequantize(out, out.with_name("plain"))
    before, after = plain_tensors(source), tensors_of(out.with_name("plain"))
    assert after.keys() == before.keys()
    assert all(relative_error(after[key], before[key]) < 0.12 for key in before if "mtp" in key)


@pytest.mark.parametrize("settings", [{"format": "int4", "scope": "all"}, {"rest": "fp8"}], ids=["packed", "fp8"])
def test_mimos_draft_keeps_the_projection_that_vllm_builds_in_bf16(release, out, settings):
    quantize(release("mimo_v2_flash"), out, method="rtn", **settings, **JOB)
    draft = "model.mtp.layers.0.self_attn"
    assert errors_of(out) == [] and f"{draft}.q_proj.weight_scale" in tensors_of(out)
    assert {x.dtype for name, x in tensors_of(out).items() if name.startswith(f"{draft}.o_proj")} == {torch.bfloat16}

    with editing(out) as tensors:
        del tensors[f"{draft}.o_proj.weight"]
        own = {name: x for name, x in tensors.items() if name.startswith("model.layers.1.self_attn.o_proj")}
        tensors |= {name.replace("model.layers.1.self_attn", draft): x.clone() for name, x in own.items()}
    assert "mtp-quantized" in errors_of(out)


@pytest.mark.parametrize("quantize_mtp", [False, True])
def test_v4_speculates_in_the_engine_that_builds_its_drafts_format(release, out, quantize_mtp):
    result = quantize(release("deepseek_v4"), out, format="nvfp4a16", quantize_mtp=quantize_mtp, device="cpu")
    assert ("--speculative-config" in result.engines["vllm"].command) == quantize_mtp
    assert any("MXFP4" in problem for problem in result.engines["sglang"].problems) == quantize_mtp
    assert quantize_mtp or "--speculative-algorithm EAGLE" in result.engines["sglang"].command  # it refuses NEXTN
    found = [x.severity for x in check(out, sample=0, engine="sglang").findings if x.rule == "mtp-quantized"]
    assert ("error" in found) == quantize_mtp
    assert not any("speculation will not work" in warning for warning in result.warnings)


def test_qwen3_next_states_no_count_of_its_drafts(tmp_path, out):
    source = make_shrunk(tmp_path / "source", "qwen3_next", hidden_size=128, moe_intermediate_size=128)
    tensors = tensors_of(source)
    draft = {
        key.replace("model.", "mtp."): x.clone() for key, x in tensors.items() if key.startswith("model.layers.0.")
    }
    save_file(tensors | draft | {"mtp.fc.weight": torch.ones(128, 256).bfloat16()}, source / "model.safetensors")
    quantize(source, out, format="int4", method="rtn", **JOB)
    assert "mtp.layers.0.mlp.experts.1.up_proj.weight_packed" in tensors_of(out)
    assert [rule for rule in errors_of(out) if rule != "family-class"] == []


def test_qwen4s_draft_is_quantized_from_its_stacks(tmp_path, out):
    pytest.importorskip("transformers.models.qwen4_exp")
    source = add_draft(make_named(tmp_path / "source", "qwen4_exp"))
    result = quantize(source, out, format="int4", method="rtn", **JOB)
    assert errors_of(out) == [] and "--speculative-config" in result.engines["vllm"].command
    dequantize(out, plain := tmp_path / "plain")
    before, after, experts = tensors_of(source), tensors_of(plain), "mtp.layers.0.mlp.experts"
    assert f"{experts}.1.down_proj.weight_packed" in tensors_of(out)
    assert 0 < relative_error(after[f"{experts}.1.down_proj.weight"], before[f"{experts}.down_proj"][1]) < 0.12
    assert all(torch.equal(x, after[key]) for key, x in before.items() if ".experts." not in key)


def test_check_holds_such_a_draft_against_the_ignore_list(release, out):
    quantize(release("qwen3_5_moe"), out, format="int4", **JOB)
    with editing_json(out / "config.json") as config:
        config["quantization_config"]["ignore"].append("re:mtp.*")
    assert "mtp-ignore" in errors_of(out)


@pytest.mark.parametrize("name", ["mimo_v2_flash", "qwen3_5_moe"])
def test_the_draft_is_calibrated_on_its_own_inputs(release, out, data, name):
    source, is_qwen = release(name), name == "qwen3_5_moe"
    quantize(source, out, format="nvfp4", layout="modelopt", scope="all", method="guided", **data, **JOB)
    layer = "mtp.layers.0." if is_qwen else "model.mtp.layers.0."
    own = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"]
    names = own if is_qwen else [layer + x for x in ("enorm", "hnorm", "eh_proj")]
    weights = {key.removesuffix(".weight"): x.float() for key, x in plain_tensors(source).items()}
    model, ids = judge(source).model, sequences_of(source, data["calibration"], 6, 64)

    def norm(x, module):
        return rms_norm(x, (128,), weights[module] + is_qwen, 1e-6)

    tokens, states = model.embed_tokens(ids.flatten().roll(-1))[:-1], model(ids)[0].flatten(0, 1)[:-1]
    joined = torch.cat([norm(tokens, names[0]), norm(states, names[1])], -1) @ weights[names[2]].T
    largest = float(norm(joined, f"{layer}input_layernorm").abs().max())
    assert float(tensors_of(out)[f"{layer}self_attn.q_proj.input_scale"]) == pytest.approx(largest / 2688, rel=0.03)
    assert errors_of(out) == []


def test_v4s_draft_is_calibrated_on_each_stream(release, out, data):
    source = release("deepseek_v4")
    quantize(source, out, format="nvfp4", scope="all", method="rtn", allow_unloadable=True, **data, **JOB)
    weights = {key.removeprefix("mtp.0."): x.float() for key, x in plain_tensors(source).items() if "mtp" in key}
    model, ids, last = judge(source).model, sequences_of(source, data["calibration"], 6, 64), []
    model.layers[-1].register_forward_hook(lambda _, __, streams: last.append(streams.flatten(0, 1)[:-1]))
    model(ids)

    def norm(x, name):
        return rms_norm(x, (128,), weights[f"{name}.weight"], 1e-6)

    token = norm(model.embed_tokens(ids.flatten().roll(-1))[:-1], "enorm") @ weights["e_proj.weight"].T
    streams = norm(last[0], "hnorm") @ weights["h_proj.weight"].T + token[:, None]
    *_, joined = model.layers[1].attn_hc(streams[None])  # the toy's draft has that layer's weights
    largest = float(norm(joined, "attn_norm").abs().max())
    assert float(tensors_of(out)["mtp.0.attn.wq_a.input_scale"]) == pytest.approx(largest / 2688, rel=0.03)
