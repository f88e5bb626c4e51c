"""How a kernel is told of a weight's microscales. See include/microscales.cuh."""

from ltbind._kernels.factor import Factor
from ltbind._kernels.multiplication import Multiplication

_LARGEST_COPY = 16  # bytes
_OFFSET_LIMIT = 1 << 31  # a kernel finds a row's microscales within its batch in 32 bits


def obstacle(product: Multiplication, kernel: str) -> str | None:
    """Why a kernel that applies them as it widens the weight cannot compute this product."""
    if not product.b.microscale:
        return None
    if product.dtype.bits != 16 or product.a.has_blocks:
        return f"{kernel} multiplies {product.b.encoding} only by 16 bits without block scales"
    rows, blocks = product.b.microscale.shape[-2:]
    if rows * blocks >= _OFFSET_LIMIT:
        return "the weight has 2^31 scales"
    return None


def is_readable(factor: Factor) -> bool:
    """Whether a kernel reads the microscales of this flat factor where they lie."""
    assert factor.microscale
    _, rows, blocks = factor.microscale.shape
    _, row_stride, block_stride = factor.microscale.steps
    return (block_stride == 1 or blocks == 1) and 0 <= rows * row_stride < _OFFSET_LIMIT


def layout(factor: Factor) -> dict[str, int]:
    """The struct `MicroLayout`."""
    if not factor.microscale:
        return {}  # all zeros
    assert is_readable(factor)
    batch_stride, row_stride, _ = factor.microscale.steps
    blocks = factor.microscale.shape[2]
    return {"batch_stride": batch_stride, "row_stride": row_stride, "blocks": blocks}


def staged_bytes(block_width: int, k: int) -> int:
    """The size of `StagedMicroscales<k>`: the units that cover so many at any alignment."""
    if not block_width:
        return 0
    blocks = k // block_width
    return blocks + min(blocks, _LARGEST_COPY)


def block_width(factor: Factor) -> int:
    """The values that share a microscale, or 0 if there is none."""
    return factor.mode.block.k if factor.microscale else 0
