"""Layers of linear attention with our delta rule, against transformers' own."""

import copy

import pytest
import torch
from transformers import KimiLinearConfig, Qwen3NextConfig
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from mlaquant.layerwise import delta_rule
from tests.helpers.oracles import relative_error

QWEN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 20}
LAYERS = {
    "by head": lambda: Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=32, **QWEN), 0),
    "by channel": lambda: KimiLinearDeltaAttention(
        KimiLinearConfig(hidden_size=32, linear_num_heads=3, linear_head_dim=8), 0
    ),
}


@pytest.mark.parametrize("length", [1, 16, 150])
@pytest.mark.parametrize("decay", LAYERS)
def test_outputs_and_gradients_are_transformers_own(monkeypatch, decay, length):
    torch.manual_seed(0)
    theirs, calls = LAYERS[decay](), []
    for name, parameter in theirs.named_parameters():
        if name.endswith(("A_log", "dt_bias")):  # from a long memory to one that underflows within a chunk
            parameter.data.copy_(torch.linspace(-3, 3, parameter.numel()).view_as(parameter))
    own = delta_rule.chunk_delta_rule
    monkeypatch.setattr(delta_rule, "chunk_delta_rule", lambda *x: calls.append(1) or own(*x))
    delta_rule.use_own_delta_rule(ours := copy.deepcopy(theirs))
    hidden, probe, found = torch.randn(2, length, 32, requires_grad=True), torch.randn(2, length, 32), []
    for layer in (ours, theirs):
        output = layer(hidden)
        found.append((output.detach(), *torch.autograd.grad(output, hidden, probe)))
    assert len(calls) == 1
    for got, expected in zip(*found, strict=True):
        assert relative_error(got, expected) < 2e-5
