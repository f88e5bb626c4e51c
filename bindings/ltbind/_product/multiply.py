"""The lists of routes, and the way from two factors to the one that is chosen."""

from functools import partial

from ltbind import lt
from ltbind._binding.library.errors import UnsupportedError
from ltbind._kernels.factor import Factor
from ltbind._product import batch_bias, inputs, race, unfused
from ltbind._product.choose import choose
from ltbind._product.describe import describe
from ltbind._product.flatten import flat_sizes
from ltbind._product.options import ProductOptions
from ltbind._product.product import Product
from ltbind._product.route import Platform
from ltbind._product.routes.block_scaled.route import BlockScaled
from ltbind._product.routes.cublaslt import lower as cublaslt
from ltbind._product.routes.cublaslt.route import CuBlasLt
from ltbind._product.routes.cublaslt.rules import REFUSED
from ltbind._product.routes.cusparselt import lower as cusparselt
from ltbind._product.routes.few_rows import FewRows, GroupedFewRows
from ltbind._product.routes.grouped.routes import GroupedCuBlasLt
from ltbind._product.routes.tiled import GroupedTiled, Tiled
from ltbind._product.routes.wide_x import WideX, quantises_both
from ltbind._product.rules import refuse
from ltbind._product.training import arrays as training_arrays
from ltbind._product.training import lower as training
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder

# In the order of preference. The last of each takes whatever is not refused.
QUANTISED_ROUTES = (FewRows(), Tiled(), CuBlasLt())
GROUPED_ROUTES = (GroupedFewRows(), GroupedTiled(), GroupedCuBlasLt())


def multiply(builder: Builder, options: ProductOptions, a: Factor, b: Factor) -> None:
    """Plan a call of `matmul` or of a layer. The builder has its other arrays."""
    if a.is_compressed and b.is_compressed:
        raise UnsupportedError("only one operand may be compressed. Call to_dense() on the other.")
    trains = training_arrays.are_asked_for(builder, options)
    product = describe(builder, options, a, b, keep_empty=trains)
    if product is None:
        return
    if not trains:
        add_product(builder, product)
        return
    arrays = training_arrays.checked(builder, product)
    training.add_result(builder, product, arrays, add_product)
    if arrays.a_sums:
        training.add_sums(builder, a, arrays.a_sums)
    if arrays.b_sums:
        training.add_sums(builder, b, arrays.b_sums)


def add_product(builder: Builder, product: Product) -> None:
    """Plan a product and its epilogue. Only one with a dense, quantised b has a choice here."""
    if batch_bias.is_added_afterwards(builder, product):
        batch_bias.add_afterwards(builder, product, add_product)
    elif product.a.is_compressed or product.b.is_compressed:
        product = inputs.converted(builder, product)
        cusparselt.lower(builder, product.transposed() if product.a.is_compressed else product)
    elif product.b.dtype.bits > 8:
        cublaslt.lower(builder, product)
    elif quantises_both(product):
        choose(builder, MICROSCALED_ROUTES, product, _platform(builder))
    else:
        _add_quantised(builder, product)


def _add_quantised(builder: Builder, product: Product) -> None:
    platform = _platform(builder)
    refuse(REFUSED, flat_sizes(product), platform)
    racing = partial(race.winner, builder, product) if product.options.tune else None
    choose(builder, QUANTISED_ROUTES, product, platform, race=racing)


def add_grouped(builder: Builder, product: Product) -> None:
    if not (product.d.size and product.k and product.b.shape[0]):
        builder.notes.append("There is nothing to multiply, so the result is zeros or empty.")
        elementwise.fill(builder, product.d)
        return
    platform = _platform(builder)
    if quantises_both(product):  # the library's batches of pointers take no such scales
        choose(builder, [WideX(add_grouped)], product, platform)
        return
    refuse(REFUSED, product, platform)
    choose(builder, GROUPED_ROUTES, product, platform, plan=unfused.plan_grouped)


def _platform(builder: Builder) -> Platform:
    return Platform(builder.device.capability, lt.library)


# For an x that is quantised too, where either operand is microscaled.
MICROSCALED_ROUTES = (BlockScaled(), WideX(_add_quantised))
