"""One call of cuBLASLt as a value."""

from functools import lru_cache
from typing import Any, NamedTuple

from ltbind import lt
from ltbind._binding.library.loading import dotted
from ltbind._formats.activations import Activation
from ltbind._formats.elements import E2M1, F16, I8, Element
from ltbind._formats.scalings import NV, TENSORS, Modes
from ltbind._product.options import ProductOptions
from ltbind._runtime.arrays.matrices import StridedMatrix, matrix_of
from ltbind._runtime.arrays.views import View


class DenseArrays(NamedTuple):
    """`d[batch, m, n] = a[batch, m, k] @ b[batch, n, k].mT`, in layouts that the library takes.

    For NVFP4, a and b are bytes of two values each.
    """

    a: View
    b: View
    d: View
    c: View | None = None
    bias: View | None = None  # [n], or [batch, 1, n]
    scale_a: View | None = None
    scale_b: View | None = None
    scale_d: View | None = None
    amax: View | None = None
    scale_c: View | None = None
    aux: View | None = None  # dense: the input of an activation, which is written or read
    alpha: View | None = None  # a float32 that an earlier step has made of the caller's alpha


# The arrays whose addresses go into the descriptor, with their attributes there. The library's A is
# our b: see descriptors.py. Keys of the tuning store have them in this order.
POINTERS = {
    "bias": "bias_pointer",
    "scale_a": "b_scale_pointer",
    "scale_b": "a_scale_pointer",
    "scale_d": "d_scale_pointer",
    "amax": "amax_d_pointer",
    "scale_c": "c_scale_pointer",
    "aux": "epilogue_aux_pointer",
}


class AlignedPointer(NamedTuple):
    name: str  # in POINTERS
    alignment: int


class DenseProblem(NamedTuple):
    """All that the choice of an algorithm depends on. It is the key of the caches."""

    m: int
    n: int
    k: int
    batch: int
    a: StridedMatrix
    b: StridedMatrix
    c: StridedMatrix  # row-major; without a c it lies like d
    d: StridedMatrix  # row-major
    has_c: bool
    bias: Element | None
    bias_stride: int  # from one batch to the next; 0 if they share it
    activation: Activation | None
    modes: Modes
    pointers: tuple[AlignedPointer, ...]
    tf32: bool
    fast_accum: bool
    batch_invariant: bool
    workspace_limit: int
    scalars_on_device: bool = False

    @staticmethod
    def of(
        arrays: DenseArrays,
        options: ProductOptions,
        *,
        activation: Activation | None,
        modes: Modes,
        c_dtype: Element,
        workspace_limit: int,
    ) -> "DenseProblem":
        """The problem of a call on these arrays. The library wants `c_dtype` even without a c."""
        a, b, d = matrix_of(arrays.a), matrix_of(arrays.b), matrix_of(arrays.d)
        c = matrix_of(arrays.c) if arrays.c else d
        assert a and b and c and d and c.row_major and d.row_major
        batch, m, n = arrays.d.shape
        k = arrays.a.shape[-1]
        if NV in modes:
            a, b, k = _in_e2m1(a), _in_e2m1(b), 2 * k
        pointers = []
        for name in POINTERS:
            if view := getattr(arrays, name):
                pointers.append(AlignedPointer(name, view.alignment))
        return DenseProblem(
            m=m,
            n=n,
            k=k,
            batch=batch,
            a=_interned(a),
            b=_interned(b),
            c=_interned(c._replace(dtype=c_dtype)),
            d=_interned(d),
            has_c=arrays.c is not None,
            bias=arrays.bias.dtype if arrays.bias else None,
            bias_stride=arrays.bias.steps[0] if arrays.bias and len(arrays.bias.shape) > 1 else 0,
            activation=activation,
            modes=modes,
            pointers=_interned(tuple(pointers)),
            tf32=options.tf32,
            fast_accum=options.fast_accum,
            batch_invariant=options.batch_invariant and a.dtype is not I8,  # whose sums are exact
            workspace_limit=workspace_limit,
            scalars_on_device=arrays.alpha is not None,
        )

    @property
    def has_float16_sums(self) -> bool:
        return self.fast_accum and self.a.dtype is F16

    @property
    def scalar_dtype(self) -> Element:
        """That of the sums too."""
        return F16 if self.has_float16_sums else self.a.dtype.accumulator

    @property
    def multiplications(self) -> int:
        return self.batch * self.m * self.n * self.k

    def has_pointer(self, name: str) -> bool:
        return any(pointer.name == name for pointer in self.pointers)

    def with_rows(self, m: int) -> "DenseProblem":
        """The like problem with another m."""
        if self.a.row_major:
            a = _resized(self.a, ld=self.a.ld, lines=m)
        else:
            a = _resized(self.a, ld=m, lines=self.k)
        c = _resized(self.c, ld=self.c.ld, lines=m)
        d = _resized(self.d, ld=self.d.ld, lines=m)
        return self._replace(m=m, a=a, c=c, d=d)

    def with_columns(self, n: int) -> "DenseProblem":
        """The like problem with more columns."""
        added = n - self.n
        if self.b.row_major:
            b = _resized(self.b, ld=self.b.ld, lines=n)
        else:
            b = _resized(self.b, ld=self.b.ld + added, lines=self.k)
        c = _resized(self.c, ld=self.c.ld + added, lines=self.m)
        d = _resized(self.d, ld=self.d.ld + added, lines=self.m)
        return self._replace(n=n, b=b, c=c, d=d)

    def __str__(self) -> str:
        return store_key(self)


@lru_cache(maxsize=256)
def _interned(value: Any) -> Any:
    """An equal value that other problems share: those of other row counts, above all."""
    return value


def _in_e2m1(matrix: StridedMatrix) -> StridedMatrix:
    """A matrix of bytes as the library counts it."""
    return matrix._replace(dtype=E2M1, ld=2 * matrix.ld, batch_stride=2 * matrix.batch_stride)


def _resized(matrix: StridedMatrix, *, ld: int, lines: int) -> StridedMatrix:
    """Batches that share one matrix still do, and others follow each other without a gap."""
    batch_stride = ld * lines if matrix.batch_stride else 0
    return matrix._replace(ld=ld, batch_stride=batch_stride)


def store_library() -> str:
    """The loaded release's name in the tuning store. Like `store_key`, it may not change."""
    return f"cublasLt {dotted(lt.library.version)}"


def store_key(problem: DenseProblem) -> str:
    """The problem's name in the tuning store. Users' files hold these, so no letter may change."""
    words = [f"m={problem.m} n={problem.n} k={problem.k} batch={problem.batch}"]
    for name in ("a", "b", "c", "d"):
        words.append(f"{name}={_matrix_key(getattr(problem, name))}")
    if problem.bias:
        words.append(f"bias={problem.bias.name}")
    if problem.bias_stride:
        words.append(f"bias_stride={problem.bias_stride}")
    if problem.activation:
        words.append(problem.activation.name)
    words += [f"{pointer.name}/a{pointer.alignment}" for pointer in problem.pointers]
    if problem.modes != TENSORS:
        words.append("modes=" + ",".join(mode.name for mode in problem.modes))
    for flag in ("has_c", "tf32", "fast_accum", "batch_invariant", "scalars_on_device"):
        if getattr(problem, flag):
            words.append(flag)
    words.append(f"workspace<={problem.workspace_limit}")
    return " ".join(words)


def _matrix_key(matrix: StridedMatrix) -> str:
    order = "r" if matrix.row_major else "c"
    return f"{matrix.dtype.name}/{order}{matrix.ld}/s{matrix.batch_stride}/a{matrix.alignment}"
