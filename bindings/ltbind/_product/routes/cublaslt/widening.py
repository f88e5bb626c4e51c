"""Operands in a wider type, where cuBLASLt cannot multiply or scale them as they are."""

from collections.abc import Callable
from typing import NamedTuple

from ltbind._binding.library.type_rules import FP8_CAPABILITY
from ltbind._formats.elements import BF16, F16, F32, F64, FP8, OPERANDS, Element
from ltbind._formats.encodings import Encodings
from ltbind._formats.scalings import TENSOR, VECTOR, Scaling
from ltbind._kernels.dequantize import launch as dequantize
from ltbind._kernels.factor import Factor
from ltbind._kernels.finish.launch import convert, finish
from ltbind._product import dequantising, parts
from ltbind._product.product import Product
from ltbind._product.route import Reason
from ltbind._runtime.arrays.views import View, round_up
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder

# Our finishing kernel applies such scales to the sums, so they need not go into the operands.
SCALED_AFTERWARDS = Encodings(OPERANDS, (TENSOR, VECTOR))

_WORTH_ROUNDING = 1 << 27  # multiplications; below this, exact operands cost no more time


class Widening(NamedTuple):
    """How a flat product's operands are widened. It is settled once for all its parts.

    The scales of a widened operand are `SCALED_AFTERWARDS`, if it has any.
    """

    step: str
    dtype: Element
    rounds: bool  # whether the values times all their scales are rounded to `dtype`
    keeps_a: bool = False
    keeps_coarse_scale: bool = False  # of a microscaled b, which then stays exact

    @staticmethod
    def of(product: Product, capability: tuple[int, int]) -> "Widening":
        a, b = product.a, product.b
        if product.is_weight_only and SCALED_AFTERWARDS.takes(a.encoding):
            step = f"dequantise {b.name} to {product.dtype}"
            # NVFP4's float32 goes into the weight only where that spares a pass over the sums.
            is_exact = b.is_microscaled and (bool(a.scales) or product.d.dtype.size > 2)
            return Widening(
                step, product.dtype, rounds=True, keeps_a=True, keeps_coarse_scale=is_exact
            )
        if _may_round(product, capability):
            return Widening(f"dequantise the operands to {BF16}", BF16, rounds=True)
        # float16 holds every 8-bit value, but a value times its scale needs float32.
        if SCALED_AFTERWARDS.takes(a.encoding) and SCALED_AFTERWARDS.takes(b.encoding):
            dtype = F16
        else:
            dtype = F64 if product.dtype is F64 else F32
        return Widening(f"convert the operands to {dtype}", dtype, rounds=False)

    def with_wide_a(self, builder: Builder, product: Product) -> Product:
        if self.keeps_a:
            return product
        fit = dequantising.fitter(builder, product)
        return product._replace(a=self._widened(builder, product.a, fit.a))

    def with_wide_b(self, builder: Builder, product: Product) -> Product:
        fit = dequantising.fitter(builder, product)
        return product._replace(b=self._widened(builder, product.b, fit.b))

    def _widened(self, builder: Builder, factor: Factor, fitted: Callable[[], View]) -> Factor:
        if self.keeps_coarse_scale:
            return dequantising.with_coarse_scales(builder, factor, fitted(), self.dtype)
        if self._dequantises(factor):
            return dequantising.dequantised(builder, factor, fitted(), self.dtype)
        if factor.is_microscaled:
            factor = dequantising.with_coarse_scales(builder, factor, fitted(), BF16)
        if self._applies_scales(factor):
            return _with_scales_applied(builder, factor, self.dtype)
        wide = builder.scratch(self.dtype, factor.shape)
        convert(builder, wide, factor.stored)
        return Factor.of(factor.name, wide, factor.scale, factor.mode)

    def _dequantises(self, factor: Factor) -> bool:
        return self.rounds and dequantize.ENCODINGS.takes(factor.encoding)

    def _applies_scales(self, factor: Factor) -> bool:
        return self.rounds or not SCALED_AFTERWARDS.takes(factor.encoding)

    def row_bytes(self, factor: Factor) -> int:
        """The scratch memory that one row of this operand takes."""
        size = self.dtype.size
        if factor.is_microscaled and not self._dequantises(factor):
            size += BF16.size
        elif self._applies_scales(factor) and not self._dequantises(factor):
            earlier_scales = len(factor.scales) - 1
            size += factor.stored.dtype.size + 2 * max(size, F32.size) * earlier_scales
        return size * round_up(max(factor.k, 1), dequantize.K_MULTIPLE)

    def matrices(self, factor: Factor) -> int:
        """How many it widens. The fast kernel takes one that the batches share only once."""
        is_shared = not any(view.steps[0] for view in (factor.stored, *factor.scales))
        return 1 if is_shared and self._dequantises(factor) else factor.shape[0]


def add_widened(
    builder: Builder, product: Product, reason: Reason, add_wide: Callable[[Product], None]
) -> None:
    """Plan a flat product by `add_wide`, on operands that are widened a part at a time."""
    widening = Widening.of(product, builder.device.capability)
    builder.extra(widening.step, reason.why, reason.cure)

    def add_rows(part: Product) -> None:
        part = widening.with_wide_a(builder, part)
        # Half is left for the sums. Smaller parts would cost 3% of the time.
        batches, columns = _part_of(widening, part.b, parts.MOST_BYTES // 2)
        size = parts.PartSize(batches, part.m, columns)
        parts.in_parts(builder, part, size, add_columns, what=f"{part.b.name}, once widened,")

    def add_columns(part: Product) -> None:
        add_wide(widening.with_wide_b(builder, part))

    size = parts.PartSize.whole(product)
    if not widening.keeps_a:
        batches, rows = _part_of(widening, product.a, parts.MOST_BYTES)
        size = size._replace(batches=batches, rows=rows)
    parts.in_parts(builder, product, size, add_rows, what=f"{product.a.name}, once widened,")


def _part_of(widening: Widening, factor: Factor, part_bytes: int) -> tuple[int, int]:
    """The batches and the rows of an operand that are widened at once."""
    batch, rows, _ = factor.shape
    matrices, row_bytes = widening.matrices(factor), widening.row_bytes(factor)
    if matrices * rows * row_bytes <= parts.MOST_BYTES:
        return batch, rows
    if rows * row_bytes <= parts.MOST_BYTES:
        return max(part_bytes // (rows * row_bytes), 1), rows
    length = parts.part_length(rows, part_bytes // row_bytes, factor.row_multiple)
    return (1 if matrices > 1 else batch), length


def _may_round(product: Product, capability: tuple[int, int]) -> bool:
    """Whether to round each value times its scale to bfloat16, which the tensor cores take."""
    lacks_fp8 = product.dtype in FP8 and capability < FP8_CAPABILITY
    gains = product.has_blocks or (lacks_fp8 and product.d.dtype is BF16)
    is_large = product.batch * product.m * product.n * product.k >= _WORTH_ROUNDING
    is_taken = all(dequantize.ENCODINGS.takes(x.encoding) for x in (product.a, product.b))
    return gains and is_large and is_taken and product.d.dtype.size <= 2 and capability >= (8, 0)


def _with_scales_applied(builder: Builder, factor: Factor, dtype: Element) -> Factor:
    """For any number of scales and any blocks. It takes two passes for each scale."""
    values, last = factor.stored, len(factor.scales) - 1
    for i, (scale, scaling) in enumerate(zip(factor.scales, factor.encoding.scalings, strict=True)):
        rounded_to = dtype if i == last or dtype is F64 else F32
        values = _times_scale(builder, values, scale, scaling, rounded_to)
    return Factor.of(factor.name, values)


def _times_scale(
    builder: Builder, values: View, scale: View, scaling: Scaling, dtype: Element
) -> View:
    """Padded to whole blocks, each block is two more axes, along which its scale is broadcast."""
    batch, rows, k = values.shape
    scale_batch, row_blocks, k_blocks = scale.shape
    height, width = min(scaling.block.rows or rows, rows), min(scaling.block.k or k, k)
    shape = (batch, row_blocks * height, k_blocks * width)
    padded, wide = builder.scratch(values.dtype, shape), builder.scratch(dtype, shape)
    elementwise.copy(builder, padded, values)
    blocks = (batch, row_blocks, height, k_blocks, width)
    scale = scale.regroup((scale_batch, row_blocks, 1, k_blocks, 1))
    finish(builder, wide.regroup(blocks), padded.regroup(blocks), scale_a=scale)
    return wide.corner(values.shape)
