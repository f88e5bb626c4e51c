"""`from_pretrained` and `save_pretrained`. They import a host only when they need it."""

import importlib.util
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ltbind.torch._warm_up import compile_for
from ltbind.torch._warnings import warn
from ltbind.torch.hosts import guards, kinds, offloading

if TYPE_CHECKING:
    from ltbind.torch.checkpoints.schemes import QuantizationSettings


def from_pretrained(
    folder_or_name: str | os.PathLike[str],
    device: Any = "cuda",
    *,
    warm_up: bool = True,
    **options: Any,
) -> Any:
    """Load a checkpoint of 8 or 4 bits without widening it, as a transformers or diffusers model.

    `folder_or_name` is a folder, or a model's name on the Hugging Face Hub. Its `quant_method` is
    "fp8", "fbgemm_fp8", "compressed-tensors", "modelopt" or gpt-oss's "mxfp4". Only safetensors are
    read. Whatever ltbind cannot run raises a ValueError that names it.

    `options` are those of the host's own `from_pretrained`, such as `revision`, `subfolder`,
    `dtype` and `max_memory`. A `device_map` or tensor parallelism replaces `device`. With a
    `quantization_config`, an unquantised checkpoint is quantised while it loads.

    In experts, and on a GPU without cuBLASLt's own product, MXFP8 and NVFP4 become "mxfp8-weight"
    and "nvfp4-weight". To choose for yourself, name the format in a `quantization_config`.

    With `warm_up`, the function of that name is called for the layers that run on a GPU.
    """
    if not isinstance(warm_up, bool):
        raise TypeError(f"warm_up must be True or False, not {warm_up!r}")
    model = _load(folder_or_name, device, options)
    if warm_up:
        _warm_up_on_gpus(model)
    return model


def _warm_up_on_gpus(model: Any) -> None:
    """A model that cannot run here may still be wanted, to be saved or restored."""
    from transformers.utils.logging import is_progress_bar_enabled

    try:
        compile_for(model, progress=bool(is_progress_bar_enabled()), gpus_only=True)
    except Exception as error:  # a host's own gate may fail in any way on the meta device
        warn(f"the model is loaded, but could not be warmed up: {error}")


def _load(folder_or_name: str | os.PathLike[str], device: Any, options: dict[str, Any]) -> Any:
    require("from_pretrained", "transformers", "accelerate")
    from transformers.utils import cached_file

    from ltbind.torch.checkpoints import choosing, configs, files

    locate = partial(cached_file, _raise_exceptions_for_missing_entries=False)
    source = files.Source.take(_checked_name(folder_or_name), options, locate)
    config = configs.read(source)
    settings = configs.settings_of(source, config)
    wanted = _take_quantization_config(str(source), options, settings)
    _check_options(options)
    if options.get("max_memory") is not None:
        options["device_map"] = _strategy(options.get("device_map"))
    if settings is None:
        options["quantization_config"] = wanted
    else:
        named = None if wanted is None else wanted.format
        settings = choosing.with_choices(settings, named, _places(device, options))
    if "_class_name" in config and "model_type" not in config:
        require("a diffusers model", "diffusers")
        from ltbind.torch.hosts import diffusers

        return diffusers.load(source, config, settings, device, options)
    from ltbind.torch.hosts import transformers

    return transformers.load(source, config, settings, device, options)


def save_pretrained(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write a converted transformers or diffusers model in compressed-tensors' format.

    A quantised checkpoint in `folder` is replaced once the new one is complete, and an unquantised
    one never. Other files stay. For a tensor-parallel model, every rank must call it.
    """
    require("save_pretrained", "transformers")
    place = Path(folder).expanduser()
    host = kinds.host_of(model)
    if host == kinds.TRANSFORMERS:
        from ltbind.torch.hosts import transformers

        transformers.save(model, place)
    elif host == kinds.DIFFUSERS:
        require("a diffusers model", "accelerate")
        from ltbind.torch.hosts import diffusers

        diffusers.save(model, place)
    else:
        raise TypeError(
            "save_pretrained takes a transformers model or a diffusers model, such as a pipeline's "
            f"transformer, not {type(model).__name__}"
        )
    guards.attach(model)  # `convert` may have been given only parts of it


def require(what: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            extra = "diffusers" if package == "diffusers" else "transformers"
            raise ImportError(f"{what} needs {package}: install the extra ltbind[{extra}]")


def _checked_name(folder_or_name: str | os.PathLike[str]) -> str:
    """What can only be a path must be a folder, and is not looked for on the Hub."""
    name = os.path.expanduser(folder_or_name)
    is_path = os.path.isabs(name) or name.startswith(".") or not isinstance(folder_or_name, str)
    if (is_path or os.path.exists(name)) and not os.path.isdir(name):
        raise FileNotFoundError(f"{name} is not a folder with a config.json")
    return name


def _strategy(device_map: Any) -> Any:
    """For a `max_memory`, which the hosts would ignore beside any other map."""
    if device_map is None:
        return "auto"
    if device_map not in offloading.STRATEGIES:
        raise ValueError(
            f"device_map={device_map!r} places every layer, so max_memory would have no effect. "
            "Drop one of them, or use device_map='auto'."
        )
    return device_map


def _places(device: Any, options: dict[str, Any]) -> list[Any] | None:
    """The devices that the model may get. None if a host chooses among all GPUs."""
    device_map = options.get("device_map")
    if isinstance(device_map, dict):
        return [*device_map.values()]
    if options.get("max_memory") is not None:
        return [*options["max_memory"]]
    is_parallel = any(options.get(key) is not None for key in kinds.TENSOR_PARALLEL_OPTIONS)
    if is_parallel or device_map in offloading.STRATEGIES:
        return None
    return [device if device_map is None else device_map]


def _take_quantization_config(
    source: str, options: dict[str, Any], settings: "QuantizationSettings | None"
) -> Any:
    """Refuse one that does not suit the checkpoint."""
    from ltbind.torch.checkpoints.choosing import can_be_named
    from ltbind.torch.hosts.quantizer import QuantizationConfig

    wanted = options.pop("quantization_config", None)
    if wanted is None and settings is None:
        raise ValueError(
            f"{source} is not quantised: it has no quantization_config. Give "
            "quantization_config=ltbind.torch.QuantizationConfig(), or load the model with its "
            "host and pass it to ltbind.torch.convert"
        )
    if wanted is None:
        return None
    if not isinstance(wanted, QuantizationConfig):
        raise TypeError(
            "quantization_config must be an ltbind.torch.QuantizationConfig, not "
            f"{type(wanted).__name__}"
        )
    if settings is not None and (wanted.skip or not can_be_named(wanted.format, settings)):
        raise ValueError(
            f"{source} is quantised already, so it takes no quantization_config, but for one "
            "without skip that names a format of its MXFP8, MXFP4 or NVFP4 weights"
        )
    return wanted


def _check_options(options: dict[str, Any]) -> None:
    """Refuse those that ask for other files, and take out those that ask for nothing."""
    if options.pop("use_safetensors", None) is False:
        raise ValueError("use_safetensors is False, but only safetensors are read")
    for name in ("state_dict", "gguf_file"):
        if options.get(name) is not None:
            raise TypeError(f"from_pretrained reads the checkpoint's safetensors, and no {name}")
