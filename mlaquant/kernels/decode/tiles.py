"""Packed weights as tiles for tensor cores: unpacked in registers, two codes at a time.

A sum does not care for the order of its terms. So where a tensor core expects a thread to hold certain columns, it is
given the codes of the thread's `own` words, and the inputs are shuffled to match.

Triton has no arithmetic on pairs of BF16. NVIDIA's GPUs get it as PTX (`native`), and others take each half alone.
"""

import torch
import triton
import triton.language as tl

from mlaquant.kernels.decode.bits import FP8_UNIT, widen_scale

OWN = tl.constexpr(4)
"""The words of a row that a thread reads at once, in products for many tokens."""
_FP4_LIFT = tl.constexpr(2.0**118)
"""The most that leaves E4M3's largest scale finite."""
_INT4_LIFT = tl.constexpr(2.0**111)
"""And FP16's."""


def is_native(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8


@triton.constexpr_function
def lift(format: str) -> float:
    """What sums over unpacked weights lack. NVFP4 lacks its global scale too, and so is exact in BF16."""
    return float({"nvfp4": 2.0**126 / _FP4_LIFT.value, "int4": 2.0**133 / _INT4_LIFT.value}.get(format, 1))


@triton.constexpr_function
def _both(half: int) -> int:
    return half * 0x10001 - (half >> 15 << 32)


@triton.jit
def _pair(words: tl.tensor, pair: tl.constexpr, format: tl.constexpr, native: tl.constexpr) -> tl.tensor:
    """Codes `pair` and `pair + n / 2` of n, as BF16: FP4 times 2^-126, and FP8 in `FP8_UNIT`.

    Integers stay integers, INT4's odd ones times 16. BF16 reads up to 255 as that many times 2^-133.
    """
    if format == "nvfp4":
        signs, sizes = (words << 8, words << 2) if pair < 2 else (words, words >> 6)
        if native:  # one instruction for two pairs, which the compiler would spread over the masks that follow
            mixed = tl.inline_asm_elementwise(
                "lop3.b32 $0, $1, $2, 0x88008800, 0xE4;", "=r,r,r", [signs, sizes], tl.int32, True, 1
            )
        else:
            mixed = signs & _both(0x8800) | sizes & _both(0x77FF)
        pairs = mixed << 4 * (1 - pair % 2) & _both(0x81C0)
    elif format == "fp8":
        signs, sizes = (words << 8, words << 4) if pair == 0 else (words, words >> 4)
        pairs = signs & _both(0x8000) | sizes & _both(0x07F0)
    elif format == "int8":
        pairs = words >> 8 * pair & _both(255)
    else:
        pairs = words >> 8 * (pair // 2) & _both(15 << 4 * (pair % 2))
    return pairs


@triton.constexpr_function
def _twice(power: float) -> int:
    """A power of two, of either sign, as a pair of BF16. As a tensor, it would send tiles through shared memory."""
    exponent = int(abs(power) * 2**127).bit_length() - 1
    return int(_both((power < 0) << 15 | exponent << 7))


@triton.jit
def _times(pairs: tl.tensor, factor: tl.constexpr) -> tl.tensor:
    product: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(product, "=r,r,r,r", [pairs, _twice(factor), _both(0x8000)], tl.int32, True, 1)


@triton.jit
def steps_of(scales: tl.tensor, format: tl.constexpr, native: tl.constexpr) -> tl.tuple:
    """For the codes of `_pair`: what even pairs are multiplied by, what odd ones are, and what is then added."""
    if native and format == "nvfp4":  # the bits twice, as `widen_scale` moves them
        even = _times(_times(scales.to(tl.int32) * 0x100010, 1 / FP8_UNIT), _FP4_LIFT)
        odd, offset = even, tl.full(even.shape, _both(0x8000), tl.int32)
    elif native and format == "int4":
        both = scales.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
        even, odd, offset = _times(both, _INT4_LIFT), _times(both, _INT4_LIFT / 16), _times(both, -8 / lift(format))
    elif format == "int4" or format == "int8":
        even = widen_scale(scales) / lift(format)
        odd, offset = (even / 16, -8 * even) if format == "int4" else (even, -128 * even)
    else:
        even = widen_scale(scales) * _FP4_LIFT if format == "nvfp4" else widen_scale(scales)
        odd, offset = even, tl.zeros_like(even)
    return even, odd, offset


@triton.jit
def _scaled(
    pairs: tl.tensor, steps: tl.tensor, offset: tl.tensor, format: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`steps` and `offset` are float32, or pairs too."""
    if steps.dtype == tl.int32:
        low, high = tl.inline_asm_elementwise(
            "{.reg .b32 p; fma.rn.bf16x2 p, $2, $3, $4; mov.b32 {$0, $1}, p;}",
            "=h,=h,r,r,r",
            [pairs, steps, offset],
            (tl.bfloat16, tl.bfloat16),
            True,
            1,
        )
    elif format == "int4" or format == "int8":
        low, high = (pairs & 255).to(tl.float32), (pairs >> 16).to(tl.float32)
        low, high = (low * steps + offset).to(dtype), (high * steps + offset).to(dtype)
    else:
        low, high = (pairs << 16).to(tl.float32, bitcast=True), (pairs & -65536).to(tl.float32, bitcast=True)
        if format == "fp8":
            low, high = low * (1 / FP8_UNIT), high * (1 / FP8_UNIT)
        low, high = (low * steps).to(dtype), (high * steps).to(dtype)
    return low, high


@triton.jit
def unpack_words(
    codes: tl.tensor,
    steps: tl.tuple,
    format: tl.constexpr,
    unit: tl.constexpr,
    dtype: tl.constexpr,
    native: tl.constexpr,
) -> tl.tensor:
    """[M, words, pair, half], with `steps_of` for each word. Joining keeps a word's weights in one thread."""
    even, odd, offset = steps
    lows, highs = (), ()
    for pair in tl.static_range(unit // 2):
        low, high = _scaled(_pair(codes, pair, format, native), odd if pair % 2 else even, offset, format, dtype)
        lows += (low,)
        highs += (high,)
    if unit == 8:
        lows = tl.join(lows[0], lows[2]), tl.join(lows[1], lows[3])
        highs = tl.join(highs[0], highs[2]), tl.join(highs[1], highs[3])
    values = tl.join(tl.join(lows[0], lows[1]), tl.join(highs[0], highs[1]))
    return tl.reshape(values, (codes.shape[0], codes.shape[1], unit // 2, 2))


@triton.jit
def unpack(
    codes: tl.tensor,
    scales: tl.tensor,
    format: tl.constexpr,
    unit: tl.constexpr,
    own: tl.constexpr,
    dtype: tl.constexpr,
    native: tl.constexpr,
) -> tl.tensor:
    """[M, columns], shuffled."""
    height: tl.constexpr = codes.shape[0]
    groups: tl.constexpr = scales.shape[1]
    by_group, by_word = steps_of(scales, format, native), ()
    for i in tl.static_range(3):
        repeated = tl.broadcast_to(by_group[i][:, :, None], (height, groups, codes.shape[1] // groups))
        by_word += (tl.reshape(repeated, codes.shape),)
    values = unpack_words(codes, by_word, format, unit, dtype, native)
    values = tl.reshape(values, (height, codes.shape[1] // (4 * own), 4, own * unit // 2, 2))  # thread, pair, half
    return tl.reshape(tl.permute(values, 0, 1, 3, 2, 4), (height, codes.shape[1] * unit))


@triton.jit
def shuffled(column: tl.tensor, unit: tl.constexpr, own: tl.constexpr) -> tl.tensor:
    """Where `shuffle` puts a column."""
    thread, word = column // (own * unit) % 4, column // unit % own
    half, pair = column // (unit // 2) % 2, column % (unit // 2)
    return column - column % (4 * own * unit) + (word * (unit // 2) + pair) * 8 + thread * 2 + half


@triton.jit
def shuffle(x: tl.tensor, unit: tl.constexpr, own: tl.constexpr) -> tl.tensor:
    """Inputs [N, columns] in the order of `unpack`."""
    stretches: tl.constexpr = x.shape[1] // (4 * own * unit)
    parts = tl.reshape(x, (x.shape[0], stretches, 4, own, 2, unit // 2))  # thread, word, half, pair
    return tl.reshape(tl.permute(parts, 0, 1, 3, 5, 2, 4), x.shape)
