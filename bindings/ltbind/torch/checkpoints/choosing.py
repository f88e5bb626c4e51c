"""Whether a microscaled checkpoint's layers quantise their inputs, or leave them in 16 bits.

Without cuBLASLt's own product, leaving them is both faster and more exact. Experts never get
that product.
"""

from typing import Any

import torch

import ltbind
from ltbind.torch._formats import FORMATS
from ltbind.torch.checkpoints.schemes import QuantizationSettings

# Each of these formats has the name of the feature that is cuBLASLt's product for it.
_WEIGHT_ONLY = {"mxfp8": "mxfp8-weight", "nvfp4": "nvfp4-weight"}
_BLACKWELL = (10, 0)


def can_be_named(format: str, settings: QuantizationSettings) -> bool:
    """Whether some layers of the checkpoint can run in this format with the weights they have."""
    named = FORMATS[format]
    return named.is_microscaled and any(named.stores_as(FORMATS[x]) for x in settings.formats)


def with_choices(
    settings: QuantizationSettings, named: str | None, places: list[Any] | None
) -> QuantizationSettings:
    """The settings, with the formats that run in the place of some of the checkpoint's.

    `named` is the user's choice. `places` are the model's devices, or None for all GPUs.
    """
    for_linear, for_experts = {}, {}
    for format in settings.formats:
        if named is not None and FORMATS[named].stores_as(FORMATS[format]):
            for_linear[format] = for_experts[format] = named
        elif format in _WEIGHT_ONLY:
            for_experts[format] = _WEIGHT_ONLY[format]
            if not _has_product(format, places):
                for_linear[format] = _WEIGHT_ONLY[format]
    return settings._replace(for_linear=for_linear, for_experts=for_experts)


def _has_product(feature: str, places: list[Any] | None) -> bool:
    """The probe answers for any one GPU, and may take seconds. So older GPUs are found first."""
    if any(torch.cuda.get_device_capability(gpu) < _BLACKWELL for gpu in _gpus(places)):
        return False
    return ltbind.probe()["libraries"]["cublasLt"].get("runnable", {}).get(feature, False)


def _gpus(places: list[Any] | None) -> list[Any]:
    if not torch.cuda.is_available():
        return []
    if places is None:
        return [*range(torch.cuda.device_count())]
    devices = [torch.device(place) for place in places if place != "disk"]
    return [device for device in devices if device.type == "cuda"]
