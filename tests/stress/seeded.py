"""The test suite's random problems, by seed. Each returns "right" or "refused", or it raises."""

import warnings
from unittest.mock import patch

import numpy as np

import ltbind
from ltbind._runtime.device import context
from tests.support import (
    grouped_problems,
    microscaled_problems,
    mixture_problems,
    operators,
    problems,
    reference,
    tiled_problems,
)
from tests.support import layers as layer_problems
from tests.support import training as training_problems
from tests.support.drawing import SIZES, laid_out, pick
from tests.support.targets import BF16, Target

FIRST_K, RANGE_OF_K = 10_000, 15_000


def check(family, kind, seed):
    """On a real GPU, with arrays of this kind."""
    return FAMILIES[family](Target(kind, emulation=None), seed)


def products(gpu, seed):
    has_sparse_fp8 = context.state.device().capability >= (8, 9)
    return problems.check(gpu, np.random.default_rng(seed), sparse_fp8=has_sparse_fp8)


def layers(gpu, seed):
    """Quantised layers on each route, as this GPU and as older ones. Every fifth is large."""
    random = np.random.default_rng([2, seed])
    capability = _older_gpu(random)
    if seed % 5:
        route = pick(random, list(layer_problems.ROUTES))
        return layer_problems.check(gpu, random, route, capability)
    most_rows = 2 ** int(random.integers(1, 10))
    shape = random.integers((1, 500, 500), (most_rows, 5000, 2500))
    return layer_problems.check(gpu, random, capability=capability, shape=shape.tolist())


def tiled(gpu, seed):
    """Dense and grouped products on the tiled kernel, as this GPU and as older ones."""
    if context.state.device().capability < (8, 0):
        return "refused"
    random = np.random.default_rng([5, seed])
    return tiled_problems.check(gpu, random, _older_gpu(random))


def microscaled(gpu, seed):
    """MXFP8, MXFP4 and NVFP4 on each portable route, as this GPU and as older ones."""
    if context.state.device().capability < (8, 0):
        return "refused"
    random = np.random.default_rng([6, seed])
    return microscaled_problems.check(gpu, random, _older_gpu(random))


def _older_gpu(random):
    """The capability to pose as, or None."""
    capability = pick(random, (None, None, None, (8, 0), (8, 9)))
    return capability if capability and capability < context.state.device().capability else None


def sums(gpu, seed):
    """Seeds in a row take every k in a row: for one fixed product, and for one that is drawn."""
    random, k = np.random.default_rng(seed), FIRST_K + seed % RANGE_OF_K
    problems.check_sum(gpu, random, k, (128, 128), BF16, k_major=True)
    return problems.check_sum(gpu, random, k)


def tuned(gpu, seed):
    """A short search first. It fails too if the tuner's reference and the default disagree."""
    with (
        patch("ltbind._product.options.BUDGET_S", 0.02),
        warnings.catch_warnings(action="error", category=RuntimeWarning),
    ):
        return problems.check(gpu, np.random.default_rng([1, seed]), tune=True)


def training(gpu, seed):
    """Two products with training epilogues. The second has an 8-bit result, scales.d or amax.

    Every fifth pair is large.
    """
    random, shape = np.random.default_rng([3, seed]), None
    if seed % 5 == 0:
        shape = (random.integers(1, (4000, 200, 200)) * (1, 8, 8)).tolist()
    training_problems.check(gpu, random, shape)
    return training_problems.check_converted(gpu, random, shape)


def grouped(gpu, seed):
    return grouped_problems.check(gpu, np.random.default_rng([4, seed]))


def mixtures(gpu, seed):
    return mixture_problems.check(gpu, np.random.default_rng([5, seed]))


def conv2d(gpu, seed):
    arrays, options = operators.draw_convolution(seed)
    result = ltbind.conv2d(*map(gpu.put, arrays), **options)
    operators.check_convolution(gpu, result, *arrays, **options)
    return "right"


def embedding(gpu, seed):
    """Where indices beyond the table give zeros, some lie beyond it."""
    random = np.random.default_rng(seed)
    rows, width = pick(random, SIZES) + 1, pick(random, SIZES)
    table = reference.draw(random, (rows, width), pick(random, problems.DTYPES))
    bounds = pick(random, ("raise", "zero"))
    margin = 3 if bounds == "zero" else 0
    shape = random.integers(0, 12, size=random.integers(1, 4))
    indices = random.integers(-margin, rows + margin, shape, pick(random, ("i4", "i8")))
    given = [gpu.put(laid_out(random, x)) for x in (indices, table)]
    result = gpu.get(ltbind.embedding(*given, bounds=bounds))
    operators.assert_same_bits(result, operators.rows_or_zeros(indices, table))
    return "right"


FAMILIES = {
    family.__name__: family
    for family in (
        products,
        layers,
        tiled,
        microscaled,
        sums,
        tuned,
        training,
        grouped,
        mixtures,
        conv2d,
        embedding,
    )
}
