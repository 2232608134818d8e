"""The job's pruning: a pass over the unpruned model that scores its experts, unless the output records the choice."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from mlaquant.calibrate.saliency import Saliency
from mlaquant.checkpoint.files import MANIFEST
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.pruned import Kept, without_experts
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.quantization.calibrated import Calibrated
from mlaquant.quantization.extra_pass import ExtraPass, recorded
from mlaquant.quantization.pruning import best_experts, scored_drafts
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import log


class _Scoring(ExtraPass):
    @cached_property
    def _drafts(self) -> int:
        return scored_drafts(self.source)


@dataclass(frozen=True)
class PruneStep:
    job: Calibrated
    """Its source has the right number of experts, but not yet the right ones."""
    output: Path
    overwrite: bool

    def recorded(self) -> Kept | None:
        """The choice of an earlier run."""
        return recorded(self.job, self.output, self.overwrite, self._read)

    def _read(self, manifest: Manifest) -> Kept | None:
        kept = manifest.kept_of(self.job.source.unpruned, self.job.source.architecture.experts)
        if not kept and not self.overwrite:
            raise InputError(f"{self.output / MANIFEST} has damaged 'kept_experts'. Pass --overwrite.")
        return kept

    def pruned(self, earlier: Kept | None) -> Checkpoint:
        """The source that the job goes on from. All ranks call it."""
        return without_experts(self.job.source.unpruned, earlier or self._choose())

    def _choose(self) -> Kept:
        job, source = self.job, self.job.source.unpruned
        forward = replace(job.recipe, method="search")
        settings = job.sequences, job.memory, job.work, job.ranks, job.trust_remote_code, job.progress, source
        scores = _Scoring(source.with_mtp_names(), (), forward, *settings).by_layer(
            "Scoring the experts", Saliency, Saliency.scores, self.output
        )
        architecture, kept, unseen = source.architecture, {}, 0
        for layer in job.source.kept_experts:
            of_layer = scores[layer] if layer < len(scores) else [1.0] * architecture.experts
            kept[layer] = best_experts(of_layer, job.source.architecture.experts, architecture.router_groups)
            unseen += sum(not score for expert, score in enumerate(of_layer) if expert not in kept[layer])
        if unseen:
            log.warning("%d of the pruned experts got no calibration token. They may serve other kinds of text", unseen)
        return kept
