"""The twin of include/microscales.cuh: a weight as the few-row and the tiled kernel widen it."""

from typing import Any

import numpy as np

from ltbind.testing import _memory, _numbers
from ltbind.testing._memory import Array
from ltbind.testing._twins.checks import ceil_div, demand, demand_aligned
from ltbind.testing._twins.formats import VALUES_OF_8_BITS, VALUES_OF_16_BITS, code_among
from ltbind.testing._twins.macros import Macros
from ltbind.testing._twins.microscaling import BLOCKS, VALUES
from ltbind.testing._twins.quantising import read_floats

_PIECE_BYTES = 16


class Weight:
    """Making one checks the launch against what the source demands."""

    def __init__(self, macros: Macros, p: Any, x_code: int) -> None:
        self._p, self._x_code = p, x_code
        self.code = code_among(macros, "W_CODE", (*VALUES_OF_8_BITS, _numbers.E2M1))
        self._micro_code = code_among(macros, "MICRO_CODE", (_numbers.ABSENT, *BLOCKS))
        self.is_microscaled = self._micro_code != _numbers.ABSENT
        self.packing = 2 if self.code == _numbers.E2M1 else 1
        self.row_bytes: int = p.k // self.packing

        strides = p.w_strides
        demand(strides.column == 1, "k is not contiguous")
        demand_aligned(_PIECE_BYTES * self.packing, p.k)
        demand_aligned(_PIECE_BYTES, p.w, strides.batch, strides.row)
        demand(self.is_microscaled == bool(p.microscales), "MICRO_CODE does not suit the scales")
        if self.is_microscaled:
            self._check_microscales()
        else:
            demand(self.packing == 1, "e2m1 has microscales")

    def _check_microscales(self) -> None:
        p, layout = self._p, self._p.micro_layout
        demand(self.code in VALUES[self._micro_code], "no format has these values and scales")
        demand(self._x_code in VALUES_OF_16_BITS, "microscales need an x of 16 bits")
        demand(p.n * layout.row_stride < 1 << 32, "the place of a row's microscales overflows")
        # Otherwise a step could start past a row's scales.
        lacking = p.k - layout.blocks * BLOCKS[self._micro_code].width
        demand(-32 < lacking < 32, "the microscales do not suit k")

    def staged_microscale_bytes(self, k: int) -> int:
        """Of one row, for a stretch of this k."""
        if not self.is_microscaled:
            return 0
        blocks = k // BLOCKS[self._micro_code].width
        return blocks + min(blocks, _PIECE_BYTES)

    def read(self, first_batch: int, batches: int) -> Array:
        """As it reaches the tensor cores, but for the gain of NVFP4."""
        p, strides = self._p, self._p.w_strides
        address = p.w + first_batch * strides.batch
        shape, steps = (batches, p.n, self.row_bytes), [strides.batch, strides.row, 1]
        if self.packing == 2:
            values = _numbers.unpack_e2m1(_memory.view(address, np.uint8, shape, steps))
        else:
            values = read_floats(address, self.code, shape, steps)
        if not self.is_microscaled:
            return values
        scaled = values * self._microscales(first_batch, batches)
        if self._micro_code == _numbers.E4M3:
            return np.asarray(scaled)  # which both 16-bit types hold
        for code in (_numbers.BF16, self._x_code):
            scaled = _numbers.widen(_numbers.narrow(scaled, code), code)
        return np.asarray(scaled)

    def _microscales(self, first_batch: int, batches: int) -> Array:
        """One for each value. Those past a row's last are the byte 0."""
        p, layout, width = self._p, self._p.micro_layout, BLOCKS[self._micro_code].width
        address = p.microscales + first_batch * layout.batch_stride
        shape, steps = (batches, p.n, layout.blocks), [layout.batch_stride, layout.row_stride, 1]
        stored = np.zeros((batches, p.n, ceil_div(p.k, width)), np.uint8)
        stored[..., : layout.blocks] = _memory.view(address, np.uint8, shape, steps)
        return np.abs(_numbers.widen(stored, self._micro_code)).repeat(width, -1)[..., : p.k]
