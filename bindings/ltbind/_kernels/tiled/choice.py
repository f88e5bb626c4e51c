"""Picks the tiling of a product."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, erfc, exp, sqrt
from typing import NamedTuple

from ltbind._formats.elements import FP8
from ltbind._kernels.multiplication import Multiplication
from ltbind._kernels.shared_memory import shared_limit
from ltbind._kernels.tiled.tiling import HopperTiling, Operands, PortableTiling, Tiling, stages_of
from ltbind._runtime.arrays.views import ceil_div
from ltbind._runtime.device.context import Device

# These gain only where widening takes the time: in weight-only products without block scales.
_DENSE_FOR_WIDENING = (
    HopperTiling(32, consumers=1, resident=3, split=2),
    HopperTiling(64, consumers=1, resident=3, split=2),
    HopperTiling(64, consumers=3),
    HopperTiling(128, consumers=3, split=2),
)
_GROUPED_FOR_WIDENING = (HopperTiling(16, consumers=4), HopperTiling(32, consumers=4))
# Between them, these come within 2% of the best that was tried, on average over the timed shapes.
HOPPER_TILINGS = (
    HopperTiling(32, consumers=1, resident=2),
    HopperTiling(32, consumers=1, resident=2, split=2),
    HopperTiling(32, consumers=1, resident=3, split=4),
    HopperTiling(32, consumers=2, tiles=2),
    HopperTiling(64, consumers=1, resident=2),
    HopperTiling(64, consumers=1, resident=2, split=2),
    HopperTiling(64, consumers=1, resident=2, split=4),
    HopperTiling(64, consumers=2),
    HopperTiling(96, consumers=1),
    HopperTiling(96, consumers=1, split=2),
    HopperTiling(96, consumers=2),
    HopperTiling(96, consumers=2, tiles=2),
    HopperTiling(128, consumers=1),
    HopperTiling(128, consumers=1, split=2),
    HopperTiling(128, consumers=2),
    HopperTiling(128, consumers=2, split=2),
    HopperTiling(128, consumers=2, tiles=2),
    HopperTiling(128, consumers=3),
    HopperTiling(192, consumers=2),
    HopperTiling(192, consumers=2, split=2),
    HopperTiling(256, consumers=2, step=64),
    HopperTiling(256, consumers=2, step=64, split=2),
    *_DENSE_FOR_WIDENING,
)
GROUPED_HOPPER_TILINGS = (
    HopperTiling(16, consumers=1, resident=3),
    HopperTiling(16, consumers=2, resident=2),
    HopperTiling(32, consumers=2, resident=2),
    HopperTiling(48, consumers=2),
    HopperTiling(80, consumers=2, tiles=2),
    HopperTiling(96, consumers=2, tiles=2),
    HopperTiling(128, consumers=2, tiles=2),
    HopperTiling(160, consumers=2),
    HopperTiling(160, consumers=3, step=64),
    HopperTiling(192, consumers=2),
    *_GROUPED_FOR_WIDENING,
)
# From the largest.
PORTABLE_TILINGS = (
    PortableTiling(64, 128, tiles=2, warp_rows=64),
    PortableTiling(64, 64, tiles=2, warp_rows=64, split=2),
    PortableTiling(32, 128, tiles=2, warp_rows=32),
    PortableTiling(32, 64, tiles=2, warp_rows=32, split=2),
    PortableTiling(16, 64, tiles=1, warp_rows=16, resident=3),
)
_NARROWEST = PortableTiling(32, 32, tiles=2, warp_rows=32, step=256, split=4)


class _Sizes(NamedTuple):
    """What the choice depends on."""

    m: int
    n: int
    k: int
    batch: int
    groups: int  # 0 for a dense product
    operands: Operands
    adds_steps: bool  # whether each step's sums are added up apart, as for FP8 and block scales

    @property
    def is_weight_only(self) -> bool:
        return self.operands.x_bytes > 1

    @property
    def only_widens(self) -> bool:
        return self.is_weight_only and not self.adds_steps

    @property
    def weights(self) -> float:
        """How many are read, if rows fall into groups at random."""
        if not self.groups:
            return self.batch
        return self.groups * (1 - exp(-self.m / self.groups))

    def row_tiles(self, rows: int) -> float:
        """Their expected number, likewise."""
        if not self.groups:
            return self.batch * ceil_div(self.m, rows)
        mean = self.m / self.groups
        deviation = sqrt(mean)
        if deviation > rows:  # a group's last tile is half full, on average
            return self.m / rows + self.groups / 2
        certain = max(int((mean - 4 * deviation) / rows), 0)
        further_tops = range((certain + 1) * rows, ceil(mean + 4 * deviation), rows)
        chances = [erfc((top + 0.5 - mean) / (deviation * sqrt(2))) / 2 for top in further_tops]
        return self.weights + self.groups * (certain + sum(chances))


def fastest_tiling(product: Multiplication, device: Device) -> Tiling:
    sizes = _sizes_of(product)
    if device.capability == (9, 0):
        return _hopper_tiling(sizes, device.sm_count)
    return _portable_tiling(sizes, device.sm_count, shared_limit(device))


def possible_tilings(product: Multiplication, device: Device) -> Sequence[Tiling]:
    """All that could be the fastest for a like product with any number of rows."""
    sizes = _sizes_of(product)._replace(m=1)  # more rows only rule out more
    if device.capability == (9, 0):
        return _suitable_hopper_tilings(sizes, device.sm_count)
    listed = (*PORTABLE_TILINGS, _NARROWEST)
    return [_fitted(tiling, sizes, shared_limit(device)) for tiling in listed]


def _sizes_of(product: Multiplication) -> _Sizes:
    groups = product.groups.size if product.groups else 0
    adds_steps = product.has_coarse_blocks or product.dtype in FP8
    return _Sizes(
        product.m, product.n, product.k, product.batch, groups, Operands.of(product), adds_steps
    )


@lru_cache(maxsize=1024)  # a model's layers have few shapes between them
def _hopper_tiling(sizes: _Sizes, sm_count: int) -> HopperTiling:
    tilings = _suitable_hopper_tilings(sizes, sm_count)
    return min(tilings, key=lambda tiling: _microseconds(tiling, sizes, sm_count))


def _suitable_hopper_tilings(sizes: _Sizes, sm_count: int) -> list[HopperTiling]:
    listed = GROUPED_HOPPER_TILINGS if sizes.groups else HOPPER_TILINGS
    tilings = [x if sizes.only_widens else x._replace(step=128) for x in listed]
    return [tiling for tiling in tilings if _suits(tiling, sizes, sm_count)]


def _suits(tiling: HopperTiling, sizes: _Sizes, sm_count: int) -> bool:
    """Whether its sums fit the registers, and its clusters all run at once with a step each."""
    tiles_of_sums = tiling.tiles + 1 if sizes.adds_steps else tiling.tiles
    other_registers = 64 if sizes.is_weight_only else 32
    if tiles_of_sums * tiling.rows // 2 + other_registers > tiling.registers:
        return False
    if tiling in (*_DENSE_FOR_WIDENING, *_GROUPED_FOR_WIDENING) and not sizes.only_widens:
        return False
    if sizes.only_widens and tiling.consumers == tiling.resident == 2:
        return False  # one block of four is faster, and has more registers
    if tiling.split == 1:
        # One warpgroup that widens and scales all of k for so few rows is slower than modelled.
        does_both = sizes.is_weight_only and sizes.adds_steps
        return not (does_both and tiling.rows == 32 and tiling.consumers == 1)
    blocks = sizes.row_tiles(tiling.rows) * ceil_div(sizes.n, tiling.places) * tiling.split
    all_run_at_once = blocks <= _usable(sm_count, tiling) * tiling.resident
    return tiling.split <= ceil_div(sizes.k, tiling.step) and all_run_at_once


def _usable(sm_count: int, tiling: HopperTiling) -> int:
    """A cluster's blocks must be neighbours, which leaves some multiprocessors out."""
    return sm_count * 10 // 11 if tiling.split > 2 else sm_count


def _microseconds(tiling: HopperTiling, sizes: _Sizes, sm_count: int) -> float:
    """A model fitted to timings on an H200. Only the order that it gives tilings matters."""
    rows, places, x_bytes = tiling.rows, tiling.places, sizes.operands.x_bytes
    row_tiles = sizes.row_tiles(rows)
    sm_count = _usable(sm_count, tiling)
    jobs = ceil(row_tiles * ceil_div(sizes.n, places) * tiling.split / sm_count)  # of the busiest
    at_once = min(jobs, tiling.resident)

    # For 128 of k.
    arithmetic = 0.292 * places * rows * x_bytes / 128**2
    w_bytes = 1 / sizes.operands.w_packing
    loads = 0.231 * (places * w_bytes + rows * x_bytes) / 256
    latency = 0.143 if sizes.is_weight_only else 0.075
    if sizes.is_weight_only:
        arithmetic += 0.24 * places / 128
    if sizes.only_widens:
        arithmetic += 0.08
        latency = 0.26
    if sizes.adds_steps:
        latency += (0.399 if sizes.operands.has_blocks else 0.231) * rows / 128
    step = _overlapped(arithmetic, loads, tiling.tiles * latency / at_once)

    filled_rows = sizes.batch * sizes.m / row_tiles
    epilogue = (0.887 + 0.322 * tiling.tiles * filled_rows / 128) / at_once
    work = jobs * (sizes.k / 128 / tiling.split * step + epilogue)
    memory = 0.229e-6 * sizes.weights * sizes.n * sizes.k * w_bytes
    exchange = 0.5 + 0.25 * tiling.split + 1.176 * places * rows / 128**2
    return _overlapped(work, memory) + (exchange if tiling.split > 1 else 0)


def _overlapped(*times: float) -> float:
    """Of work that runs side by side, but not perfectly so."""
    power = 2.355
    return float(sum(time**power for time in times) ** (1 / power))


def _portable_tiling(sizes: _Sizes, sm_count: int, shared_bytes: int) -> PortableTiling:
    """The largest that is no higher than need be, and keeps the multiprocessors busy."""
    if sizes.groups:  # most groups should fit one tile
        mean = sizes.m / sizes.groups
        height = mean + 2 * sqrt(mean)
    else:
        height = sizes.m

    def suits(tiling: PortableTiling) -> bool:
        tiles = sizes.row_tiles(tiling.rows) * ceil_div(sizes.n, tiling.places)
        if tiling.rows == 16:  # each reads its weights again, so several would be slow
            return height <= 16 and tiles >= sm_count / 2
        return tiling.rows < 2 * height and tiles >= 1.5 * sm_count

    return _fitted(next(filter(suits, PORTABLE_TILINGS), _NARROWEST), sizes, shared_bytes)


def _fitted(tiling: PortableTiling, sizes: _Sizes, shared_bytes: int) -> PortableTiling:
    """With no more resident blocks than shared memory holds."""
    while not stages_of(tiling, sizes.operands, shared_bytes):
        tiling = tiling._replace(resident=tiling.resident - 1)
    return tiling
