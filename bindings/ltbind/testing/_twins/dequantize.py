"""Twins of the kernels that dequantise."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ltbind.testing import _memory, _numbers
from ltbind.testing._memory import Array
from ltbind.testing._twins.checks import (
    WARP_SIZE,
    Work,
    current_launch,
    demand,
    demand_aligned,
    demand_threads,
)
from ltbind.testing._twins.formats import VALUES_OF_8_BITS, VALUES_OF_16_BITS, code_among
from ltbind.testing._twins.macros import Macros
from ltbind.testing._twins.microscaling import BLOCKS, VALUES
from ltbind.testing._twins.quantising import read_floats
from ltbind.testing._twins.scales import Scales


def dequantize(macros: Macros, p: Any) -> Work:
    """Widens 8-bit rows, times their scales, into the target."""
    code = code_among(macros, "VALUE_CODE", VALUES_OF_8_BITS)
    scales = Scales(macros, "SCALE_CODE", macros["BLOCK_WIDTH"], p.scales, p.scale_layout)
    return _work(macros, p, scales, lambda: _read_values(p, code), row_bytes=p.k)


def dequantize_micro(macros: Macros, p: Any) -> Work:
    """The same for MXFP8, MXFP4 and NVFP4."""
    micro_code = code_among(macros, "MICROSCALE_CODE", tuple(BLOCKS))
    code = code_among(macros, "VALUE_CODE", VALUES[micro_code])
    scales = Scales(macros, "SCALE_CODE", macros["WHOLE_ROW"], p.scales, p.scale_layout)
    demand(not (p.micro_layout.row_shift or p.scale_layout.row_shift), "no block has several rows")
    demand(p.micro_blocks > 0, "an empty array of scales is read")

    def read_scaled() -> Array:
        return np.asarray(_read_values(p, code) * _read_microscales(p, micro_code))

    return _work(
        macros, p, scales, read_scaled, row_bytes=p.k // 2 if code == _numbers.E2M1 else p.k
    )


def _work(
    macros: Macros, p: Any, scales: Scales, read: Callable[[], Array], *, row_bytes: int
) -> Work:
    target_code = code_among(macros, "TARGET_CODE", (*VALUES_OF_16_BITS, _numbers.F32))
    storage = _numbers.STORAGE[target_code]
    macros.expect("THREADS", current_launch().threads)
    demand_threads(p.warps * WARP_SIZE)
    has_whole_batches = p.warps % (p.stretches * p.rows) == 0
    demand(p.stretches * macros["STRETCH"] >= p.k and has_whole_batches, "a row is not covered")
    demand_aligned(16, p.values, row_bytes, p.value_batch_stride, p.value_row_stride)
    demand_aligned(16, p.target, p.target_batch_stride * storage.itemsize)

    @np.errstate(all="ignore")
    def work() -> None:
        wide = scales.applied(read())
        target = _memory.view(p.target, storage, wide.shape, (p.target_batch_stride, p.k, 1))
        target[...] = _numbers.narrow(wide.astype(np.float32), target_code)

    return work


def _batch(p: Any) -> int:
    return int(p.warps // (p.stretches * p.rows))


def _read_values(p: Any, code: int) -> Array:
    strides = (p.value_batch_stride, p.value_row_stride, 1)
    if code != _numbers.E2M1:
        return read_floats(p.values, code, (_batch(p), p.rows, p.k), strides)
    stored = _memory.view(p.values, np.uint8, (_batch(p), p.rows, p.k // 2), strides)
    return _numbers.unpack_e2m1(stored)


def _read_microscales(p: Any, code: int) -> Array:
    """One for each element. The padding of k has that of the last block."""
    layout = p.micro_layout
    strides = (layout.batch_stride, layout.row_stride, layout.column_stride)
    scales = read_floats(p.microscales, code, (_batch(p), p.rows, p.micro_blocks), strides)
    blocks = np.minimum(np.arange(p.k) // BLOCKS[code].width, p.micro_blocks - 1)
    return np.asarray(np.abs(scales)[..., blocks])
