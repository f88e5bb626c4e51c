"""The test suite's random problems, by seed. Each returns "right" or "refused", or it raises."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import ltbind
import problems
import reference
from ops import cases, test_conv2d
from targets import Target


def check(family: str, kind: str, seed: int) -> str:
    """On a real GPU, with arrays of this kind."""
    function = {"products": products, "conv2d": conv2d, "embedding": embedding}[family]
    return function(Target(kind, None), seed)


def products(gpu: Target, seed: int) -> str:
    outcome: str = problems.check(gpu, np.random.default_rng(seed))
    return outcome


def conv2d(gpu: Target, seed: int) -> str:
    arrays, options = test_conv2d.draw_case(seed)
    test_conv2d.check(gpu, ltbind.conv2d(*map(gpu.put, arrays), **options), *arrays, **options)
    return "right"


def embedding(gpu: Target, seed: int) -> str:
    random = np.random.default_rng(seed)
    rows, width = (problems.pick(random, problems.SIZES) for _ in range(2))
    table = reference.draw(random, (rows + 1, width), problems.pick(random, problems.DTYPES))
    bounds = problems.pick(random, ("raise", "zero"))
    margin, shape = 3 * (bounds == "zero"), random.integers(0, 12, random.integers(1, 4))
    indices = random.integers(
        -margin, rows + 1 + margin, shape, problems.pick(random, ("i4", "i8"))
    )
    given = (gpu.put(problems.laid_out(random, x)) for x in (indices, table))
    result = gpu.get(ltbind.embedding(*given, bounds=bounds))
    cases.assert_same_bits(result, cases.rows_or_zeros(indices, table))
    return "right"
