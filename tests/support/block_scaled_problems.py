"""Several calls of one plan or layer in MXFP8 or NVFP4, with x in the weight's format.

Each call has new arrays in new layouts, and its own alpha and beta. The sums are exact.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import ltbind
from tests.support import reference
from tests.support.capturing import Graph
from tests.support.drawing import chance, laid_out, pick
from tests.support.microscaled_problems import FORMATS, Operand, scale_set
from tests.support.problems import batch_bias_shape, draw_activation
from tests.support.targets import BF16, E4M3, F16, F32, U8, poison
from tests.support.tiled_problems import BATCHES

_PAIRS = (*[("nvfp4", "nvfp4")] * 3, ("mxfp8", "mxfp8"), ("mxfp8", "mxfp8-e5m2"))
_SIZES = (1, 2, 7, 16, 40, 64, 127, 128, 130, 200, 256, 264)
_LENGTHS = (2, 16, 30, 32, 48, 64, 96, 130, 160, 272)
_SCALE_D = 0.25


class Call(NamedTuple):
    """The arguments of one call, and what it must write to those of them with these names."""

    arguments: dict
    expected: dict
    size: float

    def check(self, gpu):
        for name, expected in self.expected.items():
            written = self.arguments["scales"].amax if name == "amax" else self.arguments[name]
            found = gpu.get(written)
            is_finite = np.isfinite(expected)
            np.testing.assert_array_equal(reference.wide(found)[~is_finite], expected[~is_finite])
            reference.assert_close(found[is_finite], expected[is_finite], size=self.size)


class Planned(NamedTuple):
    """What the calls of a `MatmulPlan` have in common."""

    n: int
    k: int
    formats: tuple
    wholes: tuple  # as `Operand.drawn` takes them
    batches: tuple
    out_dtype: np.dtype
    activation: str | None
    terms: frozenset

    @staticmethod
    def drawn(random):
        n, out_dtype = pick(random, _SIZES), pick(random, (BF16, BF16, F16, F32, E4M3))
        activation = draw_activation(random, n) if chance(random, 0.4) else None
        odds = {"c": 0.5, "c is out": 0.4, "bias": 0.4, "aux": 0.5, "amax": 0.1, "NaN": 0.2}
        terms = {name for name, probability in odds.items() if chance(random, probability)}
        if activation != "gelu" or out_dtype == E4M3:
            terms.discard("aux")
        if activation == "swiglu" or out_dtype == E4M3:
            terms.discard("c is out")
        return Planned(
            n,
            pick(random, _LENGTHS),
            formats=pick(random, _PAIRS)[:: pick(random, (1, -1))],
            wholes=tuple(pick(random, ("one", "one", "one", "rows", None)) for _ in "xw"),
            batches=pick(random, BATCHES) if chance(random, 0.3) else ((), ()),
            out_dtype=out_dtype,
            activation=activation,
            terms=frozenset(terms),
        )

    @np.errstate(invalid="ignore")
    def call(self, gpu, random, m):
        is_scattered = chance(random, 0.5)

        def put(array):
            return gpu.put(laid_out(random, array) if is_scattered else array)

        sides = zip(self.batches, (m, self.n), self.formats, self.wholes, strict=True)
        x, w = (
            Operand.drawn(random, (*batch, rows, self.k), name, is_exact=True, whole=whole)
            for batch, rows, name, whole in sides
        )
        if "NaN" in self.terms:
            _spoil(random, pick(random, (x, w)), with_infinity=self.activation is None)
        alpha = pick(random, (1, 1, -2, 0.5) if "NaN" in self.terms else (1, 1, -2, 0.5, 0))
        arguments = {"a": put(x.values), "b": put(w.values).swapaxes(-1, -2), "alpha": alpha}
        sums = alpha * np.einsum("...mk,...nk->...mn", x.scaled(), w.scaled())

        of_terms = BF16 if self.out_dtype == E4M3 else self.out_dtype
        if "c" in self.terms:
            c, beta = reference.draw(random, sums.shape, of_terms), pick(random, (1, 1, 0, -3))
            arguments |= {"c": put(c if beta else poison(c.shape, of_terms)), "beta": beta}
            sums = sums + beta * reference.wide(c)
        if "bias" in self.terms:
            has_batches = any(self.batches) and chance(random, 0.5)
            shape = batch_bias_shape(random, sums.shape) if has_batches else (self.n,)
            bias = reference.draw(random, shape, of_terms)
            arguments["bias"] = put(bias)
            sums = sums + reference.wide(bias)

        expected, scales = {}, {}
        if "aux" in self.terms:
            arguments["aux"], expected["aux"] = put(poison(sums.shape, self.out_dtype)), sums
        result = reference.activate(sums, self.activation)
        if "amax" in self.terms and "NaN" not in self.terms:
            scales = {"d": gpu.put(np.float32(_SCALE_D)), "amax": gpu.poisoned((1,), F32)}
            expected["amax"] = np.abs(result).max().reshape(1)
            result = _SCALE_D * result
        if self.out_dtype == E4M3:
            result = np.clip(result, -448, 448)
        is_in_place = {"c", "c is out"} <= self.terms
        arguments["out"] = (
            arguments["c"] if is_in_place else put(poison(result.shape, self.out_dtype))
        )
        arguments["scales"] = scale_set(put, x, w, **scales)
        size = np.abs(sums[np.isfinite(sums)]).max(initial=1)
        if self.activation == "swiglu":
            size *= size
        if "aux" in self.terms:  # the activation may be of the sums as aux has them
            size *= 1 + 1.2 * reference.ROUNDING.get(self.out_dtype, 0) / reference.USUAL_SUM_ERROR
        return Call(arguments, expected | {"out": result}, size)


def _spoil(random, operand, *, with_infinity):
    """One scale becomes NaN, or one value of e5m2 infinite."""
    is_infinite = with_infinity and operand.format.element == "e5m2"
    spoilt = operand.values if is_infinite else operand.blocks
    spoilt.flat[random.integers(spoilt.size)] = np.inf if is_infinite else np.nan


def _one_by_one(gpu, plan, calls):
    for call in calls:
        plan(**call.arguments)


def _rebound(gpu, plan, calls):
    bound = plan.bind(**calls[0].arguments)
    for call in calls:
        bound.rebind(**call.arguments)
        bound()
        if call.arguments.get("c") is not call.arguments["out"]:
            for _ in range(2):  # the last is a replay
                gpu.write(call.arguments["out"], poison((), gpu.get(call.arguments["out"]).dtype))
                bound()


def _in_a_graph(gpu, plan, calls):
    with Graph(gpu) as graph:
        for call in calls:
            plan(**call.arguments, stream=graph.stream)
    graph.replay()
    graph.destroy()


def _in_threads(gpu, plan, calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: plan(**call.arguments), calls))


def check_plan(gpu, random):
    """Gives the plan's explanation."""
    problem = Planned.drawn(random)
    rows = [pick(random, _SIZES)] * 2 + [pick(random, _SIZES)]
    calls = [problem.call(gpu, random, m) for m in rows]
    options = {"activation": problem.activation, "tune": chance(random, 0.1), "dynamic": True}
    plan = ltbind.MatmulPlan(**calls[0].arguments, **options)
    pick(random, (_one_by_one, _rebound, _in_a_graph, _in_threads))(gpu, plan, calls)
    for call in calls:
        call.check(gpu)
    return plan.explain()


def check_layer(gpu, random):
    """A layer that quantises its weight and x. Multiples of 6 are exact in both formats."""
    own, n, k = (
        FORMATS[pick(random, ("nvfp4", "mxfp8"))],
        pick(random, _SIZES),
        pick(random, _LENGTHS),
    )
    dtype = pick(random, (BF16, F16, F32))
    activation = draw_activation(random, n) if chance(random, 0.4) else None

    def exact(*shape):
        powers = 2.0 ** random.integers(-4, -1, (*shape[:-1], -(-k // 32))).repeat(32, -1)
        return (random.choice([-6, 0, 6], shape) * powers[..., :k]).astype(dtype)

    w, bias = exact(n, k), reference.draw(random, (n,), dtype) if chance(random, 0.5) else None
    is_calibrated = own.stored == U8 and chance(random, 0.5)
    layer = ltbind.Linear(
        gpu.put(laid_out(random, w)),
        gpu.put(bias),
        activation=activation,
        weight_dtype=own.element,
        weight_mode=own.mode,
        input_scale=gpu.put(np.float32(0.5)) if is_calibrated else None,
        tune=chance(random, 0.1),
    )
    for _ in range(3):
        x = exact(*pick(random, ((), (pick(random, _SIZES),), (2, pick(random, _SIZES)))), k)
        expected = reference.product(x, w.T, bias=bias, activation=activation)
        residual = reference.draw(random, expected.shape, dtype) if chance(random, 0.4) else None
        rows = gpu.put(laid_out(random, x))
        result = gpu.get(layer(rows, residual=gpu.put(residual)))
        addends = [term for term in (bias, residual) if term is not None]
        size = reference.size_of_terms(
            reference.wide(x), reference.wide(w.T), addends, activation=activation
        )
        if residual is not None:
            expected = expected + reference.wide(residual)
        reference.assert_close(result, expected, size=size)
    return layer.explain(rows)
