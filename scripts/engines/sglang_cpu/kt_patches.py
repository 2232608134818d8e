"""What sglang-kt 0.7.2 and kt-kernel need to serve without a GPU. on_ktransformers.py lists the patches."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import MagicMock

import torch
from engines.sglang_cpu import attention, products
from engines.sglang_cpu.launch import everywhere
from sglang.jit_kernel import deepseek_v4
from sglang.srt import server_args
from sglang.srt.layers.quantization import gptq, marlin_utils, modelopt_quant
from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.models.deepseek_common import deepseek_weight_loader


def extend(q, k, v, out, keys, values, table, rows, lengths, counts, starts, _, scaling, cap) -> None:
    rest = (_, scaling, cap, False, 0, None, None, None, True)
    attention.extend_attention_cpu(q, k, v, out, keys, values, 1, 1, table, rows, lengths, counts, starts, *rest)


def decode(q, keys, values, *more) -> None:
    attention.decode_attention_cpu(q, keys, values, 1, 1, *more, False, 0, None, None)


def _unpinned(make, *shape, pin_memory=False, **options) -> torch.Tensor:
    return make(*shape, **options)


def without_streams() -> None:
    idle = MagicMock()
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = torch.cuda.synchronize = lambda *_, **__: idle
    torch.cuda.stream, torch.Tensor.record_stream = nullcontext, lambda *_: None
    torch.zeros, torch.empty, torch.full = (partial(_unpinned, make) for make in (torch.zeros, torch.empty, torch.full))


def patch() -> None:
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
