"""Products in MXFP8, MXFP4 and NVFP4, with their results in float64, for tests and the stress test.

Operands are drawn as bits and decoded by ml_dtypes, so that nothing rests on ltbind's quantiser.
"""

from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

import ltbind
from ltbind._product.choose import forced
from ltbind._product.routes.cublaslt.route import CuBlasLt
from ltbind._product.routes.few_rows import FewRows, GroupedFewRows
from ltbind._product.routes.grouped.routes import GroupedCuBlasLt
from ltbind._product.routes.tiled import GroupedTiled, Tiled
from ltbind._product.routes.wide_x import WideX
from ltbind._runtime.device import context
from scripts.posing import as_gpu
from tests.support import reference
from tests.support.drawing import chance, laid_out, pick
from tests.support.microscaled_reference import (
    MXFP4,
    MXFP8,
    MXFP8_E5M2,
    NVFP4,
    Format,
    packed,
    unpacked,
)
from tests.support.problems import draw_activation
from tests.support.reference import ROUNDING, USUAL_SUM_ERROR, wide
from tests.support.targets import BF16, F16, F32, U8, poison
from tests.support.tiled_problems import BATCHES, fenced

FORMATS = {format.name: format for format in (NVFP4, MXFP4, MXFP8, MXFP8_E5M2)}
WIDE = {"bfloat16": BF16, "float16": F16}


class Routes(NamedTuple):
    dense: type
    grouped: type
    title: str


ROUTES = {
    "few-row": Routes(FewRows, GroupedFewRows, "Route: ltbind's few-row kernel"),
    "tiled": Routes(Tiled, GroupedTiled, "Route: ltbind's tiled kernel"),
    "library": Routes(CuBlasLt, GroupedCuBlasLt, "dequantise"),
}


@contextmanager
def on_route(name, capability=None):
    """`capability` is that of another GPU to pose as."""
    dense, grouped, _ = ROUTES[name]
    with as_gpu(capability) if capability else nullcontext(), forced(WideX, dense, grouped):
        yield


class Operand(NamedTuple):
    """Values `[..., rows, k]` as they are stored. One of 16 bits has no format and no scale."""

    values: np.ndarray
    format: Format | None = None
    blocks: np.ndarray | None = None
    whole: np.ndarray | None = None  # one element, or one for each row

    @staticmethod
    def drawn(random, shape, name, *, is_exact=False, whole="one"):
        """With `is_exact`, the values are -1, 0 and 1 and the scales are powers of two."""
        *leading, k = shape
        values = random.integers(-1, 2, shape) if is_exact else 2 * random.standard_normal(shape)
        if name in WIDE:
            return Operand(values.astype(F32).astype(WIDE[name]))
        own = FORMATS[name]
        values = values.astype(F32)
        values = packed(values) if own.stored == U8 else values.astype(own.stored)
        counts = (*leading, -(-k // own.width))
        spread = 1 if is_exact else 4 * max(k, 1) ** 0.25  # so that the sums are near 1
        sizes = 2.0 ** random.integers(-1, 2, counts) if is_exact else random.uniform(1, 4, counts)
        operand = Operand(values, own, (sizes / spread).astype(F32).astype(own.scale_dtype))
        if own.mode != "1x16" or whole is None:
            return operand
        counts = leading if whole == "rows" else ()
        sizes = 2.0 ** random.integers(1, 3, counts) if is_exact else random.uniform(0.5, 2, counts)
        return operand._replace(whole=np.asarray(sizes, F32))

    @property
    def mode(self):
        return self.format.mode if self.format else "tensor"

    def scaled(self):
        if not self.format:
            return wide(self.values)
        values = wide(unpacked(self.values) if self.values.dtype == U8 else self.values)
        blocks = np.abs(wide(self.blocks)).repeat(self.format.width, -1)
        values = values * blocks[..., : values.shape[-1]]
        return values if self.whole is None else values * wide(self.whole)[..., None]

    def scale(self, put, *, transposed=False):
        """As a call takes it. Block scales go as bits, which every array library has."""
        if not self.format:
            return None
        blocks = put(self.blocks.view(U8))
        blocks = blocks.swapaxes(-1, -2) if transposed else blocks
        return blocks if self.whole is None else (blocks, put(self.whole))


def scale_set(put, x, w, **others):
    of_x, of_w = x.scale(put), w.scale(put, transposed=True)
    return ltbind.ScaleSet(of_x, of_w, a_mode=x.mode, b_mode=w.mode, **others)


def _putter(gpu, random, *, is_scattered):
    return lambda array: gpu.put(laid_out(random, array) if is_scattered else fenced(array))


def _sum_error(w, route, out_dtype):
    """Before the library, NVFP4's float32 may go into a 16-bit weight, as 8-bit scales do."""
    rounds = route == "library" and w.whole is not None and out_dtype.itemsize <= 2
    return ROUNDING[BF16] if rounds else USUAL_SUM_ERROR


class Dense(NamedTuple):
    """`x[m, k] @ w[n, k].T`, by `matmul`, or by a layer if it has a residual."""

    m: int
    n: int
    k: int
    x: str = "bfloat16"
    w: str = "nvfp4"
    whole: str | None = "one"  # NVFP4's second scale: "one", "rows" or None
    batches: tuple = ((), ())
    out_dtype: object = F32
    activation: str | None = None
    terms: tuple = ()  # "bias", and "c" or "residual"
    is_scattered: bool = False  # arrays have random layouts, and not fences of NaN
    is_exact: bool = False  # the sums are, so a term that is lost or doubled shows

    @staticmethod
    def drawn(random):
        bounds = pick(random, ((30, 300, 2500), (300, 600, 400), (70, 5000, 100)))
        m, n, half_k = random.integers(1, bounds).tolist()
        terms = tuple(x for x in ("bias", pick(random, ("c", "residual"))) if chance(random, 0.4))
        has_batches = "residual" not in terms and m * n < 1 << 16 and chance(random, 0.3)
        return Dense(
            m,
            n,
            2 * half_k,
            x=pick(random, (*WIDE, *WIDE, *FORMATS)),
            w=pick(random, (*FORMATS,)),
            whole=pick(random, ("one", "rows", None)),
            batches=pick(random, BATCHES) if has_batches else ((), ()),
            out_dtype=pick(random, (BF16, F32)),
            activation=draw_activation(random, n) if chance(random, 0.5) else None,
            terms=terms,
            is_scattered=chance(random, 0.5),
        )

    def operands(self, random):
        sides = zip(self.batches, (self.m, self.n), (self.x, self.w), strict=True)
        style = {"is_exact": self.is_exact, "whole": self.whole}
        return [
            Operand.drawn(random, (*batch, rows, self.k), name, **style)
            for batch, rows, name in sides
        ]

    def check(self, gpu, random, route=None):
        """`route` names the one that has been forced, if any. Gives the explanation."""
        x, w = self.operands(random)
        result_shape = self._result_shape()
        shapes = {"bias": (self.n,), "c": (*result_shape[:-1], self.n), "residual": result_shape}
        terms = {name: reference.draw(random, shapes[name], self.out_dtype) for name in self.terms}
        result, explanation = self.run(gpu, random, x, w, terms)
        if route:
            assert ROUTES[route].title in explanation

        a, b = x.scaled(), w.scaled().mT
        added = {"bias": terms.get("bias"), "c": terms.get("c"), "activation": self.activation}
        expected = reference.product(a, b, **added) + wide(terms.get("residual", np.zeros(())))
        if self.is_exact:
            np.testing.assert_array_equal(result, expected.astype(result.dtype))
        else:
            size = reference.size_of_terms(a, b, terms.values(), activation=self.activation)
            sum_error = _sum_error(w, route, self.out_dtype)
            reference.assert_close(result, expected, sum_error=sum_error, size=size)
        return explanation

    def run(self, gpu, random, x, w, terms):
        """The result and its explanation."""
        put = _putter(gpu, random, is_scattered=self.is_scattered)
        given = {name: put(term) for name, term in terms.items()}
        out = put(poison(self._result_shape(), self.out_dtype))
        if "residual" not in terms:
            arrays = put(x.values), put(w.values).swapaxes(-1, -2)
            keywords = {**given, "scales": scale_set(put, x, w), "out": out}
            plan = ltbind.MatmulPlan(*arrays, **keywords, activation=self.activation)
            plan(*arrays, **keywords)
            return gpu.get(out), plan.explain()
        layer = ltbind.Linear(
            put(w.values),
            given.get("bias"),
            activation=self.activation,
            weight_scale=w.scale(put),
            weight_mode=w.mode,
            input_dtype=x.format.element if x.format else x.values.dtype,
            input_mode=x.mode,
            input_scale=x.scale(put),
            out_dtype=self.out_dtype,
        )
        rows = put(x.values)
        layer(rows, out, residual=given["residual"])
        return gpu.get(out), layer.explain(rows, residual=given["residual"])

    def _result_shape(self):
        columns = self.n // 2 if self.activation == "swiglu" else self.n
        return (*np.broadcast_shapes(*self.batches), self.m, columns)


class Grouped(NamedTuple):
    sizes: tuple
    n: int
    k: int
    x: str = "bfloat16"
    w: str = "nvfp4"
    whole: str | None = "groups"  # or as for `Dense`
    tail: int = 0  # rows after the last group
    is_scattered: bool = False

    @staticmethod
    def drawn(random):
        groups = pick(random, (1, 8, 33))
        shares = random.dirichlet(np.full(groups, pick(random, (0.05, 1, 20))))
        sizes = random.multinomial(pick(random, (1, 20, 500)), shares)
        n, half_k = random.integers(1, (400, 200)).tolist()
        return Grouped(
            tuple(sizes.tolist()),
            n,
            2 * half_k,
            x=pick(random, (*WIDE, *WIDE, *FORMATS)),
            w=pick(random, (*FORMATS,)),
            whole=pick(random, ("one", "groups", "rows", None)),
            tail=pick(random, (0, 0, 1, 70)),
            is_scattered=chance(random, 0.5),
        )

    def check(self, gpu, random, route=None):
        groups, ends = len(self.sizes), np.cumsum(self.sizes, dtype=np.int32)
        x = Operand.drawn(random, (ends[-1] + self.tail, self.k), self.x)
        w = given = Operand.drawn(random, (groups, self.n, self.k), self.w, whole=self.whole)
        if self.whole == "groups" and w.whole is not None:
            given = w._replace(whole=random.uniform(0.5, 2, groups).astype(F32))
            w = w._replace(whole=given.whole[:, None])

        put = _putter(gpu, random, is_scattered=self.is_scattered)
        arrays = put(x.values), put(w.values).swapaxes(-1, -2), gpu.put(ends)
        out = put(poison((len(x.values), self.n), F32))
        keywords = {"scales": scale_set(put, x, given), "out": out}
        plan = ltbind.GroupedMatmulPlan(*arrays, **keywords)
        plan(*arrays, **keywords)
        if route:
            assert ROUTES[route].title in plan.explain()

        rows, weights = x.scaled(), w.scaled().mT
        expected = np.zeros((len(rows), self.n))
        for weight, size, end in zip(weights, self.sizes, ends, strict=True):
            expected[end - size : end] = rows[end - size : end] @ weight
        reference.assert_close(gpu.get(out), expected, size=reference.size_of_terms(rows, weights))


def check(gpu, random, capability=None):
    """A random problem, dense or grouped, on a random route."""
    is_blackwell = (capability or context.state.device().capability) >= (10, 0)
    if is_blackwell and chance(random, 0.5):  # the library's own product
        x, w = pick(random, (("nvfp4", "nvfp4"), ("mxfp8", "mxfp8"), ("mxfp8-e5m2", "mxfp8")))
        with as_gpu(capability) if capability else nullcontext():
            Dense.drawn(random)._replace(x=x, w=w).check(gpu, random)
        return "right"
    route = pick(random, (*ROUTES,))
    with on_route(route, capability):
        problem = Dense.drawn(random) if chance(random, 0.7) else Grouped.drawn(random)
        problem.check(gpu, random, route)
    return "right"
