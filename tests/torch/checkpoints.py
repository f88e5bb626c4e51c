"""Tiny random transformers models, and 8-bit checkpoints of them. Importing this needs torch."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SIZES, "intermediate_size": 256, "num_key_value_heads": 2}
ARCHITECTURES = {
    "LlamaForCausalLM": DECODER,
    "Qwen2ForCausalLM": {**DECODER, "tie_word_embeddings": True},
    "MixtralForCausalLM": {**DECODER, "num_local_experts": 2},
    "BertForSequenceClassification": {**SIZES, "intermediate_size": 200, "num_labels": 64},
    "GPTNeoXForCausalLM": {**SIZES, "intermediate_size": 256},
    "GPT2LMHeadModel": {**SIZES, "bos_token_id": 0, "eos_token_id": 0},
    "T5ForConditionalGeneration": {**SIZES, "d_ff": 256},
    "NomicBertModel": {**SIZES, "intermediate_size": 256},
}


def tiny(name="LlamaForCausalLM", dtype=torch.bfloat16):
    torch.manual_seed(0)
    architecture = getattr(transformers, name)
    model = architecture._from_config(architecture.config_class(**ARCHITECTURES[name]), dtype=dtype)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.normal_(std=0.1)
            elif parameter.ndim == 2:  # so that no two scales are alike
                parameter *= torch.linspace(0.2, 1, len(parameter))[:, None]
    return model.eval()


def logits(model):
    ids = torch.arange(3, 15, device=model.device)[None]
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(ids, **extra)[0].float().cpu()


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_config(folder, **entries):
    edit_json(folder / "config.json", lambda config: config.update(entries))


def stored(folder):
    """All tensors of the checkpoint in the folder, by name."""
    shards = [load_file(file) for file in folder.glob("*.safetensors")]
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def edit_tensors(folder, changes):
    """Replace tensors, and delete those given as None."""
    changed = stored(folder) | changes
    tensors = {key: tensor.clone() for key, tensor in changed.items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def scheme(kind, weights, inputs=None, *, dynamic=True):
    """The `config_groups` of compressed-tensors that give every linear layer this scheme."""
    group = {"targets": ["Linear"], "weights": {"type": kind, "strategy": weights}}
    if weights == "block":
        group["weights"]["block_structure"] = [128, 128]
    if inputs:
        group["input_activations"] = {"type": kind, "strategy": inputs, "dynamic": dynamic}
    return {"group_0": group}


def write_compressed_tensors(model, folder, preset):
    """Quantise `model` in place with compressed-tensors, which also writes the files."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import (
        calculate_qparams,
        generate_gparam,
        is_module_quantized,
    )

    groups = {preset: ["Linear"]} if isinstance(preset, str) else preset
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    inputs = {}
    for layer in model.modules():
        layer.register_forward_pre_hook(lambda layer, given: inputs.update({layer: given}))
    logits(model)
    quantization.apply_quantization_config(model, config)
    for layer in filter(is_module_quantized, model.modules()):
        arguments = layer.quantization_scheme.weights
        largest = layer.weight.detach().abs()
        if arguments.strategy == "block":
            largest = torch.nn.functional.max_pool2d(largest[None], 128, ceil_mode=True)[0]
        elif arguments.strategy == "channel":
            largest = largest.amax(1, keepdim=True)
        elif arguments.group_size:
            largest = largest.unflatten(1, (-1, arguments.group_size)).amax(2)
        else:
            largest = largest.max()
        divisor = getattr(layer, "weight_global_scale", None)
        if divisor is not None:
            divisor.data.copy_(generate_gparam(-largest.max(), largest.max()))
        layer.weight_scale.data.copy_(calculate_qparams(-largest, largest, arguments, divisor)[0])
        if hasattr(layer, "input_global_scale"):
            largest = inputs[layer][0].abs().max()
            layer.input_global_scale.data.copy_(generate_gparam(-largest, largest))
        if hasattr(layer, "input_scale"):
            largest = inputs[layer][0].abs().max()
            arguments = layer.quantization_scheme.input_activations
            layer.input_scale.data.copy_(calculate_qparams(-largest, largest, arguments)[0])
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="100KB")
    compressor.update_config(folder)


def write_fp8(model, folder, layers="_proj.weight", **settings):
    """Quantise the weights whose stored names end in `layers` with transformers' own code."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(**settings)
    model.save_pretrained(folder)
    weights = {key: [value] for key, value in stored(folder).items() if key.endswith(layers)}
    edit_tensors(folder, Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(weights))
    edit_config(folder, quantization_config=config.to_dict())


def write_modelopt(model, folder, algorithm):
    """The names and shapes that nvidia-modelopt 0.49 writes, with only the separate config."""
    model.save_pretrained(folder)
    changes = {}
    for key, weight in stored(folder).items():
        if key.endswith("_proj.weight"):
            tiles = weight.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            axes = {"FP8": (0, 1, 2, 3), "FP8_PB_WO": (1, 3)}.get(algorithm, (2, 3))
            scale = tiles.abs().amax(axes, keepdim=True) / 448
            changes[key] = (tiles / scale).reshape(weight.shape).to(torch.float8_e4m3fn)
            shape = {"FP8": (), "FP8_PB_WO": scale.shape}.get(algorithm, (-1,))
            changes[f"{key}_scale"] = scale.reshape(shape)
            if algorithm == "FP8":
                changes[key.replace(".weight", ".input_scale")] = torch.tensor(1 / 32)
    edit_tensors(folder, changes)
    settings = {"quantization": {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
