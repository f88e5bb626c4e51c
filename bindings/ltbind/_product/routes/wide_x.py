"""The portable route for MXFP8, MXFP4 and NVFP4 where x is quantised too.

A value times its block's scale is exact in bfloat16. So x is widened to that, which leaves a
weight-only product. The float32 scales of NVFP4 are applied to its sums.
"""

from collections.abc import Callable

from ltbind._formats.elements import BF16, QUANTISED
from ltbind._product import dequantising, inputs
from ltbind._product.flatten import flatten
from ltbind._product.product import Product
from ltbind._product.route import Cost, Platform, Reason, Route
from ltbind._runtime.plan.builder import Builder

_WHY = Reason(
    "ltbind's kernels multiply MXFP8, MXFP4 and NVFP4 in bfloat16, which holds them exactly",
    "Leave x in 16 bits",
)


def quantises_both(product: Product) -> bool:
    """Whether x is quantised too, and either operand is microscaled."""
    return product.dtype in QUANTISED and (product.a.is_microscaled or product.b.is_microscaled)


class WideX(Route[Product]):
    """For a dense or a grouped product. `add_weight_only` plans the rest."""

    def __init__(self, add_weight_only: Callable[[Builder, Product], None]) -> None:
        self._add_weight_only = add_weight_only

    def cost(self, product: Product, platform: Platform, /) -> Cost:
        """For a dense product, what spoke against the library's route says more."""
        return Cost(reason=_WHY if product.groups else None)

    def added_step(self, product: Product, /) -> str:
        return f"dequantise {product.a.name} to {BF16}"

    def plan(self, builder: Builder, product: Product, /) -> None:
        product = inputs.converted(builder, product)
        if product.groups is None:
            product = flatten(builder, product, fold=product.shares_b)
        fitted = dequantising.fitter(builder, product).a()
        wide = dequantising.with_coarse_scales(builder, product.a, fitted, BF16)
        self._add_weight_only(builder, product._replace(a=wide))
