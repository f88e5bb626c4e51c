"""cublasLtMatrixTransform: C = alpha op(A) + beta op(B)."""

from dataclasses import replace

import numpy as np

from ltbind.testing._driver.streams import submit_for_library
from ltbind.testing._gpu import Gpu, require
from ltbind.testing._lt.descriptors import Layout, TransformDesc
from ltbind.testing._lt.library import EXECUTION_FAILED, INVALID_VALUE, NOT_SUPPORTED, Handle
from ltbind.testing._lt.matrices import check_layout, load, shape_after, store
from ltbind.testing._memory import Array, view
from ltbind.testing._numbers import FP8, STORAGE, widen


def cublasLtMatrixTransform(gpu: Gpu, handle: int, desc_handle: int, *args: int) -> None:
    alpha, a, a_layout, beta, b, b_layout, c, c_layout, stream = args
    gpu.get(Handle, handle)
    desc, target = replace(gpu.get(TransformDesc, desc_handle)), replace(gpu.get(Layout, c_layout))
    check_layout("C", target)
    require(c, INVALID_VALUE, "C is null")
    for dtype in (desc.scale_type, target.dtype):
        require(dtype in STORAGE and dtype not in FP8, NOT_SUPPORTED, "unsupported types")

    def factor(address: int) -> Array:
        return widen(view(address, STORAGE[desc.scale_type], ()), desc.scale_type).copy()

    terms = []
    for name, weight, address, layout_handle, op in (
        ("A", alpha, a, a_layout, desc.op_a),
        ("B", beta, b, b_layout, desc.op_b),
    ):
        frozen = None if desc.pointer_mode or not weight else factor(weight)
        if not address and (not weight or frozen == 0):
            continue
        require(address and weight, INVALID_VALUE, f"{name} or its factor is null")
        layout = replace(gpu.get(Layout, layout_handle))
        check_layout(name, layout)
        matches = shape_after(layout, op) == (target.rows, target.cols)
        require(matches and layout.batch == target.batch, INVALID_VALUE, f"{name} and C differ")
        terms.append((weight, frozen, address, layout, op))

    def work() -> None:
        total = np.zeros((), np.int8)
        for weight, frozen, address, layout, op in terms:
            if value := factor(weight) if frozen is None else frozen:
                total = total + value * load(address, layout, op)
        store(c, target, total)

    submit_for_library(gpu, stream, work, 0, EXECUTION_FAILED)
