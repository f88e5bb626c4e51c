"""The twin of tile_scales.cu."""

from typing import Any

import numpy as np

from ltbind.testing import _memory
from ltbind.testing._twins.checks import (
    WARP_SIZE,
    Work,
    ceil_div,
    current_launch,
    demand,
    demand_aligned,
    demand_threads,
)
from ltbind.testing._twins.macros import Macros


def tile_scales(macros: Macros, p: Any) -> Work:
    height, width = macros["TILE_ROWS"], macros["TILE_BLOCKS"]
    macros.expect("THREADS", current_launch().threads)
    demand_threads(p.tile_count * WARP_SIZE)
    batch, rest = divmod(p.tile_count, p.tiles_down * p.tiles_across)
    covers = (p.tiles_down, p.tiles_across) == (ceil_div(p.rows, height), ceil_div(p.blocks, width))
    demand(covers and not rest, "the tiles are not those of the scales")
    demand_aligned(16, p.tiles)
    demand_aligned(4, p.seal)
    if p.has_words:
        demand(p.block_stride == 1, "the blocks of a word are not contiguous")
        demand_aligned(width, p.scales, p.batch_stride, p.row_stride)

    def work() -> None:
        if p.seal and _memory.view(p.seal, "u4", (1,)).any():
            return
        strides = (p.batch_stride, p.row_stride, p.block_stride)
        scales = _memory.view(p.scales, "u1", (batch, p.rows, p.blocks), strides)
        padded = np.zeros((batch, p.tiles_down * height, p.tiles_across * width), np.uint8)
        padded[:, : p.rows, : p.blocks] = scales
        words_of_a_lane = height // WARP_SIZE
        shape = (batch, p.tiles_down, p.tiles_across, WARP_SIZE, words_of_a_lane, width)
        tiles = _memory.view(p.tiles, "u1", shape)
        by_word = padded.reshape(batch, p.tiles_down, words_of_a_lane, WARP_SIZE, -1, width)
        tiles[...] = np.einsum("bdwlac->bdalwc", by_word)

    return work
