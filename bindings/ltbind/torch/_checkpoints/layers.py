"""The state of one 8-bit layer, from its tensors in a checkpoint."""

from typing import Any

from ltbind.torch._checkpoints.schemes import Scheme
from ltbind.torch._formats import FORMATS

# Despite its name, weight_scale_inv is multiplied like weight_scale.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
INPUT_SCALES = ("input_scale", "activation_scale")


def take_state(
    tensors: dict[str, Any],
    name: str,
    scheme: Scheme,
    shape: tuple[int, ...],
    format: str,
    turned: bool = False,
) -> dict[str, Any]:
    """Take the weight and scales of the layer stored as `name` out of `tensors`, and check them.

    `shape` is the stored one: `[..., out, in]`, or if `turned`, `[..., in, out]`.
    """
    is_parameter = name in tensors  # `down_proj_scale`, and not `down_proj.weight_scale`

    def keys(*suffixes: str) -> list[str]:
        if is_parameter:
            short = [suffix.removeprefix("weight_") for suffix in suffixes]
            return [f"{name}_{suffix}" for suffix in dict.fromkeys((*short, *suffixes))]
        return [f"{name}.{suffix}" for suffix in suffixes]

    form = FORMATS[format]
    key = name if is_parameter else f"{name}.weight"
    weight = tensors.pop(key)[...]
    if (weight.dtype, weight.shape) != (form.dtype, shape):
        raise ValueError(
            f"{key} is {weight.dtype} {list(weight.shape)}, "
            f"but the config calls for {form.dtype} {list(shape)}"
        )
    for key in keys("weight_zero_point", "input_zero_point"):
        if key in tensors and tensors.pop(key)[...].float().any():
            raise ValueError(f"{key} is not zero, and ltbind has no zero points")

    shapes = _scale_shapes(shape, turned)
    scale = _take_scale(tensors, keys(*WEIGHT_SCALES), shapes[scheme.weights])
    if turned:
        weight, scale = weight.mT, scale.mT
    scale = scale.expand(form.scale_shape(weight.shape)).contiguous()
    state = {"weight": weight, "weight_scale": scale}
    if scheme.inputs == "static":
        names = keys(*INPUT_SCALES)
        state["input_scale"] = _take_scale(tensors, names, shapes["tensor"], divides=True)
    return state


def _scale_shapes(shape: tuple[int, ...], turned: bool) -> dict[str, list[list[int]]]:
    """By strategy, the shapes that writers give a weight's scale."""
    *stack, height, width = shape
    down, across = FORMATS["fp8-block"].scale_shape((height, width))
    shapes: dict[str, list[list[int]]] = {
        "tensor": [[1, 1], [1], []] if stack else [[1], [], [1, 1]],
        "channel": [[1, width], [width]] if turned else [[height, 1], [height]],
        # The longer form is modelopt's, which does not turn with the weight.
        "block": [[down, across]] if turned else [[down, across], [down, 1, across, 1]],
    }
    shapes = {strategy: [stack + own for own in shapes[strategy]] for strategy in shapes}
    shapes["tensor"].append([])  # modelopt has one for a whole stack
    return shapes


def _take_scale(
    tensors: dict[str, Any], keys: list[str], shapes: list[list[int]], divides: bool = False
) -> Any:
    """The scale in float32, in the first of the shapes that it may have."""
    key = next((key for key in keys if key in tensors), None)
    if key is None:
        raise ValueError(f"the checkpoint lacks {' or '.join(keys)}")
    scale = tensors.pop(key)[...]
    if list(scale.shape) not in shapes or not scale.is_floating_point():
        raise ValueError(
            f"{key} is {scale.dtype} {list(scale.shape)}, "
            f"but the config calls for floating point {shapes[0]}"
        )
    scale = (scale.reshape(shapes[0]) if scale.ndim else scale.expand(shapes[0])).float()
    # A weight's row of zeros may have the scale 0, but an input is divided by its scale.
    valid = scale.isfinite() & (scale > 0 if divides else scale >= 0)
    if not valid.all():
        raise ValueError(f"{key} holds {scale[~valid][0].item()}, which is no scale")
    return scale
