"""Launches the tiled kernel, in the form that its tiling is for."""

from typing import Any

from ltbind._formats.elements import F32, I64
from ltbind._formats.scalings import SQUARES
from ltbind._kernels import microscales, tensor_maps
from ltbind._kernels.epilogue import TERMS, activation_number, code_of, epilogue_struct
from ltbind._kernels.multiplication import Multiplication
from ltbind._kernels.operands import W_ENCODINGS, X_ENCODINGS, shared_obstacle
from ltbind._kernels.scales import scale_layout
from ltbind._kernels.shared_memory import shared_limit
from ltbind._kernels.tensor_maps import TensorMap
from ltbind._kernels.tiled.tiling import (
    HopperTiling,
    Operands,
    Tiling,
    column_tiles,
    most_row_tiles,
    stages_of,
)
from ltbind._runtime.arrays.matrices import matrix_of
from ltbind._runtime.arrays.views import View
from ltbind._runtime.jit.launch import Defines, Kernel, Setter
from ltbind._runtime.jit.parameters import parameters_of
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.scalars import BOTH, Scalars

K_MULTIPLE = ALIGNMENT = 16  # of x and w, whose k is contiguous

_X_ROW_BYTES = 128  # of a box
_RUN = 8  # columns that a thread writes at once
_INDEX_LIMIT = 1 << 31  # the kernel counts tiles, and finds a batch's scales, in 32 bits


def obstacle(product: Multiplication, capability: tuple[int, int]) -> str | None:
    """Why the kernel cannot compute this product, dense or grouped, whatever its layout."""
    if why := shared_obstacle(product, capability, "the tiled kernel"):
        return why
    scale = product.b.coarse.scale
    if scale and scale.span.last - scale.span.first >= _INDEX_LIMIT:
        return "the weight's scales lie 2 GiB apart"
    if product.batch * (product.m // 16 + 1) * (product.n // 32 + 1) >= _INDEX_LIMIT:
        return "it could have 2^31 tiles"
    return microscales.obstacle(product, "the tiled kernel")


def add_tiled(builder: Builder, product: Multiplication, tiling: Tiling) -> None:
    """Plan a flat product that has no obstacle.

    Its operands are aligned and padded, and the scales of a are float32.
    """
    assert X_ENCODINGS.takes(product.a.encoding) and W_ENCODINGS.takes(product.b.encoding)
    device, operands = builder.device, Operands.of(product)
    stages = stages_of(tiling, operands, shared_limit(device))
    assert stages >= 2, f"{tiling} does not fit in shared memory"
    shared_bytes = tiling.shared_bytes(operands, stages)
    defines = _defines(product, tiling) | {"STAGES": stages, "SHARED_BYTES": shared_bytes}
    setters: list[Setter] = []
    blocks = most_row_tiles(tiling, product) * column_tiles(tiling, product)
    if isinstance(tiling, HopperTiling):
        file, name = "_kernels/tiled/hopper.cu", "tiled_hopper"
        setters.append(tensor_maps.setter(_maps(product, tiling)))
        if tiling.split > 1:  # a cluster takes one tile only
            assert tiling.split * tiling.step < product.k + tiling.step, "a part of k has no step"
            blocks *= tiling.split
        else:
            blocks = min(blocks, tiling.resident * device.sm_count)
    else:
        file, name = "_kernels/tiled/portable.cu", "tiled_portable"
        defines["WARP_ROWS"] = tiling.warp_rows
        if product.groups:  # most of the tiles that could be are not
            blocks = min(blocks, tiling.resident * device.sm_count)

    arrays = {
        "x": product.a.stored,
        "w": product.b.stored,
        "scale_x": product.a.scale,
        "scale_w": product.b.coarse.scale,
        "microscales": product.b.microscale,
        "target": product.d,
        "group_ends": product.groups,
        "gathered_rows": product.gathered_rows,
    }
    epilogue = epilogue_struct(parameters_of(file, name), product.epilogue, F32, BOTH, arrays)
    setters.append(epilogue.set_others)
    constants = _layouts(product) | {
        "epilogue": epilogue.constants,
        "batches": product.batch,
        "m": product.m,
        "n": product.n,
        "k": product.k,
        "column_tiles": column_tiles(tiling, product),
    }
    if product.epilogue.amax:
        elementwise.fill(builder, product.epilogue.amax)
    kernel = Kernel(device, file, name, defines, shared_bytes)
    note = f"Tiles of {tiling.rows} rows by {tiling.places} of the weight's"
    if tiling.split > 1:
        note += f", each summed in {tiling.split} parts"
    builder.add(kernel.step(blocks, tiling.threads, {}, constants, _all(setters)), f"{note}.")


def _defines(product: Multiplication, tiling: Tiling) -> Defines:
    """The macros that tile.cuh lists, but for those of shared memory."""
    epilogue = product.epilogue
    return {
        "X_CODE": product.dtype.code,
        "W_CODE": product.b.dtype.code,
        "MICRO_CODE": code_of(product.b.microscale),
        "TARGET_CODE": product.d.dtype.code,
        "SCALE_X_CODE": code_of(product.a.scale),
        "SCALE_W_CODE": code_of(product.b.coarse.scale),
        "C_CODE": code_of(epilogue.c),
        "BIAS_CODE": code_of(epilogue.bias),
        "RESIDUAL_CODE": code_of(epilogue.residual),
        "ACTIVATION": activation_number(epilogue.activation),
        "PLAIN": int(_is_plain(product)),
        "BLOCKED": int(product.has_coarse_blocks),
        "W_SCALE_ROWS": _rows_that_share_a_scale(product),
        "GROUPED": int(product.groups is not None),
        "ROWS": tiling.rows,
        "PLACES": tiling.places,
        "PANEL": tiling.panel,
        "TILES": tiling.tiles,
        "STEP": tiling.step,
        "SPLIT": tiling.split,
        "RESIDENT": tiling.resident,
    }


def _is_plain(product: Multiplication) -> bool:
    d, matrix = product.d, matrix_of(product.d)
    has_whole_runs = d.strides[2] == 1 and d.shape[2] % _RUN == 0
    is_aligned = matrix is not None and matrix.alignment == ALIGNMENT
    return has_whole_runs and is_aligned and product.epilogue.arrays.keys() <= {"bias"}


def _rows_that_share_a_scale(product: Multiplication) -> int:
    """16 spares a lane half its multiplications for block scales, and elsewhere gains nothing."""
    halves_are_aligned = not product.epilogue.is_gated or product.n // 2 % 16 == 0
    return 16 if product.b.mode is SQUARES and halves_are_aligned else 1


def _layouts(product: Multiplication) -> dict[str, Any]:
    """The parameters that say how the arrays lie in memory."""
    terms = product.epilogue.terms
    layouts: dict[str, Any] = {
        "x_strides": product.a.stored.steps,
        "w_strides": product.b.stored.steps,
        "target_strides": product.d.steps,
        "term_strides": [terms[name].steps if name in terms else () for name in TERMS],
        "scale_x_layout": scale_layout(product.a.scale, product.a.mode),
        "scale_w_layout": scale_layout(product.b.coarse.scale, product.b.coarse.mode),
        "micro_layout": microscales.layout(product.b),
    }
    if ends := product.groups:
        pitch = ends.steps[0] * ends.dtype.size
        layouts["groups"] = {"pitch": pitch, "count": ends.size, "is_wide": ends.dtype is I64}
    return layouts


def _maps(product: Multiplication, tiling: HopperTiling) -> dict[str, TensorMap]:
    w_rows = tiling.panel // 2 if product.epilogue.is_gated else tiling.places
    maps = {"w_map": _map(product.b.stored, w_rows, tiling.step // product.b.packing)}
    if product.groups is None:
        maps["x_map"] = _map(product.a.stored, tiling.rows, _X_ROW_BYTES // product.dtype.size)
    return maps


def _map(view: View, rows: int, k: int) -> TensorMap:
    """The copy engine wants a true stride for each axis, so batches that are the same are one."""
    matrix = matrix_of(view)
    assert matrix and matrix.row_major
    batch, *matrix_shape = view.shape
    shape = (batch if matrix.batch_stride else 1, *matrix_shape)
    strides = (matrix.batch_stride or matrix.ld, matrix.ld, 1)
    return tensor_maps.of_boxes(view._replace(shape=shape, strides=strides), (1, rows, k))


def _all(setters: list[Setter]) -> Setter:
    def set_all(parameters: Any, addresses: list[int], scalars: Scalars) -> None:
        for setter in setters:
            setter(parameters, addresses, scalars)

    return set_all
