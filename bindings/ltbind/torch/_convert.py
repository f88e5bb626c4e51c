"""`convert` and `restore`. A layer changes its class, and so keeps its hooks and its parents."""

import warnings
from typing import Any, TypeVar

from torch import nn

from ltbind.torch import _experts, _formats, _guards, _selection
from ltbind.torch._linear import Linear
from ltbind.torch._state import Converted

Model = TypeVar("Model", bound=nn.Module)

_LARGE = 1 << 20  # elements of a weight that is worth a warning


def convert(
    model: Model, format: str = "fp8", skip: _selection.Skip = (), train: bool = False
) -> Model:
    """Turn each `nn.Linear` and transformers' `Conv1D` into a `Linear`, in place, on any device.

    The stacked experts of transformers' mixtures become 8-bit too, unless `train`.

    `format` is "fp8", "fp8-tensor", "fp8-block", "int8", or for an input that stays in 16 bits
    "fp8-weight", "fp8-block-weight" or "int8-weight". With `train`, weights stay floating-point
    parameters, and the three products of a step run in FP8.

    `skip` has full names or glob patterns of modules to leave with all that is in them, or is a
    function of `(module, name)` that is true for a layer to leave. An output head, tied weights,
    and the layers that are known to have their weight read by their parent are left anyway.
    """
    _check_model(model)
    form = _formats.parse(format, train)
    wanted = _selection.wanted(model, skip)
    for name, module in wanted.items():
        _check_layer(name, module, format, train)
        if not train:
            _guards.check_parent(model.get_submodule(name.rpartition(".")[0]))
    try:
        for module in wanted.values():
            if kind := _converted_class(module, train):
                _convert_layer(module, kind, form, train)
    finally:
        _guards.guard(model)
    _warn_of_the_rest(model, wanted)
    return model


def restore(model: Model) -> Model:
    """Give each converted layer its former class again, in place. A weight keeps its rounding.

    It needs a gradient if it did before, unless the model has adapters or has been frozen.
    """
    _check_model(model)
    adapters = [*filter(_guards.is_adapter, model.modules())]
    for wrapper in adapters:
        if getattr(wrapper.get_base_layer(), "_turned", False):
            wrapper.fan_in_fan_out = True  # PEFT took it for an nn.Linear
    others = [x.requires_grad for x in model.parameters() if x.itemsize > 1]
    is_frozen = adapters or (others and not any(others))
    for module in model.modules():
        if isinstance(module, Converted):
            module._needed_gradients &= not is_frozen
            module._restore()
            _rebind(module)
    _guards.unguard(model)
    return model


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _check_layer(name: str, module: nn.Module, format: str, train: bool) -> None:
    name = name or "the layer"
    if isinstance(module, Converted):
        if (module.format, not module._narrow) != (format, train):
            raise ValueError(
                f"{name} is converted already ({module.extra_repr()}). Skip it, or call "
                "ltbind.torch.restore first."
            )
    elif _converted_class(module, train):
        if getattr(vars(module).get("_hf_hook"), "offload", False):
            raise ValueError(f"the weight of {name} is offloaded. Convert before offloading.")
        if "forward" in vars(module) and "_old_forward" not in vars(module):
            raise ValueError(f"the forward of {name} was replaced. Skip it, or convert first.")


def _converted_class(module: nn.Module, train: bool) -> type | None:
    if _selection.is_linear(module):
        return Linear
    return _experts.Experts if _experts.weight_names(module) and not train else None


def _convert_layer(module: nn.Module, kind: type, form: _formats.Format, train: bool) -> None:
    origin, module.__class__ = type(module), kind
    try:
        module._become(origin, form, train)
    except BaseException:  # out of memory, say: calling `convert` again goes on from here
        module._restore()
        raise
    _rebind(module)


def _rebind(module: nn.Module) -> None:
    """accelerate's hooks hold the `forward` of the class that the layer had."""
    if "_old_forward" in vars(module):
        module._old_forward = type(module).forward.__get__(module)


def _warn_of_the_rest(model: nn.Module, wanted: dict[str, nn.Module]) -> None:
    large = [
        f"{name or 'the model'} ({type(module).__name__})"
        for name, module in wanted.items()
        if not isinstance(module, Converted | nn.modules.conv._ConvNd)
        and any(x.numel() >= _LARGE for x in module.parameters(recurse=False))
    ]
    if large:
        warnings.warn(
            f"convert left the large weights of {len(large)} modules as they were, since it has "
            f"no layer for them. The first is {large[0]}. To silence this, skip them.",
            stacklevel=3,
        )
    elif not any(isinstance(module, Converted) for module in model.modules()):
        warnings.warn("convert found no layer to convert.", stacklevel=3)
