"""`from_pretrained` and `save_pretrained` for transformers' models, through its own functions."""

import codecs
import copy
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import conversion_mapping, core_model_loading
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ltbind.torch._warnings import warn
from ltbind.torch.checkpoints import configs, files, finding, notes, packed, reading, replacing
from ltbind.torch.checkpoints.schemes import QuantizationSettings
from ltbind.torch.hosts import describing, kinds, publishing
from ltbind.torch.hosts.quantizer import Placeholder, Published, QuantizationConfig, Quantizer

_PLACING = ("device_map", *kinds.TENSOR_PARALLEL_OPTIONS)
# transformers' config would take these too, but they are for the model.
_FOR_THE_MODEL = ("attn_implementation", "experts_implementation", "distributed_config")


def load(
    source: files.Source,
    written: dict[str, Any],
    settings: QuantizationSettings | None,
    device: Any,
    options: dict[str, Any],
) -> Any:
    """Without `settings`, the options have a `quantization_config` for an unquantised model."""
    if all(options.get(key) is None for key in _PLACING):
        options["device_map"] = {"": torch.device(device)}
        if torch.device(device).type == "meta":  # transformers would look for its kernels
            options.setdefault("use_kernels", False)
    wanted_dtype = configs.take_dtype(options)
    if settings is None:
        return _load_unquantized(source, written, wanted_dtype, options)
    return _load_quantized(source, written, settings, wanted_dtype, options)


def _load_unquantized(
    source: files.Source,
    written: dict[str, Any],
    dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Any:
    """transformers reads the files, and hands each weight to the quantiser."""
    if configs.large_counts(written | options):
        with ExitStack() as stack:
            tensors = source.open_tensors(files.TRANSFORMERS_STEM, stack)
            configs.check_counts(written | options, tensors)
    config, architecture = _take_config(source, options)
    hub_options = source.hub_options | {"variant": source.variant, "use_safetensors": True}
    return architecture.from_pretrained(
        source.name, config=config, dtype=dtype, **hub_options, **options
    )


def _load_quantized(
    source: files.Source,
    written: dict[str, Any],
    settings: QuantizationSettings,
    wanted_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Any:
    """ltbind opens the files, so it also does what transformers would do with the folder."""
    with ExitStack() as stack:
        tensors = source.open_tensors(files.TRANSFORMERS_STEM, stack)
        configs.check_counts(written | options, tensors)
        config, architecture = _take_config(source, options)
        dtype = wanted_dtype or notes.dtype_in(written) or configs.stored_dtype(written, tensors)
        wants_report = options.pop("output_loading_info", False)
        adapter_name = options.pop("adapter_name", None)
        adapter_kwargs = options.pop("adapter_kwargs", None)
        plain = publishing.empty_model(architecture, config, dtype)
        model, report = _load_tensors(source, plain, config, tensors, settings, options)
    notes.round_buffers(model, written, dtype)
    describing.describe(model)
    _load_adapter(model, source, adapter_name, adapter_kwargs)
    return (model, report) if wants_report else model


def _load_tensors(
    source: files.Source,
    plain: Any,
    config: Any,
    tensors: dict[str, Any],
    settings: QuantizationSettings,
    options: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """The model and transformers' report. By `plain`, the empty model, the tensors are sorted."""
    dtype = plain.config.dtype
    conversions = conversion_mapping.get_model_conversion_mapping(plain, options.get("key_mapping"))
    if settings.has_4_bits:
        packed.mark(tensors)
    # Some renamings depend on the keys that they saw before.
    tensors = {key: tensors[key] for key in sorted(tensors, key=core_model_loading.dot_natural_key)}
    naming, tied = _naming(plain, conversions), publishing.tied_weights(plain)
    found = finding.find(plain, tensors, naming, tied)
    misfits = []
    if options.get("ignore_mismatched_sizes"):
        misfits = reading.take_misfits(plain, tensors, found)
        found = finding.find(plain, tensors, naming, tied)
    new = _to_initialize(plain, misfits)
    reading.check_sizes(plain, tensors, found, new)

    weights = reading.take_weights(plain, tensors, found, settings, dtype)
    for key, stored in weights.items():
        tensors[stored.name] = Placeholder(plain.get_parameter(key).shape)
    if plain.can_generate() and options.get("generation_config") is None:
        options["generation_config"] = _generation_config(source)
    model, report = type(plain).from_pretrained(
        None,
        config=config,
        dtype=dtype,
        state_dict=tensors,
        quantization_config=Published(weights),
        output_loading_info=True,
        **options,
    )

    report["missing_keys"] = set(report["missing_keys"]) - new
    report["mismatched_keys"] = {*report["mismatched_keys"], *misfits}
    _check_nothing_is_missing(model, report["missing_keys"])
    model.name_or_path = model.config.name_or_path = source.name
    model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
    return model, report


def _to_initialize(model: Any, misfits: list[reading.Misfit]) -> set[str]:
    """The parameters whose tensors do not fit, and those that are tied to them."""
    keys = {misfit.key for misfit in misfits}
    return keys | {name for name, origin in model.all_tied_weights_keys.items() if origin in keys}


def _check_nothing_is_missing(model: Any, missing_keys: set[str]) -> None:
    computed = model._keys_to_ignore_on_save or ()  # such as Marian's positions
    if missing := missing_keys.difference(computed):
        raise ValueError(f"the checkpoint lacks {files.some_of(missing)}")


def _load_adapter(model: Any, source: files.Source, adapter_name: Any, adapter_kwargs: Any) -> None:
    """One that lies beside the checkpoint, as transformers would."""
    finding_options = source.hub_options | (adapter_kwargs or {})
    own = source._replace(hub_options=finding_options)
    if own.find("adapter_config.json") is None:
        return
    if importlib.util.find_spec("peft") is None:
        warn(f"the adapter in {own} is left unused, since PEFT is not installed")
    elif own.find("adapter_model.safetensors") is None:
        raise FileNotFoundError(
            f"{own} has no adapter_model.safetensors; only safetensors are read"
        )
    else:
        model.load_adapter(source.name, adapter_name, adapter_kwargs=finding_options)


def _take_config(source: files.Source, options: dict[str, Any]) -> tuple[Any, Any]:
    """The config of a plain model, and its class. Options that the config takes are taken out."""
    trusts_remote_code = options.pop("trust_remote_code", None) is True
    config = options.pop("config", None)
    if config is None:
        _check_encoding(source)
        kept = (*_FOR_THE_MODEL, "quantization_config")
        given = {key: options.pop(key) for key in [*options] if key not in kept}
        config, rest = transformers.AutoConfig.from_pretrained(
            source.name,
            trust_remote_code=trusts_remote_code,
            return_unused_kwargs=True,
            **source.hub_options,
            **given,
        )
        options |= {key: given[key] for key in given.keys() & rest.keys()}
    elif isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        raise TypeError(f"config must be a transformers config, not {type(config).__name__}")
    _remove_quantization(config)
    return config, _architecture(source, config, trusts_remote_code=trusts_remote_code)


def _check_encoding(source: files.Source) -> None:
    """transformers would say only that the file is not JSON."""
    path = Path(str(source.find(files.CONFIG)))
    if path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"{path} starts with a byte order mark. Save it as plain UTF-8.")


def _remove_quantization(config: Any) -> None:
    """Or transformers would choose its own quantiser."""
    for part in describing.configs_in(config):
        for key in configs.QUANTIZATION_KEYS:
            vars(part).pop(key, None)


def _architecture(source: files.Source, config: Any, *, trusts_remote_code: bool) -> Any:
    """The class that the config names first. The checkpoint's own code comes before the host's."""
    name = str(config.architectures[0]) if config.architectures else ""
    found = getattr(transformers, name, None)
    if trusts_remote_code:
        for reference in getattr(config, "auto_map", {}).values():
            if str(reference).endswith(f".{name}"):
                found = get_class_from_dynamic_module(reference, source.name, **source.hub_options)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(
            f"config.json has architectures={config.architectures}, which names no transformers "
            "model"
        )
    return found


def _naming(model: Any, conversions: list[Any]) -> finding.Naming:
    """transformers' way from a tensor's name in a checkpoint to its name in the model."""
    state = model.state_dict()
    renamings = [
        each for each in conversions if isinstance(each, core_model_loading.WeightRenaming)
    ]
    converters = [
        each for each in conversions if isinstance(each, core_model_loading.WeightConverter)
    ]
    by_pattern = {
        pattern: converter for converter in converters for pattern in converter.source_patterns
    }

    def name(stored: str) -> finding.HostName:
        key, pattern = core_model_loading.rename_source_key(
            stored, renamings, converters, model.base_model_prefix, state
        )
        if key not in state and stored in state:
            return finding.HostName(stored)
        return finding.HostName(key, by_pattern.get(pattern), pattern)

    return name


def _generation_config(source: files.Source) -> Any:
    if settings := source.read_json("generation_config.json"):
        return transformers.GenerationConfig.from_dict(settings)
    # Older checkpoints keep these settings in config.json, and the model's config drops them.
    return transformers.GenerationConfig.from_model_config(source.read_json(files.CONFIG))


def save(model: Any, folder: Path) -> None:
    """Have transformers save into a staging folder, which then replaces the checkpoint."""
    publishing.check(model)
    is_shared = getattr(model, "_device_mesh", None) is not None  # every rank takes part
    if not is_shared and not publishing.is_first_rank():
        return
    with ExitStack() as stack:

        def stage() -> Path:
            return stack.enter_context(replacing.staged(folder, files.TRANSFORMERS_STEM))

        staging = _on_first_rank(stage, is_shared=is_shared)
        if staging is None:  # this rank writes nothing into it
            staging = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with _quantizer_attached(model):
            model.save_pretrained(staging, max_shard_size="5GB")
        _on_first_rank(stack.close, is_shared=is_shared)


def _on_first_rank(action: Callable[[], Path | None], *, is_shared: bool) -> Path | None:
    """The others wait for it, and all raise its error."""
    if not is_shared:
        return action()
    result = None
    errors: list[Exception | None] = [None]
    if publishing.is_first_rank():
        try:
            result = action()
        except Exception as error:
            errors = [error]
    torch.distributed.broadcast_object_list(errors, src=0)
    if errors[0] is not None:
        raise errors[0]
    return result


@contextmanager
def _quantizer_attached(model: Any) -> Iterator[None]:
    """A model from `convert` has none, and is left as it was."""
    if isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(_put_back(model, "hf_quantizer"))
        stack.enter_context(_put_back(model, "_weight_conversions"))
        for config in describing.configs_in(model.config):
            stack.enter_context(_put_back(config, "quantization_config"))
        model.hf_quantizer = Quantizer(QuantizationConfig())
        yield


@contextmanager
def _put_back(owner: Any, attribute: str) -> Iterator[None]:
    """Afterwards, the attribute is as it was, or absent again."""
    attributes = vars(owner)
    before = {attribute: attributes[attribute]} if attribute in attributes else {}
    try:
        yield
    finally:
        attributes.pop(attribute, None)
        attributes.update(before)
