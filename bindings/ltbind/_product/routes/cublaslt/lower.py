"""From a product to steps: one call of cuBLASLt, and whatever must come before and after it."""

from collections.abc import Callable
from functools import partial
from math import lcm

from ltbind import lt
from ltbind._binding.library import faults
from ltbind._binding.library.errors import UnsupportedError
from ltbind._binding.library.type_rules import SCALE_TILE_ROWS
from ltbind._formats.activations import RELU
from ltbind._formats.scalings import TENSORS
from ltbind._kernels.epilogue import Epilogue
from ltbind._kernels.finish.launch import finish
from ltbind._product.choose import choose
from ltbind._product.fitting import Needs
from ltbind._product.flatten import flatten
from ltbind._product.parts import in_parts, size_for_sums
from ltbind._product.product import Product
from ltbind._product.route import Cost, Platform, Reason, Route
from ltbind._product.routes.cublaslt import rules
from ltbind._product.routes.cublaslt.algorithms import NoAlgorithm
from ltbind._product.routes.cublaslt.call import add_sums_and_finish, add_whole_call
from ltbind._product.routes.cublaslt.widening import add_widened
from ltbind._product.rules import first, refuse
from ltbind._runtime.arrays.views import round_up
from ltbind._runtime.plan.builder import Builder

_EPILOGUE_FAULTS = (faults.RELU_NAN, faults.UNFUSED_EPILOGUE, faults.IN_PLACE_ROUNDING)


def lower(builder: Builder, product: Product) -> None:
    """Plan any product with dense operands of which nothing is pending, or refuse it."""
    platform = Platform(builder.device.capability, lt.library)
    product = _flat(builder, product)
    refuse(rules.REFUSED, product, platform)
    try:
        if reason := first(rules.WIDEN, product, platform):
            add_widened(builder, product, reason, partial(add_calls, builder, platform))
        else:
            add_calls(builder, platform, product)
    except NoAlgorithm as refusal:
        raise _explained(builder, platform, refusal) from refusal


def add_calls(builder: Builder, platform: Platform, product: Product) -> None:
    """For a flat product whose operands the library multiplies. It may raise NoAlgorithm."""
    is_microscaled = product.b.is_microscaled
    needs = rules.microscaled_needs(product, platform) if is_microscaled else rules.needs(product)
    if in_place := _columns_in_place(product, needs):
        plan = partial(add_calls, builder, platform) if is_microscaled else partial(lower, builder)
        _add_in_two_parts(builder, product, needs, in_place, plan)
        return
    routes = _routes(product, needs, first(rules.FINISH, product, platform))
    choose(builder, routes, product, platform)


class _Call(Route[Product]):
    """One call of the library, on arrays that meet `needs`."""

    def __init__(self, needs: Needs, reason: Reason | None = None) -> None:
        self._needs, self._reason = needs, reason

    def cost(self, product: Product, platform: Platform, /) -> Cost:
        return Cost(reason=self._reason)


class WholeCall(_Call):
    """The library applies the epilogue."""

    def plan(self, builder: Builder, product: Product, /) -> None:
        """A kernel of ours takes over what the algorithms get wrong in an epilogue."""
        try:
            with builder.attempt():
                add_whole_call(builder, product, self._needs)
            return
        except NoAlgorithm as error:
            if not error.fault or error.fault not in _EPILOGUE_FAULTS:
                raise
            fault = error.fault
        why = fault.cited(
            "cuBLASLt has no algorithm that is both fast and sound with this epilogue"
        )
        whole_epilogue = Reason(why, "Drop the epilogue")
        routes: list[Route[Product]] = [SumsThenKernel(self._needs, whole_epilogue)]
        if fault is faults.RELU_NAN and product.d.dtype.size > 1:
            routes.insert(0, ReluAfterwards(self._needs, Reason(why, "Drop the activation")))
        platform = Platform(builder.device.capability, lt.library)
        choose(builder, routes, product, platform)


class ReluAfterwards(_Call):
    """ReLU commutes with rounding, so a pass over the result is exact."""

    def added_step(self, product: Product, /) -> str:
        return "apply ReLU with a kernel"

    def plan(self, builder: Builder, product: Product, /) -> None:
        d = product.d
        builder.afterwards(lambda: finish(builder, d, d, Epilogue(activation=RELU)))
        add_whole_call(builder, product.with_epilogue(activation=None), self._needs)


class SumsThenKernel(_Call):
    """The library gives plain sums, and a kernel of ours applies the epilogue."""

    def added_step(self, product: Product, /) -> str:
        return "apply the epilogue with a kernel"

    def plan(self, builder: Builder, product: Product, /) -> None:
        size = size_for_sums(builder, product, rules.sums_dtype(product).size)
        add_part = partial(add_sums_and_finish, builder, needs=self._needs)
        in_parts(builder, product, size, add_part, what="the sums")


def _routes(product: Product, needs: Needs, needs_kernel: Reason | None) -> list[Route[Product]]:
    """The call that the tables allow, and then those that the library refuses less often."""
    # Another route has other bits, and whether it is needed may depend on m.
    may_fall_back = not (product.options.batch_invariant and product.dtype.is_real)
    layouts = [needs]
    if may_fall_back and not product.has_blocks:
        layouts.append(
            rules.aligned("this cuBLASLt", product.dtype, a_k_major=True, b_k_major=True)
        )
    if needs_kernel:
        return [SumsThenKernel(layout, needs_kernel) for layout in layouts]
    routes: list[Route[Product]] = [WholeCall(layout) for layout in layouts]
    if may_fall_back:
        routes.append(SumsThenKernel(layouts[-1]))
    return routes


def _explained(builder: Builder, platform: Platform, refusal: NoAlgorithm) -> Exception:
    """The error for a product that no route could plan."""
    gpu = builder.device.name
    if platform.version >= (13,) and platform.capability < (7, 5):
        return UnsupportedError(
            f"cuBLASLt 13 has no kernels for the {gpu}. Install nvidia-cublas-cu12."
        )
    if refusal.fault:
        return refusal.fault.refusal(f"It has no other algorithm for {refusal}")
    return UnsupportedError(
        f"cuBLASLt has no algorithm for {refusal} on the {gpu}. "
        "Try a larger workspace_limit, or another dtype."
    )


def _flat(builder: Builder, product: Product) -> Product:
    """With one batch axis, and transposed if that lets the library write the result in place."""
    options = product.options
    may_transpose = not (
        product.bias
        or product.is_scaled
        or product.is_weight_only
        or product.epilogue.is_gated
        or options.batch_invariant
    )
    is_column_major = min(product.m, product.n) > 1 and product.d.strides[-2] == 1
    if may_transpose and is_column_major:
        product = product.transposed()
    rows = product.batch * product.m
    views = [view for view in (product.a.stored, product.d, product.c) if view]
    folds_in_place = all(view.reshape((rows, view.shape[-1])) for view in views)
    must_fold = product.modes != TENSORS or options.batch_invariant
    return flatten(builder, product, fold=product.shares_b and (folds_in_place or must_fold))


def _columns_in_place(product: Product, needs: Needs) -> int:
    """How many columns of a layer's large weight can be read in place, if the rest need padding.

    A copy of the whole weight would take each call longer than the product, or could go stale.
    """
    n, k, padded = product.n, product.k, product.b.padded
    lacks_padding = padded is not None and padded.rows < round_up(n, needs.n_multiple)
    is_large = n * k >= rules.WORTH_PADDING
    if not (lacks_padding and is_large) or k % needs.k_multiple or product.epilogue.is_gated:
        return 0
    of_scales = SCALE_TILE_ROWS if product.b.is_microscaled else product.b.row_multiple
    return n - n % lcm(needs.n_multiple, of_scales)


def _add_in_two_parts(
    builder: Builder, product: Product, needs: Needs, in_place: int, plan: Callable[[Product], None]
) -> None:
    rest = product.n - in_place
    why = f"{needs.who} needs n in multiples of {needs.n_multiple}, and n={product.n}"
    builder.extra(f"multiply the last {rest} of the columns apart", why, "Pad n")
    builder.may_generalise = False
    parts = product.columns(0, in_place), product.columns(in_place, rest)
    builder.in_turn(partial(plan, part) for part in parts)
