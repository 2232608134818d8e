"""What a checkpoint lost against its reference, token by token and layer by layer."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from mlaquant.evaluate.reports import DecodeReport, EndpointReport, TaskReport


@dataclass(frozen=True)
class LayerReport:
    layer: int
    relative_error: float
    """The root mean square over tokens of |h - h_ref| / |h_ref|, after this layer."""
    router_agreement: float | None
    """The share of the reference's chosen experts that the checkpoint chose too; None in a dense layer."""


@dataclass(frozen=True, kw_only=True)
class Validation:
    """KL is KL(reference ‖ checkpoint) in nats per token, over the full vocabulary."""

    kl: float
    kl_standard_error: float | None
    """From the spread of the windows' means; None with one window."""
    kl_median_window: float
    kl_worst_window: float
    worst_window: int
    kl_p99_token: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float
    layers: list[LayerReport]
    samples: int
    seq_len: int
    smoke_test: bool
    """True on the built-in text, which is too short to compare methods on."""
    warnings: list[str]
    simulated: list[str] = field(default_factory=list)
    """What was rounded beside the weights: `activations`, `kv_cache`."""
    sink_layer: int | None = None
    """The layer in which the reference turns first tokens into attention sinks, if it does."""
    lost_sinks: float | None = None
    """The share of first tokens that the checkpoint does not turn into one."""
    max_kl: float | None = None
    passed: bool = True
    """False if a gate failed, or if the comparison with a server found a fault."""
    decode: DecodeReport | None = None
    tasks: list[TaskReport] = field(default_factory=list)
    endpoint: EndpointReport | None = None

    def gated(self, max_kl: float | None) -> "Validation":
        return replace(self, max_kl=max_kl, passed=max_kl is None or self.kl <= max_kl)

    def for_storing(self) -> "Validation":
        """Without what tells of a server or quotes the user's data."""
        return replace(self.gated(self.max_kl), tasks=[replace(x, flips=[]) for x in self.tasks], endpoint=None)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Validation":
        """Read what `for_storing` leaves."""
        return replace(
            cls(**data),
            layers=[LayerReport(**layer) for layer in data["layers"]],
            decode=DecodeReport(**data["decode"]) if data.get("decode") else None,
            tasks=[TaskReport(**task) for task in data.get("tasks", [])],
        )


class Tally:
    """Collects the measurements of any number of passes. Tokens must come in order."""

    def __init__(self) -> None:
        self._kl: list[Tensor] = []
        self._sums: dict[str, float] = defaultdict(float)
        self._squared_error: dict[int, float] = defaultdict(float)
        self._shared_routes: dict[int, float] = defaultdict(float)
        self.sink_layer: int | None = None
        self.lost_sinks: float | None = None

    def add_hidden(self, layer: int, reference: Tensor, hidden: Tensor) -> None:
        # Token by token: over the whole tensor, a few tokens with huge activations would be all that counts.
        error = (hidden - reference).norm(dim=-1) / reference.norm(dim=-1).clamp_min(1e-30)
        self._squared_error[layer] += float(error.double().square().sum())

    def add_routes(self, layer: int, reference: Tensor, routes: Tensor) -> None:
        shared = (reference[:, :, None] == routes[:, None, :]).sum()
        self._shared_routes[layer] += int(shared) / reference.shape[1]

    def add_logits(self, reference: Tensor, logits: Tensor, next_ids: Tensor) -> None:
        """Logits are [tokens, vocabulary]. A window's last token has no entry in `next_ids`."""
        self._sums["top1"] += int((reference.argmax(-1) == logits.argmax(-1)).sum())
        expected, got = reference.log_softmax(-1), logits.log_softmax(-1)
        for name, log_probs in (("reference", expected), ("checkpoint", got)):
            self._sums[name] -= float(log_probs.gather(1, next_ids[:, None]).double().sum())
        self._kl.append((expected.exp() * (expected - got)).sum(-1).double().cpu())

    def result(self, seq_len: int, smoke_test: bool, warnings: list[str]) -> Validation:
        kl = torch.cat(self._kl).view(-1, seq_len)
        windows, tokens = kl.mean(1), kl.numel()

        def perplexity(name: str) -> float:
            return math.exp(min(self._sums[name] / (tokens - len(kl)), 700))  # JSON holds no infinity

        return Validation(
            kl=float(kl.mean()),
            kl_standard_error=float(windows.std()) / math.sqrt(len(kl)) if len(kl) > 1 else None,
            kl_median_window=float(windows.quantile(0.5)),
            kl_worst_window=float(windows.max()),
            worst_window=int(windows.argmax()),
            kl_p99_token=float(kl.flatten().kthvalue(math.ceil(0.99 * tokens)).values),
            top1_agreement=self._sums["top1"] / tokens,
            perplexity=perplexity("checkpoint"),
            reference_perplexity=perplexity("reference"),
            layers=[
                LayerReport(
                    layer,
                    math.sqrt(error / tokens),
                    self._shared_routes[layer] / tokens if layer in self._shared_routes else None,
                )
                for layer, error in self._squared_error.items()
            ],
            samples=len(kl),
            seq_len=seq_len,
            smoke_test=smoke_test,
            warnings=warnings,
            sink_layer=self.sink_layer,
            lost_sinks=self.lost_sinks,
        )
