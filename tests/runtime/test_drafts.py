"""Drafts that read the model's hidden states."""

import torch

from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.model import Tap
from tests.helpers.oracles import relative_error, whole_model
from tests.helpers.runtime_toys import PROMPTS, session_of


def test_a_tap_gets_the_states_between_transformers_layers(toy):
    runner, model, prompt = session_of(toy()).runner, whole_model(toy()), PROMPTS[1]
    runner.model.tap = Tap([0, 1, 2], lambda states, _: torch.cat(states, 1))
    runner.reserve(1, len(prompt))
    (states,), logits = runner.prefill([SequenceChunk(0, 0, prompt)], keep=True)
    outputs = []
    for module in (model.model.embed_tokens, *model.model.layers, model.model.norm):
        module.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    assert relative_error(logits[0], model(torch.tensor([prompt])).logits[0, -1]) < 1e-5
    for got, expected in zip(states.chunk(4, 1), [outputs[-1], *outputs[:-1]], strict=True):
        assert relative_error(got, expected) < 1e-5
