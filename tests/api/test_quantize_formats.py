"""The arguments and results of `quantize`, `quantize_both` and `dequantize` in the micro modes."""

import numpy as np
import pytest

import ltbind
from ltbind._api.quantize import quantize_weight
from ltbind._formats import encodings
from ltbind._runtime.arrays.kind import Kind
from tests.support import microscaled_reference as reference
from tests.support.microscaled_reference import E2M1, FORMATS, MXFP4, MXFP8, NVFP4
from tests.support.targets import BF16, E4M3, E8M0, F32, F64, I8, U8

each_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def arrays_of(gpu, results):
    values, scale = results
    return [gpu.get(x) for x in ((values, *scale) if isinstance(scale, tuple) else (values, scale))]


def assert_is_reference(gpu, results, x, format, axis=-1):
    values, blocks, *whole = arrays_of(gpu, results)
    expected = reference.quantized(np.moveaxis(x, axis, -1), format)
    for found, wanted in ((values, expected.values), (blocks, expected.blocks)):
        moved = np.moveaxis(found, axis, -1)
        np.testing.assert_array_equal(moved.view(U8), wanted.view(U8), strict=True)
    assert whole == ([expected.whole] if format is NVFP4 else [])


@each_format
def test_each_library_gets_arrays_that_it_can_pass_back(each_kind, random, format):
    x = random.standard_normal((5, 96)).astype(F32)
    for _ in range(3):  # the last takes the shortcut
        results = ltbind.quantize(each_kind.put(x), format.dtype, mode=format.mode)
        restored = ltbind.dequantize(*results, mode=format.mode, dtype="float32")
    assert_is_reference(each_kind, results, x, format)
    values, blocks, *whole = arrays_of(each_kind, results)
    assert values.dtype == format.stored
    assert blocks.dtype == (U8 if each_kind.kind == "cupy" else format.scale_dtype)
    assert all(scale.dtype == F32 and scale.shape == () for scale in whole)
    expected = reference.dequantized(format, *reference.quantized(x, format))
    np.testing.assert_array_equal(each_kind.get(restored), expected)


@each_format
def test_scales_come_as_uint8_where_the_library_lacks_their_dtype(emulated, monkeypatch, format):
    monkeypatch.setattr(Kind, "has_dtype", lambda self, element: False)
    x = np.arange(64, dtype=F32)
    results = ltbind.quantize(x, format.dtype, mode=format.mode)
    assert arrays_of(emulated, results)[1].dtype == U8
    assert_is_reference(emulated, results, x, format)


def test_torch_s_dtype_for_pairs(gpu, torch, ones):
    pairs = torch.float4_e2m1fn_x2
    values, scale = ltbind.quantize(ones(3, 32), pairs, mode="1x32")
    assert values.dtype is torch.uint8 and scale.dtype is torch.float8_e8m0fnu
    restored = ltbind.dequantize(values.view(pairs), scale, mode="1x32", dtype=torch.float32)
    assert torch.equal(restored, ones(3, 32))


@pytest.mark.parametrize("format", [MXFP4, NVFP4], ids=str)
def test_a_parameter_is_quantised_in_grad_mode(gpu, torch, ones, format):
    weight = torch.nn.Parameter(6 * ones(3, 32))
    restored = ltbind.dequantize(
        *ltbind.quantize(weight, "e2m1", mode=format.mode), mode=format.mode
    )
    assert (restored == 6).all()
    with pytest.raises(ltbind.UnsupportedError, match="needs a gradient"):
        restored.sum().backward()


@each_format
@pytest.mark.parametrize("axis", [0, 1, -2, 3])
def test_any_axis_is_packed_and_contiguous(gpu, random, format, axis):
    x = random.standard_normal((34, 4, 2, 40)).astype(BF16)
    results = ltbind.quantize(gpu.put(x), format.dtype, mode=format.mode, axis=axis)
    assert_is_reference(gpu, results, x, format, axis)
    values, scale = results
    for array in (values, scale[0] if format is NVFP4 else scale):
        strides = array.stride() if gpu.real else array.strides
        assert strides[axis] == 1
    given = scale[1] if format is NVFP4 else scale
    again = ltbind.quantize(gpu.put(x), format.dtype, mode=format.mode, axis=axis, scale=given)
    assert_is_reference(gpu, again, x, format, axis)


def test_mxfp8_takes_an_odd_k(gpu, random):
    x = random.standard_normal((3, 33)).astype(F32)
    results = ltbind.quantize(gpu.put(x), "e4m3", mode="1x32")
    assert_is_reference(gpu, results, x, MXFP8)
    restored = gpu.get(ltbind.dequantize(*results, mode="1x32", dtype="float32"))
    np.testing.assert_array_equal(restored, reference.dequantized(MXFP8, *arrays_of(gpu, results)))


@each_format
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0,), (2, 0, 6)], ids=str)
def test_an_empty_array(gpu, format, shape):
    x = np.ones(shape, F32)
    results = ltbind.quantize(gpu.put(x), format.dtype, mode=format.mode)
    assert_is_reference(gpu, results, x, format)
    assert tuple(ltbind.dequantize(*results, mode=format.mode).shape) == shape


@each_format
@pytest.mark.parametrize("shape", [(48, 34), (528, 512), (0, 16)], ids=str)
def test_both_axes_at_once(gpu, random, format, shape):
    x = random.standard_normal(shape).astype(BF16)
    found = ltbind.quantize_both(gpu.put(x), format.dtype, mode=format.mode)
    for results, axis in zip(found, (1, 0), strict=True):
        assert_is_reference(gpu, results, x, format, axis)


@each_format
def test_a_given_scale_is_never_written(gpu, format):
    x = np.ones((2, 32), F32)
    x[1, 3] = np.inf
    bits = np.asarray(0.5, F32) if format is NVFP4 else np.full((2, 1), 127, U8)
    given = gpu.put(bits)
    _, scale = ltbind.quantize(gpu.put(x), format.dtype, mode=format.mode, scale=given)
    np.testing.assert_array_equal(gpu.get(given), bits)
    if format is MXFP4:
        np.testing.assert_array_equal(gpu.get(scale).astype(F32), [[1], [np.nan]])
    else:
        assert (scale[1] if format is NVFP4 else scale) is given


def test_a_weight_gets_all_its_scales(emulated):
    weight = np.ones((4, 64), BF16)
    shapes = {
        encodings.MXFP8: [(4, 64), (4, 2)],
        encodings.MXFP4: [(4, 32), (4, 2)],
        encodings.NVFP4: [(4, 32), (4, 4), ()],
    }
    for encoding, expected in shapes.items():
        assert [x.shape for x in quantize_weight(weight, encoding)] == expected


def filled(*shape, dtype=F32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("dtype", "options", "error", "text"),
    [
        (
            "e2m1",
            {},
            TypeError,
            r"needs the mode '1x16' \(NVFP4\) or '1x32' \(MXFP4\), not 'tensor'",
        ),
        (E2M1, {"mode": "1x128"}, TypeError, "needs the mode '1x16'"),
        (
            "int8",
            {"mode": "1x32"},
            TypeError,
            "mode '1x32' takes float8_e4m3fn, float8_e5m2, float4",
        ),
        ("e4m3", {"mode": "1x16"}, TypeError, "mode '1x16' takes float4_e2m1fn"),
        ("uint8", {"mode": "1x16"}, TypeError, "values are quantised to .*float4_e2m1fn"),
        (["e2m1"], {"mode": "1x16"}, TypeError, "dtype must be a dtype or the name of one"),
        ("e2m1", {"mode": "1x32", "axis": 0}, ValueError, "x has 3 values along the contracted"),
        ("e2m1", {"mode": "1x32", "axis": 2}, ValueError, "axis=2 is out of range"),
        ("e4m3", {"mode": "1x32", "scale": filled(3, 2)}, TypeError, "scales are float8_e8m0fnu"),
        (
            "e2m1",
            {"mode": "1x32", "scale": filled(2, 3, dtype=E8M0)},
            ValueError,
            r"shape \(3, 2\)",
        ),
        ("e2m1", {"mode": "1x16", "scale": filled(3, 4, dtype=E4M3)}, ValueError, "only the one"),
        ("e2m1", {"mode": "1x16", "scale": (filled(3, 4), filled())}, TypeError, "only the one"),
        (
            "e2m1",
            {"mode": "1x16", "scale": filled(dtype=F64)},
            TypeError,
            "scale has dtype float64",
        ),
    ],
)
def test_quantize_names_what_is_wrong(emulated, dtype, options, error, text):
    with pytest.raises(error, match=text):
        ltbind.quantize(filled(3, 64), dtype, **options)


BYTES, BLOCKS = filled(3, 32, dtype=U8), filled(3, 4, dtype=E4M3)


@pytest.mark.parametrize(
    ("values", "scale", "mode", "error", "text"),
    [
        (BYTES, filled(), "tensor", TypeError, "mode 'tensor' does not take.*uint8 holds e2m1"),
        (BYTES.view(I8), BLOCKS, "1x16", TypeError, "mode '1x16' takes float4_e2m1fn"),
        (filled(3, 64, dtype=E2M1), BLOCKS, "1x16", TypeError, "Pack its bits into uint8"),
        (BYTES, BLOCKS, "1x32", TypeError, "scales are float8_e8m0fnu"),
        (BYTES, BLOCKS[:, :2], "1x16", ValueError, "with 64 values along k"),
        (BYTES, (filled(), BLOCKS), "1x16", TypeError, "They come first in a pair"),
        (BYTES, (BLOCKS,), "1x16", TypeError, "scale is a tuple of 1"),
        (BYTES, (BLOCKS, filled(4)), "1x16", ValueError, "second scale of values has shape"),
        (BYTES, (BYTES[:, :2], filled()), "1x32", TypeError, "only mode '1x16' has"),
        (BYTES, None, "1x16", TypeError, "scale must be"),
    ],
)
def test_dequantize_names_what_is_wrong(emulated, values, scale, mode, error, text):
    with pytest.raises(error, match=text):
        ltbind.dequantize(values, scale, mode=mode)
