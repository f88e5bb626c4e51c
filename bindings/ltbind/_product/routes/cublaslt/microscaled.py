"""The scales of MXFP8 and NVFP4 as cuBLASLt takes them: the blocks' in tiles, the rest in alpha."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ltbind._binding.library.type_rules import SCALE_TILE_ROWS
from ltbind._formats.elements import F32
from ltbind._formats.scalings import NV, Scaling
from ltbind._kernels.factor import Factor
from ltbind._kernels.finish.launch import finish
from ltbind._kernels.tile_scales.launch import add_tiling, tiled_shape
from ltbind._product.product import Product
from ltbind._runtime.arrays.views import View, ceil_div
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.scalars import ONLY_ALPHA


def title(mode: Scaling) -> str:
    return "NVFP4" if mode is NV else "MXFP8"


def packed(codes: NDArray[Any]) -> NDArray[np.uint8]:
    """The bytes of e2m1 values, given the bits of each."""
    return np.asarray(codes[..., ::2] | codes[..., 1::2] << 4, np.uint8)


def alpha_with_scales(builder: Builder, product: Product) -> View | None:
    """alpha times the float32 scales of NVFP4, if it has any. The library has no other place.

    Because of faults.EARLY_SCALARS, the tiling of a's scales must come after this.
    """
    scales = [scale for factor in (product.a, product.b) for scale in factor.coarse.scales]
    if not scales:
        return None
    why = "cuBLASLt takes NVFP4's float32 scales only as a part of alpha"
    builder.extra("multiply alpha by the float32 scales", why, "Use ltbind.lt")
    alpha = builder.scratch(F32, (1, 1, 1))
    other = scales[1] if len(scales) > 1 else None
    finish(builder, alpha, scales[0], scale_a=other, applies=ONLY_ALPHA)
    return alpha


def tiles(builder: Builder, factor: Factor) -> View:
    """Those of a flat factor's microscale. Their zeros also serve the operand's padding."""
    scale = factor.microscale
    assert scale
    if kept := _kept_tiles(factor, scale):
        return kept._replace(dtype=scale.dtype)
    why = "cuBLASLt reads it in tiles of 128 rows by 4 blocks"
    builder.extra(f"tile the scale of {factor.name}", why, "Use ltbind.lt")
    view = builder.scratch(scale.dtype, tiled_shape(scale.shape))
    add_tiling(builder, view, scale)
    return view


def _kept_tiles(factor: Factor, scale: View) -> View | None:
    """A layer's own, if the scale is still some rows of theirs that make up whole tiles."""
    if factor.tiled is None:
        return None
    source, kept = factor.tiled
    all_rows, row_stride = source.shape[0], source.steps[0]
    batch, rows, _ = scale.shape
    start = (scale.offset - source.offset) // row_stride if row_stride else 0
    is_part = scale.slot == source.slot and 0 <= start < all_rows and batch == 1
    ends_a_tile = start + rows == all_rows or rows % SCALE_TILE_ROWS == 0
    if not (is_part and ends_a_tile and start % SCALE_TILE_ROWS == 0):
        return None
    part = kept.narrow(0, start // SCALE_TILE_ROWS, ceil_div(rows, SCALE_TILE_ROWS))
    return part.regroup((1, *part.shape))
