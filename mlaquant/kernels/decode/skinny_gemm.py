"""Products of 4-bit experts that have a few tokens each. Weights go from memory straight into a warp's registers.

Nothing is staged in shared memory, and no warp waits for another: there are enough of them to hide the wait for memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlaquant.kernels.decode import tiles
from mlaquant.kernels.decode.launch import launch, pdl_wait
from mlaquant.kernels.decode.operands import Matrix

BLOCK_M = tl.constexpr(8)
"""The slots of a program, as many as the tensor cores' narrowest product has columns."""
_BLOCK_N = tl.constexpr(32)
_WARPS = tl.constexpr(2)
"""They take 128 columns each, in turn, so that together they read whole lines of the L2 cache."""
_BLOCK_K = tl.constexpr(128 * _WARPS.value)
_THREADS = tl.constexpr(32 * _WARPS.value)


@triton.jit
def _stacked(parts: tl.tuple) -> tl.tensor:
    """Four tensors along two new last axes, each entry in its thread."""
    return tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))


@triton.jit
def _load_words(places: tl.tensor, native: tl.constexpr) -> tl.tensor:
    """[threads, 4]. On NVIDIA's GPUs, it also brings the next turn's into the L2 cache."""
    if native:  # volatile, or the compiler puts off half of a turn's loads until it has used the others
        load: tl.constexpr = "ld.volatile.global.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4];"
        words = tl.inline_asm_elementwise(load, "=r,=r,=r,=r,l", [places.to(tl.int64)], (tl.int32,) * 4, True, 1)
        words = tl.reshape(_stacked(words), (_THREADS, 4))
    else:
        words = tl.load(places[:, None] + tl.arange(0, 4))
    return words


@triton.jit
def _operand(values: tl.tensor, k_width: tl.constexpr) -> tl.tensor:
    """From each thread's [word, pair, half, part] to [warps, parts * 8, 128], without a move between threads.

    The first product takes from both halves of a thread's words, so that it need not wait twice for inputs.
    """
    parts: tl.constexpr = values.numel // (_THREADS * 32)
    values = tl.permute(tl.reshape(values, (_THREADS, 2, 8, 2 * parts)), 0, 2, 1, 3)
    values = tl.reshape(values, (_WARPS, 8, 4, 32 // k_width, k_width, parts))
    return tl.reshape(tl.permute(values, 0, 5, 1, 3, 2, 4), (_WARPS, parts * 8, 128))


@triton.jit
def _skinny_gemm(
    results: tl.tensor,
    inputs: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor,
    blocks: tl.tensor,
    token_stride: int,
    slot_stride: int,
    slots: tl.constexpr,
    height: tl.constexpr,
    columns: tl.constexpr,
    format: tl.constexpr,
    group: tl.constexpr,
    gated: tl.constexpr,
    native: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """A program takes 32 rows for one block of slots. In a turn, a thread has 32 columns of four rows and one slot."""
    outputs: tl.constexpr = _BLOCK_N // (1 + gated)
    width: tl.constexpr = height // (1 + gated)
    own_scales: tl.constexpr = max(1, 32 // group)
    k_width: tl.constexpr = 8 if format == "nvfp4" else 4  # neighbours in a thread: Triton goes by the narrowest load
    thread = tl.arange(0, _THREADS)
    row, column = thread % 32 // 4, (thread // 32 * 4 + thread % 4) * 32
    blocks += tl.program_id(1) * (1 + BLOCK_M)
    pdl_wait(pdl)
    index, slot = tl.load(blocks), tl.load(blocks + 1 + row)
    if index < 0:
        return
    lowest = index.to(tl.int64) * height + tl.program_id(0) * outputs
    data += lowest * (columns // 8) + row * (columns // 8) + column // 8
    place = tl.max_contiguous(row * (columns // group) + column // group, 1)
    scales += lowest * (columns // group) + tl.multiple_of(place, own_scales)
    source = inputs + slot // slots * token_stride + slot % slots * slot_stride + column
    factor = tiles.lift(format) * (1.0 if global_scales is None else tl.load(global_scales + index))

    acc = tl.zeros((_WARPS, _BLOCK_N, BLOCK_M), tl.float32)
    for start in tl.range(0, columns, _BLOCK_K, num_stages=1):
        fetched, read, weights = (), (), ()
        for part in tl.static_range(3, -1, -1):
            further = part % 2 * 8 + part // 2 * (width if gated else 16)
            codes = _load_words(data + (further * columns + start) // 8, native)
            places = scales + tl.multiple_of(start // group, _BLOCK_K // group) + further * (columns // group)
            fetched += ((codes, tl.load(places[:, None] + tl.arange(0, own_scales))),)
        for word in tl.static_range(4):
            read += (tl.load(source[:, None] + start + word * 8 + tl.arange(0, 8), (slot >= 0)[:, None], 0.0),)
        for part in tl.static_range(3, -1, -1):
            codes, stored = fetched[part]
            for _ in tl.static_range(3 - own_scales):
                stored = tl.interleave(stored, stored)
            steps = tiles.steps_of(stored, format, native)
            weights += (tiles.unpack_words(codes, steps, format, 8, inputs.dtype.element_ty, native),)
        x = tl.permute(tl.reshape(_stacked(read), (_THREADS, 2, 4, 4)), 0, 3, 2, 1)
        acc = tl.dot(_operand(_stacked(weights), k_width), tl.permute(_operand(x, k_width), 0, 2, 1), acc)

    result = tl.sum(acc, 0) * factor
    if gated:
        gate, up = tl.split(tl.permute(tl.reshape(result, (2, outputs, BLOCK_M)), 1, 2, 0))
        result = gate * tl.sigmoid(gate) * up
    kept = tl.load(blocks + 1 + tl.arange(0, BLOCK_M)[None, :])
    targets = results + kept.to(tl.int64) * width + tl.program_id(0) * outputs + tl.arange(0, outputs)[:, None]
    tl.store(targets, result.to(results.dtype.element_ty), kept >= 0)


def skinny_gemm_supports(matrix: Matrix, slots: int) -> bool:
    """Whether `skinny_gemm` takes this stack, and is the faster for so many slots in all."""
    count, height, columns = matrix.shape
    is_even = height % _BLOCK_N.value == 0 and columns % _BLOCK_K.value == 0 and matrix.group in (16, 32, 64, 128)
    return matrix.format in ("nvfp4", "int4") and is_even and slots <= BLOCK_M.value * count


def skinny_gemm(results: Tensor, inputs: Tensor, matrix: Matrix, blocks: Tensor, gated: bool = False) -> None:
    """`inputs` is [tokens, slots, K], not shuffled. `blocks` are from `align_block_size`."""
    _, height, columns = matrix.shape
    launch(
        _skinny_gemm,
        (height // _BLOCK_N.value, len(blocks)),
        results,
        inputs,
        matrix.data,
        matrix.scales,
        matrix.global_scales,
        blocks,
        *inputs.stride()[:2],
        inputs.shape[1],
        height,
        columns,
        matrix.format,
        matrix.group,
        gated,
        tiles.is_native(results.device),
        num_warps=_WARPS.value,
    )
