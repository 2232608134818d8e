"""The patches to transformers' modules that bound memory, steer a pass or follow engines."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import rms_norm
from torch.utils._pytree import tree_map, tree_map_only

from mlaquant.layerwise.delta_rule import use_own_delta_rule
from mlaquant.models import Family
from mlaquant.models.derived.meta_model import WEIGHS_INPUTS

ATTENTION_MODULES = "self_attn", "linear_attn"
BATCH_TOKENS = 2048
STATE_TOKENS = 64
"""A sequence's state in linear attention takes about the memory of so many tokens, however short the sequence is."""
_HEAD_CHUNK_ROWS = 8192


class Call(nn.Module):
    """A function in the place of a module, whose attributes it may keep."""

    def __init__(self, function: Callable[..., Any], replaced: nn.Module | None = None) -> None:
        super().__init__()
        self.__dict__.update(_function=function, _replaced=replaced)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_replaced"), name)


@contextmanager
def replacing_forward(module: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    own, module.forward = module.forward, function
    try:
        yield
    finally:
        module.forward = own


def patch_layer(layer: nn.Module, family: Family, config: Any) -> None:
    """Give a layer the linears that the disk has, the engines' norms, and experts that take the router's choices."""
    for name, module in dict[str, Any](layer.named_modules()).items():
        pieces = [piece.removesuffix(".weight") for piece in family.joined.get(f"{name}.weight", ())]
        if name in ("self_attn.q_a_layernorm", "self_attn.kv_a_layernorm") and not family.derived:
            module.variance_epsilon = config.rms_norm_eps  # as the engines; transformers has 1e-6
        elif name in ATTENTION_MODULES and is_linear_attention(module):
            use_own_delta_rule(module)
        elif type(getattr(module, "experts", None)).__name__ == WEIGHS_INPUTS:
            module.forward = partial(_route, module)
        elif pieces and pieces[0] in family.linears:
            _split_linear(layer, name, pieces)


def is_linear_attention(module: nn.Module) -> bool:
    """Or a state-space model: a convolution, and a state that decays."""
    return hasattr(module, "conv1d") and any(name.endswith("A_log") for name in module.state_dict())


def _route(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's MoE block, which would run every expert on every token."""
    scores, logits = block.router(hidden := hidden.flatten(0, -2))
    routes = logits.topk(block.top_k).indices
    return block.experts(hidden, routes, scores.gather(1, routes)) + block.shared_expert(hidden), logits


def _split_linear(layer: Any, name: str, pieces: list[str]) -> None:
    whole = layer.get_submodule(name)
    sizes = whole.in_features, whole.out_features // len(pieces), whole.bias is not None
    for piece in pieces:
        layer.set_submodule(piece, nn.Linear(*sizes, "meta", whole.weight.dtype).requires_grad_(False))
    layer.set_submodule(name, Call(lambda x: torch.cat([layer.get_submodule(piece)(x) for piece in pieces], -1)))


def run_in_batches(module: nn.Module, least: int = 1) -> None:
    """Make a module take its sequences a few at a time.

    A layer is called once on all sequences, so that each expert is read once. Attention and dense MLPs have
    activations many times as wide as the hidden state, so they must not see all sequences at once. A sequence
    counts for at least `least` tokens.
    """
    whole = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        sequences, *length, _ = (args[0] if args else kwargs["hidden_states"]).shape
        step = max(1, BATCH_TOKENS // max(least, math.prod(length)))

        def batch(start: int) -> Any:
            def cut(tensor: Tensor) -> Tensor:
                return tensor[start : start + step] if tensor.dim() > 1 and len(tensor) == sequences else tensor

            some_args, some_kwargs = tree_map_only(Tensor, cut, (args, kwargs))
            return whole(*some_args, **some_kwargs)

        results = [batch(start) for start in range(0, sequences, step)]
        return tree_map(lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0], *results)

    module.forward = forward


def fuse_rms_norm(module: Any) -> None:
    """Give a norm torch's one kernel in the place of transformers' seven, if it computes the same."""
    if not type(module).__name__.endswith("RMSNorm") or not hasattr(module, "variance_epsilon"):
        return
    if list(module.state_dict()) != ["weight"]:
        return
    shape, plain = module.weight.shape, module.forward
    probe = torch.linspace(-1, 2, shape.numel(), device="cpu").view(shape)
    result = functional_call(module, {"weight": probe + 3}, probe)
    if not torch.allclose(result, rms_norm(probe, shape, probe + 3, module.variance_epsilon), atol=1e-5):
        return

    def forward(hidden: Tensor) -> Any:
        if hidden.dtype != module.weight.dtype:
            return plain(hidden)
        return rms_norm(hidden, shape, module.weight, module.variance_epsilon)

    module.forward = forward


def project(hidden: Tensor, head: Tensor) -> Tensor:
    """float32 logits from a head that stays in its stored type."""
    return torch.cat([hidden @ chunk.float().T for chunk in head.split(_HEAD_CHUNK_ROWS)], -1)
