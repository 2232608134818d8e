"""NVFP4: E2M1 codes, an E4M3 scale for every 16 inputs, and one float32 global scale.

modelopt multiplies by the global scale, `weight_scale_2`. compressed-tensors divides by its reciprocal,
`weight_global_scale`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mlaquant.formats import fp8
from mlaquant.formats.base import TINY, Format, Load, Operands, Parts, Quantizer, Shape, Stack, group_count
from mlaquant.formats.encoding import Encoding, QuantizationArgs
from mlaquant.formats.packing import Quantized, grouped, look_up_nibbles
from mlaquant.formats.scheme import COMPRESSED_TENSORS, MODELOPT, Scheme
from mlaquant.models import Architecture, Role
from mlaquant.utils.errors import InputError
from mlaquant.utils.lazy import np, torch

if TYPE_CHECKING:
    from torch import Tensor

    from mlaquant.formats.layouts import Packed
    from mlaquant.formats.tensors import TensorRef

BLOCK = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The values of codes 0 to 7. Bit 3 is the sign."""
VALUES = MAGNITUDES + tuple(-value for value in MAGNITUDES)
LARGEST = 6.0

# Below 2^-6 an E4M3 number is subnormal: vLLM's Marlin path zeroes such blocks.
MIN_SCALE, MAX_SCALE = 2.0**-6, 448.0
MIN_SCALE_BYTE, MAX_SCALE_BYTE = 0x08, 0x7E

FLOORED_BLOCKS = "NVFP4 blocks held at the lowest scale that engines accept, 2^-6"


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """float32 [N, K] from packed codes, and block scales with the global scale already applied."""
    weight = look_up_nibbles(codes, VALUES)
    grouped(weight, scales.shape[1]).mul_(scales[..., None])
    return weight


def rounded(values: Tensor, global_scale: float) -> Tensor:
    """Activations as an engine's kernel sees them. It finds each block's scale as it runs, which may be zero."""
    blocks = values.unflatten(-1, (-1, BLOCK))
    ideal = blocks.abs().amax(-1, keepdim=True) / (LARGEST * global_scale)
    steps = ideal.clamp_max(MAX_SCALE).to(torch.float8_e4m3fn).float() * global_scale
    codes = NVFP4.encode(blocks / steps.clamp_min(1e-38))
    return torch.mul(values.new_tensor(VALUES)[codes.int()], steps).flatten(-2)


def reciprocal_shape(module: str) -> Shape:
    """The shape of a global scale in the compressed-tensors layout."""
    # SGLang concatenates these two modules' tensors unless they are scalars, and has room for one scale.
    return () if module.endswith((".q_a_proj", ".kv_a_proj_with_mqa")) else (1,)


def idle_input_scale(architecture: Architecture, module: str, format: Format, layout: str | None) -> str | None:
    """The input scale that vLLM's class demands of a weight-only matrix, although no kernel reads it."""
    if not architecture.family.quirks.consolidated or format is not NVFP4:
        return None
    if layout == MODELOPT:
        return "input_scale"
    return "input_global_scale" if architecture.role(module) is Role.EXPERT else None


class Nvfp4(Format):
    name = "nvfp4"
    packing = "nvfp4-pack-quantized"
    has_global_scale = True
    options = ("nvfp4a16", "nvfp4")
    layouts = (MODELOPT, COMPRESSED_TENSORS)
    group_sizes = (BLOCK,)
    other_parts = ("weight_scale_2", "weight_global_scale")

    needs_conversion = True
    passthrough_note = "copies its bytes, into either layout"
    rounded_again = "NVFP4 fused groups rounded again, since engines need one global scale and theirs differ"

    values = VALUES
    largest = LARGEST
    in_modelopt = True
    # Steps along the E4M3 numbers. Four to six steps up put a block's largest weight near the value 4, not 6.
    search_candidates = gptq_candidates = (0, -1, 1, 2, 3, 4, 5, 6)

    def parts(self, module: str, shape: Shape, scheme: Scheme) -> Parts:
        rows, columns = shape
        codes, scales = ("U8", (rows, columns // 2)), ("F8_E4M3", (rows, columns // scheme.group_size))
        if scheme.layout == MODELOPT:
            return {"weight": codes, "weight_scale": scales, "weight_scale_2": ("F32", ())}
        reciprocal = "F32", reciprocal_shape(module)
        return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": reciprocal}

    def recognise(self, codes: TensorRef, scales: TensorRef, others: Mapping[str, TensorRef]) -> Shape | None:
        (rows, width), groups = codes.shape, group_count(codes, scales)
        if (codes.dtype, scales.dtype) != ("U8", "F8_E4M3") or not groups or 2 * width != groups * BLOCK:
            return None
        scalars = [{part: shape} for part in self.other_parts for shape in ((), (1,))]
        return (rows, 2 * width) if {part: tensor.shape for part, tensor in others.items()} in scalars else None

    def decode(self, weight: Packed, load: Load) -> Tensor:
        codes, scales = load(weight.codes), load(weight.scales).float()
        [(part, stored)] = weight.others.items()
        global_scale = load(stored).float().view(())
        return decode(codes, scales * global_scale if part == "weight_scale_2" else scales / global_scale)

    def operands(self, stack: Stack, routed: bool) -> Operands:
        words, scales = stack.codes().view(torch.int32), stack.scales()
        stored = stack.io.load_flat([x for weight in stack.weights for x in weight.others.values()])
        stored = stored.float().view(stack.groups, -1)
        # Where a fused group's differ, engines keep the gate's in experts, and elsewhere the largest as stored.
        kept = stored[:, 0].contiguous() if routed else stored.amax(1)
        global_scales = kept if "weight_scale_2" in stack.weights[0].others else 1 / kept
        return Operands(self.name, words, scales.view(torch.uint8), BLOCK, global_scales)

    def config_args(self, scheme: Scheme) -> tuple[dict[str, Any], dict[str, Any] | None]:
        weights, _ = super().config_args(scheme)
        inputs = weights
        if scheme.layout == COMPRESSED_TENSORS:
            weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
            inputs = weights | {"dynamic": "local"}
        return weights, inputs if scheme.static_inputs else None

    def modelopt_fields(self, scheme: Scheme) -> dict[str, Any]:
        return {"quant_algo": "NVFP4" if scheme.static_inputs else "W4A16_NVFP4", "group_size": scheme.group_size}

    def declared(self, args: QuantizationArgs) -> Encoding | None:
        if (args.number, args.strategy) == ("FP4", "tensor_group"):
            return Encoding(self, "weight_global_scale", args.group)
        return None

    def convert(self, stack: Stack, scheme: Scheme, quantize: Quantizer, fallbacks: Counter[str]) -> list[Tensor]:
        """Only a fused group with unequal global scales is rounded again."""
        codes, scales = stack.codes(), stack.scales().view(torch.uint8)
        stack.require_no_nan(fp8.is_nan(scales))
        parts = [part for weight in stack.weights for part in weight.others.items()]
        stored = stack.io.load_flat([tensor for _, tensor in parts]).float().cpu()
        if not (usable := (stored > 0) & stored.isfinite()).all():
            raise InputError(f"{parts[int(usable.byte().argmin())][1].name} is not a positive finite number.")

        multiplies = torch.tensor([name == "weight_scale_2" for name, _ in parts])
        to_modelopt = scheme.layout == MODELOPT
        factors = torch.where(multiplies, stored, 1 / stored).view(stack.groups, -1)
        # Not from `factors`, since inverting a scale twice can change its bits.
        written = torch.where(multiplies == to_modelopt, stored, 1 / stored).view_as(factors)
        rows = torch.tensor(stack.rows)
        for index in (factors != factors[:, :1]).any(1).nonzero().flatten().tolist():
            by_row = factors[index].repeat_interleave(rows).to(codes.device)[:, None]
            again = quantize(decode(codes[index], scales[index].view(self.scale_dtype).float() * by_row))
            codes[index], scales[index] = again.codes[0], again.scales[0].view(torch.uint8)
            written[index] = again.global_scales if to_modelopt else 1 / again.global_scales
            fallbacks[self.rounded_again] += 1
        return [codes, scales, written.flatten()]

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def global_scales(self, amax: Tensor) -> Tensor:
        """They put the largest magnitude at the top of the codes' range and of the block scales'."""
        return torch.where(amax == 0, 1.0, (amax.float() / (LARGEST * MAX_SCALE)).clamp_min(TINY))

    def candidate_scales(self, ideal: Tensor, candidates: Sequence[float]) -> list[Tensor]:
        nearest = ideal.clamp(MIN_SCALE, MAX_SCALE).to(self.scale_dtype).view(torch.uint8)
        stepped = ((nearest + int(step)).clamp(MIN_SCALE_BYTE, MAX_SCALE_BYTE) for step in candidates)
        return [bits.view(self.scale_dtype).float() for bits in stepped]

    def encode(self, scaled: Tensor) -> Tensor:
        """Ties go to the even code, and larger values saturate."""
        size = scaled.abs()
        codes = (scaled < 0).to(torch.uint8) * 8
        for upper in range(1, 8):
            middle = (MAGNITUDES[upper - 1] + MAGNITUDES[upper]) / 2
            codes += size > middle if upper % 2 else size >= middle
        return codes

    def serialize(self, batch: Quantized, rows: Sequence[int], scheme: Scheme) -> list[Tensor]:
        global_scales = batch.global_scales if scheme.layout == MODELOPT else 1 / batch.global_scales
        return [batch.codes, batch.scales, global_scales.repeat_interleave(len(rows))]

    def fallbacks(self, batch: Quantized) -> dict[str, int]:
        bits = batch.scales.view(torch.uint8)
        if bits.is_cpu:  # NumPy, since torch would start a thread pool for each of our workers
            return {FLOORED_BLOCKS: int(np.count_nonzero(bits.numpy() == MIN_SCALE_BYTE))}
        return {FLOORED_BLOCKS: int((bits == MIN_SCALE_BYTE).sum())}

    def quantize_with_modelopt(self, matrix: Tensor, group_size: int, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

        scales, _ = NVFP4QTensor.get_weights_scaling_factor(matrix, group_size, global_scale)
        # modelopt goes down to 2^-9, which Marlin cannot hold.
        scales = scales.float().clamp_min(MIN_SCALE).to(self.scale_dtype)
        packed, *_ = NVFP4QTensor.quantize(matrix, group_size, scales, global_scale)
        return packed._quantized_data, scales


NVFP4 = Nvfp4()
