"""Checkpoints in MXFP8, MXFP4 and NVFP4, and what their bytes mean. None of it uses ltbind."""

import json
import re

import torch

from tests.torch.checkpoints import edit_config, edit_tensors, stored

FP8 = torch.float8_e4m3fn
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def decoded(values, scale, whole=None):
    """In float64. Values of uint8 are pairs of e2m1. With `whole`, the scales are NVFP4's."""
    values, scale = values.cpu(), scale.cpu().view(torch.uint8)
    if values.dtype is torch.uint8:
        codes = torch.stack([values % 16, values // 16], -1).flatten(-2).long()
        values = torch.cat([MAGNITUDES, -MAGNITUDES])[codes]
    if whole is None:
        spread = (2.0 ** (scale.double() - 127)).repeat_interleave(32, -1)
    else:
        spread = (
            scale.view(FP8).double().repeat_interleave(16, -1) * whole.cpu().double()[..., None]
        )
    return values.double() * spread[..., : values.shape[-1]]


def _pairs(x):
    codes = (x.abs()[..., None] - MAGNITUDES).abs().argmin(-1) + 8 * (x < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def encoded(weight, kind):
    """The values, the block scales, and for "NVFP4" the factor of them all."""
    blocks = weight.double().unflatten(-1, (-1, 16 if kind == "NVFP4" else 32))
    largest, whole = blocks.abs().amax(-1) / (448 if kind == "MXFP8" else 6), None
    if kind == "NVFP4":
        whole = (largest.max() / 448).float()
        scale = (largest / whole).to(FP8)
        divisor = scale.double() * whole
    else:
        exponent = largest.log2().ceil()
        scale, divisor = (exponent + 127).to(torch.uint8), 2**exponent
    divided = (blocks / divisor[..., None]).flatten(-2)
    return divided.to(FP8) if kind == "MXFP8" else _pairs(divided), scale, whole


def write_modelopt(model, folder, algorithm_of):
    """The names and shapes that nvidia-modelopt writes. Returns the weights by their stored names.

    `algorithm_of` is a `quant_algo`, or a function that gives a layer's name one, or None.
    """
    model.save_pretrained(folder)
    changes, layers, weights = {}, {}, {}
    for number, (key, weight) in enumerate(stored(folder).items()):
        name = key.removesuffix(".weight")
        if not name.endswith(("_proj", ".w1", ".w2", ".w3")):
            continue
        algorithm = algorithm_of(name) if callable(algorithm_of) else algorithm_of
        target = re.sub(r"(?<=\.experts)\..*", "", name)  # one for all experts
        layers[target] = {"quant_algo": algorithm}
        if algorithm in ("FP8", "NVFP4"):
            changes[f"{name}.input_scale"] = torch.tensor(1 / (200.0 + number))
        if algorithm == "FP8":
            scale = weight.float().abs().max() / 448
            changes |= {key: (weight / scale.double()).to(FP8), f"{key}_scale": scale}
            weights[key] = changes[key].double() * scale
            continue
        values, scale, whole = encoded(weight, algorithm.removeprefix("W4A16_"))
        changes |= {key: values, f"{key}_scale": scale, f"{key}_scale_2": whole}
        layers[target]["group_size"] = 32 if whole is None else 16
        weights[key] = decoded(values, scale, whole)
    edit_tensors(folder, changes)
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    if not callable(algorithm_of):
        settings = next(iter(layers.values()))
    settings |= {"kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return weights


def write_gpt_oss(model, folder):
    """As OpenAI publishes it: only the experts, as `[experts, out, in / 32, 16]`."""
    model.save_pretrained(folder)
    changes = {}
    for key, weight in stored(folder).items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            values, scale, _ = encoded(weight.mT.contiguous(), "MXFP4")
            blocks = values.unflatten(-1, (-1, 16))
            changes |= {key: None, f"{key}_blocks": blocks, f"{key}_scales": scale}
    edit_tensors(folder, changes)
    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    edit_config(
        folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": left}
    )


def read_with_compressed_tensors(folder):
    """All tensors in bfloat16, by that package's own converter, which needs no model."""
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer

    return CompressedTensorsDequantizer(folder).validate(stored(folder))
