"""Keeps transformers from saving 8-bit weights as a plain checkpoint, which would load as noise.

The refusal wraps the method of transformers' class. A layer does not know which models hold it,
and `convert` may have seen only a part of one.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any


class DescribedState(dict[str, Any]):
    """A state that may be saved, since the caller writes its formats into the config."""


def install(has_8_bits: Callable[[Any], bool]) -> None:
    modeling = sys.modules.get("transformers.modeling_utils")
    if not modeling or hasattr(modeling.PreTrainedModel, "_has_ltbind_guard"):
        return
    base = modeling.PreTrainedModel
    save = base.save_pretrained

    @wraps(save)
    def guarded(model: Any, *arguments: Any, **options: Any) -> Any:
        if (
            has_8_bits(model)
            and not isinstance(options.get("state_dict"), DescribedState)
            and not getattr(model, "_hf_peft_config_loaded", False)  # it saves only the adapter
        ):
            raise TypeError(
                "transformers would save 8-bit weights as if they had no scales. Use "
                "ltbind.torch.save_pretrained(model, folder), or restore the model first."
            )
        return save(model, *arguments, **options)

    base.save_pretrained, base._has_ltbind_guard = guarded, True
