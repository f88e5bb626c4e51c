"""Refusals for PEFT's methods that would take 8-bit values for the weight itself."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ltbind.torch._state import Converted, check_state

# LoRA's other initialisations read the weight, change it, or take its dtype.
_INITIALISATIONS = (True, False, "gaussian", "eva", "nora")


class _Method:
    """Stands in an instance, before the method of its class. It makes no cycle of references."""

    def __init__(self, function: Callable[..., None], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    def __call__(self, *arguments: Any, **options: Any) -> None:
        self._function(self._module(), *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._function, self._module())


def guard(model: nn.Module) -> None:
    unguard(model)
    model.register_load_state_dict_pre_hook(check_state)
    for module in model.modules():
        _guard_adapter(module, "base_layer", module._modules.get("base_layer"))


def unguard(model: nn.Module) -> None:
    for module in model.modules():
        hooks = module._load_state_dict_pre_hooks
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", 0) is check_state]:
            del hooks[key]
        for name in [name for name, value in vars(module).items() if isinstance(value, _Method)]:
            delattr(module, name)


def is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def check_parent(parent: nn.Module) -> None:
    """Before a layer in it gets an 8-bit weight."""
    _check_adapter(parent)
    if getattr(parent, "merged_adapters", None):
        raise TypeError(
            "a merged adapter could not be taken out of 8-bit weights again. Call "
            "unmerge_adapter or merge_and_unload first."
        )


def _check_adapter(wrapper: nn.Module) -> None:
    if is_adapter(wrapper):
        for variant in getattr(wrapper, "lora_variant", {}).values():
            _check_kind(type(variant))
        _check_kind(type(wrapper))


def _check_kind(kind: type) -> None:
    """PEFT's other kinds of adapter read the weight, or add to it."""
    name = f"{kind.__module__}.{kind.__name__}"
    if name != "peft.tuners.lora.layer.Linear":
        raise TypeError(
            f"only plain LoRA on linear layers works with 8-bit weights, and this is {name}. "
            "Target other modules, or skip these in convert, as skip='*.experts' does."
        )


def _guard_adapter(parent: nn.Module, name: str, child: Any) -> None:
    """PEFT offers a layer no say in what is done to it, but does register it as `base_layer`."""
    if name != "base_layer" or not isinstance(child, Converted) or not is_adapter(parent):
        return
    if child._narrow or child._turned:
        _check_adapter(parent)
        parent.merge = _Method(_merge, parent)
        parent.update_layer = _Method(_update_layer, parent)


def _merge(wrapper: nn.Module, *arguments: Any, **options: Any) -> None:
    if isinstance(wrapper.base_layer, Converted):
        raise TypeError(
            "an adapter cannot be merged into a converted layer: rounding would drop most of it. "
            "Call ltbind.torch.restore(model), merge, and convert again."
        )
    type(wrapper).merge(wrapper, *arguments, **options)


def _update_layer(wrapper: nn.Module, *arguments: Any, **options: Any) -> None:
    config = options.get("config")
    if config is None:  # older PEFT, which would give the adapter the weight's 8-bit dtype
        raise TypeError("adding an adapter to a converted layer needs PEFT 0.19 or later")
    if (start := config.init_lora_weights) not in _INITIALISATIONS:
        raise TypeError(f"init_lora_weights={start!r} needs plain layers: convert afterwards")
    if variant := wrapper.resolve_lora_variant(config=config):
        _check_kind(type(variant))
    type(wrapper).update_layer(wrapper, *arguments, **options)


nn.modules.module.register_module_module_registration_hook(_guard_adapter)
