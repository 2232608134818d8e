"""A checkpoint's index against its shards' headers.

`scan_shards` notes what is wrong and goes on, so that `check` can report every fault. `read_tensors` raises the first.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mlaquant.checkpoint.files import CONSOLIDATED, INDEX, leaves_folder, read_json, unhidden
from mlaquant.checkpoint.headers import BadHeader, Header
from mlaquant.checkpoint.location import Location
from mlaquant.utils.errors import InputError, first_of

SINGLE = "model.safetensors"
_MISTRALS = f"{CONSOLIDATED}.safetensors.index.json"
"""Read only where there is no other. Mistral Small 4 has both, with other tensor names in this one."""
_NUMBERED = re.compile(r"model-\d+-of-\d+\.safetensors")


class Incomplete(InputError):
    """A shard is absent or cut short. Unlike other faults, this passes once a download ends."""


@dataclass
class ShardScan:
    has_index: bool
    index: str = INDEX
    index_error: InputError | None = None
    weight_map: dict[str, str] = field(default_factory=dict)
    """Tensor names to file names. Empty unless the index is sound, and of this save."""
    index_is_stale: bool = False
    """Whether a later save has replaced all of the index's files by `shards`."""
    shards: list[str] = field(default_factory=list)
    """The files that hold the model."""
    has_two_saves: bool = False
    """Whether model.safetensors lies beside the index's shards."""
    missing: list[str] = field(default_factory=list)
    damaged: dict[str, BadHeader] = field(default_factory=dict)
    headers: dict[str, Header] = field(default_factory=dict)
    """Of the shards that are neither."""

    def tensors(self) -> Header:
        return {name: tensor for header in self.headers.values() for name, tensor in header.items()}

    def duplicates(self) -> Iterator[tuple[str, str]]:
        """Each tensor that is stored again, and where."""
        seen: Header = {}
        for shard, header in self.headers.items():
            for name in filter(seen.__contains__, header):
                yield name, f"in {seen[name].path.name} and in {shard}"
            seen |= header

    def mismatches(self) -> Iterator[tuple[str, str]]:
        """Each tensor on which the index and the headers differ, and how."""
        if not self.weight_map:
            return
        for name, shard in self.weight_map.items():
            if shard in self.headers and name not in self.headers[shard]:
                yield name, f"listed in {shard}, which does not hold it"
        for shard, header in self.headers.items():
            for name in header:
                if self.weight_map.get(name) != shard:
                    yield name, f"held by {shard}, but not listed there"


def scan_shards(location: Location, present: list[str]) -> ShardScan:
    """Read the index and the headers. `present` are the safetensors files at the top of the checkpoint."""
    is_mistrals = location.size(INDEX) is None and SINGLE not in present and location.size(_MISTRALS) is not None
    name = _MISTRALS if is_mistrals else INDEX
    scan = ShardScan(has_index=location.size(name) is not None, index=name)
    if scan.has_index:
        index = location.local_file(name)
        try:
            scan.weight_map = read_index(index)
        except InputError as error:
            scan.index_error = error
    scan.shards = sorted(set(scan.weight_map.values())) or unhidden(present)
    if scan.weight_map and (later := _later_save(scan.shards, present)) and later != scan.shards:
        scan.index_is_stale, scan.weight_map, scan.shards = True, {}, later
    scan.has_two_saves = SINGLE in present and SINGLE not in scan.shards
    scan.missing = [shard for shard in scan.shards if location.size(shard) is None]
    scan.headers, scan.damaged = location.read_headers([shard for shard in scan.shards if shard not in scan.missing])
    return scan


def read_tensors(location: Location) -> tuple[list[str], Header]:
    """The shards' names and every tensor, of a checkpoint whose files belong together."""
    folder, scan = location.folder, scan_shards(location, location.shard_names())
    if scan.index_error:
        raise scan.index_error
    if not scan.shards:
        raise InputError(
            f"{folder} has no .safetensors file. Pickled weights such as pytorch_model.bin are never "
            "opened: convert them to safetensors first."
        )
    if scan.has_two_saves:
        raise InputError(
            f"{folder} holds two saves: transformers would load {SINGLE}, and vLLM and SGLang the shards of {INDEX}. "
            "Remove the older one. save_pretrained leaves it behind when it writes shards over one file."
        )
    shards = [SINGLE] if not scan.has_index and SINGLE in scan.shards else scan.shards
    if not scan.has_index and len(shards) > 1:
        raise Incomplete(f"{folder} has {len(shards)} shards but no {INDEX}. Download it too.")
    if missing := [shard for shard in shards if shard in scan.missing]:
        raise Incomplete(f"{first_of(missing)} is missing from {folder}. Download it again.")
    for shard in filter(scan.damaged.__contains__, shards):
        raise location.shard_error(shard, scan.damaged[shard]) from scan.damaged[shard]
    if shards == [SINGLE]:  # it is the whole model, whatever an index says
        return shards, scan.headers[SINGLE]
    mend = "The index and the shards do not belong together: download them again."
    for name, how in scan.mismatches():
        raise InputError(f"{folder / scan.index}: {name} is {how}. {mend}")
    for name, where in scan.duplicates() if scan.index_is_stale else ():
        raise Incomplete(f"{folder / scan.index} lists files that are missing, and {name} is {where}. {mend}")
    return shards, scan.tensors()


def read_index(index: Path) -> dict[str, str]:
    """Tensor names to file names."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(x, str) for x in weight_map.values()):
        raise InputError(f"{index}: 'weight_map' must map tensor names to file names.")
    if outside := sorted(filter(leaves_folder, set(weight_map.values()))):
        raise InputError(f"{index} points outside its folder, to {outside[0]}.")
    return weight_map


def _later_save(listed: Collection[str], present: Collection[str]) -> list[str]:
    """The files of a whole save that has replaced all those of an index, as save_pretrained does with one file."""
    if set(listed) != {SINGLE} and not set(listed).isdisjoint(present):
        return []
    if SINGLE in present:
        return [SINGLE]
    numbered = sorted(name for name in present if _NUMBERED.fullmatch(name))
    totals = {int(name.split("-")[-1].removesuffix(".safetensors")) for name in numbered}
    return numbered if totals == {len(numbered)} else []
