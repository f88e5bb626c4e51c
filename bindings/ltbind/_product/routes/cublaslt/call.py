"""Fits the arrays of a flat product to one call of cuBLASLt, and adds that call."""

from ltbind._binding.library import faults
from ltbind._binding.library.type_rules import HOPPER
from ltbind._formats.elements import F16, I8
from ltbind._kernels.epilogue import Epilogue
from ltbind._kernels.finish.launch import finish
from ltbind._product.fitting import Fitter, Needs
from ltbind._product.product import Product
from ltbind._product.routes.cublaslt import bands, rules, scaling
from ltbind._product.routes.cublaslt.gemm import add_gemm
from ltbind._product.routes.cublaslt.problem import DenseArrays
from ltbind._runtime.arrays.matrices import matrix_of
from ltbind._runtime.arrays.views import View
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.scalars import BOTH, NEITHER, Scalars, in_c


def add_whole_call(builder: Builder, product: Product, needs: Needs) -> None:
    """The library applies the scales and the epilogue."""
    fit, epilogue = Fitter(builder, product, needs), product.epilogue
    a = _sound_operand(builder, product.a.name, fit.a())
    b = _sound_operand(builder, product.b.name, fit.b())
    scales = scaling.arrange(builder, product, fit) if product.is_scaled else scaling.NONE
    c = fit.c(epilogue.c) if epilogue.c else None
    bias = None
    if epilogue.bias:
        bias = fit.bias(epilogue.bias, rules.bias_dtype(product), needs.alignment)
    scale_d = scaling.single(fit, "scales.d", epilogue.scale_d)
    scale_c = scaling.single(fit, "scales.c", epilogue.scale_c)
    d = fit.d()
    if c:
        c = _sound_c(builder, product, fit, c, d)
    epilogue = epilogue._replace(c=c, bias=bias, scale_c=scale_c, scale_d=scale_d)
    arrays = DenseArrays(
        a, b, d, scale_a=scales.a, scale_b=scales.b, alpha=scales.alpha, **epilogue.arrays
    )
    add_gemm(
        builder,
        arrays,
        product.options,
        activation=epilogue.activation,
        modes=scales.modes,
        c_dtype=rules.c_dtype(product),
        applies=BOTH,
        banded=_is_banded(builder, product),
    )


def add_sums_and_finish(builder: Builder, product: Product, needs: Needs) -> None:
    """The library does only what our finishing kernel cannot: block scales, and complex terms."""
    fit = Fitter(builder, product, needs)
    if product.has_float16_sums:
        builder.add(_check_float16_scalars)
    is_complex = product.dtype.is_complex
    library_scales = product.is_scaled and product.has_blocks
    a = _sound_operand(builder, product.a.name, fit.a())
    b = _sound_operand(builder, product.b.name, fit.b())
    for_library = product._replace(a=product.a.finest, b=product.b.finest)
    scales = scaling.arrange(builder, for_library, fit) if library_scales else scaling.NONE
    c = fit.c(product.c) if product.c and is_complex else None
    sums = fit.sums(rules.sums_dtype(product))
    if c:
        c = _sound_c(builder, product, fit, c, sums)
    arrays = DenseArrays(a, b, sums, c=c, scale_a=scales.a, scale_b=scales.b)
    add_gemm(
        builder,
        arrays,
        product.options,
        activation=None,
        modes=scales.modes,
        c_dtype=sums.dtype,
        applies=BOTH if is_complex else NEITHER,
    )
    if is_complex:
        _finish_complex(builder, product, sums.corner(product.d.shape))
    elif product.b.is_microscaled:
        product._replace(a=product.a.coarse, b=product.b.coarse).finish(builder, sums)
    else:
        product.finish(builder, sums, is_scaled=library_scales)


def _check_float16_scalars(addresses: list[int], stream: int, scalars: Scalars) -> None:
    """Our kernel could take any, but what a call accepts must not depend on its route."""
    in_c(scalars, F16)


def _is_banded(builder: Builder, product: Product) -> bool:
    """Whether a layer's program is one call of the library, as it would be at any row count."""
    has_other_steps = builder.steps or builder.last_steps
    return (
        builder.may_generalise
        and not (has_other_steps or product.c or product.is_scaled or product.options.tune)
        and product.dtype.size > 1
        and product.batch == 1
        and product.m in bands.row_counts(product.n, product.k)
        and rules.is_aligned(product)
    )


def _sound_c(builder: Builder, product: Product, fit: Fitter, c: View, d: View) -> View:
    """c, or its copy in the result where a known fault would misread it."""
    capability, of_c, of_d = builder.device.capability, matrix_of(c), matrix_of(d)
    assert of_c and of_d
    # On Hopper the faulty algorithm is none of the fast ones, so a hazard is enough there.
    copies_int8 = product.dtype is I8 and capability != HOPPER and not builder.strict
    if copies_int8 and of_c.ld != of_d.ld and faults.INT8_C_PITCH.affects(capability):
        why = faults.INT8_C_PITCH.cited("cuBLASLt can misread a c whose rows lie otherwise")
        return fit.c_as_d(c, d, why)
    if product.batch > 1:
        why = "a batch can fault if c is not the result"
        if product.options.tf32 and of_c != of_d and faults.BATCHED_TF32.affects(capability):
            return fit.c_as_d(c, d, faults.BATCHED_TF32.cited(why))
        if not builder.is_same(c, d) and faults.BATCHED_C.affects(capability):
            return fit.c_as_d(c, d, faults.BATCHED_C.cited(why))
    return c


def _sound_operand(builder: Builder, name: str, view: View) -> View:
    """The operand, or a copy with room behind it where a known fault would read past its end."""
    fault, span_bytes = faults.SHARED_BATCH, view.span.last
    is_small_and_shared = view.overlaps_itself and span_bytes < faults.SMALL_OPERAND
    if not (is_small_and_shared and fault.affects(builder.device.capability)):
        return view
    why = fault.cited("cuBLASLt reads past the end of a small operand that batches share")
    builder.extra(f"copy {name}", why, f"Pass a contiguous {name}")
    length = span_bytes // view.dtype.size
    copy = builder.scratch(view.dtype, (length + faults.SMALL_OPERAND // view.dtype.size,))
    elementwise.copy(builder, copy.corner((length,)), view._replace(shape=(length,), strides=(1,)))
    return copy._replace(shape=view.shape, strides=view.strides)


def _finish_complex(builder: Builder, product: Product, sums: View) -> None:
    """The library has applied alpha, beta and c. A bias adds to each part by itself."""
    for part in range(2):
        bias = elementwise.complex_part(product.bias, part) if product.bias else None
        target = elementwise.complex_part(product.d, part)
        finish(builder, target, elementwise.complex_part(sums, part), Epilogue(bias=bias))
