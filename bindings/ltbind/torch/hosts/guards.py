"""Refusals that must come before a host has written a file or loaded half an adapter.

A host overwrites config.json before it looks at a weight, so the weight's own refusal is too late
for a checkpoint in that folder. A guard is an attribute of the user's model, until `restore`.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from ltbind.torch.hosts import kinds
from ltbind.torch.layers.converted import Converted, refuse_adapter


class Guard:
    """Stands in a model before one method of its class, and checks each call of it."""

    __module__ = "ltbind.torch"

    def __init__(self, model: nn.Module, method: str) -> None:
        # A cycle would keep the weights in memory after `del model`.
        self._model, self._method = weakref.ref(model), method

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model = self._model()
        if model is None:  # as in `convert(load()).save_pretrained(folder)`
            _refuse_save()
        host = str(kinds.host_of(model))
        check = _CHECKS[host][self._method]
        check(model, options)
        return self._guarded()(*arguments, **options)

    def _guarded(self) -> Any:
        model = self._model()
        return inspect.getattr_static(type(model), self._method).__get__(model)

    @property
    def __signature__(self) -> inspect.Signature:
        """By this, a pipeline of diffusers chooses which options to pass on."""
        return inspect.signature(self._guarded())

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self._model(), self._method)


def attach(model: nn.Module) -> None:
    """To each host's model in this one that has a quantised weight."""
    for module in model.modules():
        host = kinds.host_of(module)
        if host is None or not _quantized_weights(module):
            continue
        for method in _CHECKS[host]:
            if hasattr(type(module), method):
                vars(module).setdefault(method, Guard(module, method))


def remove(module: nn.Module) -> None:
    for name, value in [*vars(module).items()]:
        if isinstance(value, Guard):
            del vars(module)[name]


def _quantized_weights(model: nn.Module) -> list[str]:
    return [
        f"{name}.{own}".replace(".base_layer", "")
        for name, layer in model.named_modules()
        if isinstance(layer, Converted)
        for own in layer._quantized
    ]


def _refuse_save() -> NoReturn:
    raise TypeError(
        "the host's own save does not know this model's quantised weights. Use "
        "ltbind.torch.save_pretrained(model, folder), or call ltbind.torch.restore(model) first."
    )


def _check_save(model: nn.Module, _: dict[str, Any]) -> None:
    if _quantized_weights(model):
        _refuse_save()


def _check_transformers_save(model: nn.Module, options: dict[str, Any]) -> None:
    saves_only_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if not saves_only_adapters and not kinds.has_quantizer(model):
        _check_save(model, options)


def _check_save_of_parts(model: nn.Module, options: dict[str, Any]) -> None:
    for part in model.children():
        if kinds.host_of(part) == kinds.TRANSFORMERS:
            _check_transformers_save(part, options)
        elif not hasattr(part, "peft_config"):  # PEFT's model saves only its adapters
            _check_save_of_parts(part, options)


def _check_adapter(model: nn.Module, options: dict[str, Any]) -> None:
    """PEFT has added the adapter's layers, and left out those whose parameter it did not find."""
    loading = {part for key in options.get("expected_keys") or () for part in key.split(".")}
    weights = _quantized_weights(model)
    for adapter, config in [*getattr(model, "peft_config", {}).items()]:
        targets = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
        missed = [weight for weight in weights if f".{weight}".endswith(targets)]
        if missed and adapter in loading:
            model.delete_adapter(adapter)
            refuse_adapter(missed[0])


# Where a host has one, the method is that which it calls on its model before it changes anything.
# The model is then alive, and the check also holds for a subclass's save, or one through the class.
_CHECKS: dict[str, dict[str, Callable[[nn.Module, dict[str, Any]], None]]] = {
    kinds.TRANSFORMERS: {
        "should_save_on_this_rank": _check_transformers_save,  # from `save_pretrained`
        "_load_pretrained_model": _check_adapter,  # from `load_adapter`
    },
    kinds.DIFFUSERS: {"save_pretrained": _check_save},
    kinds.SENTENCE_TRANSFORMERS: {"_get_model_config": _check_save_of_parts},  # from `save`
}
