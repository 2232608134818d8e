"""Calibration's forward and backward passes over the model.

Each stage asks for the activations that it needs, and gets them from wherever is nearest: the stage before, a saved
file, or the embeddings. A resumed run therefore takes no path of its own.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from mlaquant.algorithms.calibrated import LinearStatistics, logit_probe
from mlaquant.calibrate.activation_buffer import ActivationBuffer, WorkFolder
from mlaquant.calibrate.budget import Budget
from mlaquant.calibrate.expert_parallel import ExpertParallelGroup
from mlaquant.calibrate.layer import LayerPass
from mlaquant.calibrate.statistics import LayerStatistics
from mlaquant.layerwise.model import HeldLayer, StreamedModel
from mlaquant.models import HEAD
from mlaquant.utils.errors import explained

SAVE_SECONDS = 30.0
"""The most work that a kill may cost, over that of the layer in hand. Saving more often would slow fast runs."""


@contextmanager
def _autograd_off() -> Iterator[None]:
    """Compute gradients only on request, and in this thread: autograd's own has no CUDA context, and torch warns."""
    with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


class Calibration:
    def __init__(
        self, model: StreamedModel, ep: ExpertParallelGroup, work: WorkFolder, budget: Budget, guided: bool, seed: int
    ) -> None:
        self._model, self._ep, self._tokens, self._work, self._budget = model, ep, ep.tokens, work, budget
        self._guided, self._seed = guided, seed
        self.on_forward: Callable[[int], None] = lambda _: None
        """It is called with each layer that is run forward without being solved."""
        self._layers = model.checkpoint.architecture.layers
        self._hidden = work.scratch("hidden", "BF16")
        self._grad = work.scratch("grad", "BF16") if guided else None
        self._hidden_at: int | None = None
        self._grad_at: int | None = None
        """The layers whose inputs these two belong to."""
        self.saved_at = time.monotonic()
        """When the passes last saved their place, or began."""

    @_autograd_off()
    def approach(self, layer: int | None) -> None:
        """Run the layers that come before one in the passes."""
        if layer is None or layer >= self._layers:
            self._reach_hidden(self._layers)
            return
        if self._guided:
            self._reach_grad(layer + 1)
        self._reach_hidden(layer)

    @_autograd_off()
    def solve(self, layer: int | None, stats: LayerStatistics) -> None:
        """Calibrate a layer, a draft layer or, for None, the head."""
        self.approach(layer)
        if layer is None:
            self._solve_head(stats)
        elif layer >= self._layers:
            self._solve_draft(layer, stats)
        elif self._guided:
            self._backward(layer, stats)
        else:
            self._forward(layer, stats)

    def passes(self, solved: Sequence[int], to_end: bool) -> tuple[range, range]:
        """Return the layers that run forward and backward to solve these, and with `to_end` to reach the head."""
        if not solved:
            stop = self._layers if to_end else 0
            return range(self._nearest_hidden(stop), stop), range(0)
        if self._guided:
            backward = range(self._layers - 1, min(solved) - 1, -1)
            return range(self._nearest_hidden(self._layers), self._layers), backward
        return range(self._nearest_hidden(min(solved)), self._layers if to_end else max(solved) + 1), range(0)

    def _nearest_hidden(self, layer: int) -> int:
        """Find the last layer, up to this one, whose input is at hand."""
        return next((i for i in range(layer, 0, -1) if i == self._hidden_at or self._has(f"input-{i}")), 0)

    def _prefetch(self, layer: int | None) -> None:
        self._model.checkpoint.location.prefetch(layer)
        self._budget.trim_cache(self._model.device)

    def _has(self, name: str) -> bool:
        """Whether every rank has saved this buffer. The ranks must all take the same path."""
        return all(self._ep.ranks.all_gather(self._work.has(name)))

    def _reach_hidden(self, layer: int) -> ActivationBuffer:
        start = self._nearest_hidden(layer)
        if start != self._hidden_at:
            if not self._work.load(f"input-{start}", self._hidden):
                self._prefetch(None)
                with self._model.embedding(ids := self._tokens.ids.to(self._model.device)) as embed:
                    for span in self._tokens.spans(self._budget.batch_tokens):
                        self._hidden[span.rows] = embed(ids[None, span.rows])[0]
            self._hidden_at = start
        for index in range(start, layer):
            self._forward(index, None)
            self.on_forward(index)
        return self._hidden

    def _reach_grad(self, layer: int) -> None:
        assert self._grad is not None
        for start in range(layer, self._layers + 1):
            name = f"gradient-{start}"
            if start == self._grad_at or (self._has(name) and self._work.load(name, self._grad)):
                break
        else:
            self._probe_logits(self._reach_hidden(self._layers), self._grad)
        self._grad_at = start
        for index in range(start - 1, layer - 1, -1):
            self._backward(index, None)

    def _forward(self, index: int, stats: LayerStatistics | None) -> None:
        self._prefetch(index)
        with explained(f"calibrating layer {index}"), self._model.hold(index) as layer:
            self._layer_pass(layer, stats).forward(self._hidden)
            self._hidden_at = index + 1
            if self._guided and index + 1 < self._layers:
                self._work.save(f"input-{index + 1}", self._hidden)
            else:
                self._save_if_due("input", index + 1, self._hidden, None if self._guided else 2)

    def _backward(self, index: int, stats: LayerStatistics | None) -> None:
        assert self._grad is not None
        hidden = self._reach_hidden(index)
        self._prefetch(index)
        with explained(f"calibrating layer {index}"), self._model.hold(index) as layer:
            self._work.prefetch(f"input-{index - 1}")
            self._layer_pass(layer, stats).backward(hidden, self._grad, self._generator(index))
            self._grad_at = index
            if index:
                self._save_if_due("gradient", index, self._grad, 2)

    def _save_if_due(self, kind: str, index: int, rows: ActivationBuffer, keep: int | None) -> None:
        """Save every `SAVE_SECONDS`. Keep two, since the layer before the newest may not have its shards on disk."""
        if self._ep.ranks.broadcast(time.monotonic() - self.saved_at >= SAVE_SECONDS):
            self._work.save(f"{kind}-{index}", rows, keep)
            self.saved_at = time.monotonic()

    def _probe_logits(self, hidden: ActivationBuffer, grad: ActivationBuffer) -> None:
        """Start the backward pass. Every rank draws all tokens' probes, so that the ranks' number changes nothing."""
        generator, model = self._generator(self._layers), self._model
        self._prefetch(None)
        with explained("calibrating the head"), self._model.head(convert=True) as head:
            for span in self._tokens.whole.spans(self._budget.logit_tokens, whole_sequences=False):
                shape = (span.rows.stop - span.rows.start, self._work.shape[1])
                states = torch.zeros(shape, dtype=model.dtype, device=model.device)
                if own := self._tokens.overlap(span):
                    states[own[1]] = hidden[own[0]]
                with torch.enable_grad():
                    logits = head(states.requires_grad_()[None])
                probe = logit_probe(logits.detach(), generator).to(logits.dtype)
                if own:
                    grad[own[0]] = torch.autograd.grad(logits, states, probe)[0][own[1]]

    def _solve_head(self, stats: LayerStatistics) -> None:
        hidden, solving = self._reach_hidden(self._layers), HEAD in stats.groups
        hessians = LinearStatistics(0, self._model.checkpoint.architecture.hidden, False, self._model.device)
        with explained("calibrating the head"):
            for span in self._tokens.spans(self._budget.batch_tokens):
                inputs = self._model.final_norm(hidden[span.rows])
                hessians.add(inputs)
                if span.real:
                    stats.update_amax(HEAD, inputs)
            if solving:
                hessians.combine(self._ep.ranks)
            if solving and self._ep.ranks.rank == 0:
                weight = self._model.loader.stack([[HEAD]])
                stats.deliver([HEAD], hessians.solve(weight, stats.schemes[HEAD], stats.fallbacks))

    def _solve_draft(self, index: int, stats: LayerStatistics) -> None:
        """Calibrate an MTP layer on the last state and the next token. It has no part in the logits, so no gradient."""
        hidden = self._reach_hidden(self._layers)
        next_ids = self._tokens.local_rows(self._tokens.whole.ids.roll(-1)).to(self._model.device)
        self._hidden_at = None
        self._prefetch(index)
        with explained(f"calibrating layer {index}"):
            combine = self._model.draft_input(index)
            with self._model.embedding(next_ids) as embed:
                for span in self._tokens.spans(self._budget.batch_tokens):
                    hidden[span.rows] = combine(embed(next_ids[None, span.rows])[0], hidden[span.rows])
            with self._model.hold(index) as layer:
                self._layer_pass(layer, stats).forward(hidden)

    def _layer_pass(self, layer: HeldLayer, stats: LayerStatistics | None) -> LayerPass:
        return LayerPass(layer, self._ep, self._work, self._budget, stats)

    def _generator(self, layer: int) -> torch.Generator:
        return torch.Generator(self._model.device).manual_seed(self._seed * 1009 + layer)
