"""What a converted model checks in a state before any of its modules loads from it."""

from typing import Any

import torch
from torch import Tensor, nn

from ltbind.torch._formats import FORMATS, Quantized
from ltbind.torch.layers import experts, states
from ltbind.torch.layers.converted import Converted


def check_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook of the module that was converted: a layer's own check comes after others loaded."""
    for name, module in model.named_modules(remove_duplicate=False):
        own_prefix = f"{prefix}{name}." if name else prefix
        if isinstance(module, Converted):
            states.check(module, state, own_prefix)
            continue
        for own in module._parameters:
            if _would_be_cast(module, own, state, own_prefix + own):
                _widen(module, own, state, own_prefix)


check_state.__module__ = "ltbind.torch"


def is_transposed(module: nn.Module, name: str) -> bool | None:
    """Whether a floating-point weight is `[..., in, out]`. None if its layout is unknown."""
    if name in experts.weight_names(module):
        return bool(module.is_transposed)
    if name == "weight" and isinstance(module, nn.Linear):
        return False
    if name == "weight" and any(kind.__name__ == "Conv1D" for kind in type(module).__mro__):
        return True
    return None


def _would_be_cast(module: nn.Module, name: str, state: dict[str, Any], key: str) -> bool:
    """Whether torch would take quantised values for a weight that `convert` has left."""
    entry, parameter = state.get(key), module._parameters[name]
    if parameter is None or not isinstance(entry, Tensor):
        return False
    if entry.itemsize > 1 or entry.dtype is torch.bool:
        return False
    if not parameter.is_floating_point() or hasattr(module, f"{name}_scale"):
        return False  # another package's quantised layer
    return bool(parameter.itemsize > 1 or f"{key}_scale" in state)


def _widen(module: nn.Module, name: str, state: dict[str, Any], prefix: str) -> None:
    """Give the state the dequantised weight, as for a head that ltbind 0.1 converted."""
    key = prefix + name
    values, scale = state[key], state.get(f"{key}_scale")
    weight = _dequantized(module, name, Quantized(values, scale, state.get(f"{key}_global_scale")))
    if weight is None:
        has = f"a scale of shape {tuple(scale.shape)}" if isinstance(scale, Tensor) else "no scale"
        raise ValueError(
            f"{key} is {values.dtype} with {has}, which gives no weight for a "
            f"{type(module).__name__} in {module._parameters[name].dtype}. If those are the real "
            f"values, cast them. Otherwise: {states.CURE}"
        )
    state[key] = weight
    del state[f"{key}_scale"]
    state.pop(f"{key}_global_scale", None)
    state.pop(f"{prefix}input_scale", None)


def _dequantized(module: nn.Module, name: str, given: Quantized) -> Tensor | None:
    """In the dtype and layout of the module's weight. None if no format has such tensors."""
    transposed, dtype = is_transposed(module, name), module._parameters[name].dtype
    if (
        not isinstance(given.scale, Tensor)
        or transposed is None
        or given.values.ndim < 2
        or dtype.itemsize == 1
    ):
        return None
    for layer_format in FORMATS.values():
        fitted = states.fitted(layer_format, layer_format.weight_shape(given.values.shape), given)
        if given.values.dtype is layer_format.dtype and fitted is not None:
            together = [x.to(given.values.device) for x in fitted.present().values()]
            weight = layer_format.dequantized(Quantized(*together), dtype)
            return weight.mT.contiguous() if transposed else weight
    return None
