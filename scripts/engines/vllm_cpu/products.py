"""Stand-ins for the GPU kernels. vLLM loads the weights, merges their scales and decodes them; PyTorch multiplies."""

from functools import cache

import torch
from torch.nn.functional import linear, silu
from vllm.model_executor.kernels import linear as linears
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.layers.fused_moe.experts import int4_emulation_moe
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.oracle import int_wna16, nvfp4
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import (
    dequantize_to_dtype,
    ref_nvfp4_quant_dequant,
)
from vllm.platforms import PlatformEnum


def _yes(*_, **__):
    return True, None


def _decode(codes, scales):
    """BF16 holds each code times its block's scale exactly."""
    return dequantize_to_dtype(codes, scales, 1.0, torch.bfloat16, swizzle=False)


def _product(x, weight, global_scale=1.0, bias=None):
    """Like the kernels, it sums in float32 and rounds once."""
    return (linear(x.float(), weight.float()) * global_scale + (0 if bias is None else bias)).to(x.dtype)


def _rounded(x, global_scale):
    return x if global_scale is None else ref_nvfp4_quant_dequant(x, global_scale, 16)


class Experts(CPUUnquantizedExperts):
    """For INT4, which vLLM's emulation backend decodes as it loads, and NVFP4 as Marlin or that backend gets it."""

    quant_dtype = block_shape = None

    @staticmethod
    def _supports_quant_scheme(weight_key, activation_key):
        return True

    def process_weights_after_loading(self, layer):
        pass

    def moe_problem_size(self, a1, w1, w2, topk_ids):
        return len(w1), len(a1), w1.shape[1], a1.shape[-1], topk_ids.shape[1]

    @cache  # noqa: B019
    def _weights(self, w1, w2, expert):
        if w1.dtype != torch.uint8:
            return [w1[expert]], [w2[expert]]
        config = self.quant_config
        first = _decode(w1[expert], config.w1_scale[expert]), config.g1_alphas[expert]
        return first, (_decode(w2[expert], config.w2_scale[expert]), config.g2_alphas[expert])

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, expert_map, **_):
        assert activation.value == "silu" and self.moe_config.swiglu_limit is None
        local = topk_ids if expert_map is None else expert_map[topk_ids.long()]
        inputs, total = _rounded(hidden_states, self.quant_config.a1_gscale), torch.zeros(output.shape)
        for expert in local[local >= 0].unique().tolist():
            (rows, places), (first, second) = torch.where(local == expert), self._weights(w1, w2, expert)
            gate, up = _product(inputs[rows], *first).chunk(2, -1)
            result = _product(_rounded(silu(gate) * up, self.quant_config.a2_gscale), *second)
            total.index_add_(0, rows, result * topk_weights[rows, places, None].float())
        output.copy_(total)


class W4A4Experts(Experts):
    @staticmethod
    def _supports_quant_scheme(weight_key, activation_key):
        return activation_key is not None


class Nvfp4Linear(linears.MarlinNvFp4LinearKernel):
    is_supported = _yes

    def process_weights_after_loading(self, layer):
        self.weight = _decode(layer.weight, layer.weight_scale)

    def apply_weights(self, layer, x, bias=None):
        return _product(x, self.weight, layer.weight_global_scale, bias)


class Int4Linear(MPLinearKernel):
    is_supported = can_implement = get_min_capability = _yes

    def process_weights_after_loading(self, layer):
        codes, scales = (x.data.T.contiguous()[None] for x in self._get_weight_params(layer)[:2])
        self.weight = int_wna16._unpack_and_dequant_int4_gptq(codes, scales, None, transpose_output=True)[0]

    def apply_weights(self, layer, x, bias=None):
        return _product(x, self.weight, bias=bias)


class Fp8BlockLinear(Fp8BlockLinearKernel):
    is_supported = _yes

    def apply_block_scaled_mm(self, A, B, As, Bs):
        scales = Bs.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(B), : B.shape[1]]
        return linear(A.float() * As.repeat_interleave(128, 1), B.float() * scales)


def _unpacked(layer, is_act_and_mul, **tensors):
    return tuple(tensors.values())


def install() -> None:
    linears.MarlinNvFp4LinearKernel = Nvfp4Linear
    linears._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linears.EmulationNvFp4LinearKernel]
    linears._POSSIBLE_KERNELS[PlatformEnum.CPU] = [Int4Linear]
    linears._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [Fp8BlockLinear]
    linears._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU] = [
        linears.PerTensorTorchFp8LinearKernel,
        linears.ChannelWiseTorchFp8LinearKernel,
    ]
    backends = {nvfp4.NvFp4MoeBackend.EMULATION: [W4A4Experts], nvfp4.NvFp4MoeBackend.MARLIN: [Experts]}
    nvfp4.prioritize_humming = lambda _: list(backends)
    nvfp4.backend_to_kernel_cls = lambda backend: backends.get(backend, [])
    nvfp4.prepare_nvfp4_moe_layer_for_marlin = _unpacked
    int_wna16._get_priority_backends = lambda: [int_wna16.WNA16MoEBackend.EMULATION]
    int4_emulation_moe.Int4EmulationTritonExperts = Experts
