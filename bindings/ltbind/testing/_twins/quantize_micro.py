"""Twins of the kernels that quantise to MXFP8, MXFP4 and NVFP4."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ltbind.testing import _memory, _numbers
from ltbind.testing._memory import Array
from ltbind.testing._twins import microscaling
from ltbind.testing._twins.checks import (
    WARP_SIZE,
    Work,
    ceil_div,
    current_launch,
    demand,
    demand_aligned,
)
from ltbind.testing._twins.formats import code_among, size_of
from ltbind.testing._twins.macros import Macros
from ltbind.testing._twins.quantising import read_floats

_X_CODES = (_numbers.F16, _numbers.BF16, _numbers.F32, _numbers.F64)


def quantize_micro(macros: Macros, p: Any) -> Work:
    launch, held = current_launch(), macros["HELD"]
    demand(launch.threads % WARP_SIZE == 0, "a warp is not whole")
    demand(launch.blocks * launch.threads * held >= p.spans, "a span has no thread")
    held_bytes = held * macros["SPAN"] * size_of(macros["X_CODE"])
    demand(held_bytes <= 128, "a thread has too few registers for its spans")
    demand(not macros["ONE_ROW"] or p.spans == p.spans_across, "x has more than one row")
    if macros["WIDE"]:
        _demand_whole_spans(macros, p, contiguous=2)
    return _work(macros, p)


def quantize_micro_transposed(macros: Macros, p: Any) -> Work:
    launch, side = current_launch(), macros["SIDE"]
    macros.expect("THREADS", launch.threads)
    is_taken = size_of(macros["X_CODE"]) <= 4 and macros["PHASE"] != "WHOLE"
    demand(is_taken, "the kernel lacks this type or phase")
    squares = _shape(p)[0] * ceil_div(p.rows, side) * ceil_div(p.columns, side)
    demand(launch.blocks == squares, "the grid is not one block a square")
    _demand_whole_spans(macros, p, contiguous=1)
    return _work(macros, p)


def _shape(p: Any) -> tuple[int, int, int]:
    return p.spans // (p.rows * p.spans_across), p.rows, p.columns


def _demand_whole_spans(macros: Macros, p: Any, contiguous: int) -> None:
    shape, size = _shape(p), size_of(macros["X_CODE"])
    has_runs = p.x_stride[contiguous] == 1 and shape[contiguous] % macros["RUN"] == 0
    demand(has_runs and p.columns % macros["SPAN"] == 0, "a span is not whole and contiguous")
    others = [p.x_stride[i] * size for i in range(3) if i != contiguous and shape[i] > 1]
    demand_aligned(16, p.x, *others)
    demand_aligned(8 if macros["VALUE_CODE"] == _numbers.E2M1 else 16, p.values)


def _work(macros: Macros, p: Any) -> Work:
    """What both kernels of micro.cuh compute."""
    scale_code = code_among(macros, "SCALE_CODE", tuple(microscaling.BLOCKS))
    is_nvfp4 = scale_code == _numbers.E4M3
    code = code_among(macros, "VALUE_CODE", microscaling.VALUES[scale_code])
    x_code = code_among(macros, "X_CODE", _X_CODES)
    phase, phases = macros["PHASE"], ("MEASURED", "WHOLE") if is_nvfp4 else ("OWN",)
    demand(phase in ("GIVEN", *phases), "the format lacks this phase")
    macros.ignore("VALUES_FIT")
    shape, block = _shape(p), microscaling.BLOCKS[scale_code]
    counts = block.counts(shape)
    is_counted = p.spans_across * macros["SPAN"] == counts[2] * block.width
    demand(is_counted and p.spans % (p.rows * p.spans_across) == 0, "the spans are miscounted")
    demand(code != _numbers.E2M1 or p.columns % 2 == 0, "a row ends within a byte")

    @np.errstate(all="ignore")
    def work() -> None:
        x = read_floats(p.x, x_code, shape, p.x_stride)
        largest = microscaling.largest_of_blocks(x, scale_code)
        if is_nvfp4:
            whole = _find_whole(p, phase, largest)
            scales = microscaling.nvfp4_scales(largest, whole)
            inverses = microscaling.nvfp4_inverses(scales, whole)
        else:
            scales = (
                _given(p, counts) if phase == "GIVEN" else microscaling.mx_scales(largest, code)
            )
            inverses = microscaling.mx_inverses(scales)
        if code == _numbers.E2M1:
            are_finite = np.logical_and.reduceat(np.isfinite(x), range(0, shape[2], block.width), 2)
            is_spoilt = ~are_finite | np.isnan(inverses)
            scales = np.where(is_spoilt, microscaling.NAN_SCALES[scale_code], scales)
            values = microscaling.e2m1_values(x, inverses, is_spoilt, block)
        else:
            values = microscaling.fp8_values(x, inverses, code, block)
        if p.scales:
            _memory.view(p.scales, np.uint8, counts)[...] = scales
        _memory.view(p.values, np.uint8, values.shape)[...] = values

    return work


def _given(p: Any, counts: Sequence[int]) -> Array:
    return _memory.view(p.given, np.uint8, counts, [*p.given_stride])


def _find_whole(p: Any, phase: str, largest_of_blocks: Array) -> np.float32:
    """It is written too, if it is wanted."""
    whole: np.float32
    if phase == "GIVEN":
        (whole,) = read_floats(p.given, p.given_code, [1], [1])
    elif phase == "MEASURED":
        whole = microscaling.whole_for(read_floats(p.largest, _numbers.F32, [1], [1])[0])
    else:
        whole = microscaling.whole_for(largest_of_blocks.max())
    if p.whole:
        _memory.view(p.whole, np.float32, [1])[...] = whole
    return whole
