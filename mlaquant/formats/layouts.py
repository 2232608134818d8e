"""A quantized matrix on disk, and how its format is told from its tensors.

docs/reference.md has the table.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from mlaquant.formats import fp8, gptq, mxfp4
from mlaquant.formats.base import EXPONENT_SCALES, Format, Load, Parts
from mlaquant.formats.int4 import INT4
from mlaquant.formats.integer import Integer
from mlaquant.formats.registry import FORMATS, readable_formats
from mlaquant.formats.scheme import Scheme
from mlaquant.formats.tensors import TensorRef, TensorSpec
from mlaquant.utils.errors import InputError

ACTIVATION_SCALES = {"input_scale", "input_global_scale", "k_scale", "v_scale", "q_scale", "output_scale"}
ACTIVATION_SCALES |= {f"{owner}_zero_point" for owner in ("input", "output", "q", "k", "v")}
# Parts of layouts that are not read: they must stop a job, not pass for tensors of their own.
_UNREAD = {
    "weight_g_idx": "columns in another order ('actorder')",
    "pre_quant_scale": "a factor for each input, as from AWQ or SmoothQuant",
}
_CODES = ("weight_packed", "weight")
_SCALES = ("weight_scale", "weight_scale_inv", "scale")
PARTS = {*_CODES, gptq.CODES, *_SCALES, *_UNREAD, *(part for format in FORMATS for part in format.other_parts)}
"""The last parts of the names of a matrix's tensors."""
BESIDE_QWEIGHT = (gptq.SCALES, gptq.ZEROS, gptq.GROUPS)
"""Those that are a matrix's only where it has `qweight`."""


def specs_of(module: str, parts: Parts) -> list[TensorSpec]:
    return [TensorSpec(f"{module}.{part}", dtype, shape) for part, (dtype, shape) in parts.items()]


def packed_specs(module: str, shape: tuple[int, ...], scheme: Scheme) -> list[TensorSpec]:
    """The tensors that are written for a matrix."""
    return specs_of(module, scheme.format.parts(module, shape, scheme))


@dataclass(frozen=True)
class Packed:
    """A quantized matrix on disk."""

    format: Format
    shape: tuple[int, ...]
    codes: TensorRef
    scales: TensorRef
    others: Mapping[str, TensorRef]

    @property
    def parts(self) -> tuple[TensorRef, ...]:
        return (self.codes, self.scales, *self.others.values())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def group_size(self) -> int:
        """Of a format that packs its codes."""
        return self.shape[1] // self.scales.shape[self.format.group_axis]

    @property
    def has_zero_points(self) -> bool:
        return "weight_zero_point" in self.others

    @property
    def has_blocks(self) -> bool:
        """Whether it is FP8 with a scale for each block."""
        grid = fp8.scale_grid(self.shape, self.scales.shape)
        return self.format is fp8.FP8 and len(self.scales.shape) > 1 and grid == fp8.block_grid(self.shape)

    @property
    def packs_codes(self) -> bool:
        return self.format.packs_codes

    @property
    def is_narrow(self) -> bool:
        """Whether it has so few bits that rounding it again adds much error."""
        return self.format.bits < 8

    @property
    def title(self) -> str:
        return self.format.describe(self.group_size, self.has_zero_points) if self.packs_codes else self.format.title

    def factors(self, scales: Tensor) -> Tensor:
        """The loaded scales as float32 numbers, whether they are stored as such or as exponents."""
        return mxfp4.powers(scales) if self.scales.dtype in EXPONENT_SCALES else scales.float()

    def fp8_scales(self, load: Load) -> Tensor:
        """float32: one, one for each row, or one for each block of columns in each row or block of rows."""
        return self.factors(load(self.scales)).view(fp8.scale_grid(self.shape, self.scales.shape) or ())

    def decode(self, load: Load) -> Tensor:
        """The float32 matrix."""
        return self.format.decode(self, load)


def recognise(module: str, parts: Mapping[str, TensorRef], declared: Format | None = None) -> TensorRef | Packed:
    """The weight that a module's tensors stand for, told by their names, types and shapes.

    Those leave the width of integer codes open. It is the `declared` format's, or else 4. They do not tell
    GPTQ's two versions apart either.
    """
    if parts.keys() == {"weight"} and parts["weight"].dtype not in ("U8", "F8_E4M3", "F8_E5M2"):
        return parts["weight"]
    if unread := min(_UNREAD.keys() & parts.keys(), default=None):
        raise InputError(f"{module} has {unread}: {_UNREAD[unread]}, which mlaquant does not read.")
    others = dict(parts)
    if gptq.CODES in parts:
        if not isinstance(declared, gptq.Gptq):
            raise InputError(f"{module} has {gptq.CODES}, but config.json declares neither GPTQ's layout nor AWQ's.")
        codes, scales, formats = others.pop(gptq.CODES, None), others.pop(gptq.SCALES, None), declared.widths()
    else:
        codes = next((others.pop(part) for part in _CODES if part in others), None)
        scales = next((others.pop(part) for part in _SCALES if part in others), None)
        integers = declared if isinstance(declared, Integer) else INT4
        formats = [x for x in FORMATS if x is integers or not isinstance(x, Integer)]
    if codes and scales and len(codes.shape) == 2:
        for format in formats:
            if shape := format.recognise(codes, scales, others):
                return Packed(format, shape, codes, scales, others)
    found = ", ".join(f"{part} {tensor.dtype} {list(tensor.shape)}" for part, tensor in sorted(parts.items()))
    raise InputError(
        f"{module} is not a whole {readable_formats()} matrix: a scale is missing or misshapen, or the "
        f"format is another one. It has: {found}."
    )
