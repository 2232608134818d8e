"""`validate --decode`, against whole passes of transformers with no cache."""

import gc
import shutil
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from mlaquant import CheckFailed, InputError, ResourceError, quantize, validate
from mlaquant.config.evaluation import MetricsConfig
from mlaquant.config.generation import RuntimeConfig
from mlaquant.eval import decode, generative
from mlaquant.runtime.native_runner import NativeRunner
from tests.helpers.oracles import sequences_of, token_kl
from tests.helpers.sessions import PlainSession, forbid_work, greedy, logits_along, quantized_pair, use_sessions
from tests.helpers.toys import add_mtp_layer, editing_json, json_of

SMALL = {"samples": 2, "seq_len": 24, "decode_samples": 3, "decode_tokens": 6, "device": "cpu"}


@pytest.fixture(scope="module")
def pair(toy, tmp_path_factory):
    return quantized_pair(toy(), tmp_path_factory.mktemp("decode") / "out")


@pytest.mark.parametrize("runtime", ["ours", "plain"])
def test_every_figure_matches_whole_passes(pair, text, monkeypatch, runtime):
    if runtime == "plain":
        use_sessions(monkeypatch, PlainSession(pair.reference), PlainSession(pair.checkpoint))
    result = validate(pair.out, pair.source, text=text, decode=True, batch_size=2, **SMALL)

    sequences = sequences_of(pair.source, text, 2, 24).tolist()
    kl, same, first = [], [], []
    for prompt in (sequences[0][:8], sequences[1][:16], sequences[0]):
        answer, other = greedy(pair.reference, prompt, 6), greedy(pair.checkpoint, prompt, 6)
        expected, got = (logits_along(model, prompt, answer) for model in (pair.reference, pair.checkpoint))
        kl.append(token_kl(expected, got))
        same.append(expected.argmax(-1) == got.argmax(-1))
        first.append(min((step for step in range(6) if answer[step] != other[step]), default=None))
    kl, report = torch.stack(kl), result.decode
    assert report.prompt_lengths == [8, 16, 24] and report.first_differences == first and any(first)
    assert report.kl == pytest.approx(float(kl.mean()), rel=1e-3)
    assert report.kl_by_step == pytest.approx(kl.mean(0).tolist(), rel=1e-3)
    assert report.kl_by_prompt == pytest.approx(kl.mean(1).tolist(), rel=1e-3)
    assert report.kl_standard_error == pytest.approx(float(kl.mean(1).std()) / 3**0.5, rel=1e-2)
    assert report.top1_agreement == pytest.approx(float(torch.stack(same).float().mean()))
    assert result.kl == validate(pair.out, pair.source, text=text, samples=2, seq_len=24, device="cpu").kl


def test_long_prompts_join_sequences_and_share_a_cache_of_bounded_size(pair, text, monkeypatch):
    reserved, reserve = set(), NativeRunner.reserve
    monkeypatch.setattr(NativeRunner, "reserve", lambda *x: (reserved.add(x[1:3]), reserve(*x)))
    monkeypatch.setattr(decode, "CACHED_TOKENS", 80)
    report = validate(pair.out, pair.source, text=text, decode=True, decode_context=51, cache=False, **SMALL).decode
    first, second = sequences_of(pair.source, text, 2, 24).tolist()
    for prompt, kl in zip((first[:15], second + first[:6], first + second[:21]), report.kl_by_prompt, strict=True):
        answer = greedy(pair.reference, prompt, 6)
        expected = token_kl(*(logits_along(model, prompt, answer) for model in (pair.reference, pair.checkpoint)))
        assert kl == pytest.approx(float(expected.mean()), rel=1e-3)
    assert report.prompt_lengths == [15, 30, 45] and reserved == {(2, 36), (1, 51)}


def test_the_usual_amount_of_text_reaches_32k():
    text, config = torch.arange(2**16).view(32, 2048), MetricsConfig(decode_context=2**15)
    prompts = decode.cut_prompts(text, 2**17, config)
    assert len(prompts.ids[-1]) + prompts.steps == 2**15 and all(len(set(x)) == len(x) for x in prompts.ids)
    assert [len(prompts.ids[x]) for x in prompts.batches()] == [7, 5, 4]
    assert len(list(decode.cut_prompts(text, 2**17, MetricsConfig()).batches())) == 1


@pytest.mark.parametrize(
    ("context", "words"),
    [
        (513, "past the model's context of 512"),
        (6, "no room for a prompt in --decode-context 6"),
        (55, "needs 49 tokens"),
    ],
)
def test_a_context_that_cannot_be_reached_is_refused_before_any_work(toy, text, monkeypatch, context, words):
    forbid_work(monkeypatch)
    with pytest.raises(InputError, match=words):
        validate(toy(), toy(), text=text, decode=True, decode_context=context, **SMALL)


def test_a_fault_in_the_cache_shows_at_its_step_and_not_when_teacher_forced(pair, text, monkeypatch, run):
    broken = PlainSession(pair.reference, spoil=lambda step, logits: logits.roll(1) if step >= 4 else logits)
    use_sessions(monkeypatch, PlainSession(pair.reference), broken)
    flags = ["--samples", 1, "--seq-len", 9, "--decode", "--decode-samples", 2, "--decode-tokens", 6]
    done = run("validate", pair.source, "--reference", pair.source, "--text", text, *flags)
    by_step = done.json["decode"]["kl_by_step"]
    assert done.json["kl"] == 0 and by_step[:4] == [0] * 4 and min(by_step[4:]) > 0.1
    assert f"0: 0.00000, 1-3: 0.00000, 4-5: {sum(by_step[4:]) / 2:.5f}" in done.err
    short, long = done.json["decode"]["kl_by_prompt"]
    assert f"up to 5 tokens: {short:.5f}, up to 9 tokens: {long:.5f}" in done.err
    assert "2 of 2 answers are the same" in done.err


def test_nan_names_the_model_and_the_step(pair, text, monkeypatch):
    sound = PlainSession(pair.reference)
    broken = PlainSession(pair.reference, spoil=lambda step, logits: logits * (torch.nan if step == 2 else 1))
    for sessions, error in (((sound, broken), CheckFailed), ((broken, sound), InputError)):
        use_sessions(monkeypatch, *sessions)
        with pytest.raises(error, match="at step 2 of prompt 0"):
            validate(pair.out, pair.source, text=text, decode=True, **SMALL)


def test_the_models_are_never_in_memory_together(pair, text, monkeypatch):
    real, earlier = generative.open_session, []

    @contextmanager
    def watched(*arguments, **options):
        gc.collect()
        assert not any(session() for session in earlier)
        with real(*arguments, **options) as session:
            earlier.append(weakref.ref(session))
            yield session

    monkeypatch.setattr(generative, "open_session", watched)
    validate(pair.out, pair.source, text=text, decode=True, tasks=True, task_samples=1, task_max_tokens=2, **SMALL)
    assert len(earlier) == 2


def test_a_draft_is_accepted_by_its_own_model_more_than_by_the_checkpoint(pair, text):
    report = validate(pair.out, pair.source, text=text, draft=pair.source, draft_tokens=2, **SMALL).decode
    assert report.reference_draft_acceptance == 1 and 0 < report.draft_acceptance < 1


def test_flags_reach_the_runtime_and_lost_acceptance_is_named(pair, source, monkeypatch, run):
    opened = use_sessions(monkeypatch, PlainSession(pair.reference, 0.8), PlainSession(pair.reference, 0.0))
    other = shutil.copytree(add_mtp_layer(source), source.with_name("other"))
    flags = ["--draft", "mtp", "--draft-tokens", 3, "--context-parallel", 2, "--gpu-experts", 0, "--batch-size", 5]
    done = run("validate", other, "--reference", source, "--seq-len", 8, "--decode-tokens", 1, *flags)
    options = RuntimeConfig(draft="mtp", draft_tokens=3, context_parallel=2, gpu_experts=0, batch_size=5)
    assert opened == [(source, options), (other, options)]
    assert "acceptance 80.0% -> 0.0%" in done.err and "accepts 0%" in done.json["warnings"][-1]


def test_prompts_leave_room_in_the_context(pair, source, text, monkeypatch):
    use_sessions(monkeypatch, *[PlainSession(pair.reference)] * 2)
    with editing_json(source / "config.json") as config:
        config["max_position_embeddings"] = 12
    report = validate(source, source, text=text, samples=1, decode=True).decode
    assert report.prompt_lengths == [1, 2, 3, 4, 5] and len(report.kl_by_step) == 6


def test_the_record_keeps_decoding_and_reads_entries_without_it(pair, out, text, monkeypatch):
    def recorded():
        (entry,) = json_of(out / "mlaquant.json")["validations"]
        return entry["result"]

    use_sessions(monkeypatch, PlainSession(pair.reference), PlainSession(pair.checkpoint))
    job = {"scope": "all", "validate": True, "eval_text": text, "eval_samples": 2, "eval_seq_len": 24}
    first = quantize(pair.source, out, **job).validation
    with editing_json(out / "mlaquant.json") as manifest:
        for key in ("decode", "tasks", "endpoint"):
            del manifest["validations"][0]["result"][key]
    assert quantize(pair.source, out, **job).validation == first and "decode" not in recorded()

    report = validate(out, pair.source, text=text, decode=True, **SMALL).decode
    assert validate(out, pair.source, text=text, samples=2, seq_len=24).decode is None
    assert recorded()["decode"]["kl"] == report.kl and quantize(pair.source, out, **job).validation.decode == report


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--decode", "--decode-tokens", 511], "context of 512"),
        (["--decode-tokens", 4], "--decode-tokens needs --decode"),
        (["--decode", "--decode-context", 64], "--decode-context needs a text"),
        (["--decode", "--task-samples", 4], "--task-samples needs --tasks"),
        (["--gpu-experts", 0], "--gpu-experts needs --decode or --tasks"),
        (["--draft", "mtp"], "MTP"),
    ],
)
def test_bad_usage_is_refused_before_any_work(toy, run, monkeypatch, flags, words):
    forbid_work(monkeypatch)
    assert words in run("validate", toy(), "--reference", toy(), *flags, code=2).json["error"]


def test_both_models_are_needed_and_counts_are_checked_in_python_too(toy, run):
    assert "--reference" in run("validate", toy(), code=2).json["error"]
    with pytest.raises(InputError, match="--decode-samples must be at least 1"):
        validate(toy(), toy(), decode=True, decode_samples=0)


def test_too_little_disk_for_the_logits_is_found_first(toy, monkeypatch):
    forbid_work(monkeypatch)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20e6))
    with pytest.raises(ResourceError, match="TMPDIR"):
        validate(toy(), toy(), decode=True, decode_tokens=400)
