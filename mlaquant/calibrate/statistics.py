"""What calibration should solve in a layer, and the statistics that it gathers there."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mlaquant.formats.packing import Quantized
from mlaquant.formats.scheme import Scheme
from mlaquant.formats.tensors import TensorRef
from mlaquant.utils.distributed import Ranks

Group = Mapping[str, TensorRef]
"""The modules of a fused group, in the order of their rows."""


@dataclass
class LayerStatistics:
    schemes: Mapping[str, Scheme]
    """By the same names as `groups`."""
    groups: Mapping[str, Group]
    """The fused groups to solve, each under its first module's name."""
    deliver: Callable[[Sequence[str], Quantized], None]
    """Takes a batch of solved groups."""
    expert_damping: float = 0
    amax: dict[str, Tensor] = field(default_factory=dict)
    """The largest magnitude at each `Architecture.input_place`, and in the KV cache: `….self_attn.k` and `.v`."""
    expert_tokens: list[int] | None = None
    fallbacks: Counter[str] = field(default_factory=Counter)

    def all_reduce(self, ranks: Ranks) -> None:
        """Take in the other ranks' amax and fallbacks."""
        reports = ranks.all_gather(({name: x.cpu() for name, x in self.amax.items()}, self.fallbacks))
        self.amax, self.fallbacks = {}, Counter()
        for amax, fallbacks in reports:
            self.fallbacks += fallbacks
            for name, value in amax.items():
                self.update_amax(name, value)

    def update_amax(self, name: str, values: Tensor) -> None:
        value = torch.linalg.vector_norm(values.detach(), torch.inf)
        self.amax[name] = value.maximum(self.amax[name]) if name in self.amax else value
