"""What a checkpoint's config.json says, before a host builds anything from it."""

import re
from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch

from ltbind.torch.checkpoints import files
from ltbind.torch.checkpoints.schemes import (
    MODELOPT_METHODS,
    MODELOPT_MIXED,
    QuantizationSettings,
    read_settings,
)

QUANTIZATION_KEYS = ("quantization_config", "compression_config")

_DEEPEST = 32  # levels of nesting
_LAYERS = re.compile(r"(n|num)_\w*(layers?|blocks?)|\w*(coder|_num)_layers|depths?")
_EXPERTS = re.compile(r"(n|num|moe_num)_\w*experts")
_FEW = 512  # so many layers or experts are built in a moment, and their tensors are then missed
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def read(source: files.Source) -> dict[str, Any]:
    config = source.read_json(files.CONFIG)
    if config is None and source.find("model_index.json"):
        raise FileNotFoundError(
            f"{source} is a pipeline. Name one of its models, as subfolder='transformer' does."
        )
    if config is None:
        raise FileNotFoundError(f"{source} is not a folder with a {files.CONFIG}")
    if any(entry.depth > _DEEPEST for entry in _entries(config)):
        raise ValueError(f"the {files.CONFIG} of {source} is nested over {_DEEPEST} levels deep")
    return config


class _Setting(NamedTuple):
    key: str  # an item of a list has the list's
    value: Any
    depth: int


def _entries(config: dict[str, Any]) -> Iterator[_Setting]:
    """Each value, however nested, the outer ones first."""
    queue = [_Setting(key="", value=config, depth=0)]
    for entry in queue:
        yield entry
        if isinstance(entry.value, dict):
            # A caller's options have other keys too, such as the GPUs' numbers in `max_memory`.
            items = entry.value.items()
            queue += [_Setting(str(key), item, entry.depth + 1) for key, item in items]
        elif isinstance(entry.value, list):
            queue += [_Setting(entry.key, item, entry.depth + 1) for item in entry.value]


def settings_of(source: files.Source, config: dict[str, Any]) -> QuantizationSettings | None:
    """How the checkpoint is quantised, wherever its writer has put that. None if it is not."""
    candidates = (entry.value for entry in _entries(config) if entry.key in QUANTIZATION_KEYS)
    stated = next((value for value in candidates if value), None)
    if isinstance(stated, dict) and "quant_method" in stated and not _is_incomplete(stated):
        return read_settings(stated)
    if modelopt := source.read_json(files.MODELOPT_CONFIG):
        return read_settings({"quant_method": "modelopt", **modelopt})
    return None if stated is None else read_settings(stated)


def _is_incomplete(stated: dict[str, Any]) -> bool:
    """Then the rest is in modelopt's own file."""
    if stated["quant_method"] not in MODELOPT_METHODS or "quantization" in stated:
        return False
    return stated.get("quant_algo") in (None, MODELOPT_MIXED) and "quantized_layers" not in stated


def large_counts(config: dict[str, Any]) -> list[tuple[str, int]]:
    """The keys and counts of so many layers or experts that even an empty model may take long."""
    return [
        (entry.key, entry.value)
        for entry in _entries(config)
        if type(entry.value) is int and entry.value > _FEW
        if _LAYERS.fullmatch(entry.key) or _EXPERTS.fullmatch(entry.key)
    ]


def check_counts(config: dict[str, Any], tensors: dict[str, Any]) -> None:
    """Refuse those that the tensors do not bear out."""
    numbers = {int(number) for key in tensors for number in re.findall(r"\.(\d{1,6})\.", key)}
    axes = {size for tensor in tensors.values() for size in tensor.get_shape()}
    for key, claimed in large_counts(config):
        if _LAYERS.fullmatch(key) and claimed > 4 * len(numbers):
            raise ValueError(f"the config has {key}={claimed}, and the files hold far fewer layers")
        if _EXPERTS.fullmatch(key) and claimed > max(axes, default=0):  # a router has such an axis
            raise ValueError(
                f"the config has {key}={claimed}, and the files hold far fewer experts"
            )


def dtype_named(name: object) -> torch.dtype | None:
    """None unless a model may be loaded in it."""
    found = getattr(torch, str(name).removeprefix("torch."), None)
    return found if found in _DTYPES.values() else None


def take_dtype(options: dict[str, Any]) -> torch.dtype | None:
    """The dtype that the caller asks for, under either of the hosts' names."""
    older = options.pop("torch_dtype", None)
    dtype = options.pop("dtype", None) or older
    if dtype is None or dtype == "auto":
        return None
    found = dtype_named(dtype)
    if found is None:
        raise ValueError(f"dtype is {dtype!r}. Choose bfloat16, float16, float32 or 'auto'.")
    return found


def stored_dtype(config: dict[str, Any], tensors: dict[str, Any]) -> torch.dtype:
    """What the config or its text model's states, or else what most unquantised weights have."""
    for part in (config, config.get("text_config")):
        if isinstance(part, dict):
            stated = dtype_named(part.get("dtype") or part.get("torch_dtype"))
            if stated is not None:
                return stated
    sizes: Counter[torch.dtype] = Counter()
    for key, tensor in tensors.items():
        if tensor.get_dtype() in _DTYPES and "scale" not in key.rpartition(".")[2]:
            sizes[_DTYPES[tensor.get_dtype()]] += prod(tensor.get_shape())
    return max(sizes, key=lambda dtype: sizes[dtype], default=torch.float32)
