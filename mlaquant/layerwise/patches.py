"""Building transformers' model, and the patches to its modules that bound memory, steer a pass or follow engines."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import rms_norm
from torch.utils._pytree import tree_map, tree_map_only
from transformers import AutoModelForCausalLM

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.layerwise.attention import ATTENTION, WITH_SINKS
from mlaquant.layerwise.config import config_errors

ATTENTION_MODULES = "self_attn", "linear_attn"
BATCH_TOKENS = 2048
STATE_TOKENS = 64
"""A sequence's state in linear attention takes about the memory of so many tokens, however short the sequence is."""
_CHUNK_TOKENS = 16
_HEAD_CHUNK_ROWS = 8192


class Call(nn.Module):
    """A function in the place of a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def build_model(checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Any:
    """Build transformers' model on the meta device, with our attention function and the engines' norms."""
    attention = WITH_SINKS if checkpoint.architecture.family.sinks else ATTENTION
    with torch.device("meta"), config_errors(checkpoint):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    for layer in model.get_decoder().layers:
        for name, module in layer.named_modules():
            if name in ("self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"):
                module.variance_epsilon = config.rms_norm_eps  # as the engines; transformers has 1e-6
            elif is_linear_attention(name, module):
                _use_short_chunks(module)
    return model.eval().requires_grad_(False)


def is_linear_attention(name: str, module: nn.Module) -> bool:
    return name in ATTENTION_MODULES and hasattr(module, "conv1d")


def restore_rope(module: nn.Module, config: Any, device: torch.device) -> None:
    """Rebuild the rotary embeddings. Their buffers are in no checkpoint, and are empty on the meta device."""
    for name, rope in list(module.named_modules()):
        if name.endswith("rotary_emb"):
            module.set_submodule(name, type(rope)(config).to(device))


@contextmanager
def replacing_layers(decoder: Any, functions: Sequence[Callable[..., Any]]) -> Iterator[None]:
    """Have a decoder call these functions in the place of its layers."""
    layers, decoder.layers = decoder.layers, nn.ModuleList(map(Call, functions))
    try:
        yield
    finally:
        decoder.layers = layers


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


def _use_short_chunks(module: nn.Module) -> None:
    """Without flash-linear-attention, transformers pads a sequence to chunks of 64, and Kimi's take 64 x 64 x 128
    numbers for each head. The result is the same for any size.
    """

    def shorten(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"chunk_size": min(_CHUNK_TOKENS, kwargs["hidden_states"].shape[1])}

    if find_spec("fla") is None:
        module.register_forward_pre_hook(shorten, with_kwargs=True)


def project(hidden: Tensor, head: Tensor) -> Tensor:
    """float32 logits from a head that stays in its stored type."""
    return torch.cat([hidden @ chunk.float().T for chunk in head.split(_HEAD_CHUNK_ROWS)], -1)
