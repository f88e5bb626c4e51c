"""`from_pretrained` on other writers' files, and `save_pretrained` before other readers."""

import json
import re
import shutil
import sys

import pytest

import ltbind.torch

pytest.importorskip("transformers")
from tests.torch import checkpoints
from tests.torch.checkpoints import scheme

DOWN = "model.layers.0.mlp.down_proj"
FORMATS = [
    "fp8", "fp8-tensor", "fp8-block", "fp8-weight", "fp8-block-weight", "int8", "int8-weight",
]  # fmt: skip
ROUNDING = 0.08  # of logits, after several products whose operands are each rounded by 3%


@pytest.fixture
def load(device, tmp_path):
    return lambda folder=tmp_path: ltbind.torch.from_pretrained(folder, device)


@pytest.fixture
def saved(device, tmp_path):
    """A converted model, which has been saved in `tmp_path`."""
    model = ltbind.torch.convert(checkpoints.tiny().to(device), "fp8")
    ltbind.torch.save_pretrained(model, tmp_path)
    return model


def formats(model):
    layers = model.named_modules()
    return {name: layer.format for name, layer in layers if isinstance(layer, ltbind.torch.Linear)}


def weight_of(model, name):
    return model.get_submodule(name).weight.detach().cpu()


def assert_is_rounded(model, original):
    assert checkpoints.distance(checkpoints.logits(model), checkpoints.logits(original)) < ROUNDING
    names = formats(model)
    ltbind.torch.restore(model)
    for name in names:
        assert checkpoints.distance(weight_of(model, name), weight_of(original, name)) < 0.03


@pytest.mark.parametrize(
    ("preset", "format", "calibrated"),
    [
        ("FP8", "fp8-tensor", True),
        ("FP8_DYNAMIC", "fp8", False),
        ("FP8_BLOCK", "fp8-block", False),
        ("W8A8", "int8", False),
        (scheme("float", "tensor", "token"), "fp8", False),
        (scheme("float", "channel", "tensor", dynamic=False), "fp8", True),
        (scheme("int", "tensor", "tensor", dynamic=False), "int8", True),
        (scheme("float", "tensor"), "fp8-weight", False),
        (scheme("float", "block"), "fp8-block-weight", False),
    ],
)
def test_shards_by_compressed_tensors(load, torch, tmp_path, preset, format, calibrated):
    checkpoints.write_compressed_tensors(checkpoints.tiny(), tmp_path, preset)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model, stored = load(), checkpoints.stored(tmp_path)
    assert list(formats(model).values()) == [format] * 7
    layer = model.get_submodule(DOWN)
    assert torch.equal(layer.weight_values.cpu().byte(), stored[f"{DOWN}.weight"].view(torch.uint8))
    assert (layer.weight_scale.cpu() == stored[f"{DOWN}.weight_scale"]).all()
    assert layer.input_scale == (stored[f"{DOWN}.input_scale"].item() if calibrated else None)
    assert_is_rounded(model, checkpoints.tiny())


def test_the_most_specific_target_wins(load, tmp_path):
    groups = {"FP8_DYNAMIC": ["Linear"], "FP8_BLOCK": ["re:.*mlp"], "FP8": [DOWN]}
    checkpoints.write_compressed_tensors(checkpoints.tiny(), tmp_path, groups)
    assert list(formats(load()).values()) == ["fp8"] * 4 + ["fp8-block"] * 2 + ["fp8-tensor"]


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        ({}, "fp8-block"),
        ({"scale_fmt": "ue8m0"}, "fp8-block"),
        ({"weight_block_size": None}, "fp8-tensor"),
    ],
)
def test_fp8_by_transformers(load, tmp_path, settings, format):
    checkpoints.write_fp8(checkpoints.tiny(), tmp_path, **settings)
    model = load()
    assert list(formats(model).values()) == [format] * 7
    assert_is_rounded(model, checkpoints.tiny())


@pytest.mark.parametrize("name", ["activation_scale", "input_scale"])
def test_calibrated_fp8(load, torch, tmp_path, name):
    settings = {"weight_block_size": None, "activation_scheme": "static"}
    checkpoints.write_fp8(checkpoints.tiny(), tmp_path, "down_proj.weight", **settings)
    with pytest.raises(ValueError, match=f"lacks {DOWN}.input_scale"):
        load()
    checkpoints.edit_tensors(tmp_path, {f"{DOWN}.{name}": torch.tensor(0.0)})
    with pytest.raises(ValueError, match=f"{name} holds 0.0"):
        load()
    checkpoints.edit_tensors(tmp_path, {f"{DOWN}.{name}": torch.tensor(0.25)})
    assert load().get_submodule(DOWN).input_scale.tolist() == [0.25]


@pytest.mark.parametrize(
    ("algorithm", "format"),
    [
        ("FP8", "fp8-tensor"),
        ("FP8_PER_CHANNEL_PER_TOKEN", "fp8"),
        ("FP8_PB_WO", "fp8-block-weight"),
    ],
)
def test_modelopt(load, tmp_path, algorithm, format):
    checkpoints.write_modelopt(checkpoints.tiny(), tmp_path, algorithm)
    model = load()
    assert list(formats(model).values()) == [format] * 7
    assert_is_rounded(model, checkpoints.tiny())

    (tmp_path / "hf_quant_config.json").unlink()
    settings = {"quant_method": "modelopt", "quant_algo": algorithm}
    checkpoints.edit_config(tmp_path, quantization_config=settings)
    assert list(formats(load()).values()) == [format] * 7


@pytest.mark.parametrize(
    ("architecture", "layers", "count"),
    [
        ("GPTNeoXForCausalLM", ("embed_out.weight", "dense.weight"), 1),  # the head is renamed
        ("MixtralForCausalLM", "_proj.weight", 4),  # its plain experts are stacked
        ("BertForSequenceClassification", "dense.weight", 4),
    ],
)
def test_other_architectures(load, tmp_path, architecture, layers, count):
    checkpoints.write_fp8(checkpoints.tiny(architecture), tmp_path, layers, weight_block_size=None)
    model = load()
    assert (type(model).__name__, len(formats(model))) == (architecture, count)
    assert_is_rounded(model, checkpoints.tiny(architecture))


def test_a_layer_whose_parent_reads_its_weight_is_widened(load, torch, tmp_path):
    original = checkpoints.tiny("T5ForConditionalGeneration")
    checkpoints.write_fp8(original, tmp_path, ("wi.weight", "wo.weight"))
    model = load()
    assert {name.rpartition(".")[2] for name in formats(model)} == {"wi"}
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.bfloat16
    assert_is_rounded(model, original)


def test_names_without_the_base_model_s_prefix(load, tmp_path):
    original = checkpoints.tiny("Qwen2ForCausalLM")
    checkpoints.write_fp8(original.model, tmp_path)
    checkpoints.edit_config(tmp_path, architectures=["Qwen2ForCausalLM"])
    model = load()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_is_rounded(model, original)


def test_no_8_bit_weight_is_ever_held_in_more_bits(saved, load, torch):
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and not result.is_meta and result.shape == (128, 256):
                seen.add(result.dtype)
            return result

    with Watch():
        load()
    assert seen == {torch.float8_e4m3fn, torch.uint8}


def test_cache_scales_are_reported_as_unused(saved, load, torch, tmp_path):
    checkpoints.edit_tensors(
        tmp_path, {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.1)}
    )
    with pytest.warns(UserWarning, match="KV cache is not quantised.*k_scale") as caught:
        assert torch.equal(checkpoints.logits(load()), checkpoints.logits(saved))
    assert caught[0].filename == __file__


def test_generation_settings_are_kept(saved, load, tmp_path):
    checkpoints.edit_json(
        tmp_path / "generation_config.json", lambda c: c.update(eos_token_id=[5, 7])
    )
    assert load().generation_config.eos_token_id == [5, 7]
    (tmp_path / "generation_config.json").unlink()
    checkpoints.edit_config(tmp_path, num_beams=3)
    assert load().generation_config.num_beams == 3


def test_settings_are_read_in_any_case_of_letters(saved, load, tmp_path):
    text = (tmp_path / "config.json").read_text()
    for word in ('"float"', '"channel"', '"token"'):
        assert word in text
        text = text.replace(word, word.upper())
    (tmp_path / "config.json").write_text(text)
    assert checkpoints.logits(load()).equal(checkpoints.logits(saved))


def test_a_checkpoint_loads_onto_the_meta_device(saved, tmp_path):
    model = ltbind.torch.from_pretrained(tmp_path, "meta")
    assert formats(model) == formats(saved) and all(x.is_meta for x in model.parameters())


def test_an_adapter_beside_the_checkpoint_is_applied(saved, device, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(checkpoints.tiny(), config).save_pretrained(tmp_path)
    bare = checkpoints.logits(saved)
    saved.load_adapter(str(tmp_path))
    model = ltbind.torch.from_pretrained(tmp_path, device, adapter_name="own")
    assert model.active_adapters() == ["own"] and not checkpoints.logits(model).equal(bare)
    assert checkpoints.logits(model).equal(checkpoints.logits(saved))


@pytest.mark.parametrize(
    ("architecture", "change", "new"),
    [
        ("BertForSequenceClassification", {"num_labels": 3}, "classifier.weight"),
        ("Qwen2ForCausalLM", {"vocab_size": 9000}, "model.embed_tokens.weight"),  # tied
        ("LlamaForCausalLM", {"intermediate_size": 128}, f"{DOWN}.weight"),  # in 8 bits
    ],
)
def test_mismatched_sizes_are_ignored_on_request(device, tmp_path, architecture, change, new):
    saved = ltbind.torch.convert(checkpoints.tiny(architecture))
    ltbind.torch.save_pretrained(saved, tmp_path)
    with pytest.raises(ValueError, match="but the config calls for"):
        ltbind.torch.from_pretrained(tmp_path, device, **change)
    model, report = ltbind.torch.from_pretrained(
        tmp_path, device, **change, ignore_mismatched_sizes=True, output_loading_info=True
    )
    assert new in {key for key, _, _ in report["mismatched_keys"]}
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert 0.01 < model.get_parameter(new).std() < 0.03
    assert len(formats(model)) >= 4 and checkpoints.logits(model).isfinite().all()
    for name in formats(model):
        values = model.get_submodule(name).weight_values.cpu()
        assert values.equal(saved.get_submodule(name).weight_values)


def group(**changes):
    """A compressed-tensors config of "fp8", with some of its group's settings changed."""
    settings = scheme("float", "channel", "token")["group_0"]
    for key, change in changes.items():
        settings[key] = settings.get(key, {}) | change if isinstance(change, dict) else change
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": settings}}


BAD_CONFIGS = [
    (None, "is not quantised.*ltbind.torch.convert"),
    ({"quant_method": "awq"}, "quant_method='awq'"),
    ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo='NVFP4_AWQ'"),
    ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"weight_block_size=\[64, 64\]"),
    ({"quant_method": "fp8", "activation_scheme": "tensor"}, "activation_scheme='tensor'"),
    ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype='fp4'"),
    ({"config_groups": {"W4A16": ["Linear"]}}, "preset='W4A16'"),
    ({"bits": 4}, "quant_method=None"),
    ("fp8", "malformed"),
    ({"quant_method": "fp8"}, r"weight_scale is .* \[128, 1\], but .* \[1\]"),
    ({"quant_method": "compressed-tensors"}, "malformed.*config_groups"),
    (group(weights={"num_bits": 4}), "weights.num_bits=4"),
    (group(weights={"strategy": "group", "group_size": 128}), "weights with group scales"),
    (group(weights={"strategy": "block", "block_structure": [1, 32]}), "block_structure"),
    (group(weights={"dynamic": True}), "weights.dynamic=True"),
    (group(weights={"type": "int"}), "input_activations.type='float'"),
    (group(weights={"type": "int"}, input_activations=None), "e4m3fn .* calls for torch.int8"),
    (group(weights=None), "not their weights"),
    (group(input_activations={"symmetric": False}), "symmetric=False.*zero points"),
    (group(input_activations={"strategy": "tensor"}), "inputs with tensor scales"),
    (group(output_activations={"num_bits": 8}), "output_activations"),
    (group(targets=["re:.*attn"]), "down_proj is quantised, but the config does not target it"),
    (group(targets=["re:("]), "malformed"),
    (group() | {"ignore": [DOWN]}, "down_proj is quantised"),
    (group() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
]


def test_configs_that_are_refused(saved, load, tmp_path):
    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    for settings, message in BAD_CONFIGS:
        path.write_text(json.dumps(config | {"quantization_config": settings}))
        with pytest.raises(ValueError, match=message):
            load()
    path.write_text(json.dumps(config | {"architectures": ["HomeMadeModel"]}))
    with pytest.raises(ValueError, match="HomeMadeModel"):
        load()
    remote = {"model_type": "home_made", "auto_map": {"AutoConfig": "code.Config"}}
    path.write_text(json.dumps(config | remote))
    with pytest.raises(ValueError, match="custom code"):
        load()


def test_tensors_that_are_refused(saved, load, torch, tmp_path):
    good = {key: tensor.clone() for key, tensor in checkpoints.stored(tmp_path).items()}
    weight, scale, ones = f"{DOWN}.weight", f"{DOWN}.weight_scale", torch.ones(128, 1)
    embedding = "model.embed_tokens.weight"
    for key, tensor, message in [
        (scale, None, "lacks"),
        (scale, ones.T, r"is torch.float32 \[1, 128\]"),
        (scale, ones.byte(), "is torch.uint8"),
        (scale, ones * torch.nan, "holds nan"),
        (scale, -ones, "holds -1.0"),
        (weight, None, "lacks"),
        (weight, good[weight].T.contiguous(), r"\[256, 128\], but"),
        (weight, good[weight].to(torch.float8_e5m2), "float8_e5m2"),
        (weight, good[weight].bfloat16(), "no place for"),
        (f"{DOWN}.weight_zero_point", ones.char(), "is not zero"),
        (f"{DOWN}.weight_scale_inv", ones, "no place for"),
        (f"{DOWN}.weight_g_idx", ones[:, 0].int(), "no place for"),
        (f"{DOWN}.input_quantizer._pre_quant_scale", ones, "no place for"),
        (f"{DOWN}.bias", ones[:, 0], "no place for"),
        (f"{DOWN}.pre_quant_scale", ones, "no place for"),
        (weight.removeprefix("model."), good[weight], "under two names"),
        ("model.norm.weight", None, "lacks"),
        ("model.norm.weight", ones[:5, 0], r"is \[5\], but"),
        (embedding, good[embedding].to(torch.float8_e4m3fn), "Embedding"),
    ]:
        checkpoints.edit_tensors(tmp_path, {key: tensor})
        with pytest.raises(ValueError, match=message) as caught:
            load()
        assert key in str(caught.value)
        checkpoints.edit_tensors(tmp_path, {key: good.get(key)})
    checkpoints.edit_tensors(tmp_path, {f"{DOWN}.weight_zero_point": 0 * ones})
    assert torch.equal(checkpoints.logits(load()), checkpoints.logits(saved))


@pytest.mark.parametrize(
    ("architecture", "layers", "message"),
    [
        ("GPT2LMHeadModel", "c_fc.weight", "Conv1D"),
        ("NomicBertModel", "Wqkv.weight", "split, join or reorder"),
        ("Qwen2ForCausalLM", "q_proj.weight", "tied"),
    ],
)
def test_layers_that_are_refused(load, torch, tmp_path, architecture, layers, message):
    checkpoints.write_fp8(checkpoints.tiny(architecture), tmp_path, layers)
    if message == "tied":
        checkpoints.edit_tensors(
            tmp_path, {"lm_head.weight": torch.ones(64, 128).to(torch.float8_e4m3fn)}
        )
    with pytest.raises(ValueError, match=f"weight is quantised, but .*{message}"):
        load()


def test_files_that_are_refused(saved, load, tmp_path):
    index, shard = tmp_path / "model.safetensors.index.json", tmp_path / "one.safetensors"
    (tmp_path / "model.safetensors").rename(shard)
    shutil.copy(shard, tmp_path / "two.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(FileNotFoundError, match="only safetensors"):
        load()
    for names, message in [
        (["cut.safetensors"], "cut.safetensors is truncated"),
        (["gone.safetensors"], "lacks gone.safetensors"),
        (["one.safetensors", "two.safetensors"], "in another shard"),
        (["../one.safetensors"], "no safetensors file in its folder"),
        (["..\\one.safetensors"], "no safetensors file in its folder"),
        ([str(shard)], "no safetensors file in its folder"),
        (["pytorch_model.bin"], "no safetensors file in its folder"),
    ]:
        index.write_text(json.dumps({"weight_map": dict(enumerate(names))}))
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            load()
    for text, message in [("{", "not a JSON object"), ("{}", "no weight_map")]:
        index.write_text(text)
        with pytest.raises(ValueError, match=message):
            load()
    with pytest.raises(FileNotFoundError, match=re.escape(f"{tmp_path / 'gone'} is not a folder")):
        load(tmp_path / "gone")


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"ltbind\[transformers\]"):
        ltbind.torch.from_pretrained(tmp_path)


def assert_both_read_it_back(model, folder):
    """ltbind reads the saved model bit for bit, and transformers within rounding."""
    ltbind.torch.save_pretrained(model, folder)
    ours = ltbind.torch.from_pretrained(folder, model.device)
    assert formats(ours) == formats(model) and not ours.training
    assert ours.state_dict().keys() == model.state_dict().keys()
    expected = checkpoints.logits(model)
    assert checkpoints.logits(ours).equal(expected)

    pytest.importorskip("compressed_tensors")
    theirs, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert checkpoints.distance(checkpoints.logits(theirs), expected) < ROUNDING
    plain = ltbind.torch.restore(ours)
    for name in formats(model):
        # They round scales to the model's dtype.
        assert checkpoints.distance(weight_of(theirs, name), weight_of(plain, name)) < 2**-7


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read_back(device, tmp_path, format):
    model = ltbind.torch.convert(checkpoints.tiny("Qwen2ForCausalLM").to(device), format)
    assert_both_read_it_back(model, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        ("BertForSequenceClassification", "float32"),
        ("T5ForConditionalGeneration", "bfloat16"),
        ("GPTNeoXForCausalLM", "float16"),
        ("NomicBertModel", "bfloat16"),
        ("MixtralForCausalLM", "bfloat16"),
    ],
)
def test_other_architectures_are_read_back(torch, device, tmp_path, architecture, dtype):
    model = ltbind.torch.convert(
        checkpoints.tiny(architecture, getattr(torch, dtype)).to(device), "fp8"
    )
    assert_both_read_it_back(model, tmp_path)


def test_mixed_and_calibrated_layers_are_read_back(torch, device, tmp_path):
    model = checkpoints.tiny().to(device)
    ltbind.torch.convert(model.model.layers[0].mlp, "int8-weight")
    ltbind.torch.convert(model, "fp8", skip=["*.o_proj", "*.mlp.*"])
    model.model.layers[0].self_attn.q_proj.input_scale = torch.tensor([1 / 32], device=device)
    assert_both_read_it_back(model, tmp_path)


def test_partial_blocks_are_saved_with_a_warning(load, device, tmp_path):
    model = checkpoints.tiny("BertForSequenceClassification").to(device)
    with pytest.warns(UserWarning, match="transformers cannot.*0.output.dense"):
        ltbind.torch.save_pretrained(ltbind.torch.convert(model, "fp8-block"), tmp_path)
    assert checkpoints.logits(load()).equal(checkpoints.logits(model))


def test_saving_replaces_only_the_old_checkpoint(load, tmp_path):
    checkpoints.write_modelopt(checkpoints.tiny(), tmp_path, "FP8")
    model = load()
    expected = checkpoints.logits(model)
    for name in ("tokenizer.json", "model-00001-of-00002.safetensors"):
        (tmp_path / name).write_text("{}")
    ltbind.torch.save_pretrained(model, tmp_path)
    names = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert {file.name for file in tmp_path.iterdir()} == names
    assert checkpoints.logits(load()).equal(expected) and checkpoints.logits(model).equal(expected)


def test_a_failed_save_leaves_the_folder_as_it_was(saved, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, **options):
        raise OSError("No space left on device")

    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        ltbind.torch.save_pretrained(saved, tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_models_that_are_not_saved(torch, device, tmp_path):
    convert = ltbind.torch.convert
    adapted = convert(checkpoints.tiny().to(device), "fp8")
    adapted.model.layers[0].mlp.adapter = torch.nn.Linear(2, 2)
    for model, message in [
        (torch.nn.Linear(2, 2), "takes a transformers model"),
        (checkpoints.tiny(), "no quantised layer"),
        (convert(checkpoints.tiny().to(device), "fp8", train=True), "train=True"),
        (convert(checkpoints.tiny("GPT2LMHeadModel").to(device), "fp8"), "c_attn was a Conv1D"),
        (adapted, "no place for .*adapter"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ltbind.torch.save_pretrained(model, tmp_path / "new")
    assert list(tmp_path.iterdir()) == []
