"""Races the routes of one product on made-up data, and keeps the winner in the tuning store."""

from collections.abc import Sequence
from functools import partial

from ltbind._formats.elements import I8
from ltbind._kernels.factor import Factor
from ltbind._product.flatten import flat_sizes
from ltbind._product.product import Product
from ltbind._product.route import Route
from ltbind._product.routes.cublaslt.problem import store_library
from ltbind._product.search.bench import ProductBench
from ltbind._product.search.buckets import bucket
from ltbind._runtime.arrays.views import View
from ltbind._runtime.device.scratch import Scratch
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.program import in_order
from ltbind._runtime.plan.scalars import Scalars
from ltbind._runtime.tuning import tuner
from ltbind._runtime.tuning.racing import time_in_turns

_MOST_EXACT_ROWS = 8  # in a layer's key; beyond, nearby row counts share a race


def winner(
    builder: Builder, product: Product, routes: Sequence[Route[Product]]
) -> Route[Product] | None:
    """The route that the store names, or else the fastest. The first is the default."""
    by_number = {route.number: route for route in routes}

    def race() -> dict[str, int]:
        number = _fastest(builder, product, routes).number
        assert number is not None
        return {"route": number}

    return tuner.remembered(
        builder,
        library=store_library(),
        problem=_store_key(flat_sizes(product)),
        rebuild=lambda config: by_number.get(config.get("route", -1)),
        search=race,
    )


def _store_key(product: Product) -> str:
    """Users' files hold these, so no letter may change."""
    m = product.m
    if product.options.dynamic and m > _MOST_EXACT_ROWS:
        m = bucket(m)
    words = [f"route m={m} n={product.n} k={product.k} batch={product.batch}"]
    for name, factor in (("a", product.a), ("b", product.b)):
        modes = "+".join(scaling.name for scaling in factor.multiplied_as.scalings) or "tensor"
        words.append(f"{name}={factor.encoding.element}/{factor.dtype}/{modes}")
    words += [f"d={product.d.dtype}", *product.epilogue.terms]
    if product.epilogue.activation:
        words.append(product.epilogue.activation.name)
    if product.options.fast_accum:
        words.append("fast_accum")
    return " ".join(words)


def _fastest(
    builder: Builder, product: Product, routes: Sequence[Route[Product]]
) -> Route[Product]:
    """Plan each route on arrays of the bench's, and time them.

    Routes differ in their rounding, so no results are compared here. Where a route calls the
    library, that call has a search of its own, which does check them.
    """
    bench = ProductBench(builder, _arrays_of(product))
    on_bench = _with_arrays(product, bench.views)
    trials = []
    for route in routes:
        trial = builder.for_trial(bench.views)
        route.plan(trial, on_bench)
        trial.conclude()
        trials.append(trial)
    scratch_size = max(trial.scratch_size for trial in trials)
    memory = Scratch(builder.kind, builder.device, max(scratch_size, 1))

    def launch(trial: Builder, addresses: list[int], stream: int, scalars: Scalars) -> None:
        in_order(trial.steps)([*addresses, memory.address], stream, scalars)

    bench.fill_random()
    graphs = [bench.graph(partial(launch, trial)) for trial in trials]
    return routes[time_in_turns(bench, graphs).winner]


def _arrays_of(product: Product) -> dict[str, View]:
    """By the names that the bench knows."""
    a, b = product.a, product.b
    weight = b.stored
    if b.padded:  # the padding is read too
        weight = weight.corner((*weight.shape[:-2], *b.padded))
    if b.packing > 1:  # the bench fills no plain bytes
        weight = weight._replace(dtype=I8)
    arrays = {"a": a.stored, "b": weight, "d": product.d, **product.epilogue.arrays}
    for name, factor in (("a", a), ("b", b)):
        arrays |= {f"scale_{name}{i}": scale for i, scale in enumerate(factor.scales)}
    return {name: _ascending(view) for name, view in arrays.items()}


def _with_arrays(product: Product, views: dict[str, View]) -> Product:
    def moved(name: str, factor: Factor) -> Factor:
        scales = tuple(views[f"scale_{name}{i}"] for i in range(len(factor.scales)))
        stored = views[name].corner(factor.stored.shape)._replace(dtype=factor.stored.dtype)
        return factor._replace(stored=stored, scales=scales)

    product = product._replace(a=moved("a", product.a), b=moved("b", product.b), d=views["d"])
    return product.with_epilogue(**{name: views[name] for name in product.epilogue.arrays})


def _ascending(view: View) -> View:
    return view._replace(strides=tuple(map(abs, view.strides)))
