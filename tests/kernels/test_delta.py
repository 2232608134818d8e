"""The gated delta rule's kernels against its definition in float64, a token at a time."""

import pytest
import torch
from torch.nn.functional import conv1d, normalize, silu, softplus

from mlaquant.kernels.decode.operands import Chunks, DeltaRule, History, Norm
from tests.helpers.kernels import FAST, ON_GPU, REFERENCE, close

K_DIM, V_DIM = (128, 128) if ON_GPU else (12, 20)
HEADS, TAPS = 2, 4
pytestmark = pytest.mark.usefixtures("seeded")


def by_definition(inputs, gates, rule):
    """One whole sequence."""
    inputs, channels, keys = inputs.double(), rule.conv.shape[1], rule.k_heads * K_DIM
    mixed = conv1d(inputs[:, :channels].T, rule.conv.double().T[:, None], padding=TAPS - 1, groups=channels)
    state, outputs = torch.zeros(HEADS, K_DIM, V_DIM, dtype=torch.float64), []
    for x, rest in zip(silu(mixed.T), inputs[:, channels:], strict=False):
        q, k = normalize(x[: 2 * keys].view(2, -1, K_DIM), dim=2).expand(2, HEADS, K_DIM)
        raw, rates = rest[:-HEADS].view(HEADS, -1) + rule.dt_bias, rule.rates[:, None]
        g = rule.lower_bound * (rates * raw).sigmoid() if rule.lower_bound else -rates * softplus(raw)
        state = state * g.exp()[..., None]
        error = x[2 * keys :].view(HEADS, 1, V_DIM) - k[:, None] @ state
        state = state + rest[-HEADS:, None, None].sigmoid() * k[..., None] * error
        outputs.append((q[:, None] @ state)[:, 0] / K_DIM**0.5)
    outputs = torch.stack(outputs)
    normed = outputs * (outputs.square().mean(2, keepdim=True) + rule.norm.eps).rsqrt() * rule.norm.weight
    return normed * (silu(gates) if rule.silu_gate else gates.sigmoid())


@pytest.mark.parametrize("kernels", [REFERENCE, FAST], ids=["reference", "triton"])
@pytest.mark.parametrize(
    ("k_heads", "decays", "lower_bound", "rollback"), [(1, 1, None, 0), (2, K_DIM, None, 2), (2, K_DIM, -5.0, 0)]
)
def test_chunks_and_steps_follow_the_definition(kernels, k_heads, decays, lower_bound, rollback):
    """One head hardly forgets, and the other so fast that exp(-g) overflows within a chunk."""
    channels, length = 2 * k_heads * K_DIM + HEADS * V_DIM, 70 if kernels is REFERENCE or ON_GPU else 19
    norm, rates = Norm(torch.rand(V_DIM) + 0.5, 1e-6), torch.tensor([0.02, 16])
    bias = torch.randn(HEADS, decays) - torch.tensor([[200 if lower_bound else 0], [0]])
    rule = DeltaRule(torch.randn(TAPS, channels), rates, bias, norm, k_heads, lower_bound, decays == 1)
    inputs, gates = torch.randn(3, 80, channels + HEADS * (decays + 1)), torch.randn(3, 80, HEADS, V_DIM)
    expected = [by_definition(*x, rule) for x in zip(inputs, gates, strict=True)]
    states = torch.full((3, HEADS, K_DIM, V_DIM), torch.nan)
    ring, settled = torch.full((3, TAPS - 1 + rollback, inputs.shape[2]), torch.nan), [0, 0, 0]
    for spans in ({2: (0, length), 1: (0, 2)}, {1: (2, 3), 2: (length, length + 2)}, {1: (3, 4)}):
        values, own_gates, numbers, wanted = [], [], [], []
        for row, (start, stop) in spans.items():  # each chunk ends with tokens to take back, and then with padding
            end = stop + rollback
            values += [inputs[row, start:stop], torch.randn(rollback + 1, inputs.shape[2])]
            own_gates.append(gates[row, start : end + 1])
            wanted += [(len(numbers) + i, expected[row][start + i]) for i in range(stop - start)]
            numbers += [(row, x, start, end, settled[row]) for x in range(start, end)] + [(0, -1, 0, 0, 0)]
            settled[row] = max(settled[row], end - rollback)
        history = History(torch.cat(values), ring)
        chunks = Chunks(*torch.tensor(numbers, dtype=torch.int32).T.contiguous(), rollback, len(numbers) > 16)
        got = kernels.gated_delta(history, torch.cat(own_gates), rule, states, chunks)
        kernels.remember(history, chunks)
        close(got[[i for i, _ in wanted]], torch.stack([x for _, x in wanted]), 1e-2 if ON_GPU else 1e-4)
        assert not got[chunks.positions < 0].any()
    assert states[0].isnan().all() and ring[0].isnan().all()


def test_a_state_that_lags_takes_the_tokens_that_stood_once_more():
    channels = 2 * HEADS * K_DIM + HEADS * V_DIM
    norm, bias = Norm(torch.ones(V_DIM), 1e-6), torch.zeros(HEADS, 1)
    rule = DeltaRule(torch.randn(TAPS, channels), torch.full((HEADS,), 0.1), bias, norm, HEADS, None, True)
    inputs, gates = torch.randn(8, channels + 2 * HEADS), torch.randn(8, HEADS, V_DIM)
    for kernels, are_long in ((REFERENCE, False), (FAST, False), (FAST, True)):
        states, ring = torch.full((1, HEADS, K_DIM, V_DIM), torch.nan), torch.full((1, 6, inputs.shape[1]), torch.nan)
        for start, end, settled in ((0, 2, 0), (2, 6, 0), (4, 5, 3), (5, 8, 3)):
            numbers = torch.tensor([(0, x, start, end, settled) for x in range(start, end)], dtype=torch.int32)
            history, chunks = History(inputs[start:end], ring), Chunks(*numbers.T.contiguous(), 3, are_long)
            got = kernels.gated_delta(history, gates[start:end], rule, states, chunks)
            kernels.remember(history, chunks)
        close(got, by_definition(inputs, gates, rule)[5:], 1e-2 if ON_GPU else 1e-4)


@pytest.mark.parametrize("count", [3, 4])
def test_sinkhorn_agrees(count):
    logits = torch.randn(2, 30)[:, 5 : 5 + count**2].unflatten(1, (count, count))
    close(got := FAST.sinkhorn(logits, 20, 1e-6), REFERENCE.sinkhorn(logits, 20, 1e-6), 1e-5)
    close(torch.stack([got.sum(1), got.sum(2)]), torch.ones(2, 2, count), 1e-3)
