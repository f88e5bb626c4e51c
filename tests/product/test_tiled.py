"""The tiled kernel is right in both of its forms, for dense and for grouped products.

On a GPU each variant takes a second to compile. So a case runs on Hopper and on one other card, and
tests share their types where they can. The emulator takes every combination.
"""

from itertools import cycle, product

import numpy as np
import pytest

import ltbind
from ltbind._formats import activations, elements
from ltbind._formats.scalings import MODES as SCALINGS
from ltbind._kernels.epilogue import Epilogue
from ltbind._kernels.factor import Factor
from ltbind._kernels.tiled import choice
from ltbind._kernels.tiled.tiling import Operands
from ltbind._product import multiply
from ltbind._product.options import ProductOptions
from ltbind._product.product import Product
from ltbind._runtime.plan import planning
from ltbind._runtime.plan.dispatcher import dispatcher_for
from tests.support import reference, tiled_problems
from tests.support.grouped_problems import Grouped
from tests.support.problems import ACTIVATIONS
from tests.support.reference import MODES, NARROW, assert_close
from tests.support.targets import BF16, E4M3, E5M2, F16, F32, I8, Target
from tests.support.tiled_problems import (
    BATCHES,
    ROUTE,
    SCALE_DTYPES,
    TYPES,
    Dense,
    Operand,
    on_tiled_kernel,
    on_tiling,
)

HOPPER = None  # the card that the tests run on
OTHER_CARDS = ((8, 0), (8, 9), (12, 0))
CARDS = (HOPPER, *OTHER_CARDS)

VECTORS, BLOCKS = ("vector", "vector"), ("1x128", "128x128")
# They differ in how the kernel adds up its steps, and in who copies what.
KINDS = {
    "int8": {"types": (I8, I8), "modes": VECTORS},
    "weight-only": {"types": (BF16, E4M3), "modes": (None, "vector")},
    "blocks": {"types": (E4M3, E4M3), "modes": BLOCKS},
}
SMALL = (37, 200, 400)  # m, n and k, none of which fills its last tile


def on_both_forms(name, cases):
    """Gives a test each case with the `card` Hopper, and with one of the others in turn."""
    pairs = [
        pytest.param(case, card, id=f"{case}-{card or 'Hopper'}")
        for case, other in zip(cases, cycle(OTHER_CARDS))
        for card in (HOPPER, other)
    ]
    return pytest.mark.parametrize((name, "card"), pairs)


def modes_of_x(x_dtype):
    return (None, "tensor") if x_dtype.itemsize == 2 else (None, *MODES)


@pytest.mark.parametrize("card", CARDS, ids=str)
@pytest.mark.parametrize("types", TYPES, ids=str)
def test_every_pair_of_encodings_is_planned_right(emulated, random, types, card):
    scale_dtypes = cycle(product(SCALE_DTYPES, SCALE_DTYPES))
    row_counts = cycle((3, 40, 130))
    with on_tiled_kernel(card):
        for modes in product(modes_of_x(types[0]), (None, *MODES)):
            problem = Dense(next(row_counts), 136, 144, types, modes, next(scale_dtypes))
            problem.check(emulated, random)


@on_both_forms("types", TYPES)
def test_each_pair_of_elements_with_block_scales(gpu, random, types, card):
    x_mode = "1x128" if types[0] in NARROW else None
    with on_tiled_kernel(card):
        Dense(*SMALL, types, (x_mode, "128x128")).check(gpu, random)


@pytest.mark.parametrize("card", [HOPPER, (8, 9)], ids=str)
def test_each_pair_of_modes(gpu, random, card):
    with on_tiled_kernel(card):
        for modes in product((None, *MODES), repeat=2):
            Dense(150, 200, 400, modes=modes, is_exact=True).check(gpu, random)


@on_both_forms("dtype", SCALE_DTYPES[1:])
def test_scales_of_each_dtype(gpu, random, dtype, card):
    with on_tiled_kernel(card):
        Dense(*SMALL, (I8, I8), ("1x128", "1x128"), (dtype, dtype)).check(gpu, random)


@on_both_forms("mode", ["tensor"])
def test_a_16_bit_x_with_a_scale(gpu, random, mode, card):
    with on_tiled_kernel(card):
        Dense(*SMALL, (F16, I8), (mode, "vector")).check(gpu, random)


SHAPES = {
    "one of each": (1, 1, 1),
    "few rows": (17, 257, 100),
    "a row more than a tile": (65, 127, 1168),
    "whole tiles": (256, 512, 1024),
    "many rows": (531, 130, 144),
    "few tiles and a long k": (24, 136, 8208),
    "more rows and a long k": (100, 250, 6160),
    "few rows in more tiles than multiprocessors": (19, 36_001, 272),
    "many rows in more tiles than multiprocessors": (2200, 2100, 272),
}


@pytest.mark.parametrize("shape", SHAPES)
@on_both_forms("kind", KINDS)
def test_sums_are_exact_at_each_shape(gpu, random, kind, card, shape):
    with on_tiled_kernel(card):
        Dense(*SHAPES[shape], **KINDS[kind], is_exact=True).check(gpu, random)


def hopper_kinds(tiling):
    """Those for which the choice considers this tiling."""

    def is_considered(types, modes):
        x_mode, _ = modes
        has_blocks = modes == BLOCKS
        operands = Operands(types[0].itemsize, x_mode is not None, has_blocks)
        sizes = choice._Sizes(1, 1, 1 << 12, 1, 0, operands, adds_steps=has_blocks)
        takes_step = tiling.step == 128 or sizes.is_weight_only
        return takes_step and choice._suits(tiling, sizes, sm_count=132)

    return [kind for kind in KINDS if is_considered(**KINDS[kind])]


def with_kinds_in_turn(tilings, kinds_of, card):
    cases = []
    for i, tiling in enumerate(tilings):
        kinds = kinds_of(tiling)
        kind = kinds[i % len(kinds)]
        cases.append(pytest.param(tiling, kind, card, id=f"{tuple(tiling)}-{kind}-{card}"))
    return cases


@pytest.mark.parametrize(
    ("tiling", "kind", "card"),
    with_kinds_in_turn(choice.HOPPER_TILINGS, hopper_kinds, HOPPER)
    + with_kinds_in_turn(choice.PORTABLE_TILINGS, lambda _: [*KINDS], (8, 0)),
)
def test_each_listed_tiling(gpu, random, tiling, kind, card):
    """Its k has more steps than the ring has stages, and they are split unevenly."""
    m, n = 2 * tiling.rows + 5, 2 * tiling.places + 8
    with on_tiling(tiling, card):
        Dense(m, n, 1296, **KINDS[kind], is_exact=True).check(gpu, random)


@pytest.mark.parametrize(
    ("tiling", "kind", "card"),
    with_kinds_in_turn(choice.GROUPED_HOPPER_TILINGS, hopper_kinds, HOPPER),
)
def test_each_listed_tiling_of_groups(gpu, random, tiling, kind, card):
    sizes = (1, 2 * tiling.rows + 5, 0, tiling.rows, tiling.rows - 1)
    problem = Grouped(sizes, tiling.places + 8, 1296, **KINDS[kind], tail=3, out="dense")
    with on_tiling(tiling, card):
        assert ROUTE in problem.check(gpu, random)


@pytest.mark.parametrize("card", CARDS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_tiling_fits_each_card(emulated, random, kind, card):
    with on_tiled_kernel(card):
        for m in (1, 16, 17, 33, 65, 129, 257, 1030):
            Dense(m, 272, 1040, **KINDS[kind], is_exact=True).check(emulated, random)
            groups = Grouped((m, 0, 2 * m), 136, 144, **KINDS[kind])
            assert ROUTE in groups.check(emulated, random)


@pytest.mark.parametrize("batches", BATCHES, ids=str)
@pytest.mark.parametrize(("kind", "card"), [("int8", (8, 0)), ("int8", HOPPER), ("blocks", HOPPER)])
def test_batches(gpu, random, kind, card, batches):
    with on_tiled_kernel(card):
        for is_scattered in (False, True):
            problem = Dense(*SMALL, **KINDS[kind], batches=batches, is_scattered=is_scattered)
            problem.check(gpu, random)


@pytest.mark.parametrize("card", [HOPPER, (8, 0)], ids=str)
def test_int8_sums_reach_their_limit_and_do_not_overflow(gpu, random, card):
    def check(k):
        x = unscaled(np.full((17, k), -128, I8), "vector")
        result, _ = Dense(17, 17, k, (I8, I8)).run(gpu, random, x, x, {})
        assert (result == k * 128.0**2).all()

    with on_tiled_kernel(card):
        check((1 << 17) - 16)
        check((1 << 17) - 1)  # which is padded to the limit, with zeros


def test_longer_int8_sums_take_another_route(emulated):
    x, one = np.full((17, 1 << 17), -128, I8), np.ones(1, F32)
    scales = ltbind.ScaleSet(one, one)
    with on_tiled_kernel():
        plan = ltbind.MatmulPlan(x, x.T, scales=scales, out_dtype=F32)
        assert ROUTE not in plan.explain()
        assert (plan(x, x.T, scales=scales) == 2.0**31).all()


# Each activation and each type of result. Sums near 1 leave an int8 result few values, but enough.
EPILOGUES = list(zip((None, *ACTIVATIONS), (I8, E4M3, E5M2, F32, F16, BF16), strict=True))


@on_both_forms("epilogue", EPILOGUES)
def test_the_whole_epilogue(gpu, random, epilogue, card):
    activation, out_dtype = epilogue
    problem = Dense(*SMALL, out_dtype=out_dtype, activation=activation, terms=("c", "bias"))
    with on_tiled_kernel(card):
        problem.check(gpu, random)
        problem._replace(n=134, batches=((2,), (2,))).check(gpu, random)
        for _ in range(4):
            problem._replace(is_scattered=True).check(gpu, random)


@pytest.mark.parametrize("n", [2, 200, 288], ids=["one column", "ragged halves", "aligned halves"])
@pytest.mark.parametrize("card", [HOPPER, (8, 0)], ids=str)
def test_a_gate_finds_the_scales_of_its_up(gpu, random, card, n):
    problem = Dense(37, n, 400, (I8, I8), BLOCKS, activation="swiglu", terms=("bias", "residual"))
    with on_tiled_kernel(card):
        problem.check(gpu, random)


@on_both_forms("term", ["c", "residual"])
def test_the_result_may_overwrite_a_term(gpu, random, term, card):
    problem = Dense(*SMALL, out_dtype=BF16, activation="relu", terms=(term,), in_place=True)
    with on_tiled_kernel(card):
        problem.check(gpu, random)
        for _ in range(4):
            problem._replace(n=131, is_scattered=True).check(gpu, random)


def unscaled(values, mode):
    """With scales of 1, so that it shares its variant of the kernel with other tests."""
    return Operand(values, np.ones(len(values), F32) if mode else None, mode)


@pytest.mark.parametrize("card", [HOPPER, (8, 0)], ids=str)
@pytest.mark.parametrize("types", TYPES, ids=str)
def test_every_value_of_a_weight_is_read_exactly(gpu, random, types, card):
    """Each value stands at each place of a piece of 16."""
    x_dtype, w_dtype = types
    values = np.arange(256, dtype="u1").view(w_dtype).repeat(16)
    w = np.zeros((len(values), 144), w_dtype)
    w[np.arange(len(w)), np.arange(len(w)) % 144] = values
    x = unscaled(np.ones((37, 144), x_dtype), "vector" if x_dtype in NARROW else None)
    with on_tiled_kernel(card):
        result, _ = Dense(37, *w.shape, types).run(gpu, random, x, unscaled(w, "vector"), {})
    np.testing.assert_array_equal(result, np.tile(values.astype(F32), (37, 1)))


@pytest.mark.parametrize("card", [HOPPER, (8, 0)], ids=str)
@pytest.mark.parametrize("types", [types for types in TYPES if types != (I8, I8)], ids=str)
def test_what_is_not_finite_spoils_its_row_or_column_alone(gpu, random, types, card):
    """In e4m3 an infinity becomes a NaN."""
    x_dtype, w_dtype = types
    problem = Dense(*SMALL, types, ("vector" if x_dtype in NARROW else None, "vector"))
    x, w = problem.operands(random)
    with on_tiled_kernel(card):
        clean, _ = problem.run(gpu, random, x, w, {})
        is_spoilt = np.zeros(clean.shape, bool)
        x.values[0, 0], x.values[-1, -1], w.scale[77] = np.nan, np.inf, np.nan
        is_spoilt[[0, -1]] = is_spoilt[:, 77] = True
        if w_dtype != I8:
            w.values[9, 131], w.values[-1, -1] = np.nan, -np.inf
            is_spoilt[:, [9, -1]] = True
        result, _ = problem.run(gpu, random, x, w, {})
    np.testing.assert_array_equal(~np.isfinite(result), is_spoilt)
    np.testing.assert_array_equal(result[~is_spoilt], clean[~is_spoilt])


@on_both_forms("kind", KINDS)
def test_every_run_gives_the_same_bits(gpu, random, kind, card):
    with on_tiled_kernel(card):
        for shape in ("few tiles and a long k", "whole tiles"):
            problem = Dense(*SHAPES[shape], **KINDS[kind])
            x, w = problem.operands(random)
            results = {problem.run(gpu, random, x, w, {})[0].tobytes() for _ in range(3)}
            assert len(results) == 1
        arrays, options, *_ = Grouped(GROUPS["skewed"], 136, 272, **KINDS[kind]).make(gpu, random)
        results = {gpu.get(ltbind.grouped_matmul(*arrays, **options)).tobytes() for _ in range(3)}
        assert len(results) == 1


# The kernel looks at 32 groups at a time, and counts the rows after the last as one more.
GROUPS = {
    "one": (5,),
    "all empty": (0, 0, 0),
    "skewed": (0, 1, 0, 700, 2, 0, 17, 0),
    "large": (300, 128, 129, 256),
    "higher than a band": (2200, 3),
    "31": (3,) * 31,
    "32": (3,) * 32,
    "33": (3,) * 33,
    "empty windows": (*[0] * 70, 2, *[0] * 200, 40),
    "more tiles than multiprocessors": tuple(i % 7 for i in range(300)),
}


@pytest.mark.parametrize("groups", GROUPS)
@on_both_forms("kind", KINDS)
def test_groups(gpu, random, kind, card, groups):
    problem = Grouped(GROUPS[groups], 136, 144, **KINDS[kind], tail=37, out="sliced")
    with on_tiled_kernel(card):
        assert ROUTE in problem.check(gpu, random)
        if any(problem.sizes):
            other = problem._replace(n=35, k=100, tail=0, out="transposed", offsets="i8")
            assert ROUTE in other.check(gpu, random)


def ends_of(offsets, m):
    return np.maximum.accumulate(np.clip(offsets, 0, m))


def grouped_sums(x, w, offsets):
    """In float64, with zeros after the last group."""
    sums, top = np.zeros((len(x), w.shape[1])), 0
    for weight, end in zip(w, ends_of(offsets, len(x)), strict=True):
        sums[top:end] = x[top:end] @ weight.T
        top = end
    return sums


OFFSETS = {
    "decreasing": np.int32([-7, 12, 3, 50, 20]),
    "beyond 32 bits": np.int64([-(1 << 40) + 5, 12, (1 << 32) + 20, 30]),
    "decreasing across windows": np.int32([*[2] * 31, 40, *[9] * 40, 55]),
    "every other": np.int32([5, -1, 30, -1, 31, -1])[::2],
}


@pytest.mark.parametrize("offsets", OFFSETS)
@pytest.mark.parametrize("card", [HOPPER, (8, 0)], ids=str)
def test_offsets_on_the_device_are_clamped(gpu, torch, random, card, offsets):
    target, offsets = Target("torch", gpu.emulation), OFFSETS[offsets]
    x = Operand.drawn(random, (60, 144), I8, "vector")
    w = Operand.drawn(random, (len(offsets), 40, 144), I8, "vector")
    scales = ltbind.ScaleSet(*map(target.put, (x.scale, w.scale)), a_mode="vector", b_mode="vector")
    arrays = map(target.put, (x.values, w.values.mT, offsets))
    with on_tiled_kernel(card):
        result = ltbind.grouped_matmul(*arrays, scales=scales, out=target.poisoned((60, 40), BF16))
    assert_close(target.get(result), grouped_sums(x.scaled(), w.scaled(), offsets))


def plan_gathering(builder, modes):
    """`grouped_matmul` neither gathers rows nor has a gate, so this makes the product."""
    views = builder.views
    x_mode, w_mode = modes
    x = Factor.of("x", views["x"], views["x scale"], SCALINGS[x_mode])
    w = Factor.of("w", views["w"], views["w scale"], SCALINGS[w_mode])
    d = planning.output(builder, elements.F32, (1, views["rows"].size, w.shape[1] // 2))
    swiglu = next(row for row in activations.FORWARD if row.is_gated)
    epilogue = Epilogue(activation=swiglu)
    grouped = Product(x, w, d, epilogue, ProductOptions(), views["offsets"], views["rows"])
    multiply.add_grouped(builder, grouped)


@on_both_forms("kind", ["int8", "blocks"])
def test_gathered_rows_bring_their_scales(gpu, random, kind, card):
    (x_dtype, w_dtype), modes = KINDS[kind]["types"], KINDS[kind]["modes"]
    offsets = np.cumsum(GROUPS["skewed"], dtype=np.int32)
    rows = random.integers(0, 90, offsets[-1] + 3, np.int32)
    x = Operand.drawn(random, (1, 90, 272), x_dtype, modes[0])
    w = Operand.drawn(random, (len(offsets), 288, 272), w_dtype, modes[1])
    arrays = {
        "x": x.values,
        "w": w.values,
        "x scale": np.atleast_3d(x.scale),
        "w scale": np.atleast_3d(w.scale),
        "offsets": offsets,
        "rows": rows,
    }
    operation = planning.Operation(plan_gathering, modes, tuple(arrays))
    with on_tiled_kernel(card):
        (result,) = gpu.get(dispatcher_for(operation).call([*map(gpu.put, arrays.values())]))
    sums = grouped_sums(x.scaled()[0, rows], w.scaled(), offsets)
    size = reference.size_of_terms(x.scaled(), w.scaled().mT, activation="swiglu")
    assert_close(result, reference.activate(sums, "swiglu"), x_dtype, size=size)


@on_both_forms("seed", range(4))
def test_random_problems(gpu, seed, card):
    assert tiled_problems.check(gpu, np.random.default_rng([seed, *(card or ())]), card) == "right"
