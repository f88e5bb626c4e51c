"""GPU time of whole quantised layers beside bfloat16 ones, on the shapes of a Llama layer.

The time includes quantising `x`. Nothing is tuned, and nothing accumulates fast.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch.nn import functional as F

import ltbind
from benchmarks import timing
from benchmarks.products import COPIES, LAYER_ROWS, LLAMA_WEIGHTS, MIDDLE_ROWS, TOLERANCE
from benchmarks.results import Comparison, Timing
from scripts.tensors import BF16, draw, product

PEER = "bf16 F.linear"


class Recipe(NamedTuple):
    """The options of a `Linear`.

    `tolerance` is from the unquantised product. An operand adds 0.027 in FP8, and 0.009 in int8.
    """

    name: str
    options: dict[str, Any]
    tolerance: float


_VECTORS = {"weight_mode": "vector", "input_mode": "vector"}
_BLOCKS = {"weight_mode": "128x128", "input_mode": "1x128"}
_WEIGHT_ONLY = {"weight_mode": "vector", "input_dtype": "bf16"}

FP8_VECTOR = Recipe("FP8, vector scales", {"input_dtype": "e4m3", **_VECTORS}, 0.05)
FP8_BLOCK = Recipe("FP8, block scales", {"input_dtype": "e4m3", **_BLOCKS}, 0.05)
INT8_VECTOR = Recipe("int8, vector scales", {"input_dtype": "int8", **_VECTORS}, 0.02)
FP8_WEIGHT = Recipe("Weight-only FP8", {"weight_dtype": "e4m3", **_WEIGHT_ONLY}, 0.035)
INT8_WEIGHT = Recipe("Weight-only int8", {"weight_dtype": "int8", **_WEIGHT_ONLY}, 0.015)

_WORK, _GRID = "quantised layer", "Quantised `Linear`, GPU time"
ROWS = sorted({*LAYER_ROWS, *MIDDLE_ROWS})
_WEIGHT_ONLY_TARGETS = {
    1: (1.5, 1.9),
    16: (1.2, 1.7),
    32: (1.35, 1.6),
    64: (1.2, 1.45),
    128: (1.0, 1.2),
    512: (0.85, 0.95),
    2048: (0.88, 1.0),
}
_INT8_TARGETS = {
    1: (1.5, 1.9),
    16: (1.3, 1.75),
    32: (1.35, 1.55),
    64: (1.3, 1.5),
    128: (1.25, 1.45),
    512: (1.15, 1.5),
    2048: (1.3, 1.75),
}
_TARGETS: list[tuple[Recipe, dict[int, tuple[float, float]]]] = [
    # (must, aim) by row count
    (FP8_VECTOR, {1: (1.6, 1.9), 16: (1.35, 1.75), 128: (1.2, 1.6), 2048: (1.5, 1.75)}),
    (FP8_BLOCK, {1: (1.5, 1.85), 16: (1.3, 1.7), 128: (1.2, 1.55), 2048: (1.35, 1.6)}),
    (INT8_VECTOR, _INT8_TARGETS),
    (FP8_WEIGHT, _WEIGHT_ONLY_TARGETS),
    (INT8_WEIGHT, _WEIGHT_ONLY_TARGETS),
]

COMPARISONS = tuple(
    cell
    for recipe, targets in _TARGETS
    for cell in Comparison(recipe.name, _WORK, recipe.name, PEER).across(_GRID, ROWS, targets)
)


def measure(budget_s: float) -> Iterator[Timing]:
    return layer_timings(_WORK, [recipe for recipe, _ in _TARGETS], ROWS)


def compile_for(n: int, k: int) -> None:
    compile_layers([recipe for recipe, _ in _TARGETS], ROWS, n, k)


def compile_layers(recipes: Sequence[Recipe], rows: Sequence[int], n: int, k: int) -> None:
    w = draw(BF16, n, k)
    for recipe in recipes:
        layer = ltbind.Linear(w, **recipe.options)
        for m in rows:
            layer(draw(BF16, m, k))


def layer_timings(work: str, recipes: Sequence[Recipe], rows: Sequence[int]) -> Iterator[Timing]:
    """A layer that fails or is wrong is left out, and raises once the others are timed."""
    failures: list[str] = []
    for n, k in LLAMA_WEIGHTS:
        weights = [draw(BF16, n, k) for _ in range(COPIES)]
        layers: dict[str, Sequence[Callable[[Any], Any]]] = {}
        for recipe in recipes:
            with noted(failures, f"{recipe.name} for a weight of {n, k}"):
                layers[recipe.name] = [ltbind.Linear(w, **recipe.options) for w in weights]
        for m in rows:
            x = draw(BF16, m, k)
            expected = product(x, weights[0].T)
            contenders = {PEER: rotating([partial(F.linear, weight=w) for w in weights], x)}
            timing.check(contenders, 0, expected, TOLERANCE)
            for recipe in recipes:
                if recipe.name in layers:
                    with noted(failures, f"{recipe.name} at {m, n, k}"):
                        ours = {recipe.name: rotating(layers[recipe.name], x)}
                        timing.check(ours, 0, expected, recipe.tolerance)
                        contenders |= ours
            yield Timing(work, (m, n, k), timing.gpu_times(contenders, range(COPIES)))
    if failures:
        raise RuntimeError(f"{len(failures)} failed, and first {failures[0]}")


def rotating(layers: Sequence[Callable[[Any], Any]], x: Any) -> Callable[[int], Any]:
    """A contender whose argument says which copy of the layer takes `x`."""
    return lambda copy: layers[copy](x)


@contextmanager
def noted(failures: list[str], what: str) -> Iterator[None]:
    """Print an error and go on. Only the first gets its traceback."""
    try:
        yield
    except Exception as error:
        error.add_note(f"In {what}.")
        traceback.print_exception(error, limit=0 if failures else None)
        failures.append(f"{what}: {error}")
