"""Detecting lost attention sinks, which make whole sequences collapse.

Most models blow a sequence's first token up to a huge norm in an early layer, and later layers park their spare
attention on it. If rounding keeps that from happening, every token of the sequence suffers. A first token's
state depends on nothing but its id, so hundreds can be tried for the price of one sequence.
"""

import torch
from torch import Tensor

PROBES = 512
_SINK_RATIO = 20.0
"""Of the first tokens' median norm to the other tokens', once the sinks have formed."""
_LOST_RATIO = 4.0


def first_tokens(sequences: Tensor) -> Tensor:
    """First-token samples [n, 1]: the sequences' own first tokens, then others from all over the text."""
    spread = sequences.flatten()[torch.linspace(0, sequences.numel() - 1, min(PROBES, sequences.numel())).long()]
    return torch.cat([sequences[:, 0], spread])[:, None]


def formed(first_states: Tensor, hidden: Tensor) -> bool:
    """Whether sinks have formed, by the reference's states for `first_tokens` and for whole sequences."""
    return bool(first_states.norm(dim=-1).median() > _SINK_RATIO * hidden[:, 1:].norm(dim=-1).median())


def lost_share(reference: Tensor, first_states: Tensor) -> float:
    return float((first_states.norm(dim=-1) * _LOST_RATIO < reference.norm(dim=-1)).float().mean())


def advice(share: float, layer: int) -> str:
    return (
        f"{share:.1%} of first tokens no longer become an attention sink in layer {layer}, so a text that starts with "
        "one of them can collapse. Use --method guided with enough text, or keep the layers up to there out of 4 "
        f"bits: --exclude 'model.layers.[0-{min(layer, 9)}].self_attn', --rest fp8 or --scope experts"
    )
