"""`quantize`: values and scales for FP8, int8, MXFP8, MXFP4 and NVFP4."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar, overload

from ltbind._api.scales import PAIR, as_array
from ltbind._formats import elements
from ltbind._formats.elements import E2M1, F32, FLOATS, I8, QUANTISED, U8, Element, listed
from ltbind._formats.encodings import Encoding
from ltbind._formats.scalings import NV, Scaling
from ltbind._kernels.quantize.both import AxisArrays, add_both_quantizers
from ltbind._kernels.quantize.launch import add_quantizer
from ltbind._kernels.quantize.micro import MicroArrays, add_micro_quantizer, stored_as
from ltbind._product import describe_microscaled as micro
from ltbind._product.describe import check_scale_dtype, fits
from ltbind._runtime.arrays import dynamo
from ltbind._runtime.arrays.views import Shape, View
from ltbind._runtime.plan import arguments
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.collect import collect
from ltbind._runtime.plan.dispatcher import Dispatcher, recent_dispatcher

Array = TypeVar("Array")


class _Quantisation(NamedTuple):
    encoding: Encoding
    axis: int = -1  # the one to be contracted


@overload
def quantize(
    x: Array, dtype: Any, *, mode: Literal["1x16"], axis: int = -1, scale: Any = None
) -> tuple[Array, tuple[Array, Array]]: ...
@overload
def quantize(
    x: Array, dtype: Any, *, mode: str = "tensor", axis: int = -1, scale: Any = None
) -> tuple[Array, Array]: ...
@dynamo.entrance
def quantize(
    x: Array, dtype: Any, *, mode: str = "tensor", axis: int = -1, scale: Any = None
) -> tuple[Array, Any]:
    """`(values, scale)` with `x` close to `values * scale`. `axis` is the one to be contracted.

    Each scale maps the largest finite magnitude of its part of `x` to the largest value of `dtype`
    (127 for int8), and is 1 if that is zero. An infinity or a NaN becomes a NaN in FP8; in int8 it
    makes its scale NaN. float64 is rounded to float32 first.
    Both results are laid out as `matmul` reads them fastest.

    A given `scale` is used and never written, and finite values beyond it saturate. For FP8 it is
    returned as it is. For int8 a float32 copy is returned, which can hold that NaN.

    Mode "1x32" gives MXFP8 for FP8 and MXFP4 for "e2m1", with e8m0 scales that are rounded up.
    Mode "1x16" gives NVFP4, whose scale is a pair: the blocks' in e4m3, and one float32, which is
    the one that can be given. e2m1 comes as uint8, two to a byte along `axis`, the even one low.
    It has no NaN, so its block's scale takes that. Where CuPy or torch lacks the dtype of the
    blocks' scales, they come as uint8.
    """
    try:
        encoding = _encoding(dtype, mode)
    except TypeError:  # an unhashable option gets its proper error without the cache
        encoding = _encoding.__wrapped__(dtype, mode)
    request = _Quantisation(encoding, arguments.integer("axis", axis))
    has_pair = encoding.scalings[0] is NV
    if has_pair and isinstance(scale, PAIR):
        raise TypeError(f"scale is a {type(scale).__name__}, but {micro.ONLY_THE_WHOLE}")
    arrays = [x]
    names = collect(("x",), arrays, ("scale", as_array(scale)))
    made = recent_dispatcher(_plan, request, names).call(arrays)
    if has_pair:
        return made[0], (made[1], made[2] if scale is None else scale)
    if isinstance(made, tuple):  # the values, and a new scale
        return made
    return made, scale


@overload
def quantize_both(
    x: Array, dtype: Any, *, mode: Literal["1x16"]
) -> tuple[tuple[Array, tuple[Array, Array]], tuple[Array, tuple[Array, Array]]]: ...
@overload
def quantize_both(
    x: Array, dtype: Any, *, mode: str = "tensor"
) -> tuple[tuple[Array, Array], tuple[Array, Array]]: ...
@dynamo.entrance
def quantize_both(
    x: Array, dtype: Any, *, mode: str = "tensor"
) -> tuple[tuple[Array, Any], tuple[Array, Any]]:
    """What `quantize` gives for a matrix with `axis=1`, and with `axis=0`, as training needs them.

    `x` is read once for block scales and twice for others, if its rows are contiguous and aligned
    to 16 bytes, and its sizes are multiples of 16 and 8. In the modes "1x32" and "1x16" it is read
    once for each axis, and in "1x16" once more for the float32.
    """
    try:
        dispatcher = _dispatcher_of_both(dtype, mode)
    except TypeError:  # an unhashable option gets its proper error without the cache
        dispatcher = _dispatcher_of_both.__wrapped__(dtype, mode)
    made = dispatcher.call([x])
    if len(made) == 4:
        values, scale, transposed_values, transposed_scale = made
        return (values, scale), (transposed_values, transposed_scale)
    values, blocks, whole, transposed_values, transposed_blocks, same_whole = made
    return (values, (blocks, whole)), (transposed_values, (transposed_blocks, same_whole))


@lru_cache(maxsize=64, typed=True)
def _encoding(dtype: Any, mode: Any) -> Encoding:
    """By the options as they were typed, so that a call need not parse them."""
    element, scaling = narrow_dtype(dtype, "dtype"), arguments.mode("mode", mode)
    micro.check_element("dtype", element, scaling)
    return Encoding.of(element, scaling)


@lru_cache(maxsize=64, typed=True)
def _dispatcher_of_both(dtype: Any, mode: Any) -> Dispatcher:
    """By the options as they were typed, which spares a call 1.5 us."""
    return recent_dispatcher(_plan_both, _encoding.__wrapped__(dtype, mode), ("x",))


def quantize_weight(weight: Any, encoding: Encoding) -> list[Any]:
    """The values and scales of a weight `[out, in]`, on the device, for a layer to keep."""
    return recent_dispatcher(_plan, _Quantisation(encoding), ("weight",)).keep_private([weight])


def narrow_dtype(dtype: Any, what: str) -> Element:
    parsed = elements.parse_quantised(dtype, what)
    if parsed not in QUANTISED:
        raise TypeError(f"{what} is {parsed}, but values are quantised to {listed(QUANTISED)}")
    return parsed


def _plan(builder: Builder, request: _Quantisation) -> None:
    """Quantise the call's first array."""
    if request.encoding.is_microscaled:
        add_micro_quantizer(builder, request.encoding, _micro_side(builder, request))
        return
    (mode,) = request.encoding.scalings
    x, values, scale, given = _side(builder, request)
    add_quantizer(builder, x, values, mode, scale, given)


def _plan_both(builder: Builder, encoding: Encoding) -> None:
    shape = builder.views["x"].shape
    if len(shape) != 2:
        raise ValueError(f"x has shape {shape}, but quantize_both takes a matrix")
    if encoding.is_microscaled:
        first = _micro_side(builder, _Quantisation(encoding, axis=1))
        second = _micro_side(builder, _Quantisation(encoding, axis=0))
        add_micro_quantizer(builder, encoding, first)
        add_micro_quantizer(builder, encoding, second._replace(given=first.whole))
        return
    (mode,) = encoding.scalings
    straight = _side(builder, _Quantisation(encoding, axis=1))
    transposed = _side(builder, _Quantisation(encoding, axis=0))
    add_both_quantizers(builder, straight, transposed, mode)


def _side(builder: Builder, request: _Quantisation) -> AxisArrays:
    """Check the call and make its results. The quantiser gets them with k as their last axis."""
    element, (mode,) = request.encoding
    x, k_last = _checked_input(builder, mode, request.axis)
    axis, given = k_last[-1], builder.views.get("scale")
    values = builder.result(element, x.shape, order=k_last)

    public_shape = mode.public_shape(x.shape, axis)
    if given:
        check_scale_dtype("scale", given)
        _check_given(given, public_shape, mode, x)
    scale = None
    if not given or element is I8:  # int8 needs a scale that may become NaN
        shape = given.shape if given else public_shape
        order = _scale_order(mode, k_last) if shape == public_shape else None
        scale = builder.result(mode.element, shape, order)

    def as_read(view: View | None) -> View | None:
        return view.regroup(mode.shape_along(x.shape, axis)).permute(k_last) if view else None

    return AxisArrays(x.permute(k_last), values, as_read(scale), as_read(given))


def _micro_side(builder: Builder, request: _Quantisation) -> MicroArrays:
    """The same in the modes "1x32" and "1x16". The results come in the order of the fields."""
    element, (mode, *_) = request.encoding
    x, k_last = _checked_input(builder, mode, request.axis)
    axis, given = k_last[-1], builder.views.get("scale")
    stored, shape = stored_as(builder.roles.names[0], element, x.shape, axis)
    values = builder.result(stored, shape, order=k_last).permute(k_last)

    scale_shape = mode.shape_along(x.shape, axis)
    if given and mode is NV:
        micro.check_given_whole("scale", given)
        check_scale_dtype("scale", given)
    elif given:
        given = micro.block_scale("x", given, mode)
        _check_given(given, scale_shape, mode, x)
        given = given.regroup(scale_shape).permute(k_last)
    blocks = whole = None
    if not given or element is E2M1:  # e2m1 needs scales that may become NaN
        dtype = mode.element if builder.kind.has_dtype(mode.element) else U8
        blocks = builder.result(dtype, scale_shape, order=k_last).permute(k_last)
    if not given and mode is NV:
        whole = builder.result(F32, ())
    return MicroArrays(x.permute(k_last), values, blocks, whole, given)


def _checked_input(builder: Builder, mode: Scaling, axis: int) -> tuple[View, Shape]:
    """The call's first array, and the order of its axes that has the contracted one last."""
    name = builder.roles.names[0]
    x = builder.views[name]
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {x.dtype}, but only {listed(FLOATS)} can be quantised")
    axis = _checked_axis(name, x.shape, mode, axis)
    return x, (*(other for other in range(len(x.shape)) if other != axis), axis)


def _checked_axis(name: str, shape: Shape, mode: Scaling, axis: int) -> int:
    """Counted from the front."""
    rank = len(shape)
    if not -rank <= axis < rank:
        raise ValueError(f"axis={axis} is out of range for {name} of shape {shape}")
    axis %= rank
    if mode.block.rows > 1 and axis < rank - 2:
        raise ValueError(f"mode {mode!r} takes the last two axes, so axis cannot be {axis}")
    return axis


def _scale_order(mode: Scaling, k_last: Shape) -> Shape | None:
    """The order in memory in which the library reads a block scale."""
    if not mode.splits_k:
        return None
    *others, k_axis = k_last
    return (k_axis, *others) if mode.block.rows == 1 else k_last


def _check_given(scale: View, shape: Shape, mode: Scaling, x: View) -> None:
    if not fits(scale, shape, mode):
        raise ValueError(
            f"scale has shape {scale.shape}, but mode {mode!r} needs shape {shape} for x of shape "
            f"{x.shape}. The mode is never guessed from a shape: state it."
        )
