"""PEFT adapters. Reading only the base would give a model that has not been fine-tuned, so they are refused."""

import re
from collections.abc import Iterable
from glob import glob
from pathlib import Path

from mlaquant.utils.errors import InputError

_WEIGHTS = re.compile(r"((?:[^./][^/]*/){0,3})adapter_model[^/]*\.(safetensors|bin)")
ADAPTER_TENSOR = re.compile(r"\.(base_layer|lora_\w+|modules_to_save|original_module|ia3_l|token_adapter)\b")
HOW_TO_MERGE = (
    "Merge it first, with peft: PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(merged). "
    "Then copy the tokenizer to that new folder, and give it."
)


def adapter_files(folder: Path) -> list[str]:
    """As deep as Trainer's `output/checkpoint-500/name/`."""
    patterns = ("*/" * depth + "adapter_model*" for depth in range(4))  # Path.glob fails if a folder goes meanwhile
    return [name for pattern in patterns for name in glob(pattern, root_dir=folder, include_hidden=True)]  # noqa: PTH207


def adapter_among(files: Iterable[str]) -> str | None:
    """An adapter's config without its weights is only left over."""
    return min(filter(_WEIGHTS.fullmatch, files), key=lambda name: (name.count("/"), name), default=None)


def refuse_adapter(source: str, files: Iterable[str]) -> None:
    if found := adapter_among(files):
        raise InputError(
            f"{source} holds a LoRA or other PEFT adapter, {found}, which mlaquant does not apply. {HOW_TO_MERGE} "
            "If the weights have it merged already, or you mean the base alone, move the adapter out of the folder."
        )
