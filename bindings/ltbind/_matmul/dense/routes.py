"""Chooses how a product with an 8-bit weight runs: by measured rules, or by a race."""

from collections.abc import Callable
from typing import NamedTuple

from ltbind import lt
from ltbind._arrays.dtypes import F64, FP8, I8, I32, NARROW
from ltbind._library.loading import dotted
from ltbind._matmul import inputs
from ltbind._matmul.dense import few_rows, rules
from ltbind._matmul.dense.lower import lower
from ltbind._matmul.dense.race import race
from ltbind._matmul.product import Product, flatten, shares_b
from ltbind._matmul.quantizer import Errands
from ltbind._matmul.rules import Platform, first, refuse
from ltbind._matmul.scale_modes import TENSORS, VECTOR
from ltbind._plan.builder import Builder
from ltbind._tuning import tuner

_SMALL_WEIGHT = 1 << 16  # elements; up to here, launches take all the time on any route
_MOST_RACED = 256  # rows; no few-row kernel wins beyond


class Route(NamedTuple):
    number: int  # in the tuning store, so it never changes
    title: str
    plan: Callable[[Builder, Product], None]


def _by_library(builder: Builder, p: Product) -> None:
    lower(builder, inputs.converted_for_library(builder, p))


def _by_plain_sums(builder: Builder, p: Product) -> None:
    reason = "cuBLASLt has faster kernels without vector scales", "Pass strict=True"
    lower(builder, inputs.converted_for_library(builder, p), reason)


def _by_few_rows(builder: Builder, p: Product) -> None:
    if not few_rows.quantises_itself(p):
        p = inputs.converted(builder, p, Errands(lets_next_start=True))
    few_rows.add_few_rows(builder, flatten(builder, p, fold=shares_b(p)))


LIBRARY = Route(0, "cuBLASLt", _by_library)
FEW_ROWS = Route(1, "ltbind's few-row kernel", _by_few_rows)
PLAIN_SUMS = Route(2, "cuBLASLt's plain sums, scaled by a kernel", _by_plain_sums)


class Choice(NamedTuple):
    """The route for the products that it `fits`, up to a row count."""

    fits: Callable[[Product, Platform], object]
    most_rows: int
    route: Route
    why: str


_READING = "the time is reading the weight"

# The first row that fits decides; otherwise it is the library. See docs/performance.md.
CHOICES = (
    Choice(
        lambda p, on: first(rules.WIDEN, p, on),
        128,
        FEW_ROWS,
        "cuBLASLt needs a wider copy of the weight",
    ),
    Choice(lambda p, _: True, 32, FEW_ROWS, _READING),
)


def add_product(builder: Builder, p: Product) -> None:
    if p.b.dtype not in NARROW:
        return lower(builder, p)
    on = Platform(builder.device.capability, lt.library.version)
    seen = _as_flat(p)
    refuse(rules.REFUSED, seen, on)
    routes = _possible(seen, on)
    route, why = _by_rule(seen, on, routes)
    if p.options.tune and len(routes) > 1 and (winner := _by_race(builder, p, route, routes)):
        route, why = winner, "it won a race"
    route.plan(builder, p)
    if route is FEW_ROWS and (reason := first(rules.WIDEN, seen, on)):
        why += f"; and {reason[0]}"
    builder.notes.append(f"Route: {route.title}, because {why}.")


def _as_flat(p: Product) -> Product:
    """Only its sizes hold: they are those after the batches have become rows, where they can."""
    if not shares_b(p):
        return p
    rows = p.batch * p.m
    a = p.a._replace(values=p.a.values._replace(shape=(rows, p.k), strides=(p.k, 1)))
    return p._replace(a=a, d=p.d._replace(shape=(rows, p.d.shape[-1]), strides=(p.n, 1)))


def _possible(p: Product, on: Platform) -> list[Route]:
    """`strict` promises the library's call alone, and `batch_invariant` one kind of kernel."""
    if p.options.strict or p.options.batch_invariant:
        return [LIBRARY]
    is_one_call = p.dtype in FP8 and p.modes == TENSORS and not p.a.becomes
    if (is_one_call or p.n * p.k <= _SMALL_WEIGHT) and not first(rules.WIDEN, p, on):
        return [LIBRARY]
    in_float32 = p.d.dtype is not I32 and F64 not in (x.dtype for x in (p.d, *p.terms.values()))
    takes_few_rows = (
        in_float32
        and on.capability >= (8, 0)
        and p.m <= _MOST_RACED
        and p.k > 0
        and (p.dtype is not I8 or p.has_blocks or p.k < rules.INT8_SUM_LIMIT)
        and all(mode.suits_kernels for mode in p.modes)
    )
    scales_itself = p.dtype in FP8 and VECTOR in p.modes and not p.has_blocks
    scales_itself = scales_itself and rules.has_fine_scales(p, on)
    return [LIBRARY, *[FEW_ROWS] * takes_few_rows, *[PLAIN_SUMS] * scales_itself]


def _by_rule(p: Product, on: Platform, routes: list[Route]) -> tuple[Route, str]:
    if routes == [LIBRARY]:
        return LIBRARY, "no other route takes this product"
    for choice in CHOICES:
        if choice.route in routes and p.m <= choice.most_rows and choice.fits(p, on):
            return choice.route, f"m={p.m} is at most {choice.most_rows}, where {choice.why}"
    return LIBRARY, f"it is the fastest for m={p.m}"


def _by_race(builder: Builder, p: Product, default: Route, routes: list[Route]) -> Route | None:
    by_number = {route.number: route for route in (default, *routes)}
    plans = {number: route.plan for number, route in by_number.items()}
    return tuner.remembered(
        builder,
        f"cublasLt {dotted(lt.library.version)}",
        _store_key(_as_flat(p)),
        lambda config: by_number.get(config.get("route", -1)),
        lambda: {"route": race(builder, p, plans)},
    )


def _store_key(p: Product) -> str:
    """Users' files hold these, so no letter may change."""
    m = tuner.bucket(p.m) if p.options.dynamic and p.m > 8 else p.m
    words = [f"route m={m} n={p.n} k={p.k} batch={p.batch}"]
    words += [f"{x}={f.values.dtype}/{f.dtype}/{f.mode.name}" for x, f in (("a", p.a), ("b", p.b))]
    words += [f"d={p.d.dtype}", *p.terms, p.epilogue.activation or ""]
    return " ".join(filter(None, [*words, "fast_accum" * p.options.fast_accum]))
