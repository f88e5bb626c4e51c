"""ltbind as a quantiser of transformers. Importing this registers it.

Each layer changes its class while the model is empty, but keeps its floating-point parameters. So
transformers places, shards and renames them as those of a plain model. When it has read one, it
hands it over, and gets back the values and their scales.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ltbind.torch import _convert, _formats, _selection
from ltbind.torch.checkpoints import files
from ltbind.torch.checkpoints.stored import StoredWeight, is_8_bit, scaled_weights
from ltbind.torch.hosts import describing, offloading, publishing
from ltbind.torch.hosts.kinds import QUANT_METHOD
from ltbind.torch.layers.converted import Converted
from ltbind.torch.layers.experts import Experts
from ltbind.torch.layers.shards import local

_HEADROOM = 0.9  # of a GPU's memory. In the rest, a weight waits in 16 and 32 bits


@register_quantization_config(QUANT_METHOD)
class QuantizationConfig(dict[str, Any], QuantizationConfigMixin):  # type: ignore[misc]
    """For `from_pretrained(name, quantization_config=...)`, which then quantises while it loads.

    `format` and `skip` are those of `convert`, and so are the model's bits. It is a dict, since a
    pipeline gives its tokenizer the model's options too, and saves them as JSON.
    """

    __module__ = "ltbind.torch"

    quant_method = QUANT_METHOD

    def __init__(
        self, format: str = "fp8", skip: _selection.Skip = (), *, quant_method: str = QUANT_METHOD
    ) -> None:
        if quant_method != QUANT_METHOD:
            raise ValueError(f"quant_method is {quant_method!r}, and not {QUANT_METHOD!r}")
        super().__init__(quant_method=QUANT_METHOD)
        self.format, self.skip = format, skip

    @property
    def format(self) -> str:
        return str(self["format"])

    @format.setter
    def format(self, format: str) -> None:
        self["format"] = _formats.parse(format).name

    @property
    def skip(self) -> _selection.Skip:
        skip: _selection.Skip = self["skip"]
        return skip

    @skip.setter
    def skip(self, skip: _selection.Skip) -> None:
        self["skip"] = skip if callable(skip) else _selection.patterns_of(skip)

    def to_dict(self) -> dict[str, Any]:
        return {**self, "skip": repr(self.skip) if callable(self.skip) else list(self.skip)}

    def __repr__(self) -> str:
        return f"QuantizationConfig({self.format!r}, skip={self.skip!r})"


class Published(QuantizationConfigMixin):  # type: ignore[misc]
    """Brings the quantiser the weights of a quantised checkpoint, by their names in the model."""

    quant_method = QUANT_METHOD

    def __init__(self, weights: dict[str, StoredWeight]) -> None:
        self.weights = weights

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": QUANT_METHOD}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Published":
        return self  # transformers copies the model's config, which holds this


class Placeholder:
    """Stands among a checkpoint's tensors for a weight that the quantiser reads itself.

    transformers would widen the quantised values. From this it reads an empty tensor, and moves
    that to the weight's device.
    """

    def __init__(self, shape: Iterable[int]) -> None:
        self._shape = list(shape)

    def get_shape(self) -> list[int]:
        return self._shape

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        return torch.empty([0] * len(self._shape))


@register_quantizer(QUANT_METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    """A model's `hf_quantizer`."""

    __module__ = "ltbind.torch"

    is_trainable = True  # with adapters
    is_compileable = True

    def __init__(self, quantization_config: QuantizationConfig | Published, **options: Any) -> None:
        # Only then does transformers hand each weight over.
        options["pre_quantized"] = False
        super().__init__(quantization_config, **options)
        self._published: dict[str, StoredWeight] = {}
        if isinstance(quantization_config, Published):
            self._published = quantization_config.weights
            format = next(iter(self._published.values())).format
            self.quantization_config = QuantizationConfig(format)
        self._awaited: dict[str, Converted] = {}  # by the name of a weight that is still to come
        self._wanted: dict[str, nn.Module] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._conversions: list[Any] | None = None

    # Loading

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        """Give each layer of the empty model its class, and await its weights."""
        _check_no_fsdp(model)
        if self._published:
            formats = {
                key.rpartition(".")[0]: stored.format for key, stored in self._published.items()
            }
        else:
            _check_not_quantized(checkpoint_files or [])
            formats = dict.fromkeys(self._choose(model), self.quantization_config.format)
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        for name, format in formats.items():
            layer = _convert.begin_layer(model.get_submodule(name), _formats.parse(format))
            self._awaited |= {f"{name}.{own}": layer for own in layer._weight_names()}

    def _choose(self, model: Any) -> list[str]:
        """The names of the layers to convert."""
        tied = publishing.tied_weights(model)
        wanted = _selection.wanted(model, self.quantization_config.skip)
        self._wanted = {name: wanted[name] for name in wanted if f"{name}.weight" not in tied}
        named_once = dict(model.named_modules())
        return [
            name
            for name, module in self._wanted.items()
            if name in named_once and _selection.converted_class(module)
        ]

    def adjust_max_memory(self, max_memory: dict[Any, int]) -> dict[Any, int]:
        if self._published:
            return max_memory
        return {
            device: int(size * _HEADROOM) if isinstance(device, int) else size
            for device, size in max_memory.items()
        }

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name not in self._awaited:
            return float(param.element_size())
        layer = self._awaited[param_name]
        shape = layer._shards(param_name.rpartition(".")[2]).shape
        return _formats.FORMATS[layer.format].stored_bytes(shape) / prod(shape)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """transformers asks this once the model is sharded, and before it reads a weight."""
        if param_name not in self._awaited:
            return False
        layer = self._awaited[param_name]
        _path, _dot, name = param_name.rpartition(".")
        layer._shards(name).check(param_name, _formats.FORMATS[layer.format])
        return True

    def get_quantize_ops(self) -> ConversionOps:
        return _HandOver(self)

    def _receive(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """Store this rank's part of a weight. Returns what transformers should place."""
        layer = self._awaited.pop(key)
        path, _, name = key.rpartition(".")
        shards = layer._shards(name)
        placed = {}
        if self._published:
            stored = self._published.pop(key)
            own = stored.read(shards, tensor.device)
            if stored.input_scale is not None:
                buffer = _formats.input_scale_name(name)
                layer._buffers[buffer] = stored.input_scale.to(tensor.device, copy=True)
                placed[f"{path}.{buffer}"] = layer._buffers[buffer]
        elif tensor.shape == local(layer._parameters[name]).shape:
            own = layer._rounded(shards, tensor)
        else:
            return {key: tensor}  # it is reported with the other tensors that do not fit
        if shards.mesh is None:  # transformers puts the values there, or on the disk
            placed |= own.named(key)
            own = own._replace(values=own.values.to("meta"))
        layer._store(name, own)
        layer._parameters[f"{name}_values"]._is_hf_initialized = True
        return placed

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """Check what was loaded, finish the model as `convert` does, and forget the loading."""
        for name, parameter in model.named_parameters():
            if parameter.shape != self._shapes.get(name, parameter.shape):  # 5.17 does not look
                raise ValueError(
                    f"{name} is {list(parameter.shape)}, but the config calls for "
                    f"{list(self._shapes[name])}"
                )
        offloaded = offloading.offloaded_modules(model)
        for name, layer in _convert.converted_layers(model).items():
            _finish(name, layer, is_offloaded=layer in offloaded)
        _convert.guard(model)
        _convert.warn_of_the_rest(model, self._wanted)
        self._published, self._awaited, self._wanted, self._shapes = {}, {}, {}, {}
        if callable(self.quantization_config.skip):  # which pickle may not take
            self.quantization_config = QuantizationConfig(self.quantization_config.format)
        offloading.share_files(model, model.all_tied_weights_keys)
        describing.describe(model)
        return model

    # Saving and restoring

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """transformers asks this before it writes anything, also the config."""
        if getattr(model, "_hf_peft_config_loaded", False):  # it saves only the adapter
            return None, {}
        if not _convert.converted_layers(model):  # its parts were restored one by one
            self.remove_quantization_config(model)
            return None, {}
        if self._conversions is None:
            self._conversions = publishing.conversions_of(model)
        state, model._weight_conversions = publishing.tensors_of(model, self._conversions)
        describing.describe(model)
        return state, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | str) -> Any:
        for layer in _convert.converted_layers(model).values():
            layer.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        return _convert.restore(model)

    def remove_quantization_config(self, model: Any) -> None:
        conversions = self._conversions or vars(model).get("_weight_conversions")
        super().remove_quantization_config(model)
        model._weight_conversions = conversions
        for config in describing.configs_in(model.config):
            vars(config).pop("quantization_config", None)
        for module in model.modules():
            if "config" in vars(module):
                vars(module.config).pop("_is_quantized", None)


class _HandOver(ConversionOps):  # type: ignore[misc]
    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer = quantizer

    def convert(
        self, input_dict: dict[str, Any], missing_keys: set[str], **_: Any
    ) -> dict[str, Tensor]:
        """`input_dict` has several weights if transformers has split a tensor."""
        placed: dict[str, Tensor] = {}
        for key, given in input_dict.items():
            tensor = given[0] if isinstance(given, list) else given
            if key in self._quantizer._awaited:
                placed |= self._quantizer._receive(key, tensor)
                missing_keys.discard(key)
            else:
                placed[key] = tensor
        return placed


def _check_no_fsdp(model: Any) -> None:
    distributed = getattr(model.config, "distributed_config", None)
    # Releases of transformers differ in what they call it.
    ranks = getattr(distributed, "dp_size", None) or getattr(distributed, "fsdp_size", 1)
    if ranks > 1:
        raise ValueError(
            "transformers' FSDP would shard the weights before they are quantised. Load the "
            "model without it, and pass it to torch.distributed.fsdp.fully_shard."
        )


def _finish(name: str, layer: Converted, *, is_offloaded: bool) -> None:
    """For a layer whose weights were not handed over."""
    floating = [own for own in layer._weight_names() if own not in layer._quantized]
    if not floating:
        return
    if isinstance(layer, Experts):  # transformers did not know it for one that it initialises
        raise ValueError(f"the checkpoint lacks {name}.{floating[0]}, or has it in another shape")
    was_loaded = getattr(layer.weight, "_is_hf_initialized", False)
    if was_loaded and not is_offloaded:  # split from one tensor with a layer that is skipped
        layer._quantize()
    else:  # a new layer, which is still to be trained
        _convert.restore_layer(layer)


def _check_not_quantized(paths: list[str]) -> None:
    """transformers takes a checkpoint for a plain one if it does not know how it is quantised."""
    for path in paths:
        is_quantized = (
            _shard_is_quantized if path.endswith(".safetensors") else _pickle_is_quantized
        )
        if is_quantized(path):
            raise ValueError(
                f"{path} is quantised already. Load it with ltbind.torch.from_pretrained, and "
                "without a quantization_config."
            )


def _shard_is_quantized(path: str) -> bool:
    """A weight's scale may be in another shard. Other int8 tensors may be masks or tables."""
    with ExitStack() as stack:
        tensors = files.open_shard(path, stack)
        if scaled_weights(tensors):
            return True
        return any(
            tensor.get_dtype().startswith("F8") or (is_8_bit(tensor) and key.endswith(".weight"))
            for key, tensor in tensors.items()
            if len(tensor.get_shape()) > 1
        )


def _pickle_is_quantized(path: str) -> bool:
    state = torch.load(path, map_location="meta", weights_only=True)
    return any(
        tensor.dtype is torch.float8_e4m3fn or (tensor.dtype is torch.int8 and "weight" in key)
        for key, tensor in state.items()
    )
