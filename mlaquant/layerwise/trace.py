"""What the layers of a derived family hand to later ones, found by running its model once without weights.

Beside the hidden state that may be token ids, the positions that an indexer picked, shared keys and values, a router's
state or earlier hidden states. Each tensor that a layer gives is followed to the last layer that reads it.
"""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only

from mlaquant.layerwise.patches import is_linear_attention
from mlaquant.layerwise.text_model import TextModel
from mlaquant.models.derived.family import Derived
from mlaquant.utils.errors import InputError

Key = tuple[int, int]
"""The layer that gives a tensor, and its place among that layer's results. The first is the hidden state."""
IDS, EMBEDDINGS, FIRST_INPUT = (-3, 0), (-2, 0), (-1, 0)
DIGITS = 3


@dataclass(frozen=True)
class Trace:
    """For one sequence of `length` tokens."""

    length: int
    results: list[tuple[list[Any], TreeSpec]]
    """Of each layer's `call`, flattened, with tensors on the meta device."""
    tensors: dict[Key, Tensor]
    last_read: dict[Key, int]
    """The head counts as a layer after the last."""

    def carried(self, index: int) -> list[Key]:
        """What the rows hold before a layer, in order. Positions come last, since their count follows the length."""
        hidden = (index - 1, 0)
        keys = [key for key, last in sorted(self.last_read.items()) if key[0] < index <= last and key != hidden]
        return [hidden, *sorted(keys, key=lambda key: key != IDS and not self.tensors[key].is_floating_point())]

    def width(self, key: Key) -> int:
        tensor = self.tensors[key]
        return -(-tensor.numel() // self.length) * (1 if tensor.is_floating_point() else DIGITS)

    @property
    def row_width(self) -> int:
        return max(sum(map(self.width, self.carried(index))) for index in range(len(self.results) + 1))


def shared_states(args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
    """The dictionary in which a layer leaves its keys and values for later ones, if the model has one."""
    return next((x for x in (*args, *kwargs.values()) if isinstance(x, UserDict)), {})


def call(layer: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], TreeSpec]:
    """Run a layer. Its results are what it returns, and what it adds to the shared states."""
    before = dict(shared := shared_states(args, kwargs))
    returned = layer(*args, **kwargs)
    return tree_flatten((returned, {key: x for key, x in shared.items() if before.get(key) is not x}))


class _Following(TorchFunctionMode):
    """Knows which given tensors each tensor of the decoder's own was made from, and which of them a layer reads."""

    def __init__(self) -> None:
        super().__init__()
        self.trace_of: dict[int, tuple[Tensor, set[Key]]] = {}
        self.tensors, self.last_read = dict[Key, Tensor](), dict[Key, int]()
        self.layer: int | None = None

    def give(self, key: Key, like: Tensor) -> Tensor:
        """Zeros for the decoder to go on with."""
        self.tensors[key] = torch.empty(like.shape, dtype=like.dtype, device="meta")
        given = torch.zeros((), dtype=like.dtype).expand(like.shape)
        self.trace_of[id(given)] = given, {key}
        return given

    def sources(self, values: Any) -> set[Key]:
        return set[Key]().union(*(self.trace_of[id(x)][1] for x in tree_leaves(values) if id(x) in self.trace_of))

    def read(self, values: Any, layer: int) -> None:
        self.last_read |= dict.fromkeys(self.sources(values), layer)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if made and not function.__name__.startswith("new_") and not function.__name__.endswith("_like"):
            if self.layer is not None:
                self.read((args, kwargs), self.layer)
            elif sources := self.sources((args, kwargs)):
                self.trace_of |= {id(x): (x, sources) for x in made}
        return result


@lru_cache(maxsize=8)
def trace(family: Derived, length: int) -> Trace:
    """The decoder's own code runs on zeros, since it may branch on its masks, and its layers on the meta device."""
    model, following, results = weightless(family), _Following(), list[tuple[list[Any], TreeSpec]]()

    def run_layer(index: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if index != len(results):
            raise InputError(f"{family.title} cannot be run a layer at a time: it runs layer {index} more than once.")
        shared, args = (
            shared_states(args, kwargs),
            (following.give(FIRST_INPUT, hidden) if not index else hidden, *args),
        )
        args, kwargs, kept = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs, dict(shared)))
        shared.update(kept)
        following.layer = index
        leaves, spec = call(model.layers[index], args, kwargs)
        following.read(leaves, index)
        following.layer = None
        results.append((leaves, spec))
        given = [following.give((index, k), x) if isinstance(x, Tensor) else x for k, x in enumerate(leaves)]
        returned, added = spec.unflatten(given)
        shared.update(added)
        return returned

    embeddings = torch.empty(1, length, model.embedding.embedding_dim, device="meta")
    model.embedding.forward = lambda _: following.give(EMBEDDINGS, embeddings)
    try:
        with torch.no_grad(), following:
            ids = following.give(IDS, torch.zeros(1, length, dtype=torch.int64))
            output = model.run([partial(run_layer, index) for index in range(len(model.layers))], input_ids=ids)
    except (RuntimeError, NotImplementedError, ValueError, TypeError) as error:
        cause = f"transformers' layer {len(results)} fails without its weights: {error}"
        raise InputError(f"{family.title} cannot be run a layer at a time: {cause}") from error
    following.read(output.last_hidden_state, len(results))
    found = Trace(length, results, following.tensors, following.last_read)
    if len(results) < len(model.layers) or len({found.width((i, 0)) for i in range(-1, len(results))}) > 1:
        raise InputError(f"{family.title} cannot be run a layer at a time: it skips layers, or their widths differ.")
    return found


@lru_cache(maxsize=2)
def weightless(family: Derived) -> TextModel:
    """Experts, linear attention and further embeddings give only their shapes. The rest of the decoder holds zeros."""
    model = TextModel.derived(family, torch.float32)
    for layer in model.layers:
        for name, module in layer.named_modules():
            if name == family.experts or is_linear_attention(module):
                module.forward = lambda hidden_states, *_, **__: hidden_states.clone()
    for module in model.decoder.modules():
        if isinstance(module, nn.Embedding):
            module.forward = partial(  # type: ignore[method-assign]
                lambda size, ids: ids[..., None].float().expand(*ids.shape, size), module.embedding_dim
            )
        for tensors in (module._parameters, module._buffers):
            tensors.update(
                {name: torch.zeros((), dtype=x.dtype).expand(x.shape) for name, x in tensors.items() if x is not None}
            )
    return model
