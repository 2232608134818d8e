"""Opening a split: as the whole model, or as one rank sees it."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from mlaquant.checkpoint.files import SPLIT_MANIFEST
from mlaquant.checkpoint.headers import read_header
from mlaquant.checkpoint.index import read_tensors
from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.reader import Checkpoint, assemble, open_checkpoint, read_config
from mlaquant.checkpoint.split_manifest import SplitManifest, is_split, rank_folder
from mlaquant.checkpoint.stacks import FUSED
from mlaquant.checkpoint.weights import module_of
from mlaquant.formats.tensors import TensorRef
from mlaquant.models import Architecture, Role, split_layer
from mlaquant.utils.errors import InputError, explained

CODES = ("weight", "weight_packed", *(f"{name}_weight_packed" for name in FUSED))
"""The parts of an expert that only its ranks hold. vLLM's weight filter skips the same."""
Places = Mapping[str, tuple[int, int] | None]
"""The layer and the routed expert of each tensor, where it has one."""


def expert_of(name: str, architecture: Architecture) -> tuple[int, int] | None:
    """The layer and the routed expert that a tensor belongs to. An MTP layer's belong to none."""
    module = architecture.family.naming.common(name).rpartition(".")[0]
    module += ".up_proj" * module.rpartition(".")[2].isdigit()  # a fused expert's tensors have no module of their own
    if architecture.role(module) is not Role.EXPERT:
        return None
    return split_layer(module)[0] or 0, int(module.rsplit(".", 2)[1])


def around_expert(name: str) -> tuple[str, str]:
    """What stands before and after the number of the routed expert in a tensor's name."""
    start, _, end = re.split(r"\.(\d+)\.(?!.*\.\d+\.)", name)
    return start, end


def expert_places(names: Iterable[str], architecture: Architecture) -> Places:
    """`expert_of` each tensor, asked once for each module."""
    modules = {name: module_of(name) for name in names}
    examples = {module: name for name, module in modules.items()}
    places = {module: expert_of(name, architecture) for module, name in examples.items()}
    return {name: places[module] for name, module in modules.items()}


def is_split_root(name: str | os.PathLike[str]) -> bool:
    return is_split(folder := Path(name).expanduser()) and SplitManifest.load(folder).serves is None


def open_model(name: str | os.PathLike[str]) -> Checkpoint:
    """A checkpoint, or all of a split."""
    if not is_split_root(name):
        return open_checkpoint(locate(name))
    root = Path(name).expanduser()
    folder, tensors = read_split(root)
    shards = sorted({os.path.relpath(x.path, folder) for x in tensors.values()})
    return replace(assemble(Location(os.fspath(name), folder), shards, tensors), split=SplitManifest.load(root))


def read_split(root: Path) -> tuple[Path, dict[str, TensorRef]]:
    """A folder with the configs and side files, and every tensor, each from the first rank that needs it."""
    tensors: dict[str, TensorRef] = {}
    for name, shard in SplitManifest.load(root).shards.items():
        if not (path := root / rank_folder(shard.ranks[0]) / name).is_file():
            raise InputError(f"{path} is missing. Copy it there, or run the same split again.")
        with explained(f"reading {path}"):
            tensors |= read_header(path)
    return locate(root / rank_folder(0)).folder, tensors


def open_rank(root: Path, rank: int) -> Checkpoint:
    """Open a split from one rank's folder alone. Other ranks' experts are listed, but reading one fails."""
    if not is_split(folder := root / rank_folder(rank)):  # or its name would be taken for a Hub id
        raise InputError(f"{folder / SPLIT_MANIFEST} is missing. Copy that folder there, or run the same split again.")
    location = locate(folder)
    manifest, (_, architecture) = SplitManifest.load(location.folder), read_config(location)
    with explained(f"reading {location.name}"):
        shards, tensors = read_tensors(location)
    expected = replace(SplitManifest.load(root), serves=[rank])
    if manifest != expected or len(manifest.physical_to_logical) != architecture.layers:
        raise InputError(f"{location.folder} does not hold rank {rank} of this split. Copy that folder again.")
    for name, tensor in list(tensors.items()):
        if name.rpartition(".")[2] in CODES and (place := expert_of(name, architecture)):
            own = manifest.by_rank(place[0])[rank]
            if place[1] != own[0]:  # its first expert is the pattern for those that it lacks
                continue
            experts, part = around_expert(name)
            for expert in set(range(architecture.experts)).difference(own):
                other = f"{experts}.{expert}.{part}"
                tensors.setdefault(other, replace(tensor, name=other, path=location.folder / "on-another-rank"))
    return replace(assemble(location, shards, tensors), split=manifest)
