"""How the few-row kernel's work is cut into jobs, and what a block then needs."""

from typing import NamedTuple

from ltbind._formats.elements import F32
from ltbind._kernels import microscales
from ltbind._kernels.multiplication import Multiplication
from ltbind._kernels.shared_memory import shared_limit
from ltbind._runtime.arrays.views import ceil_div, round_up
from ltbind._runtime.device.context import Device
from ltbind._runtime.jit.parameters import parameters_of
from ltbind._runtime.plan.walk import WARP_SIZE

FILE = "_kernels/few_rows/few_rows.cu"

_TILE_COLUMNS, _TILE_ROWS = 16, 8  # of one product of the tensor cores
_MOST_ROWS = 32
_MOST_TILES = 4
_JOB_COST = 1.5  # of its x and its epilogue, in tiles of w
_STAGES = 2  # more only make the loads of x wait
_DRIVER_SHARED = 1 << 10  # bytes that the driver keeps in each block


def size(name: str) -> int:
    """A constant of the source."""
    return parameters_of(FILE, "few_rows").enumerators[name]


class JobTiling(NamedTuple):
    """The kernel's macros of these names."""

    tiles: int  # a job's, of 16 rows of w each
    rows: int  # a job's, of x
    warps: int
    stages: int
    resident: int  # the blocks that share a multiprocessor

    @property
    def columns(self) -> int:
        return _TILE_COLUMNS * self.tiles

    @property
    def threads(self) -> int:
        return WARP_SIZE * self.warps


def tiling_for(device: Device, product: Multiplication, batch: int, m: int) -> JobTiling:
    """The fastest that fits the shared memory, for so many batches of m rows."""
    if m > _TILE_ROWS // 2:
        rows = min(round_up(m, _TILE_ROWS), _MOST_ROWS)
    else:
        rows = 1 << (m - 1).bit_length()  # 1, 2 or 4
    lines = batch * ceil_div(m, rows)  # of jobs

    usual = _usual(device, product, lines, rows)
    alone = usual._replace(stages=1, resident=1)
    tilings = [usual, usual._replace(stages=1), alone]
    only_widens = product.dtype.bits == 16 and not product.has_coarse_blocks
    if only_widens and (product.b.is_microscaled or rows == _TILE_ROWS):  # as measured
        tilings = _evener(device, product, lines, usual) + tilings
    for tiling in tilings:
        of_block = launch_shared_bytes(product, tiling) + size("STATIC_SHARED") + _DRIVER_SHARED
        if tiling.resident * of_block <= shared_limit(device):
            return tiling
    return alone._replace(warps=4)


def _usual(device: Device, product: Multiplication, lines: int, rows: int) -> JobTiling:
    """As measured. Jobs of two tiles share their loads of x, but may leave the GPU partly idle."""
    tiles = lines * ceil_div(product.n, _TILE_COLUMNS)
    each = ceil_div(tiles, device.sm_count)  # for each multiprocessor

    if each == 1:  # pairs would leave half of it idle
        return JobTiling(tiles=1, rows=rows, warps=8, stages=_STAGES, resident=1)
    if each == 3 and not (product.has_coarse_blocks and rows > _TILE_ROWS):  # and here a quarter
        warps = 8 if rows <= _TILE_ROWS and not product.b.is_microscaled else 4
        return JobTiling(tiles=1, rows=rows, warps=warps, stages=_STAGES, resident=3)
    if each > 2 and rows in (8, 16):  # one block loads while the other is in its epilogue
        return JobTiling(tiles=2, rows=rows, warps=4, stages=_STAGES, resident=2)
    return JobTiling(tiles=2, rows=rows, warps=8, stages=_STAGES, resident=1)


def _evener(
    device: Device, product: Multiplication, lines: int, usual: JobTiling
) -> list[JobTiling]:
    """Those that give the busiest multiprocessor no more work than `usual` does, from the best.

    It sets the pace where widening takes the time, and not memory.
    """
    costs = {}
    for tiles in range(1, _MOST_TILES + 1):
        jobs = ceil_div(lines * ceil_div(product.n, tiles * _TILE_COLUMNS), device.sm_count)
        # Its eight warps are two blocks if these get as many jobs, since their epilogues overlap.
        resident = 1 if jobs % 2 else 2
        tiling = usual._replace(tiles=tiles, warps=8 // resident, resident=resident)
        costs[tiling] = jobs * (tiles + _JOB_COST)
    limit = next(cost for tiling, cost in costs.items() if tiling.tiles == usual.tiles)
    return sorted((tiling for tiling in costs if costs[tiling] <= limit), key=costs.__getitem__)


def struct_bytes(product: Multiplication, tiling: JobTiling) -> int:
    """The size of the kernel's `Shared`, which is needed before anything is compiled.

    The kernel gets it as SHARED_BYTES, and does not compile if it is wrong.
    """
    of_w = size("SPAN") // product.b.packing
    of_w += microscales.staged_bytes(microscales.block_width(product.b), size("SPAN"))
    stage = of_w * tiling.columns
    if not product.a.quantise_to:
        stage += size("SPAN") * tiling.rows * product.dtype.size
    if product.has_coarse_blocks:
        stage += size("STAGED_SCALE_BYTES")
    totals = F32.size * tiling.rows * (tiling.columns + size("TOTALS_PADDING"))
    return tiling.warps * (tiling.stages * stage + totals)


def launch_shared_bytes(product: Multiplication, tiling: JobTiling) -> int:
    """The values of an x that the kernel quantises follow `Shared`."""
    quantised_x = product.m * product.k if product.a.quantise_to else 0
    return struct_bytes(product, tiling) + quantised_x


def held_runs(product: Multiplication, tiling: JobTiling) -> int:
    """How many each thread takes of an x that the kernel quantises. Rows take whole spans."""
    if not product.a.quantise_to:
        return 0
    runs = product.m * round_up(product.k, size("SPAN")) // size("RUN")
    return ceil_div(runs, tiling.threads)
