"""What each `quant_method` says of a layer, and the format that runs it."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any, NamedTuple

from ltbind.torch._formats import BLOCK, FORMATS


class Scheme(NamedTuple):
    """How a checkpoint quantises a layer, in compressed-tensors' words."""

    type: str  # "float" or "int" of 8 bits, or one of MICROSCALED
    weights: str  # what shares a scale of the weight
    inputs: str | None  # and of the input. "static" is one calibrated scale, and None is 16 bits

    @property
    def format(self) -> Any:
        """None if no format runs it. A weight's only scale can be repeated for each output."""
        repeated = self._replace(weights="channel") if self.weights == "tensor" else self
        return FORMAT_OF.get(self) or FORMAT_OF.get(repeated)


FORMAT_OF = {
    Scheme("float", "channel", "token"): "fp8",
    Scheme("float", "channel", "static"): "fp8",
    Scheme("float", "channel", None): "fp8-weight",
    Scheme("float", "tensor", "tensor"): "fp8-tensor",
    Scheme("float", "tensor", "static"): "fp8-tensor",
    Scheme("float", "block", "group"): "fp8-block",
    Scheme("float", "block", "static"): "fp8-block",
    Scheme("float", "block", None): "fp8-block-weight",
    Scheme("int", "channel", "token"): "int8",
    Scheme("int", "channel", "static"): "int8",
    Scheme("int", "channel", None): "int8-weight",
    Scheme("mxfp8", "group", "group"): "mxfp8",
    Scheme("mxfp8", "group", None): "mxfp8-weight",
    Scheme("mxfp4", "group", "group"): "mxfp4-weight",  # cuBLASLt has no product of two
    Scheme("mxfp4", "group", None): "mxfp4-weight",
    Scheme("nvfp4", "tensor_group", "tensor_group"): "nvfp4",
    Scheme("nvfp4", "tensor_group", "static"): "nvfp4",  # only the global scale is calibrated
    Scheme("nvfp4", "tensor_group", None): "nvfp4-weight",
}


class Microscaled(NamedTuple):
    """What compressed-tensors says of such a type, and how it stores the weights."""

    num_bits: int
    group_size: int
    scale_dtype: str
    storage: str


MICROSCALED = {
    "mxfp8": Microscaled(8, 32, "torch.uint8", "mxfp8-quantized"),
    "mxfp4": Microscaled(4, 32, "torch.uint8", "mxfp4-pack-quantized"),
    "nvfp4": Microscaled(4, 16, "torch.float8_e4m3fn", "nvfp4-pack-quantized"),
}


class QuantizationSettings(NamedTuple):
    """Schemes by target. A target is a layer's name, "re:" and a pattern, or "Linear"."""

    method: str
    targets: dict[str, Scheme]
    ignore: list[str]
    # What the other methods' writers left alone. Their spellings vary, so a weight's dtype decides.
    left: tuple[str, ...] = ()
    # For some formats, the one that runs instead.
    for_linear: Mapping[str, str] = MappingProxyType({})
    for_experts: Mapping[str, str] = MappingProxyType({})

    @property
    def formats(self) -> set[str]:
        return {scheme.format for scheme in set(self.targets.values())}

    @property
    def has_4_bits(self) -> bool:
        return any(FORMATS[format].per_byte == 2 for format in self.formats)

    def covers(self, *names: str) -> bool:
        """Whether the layer with these names should be quantised."""
        is_left = any(
            fnmatchcase(f".{name}.", f"*.{part}.*") for name in names for part in self.left
        )
        return not is_left and self.scheme_of(*names) is not None

    def scheme_of(self, *names: str) -> Scheme | None:
        """The scheme of the layer with these names. The most specific target wins."""

        def matches(target: str) -> bool:
            if target.startswith("re:"):
                return any(re.match(target.removeprefix("re:"), name) for name in names)
            return target in (*names, "Linear")

        # A config may list each of a mixture's thousands of layers, so a name is looked up.
        found = [name for name in names if name in self.targets and name != "Linear"]
        found = found or [target for target in self.targets if matches(target)]
        if not found or any(map(matches, self.ignore)):
            return None
        return self.targets[min(found, key=_breadth)]


def _breadth(target: str) -> tuple[int, str]:
    """A name comes before a pattern, and that before "Linear". Their spelling breaks a tie."""
    if target == "Linear":
        return 2, target
    if target.startswith("re:"):
        return 1, target
    return 0, target


MODELOPT = {
    "FP8": Scheme("float", "tensor", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("float", "channel", "token"),
    "FP8_PB_WO": Scheme("float", "block", None),
    "MXFP8": Scheme("mxfp8", "group", "group"),
    "MXFP4": Scheme("mxfp4", "group", "group"),
    "W4A16_MXFP4": Scheme("mxfp4", "group", None),
    "NVFP4": Scheme("nvfp4", "tensor_group", "static"),
    "W4A16_NVFP4": Scheme("nvfp4", "tensor_group", None),
}
MODELOPT_MIXED = "MIXED_PRECISION"  # its `quantized_layers` each have one of those
# Publishers also write the names that servers have for it.
MODELOPT_METHODS = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed", "modelopt_mxfp8")


PRESETS = {  # compressed-tensors', which may stand for a group
    "FP8": Scheme("float", "tensor", "static"),
    "FP8_DYNAMIC": Scheme("float", "channel", "token"),
    "FP8_BLOCK": Scheme("float", "block", "group"),
    "W8A8": Scheme("int", "channel", "token"),
    "INT8": Scheme("int", "channel", "token"),
    "MXFP8": Scheme("mxfp8", "group", "group"),
    "MXFP8A16": Scheme("mxfp8", "group", None),
    "MXFP4": Scheme("mxfp4", "group", "group"),
    "MXFP4A16": Scheme("mxfp4", "group", None),
    "NVFP4": Scheme("nvfp4", "tensor_group", "static"),
    "NVFP4A16": Scheme("nvfp4", "tensor_group", None),
}


def read_settings(config: Any) -> QuantizationSettings:
    """Read a `quantization_config`."""
    readers = {
        "fp8": _fp8,
        "fbgemm_fp8": _fbgemm,
        "compressed-tensors": _compressed_tensors,
        **dict.fromkeys(MODELOPT_METHODS, _modelopt),
        "mxfp4": _mxfp4,
    }
    try:
        config = config | (config.get("quantization_config") or {})  # an older compressed-tensors
        method = _choice(config, "quant_method", *readers, default=_implied_method(config))
        return readers[method](config)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"the quantization_config is malformed: {error!r}") from error


def _implied_method(config: dict[str, Any]) -> str | None:
    if "quant_algo" in config:
        return "modelopt"
    if "config_groups" in config:
        return "compressed-tensors"
    return None


def _choice(
    config: dict[str, Any], key: str, *known: Any, default: Any = None, of: str = ""
) -> Any:
    """The known value that the config has, in any case of letters."""
    value = config.get(key, default)
    for choice in known:
        if choice == value or (isinstance(choice, str) and choice.lower() == str(value).lower()):
            return choice
    takes = " or ".join(map(repr, known))
    raise ValueError(f"the checkpoint has {of}{key}={value!r}, and ltbind runs only {takes}")


def _fp8(config: dict[str, Any]) -> QuantizationSettings:
    blocks = _choice(config, "weight_block_size", [BLOCK, BLOCK], None)
    weights, inputs = ("block", "group") if blocks else ("tensor", "tensor")
    if _choice(config, "activation_scheme", "dynamic", "static", default="dynamic") == "static":
        inputs = "static"
    _choice(config, "expert_dtype", "fp8", default="fp8")
    return QuantizationSettings(
        "fp8", {"Linear": Scheme("float", weights, inputs)}, ignore=[], left=_left(config)
    )


def _fbgemm(config: dict[str, Any]) -> QuantizationSettings:
    scheme = Scheme("float", "channel", "token")
    return QuantizationSettings("fbgemm_fp8", {"Linear": scheme}, ignore=[], left=_left(config))


def _modelopt(config: dict[str, Any]) -> QuantizationSettings:
    config = config.get("quantization", config)
    is_mixed = _choice(config, "quant_algo", *MODELOPT, MODELOPT_MIXED) == MODELOPT_MIXED
    if is_mixed:
        layers = config["quantized_layers"].items()
        targets = {name: _modelopt_scheme(layer, of=f"{name}.") for name, layer in layers}
    else:
        targets = {"Linear": _modelopt_scheme(config, of="")}
    return QuantizationSettings("modelopt", targets, ignore=[], left=_left(config))


def _modelopt_scheme(config: dict[str, Any], of: str) -> Scheme:
    scheme = MODELOPT[_choice(config, "quant_algo", *MODELOPT, of=of)]
    if scheme.type in MICROSCALED and config.get("group_size") is not None:
        _choice(config, "group_size", MICROSCALED[scheme.type].group_size, of=of)
    return scheme


def _mxfp4(config: dict[str, Any]) -> QuantizationSettings:
    """gpt-oss's."""
    scheme = Scheme("mxfp4", "group", None)
    return QuantizationSettings("mxfp4", {"Linear": scheme}, ignore=[], left=_left(config))


def _left(config: dict[str, Any]) -> tuple[str, ...]:
    keys = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
    return tuple(str(name) for key in keys for name in config.get(key) or ())


def _compressed_tensors(config: dict[str, Any]) -> QuantizationSettings:
    """Each of its `config_groups` gives some targets a scheme, written out or as a preset."""
    if config.get("transform_config"):
        raise ValueError("the checkpoint has a transform_config, and ltbind applies no rotations")
    sparsity = config.get("sparsity_config") or {}
    _choice(sparsity, "format", "dense", default="dense", of="sparsity_config.")
    targets: dict[str, Scheme] = {}
    for name, group in config["config_groups"].items():
        if isinstance(group, list):
            preset = _choice({"preset": name}, "preset", *PRESETS)
            targets |= dict.fromkeys(group, PRESETS[preset])
        elif group.get("weights"):  # a group without weights is for attention
            targets |= dict.fromkeys(group["targets"], _group_scheme(group))
    if not targets:
        raise ValueError("the checkpoint may quantise the inputs of layers, but not their weights")
    ignore = config.get("ignore") or []
    for target in (*targets, *ignore):
        if target.startswith("re:"):
            re.compile(target.removeprefix("re:"))
    return QuantizationSettings("compressed-tensors", targets, ignore)


def _group_scheme(group: dict[str, Any]) -> Scheme:
    """The scheme of a group that is written out. Some format must run it."""
    _choice(group, "output_activations", None)
    weights, inputs = group["weights"], group.get("input_activations")
    kind, weight_scales = _arguments(weights, "weights.")
    _choice(weights, "dynamic", False, default=False, of="weights.")
    input_scales = None
    if inputs:
        input_kind, input_scales = _arguments(inputs, "input_activations.")
        if input_kind != kind:
            raise ValueError(
                f"the checkpoint has input_activations.type={input_kind!r} beside weights of type "
                f"{kind!r}, and ltbind quantises an input only as its weight"
            )
        if input_scales == "tensor_group" and inputs.get("dynamic") is not True:  # it is "local"
            input_scales = "static"
        elif not inputs.get("dynamic"):
            input_scales = "static" if input_scales == "tensor" else f"static {input_scales}"
    scheme = Scheme(kind, weight_scales, input_scales)
    if scheme.format is None:
        raise ValueError(
            f"ltbind has no format for {kind} weights with {weight_scales} scales "
            f"and inputs with {input_scales or 'no'} scales"
        )
    return scheme


def _arguments(arguments: dict[str, Any], of: str) -> tuple[str, str]:
    """The type and the strategy, with compressed-tensors' defaults."""
    bits = _choice(arguments, "num_bits", 8, 4, default=8, of=of)
    kind = _choice(arguments, "type", "int", "float", default="int", of=of)
    if not arguments.get("symmetric", True):
        raise ValueError(f"the checkpoint has {of}symmetric=False, and ltbind has no zero points")
    by_group_size = {None: "tensor", -1: "channel"}
    implied = by_group_size.get(arguments.get("group_size"), "group")
    strategy = (arguments.get("strategy") or implied).lower()
    group_size = arguments.get("group_size")
    for name, row in MICROSCALED.items():
        if kind == "float" and (bits, group_size) == (row.num_bits, row.group_size):
            if arguments.get("scale_dtype") is not None:
                _choice(arguments, "scale_dtype", row.scale_dtype, of=of)
            return name, strategy
    if bits == 4:
        raise ValueError(
            f"the checkpoint has {of}num_bits=4 with type={kind!r} and group_size={group_size!r}, "
            "and in 4 bits ltbind runs only NVFP4 and MXFP4"
        )
    if strategy == "block":
        _choice(arguments, "block_structure", [BLOCK, BLOCK], f"{BLOCK}x{BLOCK}", of=of)
    if strategy == "group":
        _choice(arguments, "group_size", BLOCK, of=of)
    return kind, strategy
