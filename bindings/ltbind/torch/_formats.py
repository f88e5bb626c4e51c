"""The formats of a layer, and its weight in and out of them.

These are torch's own operations, so a model can be converted on the CPU before it is moved.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK = 128


class Format(NamedTuple):
    name: str
    dtype: torch.dtype
    weight_mode: str
    input_mode: str | None  # None: the input stays in 16 bits

    @property
    def can_train(self) -> bool:
        return bool(self.input_mode and self.dtype.is_floating_point)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For a weight `[..., out, in]`."""
        *stack, n, k = shape
        blocks = (-(-n // BLOCK), -(-k // BLOCK))
        return (*stack, *{"tensor": (1,), "vector": (n, 1), "128x128": blocks}[self.weight_mode])

    def quantized(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """As `ltbind.quantize` gives them, but what is not finite spoils its scale."""
        limit = (torch.finfo if self.dtype.is_floating_point else torch.iinfo)(self.dtype).max
        wide = weight.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        blocks = self._in_blocks(wide)
        largest = torch.linalg.vector_norm(blocks, torch.inf, (-3, -1), keepdim=True)
        scale = largest / largest.new_full((), limit)  # by a number, a GPU would multiply
        scale = scale.where(largest != 0, 1).clamp(min=2.0**-126)
        blocks.div_(scale).clamp_(-limit, limit)
        values = (blocks if self.dtype.is_floating_point else blocks.round_()).to(self.dtype)
        return _whole(values, weight), scale.view(self.scale_shape(weight.shape))

    def dequantized(self, values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        blocks = self._in_blocks(values.detach().to(dtype))
        *stack, down, _, across, _ = blocks.shape
        return _whole(blocks.mul_(scale.reshape(*stack, down, 1, across, 1)), values)

    def _in_blocks(self, weight: Tensor) -> Tensor:
        """As `[..., down, height, across, width]`, with one scale for each block."""
        n, k = weight.shape[-2:]
        sizes = {"tensor": (n, k), "vector": (1, k), "128x128": (BLOCK, BLOCK)}
        height, width = sizes[self.weight_mode]
        if n % height or k % width:
            weight = F.pad(weight, (0, -k % width, 0, -n % height))
        return weight.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))


def _whole(blocks: Tensor, like: Tensor) -> Tensor:
    n, k = like.shape[-2:]
    return blocks.flatten(-2).flatten(-3, -2)[..., :n, :k].contiguous()


FORMATS = {
    row.name: row
    for row in (
        Format("fp8", torch.float8_e4m3fn, "vector", "vector"),
        Format("fp8-tensor", torch.float8_e4m3fn, "tensor", "tensor"),
        Format("fp8-block", torch.float8_e4m3fn, "128x128", "1x128"),
        Format("fp8-weight", torch.float8_e4m3fn, "vector", None),
        Format("fp8-block-weight", torch.float8_e4m3fn, "128x128", None),
        Format("int8", torch.int8, "vector", "vector"),
        Format("int8-weight", torch.int8, "vector", None),
    )
}


def parse(name: object, train: object) -> Format:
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
