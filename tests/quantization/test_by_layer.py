"""Formats chosen by layer within a budget, against the KL that transformers gives for the files."""

import shutil
from pathlib import Path

import pytest

from mlaquant import InputError, dequantize, plan, quantize
from mlaquant.calibrate import passes
from mlaquant.calibrate.sensitivity import Measuring
from mlaquant.checkpoint.sensitivity import Sensitivity
from mlaquant.cli.summaries import fit_line
from mlaquant.quantization import choice
from tests.helpers.interrupting import interrupt
from tests.helpers.oracles import decoded, sequences_of, token_kl, whole_model, with_weights
from tests.helpers.toys import editing, editing_json, json_of, make_toy, shards_of

REAL_REASON = choice.Chooser._reason_to_calibrate
LOUD, QUIET = (f"model.layers.{layer}.mlp.experts" for layer in (2, 1))
VLLM = {"engine": ["vllm"]}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """The experts of layer 2 add much to the hidden state, and those of layer 1 little.

    Each token takes them all, since changes of expert would be too few in a short text to have a steady mean.
    """
    folder = make_toy(tmp_path_factory.mktemp("uneven"), num_hidden_layers=3, num_experts_per_tok=4)
    with editing(folder) as tensors:
        for name in tensors:
            if name.endswith("down_proj.weight") and name.startswith((LOUD, QUIET)):
                tensors[name] = tensors[name] * (4 if name.startswith(LOUD) else 0.25)
    return folder


@pytest.fixture(scope="module")
def size(uneven):
    return plan(uneven, scope="all", layout="compressed-tensors").output_bytes


@pytest.fixture(scope="module")
def job(size, data):
    return data | VLLM | {"samples": 16, "max_size": size}


@pytest.fixture(scope="module")
def measured(uneven, job, tmp_path_factory):
    return quantize(uneven, tmp_path_factory.mktemp("measured") / "out", **job)


@pytest.fixture(scope="module")
def uniform(uneven, job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uniform") / "out"
    quantize(uneven, folder, scope="all", **{key: job[key] for key in ("calibration", "samples", "seq_len")})
    return decoded(folder)


@pytest.fixture(scope="module")
def kl_of(uneven, text):
    ids = sequences_of(uneven, text, 8, 64)
    reference = whole_model(uneven)(ids).logits
    return lambda model: token_kl(reference, model(ids).logits).mean().item()


def labels_of(settings):
    return {label.split("-")[0] for label in [settings["format"], *settings.get("layer_format", {}).values()]}


def test_the_choice_beats_a_uniform_format_about_as_predicted(uneven, measured, uniform, job, kl_of, out):
    dequantize(measured.output, out)
    own = kl_of(whole_model(out))
    assert measured.passed and own < 0.75 * kl_of(with_weights(whole_model(uneven), uniform))
    assert 0.4 * own < measured.fit.predicted_kl < 1.5 * own  # bench_budget.py has it for trained models
    written = sum(path.stat().st_size for path in Path(measured.output).glob("*.safetensors"))
    assert 0.97 * job["max_size"] < written <= job["max_size"]


@pytest.mark.parametrize("group", [LOUD, "model.layers.2.mlp.shared_experts.down_proj"])
def test_a_loss_is_the_kl_of_rounding_that_group_alone(uneven, measured, uniform, kl_of, group):
    losses = json_of(Path(measured.output, "mlaquant.json"))["sensitivity"]["losses"]
    model = with_weights(whole_model(uneven), {name: x for name, x in uniform.items() if name.startswith(group)})
    assert losses[group]["nvfp4a16"] == pytest.approx(kl_of(model), rel=0.35)
    assert 3 < losses[group]["int4-g128"] / losses[group]["int5-g128"] < 5


def test_stored_losses_serve_other_budgets(uneven, measured, size):
    asked = [{"max_size": int(share * size), "sensitivity": measured.output} for share in (0.9, 1, 1.3)]
    fits = [plan(uneven, **x, **VLLM).choices[0] for x in asked]
    assert plan(uneven, max_size=size, sensitivity=f"{measured.output}/mlaquant.json", **VLLM).choices[0] == fits[1]
    assert "pruning" in fit_line(fits[0], {"prune": "25%"}) and "pruning" not in fit_line(fits[0], {})
    assert fits[0].predicted_kl > fits[1].predicted_kl > fits[2].predicted_kl
    assert all(0.97 * x["max_size"] < fit.output_bytes <= x["max_size"] for x, fit in zip(asked, fits, strict=True))


def test_the_manifest_is_a_recipe_for_the_same_weights(uneven, measured, job, out):
    data = {key: job[key] for key in ("calibration", "samples", "seq_len")}
    quantize(uneven, out, recipe=Path(measured.output, "mlaquant.json"), **data)
    assert shards_of(out) == shards_of(Path(measured.output))
    assert "--allow-unloadable" not in (out / "README.md").read_text()  # vLLM loads it


def test_losses_of_another_model_or_of_none_are_refused(toy, uneven, measured, size, tmp_path):
    with pytest.raises(InputError, match="holds no measured losses"):
        plan(uneven, max_size=size, sensitivity=uneven)
    with pytest.raises(InputError, match="another model"):
        plan(toy("qwen3_moe"), max_size="1GB", sensitivity=measured.output)
    with editing_json(shutil.copytree(measured.output, tmp_path / "edited") / "mlaquant.json") as manifest:
        manifest["sensitivity"]["losses"][LOUD]["nvfp4a16"] = -1
    with pytest.raises(InputError, match="negative"):
        plan(uneven, max_size=size, sensitivity=tmp_path / "edited")


def test_a_stopped_pass_goes_on_and_a_finished_one_is_not_repeated(uneven, measured, job, out, monkeypatch):
    layers, real = [], Measuring.measure
    monkeypatch.setattr(Measuring, "measure", lambda self, x, *rest: (layers.append(x), real(self, x, *rest))[1])
    monkeypatch.setattr(passes, "SAVE_SECONDS", 0)
    interrupt(uneven, out, "layer 1", **job)
    assert layers == [2, 1]
    quantize(uneven, out, **job)
    assert quantize(uneven, out, **job).nothing_to_do and shards_of(out) == shards_of(Path(measured.output))
    with pytest.raises(InputError, match="--overwrite"):
        quantize(uneven, out, **job | {"max_size": job["max_size"] * 2})
    assert layers == [2, 1, 0]


def test_the_widths_of_vllm_alone_need_its_name_or_nothing_else_to_fit(uneven, measured, size):
    narrow = {"int2", "int3", "int5", "int6"}
    assert labels_of(measured.fit.settings) & narrow
    portable = plan(uneven, max_size=int(1.2 * size), sensitivity=measured.output)
    assert portable.choices[0].is_mix and not labels_of(portable.recipe) & narrow and portable.engines["sglang"].loads
    tight = plan(uneven, max_size=int(0.8 * size))
    assert labels_of(tight.recipe) & narrow and "only vLLM loads" in " ".join(tight.warnings)
    assert "fewer than 4 bits" in " ".join(tight.warnings) and "4 bits" not in " ".join(portable.warnings)
    assert not tight.recipe.get("prune") and not plan(uneven, max_size=int(0.8 * size), engine=["sglang"]).fits


def test_eplb_keeps_one_format_in_all_experts(uneven, measured, size):
    def differ(**options):
        recipe = plan(uneven, max_size=int(1.1 * size), sensitivity=measured.output, **VLLM, **options).recipe
        return len({recipe.get("layer_format", {}).get(group) for group in (LOUD, QUIET)}) > 1

    assert differ() and not differ(ep=2, eplb=True)


def test_a_cpu_measures_by_default_unless_that_takes_too_long(uneven, size, monkeypatch):
    monkeypatch.setattr(choice.Chooser, "_reason_to_calibrate", REAL_REASON)
    asked = {"max_size": 2 * size, "scope": "experts", "device": "cpu"}
    assert plan(uneven, **asked).recipe["method"] == "guided"
    monkeypatch.setattr(choice, "_LONGEST_ON_CPU", 0)
    assert plan(uneven, **asked).recipe["method"] == "search"


def test_the_curve_goes_through_both_noises():
    found = Sensitivity.of({}, [1e-4, 1e-2], [3e-4, 1.3e-2])
    assert [found.kl(1e-4), found.kl(1e-2)] == pytest.approx([3e-4, 1.3e-2])
    assert Sensitivity.of({}, [1e-4, 1e-2], [3e-4, 5e-3]).curve == pytest.approx((1, 0.02))
    assert Sensitivity.of({}, [0, 0], [0, 0]).kl(0.5) == 0.5
