"""The resumable writer. Every command that writes a checkpoint describes a `Job` and hands it to `write_output`.

A job is made of stages, such as a layer or one shard. The manifest records each finished stage with its checksums, so
running the job again writes only what is missing or damaged.
"""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.output import locked
from mlaquant.checkpoint.output.folder import STAGING, OutputFolder, check_destination
from mlaquant.checkpoint.recorded import Recorded
from mlaquant.utils.errors import InputError, explained, first_of
from mlaquant.utils.progress import Progress


@dataclass(kw_only=True)
class Job(ABC):
    """What to write. A subclass says how its stages are made."""

    manifest: Manifest
    """As it would be at the start of a first run."""
    source: Path
    """The folder that holds the side files."""
    stages: Collection[str]
    configs: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    card: str | None = None
    """The model card's text. None leaves the card to the caller."""

    @abstractmethod
    def changed_stage(self, earlier: Manifest) -> str | None:
        """Read the source, and name a stage that `earlier` records as made from other bytes."""

    @abstractmethod
    def output_bytes(self, output: OutputFolder) -> int:
        """The disk space that the whole output takes there, without one copy of the side files."""

    @abstractmethod
    def write(self, todo: list[str], output: OutputFolder, progress: Progress) -> None:
        """Write these stages, and record each in `output` once it is on the disk."""

    def recorded(self) -> Recorded:
        """The checksums that the source must match."""
        return Recorded.of(self.source)

    def finish(self, output: OutputFolder) -> None:
        """Write all that is not a shard. config.json comes last: no engine loads a folder without it."""
        output.write_small_files(self.source, self.configs)

    def running(self, folder: Path) -> AbstractContextManager[None]:
        """Wraps all that is done while the folder is locked."""
        return nullcontext()

    def writing(self, todo: list[str], output: OutputFolder, needed_bytes: int) -> AbstractContextManager[None]:
        """Wraps `write`. It is entered before any file is removed, so it can still refuse the job."""
        return nullcontext()


@dataclass(frozen=True)
class Written:
    manifest: Manifest
    stages: list[str]
    """Those that this run wrote."""
    nothing_to_do: bool


def write_output(job: Job, folder: Path, overwrite: bool, progress: Progress) -> Written:
    """Run a job into a folder: afresh, from where it stopped or, with `overwrite`, in place of another job's output."""
    with explained(f"writing {folder}"), locked(folder):
        check_destination(folder, job.source)
        with job.running(folder):
            output, old = _open_output(job, folder, overwrite)
            todo = [stage for stage in job.stages if not output.intact(stage)]
            unfinished = bool(todo) or not output.is_whole()
            if unfinished:
                side_bytes = sum((job.source / name).stat().st_size for name in job.manifest.source.side_files)
                needed_bytes = output.require_room(side_bytes + job.output_bytes(output))
                output.manifest.unverified = job.recorded().verify(job.manifest.source.side_files)
                with job.writing(todo, output, needed_bytes):
                    output.begin()
                    job.write(todo, output, progress)
                job.finish(output)
                output.seal()
            if old:
                output.replace(old)
            if job.card is not None:
                output.update_card(job.card)
    return Written(output.manifest, todo, nothing_to_do=not unfinished and not old)


def _open_output(job: Job, folder: Path, overwrite: bool) -> tuple[OutputFolder, OutputFolder | None]:
    """Where to write, and the earlier output that this will replace."""
    fresh, staging = job.manifest, folder / STAGING
    earlier = Manifest.load(folder)
    if earlier is None:
        return OutputFolder(folder, fresh), None
    old, difference = OutputFolder(folder, earlier), _difference(job, earlier)
    if difference and not overwrite:
        raise _needs_overwrite(folder, difference)
    if foreign := [x for x in set(fresh.files) - {*earlier.files, *fresh.cards} if (folder / x).exists()]:
        raise InputError(f"{folder} holds {first_of(sorted(foreign))}, which mlaquant did not write. Move it away.")
    if not difference:
        _resume(job, old, overwrite)
        shutil.rmtree(staging, ignore_errors=True)  # an --overwrite that was given up
        return old, None
    if not earlier.complete:  # nothing here loads, so there is nothing to keep meanwhile
        old.discard()
        return OutputFolder(folder, replace(fresh, card=earlier.card)), None
    if (staged := Manifest.load(staging)) and not _difference(job, staged):
        output = OutputFolder(staging, staged)
        _resume(job, output, overwrite)
        return output, old
    if staging.exists():
        shutil.rmtree(staging)
    return OutputFolder(staging, fresh), old


def _difference(job: Job, earlier: Manifest) -> str | None:
    """Why the job would write other shards than `earlier` records."""
    if difference := earlier.difference(job.manifest):
        return difference
    if earlier.source.touched != job.manifest.source.touched and (stage := job.changed_stage(earlier)):
        return f"the source's weights have changed, in {stage}"
    return None


def _resume(job: Job, output: OutputFolder, overwrite: bool) -> None:
    """Take over an earlier run of the same job. Its shards stay, whatever becomes of the small files."""
    earlier, fresh = output.manifest, job.manifest
    changed = earlier.changed_side_files(fresh, job.source)
    if not overwrite:
        if changed:
            raise _needs_overwrite(output.folder, f"the source's {first_of(changed)} has changed")
        if edited := [name for name in output.edited() if name in fresh.files]:
            raise _needs_overwrite(output.folder, f"its {first_of(edited)} has changed since it was written")
    redo_small_files = overwrite and (changed or not earlier.checksums)
    if redo_small_files:
        output.remove([name for name in earlier.files if name not in fresh.files or name in earlier.cards])
    output.manifest = replace(
        earlier,
        source=fresh.source,
        files=[name for name in fresh.files if changed or name in earlier.files or name not in fresh.cards],
        complete=earlier.complete and not redo_small_files,
        gates=earlier.gates or fresh.gates,
    )


def _needs_overwrite(folder: Path, reason: str) -> InputError:
    return InputError(
        f"{folder} holds an earlier output, but {reason}. Pass --overwrite to replace it, or choose another folder."
    )
