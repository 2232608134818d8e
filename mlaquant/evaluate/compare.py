"""Running a reference and a checkpoint side by side, layer by layer."""

import torch
from torch import Tensor

from mlaquant.errors import CheckFailed, InputError, explained
from mlaquant.evaluate import sinks
from mlaquant.evaluate.metrics import Tally
from mlaquant.formats.floats import all_finite
from mlaquant.progress import Progress
from mlaquant.stream.model import StreamedModel

PASS_TOKENS = 65536
"""The tokens whose hidden states are held at once. More take further passes over the files."""
LOGIT_TOKENS = 256


@torch.no_grad()
def compare(reference: StreamedModel, model: StreamedModel, windows: Tensor, progress: Progress) -> Tally:
    tally, layers = Tally(), reference.checkpoint.architecture.layers
    progress.start(f"Validating on {len(windows)} x {windows.shape[1]} tokens", len(windows) * (layers + 1))
    openings = [sinks.first_tokens(windows).to(reference.device)]
    for ids in windows.to(reference.device).split(max(1, PASS_TOKENS // windows.shape[1])):
        # Each holds the states of the openings, for as long as they are followed, and then of the windows.
        expected, got = (_embed(x, [*openings, ids]) for x in (reference, model))
        openings = []
        for layer in range(layers):
            with explained(f"validating layer {layer}"):
                expected, expected_routes = reference.run_layer(layer, *expected)
                got, routes = model.run_layer(layer, *got)
                _require_finite(expected[-1], got[-1], f"layer {layer}")
                tally.add_hidden(layer, expected[-1], got[-1])
                if expected_routes is not None and routes is not None:
                    tally.add_routes(layer, expected_routes, routes)
                if len(expected) > 1 and sinks.formed(*expected):
                    tally.sink_layer, tally.lost_sinks = layer, sinks.lost_share(expected[0], got[0])
                if tally.sink_layer is not None or layer >= layers // 2:
                    expected, got = expected[-1:], got[-1:]
            progress.advance(len(ids), f"layer {layer} comparison")

        with explained("validating the head"), reference.head() as expected_head, model.head() as head:
            for window in range(len(ids)):
                for start in range(0, ids.shape[1], LOGIT_TOKENS):
                    cut = (slice(window, window + 1), slice(start, start + LOGIT_TOKENS))
                    expected_logits, logits = expected_head(expected[-1][cut])[0], head(got[-1][cut])[0]
                    _require_finite(expected_logits, logits, "the head")
                    tally.add_logits(expected_logits, logits, ids[window, start + 1 :][:LOGIT_TOKENS])
        progress.advance(len(ids), "comparison of logits")
    return tally


def _embed(model: StreamedModel, batches: list[Tensor]) -> list[Tensor]:
    with model.embedding(torch.cat([ids.flatten() for ids in batches])) as embed:
        return [embed(ids) for ids in batches]


def _require_finite(expected: Tensor, got: Tensor, place: str) -> None:
    if not all_finite(expected):
        raise InputError(f"The reference gives NaN or infinity in {place}. Its weights there are damaged.")
    if not all_finite(got):
        raise CheckFailed(f"The checkpoint gives NaN or infinity in {place}. Its weights or scales there are damaged.")
