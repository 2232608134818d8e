"""Checkpoints of the GLM-4.7-Flash shape with random weights, for the benchmarks."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Glm4MoeLiteConfig


def make_glm_flash(folder: Path, moe_layers: int = 4, **sizes: int) -> None:
    """One dense layer and `moe_layers` more, with a vocabulary of 4096. transformers' defaults are the release's."""
    torch.manual_seed(0)
    config = Glm4MoeLiteConfig(num_hidden_layers=1 + moe_layers, vocab_size=4096, **sizes)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1500MB")
