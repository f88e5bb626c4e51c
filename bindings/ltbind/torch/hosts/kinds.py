"""Whose model a module is, without importing any host."""

TRANSFORMERS = "transformers.PreTrainedModel"
DIFFUSERS = "diffusers.ModelMixin"
SENTENCE_TRANSFORMERS = "sentence_transformers.BaseModel"

QUANT_METHOD = "ltbind"  # under which transformers knows ltbind's quantiser
TENSOR_PARALLEL_OPTIONS = ("distributed_config", "tp_plan", "tp_size")  # of its `from_pretrained`


def host_of(model: object) -> str | None:
    for kind in type(model).__mro__:
        name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
        if name in (TRANSFORMERS, DIFFUSERS, SENTENCE_TRANSFORMERS):
            return name
    return None


def has_quantizer(model: object) -> bool:
    """Whether transformers has attached ltbind's."""
    quantizer = vars(model).get("hf_quantizer")
    return quantizer is not None and quantizer.quantization_config.quant_method == QUANT_METHOD
