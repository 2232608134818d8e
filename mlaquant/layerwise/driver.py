"""Running one layer of a built-in family on rows, with the arguments that transformers' decoder would hand it."""

from collections.abc import Callable
from inspect import signature
from typing import Any, NoReturn

import torch
from torch import Tensor

from mlaquant.layerwise.row_layout import RowLayout
from mlaquant.layerwise.text_model import TextModel
from mlaquant.models import Architecture


class Reached(Exception):
    """Ends a pass of the decoder, with what was sought."""


def reached(*args: Any, **kwargs: Any) -> NoReturn:
    raise Reached(args, kwargs)


class Driver:
    """With `length`, all rows have the width for sequences that long; without, that for their own."""

    def __init__(self, model: TextModel, architecture: Architecture, length: int | None) -> None:
        self._model, self._architecture, self._length = model, architecture, length
        self.row_layout = RowLayout.of(architecture, length or 1)

    def first_rows(self, ids: Tensor) -> Tensor:
        """Layer 0's input for token ids [sequences, length]."""
        values = self._arguments(0, input_ids=ids)[0][0].flatten(2)
        return self._layout_of(ids).rows(values, ids[..., None] if self._architecture.family.routes_by_token else None)

    def layer(self, index: int) -> Callable[[Tensor], Tensor]:
        """The function from a layer's input rows [sequences, length, width] to the next one's."""
        arguments: dict[torch.Size, tuple[Any, Any]] = {}

        def run(rows: Tensor) -> Tensor:
            layout = self._layout_of(rows)
            if rows.shape not in arguments:
                arguments[rows.shape] = self._arguments(index, inputs_embeds=rows.detach()[..., : layout.hidden])
            (_, *args), kwargs = arguments[rows.shape]
            indices = layout.indices(rows) if layout.index_count else None
            if indices is not None and "input_ids" in kwargs:
                kwargs = kwargs | {"input_ids": indices[..., 0]}
            elif self._architecture.shared_indices:
                kwargs = kwargs | {"prev_topk_indices": _topk_indices(rows, indices)}
            result = self._model.layers[index](self._hidden(rows), *args, **kwargs)
            values, indices = result if isinstance(result, tuple) else (result, indices)
            return layout.rows(values.flatten(2), indices)

        return run

    def final_norm(self, rows: Tensor) -> Tensor:
        """The head's input for rows [tokens, 1, width]. As sequences of one token, they need no large masks."""
        result, embeddings = self._as_result(self._hidden(rows)), rows.detach()[..., : self.row_layout.hidden]
        states: Tensor = self._model.run([lambda *_, **__: result], inputs_embeds=embeddings).last_hidden_state
        return states

    def _layout_of(self, rows: Tensor) -> RowLayout:
        """How to read rows, or to make those of token ids: both have the sequences' length second."""
        return self.row_layout if self._length else RowLayout.of(self._architecture, rows.shape[1])

    def _hidden(self, rows: Tensor) -> Tensor:
        """In the shape that transformers' layers pass on."""
        values = self.row_layout.values(rows).contiguous()
        return values.unflatten(-1, (self.row_layout.streams, -1)) if self._architecture.family.streams_key else values

    def _arguments(self, index: int, **inputs: Tensor) -> tuple[Any, Any]:
        """What transformers hands a layer, so that masks, positions and multipliers are its own."""
        try:
            self._model.run([lambda hidden, *_, **__: self._as_result(hidden)] * index + [reached], **inputs)
        except Reached as stop:
            return stop.args[0], stop.args[1]
        raise AssertionError(f"the model did not call layer {index}")

    def _as_result(self, hidden: Tensor) -> Tensor | tuple[Tensor, None]:
        """As a layer would return it: those that can share their picked positions return them too."""
        return (hidden, None) if "prev_topk_indices" in signature(self._model.layers[0].forward).parameters else hidden


def _topk_indices(rows: Tensor, indices: Tensor | None) -> Tensor:
    """The positions that the last indexer picked. Where the rows hold none, each token has all up to its own."""
    sequences, length, _ = rows.shape
    if indices is not None:
        return indices[..., :length].int()
    positions = torch.arange(length, dtype=torch.int32, device=rows.device)
    return torch.minimum(positions, positions[:, None]).expand(sequences, -1, -1)
