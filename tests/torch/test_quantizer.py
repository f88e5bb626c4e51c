"""ltbind as transformers' quantiser: quantising while loading, placing, saving and training."""

import json
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import ltbind.torch
from ltbind.torch import QuantizationConfig, convert, restore
from ltbind.torch._formats import FORMATS
from ltbind.torch.checkpoints import configs
from tests.torch import checkpoints, tiny
from tests.torch.checkpoints import logits
from tests.torch.mixtures import mixture
from tests.torch.tiny import assert_same_bits


def formats(model):
    return {name: x.format for name, x in model.named_modules() if "format" in vars(x)}


@pytest.fixture
def plain(tmp_path):
    """The folder of a 16-bit mixture."""
    mixture("mixtral", "cpu").save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


def quantized(folder, format="fp8", skip=(), kind=AutoModelForCausalLM, **options):
    config = QuantizationConfig(format, skip)
    return kind.from_pretrained(folder, quantization_config=config, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_loading_gives_the_bits_of_convert(device, plain, format):
    model = quantized(plain, format, device_map=device)
    expected = convert(AutoModelForCausalLM.from_pretrained(plain, device_map=device), format)
    assert_same_bits(model, expected)
    assert formats(model) == formats(expected) and model.dtype is torch.bfloat16
    assert logits(model).equal(logits(expected))


@pytest.mark.parametrize(
    ("make", "skip"),
    [
        (lambda: checkpoints.tiny("Qwen2ForCausalLM"), "*.o_proj"),  # tied
        (lambda: checkpoints.tiny("GPT2LMHeadModel"), ()),  # Conv1D, initialised by its parent
        (lambda: checkpoints.tiny("T5ForConditionalGeneration", torch.float16), ()),
        (lambda: checkpoints.tiny("NomicBertModel"), ()),  # one tensor holds three weights
        (lambda: checkpoints.tiny("NomicBertModel"), lambda _, name: name.endswith("q_proj")),
        (lambda: mixture("gpt_oss", "cpu"), ()),  # transposed stacks
    ],
)
def test_other_architectures_get_the_bits_of_convert(tmp_path, make, skip):
    original = make()
    original.save_pretrained(tmp_path)
    expected = convert(type(original).from_pretrained(tmp_path), skip=skip)
    assert_same_bits(quantized(tmp_path, skip=skip, kind=type(original)), expected)


def test_our_from_pretrained_quantises_too(device, plain):
    config = QuantizationConfig("int8")
    model = ltbind.torch.from_pretrained(plain, device, quantization_config=config)
    assert_same_bits(model, quantized(plain, "int8", device_map=device))
    assert model.device.type == device


def test_one_weight_at_a_time_is_in_16_bits(tmp_path, monkeypatch):
    """Whoever holds it: the model or the loader."""
    tiny.llama().save_pretrained(tmp_path)
    rounded, floating, made = ltbind.torch.Linear._rounded, [], []
    shapes = {(128, 128), (64, 128), (256, 128), (128, 256)}  # of the layers, and nothing else

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            is_weight = type(result) is torch.Tensor and tuple(result.shape) in shapes
            if is_weight and result.dtype is torch.float16 and not result.is_meta:
                made.append(StorageWeakRef(result.untyped_storage()))
            return result

    def counting(layer, *arguments):
        floating.append(len({x.cdata for x in made if not x.expired()}))
        return rounded(layer, *arguments)

    monkeypatch.setattr(ltbind.torch.Linear, "_rounded", counting)
    with Watch():
        quantized(tmp_path, dtype=torch.float16)  # so that each is a copy, and no mapped file
    assert floating == [1] * 14


def test_a_model_that_fits_only_in_8_bits_is_not_offloaded(tmp_path):
    tiny.llama().save_pretrained(tmp_path)
    max_memory = {"cpu": int(0.9 * tiny.llama().get_memory_footprint())}
    options = {"device_map": "auto", "max_memory": max_memory, "offload_folder": tmp_path / "disk"}
    wide = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert any(x.is_meta for x in wide.parameters())
    assert not any(x.is_meta for x in quantized(tmp_path, **options).parameters())


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize(("place", "buffers"), [("cpu", False), ("disk", False), ("disk", True)])
def test_offloading_changes_no_bit(device, plain, tmp_path, published, place, buffers):
    whole = quantized(plain, device_map=device)
    whole.save_pretrained(tmp_path / "fp8")
    # accelerate offloads to "cpu" only from a device of another name.
    main = 0 if device == "cuda" else {"cpu": torch.device("cpu"), "disk": "cpu"}[place]
    others = ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")
    options = {"device_map": {"model.layers": place} | dict.fromkeys(others, main)}
    options |= {"offload_folder": tmp_path / "disk", "offload_buffers": buffers}
    if published:
        model = ltbind.torch.from_pretrained(tmp_path / "fp8", **options)
    else:
        model = quantized(plain, **options)
    assert model.model.layers[0].mlp.experts.down_proj_values.is_meta
    with torch.no_grad():
        ids = tiny.tokens(device)
        assert torch.equal(model(ids).logits, whole(ids).logits)
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(ltbind.torch.from_pretrained(tmp_path / "again", "cpu"), whole)


@pytest.mark.parametrize("stored_as", ["model.embed_tokens.weight", "lm_head.weight"])
def test_tied_weights_of_a_published_checkpoint_may_be_on_the_disk(device, tmp_path, stored_as):
    model, ids = convert(checkpoints.tiny("Qwen2ForCausalLM").to(device)), tiny.tokens(device) % 64
    ltbind.torch.save_pretrained(model, tmp_path)
    tied = model.lm_head.weight.detach().cpu()
    checkpoints.edit_tensors(tmp_path, {"model.embed_tokens.weight": None} | {stored_as: tied})
    others = ("model.layers", "model.norm", "model.rotary_emb")
    places = dict.fromkeys(others, 0 if device == "cuda" else "cpu")
    places |= {"model.embed_tokens": "disk", "lm_head": "disk"}
    loaded = ltbind.torch.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "disk"
    )
    with torch.no_grad():
        assert torch.equal(loaded(ids).logits, model(ids).logits)
    loaded.save_pretrained(tmp_path / "again")
    assert_same_bits(ltbind.torch.from_pretrained(tmp_path / "again", "cpu"), model)


def test_max_memory_spreads_a_published_checkpoint(device, tmp_path):
    model, ids = convert(tiny.llama(device)), tiny.tokens(device)
    ltbind.torch.save_pretrained(model, tmp_path)
    max_memory = {0 if device == "cuda" else "cpu": int(0.95 * model.get_memory_footprint())}
    options = {"max_memory": max_memory, "offload_folder": tmp_path / "disk"}
    spread = ltbind.torch.from_pretrained(tmp_path, **options)
    assert "disk" in spread.hf_device_map.values() and len(set(spread.hf_device_map.values())) > 1
    with torch.no_grad():
        assert torch.equal(spread(ids).logits, model(ids).logits)


def test_a_new_layer_stays_trainable(tmp_path):
    sizes = checkpoints.ARCHITECTURES["BertForSequenceClassification"]
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)
    model = quantized(tmp_path, kind=transformers.BertForSequenceClassification)
    assert len(formats(model)) == 6 and type(model.bert.pooler.dense) is torch.nn.Linear
    assert 0.015 < model.bert.pooler.dense.weight.std() < 0.025


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        ("model.layers.0.self_attn.q_proj.weight", torch.ones(64, 128)),
        ("model.norm.weight", torch.ones(1)),
        ("model.layers.0.mlp.experts.down_proj", None),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(tmp_path, key, tensor):
    mixture("mixtral", "cpu").save_pretrained(tmp_path, save_original_format=False)
    checkpoints.edit_tensors(tmp_path, {key: tensor})
    with pytest.raises((ValueError, RuntimeError), match=f"{key}|ignore_mismatched_sizes"):
        quantized(tmp_path)


def test_bad_settings_are_refused(plain):
    with pytest.raises(ValueError, match="Choose from 'fp8'"):
        QuantizationConfig("fp4")
    with pytest.raises(TypeError, match="skip takes names"):
        QuantizationConfig(skip=[3])
    with pytest.raises(ValueError, match=r"Did you mean '\*\.o_proj'"):
        quantized(plain, skip="o_proj")
    config = QuantizationConfig("int8", iter(["*.o_proj"]))
    assert QuantizationConfig.from_dict(json.loads(config.to_json_string())) == config
    assert config != QuantizationConfig("int8")


def test_8_bits_that_transformers_does_not_know_are_not_quantised_again(tmp_path):
    checkpoints.write_modelopt(checkpoints.tiny(), tmp_path, "FP8")
    with pytest.raises(ValueError, match=r"quantised already.*ltbind\.torch\.from_pretrained"):
        quantized(tmp_path)
    with pytest.raises(ValueError, match="quantised already"):
        ltbind.torch.from_pretrained(tmp_path, quantization_config=QuantizationConfig())


def test_an_int8_tensor_that_is_no_weight_does_not_stop_quantising(plain):
    expected = quantized(plain)
    checkpoints.edit_tensors(plain, {"model.mask": torch.ones(4, 4, dtype=torch.int8)})
    assert_same_bits(quantized(plain), expected)


def test_the_memory_of_a_numbered_gpu_is_no_count_of_layers():
    assert configs.large_counts({"max_memory": {0: 10**9, "cpu": 10**9}}) == []


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_local_experts"])
def test_an_absurd_count_is_refused_before_quantising(plain, key):
    config = QuantizationConfig()
    with pytest.raises(ValueError, match="far fewer"):
        ltbind.torch.from_pretrained(plain, "cpu", quantization_config=config, **{key: 10**7})
    checkpoints.edit_config(plain, **{key: 10**7})
    with pytest.raises(ValueError, match="far fewer"):
        ltbind.torch.from_pretrained(plain, "cpu", quantization_config=config)


def test_a_function_in_skip_is_not_kept_by_the_model(plain):
    config = QuantizationConfig(skip=lambda _, name: name.endswith("o_proj"))
    model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=config)
    assert_same_bits(pickle.loads(pickle.dumps(model)), quantized(plain, skip="*.o_proj"))
    assert callable(config.skip)


def test_transformers_saves_what_a_process_without_ltbind_reads(device, plain, tmp_path):
    model = quantized(plain, device_map=device)
    model.save_pretrained(tmp_path / "fp8", max_shard_size="100KB")
    assert checkpoints.stored(plain).keys() < checkpoints.stored(tmp_path / "fp8").keys()
    assert_same_bits(ltbind.torch.from_pretrained(tmp_path / "fp8", device), model)
    code = """
import sys, torch, transformers
model, report = transformers.AutoModelForCausalLM.from_pretrained("fp8", output_loading_info=True)
model(torch.arange(3)[None])  # which unpacks the weights
assert not any(report.values()) and "ltbind" not in sys.modules
torch.save(model.state_dict(), "theirs.pt")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    theirs = torch.load(tmp_path / "theirs.pt")
    for key, weight in restore(model).state_dict().items():
        assert tiny.error(theirs[key], weight.cpu()) < 2**-7


def test_16_bit_experts_beside_int8_layers_are_read_back(plain, tmp_path):
    model = quantized(plain, "int8", skip="*.experts")
    model.save_pretrained(tmp_path / "int8")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "int8")
    found, expected = (each.model.layers[0].mlp.experts.down_proj for each in (theirs, model))
    assert torch.equal(found, expected)


def test_a_pipeline_runs_and_saves(device, tmp_path):
    checkpoints.tiny().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    options = {"model_kwargs": {"quantization_config": QuantizationConfig()}, "device": device}
    pipeline = transformers.pipeline("text-generation", str(tmp_path), **options)
    assert pipeline("w3 w4", max_new_tokens=2)[0]["generated_text"].startswith("w3 w4")
    pipeline.save_pretrained(tmp_path / "fp8")
    assert_same_bits(ltbind.torch.from_pretrained(tmp_path / "fp8", device), pipeline.model)
    assert len(formats(pipeline.model)) == 7


def test_a_sentence_transformer_runs_and_saves(device, tmp_path):
    from sentence_transformers import SentenceTransformer

    checkpoints.tiny("BertForSequenceClassification", torch.float32).bert.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    options = {"model_kwargs": {"quantization_config": QuantizationConfig()}, "device": device}
    model, sentences = SentenceTransformer(str(tmp_path), **options), ["w3 w4 w5", "w9"]
    expected = model.encode(sentences, convert_to_tensor=True).cpu()
    model.save(str(tmp_path / "fp8"), create_model_card=False)
    assert len(formats(ltbind.torch.from_pretrained(tmp_path / "fp8", device))) == 7
    unpacked = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    theirs = SentenceTransformer(str(tmp_path / "fp8"), device="cpu", model_kwargs=unpacked)
    assert tiny.error(theirs.encode(sentences, convert_to_tensor=True), expected) < 0.02


def test_a_save_describes_the_layers_as_they_are_then(plain, tmp_path):
    model = quantized(plain, skip="*.o_proj")
    convert(model.model.layers[0].self_attn.o_proj, "int8-weight")
    restore(model.model.layers[0].mlp)
    model.save_pretrained(tmp_path / "mixed")
    assert formats(ltbind.torch.from_pretrained(tmp_path / "mixed", "cpu")) == formats(model)


def restore_the_inner_model(model):
    restore(model.model)
    return model


@pytest.mark.parametrize("undo", [restore, lambda x: x.dequantize(), restore_the_inner_model])
def test_a_restored_model_is_a_plain_one(plain, tmp_path, undo):
    model = quantized(plain)
    model.save_pretrained(tmp_path / "fp8")
    with pytest.raises(ValueError, match="not supported for quantized model"):
        model.half()
    undo(model).save_pretrained(tmp_path / "again")
    assert "quantization_config" not in (tmp_path / "again" / "config.json").read_text()
    assert checkpoints.stored(tmp_path / "again").keys() == checkpoints.stored(plain).keys()
    assert model.half().dtype is torch.float16 and not formats(model)


def test_saving_leaves_a_model_from_convert_without_a_quantiser(tmp_path):
    model = convert(tiny.llama())
    ltbind.torch.save_pretrained(model, tmp_path)
    assert not hasattr(model, "hf_quantizer") and not hasattr(model.config, "quantization_config")
    assert model.half().dtype is torch.float16


def test_a_loaded_model_is_pickled_under_public_names(plain, tmp_path):
    quantized(plain).save_pretrained(tmp_path / "fp8")
    model = ltbind.torch.from_pretrained(tmp_path / "fp8", "cpu")
    data = pickle.dumps(model, protocol=2)
    assert b"ltbind.torch\n" in data and b"ltbind.torch." not in data
    pickle.loads(data).save_pretrained(tmp_path / "again")
    assert_same_bits(ltbind.torch.from_pretrained(tmp_path / "again", "cpu"), model)


def add_adapter(model, config):
    model.add_adapter(config)
    return model


@pytest.mark.parametrize("adapt", [peft.get_peft_model, add_adapter])
def test_trainer_takes_only_a_model_with_adapters(device, tmp_path, adapt):
    tiny.llama().save_pretrained(tmp_path)
    model = quantized(tmp_path, device_map=device)
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 2
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=1, use_cpu=device == "cpu", report_to=[], disable_tqdm=True
    )
    with pytest.raises(ValueError, match="attach trainable adapters"):
        transformers.Trainer(model, arguments, train_dataset=data)
    adapted = adapt(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    transformers.Trainer(adapted, arguments, train_dataset=data).train()
    again = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path / "run" / "checkpoint-1", quantization_config=QuantizationConfig()
    )
    learnt = [x for name, x in again.named_parameters() if "lora_B" in name]
    assert len(formats(again)) == 14 and len(learnt) == 2 and all(x.any() for x in learnt)
