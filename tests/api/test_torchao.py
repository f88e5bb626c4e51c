"""On float32 data, `quantize` gives torchao's bytes.

torchao computes on the CPU, and ltbind in the emulator, so a GPU machine need not have torchao.
There, tests/kernels/test_quantize_micro.py holds the kernels to the reference that is checked here.
"""

import numpy as np
import pytest

import ltbind
from tests.support import microscaled_reference as reference
from tests.support.microscaled_reference import MX_FORMATS, MXFP4, MXFP8, NVFP4
from tests.support.targets import F32, U8


@pytest.fixture
def mx(torch):
    return pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")


@pytest.fixture
def nvfp4(torch):
    return pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")


def gaussian(random):
    return random.standard_normal((256, 1024))


def of_many_sizes(random):
    """Many blocks get NVFP4's least scale."""
    return gaussian(random) * np.exp2(random.uniform(-30, 10, (256, 32))).repeat(32, axis=1)


def with_ties(random):
    return random.integers(-24, 25, (256, 1024)) * np.exp2(random.integers(-4, 4, (256, 1)))


each_draw = pytest.mark.parametrize("draw", [gaussian, of_many_sizes, with_ties])


def assert_same_bytes(torch, ours, theirs):
    for array, tensor in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(array.view(U8), tensor.view(torch.uint8).numpy(), strict=True)


def to_mx(torch, mx, x, format):
    dtype = torch.float4_e2m1fn_x2 if format is MXFP4 else getattr(torch, format.dtype.name)
    blocks, values = mx.to_mx(torch.from_numpy(x), dtype, 32, mx.ScaleCalculationMode.RCEIL)
    return values, blocks


@each_draw
@pytest.mark.parametrize("format", MX_FORMATS, ids=str)
def test_mx(emulated, torch, mx, random, draw, format):
    x = draw(random).astype(F32)
    theirs = to_mx(torch, mx, x, format)
    assert_same_bytes(torch, ltbind.quantize(x, format.dtype, mode="1x32"), theirs)
    assert_same_bytes(torch, reference.quantized(x, format)[:2], theirs)


def test_where_a_logarithm_rounds_down_the_scale_still_clips_nothing(emulated, torch, mx):
    """On the CPU, torchao takes ceil(log2(...)) in float32. On Blackwell it rounds up, as we do."""
    x = np.full((1, 32), np.nextafter(F32.type(448 * 2.0**-20), F32.type(1)))
    _, ours = ltbind.quantize(x, "e4m3", mode="1x32")
    _, theirs = to_mx(torch, mx, x, MXFP8)
    assert (ours.astype(F32).item(), theirs.float().item()) == (2.0**-19, 2.0**-20)


@each_draw
@pytest.mark.parametrize("given", [None, 0.0003, 0.5], ids=str)
def test_nvfp4(emulated, torch, nvfp4, random, draw, given):
    x = draw(random).astype(F32)
    tensor = torch.from_numpy(x)
    if given is None:
        their_whole = nvfp4.per_tensor_amax_to_scale(tensor.abs().max())
    else:
        given, their_whole = np.asarray(given, F32), torch.tensor(given)
    theirs = nvfp4.nvfp4_quantize(tensor, 16, their_whole)
    values, (blocks, whole) = ltbind.quantize(x, "e2m1", mode="1x16", scale=given)
    assert whole.item() == their_whole.item()
    assert_same_bytes(torch, (blocks, values), theirs)
    expected = reference.quantized(x, NVFP4, given)
    assert_same_bytes(torch, (expected.blocks, expected.values), theirs)
