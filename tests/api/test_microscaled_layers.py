"""`Linear`, `linear` and `mixture` in MXFP8, MXFP4 and NVFP4, and what the formats refuse."""

from collections import namedtuple
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest

import ltbind
from ltbind._product import parts
from tests.support import reference
from tests.support.microscaled_problems import (
    FORMATS,
    ROUTES,
    Dense,
    Grouped,
    Operand,
    on_route,
    scale_set,
)
from tests.support.microscaled_reference import packed
from tests.support.mixture_problems import by_pair, draw_experts
from tests.support.reference import assert_close, draw, wide
from tests.support.targets import BF16, E4M3, F32, I8, I32, U8, Target

for_each_format = pytest.mark.parametrize("name", FORMATS)


def quantised(gpu, x, name, **options):
    """What `quantize` makes of x, in float64."""
    own = FORMATS[name]
    values, scale = ltbind.quantize(gpu.put(x), own.element, mode=own.mode, **options)
    blocks, whole = scale if own.mode == "1x16" else (scale, None)
    blocks = gpu.get(blocks).view(own.scale_dtype)
    return Operand(gpu.get(values), own, blocks, None if whole is None else gpu.get(whole)).scaled()


def layer_of(gpu, w, **options):
    scale = w.scale(gpu.put)
    return ltbind.Linear(gpu.put(w.values), weight_scale=scale, weight_mode=w.mode, **options)


@for_each_format
@pytest.mark.parametrize("rows", [(), (3,), (2, 50)], ids=str)
def test_a_layer_quantises_its_weight_once_and_x_alike_at_each_call(gpu, random, name, rows):
    own, w, x = FORMATS[name], draw(random, (37, 200), BF16), draw(random, (*rows, 200), BF16)
    options = {"weight_dtype": own.element, "weight_mode": own.mode, "out_dtype": F32}
    seen_w = quantised(gpu, w, name)
    assert_close(
        gpu.get(ltbind.Linear(gpu.put(w), **options)(gpu.put(x))),
        quantised(gpu, x, name) @ seen_w.T,
    )
    weight_only = ltbind.Linear(gpu.put(w), **options, input_dtype="bfloat16")
    assert_close(gpu.get(weight_only(gpu.put(x))), wide(x) @ seen_w.T)


def test_a_layer_takes_each_kind_of_array(each_kind, random):
    w, x = draw(random, (37, 200), np.float16), draw(random, (5, 200), np.float16)
    layer = ltbind.Linear(each_kind.put(w), weight_dtype="e2m1", input_dtype="float16")
    expected = wide(x) @ quantised(each_kind, w, "nvfp4").T
    assert_close(each_kind.get(layer(each_kind.put(x))), expected)

    blocks, whole = layer.weight_scale
    assert (tuple(blocks.shape), tuple(whole.shape)) == ((37, 13), ())
    layer.weight_scale = blocks, whole * 2
    assert_close(each_kind.get(layer(each_kind.put(x))), 2 * expected)


def test_a_pair_may_be_a_list_or_a_named_tuple(gpu, random):
    w, x = Operand.drawn(random, (40, 96), "nvfp4"), draw(random, (5, 96), BF16)
    blocks, whole = w.scale(gpu.put)
    for pair in ([blocks, whole], namedtuple("Pair", "blocks whole")(blocks, whole)):
        options = {"weight_scale": pair, "weight_mode": "1x16", "input_dtype": "bf16"}
        result = ltbind.linear(gpu.put(x), gpu.put(w.values), **options)
        assert_close(gpu.get(result), wide(x) @ w.scaled().T)


def test_a_calibrated_scale_is_the_float32_of_nvfp4(gpu, random):
    w, x = Operand.drawn(random, (40, 96), "nvfp4"), draw(random, (2, 9, 96), BF16)
    scale = gpu.put(np.float32(1 / 2000))  # beyond which some values saturate
    result = layer_of(gpu, w, input_scale=scale, out_dtype=F32)(gpu.put(x))
    assert_close(gpu.get(result), quantised(gpu, x, "nvfp4", scale=scale) @ w.scaled().T)


@pytest.mark.parametrize(
    ("name", "input_dtype", "input_mode"),
    [("nvfp4", "e4m3", "vector"), ("mxfp8", "e4m3", "1x128"), ("mxfp4", "e5m2", "tensor")],
)
def test_x_may_have_another_encoding_than_the_weight(gpu, random, name, input_dtype, input_mode):
    w, x = Operand.drawn(random, (40, 272), name), draw(random, (9, 272), BF16)
    layer = layer_of(gpu, w, input_dtype=input_dtype, input_mode=input_mode, out_dtype=F32)
    values, scale = map(gpu.get, ltbind.quantize(gpu.put(x), input_dtype, mode=input_mode))
    seen = reference.dequantized(values, scale, input_mode)
    assert_close(gpu.get(layer(gpu.put(x))), seen @ w.scaled().T)


@pytest.mark.parametrize("mode", ["tensor", "vector", "128x128"])
def test_a_microscaled_x_with_an_8_bit_weight(gpu, random, mode):
    w, scale = reference.quantized(draw(random, (40, 272), F32), E4M3, mode)
    x = draw(random, (9, 272), BF16)
    options = {"weight_scale": gpu.put(scale), "weight_mode": mode, "out_dtype": F32}
    result = ltbind.Linear(gpu.put(w), **options, input_dtype="e2m1")(gpu.put(x))
    expected = quantised(gpu, x, "nvfp4") @ reference.dequantized(w, scale, mode).T
    assert_close(gpu.get(result), expected)


@for_each_format
def test_a_row_that_is_not_finite_spoils_no_other(gpu, random, name):
    layer = layer_of(gpu, Operand.drawn(random, (40, 96), name))
    x = draw(random, (5, 96), BF16)
    x[1:3] = 0
    clean = gpu.get(layer(gpu.put(x)))
    x[1, 3], x[2, 95] = np.inf, np.nan
    result = gpu.get(layer(gpu.put(x)))
    assert not np.isfinite(result[1:3]).any()
    np.testing.assert_array_equal(result[[0, 3, 4]], clean[[0, 3, 4]])


@for_each_format
@pytest.mark.parametrize("rows", [1, 16, 100])
def test_an_aligned_weight_only_layer_is_one_kernel_with_no_scratch(emulated, random, name, rows):
    """With k=2880, as in gpt-oss, the rows of the scales are not aligned."""
    w, x = Operand.drawn(random, (64, 2880), name), draw(random, (rows, 2880), BF16)
    plan = ltbind.MatmulPlan(x, w.values.T, scales=scale_set(emulated.put, Operand(x), w))
    assert "ltbind's" in plan.explain() and plan.workspace_size == 0


@for_each_format
def test_linear_reads_the_bytes_where_they_lie(gpu, random, name):
    w, x = Operand.drawn(random, (40, 96), name), draw(random, (5, 96), BF16)
    options = {"weight_scale": w.scale(gpu.put), "weight_mode": w.mode, "input_dtype": "bf16"}
    weight = gpu.put(w.values.view(I8))
    result = ltbind.linear(gpu.put(x), weight, weight_dtype=w.format.element, **options)
    assert_close(gpu.get(result), wide(x) @ w.scaled().T)


def test_torch_names_the_bytes_by_dtypes_of_its_own(gpu, torch, random):
    target = Target("torch", gpu.emulation)
    w, x = Operand.drawn(random, (37, 48), "nvfp4"), draw(random, (5, 48), BF16)
    values = target.put(w.values).view(torch.float4_e2m1fn_x2)
    blocks, whole = target.put(w.blocks), target.put(w.whole)
    options = {"weight_scale": (blocks, whole), "weight_mode": "1x16", "input_dtype": "bf16"}
    scales = ltbind.ScaleSet(b=(blocks.T, whole), b_mode="1x16")
    for result in (
        ltbind.Linear(values, **options)(target.put(x)),
        ltbind.linear(target.put(x), values, **options),
        ltbind.matmul(target.put(x), values.T, scales=scales),
    ):
        assert_close(target.get(result), wide(x) @ w.scaled().T)
    with pytest.raises(TypeError, match="needs the mode '1x16'"):
        ltbind.matmul(values, values.T)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("shape", [(0, 8, 32), (3, 0, 32), (3, 8, 0)], ids=str)
def test_empty_products(gpu, random, name, shape):
    for x in ("bfloat16", name):
        Dense(*shape, x, name, terms=("bias",)).check(gpu, random)


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_a_weight_is_widened_a_part_at_a_time(gpu, random, activation):
    with on_route("library"), patch.object(parts, "MOST_BYTES", 1 << 14):
        for x in ("bfloat16", "nvfp4"):
            problem = Dense(9, 200, 176, x, whole="rows", activation=activation, terms=("bias",))
            assert "parts" in problem.check(gpu, random, "library")
        Grouped((4, 0, 9), 72, 176).check(gpu, random, "library")


def test_routes_race(gpu, random):
    w, x = Operand.drawn(random, (64, 256), "nvfp4"), draw(random, (20, 256), BF16)
    layer = layer_of(gpu, w, input_dtype="bf16", out_dtype=F32, tune=True)
    assert_close(gpu.get(layer(gpu.put(x))), wide(x) @ w.scaled().T)
    assert "won a race" in layer.explain(gpu.put(x))


def test_a_training_epilogue(gpu, random):
    x, w = (Operand.drawn(random, (rows, 96), "nvfp4") for rows in (16, 48))
    aux = gpu.poisoned((16, 48), BF16)
    arrays = gpu.put(x.values), gpu.put(w.values).swapaxes(0, 1)
    ltbind.matmul(*arrays, scales=scale_set(gpu.put, x, w), activation="gelu", aux=aux)
    assert_close(gpu.get(aux), x.scaled() @ w.scaled().T)


@for_each_format
def test_the_gradient_of_a_bias(gpu, random, name):
    x, w = (Operand.drawn(random, (rows, 96), name) for rows in (16, 48))
    bias_grad = gpu.poisoned((48,), F32)
    arrays = gpu.put(x.values), gpu.put(w.values).swapaxes(0, 1)
    ltbind.matmul(*arrays, scales=scale_set(gpu.put, x, w), out_dtype=F32, bias_grad=bias_grad)
    assert_close(gpu.get(bias_grad), (x.scaled() @ w.scaled().T).sum(0))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("n", [4, 24])
def test_each_matrix_of_a_stack_may_have_its_own_float32(gpu, random, route, n):
    """Also where there are as many matrices as rows."""
    w, x = Operand.drawn(random, (4, n, 96), "nvfp4"), draw(random, (4, 5, 96), BF16)
    given = w._replace(whole=np.float32([1, 2, 4, 8]))
    expected = w._replace(whole=given.whole[:, None]).scaled()
    values = gpu.put(w.values)
    restored = ltbind.dequantize(values, given.scale(gpu.put), mode="1x16", dtype=F32)
    np.testing.assert_array_equal(gpu.get(restored), expected)
    scales = scale_set(gpu.put, Operand(x), given)
    with on_route(route):
        result = ltbind.matmul(gpu.put(x), values.swapaxes(1, 2), scales=scales, out_dtype=F32)
    assert_close(gpu.get(result), wide(x) @ expected.mT)


def in_format(values, name, magnitude, whole):
    """Values that every format holds, and scales that make them so many times larger."""
    own = FORMATS[name]
    stored = packed(values) if own.stored == U8 else values.astype(own.stored)
    counts = (*values.shape[:-1], -(-values.shape[-1] // own.width))
    blocks = np.full(counts, magnitude, F32).astype(own.scale_dtype)
    return Operand(stored, own, blocks, whole if own.mode == "1x16" else None)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("input_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8"])
def test_a_mixture(gpu, random, name, input_dtype, route):
    """All rows are zeros and one power of two, which quantising keeps. The gates saturate."""
    count, k, inner, n = 5, 160, 80, 72
    x = random.integers(-1, 2, (9, k)).astype(F32)
    one_in_each_row = random.integers(0, k, (count, 2 * inner, 1)) == np.arange(k)
    of_halves = np.tile(np.float32([4, 0.5]).repeat(inner), (count, 1))
    up = in_format(one_in_each_row.astype(F32), name, 16, of_halves)
    signs = random.integers(-1, 2, (count, n, inner)).astype(F32)
    down = in_format(signs, name, 1 / 64, 2 ** np.arange(count, dtype=F32))
    experts = draw_experts(random, (9, 2), count, "elsewhere")
    shares = random.uniform(-1, 1, experts.shape).astype(F32)

    weights = gpu.put(up.values), gpu.put(down.values)
    scales = {"up_scale": up.scale(gpu.put), "down_scale": down.scale(gpu.put)}
    with on_route(route):
        layer = ltbind.Mixture(*weights, **scales, weight_mode=up.mode, input_dtype=input_dtype)
        result = layer(*map(gpu.put, (x, experts, shares)))
    if down.whole is not None:
        down = down._replace(whole=down.whole[:, None])
    pairs = by_pair(wide(x), experts, up.scaled(), down.scaled(), "swiglu")
    assert_close(gpu.get(result), (pairs * shares[..., None]).sum(1))


@pytest.mark.parametrize(
    "options",
    [
        {"weight_dtype": "e4m3", "weight_mode": "1x32"},
        {"weight_dtype": "e2m1", "weight_mode": "1x32", "input_dtype": "bf16"},
        {"weight_dtype": "e2m1", "input_dtype": "bf16"},
        {"weight_dtype": "e2m1", "input_scale": np.float32([0.002])},
    ],
    ids=["mxfp8", "mxfp4-weight", "nvfp4-weight", "nvfp4"],
)
def test_batch_invariant_rows_keep_their_bits(gpu, random, options):
    w, x = draw(random, (136, 1024), BF16), draw(random, (70, 1024), BF16)
    if "input_scale" in options:
        options = options | {"input_scale": gpu.put(options["input_scale"])}
    layer = ltbind.Linear(gpu.put(w), batch_invariant=True, **options)
    whole = gpu.get(layer(gpu.put(x)))
    for m in (1, 17):
        np.testing.assert_array_equal(gpu.get(layer(gpu.put(x[:m]))), whole[:m])
        assert "splitk_num=1 " in layer.explain(gpu.put(x[:m]))


VALUES, X = np.zeros((8, 16), U8), np.zeros((3, 32), BF16)
BLOCKS, WHOLE = np.zeros((8, 2), U8), np.ones(1, F32)


def nvfp4_layer(values=VALUES, **changes):
    options = {"weight_scale": (BLOCKS, WHOLE), "weight_mode": "1x16"}
    return ltbind.Linear(values, **options | changes)


def product_with(b, scale, mode, a=X, **options):
    return ltbind.matmul(a, b.T, scales=ltbind.ScaleSet(b=scale, b_mode=mode), **options)


def grouped_with(x, mode):
    scales = ltbind.ScaleSet(b=BLOCKS.T[None], b_mode=mode)
    return ltbind.grouped_matmul(x, VALUES.T[None], np.int32([3]), scales=scales)


def compressed():
    return ltbind.sparse.compress(np.zeros((32, 32), E4M3))


REFUSALS = {
    "uint8 holds e2m1": lambda: nvfp4_layer(weight_mode=None, weight_scale=None),
    "needs a weight_scale": lambda: nvfp4_layer(weight_scale=None),
    "b is in mode '1x16', but has no scale": lambda: product_with(VALUES, None, "1x16"),
    "They come first in a pair": lambda: nvfp4_layer(weight_scale=(WHOLE, BLOCKS)),
    "a tuple of 3": lambda: nvfp4_layer(weight_scale=(BLOCKS, WHOLE, WHOLE)),
    "which only mode '1x16' has": lambda: nvfp4_layer(
        weight_scale=(BLOCKS[:, :1], WHOLE), weight_mode="1x32"
    ),
    r"needs shape \(8, 2\) .* with 32 values along k": lambda: nvfp4_layer(
        weight_scale=(BLOCKS[:, :1], WHOLE)
    ),
    "second scale of weight has shape": lambda: nvfp4_layer(weight_scale=(BLOCKS, np.ones(3, F32))),
    r"the shape \(3,\) for one to each matrix": lambda: ltbind.dequantize(
        np.stack([VALUES] * 3), (np.stack([BLOCKS] * 3), np.ones(8, F32)), mode="1x16"
    ),
    "second scale of weight has dtype": lambda: nvfp4_layer(weight_scale=(BLOCKS, BLOCKS[:, 0])),
    "but mode '1x16' takes float4_e2m1fn": lambda: nvfp4_layer(VALUES.view(E4M3)),
    "weight_dtype is int8, but mode '1x32'": lambda: ltbind.Linear(
        X, weight_dtype="int8", weight_mode="1x32"
    ),
    "weight_dtype is e2m1, which needs the mode": lambda: ltbind.Linear(
        X, weight_dtype="e2m1", weight_mode="vector"
    ),
    "input_dtype is e2m1, which needs the mode": lambda: nvfp4_layer(input_mode="vector"),
    "these do not mix": lambda: nvfp4_layer(input_dtype="int8")(X),
    r"the weight needs \[\.\.\., 32\]": lambda: nvfp4_layer()(X[:, :16]),
    "input_scale is a pair": lambda: nvfp4_layer()(X, input_scale=(BLOCKS[:3], WHOLE)),
    "Give an input_scale": lambda: nvfp4_layer(batch_invariant=True)(X),
    "Pack its bits": lambda: nvfp4_layer(np.zeros((8, 32), ml_dtypes.float4_e2m1fn)),
    "which only operands are quantised to": lambda: nvfp4_layer(out_dtype="e2m1"),
    "a has dtype float32 but b has float4": lambda: product_with(
        VALUES, BLOCKS.T, "1x16", a=X.astype(F32)
    ),
    "a is uint8, which mode 'tensor' does not take": lambda: ltbind.matmul(VALUES, VALUES.T),
    "b is uint8, which mode 'tensor'": lambda: product_with(VALUES, (BLOCKS.T, WHOLE), "tensor"),
    "w is uint8, which mode 'tensor'": lambda: grouped_with(X, "tensor"),
    "up is uint8, which mode 'tensor'": lambda: ltbind.mixture(
        X, np.zeros((3, 1), I32), np.ones((3, 1), F32), VALUES[None], np.zeros((1, 32, 2), U8)
    ),
    "A byte of e2m1 holds two values of k": lambda: grouped_with(X[:, :16], "1x16"),
    "a may be float16 or bfloat16 where b is microscaled": lambda: ltbind.matmul(
        VALUES, X.T, scales=ltbind.ScaleSet(BLOCKS, a_mode="1x16")
    ),
    "which is the dtype 'e2m1' in the mode '1x16'": lambda: ltbind.Linear(X, weight_dtype="NVFP4"),
    "give weight_dtype": lambda: ltbind.Linear(X, weight_mode="1x16"),
    r"input_scale has shape \(3,\), but in mode '1x16'": lambda: nvfp4_layer()(
        X, input_scale=np.ones(3, F32)
    ),
    r"no block scales \('1x32', '1x32'\)": lambda: ltbind.Linear(
        compressed(), weight_scale=np.zeros((32, 1), U8), weight_mode="1x32"
    )(X),
    r"no block scales \('1x16', 'tensor'\)": lambda: ltbind.Linear(
        compressed(), input_dtype="e2m1"
    )(X),
    "fast_accum": lambda: product_with(VALUES, BLOCKS.T, "1x16", fast_accum=True),
    "fast_accum is not for MXFP8": lambda: ltbind.Linear(
        X, weight_dtype="e4m3", weight_mode="1x32", fast_accum=True
    )(X),
    "dequantise b": lambda: product_with(VALUES, BLOCKS.T, "1x16", strict=True),
    "b_sums is for an operand": lambda: product_with(
        VALUES, BLOCKS.T, "1x16", b_sums=np.zeros(8, BF16)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_with_its_cause(emulated, message):
    with pytest.raises((TypeError, ValueError, ltbind.UnsupportedError), match=message):
        REFUSALS[message]()
