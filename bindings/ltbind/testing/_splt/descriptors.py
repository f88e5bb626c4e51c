"""cuSPARSELt's descriptors, and which of them version 0.8 accepts on an H100."""

import math
from dataclasses import dataclass, replace
from functools import partial

from ltbind.testing import _attributes
from ltbind.testing._attributes import attribute
from ltbind.testing._gpu import Gpu, NotEmulated, require
from ltbind.testing._memory import Array, view
from ltbind.testing._numbers import BF16, E4M3, E5M2, F16, F32, FP8, I8, I32, STORAGE
from ltbind.testing._setting import HOPPER
from ltbind.testing._splt.library import (
    INVALID_VALUE,
    NOT_SUPPORTED,
    Handle,
    Struct,
    destroy,
    find,
    place,
)

COL, ROW = 1, 2
COMPUTE_32I, COMPUTE_16F, COMPUTE_32F = range(3)
# Some float16 products have more configurations. The last of them, from FIRST_FRAGILE on, trap
# unless the operand was compressed through the plan.
_CONFIGS, FIRST_FRAGILE, _FLOAT16_CONFIGS = 20, 36, 52
_LISTING_MS = 400  # what listing those costs

# A and B, C, D, compute type.
_TYPES = {
    (F16, F16, F16, COMPUTE_16F),
    *((t, t, t, COMPUTE_32F) for t in (F16, BF16, F32)),
    *((I8, out, out, COMPUTE_32I) for out in (I8, I32, F16, BF16)),
    *((t, out, out, COMPUTE_32F) for t in FP8 for out in (F16, BF16, F32)),
    *((t, c, t, COMPUTE_32F) for t in FP8 for c in (F16, BF16)),
}


@dataclass
class Matrix(Struct):
    kind = "sparse_matrix"
    rows: int
    cols: int
    ld: int
    dtype: int
    order: int
    structured: bool
    transposed: bool | None = None  # whether k runs down its columns, once a product has used it
    batch: int = attribute(0, "i", 1)
    batch_stride: int = attribute(1, "q")

    @property
    def span(self) -> int:
        return self.ld * (self.cols if self.order == COL else self.rows)

    def check(self, gpu: Gpu, name: str, value: float) -> None:
        valid = value > 0 if name == "batch" else value == 0 or value >= self.span
        require(valid, INVALID_VALUE)

    def shape_after(self, op: int) -> tuple[int, int]:
        return (self.cols, self.rows) if op else (self.rows, self.cols)

    def stored(self, address: int, transposed: bool = False) -> Array:
        """As [batch, rows, cols]; a batch stride of 0 gives one matrix."""
        steps = (1, self.ld) if self.order == COL else (self.ld, 1)
        shape = (self.batch if self.batch_stride else 1, self.rows, self.cols)
        array = view(address, STORAGE[self.dtype], shape, (self.batch_stride, *steps))
        return array.swapaxes(1, 2) if transposed else array


@dataclass
class Matmul(Struct):
    kind = "sparse_matmul_desc"
    op_a: int
    op_b: int
    matrices: tuple[int, ...]  # the addresses of the descriptors of A, B, C and D
    compute: int
    relu: int = attribute(0, "i")
    relu_bound: float = attribute(1, "f", 3.4028234663852886e38)
    relu_threshold: float = attribute(2, "f")
    gelu: int = attribute(3, "i")
    gelu_scaling: float = attribute(4, "f", 1)
    alpha_vector: int = attribute(5, "i")
    beta_vector: int = attribute(6, "i")
    bias_stride: int = attribute(7, "q")
    bias: int = attribute(8, "P")
    sparse_pointer: int = attribute(9, "P")

    def operands(self, gpu: Gpu) -> list[Matrix]:
        return [replace(find(gpu, Matrix, address)) for address in self.matrices]

    def check(self, gpu: Gpu, name: str, value: float) -> None:
        a, _, _, d = self.operands(gpu)
        if name.endswith("_vector"):
            require(a.dtype == I8, NOT_SUPPORTED)
        elif name.startswith("gelu"):
            require(d.dtype in (I8, *FP8) or (a.dtype in FP8 and d.dtype == BF16), INVALID_VALUE)
        elif name == "bias_stride":
            require(value == 0 or value >= d.rows, INVALID_VALUE)
        require(not math.isnan(value), INVALID_VALUE)


@dataclass
class Selection(Struct):
    kind = "sparse_alg_selection"
    config: int = attribute(0, "i")
    config_count: int = attribute(1, "i", _CONFIGS, writable=False)
    iterations: int = attribute(2, "i", 5)
    split_k: int = attribute(3, "i", -1)
    split_k_mode: int = attribute(4, "i", 1)
    split_k_buffers: int = attribute(5, "i")

    def check(self, gpu: Gpu, name: str, value: float) -> None:
        allowed = {
            "config": range(self.config_count),
            "split_k": (-1, 1),
            "split_k_mode": (1, 2),
            "split_k_buffers": (0,),
        }
        require(name not in allowed or value in allowed[name], INVALID_VALUE)


def _init_matrix(structured: bool, gpu: Gpu, handle: int, address: int, *args: int) -> None:
    rows, cols, ld, aligned, dtype, order = args[:6]
    find(gpu, Handle, handle)
    require(order in (COL, ROW) and not any(args[6:]), INVALID_VALUE)
    require(dtype in (F16, BF16, F32, I8, I32, E4M3, E5M2), INVALID_VALUE)
    require(min(rows, cols) > 0 and ld >= (rows if order == COL else cols), INVALID_VALUE)
    require(aligned and aligned % 16 == 0, NOT_SUPPORTED)
    unit = (32 if structured else 16) // STORAGE[dtype].itemsize
    require(rows % unit == cols % unit == ld % unit == 0, NOT_SUPPORTED)
    matrix = Matrix(rows, cols, ld, dtype, order, structured)
    matrix.batch_stride = matrix.span
    place(gpu, address, matrix)


def cusparseLtMatmulDescriptorInit(gpu: Gpu, handle: int, address: int, *args: int) -> None:
    find(gpu, Handle, handle)
    desc = Matmul(args[0], args[1], args[2:6], args[6])
    a, b, c, d = desc.operands(gpu)
    require(desc.op_a in (0, 1) and desc.op_b in (0, 1), INVALID_VALUE)
    require(a.structured != b.structured and not c.structured and not d.structured, INVALID_VALUE)
    (m, k), (k_b, n) = a.shape_after(desc.op_a), b.shape_after(desc.op_b)
    require(k == k_b and (m, n) == (c.rows, c.cols) == (d.rows, d.cols), INVALID_VALUE)
    require(a.batch == b.batch == c.batch, INVALID_VALUE)
    require((c.ld, c.order) == (d.ld, d.order), NOT_SUPPORTED)
    require(a.dtype == b.dtype, NOT_SUPPORTED)
    require((a.dtype, c.dtype, d.dtype, desc.compute) in _TYPES, NOT_SUPPORTED)
    first_with_fp8 = (8, 9) if gpu.setting.cusparselt >= (0, 8) else HOPPER
    require(a.dtype not in FP8 or gpu.setting.capability >= first_with_fp8, NOT_SUPPORTED)
    if STORAGE[a.dtype].itemsize == 1:
        require((a.order == ROW) != desc.op_a and (b.order == COL) != desc.op_b, NOT_SUPPORTED)
    structured = find(gpu, Matrix, desc.matrices[b.structured])
    structured.transposed = bool(desc.op_a) if a.structured else not desc.op_b
    place(gpu, address, desc, counted=False)


def cusparseLtMatmulAlgSelectionInit(gpu: Gpu, handle: int, out: int, desc: int, alg: int) -> None:
    find(gpu, Handle, handle)
    product = find(gpu, Matmul, desc)
    require(alg == 0, INVALID_VALUE)
    a, _, _, d = product.operands(gpu)
    more = (a.dtype, product.compute, d.batch) == (F16, COMPUTE_32F, 1)
    more &= a.structured == (d.order == COL)
    more &= not (product.relu and product.relu_threshold)  # which the last ones cannot do
    is_recent = gpu.setting.cusparselt >= (0, 8)  # before, there is no function to destroy it
    more &= is_recent and gpu.setting.capability == HOPPER
    gpu.clock_ms += _LISTING_MS * more
    place(
        gpu, out, Selection(config_count=_FLOAT16_CONFIGS if more else _CONFIGS), counted=is_recent
    )


def _set(
    kind: type[Matrix | Matmul | Selection], gpu: Gpu, handle: int, address: int, *args: int
) -> None:
    find(gpu, Handle, handle)
    owner = find(gpu, kind, address)
    if kind is Matmul and args[0] in range(10, 20) and gpu.setting.cusparselt >= (0, 7):
        raise NotEmulated("the emulator does not cover cuSPARSELt's scale attributes.")
    name, value = _attributes.incoming(owner, args[0], args[1], args[2], INVALID_VALUE)
    owner.check(gpu, name, value)
    setattr(owner, name, value)


def _get(kind: type[Struct], gpu: Gpu, handle: int, address: int, *args: int) -> None:
    find(gpu, Handle, handle)
    _attributes.copy_out(find(gpu, kind, address), args[0], args[1], args[2], INVALID_VALUE)


cusparseLtDenseDescriptorInit = partial(_init_matrix, False)
cusparseLtStructuredDescriptorInit = partial(_init_matrix, True)
cusparseLtMatDescriptorDestroy = partial(destroy, Matrix)
cusparseLtMatDescSetAttribute = partial(_set, Matrix)
cusparseLtMatDescGetAttribute = partial(_get, Matrix)
cusparseLtMatmulDescSetAttribute = partial(_set, Matmul)
cusparseLtMatmulDescGetAttribute = partial(_get, Matmul)
cusparseLtMatmulAlgSelectionDestroy = partial(destroy, Selection)
cusparseLtMatmulAlgSetAttribute = partial(_set, Selection)
cusparseLtMatmulAlgGetAttribute = partial(_get, Selection)
