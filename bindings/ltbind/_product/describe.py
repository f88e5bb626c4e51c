"""The rules of `matmul` for shapes and dtypes: from a call's views to a `Product`."""

import numpy as np

from ltbind._formats.elements import (
    BF16,
    C64,
    E2M1,
    F16,
    F32,
    F64,
    FLOATS,
    FP8,
    I8,
    I32,
    NARROW,
    OPERANDS,
    QUANTISED,
    SCALES,
    U8,
    Element,
    listed,
)
from ltbind._formats.encodings import Encoding
from ltbind._formats.scalings import TENSOR, VECTOR, Scaling
from ltbind._kernels.epilogue import Epilogue
from ltbind._kernels.factor import Factor
from ltbind._kernels.finish.launch import in_float32
from ltbind._product import describe_microscaled as micro
from ltbind._product.options import ProductOptions
from ltbind._product.product import Product
from ltbind._runtime.arrays.views import Shape, View
from ltbind._runtime.plan import elementwise, planning
from ltbind._runtime.plan.builder import Builder


def factor(
    name: str,
    values: View,
    scale: View | None,
    mode: Scaling,
    *,
    k_last: bool,
    whole: View | None = None,
) -> Factor:
    """Check an operand and its scale, and transpose both if k is not the last axis.

    `whole` is the second of a pair of scales.
    """
    if not values.shape:
        raise ValueError(f"{name} has no axes. To multiply by a number, use alpha.")
    is_vector = len(values.shape) == 1
    if is_vector:
        matrices = values.regroup((1, *values.shape))
    elif k_last:
        matrices = values
    else:
        matrices = values.mT
    element = micro.element_of(values.dtype, mode)
    micro.check_element(name, element, mode)
    if element is E2M1:
        matrices = matrices._replace(dtype=U8)
    operand = Factor(matrices, Encoding(element), name=name, is_vector=is_vector)
    scales: dict[Scaling, View] = {}
    if scale or mode.is_micro:
        scales[mode] = checked_scale(operand, values.shape, scale, mode, k_last=k_last)
    if whole:
        scaling, whole = micro.whole_scale(name, whole, operand.shape, mode)
        scales[scaling] = whole
    return operand._replace(encoding=Encoding(element, (*scales,)), scales=(*scales.values(),))


def checked_scale(
    operand: Factor, given_shape: Shape, scale: View | None, mode: Scaling, *, k_last: bool
) -> View:
    """The scale of an operand `[..., rows, k]`, with its axes in that order."""
    name, shape = operand.name, operand.shape
    if mode.is_micro:
        scale = micro.block_scale(name, scale, mode)
    else:
        assert scale
        check_scale_dtype(f"the scale of {name}", scale)
    *batch, rows, k = shape
    row_blocks, k_blocks = mode.shape((rows, k))
    matrix = (row_blocks, k_blocks) if k_last else (k_blocks, row_blocks)
    whole = matrix if mode is TENSOR else (*batch, *matrix)
    if mode is VECTOR and rows != k and scale.shape == matrix[::-1]:  # it cannot be one for each k
        scale = scale.mT
    if fits(scale, whole, mode):
        scale = scale.regroup(whole)
    # With more axes, a scale for each batch could pass for one that the batches share.
    elif len(scale.shape) <= 2 and fits(scale, matrix, mode):
        scale = scale.regroup(matrix)
    else:
        if mode is TENSOR:
            wanted = "one element"
        else:
            wanted = f"shape {whole if mode.splits_k else mode.public_shape(shape, -1)}"
        packed = f", with {k} values along k" if operand.dtype is E2M1 else ""
        raise ValueError(
            f"the scale of {name} has shape {scale.shape}, but mode {mode!r} needs {wanted} for "
            f"{name} of shape {given_shape}{packed}. The mode is never guessed from a shape: "
            "state it."
        )
    return scale if k_last else scale.mT


def fits(scale: View, shape: Shape, mode: Scaling) -> bool:
    """Axes of length 1 may be added or left out, but not moved: that would be a transposition."""
    other_rank = mode is TENSOR or len(scale.shape) != len(shape)
    return scale.shape == shape or (other_rank and _squeezed(shape) == _squeezed(scale.shape))


def describe(
    builder: Builder, options: ProductOptions, a: Factor, b: Factor, *, keep_empty: bool = False
) -> Product | None:
    """Check the call and make its result. None if that is empty, unless `keep_empty`."""
    views = builder.views
    batch = _batch_shape(a, b)
    m, n = a.shape[-2], b.shape[-2]
    is_gated = check_gate(options, n)
    sums_shape, result_shape = (*batch, m, n), (*batch, m, n // 2 if is_gated else n)
    dtype = result_dtype(options, a, b, views)
    if dtype is I32 or dtype.is_complex:
        builder.scalar_dtype = dtype
    elif options.fast_accum and a.dtype is F16:
        builder.scalar_dtype = F16
    else:
        builder.scalar_dtype = F64 if F64 in (dtype, a.dtype) else F32

    c, bias, residual = views.get("c"), views.get("bias"), views.get("residual")
    if c:
        c = _broadcast("c", c, _as_seen(sums_shape, a, b)).regroup(sums_shape)
    elif "scales.c" in views:
        raise ValueError("scales.c is given, but there is no c to scale")
    if bias:
        bias = _checked_bias(bias, (*batch, 1, n), a, b).broadcast(sums_shape)
    seen_shape = _as_seen(result_shape, a, b)
    if residual:
        residual = _broadcast("residual", residual, seen_shape).regroup(result_shape)
    may_be = "residual" if residual else "c"
    if residual and not options.activation:  # then a layer's residual is the library's c
        c, residual = residual, None
    scale_c, scale_d, amax = (_single(builder, slot) for slot in ("c", "d", "amax"))
    if amax:
        amax = planning.output(builder, F32, views["scales.amax"].shape, name="scales.amax")
    d = planning.output(builder, dtype, seen_shape, may_be=may_be).regroup(result_shape)
    if not d.size and not keep_empty:
        if amax:
            elementwise.fill(builder, amax)
        builder.notes.append("The result is empty, so nothing runs.")
        return None
    epilogue = Epilogue(c, bias, options.activation, scale_c, scale_d, amax, residual)
    return Product(with_batch(a, batch), with_batch(b, batch), d, epilogue, options)


def _batch_shape(a: Factor, b: Factor) -> Shape:
    """That of the result, if the operands fit each other."""
    if a.k != b.k:
        raise ValueError(
            f"{a.name} and {b.name} do not fit: the contracted axis has length {a.k} in {a.name} "
            f"but {b.k} in {b.name}"
        )
    of_a, of_b = a.stored.shape[:-2], b.stored.shape[:-2]
    if of_a == of_b or not of_b:
        return of_a
    try:
        return np.broadcast_shapes(of_a, of_b)
    except ValueError:
        raise ValueError(
            f"the batch shapes {of_a} of {a.name} and {of_b} of {b.name} "
            "cannot be broadcast together"
        ) from None


def _as_seen(shape: Shape, a: Factor, b: Factor) -> Shape:
    """`[..., m, n]` as the caller has it: without the axis of an operand that is a vector."""
    *seen, m, n = shape
    if not a.is_vector:
        seen.append(m)
    if not b.is_vector:
        seen.append(n)
    return tuple(seen)


def check_gate(options: ProductOptions, n: int) -> bool:
    """Whether the columns are a gate and its `up`."""
    activation = options.activation
    if not (activation and activation.is_gated):
        return False
    if n % 2:
        raise ValueError(
            f"{activation!r} needs columns [gate | up] of one width, and there are {n}"
        )
    return True


def check_bias(bias: View, n: int) -> None:
    """That of a layer, which all rows share."""
    if not _is_one_row(bias, n):
        raise ValueError(f"bias has shape {bias.shape}, but needs {(n,)}: one for each column")


def _is_one_row(bias: View, n: int) -> bool:
    return bias.shape[-1:] == (n,) and bias.size == n


def _checked_bias(bias: View, shape: Shape, a: Factor, b: Factor) -> View:
    """One row for all batches, or one for each, which then has this shape, `[..., 1, n]`."""
    *batch, _, n = shape
    if _is_one_row(bias, n) or not batch:
        check_bias(bias, n)
        return bias.regroup((n,))
    seen = _as_seen(shape, a, b)
    if bias.shape[-1:] != (n,) or not _broadcasts(bias.shape, seen):
        raise ValueError(
            f"bias has shape {bias.shape}, but needs {(n,)}: one for each column, or {seen} to "
            "differ between batches. One that differs between rows goes in c."
        )
    return bias.broadcast(seen).regroup(shape)


def result_dtype(options: ProductOptions, a: Factor, b: Factor, views: dict[str, View]) -> Element:
    """The result's type, if the types of all arrays and the options go together."""
    _check_operands(options, a, b)
    dtype = a.dtype
    has_scales = any(name.startswith("scales.") for name in views)
    is_scaled = has_scales or bool(a.scales or b.scales or a.quantise_to)
    is_exact = dtype is I8 and not is_scaled
    if options.out_dtype:
        result = options.out_dtype
    elif "out" in views:
        result = views["out"].dtype
    elif is_exact:
        result = I32
    else:
        result = BF16 if dtype in QUANTISED else dtype

    possible: tuple[Element, ...] = (*FLOATS, *NARROW, I32) if is_exact else (*FLOATS, *NARROW)
    if dtype.is_complex:
        if is_scaled or options.activation:
            raise TypeError(f"scales and activations are not defined for {dtype} operands")
        possible = (dtype,)
    if result not in possible:
        operands = f"scaled {dtype}" if is_scaled else dtype.name
        raise TypeError(
            f"{operands} operands cannot give a result of dtype {result}. "
            f"Possible: {listed(possible)}."
        )
    _check_epilogue(options, result, views)
    return result


def _check_operands(options: ProductOptions, a: Factor, b: Factor) -> None:
    dtype = a.dtype
    is_weight_only = dtype in (F16, BF16) and (a.quantise_to is not None or b.is_microscaled)
    are_small_floats = dtype in (*FP8, E2M1) and b.dtype in (*FP8, E2M1)
    if dtype is not b.dtype and not are_small_floats and not is_weight_only:
        may_mix = "only the FP8 kinds and e2m1 may mix"
        if a.is_microscaled or b.is_microscaled:
            may_mix += f", and {a.name} may be float16 or bfloat16 where {b.name} is microscaled"
        raise TypeError(
            f"{a.name} has dtype {dtype} but {b.name} has {b.dtype}. "
            f"Operands share one dtype; {may_mix}."
        )
    if dtype not in (*OPERANDS, E2M1):
        raise TypeError(f"{dtype} cannot be multiplied. Supported: {listed(OPERANDS)}.")
    if options.tf32 and dtype not in (F32, C64):
        raise ValueError(f"precision='tf32' is for float32 and complex64 operands, not {dtype}")
    if options.fast_accum and (a.is_microscaled or b.is_microscaled):
        raise ValueError("fast_accum is not for MXFP8, MXFP4 or NVFP4")
    if options.fast_accum and not (dtype in FP8 or dtype is b.dtype is F16):
        raise ValueError(
            f"fast_accum is for FP8 operands and for two of float16, not {dtype} by {b.dtype}"
        )


def _check_epilogue(options: ProductOptions, result: Element, views: dict[str, View]) -> None:
    terms: tuple[Element, ...] = (*FLOATS, *NARROW, I32)
    cure = ""
    if result.is_complex:
        terms = (result,)
    elif result is I32:
        terms, cure = (I32, I8), " Choose a floating-point out_dtype."
        if options.activation and not options.activation.is_exact:
            raise TypeError(f"GELU and SiLU have no exact int32 result.{cure}")
    for name in ("c", "bias", "residual"):
        if name in views and views[name].dtype not in terms:
            raise TypeError(
                f"{name} has dtype {views[name].dtype}, but a result of dtype {result} takes "
                f"{listed(terms)}.{cure}"
            )


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def check_scale_dtype(name: str, scale: View) -> None:
    if scale.dtype not in SCALES:
        raise TypeError(f"{name} has dtype {scale.dtype}, but scales are {listed(SCALES)}")


def _single(builder: Builder, slot: str) -> View | None:
    """The one float32 number in this slot of the call's `ScaleSet`."""
    name = f"scales.{slot}"
    scale = builder.views.get(name)
    if scale is None:
        return None
    if slot == "amax" and scale.dtype is not F32:
        raise TypeError(f"{name} has dtype {scale.dtype}, but is written in float32")
    check_scale_dtype(name, scale)
    if scale.size != 1:
        raise ValueError(f"{name} has shape {scale.shape}, but needs one element")
    return in_float32(builder, name, scale)


def _broadcasts(given: Shape, shape: Shape) -> bool:
    pairs = zip(reversed(given), reversed(shape), strict=False)
    return len(given) <= len(shape) and all(own in (1, wanted) for own, wanted in pairs)


def _broadcast(name: str, view: View, shape: Shape) -> View:
    if not _broadcasts(view.shape, shape):
        raise ValueError(f"{name} has shape {view.shape}, which does not broadcast to {shape}")
    return view.broadcast(shape)


def with_batch(factor: Factor, batch: Shape) -> Factor:
    """With its values and scales broadcast to this batch shape."""

    def stretched(view: View) -> View:
        return view.broadcast((*batch, *view.shape[-2:]))

    scales = tuple(map(stretched, factor.scales))
    return factor._replace(stored=stretched(factor.stored), scales=scales)
