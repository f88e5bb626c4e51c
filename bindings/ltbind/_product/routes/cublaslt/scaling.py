"""Operand scales: laid out as cuBLASLt reads them."""

from typing import NamedTuple

from ltbind._formats.elements import F32
from ltbind._formats.scalings import SQUARES, STRIPS, TENSORS, VECTOR, Modes, Scaling
from ltbind._kernels.factor import Factor
from ltbind._kernels.finish.launch import in_float32
from ltbind._product.fitting import Fitter
from ltbind._product.product import Product
from ltbind._product.routes.cublaslt import microscaled
from ltbind._runtime.arrays.views import View, round_up
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder

_ALIGNMENT = 16  # the library wants even one scale so aligned
_MULTIPLE = 4  # scales in as many bytes


class Arranged(NamedTuple):
    """The scales of a and b, in a combination of modes that the library takes."""

    a: View | None
    b: View | None
    modes: Modes
    alpha: View | None = None  # with the scales that have no attribute


NONE = Arranged(None, None, TENSORS)


def arrange(builder: Builder, product: Product, fit: Fitter) -> Arranged:
    if product.b.is_microscaled:
        alpha = microscaled.alpha_with_scales(builder, product)
        tiles = microscaled.tiles(builder, product.a), microscaled.tiles(builder, product.b)
        return Arranged(*tiles, product.modes, alpha)
    a, b = _with_float32_scale(builder, product.a), _with_float32_scale(builder, product.b)
    if product.modes == TENSORS:
        of_a = single(fit, f"the scale of {a.name}", a.scale)
        return Arranged(of_a, single(fit, f"the scale of {b.name}", b.scale), TENSORS)
    # Only one operand may have square blocks.
    if not product.has_blocks:
        a_mode, b_mode = VECTOR, VECTOR
    elif b.mode is SQUARES:
        a_mode, b_mode = STRIPS, SQUARES
    elif a.mode is SQUARES:
        a_mode, b_mode = SQUARES, STRIPS
    else:
        a_mode, b_mode = STRIPS, STRIPS
    of_a = _laid_out(builder, fit, a, a_mode, fit.m)
    return Arranged(of_a, _laid_out(builder, fit, b, b_mode, fit.n), (a_mode, b_mode))


def single(fit: Fitter, name: str, scale: View | None) -> View | None:
    return fit.dense(name, scale, scale.shape, _ALIGNMENT) if scale else None


def _with_float32_scale(builder: Builder, factor: Factor) -> Factor:
    if not factor.scale:
        return factor
    scale = in_float32(builder, f"the scale of {factor.name}", factor.scale)
    return factor._replace(scales=(scale,))


def _laid_out(builder: Builder, fit: Fitter, factor: Factor, mode: Scaling, rows: int) -> View:
    """The factor's scale in this mode, for an operand that is padded to `rows` by `fit.k`."""
    name, scale = f"the scale of {factor.name}", factor.scale
    row_blocks, k_blocks = mode.shape((rows, fit.k))
    if mode is SQUARES:  # k is contiguous
        assert scale
        shape = (1, row_blocks, round_up(k_blocks, _MULTIPLE))
        return fit.dense(name, scale, shape, _ALIGNMENT, F32.one)
    if not scale or factor.mode is not mode:
        return _spread(builder, factor, mode, rows, k_blocks)
    # The rows are contiguous.
    if factor.has_spare_rows and rows == round_up(scale.shape[1], _MULTIPLE):
        return scale._replace(shape=(1, k_blocks, rows), strides=(0, rows, 1))
    return fit.dense(name, scale.mT, (1, k_blocks, rows), _ALIGNMENT, F32.one)


def _spread(builder: Builder, factor: Factor, mode: Scaling, rows: int, k_blocks: int) -> View:
    """A coarser or missing scale, repeated for each row and block of k."""
    scale = factor.scale
    as_given = f"in mode {factor.mode!r}" if scale else "missing"
    builder.extra(
        f"spread the scale of {factor.name}",
        f"cuBLASLt needs it in mode {mode!r} beside the other operand's, and it is {as_given}",
        f"Pass it in mode {mode!r}",
    )
    spread = builder.scratch(F32, (1, k_blocks, rows))
    if scale is None:
        elementwise.fill(builder, spread, F32.one)
    elif factor.mode is SQUARES:
        height = SQUARES.block.rows
        _, row_blocks, own_k_blocks = scale.shape
        _, row_stride, k_stride = scale.strides
        repeated = scale._replace(
            shape=(own_k_blocks, row_blocks, height), strides=(k_stride, row_stride, 0)
        )
        whole_blocks = builder.scratch(F32, (k_blocks, row_blocks, height))
        elementwise.copy(builder, whole_blocks, repeated, fill=F32.one)
        each_row = whole_blocks.regroup((1, k_blocks, row_blocks * height))
        elementwise.copy(builder, spread, each_row.corner(spread.shape))
    else:
        source = scale.mT.broadcast((1, k_blocks, factor.shape[1]))
        elementwise.copy(builder, spread, source, fill=F32.one)
    return spread
