"""What `plan` answers. Sizes are in bytes."""

from dataclasses import dataclass
from typing import Any

from mlaquant.engines import Verdict
from mlaquant.quantization.cost.needs import Needs, Streaming
from mlaquant.quantization.fit import Fit


@dataclass(frozen=True)
class Part:
    """The tensors of one kind that share a fate."""

    what: str
    source_format: str
    output_format: str
    why: str | None
    """Why it is not quantized."""
    parameters: int
    output_bytes: int


@dataclass(frozen=True)
class GpuFit:
    """The fewest GPUs of one kind that serve the result."""

    card: str
    memory_gib: int
    count: int
    tp: int
    ep: int
    engines: list[str]
    weight_bytes_per_card: int


@dataclass(frozen=True, kw_only=True)
class PlanResult:
    source: str
    family: str
    from_headers: bool
    """Whether the tensors are those of the source's files, and not worked out from its config."""
    recipe: dict[str, Any]
    method_reason: str
    """Why the job has this method and amount of text. It is empty where the settings say it all."""
    parameters: int
    """Without MTP layers, and with vision towers."""
    active_parameters: int
    """The language model's that a token passes through, the embeddings and the head included."""
    mtp_parameters: int
    vision_parameters: int
    source_bytes: int
    output_bytes: int
    bits_per_weight: float
    quantized_matrices: int
    carried_matrices: int
    """Of the quantized matrices, those that keep the source's 4-bit codes."""
    quantized: list[Part]
    not_quantized: list[Part]
    samples: int | None
    seq_len: int | None
    needs: Needs
    """On the device that was asked for."""
    needs_on_gpu: Needs | None
    """The same on a GPU, if that device is the CPU."""
    streaming: Streaming | None
    cards: list[GpuFit]
    fits: bool | None
    """Whether any choice meets --fit and --max-size. All else is for the best that does, or for the nearest."""
    choices: list[Fit]
    """Best first."""
    pruned: Fit | None
    """Where nothing fits in 4 bits, what does with the least --prune. It is only offered."""
    shortfall: str | None
    """If nothing fits: by how much, and what would."""
    command: str | None
    """The `quantize` command for the best choice."""
    engines: dict[str, Verdict]
    warnings: list[str]
