"""A converted transformers model as its publisher names it, and as transformers reads it back."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers import conversion_mapping, core_model_loading
from transformers.utils import ContextManagers

from ltbind.torch._convert import converted_layers
from ltbind.torch._formats import BLOCK, FORMATS
from ltbind.torch._warnings import warn
from ltbind.torch.checkpoints import fused, writing
from ltbind.torch.checkpoints.files import some_of
from ltbind.torch.checkpoints.finding import only_stacks
from ltbind.torch.hosts import offloading
from ltbind.torch.layers.experts import Experts


def empty_model(architecture: Any, config: Any, dtype: torch.dtype) -> Any:
    """The unquantised model on the meta device."""
    config = copy.deepcopy(config)
    config.dtype = dtype
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if part is not None:
            part.dtype = dtype
    context = architecture.get_init_context(
        dtype, is_quantized=False, _is_ds_init_called=False, allow_all_kernels=False
    )
    with ContextManagers(context):
        return architecture(config)


def tied_weights(model: Any) -> set[str]:
    """By name, since an empty model has not tied them yet."""
    return {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}


def conversions_of(model: Any) -> list[Any]:
    """How transformers made the model's tensors of a checkpoint's, and undoes that to save them."""
    used = getattr(model, "_weight_conversions", None)
    if used is not None:
        return list(used)
    known = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in known if not isinstance(each, core_model_loading.PrefixChange)]


def check(model: Any) -> None:
    """Refuse a model that would not load again."""
    writing.check(model, empty_model(type(model), model.config, torch.float32))
    for name, layer in converted_layers(model).items():
        if isinstance(layer, Experts):
            for own in layer._quantized:
                _parts_of(model, layer, f"{name}.{own}")


def tensors_of(model: Any, conversions: list[Any]) -> tuple[dict[str, Tensor], list[Any]]:
    """The tensors to save, and the conversions that transformers may undo on them."""
    check(model)
    _warn_of_what_transformers_cannot_run(model)
    state = offloading.whole_state(model)
    writes = is_first_rank()
    writing.put_values(model, state, is_kept=writes)
    for name, layer in converted_layers(model).items():
        if isinstance(layer, Experts) and writes:
            for own in layer._quantized:
                _unstack(model, layer, f"{name}.{own}", state)
    for tied, source in model.all_tied_weights_keys.items():
        if model.get_parameter_or_buffer(tied).is_meta and source in state:
            state.pop(tied, None)  # offloaded, so transformers would not see that they are one
    fused.share_global_scales(state)
    to_undo = _to_undo(model, state, conversions)
    writing.name_packed(state)
    return state, to_undo


def is_first_rank() -> bool:
    """Only that one writes files."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not is_distributed or torch.distributed.get_rank() == 0


def _to_undo(model: Any, state: dict[str, Tensor], conversions: list[Any]) -> list[Any]:
    """Undoing a conversion gives tensors their publisher's names. Not each can be undone."""
    layers = converted_layers(model).values()
    quantized = [key for key in state if f"{key}_scale" in state]
    harmless = [conversion for conversion in conversions if not _rearranges(conversion, quantized)]

    # Half of the publisher's names serve no reader, but single experts are found only by them.
    some_names_stay = len(harmless) < len(conversions)
    has_experts = any(isinstance(layer, Experts) for layer in layers)
    if some_names_stay and not has_experts:
        return []

    # Beside int8 or 4 bits, transformers would miss 16-bit experts that are a layer each.
    if any(FORMATS[layer.format].element != "e4m3" for layer in layers):
        return [conversion for conversion in harmless if not _stacks_experts(conversion)]
    return harmless


def is_converter(conversion: Any) -> bool:
    """The others only rename."""
    return hasattr(conversion, "operations")


def _stacks_experts(conversion: Any) -> bool:
    return is_converter(conversion) and only_stacks(conversion)


def _rearranges(conversion: Any, keys: list[str]) -> bool:
    """Whether it would split or join one of these weights, and not its scale."""
    if not is_converter(conversion):
        return False
    reverse = conversion.reverse_transform()
    renamed = (reverse.rename_source_key(key) for key in keys)
    return any(matched_pattern is not None for _, matched_pattern in renamed)


def _parts_of(model: Any, layer: Experts, key: str) -> list[str]:
    """The names of an expert's gate and `up` in a checkpoint, with * for its number."""
    for converter in conversion_mapping.get_model_conversion_mapping(model):
        if not _stacks_experts(converter):
            continue
        target = converter.target_patterns[0]
        if not key.endswith(target) or layer.is_transposed:
            continue
        sources = converter.source_patterns
        _, _, parameter = key.rpartition(".")
        _, outputs, _ = layer._shards(parameter).shape
        would_cut_a_block = len(sources) > 1 and outputs // len(sources) % BLOCK != 0
        if "block" in layer.format and would_cut_a_block:
            break
        plain = [source.replace("\\.", ".").strip("^$") for source in sources]
        return [key.removesuffix(target) + pattern for pattern in plain]
    raise ValueError(
        f"{key} cannot be stored as a linear layer for each expert, as compressed-tensors "
        "needs it: save the model's state_dict instead"
    )


def _unstack(model: Any, layer: Experts, key: str, state: dict[str, Tensor]) -> None:
    """Replace a stack in the state with a linear layer for each part of each expert."""
    patterns = _parts_of(model, layer, key)
    all_values, all_scales = state.pop(key), state.pop(f"{key}_scale")
    for number, (values, scale) in enumerate(zip(all_values, all_scales, strict=True)):
        for part, pattern in enumerate(patterns):
            stored = pattern.replace("*", str(number))
            own_scale = scale.chunk(len(patterns))[part] if scale.ndim == 2 else scale
            state[stored] = _apart(values.chunk(len(patterns))[part])
            state[f"{stored}_scale"] = own_scale.to("cpu", copy=True)
    _unstack_global_scales(key, patterns, state)


def _unstack_global_scales(key: str, patterns: list[str], state: dict[str, Tensor]) -> None:
    """NVFP4's: those of the weights, and those of the inputs if they were calibrated."""
    for suffix, role in (("", "weight"), ("_input", "input")):
        stacked = state.pop(f"{key}{suffix}_global_scale", None)
        if stacked is None:
            continue
        by_part = stacked.cpu().unflatten(1, (len(patterns), -1))
        if not torch.allclose(by_part, by_part[..., :1], rtol=0, atol=0, equal_nan=True):
            raise ValueError(
                f"{key}_global_scale differs within one projection of an expert, for which "
                "compressed-tensors has one number: save the model's state_dict instead"
            )
        for number, parts in enumerate(by_part):
            for pattern, scales in zip(patterns, parts, strict=True):
                stored = pattern.replace("*", str(number)).removesuffix("weight")
                state[f"{stored}{role}_global_scale"] = scales[:1].clone()


def _apart(values: Tensor) -> Tensor:
    """On the CPU, in a storage of its own. A slice that is there already is not copied."""
    return torch.from_numpy(values.view(torch.uint8).cpu().numpy()).view(values.dtype)


def _warn_of_what_transformers_cannot_run(model: Any) -> None:
    layers = converted_layers(model)
    stacked = {layer.format for layer in layers.values() if isinstance(layer, Experts)}
    start = "ltbind can run this checkpoint, transformers cannot"
    if unread := stacked - {"fp8", "fp8-tensor", "fp8-weight", "mxfp4-weight"}:
        warn(f"{start}: it reads no experts in format {some_of(unread)}")
    ragged = defaultdict(list)
    for name, layer in layers.items():
        layer_format = FORMATS[layer.format]
        if layer.format == "fp8-block" or layer_format.is_microscaled:
            for own in layer._quantized:
                shape = layer._shards(own).shape
                _, width = layer_format.block(shape)
                if shape[-1] % width:
                    ragged[width].append(name)
    for width, names in ragged.items():
        warn(f"{start}: the inputs of {some_of(set(names))} are not a multiple of {width}")
