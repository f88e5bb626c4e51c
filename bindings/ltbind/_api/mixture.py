"""`Mixture` and `mixture`: a layer of experts, from the router's choice to the sum."""

from functools import lru_cache
from typing import Any, TypeVar

from ltbind._api import mixture_planner as planner
from ltbind._api.base import Owned
from ltbind._api.mixture_planner import MixtureOptions
from ltbind._api.scales import named_arrays
from ltbind._formats.activations import FORWARD
from ltbind._runtime.arrays import dynamo
from ltbind._runtime.plan import arguments
from ltbind._runtime.plan.collect import Names, collect
from ltbind._runtime.plan.dispatcher import Dispatcher, dispatcher_for
from ltbind._runtime.plan.planning import Operation
from ltbind._runtime.plan.scalars import UNIT

Array = TypeVar("Array")

_NAMES = ("x", "experts", "shares", "up", "down")


@dynamo.entrance
def mixture(
    x: Array,
    experts: Any,
    shares: Any,
    up: Any,
    down: Any,
    *,
    up_scale: Any = None,
    down_scale: Any = None,
    weight_mode: str = "tensor",
    input_dtype: Any = None,
    input_mode: str | None = None,
    activation: str | None = "swiglu",
    out: Array | None = None,
    out_dtype: Any = None,
    stream: Any = None,
) -> Array:
    """For each token, the sum of `share * activation(x @ up[e].T) @ down[e].T` over its experts e.

    The shapes are `x[..., in]`, `experts[..., choices]` in int32 or int64, `shares` alike, and
    `[experts, out, in]` for both weights. For "swiglu", the outputs of `up` are [gate | up]. A
    number that is no expert's adds nothing. The host never reads `experts`.

    With quantised weights, both products' inputs are quantised to `input_dtype`, by default the
    weights' own, or are cast if that is float16 or bfloat16. `input_mode` is by default the
    weights' for "1x32" and "1x16", "1x128" for other block scales, and otherwise "vector". The
    result has the dtype of `x`.
    """
    names, arrays = _collect(x, experts, shares, up, down, up_scale, down_scale, out)
    shape = getattr(up, "shape", None)
    try:
        dispatcher = _dispatcher(
            names, shape, activation, weight_mode, input_dtype, input_mode, out_dtype
        )
    except TypeError:  # an unhashable option gets its proper error without the cache
        dispatcher = _dispatcher.__wrapped__(
            names, None, activation, weight_mode, input_dtype, input_mode, out_dtype
        )
    result: Array = dispatcher.call(arrays, UNIT, stream)
    return result


class Mixture(Owned):
    """`mixture` with its weights and options, which can also explain a call.

    The weights and scales are kept but not copied: each call checks and reads them where they lie.
    Threads may share a layer.
    """

    @dynamo.entrance
    def __init__(
        self,
        up: Any,
        down: Any,
        *,
        up_scale: Any = None,
        down_scale: Any = None,
        weight_mode: str = "tensor",
        input_dtype: Any = None,
        input_mode: str | None = None,
        activation: str | None = "swiglu",
        out_dtype: Any = None,
    ) -> None:
        super().__init__()
        self._weights = (up, down, up_scale, down_scale)
        shape = getattr(up, "shape", None)
        self._options = _parse(shape, activation, weight_mode, input_dtype, input_mode, out_dtype)

    @dynamo.eager
    def __call__(
        self, x: Array, experts: Any, shares: Any, *, out: Array | None = None, stream: Any = None
    ) -> Array:
        """The result for `x[..., in]`, `experts[..., choices]` and their `shares`."""
        names, arrays = _collect(x, experts, shares, *self._weights, out)
        result: Array = self._dispatcher(names).call(arrays, UNIT, stream)
        return result

    @dynamo.eager
    def explain(self, x: Any, experts: Any, shares: Any) -> str:
        """Which routes run for arrays like these, which steps were added, and why."""
        names, arrays = _collect(x, experts, shares, *self._weights, out=None)
        return self._dispatcher(names).program(arrays).explain()

    def _operation(self, form: Names) -> Operation:
        return Operation(planner.plan, self._options, form)


def _collect(
    x: Any, experts: Any, shares: Any, up: Any, down: Any, up_scale: Any, down_scale: Any, out: Any
) -> tuple[Names, list[Any]]:
    arrays = [x, experts, shares, up, down]
    scales = named_arrays("up_scale", up_scale) + named_arrays("down_scale", down_scale)
    return collect(_NAMES, arrays, *scales, ("out", out)), arrays


@lru_cache(maxsize=256, typed=True)
def _dispatcher(names: Names, *options: Any) -> Dispatcher:
    """By the arguments of `_parse` as they were typed, so that a repeated call parses nothing."""
    return dispatcher_for(Operation(planner.plan, _parse(*options), names))


def _parse(
    weight_shape: Any,
    activation: Any,
    weight_mode: Any,
    input_dtype: Any,
    input_mode: Any,
    out_dtype: Any,
) -> MixtureOptions:
    return MixtureOptions(
        activation=arguments.activation(activation, FORWARD),
        weight_mode=arguments.mode("weight_mode", weight_mode),
        input_element=arguments.quantised_dtype("input_dtype", input_dtype),
        input_mode=arguments.given_mode("input_mode", input_mode),
        out_dtype=arguments.dtype("out_dtype", out_dtype),
        weight_shape=weight_shape,
    )
