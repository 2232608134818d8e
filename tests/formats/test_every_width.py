"""Each width through every command, against transformers' model of the weights as the oracles decode them."""

import pytest

from mlaquant import check, merge, plan, quantize, split, validate
from mlaquant.runtime.weights import Weights
from tests.helpers.oracles import decoded, relative_error, sequences_of, token_kl, whole_model, with_weights
from tests.helpers.runtime_toys import expected_logits, followed, random_prompts, session_of
from tests.helpers.toys import editing_json, same_bits, tensors_of


@pytest.mark.parametrize(
    "format, group_size, held",
    [
        ("int2", 64, "int4"),
        ("int3", 128, "int4"),
        ("int4", 32, "int4"),
        ("int5", 32, "int8"),
        ("int6", 64, "int8"),
        ("int8", 128, "int8"),
        ("fp8", None, "fp8"),
    ],
)
def test_it_is_planned_checked_split_validated_and_run(toy, out, tmp_path, text, monkeypatch, format, group_size, held):
    settings = {"format": format, "group_size": group_size, "scope": "all", "engine": ["vllm"]}
    result = quantize(source := toy(qk_rope_head_dim=32), out, **settings)
    for given in (source, source / "config.json"):
        assert plan(given, **settings).output_bytes == pytest.approx(result.output_bytes, rel=0.01)

    checked = check(out, engine=["vllm"])
    assert checked.passed and not [x for x in checked.findings if x.rule.startswith(("scale", "weight", "tensor"))]
    assert check(out, sample=0).verdicts["sglang"].loads == (format in ("int4", "int8", "fp8"))

    split(out, tmp_path / "split", ranks=2, tp=1)
    codes = [name for name in tensors_of(tmp_path / "split/rank-01") if name.endswith(("weight", "packed"))]
    assert {name.split(".")[5] for name in codes if ".experts." in name} == {"2", "3"}
    merge(tmp_path / "split", tmp_path / "merged")
    before, after = tensors_of(out), tensors_of(tmp_path / "merged")
    assert before.keys() == after.keys() and all(same_bits(x, after[name]) for name, x in before.items())

    with editing_json(out / "config.json") as config:  # transformers' model rounds no inputs
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
    model, ids = with_weights(whole_model(source), decoded(out)), sequences_of(source, text, 2, 32)
    expected = token_kl(whole_model(source)(ids).logits, model(ids).logits).mean()
    assert validate(out, source, text=text, samples=2, seq_len=32).kl == pytest.approx(float(expected), rel=1e-3)

    stack, loaded = Weights.stack, []
    monkeypatch.setattr(Weights, "stack", lambda *arguments: loaded.append(x := stack(*arguments)) or x)
    prompts, rests = random_prompts(20), [[5, 6]]
    assert relative_error(followed(session_of(out), prompts, rests), expected_logits(model, prompts, rests)) < 1e-5
    assert {x.format for x in loaded if x.shape[0] > 1} == {held}
