"""The state of one 8-bit layer, from its tensors in a checkpoint."""

from typing import Any

from ltbind.torch._checkpoints.schemes import Scheme
from ltbind.torch._formats import FORMATS

# Despite its name, weight_scale_inv is multiplied like weight_scale.
SCALE_NAMES = {
    "weight_scale": ("weight_scale", "weight_scale_inv"),
    "input_scale": ("input_scale", "activation_scale"),
}


def take_state(
    tensors: dict[str, Any], name: str, scheme: Scheme, shape: tuple[int, ...], format: str
) -> dict[str, Any]:
    """Take the weight and scales of the layer stored as `name` out of `tensors`, and check them."""
    form = FORMATS[format]
    weight = tensors.pop(f"{name}.weight")[...]
    if (weight.dtype, weight.shape) != (form.dtype, shape):
        raise ValueError(
            f"{name}.weight is {weight.dtype} {list(weight.shape)}, "
            f"but the config calls for {form.dtype} {list(shape)}"
        )
    for key in (f"{name}.weight_zero_point", f"{name}.input_zero_point"):
        if key in tensors and tensors.pop(key)[...].float().any():
            raise ValueError(f"{key} is not zero, and ltbind has no zero points")

    rows, columns = FORMATS["fp8-block"].scale_shape(shape)
    shapes: dict[str, list[list[int]]] = {
        "tensor": [[1], [], [1, 1]],
        "channel": [[shape[0], 1], [shape[0]]],
        "block": [[rows, columns], [rows, 1, columns, 1]],
    }
    scale = _take_scale(tensors, name, "weight_scale", shapes[scheme.weights])
    state = {"weight": weight, "weight_scale": scale.expand(form.scale_shape(shape)).contiguous()}
    if scheme.inputs == "static":
        state["input_scale"] = _take_scale(tensors, name, "input_scale", shapes["tensor"])
    return state


def _take_scale(tensors: dict[str, Any], name: str, role: str, shapes: list[list[int]]) -> Any:
    """The scale in float32, in the first of the shapes that it may have."""
    keys = [f"{name}.{suffix}" for suffix in SCALE_NAMES[role]]
    key = next((key for key in keys if key in tensors), None)
    if key is None:
        raise ValueError(f"the checkpoint lacks {' or '.join(keys)}")
    scale = tensors.pop(key)[...]
    if list(scale.shape) not in shapes or not scale.is_floating_point():
        raise ValueError(
            f"{key} is {scale.dtype} {list(scale.shape)}, "
            f"but the config calls for floating point {shapes[0]}"
        )
    scale = scale.float().reshape(shapes[0])
    # A weight's row of zeros may have the scale 0, but an input is divided by its scale.
    valid = scale.isfinite() & (scale > 0 if role == "input_scale" else scale >= 0)
    if not valid.all():
        raise ValueError(f"{key} holds {scale[~valid][0].item()}, which is no scale")
    return scale
