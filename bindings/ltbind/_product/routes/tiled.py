"""The routes through ltbind's tiled kernel, mostly for what cuBLASLt cannot do in one call."""

from functools import partial

from ltbind._binding.library.type_rules import HOPPER
from ltbind._formats.elements import FP8
from ltbind._kernels.finish.launch import in_float32
from ltbind._kernels.quantize.launch import Prologue
from ltbind._kernels.tiled import launch as kernel
from ltbind._kernels.tiled.choice import fastest_tiling, possible_tilings
from ltbind._product import inputs
from ltbind._product.fitting import Fitter, Needs
from ltbind._product.flatten import flat_sizes, flatten
from ltbind._product.product import Product
from ltbind._product.route import Cost, Platform, Reason, Route, Speed
from ltbind._product.routes.cublaslt import rules as library_rules
from ltbind._product.routes.few_rows import why_never_faster
from ltbind._product.routes.grouped.routes import mean_rows, why_widened
from ltbind._product.rules import first
from ltbind._runtime.device import rehearsal
from ltbind._runtime.plan.builder import Builder

_NEEDS = Needs.along_k("the tiled kernel", kernel.K_MULTIPLE)

# The most rows for the kernel, as measured on Hopper. Those of its portable form come from that
# form's time there, against bfloat16 that is held to the same instructions.
_MOST_ROWS_WITH_BLOCKS = 512  # weight-only
_MOST_ROWS_AGAINST_FINISHING = 256  # with block scales, where the library leaves the epilogue to us
_MOST_PORTABLE_ROWS, _MOST_PORTABLE_8_BIT_ROWS = 256, 128
_MOST_PLAIN_ROWS = 32  # where the library does it all, and is as fast, but slower to launch
_MOST_ROWS_FOR_EARLY_START = 64  # while x is quantised. That gains 3%, and with more rows loses
_MOST_MEAN_ROWS = 32  # of a group whose operands the library takes as they are


class _KernelRoute(Route[Product]):
    def obstacle(self, product: Product, platform: Platform, /) -> Reason | None:
        if product.options.strict:
            return Reason("strict=True asks for its call alone")
        if product.options.batch_invariant:
            return Reason("batch_invariant=True asks for one kind of kernel")
        why = kernel.obstacle(product, platform.capability)
        return Reason(why) if why else None

    def title(self, product: Product, /) -> str:
        return "ltbind's tiled kernel"


class Tiled(_KernelRoute):
    """For a dense product. Where it loses, its reasons speak of the library as "it"."""

    number = 2

    def cost(self, product: Product, platform: Platform, /) -> Cost:
        sizes = flat_sizes(product)
        if widening := first(library_rules.WIDEN, sizes, platform):
            return _against_widening(sizes.m, product, platform, widening)
        if platform.capability != HOPPER:
            return Cost(Speed.FAR_SLOWER)
        finishing = first(library_rules.FINISH, sizes, platform)
        if not finishing:
            return _against_one_call(sizes)
        if product.has_blocks and sizes.m > _MOST_ROWS_AGAINST_FINISHING:
            return Cost(Speed.SLOWER)
        return Cost(reason=finishing)

    def plan(self, builder: Builder, product: Product, /) -> None:
        has_few_rows = product.batch * product.m <= _MOST_ROWS_FOR_EARLY_START
        product = inputs.converted(builder, product, Prologue(lets_next_start=has_few_rows))
        _add(builder, flatten(builder, product, fold=product.shares_b))


class GroupedTiled(_KernelRoute):
    """For a grouped product. It finds the groups' tiles itself, so it is one launch."""

    def cost(self, product: Product, platform: Platform, /) -> Cost:
        mean = mean_rows(product)
        if platform.capability != HOPPER:
            if widening := why_widened(product, platform):
                return _against_widening(mean, product, platform, widening)
            if mean > _MOST_MEAN_ROWS:
                return Cost(Speed.SLOWER)
        why = "it applies the scales, and reads no weight whose group is empty"
        return Cost(reason=Reason(why))

    def plan(self, builder: Builder, product: Product, /) -> None:
        _add(builder, product)


def _against_one_call(sizes: Product) -> Cost:
    """At few rows the host sets the pace, and the library's launch takes 5 us more of its time."""
    if sizes.dtype not in FP8 or why_never_faster(sizes):
        return Cost(Speed.FAR_SLOWER)
    if sizes.m > _MOST_PLAIN_ROWS:
        why = f"it is the faster above {_MOST_PLAIN_ROWS} rows, and m={sizes.m}"
        return Cost(Speed.FAR_SLOWER, Reason(why))
    why = f"m={sizes.m} is at most {_MOST_PLAIN_ROWS}, so the time is in launching"
    return Cost(reason=Reason(why))


def _against_widening(rows: int, product: Product, platform: Platform, widening: Reason) -> Cost:
    """With enough rows, a wider copy of the weight costs less than the library's kernels gain."""
    if platform.capability == HOPPER:
        adds_widened_steps = product.is_weight_only and product.has_coarse_blocks
        most = _MOST_ROWS_WITH_BLOCKS if adds_widened_steps else rows
    elif not product.is_weight_only:
        most = _MOST_PORTABLE_8_BIT_ROWS
    elif platform.capability[0] in (10, 11):  # the library has newer instructions than mma.sync
        most = _MOST_PORTABLE_ROWS // 2
    else:
        most = _MOST_PORTABLE_ROWS
    if rows > most:
        why = f"it is the faster above {most} rows, even on widened operands, and there are {rows}"
        return Cost(Speed.SLOWER, Reason(why))
    return Cost(reason=widening)


def _add(builder: Builder, product: Product) -> None:
    """Plan a flat product, with the copies that make its operands ones that the kernel reads."""
    fit = Fitter(builder, product._replace(gathered_rows=None), _NEEDS)
    product = product.with_stored(fit.a(), fit.b())
    product = product._replace(b=fit.with_microscale(product.b))
    a = product.a
    if a.scale:
        scale = in_float32(builder, f"the scale of {a.name}", a.scale, _NEEDS.who)
        product = product._replace(a=a._replace(scales=(scale,)))
    kernel.add_tiled(builder, product, fastest_tiling(product, builder.device))
    # A rehearsal plans every count up to 32 anyway, and plain FP8 takes this route no further.
    if product.groups or product.m > _MOST_PLAIN_ROWS:
        rehearsal.add_alternatives(partial(_plan_each_tiling, builder, product))


def _plan_each_tiling(builder: Builder, product: Product) -> None:
    for tiling in possible_tilings(product, builder.device):
        kernel.add_tiled(builder.for_trial(builder.views), product, tiling)
