"""The stacked experts of transformers' mixtures, with quantised weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ltbind.torch import ops
from ltbind.torch._formats import LayerFormat, Quantized
from ltbind.torch.layers import frozen, mixture
from ltbind.torch.layers.converted import Converted

# By name, since transformers need not be installed. A subclass may compute anything.
_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_ACTIVATIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.GELUActivation": "gelu_erf",
    "transformers.activations.GELUTanh": "gelu",
    "transformers.activations.NewGELUActivation": "gelu",
    "transformers.activations.SiLUActivation": "silu",
}


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Empty unless the module says, as transformers has it say, that it is of the usual kind."""
    known = vars(module)
    if "has_gate" not in known or known.get("has_post_expert_norm"):
        return ()
    names = _names(module)
    weights = [module._parameters.get(name) for name in names]
    if all(w is not None and w.ndim == 3 and w.itemsize > 1 for w in weights):
        return names
    return ()


def _names(module: nn.Module) -> tuple[str, str]:
    up = "gate_up_proj" if module.has_gate else "up_proj"
    return up, "down_proj"


class Experts(Converted):
    """The stacked experts of a mixture in 8 or 4 bits, as `convert` makes them.

    It keeps the attributes of the module that it was, and borrows that class's gate.
    """

    __module__ = "ltbind.torch"

    def _become(self, origin: type[nn.Module], layer_format: LayerFormat, *, train: bool) -> None:
        self._origin, self.format = origin, layer_format.name
        self._is_transposed = self.is_transposed
        self.compute_dtype = self.down_proj.dtype

    def _weight_names(self) -> tuple[str, ...]:
        return _names(self)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sort the tokens by expert, project them up and down, and mix each token's results."""
        x, dtype = hidden_states, frozen.result_dtype(hidden_states)
        up_name, down_name = _names(self)
        up, up_scale, up_global_scale = self._stored(up_name)
        down, down_scale, down_global_scale = self._stored(down_name)
        frozen.check_values(up, self.format)
        frozen.check_values(down, self.format)

        needs_gradient = torch.is_grad_enabled() and (
            x.requires_grad or top_k_weights.requires_grad
        )
        activation = None if needs_gradient or dtype is torch.float64 else self._fused_activation()
        if activation is None:
            y = mixture.in_steps(
                x,
                top_k_index,
                top_k_weights,
                mixture.Stack(Quantized(up, up_scale, up_global_scale), self._bias(up_name)),
                mixture.Stack(
                    Quantized(down, down_scale, down_global_scale), self._bias(down_name)
                ),
                self._activate,
                self.format,
                dtype,
            )
        else:
            call = mixture.fused
            global_scales = () if up_global_scale is None else (up_global_scale, down_global_scale)
            if ops.is_watched(x):
                call = ops.nvfp4_mixture if global_scales else ops.mixture
                up, down = up.view(torch.int8), down.view(torch.int8)
            tensors = x, top_k_index, top_k_weights, up, up_scale, down, down_scale
            y = call(*tensors, activation, self.format, dtype, *global_scales)
        return y if y.dtype is x.dtype else y.to(x.dtype)

    def _bias(self, name: str) -> Tensor | None:
        return getattr(self, f"{name}_bias") if self.has_bias else None

    def _activate(self, hidden: Tensor) -> Tensor:
        return self._origin._apply_gate(self, hidden) if self.has_gate else self.act_fn(hidden)

    def _fused_activation(self) -> str | None:
        """The name of `_activate` in `ltbind.mixture`, if that can compute this layer."""
        if self.has_bias:
            return None
        if not self.has_gate:
            return _activation_name(self.act_fn)
        if _full_name(self._origin._apply_gate) != _DEFAULT_GATE:
            return None
        return "swiglu" if _activation_name(self.act_fn) == "silu" else None

    def extra_repr(self) -> str:
        return f"{self._origin.__name__}, format={self.format!r}"


def _activation_name(function: Any) -> str | None:
    """None for one that ltbind lacks, and for a module whose hooks must see its call."""
    if not isinstance(function, nn.Module):
        return "silu" if function is nn.functional.silu else None
    if function._forward_hooks or function._forward_pre_hooks:
        return None
    if type(function) is nn.GELU:
        return "gelu" if function.approximate == "tanh" else "gelu_erf"
    return _ACTIVATIONS.get(_full_name(type(function)))


def _full_name(function_or_class: Any) -> str:
    name = getattr(function_or_class, "__name__", "")
    return f"{function_or_class.__module__}.{name}"
