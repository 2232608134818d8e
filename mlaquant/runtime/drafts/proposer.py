"""Proposers of draft tokens for speculative decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.native_runner import Q_TILE, NativeRunner


@dataclass
class Text:
    """A sequence in progress. All its tokens but the last are in the model's KV cache."""

    index: int
    row: int
    tokens: list[int]
    prompt_length: int
    states: list[Tensor] = field(default_factory=list)
    """For a proposer that `reads_states`: the model's final states since the last proposal."""

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class Proposer(Protocol):
    @property
    def reads_states(self) -> bool: ...

    def reserve(self, rows: int, length: int) -> None: ...

    def propose(self, texts: Sequence[Text], count: int) -> list[list[int]]:
        """Propose up to `count` tokens to follow each text. They affect its speed, and never its answer."""

    def release(self, row: int) -> None: ...


class DraftModelProposer:
    """Proposes the greedy tokens of an MTP layer, or of a second model."""

    def __init__(self, runner: NativeRunner) -> None:
        self._runner, self.reads_states = runner, bool(runner.model.state_size)
        self._verified: dict[int, int] = {}
        """How many of each row's cached entries are of verified tokens."""

    def reserve(self, rows: int, length: int) -> None:
        self._runner.reserve(rows, length, Q_TILE - 1)
        self._verified.clear()

    def propose(self, texts: Sequence[Text], count: int) -> list[list[int]]:
        chunks, shift = [], int(self.reads_states)  # MTP's entry p joins state p and token p + 1
        for text in texts:
            verified, self._verified[text.row] = self._verified.get(text.row, 0), len(text.tokens) - shift
            chunks.append(SequenceChunk(text.row, verified, text.tokens[verified + shift :]))
        given = torch.cat([states for text in texts for states in text.states]) if self.reads_states else None
        found, logits = self._runner.prefill(chunks, given)
        states, columns = torch.cat(found), [logits.argmax(1).tolist()]
        for ahead in range(count - 1):
            chunks = [
                SequenceChunk(x.row, self._verified[x.row] + ahead, [y])
                for x, y in zip(texts, columns[-1], strict=True)
            ]
            states, logits = self._runner.step(chunks, states)
            columns.append(logits.argmax(1).tolist())
        return [list(tokens) for tokens in zip(*columns, strict=True)]

    def release(self, row: int) -> None:
        self._runner.release(row, self._verified.pop(row, 0))
