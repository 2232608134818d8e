"""The families whose caches hold states: batches, rolling back, drafts and graphs. They are held to transformers."""

import copy
import functools
import random
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import interpreter

from mlaquant.kernels.decode.gpu import TritonKernels
from mlaquant.runtime import compressed_attention, graphs
from mlaquant.runtime.batching import Session
from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.native_runner import NativeRunner
from mlaquant.utils.devices import resolve_device
from mlaquant.utils.distributed import started
from tests.helpers.oracles import relative_error
from tests.helpers.releases import RELEASES, judge
from tests.helpers.runtime_toys import CPU, expected_logits, followed, logits_of, random_prompts, session_of
from tests.helpers.shrunk import make_shrunk
from tests.helpers.sweep import whole_model

DEVICE = resolve_device("auto")
ON_GPU = DEVICE.type == "cuda"
# With few heads, an indexer's scores tie at zero.
SHRUNK = {
    "qwen3_next": {},
    "glm5_next": {"index_n_heads": 32},
    "qwen4_moe": {"indexer_n_heads": 32},
}
NAMES = ["qwen3_5_moe", "kimi_linear", "kimi_k3", "deepseek_v4", *SHRUNK]
pytestmark = pytest.mark.usefixtures("no_fallback")


@pytest.fixture(scope="module")
def made(release, tmp_path_factory):
    @functools.cache
    def make(name):
        if name in RELEASES:
            return SimpleNamespace(folder=release(name), model=judge(release(name)))
        folder = make_shrunk(tmp_path_factory.mktemp(name), name, **SHRUNK[name])
        return SimpleNamespace(folder=folder, model=whole_model(folder, name).requires_grad_(False))

    return make


def errors_of(logits, expected):
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("name", NAMES)
def test_ragged_steps_take_tokens_back_and_replay_equals_eager(made, poisoned, name):
    """Sequences sit steps out, end their chunks with tokens that are then replaced, and begin anew."""
    model, rng = session_of(made(name).folder, DEVICE, as_reference=True).runner.model, random.Random(0)
    replaying, eager = runners = [NativeRunner(model, use_graphs=x) for x in (True, False)]
    texts, got = random_prompts(180, 70, 60), [{}, {}, {}]
    texts[1][3] = texts[1][20] = 0  # an end token cuts Qwen4's n-grams
    done, replaying.pads_prompts, eager.pads_prompts = [0, 0, 0], True, True
    for each in runners:
        each.reserve(3, 192, rollback=3)
        each.prefill([SequenceChunk(2, 0, texts[0][:9])])
    for turn in range(24 if ON_GPU else 10):
        counts = {0: 100, 1: 1} if turn == 0 else {0: 25, 1: 17, 2: 2} if turn == 2 else {}
        counts = counts or {row: rng.choice([1, 1, 2]) for row in rng.sample(range(3), rng.randint(1, 3))}
        chunks = [
            SequenceChunk(row, done[row], texts[row][done[row] : done[row] + count] + [7] * rng.randint(0, 3))
            for row, count in counts.items()
        ]
        logits = replaying.step(chunks).logits
        assert not ON_GPU or torch.equal(logits, eager.step(chunks).logits), turn
        for (row, start, _), own in zip(
            chunks, logits.cpu().clone().split([len(x.tokens) for x in chunks]), strict=True
        ):
            got[row] |= dict(enumerate(own[: counts[row]], start))
            done[row] += counts[row]
    assert done[0] > 128 and bool(replaying.cuda_graphs) == ON_GPU
    for text, own in zip(texts, got, strict=True):
        expected = logits_of(made(name).model, text[: len(own)])
        errors = errors_of(torch.stack(list(own.values())), expected)
        if not ON_GPU:
            assert errors.max() < 2e-5
        elif errors.median() > 0.03:  # BF16 tips an indexer's choices, in transformers too
            rounded = logits_of(copy.deepcopy(made(name).model).bfloat16(), text[: len(own)])
            assert errors.median() < 1.2 * errors_of(rounded, expected).median()
    with pytest.raises(ValueError, match="takes back more tokens"):
        replaying.step([SequenceChunk(0, done[0] - 4, [1])])


def test_v4s_window_goes_round_a_ring(made, poisoned, monkeypatch):
    monkeypatch.setattr(compressed_attention, "RING_TOKENS", 48)
    case, (text,) = made("deepseek_v4"), random_prompts(200)
    runner = session_of(case.folder, DEVICE, as_reference=True).runner
    runner.reserve(2, 256, rollback=2)
    assert len(runner.kv_caches[0][0].kv.entries) == 2 * 64
    got = [runner.step([SequenceChunk(0, 0, text[:20]), SequenceChunk(1, 0, text[:189])]).logits[20:].cpu().clone()]
    got += [runner.step([SequenceChunk(1, x, [text[x], 7, 7])]).logits[:1].cpu().clone() for x in range(189, 196)]
    expected = logits_of(case.model, text[:196])
    errors = (torch.cat(got) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.03 if ON_GPU else errors.max() < 2e-5


class Knowing:
    """Proposes the answers themselves, with every fourth token spoilt."""

    reads_states = False

    def __init__(self, answers):
        self.answers = answers

    def propose(self, texts, count):
        spoilt = [[token + (i % 4 == 2) for i, token in enumerate(x)] for x in self.answers]
        return [spoilt[text.index][len(text.answer) :][:count] for text in texts]

    def reserve(self, *_): ...

    release = reserve


@pytest.mark.parametrize("name", NAMES)
def test_greedy_tokens_equal_transformers_alone_in_a_batch_and_with_a_draft(made, name):
    runner, prompts = session_of(made(name).folder, as_reference=True).runner, random_prompts(2, 29, 18)
    answers = Session(runner, 2).generate(prompts, 7)
    assert expected_logits(made(name).model, prompts, answers).argmax(1).view(3, 7).tolist() == answers
    assert Session(runner).generate(prompts[1:2], 7) == answers[1:2]
    drafting = Session(runner, 2, Knowing(answers), 4)
    assert drafting.generate(prompts, 7) == answers and 0 < drafting.accepted < drafting.proposed


def test_a_model_with_states_drafts_for_itself(made):
    folder = made("qwen3_5_moe").folder
    session, alone = session_of(folder, draft=str(folder)), session_of(folder)
    prompts, runner = random_prompts(5, 20), session._proposer._runner
    step = runner.step  # its last guess but one is spoilt, so it must take that back

    def spoiling(chunks, *rest, **named):
        output = step(chunks, *rest, **named)
        return output._replace(logits=output.logits.roll(int(not named and chunks[0].start % 3 == 0), 1))

    runner.step = spoiling
    propose, seen = session._proposer.propose, []

    def noting(texts, count):
        drafts = propose(texts, count)
        seen.extend((x.index, len(x.answer), y[0]) for x, y in zip(texts, drafts, strict=True))
        return drafts

    session._proposer.propose = noting
    answers = alone.generate(prompts, 12)
    assert session.generate(prompts, 12) == answers and session.accepted < session.proposed
    assert all(answers[index][place] == token for index, place, token in seen)


@pytest.mark.usefixtures("preloaded")
def test_ranks_share_the_kv_cache_beside_the_states(made):
    job = random_prompts(3, 29), random_prompts(4, 5)
    with started(2, CPU, "mlaquant.runtime.worker") as ranks:
        for name in ("kimi_k3", "deepseek_v4", "qwen4_moe"):
            got = followed(session_of(made(name).folder, CPU, ranks, as_reference=True, context_parallel=2), *job)
            assert relative_error(got, expected_logits(made(name).model, *job)) < 1e-5, name


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen4_moe"])
def test_rows_in_lockstep_cross_a_block(made, name):
    runner, ids = session_of(made(name).folder).runner, torch.tensor([x[:66] for x in random_prompts(66, 67)])
    runner.reserve(2, 66)
    got = torch.stack([runner.step_rows(column, position) for position, column in enumerate(ids.T)], 1)
    assert relative_error(got, made(name).model(ids).logits) < 1e-5


class Capturing(TorchDispatchMode):
    """Notes all that a graph would hold, and refuses what cannot be captured."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def note(self, name, *arguments):
        self.calls.append((name, str(tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), arguments))))

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        masks = [x for x in tree_leaves(args[1:2]) if torch.is_tensor(x) and x.dtype == torch.bool]
        if "index" in function.__name__:
            assert not masks, function
        else:
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}, function
        assert "lift_fresh" not in function.__name__ or not args[0].dim(), "a copy from the host"
        self.note(function, args, kwargs)
        result = function(*args, **kwargs or {})
        assert not any(x.is_meta for x in tree_leaves(result) if torch.is_tensor(x)), "not on the model's device"
        return result


@pytest.mark.skipif(ON_GPU, reason="graphs are captured there")
@pytest.mark.parametrize("name", NAMES)
def test_a_step_asks_the_host_nothing_and_is_the_same_at_any_position(made, monkeypatch, name):
    """The GPU's code runs in BF16, without its Triton kernels. Only Qwen4's table needs the host, between graphs."""
    monkeypatch.setattr("mlaquant.runtime.weights.working_dtype", lambda _: torch.bfloat16)
    runner, modes, cuts = session_of(made(name).folder, as_reference=True).runner, [], []

    def launch(kernel, result, *arguments, **options):
        modes[-1].note(kernel.fn.__name__, kernel.grid, [x for x in arguments if not hasattr(x, "block_shape")])
        result.zero_()

    def capture(work):
        modes.append(Capturing())
        while True:
            with monkeypatch.context() as patch, modes[-1], torch.device("meta"):
                patch.setattr(interpreter.GridExecutor, "__call__", launch)
                for method in ("cpu", "tolist", "numpy"):
                    patch.setattr(torch.Tensor, method, lambda _: pytest.fail("a copy to the host"))
                try:
                    cuts.append(next(work))
                except StopIteration as end:
                    return end.value

    monkeypatch.setattr(graphs, "run_eagerly", capture)
    runner.kernels, runner.pads_prompts, runner._fall_back = TritonKernels(torch.bfloat16), True, lambda _: False
    runner.model.logits = lambda states, _: states
    runner.reserve(3, 160, rollback=2)
    for _ in range(2):  # as before a capture, the first time makes what is kept
        runner.step([SequenceChunk(0, 0, [1] * 120)])
    runner.step([SequenceChunk(1, 0, [2] * 3), SequenceChunk(2, 0, [3] * 100)])
    runner.step([SequenceChunk(0, 119, [4] * 3)])
    runner.step([SequenceChunk(2, 100, [5]), SequenceChunk(1, 3, [6, 7]), SequenceChunk(0, 120, [8])])
    prompt, prompts, step, steps = (mode.calls for mode in modes[1:])
    assert prompt == prompts and step == steps and len(step) > 50 and len(cuts) == 5 * (name == "qwen4_moe")
