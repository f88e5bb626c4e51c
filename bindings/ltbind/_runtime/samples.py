"""Made-up data for the tuner, so that it needs none of the caller's arrays and no kernel."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ltbind import _cuda
from ltbind._runtime import memory
from ltbind._runtime.dtypes import DType

_PERIOD = 4 * 16381  # elements; the prime keeps rows different, the 4 keeps a 2:4 pattern
_WINDOWS, _WINDOW = 16, 1 << 15


@cache
def period(dtype: DType, style: str, sparse: bool = False) -> NDArray[Any]:
    """The bits of "ones", of "exact" numbers (1 and 2, either sign), or of "random" ones."""
    count, random = _PERIOD * dtype.parts, np.random.default_rng(dtype.code)
    bits = np.dtype(f"u{dtype.size // dtype.parts}")

    def below(limit: int) -> NDArray[Any]:
        return random.integers(limit, size=count, dtype=bits)

    one, shift = dtype.one, dtype.mantissa_bits
    if style == "ones":
        return np.full(count, one, bits)
    if not dtype.exponent_bits:
        data = (random.integers(-2, 3, count) if style == "exact" else below(256)).astype(bits)
    elif style == "exact":
        data = one + (below(2) << shift) | below(2) << 8 * bits.itemsize - 1
    else:
        data = one - (below(4) << shift) | below(1 << shift) | below(2) << 8 * bits.itemsize - 1
    if sparse:
        pairs = data.reshape(-1, 2)
        pairs[np.arange(len(pairs)), random.integers(2, size=len(pairs))] = 0
    return data


def fill(address: int, size: int, data: NDArray[Any], stream: int) -> None:
    """Repeat `data` over these bytes of the device."""
    done = min(size, data.nbytes)
    memory.upload(address, data.view(np.uint8)[:done], stream)
    while done < size:
        _cuda.memcpy_dtod_async(address + done, address, min(done, size - done), stream)
        done *= 2


def excerpt(address: int, size: int, stream: int) -> bytes:
    """All of a small result; of a large one, evenly spaced parts that include both ends."""
    if size <= _WINDOWS * _WINDOW:
        return memory.download(address, size, stream).tobytes()
    starts = ((size - _WINDOW) * i // (_WINDOWS - 1) for i in range(_WINDOWS))
    return b"".join(memory.download(address + start, _WINDOW, stream).data for start in starts)
