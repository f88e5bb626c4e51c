"""Products on the tiled kernel, with their results in float64. The stress test shares them."""

from contextlib import contextmanager, nullcontext
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import ltbind
from ltbind._product.choose import forced
from ltbind._product.routes.tiled import GroupedTiled, Tiled
from ltbind._runtime.device import context
from scripts.posing import as_gpu
from tests.support import reference
from tests.support.drawing import chance, laid_out, pick
from tests.support.grouped_problems import Grouped
from tests.support.problems import batch_bias_shape, draw_activation
from tests.support.reference import MODES, NARROW, wide
from tests.support.targets import BF16, E4M3, E5M2, E8M0, F16, F32, I8, poison

ROUTE = "Route: ltbind's tiled kernel"

# Of x and of w.
TYPES = (
    (E4M3, E4M3),
    (E4M3, E5M2),
    (E5M2, E4M3),
    (E5M2, E5M2),
    (I8, I8),
    *((x_dtype, w_dtype) for x_dtype in (BF16, F16) for w_dtype in NARROW),
)
SCALE_DTYPES = (F32, BF16, F16, E8M0)
# The leading axes of x and of w.
BATCHES = (((3,), ()), ((2,), (2,)), ((), (3,)), ((2, 1), (3,)))

_FENCE = 16  # elements, so that what is fenced stays aligned
_ALPHA, _BETA, _SCALE_C, _SCALE_D = 0.75, -3, -0.5, 0.5


@contextmanager
def on_tiled_kernel(capability=None):
    """`capability` is that of another GPU to pose as, which gets the portable form."""
    with as_gpu(capability) if capability else nullcontext(), forced(Tiled, GroupedTiled):
        yield


@contextmanager
def on_tiling(tiling, card):
    """With one multiprocessor, so that a block which may take several jobs does."""
    with (
        on_tiled_kernel(card),
        patch("ltbind._product.routes.tiled.fastest_tiling", lambda *_: tiling),
        patch.object(context.state.device(), "sm_count", 1),
    ):
        yield


class Operand(NamedTuple):
    """Values `[..., rows, k]`, and a scale unless `mode` is None."""

    values: np.ndarray
    scale: np.ndarray | None
    mode: str | None

    @staticmethod
    def drawn(random, shape, dtype, mode, scale_dtype=F32, *, is_exact=False):
        """With `is_exact`, the values are -1, 0 and 1 and the scales are powers of two."""
        scale_shape = reference.scale_shape(*shape[-2:], mode or "tensor")
        if mode != "tensor":
            scale_shape = (*shape[:-2], *scale_shape)
        if is_exact:
            values = np.array([-1, 0, 1]).astype(dtype)[random.integers(0, 3, shape, "i1")]
            scale = 2.0 ** random.integers(-1, 2, scale_shape)
        else:
            values = reference.draw(random, shape, dtype)
            spread = shape[-1] ** 0.25 * (64 if dtype == I8 else 1)  # so that the sums are near 1
            scale = random.uniform(0.5, 2, scale_shape) / spread
        return Operand(values, np.asarray(scale).astype(scale_dtype) if mode else None, mode)

    def scaled(self):
        scale = None if self.scale is None else wide(self.scale)
        return reference.dequantized(self.values, scale, self.mode)


class Dense(NamedTuple):
    """`x[m, k] @ w[n, k].T`. A layer computes it if `matmul` cannot."""

    m: int
    n: int
    k: int
    types: tuple = (E4M3, E4M3)  # of x and of w
    modes: tuple = ("vector", "vector")  # of their scales; None for no scale
    scale_dtypes: tuple = (F32, F32)
    batches: tuple = ((), ())
    out_dtype: object = F32
    activation: str | None = None
    terms: tuple = ()  # "bias", and "c" or "residual". With c come alpha, beta and single scales
    in_place: bool = False  # the result overwrites c or the residual
    is_scattered: bool = False  # arrays have random layouts, and not fences of NaN
    is_exact: bool = False  # the sums are, so a term that is lost or doubled shows

    @staticmethod
    def drawn(random):
        """A random problem. Few have many rows, many columns and a long k at once."""
        types = x_dtype, _ = pick(random, TYPES)
        is_weight_only = x_dtype.itemsize == 2
        bounds = pick(random, ((40, 300, 9000), (300, 600, 1200), (70, 40_000, 200), (2500,) * 3))
        m, n, k = random.integers(1, bounds).tolist()
        x_mode = pick(random, (None, "tensor") if is_weight_only else MODES)
        addend = "residual" if is_weight_only else pick(random, ("c", "residual"))
        terms = tuple(name for name in ("bias", addend) if chance(random, 0.4))
        activation = draw_activation(random, n) if chance(random, 0.5) else None
        may_have_batches = not is_weight_only and "residual" not in terms and m * n < 1 << 18
        return Dense(
            m,
            n,
            k,
            types=types,
            modes=(x_mode, pick(random, (None, *MODES))),
            scale_dtypes=(pick(random, SCALE_DTYPES), pick(random, SCALE_DTYPES)),
            batches=pick(random, BATCHES) if may_have_batches and chance(random, 0.3) else ((), ()),
            out_dtype=pick(random, (BF16, F32)),
            activation=activation,
            terms=terms,
            in_place=addend in terms and activation != "swiglu" and chance(random, 0.5),
            is_scattered=chance(random, 0.5),
        )

    def operands(self, random):
        rows = (self.m, self.n)
        sides = zip(self.batches, rows, self.types, self.modes, self.scale_dtypes, strict=True)
        return [
            Operand.drawn(random, (*batch, count, self.k), *encoding, is_exact=self.is_exact)
            for batch, count, *encoding in sides
        ]

    def check(self, gpu, random):
        x, w = self.operands(random)
        terms = self._drawn_terms(random)
        result, amax = self.run(gpu, random, x, w, terms)

        a, b = x.scaled(), w.scaled().mT
        added = {"bias": terms.get("bias"), "activation": self.activation}
        if "c" in terms:
            added |= {"c": terms["c"], "alpha": _ALPHA, "beta": _BETA * _SCALE_C}
        expected = reference.product(a, b, **added) + wide(terms.get("residual", np.zeros(())))
        if self.is_exact:
            np.testing.assert_array_equal(result, expected.astype(result.dtype))
            return
        size = reference.size_of_terms(a, b, terms.values(), activation=self.activation)
        x_dtype, _ = self.types
        if "c" in terms:
            reference.assert_close(amax, np.abs(expected).max().reshape(1), x_dtype, size=size)
            expected = expected * _SCALE_D
        reference.assert_close(result, expected, x_dtype, size=size)

    def run(self, gpu, random, x, w, terms):
        """The result, and `amax` if there is a c. Nothing around the result may be written."""

        def put(array):
            if array is None:
                return None
            return gpu.put(laid_out(random, array) if self.is_scattered else fenced(array))

        given = {name: put(term) for name, term in terms.items()}
        shape, around = self._result_shape(), None
        if self.in_place:
            out = given["c" if "c" in given else "residual"]
        elif self.is_scattered:
            out = put(poison(shape, self.out_dtype))
        else:
            around = gpu.poisoned(_fenced_shape(shape), self.out_dtype)
            out = _within_fence(around, shape)
        call = self._call_layer if self._is_layer() else self._matmul
        amax = call(put, x, w, given, out)
        if around is not None:
            fence = gpu.get(around).view(f"i{self.out_dtype.itemsize}")
            _within_fence(fence, shape)[...] = -1
            assert (fence == -1).all(), "memory around the result was written"
        return gpu.get(out), None if amax is None else gpu.get(amax)

    def _call_layer(self, put, x, w, terms, out):
        layer = ltbind.Linear(
            put(w.values),
            terms.get("bias"),
            activation=self.activation,
            weight_scale=put(w.scale),
            weight_mode=w.mode,
            input_dtype=x.values.dtype,
            input_mode=x.mode,
            input_scale=put(x.scale),
            out_dtype=self.out_dtype,
        )
        rows = put(x.values)
        layer(rows, out, residual=terms.get("residual"))
        assert ROUTE in layer.explain(rows, residual=terms.get("residual"))

    def _matmul(self, put, x, w, terms, out):
        has_blocks = w.mode in ("1x128", "128x128")
        scales = {"a": put(x.scale), "b": put(w.scale.mT if has_blocks else w.scale)}
        scalars = {}
        if "c" in terms:
            singles = {"c": _SCALE_C, "d": _SCALE_D, "amax": 1e9}
            scales |= {name: put(np.float32([value])) for name, value in singles.items()}
            scalars = {"alpha": _ALPHA, "beta": _BETA}
        modes = {"a_mode": x.mode or "tensor", "b_mode": w.mode or "tensor"}
        arrays = put(x.values), put(w.values).swapaxes(-1, -2)
        keywords = {**terms, "scales": ltbind.ScaleSet(**scales, **modes), "out": out}
        plan = ltbind.MatmulPlan(*arrays, **keywords, activation=self.activation)
        assert ROUTE in plan.explain()
        plan(*arrays, **keywords, **scalars)
        return scales.get("amax")

    def _result_shape(self):
        columns = self.n // 2 if self.activation == "swiglu" else self.n
        return (*np.broadcast_shapes(*self.batches), self.m, columns)

    def _drawn_terms(self, random):
        result = self._result_shape()
        shapes = {"bias": (self.n,), "c": (*result[:-1], self.n), "residual": result}
        dtype = BF16 if self.out_dtype in NARROW else self.out_dtype
        terms = {name: reference.draw(random, shapes[name], dtype) for name in self.terms}
        (apart,) = random.spawn(1)  # its draws leave the others as they are
        if "bias" in terms and not self._is_layer() and len(result) > 2 and chance(apart, 0.5):
            terms["bias"] = reference.draw(apart, batch_bias_shape(apart, shapes["c"]), dtype)
        return terms

    def _is_layer(self):
        x_dtype, _ = self.types
        return x_dtype.itemsize == 2 or "residual" in self.terms


def fenced(array):
    """The same values. A matrix gets NaN, or -1, around it."""
    if array.ndim < 2:
        return array
    inner = _within_fence(poison(_fenced_shape(array.shape), array.dtype), array.shape)
    inner[...] = array
    return inner


def _fenced_shape(shape):
    *batch, rows, columns = shape
    return (*batch, rows + 2, columns + 2 * _FENCE)


def _within_fence(array, shape):
    *_, rows, columns = shape
    return array[..., 1 : 1 + rows, _FENCE : _FENCE + columns]


def drawn_groups(random):
    """A random grouped problem that the kernel takes. Its groups' sizes are skewed."""
    types = x_dtype, _ = pick(random, TYPES)
    groups = pick(random, (1, 8, 31, 32, 33, 128, 300))
    shares = random.dirichlet(np.full(groups, pick(random, (0.05, 1, 20))))
    sizes = random.multinomial(pick(random, (1, 20, 500, 3000)), shares)
    n, k = random.integers(1, 1200 if groups <= 8 else 300, 2).tolist()
    x_mode = pick(random, (None, *MODES)) if x_dtype.itemsize == 1 else None
    return Grouped(
        tuple(sizes.tolist()),
        n,
        k,
        types=types,
        modes=(x_mode, pick(random, MODES)),
        tail=pick(random, (0, 0, 1, 300)),
        out=pick(random, (None, "dense", "transposed", "sliced")),
        out_dtype=pick(random, (None, F32)),
        offsets=pick(random, ("i4", "i8")),
    )


def check(gpu, random, capability=None):
    """A random problem, dense or grouped."""
    with on_tiled_kernel(capability):
        if chance(random, 0.6):
            Dense.drawn(random).check(gpu, random)
        else:
            assert ROUTE in drawn_groups(random).check(gpu, random)
    return "right"
