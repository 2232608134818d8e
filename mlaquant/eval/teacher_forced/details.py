"""Where a checkpoint loses: by position, by layer, by expert and by passage. Only the report needs this."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mlaquant.eval.metrics import kl_divergence
from mlaquant.eval.results import Details, ExpertsReport
from mlaquant.eval.teacher_forced.accumulator import window_means
from mlaquant.eval.teacher_forced.excerpts import worst_excerpts
from mlaquant.eval.teacher_forced.reference import LayerTrace
from mlaquant.layerwise.model import StreamedModel

GUESSES = 3
PROBE_TOKENS = 16
LENS_VALUES, LEAST_LENS, MOST_LENS = 2**23, 128, 2048
"""Each layer's states of this many tokens wait in memory for the heads, and each costs a product with them."""

Head = Callable[[Tensor], Tensor]


class DetailsCollector:
    """Gathers `Details` from the states and the logits of the teacher-forced comparison."""

    def __init__(
        self,
        reference: StreamedModel,
        model: StreamedModel,
        sequences: Tensor,
        tokenizer: Any,
        kept: Mapping[int, Tensor],
    ) -> None:
        """`kept` has the reference's numbers of a pruned checkpoint's experts. Only those are reported."""
        self._models, self._sequences, self._tokenizer = (reference, model), sequences, tokenizer
        architecture = reference.checkpoint.architecture
        tokens = min(MOST_LENS, max(LEAST_LENS, LENS_VALUES // (architecture.layers * reference.row_layout.width)))
        self._experts, self._lens_share = model.checkpoint.architecture.experts, tokens / sequences.numel()
        self._kept, self._all_experts = kept, architecture.experts
        self._waiting: dict[int, Tensor] = {}
        self._layer_kl: dict[int, list[Tensor]] = defaultdict(list)
        self._load: dict[int, Tensor] = {}
        self._errors: dict[int, Tensor] = {}
        self._guesses: list[Tensor] = []
        self._probabilities: list[Tensor] = []

    @contextmanager
    def probing_experts(self, index: int) -> Iterator[None]:
        """Catch the experts' inputs while the checkpoint runs a layer, then compare each expert on a few of them."""
        if index in self._errors:
            yield
            return
        modules, inputs = [], list[Tensor]()
        for model in self._models:
            with model.hold(index) as layer:
                assert layer.experts
                modules.append(layer.experts)
        with modules[1].register_forward_pre_hook(lambda _, args: inputs.append(self._probes(*args[:2]))):
            yield
        probes = inputs[-1]
        routes = torch.arange(self._experts, device=probes.device).repeat_interleave(probes.shape[1])[:, None]
        pairs = zip(modules, (self._kept[index][routes] if self._kept else routes, routes), strict=True)
        expected, got = (module(probes.flatten(0, 1), x, torch.ones_like(x).float()) for module, x in pairs)
        error = (got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
        self._errors[index] = error.view(self._experts, -1).double().square().mean(1).sqrt().cpu()

    def _probes(self, hidden: Tensor, routes: Tensor) -> Tensor:
        """Inputs [experts, tokens, hidden]: tokens routed to each expert, then any others if it got too few."""
        order = torch.randperm(len(routes), generator=torch.Generator().manual_seed(0)).to(routes.device)
        chose = torch.zeros(len(routes), self._experts, dtype=torch.int8, device=routes.device)
        first = chose.scatter_(1, routes[order], 1).T.argsort(dim=1, descending=True, stable=True)
        return hidden[order[first[:, :PROBE_TOKENS]]]

    def add_layer(self, index: int, expected: LayerTrace, sample: Tensor, tokens: int) -> None:
        count = math.ceil(self._lens_share * tokens)
        self._waiting[index] = torch.stack([expected.sample[:count], sample[:count]]).cpu()
        if expected.routes is not None:
            load = expected.routes.flatten().long().bincount(minlength=self._all_experts).cpu()
            load = load[self._kept[index].cpu()] if self._kept else load
            self._load[index] = self._load.get(index, 0) + load

    def add_logits(self, *logits: Tensor) -> None:
        tops = [x.softmax(-1).topk(GUESSES) for x in logits]
        self._guesses.append(torch.stack([top.indices for top in tops], 1).cpu())
        self._probabilities.append(torch.stack([top.values for top in tops], 1).cpu())

    def logit_lens(self, expected_head: Head, head: Head, tokens_a_call: int) -> None:
        """Run each model's last norm and head on the states after every layer, and compare the predictions."""
        for index in list(self._waiting):
            for states in self._waiting.pop(index).to(self._models[0].device).split(tokens_a_call, 1):
                expected, got = expected_head(states[:1])[0].log_softmax(-1), head(states[1:])[0].log_softmax(-1)
                self._layer_kl[index].append(kl_divergence(expected, got))

    def result(self, kl: Tensor, scored: Tensor, quotes: bool) -> Details:
        """The details, given each token's KL [sequences, length] and whether it counts."""
        guesses, chances = (torch.cat(x).view(*kl.shape, 2, GUESSES) for x in (self._guesses, self._probabilities))
        layers = [torch.cat(parts) for parts in self._layer_kl.values()]
        return Details(
            kl_by_position=kl.mean(0).tolist(),
            kl_by_window=window_means(kl, scored).tolist(),
            kl_by_layer=[float(x.mean().nan_to_num(0, 0)) for x in layers],
            layer_tokens=len(layers[0]),
            experts=[
                ExpertsReport(
                    layer=index,
                    load=load.tolist(),
                    error=[x if math.isfinite(x) else None for x in self._errors[index].tolist()],
                )
                for index, load in self._load.items()
            ],
            excerpts=worst_excerpts(self._sequences, kl * scored, guesses, chances, self._tokenizer) if quotes else [],
        )
