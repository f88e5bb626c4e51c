"""One global scale of NVFP4 for the layers that a server multiplies as one.

vLLM runs q, k and v, and a gate and its `up`, under a single one of their global scales. Those that
`convert` chooses are powers of two, so their differences can move into the blocks' scales.
"""

from collections import defaultdict
from math import frexp

import torch
from torch import Tensor

from ltbind.torch._warnings import warn
from ltbind.torch.checkpoints.files import some_of

_DIVISOR, _BLOCKS = ".weight_global_scale", ".weight_scale"
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("to_q", "to_k", "to_v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_GROUP_OF = {name: group for group in _FUSED for name in group}


def share_global_scales(state: dict[str, Tensor]) -> None:
    """For the tensors of a checkpoint. No weight changes its value."""
    siblings = defaultdict(list)
    for key in state:
        layer = key.removesuffix(_DIVISOR)
        parent, _, name = layer.rpartition(".")
        if key.endswith(_DIVISOR) and name in _GROUP_OF:
            siblings[parent, _GROUP_OF[name]].append(layer)

    apart = set()
    for layers in siblings.values():
        divisors = [float(state[layer + _DIVISOR]) for layer in layers]
        shifts = [min(divisors) / divisor for divisor in divisors]
        if any(frexp(shift)[0] != 0.5 for shift in shifts):
            continue  # another writer chose these
        shifted = [
            _shifted(state[layer + _BLOCKS], shift)
            for layer, shift in zip(layers, shifts, strict=True)
        ]
        if any(blocks is None for blocks in shifted):
            apart.update(layers)
            continue
        for layer, blocks in zip(layers, shifted, strict=True):
            assert blocks is not None
            state[layer + _BLOCKS] = blocks
            state[layer + _DIVISOR] = torch.full_like(state[layer + _DIVISOR], min(divisors))
    if apart:
        warn(
            f"the weights of {some_of(apart)} differ too much in size to share a global scale, so "
            "a server that fuses them, such as vLLM, would misread this checkpoint"
        )


def _shifted(blocks: Tensor, shift: float) -> Tensor | None:
    """None if e4m3 does not hold them all."""
    if shift == 1:
        return blocks
    wanted = blocks.float() * shift
    rounded = wanted.to(blocks.dtype)
    is_exact = torch.allclose(rounded.float(), wanted, rtol=0, atol=0, equal_nan=True)
    return rounded if is_exact else None
