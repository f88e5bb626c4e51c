"""A layer's weight, padded with zeros to sizes that the fastest kernels take."""

from typing import Any

from ltbind._formats.elements import E2M1_PAIRS, U8, Element
from ltbind._product.options import ProductOptions
from ltbind._product.routes.cublaslt.rules import WORTH_PADDING
from ltbind._runtime import arrays as _arrays
from ltbind._runtime.arrays.views import FULL_ALIGNMENT, Shape, round_up
from ltbind._runtime.plan import elementwise, planning
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.kept import Rearranged, rearranged


def prepared(weight: Any, options: ProductOptions) -> Rearranged:
    """What a layer multiplies by, given a caller's weight, and the copy to renew if it is one."""
    operand = _arrays.describe("weight", weight)
    is_on_gpu = _arrays.device_address("weight", weight) is not None
    if is_on_gpu and not _is_worth_a_copy(operand.dtype, operand.shape, options):
        return Rearranged(weight, kept=None)
    return rearranged(weight, _plan_copy)


def padded(values: Any) -> Any:
    """For a dense weight that is the layer's own."""
    operand = _arrays.describe("weight", values)
    if _padded_shape(operand.dtype, operand.shape) == operand.shape:
        return values
    return rearranged(values, _plan_copy).array


def _is_worth_a_copy(dtype: Element, shape: Shape, options: ProductOptions) -> bool:
    """Unless a gate pairs them up, columns that need padding are multiplied apart from the rest."""
    n, k = shape
    padded_n, padded_k = _padded_shape(dtype, shape)
    is_gated = options.activation is not None and options.activation.is_gated
    if padded_k == k and (padded_n == n or not is_gated):
        return False
    uses_tensor_cores = dtype.size == 2 or options.tf32
    return dtype.size == 1 or (uses_tensor_cores and n * k >= WORTH_PADDING)


def _padded_shape(dtype: Element, shape: Shape) -> Shape:
    multiple = max(FULL_ALIGNMENT // dtype.size, 1)
    return tuple(round_up(size, multiple) for size in shape)


def _plan_copy(builder: Builder, _: None) -> None:
    weight = builder.views["weight"]
    if weight.dtype is E2M1_PAIRS:  # which few libraries can make an array of
        weight = weight._replace(dtype=U8)
    shape = _padded_shape(weight.dtype, weight.shape)
    elementwise.copy(builder, planning.output(builder, weight.dtype, shape), weight)
