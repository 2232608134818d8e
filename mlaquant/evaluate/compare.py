"""Running a reference and a checkpoint side by side, layer by layer."""

import torch
from torch import Tensor

from mlaquant.errors import CheckFailed, InputError, explained
from mlaquant.evaluate.metrics import Tally
from mlaquant.formats.floats import all_finite
from mlaquant.progress import Progress
from mlaquant.stream.model import StreamedModel, hidden_of

PASS_TOKENS = 65536
"""The tokens whose hidden states are held at once. More take further passes over the files."""
LOGIT_TOKENS = 256


@torch.no_grad()
def compare(reference: StreamedModel, model: StreamedModel, windows: Tensor, progress: Progress) -> Tally:
    tally, layers = Tally(), reference.checkpoint.architecture.layers
    progress.start(f"Validating on {len(windows)} x {windows.shape[1]} tokens", len(windows) * (layers + 1))
    for ids in windows.to(reference.device).split(max(1, PASS_TOKENS // windows.shape[1])):
        with reference.embedding(ids), model.embedding(ids):
            expected = got = None
            for layer in range(layers):
                with explained(f"validating layer {layer}"):
                    expected, expected_routes = reference.run_layer(layer, ids, expected)
                    got, routes = model.run_layer(layer, ids, got)
                    _require_finite(hidden_of(expected), hidden_of(got), f"layer {layer}")
                    tally.add_hidden(layer, hidden_of(expected), hidden_of(got))
                    if expected_routes is not None and routes is not None:
                        tally.add_routes(layer, expected_routes, routes)
                progress.advance(len(ids), f"comparison of layer {layer}")

            with explained("validating the head"), reference.head(), model.head():
                for window in range(len(ids)):
                    for start in range(0, ids.shape[1], LOGIT_TOKENS):
                        cut = (slice(window, window + 1), slice(start, start + LOGIT_TOKENS))
                        expected_logits = reference.logits(ids[cut], hidden_of(expected)[cut])[0]
                        logits = model.logits(ids[cut], hidden_of(got)[cut])[0]
                        _require_finite(expected_logits, logits, "the head")
                        tally.add_logits(expected_logits, logits, ids[window, start + 1 :][:LOGIT_TOKENS])
            progress.advance(len(ids), "comparison of logits")
    return tally


def _require_finite(expected: Tensor, got: Tensor, place: str) -> None:
    if not all_finite(expected):
        raise InputError(f"The reference gives NaN or infinity in {place}. Its weights there are damaged.")
    if not all_finite(got):
        raise CheckFailed(f"The checkpoint gives NaN or infinity in {place}. Its weights or scales there are damaged.")
