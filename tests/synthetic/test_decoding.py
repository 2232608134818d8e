"""Sampling a model's own text. Its draws are held to transformers' probabilities."""

import shutil

import pytest
import torch

from mlaquant import InputError, quantize
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.runtime.worker import runner_for
from mlaquant.synthetic import decoding, sizes
from mlaquant.synthetic.decoding import draw, write_calibration, write_held_out
from mlaquant.synthetic.openings import Openings
from mlaquant.synthetic.packed_copy import PackedCopy
from mlaquant.utils.progress import Progress
from tests.helpers.oracles import decoded, relative_error, whole_model, with_weights
from tests.helpers.releases import RUNNABLE, judge
from tests.helpers.runtime_toys import CPU
from tests.helpers.toys import editing


def opened(folder):
    return open_checkpoint(locate(folder))


def logits_by_steps(folder, ids):
    runner = runner_for(PackedCopy(opened(folder), CPU))
    runner.reserve(*ids.shape)
    return torch.stack([runner.step_rows(column, i).clone() for i, column in enumerate(ids.T)], 1)


def random_ids(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0))


def test_draws_follow_the_probabilities():
    probabilities = torch.tensor([0, 0.5, 0, 0.125, 0.375, 0])
    tokens = draw(probabilities.log().expand(800, -1), (torch.arange(800) + 0.5) / 800)
    assert tokens.bincount(minlength=6).tolist() == (800 * probabilities).tolist()
    assert draw(probabilities.log().expand(2, -1), torch.tensor([0, 1 - 2**-24])).tolist() == [1, 4]


def test_the_copy_is_the_model_with_its_experts_rounded_to_nearest(toy, out):
    quantize(toy(), out, method="rtn", include=["*shared_experts*"], device="cpu")
    model, ids = with_weights(whole_model(toy()), decoded(out)), random_ids(17, 70)  # past one block of the cache
    assert relative_error(logits_by_steps(toy(), ids), model(ids).logits) < 1e-5


@pytest.mark.parametrize("name", RUNNABLE)
def test_every_family_decodes_its_rows_together(release, name, monkeypatch):
    monkeypatch.setattr("mlaquant.synthetic.packed_copy.needs_packing", lambda *_: False)
    ids = random_ids(16, 6)
    assert relative_error(logits_by_steps(release(name), ids), judge(release(name))(ids).logits) < 1e-5


def test_sampled_tokens_are_as_likely_as_the_model_says(toy):
    """A draw's surprisal is the entropy on average: less at a lower temperature, more from the wrong position."""
    folder = toy(initializer_range=0.3)
    ids, sampled = write_held_out(opened(folder), CPU, 16, 64, 0, False, Progress())
    logs = whole_model(folder)(ids).logits[:, :-1, :256].log_softmax(-1)[sampled[:, 1:]]
    surprisal = -logs.gather(1, ids[:, 1:][sampled[:, 1:]][:, None])[:, 0]
    excess = surprisal + (logs.exp() * logs).sum(1)
    assert len(excess) > 400 and abs(excess.mean()) < 3.5 * excess.std() / len(excess) ** 0.5 < 0.35
    assert ids.max() < 256  # the embedding has 320 rows


def test_the_seed_decides_the_text_and_the_batch_does_not_move_the_draws(toy, monkeypatch):
    monkeypatch.setattr(sizes, "_SHORTEST_ROW", 8)
    source = opened(toy())
    first, batched, other = (
        torch.cat(write_calibration(source, Openings(source, False, seed), 3, 20, batch, CPU, Progress()))
        for seed, batch in ((0, 6), (0, 4), (1, 6))
    )
    assert first.shape == (6, 10) and (first == batched).float().mean() > 0.9 > 0.5 > (first == other).float().mean()


class Repeating:
    """A model that is sure of the same token, whatever came before."""

    def __init__(self, token):
        self.logits = torch.full((320,), -100.0).index_fill(0, torch.tensor(token), 0)

    def reserve(self, rows, length):
        pass

    def step_rows(self, ids, position):
        return self.logits.expand(len(ids), -1)


@pytest.mark.parametrize(("token", "longest"), [(0, 1), (7, 112)])
def test_an_end_token_or_a_loop_leads_to_the_next_opening(toy, token, longest):
    script = decoding._Script(Openings(opened(toy()), False, 0), 4, 400, CPU)
    (progress := Progress()).start("Writing", 400)
    for ids, sampled in zip(*script.decode(Repeating(token), slice(4), progress), strict=True):
        kinds, lengths = sampled.unique_consecutive(return_counts=True)
        assert kinds.sum() >= 3 and lengths[kinds].max() <= longest
        assert (ids[:-1][sampled[:-1] & ~sampled[1:]] == 0).all()


def test_a_model_that_overflows_is_refused(toy, tmp_path):
    folder = shutil.copytree(toy(), tmp_path / "source")
    with editing(folder) as tensors:
        tensors["lm_head.weight"][5] = torch.inf
    with pytest.raises(InputError, match="NaN or infinity, so it cannot write"):
        write_held_out(opened(folder), CPU, 2, 8, 0, False, Progress())
