"""Each Triton decode kernel against its reference, and the references' products against float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from mlaquant.formats.activations import Rule
from mlaquant.kernels.decode import attention, gemv, gpu, routing
from mlaquant.kernels.decode.operands import (
    AttentionMetadata,
    AttentionOutput,
    Heads,
    KVCache,
    Matrix,
    Norm,
    RoPE,
    RouterConfig,
    Routes,
)
from mlaquant.kernels.decode.reference import swiglu
from tests.helpers.kernels import DEVICE, DTYPE, FAST, ON_GPU, REFERENCE, close
from tests.helpers.matrices import FORMATS, in_float64, random_matrix
from tests.helpers.oracles import relative_error

pytestmark = pytest.mark.usefixtures("seeded")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def random_norm(width):
    return Norm((torch.rand(width) + 0.5).bfloat16(), 1e-5)


@pytest.mark.parametrize("tokens", [2, 19])
@pytest.mark.parametrize("number_format", FORMATS)
def test_products_agree_with_float64(number_format, tokens):
    matrix, norm = random_matrix(number_format, 1, 20, 288, bias=torch.randn(20)), random_norm(288)
    inputs = torch.randn(tokens, 320)[:, :288]
    x, weight = inputs.double(), in_float64(matrix).to(DEVICE)
    normed = x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt() * norm.weight
    gate, up = (normed @ weight.T + matrix.bias).chunk(2, 1)
    for kernels in (REFERENCE, FAST):
        close(kernels.linear(inputs, matrix, norm, gated=True), gate * gate.sigmoid() * up)
        kernels.add_linear(hidden := torch.ones(tokens, 20), inputs.to(DTYPE), matrix, 0.5)
        close(hidden, 1 + 0.5 * (x @ weight.T + matrix.bias))


@pytest.mark.parametrize(("number_format", "tokens"), [("nvfp4", 1), ("int4", 1), ("nvfp4", 9), ("plain", 9)])
def test_long_rows_are_summed_whole_and_alike_each_time(number_format, tokens):
    matrix, inputs = random_matrix(number_format, 1, 16, 2080), torch.randn(tokens, 2080, dtype=DTYPE)
    first, second = (FAST.linear(inputs, matrix, fp32=True) for _ in range(2))
    close(first, inputs.double() @ in_float64(matrix).to(DEVICE).T)
    assert torch.equal(first, second)


def test_a_program_may_take_its_rows_in_rounds(monkeypatch):
    monkeypatch.setattr(gemv, "_PROGRAMS", 1)
    matrix, inputs = random_matrix("nvfp4", 1, 64, 96, bias=torch.randn(64)), torch.randn(2, 96, dtype=DTYPE)
    gate, up = (inputs.double() @ in_float64(matrix).to(DEVICE).T + matrix.bias).chunk(2, 1)
    close(FAST.linear(inputs, matrix, gated=True), gate * gate.sigmoid() * up)


@pytest.mark.parametrize("tokens", [1, 70])
def test_int4_may_have_groups_of_one_word(tokens):
    matrix, inputs = random_matrix("int4", 1, 8, 96), torch.randn(tokens, 40, dtype=DTYPE)
    matrix = Matrix("int4", matrix.data[..., :5].contiguous(), torch.rand(1, 8, 5).bfloat16(), 8)
    close(FAST.linear(inputs, matrix), inputs.double() @ in_float64(matrix).to(DEVICE).T)


@pytest.mark.parametrize("size", [1e-12, 1e8])
def test_packed_products_keep_tiny_and_huge_inputs(size):
    matrix, inputs = random_matrix("nvfp4", 1, 20, 288), size * torch.randn(2, 288)
    close(FAST.linear(inputs, matrix, fp32=True), inputs.double() @ in_float64(matrix).to(DEVICE).T)


@pytest.mark.parametrize(
    "rule", [Rule("nvfp4", 0.002), Rule("fp8", 0.005), Rule("fp8", group=128), Rule("fp8"), Rule("mxfp4", group=32)]
)
def test_inputs_are_rounded_as_declared(rule):
    inputs = torch.randn(3, 384) * torch.logspace(-4, 0, 384)
    inputs[1] = 0
    identity = Matrix("plain", torch.eye(384)[None, ::12].contiguous(), inputs=rule)
    close(FAST.linear(inputs, identity), rule(inputs)[:, ::12])
    assert relative_error(rule(inputs), inputs) > 0.015


@pytest.mark.parametrize("tokens", [1, 7])
def test_each_head_meets_its_own_matrix(tokens):
    matrix, inputs = random_matrix("plain", 3, 24, 48), torch.randn(tokens, 3, 64, dtype=DTYPE)[..., :48]
    close(FAST.linear_by_head(inputs, matrix), torch.einsum("thk,hnk->thn", inputs.double(), matrix.data.double()))


@pytest.mark.parametrize(
    ("count", "rule"),
    [
        (64, RouterConfig(4, True, 1, 1, True, 1.8)),
        (48, RouterConfig(6, True, 6, 2, True, 2.5)),
        (20, RouterConfig(3, False, 4, 2, False, 16.0)),
        (5, RouterConfig(5, False, 1, 1, True, 1.0)),
    ],
)
def test_routers_agree(count, rule):
    logits, positions = torch.randn(9, count), torch.arange(9, dtype=torch.int32) - 1
    bias = 7 + 0.1 * torch.randn(count) if rule.sigmoid else None
    got, expected = (kernels.route(logits, bias, rule, positions, rule.sigmoid) for kernels in (FAST, REFERENCE))
    assert torch.equal(got.experts, expected.experts) and (got.experts[0] == -1).all()
    close(got.weights, expected.weights, 1e-5)
    for chosen in (
        FAST.route(logits * torch.nan, bias, rule, positions, rule.sigmoid).experts[1:, : rule.top_k].tolist()
    ):
        assert len(set(chosen) & set(range(count))) == rule.top_k


@pytest.mark.parametrize(
    ("number_format", "tokens", "limit"),
    [
        ("nvfp4", 0, None),
        ("nvfp4", 2, None),
        ("nvfp4", 70, None),
        ("int4", 2, None),
        ("int8", 2, None),
        ("plain", 9, None),
        ("nvfp4", 2, 0.2),
        ("nvfp4", 9, 0.2),
    ],
)
def test_experts_agree(number_format, tokens, limit):
    gate_up, down = random_matrix(number_format, 6, 64, 64), random_matrix(number_format, 6, 64, 32)
    experts = (torch.rand(tokens, 6) * torch.arange(6)).topk(2).indices.int()  # skewed, and expert 0 is idle
    experts[::3, 1], experts[2:3] = -1, -1
    routes = Routes(experts, torch.rand(tokens, 2).masked_fill(experts < 0, torch.nan))
    start, norm = torch.randn(tokens, 64), random_norm(64)
    got, expected = start.clone(), start.clone()
    for kernels, hidden in ((FAST, got), (REFERENCE, expected)):
        kernels.add_experts(hidden, hidden, norm, gate_up, down, routes, 0.7, limit and partial(swiglu, limit=limit))
    assert torch.equal(got[2:3], start[2:3])
    if tokens:
        close(got - start, expected - start)


@pytest.mark.parametrize(("number_format", "group"), [("nvfp4", 16), ("int4", 32), ("int4", 128)])
def test_experts_with_few_tokens_each_agree_with_float64(monkeypatch, number_format, group):
    """Expert 0 is idle, and expert 2 has two blocks of slots."""
    monkeypatch.delattr(gpu, "gemm")
    stacks = [random_matrix(number_format, 3, *sizes) for sizes in ((512, 256), (32, 256))]
    if group == 128:
        stacks = [replace(x, scales=x.scales[..., :2].contiguous(), group=group) for x in stacks]
    experts = torch.tensor([[2, 1], [-1, -1], [-1, 2]] + [[2, -1]] * 8, dtype=torch.int32)
    inputs, weights = torch.randn(11, 256, dtype=DTYPE), torch.rand(11, 2)
    FAST.add_experts(got := torch.zeros(11, 32), inputs, None, *stacks, Routes(experts, weights), 0.7)
    expected = torch.zeros(11, 32, dtype=torch.float64)
    for expert in range(3):
        gate_up, down = (in_float64(x, expert).to(DEVICE) for x in stacks)
        gate, up = (inputs.double() @ gate_up.T).chunk(2, 1)
        expected += 0.7 * (weights * (experts == expert)).sum(1, keepdim=True) * (gate * gate.sigmoid() * up) @ down.T
    close(got, expected)


@pytest.mark.parametrize(("tokens", "count", "top"), [(1, 5, 2), (8, 3, 3), (50, 37, 4)])
def test_blocks_hold_each_slot_once_under_its_expert(tokens, count, top):
    experts = (torch.rand(tokens, count) * torch.arange(1, count + 1)).topk(top).indices.int()
    experts[1::7, 0] = -1
    blocks = [x for x in routing.align_block_size(experts, count, 8).tolist() if x[0] != -1]
    found = sorted((slot, expert) for expert, *slots in blocks for slot in slots if slot != -1)
    assert found == [(slot, expert) for slot, expert in enumerate(experts.flatten().tolist()) if expert >= 0]
    assert len(blocks) == experts[experts >= 0].bincount().add(7).floor_divide(8).sum()


def poisoned(slots, heads, v_dim, k_dim, in_fp8):
    entries = torch.full((slots, heads, v_dim + k_dim), 127 if in_fp8 else torch.nan)
    return KVCache(entries.to(torch.uint8 if in_fp8 else DTYPE), v_dim, *[0.02, 0.03] * in_fp8)


@pytest.mark.parametrize(("interleaved", "in_fp8"), [(True, False), (False, True)])
def test_storing_agrees(interleaved, in_fp8):
    source = torch.randn(4, 7, 24, dtype=DTYPE)
    parts = [Heads(source[:, :3], random_norm(24)), Heads(source[:, 3:5]), Heads(source[:, 5:], random_norm(24))]
    positions, slots = torch.tensor([[3, 0, -1, 9], [5, 2, -1, -1]], dtype=torch.int32)
    rope, results = RoPE(torch.randn(10, 2, 6), interleaved), []
    for kernels in (FAST, REFERENCE):
        cache = poisoned(8, 2, 24, 24, in_fp8)
        queries = kernels.rope_and_cache(*parts, rope, positions, slots, cache)
        entries = cache.entries.view(torch.float8_e4m3fn).float() if in_fp8 else cache.entries
        assert entries[[0, 1, 3, 4, 6, 7]].isnan().all()
        results.append((queries, entries[[2, 5]]))
    for got, expected in zip(*results, strict=True):
        close(got, expected)


def test_absorbing_while_storing_agrees():
    queries, cached, matrix = (
        torch.randn(2, 3, 32, dtype=DTYPE),
        torch.randn(2, 1, 24),
        random_matrix("plain", 3, 16, 24),
    )
    parts = Heads(queries[..., 24:]), Heads(cached[..., 16:]), Heads(cached[..., :16], random_norm(16))
    places, results = (RoPE(torch.randn(4, 2, 4), True), *torch.tensor([[3, 0], [1, 0]], dtype=torch.int32)), []
    for kernels in (FAST, REFERENCE):
        cache = poisoned(2, 1, 16, 8, False)
        results.append(
            (*kernels.rope_cache_and_absorb(queries[..., :24], matrix, *parts, *places, cache), cache.entries)
        )
    for got, expected in zip(*results, strict=True):
        close(got, expected)


def ragged(cache, lengths, run):
    """Each length gets shuffled pages, and `run` tokens that end at it. No other slot holds a number."""
    table = torch.randperm(len(cache.entries) // 64, dtype=torch.int32).view(len(lengths), -1)
    for row, length in enumerate(lengths):
        slots = (table[row, :, None] * 64 + torch.arange(64)).flatten()[:length]
        values = torch.randn(length, *cache.entries.shape[1:], dtype=DTYPE)
        in_fp8 = cache.entries.dtype == torch.uint8
        cache.entries[slots] = (40 * values).to(torch.float8_e4m3fn).view(torch.uint8) if in_fp8 else values
    seen = (torch.tensor(lengths)[:, None] - torch.arange(run)).clamp_min(0).flatten().int()
    return AttentionMetadata(table, torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(run), seen, 64, run)


@pytest.mark.parametrize("run", [1, 16])
@pytest.mark.parametrize(("latent", "in_fp8"), [(True, False), (True, True), (False, False)])
def test_attention_agrees_and_an_empty_slot_gives_zeros(latent, in_fp8, run):
    heads, lengths = 6, [0, 1, 64, 65, 130]
    cache = poisoned(64 * 15, 1 if latent else 2, 48, 16 if latent else 48, in_fp8)
    metadata = ragged(cache, lengths, run)
    queries = torch.randn(5 * run, heads, 16 if latent else 48, dtype=DTYPE)
    absorbed = torch.randn(5 * run, heads, 48, dtype=DTYPE) if latent else None
    got, expected = (kernels.attend(queries, absorbed, cache, metadata, 0.2) for kernels in (FAST, REFERENCE))
    empty = metadata.seq_lens == 0
    for result in (got, expected):
        assert not result.values[empty].any() and (result.lse[empty] == -torch.inf).all()
    close(got.values, expected.values)
    close(got.lse[~empty], expected.lse[~empty])


def attention_agrees(heads, kv_heads, k_dim, v_dim, in_fp8, lengths, run):
    cache = poisoned(len(lengths) * (max(lengths) // 64 + 1) * 64, kv_heads, v_dim, k_dim, in_fp8)
    metadata, queries = ragged(cache, lengths, run), torch.randn(len(lengths) * run, heads, k_dim, dtype=DTYPE)
    absorbed = torch.randn(len(queries), heads, v_dim, dtype=DTYPE) if kv_heads == 1 else None
    got, expected = (kernels.attend(queries, absorbed, cache, metadata, 0.07) for kernels in (FAST, REFERENCE))
    close(got.values, expected.values)
    close(got.lse.nan_to_num(neginf=0), expected.lse.nan_to_num(neginf=0))


@pytest.mark.parametrize(
    ("sizes", "run", "kilobytes"),
    [((20, 1, 64, 512), 1, 228), ((2, 2, 48, 32), 64, 228), ((4, 1, 16, 48), 1, 100), ((4, 2, 24, 20), 16, 100)],
)
def test_attention_agrees_when_flipped_expanded_or_on_a_small_card(monkeypatch, sizes, run, kilobytes):
    monkeypatch.setattr(attention, "_PROGRAMS", 8)
    monkeypatch.setattr(attention, "shared_memory", lambda _: kilobytes)
    attention_agrees(*sizes, False, [130, 3], run)


@needs_gpu
@pytest.mark.parametrize(("lengths", "run"), [([500], 1), ([8200], 1), ([*range(0, 2000, 63)], 1), ([70, 999], 16)])
@pytest.mark.parametrize("in_fp8", [False, True])
@pytest.mark.parametrize("sizes", [(20, 1, 64, 512), (128, 1, 64, 512), (64, 4, 192, 128)])
def test_attention_agrees_at_released_sizes(sizes, in_fp8, lengths, run):
    attention_agrees(*sizes, in_fp8, lengths, run)


@needs_gpu
@pytest.mark.parametrize("sizes", [(20, 20, 256, 256), (8, 8, 192, 128)])
def test_expanded_attention_agrees_at_released_sizes(sizes):
    attention_agrees(*sizes, False, [40, 3000, 64], 64)


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 4, 32, 2048])
@pytest.mark.parametrize(
    ("number_format", "count", "hidden", "width", "top"),
    [("nvfp4", 65, 2048, 1536, 5), ("int4", 12, 7168, 2048, 9), ("fp8", 16, 2048, 768, 4)],
)
def test_experts_agree_at_released_sizes(number_format, count, hidden, width, top, tokens):
    pair = random_matrix(number_format, count, 2 * width, hidden), random_matrix(number_format, count, hidden, width)
    routes = Routes(torch.rand(tokens, count).topk(top).indices.int(), torch.rand(tokens, top))
    inputs, norm, sums = torch.randn(tokens, hidden), random_norm(hidden), torch.zeros(2, tokens, hidden)
    for kernels, own in zip((FAST, REFERENCE), sums, strict=True):
        kernels.add_experts(own, inputs, norm, *pair, routes, 1.0)
    close(*sums)


@pytest.mark.parametrize(("run", "window"), [(1, 70), (16, 9), (16, None)])
def test_attention_through_a_window_with_sinks_is_one_softmax(run, window):
    cache, sinks = poisoned(64 * 12, 2, 32, 48, False), torch.randn(4)
    metadata, queries = ragged(cache, [0, 5, 97, 180], run), torch.randn(4 * run, 4, 48, dtype=DTYPE)
    window_starts = (metadata.seq_lens - (window or 999)).clamp_min(0)
    if window:
        window_starts[run] = metadata.seq_lens[run]  # as on a rank that has none of the window
        metadata = metadata._replace(window_starts=window_starts)
    values, lse = torch.empty(4 * run, 4, 32), torch.empty(4 * run, 4)
    for token, (row, start, stop) in enumerate(zip(metadata.rows, window_starts, metadata.seq_lens, strict=True)):
        slots = (metadata.block_table[row, :, None] * 64 + torch.arange(64)).flatten()[start:stop]
        seen, keys = cache.entries[slots].float().repeat_interleave(2, 1).split([32, 48], 2)
        scores = torch.cat([0.2 * (keys * queries[token]).sum(2), sinks[None]])
        values[token], lse[token] = (scores.softmax(0)[:-1, :, None] * seen).sum(0), scores.logsumexp(0)
    for kernels in (FAST, REFERENCE):
        got = kernels.attend(queries, None, cache, metadata, 0.2, sinks)
        close(got.values, values)
        close(got.lse, lse)


@pytest.mark.parametrize("count", [3, 35])
def test_merging_parts_equals_one_softmax(count):
    scores, values = 5 * torch.randn(count, 2, 4, 5), torch.randn(count, 2, 4, 5, 24)  # parts, tokens, heads, keys
    scores[1], scores[:, 1] = -torch.inf, -torch.inf
    parts = AttentionOutput((scores.softmax(-1).nan_to_num()[..., None] * values).sum(3), scores.logsumexp(-1))
    whole = (
        scores[:, 0].permute(1, 0, 2).flatten(1).softmax(1)[..., None] * values[:, 0].transpose(0, 1).flatten(1, 2)
    ).sum(1)
    for kernels in (FAST, REFERENCE):
        merged = kernels.merge_attn_states(parts)
        close(merged.values[0], whole)
        assert not merged.values[1].any() and (merged.lse[1] == -torch.inf).all()


def test_index_scores_agree():
    cache = poisoned(64 * 9, 1, 0, 24, False)
    metadata, queries, weights = ragged(cache, [0, 64, 70], 1), torch.randn(3, 5, 24, dtype=DTYPE), torch.randn(3, 5)
    got, expected = (kernels.index_scores(queries, weights, cache, metadata) for kernels in (FAST, REFERENCE))
    assert torch.equal(got.isfinite(), expected.isfinite()) and got.isfinite().sum(1).tolist() == [0, 64, 70]
    close(got.nan_to_num(neginf=0), expected.nan_to_num(neginf=0))
