"""The job's pruning: a pass over the unpruned model that scores its experts, unless the output records the choice."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from mlaquant.calibrate.saliency import Saliency
from mlaquant.checkpoint.files import MANIFEST
from mlaquant.checkpoint.manifest import Manifest, SourceIdentity
from mlaquant.checkpoint.output.folder import STAGING
from mlaquant.checkpoint.pruned import Kept, without_experts
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.quantization.calibrated import Calibrated
from mlaquant.quantization.extra_pass import ExtraPass
from mlaquant.quantization.pruning import best_experts, removed_share, scored_drafts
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
        """The choice of an earlier run on the same weights and text. Another output is refused before any work."""
        source, data, earlier = SourceIdentity.of(self.job.source), self.job.record, Manifest.load(self.output)
        keys = ["request" if "request" in data else "digest", "samples", "seq_len"]
        keys += ["self_text"] if data.get("self_text") else []
        for manifest in filter(None, (earlier, Manifest.load(self.output / STAGING))):
            if (
                manifest.recipe.get("prune") == removed_share(self.job.source)
                and manifest.source.fingerprint == source.fingerprint
                and (manifest.source.touched == source.touched or not self.overwrite)  # then the writer looks closer
                and all((manifest.calibration or {}).get(key) == data[key] for key in keys)
            ):
                if kept := manifest.kept_of(self.job.source.unpruned, self.job.source.architecture.experts):
                    return kept
                if not self.overwrite:
                    raise InputError(f"{self.output / MANIFEST} has damaged 'kept_experts'. Pass --overwrite.")
        if earlier and not self.overwrite:
            raise InputError(
                f"{self.output} holds an earlier output, but it had another source, --prune or calibration data. "
                "Pass --overwrite to replace it, or choose another folder."
            )
        return None

    def pruned(self, recorded: Kept | None) -> Checkpoint:
        """The source that the job goes on from. All ranks call it."""
        return without_experts(self.job.source.unpruned, recorded or self._choose())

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
