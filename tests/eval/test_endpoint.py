"""`--save-logits` and `--endpoint`, against a mock server on loopback that runs transformers."""

import json
import socket
from dataclasses import replace

import pytest
import torch

from mlaquant import quantize, validate
from mlaquant.eval import endpoint, server
from mlaquant.eval.store.logits_file import SavedLogits
from tests.helpers.mock_engine import serving
from tests.helpers.oracles import decoded, whole_model, with_weights
from tests.helpers.sessions import PlainSession, forbid_work, greedy, logits_along, quantized_pair, use_sessions
from tests.helpers.toys import editing, editing_json, json_of

KEY = "not-a-real-key"
SMALL = {"samples": 2, "seq_len": 16, "decode_samples": 4, "decode_tokens": 5, "device": "cpu"}
FLAGS = [part for name, value in SMALL.items() for part in (f"--{name.replace('_', '-')}", value)]


@pytest.fixture(scope="module")
def pair(toy, tmp_path_factory, text):
    pair = quantized_pair(toy(), tmp_path_factory.mktemp("endpoint") / "out")
    pair.saved = pair.out.with_name("logits.json")
    pair.result = validate(pair.out, pair.source, text=text, save_logits=pair.saved, **SMALL)
    return pair


@pytest.fixture
def mock(pair, monkeypatch):
    monkeypatch.setattr(server, "RETRY_SECONDS", (0, 0))
    monkeypatch.delenv("MLAQUANT_API_KEY", raising=False)
    with serving(pair.checkpoint, pair.source) as state:
        yield state


@pytest.fixture
def ask(pair, mock, run, monkeypatch):
    """Compare the mock with the saved file, with no model to be loaded."""
    forbid_work(monkeypatch)
    return lambda *flags, code=0: run(
        "validate", "--load-logits", pair.saved, "--endpoint", mock.url, *flags, code=code
    )


def test_the_file_holds_what_transformers_computes(pair):
    saved = json_of(pair.saved)
    assert saved["version"] == 1 and len(saved["passages"]) == 4 and str(pair.source) not in pair.saved.read_text()
    for passage in saved["passages"]:
        prompt = passage["prompt"]
        for name in ("reference", "checkpoint"):
            model, answer = getattr(pair, name), passage[name]
            expected = logits_along(model, prompt, passage["reference"]["tokens"]).log_softmax(-1)
            assert answer["tokens"] == greedy(model, prompt, 5)
            tokens, logprobs = (torch.tensor([step[key] for step in answer["top"]]) for key in ("tokens", "logprobs"))
            assert torch.allclose(logprobs, expected.topk(20).values, atol=1e-4)
            assert torch.allclose(logprobs, expected.gather(1, tokens), atol=1e-4)  # near ties may come in any order


@pytest.mark.parametrize("no_ids", [None, "top", "all"])
def test_a_sound_server_agrees_at_every_step(pair, mock, ask, no_ids):
    mock.no_ids = no_ids
    done = ask()
    report = done.json["endpoint"]
    assert done.json["kl"] == pair.result.kl and done.json["decode"]["kl"] == pair.result.decode.kl
    assert report["steps"] == 20 and report["fault"] is None and "The server agrees" in done.err
    assert report["server_to_runtime"]["distance"] < 1e-4 and report["server_to_runtime"]["top1_agreement"] == 1
    assert report["runtime_to_reference"]["top1_agreement"] == pair.result.decode.top1_agreement < 1


def test_distances_match_the_full_distributions(pair, mock, ask):
    """Sharper logits keep their order, so both sides list the same tokens."""
    mock.spoil, distances = lambda prompt, step, logits: logits * 1.1, []
    for passage in json_of(pair.saved)["passages"]:
        logits = logits_along(pair.checkpoint, passage["prompt"], passage["reference"]["tokens"])
        p, q = ((logits * factor).softmax(-1).topk(20).values for factor in (1, 1.1))
        distances.append(((p - q).abs().sum(1) / (p + q).sum(1)).mean())
    got, distances = ask("--max-distance", 1).json["endpoint"]["server_to_runtime"], torch.stack(distances)
    assert got["distance"] == pytest.approx(float(distances.mean()), rel=1e-3)
    assert got["worst_prompt"] == distances.argmax()
    assert got["worst_prompt_distance"] == pytest.approx(float(distances.max()), rel=1e-3)
    assert ask("--max-distance", got["distance"] * 0.9, code=1).json["endpoint"]["fault"] == "engine"


def test_the_noise_of_bf16_is_no_fault(pair, mock, ask):
    mock.spoil = lambda prompt, step, logits: logits.bfloat16().float()
    assert 0 < ask().json["endpoint"]["server_to_runtime"]["distance"] < 0.01


@pytest.mark.parametrize("served", ["reference", "int4"])
def test_other_weights_fail_by_default_and_pass_a_limit_that_is_given(pair, mock, ask, tmp_path, served):
    mock.model = pair.reference
    if served == "int4":
        quantize(pair.source, tmp_path / "int4", format="int4", scope="all", method="rtn", calibration="none")
        mock.model = with_weights(whole_model(pair.source), decoded(tmp_path / "int4"))
    done = ask(code=1)
    report = done.json["endpoint"]
    assert report["fault"] == "engine" and "nearer to the reference" in done.err
    assert report["max_distance"] < report["runtime_to_reference"]["distance"]
    assert ask("--max-distance", 0.3).json["endpoint"]["max_distance"] == 0.3


@pytest.mark.parametrize("size, code", [(0.4, 0), (1.2, 1)])
def test_a_server_may_add_less_error_than_the_file_has(pair, mock, ask, size, code):
    """As with BF16, and with rounded activations: the file's own error, and another that is independent of it."""
    first = json_of(pair.saved)["passages"][0]
    path = first["prompt"], first["reference"]["tokens"]
    spread = size * (logits_along(pair.checkpoint, *path) - logits_along(pair.reference, *path)).std()
    mock.spoil = lambda prompt, step, x: x + spread * torch.randn(len(x), generator=seeded(len(prompt) + step))
    done = ask(code=code)
    assert done.json["endpoint"]["conclusive"] and ("may round activations" in done.err) == bool(code)


@pytest.mark.parametrize(
    "file, served, rounded, distance, passes",
    [
        (0.0187, 0.0191, False, 0.0038, True),  # NVFP4, served
        (0.0187, 0.0288, False, 0.0209, False),  # W4A4 in its place
        (0.0288, 0.0288, True, 0.0188, True),  # W4A4, served
        (0.0288, 0.0288, True, 2**0.5 * 0.0209, True),  # the same, if it shared no rounding with ours
        (0.0288, 0.0191, True, 0.0206, False),  # NVFP4 in its place
        (0.0288, 0.0202, True, 0.0354, False),  # INT4
        (0.0288, 0.0034, True, 0.0290, False),  # the source
    ],
)
def test_the_default_limit_parts_what_sglang_gave_on_a_trained_model(file, served, rounded, distance, passes):
    assert (distance <= endpoint._default_limit(file, served, rounded)) == passes


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_a_file_that_cannot_be_told_from_its_reference_is_not_passed_silently(pair, mock, run, tmp_path):
    saved = SavedLogits.load(pair.saved)
    replace(saved, passages=[replace(x, checkpoint=x.reference) for x in saved.passages]).save(tmp_path / "near.json")
    mock.model, mock.spoil = pair.reference, lambda prompt, step, logits: logits.bfloat16().float()
    done = run("validate", "--load-logits", tmp_path / "near.json", "--endpoint", mock.url)
    assert not done.json["endpoint"]["conclusive"] and "could pass too" in done.json["warnings"][-1]
    assert "too near the reference" in done.err and "The server agrees" not in done.err


def test_a_prompt_of_token_0_alone_is_answered(pair, mock):
    """That is DeepSeek's first token, and SGLang takes a list of zeros for an empty prompt."""
    steps = server.Server(mock.url, None).complete([0], 3)
    assert [step.token for step in steps] == greedy(pair.checkpoint, [0], 3)


def test_llama_cpp_is_understood_and_the_steps_that_it_leaves_out_are_passed_over(pair, mock, ask):
    mock.llama_cpp = True
    assert ask().json["endpoint"]["steps"] == 20
    passages = json_of(pair.saved)["passages"]
    chosen = [top["tokens"][0] for passage in passages for top in passage["checkpoint"]["top"]]
    mock.fragments = {chosen[1], chosen[-1]}
    report = ask().json["endpoint"]
    assert report["steps"] == sum(token not in mock.fragments for token in chosen)
    assert report["server_to_runtime"]["distance"] < 1e-4
    mock.fragments = range(pair.checkpoint.config.vocab_size)
    assert "no 'logprobs'" in ask(code=2).json["error"]


@pytest.mark.parametrize(
    "spoil, no_ids",
    [
        (lambda prompt, step, logits: logits.roll(7), None),
        (lambda prompt, step, logits: logits.roll(7), "all"),
        (lambda prompt, step, logits: logits * torch.nan, "top"),
    ],
)
def test_a_bad_kernel_is_the_engines_fault(mock, ask, spoil, no_ids):
    mock.spoil, mock.no_ids = spoil, no_ids
    done = ask(code=1)
    assert done.json["endpoint"]["fault"] == "engine" and not done.json["passed"]
    assert "Error: The engine is at fault" in done.err and "NaN" not in json.dumps(done.json)


def test_a_fault_in_decoding_alone_or_on_one_prompt_is_found(pair, mock, ask):
    mock.spoil = lambda prompt, step, logits: logits.roll(7) if step else logits
    got = ask(code=1).json["endpoint"]["server_to_runtime"]
    assert got["prefill_distance"] < 1e-4 and got["decode_distance"] > 0.05
    limit = 0.9 * got["decode_distance"]
    assert max(got["distance"], got["worst_prompt_distance"] / 3) < limit  # the prefills hide it
    ask("--max-distance", limit, code=1)

    start = json_of(pair.saved)["passages"][0]["prompt"]
    start += json_of(pair.saved)["passages"][0]["reference"]["tokens"]
    mock.spoil = lambda prompt, step, logits: logits * 30 if prompt == start[: len(prompt)] else logits
    got = ask("--max-distance", 0.27, code=1).json["endpoint"]["server_to_runtime"]
    assert got["worst_prompt"] == 0 and got["distance"] < 0.27 and got["top1_agreement"] == 1


def test_a_bad_file_is_the_files_fault_in_one_command_and_later(pair, source, mock, run, tmp_path, monkeypatch):
    with editing(source) as tensors:
        tensors["lm_head.weight"] = tensors["lm_head.weight"].roll(7, 0)
    mock.model, saved = whole_model(source), tmp_path / "logits.json"
    use_sessions(monkeypatch, PlainSession(pair.reference), PlainSession(mock.model))
    command = ["validate", source, "--reference", pair.source, *FLAGS, "--endpoint", f"{mock.url}/v1/"]
    done = run(*command, "--save-logits", saved, code=1)
    assert done.json["endpoint"]["fault"] == "file" and "Error: The file is at fault" in done.err

    later = ["validate", "--load-logits", saved, "--endpoint", mock.url]
    assert run(*later, code=1).json == done.json
    mock.model = pair.reference
    assert run(*later, code=1).json["endpoint"]["fault"] == "both"


def test_the_gate_judges_the_file_if_it_is_given(pair, ask):
    done = ask("--max-kl", pair.result.kl / 2, code=1)
    assert done.json["endpoint"]["fault"] == "file" and "above --max-kl" in done.err


def test_the_server_joins_the_reports(pair, mock, run, tmp_path):
    command = ["validate", "--load-logits", pair.saved, "--endpoint", mock.url]
    command += ["--junit", xml := tmp_path / "gates.xml", "--report", page := tmp_path / "report.html"]
    assert run(*command, "--max-window-kl", 0, code=1).json["endpoint"]["fault"] is None
    assert 'tests="2" failures="1"' in xml.read_text()
    mock.spoil = lambda prompt, step, logits: logits.roll(7)
    run(*command, "--baseline", pair.saved, code=1)
    assert 'tests="5" failures="1"' in xml.read_text() and "The engine is at fault" in page.read_text()


def test_the_key_is_sent_and_never_shown(mock, ask, monkeypatch):
    mock.key = KEY
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert "set MLAQUANT_API_KEY" in ask(code=2).json["error"]
    for key, refusals, code, words in [
        (KEY + "\n", [], 0, "agrees"),
        (KEY + "x", [], 2, "refuses the key"),
        (KEY + "\nx", [], 2, "characters"),
        (KEY, [400], 2, "no, Bearer [key]"),
        (KEY, [500] * 3, 3, "no, Bearer [key]"),
    ]:
        monkeypatch.setenv("MLAQUANT_API_KEY", key)
        mock.refusals = refusals
        done = ask(code=code)
        assert words in done.err and KEY not in done.err + json.dumps(done.json)
    for url in (mock.url.replace("//", f"//me:{KEY}@"), f"{mock.url}?key={KEY}"):
        assert KEY not in ask("--endpoint", url, code=2).err


def test_a_busy_server_is_tried_again_and_a_model_can_be_chosen(mock, ask):
    mock.refusals, mock.cards = [429, 503], [{"id": "other"}, {"id": "toy"}]
    assert ask("--endpoint-model", "toy").json["endpoint"]["model"] == "toy"


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"cards": [{"id": "a"}, {"id": "b"}]}, "serves a, b"),
        ({"cards": None}, "no list of models"),
        ({"cards": [{"id": "toy", "max_model_len": 16}]}, "21 tokens, past the context of 16"),
        ({"edit": lambda choice: choice | {"logprobs": None}}, "no 'logprobs'"),
        ({"refusals": [307]}, "redirects"),
        ({"refusals": [404]}, "HTTP 404"),
    ],
)
def test_a_server_that_will_not_do_is_refused_before_any_work(pair, mock, run, monkeypatch, settings, words):
    forbid_work(monkeypatch)
    vars(mock).update(settings)
    done = run("validate", pair.out, "--reference", pair.source, *FLAGS, "--endpoint", mock.url, code=2)
    assert words in done.json["error"]


def test_a_server_that_is_down_exits_3(ask):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "ConnectError" in ask("--endpoint", f"http://127.0.0.1:{unheard.getsockname()[1]}", code=3).err


def test_bad_usage_and_bad_files(pair, ask, run, tmp_path):
    for flags, words in [
        (["--endpoint", "localhost:8000"], "such as http://"),
        (["--tasks"], "--tasks has no effect"),
        ([pair.out], "takes the place"),
        (["--max-distance", "nan"], "finite number"),
        (["--load-logits", tmp_path / "absent.json"], "absent.json"),
        (["--load-logits", pair.out / "config.json"], "not written by --save-logits"),
    ]:
        assert words in ask(*flags, code=2).json["error"]
    assert "needs --endpoint" in run("validate", "--load-logits", pair.saved, code=2).json["error"]
    for change, words in [({"version": 2}, "'version' 2"), ({"passages": []}, "has changed")]:
        (copy := tmp_path / "copy.json").write_text(pair.saved.read_text())
        with editing_json(copy) as saved:
            saved |= change
        assert words in ask("--load-logits", copy, code=2).json["error"]
    copy.write_text(pair.saved.read_text(), "utf-16", newline="\r\n")
    assert ask("--load-logits", copy).json["passed"]

    for path, words in [(pair.out / "config.json", "exists"), (tmp_path, "exists"), (tmp_path / "no/x", "folder")]:
        assert words in run("validate", pair.out, "--reference", pair.source, "--save-logits", path, code=2).err
