"""In place of sglang-kernel, and a shorter build of the Marlin kernels, which SGLang compiles when it needs them."""

import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import torch

UNPACKED = Path(find_spec("sglang").origin).parents[2]
GEMM = UNPACKED / "sglang/sglang/kernels/jit/csrc/gemm"
TILES = "GROUP_BLOCKS > 0 && (M_BLOCK_SIZE_8 || THREAD_M_BLOCKS == 3)"
TYPES = "W_TYPE.id() == (GROUP_BLOCKS == 1 ? host::kFE2M1f : host::kU4B8).id()"
INSTANCES = {
    "marlin_moe/moe_wna16_marlin.cuh": f"{TILES} && {TYPES} && (GROUP_BLOCKS <= 2 || NUM_THREADS == 256)",
    "marlin/gptq_marlin.cuh": f"{TILES} && THREAD_N_BLOCKS == 4 && {TYPES}",
}
"""The templates that are built: tiles of 8 and 48 tokens, and every thread count for the groups that are timed."""


def define() -> None:
    """sglang-kernel is 370 MB. Marlin needs its numbering of types, which is vLLM's, and a sum."""
    spec = spec_from_file_location("sgl_kernel.scalar_type", UNPACKED / "vllm/vllm/scalar_type.py")
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    import_module("sgl_kernel").moe_sum_reduce = _moe_sum_reduce


def _moe_sum_reduce(*arguments: object) -> None:
    import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels").moe_sum_reduce_triton(*arguments)


def start_building() -> None:
    """All at once. SGLang's own lock makes the first use of each module wait for it."""
    from sgl_kernel.scalar_type import scalar_types
    from sglang.kernels.ops.activation.activation import activation_module
    from sglang.kernels.ops.gemm.gptq_marlin import _jit_gptq_marlin_module
    from sglang.kernels.ops.moe.moe_align import _jit_moe_align_module
    from sglang.kernels.ops.moe.moe_align_single_token import _jit_align_single_token_module
    from sglang.kernels.ops.moe.moe_wna16_marlin import _jit_moe_wna16_marlin_module
    from sglang.kernels.ops.quantization.gptq_marlin_repack import _jit_gptq_marlin_repack_module

    for header, wanted in INSTANCES.items():
        if wanted not in (source := (GEMM / header).read_text()):
            (GEMM / header).write_text(source.replace("kernel = Marlin<", f"if constexpr ({wanted}) kernel = Marlin<"))
    torch.cuda.init()
    start = ThreadPoolExecutor(16).submit
    for kind in (scalar_types.uint4b8, scalar_types.float4_e2m1f):
        for is_down_proj in (False, True):
            start(_jit_moe_wna16_marlin_module, torch.bfloat16, kind.id, False, False, True, is_down_proj, True)
    start(_jit_gptq_marlin_module, torch.bfloat16)
    start(_jit_gptq_marlin_repack_module)
    start(_jit_align_single_token_module, True)
    for single_cta in (False, True):
        start(_jit_moe_align_module, torch.int32, True, single_cta=single_cta)
    start(activation_module, torch.bfloat16, fast_math=True)
