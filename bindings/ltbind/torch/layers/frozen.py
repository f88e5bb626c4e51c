"""The product with a quantised weight. Gradients reach its input and its bias."""

from typing import Any

import torch
from torch import Tensor

import ltbind
from ltbind.torch import ops
from ltbind.torch._formats import FORMATS, Quantized, scales_of
from ltbind.torch.layers import sharing

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def result_dtype(x: Tensor) -> torch.dtype:
    """As `F.linear` would choose it."""
    dtype = x.dtype
    if dtype not in _FLOATS:
        raise TypeError(
            f"the input of a converted layer is {dtype}. If its parent casts to the dtype of its "
            "first parameter, name the layer in convert's skip."
        )
    if torch._C._is_any_autocast_enabled() and dtype is not torch.float64:
        device = ops.device_meant(x)
        if device and torch.is_autocast_enabled(device.type):
            return torch.get_autocast_dtype(device.type)
    return dtype


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor,
    input_scale: Tensor | None,
    format: str,
    dtype: torch.dtype,
    global_scale: Tensor | None,
) -> Tensor:
    """A layer's call, by the cheapest way that tracers and autograd allow."""
    check_values(weight, format)
    if bias is not None and bias.dtype is not dtype:
        bias = bias.to(dtype)
    if ops.is_watched(x):
        arguments = x, weight.view(torch.int8), bias, scale, input_scale, format, dtype
        if global_scale is None:
            return ops.linear(*arguments)
        return ops.nvfp4_linear(*arguments, global_scale)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _with_gradients(x, weight, bias, scale, input_scale, format, dtype, global_scale)
    return _run(x, weight, bias, scale, input_scale, format, dtype, global_scale)


def half_for(dtype: torch.dtype) -> torch.dtype:
    """The type of a weight-only product's input."""
    return dtype if dtype is torch.float16 else torch.bfloat16


def check_values(values: Tensor, format: str) -> None:
    if values.dtype is not FORMATS[format].storage:
        raise TypeError(
            f"the stored values of a {format!r} layer have become {values.dtype}. To give the "
            "layer a floating-point weight, use load_state_dict or ltbind.torch.restore."
        )


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor,
    input_scale: Tensor | None,
    format: str,
    dtype: torch.dtype,
    global_scale: Tensor | None = None,
) -> Tensor:
    """The product itself. `weight` holds the values, in any dtype of one byte."""
    layer_format = FORMATS[format]
    element = layer_format.element
    if layer_format.input_mode is None:  # then a calibrated scale is only kept for saving
        input_dtype, input_mode, input_scale = half_for(dtype), "tensor", None
    elif input_scale is not None and not layer_format.is_microscaled:  # calibrated
        input_dtype, input_mode = element, "tensor"
    else:
        input_dtype, input_mode = element, layer_format.input_mode
    return ltbind.linear(
        x,
        weight,
        bias,
        weight_scale=scale if global_scale is None else (scale, global_scale),
        weight_mode=layer_format.weight_mode,
        input_dtype=input_dtype,
        input_mode=input_mode,
        input_scale=input_scale,
        out_dtype=dtype,
        weight_dtype=element,  # a view in that dtype would take 1 us
    )


def _run_operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor,
    input_scale: Tensor | None,
    format: str,
    dtype: torch.dtype,
    global_scale: Tensor | None = None,
) -> Tensor:
    if format.endswith(ops.STORED_SUFFIX):
        format = format.removesuffix(ops.STORED_SUFFIX)
        return sharing.linear_of_rows(x, weight, bias, scale, input_scale, format, dtype)
    if x.dtype not in _FLOATS:  # an exported program has not checked
        raise TypeError(f"the input of a converted layer is {x.dtype}")
    return _run(x, weight, bias, scale, input_scale, format, dtype, global_scale)


def dequantized(weight: Quantized, format: str, *, like: Tensor) -> Tensor:
    """The weight for a product with `like`: in one pass of ltbind's, where torch takes two."""
    layer_format, dtype = FORMATS[format], like.dtype
    if dtype.itemsize != 2 or ops.is_watched(like):
        return layer_format.dequantized(weight, dtype)
    values = weight.values.view(layer_format.dtype)
    scales = scales_of(weight.scale, weight.global_scale)
    return ltbind.dequantize(values, scales, mode=layer_format.weight_mode, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _x, weight, _bias, scale, _input_scale, format, _dtype, *global_scale = inputs
    ctx.format = format
    ctx.save_for_backward(weight, scale, *global_scale)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needs_dx, _, needs_dbias, *others = ctx.needs_input_grad
    dx = dbias = None
    if needs_dx:
        dx = dy @ dequantized(Quantized(*ctx.saved_tensors), ctx.format, like=dy)
    if needs_dbias:
        dbias = dy.reshape(-1, dy.shape[-1]).sum(0)
    return dx, None, dbias, *(None for _ in others)


ops.implement(ops.linear, _run_operator)
ops.implement(ops.nvfp4_linear, _run_operator)
ops.differentiate(ops.nvfp4_linear, _run, _save, _backward)
_with_gradients = ops.differentiate(ops.linear, _run, _save, _backward)
