"""transformers' model for a config, on the meta device, and the places of its parts. No checkpoint's code is run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from mlaquant.models.names import EMBEDDING, HEAD
from mlaquant.utils.errors import InputError

_CLASS_NAMES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
WEIGHS_INPUTS = "Llama4TextExperts"
"""The one class of experts without the common interface that is run here. Its inputs take the router's weights."""


def is_experts(module: nn.Module) -> bool:
    """Whether a module holds a layer's routed experts, as stacks of matrices."""
    stacks = [x for name, x in module.named_parameters(recurse=False) if name.endswith("_proj") and x.dim() == 3]
    takes_routes = hasattr(module, "_apply_gate") or type(module).__name__ == WEIGHS_INPUTS
    return len(stacks) == 2 and takes_routes


@dataclass(frozen=True)
class MetaModel:
    whole: Any
    """With its towers."""

    @classmethod
    def of(cls, config: Mapping[str, Any], dtype: torch.dtype = torch.float32) -> "MetaModel":
        """From the keys that are `buildable`."""
        if (name := _CLASS_NAMES.get(config["model_type"])) is None:
            raise InputError(f"transformers {transformers.__version__} has no language model of that type")
        built = transformers.AutoConfig.for_model(**transformers.PreTrainedConfig._decode_special_floats(config))
        with torch.device("meta"):
            whole = getattr(transformers, name)._from_config(built, dtype=dtype, attn_implementation="eager")
        for name, parameter in whole.named_parameters():
            if any(re.search(pattern, name) for pattern in whole._keep_in_fp32_modules_strict or ()):
                parameter.data = parameter.data.float()
        return cls(whole)

    @cached_property
    def decoder_name(self) -> str:
        """Of the innermost model that has the text's config, and a list of layers."""
        text, modules = type(self.whole.config.get_text_config()), self.whole.named_modules()
        found = [name for name, x in modules if type(getattr(x, "config", None)) is text and hasattr(x, "layers")]
        if len(found) != 1:
            raise InputError("its decoder has no list of 'layers'")
        return str(found[0])

    @property
    def decoder(self) -> Any:
        return self.whole.get_submodule(self.decoder_name)

    @cached_property
    def owner_name(self) -> str:
        """Of the model around the decoder that has the head."""
        name = self.decoder_name
        while name:
            name = name.rpartition(".")[0]
            if isinstance(getattr(self.whole.get_submodule(name), HEAD, None), nn.Linear):
                return name
        raise InputError(f"its decoder has no '{HEAD}'")

    @cached_property
    def embedding_name(self) -> str:
        """Inside the decoder."""
        return str(next(name for name, x in self.decoder.named_modules() if x is self.decoder.get_input_embeddings()))

    def common(self, name: str) -> str | None:
        """The common name of one of the whole model's tensors. None for those of the towers."""
        for start, common in (
            (f"{self.decoder_name}.{self.embedding_name}.", f"{EMBEDDING}."),
            (f"{self.decoder_name}.", "model."),
            (f"{self.owner_name}.{HEAD}.".lstrip("."), f"{HEAD}."),
        ):
            if name.startswith(start):
                return common + name.removeprefix(start)
        return None
