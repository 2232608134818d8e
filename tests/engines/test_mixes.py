"""The engines' rules for checkpoints with several formats."""

import random

import pytest

from mlaquant import Recipe, check, plan, quantize
from mlaquant.checkpoint.location import locate
from mlaquant.engines import group_verdicts, needs_one_format
from mlaquant.formats.registry import labelled_scheme
from mlaquant.quantization.assignment import misfit
from mlaquant.quantization.plan import make_plan, open_source
from mlaquant.quantization.preflight import require_sound_plan
from mlaquant.utils.engine_names import SERVERS
from tests.helpers.toys import editing_json

LABELS = ["nvfp4a16", "int4-g32", "int4-g128", "int8-g64", "int3-g32", "w4a8", "fp8", "bf16"]
BOTH, SECOND, UNFOLD = list(SERVERS), "model.layers.2.mlp.experts", "--disable-shared-experts-fusion"


@pytest.mark.parametrize(
    "mix, settings, loading",
    [
        ({SECOND: "int8", "*.o_proj": "nvfp4a16"}, {}, BOTH),
        ({SECOND: "int4-g64"}, {}, BOTH),
        ({SECOND: "fp8"}, {}, BOTH),
        ({SECOND: "fp8"}, {"tp": 2}, []),
        ({SECOND: "int4-g128"}, {"tp": 2}, []),
        ({SECOND: "int4-g128"}, {"tp": 2, "ep": 2}, BOTH),
        ({SECOND: "int3"}, {}, ["vllm"]),
        ({"*.1.*.o_proj": "int6"}, {}, ["vllm"]),
        ({SECOND: "int4-g64"}, {"tp": 2, "eplb": True}, []),
        ({SECOND: "fp8"}, {"tp": 2, "eplb": True}, []),
        ({"*.o_proj": "int8"}, {"tp": 2, "eplb": True}, BOTH),
        ({"*.experts": "int5"}, {"tp": 2, "eplb": True}, []),
        ({"*.kv_b_proj": "nvfp4a16"}, {}, ["vllm"]),
        ({"*.shared_experts.up_proj": "fp8"}, {}, ["vllm"]),
        ({"*.shared_experts.up_proj": "fp8", "*.shared_experts.down_proj": "int8"}, {}, BOTH),
    ],
    ids=str,
)
def test_verdicts(toy, mix, settings, loading):
    source = toy(num_hidden_layers=3)
    engines = plan(source, format="int4", layer_format=mix, allow_unloadable=True, **settings).engines
    assert [name for name in SERVERS if engines[name].loads] == loading
    assert engines["ktransformers"].loads is False


def test_no_server_takes_a_head_in_block_fp8(toy, refused):
    assert "block scales of lm_head" in refused(toy(vocab_size=384), "--layer-format", "lm_head=fp8")


def test_sglang_gets_no_backend_that_a_layer_refuses(toy):
    source = toy(num_hidden_layers=3)
    settings = {"layout": "modelopt", "method": "rtn", "calibration": "self"}
    assert "marlin" in plan(source, layer_format={"*.o_proj": "fp8"}, **settings).engines["sglang"].command
    assert "marlin" not in plan(source, layer_format={SECOND: "fp8"}, **settings).engines["sglang"].command
    narrow = {"format": "int4", "tp": 4}  # Marlin has no tile for 32 inputs, and Triton takes no INT8
    assert plan(source, layer_format={"*.q_b_proj": "int8"}, **narrow).engines["sglang"].flags
    assert not plan(source, layer_format={SECOND: "int8"}, **narrow).engines["sglang"].command


def test_sglang_takes_packed_shared_experts_of_glm_4_5_only_folded(toy):
    def loads(**settings):
        return plan(toy("glm4_moe"), format="int4", scope="mlp", **settings).engines["sglang"].loads

    assert loads() and not loads(tp=2, ep=2) and not loads(layer_format={"*.experts": "int8"})


def test_another_tools_mix_keeps_sglang_from_folding_by_a_flag(toy, out):
    quantize(toy(), out, format="int4", layer_format={"*.shared_experts": "int8"}, method="rtn")
    assert not check(out).verdicts["sglang"].flags
    with editing_json(out / "config.json") as config:
        own = config["quantization_config"]
        own["ignore"] = [name for name in own["ignore"] if "9999" not in name]
    assert check(out).verdicts["sglang"].flags == [UNFOLD]
    with editing_json(out / "config.json") as config:
        config["quantization_config"]["format"] = "mixed-precision"
    verdicts = check(out).verdicts
    assert verdicts["vllm"].loads and "top-level format" in verdicts["sglang"].problems[0]


@pytest.mark.parametrize("engine", SERVERS)
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "granitemoe", "kimi_linear", "qwen3_5_moe"])
def test_choices_that_an_engine_takes_one_by_one_it_takes_together(toy, release, family, engine):
    is_release = family in ("kimi_linear", "qwen3_5_moe")
    source = open_source(locate(release(family, quantized=False) if is_release else toy(family, num_hidden_layers=3)))
    draw = random.Random(family + engine)
    for sizes in ({}, {"tp": 2}, {"tp": 2, "ep": 2}):
        base = make_plan(source, Recipe(format="int4", scope="all", allow_unloadable=True, **sizes)).deployment
        assert not needs_one_format(base, [engine]) and needs_one_format(base, ["ktransformers"])
        units, mix = {}, {}
        for module, shape in base.quantized.items():
            unit = module.rpartition(".")[0] if "shared_expert" in module else base.architecture.scheme_group(module)
            units.setdefault(unit, {})[module] = shape
        for unit, shapes in units.items():
            for label in draw.sample(LABELS, len(LABELS)):
                scheme = labelled_scheme(label, "compressed-tensors")
                stored = not any(misfit(module, source.weights[f"{module}.weight"], scheme) for module in shapes)
                if stored and group_verdicts(base, shapes, scheme)[engine].loads:
                    mix[unit] = label
                    break
        assert mix.keys() == units.keys() and len(set(mix.values())) > 2
        require_sound_plan(make_plan(source, Recipe(layer_format=mix, engine=[engine], **sizes)))
