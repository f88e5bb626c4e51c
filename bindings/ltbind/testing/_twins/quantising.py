"""The twin of include/quantize.cuh: the arithmetic of quantising `x[batch, rows, columns]`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ltbind.testing import _memory, _numbers
from ltbind.testing._memory import Array

APART = (1, 1, 1)  # strides by which no tiles share a scale

LARGEST = {_numbers.I8: 127, _numbers.E4M3: 448, _numbers.E5M2: 57344, _numbers.E2M1: 6}
_LEAST_NORMAL = np.float32(2.0**-126)


class TileShape(NamedTuple):
    """The elements that lie under one scale."""

    height: int
    width: int

    def counts(self, shape: Sequence[int]) -> tuple[int, int, int]:
        batch, rows, columns = shape
        return batch, -(-rows // self.height), -(-columns // self.width)

    def spread(self, scales: Array, shape: Sequence[int]) -> Array:
        """From a scale for each tile to one for each element."""
        _, rows, columns = shape
        return scales[:, np.arange(rows) // self.height][:, :, np.arange(columns) // self.width]


def read_floats(address: int, code: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """An absent array is all ones."""
    if code == _numbers.ABSENT:
        return np.ones(shape, np.float32)
    stored = _memory.view(address, _numbers.STORAGE[code], shape, [*strides])
    return _numbers.widen(stored, code).astype(np.float32)


def largest_of_tiles(x: Array, code: int, tile: TileShape, strides: Sequence[int]) -> Array:
    """Of the magnitudes that count. Along an axis whose stride is 0, the tiles share it."""
    not_finite = np.float32(np.nan if code == _numbers.I8 else 0)
    sizes = np.where(np.isfinite(x), np.abs(x), not_finite)
    sizes = np.maximum.reduceat(sizes, range(0, x.shape[1], tile.height), axis=1)
    sizes = np.maximum.reduceat(sizes, range(0, x.shape[2], tile.width), axis=2)
    shared_axes = tuple(axis for axis in range(3) if not strides[axis])
    return np.broadcast_to(sizes.max(shared_axes, keepdims=True), sizes.shape)


def scales_for(largest: Array, code: int) -> Array:
    return np.maximum(np.where(largest == 0, 1, largest / LARGEST[code]), _LEAST_NORMAL)


def quantised(x: Array, scales: Array, code: int) -> Array:
    """As stored elements."""
    saturated = np.clip(x / scales, -LARGEST[code], LARGEST[code])
    return _numbers.narrow(np.where(np.isfinite(x), saturated, np.nan), code)
