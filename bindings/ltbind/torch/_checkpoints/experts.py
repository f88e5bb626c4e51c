"""Stacked experts, from and to a checkpoint, which has one stack or a linear layer for each."""

import re
import warnings
from typing import Any, NamedTuple

import torch
from transformers import conversion_mapping
from transformers.core_model_loading import Transpose

from ltbind.torch._checkpoints.layers import take_state
from ltbind.torch._checkpoints.schemes import Scheme, Settings
from ltbind.torch._formats import BLOCK

# For each part of a stacked parameter, such as the gate, each expert's name in the checkpoint.
Parts = list[list[str]]
# For each expert, the states of its parts.
States = list[list[dict[str, Any]]]

# transformers saves the weights of experts under their former names, but not their scales.
_LEFT_STACKED = {"_scale_inv": "weight_scale_inv", "_activation_scale": "activation_scale"}


class Stack(NamedTuple):
    """A tensor of the checkpoint that holds all experts."""

    name: str
    shape: tuple[int, ...]
    turned: bool  # it is [experts, in, out]


def only_stacks(converter: Any) -> bool:
    """Whether transformers would stack the experts, and at most join their outputs."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def as_stack(module: Any, parameter: str, stored: str, tensor: Any, converter: Any) -> Stack:
    """`converter` is how transformers would make the parameter of the tensor, or None."""
    count, height, width = getattr(module, parameter).shape
    name = stored.removesuffix(".weight")
    as_it_is = Stack(name, (count, height, width), module.is_transposed)
    if converter is None:
        return as_it_is
    step, *others = converter.operations
    if others or not isinstance(step, Transpose) or {step.dim0, step.dim1} != {1, 2}:
        raise ValueError(f"{stored} is quantised, but transformers would split, join or reorder it")
    if step.check_dims and height == width:  # this model's checkpoints come in both layouts
        raise ValueError(f"{stored} is square, so its shape does not tell if it is transposed")
    if step.check_dims and tuple(tensor.get_shape()) == as_it_is.shape:
        return as_it_is
    return Stack(name, (count, width, height), not module.is_transposed)


def take_stack(
    model: Any, tensors: dict[str, Any], key: str, stack: Stack, settings: Settings
) -> tuple[str, States]:
    schemes = {settings.scheme_of(stack.name, key, *_names_of(model, key))}
    scheme, format = _scheme_and_format(key, schemes)
    for suffix, role in _LEFT_STACKED.items():
        own = f"{stack.name}.{role}"
        if key + suffix in tensors and not (stack.name in tensors or own in tensors):
            tensors[own] = tensors.pop(key + suffix)
    state = take_state(tensors, stack.name, scheme, stack.shape, format, stack.turned)
    return format, [[{role: state[role][i] for role in state}] for i in range(stack.shape[0])]


def take_parts(
    model: Any, tensors: dict[str, Any], key: str, parts: Parts, settings: Settings
) -> tuple[str, States]:
    count, n, k = model.get_parameter(key).shape
    for names in parts:
        if [re.findall(r"\.(\d+)\.", name)[-1] for name in names] != [*map(str, range(count))]:
            raise ValueError(f"the checkpoint does not have all {count} experts of {key} in 8 bits")
    of_stack = _names_of(model, key)
    schemes = {  # to ignore the module is not to ignore the layers in it
        settings.scheme_of(name, *of_stack) or settings.scheme_of(name)
        for names in parts
        for name in names
    }
    scheme, format = _scheme_and_format(key, schemes)
    if scheme.weights == "block" and len(parts) > 1 and n // len(parts) % BLOCK:
        raise ValueError(f"a block of scales would span the gate and the rest of {key}")
    _share_out_scales(tensors, key, parts)
    return format, [
        [take_state(tensors, name, scheme, (n // len(parts), k), format) for name in names]
        for names in zip(*parts, strict=True)
    ]


def _names_of(model: Any, key: str) -> tuple[str, ...]:
    """What a config may call the module of this stack: by its name, or by its class."""
    name = key.rpartition(".")[0]
    return name, type(model.get_submodule(name)).__name__


def _share_out_scales(tensors: dict[str, Any], key: str, parts: Parts) -> None:
    """Give each expert its share of scales that were left stacked."""
    stack = f"{parts[0][0].rsplit('.', 2)[0]}.{key.rpartition('.')[2]}"
    for suffix, role in _LEFT_STACKED.items():
        have_own = any(f"{name}.{role}" in tensors for names in parts for name in names)
        if stack + suffix not in tensors or have_own:
            continue
        scales = tensors.pop(stack + suffix)[...]
        count = len(parts[0])
        if scales.shape[:1] != (count,) or (scales.numel() > count and len(scales[0]) % len(parts)):
            raise ValueError(f"{stack}{suffix} is {list(scales.shape)}, not one for each expert")
        for scale, names in zip(scales, zip(*parts, strict=True), strict=True):
            shares = scale.tensor_split(len(names)) if scale.numel() > 1 else [scale] * len(names)
            for name, share in zip(names, shares, strict=True):
                tensors[f"{name}.{role}"] = share


def _scheme_and_format(key: str, schemes: set[Scheme | None]) -> tuple[Scheme, str]:
    if len(schemes) > 1 or (scheme := schemes.pop()) is None:
        raise ValueError(
            f"the experts of {key} are in 8 bits, but not targeted alike by the config"
        )
    if scheme.inputs in ("static", "tensor"):
        warnings.warn(
            "the input of an expert gets finer scales, measured at each call", stacklevel=5
        )
    # A gate and its `up` each have their own scale, so one scale is repeated for each output.
    blocked = scheme.weights == "block"
    inputs = scheme.inputs and ("group" if blocked else "token")
    return scheme, scheme._replace(weights="block" if blocked else "channel", inputs=inputs).format


def stacked(name: str, experts: States, device: Any) -> dict[str, Any]:
    def joined(role: str) -> Any:
        whole = torch.cat([part[role] for parts in experts for part in parts])
        return whole.unflatten(0, (len(experts), -1)).to(device)

    return {name: joined("weight"), f"{name}_scale": joined("weight_scale")}


def unstack(model: Any, name: str, state: dict[str, Any]) -> None:
    """Replace the stacked parameters of this module in `state`."""
    module = model.get_submodule(name)
    conversions = conversion_mapping.get_model_conversion_mapping(model)
    converters = [c for c in conversions if hasattr(c, "operations") and only_stacks(c)]
    for key in (f"{name}.{parameter}" for parameter in module._narrow):
        found = next((c for c in converters if key.endswith(c.target_patterns[0])), None)
        weight, scale = state.pop(key), state.pop(f"{key}_scale")
        count = len(found.source_patterns) if found else 1
        spans = "block" in module.format and count > 1 and weight.shape[1] // count % BLOCK
        if not found or spans or module.is_transposed:
            raise ValueError(
                f"{key} cannot be stored as a linear layer for each expert, as compressed-tensors "
                "needs it: save the model's state_dict instead"
            )
        for part, pattern in enumerate(found.source_patterns):
            plain = pattern.replace("\\.", ".").strip("^$")  # some are regular expressions
            for i, (values, scales) in enumerate(zip(weight, scale, strict=True)):
                stored = key.removesuffix(found.target_patterns[0]) + plain.replace("*", str(i))
                own = scales.chunk(count)[part] if scales.ndim == 2 else scales
                state[stored] = values.chunk(count)[part].to("cpu", copy=True)
                state[f"{stored}_scale"] = own.to("cpu", copy=True)
