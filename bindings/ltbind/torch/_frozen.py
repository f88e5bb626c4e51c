"""The product with an 8-bit weight. Gradients reach its input and its bias."""

from typing import Any

import torch
from torch import Tensor

import ltbind
from ltbind.torch import _operators, _sharing
from ltbind.torch._formats import FORMATS

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def result_dtype(x: Tensor) -> torch.dtype:
    """As `F.linear` would choose it."""
    dtype = x.dtype
    if dtype not in _FLOATS:
        raise TypeError(
            f"the input of a converted layer is {dtype}. If its parent casts to the dtype of the "
            "weight, name the layer in convert's skip."
        )
    if torch._C._is_any_autocast_enabled() and dtype is not torch.float64 and not x.is_meta:
        place = x.device.type
        return torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else dtype
    return dtype


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor,
    input_scale: Tensor | None,
    format: str,
    dtype: torch.dtype,
) -> Tensor:
    learns = torch.is_grad_enabled()
    check_weight(weight, format, learns)
    if bias is not None and bias.dtype is not dtype:
        bias = bias.to(dtype)
    wanted = learns and (x.requires_grad or (bias is not None and bias.requires_grad))
    if _operators.is_watched(x):
        return _operator(x, weight.view(torch.int8), bias, scale, input_scale, format, dtype)
    return (_with_gradients if wanted else _run)(x, weight, bias, scale, input_scale, format, dtype)


def half_for(dtype: torch.dtype) -> torch.dtype:
    """The type of a weight-only product's input."""
    return dtype if dtype is torch.float16 else torch.bfloat16


def check_weight(weight: Tensor, format: str, learns: bool) -> None:
    if weight.dtype is not FORMATS[format].dtype:
        raise TypeError(
            f"the weight of a {format!r} layer has become {weight.dtype}. To give the layer a "
            "floating-point weight, use load_state_dict or ltbind.torch.restore."
        )
    if learns and weight.requires_grad:
        raise RuntimeError(
            "an 8-bit weight requires a gradient, but it cannot be trained. Use "
            "convert(model, train=True), or train adapters around it."
        )


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor,
    input_scale: Tensor | None,
    format: str,
    dtype: torch.dtype,
) -> Tensor:
    _, narrow, weight_mode, input_mode = FORMATS[format.removesuffix(_sharing.MARK)]
    if format.endswith(_sharing.MARK):
        x = x.view(narrow)
    elif x.dtype not in _FLOATS:  # an exported program has not checked
        raise TypeError(f"the input of a converted layer is {x.dtype}")
    elif input_scale is not None:
        input_mode = input_mode and "tensor"
    return ltbind.linear(
        x,
        weight if weight.dtype is narrow else weight.view(narrow),
        bias,
        weight_scale=scale,
        weight_mode=weight_mode,
        input_dtype=narrow if input_mode else half_for(dtype),
        input_mode=input_mode or "tensor",
        input_scale=input_scale,
        out_dtype=dtype,
    )


def _fake(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    if type(x) is not Tensor:  # a trace's, and not just one on the meta device
        _sharing.register()
    torch._check(x.shape[-1] == weight.shape[1], lambda: f"{x.shape} does not fit {weight.shape}")
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=others[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weight, _, scale, _, ctx.format, _ = inputs
    ctx.save_for_backward(weight, scale)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (weight, scale), dx, bias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        form = FORMATS[ctx.format]
        dx = dy @ form.dequantized(weight.view(form.dtype), scale, dy.dtype)
    if ctx.needs_input_grad[2]:
        bias = dy.reshape(-1, dy.shape[-1]).sum(0)
    return dx, None, bias, None, None, None, None


_operator = _operators.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor weight_scale, Tensor? input_scale, "
    "str format, ScalarType dtype) -> Tensor",
    _run,
    _fake,
)
_with_gradients = _operators.differentiate(_operator, _run, _save, _backward)
