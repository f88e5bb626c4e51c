"""`grouped_matmul` and its plan."""

from typing import Any, TypeVar

import numpy as np

from ltbind._api.base import BasePlan, check_same_arrays, check_same_modes, expected_of
from ltbind._api.scales import NO_SCALES, ScaleSet, parts_of
from ltbind._formats.elements import Element
from ltbind._formats.scalings import Modes
from ltbind._product.describe_grouped import describe_grouped
from ltbind._product.multiply import add_grouped
from ltbind._runtime import arrays as _arrays
from ltbind._runtime.arrays import dynamo
from ltbind._runtime.plan import arguments
from ltbind._runtime.plan.bound import Bound, Call
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.collect import Names, collect
from ltbind._runtime.plan.dispatcher import recent_dispatcher
from ltbind._runtime.plan.planning import Operation
from ltbind._runtime.plan.scalars import UNIT

Array = TypeVar("Array")


@dynamo.entrance
def grouped_matmul(
    x: Array,
    w: Array,
    offsets: Array,
    *,
    scales: ScaleSet | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    stream: Any = None,
) -> Array:
    """`x[start:end] @ w[i]` for each group i, with `x[m, k]`, `w[g, k, n]` and `offsets[g]`.

    An offset, int32 or int64, is the row at which its group ends. Groups may be empty, and rows
    after the last give zeros. On the GPU the host never reads the offsets, and one that decreases
    or passes m is clamped. In a NumPy array it is a ValueError.

    `scales.a` is that of `x`, as for `matmul`. `scales.b` has a leading axis g. A 16-bit `x` with
    a quantised `w` is weight-only.
    """
    names, modes, arrays = _collect(x, w, offsets, scales, out)
    request = (modes, arguments.dtype("out_dtype", out_dtype))
    result: Array = recent_dispatcher(_plan, request, names).call(arrays, UNIT, stream)
    return result


def _collect(x: Any, w: Any, offsets: Any, scales: Any, out: Any) -> tuple[Names, Modes, list[Any]]:
    _check_offsets(x, offsets)
    parts = NO_SCALES if scales is None else parts_of(scales)
    arrays = [x, w, offsets, *parts.arrays]
    names = collect(("x", "w", "offsets", *parts.names), arrays, ("out", out))
    return names, parts.modes, arrays


def _check_offsets(x: Any, offsets: Any) -> None:
    """Refuse offsets that decrease or pass the last row, if they are on the host to be read."""
    if not (isinstance(offsets, np.ndarray) and isinstance(x, np.ndarray)):
        return
    if x.ndim != 2 or offsets.ndim != 1 or offsets.dtype.kind != "i":
        return  # the planner refuses these
    starts = np.append(0, offsets)[:-1]
    is_wrong = (offsets < starts) | (offsets > len(x))
    if is_wrong.any():
        i = np.argmax(is_wrong)  # the first
        raise ValueError(
            f"offsets[{i}] is {offsets[i]}, but that group starts at row {starts[i]} and x has "
            f"{len(x)} rows. An offset is the row at which its group ends."
        )


def _plan(builder: Builder, request: tuple[Modes, Element | None]) -> None:
    modes, out_dtype = request
    add_grouped(builder, describe_grouped(builder, modes, out_dtype))


class GroupedMatmulPlan(BasePlan):
    """`grouped_matmul` for arrays with the dtypes and, unless `dynamic`, the shapes of these.

    The examples are not kept. Threads may share a plan.
    """

    @dynamo.entrance
    def __init__(
        self,
        x: Any,
        w: Any,
        offsets: Any,
        *,
        scales: ScaleSet | None = None,
        out: Any = None,
        out_dtype: Any = None,
        stream: Any = None,
        dynamic: bool = False,
    ) -> None:
        super().__init__()
        self._names, self._modes, examples = _collect(x, w, offsets, scales, out=None)
        dynamic = arguments.flag("dynamic", dynamic)
        self._expected = expected_of(self._names, examples, dynamic=dynamic)
        self._out_dtype = arguments.dtype("out_dtype", out_dtype)
        self._stream = stream
        self._plan_for_examples(self._resolve(x, w, offsets, scales, out, stream))

        # From now on, a call's `out` must have the dtype that the plan is for.
        result = self._program.results[0] if out is None else _arrays.describe("out", out)
        self._out_dtype = result.dtype
        self._dispatchers.clear()

    @dynamo.eager
    def __call__(
        self,
        x: Array,
        w: Array,
        offsets: Array,
        *,
        scales: ScaleSet | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """Check the arrays and launch."""
        result: Array = self._resolve(x, w, offsets, scales, out, stream).run()
        return result

    @dynamo.eager
    def bind(
        self,
        x: Any,
        w: Any,
        offsets: Any,
        *,
        scales: ScaleSet | None = None,
        out: Any = None,
        stream: Any = None,
    ) -> Bound:
        """Check these arguments once, for a call that repeats. Without `out`, one is made."""
        given = {"x": x, "w": w, "offsets": offsets, "scales": scales, "out": out, "stream": stream}
        if isinstance(offsets, np.ndarray):
            return _BoundOnHost(self._resolve, given)
        return Bound(self._resolve, given)

    def _resolve(self, x: Any, w: Any, offsets: Any, scales: Any, out: Any, stream: Any) -> Call:
        names, modes, arrays = _collect(x, w, offsets, scales, out)
        dispatcher = self._dispatcher((names, modes))
        return Call(dispatcher, arrays, UNIT, self._stream if stream is None else stream)

    def _operation(self, form: tuple[Names, Modes]) -> Operation:
        names, modes = form
        check_same_arrays(self._names, names)
        check_same_modes(self._modes, modes)
        return Operation(_plan, (modes, self._out_dtype), names, self._expected)


class _BoundOnHost(Bound):
    """Its offsets are read anew at each call, and so are checked anew."""

    def __call__(self) -> Any:
        _check_offsets(self._arguments["x"], self._arguments["offsets"])
        return super().__call__()
