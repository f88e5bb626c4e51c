"""MXFP8, MXFP4 and NVFP4 along the last axis, from their definitions and ml_dtypes' casts."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.targets import E4M3, E5M2, E8M0, F32, F64, U8

E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)  # with a byte for each value


class Format(NamedTuple):
    name: str
    dtype: np.dtype
    mode: str

    def __str__(self):
        return self.name

    @property
    def element(self):
        """As users type it."""
        return {E2M1: "e2m1", E4M3: "e4m3", E5M2: "e5m2"}[self.dtype]

    @property
    def width(self):
        """Of a block."""
        return int(self.mode.removeprefix("1x"))

    @property
    def largest(self):
        return float(ml_dtypes.finfo(self.dtype).max)

    @property
    def scale_dtype(self):
        return E4M3 if self.mode == "1x16" else E8M0

    @property
    def stored(self):
        return U8 if self.dtype == E2M1 else self.dtype


MXFP8 = Format("mxfp8", E4M3, "1x32")
MXFP8_E5M2 = Format("mxfp8-e5m2", E5M2, "1x32")
MXFP4 = Format("mxfp4", E2M1, "1x32")
NVFP4 = Format("nvfp4", E2M1, "1x16")
MX_FORMATS = (MXFP8, MXFP8_E5M2, MXFP4)
FORMATS = (*MX_FORMATS, NVFP4)


class Quantised(NamedTuple):
    values: np.ndarray
    blocks: np.ndarray
    whole: np.ndarray | None = None


def packed(values):
    codes = values.astype(E2M1).view(U8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpacked(stored):
    codes = np.stack([stored & 15, stored >> 4], axis=-1)
    return codes.reshape(*stored.shape[:-1], 2 * stored.shape[-1]).view(E2M1)


@np.errstate(all="ignore")
def quantized(x, format, given=None):
    """`given` has the blocks' scales of MX, or NVFP4's float32."""
    x = x.astype(F32)
    is_finite = np.isfinite(x)
    largest = _largest_in_blocks(np.where(is_finite, np.abs(x), 0), format)
    if format is NVFP4:
        whole = _whole(largest) if given is None else given.astype(F32).reshape(())
        blocks = np.clip(largest / F32.type(6) / whole, 2.0**-6, 448).astype(E4M3)
        quotients = x * _spread(1 / whole / blocks.astype(F32), format, x.shape[-1])
    else:
        whole, blocks = None, _powers_of_two(largest, format) if given is None else given
        quotients = x / _spread(blocks.astype(F64), format, x.shape[-1])
    quotients = np.clip(quotients, -format.largest, format.largest).astype(F32)
    if format.dtype != E2M1:
        return Quantised(np.where(is_finite, quotients, np.nan).astype(format.dtype), blocks)
    is_spoilt = _largest_in_blocks(~is_finite, format) | np.isnan(blocks.astype(F32))
    values = packed(np.where(_spread(is_spoilt, format, x.shape[-1]), 0, quotients))
    blocks = np.where(is_spoilt, np.nan, blocks.astype(F64)).astype(format.scale_dtype)
    return Quantised(values, blocks, whole)


@np.errstate(all="ignore")
def dequantized(format, values, blocks, whole=None):
    """In float32. `whole` is one number, or one for each matrix or each row."""
    wide = (unpacked(values) if format.dtype == E2M1 else values).astype(F32)
    wide = wide * _spread(np.abs(blocks.astype(F32)), format, wide.shape[-1])
    if whole is None:
        return wide
    return wide * whole.astype(F32).reshape(whole.shape + (1,) * (wide.ndim - whole.ndim))


def _largest_in_blocks(sizes, format):
    *leading, k = sizes.shape
    blocks = -(-k // format.width)
    filled_up = np.zeros((*leading, blocks * format.width), sizes.dtype)
    filled_up[..., :k] = sizes
    return filled_up.reshape(*leading, blocks, format.width).max(-1)


def _spread(of_blocks, format, k):
    return of_blocks.repeat(format.width, -1)[..., :k]


def _whole(largest):
    amax = largest.max(initial=0)
    return np.asarray(max(amax / F32.type(2688), 2.0**-121) if amax else 1, F32)


def _powers_of_two(largest, format):
    exponents = np.ceil(np.log2(largest.astype(F64) / format.largest))
    return (np.maximum(exponents, -127) + 127).astype(U8).view(E8M0)
