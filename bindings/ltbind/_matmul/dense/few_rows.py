"""Plans few_rows.cu, which multiplies a few rows by an 8-bit weight, with the whole epilogue."""

from typing import Any, NamedTuple

from ltbind._arrays.dtypes import F32, I8, NARROW
from ltbind._arrays.views import View, dense_strides, round_up
from ltbind._kernels.launch import Defines, Kernel, activation_number
from ltbind._kernels.parameters import parameters_of
from ltbind._matmul.epilogue import ABSENT
from ltbind._matmul.fitting import Fitter, Needs, matrix_of
from ltbind._matmul.product import Product, shares_b
from ltbind._matmul.quantizer import FORMATS
from ltbind._plan import elementwise
from ltbind._plan.builder import Builder
from ltbind._plan.scalars import UNIT, Scalars, in_c

_FILE = "few_rows.cu"
_NEEDS = Needs("the few-row kernel", (1, 1, 16), 16, (True, True))
_SPAN, _RUN = 128, 8
_MOST_QUANTISED_ROWS = 2
_MOST_QUANTISED = 1 << 15  # elements of x, which each block quantises for itself


class Tiling(NamedTuple):
    """The kernel's macros of these names, and the bytes that it prefetches of each row."""

    tiles: int
    row_tiles: int
    warps: int
    depth: int
    resident: int
    prefetch: int
    per_sm: int = 2


def tiling(builder: Builder, p: Product) -> Tiling:
    row_tiles = min(-(-p.m // 8), 4)
    tiles = 2 if p.batch * p.n >= 24 * builder.device.sm_count else 1
    return Tiling(tiles, row_tiles, 8, 1, 2, 2048)


def quantises_itself(p: Product) -> bool:
    """Whether the kernel should quantise a pending x, which saves a launch."""
    x = p.a.values.reshape((1, p.batch * p.m, p.k))
    if not (x and x.dtype.size == 2 and p.a.becomes in NARROW and shares_b(p)):
        return False
    matrix = matrix_of(x)
    readable = matrix and matrix.row_major and matrix.alignment == 16 and not p.k % 16
    return bool(readable) and x.shape[1] <= _MOST_QUANTISED_ROWS and x.size <= _MOST_QUANTISED


def add_few_rows(builder: Builder, p: Product) -> None:
    """Plan a flat product."""
    t, fit, epilogue = tiling(builder, p), Fitter(builder, p, _NEEDS), p.epilogue
    arrays: dict[str, View | None] = {
        "x": p.a.values if p.a.becomes else fit.a(),
        "w": fit.b(),
        "scale_x": p.a.scale,
        "scale_w": p.b.scale,
        "target": p.d,
        "addend": p.c,
        "bias": p.bias,
        "residual": epilogue.residual,
    }
    strides = {name: view.steps if view else (0, 0, 0) for name, view in arrays.items()}
    codes = {name: view.dtype.code if view else ABSENT for name, view in arrays.items()}
    defines: Defines = {name.upper(): value for name, value in t._asdict().items()}
    del defines["PREFETCH"], defines["PER_SM"]
    defines |= {
        "VALUE_CODE": p.dtype.code,
        "VALUE_IS_INT8": int(p.dtype is I8),
        "W_CODE": codes["w"],
        "SCALE_X_CODE": codes["scale_x"],
        "SCALE_W_CODE": codes["scale_w"],
        "TARGET_CODE": codes["target"],
        "BLOCKED": int(p.has_blocks),
    }
    threads, rows, pairs = 32 * t.warps, 8 * t.row_tiles, 8 * t.tiles
    sums_offset = p.m * p.k if p.a.becomes else 0
    shared_bytes = sums_offset + F32.size * t.warps * min(rows, p.m) * (2 * pairs + 8)
    if p.a.becomes:
        runs = p.m * round_up(p.k, _SPAN) // _RUN
        defines |= {"X_FORMAT": FORMATS[p.a.values.dtype], "HELD": -(-runs // threads)}
        defines["X_ROWS"] = p.m
        if not p.a.scale:  # where the kernel collects the largest magnitudes
            strides["scale_x"] = View(
                F32, counts := (1, *p.a.mode.counts(p.m, p.k)), dense_strides(counts)
            ).steps
    order = sorted(arrays, key=lambda x: parameters_of(_FILE, "few_rows").enumerators[x.upper()])
    row_blocks, column_blocks = -(-p.m // rows), -(-p.n // (2 * pairs))
    constants = {
        "stride": [strides[name] for name in order],
        "code": [codes[name] for name in order],
        "m": p.m,
        "n": p.n,
        "k": fit.k,
        "x_shift": p.a.mode.row_shift,
        "w_shift": p.b.mode.row_shift,
        "row_blocks": row_blocks,
        "column_blocks": column_blocks,
        "jobs": (jobs := p.batch * row_blocks * column_blocks),
        "sums_offset": sums_offset,
        "activation": activation_number(epilogue.activation),
        "prefetch_bytes": min(t.prefetch, fit.k),
        "alpha": 1,
    }
    if epilogue.amax:
        elementwise.fill(builder, epilogue.amax)
    kernel = Kernel(builder.device, _FILE, "few_rows", defines, shared_bytes, early=True)
    blocks = -(
        -jobs // -(-jobs // (t.per_sm * builder.device.sm_count))
    )  # so that all have as many
    builder.add(kernel.step(blocks, threads, arrays | epilogue.singles, constants, _set_scalars))


def _set_scalars(parameters: Any, addresses: list[int], scalars: Scalars) -> None:
    if scalars is not UNIT:
        in_c(scalars, F32)  # which raises if they do not fit
        parameters.alpha, parameters.beta = scalars
