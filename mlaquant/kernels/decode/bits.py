"""FP4, FP8 and INT4 in Triton, by integer operations, so that cards without those types run them too.

A small float whose bits are moved to the low end of float32's exponent reads as its value times a power of two,
subnormals included.
"""

import triton
import triton.language as tl

from mlaquant.formats import fp8

FP4_UNIT, FP8_UNIT = tl.constexpr(2.0**-126), tl.constexpr(2.0**-120)
_FP4_BITS, _FP8_BITS = tl.constexpr(0x81C00000 - 2**32), tl.constexpr(0x87F00000 - 2**32)
_FP8_LARGEST = tl.constexpr(fp8.LARGEST)


@triton.jit
def unpack(words: tl.tensor, places: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """The float32 codes at some places in int32 words. FP4's are in `FP4_UNIT`, and FP8's in `FP8_UNIT`."""
    if format == "nvfp4":
        values = (((words << (28 - 4 * places)) >> 6) & _FP4_BITS).to(tl.float32, bitcast=True)
    elif format == "fp8":
        values = (((words << (24 - 8 * places)) >> 4) & _FP8_BITS).to(tl.float32, bitcast=True)
    else:
        values = ((words >> (4 * places)) & 15 | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    return values


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    """To float32. uint8 stands for E4M3."""
    if stored.dtype == tl.uint8:
        values = (((stored.to(tl.int32) << 24) >> 4) & _FP8_BITS).to(tl.float32, bitcast=True) * (1 / FP8_UNIT)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def widen_scale(stored: tl.tensor) -> tl.tensor:
    """As `widen`, for what is never negative in E4M3."""
    if stored.dtype == tl.uint8:
        values = (stored.to(tl.int32) << 20).to(tl.float32, bitcast=True) * (1 / FP8_UNIT)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """Ties go to even, and larger values saturate."""
    kept = tl.minimum(tl.abs(values), _FP8_LARGEST)
    power = tl.maximum(kept, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    shift = (power + (20 << 23)).to(tl.float32, bitcast=True)
    bits = (((kept + shift) - shift) * FP8_UNIT).to(tl.int32, bitcast=True) >> 20
    return (bits | tl.where(values < 0, 128, 0)).to(tl.uint8)
