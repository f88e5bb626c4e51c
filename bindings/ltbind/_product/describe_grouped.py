"""The rules of `grouped_matmul` for shapes and dtypes: from a call's views to a `Product`."""

from ltbind._binding.library.errors import UnsupportedError
from ltbind._formats.elements import BF16, E2M1, F16, F32, I32, I64, QUANTISED, Element, listed
from ltbind._formats.scalings import TENSOR, Modes, Scaling
from ltbind._kernels.epilogue import NO_EPILOGUE
from ltbind._kernels.factor import Factor
from ltbind._product.describe import check_scale_dtype, factor, result_dtype, with_batch
from ltbind._product.describe_microscaled import check_element, element_of, packing_of, whole_of
from ltbind._product.options import ProductOptions
from ltbind._product.product import Product
from ltbind._product.routes.grouped.routes import MOST_GROUPS
from ltbind._runtime.arrays.views import View
from ltbind._runtime.plan import planning
from ltbind._runtime.plan.builder import Builder

_OPERANDS = (F16, BF16, F32, *QUANTISED)


def describe_grouped(builder: Builder, modes: Modes, out_dtype: Element | None) -> Product:
    """Check the call and make its result."""
    views = builder.views
    x, w, offsets = views["x"], views["w"], views["offsets"]
    _check(views, modes)
    x_mode, w_mode = modes
    of_x, whole = views.get("scales.a"), views.get(whole_of("scales.a"))
    a = factor("x", x, of_x, x_mode, k_last=True, whole=whole)
    b = grouped_weight(views, "w", "scales.b", w_mode, k_last=False)
    options = ProductOptions(out_dtype=out_dtype)
    if a.dtype in (F16, BF16) and b.dtype in QUANTISED:
        if a.scales:
            raise ValueError(f"scales.a is given, but x is {x.dtype} in a weight-only product")
        # As in a weight-only layer, whose x is cast to the type in which it is multiplied.
        dtype = result_dtype(options, a._replace(quantise_to=a.encoding), b, views)
    else:
        dtype = result_dtype(options, a, b, views)
    d = planning.output(builder, dtype, (x.shape[0], w.shape[2]))
    d = d.broadcast((1, *d.shape))
    return Product(with_batch(a, (1,)), b, d, NO_EPILOGUE, options, groups=offsets)


def _check(views: dict[str, View], modes: Modes) -> None:
    x, w, offsets = views["x"], views["w"], views["offsets"]
    for name in ("scales.amax", "scales.c", "scales.d"):
        if name in views:
            raise ValueError(f"a grouped product takes scales.a and scales.b, but not {name}")
    of_x, of_w = element_of(x.dtype, modes[0]), element_of(w.dtype, modes[1])
    check_element("x", of_x, modes[0])
    check_element("w", of_w, modes[1])
    has_axes = (len(x.shape), len(w.shape)) == (2, 3) and offsets.shape == w.shape[:1]
    if not has_axes or x.shape[1] * packing_of(of_x) != w.shape[1] * packing_of(of_w):
        packed = ". A byte of e2m1 holds two values of k." if E2M1 in (of_x, of_w) else ""
        raise ValueError(
            "a grouped product needs x[m, k], w[g, k, n] and offsets[g], but the shapes are "
            f"{x.shape}, {w.shape} and {offsets.shape}{packed}"
        )
    if offsets.dtype not in (I32, I64):
        raise TypeError(f"offsets must be int32 or int64, not {offsets.dtype}")
    if of_x not in _OPERANDS:
        raise TypeError(f"x is {x.dtype}, but a grouped product takes {listed(_OPERANDS)}")
    if offsets.size > MOST_GROUPS:
        raise UnsupportedError(f"there are {offsets.size} groups, and the limit is {MOST_GROUPS}")


def grouped_weight(
    views: dict[str, View], name: str, scale_name: str, mode: Scaling, *, k_last: bool
) -> Factor:
    """Unlike a batch, each group may have a tensor scale of its own."""
    w, scale, whole = views[name], views.get(scale_name), views.get(whole_of(scale_name))
    groups = w.shape[0]
    if scale and mode is TENSOR and scale.size != 1:
        check_scale_dtype(f"the scale of {name}", scale)
        if scale.shape[:1] != (groups,) or scale.size != groups:
            raise ValueError(
                f"the scale of {name} has shape {scale.shape}, but mode 'tensor' needs one element "
                f"for each of the {groups} groups. The mode is never guessed from a shape: "
                "state it."
            )
        b = factor(name, w, scale.corner((1,) * len(scale.shape)), mode, k_last=k_last, whole=whole)
        return b._replace(scales=(scale.regroup((groups, 1, 1)),))
    b = factor(name, w, scale, mode, k_last=k_last, whole=whole)
    return b._replace(scales=with_batch(b, (groups,)).scales)
