"""The twin of quantize.cu."""

import struct
from collections.abc import Callable

import numpy as np

from ltbind.testing import _memory, _numbers

_LIMITS = {_numbers.I8: 127, _numbers.E4M3: 448, _numbers.E5M2: 57344}


def quantize(defines: dict[str, int | str], parameters: int) -> Callable[[], None]:
    words = struct.unpack("=19q", _memory.read_bytes(parameters, 152))
    x_at, values_at, scales_at, shared, wide, rows, columns = words[:7]
    x_code, code = int(defines["X_CODE"]), int(defines["VALUE_CODE"])
    height, width, down, across, tiles = words[13:18]
    shape, limit = (tiles // (down * across), rows, columns), _LIMITS[code]
    if wide and (x_at % 16 or values_at % 8 or columns % 8):
        raise _memory.MemoryFault("misaligned access of 8 elements")

    @np.errstate(all="ignore")
    def work() -> None:
        stored = _memory.view(x_at, _numbers.STORAGE[x_code], shape, words[7:10])
        x = _numbers.widen(stored, x_code).astype(np.float32)
        sizes = np.nan_to_num(np.abs(x), nan=np.nan if code == _numbers.I8 else 0, posinf=0)
        for axis, step in ((1, height), (2, width)):
            sizes = np.maximum.reduceat(sizes, range(0, shape[axis], step), axis)
        largest = sizes.max(keepdims=True) if shared else sizes
        scales = np.maximum(np.where(largest == 0, 1, largest / limit), np.float32(2.0**-126))
        _memory.view(scales_at, np.float32, scales.shape, words[10:13])[...] = scales
        if not shared:
            scales = scales[:, np.arange(rows) // height][:, :, np.arange(columns) // width]
        values = _numbers.narrow(np.clip(x / scales, -limit, limit), code)
        _memory.view(values_at, _numbers.STORAGE[code], shape)[...] = values

    return work
