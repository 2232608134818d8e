"""Faults to plant in a copy of a checkpoint, for the controls."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mlaquant.checkpoint.files import CONFIG, MODELOPT_CONFIG
from tests.helpers.toys import editing_json


def swap_nibbles(folder: Path) -> None:
    """Of 4-bit codes, as a packer with the other order would write them."""

    def swap(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != torch.uint8 and not name.endswith(".weight_packed"):
            return tensor
        pairs = tensor.view(torch.uint8)
        return (pairs << 4 | pairs >> 4).view(tensor.dtype)

    _edit(folder, swap)


def invert_global_scales(folder: Path) -> None:
    """As if the modelopt layout held them as compressed-tensors does."""
    _edit(folder, lambda name, x: 1 / x if name.endswith(".weight_scale_2") else x)


def ignore_dense_mlp(folder: Path) -> None:
    """List the first layer's quantized down_proj as unquantized, in each file that has a list."""
    module = "model.layers.0.mlp.down_proj"
    with editing_json(folder / CONFIG) as config:
        config["quantization_config"]["ignore"].append(module)
    if (folder / MODELOPT_CONFIG).exists():
        with editing_json(folder / MODELOPT_CONFIG) as side:
            side["quantization"]["exclude_modules"].append(module)


def _edit(folder: Path, change: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
    for shard in folder.glob("*.safetensors"):
        save_file({name: change(name, x.clone()) for name, x in load_file(shard).items()}, shard, {"format": "pt"})
