"""NumPy twins of ltbind's own kernels.

A twin takes a launch's macros and its struct, and returns the work to run or record. It computes
from those alone, and faults where the kernel would: on a misaligned access, a grid that leaves work
undone, or a macro that does not suit the struct. It must read every macro that the launch defines.
"""

from collections.abc import Callable
from typing import Any

from ltbind.testing._twins import (
    conv,
    dequantize,
    elementwise,
    few_rows,
    finish,
    gather,
    grouped,
    quantize,
    quantize_micro,
    rank,
    routing,
    sweep,
    tile_scales,
    tiled,
)
from ltbind.testing._twins.checks import Work
from ltbind.testing._twins.macros import Macros

# By the kernel's name.
TWINS: dict[str, Callable[[Macros, Any], Work]] = {
    "copy": elementwise.copy,
    "finish": finish.finish,
    "rank": rank.rank,
    "quantize": quantize.quantize,
    "quantize_transposed": quantize.quantize_transposed,
    "quantize_both": quantize.quantize_both,
    "quantize_micro": quantize_micro.quantize_micro,
    "quantize_micro_transposed": quantize_micro.quantize_micro_transposed,
    "dequantize": dequantize.dequantize,
    "dequantize_micro": dequantize.dequantize_micro,
    "few_rows": few_rows.few_rows,
    "tiled_hopper": tiled.tiled_hopper,
    "tiled_portable": tiled.tiled_portable,
    "list_tiles": grouped.list_tiles,
    "move_tiles": grouped.move_tiles,
    "collect_rows": grouped.collect_rows,
    "sort_pairs": routing.sort_pairs,
    "mix_rows": routing.mix_rows,
    "sweep": sweep.sweep,
    "tile_scales": tile_scales.tile_scales,
    "gather": gather.gather,
    "conv_depthwise": conv.conv_depthwise,
    "conv_tiled": conv.conv_tiled,
    "conv_hopper": conv.conv_hopper,
}
