"""`matmul`: collect a call's arrays, find its dispatcher, and plan its two factors."""

from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

from ltbind._api.compressed import CompressedWeight, gradient_stopper, unpack
from ltbind._api.scales import ScaleSet, parts_of
from ltbind._formats.scalings import TENSORS, Modes, Scaling
from ltbind._kernels.factor import Factor
from ltbind._product import options as product_options
from ltbind._product.describe import factor
from ltbind._product.describe_microscaled import whole_of
from ltbind._product.multiply import multiply
from ltbind._product.options import ProductOptions
from ltbind._product.routes.cusparselt.format import CompressedFormat
from ltbind._product.training import arrays as training
from ltbind._runtime.arrays import dynamo
from ltbind._runtime.plan import scalars
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.collect import Names, collect
from ltbind._runtime.plan.dispatcher import Dispatcher, dispatcher_for
from ltbind._runtime.plan.planning import Expected, Operation

Array = TypeVar("Array")

# Defaults of `matmul`. Telling them by identity spares a call 0.8 us.
_ONE = 1.0
_HIGHEST = "highest"


class _Request(NamedTuple):
    """What the planner knows of a call beyond its arrays."""

    options: ProductOptions
    modes: Modes
    a_format: CompressedFormat | None
    b_format: CompressedFormat | None


class Form:
    """Which arrays a call has, and what is known of them without reading them.

    Equal calls get the same one from `_form`, so that it is a key by its identity.
    """

    def __init__(
        self,
        names: Names,
        modes: Modes = TENSORS,
        a_format: CompressedFormat | None = None,
        b_format: CompressedFormat | None = None,
    ) -> None:
        self.names = names
        self.modes = modes
        self.a_format = a_format
        self.b_format = b_format
        self.is_sparse = a_format is not None or b_format is not None

    def operation(self, options: ProductOptions, expected: tuple[Expected, ...] = ()) -> Operation:
        return Operation(
            _plan,
            _Request(options, self.modes, self.a_format, self.b_format),
            self.names,
            expected,
            also_written=("scales.amax", *training.written(options.activation)),
            strict=options.strict,
        )

    @cached_property
    def default_dispatcher(self) -> Dispatcher:
        return dispatcher_for(self.operation(product_options.parse()))


_form = lru_cache(maxsize=256)(Form)
_PLAIN = Form(("a", "b"))
_PLAIN_WITH_OUT = Form(("a", "b", "out"))


@dynamo.entrance
def matmul(
    a: Array | CompressedWeight,
    b: Array | CompressedWeight,
    *,
    c: Any = None,
    alpha: complex = _ONE,
    beta: complex | None = None,
    bias: Any = None,
    activation: str | None = None,
    aux: Any = None,
    bias_grad: Any = None,
    a_sums: Any = None,
    b_sums: Any = None,
    scales: ScaleSet | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    precision: str = _HIGHEST,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    tune: bool | None = None,
    strict: bool = False,
    workspace_limit: int | None = None,
    stream: Any = None,
) -> Array:
    """`activation(alpha * a @ b + beta * c + bias)` on the GPU, with NumPy's rules for shapes.

    The result is of the operands' kind. `bias` has one value for each column: it is `[n]`, or
    `[..., 1, n]` to differ between batches. `beta` is 1 when `c` is given. `activation` is "relu",
    "gelu" (the tanh form), "gelu_erf", "silu" or "swiglu", which turns the columns `[gate | up]`
    into `silu(gate) * up`, half as wide.

    Where the library needs it, operands are padded or copied, unless `strict`. `tune=True` searches
    for the fastest route and algorithm once; None searches for a sparse weight only.
    `batch_invariant=True` gives each row the same bits whatever other rows come with it.
    `fast_accum=True` allows less exact sums for FP8, and asks for float16 sums of float16 operands.

    For training, "relu" writes a bit mask to `aux`, and "gelu" the value before it. "drelu" and
    "dgelu" read that, and multiply by the activation's slope. `bias_grad`, `a_sums` and `b_sums`
    are overwritten with the sums of the result over its rows, of `a` over k and of `b` over k.
    """
    form, arrays = collect_product(a, b, c, bias, scales, out)
    if aux is not None or bias_grad is not None or a_sums is not None or b_sums is not None:
        form = collect_training(form, arrays, aux, bias_grad, a_sums, b_sums)

    if (
        activation is None
        and out_dtype is None
        and precision is _HIGHEST
        and fast_accum is False
        and batch_invariant is False
        and tune is None
        and strict is False
        and workspace_limit is None
    ):
        dispatcher = form.default_dispatcher
    else:
        key = (
            form,
            activation,
            out_dtype,
            precision,
            fast_accum,
            batch_invariant,
            tune,
            strict,
            workspace_limit,
        )
        try:
            dispatcher = _dispatcher(*key)
        except TypeError:  # an unhashable option gets its proper error without the cache
            dispatcher = _dispatcher.__wrapped__(*key)

    if alpha is _ONE and beta is None and c is None:
        numbers = scalars.UNIT
    else:
        numbers = scalars.parse(alpha, beta, "c", is_present=c is not None)
    result: Array = dispatcher.call(arrays, numbers, stream)
    if form.is_sparse:
        stop_gradient(a, b, result)
    return result


def collect_product(
    a: Any, b: Any, c: Any, bias: Any, scales: Any, out: Any
) -> tuple[Form, list[Any]]:
    """A product's arrays that are present. This is `collect` written out, in 0.4 us less."""
    a_format = b_format = None
    if type(a) is CompressedWeight:
        a, a_format = unpack(a)
    if type(b) is CompressedWeight:
        b, b_format = unpack(b)
    if c is None and bias is None and scales is None and a_format is None and b_format is None:
        if out is None:  # these two are spared the look-up, and 0.1 us
            return _PLAIN, [a, b]
        return _PLAIN_WITH_OUT, [a, b, out]

    names: Names = ("a", "b")
    arrays = [a, b]
    modes = TENSORS
    if c is not None:
        names += ("c",)
        arrays.append(c)
    if bias is not None:
        names += ("bias",)
        arrays.append(bias)
    if scales is not None:
        parts = parts_of(scales)
        names += parts.names
        arrays += parts.arrays
        modes = parts.modes
    if out is not None:
        names += ("out",)
        arrays.append(out)
    return _form(names, modes, a_format, b_format), arrays


def collect_training(
    form: Form, arrays: list[Any], aux: Any, bias_grad: Any, a_sums: Any, b_sums: Any
) -> Form:
    """Append those of the training epilogues' arrays that are present, and give the new form."""
    names = collect(
        form.names,
        arrays,
        ("aux", aux),
        ("bias_grad", bias_grad),
        ("a_sums", a_sums),
        ("b_sums", b_sums),
    )
    if names == form.names:
        return form
    return _form(names, form.modes, form.a_format, form.b_format)


def stop_gradient(a: Any, b: Any, result: Any) -> None:
    """If an operand was compressed from a weight that needs a gradient, tell the result."""
    if stopper := gradient_stopper(a, b):
        stopper(result)


@lru_cache(maxsize=256, typed=True)
def _dispatcher(
    form: Form,
    activation: Any,
    out_dtype: Any,
    precision: Any,
    fast_accum: Any,
    batch_invariant: Any,
    tune: Any,
    strict: Any,
    workspace_limit: Any,
) -> Dispatcher:
    """By the options as they were typed, which spares a call 9 us of parsing."""
    options = product_options.parse(
        activation=activation,
        out_dtype=out_dtype,
        precision=precision,
        fast_accum=fast_accum,
        batch_invariant=batch_invariant,
        tune=tune,
        strict=strict,
        workspace_limit=workspace_limit,
        gradients=True,
    )
    return dispatcher_for(form.operation(options))


def _plan(builder: Builder, request: _Request) -> None:
    a_mode, b_mode = request.modes
    a = _factor(builder, "a", a_mode, request.a_format, k_last=True)
    b = _factor(builder, "b", b_mode, request.b_format, k_last=False)
    multiply(builder, request.options, a, b)


def _factor(
    builder: Builder, name: str, mode: Scaling, compressed: CompressedFormat | None, *, k_last: bool
) -> Factor:
    values, scale = builder.views[name], builder.views.get(f"scales.{name}")
    whole = builder.views.get(whole_of(f"scales.{name}"))
    describe = compressed.factor if compressed else factor
    return describe(name, values, scale, mode, k_last=k_last, whole=whole)
