"""The layouts of GPTQ and of AWQ's GEMM kernel, which are read but not written.

Both hold a matrix transposed, as `qweight`. Its `scales` and `qzeros` have a row for each group of inputs, and a weight
is (code - zero) * scale. GPTQ packs codes along the inputs, and AWQ along the outputs.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from mlaquant.formats.base import FLOAT_SCALES, Format, Load, Parts, Shape
from mlaquant.formats.integer import WORD
from mlaquant.formats.packing import unpack_codes
from mlaquant.formats.scheme import Scheme
from mlaquant.utils.errors import InputError
from mlaquant.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

    from mlaquant.formats.layouts import Packed
    from mlaquant.formats.tensors import TensorRef

CODES, SCALES, ZEROS, GROUPS = "qweight", "scales", "qzeros", "g_idx"
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble of a word that each of eight outputs takes."""


class Gptq(Format):
    """`g_idx`, where there is one, gives each input's group. Under act-order, a group's inputs lie apart."""

    number_type = "int"
    group_axis = 0
    signed_scales = True

    def __init__(self, bits: int, zero_offset: int, declared_group: int) -> None:
        """The first version of the layout stores its zeros less one."""
        self.bits, self.name = bits, f"gptq int{bits}"
        self._zero_offset, self._declared_group = zero_offset, declared_group

    def widths(self) -> list[Format]:
        """The formats that a checkpoint may mix with this one. A matrix's shapes tell them apart."""
        return [_gptq(bits, self._zero_offset, self._declared_group) for bits in range(2, 9)]

    def parts(self, module: str, shape: Shape, scheme: Scheme) -> Parts:
        raise NotImplementedError

    def recognise(self, codes: TensorRef, scales: TensorRef, others: Mapping[str, TensorRef]) -> Shape | None:
        if codes.dtype != "I32" or scales.dtype not in FLOAT_SCALES or len(scales.shape) != 2 or not scales.numel:
            return None
        (groups, rows), columns = scales.shape, self._inputs(codes.shape, scales.shape[1])
        found = {part: (tensor.dtype, tensor.shape) for part, tensor in others.items()}
        zeros = {ZEROS: ("I32", (groups, rows * self.bits / WORD))}
        fits = found == zeros | {GROUPS: ("I32", (columns,))} or (found == zeros and self._group(columns, groups))
        return (rows, columns) if columns and fits else None

    def decode(self, weight: Packed, load: Load) -> Tensor:
        scales, columns = load(weight.scales).float(), weight.shape[1]
        zeros = ((self._by_output(load(weight.others[ZEROS])) + self._zero_offset) & (1 << self.bits) - 1).float()
        if stored := weight.others.get(GROUPS):
            groups = load(stored).long()
            if groups.min() < 0 or groups.max() >= len(scales):
                raise InputError(f"{stored.name} names groups beyond the {len(scales)} that have scales.")
        else:
            groups = torch.arange(columns, device=scales.device) // self._group(columns, len(scales))
        return self._codes(load(weight.codes)).float().sub_(zeros[groups].T).mul_(scales[groups].T).contiguous()

    def _group(self, columns: int, groups: int) -> int:
        """The size of a matrix's groups, or 0. Only the config's may leave a partial one at the end."""
        if self._declared_group > 0 and -(-columns // self._declared_group) == groups:
            return self._declared_group
        return 0 if columns % groups else columns // groups

    def _inputs(self, codes: Shape, rows: int) -> int:
        """Of a matrix whose codes have this shape, or 0 if none has."""
        columns, spare = divmod(codes[0] * WORD, self.bits)
        return 0 if spare or codes[1] != rows else columns

    def _by_output(self, words: Tensor) -> Tensor:
        return unpack_codes(words.view(torch.uint8), self.bits)

    def _codes(self, words: Tensor) -> Tensor:
        """uint8 [N, K]"""
        return unpack_codes(words.T.clone(memory_format=torch.contiguous_format).view(torch.uint8), self.bits)


class Awq(Gptq):
    def __init__(self, declared_group: int) -> None:
        super().__init__(4, 0, declared_group)
        self.name = "awq int4"

    def widths(self) -> list[Format]:
        return [self]

    def _inputs(self, codes: Shape, rows: int) -> int:
        return codes[0] if 8 * codes[1] == rows else 0

    def _by_output(self, words: Tensor) -> Tensor:
        return super()._by_output(words).reshape(len(words), -1, 8)[..., _AWQ_PLACES].flatten(1)

    def _codes(self, words: Tensor) -> Tensor:
        return self._by_output(words).T


_gptq, _awq = cache(Gptq), cache(Awq)


def declared_layout(config: Mapping[str, Any]) -> Gptq | None:
    """One format of the layout that a quantization config declares, if it is one of these, for weights alone."""

    def word(*keys: str, default: str) -> str:
        return str(next(filter(None, map(config.get, keys)), default)).lower()

    method, group = word("quant_method", default=""), config.get("group_size")
    group = group if isinstance(group, int) else 0
    if method == "gptq" and not config.get("is_marlin_format"):
        offset = {"gptq": 1, "gptq_v2": 0}.get(word("checkpoint_format", "format", default="gptq"))
        return None if offset is None else _gptq(4, offset, group)
    if method == "awq":
        return _awq(group) if word("version", "format", default="gemm") == "gemm" else None
    integers = word("data_type", default="int") == "int" and word("act_bits", default="16") in ("16", "32")
    if method.endswith("auto-round") and integers:
        packing = word("packing_format", "backend", default="auto_round:auto_gptq")
        offset = int("gptq" in packing and "gptqmodel" not in packing)
        return _awq(group) if "awq" in packing else _gptq(4, offset, group)
    return None
