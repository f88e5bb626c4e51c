"""What loading and saving share."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from transformers.utils import ContextManagers


def empty_model(architecture: Any, config: Any) -> Any:
    """The unquantised model on the meta device."""
    config = copy.deepcopy(config)
    if config.dtype not in (torch.float16, torch.bfloat16):
        config.dtype = torch.float32  # it holds whatever the checkpoint has
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            part.dtype = config.dtype
    with ContextManagers(architecture.get_init_context(config.dtype, False, False, False)):
        return architecture(config)


def some_of(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more
