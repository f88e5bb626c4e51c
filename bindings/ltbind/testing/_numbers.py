"""CUDA's data types in plain NumPy, which has neither bfloat16 nor FP8."""

from typing import Any, NamedTuple

import numpy as np

from ltbind.testing._memory import Array

# The values of cudaDataType.
F32 = 0
F64 = 1
F16 = 2
I8 = 3
C64 = 4
C128 = 5
I32 = 10
BF16 = 14
E4M3 = 28
E5M2 = 29
E8M0 = 30
E2M1 = 33  # two to a byte, so it has no `STORAGE`
ABSENT = -1  # for an array that a kernel is not given

FP8 = (E4M3, E5M2)

STORAGE: dict[int, np.dtype[Any]] = {
    F32: np.dtype("f4"),
    F64: np.dtype("f8"),
    F16: np.dtype("f2"),
    I8: np.dtype("i1"),
    C64: np.dtype("c8"),
    C128: np.dtype("c16"),
    I32: np.dtype("i4"),
    BF16: np.dtype("u2"),
    E4M3: np.dtype("u1"),
    E5M2: np.dtype("u1"),
    E8M0: np.dtype("u1"),
}


def _e4m3_values() -> Array:
    exponent, fraction = np.divmod(np.arange(128), 8)
    values = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10)
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


@np.errstate(invalid="ignore")  # Arm reports the signalling NaNs
def _e5m2_values() -> Array:
    return (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32)


_FP8_VALUES = {
    E4M3: _e4m3_values(),
    E5M2: _e5m2_values(),
    E8M0: np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32),
}
_E2M1_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E2M1_VALUES = np.concatenate([_E2M1_SIZES, -_E2M1_SIZES])


class _Fp8Range(NamedTuple):
    fraction_bits: int
    least_exponent: int  # of a normal number
    greatest: int  # finite value


_FP8_RANGES = {
    E4M3: _Fp8Range(fraction_bits=3, least_exponent=-6, greatest=448),
    E5M2: _Fp8Range(fraction_bits=2, least_exponent=-14, greatest=57344),
}


def widen(stored: Array, dtype: int) -> Array:
    """The values of stored elements; the narrow floating-point types become float32."""
    if dtype in _FP8_VALUES:
        return np.asarray(_FP8_VALUES[dtype][stored])
    if dtype == BF16:
        return np.asarray(stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32) if dtype == F16 else stored


def narrow(values: Array, dtype: int) -> Array:
    """Round to nearest even, as stored elements. Integers and FP8 saturate."""
    with np.errstate(all="ignore"):
        if dtype in FP8:
            return _to_fp8(np.asarray(values, np.float32), _FP8_RANGES[dtype])
        if dtype == BF16:
            bits = np.asarray(values, np.float32).view(np.uint32)
            rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
            return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)
        if dtype in (I8, I32) and values.dtype.kind == "f":
            values = np.nan_to_num(np.rint(values, dtype=np.float64))
        if dtype in (I8, I32):
            limits = np.iinfo(STORAGE[dtype])
            values = np.clip(values, limits.min, limits.max)
        return values.astype(STORAGE[dtype], copy=False)


def _to_fp8(values: Array, fp8: _Fp8Range) -> Array:
    """A value's code is its count of steps within its binade, after those of the lower binades."""
    fraction_bits, least_exponent, greatest = fp8
    size = np.fmin(np.abs(values), greatest)
    _, exponent = np.frexp(np.maximum(size, 2.0**least_exponent))
    exponent = exponent - 1  # frexp's fractions are below 1
    steps = np.rint(np.ldexp(size, fraction_bits - exponent)).astype(np.int32)
    codes = ((exponent - least_exponent) << fraction_bits) + steps + 128 * np.signbit(values)
    return np.where(np.isnan(values), 0x7F, codes).astype(np.uint8)


def unpack_e2m1(stored: Array) -> Array:
    """The float32 values of bytes that hold two each along the last axis, the even one low."""
    pairs = np.stack([_E2M1_VALUES[stored & 15], _E2M1_VALUES[stored >> 4]], axis=-1)
    return pairs.reshape(*stored.shape[:-1], 2 * stored.shape[-1])


def pack_e2m1(values: Array) -> Array:
    """The reverse. It rounds to the nearest value, ties to the even code, and saturates."""
    sizes, codes = np.abs(values), np.signbit(values) * np.uint8(8)
    for code in range(7):
        halfway = (_E2M1_VALUES[code] + _E2M1_VALUES[code + 1]) / 2
        codes += sizes >= halfway if code % 2 else sizes > halfway
    return np.asarray(codes[..., 0::2] | codes[..., 1::2] << 4)


def to_tf32(values: Array) -> Array:
    """float32 or complex64 values, rounded to the ten fraction bits of a tensor core's input."""
    bits = np.ascontiguousarray(values).view(np.uint32)
    rounded = ((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000).view(values.dtype)
    return np.where(np.isfinite(values), rounded, values)


def gelu_slope(x: Array) -> Array:
    root = (2 / np.pi) ** 0.5
    tanh = np.tanh(root * (x + 0.044715 * x * x * x))
    return np.asarray(0.5 * (1 + tanh + x * (1 - tanh * tanh) * root * (1 + 0.134145 * x * x)))


def gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))))
