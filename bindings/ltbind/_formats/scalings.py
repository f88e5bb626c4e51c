"""Scalings: which elements of an operand `[..., rows, k]` share one scale."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ltbind._formats.elements import E4M3, E8M0, F32, Element

WHOLE = 0  # as the side of a block: the whole axis


class Block(NamedTuple):
    """The elements that share a scale."""

    rows: int
    k: int


@dataclass(frozen=True, eq=False, repr=False)
class Scaling:
    """One scale for each `block`. `quantize` writes the scales as `element`."""

    block: Block
    element: Element

    def __repr__(self) -> str:
        return repr(self.name)

    @cached_property
    def name(self) -> str:
        """The mode, as users and the tuning store write it."""
        names = {Block(WHOLE, WHOLE): "tensor", Block(1, WHOLE): "vector"}
        return names.get(self.block, f"{self.block.rows}x{self.block.k}")

    @cached_property
    def splits_k(self) -> bool:
        """Whether a row has several scales, which then cannot be applied after the sum."""
        return self.block.k != WHOLE

    @cached_property
    def is_micro(self) -> bool:
        """Whether its scales are bytes, so that a value times its scale is exact in bfloat16."""
        return self.element.bits == 8

    @property
    def row_shift(self) -> int:
        """What a kernel shifts a row by to find its block, whose height is a power of two."""
        return max(self.block.rows, 1).bit_length() - 1

    def shape(self, operand: tuple[int, ...]) -> tuple[int, ...]:
        """The scale's shape for an operand `[..., rows, k]`, with the same number of axes.

        Every other shape of a scale is derived from this one.
        """
        if self.block == (WHOLE, WHOLE):
            return (1,) * len(operand)
        *batch, rows, k = operand if len(operand) > 1 else (1, *operand)
        counts = (*batch, _blocks(rows, self.block.rows), _blocks(k, self.block.k))
        return counts[-len(operand) :]

    def shape_along(self, operand: tuple[int, ...], axis: int) -> tuple[int, ...]:
        """The same, where k is this axis of the operand and keeps its place."""
        axis %= len(operand)
        *others, k_blocks = self.shape((*operand[:axis], *operand[axis + 1 :], operand[axis]))
        return (*others[:axis], k_blocks, *others[axis:])

    def public_shape(self, operand: tuple[int, ...], axis: int) -> tuple[int, ...]:
        """As users hold the scale: without the axes along which it cannot vary."""
        if self.splits_k:
            return self.shape_along(operand, axis)
        if self.block.rows == WHOLE:
            return ()
        axis %= len(operand)
        shape = self.shape_along(operand, axis)
        return (*shape[:axis], *shape[axis + 1 :])


def _blocks(length: int, side: int) -> int:
    return 1 if side == WHOLE else (length + side - 1) // side


TENSOR = Scaling(Block(WHOLE, WHOLE), F32)
VECTOR = Scaling(Block(1, WHOLE), F32)
STRIPS = Scaling(Block(1, 128), F32)
SQUARES = Scaling(Block(128, 128), F32)
MX = Scaling(Block(1, 32), E8M0)  # of MXFP8 and MXFP4
NV = Scaling(Block(1, 16), E4M3)  # of NVFP4. As in cuBLASLt, a scale's sign is not read.

# What users may name as a mode.
FLOAT_MODES = {scaling.name: scaling for scaling in (TENSOR, VECTOR, STRIPS, SQUARES)}
MODES = FLOAT_MODES | {scaling.name: scaling for scaling in (MX, NV)}

Modes = tuple[Scaling, Scaling]  # of a and b
TENSORS: Modes = (TENSOR, TENSOR)
