"""`from_pretrained` and `save_pretrained`."""

import importlib.util
import os
from pathlib import Path
from typing import Any


def from_pretrained(folder_or_name: str | os.PathLike[str], device: Any = "cuda") -> Any:
    """Load an 8-bit checkpoint straight into `Linear` layers, and return the transformers model.

    `folder_or_name` is a folder, or a model's name on the Hugging Face Hub. Its `quant_method` is
    "fp8", "compressed-tensors" or "modelopt". Only safetensors are read, and none of the
    checkpoint's code is run. Whatever ltbind cannot run raises a ValueError that names it.
    """
    _require_transformers()
    from ltbind.torch._checkpoints.loading import load

    source = os.path.expanduser(folder_or_name)
    is_path = os.path.isabs(source) or source.startswith(".") or not isinstance(folder_or_name, str)
    if (is_path or os.path.exists(source)) and not os.path.isfile(f"{source}/config.json"):
        raise FileNotFoundError(f"{source} is not a folder with a config.json")
    return load(source, device)


def save_pretrained(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write a converted transformers model in compressed-tensors' format.

    A checkpoint already in `folder` is replaced once the new one is complete. Other files stay.
    """
    _require_transformers()
    from ltbind.torch._checkpoints.saving import save

    save(model, Path(folder).expanduser())


def _require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("checkpoints need transformers: install the extra ltbind[transformers]")
