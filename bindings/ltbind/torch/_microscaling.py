"""The small types of MXFP8, MXFP4 and NVFP4, in torch's operations. Each is held as uint8."""

import torch
from torch import Tensor

E2M1_LIMIT, E4M3_LIMIT = 6.0, 448.0
E4M3_NAN, E8M0_NAN = 127, 255  # as bytes

# Halfway between the magnitudes of e2m1, which are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_LEAST_NORMAL_E4M3 = 2.0**-6
_FRACTION_BITS = 23  # of a float32
_HALF = 1 << 22  # as such a fraction. As a whole float32, it is 2^-127


def to_e2m1(x: Tensor) -> Tensor:
    """Rounded to the nearest, and two to a byte along the last axis, the even one low."""
    magnitude = x.abs()
    codes = x.signbit().to(torch.uint8) << 3
    for below, midpoint in enumerate(_MIDPOINTS):
        tie_goes_up = below % 2 == 1  # to the even code
        codes += magnitude >= midpoint if tie_goes_up else magnitude > midpoint
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def from_e2m1(pairs: Tensor, dtype: torch.dtype) -> Tensor:
    codes = torch.stack([pairs & 0xF, pairs >> 4], dim=-1).flatten(-2)
    # With its exponent and fraction in those fields of an e5m2, a code is 2^-14 of its value.
    small = ((codes & 8) << 4) | ((codes & 7) << 1)
    return small.view(torch.float8_e5m2).to(dtype).mul_(2.0**14)


def to_e8m0(x: Tensor) -> Tensor:
    """Magnitudes in float32, rounded up to a power of two. What is not finite becomes a NaN."""
    bits = x.view(torch.int32)
    exponent = bits >> _FRACTION_BITS
    has_fraction = bits != exponent << _FRACTION_BITS
    rounded = (exponent + (has_fraction & (bits > _HALF))).clamp(max=E8M0_NAN - 1)
    return rounded.where(x.isfinite(), E8M0_NAN).to(torch.uint8)


def from_e8m0(scale: Tensor) -> Tensor:
    """In float32."""
    bits = (scale.to(torch.int32) << _FRACTION_BITS).clamp(min=_HALF)
    return bits.view(torch.float32).where(scale != E8M0_NAN, torch.nan)


def to_ue4m3(x: Tensor) -> Tensor:
    """Magnitudes in float32, rounded to a normal number. What is not finite becomes a NaN."""
    within = x.clamp(_LEAST_NORMAL_E4M3, E4M3_LIMIT).where(x.isfinite(), torch.nan)
    return within.to(torch.float8_e4m3fn).view(torch.uint8) & 0x7F


def from_ue4m3(scale: Tensor) -> Tensor:
    """In float32. As in a product, the sign is not read."""
    return (scale & 0x7F).view(torch.float8_e4m3fn).float()
