"""A product on views: what to compute, in any layout."""

from math import prod
from typing import Any, NamedTuple

from ltbind._formats.elements import F16, F32, F64, Element
from ltbind._formats.scalings import TENSOR, WHOLE, Modes
from ltbind._kernels.epilogue import Epilogue
from ltbind._kernels.factor import Factor, Padded
from ltbind._kernels.finish.launch import finish
from ltbind._product.options import ProductOptions
from ltbind._runtime.arrays.views import View, ceil_div
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.scalars import BOTH, Applies


class Product(NamedTuple):
    """`d = a @ b.mT` and its epilogue, whose arrays are broadcast to their full shapes.

    In a grouped product, `groups` has the row at which each group ends. Then a and d have one
    batch, and b has one for each group. It may also have `gathered_rows`, dense and int32: then row
    i of d comes from row `gathered_rows[i]` of a, with that row's scales.
    """

    a: Factor
    b: Factor
    d: View
    epilogue: Epilogue
    options: ProductOptions
    groups: View | None = None
    gathered_rows: View | None = None

    @property
    def dtype(self) -> Element:
        """The type in which it multiplies. In a weight-only product, b is widened to that."""
        return self.a.dtype

    @property
    def c(self) -> View | None:
        return self.epilogue.c

    @property
    def bias(self) -> View | None:
        return self.epilogue.bias

    @property
    def batch(self) -> int:
        return prod(self.d.shape[:-2])

    @property
    def m(self) -> int:
        return self.gathered_rows.size if self.gathered_rows else self.a.stored.shape[-2]

    @property
    def n(self) -> int:
        return self.b.stored.shape[-2]

    @property
    def k(self) -> int:
        return self.a.k

    @property
    def modes(self) -> Modes:
        return self.a.mode, self.b.mode

    @property
    def has_blocks(self) -> bool:
        return self.a.has_blocks or self.b.has_blocks

    @property
    def has_coarse_blocks(self) -> bool:
        """Whether a kernel must scale the sums of each block. Microscales go into the operand."""
        return self.a.has_blocks or self.b.coarse.has_blocks

    @property
    def is_scaled(self) -> bool:
        return bool(self.a.scales or self.b.scales)

    @property
    def is_weight_only(self) -> bool:
        return self.dtype.bits > self.b.dtype.bits

    @property
    def has_float16_sums(self) -> bool:
        """What `fast_accum` means for float16 operands. Then alpha and beta are float16 too."""
        return self.options.fast_accum and self.dtype is F16

    @property
    def wide_dtype(self) -> Element:
        """That of a temporary between two steps of a real epilogue, which must lose nothing."""
        return F64 if F64 in (self.dtype, self.d.dtype) else F32

    @property
    def has_row_bias(self) -> bool:
        """Whether the bias differs between rows, as it does once the product is transposed."""
        return self.bias is not None and self.bias.steps[-2] != 0

    @property
    def has_batch_bias(self) -> bool:
        """Whether the bias differs between batches."""
        return self.bias is not None and _varies_before(self.bias, -2)

    @property
    def shares_b(self) -> bool:
        """Whether the batches can become more rows of a."""
        if self.has_batch_bias:  # the libraries and our kernels read one row of it for each batch
            return False
        if any(_varies_before(view, -2) for view in (self.b.stored, *self.b.scales)):
            return False
        blocks_span_rows = any(
            scaling.block.rows != 1 and scaling.block != TENSOR.block
            for scaling in self.a.multiplied_as.scalings
        )
        has_gate_in_rows = self.m != self.d.shape[-2]
        return self.batch == 1 or not (blocks_span_rows or has_gate_in_rows)

    def with_epilogue(self, **parts: Any) -> "Product":
        """With these parts of the epilogue replaced."""
        return self._replace(epilogue=self.epilogue._replace(**parts))

    def with_stored(self, a: View, b: View) -> "Product":
        """With the same values in other views."""
        return self._replace(a=self.a._replace(stored=a), b=self.b._replace(stored=b))

    def columns(self, start: int, count: int) -> "Product":
        """The product of some rows of b. They start a block of its scales, or lie within one."""
        b = self.b._replace(has_spare_rows=False)
        scales = []
        for scale, scaling in zip(b.scales, b.encoding.scalings, strict=True):
            height = scaling.block.rows
            if height != WHOLE:
                scale = scale.narrow(-2, start // height, ceil_div(count, height))
            scales.append(scale)
        is_last = start + count == self.n
        if b.padded:
            padded = Padded(b.padded.rows - start if is_last else count, b.padded.k)
        else:
            padded = None
        b = b._replace(stored=b.stored.narrow(-2, start, count), scales=(*scales,), padded=padded)
        terms = {name: view.narrow(-1, start, count) for name, view in self.epilogue.terms.items()}
        return self._replace(b=b, d=self.d.narrow(-1, start, count)).with_epilogue(**terms)

    def transposed(self) -> "Product":
        terms = {name: view.mT for name, view in self.epilogue.terms.items()}
        return self._replace(a=self.b, b=self.a, d=self.d.mT).with_epilogue(**terms)

    def finish(
        self, builder: Builder, sums: View, *, is_scaled: bool = False, applies: Applies = BOTH
    ) -> None:
        """Apply the whole epilogue to plain sums, and the scales unless the sums have them."""
        scale_a = scale_b = None
        if not is_scaled:
            scale_a = self.a.scale
            scale_b = self.b.scale.mT if self.b.scale else None
        sums = sums.corner((self.batch, self.m, self.n))
        finish(
            builder, self.d, sums, self.epilogue, scale_a=scale_a, scale_b=scale_b, applies=applies
        )


def _varies_before(view: View, axis: int) -> bool:
    """Whether the view is more than a broadcast along the axes before this one."""
    return any(view.steps[:axis])
