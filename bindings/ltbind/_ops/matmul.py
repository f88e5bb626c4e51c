"""`matmul`: read the operands, describe the product, and hand it to the dense or sparse planner."""

from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from ltbind._dense.lower import lower as lower_dense
from ltbind._errors import UnsupportedError
from ltbind._product import options as product_options
from ltbind._product.describe import describe, factor
from ltbind._product.options import Options
from ltbind._product.product import Factor
from ltbind._product.scales import ScaleSet
from ltbind._runtime import scalars
from ltbind._runtime.builder import Builder
from ltbind._runtime.planning import Operation
from ltbind._runtime.site import Site, site_for
from ltbind._sparse.compressed import CompressedWeight
from ltbind._sparse.format import Format
from ltbind._sparse.lower import lower as lower_sparse

Array = TypeVar("Array")


class Form(NamedTuple):
    """Which arrays a call has, and what is known of them without reading them."""

    names: tuple[str, ...]
    modes: tuple[str, str] = ("tensor", "tensor")
    formats: tuple[Format | None, Format | None] = (None, None)


def matmul(
    a: Array | CompressedWeight,
    b: Array | CompressedWeight,
    *,
    c: Any = None,
    alpha: complex = 1.0,
    beta: complex | None = None,
    bias: Any = None,
    activation: str | None = None,
    scales: ScaleSet | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    precision: str = "highest",
    fast_accum: bool = False,
    batch_invariant: bool = False,
    tune: bool | None = None,
    strict: bool = False,
    workspace_limit: int | None = None,
    stream: Any = None,
) -> Array:
    """`activation(alpha * a @ b + beta * c + bias)` on the GPU, with NumPy's rules for shapes.

    The result is of the operands' kind. `bias` has one value for each column, `activation` is
    "relu" or "gelu" (the tanh form), and `beta` is 1 when `c` is given. Where the library needs
    it, operands are padded or copied, unless `strict`. `tune=True` searches for the fastest
    algorithm once; None searches for a sparse weight only. `batch_invariant=True` gives each row
    the same bits whatever other rows come with it.
    """
    form, arrays = gather(a, b, c, bias, scales, out)
    raw = (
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
        site = _site(form, *raw)
    except TypeError:  # an unhashable option gets its proper error without the cache
        site = _site.__wrapped__(form, *raw)
    plain = alpha is _ONE and beta is None and c is None
    numbers = scalars.UNIT if plain else scalars.parse(alpha, beta, "c", c is not None)
    result: Array = site.call(arrays, numbers, stream)
    return result


_ONE = (matmul.__kwdefaults__ or {})["alpha"]
_PLAIN, _PLAIN_OUT = Form(("a", "b")), Form(("a", "b", "out"))


def gather(a: Any, b: Any, c: Any, bias: Any, scales: Any, out: Any) -> tuple[Form, list[Any]]:
    """The arrays that are present, in the order of the form's names."""
    sparse = type(b) is CompressedWeight or type(a) is CompressedWeight
    if c is None and bias is None and scales is None and not sparse:
        return (_PLAIN, [a, b]) if out is None else (_PLAIN_OUT, [a, b, out])
    (names, modes, formats), arrays = _PLAIN, [a, b]
    if sparse:
        formats = (getattr(a, "_format", None), getattr(b, "_format", None))
        arrays = [x._checked_data() if type(x) is CompressedWeight else x for x in arrays]
    if c is not None:
        names += ("c",)
        arrays.append(c)
    if bias is not None:
        names += ("bias",)
        arrays.append(bias)
    if scales is not None:
        if not isinstance(scales, ScaleSet):
            raise TypeError(f"scales must be an ltbind.ScaleSet, not {type(scales).__name__}")
        more, modes, values = scales._present
        names += more
        arrays += values
    if out is not None:
        names += ("out",)
        arrays.append(out)
    return Form(names, modes, formats), arrays


class Request(NamedTuple):
    options: Options
    form: Form

    @property
    def strict(self) -> bool:
        return self.options.strict


@lru_cache(maxsize=256, typed=True)
def _site(form: Form, *raw: Any) -> Site:
    return site_for(Operation(plan_matmul, Request(product_options.parse(*raw), form), form.names))


def plan_matmul(builder: Builder, request: Request) -> None:
    options, (_, modes, formats) = request
    views = builder.views
    a, b = (
        (format_.factor if format_ else factor)(
            name, views[name], views.get(f"scales.{name}"), mode, k_last=name == "a"
        )
        for name, mode, format_ in zip("ab", modes, formats, strict=True)
    )
    a_vector, b_vector = (
        len(views[name].shape) == 1 and not format_
        for name, format_ in zip("ab", formats, strict=True)
    )
    multiply(builder, options, a, b, (a_vector, b_vector), (bool(formats[0]), bool(formats[1])))


def multiply(
    builder: Builder,
    options: Options,
    a: Factor,
    b: Factor,
    vectors: tuple[bool, bool],
    compressed: tuple[bool, bool],
) -> None:
    if all(compressed):
        raise UnsupportedError("only one operand may be compressed. Call to_dense() on the other.")
    if product := describe(builder, options, a, b, vectors):
        lower = lower_sparse if any(compressed) else lower_dense
        lower(builder, product.transposed() if compressed[0] else product)
