"""The solver's column loop for GPUs, in Triton. One warp takes a tile, with every candidate scale in its registers.

This is for large groups, of which a tile's row has too few for `gptq_wavefront_gpu`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlaquant.formats.base import TINY
from mlaquant.formats.scheme import Scheme
from mlaquant.kernels.quantize import gptq_wavefront_gpu
from mlaquant.kernels.quantize.gptq_block_reference import Tiles
from mlaquant.kernels.quantize.pack_gpu import candidate, code_of, nearest_signed, number_of, on_device

_TINY = tl.constexpr(TINY)
_BLOCK = tl.constexpr(16)
"""The columns in registers at once. Their feedback reaches the rest of a group in one step."""


@triton.jit(do_not_specialize=["rows", "run"])
def _gptq_block(
    targets: tl.tensor,
    down: tl.tensor,
    along: tl.tensor,
    costs: tl.tensor,
    global_scales: tl.tensor,
    choices: tl.tensor,
    scratch: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: int,
    run: int,
    kind: tl.constexpr,
    largest: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    tries: tl.constexpr,
    two_sided: tl.constexpr,
) -> None:
    """A program takes `run` rows of a tile. Its scratch holds the row, and each candidate's residuals and values."""
    tile = tl.program_id(0).to(tl.int64)
    block, every, in_group = tl.arange(0, _BLOCK), tl.arange(0, width), tl.arange(0, size)
    trial = tl.arange(0, tries)
    targets, codes = targets + tile * rows * width, codes + tile * rows * width
    along, costs, scales = along + tile * width * width, costs + tile * width, scales + tile * rows * (width // size)
    pending = scratch + (tile * tl.num_programs(1) + tl.program_id(1)) * (width + 2 * tries * size)
    residuals, values = pending + width, pending + width + tries * size
    global_scale, choice = tl.load(global_scales + tile), tl.load(choices + trial)
    divisor = global_scale * largest

    i = tl.program_id(1) * run
    last = tl.minimum(i + run, rows)
    while i < last:
        row = tl.load(targets + i * width + every)
        if two_sided:
            first = 0
            while first < i:
                earlier = first + block
                shares = tl.load(down + (tile * rows + i) * rows + earlier, mask=earlier < i, other=0)
                errors = tl.load(targets + earlier[:, None] * width + every, mask=earlier[:, None] < i, other=0)
                row += tl.sum(shares[:, None] * errors, 0)
                first += _BLOCK

        for start in range(0, width, size):
            tl.store(pending + every, row)
            tl.debug_barrier()
            amax = tl.max(tl.abs(tl.load(pending + start + in_group)))
            scale = candidate(tl.zeros_like(choice) + tl.where(amax > 0, amax / divisor, 1.0), choice, kind)
            step = (scale * global_scale)[:, None]
            inverse, unit, total = 1.0 / step, 1.0 / tl.maximum(amax, _TINY), tl.zeros_like(choice)
            for part in range(0, size, _BLOCK):
                columns = start + part + block[None, :]
                x = tl.load(pending + columns) + tl.zeros((tries, _BLOCK), tl.float32)
                for before in range(0, part, _BLOCK):
                    for p in tl.static_range(_BLOCK):
                        residual = tl.load(residuals + trial[:, None] * size + before + p)
                        x += residual * tl.load(along + (start + before + p) * width + columns)
                for j in tl.static_range(_BLOCK - 1):
                    column = tl.sum(tl.where(block[None, :] == j, x, 0), 1, keep_dims=True)
                    residual = column - nearest_signed(column * inverse, kind, largest) * step
                    x += residual * tl.load(along + (start + part + j) * width + columns)
                # No column changes after its own turn, so all can be rounded again at once.
                value = nearest_signed(x * inverse, kind, largest)
                x -= value * step
                total += tl.sum((x * unit) * (x * unit) * tl.load(costs + columns), 1)
                tl.store(residuals + trial[:, None] * size + part + block, x)
                tl.store(values + trial[:, None] * size + part + block, value)
                tl.debug_barrier()

            best = tl.argmin(total, 0)
            best_scale = tl.sum(tl.where(trial == best, scale, 0))
            chosen, place = tl.load(values + best * size + in_group), i * width + start + in_group
            tl.store(scales + i * (width // size) + start // size, best_scale)
            code = code_of(chosen, kind, largest)
            tl.store(codes + place, code.to(tl.uint8))
            error = tl.load(targets + place) - chosen * (best_scale * global_scale)
            if size < width:
                for part in range(0, size, _BLOCK):
                    kept = tl.load(residuals + best * size + part + block)
                    row += tl.sum(kept[:, None] * tl.load(along + (start + part + block[:, None]) * width + every), 0)
            tl.debug_barrier()
            tl.store(targets + place, error)
        tl.debug_barrier()
        i += 1


def gptq_block(tiles: Tiles, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """As `gptq_block_reference.gptq_block`."""
    if scheme.group_size <= gptq_wavefront_gpu.LARGEST_GROUP:
        return gptq_wavefront_gpu.gptq_block(tiles, scheme)
    count, rows, width = tiles.targets.shape
    size, two_sided = scheme.group_size, tiles.down is not None
    codes = torch.empty_like(tiles.targets, dtype=torch.uint8)
    scales = tiles.targets.new_empty(count, rows, width // size)
    run = rows if two_sided else max(1, min(16, count * rows // 4096))
    choices, grid = on_device(scheme.format.gptq_candidates, codes.device), (count, triton.cdiv(rows, run))
    scratch = scales.new_empty(*grid, width + 2 * len(choices) * size)
    with torch.cuda.device_of(codes):
        _gptq_block[grid](
            *tiles,
            choices,
            scratch,
            codes,
            scales,
            rows,
            run,
            *number_of(scheme),
            size,
            width,
            len(choices),
            two_sided,
            num_warps=1,
        )
    return codes, scales
