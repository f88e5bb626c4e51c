"""Launches the two kernels of micro.cuh, which quantise to MXFP8, MXFP4 and NVFP4."""

from math import prod
from typing import Any, NamedTuple

from ltbind._binding.library.errors import UnsupportedError
from ltbind._formats.elements import E2M1, F64, U8, Element
from ltbind._formats.encodings import MICRO_ELEMENTS, Encoding
from ltbind._formats.scalings import MX, NV, TENSOR, Scaling
from ltbind._kernels.quantize.launch import (
    Phase,
    add_measurement,
    add_scale_of_nothing,
    load_defines,
    reshaped,
)
from ltbind._kernels.quantize.tiling import (
    SPAN,
    SQUARE_SIDE,
    SQUARE_THREADS,
    has_whole_runs,
    is_large_and_transposed,
    is_small_tensor,
)
from ltbind._runtime.arrays.views import Shape, View, ceil_div, round_up
from ltbind._runtime.jit.launch import Defines, Kernel
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.walk import WARP_SIZE

_THREADS = 128
_MOST_THREADS = 1024  # of blocks that each measure all of x, and so should be few
_HELD_BYTES = 64  # of x, that a thread loads at once
_MOST_SPANS = 1 << 31


class MicroArrays(NamedTuple):
    """Those of one quantisation of `x[..., rows, k]`. All that it writes are dense.

    `given` is NVFP4's float32, or has the blocks' scales of MX, which may broadcast.
    """

    x: View
    values: View  # in bytes
    blocks: View | None  # their scales
    whole: View | None = None  # NVFP4's float32
    given: View | None = None


class _Launch(NamedTuple):
    kernel: str  # which has its file's name
    blocks: int
    threads: int
    defines: Defines


def stored_as(name: str, element: Element, shape: Shape, axis: int = -1) -> tuple[Element, Shape]:
    """The dtype and the shape of the array that holds values of this type and shape."""
    if element is not E2M1:
        return element, shape
    sizes = list(shape)
    if sizes[axis] % 2:
        raise ValueError(
            f"{name} has {sizes[axis]} values along the contracted axis, but e2m1 needs an even "
            "number: a byte holds two"
        )
    sizes[axis] //= 2
    return U8, tuple(sizes)


def add_micro_quantizer(
    builder: Builder, encoding: Encoding, arrays: MicroArrays, *, lets_next_start: bool = False
) -> None:
    """For `lets_next_start`, see `Prologue`."""
    element, (mode, *_) = encoding
    if element not in MICRO_ELEMENTS.get(mode, ()) or encoding != Encoding.of(element, mode):
        raise UnsupportedError(f"ltbind has no kernel that quantises to {encoding}")
    x, values, blocks, whole, given = arrays
    if given and mode is NV:
        given = given.laid_out((), ())
    if not x.size:
        add_scale_of_nothing(builder, whole, given)
        return

    x, given = _with_three_axes(builder, x, given, mode)
    phase = _phase(x, mode, is_given=bool(given))
    largest = add_measurement(builder, x) if phase is Phase.MEASURED else None
    batch, rows, columns = x.shape
    spans_across = round_up(columns, mode.block.k) // SPAN
    spans = batch * rows * spans_across
    if spans >= _MOST_SPANS:
        raise UnsupportedError(
            f"quantize takes fewer than {_MOST_SPANS * SPAN // mode.block.k} blocks in mode "
            f"{mode!r}, and x has {prod(mode.shape(x.shape))}. Split it."
        )
    launch = _choose_launch(x, spans, phase)
    defines = launch.defines | load_defines(builder, x, values)
    defines |= {"VALUE_CODE": element.code, "SCALE_CODE": mode.element.code, "PHASE": phase.name}
    pointers = {
        "x": x,
        "values": values,
        "scales": blocks,
        "whole": whole,
        "given": given,
        "largest": largest,
    }
    constants: dict[str, Any] = {
        "x_stride": x.strides,
        "rows": rows,
        "columns": columns,
        "given_stride": given.steps if given and mode is MX else (0, 0, 0),
        "spans_across": spans_across,
        "spans": spans,
        "given_code": given.dtype.code if given else 0,
        "lets_next_start": lets_next_start,
    }
    kernel = Kernel(builder.device, f"_kernels/quantize/{launch.kernel}.cu", launch.kernel, defines)
    builder.add(kernel.step(launch.blocks, launch.threads, pointers, constants))


def _with_three_axes(
    builder: Builder, x: View, given: View | None, mode: Scaling
) -> tuple[View, View | None]:
    """Both as `[batch, rows, columns]`: as one row, if that cuts no block and needs no copy."""
    of_blocks = given.broadcast(mode.shape(x.shape)) if given and mode is MX else None
    *batch_shape, rows, k = x.shape if len(x.shape) >= 2 else (1, *x.shape)
    shape = (prod(batch_shape), rows, k)
    views = (x, of_blocks) if of_blocks else (x,)
    if k % mode.block.k == 0 and all(view.is_dense() for view in views):
        shape = (1, 1, x.size)
    if of_blocks:
        given = reshaped(builder, of_blocks, mode.shape(shape))
    return reshaped(builder, x, shape), given


def _phase(x: View, mode: Scaling, *, is_given: bool) -> Phase:
    if is_given:
        return Phase.GIVEN
    if mode is MX:
        return Phase.OWN
    # Short rows are filled up to a span, which must not make a small x a large one.
    batch, rows, columns = x.shape
    filled_up = x.corner((batch, rows, round_up(columns, SPAN)))
    return Phase.WHOLE if is_small_tensor(filled_up, TENSOR) else Phase.MEASURED


def _choose_launch(x: View, spans: int, phase: Phase) -> _Launch:
    batch, rows, columns = x.shape
    if is_large_and_transposed(x) and x.dtype is not F64:
        squares = batch * ceil_div(rows, SQUARE_SIDE) * ceil_div(columns, SQUARE_SIDE)
        return _Launch("quantize_micro_transposed", squares, SQUARE_THREADS, {})
    held = ceil_div(_HELD_BYTES, SPAN * x.dtype.size)
    threads = _THREADS
    if phase is Phase.WHOLE:
        threads = min(round_up(ceil_div(spans, held), WARP_SIZE), _MOST_THREADS)
    defines: Defines = {
        "WIDE": int(has_whole_runs(x, axis=2) and columns % SPAN == 0),
        "ONE_ROW": int(batch * rows == 1),
        "HELD": held,
    }
    return _Launch("quantize_micro", ceil_div(spans, held * threads), threads, defines)
