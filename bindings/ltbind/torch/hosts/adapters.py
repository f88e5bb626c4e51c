"""PEFT's adapters. Those that read a weight get its values, and those that write it an error."""

from torch import nn


def is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def check_parent(name: str, parent: nn.Module) -> None:
    """Before the layer `name` in it gets a quantised weight."""
    if not is_adapter(parent):
        return
    if getattr(parent, "merged_adapters", None):
        raise TypeError(
            "a merged adapter could not be taken out of quantised weights again. Call "
            "unmerge_adapter or merge_and_unload first."
        )
    if "parameter_name" in vars(parent):  # LoRA's `target_parameters`
        raise TypeError(
            f"an adapter replaces a parameter of {name} at each call, and a quantised weight is "
            "read-only. Skip the module in convert, as skip='*.experts' does."
        )
