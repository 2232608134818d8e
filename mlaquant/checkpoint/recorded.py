"""What mlaquant recorded of a source that it wrote itself. A job verifies that before it makes new checksums."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mlaquant.checkpoint.files import CONFIG, INDEX, MANIFEST, SPLIT_MANIFEST, read_json
from mlaquant.checkpoint.manifest import Manifest, checksums_of
from mlaquant.checkpoint.side_files.model_files import is_read_by_engines
from mlaquant.checkpoint.split_manifest import SplitManifest, is_split
from mlaquant.utils.errors import InputError, explained, first_of
from mlaquant.utils.progress import log


@dataclass(frozen=True)
class Recorded:
    """Checksums by file name. It is empty for another tool's checkpoint."""

    folder: Path
    shards: Mapping[str, str] = field(default_factory=dict)
    others: Mapping[str, str] = field(default_factory=dict)
    unverified: Collection[str] = ()

    @classmethod
    def of(cls, folder: Path) -> "Recorded":
        """A rank's or a node's folder records its shards, and the split's root records the rest."""
        root, prefix = (folder.resolve().parent, f"{folder.resolve().name}/") if is_split(folder) else (folder, "")
        try:
            manifest = Manifest.load(root)
        except InputError as error:
            raise InputError(
                f"{root / MANIFEST} cannot be read, so the source cannot be verified. Copy it again, or remove it to "
                "take the files as they are."
            ) from error
        recorded = manifest.recorded() if manifest else {}
        files = {name.removeprefix(prefix): x for name, x in recorded.items() if name.startswith(prefix)}
        shards = {name: files.pop(name) for name in list(files) if name.endswith(".safetensors")}
        if prefix:
            shards = {name: shard.checksum for name, shard in SplitManifest.load(folder).shards.items()}
        return cls(folder, shards, files, manifest.unverified if manifest else ())

    def verify(self, copied: Collection[str]) -> list[str]:
        """Refuse damage. It gives the small files that differ or are gone, which may be someone's edits."""
        wanted = {name for name in self.others if name in (CONFIG, *copied) or is_read_by_engines(name)} - {INDEX}
        recorded = {name: self.others[name] for name in wanted} | dict(self.shards)
        present = [name for name in sorted(recorded) if (self.folder / name).is_file()]
        with explained(f"verifying {self.folder}"):
            changed = [name for name, x in checksums_of(self.folder, present).items() if x != recorded[name]]
        if damaged := [name for name in changed if not could_be_edited(self.folder / name)]:
            raise self.mismatch(damaged)
        if edited := sorted({*changed, *wanted.difference(present)}):
            log.warning("%s of %s has changed since it was written", first_of(edited), self.folder)
        return sorted({*edited, *self.unverified})

    def mismatch(self, names: list[str]) -> InputError:
        record = SPLIT_MANIFEST if is_split(self.folder) else MANIFEST
        return InputError(
            f"In {self.folder}, {first_of(names)} does not match its checksum. Copy or download it again. If you "
            f"changed it on purpose, remove {record}."
        )


def could_be_edited(path: Path) -> bool:
    """False for a shard, an empty file or JSON that does not parse. Those are damaged, and hold no work."""
    if path.suffix == ".json":
        with suppress(InputError):
            return read_json(path) is not None
        return False
    return path.suffix != ".safetensors" and path.stat().st_size > 0
