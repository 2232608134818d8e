"""What each routed expert adds to its layer's output, by which the experts to prune are chosen.

REAP (Lasby et al., 2025) takes the mean of gate weight times output norm over an expert's tokens. Here the squares of
those are summed, so that an expert counts by its load too. docs/benchmarks.md compares that with REAP's mean, and with
scores from the KL's gradients, which take a backward pass and choose no better.
"""

import torch
from torch import Tensor

from mlaquant.algorithms.calibrated import ExpertStatistics
from mlaquant.calibrate.activation_buffer import ActivationBuffer
from mlaquant.calibrate.experts import ExpertTokens, RoutedExperts, RoutedTokens
from mlaquant.calibrate.layer import LayerPass
from mlaquant.calibrate.passes import Calibration
from mlaquant.calibrate.statistics import LayerStatistics
from mlaquant.layerwise.model import HeldLayer


class Saliency(Calibration):
    """Calibration's forward pass, and so its memory, its ranks and its saved activations."""

    def scores(self, layer: int) -> list[float] | None:
        """Of each expert, in a layer or a draft layer. A dense layer has none."""
        self._found: list[Tensor] = []
        self.solve(layer, LayerStatistics({}, {}, lambda *_: None))
        if not self._found:
            return None
        scores: list[float] = torch.stack(self._ep.ranks.all_gather(self._found[0])).sum(0).tolist()
        return scores

    def _layer_pass(self, layer: HeldLayer, stats: LayerStatistics | None) -> LayerPass:
        if not stats:
            return super()._layer_pass(layer, None)
        scoring = _ScoringPass(layer, self._ep, self._work, self._budget, None)
        scoring.found = self._found
        return scoring


class _ScoringPass(LayerPass):
    found: list[Tensor]

    def _routed_experts(self, routed: RoutedTokens, stats: LayerStatistics | None) -> RoutedExperts:
        experts = _ScoredExperts(self._layer, routed, self._ep, self._budget, None)
        experts.found = self.found
        return experts


class _ScoredExperts(RoutedExperts):
    found: list[Tensor]
    """It gets the scores of this rank's experts, with zeros for the others."""

    def run(self, sums: ActivationBuffer | None, grad: ActivationBuffer | None = None) -> Tensor:
        self._norms = torch.zeros_like(self._routed.weights)
        result = super().run(sums, grad)
        routes, norms = self._routed.routes.flatten().cpu(), self._norms.flatten().cpu()
        self.found.append(routes.bincount(norms.double().square(), self._architecture.experts))
        return result

    def _gather(self, hessians: ExpertStatistics | None, index: int, seen: ExpertTokens) -> None:
        """Each routing slot keeps its largest norm, so that a token which comes twice counts once."""
        if seen.added is not None:
            norms = torch.linalg.vector_norm(seen.added, dim=1, dtype=torch.float32)
            self._norms[seen.span.rows].view(-1).scatter_reduce_(0, seen.slots, norms, "amax")
