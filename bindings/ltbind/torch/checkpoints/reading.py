"""Takes the quantised weights out of a checkpoint's tensors, and checks what the host gets."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn

from ltbind.torch import _selection
from ltbind.torch._warnings import warn
from ltbind.torch.checkpoints import experts
from ltbind.torch.checkpoints.files import some_of
from ltbind.torch.checkpoints.finding import Inventory
from ltbind.torch.checkpoints.schemes import QuantizationSettings
from ltbind.torch.checkpoints.stored import (
    SCALES,
    ZERO_POINTS,
    StoredWeight,
    Widened,
    take_tensors,
)
from ltbind.torch.layers.experts import weight_names

_OF_ATTENTION = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point)$")
# What some format's reader applies to a layer's weight or to its input, after the layer's name.
_OF_WEIGHT = ("scale", "scales", "scale_inv", "scales_inv", "scale_2", "scales_2", "packed", "bias")
_FURTHER_SCALES = ("qscale_weight", "global_scale", "pre_quant_scale", "smooth")
_REORDERINGS = ("g_idx", "transform", "rotation")
_SHIFTS = ("zero_point", "zeros", "offset")


def take_weights(
    model: nn.Module,
    tensors: dict[str, Any],
    found: Inventory,
    settings: QuantizationSettings,
    dtype: torch.dtype,
) -> dict[str, StoredWeight]:
    """By their names in the model. One that `convert` would leave stays in `tensors`, widened."""
    state = model.state_dict()
    unused = {stored for stored, place in found.places.items() if place.key not in state}
    weights = _as_chosen(_take_linear(model, tensors, found, settings, dtype), settings.for_linear)
    weights |= _as_chosen(_take_experts(model, tensors, found, settings), settings.for_experts)
    if not weights:
        raise ValueError("the checkpoint has a quantization_config, but no layer to run quantised")
    _drop_attention_scales(tensors, unused)
    _check_unused(model, unused & tensors.keys(), found, settings)
    return weights


def _as_chosen(
    weights: dict[str, StoredWeight], chosen: Mapping[str, str]
) -> dict[str, StoredWeight]:
    return {
        key: stored._replace(format=chosen.get(stored.format, stored.format))
        for key, stored in weights.items()
    }


class Misfit(NamedTuple):
    """A tensor of another shape than the config calls for."""

    key: str  # in the model
    shape: tuple[int, ...]
    wanted: tuple[int, ...]


def take_misfits(model: nn.Module, tensors: dict[str, Any], found: Inventory) -> list[Misfit]:
    """Take them out of `tensors`, and a quantised weight's scales with it."""
    misfits = _misfits(model, tensors, found)
    for stored in misfits:
        del tensors[stored]
        if stored.endswith(".weight"):
            for role in (*SCALES, *ZERO_POINTS):
                tensors.pop(stored.removesuffix("weight") + role, None)
    return [*misfits.values()]


def _misfits(model: nn.Module, tensors: dict[str, Any], found: Inventory) -> dict[str, Misfit]:
    state, misfits = model.state_dict(), {}
    for stored, place in found.places.items():
        is_as_stored = place.key in state and not place.converter and place.part is None
        if is_as_stored and place.key not in found.stacks:
            shape, wanted = tuple(tensors[stored].get_shape()), tuple(state[place.key].shape)
            if shape != wanted:
                misfits[stored] = Misfit(place.key, shape, wanted)
    return misfits


def check_sizes(
    model: nn.Module, tensors: dict[str, Any], found: Inventory, new: Collection[str] = ()
) -> None:
    """Before a host takes memory for a config that is not the files' own.

    The host is to initialise the parameters in `new`.
    """
    misfits = _misfits(model, tensors, found)
    if misfits:
        stored, misfit = next(iter(misfits.items()))
        raise ValueError(
            f"{stored} is {list(misfit.shape)}, but the config calls for {list(misfit.wanted)}"
        )
    held = sum(prod(tensor.get_shape()) for tensor in tensors.values())
    unsaved = {
        *new,
        *getattr(model, "all_tied_weights_keys", ()),
        *(getattr(model, "_keys_to_ignore_on_save", None) or ()),
    }
    needed = {key: x.numel() for key, x in model.named_parameters() if key not in unsaved}
    missing = needed.keys() - {place.key for place in found.places.values()}
    if missing and sum(needed.values()) > 2 * held:
        raise ValueError(f"the checkpoint lacks {some_of(missing)}")


def _take_linear(
    model: nn.Module,
    tensors: dict[str, Any],
    found: Inventory,
    settings: QuantizationSettings,
    dtype: torch.dtype,
) -> dict[str, StoredWeight]:
    """The quantised weights of linear layers. One that is no longer converted is left, widened."""
    convertible = _selection.wanted(model, skip=())
    stored_as = {place.key: stored for stored, place in found.places.items()}
    weights: dict[str, StoredWeight] = {}
    for name, stored in found.linear.items():
        module = model.get_submodule(name)
        scheme = settings.scheme_of(name, stored, type(module).__name__)
        if scheme is None:
            raise ValueError(f"{stored} is quantised, but the config does not target it")
        key = stored if stored in tensors else f"{stored}.weight"
        for role in SCALES:  # transformers may rename a weight alone
            apart = stored_as.get(f"{name}.{role}")
            if apart is not None and apart in tensors:
                separator = "_" if key == stored else "."
                tensors[f"{stored}{separator}{role}"] = tensors.pop(apart)
        own = take_tensors(tensors, stored, scheme, module.weight.shape, scheme.format)
        if name in convertible and _selection.converted_class(module):
            weights[f"{name}.weight"] = StoredWeight(
                key, scheme.format, own.weight, own.input_scale
            )
        else:
            tensors[key] = Widened(own.weight, scheme.format, dtype)
    return weights


def _take_experts(
    model: nn.Module, tensors: dict[str, Any], found: Inventory, settings: QuantizationSettings
) -> dict[str, StoredWeight]:
    """The quantised stacks of experts. Those of one module must all be there, and in one format."""
    by_module: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, stack in found.stacks.items():
        by_module[key.rpartition(".")[0]][key] = stack
    weights: dict[str, StoredWeight] = {}
    for name, stacks in by_module.items():
        taken = experts.take_module(model, tensors, stacks, settings)
        format = next(iter(taken.values())).format
        for parameter in weight_names(model.get_submodule(name)):
            key = f"{name}.{parameter}"
            if key not in taken or taken[key].format != format:
                raise ValueError(f"{name} is in format {format!r}, but not its {parameter}")
        weights |= taken
    return weights


def _drop_attention_scales(tensors: dict[str, Any], unused: Collection[str]) -> None:
    keys = [key for key in tensors if key in unused and _OF_ATTENTION.search(key)]
    for key in keys:
        del tensors[key]
    if keys:
        warn(f"the KV cache is not quantised, nor is attention. Unused scales: {some_of(keys)}")


def _check_unused(
    model: nn.Module, unused: set[str], found: Inventory, settings: QuantizationSettings
) -> None:
    """A tensor that the model has no place for is no damage, unless a layer's values need it."""
    layers = {
        stored.removesuffix(".weight"): place.key
        for stored, place in found.places.items()
        if stored not in unused and _is_weight(model, place.key)
    }
    for key in sorted(unused):
        for separator in re.finditer("[._]", key):
            stored, role = key[: separator.start()], key[separator.end() :]
            if stored not in layers or not _changes_values(role):
                continue
            name = layers[stored].rpartition(".")[0]
            is_quantized = name in found.linear or layers[stored] in found.stacks
            if is_quantized or (role != "bias" and settings.covers(name, stored)):
                raise ValueError(
                    f"the config has no place for {key}, which would change the values of {name}"
                )


def _changes_values(role: str) -> bool:
    """Whether a tensor with this ending is applied to a layer's weight or input by some reader."""
    if role.removeprefix("weight_") in _OF_WEIGHT:
        return True
    if any(word in role for word in (*_FURTHER_SCALES, *_REORDERINGS)):
        return True
    return not role.startswith("output") and any(word in role for word in _SHIFTS)


def _is_weight(model: nn.Module, key: str) -> bool:
    name, _, parameter = key.rpartition(".")
    try:
        module = model.get_submodule(name)
    except AttributeError:
        return False
    if isinstance(module, nn.Linear):
        return parameter == "weight"
    return parameter in weight_names(module)
