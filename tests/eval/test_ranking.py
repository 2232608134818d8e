"""Several checkpoints and several texts in one run of `validate`."""

import html
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from mlaquant import InputError, quantize, validate, validate_all
from mlaquant.cli.summaries import comparison_summary
from mlaquant.eval.examples import EXAMPLES, placed
from mlaquant.eval.metrics import interval_radius, standard_error
from tests.helpers.oracles import decoded, sequences_of, token_kl, whole_model, with_weights
from tests.helpers.processes import ROOT
from tests.helpers.toys import add_mtp_layer

LENGTH = 32


@pytest.fixture(scope="module")
def made(toy, text, tmp_path_factory):
    """Two sound checkpoints, the worse first, with one that is cut short and one that is absent between them."""
    folder = tmp_path_factory.mktemp("ranking")
    quantize(toy(), folder / "coarse", format="int4", group_size=128, scope="all", method="rtn")
    quantize(toy(), folder / "fine")
    shard = max(shutil.copytree(folder / "fine", folder / "cut").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    (digits := folder / "digits.txt").write_text("".join(str(7**n) for n in range(30))[: 2 * LENGTH + 5])
    given = [folder / name for name in ("coarse", "cut", "absent", "fine")]
    reports = {
        flag: str(folder / f"result.{x}") for flag, x in (("report", "html"), ("summary", "md"), ("junit", "xml"))
    }
    result = validate_all(given, toy(), text=[digits, text], samples=6, seq_len=LENGTH, **reports)
    return SimpleNamespace(folder=folder, given=given, digits=digits, result=result)


@torch.no_grad()
def window_kls(source, folder, text, samples):
    ids, model = sequences_of(source, text, samples, LENGTH), whole_model(source)
    return token_kl(model(ids).logits, with_weights(model, decoded(folder))(ids).logits).view(samples, -1).mean(1)


def test_the_ranks_intervals_and_texts_are_those_of_transformers(made, toy, text):
    coarse, *_, fine = made.result.checkpoints
    kls = {}
    for x in (coarse, fine):
        by_text = [window_kls(toy(), made.folder / x.name, *source) for source in ((made.digits, 2), (text, 4))]
        assert [(y.name, y.samples) for y in x.validation.texts] == [("digits.txt", 2), ("eval.txt", 4)]
        assert [y.kl for y in x.validation.texts] == pytest.approx([float(y.mean()) for y in by_text], rel=0.01)
        kls[x.name] = torch.cat(by_text)
    gaps = kls["coarse"] - kls["fine"]
    radius = 2.5706 * gaps.std() / 6**0.5
    assert (fine.rank, fine.behind, coarse.rank, coarse.behind.name) == (1, None, 2, "fine") and coarse.behind.is_clear
    ends = [float(gaps.mean() - radius), float(gaps.mean() + radius)]
    assert [coarse.behind.difference_low, coarse.behind.difference_high] == pytest.approx(ends, rel=0.01)
    assert fine.engines["vllm"] and "digits.txt" not in (made.folder / "fine/mlaquant.json").read_text()


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (3, 4.303), (16, 2.131), (1001, 1.962)])
def test_the_interval_has_the_quantiles_of_students_t(count, quantile):
    values = torch.arange(count, dtype=torch.float64)
    assert interval_radius(values) / standard_error(values) == pytest.approx(quantile, rel=1e-3)


def test_unreadable_checkpoints_fail_alone_and_no_report_has_their_paths(made):
    assert [(x.name, x.readable, x.passed) for x in made.result.checkpoints] == [
        ("coarse", True, True),
        ("cut", False, False),
        ("absent", False, False),
        ("fine", True, True),
    ]
    for report in made.folder.glob("result.*"):
        content = report.read_text()
        assert ".safetensors" in content and str(made.folder.parent) not in content
        assert report.suffix == ".xml" or (
            made.result.checkpoints[0].behind.shown in content and "digits.txt" in content
        )
    lines = [line.split()[:2] for line in comparison_summary(made.result)]
    assert lines.index(["1", "fine"]) + 1 == lines.index(["2", "coarse"])


def test_the_command_exits_1_if_some_are_unreadable_and_2_if_all_are(made, toy, run):
    flags = ["--reference", toy(), "--text", made.digits, "--samples", 1, "--seq-len", LENGTH]
    done = run("validate", made.given[0], made.given[3], toy(hidden_size=256), *flags, code=1)
    first, _, other = done.json["checkpoints"]
    assert "not made from" in other["error"] and first["behind"]["difference_low"] is None
    assert str(toy().parent) not in json.dumps(done.json)
    assert "absent" in run("validate", *made.given[1:3], *flags, code=2).json["error"]
    with pytest.raises(InputError, match="safetensors"):
        validate(made.given[1], toy())


def test_a_checkpoint_without_the_draft_that_is_asked_for_fails_alone(made, toy, tmp_path):
    drafted = add_mtp_layer(shutil.copytree(toy(), tmp_path / "drafted"))
    sizes = {"samples": 1, "seq_len": LENGTH, "decode_samples": 1, "decode_tokens": 4}
    lacking, whole = validate_all([made.given[3], drafted], drafted, text=made.digits, draft="mtp", **sizes).checkpoints
    assert "has no MTP layer" in lacking.error and whole.validation.decode.draft_acceptance is not None


def test_the_reports_set_each_kl_among_examples_that_the_manual_has(made):
    manual = (ROOT / "docs/benchmarks.md").read_text()
    assert all(re.search(rf"\b{x.kl:g}\b", manual) for x in EXAMPLES) and list(EXAMPLES) == sorted(EXAMPLES)
    rows = [*EXAMPLES, *((x.validation.kl, x.name) for x in made.result.checkpoints if x.validation)]
    for report in ("result.html", "result.md"):
        section = html.unescape((made.folder / report).read_text()).partition("What the KL means")[2]
        places = [section.index(name) for _, name in sorted(rows)]
        assert places == sorted(places)
    least, second, *_, most = EXAMPLES
    assert placed(0) == f"below {least.kl:g} ({least.what})" and placed(9) == f"above {most.kl:g} ({most.what})"
    assert placed(least.kl * 1.01) == f"between {least.kl:g} ({least.what}) and {second.kl:g} ({second.what})"
