"""Integers of b bits: values -2^(b-1) to 2^(b-1) - 1, stored plus 2^(b-1), and a scale for each group of inputs.

This is compressed-tensors' `pack-quantized`. A row's codes lie end to end in int32 words, from the lowest bit up.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from mlaquant.formats.base import FLOAT_SCALES, Format, Load, Operands, Parts, Shape, Stack, group_count
from mlaquant.formats.encoding import Encoding, QuantizationArgs
from mlaquant.formats.packing import Quantized, grouped, look_up, pack_codes, unpack_codes
from mlaquant.formats.scheme import Scheme
from mlaquant.utils.errors import InputError
from mlaquant.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

    from mlaquant.formats.layouts import Packed
    from mlaquant.formats.tensors import TensorRef

WORD = 32


class Integer(Format):
    number_type = "int"
    packing = "pack-quantized"
    group_sizes: tuple[int, ...] = (32, 64, 128)
    other_parts = ("weight_shape", "weight_zero_point")
    # Clipping a group's largest weights lowers its plain squared error, but can raise the KL.
    emphasis = 0.6

    def __init__(self, bits: int, search: tuple[float, ...], gptq: tuple[float, ...]) -> None:
        """The candidates are factors on round to nearest's scale. A negative one mirrors the lopsided range."""
        self.bits, self.name = bits, f"int{bits}"
        self.options, self.search_candidates, self.gptq_candidates = (self.name,), search, gptq
        self.offset = 1 << bits - 1
        self.values = tuple(map(float, range(-self.offset, self.offset)))
        self.largest = self.offset - 0.5
        self.attention_collapses, self.signed_scales = bits <= 4, min(search + gptq) < 0

    def words(self, codes: int) -> int:
        return -(-codes * self.bits // WORD)

    def parts(self, module: str, shape: Shape, scheme: Scheme) -> Parts:
        rows, columns = shape
        return {
            "weight_packed": ("I32", (rows, self.words(columns))),
            "weight_scale": ("BF16", (rows, columns // scheme.group_size)),
            "weight_shape": ("I64", (2,)),
        }

    def declared_parts(self, module: str, shape: Shape, encoding: Encoding) -> Parts:
        parts = super().declared_parts(module, shape, encoding)
        if encoding.zero_points:
            _, (rows, groups) = parts["weight_scale"]
            parts["weight_zero_point"] = "I32", (self.words(rows), groups)
        return parts

    def recognise(self, codes: TensorRef, scales: TensorRef, others: Mapping[str, TensorRef]) -> Shape | None:
        """Other widths may fit too: the words of INT8 in groups of 32 could be INT4 in groups of 64."""
        (rows, words), groups = codes.shape, group_count(codes, scales)
        columns, spare = divmod(WORD * words, self.bits)
        if codes.dtype != "I32" or scales.dtype not in FLOAT_SCALES or not groups or spare or columns % groups:
            return None
        symmetric = {"weight_shape": (2,)}
        asymmetric = symmetric | {"weight_zero_point": (self.words(rows), groups)}
        shapes = {part: tensor.shape for part, tensor in others.items()}
        fused = not others and codes.name.endswith("_weight_packed")  # vLLM takes no shape beside a fused expert
        return (rows, columns) if fused or shapes in (symmetric, asymmetric) else None

    def decode(self, weight: Packed, load: Load) -> Tensor:
        codes, scales = load(weight.codes), load(weight.scales)
        others = {part: load(stored) for part, stored in weight.others.items()}
        for part, stored in weight.others.items():
            self.require_sound(weight, stored, others[part])
        return self.scaled(codes.view(torch.uint8), scales, others.get("weight_zero_point"))

    def scaled(self, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Tensor:
        """float32 [N, K] from uint8 codes. Zero points are int32 [words, groups], packed along N."""
        weight = look_up(codes, self.values)
        groups = grouped(weight, scales.shape[1])
        if zero_points is not None:
            along_rows = zero_points.T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            groups -= look_up(along_rows, self.values).T[: len(weight), :, None]
        groups *= scales.float()[..., None]
        return weight

    def operands(self, stack: Stack, routed: bool) -> Operands:
        """The kernels take 4 and 8 bits, so other codes are widened to those, one matrix at a time."""
        codes, bits = stack.codes(), 4 if self.bits <= 4 else 8
        if bits != self.bits:
            narrow, shift = codes, (1 << bits - 1) - self.offset
            codes = narrow.new_empty(*narrow.shape[:2], narrow.shape[2] * bits // self.bits)
            for source, target in zip(narrow, codes, strict=True):
                target.copy_(pack_codes(unpack_codes(source, self.bits) + shift, bits))
        return Operands(f"int{bits}", codes.view(torch.int32), stack.scales(), stack.weights[0].group_size)

    def require_sound(self, weight: Packed, part: TensorRef, tensor: Tensor) -> None:
        if part is weight.others.get("weight_shape") and tuple(tensor.tolist()) != weight.shape:
            raise InputError(f"{weight.codes.name} is not {self.bits}-bit: its 'weight_shape' is {tensor.tolist()}.")

    def declared(self, args: QuantizationArgs) -> Encoding | None:
        if args.number == self.title and args.strategy in ("group", "channel"):
            return Encoding(self, "weight_scale", args.group or args.strategy, zero_points=not args.symmetric)
        return None

    def candidate_scales(self, ideal: Tensor, candidates: Sequence[float]) -> list[Tensor]:
        sizes = super().candidate_scales(ideal, [abs(ratio) for ratio in candidates])
        return [size if ratio > 0 else -size for size, ratio in zip(sizes, candidates, strict=True)]

    def encode(self, scaled: Tensor) -> Tensor:
        """Ties go to the even value, and larger values saturate."""
        return (scaled.round().clamp(-self.offset, self.offset - 1) + self.offset).to(torch.uint8)

    def serialize(self, batch: Quantized, rows: Sequence[int], scheme: Scheme) -> list[Tensor]:
        shapes = [[count, 8 * batch.codes.shape[2] // self.bits] for count in rows]
        return [batch.codes, batch.scales, torch.tensor(shapes * len(batch.codes))]


def _either_sign(*ratios: float) -> tuple[float, ...]:
    return tuple(sign * ratio for ratio in ratios for sign in (1, -1))


# With few values, it pays to clip hard, and to give the one value more to the side that needs it.
INT2 = Integer(2, _either_sign(1.0, 0.8, 0.72, 0.64, 0.56, 0.48, 0.4), _either_sign(0.8, 0.667, 0.533, 0.4))
INT3 = Integer(3, _either_sign(1.0, 0.93, 0.86, 0.79, 0.72, 0.65, 0.58), _either_sign(0.9, 0.8, 0.7, 0.6))
INT5 = Integer(5, _either_sign(1.0, 1.02, 0.98, 0.96, 0.94, 0.92, 0.9), _either_sign(1.02, 0.973, 0.927, 0.88))
_SIX, _EIGHT = (1.0, 1.02, 0.988, 0.973, 0.957, 0.941, 0.926, 0.91), (1.0, 1.02, 1.01, 1.03, 0.992, 0.984, 0.976, 0.968)
INT6, INT8 = Integer(6, _SIX, _SIX), Integer(8, _EIGHT, _EIGHT)
