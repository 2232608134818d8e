"""Faults to plant in a copy of a checkpoint, for the controls."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mlaquant.checkpoint.files import CONFIG


def swap_nibbles(folder: Path) -> None:
    """Of NVFP4 codes, as a packer with the other order would write them."""
    _edit(folder, lambda _, x: x << 4 | x >> 4 if x.dtype == torch.uint8 else x)


def invert_global_scales(folder: Path) -> None:
    """As if the modelopt layout held them as compressed-tensors does."""
    _edit(folder, lambda name, x: 1 / x if name.endswith(".weight_scale_2") else x)


def ignore_attention(folder: Path) -> None:
    """List each layer's quantized o_proj as unquantized, in both files of the modelopt layout."""
    config, side = (json.loads((folder / name).read_text()) for name in (CONFIG, "hf_quant_config.json"))
    modules = [f"model.layers.{layer}.self_attn.o_proj" for layer in range(config["num_hidden_layers"])]
    config["quantization_config"]["ignore"] += modules
    side["quantization"]["exclude_modules"] += modules
    (folder / CONFIG).write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(json.dumps(side))


def _edit(folder: Path, change: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
    for shard in folder.glob("*.safetensors"):
        save_file({name: change(name, x.clone()) for name, x in load_file(shard).items()}, shard, {"format": "pt"})
