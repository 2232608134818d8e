"""From a split back to one checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path

from mlaquant.checkpoint.files import CONFIG, INDEX, SPLIT_MANIFEST, digest_of, numbered_shards
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.output.copying import Contents, Joined
from mlaquant.checkpoint.output.folder import OutputFolder, check_destination
from mlaquant.checkpoint.output.writer import write_output
from mlaquant.checkpoint.recorded import Recorded
from mlaquant.checkpoint.side_files.card import copied_card
from mlaquant.checkpoint.side_files.copies import copy_side_files
from mlaquant.checkpoint.split_reader import is_split_root, open_model
from mlaquant.config.options import File
from mlaquant.engines.check.coverage import damaged_shards
from mlaquant.transforms.copy_job import CopyJob, CopyStep, identity_of, provenance_of
from mlaquant.transforms.sharding import into_shards
from mlaquant.utils.errors import InputError, explained, first_of
from mlaquant.utils.progress import Progress


@dataclass(frozen=True, kw_only=True)
class MergeResult:
    output: str
    tensors: int
    output_bytes: int
    nothing_to_do: bool


class _MergeJob(CopyJob):
    def recorded(self) -> Recorded:
        return replace(super().recorded(), shards={})  # `merge` has verified every rank's

    def finish(self, output: OutputFolder) -> None:
        super().finish(output)
        copy_side_files(self.source, [CONFIG], output.folder)


def merge(split: File, output: File, *, overwrite: bool = False, progress: Progress | None = None) -> MergeResult:
    """Restore every tensor bit for bit, under its old name, once the split's checksums hold."""
    root, folder = Path(split).expanduser(), Path(output).expanduser()
    if not is_split_root(root):
        raise InputError(f"{root} is not a finished split. Give the folder that holds rank-00 and {SPLIT_MANIFEST}.")
    check_destination(folder, root)
    source = open_model(root)
    assert source.split
    with explained(f"reading {root}"):
        paths = [source.location.folder / name for name in source.shards]
        if damaged := damaged_shards(paths, source.split):
            raise InputError(
                f"{first_of(x.resolve().as_posix() for x in damaged)} does not match its checksum. Copy it again."
            )

    stored, manifest = source.tensors(), source.split
    tensors: dict[str, Contents] = {}
    for name, members in manifest.stacks.items():
        if not members or not set(members) <= stored.keys():
            raise InputError(f"{root / SPLIT_MANIFEST} lists parts of {name} that no shard holds.")
        parts = [stored.pop(member) for member in members]
        tensors[name] = Joined(parts[0].dtype, tuple(manifest.stack_shapes[name]), parts)
    groups = into_shards(tensors | stored)
    names = numbered_shards(len(groups), source.architecture.family.quirks.consolidated)
    identity = identity_of(source)
    settings = {"split": digest_of([shard.checksum for shard in manifest.shards.values()])}
    job = _MergeJob(
        manifest=Manifest(
            "merge", settings, identity, [*names, *identity.side_files, INDEX, CONFIG], **provenance_of(root)
        ),
        source=source.location.folder,
        stages={name: CopyStep(name, group) for name, group in zip(names, groups, strict=True)},
        card=copied_card(source.location.folder),
    )
    written = write_output(job, folder, overwrite, progress or Progress())
    return MergeResult(
        output=str(folder),
        tensors=len(tensors) + len(stored),
        output_bytes=sum((folder / name).stat().st_size for name in names),
        nothing_to_do=written.nothing_to_do,
    )
