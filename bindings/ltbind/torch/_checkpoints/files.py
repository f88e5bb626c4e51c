"""A checkpoint's files, in a folder or on the Hub."""

import json
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Any

import safetensors
from transformers.utils import cached_file

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"


def read_json(source: str, name: str) -> dict[str, Any] | None:
    if (path := _find(source, name)) is None:
        return None
    try:
        return dict(json.loads(Path(path).read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from error


def open_tensors(source: str, stack: ExitStack) -> dict[str, Any]:
    """Every tensor by name, unread: `tensor[...]` reads it, until `stack` closes."""
    tensors = {}
    for name in _shard_names(source):
        if (path := _find(source, name)) is None:
            raise FileNotFoundError(f"{source} lacks {name}, which its index lists")
        try:
            shard = stack.enter_context(safetensors.safe_open(path, framework="pt"))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated or is not safetensors: {error}") from error
        for key in shard.offset_keys():
            if key in tensors:
                raise ValueError(f"{key} is in {name} and in another shard")
            tensors[key] = shard.get_slice(key)
            if (kind := tensors[key].get_dtype()).startswith(("F4", "F6")):
                raise ValueError(f"{key} is {kind}, and ltbind runs no type of under 8 bits")
    return tensors


def _shard_names(source: str) -> list[str]:
    if _find(source, WEIGHTS):
        return [WEIGHTS]
    if (index := read_json(source, INDEX)) is None:
        raise FileNotFoundError(f"{source} has no {WEIGHTS} or {INDEX}; only safetensors are read")
    if not isinstance(index.get("weight_map"), dict):
        raise ValueError(f"{INDEX} has no weight_map")
    names = sorted(set(map(str, index["weight_map"].values())))
    for name in names:
        # Windows' rules know both separators, and drives.
        if PureWindowsPath(name).name != name or not name.endswith(".safetensors"):
            raise ValueError(f"{INDEX} lists {name!r}, which is no safetensors file in its folder")
    return names


def _find(source: str, name: str) -> Any:
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False)
