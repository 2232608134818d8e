"""Our delta rule in transformers' layers of linear attention.

Without flash-linear-attention, their backward pass takes time by the square of the length, and Kimi's holds 64 x 128
numbers for each token and head, several times over.
"""

import inspect
from importlib.util import find_spec
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from mlaquant.kernels.delta_rule import chunk_delta_rule, l2norm

_REPLACED = frozenset({"torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"})


def use_own_delta_rule(module: nn.Module) -> None:
    """Its `forward` calls a global function. A copy gets other globals, so that no other model is touched."""
    forward = inspect.unwrap(type(module).forward)
    if find_spec("fla") is None and _REPLACED.intersection(forward.__code__.co_names):
        names = forward.__globals__ | dict.fromkeys(_REPLACED, _chunk_gated_delta_rule)
        copy = FunctionType(forward.__code__, names, argdefs=forward.__defaults__, closure=forward.__closure__)
        module.forward = MethodType(copy, module)


def _chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """With flash-linear-attention's arguments, which are [sequences, tokens, heads, ...]."""
    q, k, v, g, beta = (x.float().reshape(*x.shape[:3], -1).transpose(1, 2) for x in (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * q.shape[3] ** -0.5, k))
    state = v.new_zeros(*v.shape[:2], k.shape[3], v.shape[3]) if initial_state is None else initial_state.float()
    outputs, state = chunk_delta_rule(q, k, v, g, beta, state)
    return outputs.transpose(1, 2).to(query.dtype).contiguous(), state if output_final_state else None
