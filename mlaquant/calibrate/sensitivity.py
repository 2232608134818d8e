"""The measuring pass: `guided`'s own, but it solves only a few of each layer's experts, and keeps no weights.

Sums of second order miss the tokens that change experts, whose cost falls only as fast as the error, not as its
square. So some sequences run a second time with noise on their hidden states. Their real KL, beside the sum for that
noise, tells how the one turns into the other.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mlaquant.algorithms.calibrated import ExpertGradients, ExpertStatistics, LinearStatistics
from mlaquant.algorithms.sensitivity import Tally, exposure
from mlaquant.calibrate.activation_buffer import ActivationBuffer
from mlaquant.calibrate.experts import ExpertTokens, PassState, RoutedExperts, RoutedTokens
from mlaquant.calibrate.layer import LayerPass
from mlaquant.calibrate.passes import Calibration
from mlaquant.calibrate.statistics import Group, LayerStatistics
from mlaquant.calibrate.tokens import Span
from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import Scheme
from mlaquant.layerwise.model import HeldLayer

NOISES = (0.015, 0.1)
"""Relative to the hidden state, over all layers together. They cost about as much as 6 bits and 3 bits do."""
SOLVED_SHARE, FEWEST_SOLVED = 1 / 8, 4
"""Of a layer's experts."""
_HELD_OUT, _MOST_HELD = 8, 2048
"""One sequence in so many is held out, and a matrix keeps so many of their tokens."""

Pieces = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Roles:
    """What each row is for. The data's sequences are followed by the noisy copies, and then by first-token samples."""

    sequences: int
    length: int

    @property
    def originals(self) -> list[int]:
        """The sequence that each copy is of. The copies take the noises in turn."""
        count = min(8, max(1, self.sequences // 16))
        return [index * self.sequences // count for index in range(count) for _ in NOISES]

    @property
    def tokens(self) -> int:
        return self.sequences * self.length

    def span(self, sequence: int) -> Span:
        return Span(slice(sequence * self.length, (sequence + 1) * self.length), self.length, True)

    def counted(self, rows: Tensor) -> Tensor:
        """A first token would rule the sums by its size, though the solver has many and spares them."""
        return (rows < self.tokens) & ((rows % self.length > 0) | (self.length == 1))

    def held_out(self, rows: Tensor) -> Tensor:
        run = max(1, min(self.length, self.tokens // _HELD_OUT))
        return (rows < self.tokens) & (rows // run % _HELD_OUT == _HELD_OUT // 2)

    def fitted(self, rows: Tensor) -> Tensor:
        is_copy = (rows >= self.tokens) & (rows < self.tokens + len(self.originals) * self.length)
        return ~(is_copy | self.held_out(rows))


@dataclass
class _Measures(LayerStatistics):
    roles: Roles = field(kw_only=True)
    candidates: Sequence[Scheme] = field(kw_only=True)
    tallies: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    """By the name of a fused group. Expert 0's stand for their layer."""

    def held(self, rows: Tensor, inputs: Tensor, grads: Tensor, share: float = 1) -> tuple[Tensor, Tensor]:
        """The held-out tokens of a matrix that gets this `share` of all, on the host."""
        step = max(1, round(share * self.roles.tokens / _HELD_OUT / _MOST_HELD))
        kept = self.roles.held_out(rows) & self.roles.counted(rows) & (rows % step == 0)
        return inputs[kept].cpu(), grads[kept].cpu()

    def add_solved(self, name: str, weight: Tensor, solved: Quantized, held: Sequence[Pieces]) -> None:
        self.tallies[name].add_solved(weight, solved, self.schemes[name], held)
        self.tallies[name].add_errors(weight, self.candidates)


class _Experts(RoutedExperts):
    _stats: _Measures

    def _run_in_chunks(self, state: PassState, remaining: range) -> None:
        """Solve the run of experts that has the most tokens, and only run the others."""
        self._exposures: dict[tuple[int, int], Tensor] = {}
        if not state.pooled or not remaining:
            return super()._run_in_chunks(state, remaining)
        tokens = self._stats.expert_tokens or []
        count = min(len(remaining), max(FEWEST_SOLVED, round(SOLVED_SHARE * len(remaining))))
        first = max(range(len(remaining) - count + 1), key=lambda x: sum(tokens[e] for e in remaining[x : x + count]))
        super()._run_in_chunks(state, remaining[first : first + count])
        state.pooled = None
        for others in (remaining[:first], remaining[first + count :]):
            super()._run_in_chunks(state, others)
        for (_, part), value in self._exposures.items():
            self._stats.tallies[self._names[part]].exposure += value.item()
        return None

    @property
    def _names(self) -> list[str]:
        return [f"{self._experts.name}.0.{names[0]}" for names in self._experts.projections]

    def _run_chunk(self, state: PassState, chunk: range, *others: Any) -> dict[str, Quantized]:
        self._held = defaultdict[tuple[int, int], Pieces](list)
        self._exposures = {key: x for key, x in self._exposures.items() if key[0] not in chunk}
        if solved := super()._run_chunk(state, chunk, *others):
            for part, (weight, result) in enumerate(zip(self._experts.stacks(chunk), solved.values(), strict=True)):
                self._stats.add_solved(self._names[part], weight, result, [self._held[e, part] for e in chunk])
        return {}

    def _gather(self, hessians: ExpertStatistics | None, index: int, seen: ExpertTokens) -> None:
        assert seen.grads
        rows, roles = seen.rows + seen.span.rows.start, self._stats.roles
        share = self._routed.routes.shape[1] / self._architecture.experts
        for part, (inputs, grads) in enumerate([(seen.inputs, seen.grads.gate_up), (seen.inner, seen.grads.outputs)]):
            key, total = (seen.expert, part), (exposure(inputs, grads) * roles.counted(rows)).sum()
            self._exposures[key] = self._exposures.get(key, 0) + total
            if hessians:
                self._held[key].append(self._stats.held(rows, inputs, grads, share))
        if hessians and (fitted := roles.fitted(rows)).any():
            own = ExpertGradients(*(x[fitted] for x in seen.grads))
            hessians.add(index, seen.inputs[fitted], seen.inner[fitted], seen.routing[fitted], own)


class _Unprobed(LayerPass):
    def _probed(self, grad_weights: Tensor, generator: torch.Generator) -> Tensor:
        """The router's probe compounds from layer to layer. Within one that cancels, but it would favour early ones."""
        return grad_weights


class _Layer(_Unprobed):
    _stats: _Measures

    def _routed_experts(self, routed: RoutedTokens, stats: LayerStatistics | None) -> RoutedExperts:
        solving = stats and self._layer.experts and self._layer.experts.first_matrix in stats.groups
        return (_Experts if solving else RoutedExperts)(self._layer, routed, self._ep, self._budget, stats)

    def _new_hessians(self, guided: bool) -> dict[str, LinearStatistics]:
        self._held = defaultdict[str, Pieces](list)
        return super()._new_hessians(guided)

    def _gather(self, name: str, hessians: LinearStatistics, span: Span, inputs: Tensor, grads: Tensor) -> None:
        place, roles = self._global_rows(span), self._stats.roles
        rows = torch.arange(place.start, place.stop, device=inputs.device)
        rows = rows.repeat_interleave(len(inputs) // len(rows))  # a linear may get a row for each head or stream
        self._stats.tallies[name].exposure += (exposure(inputs, grads) * roles.counted(rows)).sum().item()
        self._held[name].append(self._stats.held(rows, inputs, grads))
        if (fitted := roles.fitted(rows)).any():
            hessians.add(inputs[fitted], grads[fitted])

    def _solve(self, hessians: dict[str, LinearStatistics]) -> None:
        for name in hessians:
            self._held[name] = [piece for own in self._ep.ranks.all_gather(self._held[name]) for piece in own]
        super()._solve(hessians)

    def _deliver(self, name: str, weight: Tensor, solved: Quantized) -> None:
        self._stats.add_solved(name, weight, solved, [self._held.pop(name)])


class Measuring(Calibration):
    roles: Roles
    """It is set before the first pass."""
    _kls: list[float]

    @torch.no_grad()
    def measure(
        self,
        layer: int,
        schemes: Mapping[str, Scheme],
        groups: Mapping[str, Group],
        candidates: Sequence[Scheme],
        expert_damping: float,
    ) -> dict[str, Any]:
        """The `losses` of a layer's scheme groups, the `sums` for the noises at its input and, for the last, `kls`."""
        stats = _Measures(schemes, groups, lambda *_: None, expert_damping, roles=self.roles, candidates=candidates)
        self.solve(layer, stats)
        tallies, losses = defaultdict[str, Tally](Tally), defaultdict[str, list[dict[str, float]]](list)
        for of_rank in self._ep.ranks.all_gather(dict(stats.tallies)):
            for name, tally in of_rank.items():
                tallies[name].merge(tally)
        architecture = self._model.checkpoint.architecture
        for name, tally in tallies.items():
            losses[architecture.scheme_group(name)].append(tally.losses(schemes[name], candidates, self.roles.tokens))
        summed = {
            group: {label: sum(x[label] for x in parts) for label in parts[0] if all(label in x for x in parts)}
            for group, parts in losses.items()
        }
        return {"losses": summed, "sums": self._noise_sums(), "kls": self._kls if layer == self._layers - 1 else []}

    def _layer_pass(self, layer: HeldLayer, stats: LayerStatistics | None) -> LayerPass:
        return (_Layer if stats else _Unprobed)(layer, self._ep, self._work, self._budget, stats)

    def _noise(self, copy: int) -> float:
        return float(NOISES[copy % len(NOISES)] / self._layers**0.5)

    def _forward(self, index: int, stats: LayerStatistics | None) -> None:
        generator = self._generator(self._layers + 1 + index)
        for copy in range(len(self.roles.originals)):
            shape = self.roles.length, self._values(self._hidden[0:1]).shape[1]
            factors = torch.empty(shape, device=self._model.device).normal_(1, self._noise(copy), generator=generator)
            if own := self._tokens.overlap(self.roles.span(self.roles.sequences + copy)):
                rows = self._hidden[own[0]]
                self._values(rows).copy_(factors.mul_(self._values(rows)))
                self._hidden[own[0]] = rows
        super()._forward(index, stats)

    def _values(self, rows: Tensor) -> Tensor:
        return self._model.row_layout.values(rows)

    def _noise_sums(self) -> list[float]:
        """After a layer's backward pass: the second-order cost of each noise at its input."""
        assert self._grad is not None
        sums = torch.zeros(len(NOISES), dtype=torch.float64, device=self._model.device)
        for copy, original in enumerate(self.roles.originals):
            if own := self._tokens.overlap(self.roles.span(original)):
                states, grads = (self._values(x[own[0]]).double() for x in (self._hidden, self._grad))
                sums[copy % len(NOISES)] += (states * grads * self._noise(copy)).square().sum() / 2
        return self._means(sums)

    def _probe_logits(self, hidden: ActivationBuffer, grad: ActivationBuffer) -> None:
        super()._probe_logits(hidden, grad)
        model, step = self._model, max(1, self._budget.logit_tokens // 2)
        sums = torch.zeros(len(NOISES), dtype=torch.float64, device=model.device)
        with model.head(convert=True) as head:
            for copy, original in enumerate(self.roles.originals):
                pair = torch.zeros(2, self.roles.length, self._work.shape[1], device=model.device)
                for states, sequence in zip(pair, (original, self.roles.sequences + copy), strict=True):
                    if own := self._tokens.overlap(self.roles.span(sequence)):
                        states[:] = hidden[own[0]]
                self._ep.ranks.all_reduce(pair)
                for part in pair.split(step, 1) if self._ep.ranks.rank == 0 else ():
                    clean, noisy = (head(x.to(model.dtype)[None]).float().log_softmax(-1) for x in part)
                    sums[copy % len(NOISES)] += (clean.exp() * (clean - noisy)).sum(dtype=torch.float64)
        self._kls = self._means(sums)

    def _means(self, sums: Tensor) -> list[float]:
        self._ep.ranks.all_reduce(sums)
        return (sums * len(NOISES) / len(self.roles.originals) / self.roles.length).tolist()
