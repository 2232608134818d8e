"""INT4: values -8 to 7, stored plus 8, and a scale for each group of inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from mlaquant.formats.base import FLOAT_SCALES, TINY, Format, Load, Operands, Parts, Shape, Stack, group_count
from mlaquant.formats.encoding import Encoding, QuantizationArgs
from mlaquant.formats.packing import Quantized, grouped, look_up_nibbles
from mlaquant.formats.scheme import Scheme
from mlaquant.utils.errors import InputError
from mlaquant.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

    from mlaquant.formats.layouts import Packed
    from mlaquant.formats.tensors import TensorRef

HALF_RANGE = 7.5
VALUES = tuple(map(float, range(-8, 8)))


def decode(codes: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Tensor:
    """float32 [N, K] from uint8 codes. Zero points are int32 [ceil(N/8), groups], packed along N."""
    weight = look_up_nibbles(codes, VALUES)
    groups = grouped(weight, scales.shape[1])
    if zero_points is not None:
        along_rows = zero_points.T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        groups -= look_up_nibbles(along_rows, VALUES).T[: len(weight), :, None]
    groups *= scales.float()[..., None]
    return weight


class Int4(Format):
    name = "int4"
    number_type = "int"
    packing = "pack-quantized"
    options = ("int4",)
    group_sizes = (32, 64, 128)
    other_parts = ("weight_shape", "weight_zero_point")

    values = VALUES
    largest = HALF_RANGE
    search_candidates = (1.0, 1.12, 1.08, 1.04, 0.97, 0.94, 0.91, 0.88)
    # Feedback makes up for clipping, so these go lower.
    gptq_candidates = (0.99, 1.035, 0.945, 0.9, 0.855, 0.81, 0.765, 0.72)
    # Clipping a group's largest weights lowers its plain squared error, but can raise the KL.
    emphasis = 0.6
    attention_collapses = True

    def parts(self, module: str, shape: Shape, scheme: Scheme) -> Parts:
        rows, columns = shape
        return {
            "weight_packed": ("I32", (rows, columns // 8)),
            "weight_scale": ("BF16", (rows, columns // scheme.group_size)),
            "weight_shape": ("I64", (2,)),
        }

    def declared_parts(self, module: str, shape: Shape, encoding: Encoding) -> Parts:
        parts = super().declared_parts(module, shape, encoding)
        if encoding.zero_points:
            _, (rows, groups) = parts["weight_scale"]
            parts["weight_zero_point"] = "I32", (-(-rows // 8), groups)
        return parts

    def recognise(self, codes: TensorRef, scales: TensorRef, others: Mapping[str, TensorRef]) -> Shape | None:
        (rows, words), groups = codes.shape, group_count(codes, scales)
        if codes.dtype != "I32" or scales.dtype not in FLOAT_SCALES or not groups or 8 * words % groups:
            return None
        symmetric = {"weight_shape": (2,)}
        asymmetric = symmetric | {"weight_zero_point": (-(-rows // 8), groups)}
        shapes = {part: tensor.shape for part, tensor in others.items()}
        fused = not others and codes.name.endswith("_weight_packed")  # vLLM takes no shape beside a fused expert
        return (rows, 8 * words) if fused or shapes in (symmetric, asymmetric) else None

    def decode(self, weight: Packed, load: Load) -> Tensor:
        codes, scales = load(weight.codes), load(weight.scales)
        others = {part: load(stored) for part, stored in weight.others.items()}
        for part, stored in weight.others.items():
            self.require_sound(weight, stored, others[part])
        return decode(codes.view(torch.uint8), scales, others.get("weight_zero_point"))

    def require_sound(self, weight: Packed, part: TensorRef, tensor: Tensor) -> None:
        if part is weight.others.get("weight_shape") and tuple(tensor.tolist()) != weight.shape:
            raise InputError(f"{weight.codes.name} is not 4-bit: its 'weight_shape' is {tensor.tolist()}.")

    def operands(self, stack: Stack, routed: bool) -> Operands:
        return Operands(self.name, stack.codes().view(torch.int32), stack.scales(), stack.weights[0].group_size)

    def declared(self, args: QuantizationArgs) -> Encoding | None:
        if args.number == "INT4" and args.strategy in ("group", "channel"):
            return Encoding(self, "weight_scale", args.group or args.strategy, zero_points=not args.symmetric)
        return None

    def encode(self, scaled: Tensor) -> Tensor:
        """Ties go to the even value, and larger values saturate."""
        return (scaled.round().clamp(-8, 7) + 8).to(torch.uint8)

    def serialize(self, batch: Quantized, rows: Sequence[int], scheme: Scheme) -> list[Tensor]:
        shapes = [[count, 2 * batch.codes.shape[2]] for count in rows]
        return [batch.codes, batch.scales, torch.tensor(shapes * len(batch.codes))]

    def quantize_with_modelopt(self, matrix: Tensor, group_size: int, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        from modelopt.torch.quantization.qtensor import INT4QTensor

        packed, reciprocals = INT4QTensor.quantize(matrix.float(), group_size)
        pairs = packed._quantized_data.view(len(reciprocals), -1)
        usable = reciprocals < 1 / TINY  # it divides by zero on an all-zero group
        codes = torch.where(usable, pairs << 4 | pairs >> 4, 0x88)  # it puts even columns in the high nibble
        scales = torch.where(usable, 1 / reciprocals, 1.0).bfloat16()
        return codes.view(len(matrix), -1), scales.view(len(matrix), -1)


INT4 = Int4()
