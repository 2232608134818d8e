"""Summing what a checkpoint lost against its reference, token by token and layer by layer."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from mlaquant.eval.metrics import kl_divergence, standard_error
from mlaquant.eval.results import LayerReport, Validation


def window_means(kl: Tensor, scored: Tensor) -> Tensor:
    return (kl * scored).sum(1) / scored.sum(1).clamp_min(1)


class MetricsAccumulator:
    """Collects the measurements of any number of passes. Tokens must come in order.

    The figures of the predictions are over the `scored` positions [sequences, seq_len], and the layers' over all.
    """

    def __init__(self, scored: Tensor) -> None:
        self.scored, self._seen = scored, 0
        self._kl: list[Tensor] = []
        self._sums: dict[str, float] = defaultdict(float)
        self._squared_error: dict[int, list[Tensor]] = defaultdict(list)
        self._shared_routes: dict[int, float] = defaultdict(float)
        self.sink_layer: int | None = None
        self.lost_sinks: float | None = None

    def add_hidden(self, layer: int, reference: Tensor, hidden: Tensor) -> None:
        # Token by token: over the whole tensor, a few tokens with huge activations would be all that counts.
        error = (hidden - reference).norm(dim=-1) / reference.norm(dim=-1).clamp_min(1e-30)
        self._squared_error[layer].append(error.double().square().flatten().cpu())

    def add_routes(self, layer: int, reference: Tensor, routes: Tensor) -> None:
        shared = (reference[:, :, None] == routes[:, None, :]).sum()
        self._shared_routes[layer] += int(shared) / reference.shape[1]

    def add_logits(self, reference: Tensor, logits: Tensor, next_ids: Tensor) -> None:
        """Add both models' logits [tokens, vocabulary]. A sequence's last token has no entry in `next_ids`."""
        scored = self.scored.flatten()[self._seen :][: len(logits)].to(logits.device)
        self._seen += len(logits)
        self._sums["top1"] += int((reference.argmax(-1) == logits.argmax(-1))[scored].sum())
        expected, got = reference.log_softmax(-1), logits.log_softmax(-1)
        for name, log_probs in (("reference", expected), ("checkpoint", got)):
            self._sums[name] -= float(log_probs.gather(1, next_ids[:, None])[scored[: len(next_ids)]].double().sum())
        self._kl.append(kl_divergence(expected, got))

    def token_kl(self) -> Tensor:
        """[sequences, seq_len]"""
        return torch.cat(self._kl).view_as(self.scored)

    def result(self, smoke_test: bool, warnings: list[str]) -> Validation:
        scored, every = self.scored, self.token_kl()
        kl, means = every[scored], window_means(every, scored)
        tokens = len(kl)

        def perplexity(name: str) -> float:
            return math.exp(min(self._sums[name] / int(scored[:, :-1].sum()), 700))  # JSON holds no infinity

        return Validation(
            kl=float(kl.mean()),
            kl_standard_error=standard_error(means),
            kl_by_window=means.tolist(),
            kl_median_window=float(means.quantile(0.5)),
            kl_worst_window=float(means.max()),
            worst_window=int(means.argmax()),
            kl_p99_token=float(kl.kthvalue(math.ceil(0.99 * tokens)).values),
            top1_agreement=self._sums["top1"] / tokens,
            perplexity=perplexity("checkpoint"),
            reference_perplexity=perplexity("reference"),
            layers=[
                LayerReport(
                    layer,
                    math.sqrt(torch.cat(errors).mean()),
                    self._shared_routes[layer] / every.numel() if layer in self._shared_routes else None,
                )
                for layer, errors in self._squared_error.items()
            ],
            samples=len(scored),
            seq_len=scored.shape[1],
            smoke_test=smoke_test,
            warnings=warnings,
            sink_layer=self.sink_layer,
            lost_sinks=self.lost_sinks,
        )
