"""The twin of the arithmetic in quantize/micro.cuh, for `x[batch, rows, columns]`."""

import numpy as np

from ltbind.testing import _numbers
from ltbind.testing._memory import Array
from ltbind.testing._twins.quantising import APART, LARGEST, TileShape, largest_of_tiles

# By the type of their scales.
BLOCKS = {_numbers.E8M0: TileShape(1, 32), _numbers.E4M3: TileShape(1, 16)}
VALUES = {_numbers.E8M0: (_numbers.E2M1, *_numbers.FP8), _numbers.E4M3: (_numbers.E2M1,)}
NAN_SCALES = {_numbers.E8M0: 0xFF, _numbers.E4M3: 0x7F}

_LEAST_BLOCK_SCALE = np.float32(2.0**-6)
_LEAST_WHOLE = np.float32(2.0**-121)


def largest_of_blocks(x: Array, scale_code: int) -> Array:
    """Of the finite magnitudes."""
    return largest_of_tiles(x, _numbers.E4M3, BLOCKS[scale_code], APART)


def mx_scales(largest: Array, code: int) -> Array:
    """The bytes of the least powers of two under which these magnitudes fit into the type."""
    limits = LARGEST[code] * 2.0 ** np.arange(-127, 128)
    return np.asarray(np.searchsorted(limits, largest), np.uint8)


def mx_inverses(scales: Array) -> Array:
    return 1 / _numbers.widen(scales, _numbers.E8M0)


def whole_for(largest: np.float32) -> np.float32:
    """NVFP4's float32, for the largest finite magnitude of all."""
    limit = LARGEST[_numbers.E4M3] * LARGEST[_numbers.E2M1]
    return max(largest / np.float32(limit), _LEAST_WHOLE) if largest else np.float32(1)


def nvfp4_scales(largest: Array, whole: np.float32) -> Array:
    wanted = largest / LARGEST[_numbers.E2M1] / np.fmax(abs(whole), _LEAST_WHOLE)
    return _numbers.narrow(np.maximum(wanted, _LEAST_BLOCK_SCALE), _numbers.E4M3)


def nvfp4_inverses(scales: Array, whole: np.float32) -> Array:
    inverse = (-1 if whole < 0 else 1) / np.fmax(abs(whole), _LEAST_WHOLE)
    return np.asarray(inverse / _numbers.widen(scales, _numbers.E4M3))


def fp8_values(x: Array, inverses: Array, code: int, block: TileShape) -> Array:
    quotients = x * block.spread(inverses, x.shape)
    return _numbers.narrow(np.where(np.isfinite(x), quotients, np.nan), code)


def e2m1_values(x: Array, inverses: Array, is_spoilt: Array, block: TileShape) -> Array:
    """Two to a byte. They are zeros in the blocks that are spoilt."""
    quotients = x * block.spread(inverses, x.shape)
    return _numbers.pack_e2m1(np.where(block.spread(is_spoilt, x.shape), 0, quotients))
