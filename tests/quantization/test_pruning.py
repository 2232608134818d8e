"""--prune, and validating a pruned model against its parent."""

import re
import shutil

import pytest
import torch

from mlaquant import InputError, check, dequantize, plan, quantize, validate
from mlaquant.calibrate import passes
from mlaquant.calibrate.saliency import Saliency
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.pruned import routed_layers, without_experts
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.layerwise.model import StreamedModel
from tests.helpers.interrupting import interrupt
from tests.helpers.oracles import expert_inner, sequences_of, token_kl, traced, watched
from tests.helpers.releases import FOUR_BIT, judge
from tests.helpers.shrunk import make_shrunk
from tests.helpers.toys import add_mtp_layer, editing, editing_json, json_of, make_toy, shards_of, tensors_of

SIZES = {"samples": 3, "seq_len": 48}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Two MoE layers and an MTP layer, with 8 experts in 2 groups."""
    sizes = {"num_hidden_layers": 3, "n_routed_experts": 8, "n_group": 2, "moe_intermediate_size": 32}
    return add_mtp_layer(make_toy(tmp_path_factory.mktemp("parent"), **sizes))


@pytest.fixture(scope="module")
def pruned(parent, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned") / "out"
    assert quantize(parent, folder, prune="25%", **data).passed
    return folder


def kept_of(folder):
    return {int(layer): kept for layer, kept in json_of(folder / "mlaquant.json")["kept_experts"].items()}


def prune_files(source, folder, kept):
    """As other tools do it. Layers that `kept` lacks stay as they are."""
    with editing(shutil.copytree(source, folder)) as tensors:
        for layer, experts in kept.items():
            block = f"model.layers.{layer}.mlp."
            old = {name: tensors.pop(name) for name in list(tensors) if name.startswith(f"{block}experts.")}
            for new, expert in enumerate(experts):
                for matrix in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
                    tensors[f"{block}experts.{new}.{matrix}"] = old[f"{block}experts.{expert}.{matrix}"]
            tensors |= {name: x[experts] for name, x in tensors.items() if name.startswith(f"{block}gate.")}
    with editing_json(folder / "config.json") as config:
        config["n_routed_experts"] = len(experts)
    return folder


def test_each_group_keeps_the_experts_that_add_most_in_transformers(parent, pruned, data):
    model = judge(parent)
    _, seen = watched(model, sequences_of(parent, data["calibration"], data["samples"], data["seq_len"]))
    for layer in (1, 2):
        experts, scores = model.get_submodule(name := f"model.layers.{layer}.mlp.experts"), torch.zeros(8)
        (inputs, routes, weights), _ = seen[name]
        for expert in range(8):
            outputs = expert_inner(experts, expert, inputs) @ experts.down_proj[expert].T
            scores[expert] = ((weights * (routes == expert)).sum(1, keepdim=True) * outputs).detach().square().sum()
        worst = (scores.view(2, 4).argmin(1) + torch.tensor([0, 4])).tolist()
        assert kept_of(pruned)[layer] == [expert for expert in range(8) if expert not in worst]


def test_the_mtp_layer_is_scored_on_its_own_inputs(parent, data, tmp_path, out):
    with editing(source := shutil.copytree(parent, tmp_path / "source")) as tensors:
        for expert in (1, 6):
            tensors[f"model.layers.3.mlp.experts.{expert}.down_proj.weight"].zero_()
        tensors["model.layers.3.mlp.gate.e_score_correction_bias"].zero_()
    quantize(source, out, prune=0.25, method="search", **data)
    assert kept_of(out)[3] == [0, 2, 3, 4, 5, 7]


def test_the_output_is_that_of_a_source_which_was_pruned_beforehand(parent, pruned, data, tmp_path, out):
    quantize(prune_files(parent, tmp_path / "source", kept_of(pruned)), out, **data)
    assert shards_of(out) == shards_of(pruned)
    assert json_of(out / "config.json") == json_of(pruned / "config.json")
    card = (pruned / "README.md").read_text()
    assert "This model is pruned" in card and "--prune 25%" in card and "pruned" not in (out / "README.md").read_text()


def test_plan_gives_the_sizes_without_scores(parent, pruned):
    written = sum(map(len, shards_of(pruned).values()))
    for source in (parent, parent / "config.json"):
        whole, result = plan(source), plan(source, prune="30%")
        assert result.output_bytes == pytest.approx(written, rel=0.01) and result.recipe["prune"] == "25%"
        assert result.source_bytes == whole.source_bytes and result.needs.self_text
    assert plan(parent, prune="35%", tp=4, ep=4).recipe["prune"] == "50%"


def test_many_experts_are_pruned_to_a_multiple_of_four(parent, tmp_path):
    with editing_json(path := shutil.copyfile(parent / "config.json", tmp_path / "model.json")) as config:
        config |= {"n_routed_experts": 256, "n_group": 1, "topk_group": 1}
    assert plan(path, prune="30%").recipe["prune"] == f"{76 / 256:.3%}"


def test_vllm_is_not_said_to_route_a_count_that_its_kernel_lacks(release):
    source, settings = release("deepseek_v4"), {"format": FOUR_BIT["deepseek_v4"]}
    assert plan(source, prune="50%", **settings).engines["vllm"].loads
    with pytest.raises(InputError, match="built for 2 or 4 experts, but not for 3"):
        plan(source, prune="25%", engine=["vllm"], **settings)


def test_a_stopped_job_scores_no_layer_twice(parent, pruned, data, out, monkeypatch):
    scored, real = [], Saliency.scores
    monkeypatch.setattr(Saliency, "scores", lambda self, layer: (scored.append(layer), real(self, layer))[1])
    monkeypatch.setattr(passes, "SAVE_SECONDS", 0)
    interrupt(parent, out, "layer 1", prune="25%", **data)
    assert scored == [0, 1]
    interrupt(parent, out, "embeddings and head", prune="25%", **data)
    shutil.rmtree(out.with_name("out.mlaquant-work"))
    quantize(parent, out, prune="25%", **data)
    assert quantize(parent, out, prune="25%", **data).nothing_to_do and shards_of(out) == shards_of(pruned)
    for other in ({"prune": "50%"}, {"prune": "25%", "samples": 2}, {"prune": "25%", "scope": "mlp"}, {}):
        with pytest.raises(InputError, match="--overwrite"):
            quantize(parent, out, **data | other)
    assert scored == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prune", "25"], "such as 25%"),
        (["--prune", "-5%"], "such as 25%"),
        (["--prune", "5%"], "none of the 8 experts.*2 equal groups.*from 25% to 50%"),
        (["--prune", "75%"], "all but 2 of the 8 experts: each token takes 2"),
        (["--prune", "25%", "--ranks", "8"], "8 expert-parallel ranks.*Drop --prune"),
        (["--prune", "25%", "--calibration", "none"], "--prune needs calibration data"),
    ],
)
def test_what_cannot_be_pruned_is_refused_by_its_cause(parent, refused, flags, words):
    assert re.search(words, refused(parent, *flags))


def test_validate_measures_our_output_against_its_parent(parent, pruned, text, tmp_path):
    result = validate(pruned, parent, text=text, report=str(tmp_path / "report.html"), **SIZES)
    assert not result.faults and any("pruned, to 6 of 8" in warning for warning in result.warnings)
    assert max(error for layer in result.details.experts for error in layer.error) < 0.5
    assert f"{result.kl:.4g}" in (pruned / "README.md").read_text()


@torch.no_grad()
def test_validate_finds_the_experts_of_another_tools_pruning(parent, text, tmp_path):
    kept = {1: [3, 0, 2, 7, 4, 5], 2: [1, 2, 3, 4, 6, 7]}
    other = prune_files(parent, tmp_path / "other", kept)
    result, ids = validate(other, parent, text=text, **SIZES), sequences_of(parent, text, *SIZES.values())
    (expected, _, before), (logits, _, after) = (traced(judge(x), ids) for x in (parent, other))
    assert result.passed and not result.own_reference and not result.smoke_test
    assert result.kl == pytest.approx(float(token_kl(expected, logits).mean()), rel=1e-3)
    shared = torch.tensor(kept[1])[after[1]][:, :, None] == before[1][:, None]
    assert result.layers[1].router_agreement == pytest.approx(float(shared.sum() / before[1].numel()))

    with editing(other) as tensors:  # two experts change places, and the router does not follow
        first, second = (f"model.layers.2.mlp.experts.{x}.up_proj.weight" for x in (0, 1))
        tensors[first], tensors[second] = tensors[second], tensors[first]
    assert "layers.2.mlp.experts" in validate(other, parent, text=text, **SIZES).faults["weights"]
    with editing(other) as tensors:
        tensors["model.layers.2.mlp.gate.weight"].normal_(0, 0.1)
    with pytest.raises(InputError, match=r"not made from.*layers\.2\.mlp\.gate\.weight"):
        validate(other, parent, text=text, **SIZES)


def test_an_mtp_layer_that_another_tool_did_not_prune_is_left_out(parent, tmp_path, out):
    other = prune_files(parent, tmp_path / "other", {x: [0, 1, 2, 4, 5, 6] for x in (1, 2)})
    result = quantize(other, out, method="rtn")
    assert result.check.passed and any("still has 8 experts" in warning for warning in result.warnings)
    assert not json_of(out / "config.json")["num_nextn_predict_layers"]
    assert {name.split(".")[2] for name in tensors_of(out) if ".layers." in name} == {"0", "1", "2"}
    found = check(other, engine=["vllm"])
    assert found.passed and "mtp-missing" in {finding.rule for finding in found.findings}
    assert "--speculative-config" not in found.verdicts["vllm"].command
    with editing_json(other / "config.json") as config:
        config["num_nextn_predict_layers"] = 0
    assert not check(other, engine=["vllm"]).passed


@pytest.mark.parametrize("name", ["deepseek_v4", "kimi_k25", "qwen3_5_moe"])
def test_a_release_is_pruned_with_its_tables_stacks_and_drafts(release, data, text, out, tmp_path, name):
    source, trust = release(name), {"trust_remote_code": name == "kimi_k25"}
    settings = {"prune": "25%", "format": FOUR_BIT.get(name), "method": "rtn"}
    result = quantize(source, out, **data, **settings, **trust, eval_text=text, eval_samples=1, eval_seq_len=48)
    assert result.check.passed and not result.validation.faults
    assert not any("cannot be run" in warning for warning in result.warnings)
    dequantize(out, tmp_path / "plain")
    before, after, kept = tensors_of(source), tensors_of(tmp_path / "plain"), kept_of(out)
    config = judge(tmp_path / "plain").config.get_text_config()
    assert getattr(config, "n_routed_experts", None) == 3 or config.num_experts == 3
    for key in (key for key in before if re.match(r"mtp\..*(\.gate\.weight|\.experts\.down_proj)$", key)):
        assert torch.equal(after[key], before[key][kept[max(kept)]])
    for key in (key for key in before if key.endswith("tid2eid")):
        stays = torch.isin(before[key], old := torch.tensor(kept[0]))
        assert torch.equal(old[after[key]][stays], before[key][stays]) and after[key].diff().all()


@pytest.mark.parametrize("model_type", ["gpt_oss", "longcat_flash", "ergo"])
@torch.no_grad()
def test_a_derived_familys_answers_do_not_depend_on_the_order_of_the_experts(tmp_path, model_type):
    """They would, if a tensor with an entry for each expert did not follow them."""
    source, states = open_checkpoint(locate(make_shrunk(tmp_path, model_type))), []
    for kept in ([0, 2, 3], [3, 0, 2]):
        view = without_experts(source, dict.fromkeys(routed_layers(source), kept))
        model, ids = StreamedModel(view, cpu := torch.device("cpu")), torch.arange(24)[None]
        with model.embedding(ids) as embed:
            rows = embed(ids)
        for layer in range(view.architecture.layers):
            (rows,), _ = model.run_layer(layer, rows)
        states.append(rows)
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)
    down = next(name for name in view.weights if name.endswith(".experts.0.down_proj.weight"))
    load = TensorIO(cpu).values
    assert torch.equal(load(view.weights[down]), load(source.weights[down.replace(".experts.0.", ".experts.3.")]))
