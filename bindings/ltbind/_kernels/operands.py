"""The products that the few-row and the tiled kernel both take."""

from ltbind._formats.elements import BF16, F16, F64, I8, I32, NARROW
from ltbind._formats.encodings import Encodings
from ltbind._formats.scalings import SQUARES, STRIPS, TENSOR, VECTOR
from ltbind._kernels.multiplication import INT8_SUM_LIMIT, Multiplication

_SCALINGS = (TENSOR, VECTOR, STRIPS, SQUARES)
X_ENCODINGS = Encodings((*NARROW, F16, BF16), _SCALINGS)
W_ENCODINGS = Encodings(NARROW, _SCALINGS, has_microscaled=True)


def shared_obstacle(
    product: Multiplication, capability: tuple[int, int], kernel: str
) -> str | None:
    """Why neither computes this product. `kernel` is the subject of the answer."""
    if capability < (8, 0):
        return f"{kernel} needs compute capability 8.0"
    has_float64 = any(view.dtype is F64 for view in (product.d, *product.epilogue.terms.values()))
    sums_overflow = (
        product.dtype is I8 and not product.has_coarse_blocks and product.k >= INT8_SUM_LIMIT
    )
    if product.d.dtype is I32 or has_float64 or sums_overflow:
        return f"{kernel} computes in float32"
    for factor, encodings in ((product.b, W_ENCODINGS), (product.a, X_ENCODINGS)):
        if not encodings.takes(factor.multiplied_as):
            return f"{kernel} takes no {factor.multiplied_as}"
    if not product.k:
        return "the weight is empty"
    return None
