"""The decode kernels' products on a CPU, in Numba, straight from the packed bytes, and attention for many rows."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy import float32 as f32
from torch import Tensor

from mlaquant.kernels.decode import unpack_cpu
from mlaquant.kernels.decode.operands import AttentionMetadata, AttentionOutput, KVCache, Matrix
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.kernels.quantize.pack_cpu import Array
from mlaquant.kernels.simd import LANES, splat, store

FEW_TOKENS = 8
"""Up to this many, our own loop multiplies. For more, torch's product is faster."""
_MANY_ROWS = 16
"""From this many in a decode step, our own loop attends."""
_LOOP_CHUNK_WEIGHTS, _TORCH_CHUNK_WEIGHTS = 2**12, 2**19
"""The weights that are unpacked at once, for our loop and for torch."""
_THREAD_WEIGHTS = 2**21
"""The least work that is worth handing to a thread."""
_NVFP4, _INT4, _INT8, _FP8, _BF16 = range(5)
_KINDS = {"nvfp4": _NVFP4, "int4": _INT4, "int8": _INT8, "fp8": _FP8, "plain": _BF16}
_E4M3 = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().numpy()


@njit(nogil=True, cache=True, error_model="numpy")
def _unpack(packed: Any, first: int, chunk: Array) -> None:
    """Dequantize the rows from `first` on into `chunk`, in float32."""
    kind, data, scales, group, global_scale = packed
    width, run = chunk.shape[1] // LANES, group // LANES
    for n in range(first, first + len(chunk)):
        source, target = n * width, (n - first) * width
        if kind == _BF16:
            for i in range(width):
                store(chunk, LANES * (target + i), unpack_cpu.bf16(data, source + i))
        elif kind == _NVFP4:
            for g in range(width // 2):
                scale = splat(_E4M3[np.uint8(scales[n, g])] * global_scale)
                for i in (2 * g, 2 * g + 1):
                    store(chunk, LANES * (target + i), unpack_cpu.e2m1(data, source + i) * scale)
        else:
            for g in range(scales.shape[1]):
                scale = splat(f32(scales[n, g]))
                for i in range(g * run, min(g * run + run, width)):
                    if kind == _INT4:
                        codes = unpack_cpu.int4(data, source + i)
                    elif kind == _INT8:
                        codes = unpack_cpu.int8(data, source + i)
                    else:
                        codes = unpack_cpu.e4m3(data, source + i)
                    store(chunk, LANES * (target + i), codes * scale)


# No "nnan": a NaN in a checkpoint must reach the logits.
@njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _multiply(packed: Any, start: int, end: int, inputs: Array, results: Array) -> None:
    tokens, columns = inputs.shape
    chunk = np.empty((max(1, _LOOP_CHUNK_WEIGHTS // columns), columns), f32)
    for first in range(start, end, len(chunk)):
        count = min(len(chunk), end - first)
        _unpack(packed, first, chunk[:count])
        for t in range(tokens):
            for n in range(count):
                total = f32(0)
                for k in range(columns):
                    total += chunk[n, k] * inputs[t, k]
                results[t, first + n] = total


@njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _attend(queries: Array, blocks: Array, table: Array, lengths: Array, results: Array, lse: Array) -> None:
    """Each token has a row of `table`. `blocks` [blocks, slots, KV heads, width] is read in place."""
    (tokens, heads, scored), (_, size, groups, width) = queries.shape, blocks.shape
    for t in range(tokens):
        scores = np.empty((heads, lengths[t]), f32)
        for s in range(lengths[t]):
            for h in range(heads):
                key, query = blocks[table[t, s // size], s % size, h * groups // heads, width - scored :], queries[t, h]
                total = f32(0)
                for d in range(scored):
                    total += key[d] * query[d]
                scores[h, s] = total
        for h in range(heads if lengths[t] else 0):
            top = scores[h].max()
            shares = np.exp(scores[h] - top)
            scores[h], lse[t, h] = shares / shares.sum(), top + np.log(shares.sum())
        for s in range(lengths[t]):
            for h in range(heads):
                value, result = blocks[table[t, s // size], s % size, h * groups // heads], results[t, h]
                share = scores[h, s]
                for d in range(len(result)):
                    result[d] += share * value[d]


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "mlaquant-product")


def _is_supported(matrix: Matrix) -> bool:
    if matrix.format == "plain":
        return matrix.data.dtype == torch.bfloat16 and matrix.shape[2] % LANES == 0
    return matrix.format != "nvfp4" or matrix.group == 2 * LANES


def _packed(matrix: Matrix, index: int) -> tuple[Any, ...]:
    scales = torch.empty(0, 0, device="cpu") if matrix.scales is None else matrix.scales[index]
    scales = scales if matrix.format == "nvfp4" else scales.float()
    data = matrix.data[index].contiguous().view(torch.uint8).numpy()
    global_scale = f32(1 if matrix.global_scales is None else matrix.global_scales[index].item())
    return _KINDS[matrix.format], data, scales.contiguous().numpy(), matrix.group, global_scale


class CpuKernels(ReferenceKernels):
    def __init__(self) -> None:
        super().__init__(torch.float32)

    def attend(
        self,
        queries: Tensor,
        q_latent: Tensor | None,
        cache: KVCache,
        metadata: AttentionMetadata,
        scale: float,
        sinks: Tensor | None = None,
    ) -> AttentionOutput:
        """The reference takes a sequence at a time, and with many short ones mostly waits for Python."""
        is_plain = sinks is None and metadata.window_starts is None and cache.entries.dtype == torch.float32
        if len(queries) < _MANY_ROWS or metadata.q_tile > 1 or not is_plain:
            return super().attend(queries, q_latent, cache, metadata, scale, sinks)
        whole = torch.cat([queries] if q_latent is None else [q_latent, queries], -1).float() * scale
        output = AttentionOutput(
            whole.new_zeros(*whole.shape[:2], cache.v_dim), whole.new_full(whole.shape[:2], -torch.inf)
        )
        blocks, threads = cache.entries.unflatten(0, (-1, metadata.block_size)).numpy(), torch.get_num_threads()
        by_token = whole, metadata.block_table[metadata.rows], metadata.seq_lens, *output
        parts = zip(*([x.numpy() for x in tensor.contiguous().chunk(threads)] for tensor in by_token), strict=True)
        list(_pool(threads).map(lambda part: _attend(part[0], blocks, *part[1:]), parts))
        return output

    def multiply(self, inputs: Tensor, matrix: Matrix, index: int) -> Tensor:
        if not _is_supported(matrix):
            return super().multiply(inputs, matrix, index)
        (_, rows, columns), packed = matrix.shape, _packed(matrix, index)
        if len(inputs) > FEW_TOKENS:
            # The results' order in memory decides which operand MKL copies. For few tokens, the weights cost too much.
            transposed = (
                inputs.new_empty(rows, len(inputs)) if len(inputs) < 64 else inputs.new_empty(len(inputs), rows).T
            )
            chunk = inputs.new_empty(min(rows, max(1, _TORCH_CHUNK_WEIGHTS // columns)), columns)
            for first in range(0, rows, len(chunk)):
                _unpack(packed, first, (used := chunk[: rows - first]).numpy())
                torch.mm(used, inputs.T, out=transposed[first : first + len(used)])
            return transposed.T.contiguous()

        results = inputs.new_empty(len(inputs), rows)
        arrays, threads = (inputs.contiguous().numpy(), results.numpy()), torch.get_num_threads()
        parts = max(1, min(threads, rows * columns // _THREAD_WEIGHTS))
        own, *others = ((rows * i // parts, rows * (i + 1) // parts) for i in range(parts))
        pending = [_pool(threads).submit(_multiply, packed, *span, *arrays) for span in others]
        _multiply(packed, *own, *arrays)
        for each in pending:
            each.result()
        return results
