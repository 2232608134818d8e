"""Faults to plant in a copy of a checkpoint, for the controls."""

import json
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file

from mlaquant.checkpoint.files import INDEX


def remove(folder: Path, prefix: str) -> None:
    _rename(folder, lambda name: None if name.startswith(prefix) else name)


def exchange(folder: Path, one: str, other: str) -> None:
    _rename(folder, lambda name: name.replace(one, other) if one in name else name.replace(other, one))


def _rename(folder: Path, new_name: Callable[[str], str | None]) -> None:
    index, listed = json.loads((folder / INDEX).read_text()), {}
    for shard in set(index["weight_map"].values()):
        tensors = {new: x.clone() for name, x in load_file(folder / shard).items() if (new := new_name(name))}
        save_file(tensors, folder / shard, {"format": "pt"})
        listed |= dict.fromkeys(tensors, shard)
    (folder / INDEX).write_text(json.dumps(index | {"weight_map": listed}))
