"""Chooses the kernel and the tiles with which `x[batch, rows, columns]` is quantised."""

from typing import Any, NamedTuple

from ltbind._binding.library.errors import UnsupportedError
from ltbind._formats.elements import F64
from ltbind._formats.scalings import SQUARES, STRIPS, TENSOR, VECTOR, Scaling
from ltbind._runtime.arrays.views import (
    FULL_ALIGNMENT,
    Shape,
    View,
    alignment_of,
    ceil_div,
    round_up,
)
from ltbind._runtime.jit.launch import Defines, fixed

# A block of quantize_transposed.cu or quantize_both.cu takes a square of x. Each of its threads
# holds a span of runs, which lie across the span.
SQUARE_SIDE = 128
SQUARE_THREADS = 128
SPAN = 16

_RUN = 8  # neighbouring elements that a thread loads at once
_WARP = 32
_MOST_THREADS = 1024
_THREADS = 128  # of a block that has several tiles
_MOST_HELD_BYTES = 128  # of x, in a thread's registers
_USUAL_HELD = 4  # runs in a thread, once there are enough to fill the GPU
_SHARING_TILE = 8192  # elements, where tiles share a scale
_SMALL = 1 << 18  # elements, up to which a launch costs more than reading x again
_ENDLESS = 1 << 30  # more rows of tiles than the only batch has


class TileGrid(NamedTuple):
    """How x is cut. A tile has `height` by `width` elements, and lies under one scale."""

    height: int
    width: int
    batch: int
    down: int
    across: int

    @classmethod
    def of(cls, x: View, height: int, width: int) -> "TileGrid":
        batch, rows, columns = x.shape
        grid = cls(height, width, batch, ceil_div(rows, height), ceil_div(columns, width))
        if grid.size >= 1 << 31:
            raise UnsupportedError(
                f"quantize takes fewer than 2^31 scales and rows, and x has {grid.size}. Split it."
            )
        return grid

    @property
    def shape(self) -> Shape:
        return self.batch, self.down, self.across

    @property
    def size(self) -> int:
        return self.batch * self.down * self.across


class QuantizerLaunch(NamedTuple):
    """A kernel, which has its file's name, with the macros and parameters that say how x is cut."""

    kernel: str
    grid: TileGrid
    blocks: int
    threads: int
    defines: Defines
    constants: dict[str, Any]

    @property
    def file(self) -> str:
        return f"_kernels/quantize/{self.kernel}.cu"


def choose_launch(x: View, mode: Scaling, sm_count: int, *, measures: bool) -> QuantizerLaunch:
    """`measures` says whether the tiles look for their largest magnitudes."""
    if is_large_and_transposed(x) and suits_squares(x, mode):
        return _transposed(x, mode)
    grid = TileGrid.of(x, _tile_height(mode), _tile_width(x, mode, measures=measures))
    return _straight(x, grid, sm_count)


def is_small_tensor(x: View, mode: Scaling) -> bool:
    return mode is TENSOR and x.size <= _SMALL


def is_large_and_transposed(x: View) -> bool:
    """Whether its rows lie side by side, so that a thread can load a span of runs."""
    return has_whole_runs(x, axis=1) and x.shape[2] % SPAN == 0 and x.size > _SMALL


def suits_squares(x: View, mode: Scaling) -> bool:
    """Whether the kernels whose blocks take squares have this mode, and registers for this type."""
    return mode in (TENSOR, VECTOR, STRIPS, SQUARES) and x.dtype is not F64


def has_whole_runs(x: View, axis: int) -> bool:
    """Whether the runs along this axis are whole, contiguous and aligned."""
    other_strides = [step * x.dtype.size for i, step in enumerate(x.steps) if i != axis]
    aligned = alignment_of(x.alignment, *other_strides) == FULL_ALIGNMENT
    return aligned and x.strides[axis] == 1 and x.shape[axis] % _RUN == 0


def _transposed(x: View, mode: Scaling) -> QuantizerLaunch:
    """For a large x whose rows lie side by side."""
    grid = TileGrid.of(x, _tile_height(mode), SQUARE_SIDE)
    blocks = grid.batch * ceil_div(x.shape[1], SQUARE_SIDE) * grid.across
    constants = _constants(x, grid)
    return QuantizerLaunch("quantize_transposed", grid, blocks, SQUARE_THREADS, {}, constants)


def _straight(x: View, grid: TileGrid, sm_count: int) -> QuantizerLaunch:
    """For any strides. A team of threads takes a tile, and each of them holds some of its runs."""
    runs_across = ceil_div(grid.width, _RUN)
    runs = runs_across * grid.height
    held = _runs_held(x, runs, grid.size, sm_count)
    team = ceil_div(runs, held)
    if team > _WARP:
        team = threads = round_up(team, _WARP)
    else:
        team, threads = _next_power_of_two(team), _THREADS
    defines: Defines = {
        "HELD": held,
        "WIDE": int(has_whole_runs(x, axis=2)),
        "ACROSS": runs_across if grid.height > 1 else 0,
    }
    constants = _constants(x, grid) | {"team": team}

    if x.size > _SMALL:  # finding its place would otherwise take a thread longer than its work
        known = {"tile_rows": grid.height, "team": team}
        if grid.width == x.shape[2]:
            known["tiles_across"] = 1
        else:
            known["tile_columns"] = grid.width
        if grid.batch == 1 and grid.down < _ENDLESS:  # so that no size is compiled in
            constants |= {"tiles_down": _ENDLESS, "x_stride": (0, *x.strides[1:])}
            known |= {"tiles_down": _ENDLESS, "x_stride[0]": 0}
        defines |= fixed(known)
    blocks = ceil_div(grid.size * team, threads)
    return QuantizerLaunch("quantize", grid, blocks, threads, defines, constants)


def _tile_height(mode: Scaling) -> int:
    return max(mode.block.rows, 1)


def _tile_width(x: View, mode: Scaling, *, measures: bool) -> int:
    """A scale's block. A whole row is a tile only if one block must and can measure all of it."""
    if mode.splits_k:
        return mode.block.k
    columns, most_held = x.shape[2], _most_held(x)
    if measures and is_small_tensor(x, mode):
        return min(columns, _MOST_THREADS * min(_USUAL_HELD, most_held) * _RUN)
    if measures and mode is not TENSOR and columns <= _MOST_THREADS * most_held * _RUN:
        return columns
    return min(columns, _SHARING_TILE)


def _most_held(x: View) -> int:
    return _MOST_HELD_BYTES // (_RUN * x.dtype.size)


def _runs_held(x: View, runs: int, tiles: int, sm_count: int) -> int:
    """By each thread, of a tile's `runs`. While the GPU has threads to spare, each takes fewer."""
    needed = ceil_div(runs, _MOST_THREADS)
    most_useful = _most_held(x) if needed > 1 else min(_USUAL_HELD, _most_held(x))
    waves = tiles * runs // (sm_count * _MOST_THREADS)
    return _next_power_of_two(max(min(waves, most_useful, runs), needed))


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _constants(x: View, grid: TileGrid) -> dict[str, Any]:
    _, rows, columns = x.shape
    return {
        "x_stride": x.strides,
        "rows": rows,
        "columns": columns,
        "tile_rows": grid.height,
        "tile_columns": grid.width,
        "tiles_down": grid.down,
        "tiles_across": grid.across,
        "tiles": grid.size,
    }
