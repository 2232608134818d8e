"""An output folder and its manifest. Each change here leaves the folder whole, or visibly not."""

import os
import secrets
import shutil
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from mlaquant.checkpoint import files
from mlaquant.checkpoint.files import CONFIG, INDEX, LOCK, MANIFEST, PARTIAL, partial_of
from mlaquant.checkpoint.manifest import FinishedStage, Manifest, checksums_of
from mlaquant.checkpoint.output.shard_writer import write_index
from mlaquant.checkpoint.recorded import could_be_edited
from mlaquant.checkpoint.side_files.card import CARD, copied_card, read_card, write_card
from mlaquant.checkpoint.side_files.card_edits import line_hashes, with_edits
from mlaquant.checkpoint.side_files.copies import copy_side_files, side_checksum
from mlaquant.checkpoint.side_files.local_paths import without_paths
from mlaquant.utils.distributed import Ranks
from mlaquant.utils.errors import InputError, explained, first_of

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


def require_shared(folder: Path, ranks: Ranks) -> None:
    """Refuse a folder that is not the same one for every rank."""
    if ranks.size == 1:
        return
    probe, token = folder / _PROBE, ranks.broadcast(secrets.token_hex(16))
    if ranks.rank == 0:
        probe.unlink(missing_ok=True)  # one that `can_link` left is another name of a user's file
        probe.write_text(token)
    ranks.barrier()
    seen = ranks.all_gather(probe.is_file() and probe.stat().st_size == len(token) and probe.read_text() == token)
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

    @property
    def is_staging(self) -> bool:
        return self.folder.name == STAGING

    @cached_property
    def _changed(self) -> list[str]:
        return self.manifest.changed_files(self.folder)

    @cached_property
    def _sound_shards(self) -> set[str]:
        """The shards that match their checksums. A split's links to a shard count only if the first copy does."""
        names = {x for x in self.manifest.recorded().keys() & self.manifest.shards if (self.folder / x).is_file()}
        names -= set(self._changed)
        lost = {Path(x).name for stage in self.manifest.stages.values() for x in stage.shards if x not in names}
        return {name for name in names if Path(name).name not in lost}

    def intact(self, stage: str) -> bool:
        """Whether an earlier run finished a stage, and its shards still are as they were written."""
        return stage in self.manifest.stages and self.manifest.stages[stage].shards.keys() <= self._sound_shards

    def is_whole(self) -> bool:
        present = all((self.folder / name).is_file() for name in self.manifest.files)
        return self.manifest.complete and present and not self._changed

    def edited(self) -> list[str]:
        """The changed files that may hold someone's work."""
        return [x for x in self._changed if could_be_edited(self.folder / x)]

    def can_link(self, source: Path) -> bool:
        """Try a hard link. A bind mount, or a file's owner, can forbid one even within a device."""
        self.folder.mkdir(exist_ok=True)
        probe = self.folder / _PROBE
        probe.unlink(missing_ok=True)
        try:
            os.link(source.resolve(), probe)
        except OSError:
            return False
        probe.unlink()
        return True

    def require_room(self, output_bytes: int) -> int:
        """Refuse a disk too small for the output, less what earlier runs wrote. It gives the bytes still needed."""
        self.folder.mkdir(exist_ok=True)
        for name in self.manifest.files:
            partial_of(self.folder / name).unlink(missing_ok=True)
        stats = [x.stat() for name in [MANIFEST, *self.manifest.files] if (x := self.folder / name).is_file()]
        names = Counter(stat.st_ino for stat in stats)
        own = {stat.st_ino: stat.st_size for stat in stats if stat.st_nlink == names[stat.st_ino]}
        needed = output_bytes - sum(own.values())
        note = "--overwrite keeps the old output until the new one is whole." if self.is_staging else ""
        files.require_room(self.folder, needed, note)
        return max(0, needed)

    def begin(self) -> None:
        """Mark the folder as ours and as unfinished, and remove what will be written again."""
        again = set(self.manifest.files) - self._sound_shards - set(self.manifest.cards)
        for name in sorted(again, key=lambda name: Path(name).name != CONFIG):
            (self.folder / name).unlink(missing_ok=True)
        self.manifest.complete, self.manifest.checksums = False, {}
        self.manifest.save(self.folder)

    def commit(self, stage: str, finished: FinishedStage) -> None:
        """Give a stage's partial files, which are on the disk already, their names, and record the stage."""
        for name in finished.shards:
            partial_of(self.folder / name).replace(self.folder / name)
        self.record({stage: finished})

    def record(self, stages: Mapping[str, FinishedStage]) -> None:
        self.manifest.stages.update(stages)
        self.manifest.save(self.folder)

    def write_small_files(self, source: Path, configs: Mapping[str, dict[str, Any]]) -> None:
        """Copy the side files, and write the index and the configs, with config.json last."""
        copy_side_files(source, self.manifest.source.side_files, self.folder)
        write_index(self.folder, self.manifest.shards)
        for name in sorted(configs, key=lambda name: name == CONFIG):
            files.write_json(self.folder / name, without_paths(configs[name]))

    def seal(self) -> None:
        """Record that every file is there, and as what."""
        manifest = self.manifest
        small = set(manifest.files) - {*manifest.shards, *manifest.cards}
        manifest.checksums, manifest.source_digests = checksums_of(self.folder, sorted(small)), {}
        manifest.complete = True
        manifest.save(self.folder)

    def update_card(self, card: str) -> None:
        """Put the job's card in each of its folders, with the edits that the user made to the last one."""
        hashes = line_hashes(card)
        for folder in {(self.folder / name).parent for name in self.manifest.cards}:
            if self._has_edits(folder):
                write_card(folder, with_edits(card, read_card(folder), self.manifest.card or hashes))
            elif line_hashes(read_card(folder)) != hashes:
                write_card(folder, card)
        if self.manifest.cards and self.manifest.card != hashes:
            self.manifest.card = hashes
            self.manifest.save(self.folder)

    def _has_edits(self, folder: Path) -> bool:
        """Whether its card is neither the source's nor the one that we wrote."""
        if not (folder / CARD).is_file() or side_checksum(folder, CARD) == self.manifest.source.side_files.get(CARD):
            return False
        return line_hashes(read_card(folder)) != self.manifest.card

    def remove(self, names: list[str]) -> None:
        """Remove files that the job wrote, configs first. A card with edits stays, without its figures."""
        for name in sorted(names, key=lambda name: Path(name).name != CONFIG):
            path = self.folder / name
            partial_of(path).unlink(missing_ok=True)
            if path.name == CARD and self._has_edits(path.parent):
                write_card(path.parent, copied_card(path.parent))
            else:
                path.unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # it still holds something
                    (self.folder / parent).rmdir()

    def discard(self) -> None:
        self.remove(self.manifest.files)
        (self.folder / MANIFEST).unlink(missing_ok=True)
        if self.is_staging:
            self.folder.rmdir()

    def replace(self, old: "OutputFolder") -> None:
        """Move this finished output into the place of an earlier one."""
        old.remove(old.manifest.files)
        self.manifest.card = old.manifest.card
        self.manifest.save(old.folder)
        for name in sorted(self.manifest.files, key=lambda name: Path(name).name == CONFIG):
            if not (old.folder / name).exists():
                os.renames(self.folder / name, old.folder / name)
        files.flush(old.folder)
        shutil.rmtree(self.folder)
        self.folder = old.folder


def output_files(shards: list[str], side_files: list[str], configs: Mapping[str, object]) -> list[str]:
    return list(dict.fromkeys([*shards, *side_files, INDEX, *configs]))
