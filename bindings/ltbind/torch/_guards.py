"""Refusals for other libraries' methods that would take 8-bit values for the weight itself."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ltbind.torch._state import Converted, check_state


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
        if hasattr(type(module), "get_output_embeddings") and _has_8_bits(module):
            module.save_pretrained = _Method(_save_pretrained, module)


def unguard(model: nn.Module) -> None:
    for module in model.modules():
        hooks = module._load_state_dict_pre_hooks
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", 0) is check_state]:
            del hooks[key]
        for name in [name for name, value in vars(module).items() if isinstance(value, _Method)]:
            delattr(module, name)


def is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def check_adapter(wrapper: nn.Module) -> None:
    """PEFT's other kinds of adapter read the weight, or add to it."""
    kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
    kind = "DoRA" if any(getattr(wrapper, "use_dora", {}).values()) else kind
    if is_adapter(wrapper) and kind != "peft.tuners.lora.layer.Linear":
        raise TypeError(
            f"only plain LoRA on linear layers works with 8-bit weights, and this is {kind}. "
            "Target other modules, or skip these in convert, as skip='*.experts' does."
        )


def _has_8_bits(module: nn.Module) -> bool:
    return any(isinstance(inner, Converted) and inner._narrow for inner in module.modules())


def _guard_adapter(parent: nn.Module, name: str, child: Any) -> None:
    """PEFT offers a layer no say in what is done to it, but does register it as `base_layer`."""
    if name != "base_layer" or not isinstance(child, Converted) or not is_adapter(parent):
        return
    if child._narrow or child._turned:
        check_adapter(parent)
        parent.merge = _Method(_merge, parent)
        parent.update_layer = _Method(_update_layer, parent)


def _save_pretrained(model: nn.Module, *arguments: Any, **options: Any) -> None:
    if _has_8_bits(model) and not getattr(model, "_hf_peft_config_loaded", False):
        raise TypeError(
            "transformers would save 8-bit weights as if they had no scales. Use "
            "ltbind.torch.save_pretrained(model, folder), or restore the model first."
        )
    type(model).save_pretrained(model, *arguments, **options)


def _merge(wrapper: nn.Module, *arguments: Any, **options: Any) -> None:
    if isinstance(wrapper.base_layer, Converted):
        raise TypeError(
            "an adapter cannot be merged into a converted layer: rounding would drop most of it. "
            "Call ltbind.torch.restore(model), merge, and convert again."
        )
    type(wrapper).merge(wrapper, *arguments, **options)


def _update_layer(wrapper: nn.Module, *arguments: Any, **options: Any) -> None:
    type(wrapper).update_layer(wrapper, *arguments, **options)
    check_adapter(wrapper)


nn.modules.module.register_module_module_registration_hook(_guard_adapter)
