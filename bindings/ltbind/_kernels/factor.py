"""An operand of a product, as kernels and routes get it."""

from math import lcm
from typing import NamedTuple

from ltbind._formats.elements import Element
from ltbind._formats.encodings import Encoding
from ltbind._formats.scalings import TENSOR, Scaling
from ltbind._runtime.arrays.views import Shape, View


class Padded(NamedTuple):
    """The shape up to which a matrix's memory is known to go on with zeros, as it is stored."""

    rows: int
    k: int


class TiledScales(NamedTuple):
    """A layer's microscale `[rows, blocks]`, and its copy in cuBLASLt's tiles."""

    source: View
    tiles: View


class Factor(NamedTuple):
    """An operand `[..., rows, k]`, with a scale `[..., row blocks, k blocks]` for each scaling.

    Packing ends here: elements of fewer than 8 bits are `stored` as a view of bytes, several to a
    byte along k, and `shape` is the true one.

    With `quantise_to`, the values are still to be quantised or cast. The scales then belong to
    that encoding: they are calibrated ones, or absent if they are to be measured. Of NVFP4's two,
    only the float32 can be calibrated.
    """

    stored: View
    encoding: Encoding
    scales: tuple[View, ...] = ()
    name: str = "a"
    quantise_to: Encoding | None = None
    padded: Padded | None = None  # a layer's weight has it, even where nothing was added
    has_spare_rows: bool = False  # values and scale go on, unwritten, to a multiple of 4 rows
    is_vector: bool = False  # the caller's array has no axis of rows, and the result lacks it too
    is_compressed: bool = False  # 2:4, so that only the batch strides of `stored` mean anything
    tiled: TiledScales | None = None  # of the whole weight, also where this is a part of it

    @staticmethod
    def of(name: str, values: View, scale: View | None = None, mode: Scaling = TENSOR) -> "Factor":
        """For values that are not packed, with at most one scale."""
        if scale is None:
            return Factor(values, Encoding(values.dtype), name=name)
        return Factor(values, Encoding(values.dtype, (mode,)), (scale,), name)

    @property
    def shape(self) -> Shape:
        return (*self.stored.shape[:-1], self.k)

    @property
    def k(self) -> int:
        return self.stored.shape[-1] * self.packing

    @property
    def packing(self) -> int:
        """How many values one stored element holds."""
        return self.stored.dtype.bits // self.encoding.element.bits

    @property
    def row_multiple(self) -> int:
        """Its rows can be split only at multiples of this, where every block of scales ends."""
        return lcm(*(scaling.block.rows or 1 for scaling in self.encoding.scalings))

    @property
    def multiplied_as(self) -> Encoding:
        """The encoding once nothing is pending."""
        return self.quantise_to or self.encoding

    @property
    def dtype(self) -> Element:
        return (self.quantise_to or self.encoding).element

    @property
    def mode(self) -> Scaling:
        """The finest scaling. A missing scale counts as a tensor scale of 1."""
        scalings = (self.quantise_to or self.encoding).scalings
        return scalings[0] if scalings else TENSOR

    @property
    def scale(self) -> View | None:
        """For code whose `Encodings` have at most one scale."""
        assert len(self.scales) <= 1, f"{self.name} has {len(self.scales)} scales"
        return self.scales[0] if self.scales else None

    @property
    def is_microscaled(self) -> bool:
        return self.multiplied_as.is_microscaled

    @property
    def microscale(self) -> View | None:
        """The blocks' scales of MXFP8, MXFP4 or NVFP4."""
        return self.scales[0] if self.encoding.is_microscaled else None

    @property
    def coarse(self) -> "Factor":
        """Without its `microscale`, which a kernel applies as it widens the values."""
        if not self.encoding.is_microscaled:
            return self
        return self._replace(encoding=self.encoding.coarse, scales=self.scales[1:])

    @property
    def finest(self) -> "Factor":
        """Without any scale but the first."""
        element, scalings = self.encoding
        return self._replace(encoding=Encoding(element, scalings[:1]), scales=self.scales[:1])

    @property
    def has_blocks(self) -> bool:
        """Whether a scale changes along k. The finest one does, if any."""
        return self.mode.splits_k
