"""`validate --long-answers`."""

import random
import shutil
from types import SimpleNamespace

import pytest

from mlaquant import InputError, generate, quantize, validate
from mlaquant.eval import generative
from mlaquant.eval.long_answers import loops
from tests.helpers.sessions import forbid_work, use_sessions
from tests.helpers.toys import editing_json

SMALL = {"samples": 1, "seq_len": 32, "device": "cpu"}
VARIED = random.Random(0).choices(range(1, 256), k=2000)
ENDS, LOOPS = [*VARIED[:99], 0], VARIED[:20] + [5, 6, 7] * 600


@pytest.fixture(scope="module")
def pair(toy, tmp_path_factory):
    quantize(toy(), out := tmp_path_factory.mktemp("long") / "out")
    return out, toy()


def answering(*answers):
    def generate(prompts, max_tokens, end_tokens, finished, sampling):
        def cut(index, tokens):
            ends = (n for n in range(1, max_tokens) if finished(index, tokens[:n]) or tokens[n - 1] in end_tokens)
            length = next(ends, max_tokens)
            return tokens[:length]

        return [cut(index, tokens) for index, tokens in enumerate(answers)]

    return SimpleNamespace(generate=generate)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (VARIED, False),
        (VARIED + [9] * 255, False),
        (VARIED + [9] * 256, True),
        (VARIED[:500] * 2, False),
        (VARIED[:500] * 3, True),
        (VARIED[:300] + VARIED[400:500] + VARIED[:300] + VARIED[500:600] + VARIED[:300], False),
        (LOOPS + VARIED[:5], False),
    ],
)
def test_what_counts_as_a_loop(tokens, expected):
    assert loops(tokens) == expected


def test_the_counts_and_the_gate(pair, text, monkeypatch, run, tmp_path):
    use_sessions(monkeypatch, answering(ENDS, ENDS, ENDS, VARIED), answering(LOOPS, VARIED, ENDS, LOOPS))
    job = ["validate", pair[0], "--reference", pair[1], "--text", text, "--samples", 1, "--seq-len", 32]
    job += ["--long-samples", 4, "--long-tokens", 350, "--summary", tmp_path / "a.md", "--report", tmp_path / "a.html"]
    done = run(*job, "--max-unfinished-increase", "25%", code=1)
    found = SimpleNamespace(**done.json["long_answers"])
    assert (found.reference_looped, found.reference_cut_off, found.looped, found.cut_off) == (0, 1, 2, 1)
    assert found.increase_low < found.increase == 0.5 < found.increase_high
    assert found.mean_tokens == (320 + 350 + 100 + 320) / 4
    for said in (done.err, (tmp_path / "a.md").read_text(), (tmp_path / "a.html").read_text()):
        assert "Of 4 long answers, 2 loop and 1 are cut off at 350 tokens" in said
    assert run(*job, "--max-unfinished-increase", "50%").json["passed"]


def test_a_reference_that_never_finishes_passes_no_gate(pair, text, monkeypatch):
    use_sessions(monkeypatch, answering(VARIED, LOOPS), answering(VARIED, LOOPS))
    result = validate(*pair, text=text, long_samples=2, max_unfinished_increase=0.1, **SMALL)
    assert not result.passed and "finishes under half" in result.gates[0].note


def test_the_runtime_samples_with_thinking_on_and_a_job_measures_once(toy, text, out, tmp_path, monkeypatch):
    source = shutil.copytree(toy(), tmp_path / "source")
    (source / "chat_template.jinja").write_text("{% if enable_thinking %}<think>{% endif %}")
    with editing_json(source / "generation_config.json") as config:
        config["eos_token_id"] = list(range(20))
    job = {"eval_text": text, "eval_samples": 1, "eval_seq_len": 32, "long_samples": 1, "long_answers": True}
    found = quantize(source, out, **job, device="cpu").validation.long_answers
    for model, length in ((source, found.reference_mean_tokens), (out, found.mean_tokens)):
        answer = generate(model, "<think>", temperature=0.6, top_p=0.95, device="cpu")
        assert answer.stopped_by == "end_token" and len(answer.token_ids) == length
    assert found.max_tokens == 512 - len("<think>")
    assert quantize(source, out, **job, long_tokens=1, device="cpu").validation.long_answers.max_tokens == 1
    monkeypatch.setattr(generative, "open_session", None)
    assert quantize(source, out, **job, long_tokens=1, device="cpu").validation.long_answers.max_tokens == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"long_tokens": 9}, "needs --long-answers"), ({"long_answers": True, "long_tokens": 512}, "Lower --long-tokens")],
)
def test_settings_that_cannot_work(pair, text, monkeypatch, settings, words):
    forbid_work(monkeypatch)
    with pytest.raises(InputError, match=words):
        validate(*pair, text=text, **settings, **SMALL)
