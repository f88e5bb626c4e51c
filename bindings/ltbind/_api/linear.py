"""`Linear` and `linear`: a weight for inputs of any leading shape, prepared once or not at all."""

from functools import lru_cache
from typing import Any, TypeVar

from ltbind._api import linear_planner as planner
from ltbind._api import padding
from ltbind._api.base import Owned
from ltbind._api.compressed import CompressedWeight, gradient_stopper, unpack
from ltbind._api.kept_tiles import KeptTiles
from ltbind._api.linear_planner import LayerElements, LayerOptions
from ltbind._api.quantize import narrow_dtype, quantize_weight
from ltbind._api.scales import NOT_ONE_ARRAY, as_array, named_arrays
from ltbind._binding.library.errors import UnsupportedError
from ltbind._formats.elements import Element
from ltbind._formats.encodings import Encoding
from ltbind._formats.scalings import TENSOR, Scaling
from ltbind._product import options as product_options
from ltbind._product.describe_microscaled import check_element
from ltbind._product.options import ProductOptions
from ltbind._runtime import arrays as _arrays
from ltbind._runtime.arrays import dynamo
from ltbind._runtime.arrays.foreign import Resident
from ltbind._runtime.arrays.views import Shape
from ltbind._runtime.device import streams
from ltbind._runtime.plan import arguments
from ltbind._runtime.plan.collect import Names, collect
from ltbind._runtime.plan.dispatcher import Dispatcher, dispatcher_for, recent_dispatcher
from ltbind._runtime.plan.kept import KeptCopy
from ltbind._runtime.plan.planning import Expected, Operation
from ltbind._runtime.plan.scalars import ADDING, UNIT

Array = TypeVar("Array")


class Linear(Owned):
    """`activation(x @ weight.T + bias)` for `weight[out, in]`, dense or compressed.

    With a quantised weight, `weight_dtype` or `input_dtype`, the layer is quantised; either of
    the two implies the other. A floating-point weight is quantised once in `weight_mode`, a
    floating-point `x` at each call in `input_mode`, and the result then has the dtype of `x`.
    `weight_scale` is what `quantize(weight, ...)` gives. `input_scale` is a calibrated scale for an
    `x` that the layer quantises, and otherwise multiplies `x`. With `input_dtype` float16 or
    bfloat16, a quantised layer is weight-only: `x` is cast to that type.

    A mode that is not given is "vector" for int8 scales that the layer measures, "1x16" for values
    that it quantises to e2m1, and "tensor" for all others. But `x` follows a weight in "1x32" or
    "1x16", if its dtype can.

    The layer follows changes of a weight that it does not quantise. Where it keeps a padded copy,
    that holds for those that torch's version counter shows; a NumPy weight is uploaded once.
    `bias` and the scales are read at each call, and may be assigned. But on Blackwell, where
    cuBLASLt multiplies MXFP8 and NVFP4, a tensor of block scales is followed as such a weight is.
    """

    @dynamo.entrance
    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        activation: str | None = None,
        weight_scale: Any = None,
        weight_mode: str | None = None,
        input_dtype: Any = None,
        input_mode: str | None = None,
        out_dtype: Any = None,
        precision: str = "highest",
        fast_accum: bool = False,
        batch_invariant: bool = False,
        tune: bool | None = None,
        weight_dtype: Any = None,
        input_scale: Any = None,
    ) -> None:
        super().__init__()
        options = product_options.parse(
            activation=activation,
            out_dtype=out_dtype,
            precision=precision,
            fast_accum=fast_accum,
            batch_invariant=batch_invariant,
            tune=tune,
        )
        self._stop_gradient = gradient_stopper(weight)
        self._kept: KeptCopy | None = None
        self._tiles: KeptTiles | None = None
        self.bias = bias
        self._input_scale = as_array(input_scale)
        self._weight_scale = as_array(weight_scale)
        self._options = self._take_weight(
            weight,
            options._replace(dynamic=True),
            weight_mode=arguments.given_mode("weight_mode", weight_mode),
            input_mode=arguments.given_mode("input_mode", input_mode),
            weight_dtype=weight_dtype,
            input_dtype=input_dtype,
        )
        self._expected = (Expected.like("weight", self._weight),)
        self._check_own_arrays()
        device = self._state.device(_arrays.describe("weight", self._weight).device)
        if shape := planner.shape_of_scale_to_tile(self._options, self._expected[0].dtype, device):
            self._tiles = KeptTiles(device, self._weight_scale, shape, is_own=weight_scale is None)

    @dynamo.eager
    def __call__(
        self,
        x: Array,
        out: Array | None = None,
        *,
        input_scale: Any = None,
        stream: Any = None,
        residual: Any = None,
    ) -> Array:
        """The result for `x[..., in]`, plus `residual`, which is added after the activation.

        `input_scale` stands in for the layer's own.
        """
        kept = self._kept
        if kept:
            kept.renew(stream)
            self._weight = kept.array
        if input_scale is None:
            input_scale = self._input_scale
        names, arrays = _collect(
            x, self._weight, self.bias, self._weight_scale, input_scale, kept, residual, out
        )
        if self._tiles:
            names = self._with_tiles(names, arrays, stream)
        scalars = UNIT if residual is None else ADDING  # a residual may be the library's c
        result: Array = self._dispatcher(names).call(arrays, scalars, stream)
        if self._stop_gradient:
            self._stop_gradient(result)
        return result

    @property
    def weight_scale(self) -> Any:
        """The weight's scale, as given or as computed."""
        scale = self._weight_scale
        if self._tiles:
            self._tiles.hand_over()
        if type(scale) is tuple:
            self._weight_scale = tuple(map(self._handed_over, scale))
        else:
            self._weight_scale = self._handed_over(scale)
        return self._weight_scale

    @weight_scale.setter
    def weight_scale(self, scale: Any) -> None:
        self._weight_scale = as_array(scale)

    @property
    def input_scale(self) -> Any:
        """The scale of `x` in calls that bring none."""
        return self._input_scale

    @input_scale.setter
    def input_scale(self, scale: Any) -> None:
        self._input_scale = as_array(scale)

    @dynamo.eager
    def explain(self, x: Any, *, input_scale: Any = None, residual: Any = None) -> str:
        """Which route and algorithm run for inputs like `x`, which steps were added, and why."""
        if input_scale is None:
            input_scale = self._input_scale
        names, arrays = _collect(
            x, self._weight, self.bias, self._weight_scale, input_scale, self._kept, residual
        )
        names = self._with_tiles(names, arrays, stream=None)
        return self._dispatcher(names).program(arrays).explain()

    def _with_tiles(self, names: Names, arrays: list[Any], stream: Any) -> Names:
        """Add the tiles of the weight's scale to a call's arrays, if they are kept."""
        tiles = self._tiles.of(self._weight_scale, stream) if self._tiles else None
        return collect(names, arrays, (planner.TILES, tiles))

    def _handed_over(self, scale: Any) -> Any:
        """From now on the caller's array, which it may change."""
        if type(scale) is not Resident:
            return scale
        with self._state.device(scale.operand.device).current():
            return scale.home.unload(scale, streams.DEFAULT)

    def _operation(self, form: Names) -> Operation:
        return Operation(planner.plan, self._options, form, self._expected)

    def _take_weight(
        self,
        weight: Any,
        options: ProductOptions,
        *,
        weight_mode: Scaling | None,
        input_mode: Scaling | None,
        weight_dtype: Any,
        input_dtype: Any,
    ) -> LayerOptions:
        """Check the options against the weight, and keep it: as it is, padded or quantised."""
        compressed = None
        if type(weight) is CompressedWeight:
            weight, compressed = unpack(weight)
        described = compressed or _arrays.describe("weight", weight)
        shape = described.shape
        stored = planner.checked_weight(described.dtype, shape, weight_mode)
        quantised = planner.quantised_elements(
            stored, weight_dtype=weight_dtype, input_dtype=input_dtype
        )
        input_element = quantised.x if quantised else None
        planner.check_input_mode(input_element, input_mode)
        if compressed and quantised:
            _check_compressed(stored, quantised)

        if quantised and quantised.weight is not stored:
            if compressed or self._weight_scale is not None:
                option = "input_dtype" if weight_dtype is None else "weight_dtype"
                raise TypeError(
                    f"{option} is {quantised.weight}, but the weight is {stored} and is compressed "
                    "or has a scale already. Quantise the weight first, with ltbind.quantize."
                )
            weight_mode = weight_mode or planner.default_mode(quantised.weight, is_measured=True)
            check_element("weight_dtype", quantised.weight, weight_mode)
            shape = self._keep_quantised(weight, Encoding.of(quantised.weight, weight_mode))
        elif compressed:
            self._weight = weight
        else:
            self._weight, self._kept = padding.prepared(weight, options)
        return LayerOptions(
            options, shape, compressed, weight_mode or TENSOR, input_element, input_mode
        )

    def _keep_quantised(self, weight: Any, encoding: Encoding) -> Shape:
        """Gives the shape in which the values are stored, without their padding."""
        self._stop_gradient = _arrays.gradient_stopper("weight", weight)
        values, *scales = quantize_weight(weight, encoding)
        self._weight_scale = tuple(scales) if len(scales) > 1 else scales[0]
        self._weight = padding.padded(values)
        return _arrays.describe("weight", values).shape

    def _check_own_arrays(self) -> None:
        names, arrays = _collect(
            None, self._weight, self.bias, self._weight_scale, self._input_scale, self._kept
        )
        del arrays[0]  # there is no x yet
        recent_dispatcher(planner.plan_checks, self._options, names[1:]).program(arrays)


@dynamo.entrance
def linear(
    x: Array,
    weight: Array,
    bias: Any = None,
    *,
    activation: str | None = None,
    weight_scale: Any = None,
    weight_mode: str = "tensor",
    input_dtype: Any = None,
    input_mode: str | None = None,
    input_scale: Any = None,
    out_dtype: Any = None,
    fast_accum: bool = False,
    stream: Any = None,
    weight_dtype: Any = None,
) -> Array:
    """One call of a `Linear` that keeps nothing, for a framework that owns the weight.

    The weight is dense, is read where it lies, and is never quantised here. It is as fast as in a
    `Linear` if it is contiguous, with sizes in multiples of 16. Otherwise each call may copy it.
    `weight_dtype` names the type whose bits a uint8 or int8 weight holds.
    """
    names, arrays = _collect(x, weight, bias, weight_scale, input_scale)
    shape = getattr(weight, "shape", None)
    typed = activation, weight_mode, weight_dtype, input_dtype, input_mode, out_dtype, fast_accum
    try:
        dispatcher = _unprepared_dispatcher(names, shape, *typed)
    except TypeError:  # an unhashable option gets its proper error without the cache
        dispatcher = _unprepared_dispatcher.__wrapped__(names, None, *typed)
    result: Array = dispatcher.call(arrays, UNIT, stream)
    return result


@lru_cache(maxsize=256, typed=True)
def _unprepared_dispatcher(
    names: Names,
    weight_shape: Any,
    activation: Any,
    weight_mode: Any,
    weight_dtype: Any,
    input_dtype: Any,
    input_mode: Any,
    out_dtype: Any,
    fast_accum: Any,
) -> Dispatcher:
    """By the options as they were typed, which spares a call 9 us of parsing.

    Each shape of weight has its own, whose last program then fits the next call.
    """
    options = product_options.parse(
        activation=activation, out_dtype=out_dtype, fast_accum=fast_accum
    )
    layer = LayerOptions(
        options._replace(dynamic=True),
        weight_shape,
        compressed=None,
        weight_mode=arguments.mode("weight_mode", weight_mode),
        input_element=arguments.quantised_dtype("input_dtype", input_dtype),
        input_mode=arguments.given_mode("input_mode", input_mode),
        weight_element=None if weight_dtype is None else narrow_dtype(weight_dtype, "weight_dtype"),
    )
    return dispatcher_for(Operation(planner.plan_unprepared, layer, names))


def _collect(
    x: Any,
    weight: Any,
    bias: Any,
    weight_scale: Any,
    input_scale: Any,
    kept: KeptCopy | None = None,
    residual: Any = None,
    out: Any = None,
) -> tuple[Names, list[Any]]:
    """A layer's arrays that are present. This is `collect` written out, in 0.5 us less."""
    names: Names = ("x", "weight")
    arrays = [x, weight]
    if bias is not None:
        names += ("bias",)
        arrays.append(bias)
    if kept is not None:
        names += (KeptCopy.SOURCE,)
        arrays.append(kept.source)
    if weight_scale is not None:
        if isinstance(weight_scale, NOT_ONE_ARRAY):
            names = collect(names, arrays, *named_arrays("weight_scale", weight_scale))
        else:
            names += ("weight_scale",)
            arrays.append(weight_scale)
    if input_scale is not None:
        if isinstance(input_scale, NOT_ONE_ARRAY):
            names = collect(names, arrays, *named_arrays("input_scale", input_scale))
        else:
            names += ("input_scale",)
            arrays.append(input_scale)
    if residual is not None:
        names += ("residual",)
        arrays.append(residual)
    if out is not None:
        names += ("out",)
        arrays.append(out)
    return names, arrays


def _check_compressed(stored: Element, quantised: LayerElements) -> None:
    if quantised.x in planner.WEIGHT_ONLY:
        raise UnsupportedError(
            f"cuSPARSELt does not multiply {quantised.x} by a compressed {stored} weight. "
            "Drop input_dtype, so that x is quantised too."
        )
