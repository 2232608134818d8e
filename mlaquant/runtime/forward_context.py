"""What the layers are told of one forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mlaquant.kernels.decode.operands import AttentionMetadata, Chunks
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime.block_manager import local_length
from mlaquant.runtime.graphs import Piecewise
from mlaquant.utils.distributed import Ranks


class SequenceSpan(NamedTuple):
    """One sequence's tokens in a step, and the blocks that they attend to."""

    tokens: slice
    blocks: Tensor


class ForwardContext(NamedTuple):
    """Each tensor has an int32 for every token. Padding has a negative position and slot, and a length of 0."""

    ids: Tensor
    chunks: Chunks
    slots: Tensor
    """Where the token goes in the KV cache; negative too if another rank keeps it."""
    metadata: AttentionMetadata
    cos_sin: Tensor
    kernels: ReferenceKernels
    ranks: Ranks
    """Those that share the KV cache."""
    window_cos_sin: Tensor | None = None
    expanded_spans: Sequence[SequenceSpan] = ()
    """Given if MLA should expand its cache to keys and values, which pays for long chunks."""
    topk_metadata: AttentionMetadata | None = None
    """What the last indexer chose, for the layers that have none."""

    @property
    def positions(self) -> Tensor:
        return self.chunks.positions

    def with_sliding_window(self, size: int) -> "ForwardContext":
        """The context of the layers that attend to the last `size` tokens, a token's own included."""
        assert self.window_cos_sin is not None
        starts = local_length((self.positions + 1 - size).clamp_min(0), self.ranks)
        return self._replace(metadata=self.metadata._replace(window_starts=starts), cos_sin=self.window_cos_sin)

    def all_gather(self, local: Tensor) -> Piecewise[Tensor]:
        """Stack every rank's tensor along a new first axis."""
        results = local.new_empty(self.ranks.size, *local.shape)
        yield lambda: self.ranks.all_gather_tensor(results, local)
        return results
