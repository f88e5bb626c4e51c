"""`convert` and `restore`. A layer changes its class, and so keeps its hooks and its parents."""

from typing import Any, TypeVar

from torch import Tensor, nn

from ltbind.torch import _formats, _selection
from ltbind.torch._warnings import warn
from ltbind.torch.hosts import adapters, guards, kinds, offloading, wrappers
from ltbind.torch.layers import states
from ltbind.torch.layers.converted import Converted
from ltbind.torch.layers.experts import weight_names
from ltbind.torch.layers.loading import check_state, is_transposed
from ltbind.torch.layers.shards import Shards, is_sharded
from ltbind.torch.layers.weight import Absent, Weight

Model = TypeVar("Model", bound=nn.Module)

_LARGE = 1 << 20  # elements of a weight that is worth a warning


def convert(
    model: Model, format: str = "fp8", skip: _selection.Skip = (), train: bool = False
) -> Model:
    """Give each `nn.Linear` and transformers' `Conv1D` quantised weights, in place, on any device.

    The stacked experts of transformers' mixtures are quantised too, unless `train`.

    `format` is "fp8", "fp8-tensor", "fp8-block", "int8", "mxfp8" or "nvfp4". For an input that
    stays in 16 bits it is "fp8-weight", "fp8-block-weight", "int8-weight", "mxfp8-weight",
    "mxfp4-weight" or "nvfp4-weight". With `train` and one of the first three, weights stay
    floating-point parameters, and the three products of a step run in FP8.

    `skip` has full names or glob patterns of modules to leave with all that is in them, or is a
    function of `(module, name)` that is true for a layer to leave. An output head, tied weights,
    and the layers that are known to have their weight read by their parent are left anyway.

    For a tensor-parallel model, every rank must call it.
    """
    _check_model(model)
    layer_format = _formats.parse(format, train=train)
    wanted = _selection.wanted(model, skip)
    layers = _checked_layers(model, wanted, layer_format, train=train)
    try:
        for module in layers:
            if not isinstance(module, Converted):  # it may stand under two names
                _convert_layer(module, layer_format, train=train)
    finally:
        guard(model)
    warn_of_the_rest(model, wanted)
    return model


def restore(model: Model) -> Model:
    """Give each converted layer its former class again, in place. A weight keeps its rounding.

    It needs a gradient if it did before, unless the model has adapters or has been frozen.
    """
    _check_model(model)
    layers = converted_layers(model)
    offloaded = offloading.offloaded_modules(model)
    for name, layer in layers.items():
        label = name or "the layer"
        _check_changeable(label, layer, offloaded, verb="Restore")
        _check_whole(label, layer)
    is_frozen = _is_frozen(model)
    for layer in layers.values():
        if is_frozen:
            layer._needed_gradients = False
        restore_layer(layer)
    for module in model.modules():
        _remove_check(module)
        guards.remove(module)
        _remove_quantizer(module)
    return model


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """The model's `state_dict` in plain tensors, for savers such as safetensors.

    The entry under a quantised weight's own name is empty. So a model that was converted alike
    loads the state, and a plain one rejects it.
    """
    _check_model(model)
    return {
        key: states.empty_entry(entry) if isinstance(entry, Weight | Absent) else entry
        for key, entry in model.state_dict().items()
    }


def converted_layers(model: nn.Module) -> dict[str, Converted]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Converted)}


def begin_layer(
    module: nn.Module, layer_format: _formats.LayerFormat, *, train: bool = False
) -> Converted:
    """Change the module's class. Its weights are still floating-point."""
    origin = type(module)
    module.__class__ = _selection.converted_class(module, train=train)
    layer: Converted = module
    layer._become(origin, layer_format, train=train)
    wrappers.rebind(layer)
    return layer


def restore_layer(layer: Converted) -> None:
    layer._restore()
    wrappers.rebind(layer)


def _checked_layers(
    model: nn.Module,
    wanted: dict[str, nn.Module],
    layer_format: _formats.LayerFormat,
    *,
    train: bool,
) -> list[nn.Module]:
    """Those of `wanted` that are to be converted. Any refusal comes now, before one has changed."""
    offloaded = offloading.offloaded_modules(model)
    layers = []
    for name, module in wanted.items():
        label = name or "the layer"
        if isinstance(module, Converted):
            _check_converted(label, module, layer_format.name, train=train)
        elif _selection.converted_class(module, train=train):
            _check_changeable(label, module, offloaded, verb="Convert")
            _check_shards(label, module, layer_format)
            if not train:
                parent = model.get_submodule(name.rpartition(".")[0])
                adapters.check_parent(name, parent)
            layers.append(module)
    return layers


def _convert_layer(module: nn.Module, layer_format: _formats.LayerFormat, *, train: bool) -> None:
    layer = begin_layer(module, layer_format, train=train)
    try:
        layer._quantize()
    except BaseException:  # out of memory, say: calling `convert` again goes on from here
        restore_layer(layer)
        raise


def _is_frozen(model: nn.Module) -> bool:
    """Whether it has adapters, or parameters that could learn and do not."""
    if any(adapters.is_adapter(module) for module in model.modules()):
        return True
    could_learn = [parameter for parameter in model.parameters() if parameter.itemsize > 1]
    return bool(could_learn) and not any(parameter.requires_grad for parameter in could_learn)


def guard(model: nn.Module) -> None:
    """Let `load_state_dict` and the hosts refuse before they have copied or written anything."""
    _remove_check(model)
    model.register_load_state_dict_pre_hook(check_state)
    guards.attach(model)


def _remove_check(module: nn.Module) -> None:
    hooks = module._load_state_dict_pre_hooks
    for key, wrapper in [*hooks.items()]:
        if getattr(wrapper, "hook", None) is check_state:
            del hooks[key]


def _remove_quantizer(module: nn.Module) -> None:
    if kinds.has_quantizer(module):
        module.hf_quantizer.remove_quantization_config(module)
    # A part of such a model shares its config, and may be saved alone.
    config = getattr(vars(module).get("config"), "__dict__", {})
    if config.get("_is_quantized") and isinstance(config.get("quantization_config"), dict):
        del config["_is_quantized"], config["quantization_config"]


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _check_converted(name: str, layer: Converted, format: str, *, train: bool) -> None:
    trains = not layer._quantized
    if layer.format != format or trains != train:
        raise ValueError(
            f"{name} is converted already ({layer.extra_repr()}). Skip it, or call "
            "ltbind.torch.restore first."
        )


def _check_changeable(name: str, module: nn.Module, offloaded: set[nn.Module], verb: str) -> None:
    if module in offloaded:
        raise ValueError(f"the weight of {name} is offloaded. {verb} before offloading.")
    if not wrappers.can_rebind(module):
        raise ValueError(f"the forward of {name} was replaced. {verb} before that, or leave it.")


def _check_shards(name: str, module: nn.Module, layer_format: _formats.LayerFormat) -> None:
    for own in weight_names(module) or ("weight",):
        shards = Shards.of(module._parameters[own])
        if is_transposed(module, own):
            shards = shards.transposed()
        shards.check(f"{name}.{own}", layer_format)


def _check_whole(name: str, layer: Converted) -> None:
    for own in layer._quantized:
        if is_sharded(layer._parts(own).values):
            raise ValueError(f"the weight of {name} is sharded by FSDP. Restore before sharding.")


def warn_of_the_rest(model: nn.Module, wanted: dict[str, nn.Module]) -> None:
    """Warn of large weights among `wanted` that were left, or that nothing was converted."""
    large = [
        f"{name or 'the model'} ({type(module).__name__})"
        for name, module in wanted.items()
        if not isinstance(module, Converted | nn.modules.conv._ConvNd)
        and any(x.numel() >= _LARGE for x in module.parameters(recurse=False))
    ]
    if large:
        warn(
            f"convert left the large weights of {len(large)} modules as they were, since it has "
            f"no layer for them. The first is {large[0]}. To silence this, skip them."
        )
    elif not converted_layers(model):
        warn("convert found no layer to convert.")
