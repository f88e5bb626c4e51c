"""One quantised weight, from its tensors in a checkpoint."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ltbind.torch._formats import FORMATS, MX, LayerFormat, Quantized, count_blocks
from ltbind.torch._microscaling import E4M3_NAN, E8M0_NAN
from ltbind.torch.checkpoints import packed
from ltbind.torch.checkpoints.schemes import Scheme
from ltbind.torch.layers.shards import Shards
from ltbind.torch.layers.states import SCALE_DTYPES

# Despite its name, weight_scale_inv is multiplied like weight_scale. The last two are DeepSeek's
# and Mistral's.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale", "qscale_weight")
INPUT_SCALES = ("input_scale", "activation_scale")
# NVFP4's: first modelopt's, which multiplies, and then compressed-tensors', which divides.
_WEIGHT_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_INPUT_GLOBAL_SCALES = ("input_scale", "input_global_scale")
SCALES = (*WEIGHT_SCALES, *INPUT_SCALES, *_WEIGHT_GLOBAL_SCALES, "input_global_scale")
ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_ANY_SCALE = (*WEIGHT_SCALES, "scale_inv", "scales")  # the last two are a stack's


def is_8_bit(tensor: Any) -> bool:
    """For an unread tensor of a file."""
    return bool(tensor.get_dtype().startswith(("F8", "I8")))


def scaled_weights(tensors: dict[str, Any]) -> list[str]:
    """The quantised matrices that have a scale beside them. One without may be a mask or table."""

    def has_scale(key: str) -> bool:
        layer = key.removesuffix(".weight")
        return any(
            f"{layer}.{role}" in tensors or f"{key}_{role}" in tensors for role in _ANY_SCALE
        )

    names = [
        key if is_8_bit(tensor) else packed.name_of(key, tensors)
        for key, tensor in tensors.items()
        if len(tensor.get_shape()) > 1
    ]
    return [name for name in names if name is not None and has_scale(name)]


class LayerTensors(NamedTuple):
    """A layer's, checked. The values are still in their file."""

    weight: Quantized  # [..., out, in], with the values as bytes
    input_scale: Tensor | None


class StoredWeight(NamedTuple):
    """A weight of the model, as a checkpoint holds it."""

    name: str  # under which the host looks for it
    format: str
    weight: Quantized | list[list[Quantized]]  # of a stack: for each expert, its gate and its `up`
    input_scale: Tensor | None = None

    def read(self, shards: Shards, device: Any) -> Quantized:
        """Copies of this rank's values and scales."""
        layer_format = FORMATS[self.format]
        first = self.weight if isinstance(self.weight, Quantized) else self.weight[0][0]
        return Quantized(
            *(
                self._read(field, tensor.dtype, shards.of_field(layer_format, field), device)
                for field, tensor in first.present().items()
            )
        )

    def _read(self, field: str, dtype: torch.dtype, shards: Shards, device: Any) -> Tensor:
        if isinstance(self.weight, Quantized):
            own = shards.own_part(getattr(self.weight, field))
            return own.to(device, copy=True, memory_format=torch.contiguous_format)
        experts, within = shards.own_indices(0).tolist(), shards.of_one_matrix()
        shape = shards.own_part(torch.empty(shards.shape, device="meta")).shape
        stack = torch.empty(shape, dtype=dtype, device=device)
        for expert, out in zip(experts, stack, strict=True):
            parts = [getattr(part, field) for part in self.weight[expert]]
            out.copy_(within.own_part(torch.cat(parts)))
        return stack


class Widened:
    """Stands in a checkpoint's tensors for a quantised weight that is needed in floating point.

    As they do, it takes no memory until it is read.
    """

    def __init__(self, weight: Quantized, format: str, dtype: torch.dtype) -> None:
        self._weight, self._format = weight, FORMATS[format]
        # A float16 model may keep this layer in float32.
        self._dtype = dtype if dtype is torch.bfloat16 else torch.float32

    def get_shape(self) -> list[int]:
        return list(self._format.weight_shape(self._weight.values.shape))

    def get_dtype(self) -> str:
        return "BF16" if self._dtype is torch.bfloat16 else "F32"

    def __getitem__(self, index: Any) -> Tensor:
        return self._format.dequantized(self._weight, self._dtype)[index].contiguous()


def take_tensors(
    tensors: dict[str, Any],
    name: str,
    scheme: Scheme,
    shape: tuple[int, ...],
    format: str,
    *,
    is_transposed: bool = False,
    only_keeps_input_scale: bool = False,
) -> LayerTensors:
    """Take the weight and scales of the layer stored as `name` out of `tensors`, and check them.

    `shape` is the stored one: `[..., out, in]`, or if `is_transposed`, `[..., in, out]`. An
    input's scale that is only kept may be 0, as for an expert that no token of the calibration met.
    """
    is_parameter = name in tensors  # `down_proj_scale`, and not `down_proj.weight_scale`

    def keys(*suffixes: str) -> list[str]:
        if is_parameter:
            short = [suffix.removeprefix("weight_") for suffix in suffixes]
            return [f"{name}_{suffix}" for suffix in dict.fromkeys((*short, *suffixes))]
        return [f"{name}.{suffix}" for suffix in suffixes]

    layer_format = FORMATS[format]
    values = _take_values(tensors, name if is_parameter else f"{name}.weight", layer_format, shape)
    for key in keys(*ZERO_POINTS):
        if key in tensors and tensors.pop(key)[...].float().any():
            raise ValueError(f"{key} is not zero, and ltbind has no zero points")

    shapes = _scale_shapes(shape, is_transposed=is_transposed)
    if layer_format.is_microscaled:
        scale = _take_block_scale(tensors, keys(*WEIGHT_SCALES), layer_format, shape)
    else:
        scale = _take_scale(tensors, keys(*WEIGHT_SCALES), shapes[scheme.weights])
        if is_transposed:
            values, scale = values.mT, scale.mT
        if layer_format.weight_mode == "tensor":
            scale = scale.reshape(layer_format.scale_shape(values.shape))
        scale = scale.expand(layer_format.scale_shape(values.shape))

    global_scale = input_scale = None
    if layer_format.has_global_scale:
        global_scale = _take_scale(tensors, keys(*_WEIGHT_GLOBAL_SCALES), shapes["tensor"])
    if scheme.inputs == "static":
        roles = _INPUT_GLOBAL_SCALES if layer_format.has_global_scale else INPUT_SCALES
        input_scale = _take_scale(
            tensors, keys(*roles), shapes["tensor"], is_divisor=not only_keeps_input_scale
        )
    return LayerTensors(Quantized(values, scale, global_scale), input_scale)


def _take_values(
    tensors: dict[str, Any], key: str, layer_format: LayerFormat, shape: tuple[int, ...]
) -> Tensor:
    values, wanted = tensors.pop(key)[...], layer_format.values_shape(shape)
    if (values.dtype, values.shape) != (layer_format.dtype, wanted):
        raise ValueError(
            f"{key} is {values.dtype} {list(values.shape)}, "
            f"but the config calls for {layer_format.dtype} {list(wanted)}"
        )
    return values.view(layer_format.storage)


def _scale_shapes(shape: tuple[int, ...], *, is_transposed: bool) -> dict[str, list[list[int]]]:
    """By strategy, the shapes that writers give a weight's scale. The first is the usual one."""
    *stack, height, width = shape
    down, across = count_blocks(height), count_blocks(width)
    by_tensor: list[list[int]] = [[1, 1], [1], []] if stack else [[1], [], [1, 1]]
    if is_transposed:
        by_channel = [[1, width], [width]]
        by_block = [[down, across]]
    else:
        by_channel = [[height, 1], [height]]
        # The longer shape is modelopt's, which is not transposed with the weight.
        by_block = [[down, across], [down, 1, across, 1]]
    shapes = {
        "tensor": [stack + own for own in by_tensor],
        "channel": [stack + own for own in by_channel],
        "block": [stack + own for own in by_block],
    }
    shapes["tensor"].append([])  # modelopt has one for a whole stack
    return shapes


def _take_first(tensors: dict[str, Any], keys: list[str]) -> tuple[str, Tensor]:
    key = next((key for key in keys if key in tensors), None)
    if key is None:
        raise ValueError(f"the checkpoint lacks {' or '.join(keys[:2])}")
    return key, tensors.pop(key)[...]


def _take_scale(
    tensors: dict[str, Any], keys: list[str], shapes: list[list[int]], *, is_divisor: bool = False
) -> Any:
    """As a float32 factor, in the first of the shapes that it may have."""
    key, stored = _take_first(tensors, keys)
    if list(stored.shape) not in shapes or not stored.is_floating_point():
        raise ValueError(
            f"{key} is {stored.dtype} {list(stored.shape)}, "
            f"but the config calls for floating point {shapes[0]}"
        )
    stored = stored.expand(shapes[0]) if stored.ndim == 0 else stored.reshape(shapes[0])
    stored = stored.float()
    scale = stored.reciprocal() if key.endswith("global_scale") else stored
    # A weight's row of zeros may have the scale 0, but an input is divided by its scale.
    is_large_enough = scale > 0 if is_divisor else scale >= 0
    valid = stored.isfinite() & scale.isfinite() & is_large_enough
    if not valid.all():
        raise ValueError(f"{key} holds {stored[~valid][0].item()}, which is no scale")
    return scale


def _take_block_scale(
    tensors: dict[str, Any], keys: list[str], layer_format: LayerFormat, shape: tuple[int, ...]
) -> Tensor:
    """A microscaled weight's, as bytes that are still in their file."""
    key, stored = _take_first(tensors, keys)
    dtype, wanted = SCALE_DTYPES[layer_format.weight_mode], layer_format.scale_shape(shape)
    if stored.dtype not in (dtype, torch.uint8) or stored.shape != wanted:
        raise ValueError(
            f"{key} is {stored.dtype} {list(stored.shape)}, "
            f"but the config calls for {dtype} or its bytes {list(wanted)}"
        )
    scale = stored.view(torch.uint8)
    # The negative numbers of e4m3 follow its NaN.
    first_invalid = E8M0_NAN if layer_format.weight_mode == MX else E4M3_NAN
    largest = scale.max()
    if largest >= first_invalid:
        raise ValueError(f"{key} holds {largest.view(dtype).float().item()}, which is no scale")
    return scale
