"""Which norm feeds each matrix of a derived family, for the scale search that weighs columns by its weight."""

from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mlaquant.layerwise.trace import trace, weightless
from mlaquant.models import layer_prefix
from mlaquant.models.derived.family import Derived
from mlaquant.utils.errors import InputError


@lru_cache(maxsize=2)
def input_norms(family: Derived) -> dict[str, tuple[str, float]]:
    """For a linear or a layer's experts: the norm whose very output it reads, and what that adds to its weight."""
    outputs, found = dict[int, tuple[Tensor, tuple[str, float]]](), dict[str, tuple[str, float]]()

    def note_output(norm: tuple[str, float], _: nn.Module, __: Any, output: Tensor) -> None:
        outputs[id(_base(output))] = _base(output), norm

    def note_input(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args and id(_base(args[0])) in outputs:
            found[name] = outputs[id(_base(args[0]))][1]

    with ExitStack() as hooks, suppress(InputError):  # a model that cannot be run can still be searched, unweighted
        for index, layer in enumerate(weightless(family).layers):
            for local, module in layer.named_modules():
                name = layer_prefix(index) + local
                if local in family.linears or local == family.experts:
                    hooks.enter_context(module.register_forward_pre_hook(partial(note_input, name)))
                elif (offset := _offset(module)) is not None:
                    hooks.enter_context(module.register_forward_hook(partial(note_output, (name, offset))))
        trace.__wrapped__(family, 1)
    return found


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _offset(module: nn.Module) -> float | None:
    """0 or 1, if a module is an RMS norm that then multiplies by its weight plus that."""
    state = module.state_dict() if type(module).__name__.endswith("RMSNorm") else {}
    if list(state) != ["weight"] or state["weight"].dim() != 1:
        return None
    ones = torch.ones(1, len(state["weight"]))
    output = functional_call(module, {"weight": 2 * ones[0]}, ones)
    return next((offset for offset in (0.0, 1.0) if torch.allclose(output, 2 + offset * ones, rtol=0.01)), None)
