"""The search for a problem's fastest algorithm, among the heuristic's and variations of them."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from ltbind import lt
from ltbind._binding.library.configurations import Config, split_into
from ltbind._product.options import ProductOptions
from ltbind._product.routes.cublaslt.algorithm import DenseAlgorithm
from ltbind._product.routes.cublaslt.algorithms import SoundAlgorithms
from ltbind._product.routes.cublaslt.descriptors import ProblemDescriptors
from ltbind._product.routes.cublaslt.device_scalars import DeviceAlphaLaunch
from ltbind._product.routes.cublaslt.launch import DenseLaunch
from ltbind._product.routes.cublaslt.microscaled_bench import MicroscaledBench
from ltbind._product.routes.cublaslt.problem import (
    DenseArrays,
    DenseProblem,
    store_key,
    store_library,
)
from ltbind._product.routes.cublaslt.source import AlgorithmSource, with_shorter_k
from ltbind._product.search.bench import ProductBench
from ltbind._product.search.buckets import bucket
from ltbind._runtime.device import scratch
from ltbind._runtime.plan.builder import NO_WORKSPACE, Builder, Step
from ltbind._runtime.tuning import tuner
from ltbind._runtime.tuning.racing import Race

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_LAST_CUSTOM_OPTION = 15  # that is tried
_PASSES = 2  # over the fields of a configuration


def tuned_algorithm(
    builder: Builder,
    descriptors: ProblemDescriptors,
    algorithms: SoundAlgorithms,
    arrays: DenseArrays,
    options: ProductOptions,
) -> DenseAlgorithm | None:
    """The stored winner, or else that of a search on arrays like these. None if there is none."""
    problem = descriptors.problem

    def rebuild(config: Config) -> DenseAlgorithm | None:
        if found := algorithms.from_config(config):
            return found if algorithms.is_sound(found) else None
        # A bucket's winner need not fit each of its row counts, and that is no cause to search.
        return algorithms.default if options.dynamic else None

    if options.dynamic:
        key = "about " + store_key(problem.with_rows(bucket(problem.m)))
    else:
        key = store_key(problem)
    return tuner.remembered(
        builder,
        library=store_library(),
        problem=key,
        rebuild=rebuild,
        search=partial(_search, builder, descriptors, algorithms, arrays, options.budget_s),
    )


def _search(
    builder: Builder,
    descriptors: ProblemDescriptors,
    algorithms: SoundAlgorithms,
    like: DenseArrays,
    budget_s: float,
) -> Config | None:
    """Race all offered algorithms, and then as many variations as the budget allows."""
    problem, deadline = descriptors.problem, time.monotonic() + budget_s
    usual_size = min(problem.workspace_limit, scratch.workspace_size(builder.device))
    workspace_size = max(usual_size, *(algorithm.workspace for algorithm in algorithms.offered))
    bench_type = MicroscaledBench if problem.modes[0].is_micro else ProductBench
    bench = bench_type(
        builder,
        like._asdict(),
        workspace_size=workspace_size,
        activation=problem.activation,
        has_float16_sums=problem.has_float16_sums,
    )
    arrays = DenseArrays._make(bench.views.get(name) for name in DenseArrays._fields)

    def step_of(algorithm: DenseAlgorithm) -> Step:
        if arrays.alpha:  # beta is 0 or 1, and so needs no cell
            return DeviceAlphaLaunch(
                descriptors, arrays, [algorithm], bench.workspace, NO_WORKSPACE
            ).step
        return DenseLaunch(descriptors, arrays, [algorithm], bench.workspace).step

    race = Race(bench, step_of, default=algorithms.default, same_bits=problem.batch_invariant)
    race.enter(_distinct(algorithms.offered))
    variations = _variations(problem, algorithms.source, race.leader)
    more = _new_and_sound(algorithms, variations, deadline)
    race.enter(algorithm for algorithm in more if algorithm.workspace <= workspace_size)
    winner = race.winner()
    tuner.report(problem, race.standings)
    return winner.config if winner else None


def _distinct(algorithms: Iterable[DenseAlgorithm]) -> list[DenseAlgorithm]:
    """The first with each configuration."""
    by_config: dict[tuple[int, ...], DenseAlgorithm] = {}
    for algorithm in algorithms:
        by_config.setdefault(tuple(algorithm.config.values()), algorithm)
    return list(by_config.values())


def _new_and_sound(
    algorithms: SoundAlgorithms, configs: Iterable[Config], deadline: float
) -> Iterator[DenseAlgorithm]:
    """Until the deadline, the algorithms with these configurations that are yet to be raced."""
    seen = {tuple(algorithm.config.values()) for algorithm in algorithms.offered}
    for config in configs:
        if time.monotonic() > deadline:
            return
        values = tuple(config.values())
        if values in seen:
            continue
        seen.add(values)
        algorithm = algorithms.source.built(config)
        if algorithm and algorithms.is_sound(algorithm):
            yield algorithm


def _variations(
    problem: DenseProblem, source: AlgorithmSource, leader: Callable[[], DenseAlgorithm]
) -> Iterator[Config]:
    """Configurations to try, the likeliest first. Not all of them exist.

    Those for like problems come first. Then one field at a time changes in the `leader`, which
    may be another algorithm after each that is raced.
    """
    row_counts = (2 * problem.m, max(problem.m // 2, 1), 4 * problem.m)
    for like in [problem.with_rows(m) for m in row_counts] + with_shorter_k(problem):
        for algorithm in source.offered_for(like):
            yield algorithm.config
    for _ in range(_PASSES):
        for splits in _SPLITS:
            yield leader().config | split_into(splits)
        for field, values in _values_by_field(leader()).items():
            config = leader().config
            for value in values:
                yield config | {field: int(value)}


def _values_by_field(algorithm: DenseAlgorithm) -> dict[str, Iterable[int]]:
    """What the algorithm's family admits in each field, in the order in which they are varied."""
    last_option = min(algorithm.capability("custom_option_max"), _LAST_CUSTOM_OPTION)
    return {
        "cluster_shape_id": list(lt.ClusterShape),
        "custom_option": range(last_option + 1),
        "cta_swizzling": range(algorithm.capability("cta_swizzling_support") + 1),
        "stages_id": algorithm.capability("stages_ids"),
        "tile_id": algorithm.capability("tile_ids"),
    }
