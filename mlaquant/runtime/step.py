"""What the layers are told of one step, and how they hand work to the host."""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from torch import Tensor

from mlaquant.kernels.decode.operands import Reach
from mlaquant.kernels.decode.twin import Kernels
from mlaquant.ranks import Ranks

_Result = TypeVar("_Result")
HostCall = Callable[[], None]
Pausing = Generator[HostCall, None, _Result]
"""A computation that yields wherever the host must act, as for experts on the CPU or an exchange between ranks.

The call reads and fills tensors that exist already, so the GPU's work between two calls can be one graph.
"""


class Step(NamedTuple):
    """Each tensor has an int32 for every token. Padding has a negative position and slot, and a length of 0."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    """Where the token's entry goes; negative too if another rank keeps it."""
    reach: Reach
    angles: Tensor
    kernels: Kernels
    ranks: Ranks
    """Those that share the cache."""

    def gather(self, own: Tensor) -> Pausing[Tensor]:
        """[ranks, …]"""
        results = own.new_empty(self.ranks.size, *own.shape)
        yield lambda: self.ranks.gather(results, own)
        return results
