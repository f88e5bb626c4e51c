"""A dense product as its descriptors state it."""

from dataclasses import dataclass, replace

from ltbind.testing._gpu import Gpu
from ltbind.testing._lt.descriptors import Layout, MatmulDesc
from ltbind.testing._lt.matrices import shape_after
from ltbind.testing._numbers import BF16, F16, F32, FP8, I8
from ltbind.testing._setting import Setting

COMPUTE_16F, COMPUTE_32F, COMPUTE_64F, COMPUTE_32I = 64, 68, 70, 72
FAST_16F, FAST_16BF, FAST_TF32 = FAST_32F = 74, 75, 77
PEDANTIC = (65, 69, 71, 73)  # each is one more than its plain compute type
NO_EPILOGUE, RELU, BIAS, DRELU, BGRAD, GELU, DGELU, AUX, BGRADA, BGRADB = (2**i for i in range(10))
WITH_BIAS = BIAS | BGRAD | BGRADA | BGRADB  # these read or write it
TENSOR, VEC32, OUTER_VECTOR, VEC128, BLOCK128, PER_BATCH = 0, 2, 3, 4, 5, 6
HOST, DEVICE, DEVICE_VECTOR, VECTOR_BETA_ZERO, VECTOR_BETA_HOST = range(5)


@dataclass
class Problem:
    """A copy of everything that the descriptors said at the time of the call."""

    setting: Setting
    desc: MatmulDesc
    a: Layout
    b: Layout
    c: Layout
    d: Layout

    @classmethod
    def read(cls, gpu: Gpu, desc: int, *layouts: int) -> "Problem":
        copies = (replace(gpu.get(Layout, layout)) for layout in layouts)
        return cls(gpu.setting, replace(gpu.get(MatmulDesc, desc)), *copies)

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return self.a, self.b, self.c, self.d

    @property
    def types(self) -> tuple[int, ...]:
        """Compute type, scale type, A, B, C, D."""
        return self.desc.compute, self.desc.scale_type, *(x.dtype for x in self.layouts)

    @property
    def k(self) -> int:
        return shape_after(self.a, self.desc.op_a)[1]

    @property
    def is_fp8(self) -> bool:
        return self.a.dtype in FP8

    @property
    def modes(self) -> tuple[int, int]:
        return self.desc.a_mode, self.desc.b_mode

    @property
    def aux_type(self) -> int:
        return self.c.dtype if self.desc.aux_type == -1 else self.desc.aux_type

    @property
    def has_gelu_aux(self) -> bool:
        return bool(self.desc.epilogue & AUX and self.desc.epilogue & (GELU | DGELU))

    @property
    def bias_type(self) -> int:
        """The only type of bias that the kernels read."""
        if self.is_fp8:
            return F16 if self.c.dtype == F16 else BF16
        return F32 if self.d.dtype == I8 else self.d.dtype
