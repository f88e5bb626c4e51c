"""Encodings: how stored values and their scales stand for a matrix."""

from typing import NamedTuple

from ltbind._formats.elements import E2M1, E4M3, FP8, SCALES, Element
from ltbind._formats.scalings import MX, NV, TENSOR, Scaling


class Encoding(NamedTuple):
    """A matrix is its values of type `element` times one scale of each scaling, finest first."""

    element: Element
    scalings: tuple[Scaling, ...] = ()

    def __str__(self) -> str:
        if not self.scalings:
            return self.element.name
        scales = " and ".join(f"{x.element} scales in mode {x!r}" for x in self.scalings)
        return f"{self.element} with {scales}"

    @staticmethod
    def of(element: Element, mode: Scaling) -> "Encoding":
        """What `quantize` makes."""
        return Encoding(element, (NV, TENSOR) if mode is NV else (mode,))

    @property
    def is_microscaled(self) -> bool:
        return bool(self.scalings) and self.scalings[0].is_micro

    @property
    def coarse(self) -> "Encoding":
        """Without the scaling that a kernel applies as it widens the values."""
        return Encoding(self.element, self.scalings[1:]) if self.is_microscaled else self


MXFP8, MXFP4, NVFP4 = Encoding.of(E4M3, MX), Encoding.of(E2M1, MX), Encoding.of(E2M1, NV)

# The elements that each micro scaling goes with.
MICRO_ELEMENTS = {MX: (*FP8, E2M1), NV: (E2M1,)}


class Encodings(NamedTuple):
    """What a kernel or a library lists as its own. No other encoding may reach it.

    It takes each of the `elements`, unscaled or with one scale, which is like one of `scalings`.
    If it `has_microscaled`, it also takes those formats, whose coarser scale must be such a one.
    """

    elements: tuple[Element, ...]
    scalings: tuple[Scaling, ...]
    scale_elements: tuple[Element, ...] = SCALES
    has_microscaled: bool = False

    def takes(self, encoding: Encoding) -> bool:
        if encoding.is_microscaled:
            is_format = encoding.element in MICRO_ELEMENTS.get(encoding.scalings[0], ())
            coarse = encoding.coarse.scalings
            is_applied_last = not any(scaling.splits_k for scaling in coarse)
            return self.has_microscaled and is_format and is_applied_last and self._scales(coarse)
        return encoding.element in self.elements and self._scales(encoding.scalings)

    def _scales(self, scalings: tuple[Scaling, ...]) -> bool:
        if len(scalings) != 1:
            return not scalings
        (scaling,) = scalings
        if scaling.element not in self.scale_elements:
            return False
        return scaling in self.scalings or any(own.block == scaling.block for own in self.scalings)
