"""The interface of a model with its KV cache, which `NativeRunner` and `HFRunner` implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlaquant.kernels.decode.cpu import CpuKernels
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.model_config import Limits
from mlaquant.utils.devices import working_dtype
from mlaquant.utils.distributed import Ranks
from mlaquant.utils.errors import MlaquantError
from mlaquant.utils.progress import log

PREFILL_TOKENS = 2048


class RunnerOutput(NamedTuple):
    """Final hidden states and logits. After a graph's replay, the next step overwrites both."""

    states: Tensor
    logits: Tensor


class ModelRunner(ABC):
    """Runs a model's steps. Every rank must make the same calls, so rank 0 broadcasts its own to the workers."""

    async_scheduling = False
    """Whether it pays to begin a step before the host has read the tokens of the last."""
    prefill_factor = 1
    """A chunk of a prompt has this many times `PREFILL_TOKENS`."""

    def __init__(self, limits: Limits, device: torch.device, ranks: Ranks) -> None:
        self.limits, self._device, self._ranks = limits, device, ranks
        self.kernels = CpuKernels() if device.type == "cpu" else ReferenceKernels(working_dtype(device))
        if device.type != "cpu":
            try:
                from mlaquant.kernels.decode.gpu import TritonKernels
            except ImportError as error:
                self._warn_of_fallback(error)
            else:
                self.kernels = TritonKernels(self.kernels.dtype)

    @abstractmethod
    def reserve(self, rows: int, length: int, rollback: int = 0) -> None:
        """Make room for so many sequences of that length. None may be in progress.

        A chunk may start up to `rollback` tokens before the furthest that its sequence has come.
        """

    @abstractmethod
    def release(self, row: int, length: int) -> list[int]:
        """End a sequence, and return how many of its first `length` tokens each rank had."""

    @abstractmethod
    def step(
        self,
        chunks: Sequence[SequenceChunk],
        states: Tensor | None = None,
        last_only: bool = False,
        ids: Tensor | None = None,
    ) -> RunnerOutput:
        """Run one step. It returns every token's final state, and the logits of all or of each chunk's last.

        An MTP layer needs `states`: the main model's, before each token. With `async_scheduling`, `ids` may
        replace the chunks' tokens, so that the host need not know them yet.
        """

    @abstractmethod
    def step_rows(self, ids: Tensor, position: int) -> Tensor:
        """Add a token to each of the first rows, all at one position, and return the logits. It is for a lone rank.

        The calls after `reserve` go through the positions in order, with no other step between them.
        """

    def prefill(
        self, chunks: Sequence[SequenceChunk], states: Tensor | None = None, keep: bool = False
    ) -> tuple[list[Tensor], Tensor]:
        """Run chunks of any length, in as many steps as they need.

        It returns each chunk's last hidden state, or with `keep` all of them, and its last logits.
        """
        found, logits, done = [list[Tensor]() for _ in chunks], dict[int, Tensor](), 0
        for batch in _split(chunks, self.prefill_factor * PREFILL_TOKENS):
            sizes = [len(chunk.tokens) for chunk in batch.values()]
            given = None if states is None else states[done : done + sum(sizes)]
            output = self.step(list(batch.values()), given, last_only=True)
            done += sum(sizes)
            for index, own, last in zip(batch, output.states.split(sizes), output.logits.clone(), strict=True):
                found[index] = [*found[index], own.clone()] if keep else [own[-1:].clone()]
                logits[index] = last
        return [torch.cat(parts) for parts in found], torch.stack(list(logits.values()))

    def _fall_back(self, error: Exception) -> bool:
        """Switch to the reference kernels if Triton failed, as without a C compiler. Return whether it did."""
        if isinstance(error, MlaquantError | torch.OutOfMemoryError):
            return False
        if type(self.kernels) in (ReferenceKernels, CpuKernels) or self._ranks.size > 1:
            return False
        self._warn_of_fallback(error)
        self.kernels = ReferenceKernels(self.kernels.dtype)
        return True

    def _warn_of_fallback(self, error: Exception) -> None:
        log.warning(
            "The Triton kernels did not run on %s, so PyTorch takes over, far more slowly: %s", self._device, error
        )

    def _broadcast_call(self, *call: object) -> None:
        if self._ranks.rank == 0:
            self._ranks.broadcast(call)


def _split(chunks: Sequence[SequenceChunk], max_tokens: int) -> list[dict[int, SequenceChunk]]:
    """Cut chunks into batches of at most `max_tokens`. Each part is kept under the index of its chunk."""
    batches: list[dict[int, SequenceChunk]] = [{}]
    room = max_tokens
    for index, (row, start, tokens) in enumerate(chunks):
        done = 0
        while done < len(tokens):
            if not room:
                batches.append({})
                room = max_tokens
            part = tokens[done : done + room]
            batches[-1][index] = SequenceChunk(row, start + done, part)
            done, room = done + len(part), room - len(part)
    return batches
