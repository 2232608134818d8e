"""Which engines load a result, and the refusals when the target is named."""

import pytest

from mlaquant import InputError, plan, quantize
from mlaquant.utils.engine_names import SERVERS
from tests.helpers.toys import editing_json, json_of

ALL = {"vllm", "sglang", "ktransformers", "transformers"}
BOTH, INT4, W4A4 = set(SERVERS), {"format": "int4"}, {"format": "nvfp4"}
ONE_PLAIN_LAYER = {"exclude": ["model.layers.0"]}


def verdicts(source, **settings):
    return plan(source, allow_unloadable=True, **settings).engines


@pytest.fixture
def sized(toy, tmp_path):
    """A function that gives the config file of a toy in other sizes."""

    def get(family="deepseek_v3", **sizes):
        (path := tmp_path / "model.json").write_bytes((toy(family) / "config.json").read_bytes())
        with editing_json(path) as config:
            config |= sizes
        return path

    return get


@pytest.mark.parametrize(
    "family, settings, loading",
    [
        ("deepseek_v3", {}, BOTH),
        ("deepseek_v3", {"layout": "compressed-tensors"}, BOTH),
        ("deepseek_v3", W4A4 | {"layout": "compressed-tensors"}, {"vllm"}),
        ("deepseek_v3", W4A4, ALL - {"transformers"}),
        ("deepseek_v3", W4A4 | {"layout": "modelopt", "rest": "fp8"}, BOTH),
        ("deepseek_v3", INT4, ALL),
        ("deepseek_v3", INT4 | {"scope": "all"}, ALL - {"ktransformers"}),
        ("deepseek_v3", INT4 | {"rest": "fp8"}, ALL - {"ktransformers"}),
        ("deepseek_v3", INT4 | {"group_size": 64}, ALL - {"ktransformers"}),
        ("deepseek_v3", {"include": ["*kv_b_proj"]}, {"vllm"}),
        ("deepseek_v3", INT4 | {"include": ["*kv_b_proj"]}, ALL - {"ktransformers"}),
        ("deepseek_v3", {"eplb": True, "ep": 2}, BOTH),
        ("deepseek_v3", {"layout": "compressed-tensors", "eplb": True}, {"sglang"}),
        ("deepseek_v3", {"tp": 4}, {"vllm"}),
        ("deepseek_v3", {"tp": 4, "ep": 4}, BOTH),
        ("deepseek_v3", {"tp": 4, "ep": 2}, {"sglang"}),
        ("deepseek_v3", {"tp": 2, "ep": 3}, set()),
        ("deepseek_v3", {"ep": 3}, {"vllm"}),  # SGLang divides the MLPs among all three
        ("deepseek_v3", {"ep": 16, "scope": "mlp"}, {"vllm"}),
        ("qwen3_moe", {"ep": 3}, BOTH),
        ("qwen3_moe", INT4 | ONE_PLAIN_LAYER, BOTH),
        ("qwen3_moe", ONE_PLAIN_LAYER | {"eplb": True, "ep": 2}, set()),
        ("granitemoe", INT4, BOTH),
        ("granitemoe", {"ep": 2}, {"vllm"}),
        ("granitemoe", {"tp": 2, "eplb": True}, set()),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_verdicts(toy, family, settings, loading):
    engines = verdicts(toy(family), **settings)
    assert {engine for engine in ALL if engines[engine].loads} == loading
    assert all(bool(x.command) == (x.loads is not False) == (not x.problems) for x in engines.values())


def test_sglang_divides_an_expert_by_tp_over_ep(sized):
    source = sized(num_attention_heads=8, num_key_value_heads=8)
    assert verdicts(source, tp=8, ep=4)["sglang"].loads
    assert "not 32" in verdicts(source, tp=8, ep=2)["sglang"].problems[0]


def test_repeated_kv_heads_stay_whole_under_block_fp8(sized):
    qwen3_30b = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    assert all(verdicts(sized("qwen3_moe", **qwen3_30b), rest="fp8", tp=8, ep=8)[x].loads for x in SERVERS)
    narrow = verdicts(sized("qwen3_moe", **qwen3_30b | {"head_dim": 64}), rest="fp8", tp=8, ep=8)
    assert "k_proj has 64 outputs on each of 4 ranks" in narrow["vllm"].problems[0]


def test_other_kernels_step_in_where_marlin_does_not_fit(sized):
    engines = verdicts(sized(hidden_size=96), **INT4)
    assert engines["vllm"].loads and not engines["vllm"].flags
    assert engines["sglang"].flags == ["--moe-runner-backend triton"]
    engines = verdicts(sized(hidden_size=96))
    assert engines["vllm"].flags == ["--moe-backend humming"] and not engines["sglang"].loads


def test_sglangs_int4_linears_need_whole_tiles(sized):
    engines = verdicts(sized("deepseek_v2", intermediate_size=10944), **INT4, scope="mlp", tp=2)
    assert engines["vllm"].loads and "5472 inputs" in engines["sglang"].problems[0]


@pytest.mark.parametrize(
    "settings, layout",
    [
        ({}, "modelopt"),
        ({"engine": "sglang"}, "compressed-tensors"),
        ({"engine": "sglang", "eplb": True}, "modelopt"),
        ({"rest": "fp8"}, "compressed-tensors"),
    ],
    ids=str,
)
def test_sglang_gets_the_layout_or_the_flag_that_keeps_activations_whole(toy, settings, layout):
    planned = plan(toy(), **settings)
    assert planned.recipe["layout"] == layout
    assert planned.engines["sglang"].flags == ["--moe-runner-backend marlin"] * (layout == "modelopt")


def test_what_no_engine_loads_is_written_only_on_demand(release, refused, run, out):
    source, flags = release("deepseek_v4"), ["--format", "int4", "--method", "rtn"]
    assert "--allow-unloadable" in refused(source, *flags)
    with pytest.raises(InputError, match="would not load"):
        plan(source, format="int4")
    result = run("quantize", source, out, *flags, "--allow-unloadable", code=1).json
    assert not any(x["loads"] for x in result["engines"].values()) and json_of(out / "mlaquant.json")["complete"]


def test_an_unknown_verdict_is_refused_only_for_a_named_engine(toy):
    described = {"family": {"attention": "mla"}}
    assert [plan(toy(), **described).engines[engine].loads for engine in SERVERS] == [None, None]
    with pytest.raises(InputError, match=r"vllm: .* is not known"):
        plan(toy(), **described, engine="vllm")


def test_sglang_must_not_fold_packed_shared_experts_into_plain_ones(toy, out):
    verdict = quantize(toy(), out, scope="mlp", exclude=["*.experts"]).engines["sglang"]
    assert verdict.flags == ["--disable-shared-experts-fusion"] and verdict.flags[0] in verdict.notes[0]


@pytest.mark.parametrize(
    "settings, folds", [({}, False), ({"format": "int4"}, False), ({"rest": "fp8"}, False), ({"scope": "mlp"}, True)]
)
def test_sglang_may_fold_the_shared_experts_of_glm_4_5_only_if_they_are_packed_too(toy, settings, folds):
    command = plan(toy("glm4_moe"), **settings).engines["sglang"].command
    assert ("--disable-shared-experts-fusion" not in command) == folds


def test_a_choice_that_one_engine_cannot_load_works_and_warns(toy, run, out):
    assert "Warning: sglang will not load" in run("quantize", toy(), out, "--include", "*kv_b_proj").err


@pytest.mark.parametrize(
    "flags, cause, way_out",
    [
        ("--engine sglang --include *kv_b_proj", "kv_b_proj", "--format int4 --group-size 32"),
        ("--engine vllm --engine TRANSFORMERS", "modelopt layout", "--format int4"),
        ("--engine ktransformers", "sglang-kt", "--format int4 --group-size 32"),
        ("--engine vllm --eplb --layout compressed-tensors", "EPLB", "--layout modelopt"),
        ("--engine sglang --tp 4", "not 32", "--ep"),
        ("--format int4 --group-size 128 --tp 2", "down_proj has 64 inputs", "--group-size 64"),
        ("--tp 3", "attention heads", "--tp"),
    ],
)
def test_a_named_target_that_would_not_load_is_refused(toy, refused, flags, cause, way_out):
    message = refused(toy(), *flags.split())
    assert cause in message and way_out in message


def test_a_width_that_the_group_does_not_divide(toy, refused, run, out):
    source, flags = toy("deepseek_v2", intermediate_size=10944), ["--format", "int4", "--scope", "mlp"]
    message = refused(source, *flags, "--group-size", 128)
    assert "model.layers.0.mlp.down_proj has 10944 inputs" in message and "--group-size 64" in message
    message = refused(source, *flags, "--group-size", 64, "--tp", 2)
    assert "5472 inputs" in message and "--group-size 32" in message and "--group-size 64" not in message
    run("quantize", source, out, *flags, "--group-size", 128, "--exclude", "model.layers.0.mlp.down_proj")
