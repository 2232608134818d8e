"""What SGLang 1.0.1 needs to serve on a CPU without its compiled kernels. on_sglang.py lists the patches."""

import sys
from collections.abc import Callable
from copy import copy
from functools import partial, partialmethod
from types import MethodType, SimpleNamespace
from unittest import mock

import sgl_kernel
import torch
from engines.sglang_cpu import attention, loading, products
from engines.sglang_cpu.launch import everywhere
from sglang.srt import runtime_context
from sglang.srt.environ import envs
from sglang.srt.hardware_backend.gpu.quantization import gptq_kernels
from sglang.srt.layers.moe import cutlass_w4a8_moe, fused_moe_native
from sglang.srt.layers.moe.fused_moe_triton import fused_marlin_moe
from sglang.srt.layers.moe.moe_runner import flashinfer_cutlass
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.quantization import marlin_utils, marlin_utils_fp4, modelopt_quant
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_nvfp4_moe,
    compressed_tensors_w8a8_fp8,
    compressed_tensors_wNa16,
)
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.models import deepseek_v2, deepseek_v4, glm4_moe, glm4_moe_lite, mimo_v2
from sglang.srt.models.deepseek_common import deepseek_weight_loader
from sglang.srt.platforms import current_platform


def replace_kernels() -> None:
    for module in (marlin_utils, marlin_utils_fp4, compressed_tensors_wNa16, gptq_kernels):
        module.gptq_marlin_repack, module.gptq_marlin_gemm = products.gptq_marlin_repack, products.gptq_marlin_gemm
    for bits, stand_in in compressed_tensors_wNa16.WNA16_SUPPORTED_TYPES_MAP.items():
        stand_in.size_bits = bits
    everywhere("marlin_make_workspace", lambda *_, **__: torch.zeros(1, dtype=torch.int))
    everywhere("apply_fp4_marlin_linear", marlin_utils_fp4.apply_fp4_marlin_linear.__wrapped__)
    fused_marlin_moe.fused_marlin_moe = products.fused_marlin_moe
    fused_moe.fused_experts, cutlass_w4a8_moe.cutlass_w4a8_moe = products.fused_experts, products.cutlass_w4a8_moe
    flashinfer_cutlass._run_flashinfer_cutlass = products.run_flashinfer_cutlass
    everywhere("triton_w8a8_block_fp8_linear", products.block_fp8_linear)
    for function in (products.fp4_quantize, products.fp4_gemm, products.apply_fp8_linear):
        everywhere(function.__name__, function)
    MHATokenToKVPool._init_kv_copy_and_warmup = lambda _: None  # a chain of drafted tokens never moves in the cache
    for name, function in vars(attention).items():
        if name.endswith("_cpu"):
            setattr(torch.ops.sgl_kernel, name, function)
            setattr(sgl_kernel, name, function)
            everywhere(name, function)
            everywhere(f"sgl_{name}", function)


def pretend_gpu() -> None:
    """Only the code that chooses a layer's scheme and kernel, and the cache's type, is told so."""
    torch.cuda.synchronize, torch.Tensor.cuda = lambda *_: None, lambda tensor: tensor
    torch.cuda.Stream = torch.cuda.Event = type("Idle", (), {"__init__": lambda *_, **__: None})
    deepseek_v4.DeepseekV4ForCausalLM._prewarm_mhc_kernels = lambda _: None
    compressed_tensors._is_cpu = compressed_tensors_w8a8_fp8._is_cpu = False
    deepseek_weight_loader._is_cuda = True  # elsewhere it rounds a block FP8 kv_b_proj again
    kv_cache_configurator.current_platform = copy(current_platform)
    kv_cache_configurator.current_platform.is_cpu = lambda: False
    modelopt_quant.is_cuda = modelopt_quant._worker_is_blackwell = lambda *_: True
    modelopt_quant._worker_device_capability = marlin_utils.get_device_capability = torch.cuda.get_device_capability
    for module in (modelopt_quant, compressed_tensors_w4a4_nvfp4_moe):
        module.get_platform = lambda: SimpleNamespace(is_blackwell=True, is_sm100=False)


def mix_experts_as_on_a_gpu() -> None:
    """There the kernel applies `routed_scaling_factor`, and shared experts are folded into 256 routed ones."""
    for block in (deepseek_v2.DeepseekV2MoE, glm4_moe.Glm4MoeSparseMoeBlock, glm4_moe_lite.Glm4MoeLiteSparseMoeBlock):
        block.__init__ = partialmethod(_build_unscaled, block.__init__)
    native = partial(_on_own_experts, fused_moe_native.moe_forward_native)
    fused_moe_native.moe_forward_native = lambda *x: native(*x) * (x[-1].routed_scaling_factor or 1)
    for model in (deepseek_v2.DeepseekV2ForCausalLM, glm4_moe.Glm4MoeForCausalLM, glm4_moe_lite.Glm4MoeLiteForCausalLM):
        model.shared_experts_fusion_disable_reason = classmethod(_on_a_gpu(model.shared_experts_fusion_disable_reason))


def _on_own_experts(native: Callable, layer, x, routes, config):
    """Its PyTorch code for BF16 takes neither -1, which stands for another rank's expert, nor an id twice in a row."""
    weights, ids, logits = routes
    if ids.min() >= 0:
        return native(layer, x, routes, config)
    apart = (weights * (ids >= 0)).view(-1, 1), ids.clamp_min(0).view(-1, 1), logits
    return native(layer, x.repeat_interleave(ids.shape[1], 0), apart, config).unflatten(0, ids.shape).sum(1)


def _build_unscaled(block, build: Callable, *arguments, **options) -> None:
    build(block, *arguments, **options)
    block.routed_scaling_factor = 1


def _on_a_gpu(decide: MethodType) -> Callable:
    def reason(model: type, config, quantization) -> str | None:
        with (
            mock.patch.object(sys.modules[decide.__module__], "_is_cuda", True),
            mock.patch.object(config, "n_routed_experts", 256),
        ):
            return decide.__func__(model, config, quantization)

    return reason


def _build_v4(model, build: Callable, *arguments, **options) -> None:
    """It reads this variable on import, which here was before the command set it."""
    deepseek_v4._FP8_WO_A_GEMM = envs.SGLANG_OPT_FP8_WO_A_GEMM.get()
    build(model, *arguments, **options)


def patch() -> None:
    deepseek_v4.DeepseekV4ForCausalLM.__init__ = partialmethod(_build_v4, deepseek_v4.DeepseekV4ForCausalLM.__init__)
    replace_kernels()
    loading.patch()
    mimo_v2.get_rope = torch.nn.Identity
    mimo_v2.MiMoV2ForCausalLM._fold_attention_value_scale_into_o_proj = lambda _: None
    pretend_gpu()
    mix_experts_as_on_a_gpu()
    runtime_context.override_platform(has_amx=True).install()  # the other CPU backend runs neither MLA nor drafts
    store = MLATokenToKVPool.set_kv_buffer  # the CPU backend hands it scales, which MLA's FP8 cache does not take
    MLATokenToKVPool.set_kv_buffer = lambda *more, k_scale=None, v_scale=None, **options: store(*more, **options)
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])  # its own takes only YaRN
