"""What sglang-kt 0.7.2 and kt-kernel need to serve without a GPU. on_ktransformers.py lists the patches."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from unittest import mock

import torch
from engines.sglang_cpu import attention, loading, products
from engines.sglang_cpu.launch import everywhere
from sglang.jit_kernel import deepseek_v4
from sglang.srt import server_args
from sglang.srt.layers.moe.kt_ep_wrapper import KTEPWrapperMethod
from sglang.srt.layers.quantization import gptq, marlin_utils, modelopt_quant
from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.models.deepseek_common import deepseek_weight_loader
from transformers import AutoConfig, DeepseekV3Config


def extend(q, k, v, out, keys, values, table, rows, lengths, counts, starts, _, scaling, cap) -> None:
    rest = (_, scaling, cap, False, 0, None, None, None, True)
    attention.extend_attention_cpu(q, k, v, out, keys, values, 1, 1, table, rows, lengths, counts, starts, *rest)


def decode(q, keys, values, *more) -> None:
    attention.decode_attention_cpu(q, keys, values, 1, 1, *more, False, 0, None, None)


def _unpinned(make, *shape, pin_memory=False, **options) -> torch.Tensor:
    return make(*shape, **options)


def without_streams() -> None:
    idle = mock.MagicMock()
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = torch.cuda.synchronize = lambda *_, **__: idle
    torch.cuda.stream, torch.Tensor.record_stream = nullcontext, lambda *_: None
    torch.zeros, torch.empty, torch.full = (partial(_unpinned, make) for make in (torch.zeros, torch.empty, torch.full))


def _with_experts(model: torch.nn.Module, weights: Iterator, _: torch.device) -> dict[str, torch.Tensor]:
    """kt-kernel reads the experts from the files itself. It takes their codes as bytes."""
    model.load_weights(weights)
    held = {name: x.data for name, x in model.named_parameters() if x.numel()}
    usual = import_module("kt_kernel.utils.loader").CompressedSafeTensorLoader.load_experts

    def load_experts(loader, layer: str) -> dict:
        for kind, tensors in (found := usual(loader, layer)).items():
            held[f"{layer}.{kind}"] = torch.stack(tensors) if "scale" in kind else torch.stack(tensors).view(torch.int)
        return found

    with mock.patch("kt_kernel.utils.loader.CompressedSafeTensorLoader.load_experts", load_experts):
        for module in model.modules():
            if isinstance(getattr(module, "quant_method", None), KTEPWrapperMethod):
                module.quant_method.process_weights_after_loading(module)
    return held


def patch() -> None:
    # The release brings this class as its own code, and the toy does not.
    AutoConfig.register("kimi_k2", type("KimiK2Config", (DeepseekV3Config,), {"model_type": "kimi_k2"}))
    loading.patch(_with_experts)
    without_streams()
    for module in (marlin_utils, gptq, compressed_tensors_wNa16):
        module.gptq_marlin_repack, module.gptq_marlin_gemm = products.gptq_marlin_repack, products.gptq_marlin_gemm
    everywhere("marlin_make_workspace", lambda *_, **__: torch.zeros(1, dtype=torch.int))
    everywhere("triton_w8a8_block_fp8_linear", products.block_fp8_linear)
    deepseek_v4._dispatch_bf16_fp32_backend = lambda x, router, **_: x.float() @ router.float().T
    for function in (products.fp4_quantize, products.fp4_gemm, products.apply_fp8_linear):
        everywhere(function.__name__, function)
    torch.ops.sgl_kernel.extend_attention_cpu, torch.ops.sgl_kernel.decode_attention_cpu = extend, decode
    marlin_utils.get_device_capability = torch.cuda.get_device_capability
    torch.Tensor.cuda = lambda tensor: tensor
    modelopt_quant.is_blackwell_supported = server_args.cpu_has_amx_support = lambda: True
    deepseek_weight_loader._is_cuda = True
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
