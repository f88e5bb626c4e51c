"""Which entries of a `state_dict` give a converted layer its weight.

A state may have a weight three ways: in floating point, as quantised values under the weight's
name with their scales, or as `<name>_values` with them. A converted model's own has the first and
the last, and then an edit of either counts, or is refused.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ltbind.torch._formats import FORMATS, MX, NV, LayerFormat, Quantized, input_scale_name
from ltbind.torch.layers.shards import Shards, is_sharded
from ltbind.torch.layers.weight import Parts, Weight

if TYPE_CHECKING:
    from ltbind.torch.layers.converted import Converted

CURE = "Convert the model as the saved one was converted."

# What a microscaled mode's scales are, where they are not plain bytes.
SCALE_DTYPES = {MX: torch.float8_e8m0fnu, NV: torch.float8_e4m3fn}


class _Entries(NamedTuple):
    """What a state has for one weight."""

    weight: Tensor | None  # in floating point
    stored: Quantized  # any of whose tensors may be None


_NOTHING = Quantized(None, None)


def empty_entry(like: Tensor) -> Tensor:
    """Stands under a weight's name where a view cannot. A plain model rejects its shape."""
    return torch.empty(0, dtype=like.dtype, device=like.device)


def check(layer: "Converted", state: dict[str, Any], prefix: str) -> None:
    """Raise if the layer cannot take its part of the state."""
    for name in layer._quantized or ("weight",):
        _to_load(layer, name, state, prefix + name)
    for name in dict.fromkeys(("weight", *layer._quantized)):
        key = prefix + input_scale_name(name)
        if key in state and not _takes_input_scale(layer, name):
            raise ValueError(
                f"{key} is calibrated, but this {layer.format!r} layer has no use for it. {CURE}"
            )


def _takes_input_scale(layer: "Converted", name: str) -> bool:
    """Where NVFP4 does not use one, it keeps it for saving."""
    layer_format = FORMATS[layer.format]
    if name not in layer._quantized:
        return False
    if layer_format.is_microscaled:
        return layer_format.has_global_scale
    return name == "weight" and layer_format.input_mode is not None


def adapt(layer: "Converted", state: dict[str, Any], prefix: str) -> None:
    """Leave in `state` the tensors that the layer stores, and nothing under a weight's name."""
    check(layer, state, prefix)
    for name in layer._quantized:
        key = prefix + name
        weight, stored = _to_load(layer, name, state, key)
        state.pop(key, None)
        if weight is not None:
            stored = layer._rounded(Shards(tuple(weight.shape)), weight)
        if isinstance(stored.scale, Tensor) and not FORMATS[layer.format].is_microscaled:
            stored = stored._replace(scale=stored.scale.float())
        state.update(stored.named(key))
        _adapt_input_scale(layer, name, state, prefix)


def _adapt_input_scale(layer: "Converted", name: str, state: dict[str, Any], prefix: str) -> None:
    """Give a calibrated scale the layer's dtype and shape, and the layer a buffer to take it."""
    buffer = input_scale_name(name)
    scale = state.get(prefix + buffer)
    if not isinstance(scale, Tensor):
        return
    if scale.ndim == 0:
        scale = scale.reshape(1)
    state[prefix + buffer] = scale.float()
    if layer._buffers.get(buffer) is None:
        shape: tuple[int, ...] = (1,)
        if name != "weight":  # one for each part of each expert
            count, *_ = layer._shards(name).shape
            shape = (count, 2 if name == "gate_up_proj" else 1)
        device = layer._buffers[f"{name}_scale"].device
        layer._buffers[buffer] = torch.ones(shape, dtype=torch.float32, device=device)


def fitted(layer_format: LayerFormat, shape: tuple[int, ...], given: Quantized) -> Quantized | None:
    """With the scales as the format has them for a weight `[..., out, in]`. None if they differ."""
    values, scale, global_scale = given
    scale = _fitted_scale(layer_format, shape, scale)
    if scale is None or layer_format.has_global_scale != (global_scale is not None):
        return None
    if global_scale is not None:
        global_scale = _fitted_global_scale(layer_format, shape, global_scale)
        if global_scale is None:
            return None
    if layer_format.is_microscaled and values.shape != layer_format.values_shape(shape):
        return None  # MXFP8 and MXFP4 have the same scales
    return Quantized(values, scale, global_scale)


def _fitted_scale(
    layer_format: LayerFormat, shape: tuple[int, ...], scale: Tensor
) -> Tensor | None:
    wanted = layer_format.scale_shape(shape)
    if scale.dtype is SCALE_DTYPES.get(layer_format.weight_mode):
        scale = scale.view(torch.uint8)
    if layer_format.is_microscaled != (scale.dtype is torch.uint8):
        return None
    if not layer_format.has_blocks and scale.shape == wanted[:-1]:
        return scale.unsqueeze(-1)  # as ComfyUI and modelopt write it
    return scale if scale.shape == wanted else None


def _fitted_global_scale(
    layer_format: LayerFormat, shape: tuple[int, ...], scale: Tensor
) -> Tensor | None:
    if scale.ndim == 0:
        scale = scale.reshape(1)
    fits = scale.is_floating_point() and scale.shape == layer_format.global_scale_shape(shape)
    return scale.float() if fits else None


def _to_load(layer: "Converted", name: str, state: dict[str, Any], key: str) -> _Entries:
    """The entries that count: a weight or values, and never both."""
    weight, stored = entries = _read(layer, name, state, key)
    if weight is None or not layer._quantized:
        return entries
    if stored.values is None:
        return _from_weight_alone(layer, name, key, weight, stored)
    if _only_repeats(layer, key, weight, stored):
        return _Entries(None, stored)
    return _from_weight_alone(layer, name, key, weight, beside=_NOTHING)


def _read(layer: "Converted", name: str, state: dict[str, Any], key: str) -> _Entries:
    """Quantised values are checked, whichever name they have, and an empty weight is none."""
    weight = state.get(key)
    stored = Quantized(*(state.get(f"{key}_{field}") for field in Quantized._fields))
    if f"{key}_packed" in state:
        raise ValueError(
            f"{key}_packed is compressed-tensors', whose global scales divide. Load its folder "
            "with ltbind.torch.from_pretrained."
        )
    if weight is not None and not isinstance(weight, Tensor):
        raise TypeError(f"{key} is a {type(weight).__name__}, and not a tensor")
    if weight is not None and not weight.numel():
        if stored.values is None:
            raise ValueError(f"{key} is empty, and the state lacks {key}_values")
        weight = None
    if weight is not None and weight.itemsize == 1:
        given = stored._replace(values=weight)
        return _Entries(None, _checked(layer, name, key, given, dtype=FORMATS[layer.format].dtype))
    if stored.values is not None:
        return _Entries(weight, _checked(layer, name, key, stored))
    if weight is None and stored.scale is not None and FORMATS[layer.format].is_microscaled:
        return _Entries(None, stored._replace(scale=_lone_scale(layer, name, key, stored.scale)))
    return _Entries(weight, stored)


def _lone_scale(layer: "Converted", name: str, key: str, scale: Tensor) -> Tensor:
    """torch would cast any numbers to the bytes that the layer stores."""
    own = _fitted_scale(FORMATS[layer.format], layer._shards(name).shape, scale)
    if own is None:
        raise ValueError(
            f"{key}_scale is {scale.dtype} {list(scale.shape)}, which is not the scale of a layer "
            f"in format {layer.format!r}. {CURE}"
        )
    return own


def _from_weight_alone(
    layer: "Converted", name: str, key: str, weight: Tensor, beside: Quantized
) -> _Entries:
    """A view in the layer's format gives its values. Any other weight is to be quantised.

    `beside` has the scales that the state holds too.
    """
    shards = layer._floating_shards(name)
    shape = shards.shape
    if tuple(weight.shape) != shape:  # torch's words, and its type of error
        raise RuntimeError(f"size mismatch for {key}: it is {[*weight.shape]}, not {[*shape]}")
    if isinstance(weight, Weight) and _is_alike(layer, weight.parts):
        viewed = weight.parts.quantized._replace(**beside.present())
        return _Entries(None, _checked(layer, name, key, viewed))
    if beside.present():
        raise _misfit(layer, key, beside._replace(values=weight))
    if is_sharded(weight) or shards.mesh is not None:
        raise ValueError(
            f"{key} is floating-point, and a sharded layer loads only quantised states"
        )
    return _Entries(weight, _NOTHING)


def _is_alike(layer: "Converted", parts: Parts) -> bool:
    ours, theirs = FORMATS[layer.format], FORMATS[parts.format]
    return ours.stores_as(theirs) and layer._is_transposed == parts.is_transposed


def _only_repeats(layer: "Converted", key: str, weight: Tensor, stored: Quantized) -> bool:
    """Whether the entry under the weight's name says nothing against the tensors beside it."""
    if not (isinstance(weight, Weight) and weight.is_in_state):
        values, scale, global_scale = stored
        parts = Parts(values, scale, layer.format, weight.dtype, layer._is_transposed, global_scale)
        return _are_equal(weight, parts.dequantized())
    viewed, beside = weight.parts.quantized.present(), stored.present()
    if viewed.keys() == beside.keys():
        if any(_are_one(viewed[field], beside[field]) for field in viewed):
            return True  # the view came with them, so any difference is an edit of theirs
        if all(_are_equal(viewed[field], beside[field]) for field in viewed):
            return True
    raise ValueError(
        f"{key} is another weight than {' and '.join(stored.named(key))}, and nothing tells which "
        "was edited. Delete from the state whichever should not be loaded."
    )


def _are_one(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.is_meta or second.is_meta:
        return bool(first.shape == second.shape)
    return bool(torch.equal(first, second.to(first.device)))


def _checked(
    layer: "Converted", name: str, key: str, given: Quantized, dtype: torch.dtype | None = None
) -> Quantized:
    """Values and scales as the layer stores them. `dtype` is the values', if not the stored one."""
    layer_format = FORMATS[layer.format]
    if dtype is None:
        dtype = layer_format.storage
    if given.scale is None or not layer._quantized or given.values.dtype is not dtype:
        raise _misfit(layer, key, given)
    own = fitted(layer_format, layer._shards(name).shape, given)
    if own is None:
        raise _misfit(layer, key, given)
    if dtype is not layer_format.storage:
        own = own._replace(values=own.values.view(layer_format.storage))
    return Quantized(*(tensor.detach() for tensor in own.present().values()))


def _misfit(layer: "Converted", key: str, given: Quantized) -> ValueError:
    values, scale, global_scale = given
    has = "no scale" if scale is None else f"a scale of shape {tuple(scale.shape)}"
    if global_scale is not None:
        has += f" and a global scale of shape {tuple(global_scale.shape)}"
    elif FORMATS[layer.format].has_global_scale:
        has += " and no global scale"
    training = "" if layer._quantized else " with train=True"
    return ValueError(
        f"{key} is {values.dtype} {list(values.shape)} with {has}, which is not the state of a "
        f"layer in format {layer.format!r}{training}. {CURE}"
    )
