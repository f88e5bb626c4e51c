"""The twin of few_rows.cu. It adds in float64, and demands what job.cuh and stages.cuh do."""

from typing import Any, NamedTuple

import numpy as np

from ltbind.testing import _memory, _numbers
from ltbind.testing._memory import Array
from ltbind.testing._twins import quantising
from ltbind.testing._twins.checks import WARP_SIZE, Work, current_launch, demand, demand_aligned
from ltbind.testing._twins.epilogue import Half, apply_epilogue, is_gated
from ltbind.testing._twins.formats import VALUES_OF_8_BITS, VALUES_OF_16_BITS, code_among, size_of
from ltbind.testing._twins.macros import Macros
from ltbind.testing._twins.scales import Scales
from ltbind.testing._twins.weights import Weight

_TILE_COLUMNS = 16
_INT8_SUM_LIMIT = 1 << 17  # from so many products on, an int32 sum can overflow
_VALUES = (*VALUES_OF_8_BITS, *VALUES_OF_16_BITS)
_RESULTS = (*_VALUES, _numbers.F32)


class _Part(NamedTuple):
    """The rows of some batches, which are multiplied at once."""

    first_batch: int
    batches: int
    top: int
    rows: int


def few_rows(macros: Macros, p: Any) -> Work:
    launch = _FewRowsLaunch(macros, p)
    launch.check_jobs()
    launch.check_operands()
    launch.check_epilogue()
    launch.check_shared_memory()
    if launch.quantizes:
        launch.check_held_x()
    else:
        macros.expect("HELD", 0)
    return launch.work


class _FewRowsLaunch:
    def __init__(self, macros: Macros, p: Any) -> None:
        self.macros = macros
        self.p = p
        self.value_code = code_among(macros, "VALUE_CODE", _VALUES)
        self.x_code = code_among(macros, "X_CODE", _VALUES)
        self.w = Weight(macros, p, self.value_code)
        self.target_code = code_among(macros, "TARGET_CODE", _RESULTS)
        self.x_scales = Scales(
            macros, "SCALE_X_CODE", macros["X_BLOCK_WIDTH"], p.scale_x, p.scale_x_layout
        )
        self.w_scales = Scales(
            macros, "SCALE_W_CODE", macros["W_BLOCK_WIDTH"], p.scale_w, p.scale_w_layout
        )
        self.quantizes = self.x_code != self.value_code
        self.is_blocked = self.x_scales.splits_rows or self.w_scales.splits_rows
        self.columns = _TILE_COLUMNS * macros["TILES"]  # of a job
        self.batches = p.jobs // (p.row_blocks * p.column_blocks)  # or the most tiles

    def check_jobs(self) -> None:
        macros, p = self.macros, self.p
        macros.expect("WARPS", current_launch().threads / WARP_SIZE)
        macros.expect("GROUPED", int(p.tiles_used != 0))
        sizes = [macros[name] for name in ("TILES", "ROWS", "STAGES", "RESIDENT")]
        demand(min(sizes) > 0, "a size is not positive")
        held_by_lanes = max(self.columns if self.is_blocked else 0, macros["ROWS"])
        demand(held_by_lanes <= WARP_SIZE, "a job has more scales than lanes")
        demand(self.columns <= current_launch().threads, "a job has more columns than threads")
        # A block may prefetch for its first job before it knows whether that exists.
        demand(current_launch().blocks <= p.jobs, "a block has no job")
        covers_rows = p.row_blocks * macros["ROWS"] >= p.m
        if macros["GROUPED"]:
            covers_rows = p.row_blocks == 1
        # The pairs of both halves are dealt out, and an odd n has a half pair more.
        covers_columns = p.column_blocks * self.columns // 2 >= (p.n + 1) // 2
        has_whole_batches = p.jobs == self.batches * p.row_blocks * p.column_blocks
        is_covered = covers_rows and covers_columns and has_whole_batches
        demand(is_covered, "the launch does not cover its arrays")

    def check_operands(self) -> None:
        p, piece = self.p, self.macros["PIECE"]
        size, strides = size_of(self.x_code), p.x_strides
        demand_aligned(piece, p.x, strides.batch * size, strides.row * size)
        demand(strides.column == 1, "k is not contiguous")
        demand(not (self.w.is_microscaled and self.is_blocked), "k has two kinds of blocks")
        demand_aligned(piece, p.prefetch_bytes)
        demand(p.prefetch_bytes <= self.w.row_bytes, "the prefetch reaches past a row")
        if self.value_code == _numbers.I8:
            demand(self.w.code == _numbers.I8, "int8 is multiplied by int8 only")
            demand(self.is_blocked or p.k < _INT8_SUM_LIMIT, "the int32 sums can overflow")

    def check_epilogue(self) -> None:
        p, epilogue = self.p, self.p.epilogue
        demand(_numbers.F64 not in epilogue.code, "the epilogue computes in float32")
        demand(not p.term_strides[self.macros["TERM_BIAS"]].row, "one row of the bias is read")
        demand(p.n % 2 == 0 or not is_gated(self.macros, epilogue), "a gate has no up")

    def check_shared_memory(self) -> None:
        """The struct `Shared`, and after it the values of an x that the block quantises."""
        macros, p = self.macros, self.p
        of_w = macros["SPAN"] // self.w.packing + self.w.staged_microscale_bytes(macros["SPAN"])
        stage = self.columns * of_w
        if not self.quantizes:
            stage += macros["ROWS"] * macros["SPAN"] * size_of(self.value_code)
        if self.is_blocked:
            stage += macros["STAGED_SCALE_BYTES"]
        totals = macros["ROWS"] * (self.columns + macros["TOTALS_PADDING"]) * size_of(_numbers.F32)
        needed = macros["WARPS"] * (macros["STAGES"] * stage + totals)
        macros.expect("SHARED_BYTES", needed)
        if self.quantizes:
            needed += p.m * p.k
        demand(current_launch().shared_bytes >= needed, "the launch has too little shared memory")

    def check_held_x(self) -> None:
        """For an x that each block quantises."""
        macros, p = self.macros, self.p
        is_narrowed = self.x_code in VALUES_OF_16_BITS and self.value_code in VALUES_OF_8_BITS
        demand(is_narrowed, "only 16 bits are quantised, and only to 8")
        is_one_matrix = self.batches == 1 and p.row_blocks == 1 and not macros["GROUPED"]
        demand(is_one_matrix, "only one job's rows are quantised")
        spans = -(-p.k // macros["SPAN"])
        held_spans = macros["HELD"] * current_launch().threads * macros["RUN"] // macros["SPAN"]
        demand(held_spans >= p.m * spans, "the threads do not hold all of x")
        # Each span has a scale and a largest magnitude.
        static_bytes = held_spans * (size_of(_numbers.F32) + size_of(_numbers.I32))
        demand(static_bytes <= macros["STATIC_SHARED"], "the scales of x do not fit")
        if not p.scale_x:
            _, row_stride, column_stride = self.x_scales.strides
            last = (p.m - 1) // self.x_scales.block.height * row_stride
            demand(last + (spans - 1) * column_stride < held_spans, "a measured scale has no place")

    @np.errstate(all="ignore")
    def work(self) -> None:
        x = self._quantised_x() if self.quantizes else self._scaled_x()
        for part in self._parts():
            self._multiply(part, x[:, part.top : part.top + part.rows])

    def _parts(self) -> list[_Part]:
        p = self.p
        if not self.macros["GROUPED"]:
            return [_Part(first_batch=0, batches=self.batches, top=0, rows=p.m)]
        used = _memory.read(p.tiles_used, "i")
        demand(used <= self.batches, "the table has more tiles than the launch")
        groups, tops, counts = (
            _memory.view(address, np.int32, [used]).tolist()
            for address in (p.tile_groups, p.tile_tops, p.tile_counts)
        )
        demand(max(counts, default=0) <= self.macros["ROWS"], "a tile is higher than a job")
        return [
            _Part(first_batch=group, batches=1, top=top, rows=count)
            for group, top, count in zip(groups, tops, counts, strict=True)
        ]

    def _stored_x(self) -> Array:
        p = self.p
        batches = self.batches
        if self.macros["GROUPED"]:
            demand(not p.x_strides.batch and not self.x_scales.strides[0], "x has batches")
            batches = 1
        return quantising.read_floats(p.x, self.x_code, (batches, p.m, p.k), _listed(p.x_strides))

    def _scaled_x(self) -> Array:
        return self.x_scales.applied(self._stored_x())

    def _quantised_x(self) -> Array:
        """The values that x is quantised to, times their scales."""
        x, code, block = self._stored_x(), self.value_code, self.x_scales.block
        if self.p.scale_x:
            scales = self.x_scales.read(x.shape)
        else:
            largest = quantising.largest_of_tiles(x, code, block, self.x_scales.strides)
            scales = block.spread(quantising.scales_for(largest, code), x.shape)
        values = _numbers.widen(quantising.quantised(x, scales, code), code)
        if code == _numbers.I8 and self.p.scale_x:
            scales = np.where(np.isfinite(x).all(-1, keepdims=True), scales, np.nan)
        return np.asarray(values * scales.astype(np.float64))

    def _multiply(self, part: _Part, x: Array) -> None:
        """Write this part of the target."""
        p, epilogue = self.p, self.p.epilogue
        w = self.w_scales.applied(self.w.read(part.first_batch, part.batches), part.first_batch)
        sums = np.asarray(float(np.float32(epilogue.alpha)) * (x @ w.mT), np.float32)
        width = p.n // 2 if is_gated(self.macros, epilogue) else p.n

        def left_of(half: Half) -> int:
            return width if half is Half.UP else 0

        def stored(address: int, code: int, strides: Any, half: Half) -> Array:
            corner = part.first_batch * strides.batch + part.top * strides.row
            address += (corner + left_of(half) * strides.column) * size_of(code)
            shape = (part.batches, part.rows, width)
            return _memory.view(address, _numbers.STORAGE[code], shape, _listed(strides))

        def scaled_sums(half: Half) -> Array:
            return sums[..., left_of(half) : left_of(half) + width]

        def read_term(term: int, half: Half) -> Array:
            code = epilogue.code[term]
            values = stored(epilogue.term[term], code, p.term_strides[term], half)
            return _numbers.widen(values, code)

        result = apply_epilogue(self.macros, epilogue, scaled_sums, read_term)
        target = stored(p.target, self.target_code, p.target_strides, Half.FIRST)
        target[...] = _numbers.narrow(result, self.target_code)


def _listed(strides: Any) -> list[int]:
    return [strides.batch, strides.row, strides.column]
