"""Whether an engine's loader took a checkpoint whole, where the engine cannot run it here.

The engines rename and fuse each family's tensors in their own ways, so this goes by content: every stored tensor must
turn up in some parameter, and no parameter may keep the bits that `parameters.poison` gave it.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from engines.parameters import TOWER

from mlaquant.checkpoint.split_reader import open_model
from tests.helpers.toys import tensors_of

# The engines have defaults for the first ones. V4 keeps input scales that Marlin does not read. SGLang reorders `ape`.
UNREAD = re.compile(r"\.([qkv]_scale|prob_scale|[qkv]_zero_point|w(13|2)_input_\w*scale|ape)$|g_idx|weight_shape")
COMPUTED = re.compile(r"A_log$|self_attn\.\d\.\w+_a_layernorm|indexer\.k_norm|^lerope")
"""Loaders store a function of these: Nemotron's decay, LongCat's and Hunyuan's norms, and Mistral's RoPE."""
BORROWED = re.compile(r"embed_tokens|head\.(weight|input_scale)")
"""What a draft takes from the model."""


def differences(folder: Path, parameters: dict[str, torch.Tensor], draft: bool = False) -> Iterator[str]:
    """The toys' vision towers are no whole ones, so of a tower only this is asked: that it is built unquantized."""

    stored = tensors_of(folder)
    weights_only = not any(name.endswith(".input_scale") for name in stored)

    def counts(name: str) -> bool:
        if weights_only and name.endswith(".input_scale"):  # a placeholder, which the loaders discard
            return False
        return not (TOWER.search(name) or UNREAD.search(name) or (draft and BORROWED.search(name)))

    yield from (f"{name} is built quantized" for name in parameters if TOWER.search(name) and "weight_" in name)
    yield from (f"{name} was not loaded" for name, x in parameters.items() if counts(name) and _is_poison(x))
    dtypes = {x.dtype for x in parameters.values()}
    held = {dtype: b"".join(_raw(x) for x in parameters.values() if x.dtype == dtype) for dtype in dtypes}
    of_draft = re.compile(rf"(^|\.)(mtp|layers\.{open_model(folder).architecture.layers})\.")
    for name, tensor in stored.items():
        if counts(name) and not COMPUTED.search(name) and bool(of_draft.search(name)) == draft:
            # Loaders widen some small tensors. Codes must arrive in their own type, or they would be taken for weights.
            wider = [torch.float32, torch.bfloat16, torch.int32] * (tensor.itemsize > 1 or "scale" in name)
            kinds = [
                x for x in (tensor.dtype, *wider) if x in held and x.is_floating_point == tensor.is_floating_point()
            ]
            if not any(_turns_up(tensor.to(kind), held[kind]) for kind in kinds):
                yield f"{name} was dropped"


def dropped_kv_scales(folder: Path, parameters: dict[str, torch.Tensor]) -> Iterator[str]:
    """These go by name, since the bytes of one number would turn up anywhere by chance."""
    for name, stored in tensors_of(folder).items():
        if (end := name.rpartition(".")[2]) in ("k_scale", "v_scale"):
            held = (x for key, x in parameters.items() if key.endswith(f".{end}"))
            if not any((x == stored.to(x.dtype)).all() for x in held):
                yield f"{name} was dropped"


def _is_poison(parameter: torch.Tensor) -> bool:
    return (raw := _raw(parameter)).count(0xFF) == len(raw) > 0


def _turns_up(tensor: torch.Tensor, held: bytes) -> bool:
    """Whole, or row by row, since Llama 4's loaders reorder the rows of its queries and keys."""
    return _raw(tensor) in held or (tensor.dim() > 1 and all(_raw(row) in held for row in tensor))


def _raw(tensor: torch.Tensor) -> bytes:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
