"""Running a reference and a checkpoint side by side, layer by layer."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from mlaquant.data.sequences import Sequences
from mlaquant.eval.equivalence.weights import WeightComparison
from mlaquant.eval.reference_cache import CacheFolder
from mlaquant.eval.teacher_forced import sinks
from mlaquant.eval.teacher_forced.accumulator import MetricsAccumulator
from mlaquant.eval.teacher_forced.details import DetailsCollector
from mlaquant.eval.teacher_forced.reference import ReferencePass, embed, require_finite_reference
from mlaquant.formats.floats import all_finite
from mlaquant.layerwise.model import StreamedModel
from mlaquant.utils.errors import CheckFailed, explained
from mlaquant.utils.progress import Progress

PASS_TOKENS = 65536
"""The tokens whose hidden states are held at once. More take further passes over the files."""
LOGIT_TOKENS = 256
SAMPLE_VALUES, LEAST_SAMPLE = 2**26, 512
"""Layers are compared on as many tokens as have this many values in all layers, since the cache holds those."""


@dataclass(frozen=True)
class SideBySide:
    """Runs both models on the same tokens, and gives their states to `metrics` and `details`."""

    reference: StreamedModel
    model: StreamedModel
    weights: WeightComparison
    details: DetailsCollector | None
    progress: Progress
    metrics: MetricsAccumulator
    kept: Mapping[int, Tensor]
    """If the checkpoint is pruned, the reference's number of each of its experts, by layer."""

    @torch.no_grad()
    def run(self, sequences: Sequences, cache_folder: CacheFolder) -> None:
        reference, (count, length) = self.reference, sequences.ids.shape
        layers = reference.checkpoint.architecture.layers
        share = max(LEAST_SAMPLE, SAMPLE_VALUES // (layers * reference.row_layout.width)) / sequences.ids.numel()
        inputs = [
            "teacher-forced",
            sequences.digest,
            count,
            length,
            PASS_TOKENS,
            share,
            reference.activation_quantizer.simulated,
        ]
        first_tokens = [sinks.first_tokens(sequences.ids).to(reference.device)]
        with cache_folder.open([reference.checkpoint], reference.device, inputs) as cache:
            self.progress.start(f"Validating on {count} x {length} tokens", count * (layers + 1))
            for ids in sequences.ids.to(reference.device).split(max(1, PASS_TOKENS // length)):
                order = torch.randperm(ids.numel(), generator=torch.Generator().manual_seed(0)).to(ids.device)
                sample, batches = order[: math.ceil(share * ids.numel())], [*first_tokens, ids]
                self._run_pass(ReferencePass(reference, cache, batches, sample), batches, sample)
                first_tokens = []
        with explained("comparing the weights"):
            self.weights.finish()

    def _run_pass(self, original: ReferencePass, batches: list[Tensor], sample: Tensor) -> None:
        ids, layers = batches[-1], self.reference.checkpoint.architecture.layers
        metrics, details, values = self.metrics, self.details, self.reference.row_layout.values
        # The states of the first-token samples, for as long as they are followed, and then those of the sequences.
        got = embed(self.model, batches)
        for layer in range(layers):
            with explained(f"validating layer {layer}"):
                expected = original.layer(layer, follow_first_tokens=len(got) > 1)
                with details.probing_experts(layer) if details and expected.routes is not None else nullcontext():
                    got, routes = self.model.run_layer(layer, *got)
                _require_finite(got[-1], f"layer {layer}")
                sampled = got[-1].flatten(0, 1)[sample]
                metrics.add_hidden(layer, values(expected.sample), values(sampled))
                if expected.routes is not None and routes is not None:
                    metrics.add_routes(layer, expected.routes, self.kept[layer][routes] if self.kept else routes)
                if details:
                    details.add_layer(layer, expected, sampled, ids.numel())
                if expected.sinks is not None:
                    metrics.sink_layer, metrics.lost_sinks = layer, sinks.lost_share(expected.sinks, values(got[0]))
                if metrics.sink_layer is not None or layer >= layers // 2:
                    got = got[-1:]
                self.weights.compare_layer(layer)
            self.progress.advance(len(ids), f"layer {layer} comparison")
        self._compare_logits(original, got[-1], ids)
        self.progress.advance(len(ids), "comparison of logits")

    def _compare_logits(self, original: ReferencePass, hidden: Tensor, ids: Tensor) -> None:
        with explained("validating the head"), self.reference.head() as expected_head, self.model.head() as head:
            for sequence in range(len(ids)):
                expected_states, states = original.last_states(sequence), hidden[sequence : sequence + 1]
                for start in range(0, ids.shape[1], LOGIT_TOKENS):
                    chunk = slice(start, start + LOGIT_TOKENS)
                    expected, logits = expected_head(expected_states[:, chunk])[0], head(states[:, chunk])[0]
                    require_finite_reference(expected, "the head")
                    _require_finite(logits, "the head")
                    self.metrics.add_logits(expected, logits, ids[sequence, start + 1 :][:LOGIT_TOKENS])
                    if self.details:
                        self.details.add_logits(expected, logits)
            if self.details:
                self.details.logit_lens(expected_head, head, LOGIT_TOKENS)


def _require_finite(values: Tensor, place: str) -> None:
    if not all_finite(values):
        raise CheckFailed(f"The checkpoint gives NaN or infinity in {place}. Its weights or scales there are damaged.")
