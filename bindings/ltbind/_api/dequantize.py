"""`dequantize`: values times their scales."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeVar

from ltbind._api.scales import NOT_ONE_ARRAY, named_arrays
from ltbind._formats import elements
from ltbind._formats.elements import BF16, F16, F32, NARROW, QUANTISED, Element, listed
from ltbind._formats.scalings import Scaling
from ltbind._kernels.dequantize.launch import K_MULTIPLE, dequantize_into
from ltbind._product import describe_microscaled as micro
from ltbind._product.describe import factor, with_batch
from ltbind._product.flatten import reshaped
from ltbind._runtime.arrays import dynamo
from ltbind._runtime.arrays.views import View, alignment_of, round_up
from ltbind._runtime.plan import arguments, elementwise
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.collect import Names, collect
from ltbind._runtime.plan.dispatcher import Dispatcher, dispatcher_for
from ltbind._runtime.plan.planning import Operation

Array = TypeVar("Array")

_RESULTS = (BF16, F16, F32)
_NAMES = ("values", "scale")


class _Request(NamedTuple):
    mode: Scaling
    dtype: Element


@dynamo.entrance
def dequantize(
    values: Array, scale: Any, *, mode: str = "tensor", dtype: Any = "bfloat16"
) -> Array:
    """`values * scale`, for what `quantize` gives along the last axis, as a contiguous array.

    `dtype` is bfloat16, float16 or float32. Each product is computed in float32, and rounded once.
    In the modes "1x32" and "1x16", values of uint8 are e2m1, so the last axis becomes twice as
    long. In "1x16", `scale` is the pair of the blocks' scales and one float32.
    """
    if isinstance(scale, NOT_ONE_ARRAY):
        arrays = [values]
        names = collect(("values",), arrays, *named_arrays("scale", scale))
    else:
        arrays, names = [values, scale], _NAMES
    dispatcher = _dispatcher(arguments.mode("mode", mode), elements.parse(dtype, "dtype"), names)
    result: Array = dispatcher.call(arrays)
    return result


@lru_cache(maxsize=32)
def _dispatcher(mode: Scaling, dtype: Element, names: Names) -> Dispatcher:
    if dtype not in _RESULTS:
        raise TypeError(f"dtype is {dtype}, but values are dequantised to {listed(_RESULTS)}")
    return dispatcher_for(Operation(_plan, _Request(mode, dtype), names))


def _plan(builder: Builder, request: _Request) -> None:
    views, mode = builder.views, request.mode
    values = views["values"]
    element = micro.element_of(values.dtype, mode)
    micro.check_element("values", element, mode)
    if element not in QUANTISED:
        raise TypeError(f"values has dtype {values.dtype}, but needs {listed(NARROW)}")
    whole = views.get(micro.whole_of("scale"))
    given = factor("values", values, views["scale"], mode, k_last=True, whole=whole)
    result = builder.result(request.dtype, (*values.shape[:-1], given.k))
    if not result.size:
        return
    *leading, rows, k = given.shape
    given, batch = with_batch(given, tuple(leading)), prod(leading)

    def with_one_batch_axis(name: str, view: View) -> View:
        return reshaped(builder, name, view, (batch, *view.shape[-2:]))

    stored = _readable(builder, with_one_batch_axis("values", given.stored))
    scales = tuple(with_one_batch_axis("scale", scale) for scale in given.scales)
    flat = given._replace(stored=stored, scales=scales)
    target = result.regroup((batch, rows, k))
    if flat.k == k:
        dequantize_into(builder, target, flat)
        return
    padded = builder.scratch(request.dtype, flat.shape)
    dequantize_into(builder, padded, flat)
    elementwise.copy(builder, target, padded.corner(target.shape))


def _readable(builder: Builder, values: View) -> View:
    """As the kernel reads them. What a copy has in its padding never reaches the result."""
    batch, rows, k = values.shape
    batch_step, row_step, step = values.steps
    if step == 1 and alignment_of(values.alignment, batch_step, row_step, k) >= K_MULTIPLE:
        return values
    copy = builder.scratch(values.dtype, (batch, rows, round_up(k, K_MULTIPLE)))
    if k % K_MULTIPLE:
        elementwise.fill(builder, copy)
    elementwise.copy(builder, copy.corner(values.shape), values)
    return copy
