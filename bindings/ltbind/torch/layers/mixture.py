"""A mixture's layer in two forms: `ltbind.mixture`, and steps that take any gate and gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import ltbind
from ltbind.torch import ops
from ltbind.torch._formats import FORMATS, Quantized
from ltbind.torch.layers import frozen, grouped


class Stack(NamedTuple):
    """One projection of all experts."""

    weight: Quantized
    bias: Tensor | None = None


def fused(
    x: Tensor,
    experts: Tensor,
    shares: Tensor,
    up: Tensor,
    up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    activation: str,
    format: str,
    dtype: torch.dtype,
    up_global_scale: Tensor | None = None,
    down_global_scale: Tensor | None = None,
) -> Tensor:
    """`up` and `down` hold the values, in any dtype of one byte."""
    layer_format = FORMATS[format]
    quantized_dtype, input_mode = layer_format.dtype, layer_format.input_mode
    return ltbind.mixture(
        x,
        experts,
        shares,
        up.view(quantized_dtype),
        down.view(quantized_dtype),
        up_scale=up_scale if up_global_scale is None else (up_scale, up_global_scale),
        down_scale=down_scale if down_global_scale is None else (down_scale, down_global_scale),
        weight_mode=layer_format.weight_mode,
        input_dtype=layer_format.element if input_mode else frozen.half_for(dtype),
        input_mode=input_mode,
        activation=activation,
        out_dtype=dtype,
    )


def in_steps(
    x: Tensor,
    experts: Tensor,
    shares: Tensor,
    up: Stack,
    down: Stack,
    activate: Callable[[Tensor], Tensor],
    format: str,
    dtype: torch.dtype,
) -> Tensor:
    """Two grouped products, with torch's own operations around them."""
    tokens, choices = experts.shape
    count = len(down.weight.values)
    # A number that is no expert's, as for one of another rank, is sorted last and adds nothing.
    is_absent = experts.clamp(0, count - 1) != experts
    shares = shares.masked_fill(is_absent, 0)
    sorted_experts, order = experts.masked_fill(is_absent, count).flatten().sort(stable=True)
    numbers = torch.arange(count, device=experts.device)
    offsets = torch.searchsorted(sorted_experts, numbers, right=True)

    def project(rows: Tensor, stack: Stack) -> Tensor:
        y = grouped.linear(rows, stack.weight, offsets, format, dtype)
        if stack.bias is None:
            return y
        return y + stack.bias[sorted_experts.clamp(max=count - 1)].to(dtype)

    by_expert = project(activate(project(x[order // choices], up)), down)
    by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert)
    by_token = by_token.view(tokens, choices, by_expert.shape[1])
    return (by_token * shares[..., None]).sum(1)


def _swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=-1)
    return F.silu(gate) * up


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "gelu_erf": F.gelu,
    "silu": F.silu,
    "swiglu": _swiglu,
}


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.activation, ctx.format, ctx.dtype = (x for x in inputs if not isinstance(x, Tensor))
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """For a program that was traced without gradients. It runs the layer again, in steps."""
    if torch.is_grad_enabled():
        raise RuntimeError("converted experts have no second derivative: drop create_graph")
    x, experts, shares, up, up_scale, down, down_scale, *global_scales = ctx.saved_tensors
    up_global_scale, down_global_scale = global_scales or (None, None)
    with torch.enable_grad():
        x, shares = x.detach().requires_grad_(), shares.detach().requires_grad_()
        stacks = (
            Stack(Quantized(up, up_scale, up_global_scale)),
            Stack(Quantized(down, down_scale, down_global_scale)),
        )
        activate = _ACTIVATIONS[ctx.activation]
        y = in_steps(x, experts, shares, *stacks, activate, ctx.format, ctx.dtype)
    dx, dshares = torch.autograd.grad(y, (x, shares), dy.to(y.dtype))
    return dx, None, dshares, *(None for _ in ctx.needs_input_grad[3:])


for _operator in (ops.mixture, ops.nvfp4_mixture):
    ops.implement(_operator, fused)
    ops.differentiate(_operator, fused, _save, _backward)
