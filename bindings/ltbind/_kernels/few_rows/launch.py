"""Plans few_rows.cu, which multiplies a few rows by a quantised weight, with the whole epilogue."""

from typing import Any

from ltbind._formats.elements import BF16, F16, F32, NARROW
from ltbind._kernels import microscales
from ltbind._kernels.epilogue import TERMS, code_of, epilogue_struct
from ltbind._kernels.factor import Factor
from ltbind._kernels.few_rows.tiling import (
    FILE,
    JobTiling,
    held_runs,
    launch_shared_bytes,
    struct_bytes,
    tiling_for,
)
from ltbind._kernels.grouped.launch import Tiles
from ltbind._kernels.multiplication import Multiplication
from ltbind._kernels.operands import W_ENCODINGS, X_ENCODINGS, shared_obstacle
from ltbind._kernels.scales import scale_layout
from ltbind._runtime.arrays.matrices import matrix_of
from ltbind._runtime.arrays.views import View, ceil_div, dense_strides
from ltbind._runtime.jit.launch import Defines, Kernel
from ltbind._runtime.jit.parameters import parameters_of
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.scalars import BOTH

K_MULTIPLE = ALIGNMENT = 16  # of x and w, whose k is contiguous

_MOST_QUANTISED_ROWS = 2
_MOST_QUANTISED = 1 << 14  # elements of x, which each block quantises for itself
_PREFETCHED = 1024  # bytes of each row, while the kernel before ends


def obstacle(product: Multiplication, capability: tuple[int, int]) -> str | None:
    """Why the kernel cannot compute this product, dense or grouped, whatever its layout."""
    kernel = "the few-row kernel"
    return shared_obstacle(product, capability, kernel) or microscales.obstacle(product, kernel)


def can_quantise(product: Multiplication) -> bool:
    """Whether the kernel should quantise a pending x, whose batches become rows.

    That saves a launch.
    """
    if not product.a.quantise_to or product.dtype not in NARROW:
        return False
    rows = product.batch * product.m
    x = product.a.stored.reshape((1, rows, product.k))
    if x is None or x.dtype not in (F16, BF16):
        return False
    matrix = matrix_of(x)
    if matrix is None or not matrix.row_major:
        return False
    is_aligned = matrix.alignment == ALIGNMENT and product.k % K_MULTIPLE == 0
    return is_aligned and rows <= _MOST_QUANTISED_ROWS and x.size <= _MOST_QUANTISED


def add_few_rows(builder: Builder, product: Multiplication, tiles: Tiles | None = None) -> None:
    """Plan a flat product that has no obstacle, and whose operands are aligned and padded.

    A grouped one has `tiles`, each of which stands in for a batch.
    """
    assert X_ENCODINGS.takes(product.a.multiplied_as) and W_ENCODINGS.takes(product.b.encoding)
    batch, m = (tiles.count, tiles.height) if tiles else (product.batch, product.m)
    tiling = tiling_for(builder.device, product, batch, m)
    row_blocks = ceil_div(m, tiling.rows)
    column_blocks = ceil_div(product.n, tiling.columns)
    jobs = batch * row_blocks * column_blocks
    turns = ceil_div(jobs, tiling.resident * builder.device.sm_count)
    blocks = ceil_div(jobs, turns)  # so that all have as many

    arrays = {
        "x": product.a.stored,
        "w": product.b.stored,
        "scale_x": product.a.scale,
        "scale_w": product.b.coarse.scale,
        "microscales": product.b.microscale,
        "target": product.d,
    }
    if tiles:
        arrays |= {
            "tile_groups": tiles.entry("GROUP"),
            "tile_tops": tiles.entry("TOP"),
            "tile_counts": tiles.entry("COUNT"),
            "tiles_used": tiles.entry("USED"),
        }
    parameters = parameters_of(FILE, "few_rows")
    epilogue = epilogue_struct(parameters, product.epilogue, F32, BOTH, arrays)
    constants = _layouts(product) | {
        "epilogue": epilogue.constants,
        "m": product.m,
        "n": product.n,
        "k": product.k,
        "row_blocks": row_blocks,
        "column_blocks": column_blocks,
        "jobs": jobs,
        "prefetch_bytes": min(_PREFETCHED, product.b.stored.shape[-1]),
    }
    if product.epilogue.amax:
        elementwise.fill(builder, product.epilogue.amax)
    defines = _defines(product, tiling, is_grouped=tiles is not None)
    kernel = Kernel(builder.device, FILE, "few_rows", defines, launch_shared_bytes(product, tiling))
    builder.add(kernel.step(blocks, tiling.threads, {}, constants, epilogue.set_others))


def _defines(product: Multiplication, tiling: JobTiling, *, is_grouped: bool) -> Defines:
    """The macros that job.cuh lists."""
    return {
        "TILES": tiling.tiles,
        "ROWS": tiling.rows,
        "WARPS": tiling.warps,
        "STAGES": tiling.stages,
        "RESIDENT": tiling.resident,
        "SHARED_BYTES": struct_bytes(product, tiling),
        "VALUE_CODE": product.dtype.code,
        "X_CODE": product.a.stored.dtype.code,
        "HELD": held_runs(product, tiling),
        "W_CODE": product.b.dtype.code,
        "MICRO_CODE": code_of(product.b.microscale),
        "SCALE_X_CODE": code_of(product.a.scale),
        "SCALE_W_CODE": code_of(product.b.coarse.scale),
        "TARGET_CODE": product.d.dtype.code,
        "X_BLOCK_WIDTH": product.a.mode.block.k,
        "W_BLOCK_WIDTH": product.b.coarse.mode.block.k,
        "GROUPED": int(is_grouped),
    }


def _layouts(product: Multiplication) -> dict[str, Any]:
    """The parameters that say how the arrays lie in memory."""
    terms = product.epilogue.terms
    return {
        "x_strides": product.a.stored.steps,
        "w_strides": product.b.stored.steps,
        "target_strides": product.d.steps,
        "term_strides": [terms[name].steps if name in terms else () for name in TERMS],
        "scale_x_layout": scale_layout(_scales_of_x(product.a), product.a.mode),
        "scale_w_layout": scale_layout(product.b.coarse.scale, product.b.coarse.mode),
        "micro_layout": microscales.layout(product.b),
    }


def _scales_of_x(x: Factor) -> View | None:
    """Those that the kernel measures lie in its shared memory, where they are dense."""
    if x.quantise_to and not x.scale:
        counts = x.mode.shape(x.shape)
        return View(F32, counts, dense_strides(counts))
    return x.scale
