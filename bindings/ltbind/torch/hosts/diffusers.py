"""`from_pretrained` and `save_pretrained` for diffusers' models.

diffusers takes no quantiser from outside, so this reads and writes the tensors itself. Its own
`from_pretrained` refuses the folder, whose `quant_method` it does not know.
"""

import inspect
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import accelerate
import diffusers
import huggingface_hub
import torch
from accelerate.utils import get_balanced_memory, offload_state_dict, set_module_tensor_to_device
from torch import Tensor

from ltbind.torch import _convert, _formats, _selection
from ltbind.torch._warnings import warn
from ltbind.torch.checkpoints import (
    configs,
    files,
    finding,
    fused,
    notes,
    packed,
    reading,
    replacing,
    writing,
)
from ltbind.torch.checkpoints.schemes import QuantizationSettings
from ltbind.torch.checkpoints.stored import StoredWeight
from ltbind.torch.checkpoints.targets import Names
from ltbind.torch.hosts import offloading

# diffusers' own options, which ask for nothing while they are off.
_TAKEN_WHEN_OFF = (
    "disable_mmap",
    "ignore_mismatched_sizes",
    "offload_state_dict",
    "parallel_config",
    "trust_remote_code",
    "use_flashpack",
)


class _LoadOptions(NamedTuple):
    """What the caller of `from_pretrained` asks for."""

    dtype: torch.dtype | None
    quantization: Any  # a QuantizationConfig, for a checkpoint that is not quantised
    device: torch.device  # where tensors are loaded: the CPU, if there is a `device_map`
    device_map: Any
    max_memory: Any
    offload_folder: Any
    wants_report: bool
    config_changes: dict[str, Any]


def load(
    source: files.Source,
    written: dict[str, Any],
    settings: QuantizationSettings | None,
    device: Any,
    options: dict[str, Any],
) -> Any:
    """Without `settings`, the options have a `quantization_config` for an unquantised model."""
    architecture = _architecture(written)
    request = _read_options(architecture, device, options)
    config = {key: written[key] for key in written if key not in configs.QUANTIZATION_KEYS}
    config |= request.config_changes
    with ExitStack() as stack:
        tensors = source.open_tensors(files.DIFFUSERS_STEM, stack)
        configs.check_counts(config, tensors)
        dtype = request.dtype or notes.dtype_in(written) or configs.stored_dtype({}, tensors)
        model = _empty_model(architecture, config, dtype)
        if settings is not None and settings.has_4_bits:
            packed.mark(tensors)
        found = _checked_inventory(model, tensors)
        if settings is not None:
            for key, stored in reading.take_weights(model, tensors, found, settings, dtype).items():
                _store(model, key, stored, request.device)
        elif found.linear:
            raise ValueError(f"{source} is quantised already, and its config does not say how")
        else:
            _quantize(model, tensors, request.quantization, dtype, request.device)
        unused = _fill(model, tensors, request.dtype, request.device)
    if unused:
        warn(f"{architecture.__name__} has no place for {files.some_of(unused)}, which is unused")
    notes.round_buffers(model, written, dtype)
    _convert.guard(model)
    model.register_to_config(_name_or_path=source.name)
    model.to(request.device).eval()  # the buffers that no checkpoint has
    if request.device_map is not None:
        _dispatch(model, request.device_map, request.max_memory, request.offload_folder)
    if not request.wants_report:
        return model
    report = {
        "missing_keys": [],
        "unexpected_keys": unused,
        "mismatched_keys": [],
        "error_msgs": [],
    }
    return model, report


def _read_options(architecture: Any, device: Any, options: dict[str, Any]) -> _LoadOptions:
    """An option that is not about loading must be an argument of the model's class."""
    dtype = configs.take_dtype(options)
    quantization = options.pop("quantization_config", None)
    device_map = options.pop("device_map", None)
    max_memory = options.pop("max_memory", None)
    offload_folder = options.pop("offload_folder", None)
    wants_report = options.pop("output_loading_info", False)
    options.pop("low_cpu_mem_usage", None)  # which it always has
    changes = {key: value for key, value in options.items() if value or key not in _TAKEN_WHEN_OFF}
    if unknown := changes.keys() - inspect.signature(architecture).parameters.keys():
        raise TypeError(f"from_pretrained takes no {files.some_of(unknown)} for a diffusers model")
    if isinstance(device_map, dict) or device_map in offloading.STRATEGIES:
        device = "cpu"
    elif device_map is not None:  # it names one device
        device, device_map = device_map, None
    return _LoadOptions(
        dtype=dtype,
        quantization=quantization,
        device=torch.device(device),
        device_map=device_map,
        max_memory=max_memory,
        offload_folder=offload_folder,
        wants_report=wants_report,
        config_changes=changes,
    )


def _checked_inventory(model: Any, tensors: dict[str, Any]) -> finding.Inventory:
    """Once older names are mended, a tensor has the same name in the checkpoint and the model."""
    model._fix_state_dict_keys_on_load(tensors)
    found = finding.find(model, tensors, naming=finding.HostName, tied=())
    reading.check_sizes(model, tensors, found)
    if missing := model.state_dict().keys() - tensors.keys():
        raise ValueError(f"the checkpoint lacks {files.some_of(missing)}")
    return found


def _architecture(config: dict[str, Any]) -> Any:
    name = config["_class_name"]
    found = getattr(diffusers, str(name), None)
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        raise ValueError(f"config.json has _class_name={name!r}, which names no diffusers model")
    return found


def _empty_model(architecture: Any, config: dict[str, Any], dtype: torch.dtype) -> Any:
    """Its parameters are on the meta device, and its buffers are computed."""
    former = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with accelerate.init_empty_weights():
            return architecture.from_config(config)
    finally:
        torch.set_default_dtype(former)


def _store(model: Any, key: str, stored: StoredWeight, device: torch.device) -> None:
    module = model.get_submodule(key.removesuffix(".weight"))
    layer = _convert.begin_layer(module, _formats.parse(stored.format))
    layer._store("weight", stored.read(layer._shards("weight"), device))
    if stored.input_scale is not None:
        layer.input_scale = stored.input_scale.to(device, copy=True)


def _quantize(
    model: Any, tensors: dict[str, Any], config: Any, dtype: torch.dtype, device: torch.device
) -> None:
    """One weight at a time is in 16 bits."""
    wanted, layer_format = _selection.wanted(model, config.skip), _formats.parse(config.format)
    for name, module in wanted.items():
        if _selection.converted_class(module):
            weight = tensors.pop(f"{name}.weight")[...].to(device, dtype)
            layer = _convert.begin_layer(module, layer_format)
            shards = layer._shards("weight")
            shards.check(f"{name}.weight", layer_format)
            layer._store("weight", layer._rounded(shards, weight))
    _convert.warn_of_the_rest(model, wanted)


def _fill(
    model: Any, tensors: dict[str, Any], dtype: torch.dtype | None, device: torch.device
) -> list[str]:
    """Load the unquantised tensors, as stored if there is no `dtype`. Returns the unused ones."""
    state = model.state_dict()
    kept_in_float32 = set(model._keep_in_fp32_modules or ())
    for key in tensors.keys() & state.keys():
        tensor: Tensor = tensors[key][...]
        if dtype is not None and tensor.is_floating_point():
            is_kept = not kept_in_float32.isdisjoint(key.split("."))
            tensor = tensor.to(torch.float32 if is_kept else dtype)
        tensor = tensor.to(device, copy=True)
        set_module_tensor_to_device(model, key, device, tensor, tensor.dtype, clear_cache=False)
    return sorted(tensors.keys() - state.keys())


def _dispatch(model: Any, device_map: Any, max_memory: Any, offload_folder: Any) -> None:
    """From the CPU, where the model is."""
    if isinstance(device_map, str):
        device_map = _chosen_map(model, device_map, max_memory)
    on_disk = tuple(f"{name}." if name else "" for name in device_map if device_map[name] == "disk")
    if on_disk:
        if offload_folder is None:
            raise ValueError("the device_map has weights on the disk, so give an offload_folder")
        # accelerate would take the files of an earlier model in that folder for this one's.
        offloaded = {
            key: tensor
            for key, tensor in _convert.plain_state(model).items()
            if f"{key}.".startswith(on_disk) and tensor.numel() > 0
        }
        offload_state_dict(offload_folder, offloaded)
    accelerate.dispatch_model(model, device_map, offload_dir=offload_folder)


def _chosen_map(model: Any, strategy: str, max_memory: Any) -> Any:
    """The `device_map` that accelerate chooses by one of its strategies."""
    whole = model._get_no_split_modules(strategy)
    if strategy != "sequential":
        max_memory = get_balanced_memory(
            model, max_memory, no_split_module_classes=whole, low_zero=strategy == "balanced_low_0"
        )
    return accelerate.infer_auto_device_map(model, max_memory, no_split_module_classes=whole)


def save(model: Any, folder: Path) -> None:
    """Write the tensors and the config as diffusers would, with a `quantization_config`."""
    writing.check(model, _empty_model(type(model), dict(model.config), torch.float32))
    tensors = offloading.whole_state(model)
    writing.put_values(model, tensors)
    fused.share_global_scales(tensors)
    writing.name_packed(tensors)
    names = {
        module: Names(known=[name], tails=[], aliases=[])
        for name, module in writing.weighted_modules(model).items()
    }
    config = json.loads(model.to_json_string())
    config["quantization_config"] = writing.description(names) | notes.of_model(model, stated=None)
    with replacing.staged(folder, files.DIFFUSERS_STEM) as staging:
        pattern = files.DIFFUSERS_STEM + "{suffix}.safetensors"
        huggingface_hub.save_torch_state_dict(
            tensors, staging, filename_pattern=pattern, max_shard_size="5GB"
        )
        (staging / files.CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
