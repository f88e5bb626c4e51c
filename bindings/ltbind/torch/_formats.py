"""The formats of a layer, and its weight in and out of them.

These are torch's own operations, so a model can be converted on the CPU before it is moved.
"""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ltbind.torch import _microscaling

BLOCK = 128
MX, NV = "1x32", "1x16"  # the modes whose scales are bytes

_LIMITS = {"e4m3": _microscaling.E4M3_LIMIT, "e2m1": _microscaling.E2M1_LIMIT, "int8": 127.0}
_BLOCKS = {"128x128": (BLOCK, BLOCK), MX: (1, 32), NV: (1, 16)}
_LEAST_SCALE = 2.0**-126
_LEAST_GLOBAL_SCALE = 2.0**-121  # whose inverse over a block's least scale is still finite


def count_blocks(size: int, side: int = BLOCK) -> int:
    """How many blocks cover an axis."""
    return (size + side - 1) // side


class Quantized(NamedTuple):
    """A weight `[..., out, in]`. A layer stores each field as `<name>_<field>`."""

    values: Tensor
    scale: Tensor
    global_scale: Tensor | None = None  # NVFP4's second, which multiplies too

    def present(self) -> dict[str, Tensor]:
        """Those that it has, by field."""
        return {field: tensor for field, tensor in self._asdict().items() if tensor is not None}

    def named(self, name: str) -> dict[str, Tensor]:
        """The same, by their names in a layer or a state."""
        return {f"{name}_{field}": tensor for field, tensor in self.present().items()}


def scales_of(scale: Tensor, global_scale: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
    """As ltbind's functions take them."""
    return scale if global_scale is None else (scale, global_scale)


def input_scale_name(name: str) -> str:
    """The buffer with the calibrated scale of what this weight multiplies."""
    return "input_scale" if name == "weight" else f"{name}_input_scale"


class LayerFormat(NamedTuple):
    """How a layer stores its weight and quantises its input. `convert` takes its name."""

    name: str
    element: str  # as ltbind's functions call it
    dtype: torch.dtype  # of the values in a checkpoint
    storage: torch.dtype  # of a layer's values, an integer so that no package casts them
    weight_mode: str
    input_mode: str | None  # None: the input stays in 16 bits

    @property
    def is_microscaled(self) -> bool:
        """Then its scale is stored as uint8."""
        return self.weight_mode in (MX, NV)

    @property
    def has_blocks(self) -> bool:
        return self.weight_mode in _BLOCKS

    @property
    def has_global_scale(self) -> bool:
        return self.weight_mode == NV

    @property
    def can_train(self) -> bool:
        return self.input_mode is not None and self.element == "e4m3" and not self.is_microscaled

    @property
    def limit(self) -> float:
        """The largest of its values."""
        return _LIMITS[self.element]

    @property
    def per_byte(self) -> int:
        """How many values share one."""
        return 2 if self.element == "e2m1" else 1

    def stores_as(self, other: "LayerFormat") -> bool:
        """Whether the two differ at most in their inputs."""
        return (self.element, self.weight_mode) == (other.element, other.weight_mode)

    def block(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The height and width of what shares a scale, in a weight `[..., out, in]`."""
        if self.has_blocks:
            return _BLOCKS[self.weight_mode]
        n, k = shape[-2:]
        return (n, k) if self.weight_mode == "tensor" else (1, k)

    def values_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For a weight `[..., out, in]`."""
        return (*shape[:-1], shape[-1] // self.per_byte)

    def weight_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The reverse of `values_shape`."""
        return (*values_shape[:-1], values_shape[-1] * self.per_byte)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For a weight `[..., out, in]`."""
        *stack, n, k = shape
        if not self.has_blocks:
            return (*stack, 1) if self.weight_mode == "tensor" else (*stack, n, 1)
        height, width = self.block(shape)
        return (*stack, count_blocks(n, height), count_blocks(k, width))

    def global_scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A stack has one for each output, so that a checkpoint's gate and `up` keep their own."""
        return (1,) if len(shape) == 2 else tuple(shape[:-1])

    def stored_bytes(self, shape: tuple[int, ...]) -> int:
        """Of a weight `[..., out, in]` with its scales."""
        scale_bytes = prod(self.scale_shape(shape)) * (1 if self.is_microscaled else 4)
        if self.has_global_scale:
            scale_bytes += 4 * prod(self.global_scale_shape(shape))
        return prod(self.values_shape(shape)) + scale_bytes

    def largest(self, weight: Tensor) -> Tensor:
        """The largest magnitude under each scale, in float32."""
        largest = weight.new_empty(self.scale_shape(weight.shape), dtype=torch.float32)
        for matrix, out in _matrices(weight.detach(), largest):
            norms = torch.linalg.vector_norm(self._in_blocks(matrix), ord=torch.inf, dim=(-3, -1))
            out.copy_(norms.reshape(out.shape))
        return largest

    def largest_finite(self, weight: Tensor) -> Tensor:
        """The largest magnitude under each global scale: one float32 for each matrix."""
        largest = weight.new_empty((*weight.shape[:-2], 1), dtype=torch.float32)
        for matrix, out in _matrices(weight.detach(), largest):
            out.copy_(matrix.abs().nan_to_num_(nan=0, posinf=0).max())
        return largest

    def quantized(self, weight: Tensor, largest: Tensor | None = None) -> Quantized:
        """As `ltbind.quantize` gives them, but what is not finite spoils its scale.

        NVFP4's global scale is rounded up to a power of two.

        `largest` is given for a shard, which shares its float32 scales with others.
        """
        if self.weight_mode == MX:
            return self._in_mx(weight)
        if self.weight_mode == NV:
            return self._in_nvfp4(
                weight, self.largest_finite(weight) if largest is None else largest
            )
        limit = self.limit
        scale = _scale_for(self.largest(weight) if largest is None else largest, limit)
        values = weight.new_empty(weight.shape, dtype=self.dtype)
        for matrix, own_scale, out in _matrices(weight.detach(), scale, values):
            blocks = self._copy_in_blocks(matrix)
            blocks.div_(_for_blocks(own_scale, blocks)).clamp_(-limit, limit)
            if not self.dtype.is_floating_point:
                blocks.round_()
            out.copy_(_whole(blocks, matrix))
        return Quantized(values, scale)

    def _in_mx(self, weight: Tensor) -> Quantized:
        values, scale = self._empty_bytes(weight)
        for matrix, own_values, own_scale in _matrices(weight.detach(), values, scale):
            own_scale.copy_(_microscaling.to_e8m0(_over(self.largest(matrix), self.limit)))
            own_values.copy_(self._encoded(matrix, 1 / self._in_float32(own_scale)))
        return Quantized(values, scale)

    def _in_nvfp4(self, weight: Tensor, largest: Tensor) -> Quantized:
        """The order of the divisions decides ties, and is that of `ltbind.quantize`."""
        values, scale = self._empty_bytes(weight)
        wholes = _scale_for(largest, self.limit * _LIMITS["e4m3"]).clamp(min=_LEAST_GLOBAL_SCALE)
        wholes = _next_power_of_two(wholes)  # which checkpoints/fused.py can shift without loss
        matrices = _matrices(weight.detach(), wholes, values, scale)
        for matrix, whole, own_values, own_scale in matrices:
            wanted = _over(self.largest(matrix), self.limit) / whole
            own_scale.copy_(_microscaling.to_ue4m3(wanted))
            own_values.copy_(self._encoded(matrix, 1 / whole / self._in_float32(own_scale)))
        return Quantized(
            values, scale, wholes.expand(self.global_scale_shape(weight.shape)).clone()
        )

    def _empty_bytes(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """For its values, and the scales of its blocks."""
        values = weight.new_empty(self.values_shape(weight.shape), dtype=self.dtype)
        return values, weight.new_empty(self.scale_shape(weight.shape), dtype=torch.uint8)

    def _encoded(self, matrix: Tensor, factors: Tensor) -> Tensor:
        """The microscaled values, for the inverse of each block's scale."""
        blocks = self._copy_in_blocks(matrix)
        blocks.mul_(_for_blocks(factors, blocks)).clamp_(-self.limit, self.limit)
        scaled = _whole(blocks, matrix)
        return _microscaling.to_e2m1(scaled) if self.per_byte == 2 else scaled.to(self.dtype)

    def _copy_in_blocks(self, matrix: Tensor) -> Tensor:
        wide = matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return self._in_blocks(wide)

    def dequantized(self, quantized: Quantized, dtype: torch.dtype) -> Tensor:
        """The values have the format's dtype, or are its bytes."""
        values, scale, global_scale = quantized
        shape = self.weight_shape(values.shape)
        _, width = self.block(shape)
        if shape[-1] <= width or shape[-1] % width == 0:
            return self._dequantized(quantized, dtype)
        # In one piece, inductor's code for a CPU would leave a last, partial block unwritten.
        cut = shape[-1] // width * width // self.per_byte
        parts = (
            Quantized(values[..., :cut], scale[..., :-1], global_scale),
            Quantized(values[..., cut:], scale[..., -1:], global_scale),
        )
        return torch.cat([self._dequantized(part, dtype) for part in parts], dim=-1)

    def _dequantized(self, quantized: Quantized, dtype: torch.dtype) -> Tensor:
        values = quantized.values.detach().view(self.dtype)
        wide = _microscaling.from_e2m1(values, dtype) if self.per_byte == 2 else values.to(dtype)
        blocks = self._in_blocks(wide)
        blocks.mul_(_for_blocks(self._in_float32(quantized.scale), blocks))
        weight = _whole(blocks, wide).contiguous()
        if quantized.global_scale is None:
            return weight
        return weight.mul_(quantized.global_scale[..., None])  # it was exact until now

    def _in_float32(self, scale: Tensor) -> Tensor:
        if self.weight_mode == MX:
            return _microscaling.from_e8m0(scale)
        if self.weight_mode == NV:
            return _microscaling.from_ue4m3(scale)
        return scale

    def _in_blocks(self, weight: Tensor) -> Tensor:
        """As `[..., down, height, across, width]`, with one scale for each block."""
        n, k = weight.shape[-2:]
        height, width = self.block(weight.shape)
        if n % height or k % width:
            weight = F.pad(weight, (0, -k % width, 0, -n % height))
        return weight.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))


def _next_power_of_two(x: Tensor) -> Tensor:
    """For positive, normal float32 values. A power of two stays."""
    mantissa = (1 << 23) - 1
    return ((x.view(torch.int32) + mantissa) & ~mantissa).view(torch.float32)


def _scale_for(largest: Tensor, limit: float) -> Tensor:
    return _over(largest, limit).where(largest != 0, 1).clamp(min=_LEAST_SCALE)


def _over(largest: Tensor, limit: float) -> Tensor:
    return largest / largest.new_full((), limit)  # by a number, a GPU would multiply


def _matrices(weight: Tensor, *others: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """One expert at a time, so that a stack is never copied whole."""
    if weight.is_meta:
        return []
    if weight.ndim == 2:
        return [(weight, *others)]
    return zip(weight, *others, strict=True)


def _for_blocks(scale: Tensor, blocks: Tensor) -> Tensor:
    """The scale in a shape that broadcasts over what `_in_blocks` gives."""
    *stack, down, _, across, _ = blocks.shape
    return scale.reshape(*stack, down, 1, across, 1)


def _whole(blocks: Tensor, like: Tensor) -> Tensor:
    """The reverse of `_in_blocks`, without the padding."""
    n, k = like.shape[-2:]
    return blocks.flatten(-2).flatten(-3, -2)[..., :n, :k]


_FP8 = ("e4m3", torch.float8_e4m3fn, torch.uint8)
_INT8 = ("int8", torch.int8, torch.int8)
_FP4 = ("e2m1", torch.uint8, torch.uint8)

FORMATS = {
    row.name: row
    for row in (
        LayerFormat("fp8", *_FP8, "vector", "vector"),
        LayerFormat("fp8-tensor", *_FP8, "tensor", "tensor"),
        LayerFormat("fp8-block", *_FP8, "128x128", "1x128"),
        LayerFormat("fp8-weight", *_FP8, "vector", None),
        LayerFormat("fp8-block-weight", *_FP8, "128x128", None),
        LayerFormat("int8", *_INT8, "vector", "vector"),
        LayerFormat("int8-weight", *_INT8, "vector", None),
        LayerFormat("mxfp8", *_FP8, MX, MX),
        LayerFormat("mxfp8-weight", *_FP8, MX, None),
        LayerFormat("mxfp4-weight", *_FP4, MX, None),
        LayerFormat("nvfp4", *_FP4, NV, NV),
        LayerFormat("nvfp4-weight", *_FP4, NV, None),
    )
}


def parse(name: object, *, train: object = False) -> LayerFormat:
    """The format that a user has named."""
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r}. Choose from {', '.join(map(repr, FORMATS))}.")
    if not isinstance(train, bool):
        raise TypeError(f"train must be True or False, not {train!r}")
    if train and not FORMATS[name].can_train:
        able = ", ".join(repr(row.name) for row in FORMATS.values() if row.can_train)
        raise ValueError(
            f"train=True takes {able}, not {name!r}. Adapters train around any format without it."
        )
    return FORMATS[name]
