"""How an engine rounds the values at one place: a matrix's inputs, or the KV cache."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from mlaquant.formats import fp8, nvfp4


@dataclass(frozen=True)
class Rule:
    format: Literal["nvfp4", "fp8"]
    scale: float | None = None
    """None where FP8 finds its scales as it runs."""
    group: int | None = None
    """The values that share such a scale; None for a whole row."""

    def __call__(self, values: Tensor) -> Tensor:
        if self.scale is None:
            return fp8.rounded_by_groups(values, self.group)
        return (nvfp4.rounded if self.format == "nvfp4" else fp8.rounded)(values, self.scale)
