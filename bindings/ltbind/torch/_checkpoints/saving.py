"""Write a converted model in compressed-tensors' format."""

import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from ltbind.torch._checkpoints import experts, files
from ltbind.torch._checkpoints.models import empty_model, some_of
from ltbind.torch._checkpoints.schemes import FORMAT_OF, Scheme
from ltbind.torch._experts import Experts
from ltbind.torch._formats import BLOCK
from ltbind.torch._saving_guard import DescribedState
from ltbind.torch._state import Converted

SCHEME_OF = {format: Scheme(*key) for key, format in FORMAT_OF.items() if "static" not in key}
SIZES: dict[str, Any] = {"block": {"block_structure": [BLOCK] * 2}, "group": {"group_size": BLOCK}}
OLD_FILES = (files.WEIGHTS, files.INDEX, files.MODELOPT_CONFIG, "model-*-of-*.safetensors")


def save(model: Any, folder: Path) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"save_pretrained takes a transformers model, not {type(model).__name__}")
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Converted)}
    _check(model, layers)
    state = DescribedState(model.state_dict())
    for name, layer in layers.items():
        if isinstance(layer, Experts):
            experts.unstack(model, name, state)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        # transformers matches a config's targets with the model's own names, so tensors keep those.
        model.save_pretrained(
            staging, state_dict=state, max_shard_size="5GB", save_original_format=False
        )
        path = Path(staging, "config.json")
        config = json.loads(path.read_bytes())
        config["quantization_config"] = _quantization_config(model, layers)
        path.write_text(json.dumps(config, indent=2) + "\n")
        old = {file for pattern in OLD_FILES for file in folder.glob(pattern)}
        new = {file.replace(folder / file.name) for file in list(Path(staging).iterdir())}
    for file in old - new:
        file.unlink()


def _check(model: Any, layers: dict[str, Converted]) -> None:
    """Refuse a model that its config would not build again."""
    if not layers:
        raise ValueError("the model has no 8-bit layer: pass it to ltbind.torch.convert first")
    plain = empty_model(type(model), model.config)
    scales = {f"{name}.{scale}" for name, layer in layers.items() for scale in layer._buffers}
    if extra := model.state_dict().keys() - plain.state_dict().keys() - scales:
        raise ValueError(
            f"{type(model).__name__} has no place for {some_of(extra)}; merge any adapters first"
        )
    stacked = {layer.format for layer in layers.values() if isinstance(layer, Experts)}
    if unread := stacked - {"fp8", "fp8-tensor", "fp8-weight"}:
        _warn(f"it reads no experts in format {some_of(unread)}")
    layers = {name: layer for name, layer in layers.items() if not isinstance(layer, Experts)}
    for name, layer in layers.items():
        if layer.trains:
            raise ValueError(f"{name} has train=True: restore the model and convert it without")
        if not isinstance(original := plain.get_submodule(name), torch.nn.Linear):
            raise ValueError(
                f"{name} was a {type(original).__name__}, which compressed-tensors does not "
                "quantise: save the model's state_dict instead"
            )
    blocked = {name: layer for name, layer in layers.items() if layer.format == "fp8-block"}
    if ragged := [name for name, layer in blocked.items() if layer.in_features % BLOCK]:
        _warn(f"the inputs of {some_of(ragged)} are not a multiple of {BLOCK}")


def _warn(reason: str) -> None:
    warnings.warn(f"ltbind can run this checkpoint, transformers cannot: {reason}", stacklevel=5)


def _quantization_config(model: Any, layers: dict[str, Converted]) -> dict[str, Any]:
    targets: dict[Scheme, list[str]] = {}
    for name, layer in layers.items():
        scheme = SCHEME_OF[layer.format]
        if isinstance(layer, Experts):
            name = f"re:{re.escape(name)}[.]"
        elif scheme.inputs and layer.input_scale is not None:
            scheme = scheme._replace(inputs="static")
        targets.setdefault(scheme, []).append(name)
    groups = [_group(scheme, names) for scheme, names in targets.items()]
    formats = {group["format"] for group in groups}
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [name for name in linear if name not in layers],
    }


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    def arguments(strategy: str, dynamic: bool) -> dict[str, Any]:
        common = {"num_bits": 8, "type": scheme.type, "symmetric": True}
        return {**common, "strategy": strategy, "dynamic": dynamic, **SIZES.get(strategy, {})}

    group = {"targets": targets, "weights": arguments(scheme.weights, dynamic=False)}
    if scheme.inputs is None:
        return {**group, "format": "naive-quantized"}
    static = scheme.inputs == "static"
    inputs = arguments("tensor" if static else scheme.inputs, dynamic=not static)
    return {**group, "input_activations": inputs, "format": f"{scheme.type}-quantized"}
