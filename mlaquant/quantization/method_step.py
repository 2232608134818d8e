"""The job's choice of method: what the output folder and the disk have to say in it, and giving calibration up."""

import errno
import gc
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from mlaquant.checkpoint.files import require_room
from mlaquant.checkpoint.manifest import Manifest, SourceIdentity
from mlaquant.checkpoint.output import locked
from mlaquant.checkpoint.output.folder import STAGING
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.config.job import JobConfig
from mlaquant.config.recipe import Recipe
from mlaquant.quantization.choice import Choice, Chooser
from mlaquant.quantization.cost.needs import Machine, Needs, streaming
from mlaquant.quantization.cost.sample import Sample, sample_of
from mlaquant.quantization.cost.work import Work
from mlaquant.quantization.plan import make_plan
from mlaquant.quantization.scratch import work_folder
from mlaquant.utils.devices import release_device_memory
from mlaquant.utils.errors import InputError, MlaquantError, explained
from mlaquant.utils.progress import log
from mlaquant.utils.retry import TransientError
from mlaquant.utils.torchrun import local_ranks

_OPEN_KEYS = ("method", "seed", "rename_to")


@dataclass(frozen=True)
class MethodStep:
    source: Checkpoint
    output: Path
    config: JobConfig
    machine: Machine

    def choose(self, recipe: Recipe, needs_load: bool, by_layer: bool) -> Choice:
        """Choose, and say what was chosen."""
        streamed = self.config.stream_source and bool(self.source.location.repo)
        chooser = Chooser(sample_of(self.source, recipe), recipe, self.machine, streamed, needs_load, by_layer)
        try:
            earlier = self._earlier(chooser.sample, recipe)
            chooser = replace(chooser, earlier=earlier, require_disk=self._require_disk)
            choice = chooser.choose()
            log.info("%s", chooser.announcement(choice))
        except InputError:
            make_plan(self.source, recipe, needs_load)  # its refusal counts all experts, and not the sample's
            raise
        return replace(choice, optional=choice.optional and (self.config.overwrite or not earlier))

    def fallback(self, choice: Choice, error: Exception) -> Choice | None:
        """What to do after a calibration has failed. A failure of the network or of a drive is left to the next run."""
        cause = error.__cause__
        may_pass = isinstance(cause, OSError) and cause.errno in (None, errno.EIO, errno.ESTALE)
        if not choice.optional or self.machine.ranks > 1 or may_pass or isinstance(error, TransientError):
            return None
        said = str(error) if isinstance(error, MlaquantError) else f"{type(error).__name__}: {error}"
        return Choice.fallback(said.partition(" Run the same command again")[0])

    def release(self) -> None:
        """Free the memory and the disk that a failed calibration held."""
        gc.collect()
        release_device_memory()
        with explained(f"writing {self.output}"), locked(self.output):
            shutil.rmtree(self.work_folder, ignore_errors=True)

    @property
    def work_folder(self) -> Path:
        return work_folder(self.output, self.config.work_dir, self.source.location.folder)

    def _earlier(self, sample: Sample, recipe: Recipe) -> Manifest | None:
        """The output that the job goes on with. With --overwrite, that of other settings or weights is not one."""
        found = Manifest.load(self.output)
        if not found or not self.config.overwrite:
            return found
        fingerprint = SourceIdentity.of(self.source).fingerprint
        settings = make_plan(sample.source, recipe).conversion.recipe
        for manifest in filter(None, (found, Manifest.load(self.output / STAGING))):
            keys = {*settings, *manifest.recipe}.difference(_OPEN_KEYS)
            if manifest.source.fingerprint == fingerprint and all(
                manifest.recipe.get(x) == settings.get(x) for x in keys
            ):
                return manifest
        return None

    def _require_disk(self, work: Work, needs: Needs) -> None:
        """What a killed run has left in the work folder counts as free."""
        folder = self.work_folder
        with explained(f"looking at {folder}"):
            needed = needs.work_bytes * min(self.machine.ranks, local_ranks())
            needed -= sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            if self.config.stream_source and self.source.location.repo:
                needed += streaming(work).held_bytes
            disk, output_disk = (
                next(filter(Path.exists, (x, *x.parents))) for x in (folder.resolve(), self.output.resolve())
            )
            if disk.stat().st_dev == output_disk.stat().st_dev:
                needed += work.output_bytes
            require_room(disk, needed, "--work-dir moves the saved activations, and fewer --samples shrink them.")
