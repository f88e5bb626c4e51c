"""Pruning, checking and compressing the structured operand."""

from dataclasses import dataclass, replace

import numpy as np

from ltbind.testing._driver.streams import submit_for_library
from ltbind.testing._gpu import Gpu, require
from ltbind.testing._memory import POISON, Array, view, write
from ltbind.testing._numbers import F32, STORAGE, widen
from ltbind.testing._splt import pattern
from ltbind.testing._splt.descriptors import Matmul, Matrix
from ltbind.testing._splt.library import EXECUTION_FAILED, INVALID_VALUE, Handle, find, give
from ltbind.testing._splt.plans import Plan


@dataclass
class Structured:
    """The structured operand, seen as [batch, m or n, k]."""

    matrix: Matrix
    transposed: bool

    def __post_init__(self) -> None:
        require(self.matrix.structured, INVALID_VALUE, "the matrix is not structured")
        self.group = 2 if self.matrix.dtype == F32 else 4

    @classmethod
    def alone(cls, gpu: Gpu, handle: int, matrix: int, is_a: int, op: int) -> "Structured":
        find(gpu, Handle, handle)
        require(op in (0, 1), INVALID_VALUE)
        return cls(replace(find(gpu, Matrix, matrix)), bool(is_a) == bool(op))

    @classmethod
    def of_product(cls, gpu: Gpu, handle: int, desc: Matmul) -> "Structured":
        find(gpu, Handle, handle)
        a, b, _, _ = desc.operands(gpu)
        return cls(a, bool(desc.op_a)) if a.structured else cls(b, not desc.op_b)

    def stored(self, address: int) -> Array:
        return self.matrix.stored(address, self.transposed)

    def sizes(self) -> tuple[int, int]:
        """The library's sizes of the compressed matrix and of the scratch buffer, in bytes."""
        m = self.matrix
        lines, k = m.shape_after(self.transposed)
        itemsize, batch = STORAGE[m.dtype].itemsize, m.batch if m.batch_stride else 1
        places = -(-lines // 64) * -(-k * itemsize // 64) * (512 if itemsize == 1 else 256)
        kept = lines * k * itemsize // 2
        return batch * (kept + places * (2 if m.dtype == F32 else 1)), batch * places

    def packed(self, address: int) -> Array:
        m = self.matrix
        batch = m.batch if m.batch_stride else 1
        size = pattern.packed_size(m.rows * m.cols, STORAGE[m.dtype].itemsize)
        return view(address, "u1", (batch, size), (self.sizes()[0] // batch, 1))

    def expand(self, address: int) -> Array:
        """The values of a compressed operand."""
        dtype, shape = self.matrix.dtype, self.matrix.shape_after(self.transposed)
        stored = [pattern.unpack(data, STORAGE[dtype], shape) for data in self.packed(address)]
        return widen(np.stack(stored), dtype)


def _prune(gpu: Gpu, s: Structured, source: int, target: int, method: int, stream: int) -> None:
    require(source and target and method in (0, 1), INVALID_VALUE)

    def work() -> None:
        stored = s.stored(source)
        choose = pattern.strip_mask if method else pattern.tile_mask
        mask = choose(widen(stored, s.matrix.dtype), s.group)
        s.stored(target)[...] = np.where(mask, stored, 0)

    submit_for_library(gpu, stream, work, 0, EXECUTION_FAILED)


def _check(gpu: Gpu, s: Structured, source: int, flag: int, stream: int) -> None:
    require(source and flag, INVALID_VALUE)

    def work() -> None:
        if not pattern.holds(widen(s.stored(source), s.matrix.dtype), s.group):
            write(flag, "i", 1)  # as in the library, nothing ever writes the 0

    submit_for_library(gpu, stream, work, 0, EXECUTION_FAILED)


def _give_sizes(sizes: tuple[int, int], *outputs: int) -> None:
    for out, size in zip(outputs, sizes, strict=True):
        give(out, "N", size)


def _compress(gpu: Gpu, s: Structured, source: int, target: int, scratch: int, stream: int) -> None:
    size, scratch_size = s.sizes()
    require(source and target and (scratch or not scratch_size), INVALID_VALUE)

    def work() -> None:
        packed = [pattern.pack(x, widen(x, s.matrix.dtype), s.group) for x in s.stored(source)]
        view(scratch, "u1", [scratch_size]).fill(POISON)
        view(target, "u1", [size]).fill(POISON)
        s.packed(target)[...] = packed

    submit_for_library(gpu, stream, work, 0, EXECUTION_FAILED)


def cusparseLtSpMMAPrune(gpu: Gpu, handle: int, desc: int, *args: int) -> None:
    _prune(gpu, Structured.of_product(gpu, handle, find(gpu, Matmul, desc)), *args)


def cusparseLtSpMMAPrune2(gpu: Gpu, *args: int) -> None:
    _prune(gpu, Structured.alone(gpu, *args[:4]), *args[4:])


def cusparseLtSpMMAPruneCheck(gpu: Gpu, handle: int, desc: int, *args: int) -> None:
    _check(gpu, Structured.of_product(gpu, handle, find(gpu, Matmul, desc)), *args)


def cusparseLtSpMMAPruneCheck2(gpu: Gpu, *args: int) -> None:
    _check(gpu, Structured.alone(gpu, *args[:4]), *args[4:])


def cusparseLtSpMMACompressedSize(gpu: Gpu, handle: int, plan: int, *args: int) -> None:
    _give_sizes(Structured.of_product(gpu, handle, find(gpu, Plan, plan).desc(gpu)).sizes(), *args)


def cusparseLtSpMMACompressedSize2(gpu: Gpu, handle: int, address: int, *args: int) -> None:
    matrix = Structured.alone(gpu, handle, address, 1, 0).matrix
    if matrix.transposed is None:  # room for one matrix, either way round, whatever the batch count
        sizes = max(Structured(replace(matrix, batch=1), way).sizes() for way in (False, True))
    else:
        sizes = Structured(matrix, matrix.transposed).sizes()
    _give_sizes(sizes, *args)


def cusparseLtSpMMACompress(gpu: Gpu, handle: int, plan: int, *args: int) -> None:
    _compress(gpu, Structured.of_product(gpu, handle, find(gpu, Plan, plan).desc(gpu)), *args)
    find(gpu, Plan, plan).has_compressed = True


def cusparseLtSpMMACompress2(gpu: Gpu, *args: int) -> None:
    s = Structured.alone(gpu, *args[:4])
    s.matrix.batch = 1  # the library leaves the rest of a batch uncompressed, and says nothing
    _compress(gpu, s, *args[4:])
