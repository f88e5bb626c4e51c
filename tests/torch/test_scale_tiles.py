"""The scales of MXFP8 and NVFP4 are tiled as torchao tiles them for cuBLASLt."""

import numpy as np
import pytest

from tests.support.scale_tiles import SHAPES, tiled, tiles_of


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_bytes_are_those_of_torchao(emulated, torch, random, shape):
    formats = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scales = random.integers(1, 256, shape, np.uint8)
    theirs = formats.to_blocked(torch.from_numpy(scales)).numpy().ravel()
    np.testing.assert_array_equal(tiles_of(emulated, scales[None])[0], theirs)
    np.testing.assert_array_equal(tiled(scales), theirs)
