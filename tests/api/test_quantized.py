"""FP8 and int8 products, and their scales."""

import itertools

import numpy as np
import pytest

import ltbind
from ltbind import lt
from ltbind._formats import elements, scalings
from tests.support.reference import (
    MODES,
    assert_close,
    dequantized,
    draw,
    draw_scale,
    product,
    wide,
)
from tests.support.targets import BF16, E4M3, E5M2, I8

LARGEST = {E4M3: 448, E5M2: 57344, I8: 127}
PAIRS = [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2), (I8, I8)]


def scaled(gpu, random, shape, dtypes, modes, **more):
    """Arguments for `matmul`, and the operands' values."""
    m, n, k = shape
    x_dtype, w_dtype = dtypes
    x_mode, w_mode = modes
    x, w = draw(random, (m, k), x_dtype), draw(random, (n, k), w_dtype)
    x_scale = draw_scale(random, m, k, x_mode) if x_mode else None
    w_scale = draw_scale(random, n, k, w_mode) if w_mode else None
    scales = ltbind.ScaleSet(
        gpu.put(x_scale),
        gpu.put(w_scale.T) if w_mode else None,
        a_mode=x_mode or "tensor",
        b_mode=w_mode or "tensor",
        **{name: gpu.put(np.float32(value)) for name, value in more.items()},
    )
    values = dequantized(x, x_scale, x_mode), dequantized(w, w_scale, w_mode).T
    return {"a": gpu.put(x), "b": gpu.put(w.T), "scales": scales}, values


@pytest.mark.parametrize("modes", list(itertools.product((None, *MODES), repeat=2)), ids=str)
@pytest.mark.parametrize("dtype", [E4M3, I8], ids=str)
def test_every_pair_of_modes(gpu, random, dtype, modes):
    for shape in ((3, 7, 100), (132, 144, 640)):  # 5 blocks of k are stored as 8
        arguments, values = scaled(gpu, random, shape, (dtype, dtype), modes)
        result = ltbind.matmul(**arguments, out_dtype="float32")
        assert_close(gpu.get(result), product(*values), dtype)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtypes", PAIRS, ids=str)
def test_bias_and_activation_at_any_row_count(gpu, random, dtypes, mode):
    for m, activation in ((1, None), (3, "relu"), (17, "gelu")):
        arguments, values = scaled(gpu, random, (m, 48, 256), dtypes, (mode, mode))
        terms = {"bias": draw(random, 48, BF16), "c": draw(random, (m, 48), BF16)}
        numbers = {"alpha": 32, "beta": 0.5, "activation": activation}
        result = ltbind.matmul(**arguments, **numbers, **{k: gpu.put(x) for k, x in terms.items()})
        assert gpu.get(result).dtype == BF16
        assert_close(gpu.get(result), product(*values, **terms, **numbers), dtypes[0])


def is_native(mode):
    """Whether the loaded release of cuBLASLt takes scales in this mode."""
    if mode == "tensor":
        return True
    return lt.library.has("vector_scales" if mode == "vector" else "block_scales")


@pytest.mark.parametrize("modes", [("tensor", "tensor"), ("vector", "vector")])
def test_aligned_fp8_needs_no_added_step(each_kind, random, modes):
    for fast_accum in (False, True):
        arguments, values = scaled(each_kind, random, (3, 32, 64), (E4M3, E4M3), modes)
        result = ltbind.matmul(**arguments, strict=is_native(modes[0]), fast_accum=fast_accum)
        assert_close(each_kind.get(result), product(*values), E4M3)


@pytest.mark.parametrize("out_dtype", [E4M3, E5M2, I8, BF16, np.dtype("f4")], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, I8, np.dtype("f2")], ids=str)
def test_output_scale_and_amax(each_kind, random, dtype, out_dtype):
    for shape, mode in (((16, 32, 64), "tensor"), ((7, 7, 7), "tensor"), ((16, 32, 64), "vector")):
        arguments, values = scaled(
            each_kind, random, shape, (dtype, dtype), (mode, mode), d=0.5, amax=1e9
        )
        result = ltbind.matmul(**arguments, alpha=512, out_dtype=out_dtype)
        expected = product(*values, alpha=512)
        assert_close(each_kind.get(result), expected * 0.5, dtype)
        amax = each_kind.get(arguments["scales"].amax)
        np.testing.assert_allclose(amax, np.abs(expected).max(), rtol=2e-3)


@pytest.mark.parametrize("out_dtype", [BF16, E4M3], ids=str)
@pytest.mark.parametrize("mode", ["tensor", "vector"])
def test_a_scale_of_c(each_kind, random, mode, out_dtype):
    for shape, scale in (((16, 32, 64), 0.25), ((7, 7, 7), -3), ((16, 32, 64), 0)):
        arguments, values = scaled(each_kind, random, shape, (E4M3, E4M3), (mode, mode), c=scale)
        c = draw(random, shape[:2], BF16)
        result = ltbind.matmul(**arguments, c=each_kind.put(c), beta=2, out_dtype=out_dtype)
        assert_close(each_kind.get(result), product(*values, c=c, beta=2 * scale), E4M3)


def test_amax_with_long_k_and_with_no_rows(gpu, random):
    for m in (16, 0):
        arguments, values = scaled(
            gpu, random, (m, 16, 65536), (E4M3, E4M3), ("tensor", "tensor"), amax=-1
        )
        ltbind.matmul(**arguments, out_dtype="e4m3")
        largest = np.abs(product(*values)).max(initial=0)
        np.testing.assert_allclose(gpu.get(arguments["scales"].amax), largest, rtol=2e-3)


@pytest.mark.parametrize("amax_at", [4, 5])
def test_scales_may_be_elements_of_one_array(gpu, random, amax_at):
    a, b = draw(random, (16, 32), E4M3), draw(random, (16, 32), E4M3).T
    whole = gpu.put(np.array([0, 2, 3, 0.5, 0, 0], "f4"))
    scales = ltbind.ScaleSet(
        whole[1:2], whole[2:3], d=whole[3:4], amax=whole[amax_at : amax_at + 1]
    )
    result = ltbind.matmul(gpu.put(a), gpu.put(b), scales=scales, out_dtype="e4m3")
    assert_close(gpu.get(result), product(a, b, alpha=3), E4M3)
    np.testing.assert_allclose(gpu.get(whole)[amax_at], 6 * np.abs(product(a, b)).max(), rtol=2e-3)


def test_scale_of_c(gpu, random):
    arguments, values = scaled(
        gpu, random, (16, 32, 64), (E4M3, E4M3), ("tensor", "tensor"), c=0.25
    )
    c = draw(random, (16, 32), E4M3)
    result = ltbind.matmul(**arguments, c=gpu.put(c), beta=2)
    assert_close(gpu.get(result), product(*values, c=c, beta=0.5), E4M3)


@pytest.mark.parametrize("shared_weight", [False, True])
@pytest.mark.parametrize("mode", MODES[1:])
def test_batches_with_their_own_scales(gpu, random, mode, shared_weight):
    x = draw(random, (2, 3, 5, 200), E4M3)
    w = draw(random, (130, 200) if shared_weight else (3, 130, 200), E4M3)
    x_values, x_scale = ltbind.quantize(gpu.put(x.astype("f4")), "e4m3", mode=mode)
    w_values, w_scale = ltbind.quantize(gpu.put(w.astype("f4")), "e4m3", mode=mode)
    b_scale = w_scale if mode == "vector" else w_scale.mT
    scales = ltbind.ScaleSet(x_scale, b_scale, a_mode=mode, b_mode=mode)
    result = ltbind.matmul(x_values, w_values.mT, scales=scales, out_dtype="float32")
    x = dequantized(gpu.get(x_values), gpu.get(x_scale), mode)
    w = dequantized(gpu.get(w_values), gpu.get(w_scale), mode)
    assert_close(gpu.get(result), x @ w.mT, E4M3)


@pytest.mark.parametrize("m", [1, 3, 17, 64])
def test_int8_is_exact_in_all_four_transposes(gpu, random, m):
    sizes, either = ((7, 9), (32, 4096)), (False, True)
    for (n, k), transpose_a, transpose_b in itertools.product(sizes, either, either):
        a = draw(random, (k, m), I8).T if transpose_a else draw(random, (m, k), I8)
        b = draw(random, (n, k), I8).T if transpose_b else draw(random, (k, n), I8)
        a[0], b[:, 0] = 127, 127
        a[0, 0] = 126  # an odd sum past 2^24
        result = gpu.get(ltbind.matmul(gpu.put(a), gpu.put(b)))
        assert result.dtype == np.int32
        assert_close(result, product(a, b))


def test_strict_names_the_layout_that_int8_needs(gpu):
    a = gpu.put(np.ones((16, 16), I8))
    assert (gpu.get(ltbind.matmul(a, a.T, strict=True)) == 16).all()
    with pytest.raises(ltbind.UnsupportedError, match="int8 product needs the axis k contiguous"):
        ltbind.matmul(a, a, strict=True)


def test_scaled_int8_sums_do_not_wrap(gpu):
    a = gpu.put(np.full((4, 140000), -128, I8))
    result = ltbind.matmul(a, a.T, out_dtype="float32")
    assert (gpu.get(result) == 140000 * 128 * 128).all()


def test_int32_epilogue_is_exact(gpu, random):
    a, b = draw(random, (8, 32), I8), draw(random, (32, 16), I8)
    c, bias = (random.integers(-(2**28), 2**28, shape, np.int32) for shape in ((8, 16), 16))
    for more in ({}, {"bias": bias, "activation": "relu"}):
        arrays = {name: gpu.put(x) for name, x in more.items() if name == "bias"}
        result = ltbind.matmul(
            gpu.put(a), gpu.put(b), c=gpu.put(c), alpha=3, beta=-2, **more | arrays
        )
        assert_close(gpu.get(result), product(a, b, c=c, alpha=3, beta=-2, **more))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [E4M3, E5M2, I8], ids=str)
def test_quantize_matches_its_definition(each_kind, random, dtype, mode):
    limit = LARGEST[dtype]
    for shape, given in (
        ((3, 7), "f4"),
        ((2, 130, 300), "f2"),
        ((129, 2048), BF16),
        ((1, 8), "f8"),
    ):
        x = (draw(random, shape, "f4") * random.uniform(0.1, 9, shape[-1])).astype(given)
        values, scale = map(each_kind.get, ltbind.quantize(each_kind.put(x), dtype, mode=mode))
        assert (values.dtype, values.shape, scale.dtype) == (dtype, x.shape, np.float32)
        spread = dequantized(np.ones(shape), scale, mode).astype("f4")
        exact = np.clip(x.astype("f4") / spread, -limit, limit)
        np.testing.assert_array_equal(
            wide(values), wide((np.rint(exact) if dtype == I8 else exact).astype(dtype))
        )
        for one in np.unique(scale)[:20]:  # each scale is the tightest
            largest = np.abs(x.astype("f4"))[spread == one].max()
            assert one == largest / np.float32(limit)


@pytest.mark.parametrize("mode", MODES)
def test_quantize_along_the_first_axis_feeds_matmul(gpu, random, mode):
    a, b = draw(random, (128, 512), "f4"), draw(random, (512, 256), "f4")
    a_mode = "1x128" if mode == "128x128" else mode
    qa, sa = ltbind.quantize(gpu.put(a), "e4m3", mode=a_mode)
    qb, sb = ltbind.quantize(gpu.put(b), "e4m3", mode=mode, axis=0)
    result = ltbind.matmul(
        qa, qb, scales=ltbind.ScaleSet(sa, sb, a_mode=a_mode, b_mode=mode), strict=is_native(mode)
    )
    assert np.linalg.norm(wide(gpu.get(result)) - a @ b) < 0.05 * np.linalg.norm(a @ b)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, I8], ids=str)
def test_quantize_zeros_infinities_and_nan(gpu, dtype):
    x = np.array([[0, 0, 0], [np.inf, -np.inf, 2], [np.nan, 1, -2], [1e-44, 0, 0]], np.float32)
    values, scale = map(gpu.get, ltbind.quantize(gpu.put(x), dtype, mode="vector"))
    limit = LARGEST[dtype]
    assert not wide(values[0]).any() and (scale[0], scale[3]) == (1, np.float32(2.0**-126))
    if dtype == I8:
        assert np.isnan(scale[1:3]).all()
    else:
        assert scale[1] == scale[2] == np.float32(2) / limit
        expected = [[np.nan, np.nan, limit], [np.nan, limit / 2, -limit]]
        np.testing.assert_array_equal(wide(values[1:3]), expected)
    for shape, mode in itertools.product(((0, 5), (5, 0)), MODES):
        values, scale = map(
            gpu.get, ltbind.quantize(gpu.put(np.ones(shape, "f4")), dtype, mode=mode)
        )
        assert values.shape == shape and (scale == 1).all()


def test_apply_writes_only_what_is_set(gpu):
    attribute = lt.MatmulDescAttribute
    scale = gpu.put(np.ones(4, np.float32))
    with ltbind.descriptors.MatmulDesc() as desc:
        ltbind.ScaleSet(a=4096, b=8192, amax=512).apply(desc)
        if not is_native("vector"):
            with pytest.raises(ltbind.UnsupportedError, match="no 'vector' scales"):
                ltbind.ScaleSet(b=scale, b_mode="Vector").apply(desc)
            assert lt.matmul_desc_get_attribute(desc, attribute.B_SCALE_POINTER) == 8192
            return
        ltbind.ScaleSet(b=scale, b_mode="Vector").apply(desc)
        address = scale.data_ptr() if gpu.real else scale.ctypes.data
        names = ("A_SCALE_POINTER", "B_SCALE_POINTER", "AMAX_D_POINTER", "B_SCALE_MODE")
        found = [lt.matmul_desc_get_attribute(desc, attribute[name]) for name in names]
    assert found == [4096, address, 512, lt.MatmulMatrixScale.OUTER_VEC_32F]


def test_scale_set_is_an_immutable_value():
    empty = ltbind.ScaleSet()
    assert empty.is_empty and not empty.replace(d=256).is_empty and empty.d is None
    with pytest.raises(AttributeError):
        empty.a = 1


def test_a_new_scale_mode_is_one_row(gpu, random, monkeypatch):
    mode = scalings.Scaling(scalings.Block(1, 64), elements.F32)
    monkeypatch.setitem(scalings.MODES, mode.name, mode)
    x = draw(random, (16, 144), "f4") * np.repeat(np.float32([1, 64, 1 / 64]), 64)[:144]
    values, scale = ltbind.quantize(gpu.put(x), "e4m3", mode="1x64")
    largest = np.maximum.reduceat(np.abs(x), [0, 64, 128], axis=1)
    np.testing.assert_allclose(gpu.get(scale), largest / 448, rtol=1e-6)
    scales = ltbind.ScaleSet(scale, scale.T, a_mode="1x64", b_mode="1x64")
    seen = gpu.get(values).astype("f8") * np.repeat(gpu.get(scale), 64, axis=1)[:, :144]
    result = ltbind.matmul(values, values.T, scales=scales, out_dtype="float32")
    assert_close(gpu.get(result), seen @ seen.T)
