"""What routes rely on for microscaled operands: `inputs.converted` and `add_dequantize`."""

import numpy as np
import pytest

from ltbind._formats import elements, encodings
from ltbind._formats.encodings import Encoding
from ltbind._kernels.dequantize.launch import add_dequantize
from ltbind._kernels.epilogue import NO_EPILOGUE
from ltbind._kernels.factor import Factor
from ltbind._product import inputs
from ltbind._product.product import Product
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.dispatcher import recent_dispatcher
from tests.support import microscaled_reference as reference
from tests.support.microscaled_reference import MXFP4, MXFP8, NVFP4
from tests.support.targets import BF16, E4M3, F32, U8

ENCODINGS = {MXFP8: encodings.MXFP8, MXFP4: encodings.MXFP4, NVFP4: encodings.NVFP4}


def planned(gpu, planner, encoding, **arrays):
    """The planner gives views, which are copied into the results."""

    def plan(builder, _):
        for view in planner(builder, encoding):
            elementwise.copy(builder, builder.result(view.dtype, view.shape), view)

    results = recent_dispatcher(plan, None, tuple(arrays)).call([*map(gpu.put, arrays.values())])
    return [*map(gpu.get, results if isinstance(results, tuple) else [results])]


def converted(builder, encoding):
    x, *calibrated = builder.views.values()
    a = Factor(x, Encoding(x.dtype), tuple(calibrated), quantise_to=encoding)
    a = inputs.converted(builder, Product(a, a, x, NO_EPILOGUE, None)).a
    assert a.encoding == encoding and a.quantise_to is None and a.shape == x.shape
    assert a.stored.is_dense() and a.microscale.is_dense()
    return a.stored, *a.scales


@pytest.mark.parametrize("format", ENCODINGS, ids=str)
@pytest.mark.parametrize("shape", [(5, 64), (2, 3, 5, 38), (4, 0)], ids=str)
def test_a_pending_input_is_quantised(gpu, random, format, shape):
    x = random.standard_normal(shape).astype(BF16)
    values, blocks, *whole = planned(gpu, converted, ENCODINGS[format], x=x)
    expected = reference.quantized(x, format)
    np.testing.assert_array_equal(values.view(U8), expected.values.view(U8))
    np.testing.assert_array_equal(blocks.view(U8), expected.blocks.view(U8))
    if format is NVFP4:
        np.testing.assert_array_equal(whole[0], np.full((*shape[:-2], 1, 1), expected.whole))


@pytest.mark.parametrize("k", [32, 0])
def test_a_calibrated_scale_is_the_float32_of_nvfp4(gpu, random, k):
    x, scale = random.standard_normal((2, 5, k)).astype(BF16), np.full((1, 1, 1), 0.0007, BF16)
    values, _, whole = planned(gpu, converted, encodings.NVFP4, x=x, scale=scale)
    np.testing.assert_array_equal(values, reference.quantized(x, NVFP4, scale).values)
    np.testing.assert_array_equal(whole, np.full((2, 1, 1), scale.astype(F32)), strict=True)


def dequantised(builder, encoding):
    values, *scales = builder.views.values()
    return [add_dequantize(builder, Factor(values, encoding, tuple(scales)), elements.F32)]


@pytest.mark.parametrize("k", [0, 16, 34])
def test_padding_has_no_blocks_and_each_batch_a_scale(gpu, random, k):
    values, blocks, _ = reference.quantized(random.standard_normal((1, 5, k)), NVFP4)
    padded = np.zeros((1, 5, 48), U8)
    padded[..., : k // 2] = values
    before_nans = np.full((1, 5, 6), np.nan, E4M3)
    before_nans[..., : blocks.shape[-1]] = blocks
    shared = [np.broadcast_to(x, (2, *x.shape[1:])) for x in (padded, before_nans)]
    whole = np.array([0.5, 3], F32).reshape(2, 1, 1)
    arrays = {"values": shared[0], "blocks": shared[1][..., : blocks.shape[-1]], "whole": whole}
    (wide,) = planned(gpu, dequantised, encodings.NVFP4, **arrays)
    expected = np.zeros((2, 8, 96), F32)
    expected[:, :5, :k] = reference.dequantized(NVFP4, values, blocks, whole[..., 0])
    np.testing.assert_array_equal(wide, expected)
