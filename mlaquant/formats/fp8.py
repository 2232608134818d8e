"""FP8: E4M3 weights, multiplied by a scale for the tensor, for each row or for each block."""

from torch import Tensor

BLOCK = 128


def scale_grid(weight_shape: tuple[int, ...], scale_count: int) -> tuple[int, int] | None:
    """The rows and columns that this many scales form, if they fit the weight at all."""
    rows, columns = weight_shape
    grids = ((1, 1), (rows, 1), (-(-rows // BLOCK), -(-columns // BLOCK)))
    return next((grid for grid in grids if grid[0] * grid[1] == scale_count), None)


def decode(weight: Tensor, scales: Tensor) -> Tensor:
    """float32 [N, K] from scales in their grid. Blocks at the edges may be partial."""
    scales = scales.float()
    for axis, size in enumerate(weight.shape):
        if scales.shape[axis] not in (1, size):
            scales = scales.repeat_interleave(BLOCK, axis).narrow(axis, 0, size)
    return weight.float().mul_(scales)
