"""A view of what an engine's KV cache would hold: keys and values, or MLA's latent and its rotary key."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

ATTENTION, WITH_SINKS = "mlaquant_sdpa", "mlaquant_sinks"
# Not cuDNN, which spends a second on a plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
Watcher = Callable[[str, Tensor], Tensor]
"""Takes a name, such as `….self_attn.k`, and values, and gives the values to go on with."""


def _cached(module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if not (watch := getattr(module, "cache_watcher", None)):
        return key, value
    if (rotary := getattr(module, "qk_rope_head_dim", None)) == 0:
        return key, value
    if rotary:
        return torch.cat([key[..., :-rotary], watch("k", key[..., -rotary:])], -1), value
    return watch("k", key), watch("v", value)


def _attend_with_sinks(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """By the model's own eager function, without the weights that it also returns."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, query, *_cached(module, key, value), *args, **kwargs)[0], None


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    key, value = _cached(module, key, value)
    if (
        (picked := kwargs.get("indices")) is not None
        and attention_mask is not None
        and attention_mask.dtype == torch.bool
    ):
        # transformers 5.17 leaves an indexer's choice to any attention but its own. Later ones give a float mask.
        allowed = attention_mask.new_zeros(len(picked), 1, *attention_mask.shape[2:])
        attention_mask = attention_mask & allowed.scatter_(-1, picked[:, None].long(), True)
    if key.shape[2] == 1:  # a first token attends to itself; GPU kernels are not made for thousands of such sequences
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2), None
    size = value.shape[-1]
    if attention_mask is None and value.itemsize == 2 and size < key.shape[-1]:
        value = pad(value, (0, key.shape[-1] - size))  # for FlashAttention, whose gradient is three times as fast
    with sdpa_kernel(_BACKENDS):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)[0][..., :size], None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
AttentionInterface.register(WITH_SINKS, _attend_with_sinks)
AttentionMaskInterface.register(WITH_SINKS, eager_mask)


@contextmanager
def watching_cache(attentions: Mapping[str, Any], watch: Watcher) -> Iterator[None]:
    """MLA's cache is one vector with one scale, so both its parts come under `k`."""
    with ExitStack() as stack:
        for name, attention in attentions.items():
            attention.cache_watcher = watcher = partial(lambda name, part, x: watch(f"{name}.{part}", x), name)
            stack.callback(delattr, attention, "cache_watcher")
            if latent := getattr(attention, "kv_a_layernorm", None):
                stack.enter_context(latent.register_forward_hook(partial(lambda f, _, __, x: f("k", x), watcher)))
        yield
