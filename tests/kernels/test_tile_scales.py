"""The kernel that tiles the scales of MXFP8 and NVFP4. It runs on any GPU."""

import numpy as np
import pytest

from ltbind._kernels.tile_scales.launch import add_tiling, tiled_shape
from ltbind._runtime.jit import sources
from ltbind._runtime.plan.dispatcher import recent_dispatcher
from tests.support.scale_tiles import SHAPES, tiled, tiles_of


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_scale_lies_where_the_formula_says(gpu, random, batch, shape):
    scales = random.integers(1, 256, (batch, *shape), np.uint8)
    np.testing.assert_array_equal(tiles_of(gpu, scales), tiled(scales))


def test_the_scales_may_have_any_strides(gpu, random):
    scales = random.integers(1, 256, (2, 140, 24), np.uint8)
    shared = np.broadcast_to(scales[:1, :1], scales.shape)
    slices = scales[:, :, :6], scales[:, :, 1:9], scales[:, 3:, 4:], scales[:, ::2, ::3]
    for view in (*slices, scales.mT, scales[::-1, ::-1], scales[:, :, ::-1], shared):
        np.testing.assert_array_equal(tiles_of(gpu, view), tiled(view))


def plan_sealed(builder, _):
    add_tiling(builder, builder.views["out"], builder.views["scales"], builder.views["seal"])


@pytest.mark.parametrize("seal", [0, 1])
def test_a_seal_keeps_the_tiles_as_they_are(gpu, random, seal):
    scales = random.integers(1, 255, (1, 300, 24), np.uint8)
    out = gpu.poisoned(tiled_shape(scales.shape), np.uint8)
    sealed = recent_dispatcher(plan_sealed, None, ("scales", "seal", "out"))
    sealed.call([gpu.put(scales), gpu.put(np.full(4, seal, np.uint8)), out])
    np.testing.assert_array_equal(gpu.get(out).reshape(1, -1), 255 if seal else tiled(scales))


def test_it_keeps_the_library_from_starting_before_earlier_kernels_have_ended():
    text = sources.without_comments("_kernels/tile_scales/tile_scales.cu")
    body = text[text.index("EXPORTED struct Parameters") :]
    assert "let_next_kernel_start" not in body and "wait_for_earlier_kernels" not in body
