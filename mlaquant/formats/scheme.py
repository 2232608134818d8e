"""How the matrices of a group of modules are stored."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlaquant.formats.base import Format

MODELOPT = "modelopt"
COMPRESSED_TENSORS = "compressed-tensors"
DEEPSEEK_FP8 = "fp8"
"""The layout of DeepSeek's own releases. Matrices get into it only by being copied."""


@dataclass(frozen=True)
class Scheme:
    """A number format, the count of consecutive inputs that share a scale, and an on-disk layout."""

    format: "Format"
    group_size: int
    """0 where a whole matrix has one scale, or none."""
    layout: str
    static_inputs: bool = False
    """Whether engines round the inputs to the same format, with a scale from calibration."""

    @property
    def name(self) -> str:
        """The value of --format."""
        options = self.format.options
        return options[self.static_inputs] if len(options) > 1 else next(iter(options), self.format.name)

    @property
    def label(self) -> str:
        """All but the layout, in one word, such as `int4-g32`. `registry.labelled_scheme` reads it."""
        return f"{self.name}-g{self.group_size}" if len(self.format.group_sizes) > 1 else self.name

    @property
    def is_quantized(self) -> bool:
        return self.format.bits < 16

    @property
    def packs_codes(self) -> bool:
        return self.format.packs_codes

    @property
    def title(self) -> str:
        return self.format.describe(self.group_size)

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of a recipe that ask for this scheme."""
        return {"format": self.name, "group_size": self.group_size, "layout": self.layout}

    @property
    def flags(self) -> str:
        """The flags that ask for this scheme."""
        flags = f"--format {self.name}"
        if len(self.format.layouts) > 1:
            flags += f" --layout {self.layout}"
        if len(self.format.group_sizes) > 1:
            flags += f" --group-size {self.group_size}"
        return flags
