"""Validation with no text, on replies of a toy that predicts the next byte from the last."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mlaquant
from mlaquant import CheckFailed, InputError, ResourceError
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.config.evaluation import EvalConfig
from mlaquant.data.sequences import SMOKE_TEXT
from mlaquant.eval.inputs import EvalInputs
from mlaquant.eval.replies import unpack
from mlaquant.synthetic import decoding
from mlaquant.utils.progress import Progress
from tests.helpers.source_hub import serving_source
from tests.helpers.toys import editing, editing_json

SIZES = {"samples": 32, "seq_len": 80}
JOB = {"method": "rtn", "format": "int4"}
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}<reply>{% endif %}"


@pytest.fixture(autouse=True)
def cached(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("MLAQUANT_CACHE", str(tmp_path_factory.getbasetemp() / "replies"))
    monkeypatch.setenv("MLAQUANT_CACHE_GB", "1")
    monkeypatch.delenv("HF_TOKEN", raising=False)


@pytest.fixture(scope="module")
def writer(toy, tmp_path_factory):
    folder = shutil.copytree(toy(), tmp_path_factory.mktemp("writer") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(SMOKE_TEXT.read_text()).input_ids)
    pairs = torch.bincount(320 * ids[:-1] + ids[1:], minlength=320**2).view(320, 320)[seen := ids.unique()]
    with editing(folder) as tensors:
        tensors["model.embed_tokens.weight"] *= 400
        states = torch.rms_norm(tensors["model.embed_tokens.weight"].float(), [128]) * tensors["model.norm.weight"]
        tensors["lm_head.weight"] = (states[seen].pinverse() @ (1000 * pairs).log1p()).T.bfloat16()
    return folder


@pytest.fixture
def own(writer, out):
    mlaquant.quantize(writer, out, **JOB)
    return out


def status(folder):
    try:
        return mlaquant.push(folder, "org/name", dry_run=True).gates
    except CheckFailed as error:
        return "smoke_test" if "smoke test" in str(error) else "failed"


def test_the_figures_are_transformers_own_on_the_replies_without_their_prompts(writer, own):
    result = mlaquant.validate(own, writer, **SIZES, max_kl=0.1)
    assert not result.smoke_test and status(own) == "passed" and "own held-out" in (own / "README.md").read_text()
    replies, tokenizer = unpack(result.replies.tokens, (32, 80)), AutoTokenizer.from_pretrained(writer)
    for ids, sampled in zip(replies.ids, replies.sampled, strict=True):
        assert tokenizer.decode(ids[: sampled.int().argmax()]).endswith("]<reply>")
    mlaquant.dequantize(own, decoded := own.with_name("decoded"))
    with torch.no_grad():
        models = (AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32) for x in (writer, decoded))
        expected, got = (model(replies.ids).logits.double().log_softmax(-1) for model in models)
    kl, drawn = (expected.exp() * (expected - got)).sum(-1), replies.sampled[:, 1:]
    counted = torch.cat([kl[:, :-1][drawn], kl[replies.sampled[:, -1], -1]])
    assert result.kl == pytest.approx(float(counted.mean()), rel=0.02) != float(kl.mean())
    loss = -got[:, :-1].gather(2, replies.ids[:, 1:, None])[drawn].mean()
    assert result.perplexity == pytest.approx(float(loss.exp()), rel=1e-3)

    quick = mlaquant.validate(own, writer, smoke_test=True)
    assert quick.smoke_test and not quick.replies and quick.kl == result.replies.built_in.kl
    again = mlaquant.validate(own, writer, **SIZES, max_perplexity=99)
    assert again.gates[0].value == quick.perplexity and again.gates[0].smoke_test


def test_they_are_seeded_and_too_few_allow_no_push(writer, own):
    first = mlaquant.validate(own, writer, **(small := {"samples": 4, "seq_len": 16}), max_kl=0.1)
    reference, configs = open_checkpoint(locate(writer)), (EvalConfig(**small, cache=False, seed=x) for x in (0, 1))
    same, other = (EvalInputs(config, reference, None, Progress()).sequences for config in configs)
    assert first.replies and first.text_digest == same.digest != other.digest
    assert first.passed and status(own) == "smoke_test"


def test_a_baseline_brings_its_tokens_and_a_failed_runtime_leaves_a_smoke_test(writer, own, monkeypatch):
    def out_of_memory(*_):
        raise ResourceError(f"No memory for {writer}")

    first = mlaquant.validate(own, writer, **SIZES, report=(report := own.with_name("report.html")))
    monkeypatch.setattr(decoding, "write_held_out", out_of_memory)
    monkeypatch.setenv("MLAQUANT_CACHE_GB", "0")
    again = mlaquant.validate(own, writer, **SIZES, baseline=report)
    assert again.text_digest == first.text_digest and again.passed and status(own) == "passed"
    quick = mlaquant.validate(own, writer, samples=2, seq_len=64)
    assert quick.smoke_test and "the runtime failed" in quick.warnings[0] and str(writer) not in quick.warnings[0]
    assert mlaquant.validate(own, writer, samples=2, seq_len=64, baseline=own).text_digest == quick.text_digest
    with editing_json(own / "mlaquant.json") as manifest:
        manifest["validations"][0]["result"]["replies"]["tokens"] = "AAAA"
    with pytest.raises(InputError, match="replies in the baseline are damaged"):
        mlaquant.validate(own, writer, **SIZES, baseline=own)


@pytest.mark.parametrize(("scale", "words"), [(0, "cannot predict"), (64, "repeat themselves")])
def test_a_reference_that_is_ruined_or_loops_allows_no_push(writer, out, tmp_path, scale, words):
    with editing(reference := shutil.copytree(writer, tmp_path / "reference")) as tensors:
        tensors["lm_head.weight"] *= scale
    result = mlaquant.quantize(reference, out, **JOB, eval_samples=4, eval_seq_len=64, max_kl=9).validation
    assert result.passed and words in result.warnings[0] and status(out) == "smoke_test"


def test_a_job_pushes_on_them_or_says_first_why_it_cannot(writer, out, monkeypatch, tmp_path, capfd):
    pushed = []
    monkeypatch.setattr("mlaquant.quantization.push_step.PushStep.__init__", lambda *_: None)
    monkeypatch.setattr("mlaquant.quantization.push_step.PushStep.require_room", lambda *_: None)
    monkeypatch.setattr("mlaquant.quantization.push_step.PushStep.run", lambda _, x, *__: pushed.append(status(x)))
    job = JOB | {"push": "org/name", "max_kl": 0.1, "eval_samples": 32, "eval_seq_len": 80}
    for more, words in (
        ({"max_memory": "900MiB"}, "needs 1.0 GiB to write replies"),
        ({"eval_samples": 2, "eval_seq_len": 16}, "at least 1000 distinct"),
        ({"max_perplexity": 99}, "give --eval-text"),
        ({"smoke_test": True}, "drop --smoke-test"),
    ):
        with pytest.raises(InputError, match=words):
            mlaquant.quantize(writer, out, **job | more)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="minutes to write replies"):
        patch.setattr("mlaquant.eval.replies.MOST_SECONDS", 0)
        mlaquant.quantize(writer, out, **job)
    assert not out.exists()
    assert mlaquant.quantize(writer, out, **job).validation.replies and pushed == ["passed"]
    with serving_source(writer, tmp_path, monkeypatch, capfd) as hub:
        with pytest.raises(InputError, match="--push needs --eval-text"):
            mlaquant.quantize("org/toy@v1", tmp_path / "large", **job, max_memory="900MiB")
        assert set(hub.fetched) == {"config.json"}
