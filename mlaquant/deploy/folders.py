"""The ranks' and nodes' folders of a split, made of links to files that are written once."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from mlaquant.checkpoint.copying import link_or_copy
from mlaquant.checkpoint.files import (
    CONFIG,
    INDEX,
    KTRANSFORMERS_LOAD,
    SGLANG_MAP,
    SPLIT_MANIFEST,
    partial_of,
    publish,
    write_json,
)  # fmt: skip
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.split_manifest import SplitManifest, rank_folder
from mlaquant.checkpoint.tensors import Stored
from mlaquant.deploy.balance import Loads
from mlaquant.deploy.rewriting import carried_files, carry, size_of


@dataclass(frozen=True)
class Folders:
    source: Checkpoint
    manifest: SplitManifest
    loads: Loads | None
    contents: Mapping[str, Mapping[str, Stored]]
    """Of each shard."""

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: size_of(tensors) for name, tensors in self.contents.items()}

    @cached_property
    def _for_engines(self) -> list[str]:
        return [SGLANG_MAP] + [KTRANSFORMERS_LOAD] * (self.loads is not None)

    @cached_property
    def _carried(self) -> list[str]:
        return carried_files(self.source)

    def files(self) -> list[str]:
        folders, common = self.manifest.folders(), [*self._carried, *self._for_engines, INDEX, SPLIT_MANIFEST]
        inside = [
            f"{folder}/{x}" for folder, ranks in folders.items() for x in self.manifest.shards_for(ranks) + common
        ]
        return [*inside, *self._for_engines, SPLIT_MANIFEST, *(f"{folder}/{CONFIG}" for folder in folders)]

    def copied_bytes(self, root: Path) -> int:
        if _takes_links(root):
            return 0
        listed = (name for ranks in self.manifest.folders().values() for name in self.manifest.shards_for(ranks))
        return sum(self.sizes[name] for name in listed) - sum(self.sizes.values())

    def write(self, root: Path, checksums: Mapping[str, str]) -> None:
        """Around shards that lie in the folders of their first ranks."""
        homes = {Path(name).name: root / name for name in checksums}
        shards = {
            x: replace(shard, checksum=checksums[f"{rank_folder(shard.ranks[0])}/{x}"])
            for x, shard in self.manifest.shards.items()
        }
        manifest, first = replace(self.manifest, shards=shards), root / rank_folder(0)
        carry(self.source.location.folder, self._carried, first)
        write_json(
            root / SGLANG_MAP, {"physical_to_logical_map": manifest.physical_to_logical}
        )  # it takes no other key
        if self.loads is not None:
            counts = torch.from_numpy(self.loads)[None].round().long()
            torch.save({"logical_count": counts}, partial_of(root / KTRANSFORMERS_LOAD))
            publish(root / KTRANSFORMERS_LOAD)
        homes |= {name: first / name for name in self._carried} | {name: root / name for name in self._for_engines}

        for name, ranks in manifest.folders().items():
            folder, own = root / name, manifest.shards_for(ranks)
            for file in own + self._carried + self._for_engines:
                if homes[file] != folder / file:
                    link_or_copy(homes[file], folder / file)
            self._write_index(folder, own)
            replace(manifest, serves=ranks).save(folder)
        manifest.save(root)
        for name in manifest.folders():
            carry(self.source.location.folder, [CONFIG], root / name)

    def _write_index(self, folder: Path, shards: list[str]) -> None:
        places = {name: shard for shard in shards for name in self.contents[shard]}
        index = {"metadata": {"total_size": sum(self.sizes[shard] for shard in shards)}, "weight_map": places}
        # Without `indent`, which is many times slower, and this is written for every rank.
        partial_of(folder / INDEX).write_text(json.dumps(index, separators=(",\n", ": ")))
        publish(folder / INDEX)


def _takes_links(folder: Path) -> bool:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        (probe := Path(name, "probe")).touch()
        return link_or_copy(probe, probe.with_name("link"))
