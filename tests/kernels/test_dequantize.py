"""`dequantize` reads every value and scale of each format, in any layout."""

from contextlib import nullcontext

import numpy as np
import pytest

import ltbind
from scripts.posing import as_gpu
from tests.support import microscaled_reference as reference
from tests.support import reference as of_float_scales
from tests.support.microscaled_reference import E2M1, FORMATS, NVFP4
from tests.support.targets import BF16, E4M3, E5M2, F16, F32, I8, U8

each_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def assert_same(gpu, result, wide, dtype):
    """`wide` is rounded once. Zeros keep their signs."""
    result = gpu.get(result)
    assert result.dtype == dtype
    with np.errstate(all="ignore"):
        result, expected = result.astype(F32), wide.astype(dtype).astype(F32)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert (np.signbit(result) == np.signbit(expected))[expected == 0].all()


def check(gpu, format, values, blocks, whole=None, dtype=BF16):
    scale = gpu.put(blocks) if whole is None else (gpu.put(blocks), gpu.put(whole))
    result = ltbind.dequantize(gpu.put(values), scale, mode=format.mode, dtype=dtype)
    wide = reference.dequantized(format, values, blocks.view(format.scale_dtype), whole)
    assert_same(gpu, result, wide, dtype)


def drawn(random, format, shape):
    return reference.quantized(
        random.standard_normal(shape) * random.uniform(0, 2, shape) ** 9, format
    )


def transposed(x):
    return x.mT.copy().mT


def between_nans(x):
    """Unaligned too."""
    longer = np.full((*x.shape[:-1], x.shape[-1] + 2), 0xFF, U8).view(x.dtype)
    longer[..., 1:-1] = x
    return longer[..., 1:-1]


@each_format
@pytest.mark.parametrize(
    ("dtype", "capability"), [(BF16, None), (BF16, (7, 5)), (F16, None), (F32, None)], ids=str
)
def test_every_value_with_every_scale(gpu, format, dtype, capability):
    every_byte = np.arange(256, dtype=U8)
    values = np.tile(every_byte, (256, 1)).view(format.stored)
    k = 512 if format.dtype == E2M1 else 256
    blocks = every_byte[:, None] + every_byte[: k // format.width]
    whole = np.asarray(0.0123, F32) if format is NVFP4 else None
    with as_gpu(capability) if capability else nullcontext():
        check(gpu, format, values, blocks, whole, dtype)


@each_format
@pytest.mark.parametrize(
    "shape", [(2,), (5, 34), (3, 48), (2, 3, 5, 64), (9, 2880), (0, 32), (3, 0)], ids=str
)
def test_any_even_k(gpu, random, format, shape):
    check(gpu, format, *drawn(random, format, shape))


@each_format
@pytest.mark.parametrize("k", [96, 70])
@pytest.mark.parametrize("laid_out", [transposed, between_nans])
def test_any_strides(gpu, random, format, k, laid_out):
    values, blocks, whole = drawn(random, format, (2, 7, k))
    check(gpu, format, laid_out(values), laid_out(blocks), whole)


@pytest.mark.parametrize("shape", [None, (), (2,), (2, 7)], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_second_scale_of_nvfp4_is_absent_or_for_any_leading_axes(gpu, random, shape, dtype):
    values, blocks, _ = drawn(random, NVFP4, (2, 7, 64))
    whole = None if shape is None else random.uniform(0.1, 2, shape).astype(dtype)
    check(gpu, NVFP4, values, blocks, whole)


@pytest.mark.parametrize("mode", of_float_scales.MODES)
@pytest.mark.parametrize(("narrow", "dtype"), [(E4M3, F32), (I8, F32), (E5M2, F16)], ids=str)
def test_float_scales(gpu, random, mode, narrow, dtype):
    values, scale = of_float_scales.quantized(random.standard_normal((131, 270)), narrow, mode)
    result = ltbind.dequantize(gpu.put(values), gpu.put(scale), mode=mode, dtype=dtype)
    assert_same(gpu, result, of_float_scales.dequantized(values, scale, mode).astype(F32), dtype)
