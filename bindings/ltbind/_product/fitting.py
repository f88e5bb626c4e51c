"""The copies that make a product's views meet what a route needs."""

from math import lcm
from typing import NamedTuple

from ltbind._binding.library.faults import HUGE_SPANS, Fault
from ltbind._formats.elements import Element
from ltbind._kernels import microscales
from ltbind._kernels.factor import Factor
from ltbind._kernels.finish.launch import convert
from ltbind._product.product import Product
from ltbind._product.route import Reason
from ltbind._runtime.arrays.matrices import matrix_of
from ltbind._runtime.arrays.views import FULL_ALIGNMENT, Shape, View, round_up
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder

_FARTHEST = 1 << 24  # bytes between rows with gaps; kernels step through a tile in 32 bits
_ROWS_CONTIGUOUS = (0, 2, 1)  # as an order of axes


class Needs(NamedTuple):
    """What a route demands of its matrices. `who` is the subject of "... needs".

    Rows of packed values also come in whole multiples of `alignment`, so k may be padded further.
    """

    who: str
    m_multiple: int = 1
    n_multiple: int = 1
    k_multiple: int = 1
    alignment: int = 1
    a_k_major: bool = False
    b_k_major: bool = False
    fault: Fault | None = None  # which is the reason that k must be contiguous

    @staticmethod
    def along_k(who: str, multiple: int) -> "Needs":
        """Both operands have k contiguous, and padded and aligned to this multiple."""
        return Needs(who, k_multiple=multiple, alignment=multiple, a_k_major=True, b_k_major=True)


class Fitter:
    """Hands out views of a flat product that meet `needs`, padded to `m`, `n` and `k`."""

    def __init__(self, builder: Builder, product: Product, needs: Needs) -> None:
        self._builder, self._product, self._needs = builder, product, needs
        self.m = round_up(max(product.m, 1), needs.m_multiple)
        self.n = round_up(max(product.n, 1), needs.n_multiple)
        packing = max(product.a.packing, product.b.packing)
        if packing > 1:
            self._needs = needs._replace(
                k_multiple=lcm(needs.k_multiple, packing * needs.alignment)
            )
        self.k = round_up(max(product.k, 1), self._needs.k_multiple)

    def a(self) -> View:
        return self._factor(self._product.a, "m", self.m, k_major=self._needs.a_k_major)

    def b(self) -> View:
        return self._factor(self._product.b, "n", self.n, k_major=self._needs.b_k_major)

    def with_microscale(self, factor: Factor) -> Factor:
        """With a `microscale`, if it has one, that our kernels can read."""
        scale = factor.microscale
        if not scale or microscales.is_readable(factor):
            return factor
        why = f"{self._needs.who} needs its axis k contiguous, and the strides are {scale.strides}"
        reason = Reason(why, "Store it as quantize gives it")
        copy = self._copied(f"the scale of {factor.name}", scale, scale.shape[1:], reason)
        return factor._replace(scales=(copy, *factor.scales[1:]))

    def c(self, view: View) -> View:
        unmet = self._unmet(view, "mn", contiguous="n")
        return self._copied("c", view, (self.m, self.n), unmet) if unmet else view

    def d(self) -> View:
        d, builder = self._product.d, self._builder
        unmet = self._unmet(d, "mn", contiguous="n")
        if not unmet:
            return d
        builder.extra("copy the result out of a temporary", unmet.why, unmet.cure)
        temporary = self.sums(d.dtype)
        builder.afterwards(lambda: elementwise.copy(builder, d, temporary.corner(d.shape)))
        return temporary

    def c_as_d(self, c: View, d: View, why: str) -> View:
        self._builder.extra("copy c into the result", why, "Lay c out as out is")
        elementwise.copy(self._builder, d, c)
        return d

    def sums(self, dtype: Element) -> View:
        """A temporary in the result's place."""
        return self._builder.scratch(dtype, (self._product.batch, self.m, self.n))

    def bias(self, view: View, dtype: Element, alignment: int) -> View:
        """A dense vector of n elements of this type, or `[batch, 1, n]` if the batches differ."""
        differs = self._product.has_batch_bias
        if differs:
            vector = view.narrow(1, 0, 1)
        else:
            vector = view._replace(shape=view.shape[-1:], strides=view.strides[-1:])
        builder = self._builder
        if view.dtype is not dtype:
            why = f"{self._needs.who} needs a {dtype} bias here, not {view.dtype}"
            builder.extra("convert bias", why, f"Pass a {dtype} bias")
            converted = builder.scratch(dtype, vector.shape)
            convert(builder, converted, vector)
            vector = converted
        if not differs:
            return self.dense("bias", vector, (self.n,), alignment)
        batch, pitch = view.shape[0], round_up(self.n, FULL_ALIGNMENT // dtype.size)
        rows = self.dense("bias", vector, (batch, 1, pitch), FULL_ALIGNMENT)  # so each is aligned
        return rows.laid_out((batch, 1, self.n), (pitch, 0, 1))

    def dense(self, name: str, view: View, shape: Shape, alignment: int, fill: int = 0) -> View:
        """The view as a dense array of this shape, padded with the bits `fill`."""
        if view.shape == shape and view.is_dense() and view.alignment >= alignment:
            return view
        self._builder.extra(
            f"copy {name}",
            f"{self._needs.who} needs it dense, aligned to {alignment} bytes and of shape {shape}, "
            f"and it has shape {view.shape}, strides {view.strides} and alignment {view.alignment}",
            "Pass it so",
        )
        copy = self._builder.scratch(view.dtype, shape)
        elementwise.copy(self._builder, copy, view, fill=fill)
        return copy

    def _copied(
        self, name: str, view: View, shape: Shape, reason: Reason, order: Shape | None = None
    ) -> View:
        """Padded to `shape`. A matrix that the batches share is copied once."""
        self._builder.extra(f"copy {name}", reason.why, reason.cure)
        batch = view.shape[0]
        source = view if view.strides[0] else view.narrow(0, 0, 1)
        copy = self._builder.scratch(view.dtype, (source.shape[0], *shape), order)
        elementwise.copy(self._builder, copy, source)
        return copy.broadcast((batch, *shape))

    def _factor(self, factor: Factor, axis: str, rows: int, *, k_major: bool) -> View:
        """The factor's values as `rows` by k, in place if its memory has room for that."""
        view, padded, k = factor.stored, factor.padded, self.k // factor.packing
        batch, own_rows, own_k = view.shape
        if padded and padded.rows >= rows and padded.k >= k:
            view = view.corner((batch, rows, k))
        elif factor.has_spare_rows and rows == round_up(own_rows, 4) and k == own_k:
            view = view._replace(shape=(1, rows, own_k), strides=(0, own_k, 1))
        unmet = self._unmet(
            view, f"{axis}k", contiguous="k" if k_major else None, packing=factor.packing
        )
        if not unmet:
            return view
        keeps_order = axis == "n" and not k_major and view.strides[1] == 1
        order = _ROWS_CONTIGUOUS if keeps_order else None
        return self._copied(factor.name, view, (rows, k), unmet, order)

    def _unmet(
        self, view: View, axes: str, contiguous: str | None, packing: int = 1
    ) -> Reason | None:
        """The first need that a view with these two axes does not meet."""
        who = self._needs.who
        _, rows, columns = view.shape
        for axis, size in zip(axes, (rows, columns * packing), strict=True):
            padded = getattr(self, axis)
            if not size:
                why = f"{who} takes no empty operand, and {axis}=0"
                return Reason(why, "Avoid the empty product")
            if size != padded:
                multiple = getattr(self._needs, f"{axis}_multiple")
                why = f"{who} needs {axis} in multiples of {multiple}, and {axis}={size}"
                return Reason(why, f"Pad {axis} to {padded}")
        return self._unmet_layout(view, contiguous)

    def _unmet_layout(self, view: View, contiguous: str | None) -> Reason | None:
        """The same for its strides and address."""
        who, matrix, strides = self._needs.who, matrix_of(view), view.strides
        if matrix is None:
            why = f"{who} needs rows or columns that are contiguous and ascend"
            return Reason(f"{why}, and the strides are {strides}", "Pass a contiguous array")
        line_length = view.shape[2] if matrix.row_major else view.shape[1]
        if matrix.ld > line_length and matrix.ld * view.dtype.size >= _FARTHEST:
            why = f"{who} needs rows or columns within 16 MiB, and the strides are {strides}"
            return Reason(HUGE_SPANS.cited(why), "Pass a contiguous array")
        if contiguous and not matrix.row_major:
            why = f"{who} needs the axis {contiguous} contiguous, and its stride is {strides[2]}"
            if self._needs.fault and contiguous == "k":
                why = self._needs.fault.cited(why)
            return Reason(why, f"Store it with {contiguous} as the fastest axis")
        alignment = max(self._needs.alignment, view.dtype.size)
        if matrix.alignment < alignment:
            why = (
                f"{who} needs the address and strides in multiples of {alignment} bytes, and they "
                f"are multiples of {matrix.alignment} (leading dimension {matrix.ld})"
            )
            return Reason(why, "Pass an aligned array")
        return None
