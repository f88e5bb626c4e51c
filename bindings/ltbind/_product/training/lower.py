"""From a product with training epilogues to steps: the product, and passes of our kernel."""

from collections.abc import Callable
from functools import partial
from math import prod

from ltbind import lt
from ltbind._formats.activations import DGELU, GELU
from ltbind._formats.elements import NARROW
from ltbind._kernels.epilogue import Epilogue
from ltbind._kernels.factor import Factor
from ltbind._kernels.finish.launch import convert, finish
from ltbind._kernels.sweep.launch import sweep
from ltbind._product.choose import choose
from ltbind._product.flatten import reshaped
from ltbind._product.product import Product
from ltbind._product.route import Platform
from ltbind._product.routes.training import AuxProduct, FusedAux, SweptAux
from ltbind._product.training.arrays import TrainingArrays
from ltbind._runtime.arrays.matrices import matrix_of
from ltbind._runtime.arrays.views import View
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder

AUX_ROUTES = (FusedAux(), SweptAux())

_WHY_SUMS = "cuBLASLt's own sums are mostly slower"

_AddPlain = Callable[[Builder, Product], None]  # plans a product without `aux` and `bias_grad`


def add_result(
    builder: Builder, product: Product, arrays: TrainingArrays, add_plain: _AddPlain
) -> None:
    """Plan the result, `aux` and `bias_grad`."""
    epilogue, bias_grad = product.epilogue, None
    if arrays.bias_grad:
        bias_grad = arrays.bias_grad.regroup((1, product.d.shape[-1]))
        builder.extra("sum bias_grad with a kernel", _WHY_SUMS, "Drop bias_grad")
    if not product.d.size:
        for of_nothing in filter(None, (bias_grad, epilogue.amax)):
            elementwise.fill(builder, of_nothing)
        return
    is_converted = product.d.dtype in NARROW or epilogue.scale_d or epilogue.amax
    if is_converted and (arrays.aux or bias_grad):
        _add_converted(builder, product, arrays.aux, bias_grad, add_plain)
    else:
        _add_as_stored(builder, product, arrays.aux, bias_grad, add_plain)


def _add_converted(
    builder: Builder,
    product: Product,
    aux: View | None,
    bias_grad: View | None,
    add_plain: _AddPlain,
) -> None:
    """A last kernel takes amax, applies scales.d and rounds. All else is done before that."""
    builder.extra(
        "write the result with a kernel",
        "aux and bias_grad are of its values before scales.d, amax and the rounding to 8 bits",
        "Drop those",
    )
    d = product.d
    conclusion = Epilogue(scale_d=product.epilogue.scale_d, amax=product.epilogue.amax)
    product = product.with_epilogue(scale_d=None, amax=None)
    wide = product.wide_dtype  # float16 would lose small gradients

    if aux and product.epilogue.activation is GELU:
        sums = aux.regroup(d.shape)
        plain = product._replace(d=sums).with_epilogue(activation=None)
        builder.in_turn([partial(add_plain, builder, plain)])
        finish(builder, d, sums, conclusion._replace(activation=GELU))
        if bias_grad:
            values = builder.scratch(wide, (1, prod(d.shape[:-1]), d.shape[-1]))
            finish(builder, values.regroup(d.shape), sums, Epilogue(activation=GELU))
            sweep(builder, None, values, sums=bias_grad)
        return

    if aux and product.epilogue.activation is DGELU and aux.dtype is not wide:
        given, aux = aux, builder.scratch(wide, aux.shape)  # a sweep has one type for all
        convert(builder, aux, given)
    values = builder.scratch(wide, d.shape)
    _add_as_stored(builder, product._replace(d=values), aux, bias_grad, add_plain)
    finish(builder, d, values, conclusion)


def _add_as_stored(
    builder: Builder,
    product: Product,
    aux: View | None,
    bias_grad: View | None,
    add_plain: _AddPlain,
) -> None:
    """`aux` and `bias_grad` are of the result as it is stored."""
    activation, n = product.epilogue.activation, product.d.shape[-1]
    rows = product.d.size // n
    result = reshaped(builder, "out", product.d, (1, rows, n), is_written=True)
    product = product._replace(d=result.regroup(product.d.shape))
    if aux and activation:
        shape = (1, rows, aux.size // rows)
        aux = reshaped(builder, "aux", aux, shape, is_written=not activation.slope_of)
        work = AuxProduct(product, activation, result, aux, bias_grad, add_plain)
        choose(builder, AUX_ROUTES, work, Platform(builder.device.capability, lt.library))
        return
    builder.in_turn([partial(add_plain, builder, _unpadded(product))])
    if bias_grad:
        sweep(builder, None, result, sums=bias_grad)


def add_sums(builder: Builder, operand: Factor, sums: View) -> None:
    """Plan the sums of an operand over k."""
    *leading, rows, k = operand.shape
    name, batch = f"{operand.name}_sums", prod(leading)
    builder.extra(f"sum {name} with a kernel", _WHY_SUMS, f"Drop {name}")
    values = reshaped(builder, operand.name, operand.stored, (batch, rows, k))
    sums = reshaped(builder, name, sums, (batch, rows), is_written=True)
    sweep(builder, None, values.mT, sums=sums)


def _unpadded(product: Product) -> Product:
    """A weight's gradient sums over any number of tokens, and its fast kernels need no padding."""
    if product.dtype.bits != 16 or len(product.d.shape) > 2:
        return product
    views = (product.a.stored.mT, product.b.stored.mT, product.d)
    matrices = [matrix_of(view.broadcast((1, *view.shape))) for view in views]
    is_fast = all(x and x.row_major and x.alignment == 16 for x in matrices)
    return product._replace(options=product.options._replace(pads=not is_fast))
