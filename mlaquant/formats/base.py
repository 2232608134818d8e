"""What a number format must say of itself. The options of `quantize` come from here, so torch is imported lazily."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from mlaquant.formats.encoding import Encoding, QuantizationArgs
from mlaquant.formats.floats import all_finite
from mlaquant.formats.packing import Quantized, grouped, look_up, pack_codes
from mlaquant.formats.scheme import COMPRESSED_TENSORS, Scheme
from mlaquant.utils.errors import InputError, not_finite
from mlaquant.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

    from mlaquant.formats.layouts import Packed
    from mlaquant.formats.tensors import TensorRef

TINY = 2.0**-100
"""The least scale. Products and reciprocals of scales stay normal in float32."""
FLOAT_SCALES = ("BF16", "F16", "F32")
EXPONENT_SCALES = ("F8_E8M0", "U8")
"""The types of scales that are powers of two."""

Shape = tuple[int, ...]
Parts = dict[str, tuple[str, Shape]]
"""A module's tensors by the last part of their names, each with its type and shape."""
Load = Callable[["TensorRef"], "Tensor"]
Quantizer = Callable[["Tensor"], Quantized]


class Loader(Protocol):
    def load(self, stored: TensorRef) -> Tensor: ...

    def load_flat(self, tensors: Sequence[TensorRef]) -> Tensor: ...


class Stack(NamedTuple):
    """Loads the matrices of `groups` fused groups of one shape, as tensors [groups, rows, columns]."""

    weights: Sequence[Packed]
    groups: int
    io: Loader

    @property
    def rows(self) -> list[int]:
        """Of each module of a fused group."""
        return [weight.shape[0] for weight in self.weights[: len(self.weights) // self.groups]]

    def codes(self) -> Tensor:
        return self._load([weight.codes for weight in self.weights]).view(torch.uint8)

    def scales(self) -> Tensor:
        return self._load([weight.scales for weight in self.weights])

    def require_no_nan(self, is_nan: Tensor) -> None:
        """`is_nan` has an entry for each scale."""
        if is_nan.any():
            pieces = zip(self.weights, is_nan.flatten().split([x.scales.numel for x in self.weights]), strict=True)
            raise not_finite(next(weight.scales.name for weight, piece in pieces if piece.any()))

    def _load(self, tensors: Sequence[TensorRef]) -> Tensor:
        return self.io.load_flat(tensors).view(self.groups, -1, tensors[0].shape[1])


class Operands(NamedTuple):
    """A stack of matrices as the decode kernels take it: the first fields of their `Matrix`."""

    kernel: Any
    words: Tensor
    scales: Tensor
    group: int
    global_scales: Tensor | None = None


class Format(ABC):
    """A number format. Each has one instance. The defaults suit 4-bit codes with a BF16 scale for each group."""

    name: str
    bits = 4
    number_type = "float"
    """The `type` in quantization configs."""
    packing: str
    """compressed-tensors' `format`."""
    has_global_scale = False
    """Whether a fused group has one more scale, above those of its groups."""
    signed_scales = False
    """Whether negative scales are usual."""

    @property
    def is_fp8(self) -> bool:
        """Whether each code is an E4M3 number in a byte of its own. Some of those are NaN."""
        return (self.number_type, self.bits) == ("float", 8)

    @property
    def packs_codes(self) -> bool:
        """Whether it has packed codes, each of them a number, and a scale for each group of a row."""
        return self.bits < 16 and not self.is_fp8

    options: tuple[str, ...] = ()
    """Its values of --format: for the weights alone and, if there is a second, for the activations too."""
    layouts: tuple[str, ...] = (COMPRESSED_TENSORS,)
    group_sizes: tuple[int, ...] = ()
    """In both, the default comes first."""

    def scheme(self, layout: str) -> Scheme:
        """The format's usual scheme in a layout."""
        return Scheme(self, self.group_sizes[0] if self.group_sizes else 0, layout)

    @property
    def title(self) -> str:
        return self.name.upper()

    def __repr__(self) -> str:
        return self.title

    def describe(self, group_size: int, zero_points: bool = False) -> str:
        """The title, with whatever may differ between matrices of this format."""
        if len(self.group_sizes) < 2:
            return self.title
        return f"{self.title} in groups of {group_size}" + (" with zero points" if zero_points else "")

    # Tensors on disk

    group_axis = 1
    """The axis of the scales that counts a row's groups."""
    other_parts: tuple[str, ...] = ()
    """The names that a module's tensors may have, beside those of the codes and the scales."""

    @abstractmethod
    def parts(self, module: str, shape: Shape, scheme: Scheme) -> Parts:
        """The tensors that are written for a matrix: codes, scales, then any others."""

    def declared_parts(self, module: str, shape: Shape, encoding: Encoding) -> Parts:
        """The tensors that a matrix would have, where only a quantization config is at hand."""
        group_size = encoding.group if isinstance(encoding.group, int) else shape[1]
        if group_size < 1 or shape[1] % group_size:
            raise InputError(
                f"{module} has {shape[1]} inputs, which the declared groups of {group_size} do not divide."
            )
        return self.parts(module, shape, Scheme(self, group_size, encoding.layout))

    @abstractmethod
    def recognise(self, codes: TensorRef, scales: TensorRef, others: Mapping[str, TensorRef]) -> Shape | None:
        """The matrix's shape, if the types and shapes of these tensors are this format's."""

    @abstractmethod
    def decode(self, weight: Packed, load: Load) -> Tensor:
        """The float32 matrix."""

    def operands(self, stack: Stack, routed: bool) -> Operands | None:
        """What the decode kernels take, or None if they have none for this format."""
        return None

    # Quantization configs

    def config_args(self, scheme: Scheme) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """A config group's `weights` and `input_activations`."""
        weights = {"num_bits": self.bits, "type": self.number_type, "group_size": scheme.group_size, "dynamic": False}
        if scheme.layout == COMPRESSED_TENSORS:
            weights |= {"strategy": "group", "symmetric": True, "actorder": None}
        return weights, None

    def modelopt_fields(self, scheme: Scheme) -> dict[str, Any]:
        """`quant_algo` and what goes with it, for a format that has the modelopt layout."""
        raise NotImplementedError

    def declared(self, args: QuantizationArgs) -> Encoding | None:
        """What a compressed-tensors group's `weights` declare, if that is this format."""
        if args.number == QuantizationArgs.number_of(self.number_type, self.bits) and args.strategy == "group":
            return Encoding(self, "weight_scale", args.group)
        return None

    # Passthrough: the matrices of a source that keep their codes

    needs_conversion = False
    """Whether they go through `convert`, and not through `copy`."""
    passthrough_note = "copies its bytes"
    rounded_again = ""
    """The label under which `convert` counts what it had to round."""

    @property
    def passthrough_format(self) -> Format:
        """The format that holds these codes in an output."""
        return self

    def passes_through(self, weight: Packed, scheme: Scheme) -> bool:
        """Whether the matrix's codes mean the same in the scheme, so that they need no rounding."""
        same_groups = weight.group_size == scheme.group_size
        return scheme.format is self and same_groups and not weight.has_zero_points

    def copied_parts(self, weight: Packed, scheme: Scheme) -> Parts:
        return {part.name.rpartition(".")[2]: (part.dtype, part.shape) for part in weight.parts}

    def copy(self, weight: Packed, scheme: Scheme, load: Load) -> Iterator[Tensor]:
        """The tensors of `copied_parts`. It raises for damaged ones."""
        for part in weight.parts:
            tensor = load(part)
            if part is weight.scales and not all_finite(weight.factors(tensor)):
                raise not_finite(part.name)
            self.require_sound(weight, part, tensor)
            yield tensor

    def require_sound(self, weight: Packed, part: TensorRef, tensor: Tensor) -> None:
        """Raise if one of a matrix's tensors is damaged in a way that only this format can be."""
        return

    def convert(self, stack: Stack, scheme: Scheme, quantize: Quantizer, fallbacks: Counter[str]) -> list[Tensor]:
        """The tensors as `serialize` gives them. `quantize` rounds a fused group that the scheme cannot hold."""
        raise NotImplementedError

    # Rounding, for a format that has `options`

    values: tuple[float, ...]
    """Of each code."""
    largest: float
    """Round to nearest scales a group's largest magnitude to this."""
    search_candidates: tuple[float, ...] = (1.0,)
    """For `candidate_scales`. The first is round to nearest's, and a later one must cost strictly less."""
    gptq_candidates: tuple[float, ...] = (1.0,)
    """Those of the calibrated methods. The fast kernels take a multiple of eight."""
    emphasis = 0.0
    """The search's cost is the sum of importance[column] * (1 + emphasis * w² / mean(w²)) * (w - rounded)²."""
    in_modelopt = False
    """Whether --method modelopt writes it."""
    attention_collapses = False
    """Whether attention in this format needs --method guided for every text to hold up."""

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def global_scales(self, amax: Tensor) -> Tensor:
        """The scale of whole matrices that have these largest magnitudes."""
        return torch.ones_like(amax, dtype=torch.float32)

    def input_scales(self, amax: Tensor) -> Tensor:
        """The same for activations."""
        return self.global_scales(amax)

    def candidate_scales(self, ideal: Tensor, candidates: Sequence[float]) -> list[Tensor]:
        """float32 scales near the ideal ones, which `scale_dtype` holds exactly."""
        return [(ideal * ratio).clamp_min(TINY).to(self.scale_dtype).float() for ratio in candidates]

    def encode(self, scaled: Tensor) -> Tensor:
        """The nearest code to each value."""
        return (scaled[..., None] - scaled.new_tensor(self.values)).abs().argmin(-1).to(torch.uint8)

    def packed(self, codes: Tensor, scales: Tensor, global_scales: Tensor) -> Quantized:
        """From a kernel's results: a byte for each code, and float32 scales."""
        return Quantized(pack_codes(codes, self.bits), scales.to(self.scale_dtype), global_scales)

    def dequantize(self, batch: Quantized, scheme: Scheme) -> Tensor:
        """float32 [B, N, K]: the values that a batch stands for."""
        steps = batch.scales.float() * batch.global_scales.to(batch.scales.device).view(-1, 1, 1)
        values = look_up(batch.codes.flatten(0, 1), self.values)
        grouped(values, steps.shape[2]).mul_(steps.flatten(0, 1)[..., None])
        return values.view(*steps.shape[:2], -1)

    def serialize(self, batch: Quantized, rows: Sequence[int], scheme: Scheme) -> list[Tensor]:
        """For each of `parts`, the bytes of all modules in a batch of fused groups, whose modules have these `rows`."""
        return [batch.codes, batch.scales]

    def fallbacks(self, batch: Quantized) -> dict[str, int]:
        """Counts of what the format could not hold, by their labels."""
        return {}

    def encode_group(self, matrices: Sequence[Tensor], amax: Tensor, scheme: Scheme) -> Iterator[Tensor]:
        """The `parts` of each matrix of a fused group, rounded to nearest, in a format that does not pack its codes."""
        raise NotImplementedError

    def quantize_with_modelopt(self, matrix: Tensor, group_size: int, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Packed codes and scales by nvidia-modelopt itself, for a format that is `in_modelopt`."""
        raise NotImplementedError


def group_count(codes: TensorRef, scales: TensorRef) -> int:
    """How many scales each row has, or 0 if the scales are not a matrix of as many rows as the codes."""
    return scales.shape[1] if len(scales.shape) == 2 and scales.shape[0] == codes.shape[0] and scales.numel else 0
