"""From a layer's options and a call's views to the two factors of its product."""

from typing import Any, NamedTuple

from ltbind import lt
from ltbind._api.quantize import narrow_dtype
from ltbind._binding.library.errors import UnsupportedError
from ltbind._formats import elements
from ltbind._formats.elements import (
    BF16,
    E2M1,
    E2M1_PAIRS,
    F16,
    FLOATS,
    I8,
    OPERANDS,
    QUANTISED,
    U8,
    Element,
    listed,
)
from ltbind._formats.encodings import MICRO_ELEMENTS, Encoding
from ltbind._formats.scalings import NV, TENSOR, VECTOR, Scaling
from ltbind._kernels.factor import Factor, Padded, TiledScales
from ltbind._kernels.tile_scales.launch import tiles_in
from ltbind._product.describe import (
    check_bias,
    check_gate,
    check_scale_dtype,
    checked_scale,
    factor,
)
from ltbind._product.describe_microscaled import (
    check_element,
    check_given_whole,
    element_of,
    packing_of,
    whole_of,
)
from ltbind._product.multiply import multiply
from ltbind._product.options import ProductOptions
from ltbind._product.route import Platform
from ltbind._product.routes.block_scaled.route import lack_of_kernels
from ltbind._product.routes.cusparselt.format import CompressedFormat
from ltbind._runtime.arrays.views import Shape, View
from ltbind._runtime.device.context import Device
from ltbind._runtime.plan.builder import Builder

WEIGHT_ONLY = (F16, BF16)  # what such a layer casts x to
TILES = "the tiles of weight_scale"  # their name in a call


class LayerOptions(NamedTuple):
    """All that the planner knows of a layer beyond a call's arrays.

    The weight's encoding is its array's element, with `weight_mode` if it has a scale. A
    floating-point x is quantised to `input_element` with `input_mode`, or only cast to it.
    """

    product: ProductOptions
    weight_shape: Shape  # [out, in] as it is stored, without the padding
    compressed: CompressedFormat | None
    weight_mode: Scaling
    input_element: Element | None  # None: the layer is not quantised
    input_mode: Scaling | None  # None: the default, which depends on the call
    weight_element: Element | None = None  # which the weight's bytes hold, whatever its dtype


class LayerElements(NamedTuple):
    """Those of the two encodings in which a quantised layer multiplies."""

    weight: Element
    x: Element


def quantised_elements(
    stored: Element, *, weight_dtype: Any, input_dtype: Any
) -> LayerElements | None:
    """What the options make of a weight of type `stored`. None if the layer is not quantised."""
    of_x = None if input_dtype is None else elements.parse_quantised(input_dtype, "input_dtype")
    of_weight = stored if stored in QUANTISED else None
    if weight_dtype is not None:
        of_weight = narrow_dtype(weight_dtype, "weight_dtype")
        if stored in QUANTISED and of_weight is not stored:
            raise TypeError(f"weight_dtype is {of_weight}, but the weight is {stored} already")
        if of_x and of_x in QUANTISED:
            check_mixable(of_x, of_weight)

    # Either of the two implies the other.
    if of_x is None:
        return LayerElements(of_weight, of_weight) if of_weight else None
    if of_x in QUANTISED:
        return LayerElements(of_weight or of_x, of_x)
    if of_weight and of_x in WEIGHT_ONLY:
        return LayerElements(of_weight, of_x)
    if not of_weight and of_x is stored:
        return None
    with_weight = "" if of_weight else ", with a quantised weight or weight_dtype"
    raise TypeError(
        f"input_dtype, which is not the weight's {of_weight or stored}, is {of_x}, but values "
        f"are quantised to {listed(QUANTISED)}. For a weight-only layer, pass float16 or "
        f"bfloat16{with_weight}."
    )


def default_mode(element: Element, *, is_measured: bool) -> Scaling:
    """int8's steps are even, so under one scale a single outlier leaves few for all other rows."""
    if element is E2M1:
        return NV
    return VECTOR if element is I8 and is_measured else TENSOR


def micro_input_mode(element: Element, weight_mode: Scaling) -> Scaling | None:
    """The default for an x of this type, if that is "1x32" or "1x16": the weight's, if it can."""
    if element in MICRO_ELEMENTS.get(weight_mode, ()):
        return weight_mode
    return NV if element is E2M1 else None


def checked_weight(dtype: Element, shape: Shape, mode: Scaling | None) -> Element:
    """What a weight of this dtype holds. One in floating point may still be quantised."""
    if len(shape) != 2:
        raise ValueError(f"weight has shape {shape}, but needs two axes, [out, in]")
    element = element_of(dtype, mode or TENSOR)
    if dtype not in FLOATS:
        check_element("weight", element, mode or TENSOR)
    if element not in (*OPERANDS, E2M1):
        raise TypeError(f"weight is {dtype}. Supported: {listed(OPERANDS)}.")
    return element


def check_input_mode(element: Element | None, mode: Scaling | None) -> None:
    if element not in QUANTISED and mode not in (None, TENSOR):
        raise ValueError(f"input_mode={mode!r} needs an FP8 or int8 input_dtype or weight, or e2m1")
    if element and mode:
        check_element("input_dtype", element, mode)


def plan(builder: Builder, layer: LayerOptions) -> None:
    """Plan one call of a layer."""
    views = builder.views
    x, k = views["x"], layer.weight_shape[1]
    of_weight = element_of((layer.compressed or views["weight"]).dtype, layer.weight_mode)
    k = k * packing_of(of_weight) // packing_of(element_of(x.dtype, _stored_mode(layer)))
    if not x.shape or x.shape[-1] != k:
        raise ValueError(f"x has shape {x.shape}, but the weight needs [..., {k}]")
    if bias := views.get("bias"):
        check_bias(bias, layer.weight_shape[0])
    builder.reads_private = True
    builder.may_generalise = x.is_dense() and "out" not in views
    if _goes_by_rows(builder, layer):
        with builder.fold_rows():
            _plan_product(builder, layer)
    else:
        _plan_product(builder, layer)


def _stored_mode(layer: LayerOptions) -> Scaling:
    """That of an x which comes quantised."""
    return layer.input_mode or _micro_default(layer) or TENSOR


def _micro_default(layer: LayerOptions) -> Scaling | None:
    element = layer.input_element
    return micro_input_mode(element, layer.weight_mode) if element else None


def shape_of_scale_to_tile(layer: LayerOptions, stored: Element, device: Device) -> Shape | None:
    """That of the weight's block scales, if cuBLASLt will read them. The weight is `stored` so."""
    mode, options = layer.weight_mode, layer.product
    if not (mode.is_micro and layer.input_element) or options.batch_invariant:
        return None
    of_weight = Encoding(element_of(stored, mode), (mode,))
    of_x = Encoding(layer.input_element, (_stored_mode(layer),))
    if lack_of_kernels(of_x, of_weight, Platform(device.capability, lt.library)):
        return None
    n, stored_k = layer.weight_shape
    return mode.shape((n, stored_k * packing_of(of_weight.element)))


def _goes_by_rows(builder: Builder, layer: LayerOptions) -> bool:
    """Whether the call is a quantised layer's, and its leading shape matters only to its result."""
    views = builder.views
    x, scale = views["x"], views.get("input_scale")
    if layer.input_element is None or layer.compressed or not (x.size and x.is_dense()):
        return False
    if "out" in views or "residual" in views:
        return False
    mode = _stored_mode(layer)
    has_one_scale = mode is TENSOR or (mode is NV and x.dtype in FLOATS)
    return has_one_scale or (scale is None and mode.block.rows == 1)


def _plan_product(builder: Builder, layer: LayerOptions) -> None:
    views = builder.views
    x = views["x"]
    b = _weight_factor(builder, layer)
    a = _input_factor(builder, layer, b)
    options = layer.product
    if a.quantise_to and not options.out_dtype:
        options = options._replace(out_dtype=views.get("out", x).dtype)
    multiply(builder, options, a, b)


def plan_unprepared(builder: Builder, layer: LayerOptions) -> None:
    """Plan one call of `linear`, whose options have not yet been held against its weight."""
    weight = builder.views["weight"]
    if layer.weight_element:
        check_element("weight_dtype", layer.weight_element, layer.weight_mode)
        named = E2M1_PAIRS if layer.weight_element is E2M1 else layer.weight_element
        if weight.dtype not in (U8, I8, named):
            raise TypeError(
                f"weight_dtype is {layer.weight_element}, but the weight is {weight.dtype}. It "
                "names what the bytes of a uint8 or int8 weight hold; linear quantises no weight."
            )
        weight = builder.views["weight"] = weight._replace(dtype=named)
    stored = checked_weight(weight.dtype, weight.shape, layer.weight_mode)
    quantised = quantised_elements(stored, weight_dtype=None, input_dtype=layer.input_element)
    if quantised and quantised.weight is not stored:
        raise TypeError(
            f"input_dtype is {quantised.x}, but the weight is {weight.dtype}. Quantise it first, "
            "with ltbind.quantize, or make an ltbind.Linear."
        )
    input_element = quantised.x if quantised else None
    check_input_mode(input_element, layer.input_mode)
    plan(builder, layer._replace(weight_shape=weight.shape, input_element=input_element))


def plan_checks(builder: Builder, layer: LayerOptions) -> None:
    """Plans nothing, but refuses what can be refused before any input is known."""
    n = layer.weight_shape[0]
    _weight_factor(builder, layer)
    if bias := builder.views.get("bias"):
        check_bias(bias, n)
    scale = builder.views.get("input_scale")
    if scale and not _stored_mode(layer).is_micro:  # otherwise its type depends on that of x
        check_scale_dtype("input_scale", scale)
    check_gate(layer.product, n)


def _weight_factor(builder: Builder, layer: LayerOptions) -> Factor:
    weight, scale = builder.views["weight"], builder.views.get("weight_scale")
    mode = layer.weight_mode
    if not scale and mode is not TENSOR:
        is_float = weight.dtype in FLOATS
        cure = ". To have a Linear quantise the weight, give weight_dtype." if is_float else ""
        raise ValueError(f"weight_mode={mode!r} needs a weight_scale{cure}")
    whole = builder.views.get(whole_of("weight_scale"))
    if layer.compressed:
        return layer.compressed.factor("weight", weight, scale, mode, k_last=True, whole=whole)
    b = factor("weight", weight.corner(layer.weight_shape), scale, mode, k_last=True, whole=whole)
    kept, blocks = builder.views.get(TILES), b.microscale
    tiled = TiledScales(blocks, tiles_in(kept, blocks.shape)) if kept and blocks else None
    return b._replace(padded=Padded(*weight.shape), tiled=tiled)


def _input_factor(builder: Builder, layer: LayerOptions, weight: Factor) -> Factor:
    """x as it is, or with the encoding that its route must still bring it into."""
    x, scale = builder.views["x"], builder.views.get("input_scale")
    element, whole = layer.input_element, builder.views.get(whole_of("input_scale"))
    if element in WEIGHT_ONLY and x.dtype not in FLOATS:
        raise TypeError(f"x has dtype {x.dtype}, but a weight-only layer takes {listed(FLOATS)}")
    if element is None or x.dtype not in FLOATS:
        return factor("x", x, scale, _stored_mode(layer), k_last=True, whole=whole)
    if whole:
        raise TypeError(
            f"input_scale is a pair, but x is {x.dtype}. For an x that the layer quantises to "
            "NVFP4, it is the one float32, and the blocks' scales are measured."
        )

    mode = layer.input_mode or _micro_default(layer) or default_mode(element, is_measured=not scale)
    a = _pending_input(x, scale, mode)
    if element in WEIGHT_ONLY:
        quantise_to = Encoding(element, a.encoding.scalings)
    else:
        quantise_to = Encoding.of(element, mode)
        check_mixable(element, weight.dtype)
        shares_a_scale = any(scaling.block.rows != 1 for scaling in quantise_to.scalings)
        if layer.product.batch_invariant and shares_a_scale and not scale:
            cure = "Give an input_scale" if mode is NV else "Use input_mode='vector'"
            raise UnsupportedError(
                f"batch_invariant=True is not possible: with input_mode={mode!r}, a "
                f"row's scale depends on other rows. {cure}."
            )
        how = ", by input_scale" if scale else ""
        builder.notes.append(f"x is quantised to {element} in mode {mode!r}{how}.")
    return a._replace(encoding=Encoding(x.dtype), quantise_to=quantise_to)


def _pending_input(x: View, scale: View | None, mode: Scaling) -> Factor:
    """A floating-point x, with the scale that is given for quantising it in this mode."""
    if not mode.is_micro:
        return factor("x", x, scale, mode, k_last=True)
    if scale and mode is NV:
        check_given_whole("input_scale", scale)
        return factor("x", x, scale, TENSOR, k_last=True)
    a = factor("x", x, None, TENSOR, k_last=True)
    if scale:
        return a._replace(scales=(checked_scale(a, x.shape, scale, mode, k_last=True),))
    return a


def check_mixable(of_x: Element, of_weight: Element) -> None:
    if (of_x is I8) != (of_weight is I8):
        raise TypeError(f"input_dtype is {of_x} and the weight {of_weight}: these do not mix")
