"""A converted model's tensors and `quantization_config`, in compressed-tensors' format."""

from typing import Any

import torch
from torch import Tensor, nn

from ltbind.torch._convert import converted_layers
from ltbind.torch._formats import BLOCK, FORMATS, NV, input_scale_name
from ltbind.torch.checkpoints import targets
from ltbind.torch.checkpoints.files import some_of
from ltbind.torch.checkpoints.schemes import FORMAT_OF, MICROSCALED, Scheme
from ltbind.torch.layers.converted import Converted
from ltbind.torch.layers.experts import Experts, weight_names
from ltbind.torch.layers.shards import Shards, is_sharded
from ltbind.torch.layers.states import SCALE_DTYPES

_SCHEME_OF = {format: scheme for scheme, format in FORMAT_OF.items() if scheme.inputs != "static"}
_SIZES: dict[str, Any] = {
    "block": {"block_structure": [BLOCK, BLOCK]},
    "group": {"group_size": BLOCK},
}
# transformers decompresses all experts by the first group that mentions them, and would drop
# NVFP4's global scales. With a group of FP8 for this target, it fails instead. Other readers find
# no such layer.
_NO_LAYER = "re:no layer: this stops a reader that would drop the global scales of NVFP4 experts"


def check(model: nn.Module, plain: nn.Module) -> None:
    """Refuse a model that would not load again. `plain` is what its config builds."""
    layers = converted_layers(model)
    if not layers:
        raise ValueError("the model has no quantised layer: pass it to ltbind.torch.convert first")
    _check_nothing_is_added(model, plain, layers)
    for name, layer in layers.items():
        _check_layer(name, layer)
    _check_nothing_is_cast(model, layers)


def _check_nothing_is_added(
    model: nn.Module, plain: nn.Module, layers: dict[str, Converted]
) -> None:
    stored = {f"{name}.{own}" for name, layer in layers.items() for own in layer._buffers}
    stored |= {f"{name}.{own}_values" for name, layer in layers.items() for own in layer._quantized}
    if extra := model.state_dict().keys() - plain.state_dict().keys() - stored:
        raise ValueError(
            f"{type(model).__name__} has no place for {some_of(extra)}; merge any adapters first"
        )


def _check_layer(name: str, layer: Converted) -> None:
    if not layer._quantized:
        raise ValueError(f"{name} has train=True: restore the model and convert it without")
    if not isinstance(layer, Experts | nn.Linear):
        raise ValueError(
            f"{name} was a {layer._origin.__name__}, which compressed-tensors does not "
            "quantise: save the model's state_dict instead"
        )
    if is_sharded(layer._parts(layer._quantized[0]).values):
        raise ValueError(f"{name} is sharded by FSDP: save with torch.distributed.checkpoint")


def _check_nothing_is_cast(model: nn.Module, layers: dict[str, Converted]) -> None:
    cast = [key for key, x in model.named_parameters() if x.is_floating_point() and x.itemsize == 1]
    cast += [name for name, layer in layers.items() if layer.compute_dtype.itemsize == 1]
    if cast:
        raise ValueError(
            f"{some_of(cast)} is cast to FP8 without a scale, as by enable_layerwise_casting, and "
            "no loader would take that. Save the model before you cast it."
        )


def put_values(model: nn.Module, state: dict[str, Tensor], *, is_kept: bool = True) -> None:
    """Give the state each weight's values under its name. Every rank must call it.

    Global scales become the divisors that compressed-tensors has. `name_packed` finishes the work.
    A rank that writes no files is left without them, or each would hold the whole model.
    """
    for name, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, Converted):
            continue
        for own in layer._quantized:
            key = f"{name}.{own}"
            del state[key]
            tensors = {
                key: _gathered(state.pop(f"{key}_values")).view(FORMATS[layer.format].dtype),
                f"{key}_scale": _gathered(state.pop(f"{key}_scale")),
            }
            if FORMATS[layer.format].has_global_scale:
                tensors[f"{key}_scale"] = tensors[f"{key}_scale"].view(SCALE_DTYPES[NV])
                tensors |= _take_global_scales(layer, f"{name}.", own, state)
            if is_kept:
                state.update(tensors)


def _take_global_scales(
    layer: Converted, prefix: str, name: str, state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Those of a weight in NVFP4 and of its input, as compressed-tensors has them."""
    weight_key, input_key = f"{prefix}{name}_global_scale", prefix + input_scale_name(name)
    factors = {weight_key: _gathered(state.pop(weight_key))}
    input_scale = state.pop(input_key, None)
    if _is_calibrated(layer):
        factors[f"{input_key.removesuffix('_scale')}_global_scale"] = input_scale
    return {key: _divisor(factor) for key, factor in factors.items()}


def name_packed(state: dict[str, Tensor]) -> None:
    """Give the 4-bit values that `put_values` has put there compressed-tensors' name for them."""
    for key in [*state]:
        is_scaled_weight = key.endswith(".weight") and f"{key}_scale" in state
        if is_scaled_weight and state[key].dtype is torch.uint8:
            state[f"{key}_packed"] = state.pop(key)


def _divisor(factor: Tensor) -> Tensor:
    """A weight of zeros, or an expert without inputs, may have the factor 0."""
    return factor.float().clamp(min=torch.finfo(torch.float32).tiny).reciprocal()


def _is_calibrated(layer: Converted) -> bool:
    names = [input_scale_name(own) for own in layer._weight_names()]
    return all(layer._buffers.get(name) is not None for name in names)


def _gathered(tensor: Tensor) -> Tensor:
    if not is_sharded(tensor):
        return tensor
    return Shards.of(tensor).gathered(tensor.to_local()).cpu()


def weighted_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those that a reader could take for a quantised layer."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Converted)
        or any(x.ndim > 1 for x in module.parameters(recurse=False))
    }


def description(modules: dict[nn.Module, targets.Names]) -> dict[str, Any]:
    """The `quantization_config` for these of the `weighted_modules`."""
    layers = [
        targets.DescribedLayer(_scheme(module), _is_stack(module), names)
        for module, names in modules.items()
    ]
    groups = [_group(scheme, found) for scheme, found in targets.by_scheme(layers).items()]
    formats = {group["format"] for group in groups}
    if any(layer.is_stack and layer.scheme and layer.scheme.type == "nvfp4" for layer in layers):
        groups.insert(0, _group(_SCHEME_OF["fp8-weight"], [_NO_LAYER]))
    if len(formats) > 1:
        _hide_format_of_mxfp8(groups)
    left = [
        names
        for module, names in modules.items()
        if isinstance(module, nn.Linear) and not isinstance(module, Converted)
    ]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [name for names in left for name in sorted(set(names.known))],
    }


def _hide_format_of_mxfp8(groups: list[dict[str, Any]]) -> None:
    """With `dequantize=True`, transformers applies one group's format to all linear layers.

    It would take a float32 scale for an exponent. Now it fails, and other readers infer the format.
    """
    for group in groups:
        if group["format"] == MICROSCALED["mxfp8"].storage:
            del group["format"]


def _scheme(module: nn.Module) -> Scheme | None:
    if not isinstance(module, Converted):
        return None
    scheme = _SCHEME_OF[module.format]
    if scheme.type == "nvfp4":
        # Other readers measure no global scale: they use none, or one that was never written.
        return scheme._replace(inputs="static" if _is_calibrated(module) else None)
    if scheme.inputs and _is_calibrated(module):
        return scheme._replace(inputs="static")
    return scheme


def _is_stack(module: nn.Module) -> bool:
    return isinstance(module, Experts) or bool(weight_names(module))


def _group(scheme: Scheme, patterns: list[str]) -> dict[str, Any]:
    """One of the `config_groups`."""
    if scheme.type in MICROSCALED:
        return _microscaled_group(scheme, patterns)

    def arguments(strategy: str, *, dynamic: bool) -> dict[str, Any]:
        common = {"num_bits": 8, "type": scheme.type, "symmetric": True}
        return {**common, "strategy": strategy, "dynamic": dynamic, **_SIZES.get(strategy, {})}

    group = {"targets": patterns, "weights": arguments(scheme.weights, dynamic=False)}
    if scheme.inputs is None:
        return {**group, "format": "naive-quantized"}
    if scheme.inputs == "static":
        inputs = arguments("tensor", dynamic=False)
    else:
        inputs = arguments(scheme.inputs, dynamic=True)
    return {**group, "input_activations": inputs, "format": f"{scheme.type}-quantized"}


def _microscaled_group(scheme: Scheme, patterns: list[str]) -> dict[str, Any]:
    row = MICROSCALED[scheme.type]
    arguments = {
        "num_bits": row.num_bits,
        "type": "float",
        "symmetric": True,
        "strategy": scheme.weights,
        "group_size": row.group_size,
        "scale_dtype": row.scale_dtype,
    }
    group = {"targets": patterns, "weights": arguments | {"dynamic": False}, "format": row.storage}
    if scheme.inputs is None:
        return group
    dynamic = "local" if scheme.inputs == "static" else True
    return group | {"input_activations": arguments | {"dynamic": dynamic}}
