"""Refusals for other libraries' methods that would take 8-bit values for the weight itself.

Each stands in the instance's own attributes, in front of the method of its class.
"""

from functools import partial
from typing import Any

from torch import nn

from ltbind.torch._state import Converted, check_state


def guard(model: nn.Module) -> None:
    unguard(model)
    model.register_load_state_dict_pre_hook(check_state)
    for module in model.modules():
        _guard_adapter(module, "base_layer", module._modules.get("base_layer"))
        is_transformers = hasattr(type(module), "get_output_embeddings")
        if is_transformers and any(getattr(inner, "_narrow", ()) for inner in module.modules()):
            module.save_pretrained = partial(_save_pretrained, module)


def unguard(model: nn.Module) -> None:
    for module in model.modules():
        hooks = module._load_state_dict_pre_hooks
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", 0) is check_state]:
            del hooks[key]
        for name, method in [*vars(module).items()]:
            if isinstance(method, partial) and method.func in (
                _merge,
                _update_layer,
                _save_pretrained,
            ):
                delattr(module, name)


def _is_narrow(module: Any) -> bool:
    return isinstance(module, Converted) and bool(module._narrow or module._turned)


def _guard_adapter(parent: nn.Module, name: str, child: Any) -> None:
    """PEFT offers a layer no say in what is done to it, but does register it as `base_layer`."""
    if name == "base_layer" and _is_narrow(child):
        parent.merge = partial(_merge, parent)
        parent.update_layer = partial(_update_layer, parent)
        check_adapter(parent)


def check_adapter(wrapper: nn.Module) -> None:
    if any(getattr(wrapper, "use_dora", {}).values()):
        raise TypeError("DoRA reads the weight of its layer, which is in 8 bits. Use plain LoRA.")


def _save_pretrained(model: nn.Module, *arguments: Any, **options: Any) -> None:
    adapters_only = getattr(model, "_hf_peft_config_loaded", False)
    if not adapters_only and any(getattr(inner, "_narrow", ()) for inner in model.modules()):
        raise TypeError(
            "transformers would save 8-bit weights as if they had no scales. Use "
            "ltbind.torch.save_pretrained(model, folder), or restore the model first."
        )
    type(model).save_pretrained(model, *arguments, **options)


def _merge(wrapper: nn.Module, *arguments: Any, **options: Any) -> None:
    if _is_narrow(wrapper.base_layer):
        raise TypeError(
            "an adapter cannot be merged into a converted layer: rounding would drop most of it. "
            "Call ltbind.torch.restore(model), merge, and convert again."
        )
    type(wrapper).merge(wrapper, *arguments, **options)


def _update_layer(wrapper: nn.Module, *arguments: Any, **options: Any) -> None:
    type(wrapper).update_layer(wrapper, *arguments, **options)
    check_adapter(wrapper)


nn.modules.module.register_module_module_registration_hook(_guard_adapter)
