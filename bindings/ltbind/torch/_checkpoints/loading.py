"""Build a model on the meta device, read its 8-bit layers, and let transformers load the rest."""

import re
import warnings
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from tqdm.auto import tqdm
from transformers import conversion_mapping, core_model_loading, modeling_utils

from ltbind.torch import _experts, _selection
from ltbind.torch._checkpoints import experts, files
from ltbind.torch._checkpoints.finding import quantised_weights
from ltbind.torch._checkpoints.layers import take_state
from ltbind.torch._checkpoints.models import empty_model, some_of
from ltbind.torch._checkpoints.schemes import Settings, read_settings
from ltbind.torch._convert import convert
from ltbind.torch._formats import FORMATS

CACHE_SCALE = re.compile(r"\.(k|v|kv)_(scale|zero_point)$")


def load(source: str, device: Any) -> Any:
    device = torch.device(device)
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    settings = _take_settings(source, config)
    model = empty_model(_architecture(config), config)
    conversions = conversion_mapping.get_model_conversion_mapping(model)
    with ExitStack() as stack:
        tensors = files.open_tensors(source, stack)
        _drop_cache_scales(model, tensors)
        linear, stacks = quantised_weights(model, tensors, conversions)
        weights = _take_layers(model, tensors, linear, settings)
        for key, found in stacks.items():
            take = experts.take_stack if isinstance(found, experts.Stack) else experts.take_parts
            weights[key] = take(model, tensors, key, found, settings)
        formats = _formats_of_modules(model, weights)
        _load_rest(model, tensors, conversions, device, {*weights})
        for format in {*formats.values()}:
            _convert_only(model, format, {name for name in formats if formats[name] == format})
        for key, (_, stored) in tqdm(weights.items(), "Loading 8-bit weights", disable=None):
            name, _, parameter = key.rpartition(".")
            if key in stacks:
                state = experts.stacked(parameter, stored, device)
            else:
                state = {role: tensor.to(device, copy=True) for role, tensor in stored.items()}
            model.get_submodule(name).load_state_dict(state, strict=False, assign=True)
    if model.can_generate():
        model.generation_config = _generation_config(source)
    return model.eval()


def _take_settings(source: str, config: Any) -> Settings:
    """Read the quantisation out of `config`, so that transformers sees a plain model."""
    outer = vars(config).pop("quantization_config", None)
    inner = vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    if outer or inner:
        return read_settings(outer or inner)
    if modelopt := files.read_json(source, files.MODELOPT_CONFIG):
        return read_settings({"quant_method": "modelopt", **modelopt})
    raise ValueError(
        f"{source} is not quantised: it has no quantization_config. "
        "Load it with transformers, and pass the model to ltbind.torch.convert"
    )


def _architecture(config: Any) -> Any:
    names = config.architectures or []
    found = getattr(transformers, names[0], None) if names else None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(
            f"config.json has architectures={names}, which names no transformers model"
        )
    return found


def _drop_cache_scales(model: Any, tensors: dict[str, Any]) -> None:
    own = {key.rpartition(".")[2] for key in model.state_dict()}
    keys = [k for k in tensors if CACHE_SCALE.search(k) and k.rpartition(".")[2] not in own]
    for key in keys:
        del tensors[key]
    if keys:
        message = f"the KV cache is not quantised, so its scales are unused: {some_of(keys)}"
        warnings.warn(message, stacklevel=4)


def _take_layers(
    model: Any, tensors: dict[str, Any], linear: dict[str, str], settings: Settings
) -> dict[str, tuple[str, Any]]:
    """Take each 8-bit weight's format and state. One that `convert` would leave goes back, wide."""
    convertible = _selection.wanted(model, skip=())
    layers = {}
    for name, stored in linear.items():
        if (scheme := settings.scheme_of(name, stored)) is None:
            raise ValueError(f"{stored} is in 8 bits, but the config does not target it")
        shape = model.get_submodule(name).weight.shape
        state = take_state(tensors, stored, scheme, shape, scheme.format)
        if name in convertible:
            layers[f"{name}.weight"] = scheme.format, state
        else:
            tensors[f"{stored}.weight"] = FORMATS[scheme.format].dequantized(
                state["weight"], state["weight_scale"], model.config.dtype
            )
    return layers


def _formats_of_modules(model: Any, weights: dict[str, tuple[str, Any]]) -> dict[str, str]:
    if not weights:
        raise ValueError("the checkpoint has a quantization_config, but no layer to run in 8 bits")
    formats = {key.rpartition(".")[0]: format for key, (format, _) in weights.items()}
    for name, format in formats.items():
        for parameter in _experts.weight_names(model.get_submodule(name)):
            if weights.get(f"{name}.{parameter}", [None])[0] != format:
                raise ValueError(f"{name} is in format {format!r}, but not its {parameter}")
    return formats


def _convert_only(model: Any, format: str, names: set[str]) -> None:
    convert(model, format, skip=lambda _, name: name not in names)


def _load_rest(
    model: Any, tensors: dict[str, Any], conversions: list[Any], device: Any, skipped: set[str]
) -> None:
    """Load the unquantised tensors, tie weights and compute buffers. `skipped` stay on meta."""
    options = modeling_utils.LoadStateDictConfig(
        pretrained_model_name_or_path=model.name_or_path,
        device_map={"": device},
        dtype=model.config.dtype,
        dtype_plan=model._get_dtype_plan(model.config.dtype),
        weight_mapping=conversions,
    )
    report, _ = core_model_loading.convert_and_load_state_dict_in_model(model, tensors, options)
    for key, found, wanted in sorted(report.mismatched_keys):
        raise ValueError(f"{key} is {list(found)}, but the config calls for {list(wanted)}")
    if twice := skipped - report.missing_keys.difference(report.conversion_errors):
        raise ValueError(f"the checkpoint has {some_of(twice)} under two names")
    report.missing_keys -= skipped
    model._finalize_model_loading(model, options, report)
    if report.missing_keys:
        raise ValueError(f"the checkpoint lacks {some_of(report.missing_keys)}")
    if report.unexpected_keys:
        raise ValueError(f"the config has no place for {some_of(report.unexpected_keys)}")


def _generation_config(source: str) -> Any:
    if settings := files.read_json(source, "generation_config.json"):
        return transformers.GenerationConfig.from_dict(settings)
    # Older checkpoints keep these settings in config.json, and the model's config drops them.
    return transformers.GenerationConfig.from_model_config(files.read_json(source, "config.json"))
