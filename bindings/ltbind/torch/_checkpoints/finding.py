"""Which weight of the model each 8-bit tensor of a checkpoint belongs to."""

import re
from typing import Any

import torch
from transformers import core_model_loading

from ltbind.torch import _experts
from ltbind.torch._checkpoints import experts

_ONE_EXPERT = re.compile(r"(.+)\.\d+\.(gate|up|down)_proj\.weight")


def quantised_weights(
    model: Any, tensors: dict[str, Any], conversions: list[Any]
) -> tuple[dict[str, str], dict[str, Any]]:
    """The checkpoint's names of the 8-bit linear layers, and each stack's `Parts` or `Stack`."""
    linear, apart = dict[str, str](), dict[str, experts.Parts]()
    whole = dict[str, experts.Stack]()
    state = model.state_dict()
    renamings = [c for c in conversions if isinstance(c, core_model_loading.WeightRenaming)]
    converters = [c for c in conversions if isinstance(c, core_model_loading.WeightConverter)]
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    # Some renamings depend on the keys that they saw before.
    for stored in sorted(tensors, key=core_model_loading.dot_natural_key):
        key, pattern = core_model_loading.rename_source_key(
            stored, renamings, converters, model.base_model_prefix, state
        )
        if key not in state and stored in state:
            key, pattern = stored, None
        converter = next((c for c in converters if pattern in c.source_patterns), None)
        part = None  # for a single expert's tensor: its place among the parts, and their count
        if converter and experts.only_stacks(converter):
            part = converter.source_patterns.index(pattern), len(converter.source_patterns)
        elif key not in state and (one := _ONE_EXPERT.fullmatch(key)):
            # modelopt splits also those stacks that transformers would not join again.
            is_down = one[2] == "down"
            key = f"{one[1]}.{'down' if is_down else 'gate_up'}_proj"
            part = int(one[2] == "up"), 1 if is_down else 2
        is_narrow = tensors[stored].get_dtype().startswith(("F8", "I", "U"))
        if not (is_narrow and key in state and state[key].is_floating_point()):
            continue
        name, _, parameter = key.rpartition(".")
        module = model.get_submodule(name)
        is_stack = parameter in _experts.weight_names(module)
        if is_stack and not part:
            whole[key] = experts.as_stack(module, parameter, stored, tensors[stored], converter)
        elif is_stack and part and not module.is_transposed:
            parts = apart.setdefault(key, [[] for _ in range(part[1])])
            parts[part[0]].append(stored.removesuffix(".weight"))
        elif reason := _against_layer(module, key, bool(converter or part), tied):
            raise ValueError(f"{stored} is quantised, but {reason}")
        else:
            linear[name] = stored.removesuffix(".weight")
    return linear, apart | whole


def _against_layer(module: Any, key: str, is_rearranged: bool, tied: set[str]) -> str | None:
    parameter = key.rpartition(".")[2]
    if is_rearranged:
        return f"transformers would split, join or reorder it to make {key}"
    if type(module) is not torch.nn.Linear or parameter != "weight":
        return f"it is the {parameter} of a {type(module).__name__}, not an nn.Linear's weight"
    return "it is tied to another weight" if key in tied else None
