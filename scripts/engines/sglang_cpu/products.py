"""SGLang's quantized GPU kernels in PyTorch. Each takes its arguments as SGLang has prepared them for the real one."""

from collections.abc import Callable
from functools import cache

import torch
from sglang.srt.layers.quantization.marlin_utils import marlin_permute_scales
from torch.nn.functional import pad, silu

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8, FP8_MAX = torch.float8_e4m3fn, 448


def nibbles(words: torch.Tensor) -> torch.Tensor:
    pairs = words.contiguous().view(torch.uint8).long()
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def scaled(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)


def experts(x, ids, weights, run: Callable, count: int) -> torch.Tensor:
    """An id below 0 or from `count` on is another rank's."""
    total = torch.zeros(x.shape)
    for expert in range(count):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        if len(tokens):
            total.index_add_(0, tokens, run(expert, x[tokens].float()) * weights[tokens, slots, None])
    return total


def swiglu(gate: torch.Tensor, up: torch.Tensor, limit: float | None) -> torch.Tensor:
    return silu(gate) * up if limit is None else silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def gptq_marlin_repack(b_q_weight, perm, size_k, size_n, num_bits):
    """Marlin's shape, with the words left in their order."""
    return b_q_weight.reshape(size_k // 16, size_n * num_bits // 2).clone()


@cache
def marlin_matrix(words, scales, global_scale, expert: int | None = None) -> torch.Tensor:
    if expert is not None:
        words, scales = words[expert], scales[expert]
        global_scale = None if global_scale is None else global_scale[expert]
    inputs, (groups, outputs) = 16 * len(words), scales.shape
    if (inputs % 128 or outputs % 64) and (inputs % 64 or outputs % 128):
        raise RuntimeError(f"Marlin has no tiles for {outputs} outputs and {inputs} inputs")
    bits, rows = 2 * words.shape[1] // outputs, words.view(-1, outputs).T.contiguous()
    codes = nibbles(rows) if bits == 4 else rows.view(torch.uint8).long()
    if global_scale is None:
        values, scales = codes - 2 ** (bits - 1), scales.float()
    else:
        # A scale's byte is the top of a half, less its sign. The kernel takes its first bit to be set.
        halves = ((scales.view(torch.uint8).short() | 128) << 7).view(torch.half) * (scales.view(torch.uint8) != 0)
        values = E2M1[codes] * (global_scale.float() / 2.0**126)
        scales = halves.float().view(-1, 4)[:, [0, 2, 1, 3]]
    order = marlin_permute_scales(torch.arange(groups * outputs), inputs, outputs, inputs // groups)
    return scaled(values, scales.flatten()[order.flatten().argsort()].view(groups, outputs).T)


def gptq_marlin_gemm(a, c, b_q_weight, b_scales, global_scale, *_, **__):
    return (a.float() @ marlin_matrix(b_q_weight, b_scales, global_scale).T).to(a.dtype)


def fused_marlin_moe(hidden_states, w1, w2, w1_scale, w2_scale, gating_output, topk_weights, topk_ids, **options):
    if options["activation"] != "silu":
        raise NotImplementedError(options["activation"])

    def run(expert: int, x: torch.Tensor) -> torch.Tensor:
        gate, up = (x @ marlin_matrix(w1, w1_scale, options.get("w1_global_scale"), expert).T).chunk(2, -1)
        down = marlin_matrix(w2, w2_scale, options.get("w2_global_scale"), expert)
        return swiglu(gate, up, options.get("clamp_limit")) @ down.T

    total = experts(hidden_states, topk_ids, topk_weights, run, len(w1))
    return (total * (options.get("routed_scaling_factor") or 1)).to(hidden_states.dtype)


@cache
def cutlass_matrix(packed, swizzled, expert: int | None = None) -> torch.Tensor:
    if expert is not None:
        packed, swizzled = packed[expert], swizzled[expert]
    values, (rows, columns) = E2M1[nibbles(packed)], swizzled.shape
    scales = swizzled.float().view(rows // 128, columns // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, columns)
    return scaled(values, scales[: len(values), : values.shape[1] // 16])


def fp4_round(x: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Codes times block scales, so about `x * global_scale`."""
    blocks = (x.float() * global_scale).unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(max=FP8_MAX).to(FP8).float()
    values = torch.where(scales > 0, blocks / scales, 0).clamp(-6, 6)
    step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1, 2))
    return ((values / step).round() * step * scales).flatten(-2)


def fp4_quantize(x, global_scale):
    """The rounded values travel in the place of the block scales, which SGLang only hands on."""
    return torch.empty(len(x), x.shape[1] // 2, dtype=torch.uint8), fp4_round(x, global_scale)


def fp4_gemm(codes, weight, rounded, weight_scales, alpha, dtype, outputs):
    matrix = cutlass_matrix(weight, weight_scales)
    return (pad(rounded, (0, matrix.shape[1] - rounded.shape[1])) @ matrix.T * alpha).to(dtype)


def run_flashinfer_cutlass(*, dispatch_output, quant_info, runner_config, **_):
    """Its ids are global, and its first matrix has the up projection first."""
    x, routes, count = dispatch_output.hidden_states, dispatch_output.topk_output, len(quant_info.w13_weight)
    in1, blocks1, alpha1, in2, blocks2, alpha2 = quant_info.quant_scales

    def run(expert: int, x: torch.Tensor) -> torch.Tensor:
        x = fp4_round(x, in1.expand(count)[expert]) @ cutlass_matrix(quant_info.w13_weight, blocks1, expert).T
        up, gate = (x * alpha1[expert]).chunk(2, -1)
        x = fp4_round(swiglu(gate, up, runner_config.swiglu_limit), in2.expand(count)[expert])
        return x @ cutlass_matrix(quant_info.w2_weight, blocks2, expert).T * alpha2[expert]

    ids = routes.topk_ids - runner_config.moe_ep_rank * count
    return experts(x, ids, routes.topk_weights, run, count).to(x.dtype)


def fp8_round(x: torch.Tensor, scale: torch.Tensor | None, group: int) -> torch.Tensor:
    groups = x.float().unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / FP8_MAX if scale is None else scale
    return ((groups / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).float() * scale).flatten(-2)


@cache
def block_fp8_matrix(weight, scales, rows: int, expert: int | None = None) -> torch.Tensor:
    if expert is not None:
        weight, scales = weight[expert], scales[expert]
    return scaled(weight.float(), scales.repeat_interleave(rows, 0)[: len(weight)])


def block_fp8_linear(input, weight, block_size, weight_scale, input_scale=None, bias=None, **_):
    x = fp8_round(input, input_scale, block_size[1]) @ block_fp8_matrix(weight, weight_scale, block_size[0]).T
    return (x if bias is None else x + bias).to(input.dtype)


def fused_experts(hidden_states, w1, w2, topk_output, moe_runner_config, w1_scale, w2_scale, block_shape, **options):
    """Triton's, for block FP8."""
    if not options["use_fp8_w8a8"] or moe_runner_config.activation != "silu":
        raise NotImplementedError("Triton's MoE kernel has a stand-in only for block FP8 with SiLU")
    rows, columns = block_shape

    def run(expert: int, x: torch.Tensor) -> torch.Tensor:
        gate, up = (fp8_round(x, None, columns) @ block_fp8_matrix(w1, w1_scale, rows, expert).T).chunk(2, -1)
        x = fp8_round(swiglu(gate, up, moe_runner_config.swiglu_limit), None, columns)
        return x @ block_fp8_matrix(w2, w2_scale, rows, expert).T

    total = experts(hidden_states, topk_output.topk_ids, topk_output.topk_weights, run, len(w1))
    return (total * (moe_runner_config.routed_scaling_factor or 1)).to(hidden_states.dtype)


@cache
def w4a8_matrix(pairs, interleaved, expert: int) -> torch.Tensor:
    """The codes are in two's complement, and up to four scales of a row lie together."""
    values = (nibbles(pairs[expert]) ^ 8) - 8
    return scaled(values, interleaved[expert].unflatten(1, (len(values), -1)).transpose(0, 1).flatten(1))


def cutlass_w4a8_moe(a, w1, w2, w1_scale, w2_scale, topk_weights, topk_ids, *_, routed_scaling_factor):
    """The real one rounds the second inputs of all experts with one scale, and this those of each."""

    def whole(x: torch.Tensor) -> torch.Tensor:
        return fp8_round(x.flatten(), None, x.numel()).view_as(x)

    def run(expert: int, x: torch.Tensor) -> torch.Tensor:
        gate, up = (x @ w4a8_matrix(w1, w1_scale, expert).T).chunk(2, -1)
        return whole(swiglu(gate, up, None)) @ w4a8_matrix(w2, w2_scale, expert).T

    return (experts(whole(a), topk_ids, topk_weights, run, len(w1)) * routed_scaling_factor).to(a.dtype)


def apply_fp8_linear(input, weight, weight_scale, input_scale=None, bias=None, **_):
    x = fp8_round(input, input_scale, input.shape[-1]) @ weight.float() * weight_scale.flatten()
    return (x if bias is None else x + bias).to(input.dtype)
