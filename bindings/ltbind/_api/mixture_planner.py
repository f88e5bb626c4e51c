"""The rules of `mixture` for shapes and dtypes: from a call's views to a `MixtureLayer`."""

from math import prod
from typing import NamedTuple

from ltbind._api.linear_planner import (
    check_input_mode,
    check_mixable,
    micro_input_mode,
    quantised_elements,
)
from ltbind._binding.library.errors import UnsupportedError
from ltbind._formats.activations import Activation
from ltbind._formats.elements import BF16, F16, F32, FLOATS, I32, I64, QUANTISED, Element, listed
from ltbind._formats.encodings import Encoding
from ltbind._formats.scalings import SQUARES, STRIPS, TENSOR, VECTOR, Scaling
from ltbind._kernels.factor import Factor
from ltbind._kernels.routing.launch import MOST_PAIRS
from ltbind._product.describe_grouped import grouped_weight
from ltbind._product.describe_microscaled import check_element, element_of, packing_of
from ltbind._product.flatten import reshaped
from ltbind._product.mixture import MixtureLayer, add_mixture
from ltbind._product.routes.grouped.routes import MOST_GROUPS
from ltbind._runtime.arrays.views import Shape, View
from ltbind._runtime.plan import planning
from ltbind._runtime.plan.builder import Builder

_ROWS = (F16, BF16, F32)  # the types of x and of the result
_WEIGHTS = (*_ROWS, *QUANTISED)


class MixtureOptions(NamedTuple):
    """All that the planner knows beyond a call's arrays. None stands for the default."""

    activation: Activation | None
    weight_mode: Scaling
    input_element: Element | None
    input_mode: Scaling | None
    out_dtype: Element | None
    weight_shape: Shape | None = None  # which only gives each kind of layer its own dispatcher


def plan(builder: Builder, options: MixtureOptions) -> None:
    """Check one call, make its result, and plan it."""
    views = builder.views
    x, experts = views["x"], views["experts"]
    element = _checked_weights(views["up"], views["down"], options)
    _check_tokens(views, k=views["up"].shape[2] * packing_of(element))
    encoding = _input_encoding(x.dtype, element, options)
    up, down = (_weight(views, name, options.weight_mode) for name in ("up", "down"))
    dtype = options.out_dtype or views.get("out", x).dtype
    if dtype not in _ROWS:
        raise TypeError(f"a mixture cannot give a result of {dtype}. Possible: {listed(_ROWS)}.")

    leading, width = x.shape[:-1], down.shape[1]
    tokens = prod(leading)
    out = planning.output(builder, dtype, (*leading, width), may_be="x")
    out_rows = out.reshape((tokens, width))
    if out_rows is None or (width > 1 and out_rows.strides[1] != 1):
        why = "its rows are not contiguous and evenly spaced"
        builder.extra("write out through a temporary", why, "Pass a contiguous out")
        out_rows = planning.through_scratch(builder, out).regroup((tokens, width))
    pairs = (tokens, experts.shape[-1])
    layer = MixtureLayer(
        x=reshaped(builder, "x", x, (tokens, up.k)),
        experts=reshaped(builder, "experts", experts, pairs),
        shares=reshaped(builder, "shares", views["shares"], pairs),
        up=up,
        down=down,
        out=out_rows,
        activation=options.activation,
        input_encoding=encoding,
    )
    add_mixture(builder, layer)


def _checked_weights(up: View, down: View, options: MixtureOptions) -> Element:
    """What they hold."""
    activation, mode = options.activation, options.weight_mode
    element = element_of(up.dtype, mode)
    check_element("up", element, mode)
    if (len(up.shape), len(down.shape)) != (3, 3) or up.shape[0] != down.shape[0]:
        raise ValueError(
            "up and down each need the shape [experts, out, in], with as many experts, but the "
            f"shapes are {up.shape} and {down.shape}"
        )
    inner = down.shape[2] * packing_of(element)
    is_gated = activation is not None and activation.is_gated
    if up.shape[1] != (2 * inner if is_gated else inner):
        needed = f"{2 * inner}, as [gate | up]" if is_gated else inner
        raise ValueError(
            f"up has {up.shape[1]} outputs, but down has {inner} inputs, so with "
            f"activation={activation!r} it needs {needed}"
        )
    if element not in _WEIGHTS:
        raise TypeError(f"up is {up.dtype}, but a mixture takes {listed(_WEIGHTS)}")
    if element_of(down.dtype, mode) is not element:
        raise TypeError(f"up is {up.dtype} but down is {down.dtype}. They share one dtype.")
    if up.shape[0] > MOST_GROUPS:
        raise UnsupportedError(f"there are {up.shape[0]} experts, and the limit is {MOST_GROUPS}")
    return element


def _check_tokens(views: dict[str, View], k: int) -> None:
    x, experts, shares = views["x"], views["experts"], views["shares"]
    if x.shape[-1:] != (k,):
        raise ValueError(f"x has shape {x.shape}, but up needs [..., {k}]")
    if not experts.shape or experts.shape[:-1] != x.shape[:-1] or shares.shape != experts.shape:
        raise ValueError(
            "a mixture needs x[..., in], experts[..., choices] and shares[..., choices], but the "
            f"shapes are {x.shape}, {experts.shape} and {shares.shape}"
        )
    if x.dtype not in _ROWS:
        raise TypeError(f"x is {x.dtype}, but a mixture takes {listed(_ROWS)}")
    if experts.dtype not in (I32, I64):
        raise TypeError(f"experts must be int32 or int64, not {experts.dtype}")
    if shares.dtype not in FLOATS:
        raise TypeError(f"shares is {shares.dtype}, but must be {listed(FLOATS)}")
    if experts.size > MOST_PAIRS:
        raise UnsupportedError(
            f"the tokens have {experts.size} choices in all, and the limit is {MOST_PAIRS}. "
            "Split the tokens."
        )


def _input_encoding(x: Element, weight: Element, options: MixtureOptions) -> Encoding:
    """That in which both products take their input."""
    element, mode = options.input_element, options.input_mode
    if weight not in QUANTISED and element not in (None, weight):
        raise TypeError(
            f"input_dtype is {element}, but the weights are {weight}. Quantise them first, with "
            "ltbind.quantize."
        )
    quantised = quantised_elements(weight, weight_dtype=None, input_dtype=element)
    check_input_mode(quantised.x if quantised else None, mode)
    if quantised is None:
        if x is not weight:
            raise TypeError(f"x is {x} but the weights are {weight}. Cast x.")
        return Encoding(x)
    if quantised.x not in QUANTISED:
        return Encoding(quantised.x)
    check_mixable(quantised.x, weight)
    if mode is SQUARES:
        raise ValueError(
            f"input_mode={mode!r} gives neighbouring tokens one scale, but they go to different "
            f"experts. Use {STRIPS!r}."
        )
    has_strips = options.weight_mode in (STRIPS, SQUARES)
    mode = mode or micro_input_mode(quantised.x, options.weight_mode)
    return Encoding.of(quantised.x, mode or (STRIPS if has_strips else VECTOR))


def _weight(views: dict[str, View], name: str, mode: Scaling) -> Factor:
    scale = views.get(f"{name}_scale")
    if not scale and mode is not TENSOR:
        raise ValueError(f"weight_mode={mode!r} needs {name}_scale")
    return grouped_weight(views, name, f"{name}_scale", mode, k_last=True)
