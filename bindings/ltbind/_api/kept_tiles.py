"""A layer's copy of its weight's block scales, in the tiles that cuBLASLt reads on Blackwell.

A graph that captures a call also gets the tiling, since a replay looks at no version counter. While
nobody else has the scales, a seal behind their tiles makes that kernel return at once.
"""

from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ltbind._api.scales import PAIR
from ltbind._binding.library.errors import UnsupportedError
from ltbind._formats.elements import U8
from ltbind._kernels.tile_scales.launch import add_tiling, tiled_shape, tiles_in
from ltbind._runtime import arrays as _arrays
from ltbind._runtime.arrays.kind import Kind
from ltbind._runtime.arrays.views import Shape, View
from ltbind._runtime.device import memory, streams
from ltbind._runtime.device.context import Device, capture_relaxed
from ltbind._runtime.plan import planning
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.kept import KeptCopy, rearranged

_SEAL_BYTES = 4


class _Tiled(NamedTuple):
    """What is known of one array of scales. With neither field, each call tiles it."""

    blocks: Any
    sealed: Any = None  # the tiles of an array that nobody else has
    kept: KeptCopy | None = None  # what renews the tiles, and puts that into graphs


class KeptTiles:
    """Gives a call the tiles of a scale, unless they could be stale.

    `scale` has this `shape`, and `is_own` if the layer has computed it.
    """

    def __init__(self, device: Device, scale: Any, shape: Shape, *, is_own: bool) -> None:
        self._device, self._shape = device, shape
        blocks = _blocks_of(scale)
        if is_own:
            tiles, kept = rearranged(blocks, _plan_sealed_tiling)
            self._tiled = _Tiled(blocks, sealed=tiles, kept=kept)
        else:
            self._tiled = self._following(blocks, stream=None)

    def of(self, scale: Any, stream: Any) -> Any:
        """The tiles of the layer's present scale, or None."""
        blocks, tiled = _blocks_of(scale), self._tiled
        if tiled.blocks is not blocks:
            tiled = self._tiled = self._following(blocks, stream)
        if tiled.kept is None:
            return tiled.sealed
        tiled.kept.renew(stream)
        return tiled.kept.array

    def hand_over(self) -> None:
        """From now on the caller may change the layer's own scale."""
        tiled = self._tiled
        if tiled.sealed is None:
            return
        if tiled.kept:  # otherwise no graph can have them
            self._unseal(tiled.sealed)
        self._tiled = _Tiled(blocks=None)

    def _unseal(self, tiles: Any) -> None:
        """Each replay of an earlier graph then tiles the scale."""
        kind = _arrays.kind_of(("tiles",), (tiles,))
        assert isinstance(kind, Kind)
        seal = kind.address(tiles) + prod(tiled_shape(self._shape))
        with self._device.current(), capture_relaxed():
            own_stream = streams.Stream(self._device)  # the caller's may be capturing
            memory.upload(seal, np.zeros(_SEAL_BYTES, np.uint8), own_stream.handle)

    def _following(self, blocks: Any, stream: Any) -> _Tiled:
        """What is wrong with the array is left for the call's checks to say."""
        with suppress(TypeError, ValueError):
            kind = _arrays.kind_of(("weight_scale",), (blocks,))
            if not isinstance(kind, Kind) or kind.version(blocks) is None:
                return _Tiled(blocks)
            operand = kind.describe("weight_scale", blocks)
            if operand.shape != self._shape or operand.dtype.size != 1:
                return _Tiled(blocks)
            with suppress(UnsupportedError):  # in a capture or a rehearsal
                return _Tiled(blocks, kept=rearranged(blocks, _plan_tiling, stream=stream).kept)
        return _Tiled(blocks=None)  # so the next call tries again


def _blocks_of(scale: Any) -> Any:
    return scale[0] if isinstance(scale, PAIR) and scale else scale


def _plan_tiling(builder: Builder, _: None) -> None:
    tiles, scales, _seal = _views(builder)
    add_tiling(builder, tiles, scales)


def _plan_sealed_tiling(builder: Builder, _: None) -> None:
    tiles, scales, seal = _views(builder)
    if "out" in builder.views:  # for a graph
        add_tiling(builder, tiles, scales, seal)
    else:
        add_tiling(builder, tiles, scales)
        builder.memset(seal, 1)


def _views(builder: Builder) -> tuple[View, View, View]:
    """The tiles and the scales, as one batch, and the seal."""
    matrix = builder.views["weight"]
    scales = matrix.regroup((1, *matrix.shape))
    size = prod(tiled_shape(scales.shape))
    kept = planning.output(builder, U8, (size + _SEAL_BYTES,))
    return tiles_in(kept, scales.shape), scales, kept.narrow(0, size, _SEAL_BYTES)
