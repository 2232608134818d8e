"""Padded steps over poisoned buffers. On a GPU they are replayed from graphs, and computed in BF16."""

import copy
from contextlib import nullcontext

import pytest
import torch

from mlaquant import quantize, split
from mlaquant.checkpoint.split_reader import open_model
from mlaquant.config.generation import RuntimeConfig
from mlaquant.runtime import attention, model_runner, native_runner
from mlaquant.runtime.block_manager import BLOCK_SIZE, SequenceChunk
from mlaquant.runtime.native_runner import NativeRunner
from mlaquant.runtime.session import load_session
from mlaquant.utils.devices import resolve_device
from mlaquant.utils.distributed import Ranks, started
from tests.helpers.releases import RUNNABLE
from tests.helpers.runtime_toys import (
    NEW_TOKENS,
    PROMPTS,
    case,
    expected_logits,
    followed,
    logits_of,
    random_prompts,
    released,
    session_of,
)
from tests.helpers.toys import FAMILIES

DEVICE = resolve_device("auto")
ON_GPU = DEVICE.type == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
pytestmark = pytest.mark.usefixtures("no_fallback")


def typical_error(got, expected):
    """The median over tokens, since in BF16 a few choose other experts."""
    return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).median())


@pytest.mark.parametrize(
    ("family", "gpu_experts"),
    [("deepseek_v3", None), ("deepseek_v32", 2), ("granitemoe", 0), ("mimo_v2_flash", None), ("glm_52", None)],
)
def test_replay_equals_eager_at_every_batch_size(toy, release, poisoned, family, gpu_experts):
    made = case(toy(family)) if family in FAMILIES else released(release(family), family)[1]
    model = session_of(made.folder, DEVICE, gpu_experts=gpu_experts).runner.model
    replaying, eager = NativeRunner(model, Ranks()), NativeRunner(model, Ranks(), use_graphs=False)
    texts = random_prompts(*[BLOCK_SIZE - 2 + row % 4 for row in range(32)], 2 * BLOCK_SIZE - 3)
    sizes = [*range(1, 34), 1, 33, 3, 17, 2, 9, 5, 25] if ON_GPU else [33, 1, 3, 17, 2]
    starts, logits = [len(text) for text in texts], [[] for _ in texts]
    for each in (replaying, eager):
        each.reserve(33, 3 * BLOCK_SIZE)
        each.prefill([SequenceChunk(row, 0, text) for row, text in enumerate(texts)])
    for turn, size in enumerate(sizes):
        rows = [(turn + i) % 33 for i in range(size)]
        for buffers in replaying.buffers.values():
            buffers.inputs.fill_(2**30)
        chunks = [SequenceChunk(row, len(texts[row]), [1 + turn + row]) for row in rows]
        got, expected = replaying.step(chunks), eager.step(chunks)
        assert torch.equal(got.logits, expected.logits) and torch.equal(got.states, expected.states), size
        for whole in (got.states._base, got.logits._base):
            assert not whole[size:].any()
        for chunk, own in zip(chunks, got.logits.cpu().clone(), strict=True):
            texts[chunk.row] += chunk.tokens
            logits[chunk.row].append(own)

    # A random indexer's scores are all near ties, so BF16 changes its choice for many tokens.
    tolerance = (0.15 if family in ("deepseek_v32", "glm_52") else 0.06) if ON_GPU else 1e-5
    for row in (0, 1, 2, 3, 32):
        whole = expected_logits(made.model, [texts[row][: starts[row] + 1]], [[*texts[row][starts[row] + 1 :], 0]])
        assert typical_error(torch.stack(logits[row]), whole) < tolerance
    if ON_GPU:
        segments = 1 if gpu_experts is None else 1 + (2 if family == "granitemoe" else 1)
        assert {len(x.graphs) for x in replaying.cuda_graphs.values()} == {segments} and not eager.cuda_graphs


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "granitemoe"])
def test_prompts_are_padded_and_share_a_graph(toy, poisoned, family):
    made = case(toy(family))
    replaying, eager = (NativeRunner(session_of(made.folder, DEVICE).runner.model, use_graphs=x) for x in (True, False))
    replaying.pads_prompts = eager.pads_prompts = True
    for prompts in (random_prompts(70), random_prompts(17, 3, 40), random_prompts(96)):
        found = []
        for each in (replaying, eager):
            each.reserve(3, 2 * BLOCK_SIZE)
            found.append(each.prefill([SequenceChunk(row, 0, x) for row, x in enumerate(prompts)], keep=True))
        assert all(map(torch.equal, found[0][0], found[1][0])) and torch.equal(found[0][1], found[1][1])
        got = eager.model.logits(torch.cat(found[0][0]), eager.kernels).cpu()
        assert typical_error(got, torch.cat([logits_of(made.model, x) for x in prompts])) < (0.15 if ON_GPU else 1e-5)
    assert list(replaying.buffers) == [96] and list(replaying.cuda_graphs) == [(96, 16)] * ON_GPU


@pytest.mark.parametrize("settings", [{}, {"kv_cache": "fp8"}])
def test_long_chunks_expand_the_cache_to_the_same_result(toy, out, data, poisoned, monkeypatch, settings):
    quantize(toy(), out, method="rtn", device="cpu", **data, **settings)
    rests = random_prompts(2, 3, 4, 5)
    absorbed = followed(session_of(out, DEVICE), PROMPTS, rests)
    monkeypatch.setattr(model_runner, "PREFILL_TOKENS", 75)
    monkeypatch.setattr(native_runner, "EXPANDING_TOKENS", 0)
    monkeypatch.setattr(native_runner, "EXPANDING_PAIRS", 0)
    monkeypatch.setattr(attention, "EXPANDED_VALUES", 2**15)
    session, widths = session_of(out, DEVICE), set()
    attend = session.runner.kernels.attend
    session.runner.kernels.attend = lambda *x: widths.add(x[2].entries.shape[1]) or attend(*x)
    assert typical_error(followed(session, PROMPTS, rests), absorbed) < (0.03 if ON_GPU else 1e-5)
    assert {2, 4} <= widths  # heads at a time


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=needs_gpu)])
def test_a_prompt_that_is_worth_expanding_agrees_with_transformers(toy, size):
    made, job = case(toy(max_position_embeddings=4096)), (random_prompts(3200), random_prompts(9))
    with started(size, DEVICE, "mlaquant.runtime.worker") if size > 1 else nullcontext() as ranks:
        got = followed(session_of(made.folder, DEVICE, ranks), *job)
    assert typical_error(got, expected_logits(made.model, *job)) < (0.03 if ON_GPU else 1e-5)


@needs_gpu
def test_a_replayed_step_never_waits_for_the_gpu(toy):
    own = session_of(case(toy()).folder, DEVICE).runner
    own.reserve(3, 2 * BLOCK_SIZE)
    own.step([SequenceChunk(row, 0, [1]) for row in range(3)])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for position in range(1, BLOCK_SIZE + 2):
            output = own.step([SequenceChunk(row, position, [1 + row]) for row in range(3)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.logits.isfinite().all() and list(own.cuda_graphs) == [(4, 1)]


@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_as_close_as_transformers_own_in_bf16(toy, family):
    made = case(toy(family))
    exact = expected_logits(made.model, PROMPTS, made.answers)
    noise = typical_error(expected_logits(copy.deepcopy(made.model).bfloat16(), PROMPTS, made.answers), exact)
    assert typical_error(followed(session_of(made.folder, DEVICE), PROMPTS, made.answers), exact) < 1.2 * noise


@needs_gpu
@pytest.mark.parametrize("name", RUNNABLE)
def test_releases_and_their_outputs_run_on_the_gpu(release, name):
    """One prompt, since each size of a batch has kernels of its own to compile."""
    job = random_prompts(61), random_prompts(15)
    for made, gpu_experts in zip(released(release(name), name), (None, 1), strict=True):
        session = session_of(made.folder, DEVICE, as_reference=True, gpu_experts=gpu_experts)
        error = typical_error(followed(session, *job), expected_logits(made.model, *job))
        assert error < (0.15 if hasattr(made.model.config, "index_topk") else 0.03), made.folder.name


@needs_gpu
@pytest.mark.parametrize("settings", [{"format": "nvfp4", "rest": "fp8"}, {"kv_cache": "fp8"}])
def test_rounded_activations_agree_with_the_cpu(toy, out, data, settings):
    quantize(toy(), out, method="rtn", device="cpu", **data, **settings)
    rests = random_prompts(8, 9, 10, 11)
    plain, expected, got = (
        followed(session_of(x, y), PROMPTS, rests)
        for x, y in ((toy(), torch.device("cpu")), (out, torch.device("cpu")), (out, DEVICE))
    )
    assert typical_error(got, expected) < 0.75 * typical_error(plain, expected)


@needs_gpu
def test_drafts_and_ranks_run_through_graphs(toy):
    made = case(toy())
    exact = expected_logits(made.model, PROMPTS, made.answers)
    with started(2, DEVICE, "mlaquant.runtime.worker") as ranks:
        session = session_of(made.folder, DEVICE, ranks, draft="mtp")
        assert typical_error(followed(session, PROMPTS, made.answers), exact) < 0.03
        answers = session.generate(PROMPTS, NEW_TOKENS)
    logits = expected_logits(made.model, PROMPTS, answers)
    behind = logits.amax(1) - logits.gather(1, torch.tensor(answers).view(-1, 1))[:, 0]
    assert (behind < 0.05).float().mean() > 0.9 and session.proposed


@needs_gpu
def test_a_split_runs_on_the_gpu(toy, out):
    made = case(toy())
    split(made.folder, out, ranks=2, redundant=2)
    exact = expected_logits(made.model, PROMPTS, made.answers)
    with started(2, DEVICE, "mlaquant.runtime.worker") as ranks:
        session = load_session(open_model(out), DEVICE, RuntimeConfig(), ranks)
        assert typical_error(followed(session, PROMPTS, made.answers), exact) < 0.03
