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
FP4_UNIT = tl.constexpr(2.0**-126 * _FP4_LIFT.value)
"""Of unpacked NVFP4, which is exact in BF16, since the global scale is left for the end."""


def is_native(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8


@triton.constexpr_function
def _both(half: int) -> int:
    return half * 0x10001 - (half >> 15 << 32)


@triton.jit
def _pair(words: tl.tensor, pair: tl.constexpr, format: tl.constexpr, native: tl.constexpr) -> tl.tensor:
    """Codes `pair` and `pair + n / 2` of n, as BF16: FP4 times 2^-126, FP8 in `FP8_UNIT`, and INT4 plus 136.

    INT8's stay integers.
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
        pairs = words >> 4 * pair & _both(15) | _both(0x4300)
    return pairs


@triton.jit
def _scaled(
    pairs: tl.tensor, steps: tl.tensor, format: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`steps` are float32, or pairs too."""
    if steps.dtype == tl.int32:
        centring: tl.constexpr = "mov.b32 p, $2;" if format == "nvfp4" else "fma.rn.bf16x2 p, $2, one, offset;"
        low, high = tl.inline_asm_elementwise(
            "{.reg .b32 p, one, offset, zero; mov.b32 one, 0x3F803F80; mov.b32 offset, 0xC308C308; "
            "mov.b32 zero, 0x80008000;" + centring + "fma.rn.bf16x2 p, p, $3, zero; mov.b32 {$0, $1}, p;}",
            "=h,=h,r,r",
            [pairs, steps],
            (tl.bfloat16, tl.bfloat16),
            True,
            1,
        )
    elif format == "int8":
        low, high = ((pairs & 255) - 128).to(tl.float32), ((pairs >> 16) - 128).to(tl.float32)
        low, high = (low * steps).to(dtype), (high * steps).to(dtype)
    else:
        low, high = (pairs << 16).to(tl.float32, bitcast=True), (pairs & -65536).to(tl.float32, bitcast=True)
        if format == "int4":
            low, high = low - 136, high - 136
        elif format == "fp8":
            low, high = low * (1 / FP8_UNIT), high * (1 / FP8_UNIT)
        low, high = (low * steps).to(dtype), (high * steps).to(dtype)
    return low, high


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
    """[M, columns], shuffled. Joining keeps a word's weights in one thread."""
    height: tl.constexpr = codes.shape[0]
    if native and format == "nvfp4":  # the bits twice, as `widen_scale` moves them, times 2^120 and `_FP4_LIFT`
        steps = tl.inline_asm_elementwise(
            "{.reg .b32 unit, lift, zero; mov.b32 unit, 0x7B807B80; mov.b32 lift, 0x7A807A80; mov.b32 zero, 0x80008000;"
            "fma.rn.bf16x2 $0, $1, unit, zero; fma.rn.bf16x2 $0, $0, lift, zero;}",
            "=r,r",
            [scales.to(tl.int32) * 0x100010],
            tl.int32,
            True,
            1,
        )
    elif native and format == "int4":
        steps = widen_scale(scales)
        steps = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,r", [steps], tl.int32, True, 1)
    else:
        steps = widen_scale(scales) * _FP4_LIFT if format == "nvfp4" else widen_scale(scales)
    steps = tl.broadcast_to(steps[:, :, None], (height, steps.shape[1], codes.shape[1] // steps.shape[1]))
    lows, highs = (), ()
    for pair in tl.static_range(unit // 2):
        low, high = _scaled(_pair(codes, pair, format, native), tl.reshape(steps, codes.shape), format, dtype)
        lows += (low,)
        highs += (high,)
    if unit == 8:
        lows = tl.join(lows[0], lows[2]), tl.join(lows[1], lows[3])
        highs = tl.join(highs[0], highs[2]), tl.join(highs[1], highs[3])
    values = tl.join(tl.join(lows[0], lows[1]), tl.join(highs[0], highs[1]))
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
