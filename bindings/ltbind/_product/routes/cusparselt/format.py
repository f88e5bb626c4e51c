"""What the opaque bytes of a compressed weight stand for."""

from typing import NamedTuple

from ltbind._binding.library.errors import UnsupportedError
from ltbind._formats.elements import Element
from ltbind._formats.scalings import Scaling
from ltbind._kernels.factor import Factor
from ltbind._product.describe import factor
from ltbind._runtime.arrays.views import Shape, View


class CompressedFormat(NamedTuple):
    """What the bytes of a compressed weight stand for. Planners get this with their options."""

    dtype: Element
    shape: Shape  # [..., n, k], whether transposed or not
    transposed: bool

    def __str__(self) -> str:
        text = f"a compressed {self.dtype}{list(self.shape)}"
        return f"{text}, transposed" if self.transposed else text

    @property
    def seen_shape(self) -> Shape:
        """As the user sees it: `[..., k, n]` if it is transposed."""
        *batch, n, k = self.shape
        return (*batch, k, n) if self.transposed else self.shape

    def factor(
        self,
        name: str,
        data: View,
        scale: View | None,
        mode: Scaling,
        *,
        k_last: bool,
        whole: View | None = None,
    ) -> Factor:
        """The weight as an operand. Only the batch strides of its view mean anything."""
        is_compressed_along_last_axis = not self.transposed
        if k_last != is_compressed_along_last_axis:
            raise UnsupportedError(
                f"{name} is compressed along the axis that this product does not contract. For a "
                "weight w[n, k], write matmul(x, w.T) or matmul(w, x); or compress the transpose."
            )
        batch_strides = [stride // self.dtype.size for stride in data.strides[:-1]]  # from bytes
        strides = (*batch_strides, 0, 0)
        values = data._replace(dtype=self.dtype, shape=self.seen_shape, strides=strides)
        operand = factor(name, values, scale, mode, k_last=k_last, whole=whole)
        return operand._replace(is_compressed=True)
