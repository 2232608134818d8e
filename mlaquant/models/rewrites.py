"""What `rename` does to a family's config and tensor names to make it another model type."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlaquant.utils.errors import InputError

ARCHITECTURE = "DeepseekV3ForCausalLM"
"""The class that engines build after any of the rewrites."""


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model around a text model, whose config lies under `text_config`."""

    module: str
    """The start of the text model's tensor names."""
    dropped: tuple[str, ...]
    text_types: tuple[str, ...]

    def text_name(self, tensor: str) -> str | None:
        """What the text model alone calls a tensor; None for one that it does not use."""
        module, _, name = tensor.partition(".")
        if module in self.dropped:
            return None
        if module != self.module:
            known = ", ".join(f"{x}.*" for x in (self.module, *self.dropped))
            raise InputError(f"{tensor} is none of {known}, so it is not known whether the text model needs it.")
        return f"model.{name}" if name.startswith("layers.") else name  # early NVFP4 exports leave out "model."


@dataclass(frozen=True)
class Rewrite:
    model_type: str
    """What the result's config says, which need not be the family asked for."""
    sparse: bool = False
    wrapper: Wrapper | None = None
    removed: tuple[str, ...] = ()
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """What one family's code assumes and the other's reads. It is filled in, and any other value is refused."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The source family's values for absent keys, where the target has others or none."""
    keeps_defaults: bool = False
    """Whether absent keys also get the defaults of transformers' class for the source, where the target's differ."""
    notes: tuple[str, ...] = ()
