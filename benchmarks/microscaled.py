"""GPU time of layers and experts in MXFP8, MXFP4 and NVFP4, by the methods of the 8-bit ones."""

from collections.abc import Iterator

from benchmarks import experts, quantised
from benchmarks.peers import MIXTURES
from benchmarks.quantised import PEER, Recipe
from benchmarks.results import Comparison, Timing

_E2M1 = {"weight_dtype": "e2m1"}
_WEIGHT_ONLY = {"input_dtype": "bf16"}

# On Gaussian values, an operand adds 0.095 in NVFP4, 0.117 in MXFP4 and 0.027 in MXFP8.
NVFP4_WEIGHT = Recipe("Weight-only NVFP4", {**_E2M1, "weight_mode": "1x16", **_WEIGHT_ONLY}, 0.11)
MXFP4_WEIGHT = Recipe("Weight-only MXFP4", {**_E2M1, "weight_mode": "1x32", **_WEIGHT_ONLY}, 0.13)
MXFP8_WEIGHT = Recipe(
    "Weight-only MXFP8", {"weight_dtype": "e4m3", "weight_mode": "1x32", **_WEIGHT_ONLY}, 0.035
)
NVFP4 = Recipe("NVFP4", {**_E2M1, "weight_mode": "1x16"}, 0.15)
MXFP8 = Recipe("MXFP8", {"weight_dtype": "e4m3", "weight_mode": "1x32"}, 0.05)
RECIPES = (NVFP4_WEIGHT, MXFP4_WEIGHT, MXFP8_WEIGHT, NVFP4, MXFP8)
FORMATS = ("nvfp4-weight", "mxfp4-weight")
EXPERTS_TOLERANCE = 0.25  # a gate, its `up` and the second product each add 0.117

_WORK, _GRID = "microscaled layer", "`Linear` in MXFP8, MXFP4 and NVFP4, GPU time"
_EXPERTS_WORK, _EXPERTS_GRID = "4-bit experts", "A layer of 4-bit experts, GPU time"
# (must, aim) by the count of rows or tokens
_OF_4_BITS = {
    1: (1.9, 2.5),
    16: (1.6, 2.1),
    32: (1.4, 1.85),
    64: (1.2, 1.55),
    128: (1.0, 1.25),
    2048: (0.87, 1.0),
}
_OF_EXPERTS = {"Q": {1: (2.6, 3.5), 16: (2.6, 3.2), 128: (2.4, 3.1)}}
ROWS = [*_OF_4_BITS]


def _comparisons() -> Iterator[Comparison]:
    for recipe in RECIPES:
        targets = _OF_4_BITS if recipe in (NVFP4_WEIGHT, MXFP4_WEIGHT) else None
        yield from Comparison(recipe.name, _WORK, recipe.name, PEER).across(_GRID, ROWS, targets)
    for mixture in MIXTURES:
        for format in FORMATS:
            title, work = experts.title(mixture, format), f"{_EXPERTS_WORK} {mixture}"
            line = Comparison(title, work, format, experts.PEER)
            yield from line.across(_EXPERTS_GRID, experts.TOKENS, _OF_EXPERTS.get(mixture))


COMPARISONS = tuple(_comparisons())


def measure(budget_s: float) -> Iterator[Timing]:
    yield from quantised.layer_timings(_WORK, RECIPES, ROWS)
    yield from experts.layer_timings(_EXPERTS_WORK, FORMATS, EXPERTS_TOLERANCE)


def compile_for(*sizes: int) -> None:
    """For a weight's two sizes, or a mixture's four."""
    if len(sizes) == 2:
        quantised.compile_layers(RECIPES, ROWS, *sizes)
    else:
        experts.compile_layers(FORMATS, experts.Mixture(*sizes))
