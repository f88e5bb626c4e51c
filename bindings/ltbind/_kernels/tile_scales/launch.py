"""Launches tile_scales.cu."""

from math import prod

from ltbind._binding.library.type_rules import SCALE_TILE_BLOCKS, SCALE_TILE_ROWS
from ltbind._runtime.arrays.views import FULL_ALIGNMENT, Shape, View, alignment_of, ceil_div
from ltbind._runtime.jit.launch import Kernel
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.walk import WARP_SIZE

_FILE = "_kernels/tile_scales/tile_scales.cu"
_THREADS = 256


def tiled_shape(scales: Shape) -> Shape:
    """That of the tiles of scales `[..., rows, blocks]`. Its last axis has one tile."""
    *batch, rows, blocks = scales
    counts = ceil_div(rows, SCALE_TILE_ROWS), ceil_div(blocks, SCALE_TILE_BLOCKS)
    return (*batch, *counts, SCALE_TILE_ROWS * SCALE_TILE_BLOCKS)


def tiles_in(memory: View, scales: Shape) -> View:
    """The tiles of scales of this shape, with which a vector of bytes starts."""
    shape = tiled_shape(scales)
    return memory.narrow(0, 0, prod(shape)).regroup(shape)


def add_tiling(builder: Builder, tiles: View, scales: View, seal: View | None = None) -> None:
    """Fill the dense `tiles` from `scales[batch, rows, blocks]`, which may have any strides.

    The kernel does nothing while the 4 bytes of `seal` are not all 0.
    """
    assert tiles.shape == tiled_shape(scales.shape) and tiles.is_dense()
    assert tiles.alignment == FULL_ALIGNMENT and scales.dtype.size == 1
    if not tiles.size:
        return
    _, rows, blocks = scales.shape
    _, tiles_down, tiles_across, _ = tiles.shape
    batch_stride, row_stride, block_stride = scales.steps
    row_alignment = alignment_of(scales.alignment, batch_stride, row_stride)
    tile_count = prod(tiles.shape[:-1])
    constants = {
        "batch_stride": batch_stride,
        "row_stride": row_stride,
        "block_stride": block_stride,
        "rows": rows,
        "blocks": blocks,
        "tiles_down": tiles_down,
        "tiles_across": tiles_across,
        "tile_count": tile_count,
        "has_words": block_stride == 1 and row_alignment >= SCALE_TILE_BLOCKS,
    }
    kernel = Kernel(builder.device, _FILE, "tile_scales", {})
    grid = ceil_div(tile_count * WARP_SIZE, _THREADS)
    arrays = {"tiles": tiles, "scales": scales, "seal": seal}
    builder.add(kernel.step(grid, _THREADS, arrays, constants))
