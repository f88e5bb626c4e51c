"""The grouped product with a stack of quantised weights. Gradients reach its input."""

from typing import Any

import torch
from torch import Tensor

import ltbind
from ltbind.torch import ops
from ltbind.torch._formats import BLOCK, FORMATS, LayerFormat, Quantized, count_blocks, scales_of
from ltbind.torch.layers import frozen

_WIDENED_BYTES = 1 << 28  # of the weights at a time, in the backward pass
_LEAST_COLUMNS = 32  # which keep the rows of a part aligned, and its microscaled blocks whole


def linear(
    x: Tensor, weight: Quantized, offsets: Tensor, format: str, dtype: torch.dtype
) -> Tensor:
    """By the cheapest way that tracers and autograd allow."""
    arguments = x, weight.values.view(torch.int8), weight.scale, offsets, format, dtype
    if not ops.is_watched(x):
        return _with_gradients(*arguments, weight.global_scale)
    if weight.global_scale is None:
        return ops.grouped_linear(*arguments)
    return ops.nvfp4_grouped_linear(*arguments, weight.global_scale)


def _run(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offsets: Tensor,
    format: str,
    dtype: torch.dtype,
    global_scale: Tensor | None = None,
) -> Tensor:
    """The product of each expert's rows of x with its weight."""
    layer_format = FORMATS[format]
    input_mode = layer_format.input_mode
    if input_mode is None:
        x, x_scale, input_mode = x.to(frozen.half_for(dtype)), None, "tensor"
    else:
        x, x_scale = ltbind.quantize(x, layer_format.element, mode=input_mode)
    weight_scale = scales_of(scale.mT if scale.ndim == 3 else scale, global_scale)
    scales = ltbind.ScaleSet(
        x_scale, weight_scale, a_mode=input_mode, b_mode=layer_format.weight_mode
    )
    values = weight.view(layer_format.dtype).mT
    return ltbind.grouped_matmul(x, values, offsets, scales=scales, out_dtype=dtype)


def _input_gradient(
    dy: Tensor,
    weight: Tensor,
    scale: Tensor,
    offsets: Tensor,
    format: str,
    global_scale: Tensor | None = None,
) -> Any:
    """Some columns of all weights at a time, since the host does not know the experts' rows."""
    layer_format, stack = FORMATS[format], Quantized(weight, scale, global_scale)
    count, n, k = layer_format.weight_shape(weight.shape)
    fitting = max(_WIDENED_BYTES // max(count * n * dy.itemsize, 1), _LEAST_COLUMNS)
    width = 1 << (fitting.bit_length() - 1)  # so a part has whole blocks, or lies within one
    dx = dy.new_empty((len(dy), k))
    for start in range(0, k, width):
        columns = slice(start, min(start + width, k))
        part = _dequantized(layer_format, stack, columns, dy.dtype)
        ltbind.grouped_matmul(dy, part, offsets, out=dx[:, columns])
        del part  # before the next is made
    return dx


def _dequantized(
    layer_format: LayerFormat, stack: Quantized, columns: slice, dtype: torch.dtype
) -> Tensor:
    values, scale, global_scale = stack
    per_byte = layer_format.per_byte
    values = values[..., columns.start // per_byte : columns.stop // per_byte]
    if layer_format.has_blocks:
        _, width = layer_format.block(values.shape)
        scale = scale[..., columns.start // width : count_blocks(columns.stop, width)]
    if layer_format.weight_mode == "128x128" and values.shape[-1] < BLOCK:
        # As blocks, they would be padded to the full width.
        scale = scale.repeat_interleave(BLOCK, dim=1)[:, : values.shape[1]]
        layer_format = layer_format._replace(weight_mode="vector")
    return layer_format.dequantized(Quantized(values, scale, global_scale), dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _x, weight, scale, offsets, format, _dtype, *global_scale = inputs
    ctx.format = format
    ctx.save_for_backward(offsets, weight, scale, *global_scale)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("converted experts have no second derivative: drop create_graph")
    offsets, *stored = ctx.saved_tensors
    weight, scale, global_scale = Quantized(*stored)
    if global_scale is None:
        dx = ops.grouped_gradient(dy, weight, scale, offsets, ctx.format)
    else:
        dx = ops.nvfp4_grouped_gradient(dy, weight, scale, offsets, ctx.format, global_scale)
    return dx, *(None for _ in ctx.needs_input_grad[1:])


ops.implement(ops.grouped_linear, _run)
ops.implement(ops.grouped_gradient, _input_gradient)
ops.implement(ops.nvfp4_grouped_linear, _run)
ops.implement(ops.nvfp4_grouped_gradient, _input_gradient)
ops.differentiate(ops.nvfp4_grouped_linear, _run, _save, _backward)
_with_gradients = ops.differentiate(ops.grouped_linear, _run, _save, _backward)
