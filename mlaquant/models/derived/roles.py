"""Which matrices of a layer can be quantized, and which of them the engines fuse.

Only the linears of an MLP or of attention under their usual names are taken. Every other is copied.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import nn

from mlaquant.models.linears import GQA, MLA, Linear, Role

_GATE_UP, _W13 = (Linear(Role.DENSE, "outputs", fused=(name,)) for name in ("gate_up_proj", "w13"))
_MLP = {
    **{"gate_proj": _GATE_UP, "up_proj": _GATE_UP, "w1": _W13, "w3": _W13},
    **dict.fromkeys(("gate_up_proj", "input_linear"), Linear(Role.DENSE, "outputs")),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), Linear(Role.DENSE, "inputs")),
}
_ATTENTION = {name.removeprefix("self_attn."): replace(x, norm=None) for name, x in (MLA | GQA).items()}
_ATTENTION |= {"qkv_proj": Linear(Role.ATTENTION, "outputs"), "out_proj": _ATTENTION["o_proj"]}


def attention_names(layer: nn.Module) -> tuple[str, ...]:
    """Those of the modules that have a KV cache."""
    return tuple(name for name, module in layer.named_modules() if hasattr(module, "is_causal"))


def block_linears(
    block: str, names: Iterable[str], is_attention: bool, on_disk: Callable[[str], str]
) -> dict[str, Linear]:
    """Those among the linears `names` of a module. A name on disk counts first, since the engines' follow those."""
    table, names = _ATTENTION if is_attention else _MLP, list(names)
    kinds = {x: table.get(on_disk(f"{block}.{x}").rpartition(".")[2]) or table.get(x) for x in names}
    if not is_attention:
        kinds = {x: table.get(x) for x in names}
        if len(kinds) < 2 or None in kinds.values():
            return {}
    found = {}
    for name, kind in kinds.items():
        if kind and sum(x is not None and x.fused == kind.fused for x in kinds.values()) == 1:
            kind = kind if kind.role is Role.ATTENTION and "kv_b_proj" not in names else replace(kind, fused=())
        if kind:
            found[f"{block}.{name}"] = replace(kind, role=Role.SHARED) if "shared" in block else kind
    return found
