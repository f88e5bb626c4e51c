"""Quantises or casts a layer's input, once the route is known."""

from ltbind._formats.elements import F32, I8, NARROW
from ltbind._formats.scalings import NV, STRIPS, TENSOR, VECTOR, Scaling
from ltbind._kernels.factor import Factor
from ltbind._kernels.finish.launch import convert
from ltbind._kernels.quantize.launch import NO_PROLOGUE, Prologue, add_quantizer, check_encoding
from ltbind._kernels.quantize.micro import MicroArrays, add_micro_quantizer, stored_as
from ltbind._product.product import Product
from ltbind._runtime.arrays.views import View, round_up
from ltbind._runtime.plan.builder import Builder

_ROW_MULTIPLE = 4  # in which the library takes the rows of a product with block scales


def converted(builder: Builder, product: Product, prologue: Prologue = NO_PROLOGUE) -> Product:
    """The product, with nothing left pending."""
    a, wanted = product.a, product.a.quantise_to
    if wanted is None:
        return product
    if wanted.is_microscaled:
        assert not prologue.narrow_scales
        return product._replace(a=_microscaled(builder, a, prologue))
    if wanted.element in NARROW:
        return product._replace(a=_quantised(builder, product, prologue))
    values = a.stored
    if wanted.element is not values.dtype:
        builder.notes.append(f"x is cast to {wanted.element}.")
        values = builder.scratch(wanted.element, values.shape)
        convert(builder, values, a.stored)
    return product._replace(a=a._replace(stored=values, encoding=wanted, quantise_to=None))


def converted_for_library(builder: Builder, product: Product) -> Product:
    """Like `converted`. On the side, the quantiser widens the weight's scale to float32."""
    b, wanted = product.b, product.a.quantise_to
    quantises = wanted is not None and wanted.element in NARROW
    has_microscales = product.a.is_microscaled or b.is_microscaled
    if has_microscales or not (quantises and product.k and len(b.scales) == 1):
        return converted(builder, product)
    (scale,) = b.scales
    matrix = scale._replace(shape=scale.shape[-2:], strides=scale.strides[-2:])
    if scale.dtype is F32 or not matrix.is_dense():
        return converted(builder, product)
    wide = builder.scratch(F32, matrix.shape)
    product = product._replace(b=b._replace(scales=(wide.broadcast(scale.shape),)))
    return converted(builder, product, Prologue(narrow_scales=matrix, wide_scales=wide))


def _quantised(builder: Builder, product: Product, prologue: Prologue) -> Factor:
    """Quantise a into scratch memory that is laid out as the product reads it fastest."""
    a, x, mode = product.a, product.a.stored, _mode(product)
    check_encoding(a.multiplied_as)
    shape = mode.shape(x.shape)
    if mode is STRIPS:
        k = x.shape[-1]
        rows = x.size // k if k else 0
        padded_rows = round_up(rows, _ROW_MULTIPLE)
        values = builder.scratch(a.dtype, (padded_rows, k)).narrow(0, 0, rows).regroup(x.shape)
        rows_contiguous = builder.scratch(F32, (padded_rows, shape[-1]), order=(1, 0))
        scale = rows_contiguous.narrow(0, 0, rows).regroup(shape)
    else:
        values = builder.scratch(a.dtype, x.shape)
        scale = builder.scratch(F32, shape)
    given: View | None = a.scale
    if given and mode is TENSOR:
        given = given.corner(shape)
    add_quantizer(builder, x, values, mode, scale, given, prologue)
    scale = scale.broadcast((*x.shape[:-2], *shape[-2:]))
    has_spare_rows = mode is STRIPS and x.shape[-1] > 0
    return Factor.of(a.name, values, scale, mode)._replace(has_spare_rows=has_spare_rows)


def _microscaled(builder: Builder, a: Factor, prologue: Prologue) -> Factor:
    """Quantise a into scratch memory, in which k is contiguous for the values and their scales."""
    x, encoding, mode = a.stored, a.multiplied_as, a.mode
    values = builder.scratch(*stored_as(a.name, encoding.element, x.shape))
    blocks = builder.scratch(mode.element, mode.shape(x.shape))
    whole = builder.scratch(F32, ()) if mode is NV else None
    arrays = MicroArrays(x, values, blocks, whole, given=a.scale)
    add_micro_quantizer(builder, encoding, arrays, lets_next_start=prologue.lets_next_start)
    scales = (blocks, whole.broadcast((*x.shape[:-2], 1, 1))) if whole else (blocks,)
    return Factor(values, encoding, scales, a.name)


def _mode(product: Product) -> Scaling:
    """The mode in which a is quantised. A calibrated tensor scale can be repeated at no cost."""
    a, b = product.a, product.b
    if not (a.scale and a.mode is TENSOR):
        return a.mode
    if b.mode is not TENSOR:  # the library wants like modes for both
        return STRIPS if b.mode.splits_k else VECTOR
    # A row that is not finite then spoils no other. cuSPARSELt would need an added step.
    return VECTOR if a.dtype is I8 and not b.is_compressed else TENSOR
