"""What `validate` fails with no gate given, what it must not fail, and which verdicts count."""

import errno
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch

import mlaquant
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.output import locked
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.eval.store.evidence import recorded_evidence
from tests.helpers.named import make_named
from tests.helpers.toys import add_mtp_layer, editing, editing_json

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
EXPERT = "model.layers.1.mlp.experts."


@pytest.fixture(scope="module")
def reference(toy, tmp_path_factory):
    """No token chooses expert 3 of layer 1."""
    folder = add_mtp_layer(shutil.copytree(toy(), tmp_path_factory.mktemp("sound") / "source"))
    with editing(folder) as tensors:
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][3] = -10
        tensors["lm_head.weight"] *= 6
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "modeling_toy.py").write_text("SCALE = 1\n")
    with editing_json(folder / "config.json") as config:
        config |= {"scoring_func": "sigmoid", "auto_map": {"AutoModelForCausalLM": "modeling_toy.Toy"}}
    with editing_json(folder / "generation_config.json") as config:
        config |= {"do_sample": True, "temperature": 0.6, "eos_token_id": [0, 7]}
    return folder


@pytest.fixture(scope="module")
def quantized(reference):
    return Path(mlaquant.quantize(reference, reference.with_name("out")).output)


@pytest.fixture
def copy(quantized, out):
    return shutil.copytree(quantized, out)


@pytest.fixture
def validate(reference, text):
    def call(checkpoint, against=reference, **options):
        return mlaquant.validate(checkpoint, against, **{"text": text, "samples": 2, "seq_len": 128} | options)

    return call


def status(folder):
    return recorded_evidence(open_checkpoint(locate(folder))).status


def failures(result):
    assert result.passed == all(gate.passed for gate in result.gates)
    return {gate.gate: gate.sentence() for gate in result.gates if not gate.passed}


def scramble(tensors, pattern):
    for name in [name for name in tensors if re.search(pattern, name)]:
        raw = tensors[name].view(torch.uint8) if tensors[name].element_size() == 1 else tensors[name]
        order = torch.randperm(raw.numel(), generator=torch.Generator().manual_seed(0))
        raw.copy_(raw.flatten()[order].view(raw.shape))


def swap(tensors, first, second):
    for name in [name for name in tensors if name.startswith(first)]:
        other = second + name.removeprefix(first)
        tensors[name], tensors[other] = tensors[other], tensors[name]


DAMAGE = {
    f"{EXPERT}3.": lambda x: scramble(x, rf"{EXPERT}3\..*weight$"),
    f"{EXPERT}2.": lambda x: swap(x, f"{EXPERT}2.", f"{EXPERT}3."),
    f"{EXPERT}3.down_proj": lambda x: x[f"{EXPERT}3.down_proj.weight_scale_2"].mul_(0.7),
    f"{EXPERT}3.up_proj": lambda x: x[f"{EXPERT}3.up_proj.weight_scale"].view(torch.uint8).add_(8),
    f"{EXPERT}0.down_proj": lambda x: x[f"{EXPERT}0.down_proj.weight"][5:8].zero_(),
    "model.layers.2.mlp.experts.1.up_proj": lambda x: scramble(x, r"layers\.2\.mlp\.experts\.1\.up_proj"),
    "model.layers.2.eh_proj": lambda x: scramble(x, "eh_proj"),
    "model.layers.2.hnorm": lambda x: x.pop("model.layers.2.hnorm.weight"),
    "model.layers.2.input_layernorm": lambda x: x["model.layers.2.input_layernorm.weight"].mul_(2),
    "model.embed_tokens": lambda x: x["model.embed_tokens.weight"][300:303].fill_(0.1),
}


def test_a_sound_checkpoint_passes_with_no_gate_and_no_warning(copy, validate):
    result = validate(copy)
    assert (result.passed, result.gates, result.warnings, result.smoke_test) == (True, [], [], False)
    assert status(copy) == "none"


@pytest.mark.parametrize("module", DAMAGE)
def test_a_damaged_tensor_is_named_though_the_text_does_not_reach_it(copy, validate, module):
    with editing(copy) as tensors:
        DAMAGE[module](tensors)
    found = failures(validate(copy, max_kl=5))
    assert list(found) == ["weights"]
    assert found["weights"].startswith(module), found
    assert status(copy) == "failed"


@pytest.mark.parametrize(("stored", "passes"), [(math.inf, True), (-math.inf, False), (math.nan, False), (3, False)])
def test_an_infinite_bound_must_only_be_the_same(tmp_path, out, validate, stored, passes):
    source = make_named(tmp_path / "source", "gemma4")
    name = "model.audio_tower.layers.0.feed_forward1.ffw_layer_1.input_max"
    mlaquant.quantize(source, out, method="rtn")
    with editing(out) as tensors:
        assert tensors[name] == math.inf
        tensors[name].fill_(stored)
    found = failures(validate(out, source, samples=1, seq_len=32))
    assert not found if passes else found["weights"].startswith(f"{name} differs")


def test_noise_in_a_few_rows_is_what_guided_leaves(reference, out, validate):
    with editing(shutil.copytree(reference, out)) as tensors:
        rows = tensors[f"{EXPERT}3.up_proj.weight"][:4]
        rows += torch.randn(rows.shape, generator=torch.Generator().manual_seed(0)) * rows.std()
    assert failures(validate(out)) == {}


def test_swapped_experts_are_found_where_all_began_as_one_mlp(source, out, validate):
    with editing(source) as tensors:
        for name in [name for name in tensors if name.startswith(EXPERT) and f"{EXPERT}0." not in name]:
            tensors[name] = tensors[re.sub(r"experts\.\d", "experts.0", name)] + 0.3 * tensors[name]
    mlaquant.quantize(source, out)
    with editing(out) as tensors:
        swap(tensors, f"{EXPERT}2.", f"{EXPERT}3.")
    assert re.search(r"experts\.2\..*and 5 more.* by [34]\d%", failures(validate(out, source))["weights"])


def transform(tensors, rotate):
    """Fold scales into the norms and between paired linears, as AWQ does, and rotate as SpinQuant does."""
    torch.manual_seed(0)
    tensors |= {name: x.float() for name, x in tensors.items()}
    turn = torch.linalg.qr(torch.randn(128, 128)).Q if rotate else torch.eye(128)

    def refold(norm, readers):
        new = torch.ones(128) if rotate else 3 ** torch.empty(128).uniform_(-1, 1)
        for name in [name for name in tensors if re.fullmatch(readers + r"\.weight", name)]:
            tensors[name] = (tensors[name] * tensors[f"{norm}.weight"]) @ turn / new
        tensors[f"{norm}.weight"] = new

    refold("model.norm", "lm_head")
    for layer in {x[0] for name in tensors if (x := re.match(r"model\.layers\.\d+\.", name))}:
        refold(f"{layer}input_layernorm", rf"{layer}self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa)")
        refold(f"{layer}post_attention_layernorm", rf"{layer}mlp\.(gate|.*gate_proj|.*up_proj)")
        heads = torch.linalg.qr(torch.randn(32, 32)).Q * 3 ** torch.empty(32).uniform_(-1, 1)
        values = tensors.get(f"{layer}self_attn.v_proj.weight")
        values = tensors[f"{layer}self_attn.kv_b_proj.weight"].view(4, 64, -1)[:, 32:] if values is None else values
        values.copy_((heads.T @ values.reshape(-1, 32, 128)).view(values.shape))
        output = tensors[f"{layer}self_attn.o_proj.weight"]
        output.copy_((output.view(128, 4, 32) @ heads.T.inverse()).flatten(1))
    for name in list(tensors):
        if name.endswith("up_proj.weight"):
            gate, down = name.replace("up_proj", "gate_proj"), name.replace("up_proj", "down_proj")
            order, scales = torch.randperm(len(tensors[name])), 3 ** torch.empty(len(tensors[name])).uniform_(-1, 1)
            tensors[gate], tensors[name] = tensors[gate][order], tensors[name][order] * scales[:, None]
            tensors[down] = tensors[down][:, order] / scales
    for name in tensors:
        if name.endswith(("down_proj.weight", "o_proj.weight", "eh_proj.weight")):
            tensors[name] = turn.T @ tensors[name]
        elif "embed_tokens" in name:
            tensors[name] = tensors[name] @ turn
    tensors |= {name: x.bfloat16() for name, x in tensors.items() if "bias" not in name}


@pytest.mark.parametrize(("family", "rotate"), [("deepseek_v3", False), ("deepseek_v3", True), ("qwen3_moe", True)])
def test_rescaled_and_rotated_weights_pass_and_damage_among_them_fails(
    toy, reference, tmp_path, out, validate, family, rotate
):
    original = reference if family == "deepseek_v3" else toy(family)
    changed = shutil.copytree(original, tmp_path / "changed")
    with editing(changed) as tensors:
        transform(tensors, rotate)
    assert validate(changed, original, max_kl=0.05).passed  # it is the same function
    mlaquant.quantize(changed, out, scope="all", format="int4", method="rtn")
    assert failures(validate(out, original, max_kl=5)) == {}
    with editing(out) as tensors:
        tensors[f"{EXPERT}3.up_proj.weight_scale"] *= 2
    assert f"{EXPERT}3." in failures(validate(out, original, max_kl=5))["weights"]


def test_a_checkpoint_whose_outputs_are_ruined_fails_unless_a_limit_says_otherwise(reference, data, out, validate):
    mlaquant.quantize(reference, out, scope="mlp", format="nvfp4", method="rtn", **data)
    assert validate(out).passed
    with editing(out) as tensors:
        for name in tensors:
            if name.startswith("model.layers.0.") and name.endswith("input_scale"):
                tensors[name] /= 1000
    assert re.search("broken: its KL is .* layer 0", failures(validate(out))["outputs"])
    assert status(out) == "failed"
    assert validate(out, max_kl=100).passed


def edit(name, **keys):
    def apply(folder):
        with editing_json(folder / name) as settings:
            settings |= keys
            for key in [key for key, value in keys.items() if value is None]:
                del settings[key]

    return apply


def write(name, content):
    return lambda folder: (folder / name).write_text(content) if content else (folder / name).unlink()


def reverse_ids(folder):
    with editing_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["model"]["vocab"] = {token: 255 - i for token, i in tokenizer["model"]["vocab"].items()}


CHANGES = [
    ("tokenizer", "the ids of 256 tokens", reverse_ids),
    ("tokenizer", "does not load", write("tokenizer.json", '{"version": ')),
    ("tokenizer", "is missing", write("tokenizer.json", None)),
    ("tokenizer", "makes of a text", edit("tokenizer.json", normalizer={"type": "Lowercase"})),
    ("tokenizer", "makes of tokens", edit("tokenizer.json", decoder=None)),
    ("tokenizer", "eos_token_id", edit("tokenizer_config.json", eos_token="a")),
    ("tokenizer", "chat template", write("chat_template.jinja", TEMPLATE.replace(": ", ":"))),
    ("config", "'scoring_func' is 'softmax'", edit("config.json", scoring_func="softmax")),
    ("config", "'scoring_func' is None", edit("config.json", scoring_func=None)),
    ("config", "'topk_method' is 'greedy'", edit("config.json", topk_method="greedy")),
    ("config", "rope_theta", edit("config.json", rope_parameters={"rope_type": "default", "rope_theta": 11000.0})),
    ("config", "'temperature' is 1,", edit("generation_config.json", temperature=None)),
    ("config", "'eos_token_id' is [0]", edit("generation_config.json", eos_token_id=0)),
    ("config", "modeling_toy.py is not", write("modeling_toy.py", "SCALE = 2\n")),
    ("config", "modeling_toy.py is missing", write("modeling_toy.py", None)),
]


@pytest.fixture(scope="module")
def passed(quantized, reference, text):
    folder = shutil.copytree(quantized, quantized.with_name("passed"))
    assert mlaquant.validate(folder, reference, text=text, samples=2, seq_len=128, max_kl=5).passed
    assert status(folder) == "passed"
    return folder


@pytest.mark.parametrize(("gate", "words", "change"), CHANGES, ids=[x[1] for x in CHANGES])
def test_a_change_to_the_answers_voids_the_verdict_and_fails(passed, out, validate, gate, words, change):
    change(shutil.copytree(passed, out))
    assert status(out) == "stale"
    found = failures(validate(out, max_kl=5))
    assert list(found) == [gate]
    assert words in found[gate]
    assert str(out.parent) not in (out / "mlaquant.json").read_text()


def test_what_saving_tools_change_is_no_fault(copy, validate):
    old_rope = {"rope_parameters": None, "rope_theta": 10000}
    edit("config.json", **old_rope, use_cache=False, unsloth_fixed=True, topk_method="noaux_tc", pad_token_id=3)(copy)
    edit("generation_config.json", transformers_version="4.1", top_p=1.0, eos_token_id=[7, 0])(copy)
    edit("tokenizer_config.json", pad_token="<pad>", padding_side="left")(copy)
    (copy / "chat_template.jinja").write_text(TEMPLATE + "\n", newline="\r\n")
    with editing(copy) as tensors:
        for name in [name for name in tensors if name.startswith("model.layers.2.")]:
            del tensors[name]
    edit("config.json", num_nextn_predict_layers=0)(copy)
    result = validate(copy)
    assert failures(result) == {}
    assert ["lacks the reference's MTP layers" in x for x in result.warnings] == [True]


def test_a_fault_that_came_of_the_wrong_reference_goes_with_the_right_one(copy, reference, tmp_path, validate):
    other = shutil.copytree(reference, tmp_path / "other")
    edit("generation_config.json", temperature=1.5)(other)
    assert not validate(copy, other).passed
    assert status(copy) == "failed"
    assert validate(copy).passed
    assert status(copy) == "none"


def test_a_verdict_without_a_hash_of_the_side_files_holds_while_they_are_as_copied(passed, out):
    with editing_json(shutil.copytree(passed, out) / "mlaquant.json") as manifest:
        del manifest["gates"][0]["side_files"], manifest["validations"][0]["measured_on"]["side_files"]
        for key in ("faults", "distinct_tokens", "calibration_overlap", "own_reference"):
            del manifest["validations"][0]["result"][key]
    assert status(out) == "passed"
    reverse_ids(out)
    assert status(out) == "stale"


@pytest.mark.parametrize("content", ["TODO", "word " * 500])
def test_a_gate_on_next_to_no_text_fails(copy, tmp_path, validate, content):
    (thin := tmp_path / "thin.txt").write_text(content)
    assert "a few tokens" in failures(validate(copy, text=thin, samples=None, seq_len=None, max_kl=5))["max_kl"]
    assert status(copy) == "failed"


def test_a_gate_on_a_short_text_is_a_smoke_test(copy, validate):
    assert validate(copy, seq_len=32, max_kl=5).passed
    assert status(copy) == "smoke_test"


def test_a_gate_on_the_calibration_text_fails_and_a_job_refuses_it_at_once(reference, data, out, validate):
    with pytest.raises(mlaquant.InputError, match="is in the calibration data"):
        mlaquant.quantize(
            reference, out, **data, eval_text=data["calibration"], eval_samples=1, eval_seq_len=256, max_kl=5
        )
    assert not out.exists()
    mlaquant.quantize(reference, out, **data, method="gptq")
    assert "in the calibration data" in failures(validate(out, text=data["calibration"], max_kl=5))["max_kl"]


@pytest.mark.parametrize("disguise", ["itself", "copy", "no manifest", "dequantized"])
def test_a_gate_against_a_copy_fails(copy, tmp_path, validate, disguise):
    other = copy if disguise == "itself" else tmp_path / "other"
    if disguise == "dequantized":
        mlaquant.dequantize(copy, other)
    elif disguise != "itself":
        shutil.copytree(copy, other, ignore=shutil.ignore_patterns("mlaquant.json" * (disguise == "no manifest")))
    assert validate(copy, other, gates={"max_perplexity": 1e9}).passed
    assert status(copy) == "none"
    assert "a copy of the checkpoint" in failures(validate(copy, other, max_kl=5))["max_kl"]
    assert status(copy) == "failed"


def test_a_gate_counts_against_a_source_whose_codes_were_carried(release, out, validate):
    mlaquant.quantize(source := release("deepseek_v4"), out, format="nvfp4a16")
    assert validate(out, source, max_kl=0.01).passed
    assert status(out) == "passed"
    assert "Against the source" in (out / "README.md").read_text()


def test_a_gate_on_a_task_that_the_reference_only_guesses_at_fails(copy, tmp_path, validate):
    problems = [{"question": f"Is {i} even?", "choices": ["yes", "no"], "answer": "AB"[i % 2]} for i in range(4)]
    (task := tmp_path / "even.jsonl").write_text("\n".join(map(json.dumps, problems)))
    result = validate(copy, tasks=task, task_max_tokens=2, gates={"max_task_drop": 0, "min_task_score": 0})
    (scored,) = result.tasks
    assert (scored.chance, scored.beats_chance(0.75)) == (0.5, False)
    assert [("guessing" in x) for x in failures(result).values()] == [True, True]
    assert status(copy) == "failed"


@pytest.mark.parametrize("obstacle", ["locked", "full", "read-only"])
def test_a_failure_that_cannot_be_recorded_voids_the_old_pass(passed, out, validate, monkeypatch, obstacle):
    def fail(*_):
        raise OSError(errno.ENOSPC if obstacle == "full" else errno.EROFS, obstacle)

    shutil.copytree(passed, out)
    touch = Path.touch
    with monkeypatch.context() as patch, locked(out if obstacle == "locked" else out.parent):
        if obstacle != "locked":
            patch.setattr(Manifest, "save", fail)
        if obstacle == "read-only":
            patch.setattr(Path, "touch", lambda path: fail() if path.parent == out else touch(path))
        assert not validate(out, max_kl=0).passed
    assert status(out) == "failed"
    assert validate(out, max_kl=5).passed
    assert status(out) == "passed"


def test_another_tools_checkpoint_that_failed_is_not_pushed(copy, validate):
    (copy / "mlaquant.json").unlink()
    before = sorted(copy.iterdir())
    assert not validate(copy, max_kl=0).passed
    assert sorted(copy.iterdir()) == before
    with pytest.raises(mlaquant.CheckFailed, match="gates failed"):
        mlaquant.push(copy, "org/name", dry_run=True)
    assert validate(copy, max_kl=5).passed
    assert status(copy) == "none"


@pytest.mark.parametrize("gate", ["max_perplexity_increase", "max_regression", "max_task_drop", "max_draft_drop"])
@pytest.mark.parametrize("limit", [1, "5", 1.05])
def test_a_limit_that_may_mean_percent_is_refused(gate, limit):
    with pytest.raises(mlaquant.InputError, match=rf"ambiguous.*write {limit}%"):
        mlaquant.Gates(**{gate: limit})


def test_a_limit_in_percent_stays_what_it_is():
    gates = mlaquant.Gates(max_perplexity_increase="500%", max_task_drop="json=100%").override({"max_kl": 1})
    assert gates.settings() == {"max_kl": 1, "max_perplexity_increase": 5, "max_task_drop": {"json": 1}}
    with pytest.raises(mlaquant.InputError, match="use --max-perplexity-increase"):
        mlaquant.Gates(max_perplexity="5%")
