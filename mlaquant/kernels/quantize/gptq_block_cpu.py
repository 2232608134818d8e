"""The solver's column loop for CPUs, in Numba. A vector's lanes hold the candidate scales; threads share the tiles."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from numpy import int32 as i32
from torch import Tensor

from mlaquant.formats import fp8, nvfp4
from mlaquant.formats.base import TINY
from mlaquant.formats.scheme import Scheme
from mlaquant.kernels.quantize.gptq_block_reference import Tiles
from mlaquant.kernels.quantize.pack_cpu import Array, bits_of, candidate, e2m1_code, from_bits, kernel
from mlaquant.kernels.simd import LANES, larger, load, multiply_add, shared_bits, smaller, splat, store

_INTEGER, _E2M1, _E4M3 = range(3)


@kernel
def _nearest(scaled: Any, kind: int, offset: Any) -> Any:
    """Adding and subtracting 1.5 times a large power of two rounds to nearest even, for either sign."""
    if kind == _E2M1:
        power = shared_bits(scaled, splat(np.inf))
        shift = smaller(larger(power, splat(1)), splat(4)) * splat(1.5 * 2**22)
        kept = smaller(larger(scaled, splat(-nvfp4.LARGEST)), splat(nvfp4.LARGEST))
    elif kind == _E4M3:
        kept = smaller(larger(scaled, splat(-fp8.LARGEST)), splat(fp8.LARGEST))
        shift = larger(shared_bits(kept, splat(np.inf)), splat(fp8.SMALLEST_NORMAL)) * splat(1.5 * 2**20)
    else:
        shift, kept = splat(1.5 * 2**23), smaller(larger(scaled, splat(-offset)), splat(offset - 1))
    return (kept + shift) - shift


@kernel
def _scale(ideal: Any, kind: int, choice: Any) -> Any:
    if kind == _E4M3:
        return from_bits(i32(bits_of(max(ideal * choice, f32(TINY))) & 0x7F800000))
    return candidate(ideal, kind == _E2M1, choice)


@kernel
def _code(value: Any, kind: int, offset: Any) -> Any:
    if kind == _E4M3:
        size = abs(value)
        code = i32(size * f32(512)) if size < f32(fp8.SMALLEST_NORMAL) else i32((bits_of(size) >> 20) - (120 << 3))
        return i32(code | (128 if value < 0 else 0))
    return e2m1_code(abs(value), value < 0) if kind == _E2M1 else i32(value + offset)


@kernel
def _add_rows(row: Array, first: int, shares: Array, matrix: Array, top: int, count: int) -> None:
    """row[first:] += shares[:count] @ matrix[top : top + count, first:], sixteen columns at a time."""
    width = len(row)
    for column in range(first, width, 2 * LANES):
        left, right, left2, right2 = load(row, column), load(row, column + LANES), splat(0), splat(0)
        for p in range(0, count - 1, 2):  # two rows, so that four sums hide the latency of each
            at, share, share2 = (top + p) * width + column, splat(shares[p]), splat(shares[p + 1])
            left = multiply_add(share, load(matrix, at), left)
            right = multiply_add(share, load(matrix, at + LANES), right)
            left2 = multiply_add(share2, load(matrix, at + width), left2)
            right2 = multiply_add(share2, load(matrix, at + width + LANES), right2)
        if count % 2:
            at, share = (top + count - 1) * width + column, splat(shares[count - 1])
            left = multiply_add(share, load(matrix, at), left)
            right = multiply_add(share, load(matrix, at + LANES), right)
        store(row, column, left + left2)
        store(row, column + LANES, right + right2)


@kernel
def _try_scales(
    row: Array,
    start: int,
    along: Array,
    costs: Array,
    kind: int,
    offset: Any,
    unit: Any,
    steps: Array,
    inverses: Array,
    residuals: Array,
    values: Array,
    totals: Array,
) -> None:
    """Round one group under every candidate, four columns at a time. The last three arguments take the results."""
    size, tries = residuals.shape
    width = len(row)
    for lane in range(0, tries, LANES):
        store(totals, lane, splat(0))
    for j in range(0, size, 4):
        column = start + j
        for lane in range(0, tries, LANES):
            x = splat(row[column]), splat(row[column + 1]), splat(row[column + 2]), splat(row[column + 3])
            for p in range(j):
                x = _spread(x, load(residuals, p * tries + lane), along, (start + p) * width + column)
            step, inverse, total = load(steps, lane), load(inverses, lane), load(totals, lane)
            for k in range(4):
                value = _nearest(x[k] * inverse, kind, offset)
                residual = multiply_add(value, splat(0) - step, x[k])
                x = _spread(x, residual, along, (column + k) * width + column)
                relative = residual * splat(unit)
                total = multiply_add(relative * relative, splat(costs[np.uintp(column + k)]), total)
                store(values, (j + k) * tries + lane, value)
                store(residuals, (j + k) * tries + lane, residual)
            store(totals, lane, total)


@kernel
def _spread(x: Any, residual: Any, along: Array, at: int) -> Any:
    return (
        multiply_add(residual, splat(along[np.uintp(at)]), x[0]),
        multiply_add(residual, splat(along[np.uintp(at + 1)]), x[1]),
        multiply_add(residual, splat(along[np.uintp(at + 2)]), x[2]),
        multiply_add(residual, splat(along[np.uintp(at + 3)]), x[3]),
    )


@kernel
def _gptq_block(
    targets: Array,
    down: Array,
    along: Array,
    costs: Array,
    global_scales: Array,
    kind: int,
    offset: Any,
    largest: Any,
    choices: Array,
    codes: Array,
    scales: Array,
) -> None:
    count, rows, width = targets.shape
    size, tries = width // scales.shape[2], len(choices)
    row, chosen = np.empty(width, f32), np.empty(size, f32)
    residuals, values = np.empty((size, tries), f32), np.empty((size, tries), f32)
    trials, totals = np.empty(tries, f32), np.empty(tries, f32)
    steps, inverses = np.empty(tries, f32), np.empty(tries, f32)
    for m in range(count):
        errors, feedback, prices, global_scale = targets[m], along[m], costs[m], global_scales[m]
        divisor = largest * global_scale
        for i in range(rows):
            for j in range(width):
                row[j] = errors[i, j]
            if down.size:
                _add_rows(row, 0, down[m, i], errors, 0, i)
            for group in range(width // size):
                start, amax = group * size, f32(0)
                for j in range(size):
                    amax = max(amax, abs(row[np.uintp(start + j)]))
                ideal = amax / divisor if amax > 0 else f32(1)
                for c in range(tries):
                    trials[c] = _scale(ideal, kind, choices[c])
                    steps[c] = trials[c] * global_scale
                    inverses[c] = f32(1) / steps[c]
                unit = f32(1) / max(amax, f32(TINY))
                _try_scales(
                    row, start, feedback, prices, kind, offset, unit, steps, inverses, residuals, values, totals
                )
                best, lowest = 0, totals[0]
                for c in range(tries):
                    best, lowest = c if totals[c] < lowest else best, min(totals[c], lowest)
                scales[m, i, group], step = trials[best], steps[best]
                for j in range(size):
                    value, chosen[j] = values[j, np.uintp(best)], residuals[j, np.uintp(best)]
                    errors[i, np.uintp(start + j)] -= value * step
                    codes[m, i, np.uintp(start + j)] = _code(value, kind, offset)
                _add_rows(row, start + size, chosen, feedback, start, size)


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count)


def gptq_block(tiles: Tiles, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """As `gptq_block_reference.gptq_block`."""
    count, rows, width = tiles.targets.shape
    codes = torch.empty(count, rows, width, dtype=torch.uint8)
    scales = torch.empty(count, rows, width // scheme.group_size)
    down = torch.empty(count, 0, 0) if tiles.down is None else tiles.down
    inputs = [x.numpy() for x in (tiles.targets, down, tiles.along.flatten(1), tiles.costs, tiles.global_scales)]
    outputs, choices = [codes.numpy(), scales.numpy()], np.array(scheme.format.gptq_candidates, f32)
    kind = {nvfp4.NVFP4: _E2M1, fp8.FP8: _E4M3}.get(scheme.format, _INTEGER)
    number = kind, f32(1 << scheme.format.bits - 1), f32(scheme.format.largest)

    def run(span: tuple[int, int]) -> None:
        part = slice(*span)
        _gptq_block(*(x[part] for x in inputs), *number, choices, *(x[part] for x in outputs))

    threads = torch.get_num_threads()
    list(_threads(threads).map(run, pairwise(count * i // threads for i in range(threads + 1))))
    return codes, scales
