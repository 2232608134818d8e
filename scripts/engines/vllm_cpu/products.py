"""Stand-ins for the GPU kernels. vLLM loads the weights, merges their scales and decodes them; PyTorch multiplies."""

from functools import cache, partialmethod

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch.nn.functional import linear, silu
from vllm.model_executor.kernels import linear as linears
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.layers.fused_moe.experts import int4_emulation_moe
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, nvfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_fp8 as w4a8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as w8a8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import (
    dequantize_to_dtype,
    ref_nvfp4_quant_dequant,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape, scaled_dequantize, scaled_quantize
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


def _fp8_rounded(x, group):
    shape = GroupShape(1, group)
    codes, scales = scaled_quantize(x.flatten(0, -2).float(), shape, torch.float8_e4m3fn)
    return scaled_dequantize(codes, scales, shape, x.dtype).nan_to_num().view_as(x)


def _by_blocks(codes, scales):
    return codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(codes), : codes.shape[1]]


def _integers(words, scales, bits):
    """vLLM decodes only INT4 without a kernel, so compressed-tensors does the other widths."""
    values = unpack_from_int32(words, bits, torch.Size((*words.shape[:-1], 32 * words.shape[-1] // bits)))
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


class Experts(CPUUnquantizedExperts):
    """For integers, which vLLM's emulation backend decodes as it loads, and NVFP4 as Marlin or that backend gets it."""

    quant_dtype = block_shape = None

    @staticmethod
    def _supports_quant_scheme(weight_key, activation_key):
        return True

    def process_weights_after_loading(self, layer):
        pass

    def moe_problem_size(self, a1, w1, w2, topk_ids):
        return len(w1), len(a1), w1.shape[1], a1.shape[-1], topk_ids.shape[1]

    def _round(self, x, global_scale):
        return _rounded(x, global_scale)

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
        inputs, total = self._round(hidden_states, self.quant_config.a1_gscale), torch.zeros(output.shape)
        for expert in local[local >= 0].unique().tolist():
            (rows, places), (first, second) = torch.where(local == expert), self._weights(w1, w2, expert)
            gate, up = _product(inputs[rows], *first).chunk(2, -1)
            result = _product(self._round(silu(gate) * up, self.quant_config.a2_gscale), *second)
            total.index_add_(0, rows, result * topk_weights[rows, places, None].float())
        output.copy_(total)


class W4A4Experts(Experts):
    @staticmethod
    def _supports_quant_scheme(weight_key, activation_key):
        return activation_key is not None


class W4A8Experts(Experts):
    def _round(self, x, global_scale):
        return _fp8_rounded(x, x.shape[-1])


class Fp8Experts(Experts):
    def _round(self, x, global_scale):
        return _fp8_rounded(x, 128)

    @cache  # noqa: B019
    def _weights(self, w1, w2, expert):
        config = self.quant_config
        return [_by_blocks(w1[expert], config.w1_scale[expert])], [_by_blocks(w2[expert], config.w2_scale[expert])]


class Nvfp4Linear(linears.MarlinNvFp4LinearKernel):
    is_supported = _yes

    def process_weights_after_loading(self, layer):
        self.weight = _decode(layer.weight, layer.weight_scale)

    def apply_weights(self, layer, x, bias=None):
        return _product(x, self.weight, layer.weight_global_scale, bias)


class IntegerLinear(MPLinearKernel):
    is_supported = can_implement = get_min_capability = _yes

    def process_weights_after_loading(self, layer):
        codes, scales = (x.data for x in self._get_weight_params(layer)[:2])
        if (bits := self.config.weight_type.size_bits) == 4:
            codes, scales = codes.T.contiguous()[None], scales.T.contiguous()[None]
            self.weight = int_wna16._unpack_and_dequant_int4_gptq(codes, scales, None, transpose_output=True)[0]
        else:
            self.weight = _integers(codes, scales, bits)

    def apply_weights(self, layer, x, bias=None):
        if self.config.act_type == torch.float8_e4m3fn:
            x = _fp8_rounded(x, x.shape[-1])
        return _product(x, self.weight, bias=bias)


class Fp8BlockLinear(Fp8BlockLinearKernel):
    is_supported = _yes

    def apply_block_scaled_mm(self, A, B, As, Bs):
        return linear(A.float() * As.repeat_interleave(128, 1), _by_blocks(B, Bs))


def _unpacked(layer, is_act_and_mul, **tensors):
    return tuple(tensors.values())


def _decode_integer_experts(*, quant_config, w13, w2, w13_scale, w2_scale, **others):
    if (bits := quant_config.num_bits) == 4:
        tensors = {"w13": w13, "w2": w2, "w13_scale": w13_scale, "w2_scale": w2_scale}
        return int_wna16.convert_to_wna16_moe_kernel_format(quant_config=quant_config, **tensors, **others)
    return _integers(w13, w13_scale, bits), _integers(w2, w2_scale, bits), w13_scale, w2_scale, None, None, None, None


def _decode_w4a8_experts(*, w13_weight, w2_weight, w13_weight_scale, w2_weight_scale, **_):
    """As Humming gets them. CUTLASS would round the scales to FP8 too."""
    decoded = int_wna16._process_weights_emulation_gptq(
        w13_weight, w2_weight, w13_weight_scale, w2_weight_scale, None, None
    )
    return *decoded[:4], torch.ones(1), torch.ones(1), None, None


def _on_own_experts(self, apply, *, topk_weights, topk_ids, expert_map, **others):
    """The CPU's kernel for BF16 does not read the map, and would look for other ranks' experts."""
    if expert_map is not None:
        local = expert_map[topk_ids.long()].to(topk_ids.dtype)
        topk_weights, topk_ids = topk_weights * (local >= 0), local.clamp_min(0)
    apply(self, topk_weights=topk_weights, topk_ids=topk_ids, expert_map=None, **others)


def _install_experts() -> None:
    CPUUnquantizedExperts.apply = partialmethod(_on_own_experts, CPUUnquantizedExperts.apply)
    wna16.convert_to_wna16_moe_kernel_format = _decode_integer_experts
    # Only Humming's own config has the other widths. The stand-in does not read this one.
    wna16.make_wna16_moe_quant_config = lambda **x: int_wna16.make_wna16_moe_quant_config(**x | {"num_bits": 4})
    w8a8.select_fp8_moe_backend = lambda **_: (fp8.Fp8MoeBackend.TRITON, Fp8Experts)
    w4a8.select_w4a8_moe_backend = lambda **_: (None, W4A8Experts)
    w4a8.convert_to_w4a8_moe_kernel_format = _decode_w4a8_experts
    w4a8.make_w4a8_moe_kernel = lambda moe_quant_config, moe_config, experts_cls, routing_tables, **_: (
        int_wna16.make_moe_kernel(moe_quant_config, moe_config, experts_cls, routing_tables)
    )


def install() -> None:
    _install_experts()
    CompressedTensorsConfig._is_fp8_w4a8_sm90 = staticmethod(CompressedTensorsConfig._is_fp8_w4a8)
    linears.MarlinNvFp4LinearKernel = Nvfp4Linear
    linears._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linears.EmulationNvFp4LinearKernel]
    linears._POSSIBLE_KERNELS[PlatformEnum.CPU] = [IntegerLinear]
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
