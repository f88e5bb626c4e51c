"""Twins of the tiled kernel's two forms. They add in float64, and demand what the source does."""

from typing import Any, NamedTuple

import numpy as np

from ltbind.testing import _memory, _numbers
from ltbind.testing._memory import Array
from ltbind.testing._twins.checks import WARP_SIZE, Work, current_launch, demand, demand_aligned
from ltbind.testing._twins.epilogue import Half, apply_epilogue, is_gated
from ltbind.testing._twins.formats import VALUES_OF_8_BITS, VALUES_OF_16_BITS, code_among, size_of
from ltbind.testing._twins.macros import Macros
from ltbind.testing._twins.scales import Scales
from ltbind.testing._twins.tensor_maps import EncodedMap
from ltbind.testing._twins.weights import Weight

_VALUES = (*VALUES_OF_8_BITS, *VALUES_OF_16_BITS)
_RESULTS = (*_VALUES, _numbers.F32)
_INT8_SUM_LIMIT = 1 << 17  # from so many products on, an int32 sum can overflow
_INT_LIMIT, _U32_LIMIT = 1 << 31, 1 << 32

_PIECE_BYTES = 16  # of one copy
_RUN = 8  # columns that a thread finishes at once
_FLOAT_BYTES = 4

# Of hopper.cu.
_WARPGROUP_THREADS, _WARPGROUP_PLACES = 128, 64
_X_ROW_BYTES = 128
_BOX_ALIGNMENT = 1024
_BARRIER_PAIR_BYTES = 16
_MOST_CLUSTER_BLOCKS = 8
_LEG_STEPS, _MICRO_STAGES = 4, 2

# Of portable.cu.
_WARP_PLACES, _MMA_ROWS = 16, 8
_SPAN = 64
_OPERAND_ALIGNMENT = 128


class _Stretch(NamedTuple):
    """The rows of some batches, or of one group, which are multiplied at once."""

    first_batch: int  # of w
    batches: int
    top: int
    end: int
    has_weight: bool = True  # the rows after the last group have none


def tiled_hopper(macros: Macros, p: Any) -> Work:
    launch = _HopperLaunch(macros, p)
    launch.check_product()
    launch.check_block()
    launch.check_shared_memory()
    launch.check_clusters()
    launch.check_maps()
    return launch.work


def tiled_portable(macros: Macros, p: Any) -> Work:
    launch = _PortableLaunch(macros, p)
    launch.check_product()
    launch.check_block()
    launch.check_copies()
    launch.check_shared_memory()
    return launch.work


class _Launch:
    """What both forms share: tile.cuh, schedule.cuh, sums.cuh and results.cuh."""

    def __init__(self, macros: Macros, p: Any) -> None:
        self.macros = macros
        self.p = p
        self.x_code = code_among(macros, "X_CODE", _VALUES)
        self.w = Weight(macros, p, self.x_code)
        self.target_code = code_among(macros, "TARGET_CODE", _RESULTS)
        self.x_bytes = size_of(self.x_code)
        self.is_blocked = bool(macros["BLOCKED"])
        self.is_grouped = bool(macros["GROUPED"])
        self.is_gated = is_gated(macros, p.epilogue)
        self.adds_all_in_int32 = self.x_code == _numbers.I8 and not self.is_blocked
        width = macros["BLOCK_COLUMNS"] if self.is_blocked else macros["WHOLE_ROW"]
        self.x_scales = Scales(macros, "SCALE_X_CODE", width, p.scale_x, p.scale_x_layout)
        self.w_scales = Scales(macros, "SCALE_W_CODE", width, p.scale_w, p.scale_w_layout)
        self.rows: int = macros["ROWS"]
        self.places: int = macros["PLACES"]
        self.panel: int = macros["PANEL"]
        self.tiles: int = macros["TILES"]
        self.step: int = macros["STEP"]
        self.stages: int = macros["STAGES"]
        self.split: int = macros["SPLIT"]
        self.panel_columns = self.panel // 2 if self.is_gated else self.panel
        self.target_columns: int = p.n // 2 if self.is_gated else p.n
        self.staged_row_bytes = (self.panel + _RUN // 2) * _FLOAT_BYTES
        self.row_scale_bytes = (self.rows if p.scale_x else 2) * _FLOAT_BYTES
        self.w_row_bytes = self.step // self.w.packing  # in a stage
        self.stage_bytes = self.places * self.w_row_bytes + self.rows * self.step * self.x_bytes

    def check_product(self) -> None:
        self._check_tiles()
        self._check_operands()
        self._check_scales()
        self._check_groups()
        self._check_epilogue()

    def _check_tiles(self) -> None:
        p = self.p
        sizes = (self.rows, self.places, self.panel, self.tiles, self.step, self.split)
        demand(min(*sizes, self.macros["RESIDENT"]) > 0, "a size is not positive")
        demand(min(p.batches, p.m, p.n, p.k) > 0, "the product is empty")
        demand(self.stages >= 2, "the ring is too short")
        demand(self.places % self.panel == 0, "a tile has a part of a panel")
        demand(self.panel_columns % 16 == 0 and self.rows % 16 == 0, "no product has this shape")
        columns = self.places // self.panel * self.panel_columns
        covers = p.column_tiles == _ceil_div(self.target_columns, columns)
        demand(covers, "the launch does not cover its arrays")
        last_number = self.most_tiles() + current_launch().blocks
        demand(last_number < _U32_LIMIT, "the number of a tile overflows")

    def most_tiles(self) -> int:
        p = self.p
        if self.is_grouped:
            lines = p.m // self.rows + p.groups.count + 1
        else:
            lines = p.batches * _ceil_div(p.m, self.rows)
        return int(lines * p.column_tiles)

    def _check_operands(self) -> None:
        p = self.p
        for address, size, strides in ((p.x, self.x_bytes, p.x_strides), (p.w, 1, p.w_strides)):
            in_bytes = (p.k * size, strides.batch * size, strides.row * size)
            demand_aligned(_PIECE_BYTES, address, *in_bytes)
            demand(strides.column == 1, "k is not contiguous")
            demand(0 <= strides.row * size < _U32_LIMIT, "the pitch of the rows overflows")
        demand((p.k + self.step) * self.x_bytes <= _INT_LIMIT, "a place within a row overflows")
        if self.x_code in VALUES_OF_8_BITS:
            is_int8 = self.x_code == _numbers.I8
            demand(is_int8 == (self.w.code == _numbers.I8), "FP8 and int8 do not mix")
        if self.adds_all_in_int32:  # at the limit itself, `_scaled_x` looks for padding
            demand(p.k <= _INT8_SUM_LIMIT, "the int32 sums can overflow")

    def _check_scales(self) -> None:
        macros, p = self.macros, self.p
        is_float32 = self.x_scales.code in (_numbers.ABSENT, _numbers.F32)
        demand(is_float32, "the scales of x are copied as float32")
        demand(not (self.w.is_microscaled and self.is_blocked), "k has two kinds of blocks")
        has_whole_blocks = self.step % macros["BLOCK_COLUMNS"] == 0
        demand(has_whole_blocks or not self.is_blocked, "a step has a part of a block of scales")
        last_block = (p.n - 1) // self.w_scales.block.height
        reach = abs(last_block * p.scale_w_layout.row_stride)
        demand(reach < _INT_LIMIT, "the place of a row's scale overflows")
        sharing = macros["W_SCALE_ROWS"]
        demand(sharing in (1, 16), "a lane's two places are 8 apart")
        demand(sharing == 1 or not self.w.is_microscaled, "each place has its own microscales")
        if p.scale_w_layout.row_stride:
            halves_are_aligned = not self.is_gated or self.target_columns % sharing == 0
            is_shared = self.w_scales.block.height % sharing == 0 and halves_are_aligned
            demand(is_shared, f"{sharing} neighbouring places do not share a scale")

    def _check_groups(self) -> None:
        p = self.p
        self.macros.expect("GROUPED", int(p.group_ends != 0))
        if not self.is_grouped:
            demand(not p.gathered_rows, "only a grouped product gathers rows")
            return
        demand(p.groups.count > 0, "there is no group")
        demand_aligned(self._end_type().itemsize, p.group_ends, p.groups.pitch)
        demand_aligned(np.dtype(np.int32).itemsize, p.gathered_rows)
        strides = (p.x_strides.batch, p.scale_x_layout.batch_stride, p.target_strides.batch)
        demand(not any(strides), "the rows of a grouped product have batches")
        has_batches = any(term.batch for term in p.term_strides)
        demand(not has_batches, "the groups do not have terms of their own")

    def _end_type(self) -> np.dtype[Any]:
        return np.dtype(np.int64 if self.p.groups.is_wide else np.int32)

    def _check_epilogue(self) -> None:
        macros, epilogue = self.macros, self.p.epilogue
        macros.expect("ACTIVATION", epilogue.activation)
        for term in ("C", "BIAS", "RESIDUAL"):
            macros.expect(f"{term}_CODE", epilogue.code[macros[f"TERM_{term}"]])
        demand(_numbers.F64 not in epilogue.code, "the epilogue computes in float32")
        demand(self.p.n % 2 == 0 or not self.is_gated, "a gate has no up")
        demand(not self.p.term_strides[macros["TERM_BIAS"]].row, "one row of the bias is read")
        if macros["PLAIN"]:
            self._check_plain()

    def _check_plain(self) -> None:
        p, epilogue, size = self.p, self.p.epilogue, size_of(self.target_code)
        terms = [epilogue.term[self.macros[name]] for name in ("TERM_C", "TERM_RESIDUAL")]
        others = [*terms, epilogue.scale_c, epilogue.scale_d, epilogue.amax]
        demand(not any(others), "a plain epilogue has only a bias")
        strides = p.target_strides
        demand(strides.column == 1 and self.target_columns % _RUN == 0, "a run is not whole")
        demand_aligned(min(_RUN * size, 16), p.target, strides.batch * size, strides.row * size)

    def demand_finishers(self, threads: int) -> None:
        """For those that finish a panel."""
        demand(threads % (self.panel_columns // _RUN) == 0, "a thread cannot keep its columns")

    def demand_shared_bytes(self, size: int) -> None:
        self.macros.expect("SHARED_BYTES", size)
        demand(current_launch().shared_bytes >= size, "the launch has too little shared memory")

    @np.errstate(all="ignore")
    def work(self) -> None:
        for stretch in self._stretches():
            self._finish(stretch, self._sums(stretch))

    def _stretches(self) -> list[_Stretch]:
        """An end that decreases, or lies beyond the rows, is clamped."""
        p = self.p
        if not self.is_grouped:
            return [_Stretch(first_batch=0, batches=p.batches, top=0, end=p.m)]
        dtype, count = self._end_type(), p.groups.count
        stated = _memory.view(p.group_ends, dtype, [count], [p.groups.pitch // dtype.itemsize])
        ends = [*np.maximum.accumulate(stated.clip(0, p.m)).tolist(), p.m]
        return [
            _Stretch(group, batches=1, top=top, end=end, has_weight=group < count)
            for group, (top, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True))
            if end > top
        ]

    def _sums(self, stretch: _Stretch) -> Array:
        """With the scales and alpha."""
        p = self.p
        rows = self._rows_of_x(stretch)
        if stretch.has_weight:
            w = self.w.read(stretch.first_batch, stretch.batches)
            w = self.w_scales.applied(w, stretch.first_batch)
            sums = self._scaled_x(stretch.batches, rows) @ w.mT
        else:
            sums = np.zeros((1, len(rows), p.n))
        return np.asarray(float(np.float32(p.epilogue.alpha)) * sums, np.float32)

    def _rows_of_x(self, stretch: _Stretch) -> Array:
        """The list of gathered rows is read even after the last group, but not followed there."""
        if not self.p.gathered_rows:
            return np.arange(stretch.top, stretch.end)
        return _memory.view(self.p.gathered_rows, np.int32, [self.p.m])[stretch.top : stretch.end]

    def _scaled_x(self, batches: int, rows: Array) -> Array:
        """Those rows. The memory of x and its scales must reach to the last of them."""
        p = self.p
        demand(rows.min() >= 0, "a gathered row lies before x")
        shape = (batches, int(rows.max()) + 1, p.k)
        stored = _memory.view(p.x, _numbers.STORAGE[self.x_code], shape, _listed(p.x_strides))
        values = _numbers.widen(stored[:, rows], self.x_code).astype(np.float64)
        if self.adds_all_in_int32:
            demand(not values[..., _INT8_SUM_LIMIT - 1 :].any(), "the int32 sums can overflow")
        return np.asarray(values * self.x_scales.of_rows(shape, rows))

    def _finish(self, stretch: _Stretch, sums: Array) -> None:
        """Write these rows of the target."""
        p, epilogue, width = self.p, self.p.epilogue, self.target_columns

        def left_of(half: Half) -> int:
            return width if half is Half.UP else 0

        def stored(address: int, code: int, strides: Any, half: Half) -> Array:
            address += (stretch.top * strides.row + left_of(half) * strides.column) * size_of(code)
            shape = (stretch.batches, stretch.end - stretch.top, width)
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


class _HopperLaunch(_Launch):
    @property
    def consumers(self) -> int:
        return self.places // self.panel

    def check_block(self) -> None:
        demand(self.panel == self.tiles * _WARPGROUP_PLACES, "a panel is not a warpgroup's places")
        demand(max(self.places, self.rows) <= 256, "no product has this shape")
        is_weight_only = self.x_code in VALUES_OF_16_BITS
        demand(self.step == 128 or (self.step == 64 and is_weight_only), "no box has this k")
        threads = (self.consumers + 1) * _WARPGROUP_THREADS
        demand(current_launch().threads == threads, "a block has the wrong threads")
        self.demand_finishers(self.split * _WARPGROUP_THREADS)

    def check_shared_memory(self) -> None:
        """The structs `Shared` and `MicroShared`."""
        ring = self.stages * self.stage_bytes
        has_parts = self.split > 1
        row_of_each = self.consumers * self.staged_row_bytes
        parts = (self.rows if has_parts else 1) * row_of_each
        size = _round_up(max(ring, parts), _BOX_ALIGNMENT)
        staged_rows = 32 if self.tiles == 1 and self.rows > 16 else 16
        size += (1 if has_parts else staged_rows) * row_of_each
        size += self.stages * (self.row_scale_bytes + _BARRIER_PAIR_BYTES)
        size = _round_up(size, _BOX_ALIGNMENT)
        if leg := self.places * self.w.staged_microscale_bytes(_LEG_STEPS * self.step):
            size += _MICRO_STAGES * (leg + _BARRIER_PAIR_BYTES)
        self.demand_shared_bytes(size)

    def check_clusters(self) -> None:
        """Without a split, any number of blocks takes the tiles in turn."""
        if self.split == 1:
            return
        demand(not self.is_grouped, "a grouped product is split")
        demand(self.split <= _MOST_CLUSTER_BLOCKS, "a cluster is too large")
        demand(self.split <= _ceil_div(self.p.k, self.step), "a part of k has no step")
        is_one_each = current_launch().blocks == self.most_tiles() * self.split
        demand(is_one_each, "the grid is not one cluster a tile")

    def check_maps(self) -> None:
        p = self.p
        weights = p.groups.count if self.is_grouped else p.batches
        w_rows = self.panel_columns if self.is_gated else self.places
        sizes, box = (self.w.row_bytes, p.n, weights), (self.w_row_bytes, w_rows, 1)
        w_map = _expected_map(p.w, 1, sizes, p.w_strides, box)
        _demand_map("w", EncodedMap.of(p.w_map), w_map)
        if not self.is_grouped:
            box = (_X_ROW_BYTES // self.x_bytes, self.rows, 1)
            x_map = _expected_map(p.x, self.x_bytes, (p.k, p.m, p.batches), p.x_strides, box)
            _demand_map("x", EncodedMap.of(p.x_map), x_map)


def _expected_map(
    address: int, size: int, sizes: tuple[int, int, int], strides: Any, box: tuple[int, int, int]
) -> EncodedMap:
    """Axes run from k. A map has one batch if all share it."""
    k, rows, batches = sizes
    return EncodedMap(
        element_bytes=size,
        swizzle_bytes=box[0] * size,
        address=address,
        sizes=(k, rows, batches if strides.batch else 1),
        strides=(strides.row * size, strides.batch * size),
        box=box,
    )


def _demand_map(name: str, given: EncodedMap, expected: EncodedMap) -> None:
    def without_unused_strides(encoded: EncodedMap) -> EncodedMap:
        axes = zip(encoded.strides, encoded.sizes[1:], strict=True)
        return encoded._replace(strides=tuple(stride if size > 1 else 0 for stride, size in axes))

    demand(given.box == expected.box, f"the tensor map of {name} does not match the tile")
    is_swizzled = given.swizzle_bytes == expected.swizzle_bytes
    demand(is_swizzled, f"the tensor map of {name} has the wrong swizzle")
    is_same = without_unused_strides(given) == without_unused_strides(expected)
    demand(is_same, f"the tensor map of {name} does not match the array")


class _PortableLaunch(_Launch):
    def check_block(self) -> None:
        warp_places, warp_rows = self.tiles * _WARP_PLACES, self.macros["WARP_ROWS"]
        demand(self.panel == self.places, "a tile has several panels")
        demand(warp_rows > 0 and warp_rows % _MMA_ROWS == 0, "no product has this shape")
        is_shared_out = self.places % warp_places == 0 and self.rows % warp_rows == 0
        demand(is_shared_out, "warps cannot share this tile")
        threads = self.places // warp_places * (self.rows // warp_rows) * self.split * WARP_SIZE
        demand(current_launch().threads == threads, "a block has the wrong threads")
        scaled = max(self.rows, self.places if self.w.is_microscaled else 0)
        demand(scaled <= threads, "a tile has more scales than threads")
        has_whole_spans = self.step % 128 == 0 and self.step % (self.split * _SPAN) == 0
        demand(has_whole_spans, "a part of a step has a part of a span")
        is_in_one_block = self.step // self.split <= self.macros["BLOCK_COLUMNS"]
        demand(is_in_one_block or not self.is_blocked, "a part of a step has several scales")
        self.demand_finishers(threads)

    def check_copies(self) -> None:
        """Each thread copies the same piece of rows that are swizzled alike."""
        threads = current_launch().threads
        of_w = self.places, self.w_row_bytes, 2 * self.w.packing
        for count, row_bytes, period in (of_w, (self.rows, self.step * self.x_bytes, 2)):
            pieces = row_bytes // _PIECE_BYTES
            is_even = threads % (period * pieces) == 0 and count % (threads // pieces) == 0
            demand(is_even, "the threads cannot share the copies")

    def check_shared_memory(self) -> None:
        """The union `Shared`, and after it the microscales."""
        scale_blocks = self.step // self.macros["BLOCK_COLUMNS"] if self.is_blocked else 1
        stage = _round_up(
            self.stage_bytes + scale_blocks * self.row_scale_bytes, _OPERAND_ALIGNMENT
        )
        parts = self.split * self.rows * self.staged_row_bytes
        size = _round_up(max(self.stages * stage, parts), _OPERAND_ALIGNMENT)
        size += self.stages * self.places * self.w.staged_microscale_bytes(self.step)
        self.demand_shared_bytes(size)


def _listed(strides: Any) -> list[int]:
    return [strides.batch, strides.row, strides.column]


def _ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def _round_up(size: int, multiple: int) -> int:
    return _ceil_div(size, multiple) * multiple
