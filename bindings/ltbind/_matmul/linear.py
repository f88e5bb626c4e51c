"""`Linear`: a weight that is prepared once, for inputs of any leading shape."""

from typing import Any, NamedTuple, TypeVar

from ltbind import _arrays
from ltbind._arrays import dtypes, dynamo
from ltbind._arrays.dtypes import FLOATS, NARROW, DType
from ltbind._arrays.foreign import Resident
from ltbind._arrays.kind import Kind, Roles
from ltbind._arrays.views import FULL_ALIGNMENT, Shape, View, round_up
from ltbind._device import context
from ltbind._library.errors import UnsupportedError
from ltbind._matmul import options as product_options
from ltbind._matmul.describe import OPERAND_DTYPES, check_bias, factor
from ltbind._matmul.matmul import multiply
from ltbind._matmul.options import Options
from ltbind._matmul.product import Factor
from ltbind._matmul.quantize import Quantization, add_quantize, narrow_dtype
from ltbind._matmul.scale_modes import TENSOR, ScaleMode, parse_mode
from ltbind._matmul.sparse.compressed import CompressedWeight, unpack
from ltbind._matmul.sparse.format import Format
from ltbind._plan import elementwise
from ltbind._plan.base import Owned
from ltbind._plan.builder import Builder
from ltbind._plan.dispatcher import Dispatcher, dispatcher_for
from ltbind._plan.planning import Operation
from ltbind._plan.scalars import UNIT

Array = TypeVar("Array")


class _Layer(NamedTuple):
    options: Options
    shape: Shape  # [out, in], without the padding
    format: Format | None
    weight_mode: ScaleMode
    input_dtype: DType | None
    input_mode: ScaleMode


class Linear(Owned):
    """`activation(x @ weight.T + bias)` for `weight[out, in]`, dense or compressed.

    With an FP8 or int8 weight, or with `input_dtype`, the layer is quantised: a floating-point
    weight is quantised once in `weight_mode`, a floating-point `x` at each call in `input_mode`,
    and the result then has the dtype of `x`. `weight_scale` is what `quantize(weight, ...)` gives.

    The layer may keep a rearranged copy of the weight: after changing the weight, make a new
    layer. `bias` and `weight_scale` are read at each call, and may be assigned.
    """

    @dynamo.entrance
    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        activation: str | None = None,
        weight_scale: Any = None,
        weight_mode: str = "tensor",
        input_dtype: Any = None,
        input_mode: str = "tensor",
        out_dtype: Any = None,
        precision: str = "highest",
        fast_accum: bool = False,
        batch_invariant: bool = False,
        tune: bool | None = None,
    ) -> None:
        super().__init__()
        options = product_options.parse(
            activation, out_dtype, precision, fast_accum, batch_invariant, tune
        )
        of_weight = parse_mode("weight_mode", weight_mode)
        of_input = parse_mode("input_mode", input_mode)
        weight, format_ = unpack(weight) if type(weight) is CompressedWeight else (weight, None)
        dtype, shape = format_[:2] if format_ else _arrays.describe("weight", weight)[:2]
        if len(shape) != 2:
            raise ValueError(f"weight has shape {shape}, but needs two axes, [out, in]")
        if dtype not in OPERAND_DTYPES:
            raise TypeError(f"weight is {dtype}. Supported: {dtypes.listed(OPERAND_DTYPES)}.")
        narrow = dtype if dtype in NARROW else None
        if input_dtype is not None and dtypes.parse(input_dtype, "input_dtype") is not dtype:
            narrow = narrow_dtype(input_dtype, f"input_dtype, which is not the weight's {dtype},")
        quantizes = narrow is not None and dtype not in NARROW
        if narrow is None and of_input is not TENSOR:
            raise ValueError(f"input_mode={of_input!r} needs an FP8 or int8 input_dtype or weight")
        if weight_scale is None and of_weight is not TENSOR and not quantizes:
            raise ValueError(f"weight_mode={of_weight!r} needs a weight_scale")
        if quantizes and (format_ or weight_scale is not None):
            raise TypeError(
                f"input_dtype is {narrow}, but the weight is {dtype} and is compressed or has a "
                "scale already. Quantise the weight first, with ltbind.quantize."
            )

        if narrow and quantizes:
            request = Quantization(narrow, of_weight)
            weight, weight_scale = dispatcher_for(
                Operation(_plan_quantized, request, ("weight",))
            ).keep_private([weight])
        self._weight = weight if format_ else _padded(weight, quantizes)
        self.bias, self._weight_scale = bias, weight_scale
        self._layer = _Layer(
            options._replace(dynamic=True), shape, format_, of_weight, narrow, of_input
        )
        self._dispatchers: dict[tuple[str, ...], Dispatcher] = {}
        names, given = self._collect(None, None, None)
        dispatcher_for(Operation(_plan_checks, self._layer, names[1:])).program(given[1:])

    @dynamo.eager
    def __call__(
        self, x: Array, out: Array | None = None, *, input_scale: Any = None, stream: Any = None
    ) -> Array:
        """The result for `x[..., in]`. `input_scale` is for an `x` that is quantised already."""
        names, given = self._collect(x, input_scale, out)
        dispatcher = self._dispatchers.get(names)
        if dispatcher is None or self._state is not context.state:
            dispatcher = self._dispatcher(names)
        result: Array = dispatcher.call(given, UNIT, stream)
        return result

    @property
    def weight_scale(self) -> Any:
        """The weight's scale, as given or as computed."""
        scale = self._weight_scale
        if type(scale) is Resident:  # from now on the caller's array, which it may change
            with self._state.device(scale.operand.device).current():
                self._weight_scale = scale.home.unload(scale, 0)
        return self._weight_scale

    @weight_scale.setter
    def weight_scale(self, scale: Any) -> None:
        self._weight_scale = scale

    @dynamo.eager
    def explain(self, x: Any, *, input_scale: Any = None) -> str:
        """Which algorithm runs for inputs like `x`, which steps were added, and why."""
        names, given = self._collect(x, input_scale, None)
        return self._dispatcher(names).program(given).explain()

    def _collect(self, x: Any, input_scale: Any, out: Any) -> tuple[tuple[str, ...], list[Any]]:
        names: tuple[str, ...] = ("x", "weight")
        given = [x, self._weight]
        if self.bias is not None:
            names += ("bias",)
            given.append(self.bias)
        if self._weight_scale is input_scale is out is None:
            return names, given
        for name, array in (
            ("weight_scale", self._weight_scale),
            ("input_scale", input_scale),
            ("out", out),
        ):
            if array is not None:
                names += (name,)
                given.append(array)
        return names, given

    def _dispatcher(self, names: tuple[str, ...]) -> Dispatcher:
        self._check_side()
        dispatcher = self._dispatchers[names] = dispatcher_for(
            Operation(_plan, self._layer, names, is_layer=True)
        )
        return dispatcher


def _padded(weight: Any, is_private: bool) -> Any:
    """The weight, or a copy of it that the fastest kernels take."""
    dtype, shape, strides, _, _, *signs = _arrays.describe("weight", weight)
    multiple = max(FULL_ALIGNMENT // dtype.size, 1)
    padded = (round_up(shape[0], multiple), round_up(shape[1], multiple))
    kind = _arrays.kind_of(("weight",), (weight,))
    fits = padded == shape and View(dtype, shape, strides).is_dense() and not any(signs)
    if fits and isinstance(kind, Kind) and not kind.address(weight) % FULL_ALIGNMENT:
        kind.check_gradients(Roles(("weight",)), [weight])
        return weight if is_private else kind.pin(weight)  # a capture finds the very object
    return dispatcher_for(Operation(_plan_padded, padded, ("weight",))).keep_private([weight])[0]


def _plan_padded(builder: Builder, shape: Shape) -> None:
    weight = builder.views["weight"]
    elementwise.copy(builder, builder.result(weight.dtype, shape), weight)


def _plan_quantized(builder: Builder, request: Quantization) -> None:
    add_quantize(builder, "weight", builder.views["weight"], request, builder.result)


def _weight(builder: Builder, layer: _Layer) -> Factor:
    weight, scale = builder.views["weight"], builder.views.get("weight_scale")
    if layer.format:
        return layer.format.factor("weight", weight, scale, layer.weight_mode, k_last=True)
    b = factor("weight", weight.corner(layer.shape), scale, layer.weight_mode, k_last=True)
    return b._replace(room=(weight.shape[0], weight.shape[1]))


def _plan_checks(builder: Builder, layer: _Layer) -> None:
    """What can be refused before any input is known."""
    _weight(builder, layer)
    if bias := builder.views.get("bias"):
        check_bias(bias, layer.shape[0])


def _plan(builder: Builder, layer: _Layer) -> None:
    x, scale, options = builder.views["x"], builder.views.get("input_scale"), layer.options
    if x.shape[-1:] != layer.shape[1:]:
        raise ValueError(f"x has shape {x.shape}, but the weight needs [..., {layer.shape[1]}]")
    builder.reads_private = True
    builder.may_band = x.is_dense() and "out" not in builder.views
    b, vector = _weight(builder, layer), len(x.shape) == 1
    if layer.input_dtype and x.dtype in FLOATS:
        if scale:
            raise ValueError(f"input_scale is for an x that is quantised already, not {x.dtype}")
        if options.batch_invariant and layer.input_mode.rows != 1:
            raise UnsupportedError(
                f"batch_invariant=True is not possible: with input_mode={layer.input_mode!r}, a "
                "row's scale depends on other rows. Use input_mode='vector'."
            )
        builder.notes.append(f"x is quantised to {layer.input_dtype} in mode {layer.input_mode!r}.")
        options = options._replace(out_dtype=options.out_dtype or builder.views.get("out", x).dtype)
        request = Quantization(layer.input_dtype, layer.input_mode)
        x, scale = add_quantize(builder, "x", x, request, builder.scratch)
    a = factor("x", x, scale, layer.input_mode, k_last=True)
    multiply(builder, options, a, b, (vector, False), (False, bool(layer.format)))
