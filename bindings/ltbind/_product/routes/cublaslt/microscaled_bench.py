"""The bench for a search among the algorithms of an MXFP8 or NVFP4 product."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ltbind._binding.library.type_rules import SCALE_TILE_BLOCKS, SCALE_TILE_ROWS
from ltbind._formats.elements import E2M1, E4M3, F32, U8
from ltbind._formats.scalings import MX, NV
from ltbind._product.routes.cublaslt import microscaled
from ltbind._product.search import samples
from ltbind._product.search.bench import ProductBench
from ltbind._product.search.reference import ExactResult
from ltbind._product.search.samples import SampleStyle
from ltbind._runtime.arrays.views import View

_ROWS_APART = 32  # those whose scales lie side by side in a tile


class MicroscaledBench(ProductBench):
    """Its scales are tiles of ones. NVFP4's exact values are those that e4m3 would have."""

    @property
    def _is_packed(self) -> bool:
        return self.views["a"].dtype is U8

    @cached_property
    def _exact_result(self) -> ExactResult:
        unpacked = {name: _unpacked(self.views[name]) for name in "ab" if self._is_packed}
        return ExactResult(self.views | unpacked, self._activation)

    def _period(self, name: str, style: SampleStyle) -> NDArray[Any] | None:
        if name == "alpha":
            return samples.period(name, F32, SampleStyle.ONES)
        if name in ("scale_a", "scale_b"):
            return self._tiles_of_ones(name)
        if name in ("a", "b") and self._is_packed:
            return _packed_period(name, style)
        return super()._period(name, style)

    def _tiles_of_ones(self, name: str) -> NDArray[Any]:
        """Those of one matrix, with the zeros that the library wants beyond its end."""
        operand, tiles = self.views[name.removeprefix("scale_")], self.views[name]
        mode, shape = (NV, _unpacked(operand).shape) if self._is_packed else (MX, operand.shape)
        _, rows, blocks = mode.shape(shape)
        _, down, across, _ = tiles.shape
        padded = np.zeros((down * SCALE_TILE_ROWS, across * SCALE_TILE_BLOCKS), np.uint8)
        padded[:rows, :blocks] = tiles.dtype.one
        in_tiles = padded.reshape(down, -1, _ROWS_APART, across, SCALE_TILE_BLOCKS)
        return in_tiles.transpose(0, 3, 2, 1, 4).ravel()


def _unpacked(view: View) -> View:
    """As if each value were a byte of e4m3."""
    batch, rows, pairs = view.shape
    batch_stride, row_stride, _ = view.strides
    return View(E4M3, (batch, rows, 2 * pairs), (2 * batch_stride, 2 * row_stride, 1))


def _packed_period(name: str, style: SampleStyle) -> NDArray[Any]:
    if style is not SampleStyle.EXACT:
        return samples.period(name, U8, style)
    bits = samples.period(name, E4M3, style)  # of ±1 and ±2
    signs = bits >> (E4M3.bits - 1)
    exponents = ((bits - E4M3.one) >> E4M3.mantissa_bits) & 1
    magnitudes = E2M1.one + (exponents << E2M1.mantissa_bits)
    return microscaled.packed(magnitudes | (signs << (E2M1.bits - 1)))
