"""The tiled layout of MXFP8's and NVFP4's scales, by a formula and by ltbind's kernel."""

import numpy as np

from ltbind._formats.elements import U8
from ltbind._kernels.tile_scales.launch import add_tiling, tiled_shape
from ltbind._runtime.plan.dispatcher import recent_dispatcher

SHAPES = [(1, 1), (31, 3), (128, 4), (129, 5), (256, 8), (161, 90), (1000, 256)]


def tiled(scales):
    """The bytes of `scales[..., rows, blocks]` as `[..., tiles * 512]`, by each one's offset."""
    *batch, rows, blocks = scales.shape
    tiles_down, tiles_across = -(-rows // 128), -(-blocks // 4)
    r, c = np.ogrid[:rows, :blocks]
    tile = r // 128 * tiles_across + c // 4
    offsets = tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    result = np.zeros((*batch, tiles_down * tiles_across * 512), np.uint8)
    result[..., offsets] = scales.view(np.uint8)
    return result


def plan_tiling(builder, _):
    scales = builder.views["scales"]
    add_tiling(builder, builder.result(U8, tiled_shape(scales.shape)), scales)


def tiling():
    return recent_dispatcher(plan_tiling, None, ("scales",))


def tiles_of(gpu, scales):
    """What the kernel makes of `scales[batch, rows, blocks]`, in the shape that `tiled` gives."""
    tiles = tiling().call([gpu.put(scales)])
    return gpu.get(tiles).reshape(len(scales), -1)
