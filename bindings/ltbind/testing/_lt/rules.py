"""Which dense products cuBLASLt 13.1 runs on an H100, and its status for the others."""

from dataclasses import dataclass, replace

from ltbind.testing._gpu import Gpu, NotEmulated, require
from ltbind.testing._lt.descriptors import Layout, MatmulDesc
from ltbind.testing._lt.library import INVALID_VALUE, NOT_SUPPORTED
from ltbind.testing._lt.matrices import COL, ROW, N, check_layout, shape_after, stride_alignment
from ltbind.testing._numbers import (
    BF16,
    C64,
    C128,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FP8,
    I8,
    I32,
    STORAGE,
)

COMPUTE_16F, COMPUTE_32F, COMPUTE_64F, COMPUTE_32I = 64, 68, 70, 72
FAST_16F, FAST_16BF, FAST_TF32 = 74, 75, 77
RELU, BIAS, GELU = 2, 4, 32
TENSOR, OUTER_VECTOR, VEC128, BLOCK128 = 0, 3, 4, 5
HOST, DEVICE, DEVICE_VECTOR, VECTOR_BETA_ZERO, VECTOR_BETA_HOST = range(5)

_EPILOGUES = (1, RELU, BIAS, RELU | BIAS, GELU, GELU | BIAS)
_TRAINING_EPILOGUES = (130, 134, 136, 152, 160, 164, 192, 208, 256, 512)
_PEDANTIC = (65, 69, 71, 73)

# Compute type, scale type, A, B, C, D.
TYPES = {
    (COMPUTE_16F, F16, F16, F16, F16, F16),
    (COMPUTE_32I, I32, I8, I8, I32, I32),
    (COMPUTE_32I, F32, I8, I8, I8, I8),
    (COMPUTE_64F, F64, F64, F64, F64, F64),
    (COMPUTE_64F, C128, C128, C128, C128, C128),
    *((COMPUTE_32F, F32, t, t, out, out) for t in (F16, BF16) for out in (t, F32)),
    (COMPUTE_32F, F32, I8, I8, F32, F32),
    *(
        (c, t, t, t, t, t)
        for c in (COMPUTE_32F, FAST_16F, FAST_16BF, FAST_TF32)
        for t in (F32, C64)
    ),
    *(
        (COMPUTE_32F, F32, a, b, c, d)
        for a, b in ((E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3))
        for c in (F16, BF16, F32)
        for d in (c, E4M3, E5M2)
        if d == c or (c != F32 and d in (E4M3, a, b))
    ),
}


def type_key(compute: int, *types: int) -> tuple[int, ...]:
    return (compute - (compute in _PEDANTIC), *types)


@dataclass
class Problem:
    """A copy of everything that the descriptors said at the time of the call."""

    desc: MatmulDesc
    a: Layout
    b: Layout
    c: Layout
    d: Layout

    @classmethod
    def read(cls, gpu: Gpu, desc: int, *layouts: int) -> "Problem":
        copies = (replace(gpu.get(Layout, layout)) for layout in layouts)
        return cls(replace(gpu.get(MatmulDesc, desc)), *copies)

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return self.a, self.b, self.c, self.d

    @property
    def types(self) -> tuple[int, ...]:
        dtypes = (layout.dtype for layout in self.layouts)
        return type_key(self.desc.compute, self.desc.scale_type, *dtypes)

    @property
    def k(self) -> int:
        return shape_after(self.a, self.desc.op_a)[1]

    @property
    def bias_type(self) -> int:
        if self.desc.bias_type != -1:
            return self.desc.bias_type
        if self.a.dtype in FP8:
            return F16 if self.c.dtype == F16 else BF16
        return F32 if self.d.dtype == I8 else self.d.dtype


def check(p: Problem) -> None:
    desc = p.desc
    if desc.epilogue in _TRAINING_EPILOGUES or desc.emulation_desc or desc.fill_mode != 2:
        raise NotEmulated("the emulator covers the bias, ReLU and GELU epilogues only.")
    require(desc.epilogue in _EPILOGUES, INVALID_VALUE, f"unknown epilogue {desc.epilogue}")
    for name, layout in zip("ABCD", p.layouts, strict=True):
        check_layout(name, layout)
    (m, k), (k_b, n) = shape_after(p.a, desc.op_a), shape_after(p.b, desc.op_b)
    same = k == k_b and (m, n) == (p.c.rows, p.c.cols) == (p.d.rows, p.d.cols)
    require(same, INVALID_VALUE, "the shapes do not match")
    require(len({x.batch for x in p.layouts}) == 1, INVALID_VALUE, "the batch counts differ")
    require(p.types in TYPES, NOT_SUPPORTED, "unsupported types")
    require(all(x.order in (COL, ROW) for x in p.layouts), NOT_SUPPORTED, "tiled order")
    require(p.c.order == p.d.order, NOT_SUPPORTED, "C and D differ in order")
    if desc.epilogue != 1:
        require(p.d.order == COL, NOT_SUPPORTED, "an epilogue needs a column-major D")
        require(p.d.dtype not in (I32, C64, C128), NOT_SUPPORTED, "no epilogue for this type")
    scales = desc.a_scale or desc.b_scale or desc.c_scale or desc.d_scale or desc.amax
    if p.a.dtype not in FP8:
        require(not scales, INVALID_VALUE, "scales are for FP8 only")
        return
    require(p.d.dtype in FP8 or not desc.d_scale, INVALID_VALUE, "a D scale needs an FP8 D")
    k_major = (desc.op_a == N) == (p.a.order == ROW) and (desc.op_b == N) == (p.b.order == COL)
    require(k_major, NOT_SUPPORTED, "FP8 needs k contiguous in A and B")
    modes = [
        (TENSOR,) * 2,
        (OUTER_VECTOR,) * 2,
        (VEC128,) * 2,
        (VEC128, BLOCK128),
        (BLOCK128, VEC128),
    ]
    require((desc.a_mode, desc.b_mode) in modes, NOT_SUPPORTED, "unsupported scale modes")


def least_alignments(p: Problem) -> list[int]:
    """What the least demanding kernel needs of A, B, C and D, in bytes."""
    if p.a.dtype in FP8:
        return [16] * 4
    if p.a.dtype == I8:
        return [4] * 4
    return [STORAGE[layout.dtype].itemsize for layout in p.layouts]


def available_alignments(p: Problem, pointers: tuple[int, ...]) -> list[int]:
    return [min(x, stride_alignment(y)) for x, y in zip(pointers, p.layouts, strict=True)]
