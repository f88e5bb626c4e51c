"""The routes of a product with an 8-bit weight: each is right, and the choice is explained."""

import json
from contextlib import nullcontext

import numpy as np
import pytest

import ltbind
from ltbind._product.choose import forced
from ltbind._product.routes.cublaslt.route import CuBlasLt
from ltbind._runtime.tuning import store
from scripts.posing import as_gpu
from tests.support import layers, problems
from tests.support.drawing import pick
from tests.support.posing import posing
from tests.support.reference import assert_close, dequantized, draw, draw_scale, product, quantized
from tests.support.targets import BF16, E4M3, E5M2

I8 = np.dtype("i1")
WEIGHT_ONLY = {"weight_dtype": "e4m3", "input_dtype": "bf16", "input_mode": None}
TILED = "Route: ltbind's tiled kernel, because"
FEW_ROWS, LIBRARY = "Route: ltbind's few-row kernel, because", "Route: cuBLASLt, because"


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("route", layers.ROUTES)
def test_random_layers(gpu, route, seed):
    for case in range(8):
        layers.check(gpu, np.random.default_rng([seed, case]), route)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("route", layers.ROUTES)
@pytest.mark.parametrize("capability", [(8, 0), (8, 9)], ids=str)
def test_random_layers_as_on_older_gpus(gpu, capability, route, seed):
    for case in range(4):
        layers.check(gpu, np.random.default_rng([seed, case, *capability]), route, capability)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "shape", [(1, 6144, 256), (16, 6100, 400), (2, 9002, 272), (15, 9002, 144)]
)
def test_wide_layers_whose_blocks_take_several_jobs(gpu, shape, seed):
    layers.check(gpu, np.random.default_rng([seed, *shape]), "few rows", shape=shape)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("m", [25, 64, 130, 256])
def test_middling_row_counts_which_get_tiles_of_our_choice(gpu, m, seed):
    layers.check(gpu, np.random.default_rng([seed, m]), shape=(m, 1040, 1152))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("capability", [None, (8, 0)], ids=str)
def test_large_layers(gpu, capability, seed):
    for case in range(2):
        random = np.random.default_rng([seed, case, 1])
        layers.check(gpu, random, None, capability, (261, 520, 1040))


@pytest.mark.parametrize("seed", range(4))
def test_random_products_on_the_few_row_kernel(gpu, seed):
    with layers.forced("few rows"):
        for case in range(12):
            random = np.random.default_rng([seed, case])
            problems.check(gpu, random, dtype=pick(random, (E4M3, E5M2, I8)))


@pytest.mark.parametrize("capability", [(9, 0), (8, 0)], ids=str)
@pytest.mark.parametrize("route", ["library", "few rows"])
@pytest.mark.parametrize("narrow", [E4M3, E5M2, I8], ids=str)
@pytest.mark.parametrize("dtype", [BF16, np.dtype("f2")], ids=str)
def test_every_value_of_a_weight_is_read_exactly(gpu, capability, route, narrow, dtype):
    w = np.zeros((256, 16), narrow)
    w[np.arange(256), np.arange(256) % 16] = values = np.arange(256, dtype="u1").view(narrow)
    with as_gpu(capability), layers.forced(route):
        result = ltbind.Linear(gpu.put(w), input_dtype=dtype)(gpu.put(np.ones(16, dtype)))
        np.testing.assert_array_equal(gpu.get(result).astype("f4"), values.astype("f4"))


@pytest.mark.parametrize("narrow", [E4M3, E5M2], ids=str)
def test_older_gpus_round_every_float16_to_fp8_as_newer_ones_do(gpu, narrow):
    x, one = gpu.put(np.arange(1 << 16, dtype="u2").view("f2")), gpu.put(np.ones(1, "f4"))
    expected = gpu.get(ltbind.quantize(x, narrow, scale=one)[0])
    with as_gpu((8, 0)):
        assert gpu.get(ltbind.quantize(x, narrow, scale=one)[0]).tobytes() == expected.tobytes()


def vector_layer(gpu, random, **options):
    w = draw(random, (512, 256), BF16)
    options = {"weight_mode": "vector", "input_mode": "vector", "input_dtype": "e4m3"} | options
    return ltbind.Linear(gpu.put(w), **options), lambda m: gpu.put(draw(random, (m, 256), BF16))


def test_the_row_count_decides_and_explain_says_why(gpu, random):
    layer, rows = vector_layer(gpu, random)
    assert f"{FEW_ROWS} m=1 is at most" in layer.explain(rows(1))
    assert f"{FEW_ROWS} m=16 is at most" in layer.explain(rows(16))
    for m in (17, 32):
        assert f"{TILED} m={m} is at most 32" in layer.explain(rows(m))
    for m in (33, 2048):
        assert f"{LIBRARY} it is the faster above 32 rows" in layer.explain(rows(m))


@pytest.mark.parametrize("mode", ["tensor", "vector", "1x128", "128x128"])
def test_one_token_takes_one_launch(emulated, random, mode):
    layer, rows = vector_layer(emulated, random, input_mode=mode, activation="swiglu")
    x, residual = rows(1), np.ones((1, 256), BF16)
    before = emulated.emulation.calls
    layer(x, residual=residual)
    made = emulated.emulation.calls - before
    assert made["cuLaunchKernelEx"] == 1
    assert not {"cuLaunchKernel", "cublasLtMatmul", "cuMemsetD8Async"} & made.keys()


def test_block_scales_at_an_odd_row_count_copy_only_the_result(gpu, random):
    w, x = draw(random, (512, 512), BF16), draw(random, (3, 11, 512), BF16)
    layer = ltbind.Linear(gpu.put(w), input_dtype="e4m3", weight_mode="128x128", input_mode="1x128")
    assert layer.explain(gpu.put(x)).count("Added step") == 1
    both = ((x, "1x128"), (w, "128x128"))
    seen_x, seen_w = (dequantized(*quantized(v, E4M3, mode), mode) for v, mode in both)
    assert_close(gpu.get(layer(gpu.put(x))), product(seen_x, seen_w.T), E4M3)


def scaled_operands(gpu, random, m=16, n=512, k=256, batch=(), modes=("vector", "vector")):
    x, w = draw(random, (*batch, m, k), E4M3), draw(random, (*batch, n, k), E4M3)
    of_x, of_w = draw_scale(random, m, k, modes[0]), draw_scale(random, n, k, modes[1])
    scales = ltbind.ScaleSet(gpu.put(of_x), gpu.put(of_w.T), a_mode=modes[0], b_mode=modes[1])
    expected = product(dequantized(x, of_x, modes[0]), dequantized(w, of_w, modes[1]).mT)
    return gpu.put(x), gpu.put(w.mT), scales, expected


@pytest.mark.parametrize("option", ["strict", "batch_invariant"])
def test_strict_and_batch_invariant_stay_with_the_library(gpu, random, option):
    x, w, scales, _ = scaled_operands(gpu, random)
    assert FEW_ROWS in ltbind.MatmulPlan(x, w, scales=scales).explain()
    assert LIBRARY in ltbind.MatmulPlan(x, w, scales=scales, **{option: True}).explain()


@pytest.mark.parametrize(
    ("m", "route", "step"),
    [(8, None, FEW_ROWS), (260, None, TILED), (260, "library", "the operands to bfloat16")],
)
def test_batches_with_block_scales_are_not_widened_to_float32(gpu, random, m, route, step):
    x, w, scales, expected = scaled_operands(gpu, random, m, 384, 512, (3,), ("1x128", "128x128"))
    with layers.forced(route) if route else nullcontext():
        plan = ltbind.MatmulPlan(x, w, scales=scales)
        assert step in plan.explain()
        assert_close(gpu.get(plan(x, w, scales=scales)), expected, sum_error=2.0**-8)


@pytest.mark.parametrize(
    ("capability", "options", "m", "route"),
    [
        ((9, 0), {}, 64, LIBRARY),
        ((9, 0), {"activation": "swiglu"}, 64, TILED),
        ((9, 0), {"input_dtype": "int8"}, 24, FEW_ROWS),
        ((9, 0), {"input_dtype": "int8"}, 25, TILED),
        ((8, 6), {"input_dtype": "int8"}, 25, LIBRARY),
        ((9, 0), WEIGHT_ONLY, 2048, TILED),
        ((9, 0), WEIGHT_ONLY | {"weight_mode": "128x128"}, 2048, LIBRARY),
        ((8, 6), WEIGHT_ONLY, 32, FEW_ROWS),
        ((8, 6), WEIGHT_ONLY, 256, TILED),
        ((8, 6), WEIGHT_ONLY, 257, LIBRARY),
        ((8, 0), {}, 128, TILED),
        ((7, 5), {}, 128, LIBRARY),
    ],
)
def test_the_tiled_kernel_takes_what_the_library_would_need_more_passes_for(
    random, capability, options, m, route
):
    with posing(capability) as target:
        layer, rows = vector_layer(target, random, **options)
        assert route in layer.explain(rows(m))


def test_amax_and_the_other_single_scales_are_fused(gpu, random):
    x, w, scales, expected = scaled_operands(gpu, random)
    c, (two, amax) = draw(random, expected.shape, BF16), map(gpu.put, np.float32([[2], [9e9]]))
    scales, expected = scales.replace(c=two, d=two, amax=amax), 3 * expected - 2 * c.astype(float)
    result = ltbind.matmul(x, w, c=gpu.put(c), alpha=3, beta=-1, scales=scales, out_dtype="f32")
    assert_close(gpu.get(result), 2 * expected)
    assert_close(gpu.get(amax), np.abs(expected).max().reshape(1))


def test_tuning_races_the_routes_once(gpu, random, monkeypatch, tmp_path):
    monkeypatch.setenv("LTBIND_CACHE_DIR", str(tmp_path))
    x, w, scales, expected = scaled_operands(gpu, random)
    plan = ltbind.MatmulPlan(x, w, scales=scales)
    plan.tune(x, w, scales=scales, budget_s=0.05)
    assert "it won a race" in plan.explain()
    assert_close(gpu.get(plan(x, w, scales=scales)), expected, E4M3)

    file = tmp_path / "tuning.json"
    data = json.loads(file.read_text())
    ((entries,),) = (libraries.values() for libraries in data["entries"].values())
    key = f"route m=16 n=512 k=256 batch=1 a={E4M3}/{E4M3}/vector b={E4M3}/{E4M3}/vector d=bfloat16"
    for number, line in enumerate((LIBRARY, FEW_ROWS)):
        entries[key]["route"] = number
        file.write_text(json.dumps(data))
        store._store.cache_clear()
        ltbind.clear_caches()
        text = ltbind.MatmulPlan(x, w, scales=scales, tune=True).explain()
        assert f"{line} it won a race" in text


@pytest.mark.parametrize("input_dtype", ["int8", "bf16"])
def test_a_tuned_layer_is_right(gpu, random, input_dtype):
    w, x = draw(random, (514, 250), I8), random.integers(-127, 128, (5, 250)).astype(BF16)
    x[:, 0] = 127  # so that quantising changes nothing
    layer = ltbind.Linear(gpu.put(w), input_dtype=input_dtype, tune=True)
    assert_close(gpu.get(layer(gpu.put(x))), product(x, w.T), BF16)
    assert "it won a race" in layer.explain(gpu.put(x))


@pytest.mark.parametrize("input_dtype", ["e4m3", "bf16"])
@pytest.mark.parametrize(("mode", "shape"), [("tensor", (1,)), ("1x128", (32, 0))])
def test_an_empty_sum_is_zero_whatever_the_scale(gpu, input_dtype, mode, shape):
    w, scale, x = map(
        gpu.put, (np.ones((32, 0), E4M3), np.ones(shape, BF16), np.ones((1, 0), BF16))
    )
    layer = ltbind.Linear(w, weight_scale=scale, weight_mode=mode, input_dtype=input_dtype)
    assert gpu.get(layer(x)).tolist() == [[0] * 32]


@pytest.mark.parametrize("mode", ["tensor", "vector", "128x128"])
def test_a_wide_weight_is_dequantised_in_pieces(gpu, random, monkeypatch, mode):
    monkeypatch.setattr("ltbind._product.parts.MOST_BYTES", 2 * 4096 * 48 * 2)
    w, x, bias = (
        draw(random, (8323, 48), I8),
        draw(random, (70, 48), BF16),
        draw(random, 8323, BF16),
    )
    scale, residual = (
        2 ** np.rint(np.log2(draw_scale(random, 8323, 48, mode))),
        draw(random, (70, 8323), BF16),
    )
    layer = ltbind.Linear(
        gpu.put(w),
        gpu.put(bias),
        weight_scale=gpu.put(scale),
        weight_mode=mode,
        input_dtype="bf16",
        activation="relu",
    )
    expected = product(x, dequantized(w, scale, mode).T, bias=bias, activation="relu") + residual
    out = gpu.put(residual)
    with forced(CuBlasLt):
        assert_close(gpu.get(layer(gpu.put(x), out, residual=out)), expected)
        assert "goes in 3 parts" in layer.explain(gpu.put(x))


def test_before_ada_a_float16_result_keeps_its_exact_operands(gpu, random):
    x, w, scales, expected = scaled_operands(gpu, random, 512, 512, 512)
    with as_gpu((8, 0)):
        assert_close(gpu.get(ltbind.matmul(x, w, scales=scales, out_dtype="f16")), expected)


def test_scales_as_people_have_them(emulated):
    w, x, half = np.ones((4, 16), E4M3), np.ones(16, BF16), np.float32(0.5)
    layer = ltbind.Linear(w, weight_scale=half, input_scale=half)
    assert (layer(x) == 8).all()
    assert (layer(x, input_scale=half / 1024) == 8 * 448 / 2048).all()  # x saturates
    layer.weight_scale = layer.weight_scale * 2
    assert (layer(x) == 16).all()
    layer = ltbind.Linear(w, weight_scale=np.ones((1, 4), BF16), weight_mode="vector")
    assert np.allclose(layer(x).astype("f4"), 16)
    layer.weight_scale = None
    with pytest.raises(ValueError, match="needs a weight_scale"):
        layer(x)
    with pytest.raises(ValueError, match="never guessed"):  # it might be one for each input
        ltbind.Linear(w[:, :4], weight_scale=np.ones((1, 4), BF16), weight_mode="vector")


@pytest.mark.parametrize(
    ("dtype", "options", "error", "text"),
    [
        (E4M3, {"input_dtype": "int8"}, TypeError, "do not mix"),
        (BF16, {"input_dtype": "int8", "weight_dtype": "e4m3"}, TypeError, "do not mix"),
        (E4M3, {"weight_dtype": "int8"}, TypeError, "float8_e4m3fn already"),
        (BF16, {"input_dtype": "f16"}, TypeError, "For a weight-only layer"),
        (I8, {"input_dtype": "f16", "input_mode": "vector"}, ValueError, "input_mode"),
        (I8, {"activation": "swiglu"}, ValueError, "there are 5"),
        (I8, {"activation": "quick_gelu"}, ValueError, "Apply any other function"),
        (I8, {"activation": "gelu-erf"}, ValueError, "Did you mean 'gelu_erf'"),
    ],
)
def test_bad_options_name_their_cause(emulated, dtype, options, error, text):
    with pytest.raises(error, match=text):
        ltbind.Linear(np.ones((5, 16), dtype), **options)(np.ones(16, BF16))
