"""Which parameter of the model each tensor of a checkpoint belongs to."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import nn

from ltbind.torch.checkpoints.experts import ExpertNames, Stack
from ltbind.torch.checkpoints.packed import Packed
from ltbind.torch.layers.experts import weight_names

_ONE_EXPERT = re.compile(r"(.+)\.\d+\.(gate|up|down)_proj\.weight")


class HostName(NamedTuple):
    """What a host makes of a tensor's name in the checkpoint."""

    key: str  # in the model's state
    converter: Any = None  # the host's, if the tensor needs one
    pattern: str | None = None  # that one of the converter's which matched


Naming = Callable[[str], HostName]


class Destination(NamedTuple):
    """Where a tensor of the checkpoint goes."""

    key: str  # in the model's state, if the model uses the tensor
    converter: Any = None
    part: int | None = None  # for a single expert's tensor: whether it is the gate or the `up`
    parts: int = 1


class Inventory(NamedTuple):
    """A checkpoint's tensors, sorted by what they are to a model."""

    places: dict[str, Destination]  # for each tensor
    linear: dict[str, str]  # for each quantised linear layer, its name in the checkpoint
    stacks: dict[str, Stack | ExpertNames]  # for each quantised stack of experts, by its key


def find(
    model: nn.Module, tensors: dict[str, Any], naming: Naming, tied: Collection[str]
) -> Inventory:
    """Sort the tensors, which are in the order in which the host would read them."""
    state = model.state_dict()
    places = {stored: _place(stored, naming, state) for stored in tensors}
    found = Inventory(places, linear={}, stacks={})
    first_names: dict[str, str] = {}
    for stored, place in places.items():
        if place.key not in state:
            continue
        kind = tensors[stored].get_dtype()
        if kind.startswith(("F4", "F6")):
            raise ValueError(f"{stored} is {kind}, and ltbind reads 4 bits only as pairs in U8")
        is_quantized = _is_quantized(tensors[stored]) and state[place.key].is_floating_point()
        first = first_names.setdefault(place.key, stored)
        are_parts = place.part is not None and places[first].part is not None
        if first != stored and not are_parts and (is_quantized or _is_quantized(tensors[first])):
            raise ValueError(f"the checkpoint has {place.key} under two names: {first}, {stored}")
        if is_quantized:
            _add(found, model, stored, tensors[stored], is_tied=place.key in tied)
    return found


def only_stacks(converter: Any) -> bool:
    """Whether transformers would stack the experts, and at most join their outputs."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def _is_quantized(tensor: Any) -> bool:
    """Of what is packed in integers, all but pairs of e2m1 is later refused for its dtype."""
    return bool(tensor.get_dtype().startswith(("F8", "I", "U")))


def _place(stored: str, naming: Naming, state: dict[str, Any]) -> Destination:
    key, converter, pattern = naming(stored)
    if converter and only_stacks(converter):
        sources = converter.source_patterns
        return Destination(key, converter, part=sources.index(pattern), parts=len(sources))
    one_expert = _ONE_EXPERT.fullmatch(key)
    if key in state or one_expert is None:
        return Destination(key, converter)
    # modelopt splits also those stacks that transformers would not join again.
    module, projection = one_expert.groups()
    if projection == "down":
        return Destination(f"{module}.down_proj", part=0)
    return Destination(f"{module}.gate_up_proj", part=["gate", "up"].index(projection), parts=2)


def _add(found: Inventory, model: nn.Module, stored: str, tensor: Any, *, is_tied: bool) -> None:
    """Enter a quantised tensor as a stack, an expert's part or a linear layer, or refuse it."""
    place = found.places[stored]
    name, _, parameter = place.key.rpartition(".")
    module = model.get_submodule(name)
    is_stack = parameter in weight_names(module)
    if is_stack and place.part is None:
        found.stacks[place.key] = _as_stack(module, parameter, stored, tensor, place.converter)
    elif is_stack and place.part is not None and not module.is_transposed:
        parts: Any = found.stacks.setdefault(place.key, [[] for _ in range(place.parts)])
        parts[place.part].append(stored.removesuffix(".weight"))
    elif place.converter or place.part is not None:
        raise ValueError(
            f"{stored} is quantised, but transformers would split, join or reorder it to make "
            f"{place.key}"
        )
    elif not isinstance(module, nn.Linear) or parameter != "weight":
        raise ValueError(
            f"{stored} is quantised, but it is the {parameter} of a {type(module).__name__}, not "
            "an nn.Linear's weight"
        )
    elif is_tied:
        raise ValueError(f"{stored} is quantised, but it is tied to another weight")
    else:
        found.linear[name] = stored.removesuffix(".weight")


def _as_stack(module: Any, parameter: str, stored: str, tensor: Any, converter: Any) -> Stack:
    """Find out in which layout the checkpoint has it. The only converter allowed transposes it."""
    count, height, width = getattr(module, parameter).shape
    name = stored.removesuffix(".weight")
    as_it_is = Stack(name, (count, height, width), is_transposed=module.is_transposed)
    if converter is None and isinstance(tensor, Packed) and tensor.is_in_blocks:
        n, k = (width, height) if module.is_transposed else (height, width)
        return Stack(name, (count, n, k), is_transposed=False, is_in_blocks=True)
    if converter is None:
        return as_it_is
    step, *others = converter.operations
    if others or type(step).__name__ != "Transpose" or {step.dim0, step.dim1} != {1, 2}:
        raise ValueError(f"{stored} is quantised, but transformers would split, join or reorder it")
    if step.check_dims and height == width:  # this model's checkpoints come in both layouts
        raise ValueError(f"{stored} is square, so its shape does not tell if it is transposed")
    if step.check_dims and tuple(tensor.get_shape()) == as_it_is.shape:
        return as_it_is
    return Stack(name, (count, width, height), is_transposed=not module.is_transposed)
