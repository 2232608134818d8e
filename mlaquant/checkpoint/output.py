"""The output folder: claiming it, resuming in it, and finishing it so that it is whole or visibly not."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mlaquant.checkpoint import files
from mlaquant.checkpoint.card import copy_side_file
from mlaquant.checkpoint.files import CONFIG, INDEX, LOCK, MANIFEST, PARTIAL, partial_of
from mlaquant.checkpoint.manifest import FinishedStage, Manifest
from mlaquant.checkpoint.writer import write_index
from mlaquant.errors import InputError, explained, first_of
from mlaquant.ranks import Ranks

STAGING = ".mlaquant-next"
"""Where --overwrite builds the new output, so that the old one stays until the new one is whole."""
_PROBE = ".mlaquant-link"


@explained("looking at the output folder")
def check_destination(folder: Path, source: Path) -> None:
    """Refuse a folder that overlaps the source, through links too, or that holds something else."""
    real, real_source = folder.resolve(), source.resolve()
    if real.is_relative_to(real_source) or real_source.is_relative_to(real):
        raise InputError(f"The output {folder} overlaps the source {source}. Choose a folder apart from it.")
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"The output {folder} is a file. Choose a new or empty folder.")
    manifest = Manifest.load(folder)
    if manifest is None:
        harmless = (LOCK, _PROBE, MANIFEST + PARTIAL, "lost+found")
        foreign = sorted(path.name for path in folder.iterdir() if path.name not in harmless)
    else:  # other files do no harm, but an engine would load these
        foreign = sorted(path.name for path in folder.glob("*.safetensors") if path.name not in manifest.files)
    if foreign:
        raise InputError(
            f"The output {folder} holds {first_of(foreign)}, which mlaquant did not write and will not "
            "remove. Move it away, or choose a new or empty folder."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other mlaquant processes from writing in a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / LOCK, blocking=False):
            try:
                yield
            finally:
                (folder / LOCK).unlink(missing_ok=True)
    except Timeout as error:
        raise InputError(f"Another mlaquant is writing {folder}. Wait for it, or choose another.") from error


def require_shared(folder: Path, ranks: Ranks) -> None:
    """Refuse a folder that is not the same one for every rank."""
    if ranks.size == 1:
        return
    probe, token = folder / _PROBE, ranks.announce(secrets.token_hex(16))
    if ranks.rank == 0:
        probe.unlink(missing_ok=True)  # one that `can_link` left is another name of a user's file
        probe.write_text(token)
    ranks.exchange(None)
    seen = ranks.exchange(probe.is_file() and probe.stat().st_size == len(token) and probe.read_text() == token)
    if ranks.rank == 0:
        probe.unlink()
    if not all(seen):
        raise InputError(
            f"Rank {seen.index(False)} does not see what rank 0 writes in the output {folder}. Every rank writes "
            "its part there: choose one folder, on a file system that all the machines share."
        )


class OutputFolder:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    def intact(self, stage: str) -> bool:
        """Whether a stage was finished, and its shards still are as they were written."""
        finished = self.manifest.stages.get(stage)
        return finished is not None and all(
            (self.folder / name).is_file() and files.checksum(self.folder / name) == checksum
            for name, checksum in finished.shards.items()
        )

    def missing(self) -> list[str]:
        return [name for name in self.manifest.files if not (self.folder / name).is_file()]

    def can_link(self, source: Path) -> bool:
        """Only trying tells: a bind mount, or a file's owner, can forbid a hard link within one device."""
        self.folder.mkdir(exist_ok=True)
        probe = self.folder / _PROBE
        probe.unlink(missing_ok=True)
        try:
            os.link(source.resolve(), probe)
        except OSError:
            return False
        probe.unlink()
        return True

    def require_room(self, needed_bytes: int) -> None:
        self.folder.mkdir(exist_ok=True)
        self._remove_partials()
        note = "--overwrite keeps the old output until the new one is whole." if self.folder.name == STAGING else ""
        files.require_room(self.folder, needed_bytes, note)

    def begin(self) -> None:
        """Mark the folder as ours and as unfinished."""
        (self.folder / CONFIG).unlink(missing_ok=True)
        self.manifest.complete = False
        self.manifest.save(self.folder)

    def commit(self, stage: str, finished: FinishedStage) -> None:
        """Name a stage's shards, which are on the disk already, and record them."""
        for name in finished.shards:
            partial_of(self.folder / name).replace(self.folder / name)
        self.record(stage, finished)

    def record(self, stage: str, finished: FinishedStage) -> None:
        self.manifest.stages[stage] = finished
        self.manifest.save(self.folder)

    def finish(self, source: Path, configs: Mapping[str, dict[str, Any]]) -> None:
        """Write all that is not a shard. config.json comes last: no engine loads a folder without it."""
        for name in self.manifest.source.side_files:
            if not (self.folder / name).exists():
                copy_side_file(source, name, self.folder)
        write_index(self.folder, [name for name in self.manifest.files if name.endswith(".safetensors")])
        for name in configs.keys() - {CONFIG}:
            files.write_json(self.folder / name, configs[name])
        self.manifest.complete = True
        self.manifest.save(self.folder)
        files.write_json(self.folder / CONFIG, configs[CONFIG])

    def clear(self) -> None:
        """Remove the files that the job wrote, config.json first, but not the manifest."""
        self._remove_partials()
        for name in [CONFIG, *self.manifest.files]:
            (self.folder / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # it still holds something
                    (self.folder / parent).rmdir()

    def discard(self) -> None:
        self.clear()
        (self.folder / MANIFEST).unlink(missing_ok=True)
        if self.folder.name == STAGING:
            self.folder.rmdir()

    def replace(self, old: "OutputFolder") -> None:
        """Move this finished output into the place of an earlier one."""
        old.clear()
        self.manifest.save(old.folder)
        for name in sorted(self.manifest.files, key=lambda name: name == CONFIG):
            os.renames(self.folder / name, old.folder / name)
        files.flush(old.folder)
        shutil.rmtree(self.folder)
        self.folder = old.folder

    def _remove_partials(self) -> None:
        for name in self.manifest.files:
            partial_of(self.folder / name).unlink(missing_ok=True)


def claim(
    folder: Path, source: Path, fresh: Manifest, overwrite: bool, changed_weights: Callable[[Manifest], str | None]
) -> tuple[OutputFolder, OutputFolder | None]:
    """Where to write, and the earlier output that this will replace.

    `changed_weights` reads the source, and names a stage that a manifest records as made from other bytes.
    """

    def difference_from(other: Manifest) -> str | None:
        if difference := other.difference(fresh, source):
            return difference
        if other.source.touched != fresh.source.touched and (stage := changed_weights(other)):
            return f"the source's weights have changed, in {stage}"
        return None

    earlier = Manifest.load(folder)
    if earlier is None:
        return OutputFolder(folder, fresh), None
    difference, staging = difference_from(earlier), folder / STAGING
    if not difference:
        shutil.rmtree(staging, ignore_errors=True)  # an --overwrite that was given up
        return OutputFolder(folder, replace(earlier, source=fresh.source)), None
    if not overwrite:
        raise InputError(
            f"{folder} holds an earlier output, but {difference}. Pass --overwrite to replace it, "
            "or choose another folder."
        )
    if foreign := [name for name in fresh.files if name not in earlier.files and (folder / name).exists()]:
        raise InputError(f"{folder} holds {first_of(foreign)}, which mlaquant did not write. Move it away.")
    if not earlier.complete:  # nothing here loads, so there is nothing to keep meanwhile
        OutputFolder(folder, earlier).discard()
        return OutputFolder(folder, fresh), None
    staged = Manifest.load(staging)
    if staged is None or difference_from(staged):
        staged = fresh
        if staging.exists():
            shutil.rmtree(staging)
    return OutputFolder(staging, staged), OutputFolder(folder, earlier)


def output_files(shards: list[str], side_files: list[str], configs: Mapping[str, object]) -> list[str]:
    return [*shards, *side_files, INDEX, *configs]
