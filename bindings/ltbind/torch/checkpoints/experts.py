"""Stacked experts, from a checkpoint that has one stack or a linear layer for each."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ltbind.torch._formats import BLOCK, FORMATS, Quantized
from ltbind.torch._warnings import warn
from ltbind.torch.checkpoints.schemes import MICROSCALED, QuantizationSettings, Scheme
from ltbind.torch.checkpoints.stored import LayerTensors, StoredWeight, take_tensors

# For each part of a stacked parameter, such as the gate, each expert's name in the checkpoint.
ExpertNames = list[list[str]]

# transformers saves the weights of experts under their former names, but not their scales.
_LEFT_STACKED = {"_scale_inv": "weight_scale_inv", "_activation_scale": "activation_scale"}
_PER_TENSOR = Scheme("float", weights="tensor", inputs="tensor")


class Stack(NamedTuple):
    """A tensor of the checkpoint that holds all experts."""

    name: str
    shape: tuple[int, ...]
    is_transposed: bool  # it is [experts, in, out]
    is_in_blocks: bool = False  # as gpt-oss has its MXFP4


def take_module(
    model: Any,
    tensors: dict[str, Any],
    stacks: dict[str, Stack | ExpertNames],
    settings: QuantizationSettings,
) -> dict[str, StoredWeight]:
    """Take the stacks of one module, by their names in the model, out of `tensors`."""
    taken, schemes = {}, set()
    for key, found in stacks.items():
        if isinstance(found, Stack):
            scheme, taken[key] = _take_stack(model, tensors, key, found, settings)
        else:
            scheme, taken[key] = _take_parts(model, tensors, key, found, settings)
        schemes.add(scheme)
    # Only compressed-tensors can say that inputs have one scale, measured at each call.
    is_per_tensor = settings.method == "compressed-tensors" and schemes == {_PER_TENSOR}
    if is_per_tensor and all(map(_has_one_scale_for_each_expert, taken.values())):
        return {key: _per_tensor(stored) for key, stored in taken.items()}
    if any(x.inputs in ("static", "tensor") and x.type not in MICROSCALED for x in schemes):
        warn("the input of an expert gets finer scales, measured at each call")
    return taken


def _has_one_scale_for_each_expert(stored: StoredWeight) -> bool:
    scale = _scales(stored)
    return bool((scale == scale[:, :1]).all())


def _scales(stored: StoredWeight) -> Tensor:
    """Those of all experts."""
    if isinstance(stored.weight, Quantized):
        return stored.weight.scale
    return torch.stack([torch.cat([part.scale for part in expert]) for expert in stored.weight])


def _per_tensor(stored: StoredWeight) -> StoredWeight:
    """As "fp8-tensor", for a stack whose experts each have one scale in all their rows."""
    if isinstance(stored.weight, Quantized):
        whole = stored.weight._replace(scale=stored.weight.scale[:, 0])
        return stored._replace(format="fp8-tensor", weight=whole)
    experts = []
    for first, *others in stored.weight:  # the parts' scales are joined, so only one brings it
        without_scale = [part._replace(scale=part.scale.new_empty(0)) for part in others]
        experts.append([first._replace(scale=first.scale[0]), *without_scale])
    return stored._replace(format="fp8-tensor", weight=experts)


def _take_stack(
    model: Any, tensors: dict[str, Any], key: str, stack: Stack, settings: QuantizationSettings
) -> tuple[Scheme, StoredWeight]:
    """For a checkpoint that has all experts in one tensor."""
    stored_module, _, _ = stack.name.rpartition(".")
    names = stack.name, key, *_names_of(model, key, stored_module)
    scheme = _only_scheme(key, {settings.scheme_of(*names)})
    format = _format_for_experts(scheme)
    if scheme.type in MICROSCALED and not (stack.is_in_blocks and scheme.type == "mxfp4"):
        raise ValueError(
            f"{stack.name} holds all experts in {scheme.type.upper()}. ltbind reads such experts "
            "only as a linear layer each, or as gpt-oss's blocks of MXFP4."
        )
    for suffix, role in _LEFT_STACKED.items():
        own = f"{stack.name}.{role}"
        if key + suffix in tensors and not (stack.name in tensors or own in tensors):
            tensors[own] = tensors.pop(key + suffix)
    name = stack.name if stack.name in tensors else f"{stack.name}.weight"
    whole = take_tensors(
        tensors, stack.name, scheme, stack.shape, format, is_transposed=stack.is_transposed
    )
    return scheme, StoredWeight(name, format, whole.weight)


def _take_parts(
    model: Any,
    tensors: dict[str, Any],
    key: str,
    parts: ExpertNames,
    settings: QuantizationSettings,
) -> tuple[Scheme, StoredWeight]:
    """For a checkpoint that has a linear layer for each part of each expert."""
    count, n, k = model.get_parameter(key).shape
    for names in parts:
        _check_complete(key, names, count)
    stored_module, _number, _layer = parts[0][0].rsplit(".", 2)  # as in "mlp.experts.0.w1"
    of_stack = _names_of(model, key, stored_module)
    schemes = {  # to ignore the module is not to ignore the layers in it
        settings.scheme_of(name, *of_stack) or settings.scheme_of(name)
        for names in parts
        for name in names
    }
    scheme = _only_scheme(key, schemes)
    format = _format_for_experts(scheme)
    height = n // len(parts)
    if scheme.weights == "block" and len(parts) > 1 and height % BLOCK != 0:
        raise ValueError(f"a block of scales would span the gate and the rest of {key}")
    _share_out_scales(tensors, key, stored_module, parts)
    is_kept = FORMATS[format].has_global_scale and scheme.inputs == "static"
    experts = [
        [
            take_tensors(tensors, name, scheme, (height, k), format, only_keeps_input_scale=is_kept)
            for name in names
        ]
        for names in zip(*parts, strict=True)
    ]
    weights = [[_by_output(part.weight) for part in expert] for expert in experts]
    return scheme, StoredWeight(key, format, weights, _input_scales(experts) if is_kept else None)


def _by_output(part: Quantized) -> Quantized:
    """With its global scale for each output, so that a gate and its `up` keep their own."""
    if part.global_scale is None:
        return part
    return part._replace(global_scale=part.global_scale.expand(len(part.values)))


def _input_scales(experts: list[list[LayerTensors]]) -> Tensor:
    """`[experts, parts]`."""
    return torch.stack([torch.cat([part.input_scale for part in expert]) for expert in experts])


def _check_complete(key: str, names: list[str], count: int) -> None:
    numbers = [int(re.findall(r"\.(\d+)\.", name)[-1]) for name in names]
    if len(numbers) > count:
        raise ValueError(f"the checkpoint has {len(numbers)} experts for {key}, not {count}")
    if len(numbers) < count or numbers != list(range(count)):
        raise ValueError(f"the checkpoint does not have all {count} experts of {key} quantised")


def _names_of(model: Any, key: str, stored_module: str) -> tuple[str, ...]:
    """What a config may call the module of this stack: by either of its names, or by its class."""
    name = key.rpartition(".")[0]
    return name, stored_module, type(model.get_submodule(name)).__name__


def _share_out_scales(tensors: dict[str, Any], key: str, module: str, parts: ExpertNames) -> None:
    """Give each expert its share of scales that were left stacked."""
    _, _, parameter = key.rpartition(".")
    count = len(parts[0])
    for suffix, role in _LEFT_STACKED.items():
        stacked = f"{module}.{parameter}{suffix}"
        have_own = any(f"{name}.{role}" in tensors for names in parts for name in names)
        if stacked not in tensors or have_own:
            continue
        scales = tensors.pop(stacked)[...]
        if not _can_be_shared_out(scales, count, len(parts)):
            raise ValueError(f"{stacked} is {list(scales.shape)}, not one for each expert")
        for scale, names in zip(scales, zip(*parts, strict=True), strict=True):
            shares = scale.tensor_split(len(names)) if scale.numel() > 1 else [scale] * len(names)
            for name, share in zip(names, shares, strict=True):
                tensors[f"{name}.{role}"] = share


def _can_be_shared_out(scales: Tensor, experts: int, parts: int) -> bool:
    """Each expert needs one scale for all its parts, or as many rows of scales for each."""
    if scales.shape[:1] != (experts,):
        return False
    return bool(scales.numel() <= experts or scales.shape[1] % parts == 0)


def _only_scheme(key: str, schemes: set[Scheme | None]) -> Scheme:
    scheme, *others = schemes
    if others or scheme is None:
        raise ValueError(
            f"the experts of {key} are quantised, but not targeted alike by the config"
        )
    return scheme


def _format_for_experts(scheme: Scheme) -> Any:
    """A gate and its `up` each have their own scale, so one scale is repeated for each output."""
    if scheme.type in MICROSCALED:
        return scheme.format
    weights, inputs = ("block", "group") if scheme.weights == "block" else ("channel", "token")
    if scheme.inputs is None:
        return Scheme(scheme.type, weights, inputs=None).format
    return Scheme(scheme.type, weights, inputs).format
