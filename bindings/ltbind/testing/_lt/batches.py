"""Pointer-array batches and grouped products, as the single products that they consist of."""

from collections.abc import Iterator
from dataclasses import replace

from ltbind.testing._gpu import Refusal
from ltbind.testing._lt import problem, rules
from ltbind.testing._lt.descriptors import GROUPED, STRIDED, Layout
from ltbind.testing._lt.problem import Problem
from ltbind.testing._memory import MemoryFault, read


def members(p: Problem, *arrays: int) -> Iterator[tuple[int, Problem, list[int]]]:
    """Each product with its index and its addresses of A, B, C and D. It reads device memory."""
    if p.d.batch_mode == STRIDED:
        yield 0, p, list(arrays)
        return
    for index in range(p.d.batch):
        a, b, c, d = (_layout(layout, index) for layout in p.layouts)
        if not d.rows or not d.cols:
            continue
        a_scale = _scale(p.desc.a_scale, p.desc.a_mode, index)
        b_scale = _scale(p.desc.b_scale, p.desc.b_mode, index)
        member = Problem(p.setting, replace(p.desc, a_scale=a_scale, b_scale=b_scale), a, b, c, d)
        try:
            rules.check_shapes(member)
            rules.check_strips(member)
        except Refusal as refusal:
            raise MemoryFault(f"in group {index}, {refusal.reason}") from None
        yield index, member, [array and pointer(array, index) for array in arrays]


def pointer(array: int, index: int) -> int:
    return int(read(array + 8 * index, "P"))


def _layout(layout: Layout, index: int) -> Layout:
    single = replace(layout, batch=1, batch_mode=STRIDED)
    if layout.batch_mode == GROUPED:
        single.rows = _size(layout.rows_array, layout.wide_sizes, index)
        single.cols = _size(layout.cols_array, layout.wide_sizes, index)
        single.ld = _size(layout.ld_array, layout.wide_ld, index)
    return single


def _size(array: int, wide: int, index: int) -> int:
    size: int = read(array + 8 * index, "q") if wide else read(array + 4 * index, "i")
    if size < 0:
        raise MemoryFault(f"group {index} has the size {size}")
    return size


def _scale(address: int, mode: int, index: int) -> int:
    """Even one scalar for each group is reached through an array of pointers."""
    return address if mode == problem.TENSOR else pointer(address, index)
