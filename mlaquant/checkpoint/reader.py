"""Opening a checkpoint: its config, its tensors and its other files, checked against one another."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlaquant.checkpoint import files
from mlaquant.checkpoint.files import CONFIG, INDEX, MODELOPT_CONFIG, read_json
from mlaquant.checkpoint.location import Location, is_foreign
from mlaquant.checkpoint.split_manifest import SplitManifest, is_split
from mlaquant.checkpoint.tensors import Stored, read_header
from mlaquant.checkpoint.weights import Weight, gather_weights
from mlaquant.errors import InputError, explained, first_of
from mlaquant.families import Architecture

_REWRITTEN = (CONFIG, INDEX, MODELOPT_CONFIG, files.MANIFEST, files.EXPERT_LOAD, files.LOCK)
_OF_A_SPLIT = (files.SPLIT_MANIFEST, files.SGLANG_MAP, files.KTRANSFORMERS_LOAD)
_TOOL_FOLDERS = (".git", ".cache", "__pycache__")


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    config: dict[str, Any]
    architecture: Architecture
    shards: list[str]
    weights: dict[str, Weight]
    """Every tensor, under per-expert names and with its scales, however it is stored."""
    activation_scales: list[Stored]
    """Input and KV cache scales, which belong to no weight."""
    split: SplitManifest | None = None
    """Set if `location` is a rank's folder, and the checkpoint is read as the split that lies around it."""

    @property
    def nbytes(self) -> int:
        return sum((self.location.folder / shard).stat().st_size for shard in self.shards)

    def side_files(self) -> tuple[list[str], dict[str, str]]:
        """The files that go with the weights, and those that do not, each with the reason."""
        folder = self.location.folder
        kept, left_out = [], {}
        for parent, folders, names in os.walk(folder):
            folders[:] = [name for name in folders if name not in _TOOL_FOLDERS]
            for path in (Path(parent, name) for name in names + folders):
                name = path.relative_to(folder).as_posix()
                if name in _REWRITTEN + _OF_A_SPLIT or name in self.shards or (path.is_dir() and not path.is_symlink()):
                    continue
                if name.endswith((".safetensors", ".safetensors.index.json")):
                    left_out[name] = "weights that the index does not list"
                elif is_foreign(name):
                    left_out[name] = "weights in another format"
                elif not path.is_file():
                    left_out[name] = "not a regular file"
                else:
                    kept.append(name)
        return sorted(kept), dict(sorted(left_out.items()))


def read_config(location: Location) -> tuple[dict[str, Any], Architecture]:
    path = location.folder / CONFIG
    with explained(f"reading {path}"):
        config = read_json(path)
    if not isinstance(config.get("quantization_config") or {}, dict):
        raise InputError(f"{path}: 'quantization_config' must be an object.")
    return config, Architecture.from_config(config, str(path))


def open_checkpoint(location: Location) -> Checkpoint:
    """Read every header. A Hub checkpoint is downloaded once its config has passed."""
    read_config(location)
    location.fetch()
    with explained(f"reading {location.name}"):
        shards, tensors = read_tensors(location.folder)
    try:
        return assemble(location, shards, tensors)
    except InputError as error:
        if not is_split(location.folder):
            raise
        raise InputError(
            f"{location.name} is one part of a split, and lacks other ranks' experts. Give the split's own folder, "
            "or run 'mlaquant merge' on that first."
        ) from error


def assemble(location: Location, shards: list[str], tensors: Mapping[str, Stored]) -> Checkpoint:
    config, architecture = read_config(location)
    if (config.get("quantization_config") or {}).get("transform_config"):
        raise InputError(f"{location.name} needs run-time transforms ('transform_config'), which are not read.")
    try:
        weights, activation_scales = gather_weights(tensors, architecture)
    except InputError as error:
        raise InputError(f"{location.name}: {error}") from error
    return Checkpoint(location, config, architecture, shards, weights, activation_scales)


def read_tensors(folder: Path) -> tuple[list[str], dict[str, Stored]]:
    index = folder / INDEX
    if not index.exists():
        found = sorted(path.name for path in folder.glob("*.safetensors"))
        if not found:
            raise InputError(
                f"{folder} has no .safetensors file. Pickled weights such as pytorch_model.bin are never "
                "opened: convert them to safetensors first."
            )
        if len(found) > 1 and "model.safetensors" not in found:
            raise InputError(f"{folder} has {len(found)} shards but no {INDEX}. Download it too.")
        shard = found[0] if len(found) == 1 else "model.safetensors"
        return [shard], read_header(folder / shard)

    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed or not all(isinstance(x, str) for x in listed.values()):
        raise InputError(f"{index}: 'weight_map' must map tensor names to file names.")
    shards = sorted(set(listed.values()))
    for shard in shards:
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise InputError(f"{index} points outside its folder, to {shard}.")
    if absent := [shard for shard in shards if not (folder / shard).is_file()]:
        raise InputError(f"{index} lists {first_of(absent)}, which is missing. Download it again.")

    headers = {shard: read_header(folder / shard) for shard in shards}
    mend = "The index and the shards do not belong together: download them again."
    for name, shard in listed.items():
        if name not in headers[shard]:
            raise InputError(f"{index} puts {name} in {shard}, which does not hold it. {mend}")
    for shard, header in headers.items():
        for name in header:
            if listed.get(name) != shard:
                raise InputError(f"{shard} holds {name}, which {index} does not list there. {mend}")
    return shards, {name: tensor for header in headers.values() for name, tensor in header.items()}
