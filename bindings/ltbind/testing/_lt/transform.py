"""cublasLtMatrixTransform: C = alpha op(A) + beta op(B)."""

from dataclasses import replace

import numpy as np

from ltbind.testing._driver.streams import submit_for_library
from ltbind.testing._gpu import Gpu, require
from ltbind.testing._lt.descriptors import Layout, TransformDesc
from ltbind.testing._lt.library import EXECUTION_FAILED, INVALID_VALUE, NOT_SUPPORTED, Handle
from ltbind.testing._lt.matrices import (
    COL4_4R2_8C,
    COL32,
    least_ld,
    load,
    require_plain,
    shape_after,
    store,
)
from ltbind.testing._memory import Array, MemoryFault, view
from ltbind.testing._numbers import BF16, C64, C128, F16, F32, F64, I8, I32, STORAGE, widen

# Source, target and scale type.
_TYPES = {
    *((t, t, t) for t in (F16, BF16, F32, F64, C64, C128, I32)),
    *((t, t, F32) for t in (F16, BF16, I8, I32)),
    *((*pair, F32) for t in (F16, BF16) for pair in ((t, F32), (F32, t))),
}


def _check_kernel(scale_type: int, source: Layout, target: Layout) -> None:
    known = (source.dtype, target.dtype, scale_type) in _TYPES
    require(known, NOT_SUPPORTED, "no kernel has these types")
    for layout in source, target:
        last = {I8: COL4_4R2_8C}.get(layout.dtype, COL32)
        require(layout.order <= last, NOT_SUPPORTED, "no kernel has this order for this type")
        if layout.ld < least_ld(layout):
            raise MemoryFault(
                f"ld {layout.ld} makes lines overlap, which the library does not check"
            )


def cublasLtMatrixTransform(gpu: Gpu, handle: int, desc_handle: int, *args: int) -> None:
    alpha, a, a_layout, beta, b, b_layout, c, c_layout, stream = args
    gpu.get(Handle, handle)
    desc, target = replace(gpu.get(TransformDesc, desc_handle)), replace(gpu.get(Layout, c_layout))
    require_plain(target)
    require(c, INVALID_VALUE, "C is null")
    require(desc.scale_type in STORAGE, NOT_SUPPORTED, "unsupported scale type")

    def factor(address: int) -> Array:
        return widen(view(address, STORAGE[desc.scale_type], ()), desc.scale_type).copy()

    terms = []
    for name, weight, address, layout_handle, op in (
        ("A", alpha, a, a_layout, desc.op_a),
        ("B", beta, b, b_layout, desc.op_b),
    ):
        frozen = None if desc.pointer_mode or not weight else factor(weight)
        if not weight or frozen == 0:
            continue
        layout = replace(gpu.get(Layout, layout_handle))
        require_plain(layout)
        matches = shape_after(layout, op) == (target.rows, target.cols)
        require(matches and layout.batch == target.batch, INVALID_VALUE, f"{name} and C differ")
        terms.append((weight, frozen, address, layout, op))

    for *_, layout, _ in terms:
        _check_kernel(desc.scale_type, layout, target)

    def work() -> None:
        total = np.zeros((), np.int8)
        for weight, frozen, address, layout, op in terms:
            if value := factor(weight) if frozen is None else frozen:
                total = total + value * load(address, layout, op)
        if target.dtype in (I8, I32):  # truncated and wrapped, as by a C cast
            total = total.astype(np.int64).astype(STORAGE[target.dtype])
        store(c, target, total)

    submit_for_library(gpu, stream, work, 0, EXECUTION_FAILED)
