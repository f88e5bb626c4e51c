"""`quantize` gives the bytes that define MXFP8, MXFP4 and NVFP4, from each kernel and phase."""

import ml_dtypes
import numpy as np
import pytest

import ltbind
from scripts.posing import as_gpu
from tests.support import microscaled_reference as reference
from tests.support.microscaled_reference import E2M1, FORMATS, MX_FORMATS, MXFP4, NVFP4, Quantised
from tests.support.targets import BF16, E8M0, F16, F32, F64, U8

each_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def dense(x):
    return x


def transposed(x):
    return x.mT.copy().mT


def within(margin, step=1):
    """A layout in which each row lies in a longer one, between NaNs."""

    def in_longer_rows(x):
        *leading, k = x.shape
        longer = np.full((*leading, k * step + 2 * margin), np.nan, x.dtype)
        part = longer[..., margin : margin + k * step : step]
        part[...] = x
        return part

    return in_longer_rows


def reversed_rows(x):
    return x[::-1, ::-1].copy()[::-1, ::-1]


# From 2^18 values on, NVFP4 measures in a launch of its own, and a transposed x has its own kernel.
CASES = {
    "one row": ((4096,), BF16, dense),
    "few rows": ((5, 14336), F16, dense),
    "large": ((65, 4128), BF16, dense),
    "half a block": ((3, 7, 48), F32, dense),
    "part of a span": ((37, 54), BF16, dense),
    "part of a span in one row": ((1, 38), F32, dense),
    "short rows": ((20_000, 2), F16, dense),
    "float64": ((9, 96), F64, dense),
    "float64 with gaps": ((9, 70), F64, within(1)),
    "aligned gaps": ((2, 35, 160), BF16, within(8)),
    "large with gaps": ((130, 2064), F32, within(4)),
    "unaligned": ((6, 64), F16, within(1)),
    "every other": ((6, 64), F32, within(0, step=2)),
    "reversed": ((6, 64), BF16, reversed_rows),
    "small transposed": ((24, 80), BF16, transposed),
    "transposed": ((264, 1040), BF16, transposed),
    "transposed batches": ((2, 136, 992), F32, transposed),
    "transposed without runs": ((261, 1010), F16, transposed),
}


def drawn(random, shape, dtype):
    """Neighbouring blocks get other scales, and some are zeros."""
    *leading, k = shape
    sizes = np.exp2(random.uniform(-12, 9, (*leading, -(-k // 16))))
    sizes[random.random(sizes.shape) < 0.1] = 0
    return (random.standard_normal(shape) * sizes.repeat(16, -1)[..., :k]).astype(dtype)


def quantize(gpu, x, format, given=None):
    values, scale = ltbind.quantize(
        gpu.put(x), format.dtype, mode=format.mode, scale=gpu.put(given)
    )
    return Quantised(*map(gpu.get, (values, *scale) if format is NVFP4 else (values, scale)))


def as_bytes(x):
    """With one byte for all NaNs."""
    return np.where(np.isnan(x.astype(F32)), 256, x.view(U8).astype(int))


def check(gpu, x, format, given=None):
    found, expected = quantize(gpu, x, format, given), reference.quantized(x, format, given)
    assert found.values.dtype == format.stored
    blocks = found.blocks.view(format.scale_dtype)
    np.testing.assert_array_equal(as_bytes(blocks), as_bytes(expected.blocks), strict=True)
    np.testing.assert_array_equal(as_bytes(found.values), as_bytes(expected.values), strict=True)
    if format is NVFP4:
        np.testing.assert_array_equal(found.whole.astype(F32), expected.whole, strict=True)
    return found._replace(blocks=blocks)


@each_format
@pytest.mark.parametrize("case", CASES)
def test_measured_and_given_scales(gpu, random, format, case):
    shape, dtype, laid_out = CASES[case]
    x = drawn(random, shape, dtype)
    found = check(gpu, laid_out(x), format)

    # Smaller scales, so that some values saturate.
    if format is NVFP4:
        given = np.asarray(found.whole / 5).astype(BF16 if laid_out is transposed else F32)
    else:
        given = (np.maximum(found.blocks.view(U8), 1) - 1).view(E8M0)
        given = given if laid_out is dense else transposed(given)
    check(gpu, laid_out(x), format, given)


@each_format
@pytest.mark.parametrize("case", ["few rows", "large", "part of a span", "transposed"])
def test_what_is_not_finite_spoils_only_its_own_place(gpu, random, format, case):
    shape, dtype, laid_out = CASES[case]
    x = drawn(random, shape, dtype)
    x[0, 0], x[1, 17], x[2, -1], x[3, 32:48] = np.nan, np.inf, -np.inf, -np.nan
    found = check(gpu, laid_out(x), format)
    restored = reference.dequantized(format, *found)
    assert np.isnan(restored[~np.isfinite(x)]).all() and np.isfinite(restored[4:]).all()
    given = found.whole if format is NVFP4 else np.ones(found.blocks.shape, E8M0)
    assert np.isnan(reference.dequantized(format, *check(gpu, laid_out(x), format, given))).any()


def with_neighbours(x):
    """Each float32, the two beside it, and their negatives."""
    x = np.asarray(x, F32)
    near = np.concatenate([np.nextafter(x, F32.type(0)), x, np.nextafter(x, F32.type(np.inf))])
    return np.concatenate([near, -near])


def values_and_ties(dtype):
    values = np.arange(8 if dtype == E2M1 else 128, dtype=U8).view(dtype).astype(F32)
    values = values[np.isfinite(values)]
    return np.concatenate([values, (values[1:] + values[:-1]) / 2])


def one_in_each_block(x, format):
    """At changing places, among zeros."""
    blocks = np.zeros((len(x), format.width), x.dtype)
    blocks[np.arange(len(x)), np.arange(len(x)) % format.width] = x
    return blocks


@each_format
@pytest.mark.parametrize("power", [0, -100, 90])
def test_values_round_to_the_nearest_and_ties_to_even(gpu, format, power):
    near = with_neighbours(values_and_ties(format.dtype))
    near = near[np.abs(near) <= format.largest]
    x = np.stack([np.roll(near, i) for i in range(format.width)], axis=-1)
    x[::2, 0] = x[1::2, -1] = format.largest
    whole = np.asarray(2.0**power, F32) if format is NVFP4 else None
    found = check(gpu, x * F32.type(2.0**power), format, whole)
    assert (found.blocks.astype(F64) == (1 if format is NVFP4 else 2.0**power)).all()


def test_the_ties_of_e2m1(gpu):
    x = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6], F32)
    assert quantize(gpu, x, MXFP4).values.tolist() == [0x20, 0x42, 0x64, 0xF6]


@pytest.mark.parametrize("format", MX_FORMATS, ids=str)
def test_a_scale_is_the_least_power_of_two_that_clips_nothing(gpu, format):
    limits = format.largest * np.exp2(np.arange(-135.0, 128))
    extremes = np.array([0, 2.0**-149, 2.0**-126, np.finfo(F32).max], F32)
    x = np.concatenate([with_neighbours(limits[limits < 2.0**128]), extremes])
    found = check(gpu, one_in_each_block(x, format), format)
    limit = found.blocks[:, 0].astype(F64) * format.largest
    is_least = found.blocks[:, 0].view(U8) == 0
    assert (np.abs(x) <= limit).all() and (is_least | (np.abs(x) > limit / 2)).all()


@pytest.mark.parametrize("format", MX_FORMATS, ids=str)
def test_every_given_scale(gpu, random, format):
    x = (random.standard_normal((256, 32)) * np.exp2(np.arange(-130.0, 126))[:, None]).astype(F32)
    x[:, :4] = 0, 1, np.finfo(F32).max, -(2.0**-149)
    check(gpu, x, format, np.arange(256, dtype=U8).view(E8M0)[:, None])


def test_the_scales_of_nvfp4_round_to_the_nearest_and_ties_to_even(gpu):
    x = with_neighbours(6 * values_and_ties(NVFP4.scale_dtype))
    x = one_in_each_block(x[np.abs(x) <= 2688], NVFP4)
    found = check(gpu, x, NVFP4)
    assert found.whole == 1 and set(found.blocks.view(U8).flat) == set(range(8, 127))
    check(gpu, x * F32.type(0.37), NVFP4)


@pytest.mark.parametrize("amax", [0, 2.0**-149, 1e-37, 1e-33, 1e-30, 1e30, np.finfo(F32).max])
def test_nvfp4_at_the_ends_of_float32(gpu, random, amax):
    x = random.uniform(-1, 1, (24, 32)) * np.exp2(-np.arange(24.0))[:, None]
    x[0, 0] = 1
    found = check(gpu, (x * amax).astype(F32), NVFP4)
    assert 0 < found.whole < np.inf and np.isfinite(found.blocks.astype(F32)).all()


@each_format
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_value(gpu, format, dtype):
    check(gpu, np.arange(1 << 16, dtype="u2").view(dtype).reshape(-1, 64), format)


@each_format
def test_a_gpu_without_fp8_gives_the_same_bytes(gpu, format):
    x = np.arange(1 << 16, dtype="u2").view(F16).reshape(-1, 64)
    with as_gpu((7, 5)):
        check(gpu, x, format)


@each_format
def test_float64_is_rounded_to_float32_first(gpu, format):
    x = np.zeros((2, 32), F64)
    x[0, :2] = format.largest * (1 + 2.0**-30), ml_dtypes.finfo(format.dtype).smallest_subnormal
    x[1, 0] = 1e300
    restored = reference.dequantized(format, *check(gpu, x, format))
    assert np.isfinite(restored[0]).all() and np.isnan(restored[1, 0])


def test_an_unusual_float32_of_nvfp4_gives_no_wrong_sign_and_hides_no_nan(gpu, random):
    x = drawn(random, (4, 64), F32)

    def restored(whole):
        return reference.dequantized(NVFP4, *quantize(gpu, x, NVFP4, np.asarray(whole, F32)))

    np.testing.assert_array_equal(restored(-0.5), restored(0.5))
    assert (restored(0) == 0).all() and np.isnan(restored(np.nan)).all()


@each_format
@pytest.mark.parametrize("shape", [(1, 4096), (16, 14336)], ids=str)
def test_a_few_rows_take_one_launch(emulated, format, shape):
    quantize(emulated, np.ones(shape, BF16), format)
    calls = emulated.emulation.calls
    assert calls["cuLaunchKernelEx"] + calls["cuLaunchKernel"] + calls["cuMemsetD8Async"] == 1
