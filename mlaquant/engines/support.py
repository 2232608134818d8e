"""What the engines' kernels demand of each format that packs its codes, as data for the rules."""

from dataclasses import dataclass, replace

from mlaquant.formats.base import Format
from mlaquant.formats.scheme import COMPRESSED_TENSORS, MODELOPT

MARLIN = "Marlin"


@dataclass(frozen=True)
class Support:
    """The defaults demand nothing."""

    marlin_tile: int = 1
    """vLLM picks its Marlin MoE kernel for the format even where this does not divide the hidden size, and fails."""
    vllm_expert_tile: int = 1
    """It must divide the hidden size, and each rank's share of an expert's width."""
    vllm_triton: bool = False
    """Whether vLLM has a Triton MoE kernel for it, which EPLB needs in the compressed-tensors layout."""
    vllm_advice: str = ""
    sglang_experts: str | None = MARLIN
    """SGLang's MoE kernel for it. None if SGLang does not know the format."""
    sglang_linears: bool = True
    """Whether SGLang takes it outside the routed experts."""
    sglang_advice: str = ""
    is_for_hopper: bool = False
    """Whether SGLang takes it on no other GPU, and vLLM only in routed experts."""
    triton_groups: tuple[int, ...] = ()
    """The group sizes of SGLang's Triton MoE kernel, which takes any shape."""
    sglang_linear_tile: int = 1
    """It must divide the inputs that each rank has of a linear."""
    sglang_reads_top_format: bool = False
    """Whether its MoE code goes by the top-level `format` of a compressed-tensors config."""
    absorbs: bool = True
    """Whether SGLang's MLA can absorb kv_b_proj."""
    kt_method: str = ""
    """Empty if KTransformers does not read it."""
    kt_layout: str = COMPRESSED_TENSORS
    kt_static_inputs: bool = False
    """Whether sglang-kt knows the format only with its activations quantized too."""
    kt_group_size: int | None = None
    """The only one that KTransformers computes rightly."""
    kt_scale_dtype: str | None = None
    """What it takes the scales for, whatever their type."""


_INT8 = Support(vllm_triton=True, sglang_linear_tile=64, sglang_reads_top_format=True)
# Humming pads a matrix to its tiles. Groups of 32 or more keep each rank's codes in whole words.
_HUMMING = Support(sglang_experts=None, vllm_advice="2, 3, 5 and 6 bits need its Humming kernels, and an NVIDIA GPU")

SUPPORT: dict[str, Support] = {
    "nvfp4": Support(marlin_tile=64, absorbs=False, kt_method="NVFP4", kt_layout=MODELOPT, kt_static_inputs=True),
    "int4": replace(_INT8, triton_groups=(32, 128), kt_method="RAWINT4", kt_group_size=32, kt_scale_dtype="BF16"),
    "int8": _INT8,
    **dict.fromkeys(("int2", "int3", "int5", "int6"), _HUMMING),
    "w4a8": Support(
        vllm_expert_tile=256,
        vllm_advice="W4A8 is meant for Hopper, the only GPU on which it takes linears in that format",
        sglang_experts="CUTLASS",
        sglang_linears=False,
        sglang_advice="needs Hopper, and rounds the activations of a whole batch with one scale",
        is_for_hopper=True,
        sglang_reads_top_format=True,
    ),
}
"""By the formats' names. No engine is taken to load a written format that is not here, but for FP8."""


def support_for(format: Format) -> Support:
    return SUPPORT.get(format.name, Support())
