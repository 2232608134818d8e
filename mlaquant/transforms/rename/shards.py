"""Which shards the renamed checkpoint has, and the step that writes or links each."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mlaquant.checkpoint.files import checksum, numbered_shards
from mlaquant.checkpoint.manifest import FinishedStage
from mlaquant.checkpoint.output.copying import link_or_copy, write_shard
from mlaquant.checkpoint.output.folder import OutputFolder
from mlaquant.checkpoint.recorded import Recorded
from mlaquant.formats.tensors import TensorRef
from mlaquant.models.rewrites import Wrapper
from mlaquant.transforms.copy_job import CopyStep
from mlaquant.utils.errors import InputError

_INDEX_BYTES_PER_TENSOR = 150


@dataclass(frozen=True)
class RenameStep(CopyStep):
    """Makes a shard from one file of the source, by a hard link if no tensor in it is renamed or dropped."""

    tensors: dict[str, TensorRef]
    """By their new names."""
    source: Path
    unchanged: bool
    recorded: str | None
    """The source's checksum, which the writer verifies before any step runs."""

    @cached_property
    def source_digest(self) -> str:
        return self.recorded or checksum(self.source)

    def is_linked(self, folder: Path) -> bool:
        return (folder / self.name).samefile(self.source)

    def disk_bytes(self, output: OutputFolder) -> int:
        index = _INDEX_BYTES_PER_TENSOR * len(self.tensors)
        return index if self.unchanged and output.can_link(self.source) else index + self.source.stat().st_size

    def source_changed(self, finished: FinishedStage) -> bool:
        return finished.source_digest != self.source_digest

    def run(self, output: OutputFolder) -> FinishedStage:
        path, earlier = output.folder / self.name, output.manifest.stages.get(self.name)
        if earlier and self.source_changed(earlier):  # a Hub commit vouched for it, but a link lets damage through
            raise InputError(f"{self.source} has changed since it was first read. Delete it and download it again.")
        if not self.unchanged:
            digest = write_shard(path, self.tensors)
        else:
            digest = self.source_digest if link_or_copy(self.source, path) else checksum(path)
        return FinishedStage({self.name: digest}, self.source_digest, {})


def plan_shards(folder: Path, tensors: Mapping[str, TensorRef], wrapper: Wrapper | None) -> list[RenameStep]:
    kept: dict[Path, dict[str, TensorRef]] = defaultdict(dict)
    changed, seen = set(), dict[str, str]()
    for old, stored in tensors.items():
        new = wrapper.text_name(old) if wrapper else old
        if new != old:
            changed.add(stored.path)
        if new is not None:
            if seen.setdefault(new, old) != old:
                raise InputError(f"{seen[new]} and {old} would both be called {new}. Remove one.")
            kept[stored.path][new] = stored
    paths = sorted(kept)
    names = [path.name for path in paths]
    # Engines look only for *.safetensors at the top, and a gap in the numbers would look like a lost file.
    if changed - kept.keys() or any(path.parent != folder or path.suffix != ".safetensors" for path in paths):
        names = numbered_shards(len(paths))
    recorded = {folder / name: digest for name, digest in Recorded.of(folder).shards.items()}
    return [
        RenameStep(name, kept[path], path, path not in changed, recorded.get(path))
        for name, path in zip(names, paths, strict=True)
    ]
