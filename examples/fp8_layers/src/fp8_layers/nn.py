"""The layer as a torch custom op, which torch.compile calls without looking inside."""

import torch
from torch import Tensor

import fp8_layers

__all__ = ["FP8Linear", "linear"]


@torch.library.custom_op("fp8_layers::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, mode: str) -> Tensor:
    """`fp8_layers.linear` on torch's current stream."""
    result: Tensor = fp8_layers.linear(x, weight, scale, bias, mode)
    return result


@linear.register_fake
def _(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, mode: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))  # ltbind.matmul's results are contiguous


class FP8Linear(torch.nn.Module):
    """An `nn.Linear` quantised for inference. It must be on its GPU, in its final dtype."""

    def __init__(self, source: torch.nn.Linear) -> None:
        super().__init__()
        self.mode = fp8_layers.scale_mode()
        weight, scale = fp8_layers.quantize_weight(source.weight, self.mode)
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale)
        self.register_buffer("bias", None if source.bias is None else source.bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = linear(x, self.weight, self.scale, self.bias, self.mode)
        return result
