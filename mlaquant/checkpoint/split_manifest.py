"""mlaquant-split.json: which rank runs which experts, and which files hold them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

from mlaquant.checkpoint.files import SPLIT_MANIFEST, read_json
from mlaquant.utils.errors import InputError
from mlaquant.utils.records import parse_record, require_version

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Shard:
    checksum: str
    ranks: list[int]
    """The ranks that need it."""


@dataclass(frozen=True, kw_only=True)
class SplitManifest:
    placement: str
    experts: int
    slots_per_rank: list[int]
    physical_to_logical: list[list[int]]
    """For each layer, dense ones too, the expert in each slot. A rank's slots follow those of the rank before."""
    ranks_per_node: int | None
    all_experts: bool
    """Whether every folder has every shard."""
    shards: dict[str, Shard]
    stacks: dict[str, list[str]]
    """The 3-D tensors of the source, each with the names of the matrices that it was cut into."""
    stack_shapes: dict[str, list[int]]
    serves: list[int] | None = None
    """The ranks that this folder is for; None at the root."""

    @property
    def ranks(self) -> int:
        return len(self.slots_per_rank)

    @property
    def physical_experts(self) -> int:
        return sum(self.slots_per_rank)

    def by_rank(self, layer: int) -> list[list[int]]:
        edges = accumulate(self.slots_per_rank, initial=0)
        return [self.physical_to_logical[layer][start:stop] for start, stop in pairwise(edges)]

    def folders(self) -> dict[str, list[int]]:
        """Each folder under the root, with its ranks."""
        folders, size = {rank_folder(rank): [rank] for rank in range(self.ranks)}, self.ranks_per_node
        if size:
            folders |= {node_folder(x // size): list(range(x, x + size)) for x in range(0, self.ranks, size)}
        return folders

    def shards_for(self, ranks: list[int]) -> list[str]:
        return [name for name, shard in self.shards.items() if self.all_experts or set(ranks) & set(shard.ranks)]

    def text(self) -> str:
        data = {"version": FORMAT_VERSION} | vars(self) | {"shards": {x: vars(y) for x, y in self.shards.items()}}
        return json_by_rows(data)

    @classmethod
    def load(cls, folder: Path) -> "SplitManifest":
        data = read_json(path := folder / SPLIT_MANIFEST)
        require_version(path, data.pop("version", None), FORMAT_VERSION)
        advice = "Split the checkpoint again."
        manifest = parse_record(cls, data, path, advice)
        if not manifest._is_consistent():
            raise InputError(f"{path} names experts, ranks or files that cannot exist. {advice}")
        return manifest

    def _is_consistent(self) -> bool:
        ranks = set(range(self.ranks))
        return (
            0 < self.experts <= self.physical_experts
            and min(self.slots_per_rank) >= 0
            and 0 <= (self.ranks_per_node or 0) <= self.ranks
            and {len(row) for row in self.physical_to_logical} == {self.physical_experts}
            and all(0 <= min(row) <= max(row) < self.experts for row in self.physical_to_logical)
            and all(Path(name).name == name and x.ranks and set(x.ranks) <= ranks for name, x in self.shards.items())
            and set(self.serves or ()) <= ranks
            and self.stacks.keys() == self.stack_shapes.keys()
        )


def json_by_rows(data: Mapping[str, object]) -> str:
    """A line for each layer or shard. `indent` gives one for each number, and is many times slower."""

    def rows(value: object) -> str:
        if value and isinstance(value, dict):
            return "{" + ",".join(f"\n    {json.dumps(x)}: {json.dumps(y)}" for x, y in value.items()) + "\n  }"
        if value and isinstance(value, list) and isinstance(value[0], list):
            return "[" + ",".join(f"\n    {json.dumps(row)}" for row in value) + "\n  ]"
        return json.dumps(value)

    return "{" + ",".join(f"\n  {json.dumps(key)}: {rows(value)}" for key, value in data.items()) + "\n}\n"


def node_folder(node: int) -> str:
    return f"node-{node:02}"


def rank_folder(rank: int) -> str:
    return f"rank-{rank:02}"


def is_split(folder: Path) -> bool:
    """Whether it is a split's root, or a rank's or a node's folder."""
    return (folder / SPLIT_MANIFEST).is_file()
