"""Twins of the gather and convolution kernels, and the tensor maps that one of them reads.

A twin computes from the parameter block alone, and faults where the kernel would: on a misaligned
access, a grid that leaves work undone, or a tensor map that disagrees with the tile.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ltbind.testing import _memory, _numbers
from ltbind.testing._memory import Array, MemoryFault

Defines = dict[str, Any]
Work = Callable[[], None]

_INVALID_VALUE = 1


def _demand(condition: object, fault: str) -> None:
    if not condition:
        raise MemoryFault(fault)


def _aligned(size: int, *byte_counts: int) -> None:
    _demand(not any(count % size for count in byte_counts), f"misaligned {size}-byte access")


def _covers(threads: int) -> None:
    grid, block, _ = _memory.launch_shape()
    _demand(grid[0] * block[0] >= threads, "the grid leaves part of the output unwritten")


def _unpack(layout: str, address: int) -> tuple[Any, ...]:
    return struct.unpack(layout, _memory.read_bytes(address, struct.calcsize(layout)))


def gather(defines: Defines, parameters: int) -> Work:
    indices, table, out, first_bad, count, index_stride, index_size = _unpack("=4Q3q", parameters)
    rows, pitch, units, unit_stride, out_pitch, segments, bits = _unpack("=7q", parameters + 56)
    unit = defines["UNIT"]
    _aligned(unit, table, out, pitch, unit_stride, out_pitch)
    _demand(segments * defines["LOADS"] << bits >= units, "the segments do not cover a row")
    _covers(count * segments << bits)

    def run() -> None:
        wanted = _memory.view(indices, f"i{index_size}", (count,), (index_stride // index_size,))
        valid = (wanted >= 0) & (wanted.astype(np.int64) < rows)
        source = _memory.view(table, "u1", (rows, units, unit), (pitch, unit_stride, 1))
        target = _memory.view(out, "u1", (count, units, unit), (out_pitch, unit, 1))
        target[valid], target[~valid] = source[wanted[valid]], 0
        if first_bad and not valid.all():
            _memory.write(first_bad, "Q", min(_memory.read(first_bad, "Q"), int(valid.argmin())))

    return run


class _Geometry(NamedTuple):
    pixels: int
    height: int
    width: int
    out_height: int
    out_width: int
    groups: int
    channels: int
    filters: int
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int
    activation: int

    @property
    def images(self) -> int:
        return self.pixels // (self.out_height * self.out_width)


def _convolve(g: _Geometry, code: int, x: Array, weight: Array, bias: int, out: Array) -> None:
    """`x` is [n, h, w, groups, channels], `weight` [groups, filters, kh, kw, channels]."""
    padding = [(0, 0), (g.padding_h,) * 2, (g.padding_w,) * 2, (0, 0), (0, 0)]
    x, weight = np.pad(_numbers.widen(x, code), padding), _numbers.widen(weight, code)
    sums = np.zeros((g.groups, g.pixels, g.filters), np.float32)
    if bias:
        sums += _numbers.widen(_memory.view(bias, out.dtype, (g.groups, 1, g.filters)), code)
    with np.errstate(all="ignore"):
        for r, s in np.ndindex(g.kernel_h, g.kernel_w):
            taps = x[:, r * g.dilation_h :: g.stride_h, s * g.dilation_w :: g.stride_w]
            taps = taps[:, : g.out_height, : g.out_width].reshape(g.pixels, g.groups, g.channels)
            sums += taps.swapaxes(0, 1) @ weight[:, :, r, s].mT
        if g.activation:
            sums = np.maximum(sums, 0) if g.activation == 1 else _numbers.gelu(sums)
    out[...] = _numbers.narrow(sums.swapaxes(0, 1).reshape(out.shape), code)


def _portable(defines: Defines, parameters: int, weight_order: tuple[int, ...]) -> Work:
    x, weight, bias, out = _unpack("=4Q", parameters)
    g = _Geometry(*_unpack("=17i", parameters + 32))
    code = defines["ELEMENT"]
    dtype = _numbers.STORAGE[code]
    if g.channels:
        _aligned(defines["VECTOR"] * dtype.itemsize, x, weight)
    sizes = (g.groups, g.filters, g.kernel_h, g.kernel_w, g.channels)

    def run() -> None:
        pixels = _memory.view(x, dtype, (g.images, g.height, g.width, g.groups, g.channels))
        stored = _memory.view(weight, dtype, [sizes[axis] for axis in weight_order])
        target = _memory.view(out, dtype, (g.pixels, g.groups * g.filters))
        _convolve(g, code, pixels, stored.transpose(np.argsort(weight_order)), bias, target)

    return run


def conv_tiled(defines: Defines, parameters: int) -> Work:
    g = _Geometry(*_unpack("=17i", parameters + 32))
    _demand(g.channels % defines["VECTOR"] == 0, "a load straddles two pixels")
    tiles = -(-g.pixels // defines["TILE_PIXELS"]) * -(-g.filters // defines["TILE_FILTERS"])
    _demand(_memory.launch_shape()[0][0] == tiles * g.groups, "the grid is not one block a tile")
    return _portable(defines, parameters, (0, 1, 2, 3, 4))


def conv_depthwise(defines: Defines, parameters: int) -> Work:
    out, *sizes = _unpack("=Q17i", parameters + 24)
    g, vector = _Geometry(*sizes), defines["VECTOR"]
    _demand(vector == 1 or (g.filters == 1 and g.groups % vector == 0), "a load straddles groups")
    _aligned(vector * _numbers.STORAGE[defines["ELEMENT"]].itemsize, out)
    runs = g.images * -(-g.out_height // defines["ROWS"]) * g.out_width
    _covers(runs * g.groups * g.filters // vector)
    return _portable(defines, parameters, (2, 3, 0, 1, 4))


class _TensorMap(NamedTuple):
    """Our own content for the 128 opaque bytes. Axes run from the fastest, as in the driver."""

    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]  # for im2col: channels, pixels, both corners, the window's two steps

    def write(self, target: int) -> int:
        limits = (
            target % 64 == 0 and self.address % 16 == 0,
            all(0 < size <= 2**32 for size in self.sizes),
            all(stride % 16 == 0 and stride < 2**40 for stride in self.strides),
        )
        if not all(limits):
            return _INVALID_VALUE
        rank, box = len(self.sizes), len(self.box)
        fields = (self.address, *self.sizes, *self.strides, *self.box)
        _memory.write(target, f"=2i{2 * rank}Q{box}i", rank, box, *fields)
        return 0

    @classmethod
    def read(cls, source: int) -> "_TensorMap":
        rank, box = _unpack("=2i", source)
        fields = _unpack(f"={2 * rank}Q{box}i", source + 8)
        return cls(fields[0], fields[1 : rank + 1], fields[rank + 1 : 2 * rank], fields[2 * rank :])

    def view(self) -> Array:
        strides = [1, *(stride // 2 for stride in self.strides)]
        return _memory.view(self.address, "u2", self.sizes[::-1], strides[::-1])


def _axes(rank: int, sizes: int, strides: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return _unpack(f"={rank}Q", sizes), _unpack(f"={rank - 1}Q", strides)


def encode_tiled(target: int, _: int, rank: int, address: int, *rest: int) -> int:
    box = _unpack(f"={rank}i", rest[2])
    if not all(0 < extent <= 256 for extent in box):
        return _INVALID_VALUE
    return _TensorMap(address, *_axes(rank, *rest[:2]), box).write(target)


def encode_im2col(target: int, _: int, rank: int, address: int, *rest: int) -> int:
    sizes, strides, lower, upper, channels, pixels, element_strides = rest[:7]
    corners = (*_unpack("=2i", lower), *_unpack("=2i", upper))
    steps = _unpack("=2i", element_strides + 4)
    limits = (
        rank == 4 and channels <= 256 and pixels <= 1024,
        all(-128 <= corner <= 127 for corner in corners),
        all(0 < step <= 8 for step in steps),
    )
    if not all(limits):
        return _INVALID_VALUE
    box = (channels, pixels, *corners, *steps)
    return _TensorMap(address, *_axes(rank, sizes, strides), box).write(target)


def conv_hopper(defines: Defines, parameters: int) -> Work:
    x, weight, out = (_TensorMap.read(parameters + 128 * i) for i in range(3))
    bias, *sizes = _unpack("=Q17i", parameters + 384)
    g, code = _Geometry(*sizes), defines["ELEMENT"]
    pixels, filters = defines["PIXELS"], 64 * defines["WARPGROUPS"]
    reach = (g.kernel_w - 1) * g.dilation_w, (g.kernel_h - 1) * g.dilation_h
    corners = (-g.padding_w, -g.padding_h, g.padding_w - reach[0], g.padding_h - reach[1])
    boxes = (
        (defines["STEP"], pixels, *corners, g.stride_w, g.stride_h),
        (defines["STEP"], 1, min(filters, g.filters)),
        (64, pixels if defines["SPLIT"] == 1 else 16),
    )
    _demand((x.box, weight.box, out.box) == boxes, "a tensor map does not match the tile")
    _demand(max(reach) < 256, "an im2col offset has more than 8 bits")
    if defines["SPLIT"] > 1:
        tiles = -(-g.pixels // pixels) * -(-g.filters // filters)
        _demand(_memory.launch_shape()[0][0] == tiles * defines["SPLIT"], "not one cluster a tile")

    def run() -> None:
        dtype = _numbers.STORAGE[code]
        taps = weight.view().view(dtype).reshape(1, g.filters, g.kernel_h, g.kernel_w, g.channels)
        _convolve(g, code, x.view().view(dtype)[:, :, :, None], taps, bias, out.view().view(dtype))

    return run


TWINS = {twin.__name__: twin for twin in (gather, conv_tiled, conv_depthwise, conv_hopper)}
ENTRY_POINTS: dict[str, Callable[..., int]] = {
    "cuTensorMapEncodeTiled": encode_tiled,
    "cuTensorMapEncodeIm2col": encode_im2col,
}
