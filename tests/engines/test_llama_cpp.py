"""What we say of llama.cpp, against what it did in scripts/test-engines."""

import json
import runpy
import shlex

import pytest

from mlaquant import InputError, plan, quantize
from tests.helpers.processes import ROOT
from tests.helpers.toys import FAMILIES, add_mtp_layer, editing_json, make_toy

CASES = runpy.run_path(ROOT / "scripts/engines/cases.py")["CASES"]
RESULTS = map(json.loads, (ROOT / "scripts/engines/results/llama_cpp.jsonl").read_text().splitlines())
SERVED = {x["case"]: x["works"] for x in RESULTS if CASES[x["case"]].family in FAMILIES and not CASES[x["case"]].damage}


def verdict(source, **settings):
    return plan(source, allow_unloadable=True, **settings).engines["llama.cpp"]


@pytest.mark.parametrize("name", SERVED)
def test_the_verdict_is_what_the_engine_did(toy, tmp_path, name):
    case = CASES[name]
    source = toy(case.family)
    if case.draft or "exclude" in case.options:
        source = add_mtp_layer(make_toy(tmp_path, case.family, num_hidden_layers=3))
    assert verdict(source, **case.options).loads is SERVED[name]


def test_weights_alone_keep_their_activations_on_blackwell(toy):
    converting, starting = map(shlex.split, verdict(toy()).command.split("&&"))
    assert converting == ["python", "convert_hf_to_gguf.py", "$MODEL", "--outfile", "model.gguf"]
    assert starting == ["GGML_CUDA_MMQ_PREC=q8", "llama-server", "-m", "model.gguf"]
    assert "GGML" not in verdict(toy(), format="nvfp4").command


def test_int4_loads_at_full_size(toy):
    (note,) = verdict(toy(), format="int4").notes
    assert "into BF16" in note


def test_its_blocks_must_divide_the_inputs(toy, tmp_path):
    (path := tmp_path / "model.json").write_bytes((toy() / "config.json").read_bytes())
    with editing_json(path) as config:
        config["moe_intermediate_size"] = 96
    (problem,) = verdict(path).problems
    assert "blocks of 64" in problem and "down_proj" in problem


def test_only_naming_it_makes_its_limits_an_error(toy, out):
    with pytest.raises(InputError, match=r"llama\.cpp: .*--scope mlp"):
        quantize(toy(), out, method="rtn", scope="all", engine=["llama.cpp"])
    assert quantize(toy(), out, method="rtn", scope="all").engines["llama.cpp"].loads is False
