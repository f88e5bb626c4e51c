"""Which layers of a model `convert` takes."""

import dis
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from torch import nn

Skip = str | Iterable[str] | Callable[[nn.Module, str], bool]


def is_linear(module: nn.Module) -> bool:
    """Not a subclass, whose `forward` may differ, nor one whose weight is computed or sharded."""
    kind = type(module)
    is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    if not (kind is nn.Linear or is_conv1d) or type(weight := module.weight) is not nn.Parameter:
        return False
    return bool(weight.is_floating_point() and weight.itemsize > 1 and weight.numel())


def wanted(model: nn.Module, skip: Skip) -> dict[str, nn.Module]:
    """The modules with weights that are neither skipped nor to be left alone, by name."""
    named = dict(model.named_modules(remove_duplicate=False))
    is_skipped = skip if callable(skip) else _matcher(skip, named)
    owners = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    left = {layer for module in model.modules() for layer in _left_alone(module)}
    found = {}
    for name, module in named.items():
        if weights := [x for x in module.parameters(recurse=False) if x.ndim > 1]:
            found[name] = module
            is_tied = any(owners[id(x)] > 1 for x in weights)
            if is_tied or isinstance(module, nn.Embedding) or is_skipped(module, name):
                left.add(module)
    return {name: module for name, module in found.items() if module not in left}


def _matcher(skip: Any, names: Iterable[str]) -> Callable[[nn.Module, str], bool]:
    patterns = [*skip] if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                "skip takes names, patterns, or a function of (module, name), "
                f"not {type(pattern).__name__}"
            )
        if not any(fnmatchcase(name, pattern) for name in names):
            deeper = any(fnmatchcase(name, f"*.{pattern}") for name in names)
            raise ValueError(
                f"skip has {pattern!r}, which matches no module's full name."
                + f" Did you mean '*.{pattern}'?" * deeper
            )
    return lambda _, name: any(fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in patterns)


def _left_alone(parent: nn.Module) -> Iterator[nn.Module]:
    """The modules within this one whose weight it reads, or which it wants exact."""
    if isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer):
        yield from parent.modules()
    kind: type = type(parent)
    if read := _weights_read_by(kind):
        for name, module in parent.named_modules():
            if name.rpartition(".")[2] in read:
                yield from module.modules()
    if "experts" in parent._modules:  # a router's rounding would send tokens elsewhere
        for name in parent._modules.keys() & {"gate", "router"}:
            yield from getattr(parent, name).modules()
    for name in getattr(parent, "adapter_layer_names", ()):  # PEFT's
        if isinstance(adapters := getattr(parent, name, None), nn.Module):
            yield from adapters.modules()
    if not hasattr(type(parent), "get_output_embeddings"):
        return
    if (head := parent.get_output_embeddings()) is not None:
        yield from head.modules()
    if getattr(parent, "base_model", parent) is not parent:  # a classifier is a head too
        yield from (child for child in parent.children() if isinstance(child, nn.Linear))
    for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        for part in getattr(parent, attribute, None) or ():
            yield from (x for name, x in parent.named_modules() if f".{part}." in f".{name}.")


@lru_cache(maxsize=256)
def _weights_read_by(kind: type) -> set[str]:
    """Each `name` for which `forward`, or a method that it uses, has `.name.weight` in its code."""
    found, methods = set(), ["forward"]
    for method in methods:
        if inspect.isfunction(function := inspect.unwrap(getattr(kind, method, len))):
            own = (name for name in function.__code__.co_names if not hasattr(nn.Module, name))
            methods += [name for name in own if name not in methods]
            steps = dis.get_instructions(function)
            names = [x.argval if x.opname in ("LOAD_ATTR", "LOAD_METHOD") else "" for x in steps]
            for name, attribute, use in zip(names, names[1:], names[2:], strict=False):
                if name and attribute == "weight" and use not in ("device", "shape"):
                    found.add(name)
    return found
