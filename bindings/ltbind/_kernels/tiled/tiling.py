"""The shapes of the tiled kernel's blocks, and the shared memory that they take."""

from typing import NamedTuple

from ltbind._kernels import microscales
from ltbind._kernels.multiplication import Multiplication
from ltbind._runtime.arrays.views import ceil_div, round_up

BLOCK_COLUMNS = 128  # of k, for each block scale

_WARP_THREADS, _WARPGROUP_THREADS = 32, 128
_WARP_PLACES, _WARPGROUP_PLACES = 16, 64  # of one product
_BARRIER_PAIR_BYTES = 16
_DRIVER_BYTES = 1 << 10  # of shared memory, for each block
_MOST_STAGES = 8
_LEG_STEPS, _MICRO_STAGES = 4, 2  # of hopper_microscales.cuh
_FEEDER_REGISTERS, _MOST_REGISTERS = 40, 255


class Operands(NamedTuple):
    """What a block's shared memory depends on, beyond its tiling."""

    x_bytes: int
    has_x_scales: bool
    has_blocks: bool  # other than microscales
    w_packing: int = 1
    micro_width: int = 0  # the values of w that share a microscale, if any

    @staticmethod
    def of(product: Multiplication) -> "Operands":
        return Operands(
            x_bytes=product.dtype.size,
            has_x_scales=bool(product.a.scales),
            has_blocks=product.has_coarse_blocks,
            w_packing=product.b.packing,
            micro_width=microscales.block_width(product.b),
        )

    def stage_bytes(self, tiling: "Tiling") -> int:
        """Of the values."""
        return tiling.step * (tiling.places // self.w_packing + tiling.rows * self.x_bytes)

    def microscale_bytes(self, places: int, k: int) -> int:
        return places * microscales.staged_bytes(self.micro_width, k)

    def row_scale_bytes(self, rows: int) -> int:
        return 4 * (rows if self.has_x_scales else 2)


class HopperTiling(NamedTuple):
    """`consumers` warpgroups each multiply `tiles` times 64 places by the `rows`."""

    rows: int
    consumers: int
    tiles: int = 1
    step: int = 128
    split: int = 1
    resident: int = 1

    @property
    def panel(self) -> int:
        return self.tiles * _WARPGROUP_PLACES

    @property
    def places(self) -> int:
        return self.consumers * self.panel

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * _WARPGROUP_THREADS

    @property
    def registers(self) -> int:
        """Of a consumer's thread, once the feeding warpgroup has given up its own."""
        even = (1 << 16) // (self.resident * self.threads) // 8 * 8
        return min(even + (even - _FEEDER_REGISTERS) // self.consumers // 8 * 8, _MOST_REGISTERS)

    def shared_bytes(self, operands: Operands, stages: int) -> int:
        """hopper.cu's `Shared` and the microscales. It asserts their size."""
        ring = stages * operands.stage_bytes(self)
        staged_row = self.consumers * _staged_row_bytes(self.panel)
        if self.split > 1:
            size = round_up(max(ring, self.rows * staged_row), 1024) + staged_row
        else:
            staged_rows = 32 if self.tiles == 1 and self.rows > 16 else 16
            size = ring + staged_rows * staged_row
        size += stages * (operands.row_scale_bytes(self.rows) + _BARRIER_PAIR_BYTES)
        leg = operands.microscale_bytes(self.places, _LEG_STEPS * self.step)
        micro_ring = _MICRO_STAGES * (leg + _BARRIER_PAIR_BYTES) if leg else 0
        return round_up(size, 1024) + micro_ring


class PortableTiling(NamedTuple):
    """Each warp multiplies `tiles` times 16 places by `warp_rows`, for one of `split` parts."""

    rows: int
    places: int
    tiles: int
    warp_rows: int
    step: int = 128
    split: int = 1
    resident: int = 2

    @property
    def panel(self) -> int:
        return self.places

    @property
    def threads(self) -> int:
        warps = self.places // (self.tiles * _WARP_PLACES) * (self.rows // self.warp_rows)
        return warps * self.split * _WARP_THREADS

    def shared_bytes(self, operands: Operands, stages: int) -> int:
        """portable.cu's `Shared` and the microscales. It asserts their size."""
        scale_blocks = self.step // BLOCK_COLUMNS if operands.has_blocks else 1
        stage = operands.stage_bytes(self)
        stage = round_up(stage + scale_blocks * operands.row_scale_bytes(self.rows), 128)
        parts = self.split * self.rows * _staged_row_bytes(self.panel)
        micro_stages = stages * operands.microscale_bytes(self.places, self.step)
        return round_up(max(stages * stage, parts), 128) + micro_stages


Tiling = HopperTiling | PortableTiling


def _staged_row_bytes(panel: int) -> int:
    return 4 * (panel + 4)


def stages_of(tiling: Tiling, operands: Operands, shared_limit: int) -> int:
    """As many as fit, given a multiprocessor's shared memory. A block needs at least two."""
    room = shared_limit // tiling.resident - _DRIVER_BYTES
    counts = range(_MOST_STAGES, 1, -1)
    return next((n for n in counts if tiling.shared_bytes(operands, n) <= room), 0)


def column_tiles(tiling: Tiling, product: Multiplication) -> int:
    """A gated tile has half as many columns, of half as many."""
    return ceil_div(product.n, tiling.places)


def most_row_tiles(tiling: Tiling, product: Multiplication) -> int:
    """In all batches, or for any sizes of the groups and the rows after them."""
    if product.groups is None:
        return product.batch * ceil_div(product.m, tiling.rows)
    stretches = min(product.groups.size + 1, product.m)
    return (product.m + stretches * (tiling.rows - 1)) // tiling.rows
