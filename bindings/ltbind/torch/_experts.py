"""The stacked experts of transformers' mixtures, as two grouped products with 8-bit weights."""

from typing import Any

import torch
from torch import Tensor, nn

import ltbind
from ltbind.torch import _frozen, _operators
from ltbind.torch._formats import FORMATS, Format
from ltbind.torch._state import Converted


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Empty unless the module says, as transformers has it say, that it is of the usual kind."""
    known = vars(module)
    if (
        "has_gate" not in known
        or known.get("has_post_expert_norm")
        or isinstance(module, Converted)
    ):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    weights: list[Any] = [getattr(module, name, None) for name in names]
    is_plain = all(type(x) is nn.Parameter and x.ndim == 3 and x.itemsize > 1 for x in weights)
    return names if is_plain and not known.get("_is_expert_parallel") else ()


class Experts(Converted):
    """It keeps the attributes of the module that it was, and borrows that class's gate."""

    def _become(self, origin: type[nn.Module], form: Format, train: bool) -> None:
        self._origin, self._turned = origin, self.is_transposed
        self.compute_dtype = self.down_proj.dtype
        self._adopt(form, ("gate_up_proj" if self.has_gate else "up_proj", "down_proj"))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        dtype, (tokens, chosen) = _frozen.result_dtype(hidden_states), top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        numbers = torch.arange(len(self.down_proj), device=experts.device)
        offsets = torch.searchsorted(experts, numbers, right=True)

        def project(x: Tensor, name: str) -> Tensor:
            weight, scale = getattr(self, name), getattr(self, f"{name}_scale")
            _frozen.check_weight(weight, self.format, torch.is_grad_enabled())
            call = _operator if _operators.is_watched(x) else _with_gradients
            y = call(x, weight.view(torch.int8), scale, offsets, self.format, dtype)
            if not self.has_bias:
                return y
            return y + getattr(self, f"{name}_bias")[experts.clamp(max=len(weight) - 1)].to(dtype)

        hidden = project(hidden_states[order // chosen], self._narrow[0])
        hidden = self._origin._apply_gate(self, hidden) if self.has_gate else self.act_fn(hidden)
        y = project(hidden, "down_proj")
        y = torch.empty_like(y).index_copy_(0, order, y).view(tokens, chosen, y.shape[1])
        return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"{self._origin.__name__}, format={self.format!r}"


def _run(
    x: Tensor, weight: Tensor, scale: Tensor, offsets: Tensor, format: str, dtype: torch.dtype
) -> Tensor:
    _, narrow, weight_mode, input_mode = FORMATS[format]
    if input_mode:
        x, of_x = ltbind.quantize(x, narrow, mode=input_mode)
    else:
        x, of_x = x.to(_frozen.half_for(dtype)), None
    of_w = scale.mT if scale.ndim == 3 else scale
    scales = ltbind.ScaleSet(of_x, of_w, a_mode=input_mode or "tensor", b_mode=weight_mode)
    return ltbind.grouped_matmul(x, weight.view(narrow).mT, offsets, scales=scales, out_dtype=dtype)


def _fake(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1]), dtype=others[-1])


def _input_gradient(dy: Tensor, weight: Tensor, scale: Tensor, offsets: Tensor, format: str) -> Any:
    form = FORMATS[format]
    return ltbind.grouped_matmul(
        dy, form.dequantized(weight.view(form.dtype), scale, dy.dtype), offsets
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.format = inputs[4]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("converted experts have no second derivative: drop create_graph")
    return _gradient_operator(dy, *ctx.saved_tensors, ctx.format), *[None] * 5


_WEIGHTS = "Tensor weight, Tensor weight_scale, Tensor offsets, str format"
_operator = _operators.define(
    f"grouped_linear(Tensor x, {_WEIGHTS}, ScalarType dtype) -> Tensor", _run, _fake
)
_gradient_operator = _operators.define(
    f"grouped_gradient(Tensor dy, {_WEIGHTS}) -> Tensor",
    _input_gradient,
    lambda dy, weight, *_: dy.new_empty((dy.shape[0], weight.shape[2])),
)
_with_gradients = _operators.differentiate(_operator, _run, _save, _backward)
