"""A flat product's operands in 16 bits, by the kernel that dequantises."""

from ltbind._formats.elements import E4M3, Element
from ltbind._formats.encodings import Encoding
from ltbind._kernels.dequantize import launch as kernel
from ltbind._kernels.factor import Factor, Padded
from ltbind._product.fitting import Fitter, Needs
from ltbind._product.product import Product
from ltbind._runtime.arrays.views import View
from ltbind._runtime.plan.builder import Builder

_NEEDS = Needs.along_k("the kernel that dequantises", kernel.K_MULTIPLE)


def fitter(builder: Builder, product: Product) -> Fitter:
    """It gives the values in a layout that the kernel takes."""
    return Fitter(builder, product._replace(gathered_rows=None), _NEEDS)


def dequantised(builder: Builder, factor: Factor, fitted: View, dtype: Element) -> Factor:
    """The values times all their scales, rounded. `fitted` is what the `fitter` gives for them."""
    if factor.stored.size:
        source = factor._replace(stored=fitted)
    else:  # the padding of nothing has no scale, and is zero in any type
        source = Factor.of(factor.name, fitted._replace(dtype=E4M3))
    wide = kernel.add_dequantize(builder, source, dtype)
    _, rows, k = wide.shape
    values = wide.broadcast((factor.shape[0], rows, k)).corner(factor.shape)
    return Factor.of(factor.name, values)._replace(padded=Padded(rows, k))


def with_coarse_scales(builder: Builder, factor: Factor, fitted: View, dtype: Element) -> Factor:
    """The values times their `microscale` alone, which in bfloat16 is exact. Other scales stay."""
    element, scalings = factor.encoding
    applied = 1 if factor.microscale else 0
    finest = factor._replace(
        encoding=Encoding(element, scalings[:applied]), scales=factor.scales[:applied]
    )
    wide = dequantised(builder, finest, fitted, dtype)
    return wide._replace(encoding=Encoding(dtype, scalings[applied:]), scales=factor.coarse.scales)
