"""Running one layer of a derived family on rows that hold all that later layers read.

transformers' decoder runs for every call. Stand-ins for the earlier layers return what the rows hold of their results.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlaquant.layerwise.driver import Driver, Reached, reached
from mlaquant.layerwise.patches import replacing_forward
from mlaquant.layerwise.row_layout import from_digits, to_digits
from mlaquant.layerwise.trace import DIGITS, EMBEDDINGS, FIRST_INPUT, IDS, Key, Trace, call, shared_states, trace
from mlaquant.models.derived.family import Derived


class TracedDriver(Driver):
    def first_rows(self, ids: Tensor) -> Tensor:
        values = {IDS: ids.reshape(-1, 1)}
        with self._model.embedding.register_forward_hook(lambda _, __, x: values.update({EMBEDDINGS: x})):
            try:
                self._model.run([reached] * len(self._model.layers), input_ids=values[IDS])
            except Reached as stop:
                values[FIRST_INPUT] = stop.args[0][0]
        like = values[EMBEDDINGS].new_empty(()).expand(ids.numel(), 1, self._layout_of(ids).width)
        return _rows(self._trace(1), 0, values, like).view(*ids.shape, -1)

    def layer(self, index: int) -> Callable[[Tensor], Tensor]:
        def run(rows: Tensor) -> Tensor:
            values = _values(found := self._trace(rows.shape[1]), index, rows)
            try:
                self._replay(found, index, values, rows)
            except Reached as stop:
                (hidden, *args), kwargs = stop.args
            leaves, _ = call(self._model.layers[index], (hidden if index else values[FIRST_INPUT], *args), kwargs)
            return _rows(found, index + 1, values | {(index, k): x for k, x in enumerate(leaves)}, rows)

        return run

    def final_norm(self, rows: Tensor) -> Tensor:
        found, count = self._trace(1), len(self._model.layers)
        states: Tensor = self._replay(found, count, _values(found, count, rows), rows).last_hidden_state
        return states

    def _trace(self, length: int) -> Trace:
        return trace(cast(Derived, self._architecture.family), length)

    def _replay(self, found: Trace, index: int, values: Mapping[Key, Tensor], rows: Tensor) -> Any:
        """Run the decoder up to a layer. What no layer from there on reads is zeros."""

        def value(key: Key) -> Tensor:
            if key in values:
                return values[key]
            like = found.tensors[key]
            zero = rows.new_zeros((), dtype=rows.dtype if like.is_floating_point() else like.dtype)
            return zero.expand(len(rows) * len(like), *like.shape[1:])

        def stand_in(layer: int, *args: Any, **kwargs: Any) -> Any:
            leaves, spec = found.results[layer]
            returned, added = spec.unflatten(
                [value((layer, k)) if torch.is_tensor(x) else x for k, x in enumerate(leaves)]
            )
            shared_states(args, kwargs).update(added)
            return returned

        layers = [partial(stand_in, layer) if layer < index else reached for layer in range(len(found.results))]
        with replacing_forward(self._model.embedding, lambda _: value(EMBEDDINGS)):
            return self._model.run(layers, input_ids=value(IDS))


def _values(found: Trace, index: int, rows: Tensor) -> dict[Key, Tensor]:
    """Take a layer's input rows apart."""
    values, start = {}, 0
    for key in found.carried(index):
        like, part = found.tensors[key], rows[..., start : (start := start + found.width(key))]
        if not like.is_floating_point():
            part = (from_digits(part, DIGITS) - 1).to(like.dtype)
        values[key] = part.flatten(1)[:, : like.numel()].reshape(len(rows) * len(like), *like.shape[1:]).contiguous()
    return values


def _rows(found: Trace, index: int, values: Mapping[Key, Tensor], like: Tensor) -> Tensor:
    """Make a layer's input rows. Each tensor is spread evenly over its sequence's rows. A position may be -1."""
    parts, (sequences, length, width) = [], like.shape
    for key in found.carried(index):
        part = values[key].reshape(sequences, -1)
        part = pad(part, (0, -part.shape[1] % length)).view(sequences, length, -1)
        parts.append((part if part.is_floating_point() else to_digits(part.long() + 1, DIGITS)).to(like.dtype))
    return torch.cat([*parts, like.new_zeros(sequences, length, width - sum(x.shape[2] for x in parts))], -1)
