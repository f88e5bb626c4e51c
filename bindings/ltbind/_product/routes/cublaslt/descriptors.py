"""A problem's descriptors. Those that do not depend on m are shared by all row counts.

The library is column-major, so it computes the transpose: `d.mT = b @ a.mT`. Its A is our b, and
its B our a. Its bias, one for each row, is then ours for each column.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ltbind import lt
from ltbind._binding import unchecked
from ltbind._binding.library import faults
from ltbind._binding.marshal.dense.asking import Asker
from ltbind._formats.elements import C64, C128, F32, F64, I8
from ltbind._formats.scalings import MX, TENSORS
from ltbind._product.routes.cublaslt import modes
from ltbind._product.routes.cublaslt.problem import POINTERS, DenseProblem
from ltbind._runtime.arrays.matrices import StridedMatrix
from ltbind._runtime.bounded import BoundedDict
from ltbind._runtime.device.context import Device
from ltbind._runtime.plan import caches
from ltbind.descriptors import GroupedMatrixLayout, Handle, MatmulDesc, MatrixLayout

UNKNOWN_ADDRESS = 0
_EXAMPLE_ADDRESS = 4096  # for the heuristic, which reads only a pointer's alignment
_ROW_COUNTS = 8192  # for which a band's layouts are kept


def handle_of(device: Device) -> Handle:
    return device.once("cuBLASLt", lambda: device.adopt(Handle()))


def new_layout(
    device: Device, matrix: StridedMatrix, rows: int, columns: int, batch: int = 1
) -> MatrixLayout:
    """A row-major matrix is described as its transpose, which is column-major."""
    if matrix.row_major:
        rows, columns = columns, rows
    layout = device.adopt(MatrixLayout(matrix.dtype.code, rows, columns, matrix.ld))
    if batch > 1:
        layout.batch_count = batch
        layout.strided_batch_offset = matrix.batch_stride
    return layout


def layout_of(
    device: Device,
    matrix: StridedMatrix,
    rows: int,
    columns: int,
    batch: int,
    *,
    apart: bool = False,
) -> MatrixLayout:
    """Equal layouts are one object, unless one is asked for `apart`."""
    stored = (columns, rows) if matrix.row_major else (rows, columns)
    key = (MatrixLayout, matrix.dtype, stored, matrix.ld, batch, matrix.batch_stride, apart)
    layout: MatrixLayout = caches.SHARED.once(
        key, lambda: new_layout(device, matrix, rows, columns, batch)
    )
    return layout


class ProblemLayouts(NamedTuple):
    """By our names, in the library's order."""

    b: MatrixLayout
    a: MatrixLayout
    c: MatrixLayout
    d: MatrixLayout


@dataclass(slots=True)
class RowLayouts:
    """The layouts that depend on the row count, with the addresses that a launch passes."""

    a: MatrixLayout
    d: MatrixLayout
    address_of_a: int
    address_of_d: int

    @staticmethod
    def of(a: MatrixLayout, d: MatrixLayout) -> "RowLayouts":
        return RowLayouts(a, d, int(a), int(d))


class SharedDescriptors:
    """What the problems that differ only in m have in common. Get it from `shared_descriptors`."""

    def __init__(self, device: Device, problem: DenseProblem) -> None:
        self.handle = handle_of(device)
        self.compute_type = _compute_type(problem, device)
        self.layout_b = layout_of(device, problem.b, problem.n, problem.k, problem.batch)
        self.layouts_by_rows: BoundedDict[int, RowLayouts] = BoundedDict(_ROW_COUNTS)  # for bands
        attributes = _attributes(problem, device)

        def new_desc() -> MatmulDesc:
            desc = MatmulDesc(self.compute_type, problem.scalar_dtype.code, **attributes)
            return device.adopt(desc)

        # Launches write their pointers into a descriptor that the heuristic never sees.
        self.desc = new_desc()
        self.launch_desc = new_desc() if problem.pointers else self.desc
        self.written_addresses = {pointer.name: UNKNOWN_ADDRESS for pointer in problem.pointers}
        self.lock = threading.Lock()  # cffi releases the GIL between that writing and the launch
        self.address_cell = lt.ffi.new("uintptr_t *")  # the library reads an attribute from memory
        raw_desc = lt.ffi.cast("cublasLtMatmulDesc_t", int(self.launch_desc))
        self.set_attribute = partial(lt.raw.cublasLtMatmulDescSetAttribute, raw_desc)
        self.matmul = unchecked.cublaslt.by_address("cublasLtMatmul")

    def asker(
        self, problem: DenseProblem, layouts: Sequence[MatrixLayout | GroupedMatrixLayout]
    ) -> Asker:
        """The library's own answers: `lt` would repair them unseen, and `explain()` must know."""
        types = (
            self.compute_type,
            problem.scalar_dtype.code,
            problem.b.dtype.code,
            problem.a.dtype.code,
            problem.c.dtype.code,
            problem.d.dtype.code,
        )
        return Asker(self.handle, self.desc, layouts, types)


def shared_descriptors(device: Device, problem: DenseProblem) -> SharedDescriptors:
    one_row = problem.with_rows(1)
    shared: SharedDescriptors = caches.SHARED.once(
        (device, one_row), lambda: SharedDescriptors(device, one_row)
    )
    return shared


class ProblemDescriptors:
    """All descriptors of one problem."""

    def __init__(self, device: Device, problem: DenseProblem) -> None:
        self.device, self.problem = device, problem
        self.shared = shared_descriptors(device, problem)
        m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
        # To the library, one layout for c and d stands for a product in place.
        c = layout_of(device, problem.c, m, n, batch, apart=problem.has_c)
        d = layout_of(device, problem.d, m, n, batch)
        a = layout_of(device, problem.a, m, k, batch)
        self.layouts = ProblemLayouts(self.shared.layout_b, a, c, d)

    @property
    def asker(self) -> Asker:
        return self.shared.asker(self.problem, self.layouts)


def _attributes(problem: DenseProblem, device: Device) -> dict[str, Any]:
    """The keywords of the problem's `MatmulDesc`."""
    attributes: dict[str, Any] = {
        "transa": lt.Operation.T if problem.b.row_major else lt.Operation.N,
        "transb": lt.Operation.N if problem.a.row_major else lt.Operation.T,
        "epilogue": _epilogue(problem),
    }
    if problem.scalars_on_device:
        attributes["pointer_mode"] = lt.PointerMode.DEVICE
    if problem.has_pointer("aux"):
        attributes["epilogue_aux_ld"] = problem.n
    if problem.fast_accum and not problem.has_float16_sums:  # which the compute type asks for
        attributes["fast_accum"] = 1
    if problem.bias and problem.a.dtype.bits <= 8:
        attributes["bias_data_type"] = problem.bias.code
    if problem.bias_stride:
        attributes["bias_batch_stride"] = problem.bias_stride
    if problem.modes != TENSORS:
        mode_of_a, mode_of_b = problem.modes
        attributes |= modes.attribute(mode_of_b, "a") | modes.attribute(mode_of_a, "b")
    if is_marked_for_the_heuristic(problem, device):
        attributes["alpha_vector_batch_stride"] = 1  # which is in its key, and otherwise unused
    for pointer in problem.pointers:
        attributes[POINTERS[pointer.name]] = _EXAMPLE_ADDRESS + pointer.alignment
    return attributes


def is_marked_for_the_heuristic(problem: DenseProblem, device: Device) -> bool:
    return MX in problem.modes and faults.MXFP8_HEURISTIC.affects(device.capability)


def _epilogue(problem: DenseProblem) -> lt.Epilogue:
    """The library's enumerators are made of the activations' names, such as GELU_AUX_BIAS."""
    words = []
    if activation := problem.activation:
        words.append(activation.name.upper())
        writes_aux = problem.has_pointer("aux") and not activation.slope_of
        if writes_aux:
            words.append("AUX")
    if problem.bias:
        words.append("BIAS")
    return lt.Epilogue["_".join(words)] if words else lt.Epilogue.DEFAULT


def _compute_type(problem: DenseProblem, device: Device) -> lt.ComputeType:
    dtype = problem.a.dtype
    if dtype is I8:
        return lt.ComputeType.COMPUTE_32I
    if dtype in (F64, C128):
        return lt.ComputeType.COMPUTE_64F
    if problem.has_float16_sums:
        return lt.ComputeType.COMPUTE_16F
    if problem.tf32:
        return lt.ComputeType.COMPUTE_32F_FAST_TF32
    # The library reads the variable when it starts, and the heuristic picks alike for both types.
    if dtype in (F32, C64) and faults.TF32_OVERRIDE.affects(device.capability):
        return lt.ComputeType.COMPUTE_32F_PEDANTIC
    return lt.ComputeType.COMPUTE_32F
