"""Twins of the kernels in elementwise.cu. They follow the same walk, as strided NumPy views."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ltbind.testing import _memory, _numbers
from ltbind.testing._memory import Array

_RANK, _RUN, _THREADS = 7, 8, 256


class _Walk(NamedTuple):
    shape: list[int]
    valid: list[int]
    strides: list[list[int]]  # for each array

    @staticmethod
    def read(address: int, arrays: int) -> "_Walk":
        count = 6 + 2 * _RANK + arrays * (1 + _RANK)
        words: Iterator[int] = iter(
            struct.unpack(f"={count}q", _memory.read_bytes(address, 8 * count))
        )

        def take(number: int) -> list[int]:
            return [next(words) for _ in range(number)]

        items, lanes, rank, chunk_axis, length, valid_length = take(6)
        sizes, valid, steps = take(_RANK), take(_RANK), take(arrays)
        threads = _memory.launch_shape()[0][0] * _THREADS
        if (
            threads < items * lanes
            or items != np.prod(sizes)
            or sizes[chunk_axis] * lanes * _RUN < length
        ):
            raise _memory.MemoryFault("the launch does not cover its arrays")

        def axes(outer: list[int], inner: int) -> list[int]:
            return [outer[axis] for axis in reversed(range(rank)) if axis != chunk_axis] + [inner]

        strides = [axes(take(_RANK), step) for step in steps]
        return _Walk(axes(sizes, length), axes(valid, valid_length), strides)


def copy(defines: dict[str, int | str], parameters: int) -> Callable[[], None]:
    size = int(defines["BYTES"])
    target, source, fill, flip = struct.unpack("=qq16s16s", _memory.read_bytes(parameters, 48))
    walk = _Walk.read(parameters + 48, 2)

    def as_bytes(address: int, shape: list[int], strides: list[int]) -> Array:
        if address % size and 0 not in shape:
            raise _memory.MemoryFault(f"misaligned access of {size} bytes")
        return _memory.view(address, np.uint8, [*shape, size], [*(s * size for s in strides), 1])

    def work() -> None:
        values = as_bytes(source, walk.valid, walk.strides[1]) ^ np.frombuffer(
            flip[:size], np.uint8
        )
        result = as_bytes(target, walk.shape, walk.strides[0])
        if walk.valid != walk.shape:
            result[...] = np.frombuffer(fill[:size], np.uint8)
        result[tuple(map(slice, walk.valid))] = values

    return work


def finish(defines: dict[str, int | str], parameters: int) -> Callable[[], None]:
    real = np.float64 if defines["REAL"] == "double" else np.float32
    words = struct.unpack("=9q2d8q", _memory.read_bytes(parameters, 152))
    pointers, (scale_c, scale_d, amax, alpha, beta, activation), codes = (
        words[:6],
        words[6:12],
        words[12:18],
    )
    walk = _Walk.read(parameters + 152, 6)

    def stored(i: int) -> Array:
        if words[18] >> i & 1 and (
            pointers[i] % 8 or walk.shape[-1] % 8 or walk.strides[i][-1] != 1
        ):
            raise _memory.MemoryFault("misaligned access of 8 elements")
        return _memory.view(pointers[i], _numbers.STORAGE[codes[i]], walk.shape, walk.strides[i])

    def value(i: int, absent: float) -> Array:
        return np.asarray(_numbers.widen(stored(i), codes[i]) if pointers[i] else absent, real)

    def single(address: int) -> float:
        return float(_memory.read(address, "f")) if address else 1.0

    @np.errstate(all="ignore")
    def work() -> None:
        x = real(alpha) * value(2, 1) * value(3, 1) * value(1, 0)
        if beta:
            x += real(beta * single(scale_c)) * value(4, 0)
        x += value(5, -0.0)
        x = (x, np.maximum(x, 0), _numbers.gelu(x))[activation]
        if amax:
            _memory.write(amax, "f", np.maximum(np.abs(x).max(), single(amax)))
        stored(0)[...] = _numbers.narrow(x * real(single(scale_d)), codes[0])

    return work
