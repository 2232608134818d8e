"""What the engines' kernels demand of each 4-bit format, as data for the rules."""

from dataclasses import dataclass

from mlaquant.formats.base import Format
from mlaquant.formats.int4 import INT4
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.scheme import COMPRESSED_TENSORS, MODELOPT


@dataclass(frozen=True)
class Support:
    """The defaults demand nothing."""

    marlin_tile: int = 1
    """vLLM picks its Marlin MoE kernel for the format even where this does not divide the hidden size, and fails."""
    triton_groups: tuple[int, ...] = ()
    """The group sizes of SGLang's Triton MoE kernel, which takes any shape. vLLM has one too, and EPLB needs it."""
    sglang_linear_tile: int = 1
    """It must divide the inputs that each rank has of a linear."""
    sglang_reads_top_format: bool = False
    """Whether its MoE code goes by the top-level `format` of a compressed-tensors config."""
    absorbs: bool = True
    """Whether SGLang's MLA can absorb kv_b_proj."""
    kt_method: str = ""
    kt_layout: str = COMPRESSED_TENSORS
    kt_static_inputs: bool = False
    """Whether sglang-kt knows the format only with its activations quantized too."""
    kt_group_size: int | None = None
    """The only one that KTransformers computes rightly."""
    kt_scale_dtype: str | None = None
    """What it takes the scales for, whatever their type."""


SUPPORT: dict[Format, Support] = {
    NVFP4: Support(marlin_tile=64, absorbs=False, kt_method="NVFP4", kt_layout=MODELOPT, kt_static_inputs=True),
    INT4: Support(
        triton_groups=(32, 128),
        sglang_linear_tile=64,
        sglang_reads_top_format=True,
        kt_method="RAWINT4",
        kt_group_size=32,
        kt_scale_dtype="BF16",
    ),
}
"""No engine is taken to load a written format that is not here."""


def support_for(format: Format) -> Support:
    return SUPPORT.get(format, Support())
