"""`--calibration self`: the two ways, mixing with data, and resuming."""

import shutil

import pytest
import torch

from mlaquant import InputError, ResourceError, quantize
from mlaquant.algorithms import calibrated, hessian
from mlaquant.data.overlap import shared_share
from mlaquant.quantization import own_text
from mlaquant.quantization.calibrated import Calibrated
from mlaquant.synthetic.seed_text import SeedText
from tests.helpers.interrupting import interrupt
from tests.helpers.oracles import sequences_of, whole_model
from tests.helpers.toys import json_of, shards_of

SELF = {"calibration": "self", "samples": 4, "seq_len": 32, "method": "gptq", "device": "cpu"}


@pytest.fixture
def calibrated_on(monkeypatch):
    """The tokens of each job that got as far as calibrating."""
    seen, prepared = [], Calibrated._prepared

    def watched(job, *arguments):
        seen.append(job.sequences.ids)
        return prepared(job, *arguments)

    monkeypatch.setattr(Calibrated, "_prepared", watched)
    return seen


def recorded(folder):
    return json_of(folder / "mlaquant.json")["calibration"]


def forbid_writing(monkeypatch):
    monkeypatch.setattr(own_text.OwnText, "write", lambda *_: pytest.fail("the text was written again"))


def test_streamed_tokens_are_transformers_draws_after_the_seed_text(toy, out, calibrated_on, monkeypatch):
    seeds = []
    monkeypatch.setattr(own_text, "SeedText", lambda *x: seeds.append(SeedText(*x)) or seeds[-1])
    quantize(toy(), out, **SELF, self_text="streamed")
    (seed,), (ids,) = seeds, calibrated_on
    cdf = whole_model(toy())(seed.text.ids).logits[:, :-1, :256].double().softmax(-1).cumsum(-1)
    expected, sampled = (cdf <= seed.uniform[:, :-1, None]).sum(-1), seed.text.sampled[:, 1:]
    assert sampled.sum() > 60 and (ids[:, 1:] - expected)[sampled].abs().max() <= 2  # states are saved in BF16
    assert (ids[:, 1:] == expected)[sampled].float().mean() > 0.8
    assert torch.equal(ids[~seed.text.sampled], seed.text.ids[~seed.text.sampled])


@pytest.mark.parametrize(
    ("way", "step"), [("sampled", "token 16 in each of 4 rows"), ("streamed", "layer 0 of the streamed pass")]
)
def test_a_stopped_job_gives_the_same_bytes_and_writes_its_text_once(toy, tmp_path, out, monkeypatch, way, step):
    monkeypatch.setattr("mlaquant.calibrate.passes.SAVE_SECONDS", 0)
    job = SELF | {"self_text": way}
    quantize(toy(), whole := tmp_path / "whole", **job)
    interrupt(toy(), out, step, **job)
    interrupt(toy(), out, "layer 0", **job)
    forbid_writing(monkeypatch)
    quantize(toy(), out, **SELF)  # it keeps the way that it recorded
    assert shards_of(out) == shards_of(whole) and recorded(out) == recorded(whole)
    assert recorded(out)["self_text"] == way and f"--self-text {way}" in (out / "README.md").read_text()
    assert quantize(toy(), out, **job).nothing_to_do and not list(tmp_path.glob("*work*"))
    for change, words in (
        ({"self_text": ({"sampled", "streamed"} - {way}).pop()}, "own text was"),
        ({"seed": 1}, "seed"),
    ):
        with pytest.raises(InputError, match=words):
            quantize(toy(), out, **job | change)


def test_a_damaged_text_is_written_again(toy, tmp_path, out, calibrated_on):
    interrupt(toy(), out, "layer 0", **SELF)
    (stored,) = tmp_path.glob("*work*/text-*")
    stored.write_bytes(bytes(stored.stat().st_size))
    quantize(toy(), out, **SELF)
    assert torch.equal(*calibrated_on)
    assert shared_share(recorded(out)["sketch"], calibrated_on[0]) == 1


@pytest.mark.parametrize("cause", ["does not fit", "Out of memory"])
def test_where_the_copy_does_not_fit_the_text_is_streamed_unless_that_was_ruled_out(toy, out, monkeypatch, cause):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(
        own_text, *(("copy_bytes", lambda _: 2**50) if "fit" in cause else ("write_calibration", exhaust))
    )
    with pytest.raises((InputError, ResourceError), match=f"{cause}.*--self-text streamed"):
        quantize(toy(), out, **SELF, self_text="sampled")
    assert not list(out.parent.glob("*work*"))
    quantize(toy(), out, **SELF)
    assert recorded(out)["self_text"] == "streamed"


def test_a_job_that_cannot_fit_is_refused_before_the_text_is_written(toy, out, monkeypatch):
    forbid_writing(monkeypatch)
    monkeypatch.setattr("mlaquant.quantization.calibrated.work_bytes", lambda *_: 2**60)
    with pytest.raises(ResourceError, match="Too little disk"):
        quantize(toy(), out, **SELF)


@pytest.mark.parametrize(("characters", "used"), [(10, 10), (40, 40), (500, 64)])
def test_data_gets_half_of_the_sequences_and_the_model_fills_up(
    toy, out, text, tmp_path, calibrated_on, characters, used
):
    (short := tmp_path / "short.txt").write_text(text.read_text()[:characters])
    quantize(toy(), out, **SELF | {"calibration": ["SELF", short]})
    ids, expected = calibrated_on[0].flatten(), sequences_of(toy(), text, 3, 32).flatten()
    assert torch.equal(ids[:used], expected[:used]) and not torch.equal(ids[used:][:4], expected[used:][:4])
    assert len(ids) == 128 and ids.min() >= 0
    given = -(-used // 32)
    assert [(x["kind"], x["sequences"]) for x in recorded(out)["sources"]] == [("file", given), ("self", 4 - given)]


def test_only_own_text_damps_the_experts_inputs_further(toy, tmp_path, text, monkeypatch):
    added, solve = [], calibrated.solve

    def watched(weight, inputs, *rest):
        added.append(inputs.damping)
        return solve(weight, inputs, *rest)

    monkeypatch.setattr(hessian, "DAMPING", 0)
    monkeypatch.setattr(calibrated, "solve", watched)
    for name, source, expected in (("a", "self", 0.3), ("b", text, 0)):
        added.clear()
        quantize(toy(), tmp_path / name, **SELF | {"calibration": source})
        assert (torch.cat(added) == expected).all()
    assert calibrated.own_text_damping(32) == 0.3 / 4


def test_a_file_called_self_is_given_with_its_folder(toy, tmp_path, text, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    shutil.copy(text, "self")
    (tmp_path / "recipe.yaml").write_text("calibration: self\nsamples: 2\nseq_len: 16\nmethod: gptq\n")
    run("quantize", toy(), "own", "--recipe", "recipe.yaml")
    run("quantize", toy(), "file", "--recipe", "recipe.yaml", "--calibration", "./self")
    assert [recorded(tmp_path / x)["sources"][0]["kind"] for x in ("own", "file")] == ["self", "file"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"column": "text"}, "no columns"),
        ({"seq_len": 513}, "max_position_embeddings"),
        ({"self_text": "x"}, "sampled"),
    ],
)
def test_bad_settings_are_refused(toy, out, change, words):
    with pytest.raises(InputError, match=words):
        quantize(toy(), out, **SELF | change)
