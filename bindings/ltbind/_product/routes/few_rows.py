"""The routes through ltbind's few-row kernel, which reads a quantised weight once and as it is."""

from ltbind._binding.library.type_rules import HOPPER
from ltbind._formats.elements import FP8
from ltbind._formats.scalings import TENSORS
from ltbind._kernels.few_rows import launch as kernel
from ltbind._kernels.grouped.launch import Tiles
from ltbind._kernels.quantize.launch import Prologue
from ltbind._product import inputs
from ltbind._product.fitting import Fitter, Needs
from ltbind._product.flatten import flat_sizes, flatten
from ltbind._product.product import Product
from ltbind._product.route import Cost, Platform, Reason, Route, Speed
from ltbind._product.routes.cublaslt import rules as library_rules
from ltbind._product.routes.grouped.routes import mean_rows
from ltbind._product.rules import first
from ltbind._runtime.arrays.views import round_up
from ltbind._runtime.plan.builder import Builder

_TITLE = "ltbind's few-row kernel"
_NEEDS = Needs.along_k("the few-row kernel", kernel.K_MULTIPLE)

# The most rows for the kernel, as measured. Where the library would need a wider copy of the
# weight, and the tiled kernel has only its portable form, it wins for longer.
_MOST_ROWS, _MOST_ROWS_BEFORE_WIDENING = 24, 32
_MOST_FP8_ROWS_ON_HOPPER = 16
_MOST_RACED_ROWS = 128  # it never wins beyond
_SMALL_WEIGHT = 1 << 16  # elements; up to here, launches take all the time on any route
_LONG_K, _FEW_COLUMNS = 8192, 512  # which keep few of the kernel's blocks busy
_HIGHEST_TILE = 32


class _KernelRoute(Route[Product]):
    def obstacle(self, product: Product, platform: Platform, /) -> Reason | None:
        if product.options.strict:
            return Reason("strict=True asks for its call alone")
        if product.options.batch_invariant:
            return Reason("batch_invariant=True asks for one kind of kernel")
        why = kernel.obstacle(product, platform.capability)
        return Reason(why) if why else None

    def title(self, product: Product, /) -> str:
        return _TITLE


class FewRows(_KernelRoute):
    """For a dense product. Where it loses, its reasons speak of the library as "it"."""

    number = 1

    def cost(self, product: Product, platform: Platform, /) -> Cost:
        sizes = flat_sizes(product)
        widening = first(library_rules.WIDEN, sizes, platform)
        if not widening and (why := why_never_faster(sizes)):
            return Cost(Speed.FAR_SLOWER, Reason(why))
        if platform.capability != HOPPER:
            most = _MOST_ROWS_BEFORE_WIDENING if widening else _MOST_ROWS
        else:
            most = _MOST_FP8_ROWS_ON_HOPPER if sizes.dtype in FP8 else _MOST_ROWS
        if sizes.m > most:
            speed = Speed.SLOWER if sizes.m <= _MOST_RACED_ROWS else Speed.FAR_SLOWER
            return Cost(speed, Reason(f"it is the faster above {most} rows, and m={sizes.m}"))
        why = f"m={sizes.m} is at most {most}, so the time is reading the weight"
        return Cost(Speed.USUAL, Reason(f"{why}, and {widening.why}" if widening else why))

    def plan(self, builder: Builder, product: Product, /) -> None:
        if not (product.shares_b and kernel.can_quantise(product)):
            product = inputs.converted(builder, product, Prologue(lets_next_start=True))
        flat = flatten(builder, product, fold=product.shares_b)
        kernel.add_few_rows(builder, _fitted(builder, flat))


class GroupedFewRows(_KernelRoute):
    """For a grouped product. The kernel takes the groups as tiles of a few rows."""

    def cost(self, product: Product, platform: Platform, /) -> Cost:
        """It beats only the tiled kernel's portable form, and only where that has few tiles."""
        if platform.capability == HOPPER or product.gathered_rows or mean_rows(product) > 1:
            return Cost(Speed.SLOWER)
        why = "there are no more rows than groups. It reads no weight whose group is empty"
        return Cost(Speed.USUAL, Reason(why))

    def plan(self, builder: Builder, product: Product, /) -> None:
        most_groups_fit = 3 * mean_rows(product) // 2 + 2
        height = min(round_up(most_groups_fit, 8), _HIGHEST_TILE)
        tiles = Tiles(builder, product, product.d, height, spills=False)
        kernel.add_few_rows(builder, _fitted(builder, product), tiles)
        tiles.collect(scaled=True)


def why_never_faster(sizes: Product) -> str | None:
    """Why no kernel of ours beats the library on a product that it multiplies as it is."""
    if sizes.dtype in FP8 and sizes.modes == TENSORS and not sizes.a.quantise_to:
        return "tensor scales make it as fast as any"
    if sizes.n * sizes.k <= _SMALL_WEIGHT:
        return "the weight is small"
    if sizes.k > max(_LONG_K, _LONG_K * sizes.n // _FEW_COLUMNS):
        return "k is long for so few columns"
    return None


def _fitted(builder: Builder, product: Product) -> Product:
    """With operands that the kernel can read. One that it quantises itself is so already."""
    fit = Fitter(builder, product, _NEEDS)
    a = product.a.stored if product.a.quantise_to else fit.a()
    product = product.with_stored(a, fit.b())
    return product._replace(b=fit.with_microscale(product.b))
