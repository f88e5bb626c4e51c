"""4-bit weights among a checkpoint's tensors. Each gets the name and shape of the weight it is."""

from typing import Any

from torch import Tensor

BLOCK_BYTES = 16  # the last axis of gpt-oss's `_blocks`


class Packed:
    """Stands in a checkpoint's tensors for pairs of e2m1, and has the shape of the values.

    Reading it gives the bytes `[..., out, in / 2]`.
    """

    def __init__(self, tensor: Any, *, is_in_blocks: bool = False) -> None:
        self._tensor = tensor
        self.is_in_blocks = is_in_blocks  # as gpt-oss has them: [experts, out, in / 32, 16]

    def get_shape(self) -> list[int]:
        *others, width = self._tensor.get_shape()
        if self.is_in_blocks:
            width *= others.pop()
        return [*others, 2 * width]

    def get_dtype(self) -> str:
        return "U8"

    def __getitem__(self, index: Any) -> Tensor:
        pairs = self._tensor[...]
        return (pairs.flatten(-2) if self.is_in_blocks else pairs)[index]


def name_of(key: str, tensors: dict[str, Any]) -> str | None:
    """The name of the weight whose pairs this tensor holds. None if it is no such tensor."""
    tensor = tensors[key]
    shape = tensor.get_shape()
    if tensor.get_dtype() != "U8" or len(shape) < 2:
        return None
    if key.endswith("_blocks") and len(shape) == 4 and shape[-1] == BLOCK_BYTES:
        return key.removesuffix("_blocks")
    if key.endswith(".weight_packed"):  # compressed-tensors'
        return key.removesuffix("_packed")
    if key.endswith(".weight") or f"{key}_weight_scale" in tensors:  # modelopt's
        return key
    return None


def mark(tensors: dict[str, Any]) -> None:
    """Replace each such tensor, for a checkpoint whose config has weights of 4 bits."""
    for key, name in {key: name_of(key, tensors) for key in tensors}.items():
        if name is None:
            continue
        is_in_blocks = key == f"{name}_blocks"
        _put(tensors, name, Packed(tensors.pop(key), is_in_blocks=is_in_blocks), former=key)
        if is_in_blocks:
            if f"{name}_scales" not in tensors:
                raise ValueError(f"the checkpoint lacks {name}_scales")
            _put(tensors, f"{name}_scale", tensors.pop(f"{name}_scales"), former=f"{name}_scales")


def _put(tensors: dict[str, Any], key: str, tensor: Any, former: str) -> None:
    if key in tensors:
        raise ValueError(f"the checkpoint has {key} under two names: {key}, {former}")
    tensors[key] = tensor
