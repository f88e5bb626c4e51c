"""MXFP8, MXFP4 and NVFP4 are right on every portable route.

On a GPU each variant takes a second to compile, so tests share their types where they can.
"""

from itertools import cycle, product

import numpy as np
import pytest

from ltbind._kernels.few_rows import launch as few_rows
from ltbind._kernels.few_rows.tiling import tiling_for
from ltbind._kernels.tiled import choice
from ltbind._kernels.tiled.tiling import Operands
from tests.support import microscaled_problems
from tests.support.microscaled_problems import (
    FORMATS,
    ROUTES,
    WIDE,
    Dense,
    Grouped,
    Operand,
    on_route,
)
from tests.support.problems import ACTIVATIONS
from tests.support.targets import BF16, F32, U8
from tests.support.tiled_problems import BATCHES, on_tiling

HOPPER, AMPERE = None, (8, 0)  # the card that the tests run on, and one that they pose as
KERNELS = [(route, card) for route in ("few-row", "tiled") for card in (HOPPER, AMPERE)]
WAYS = [*KERNELS, ("library", HOPPER)]
SMALL = (21, 200, 400)  # m, n and k, none of which fills its last tile

on_each_kernel = pytest.mark.parametrize(("route", "card"), KERNELS, ids=str)
on_each_way = pytest.mark.parametrize(("route", "card"), WAYS, ids=str)
for_each_format = pytest.mark.parametrize("w", FORMATS)


@pytest.mark.parametrize("card", [HOPPER, AMPERE, (8, 9), (12, 0)], ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_every_pair_of_formats_is_planned_right(emulated, random, route, card):
    wholes, row_counts = cycle(("one", "rows", None)), cycle((1, 3, 16, 40, 130))
    with on_route(route, card):
        for x, w in product((*WIDE, *FORMATS), FORMATS):
            problem = Dense(next(row_counts), 72, 176, x, w, next(wholes))
            problem.check(emulated, random, route)


@on_each_way
@for_each_format
@pytest.mark.parametrize("x", WIDE)
def test_each_format_of_a_weight(gpu, random, route, card, x, w):
    with on_route(route, card):
        Dense(*SMALL, x, w).check(gpu, random, route)


@on_each_way
@for_each_format
def test_x_in_the_same_format(gpu, random, route, card, w):
    with on_route(route, card):
        explanation = Dense(*SMALL, w, w).check(gpu, random, route)
    assert "dequantise a to bfloat16" in explanation


@pytest.mark.parametrize("w", ["nvfp4", "mxfp8"])
def test_a_card_without_bfloat16_instructions(emulated, random, w):
    with on_route("library", (7, 5)):
        Dense(*SMALL, "float16", w).check(emulated, random, "library")
        Dense(*SMALL, w, w).check(emulated, random, "library")


@on_each_way
@pytest.mark.parametrize("w", ["nvfp4", "mxfp4", "mxfp8"])
def test_sums_are_exact_at_each_k_and_each_alignment_of_the_scales(gpu, random, route, card, w):
    """The scales' rows then start at any byte, and have NaN before and after them."""
    with on_route(route, card):
        for k in (2, 16, 30, 32, 34, 96, 128, 130, 160, 272, 2880, 8224):
            Dense(SMALL[0], 40, k, w=w, is_exact=True).check(gpu, random, route)


@pytest.mark.parametrize("card", [HOPPER, AMPERE], ids=str)
@pytest.mark.parametrize("w", ["nvfp4", "mxfp8"])
def test_the_few_row_kernel_at_each_height_and_width(gpu, random, card, w):
    with on_route("few-row", card):
        for m, n in ((1, 9000), (2, 33), (7, 5000), (16, 9001), (70, 4300)):
            Dense(m, n, 1184, w=w, is_exact=True).check(gpu, random, "few-row")


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize(("n", "tiles"), [(6002, 3), (8002, 4), (11002, 3), (14002, 4)])
def test_few_row_jobs_with_more_columns_than_a_warp_has_lanes(
    gpu, random, monkeypatch, n, tiles, activation
):
    chosen = []

    def record(*arguments):
        chosen.append(tiling_for(*arguments))
        return chosen[-1]

    monkeypatch.setattr(few_rows, "tiling_for", record)
    problem = Dense(13, n, 416, whole="rows", activation=activation, terms=("bias", "residual"))
    with on_route("few-row", HOPPER):
        problem.check(gpu, random, "few-row")
    assert {tiling.tiles for tiling in chosen} == {tiles}


@pytest.mark.parametrize("w", ["nvfp4", "mxfp4"])
def test_a_tiled_block_keeps_the_scales_of_its_jobs_apart(gpu, random, w):
    """They travel four steps at a time, and the jobs here end after each of the four."""
    with on_tiling(choice.HopperTiling(64, consumers=2), HOPPER):
        for k in (96, 256, 352, 512, 544):
            Dense(200, 13000, k, w=w, is_exact=True).check(gpu, random, "tiled")


def tilings_with_formats(tilings, card):
    """Those that the choice considers for a weight-only product, each with a format in turn."""
    operands = Operands(x_bytes=2, has_x_scales=False, has_blocks=False)
    sizes = choice._Sizes(1, 1, 1 << 12, 1, 0, operands, adds_steps=False)
    considered = [x for x in tilings if card or choice._suits(x, sizes, sm_count=132)]
    return [
        pytest.param(tiling, w, card, id=f"{tuple(tiling)}-{w}-{card}")
        for tiling, w in zip(considered, cycle(("nvfp4", "mxfp4", "mxfp8")))
    ]


@pytest.mark.parametrize(
    ("tiling", "w", "card"),
    tilings_with_formats(choice.HOPPER_TILINGS, HOPPER)
    + tilings_with_formats((*choice.PORTABLE_TILINGS, choice._NARROWEST), AMPERE),
)
def test_each_listed_tiling(gpu, random, tiling, w, card):
    """Its k has more steps than the ring has stages, and they are split unevenly."""
    m, n = tiling.rows + 5, tiling.places + 8
    with on_tiling(tiling, card):
        Dense(m, n, 1312, w=w, is_exact=True).check(gpu, random, "tiled")


@pytest.mark.parametrize(
    ("tiling", "w", "card"), tilings_with_formats(choice.GROUPED_HOPPER_TILINGS, HOPPER)
)
def test_each_listed_tiling_of_groups(gpu, random, tiling, w, card):
    sizes = (1, tiling.rows + 5, 0, tiling.rows - 1)
    with on_tiling(tiling, card):
        Grouped(sizes, tiling.places + 8, 1312, w=w, tail=3).check(gpu, random, "tiled")


@pytest.mark.parametrize("card", [HOPPER, AMPERE, (8, 9), (12, 0)], ids=str)
@for_each_format
def test_each_tiling_fits_each_card(emulated, random, card, w):
    for route, m in product(("few-row", "tiled"), (1, 8, 16, 17, 33, 65, 129, 257, 1030)):
        with on_route(route, card):
            Dense(m, 272, 160, w=w, is_exact=True).check(emulated, random, route)
            Grouped((m, 0, 2 * m), 136, 64, w=w).check(emulated, random, route)


def one_value_to_a_row(name, codes, scales):
    """Each code with each scale, at each place of 32 in turn, and zeros under scales of 1."""
    own, k = FORMATS[name], 160
    codes, scales = (np.ravel(x).astype(U8) for x in np.meshgrid(codes, scales))
    rows = np.arange(len(codes))
    columns = rows * 7 % k
    values = np.zeros((len(rows), k), U8)
    values[rows, columns] = codes
    if own.stored == U8:
        values = values[:, 0::2] | values[:, 1::2] << 4
    blocks = np.ones((len(rows), k // own.width), own.scale_dtype)
    blocks.view(U8)[rows, columns // own.width] = scales
    return Operand(values.view(own.stored), own, blocks)


@on_each_way
@for_each_format
@pytest.mark.parametrize("x", WIDE)
def test_every_value_is_read_exactly_with_every_scale(gpu, random, route, card, x, w):
    """The sign of an e4m3 scale is not read. A product with e8m0 is rounded to the type of x."""
    if FORMATS[w].stored == U8:
        weight = one_value_to_a_row(w, range(16), range(256))
    else:
        weight = one_value_to_a_row(w, range(256), (9, 100, 117, 127, 128, 140, 230, 255))
    ones = Operand(np.ones((SMALL[0], 160), WIDE[x]))
    problem = Dense(SMALL[0], len(weight.values), 160, x, w, whole=None)
    with on_route(route, card), np.errstate(all="ignore"):
        result, _ = problem.run(gpu, random, ones, weight, {})
        expected = weight.scaled().sum(1).astype(F32).astype(WIDE[x]).astype(F32)
    is_subnormal = np.abs(expected) < np.finfo(F32).smallest_normal  # tensor cores may drop these
    np.testing.assert_array_equal(result[:, ~is_subnormal], [expected[~is_subnormal]] * SMALL[0])
    assert (np.abs(result[:, is_subnormal]) <= np.abs(expected[is_subnormal])).all()


@on_each_kernel
@pytest.mark.parametrize("x", WIDE)
@pytest.mark.parametrize("largest", [128, 129])
def test_mxfp4_is_exact_on_both_sides_of_the_limit_for_small_scales(
    gpu, random, route, card, x, largest
):
    """Up to 2, which has the bits 128, the kernels need one multiplication less."""
    weight = one_value_to_a_row("mxfp4", range(16), range(3, largest + 1))
    ones = Operand(np.ones((SMALL[0], 160), WIDE[x]))
    problem = Dense(SMALL[0], len(weight.values), 160, x, "mxfp4", whole=None)
    with on_route(route, card):
        result, _ = problem.run(gpu, random, ones, weight, {})
    expected = weight.scaled().sum(1).astype(F32).astype(WIDE[x]).astype(F32)
    np.testing.assert_array_equal(result, [expected] * SMALL[0])


@on_each_way
@for_each_format
def test_what_is_not_finite_spoils_its_row_or_column_alone(gpu, random, route, card, w):
    problem = Dense(*SMALL, w=w)
    x, weight = problem.operands(random)
    with on_route(route, card):
        clean, _ = problem.run(gpu, random, x, weight, {})
        x.values[0, 0], x.values[-1, -1] = np.nan, np.inf
        weight.blocks[77, 0] = weight.blocks[-1, -1] = np.nan
        result, _ = problem.run(gpu, random, x, weight, {})
    is_spoilt = np.zeros(clean.shape, bool)
    is_spoilt[[0, -1]] = is_spoilt[:, [77, -1]] = True
    np.testing.assert_array_equal(~np.isfinite(result), is_spoilt)
    np.testing.assert_array_equal(result[~is_spoilt], clean[~is_spoilt])


@on_each_way
def test_the_whole_epilogue(gpu, random, route, card):
    """With "rows", a gate and its `up` have second scales of their own."""
    terms = cycle((("bias", "c"), ("bias", "residual")))
    with on_route(route, card):
        for activation in ACTIVATIONS:
            options = {"out_dtype": BF16, "activation": activation, "terms": next(terms)}
            Dense(*SMALL, whole="rows", **options).check(gpu, random, route)


@on_each_way
@pytest.mark.parametrize("x", ["bfloat16", "nvfp4"])
def test_batches_and_any_layout(gpu, random, route, card, x):
    with on_route(route, card):
        for batches, whole in zip(BATCHES, cycle(("rows", "one"))):
            problem = Dense(SMALL[0], 40, 112, x, whole=whole, batches=batches)
            problem.check(gpu, random, route)
            problem._replace(is_scattered=True).check(gpu, random, route)


@on_each_way
@pytest.mark.parametrize("w", ["nvfp4", "mxfp4", "mxfp8"])
def test_groups(gpu, random, route, card, w):
    with on_route(route, card):
        for whole in ("one", "groups", "rows"):
            Grouped((0, 1, 0, 70, 2, 17), 72, 160, w=w, whole=whole, tail=5).check(
                gpu, random, route
            )
        Grouped((3, 9), 35, 50, w, w, is_scattered=True).check(gpu, random, route)


@pytest.mark.parametrize("card", [HOPPER, AMPERE], ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_random_problems(gpu, seed, card):
    random = np.random.default_rng([seed, *(card or ())])
    assert microscaled_problems.check(gpu, random, card) == "right"
