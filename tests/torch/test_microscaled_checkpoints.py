"""Checkpoints in MXFP8, MXFP4 and NVFP4: other writers' files, and ours before other readers."""

import copy
import json

import pytest
import torch
import transformers

import ltbind.testing
from ltbind.torch import (
    QuantizationConfig,
    convert,
    from_pretrained,
    plain_state,
    restore,
    save_pretrained,
)
from tests.torch import checkpoints, microscaled, tiny
from tests.torch.checkpoints import distance, edit_config, edit_json, edit_tensors, logits, stored
from tests.torch.microscaled import FP8, write_gpt_oss, write_modelopt
from tests.torch.mixtures import experts_of, mixture, routed
from tests.torch.tiny import MICROSCALED, assert_same_bits, assert_same_numbers, error

DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.block_sparse_moe.experts"  # as Mixtral's are stored
BFLOAT16 = 2**-8  # one rounding


def formats(model):
    return [module.format for module in model.modules() if "format" in vars(module)]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def without_ltbind(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    logits(model)  # which has it decompress the weights
    return model


def assert_same_weights(ours, theirs):
    """compressed-tensors rounds the product of the scales, and then the weight."""
    layers = [name for name, module in ours.named_modules() if "format" in vars(module)]
    assert layers
    for name in layers:
        found, expected = (model.get_submodule(name).weight.cpu() for model in (ours, theirs))
        torch.testing.assert_close(found, expected.detach(), rtol=3 * BFLOAT16, atol=0)


def assert_is_never_misread(folder, ours):
    """In either of its modes, transformers fails or gets the weights."""
    expected = restore(copy.deepcopy(ours)).state_dict()
    for dequantize in (False, True):
        config = transformers.CompressedTensorsConfig(dequantize=dequantize)
        try:
            theirs = type(ours).from_pretrained(folder, quantization_config=config)
            logits(theirs)
        except (RuntimeError, AttributeError):
            continue
        found = theirs.state_dict()
        for key, weight in expected.items():
            torch.testing.assert_close(found[key], weight, rtol=3 * BFLOAT16, atol=0)


def unlike_experts():
    """No two projections have the same global scale."""
    model = mixture("mixtral", "cpu")
    with torch.no_grad():
        experts_of(model).gate_up_proj[:, :256] *= 3
        for weight in experts_of(model).parameters():
            weight *= torch.linspace(0.5, 1.5, 4)[:, None, None]
    return model


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("NVFP4", "nvfp4-weight"),
        ("NVFP4A16", "nvfp4-weight"),
        ("MXFP4", "mxfp4-weight"),
        ("MXFP4A16", "mxfp4-weight"),
        ("MXFP8", "mxfp8-weight"),
        ("MXFP8A16", "mxfp8-weight"),
    ],
)
def test_files_by_compressed_tensors(emulated, tmp_path, preset, format):
    checkpoints.write_compressed_tensors(checkpoints.tiny(), tmp_path, preset)
    model, tensors = from_pretrained(tmp_path, "cpu"), stored(tmp_path)
    assert formats(model) == [format] * 7
    layer = model.get_submodule(DOWN)
    values = tensors[f"{DOWN}.weight" if "8" in format else f"{DOWN}.weight_packed"]
    assert torch.equal(layer.weight_values, values.view(torch.uint8))
    assert torch.equal(layer.weight_scale, tensors[f"{DOWN}.weight_scale"].view(torch.uint8))
    assert layer.input_scale == (
        1 / tensors[f"{DOWN}.input_global_scale"] if preset == "NVFP4" else None
    )
    theirs = without_ltbind(tmp_path)
    assert_same_weights(model, theirs)
    if preset.endswith("A16"):
        assert distance(logits(model), logits(theirs)) < 0.02


def test_compressed_tensors_with_fp8_attention(device, tmp_path):
    groups = {"FP8_DYNAMIC": ["re:.*self_attn.*_proj"], "NVFP4A16": ["re:.*mlp.*_proj"]}
    checkpoints.write_compressed_tensors(checkpoints.tiny(), tmp_path, groups)
    assert config_of(tmp_path)["format"] == "mixed-precision"
    model, theirs = from_pretrained(tmp_path, device), without_ltbind(tmp_path)
    assert formats(model) == ["fp8"] * 4 + ["nvfp4-weight"] * 3
    assert distance(logits(model), logits(theirs)) < 0.05
    save_pretrained(model, tmp_path)
    assert_same_bits(from_pretrained(tmp_path, device), model)
    assert_same_weights(model, without_ltbind(tmp_path))


@pytest.mark.parametrize(
    ("algorithm", "format"),
    [
        ("NVFP4", "nvfp4"),
        ("NVFP4", "nvfp4-weight"),
        ("W4A16_NVFP4", "nvfp4-weight"),
        ("MXFP4", "mxfp4-weight"),
        ("W4A16_MXFP4", "mxfp4-weight"),
        ("MXFP8", "mxfp8"),
        ("MXFP8", "mxfp8-weight"),
    ],
)
def test_files_as_modelopt_writes_them(device, tmp_path, algorithm, format):
    reference = checkpoints.tiny()
    weights = write_modelopt(reference, tmp_path, algorithm)
    reference.load_state_dict(weights, strict=False)
    model = from_pretrained(tmp_path, device, quantization_config=QuantizationConfig(format))
    assert formats(model) == [format] * 7
    for key, weight in weights.items():
        found = model.get_submodule(key.removesuffix(".weight")).weight
        torch.testing.assert_close(found.cpu().double(), weight, rtol=BFLOAT16, atol=0)
    assert model.get_submodule(DOWN).input_scale == stored(tmp_path).get(f"{DOWN}.input_scale")
    rounding_of_inputs = {"nvfp4": 0.25, "mxfp8": 0.08}.get(format, 0.02)
    assert distance(logits(model), logits(reference)) < rounding_of_inputs


@pytest.mark.parametrize(
    ("setting", "named", "ending"),
    [
        ({"capability": (8, 0)}, None, "-weight"),
        ({"capability": (9, 0)}, None, "-weight"),
        ({"capability": (9, 0)}, "", ""),
        ({"capability": (10, 0)}, None, ""),
        ({"capability": (10, 0)}, "-weight", "-weight"),
        ({"capability": (12, 0), "cublaslt": "12.8.3"}, None, "-weight"),
    ],
)
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8"])
def test_the_card_chooses_unless_the_user_does(tmp_path, kind, setting, named, ending):
    write_modelopt(checkpoints.tiny(), tmp_path, kind.upper())
    config = None if named is None else QuantizationConfig(kind + named)
    with ltbind.testing.emulate(**setting):
        model = from_pretrained(tmp_path, "cpu", quantization_config=config)
    assert formats(model) == [kind + ending] * 7


def test_experts_are_weight_only_also_on_blackwell(tmp_path):
    write_modelopt(mixture("mixtral", "cpu"), tmp_path, "NVFP4")
    with ltbind.testing.emulate(capability=(10, 0)):
        assert formats(from_pretrained(tmp_path, "cpu")) == ["nvfp4"] * 4 + ["nvfp4-weight"]


@pytest.mark.filterwarnings("ignore:ltbind can run this checkpoint")
def test_an_expert_that_the_calibration_missed_loads_and_is_saved(emulated, tmp_path):
    write_modelopt(mixture("qwen3_moe", "cpu"), tmp_path, "NVFP4")
    edit_tensors(tmp_path, {"model.layers.0.mlp.experts.10.up_proj.input_scale": torch.tensor(0.0)})
    model = from_pretrained(tmp_path, "cpu")
    assert (experts_of(model).gate_up_proj_input_scale == 0).nonzero().tolist() == [[10, 1]]
    save_pretrained(model, tmp_path)
    assert distance(logits(from_pretrained(tmp_path, "cpu")), logits(model)) < 0.01


def test_a_real_card_chooses_by_its_capability(device, tmp_path):
    write_modelopt(checkpoints.tiny(), tmp_path, "NVFP4")
    is_blackwell = device == "cuda" and torch.cuda.get_device_capability() >= (10, 0)
    for options in ({"device": device}, {"device_map": "auto"}, {"device_map": {"": device}}):
        model = from_pretrained(tmp_path, **options)
        assert formats(model) == ["nvfp4" if is_blackwell else "nvfp4-weight"] * 7


def test_a_named_format_never_requantises(tmp_path):
    write_modelopt(checkpoints.tiny(), tmp_path, "NVFP4")
    for config in (
        QuantizationConfig("mxfp4-weight"),
        QuantizationConfig("fp8"),
        QuantizationConfig("nvfp4", skip="*.mlp"),
    ):
        with pytest.raises(ValueError, match="quantised already"):
            from_pretrained(tmp_path, "cpu", quantization_config=config)
    with pytest.raises(ValueError, match=r"quantised already.*ltbind\.torch\.from_pretrained"):
        transformers.LlamaForCausalLM.from_pretrained(
            tmp_path, quantization_config=QuantizationConfig("nvfp4")
        )


def test_modelopt_s_factors_are_saved_as_divisors(emulated, tmp_path):
    write_modelopt(checkpoints.tiny(), tmp_path, "NVFP4")
    model, before = from_pretrained(tmp_path, "cpu"), stored(tmp_path)
    assert formats(model) == ["nvfp4-weight"] * 7
    model.save_pretrained(tmp_path / "by-transformers")
    save_pretrained(model, tmp_path)
    assert not (tmp_path / "hf_quant_config.json").exists()
    for folder in (tmp_path, tmp_path / "by-transformers"):
        after = stored(folder)
        assert torch.equal(after[f"{DOWN}.weight_packed"], before[f"{DOWN}.weight"])
        assert after[f"{DOWN}.weight_global_scale"] == 1 / before[f"{DOWN}.weight_scale_2"]
        assert after[f"{DOWN}.input_global_scale"] == 1 / before[f"{DOWN}.input_scale"]
        (group,) = config_of(folder)["config_groups"].values()
        assert group["input_activations"]["dynamic"] == "local"
        assert_same_weights(model, without_ltbind(folder))


@pytest.mark.parametrize("format", MICROSCALED)
@pytest.mark.parametrize("way", ["convert", "while loading"])
def test_each_format_is_read_back(device, tmp_path, format, way):
    model, config = checkpoints.tiny("Qwen2ForCausalLM"), QuantizationConfig(format)
    if way == "convert":
        save_pretrained(convert(model.to(device), format), tmp_path)
    else:
        model.save_pretrained(tmp_path / "plain")
        model = from_pretrained(tmp_path / "plain", device, quantization_config=config)
        model.save_pretrained(tmp_path)
    ours = from_pretrained(tmp_path, device, quantization_config=config)
    assert_same_numbers(ours, model)
    assert torch.equal(logits(ours), logits(model))
    theirs = without_ltbind(tmp_path)
    assert_same_weights(model, theirs)
    rounding_of_inputs = {"nvfp4": 0.25, "mxfp8": 0.08}.get(format, 0.02)
    assert distance(logits(theirs), logits(model)) < rounding_of_inputs


def test_layers_that_a_server_fuses_share_their_global_scale(tmp_path):
    model = checkpoints.tiny()
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    attention.k_proj.weight.data *= 9
    mlp.gate_proj.weight.data /= 5
    convert(model, "nvfp4-weight")
    before = copy.deepcopy(model)
    save_pretrained(model, tmp_path)
    assert_same_bits(model, before)
    tensors = stored(tmp_path)
    for names in ("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up"):
        scales = {float(tensors[f"model.layers.0.{x}_proj.weight_global_scale"]) for x in names}
        assert len(scales) == 1
    assert_same_numbers(from_pretrained(tmp_path, "cpu"), model)
    assert_same_weights(model, without_ltbind(tmp_path))


def test_layers_too_unlike_to_share_it_are_saved_as_they_are(tmp_path):
    model = checkpoints.tiny()
    model.model.layers[0].mlp.gate_proj.weight.data /= 2**20
    with pytest.warns(UserWarning, match=r"gate_proj.*differ too much in size"):
        save_pretrained(convert(model, "nvfp4-weight"), tmp_path)
    assert_same_numbers(from_pretrained(tmp_path, "cpu"), model)


def test_nvfp4_without_an_input_scale_is_saved_as_weight_only(tmp_path):
    """Without a global scale, compressed-tensors would round small inputs to zero."""
    model = checkpoints.tiny()
    model.model.layers[0].post_attention_layernorm.weight.data /= 32
    model.get_submodule(DOWN).weight.data *= 1024
    save_pretrained(convert(model, "nvfp4"), tmp_path)
    assert distance(logits(without_ltbind(tmp_path)), logits(restore(model))) < 0.02


def test_a_layer_that_convert_leaves_is_widened(device, tmp_path):
    model = checkpoints.tiny()
    convert(model, "nvfp4-weight")
    convert(model.lm_head, "nvfp4-weight")
    save_pretrained(model, tmp_path)
    head = from_pretrained(tmp_path, device).lm_head
    assert type(head) is torch.nn.Linear and torch.equal(head.weight.cpu(), model.lm_head.weight)


def test_sizes_that_compressed_tensors_cannot_read_are_saved_with_a_warning(tmp_path):
    model = convert(checkpoints.tiny("BertForSequenceClassification"), "mxfp4-weight")
    with pytest.warns(UserWarning, match=r"transformers cannot.*output\.dense.*multiple of 32"):
        save_pretrained(model, tmp_path)
    assert_same_bits(from_pretrained(tmp_path, "cpu"), model)


@pytest.mark.parametrize("format", ["nvfp4", "nvfp4-weight"])
@pytest.mark.filterwarnings("ignore:ltbind can run this checkpoint")
def test_a_gate_and_its_up_keep_their_own_scales(device, tmp_path, format):
    """Beside FP8 attention."""
    reference, config = unlike_experts(), QuantizationConfig(format)
    weights = write_modelopt(reference, tmp_path, lambda x: "FP8" if "attn" in x else "NVFP4")
    before = stored(tmp_path)
    model = from_pretrained(tmp_path, device, quantization_config=config)
    assert formats(model) == ["fp8-tensor"] * 4 + [format]
    ours, theirs = experts_of(model), experts_of(reference).requires_grad_(False).to(device)
    for name, parts in (("gate_up_proj", ("w1", "w3")), ("down_proj", ("w2",))):
        for number in range(4):
            keys = [f"{EXPERTS}.{number}.{part}.weight" for part in parts]
            values = getattr(ours, f"{name}_values")[number]
            assert torch.equal(values.cpu(), torch.cat([before[key] for key in keys]))
            getattr(theirs, name)[number] = torch.cat([weights[key] for key in keys])
        found = getattr(ours, name).dequantize()
        torch.testing.assert_close(found, getattr(theirs, name), rtol=2**-7, atol=0)
    assert ours.gate_up_proj_global_scale.unique().numel() == 8
    x, *routing = routed(device, 9)
    for learns in (False, True):  # in one call, and in steps
        found = ours(x.requires_grad_(learns), *routing)
        assert error(found, theirs(x, *routing)) < (0.25 if format == "nvfp4" else 0.02)

    save_pretrained(model, tmp_path)
    after = stored(tmp_path)
    assert after[f"{EXPERTS}.2.w3.input_global_scale"] == 1 / before[f"{EXPERTS}.2.w3.input_scale"]
    again = from_pretrained(tmp_path, device, quantization_config=config)
    torch.testing.assert_close(plain_state(again), plain_state(model), rtol=2**-23, atol=0)

    fresh = convert(mixture("mixtral", device), format, skip="*.self_attn")
    experts_of(fresh).load_state_dict(ours.state_dict())
    assert_same_bits(experts_of(fresh), ours)
    assert not dict(restore(ours).named_buffers())


@pytest.mark.parametrize("format", MICROSCALED)
def test_compressed_tensors_reads_each_saved_expert(tmp_path, recwarn, format):
    model = convert(unlike_experts(), format)
    save_pretrained(model, tmp_path)
    warned = any("transformers cannot" in str(warning.message) for warning in recwarn)
    assert warned == (format != "mxfp4-weight")
    if warned:
        assert_is_never_misread(tmp_path, model)
    else:
        theirs = experts_of(without_ltbind(tmp_path))
        assert torch.equal(theirs.gate_up_proj.cpu(), experts_of(model).gate_up_proj)
    config = QuantizationConfig(format)
    assert_same_numbers(from_pretrained(tmp_path, "cpu", quantization_config=config), model)
    decompressed = microscaled.read_with_compressed_tensors(tmp_path)
    experts = experts_of(restore(model))
    for number in range(4):
        gate, up = experts.gate_up_proj[number].detach().chunk(2)
        for part, weight in {
            "w1": gate,
            "w3": up,
            "w2": experts.down_proj[number].detach(),
        }.items():
            found = decompressed[f"{EXPERTS}.{number}.{part}.weight"]
            torch.testing.assert_close(found, weight, rtol=3 * BFLOAT16, atol=0)


@pytest.mark.parametrize(
    ("attention", "others"), [("mxfp8", "fp8"), ("mxfp8-weight", "int8"), ("fp8-tensor", "mxfp8")]
)
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_mxfp8_beside_other_formats_is_never_misread(tmp_path, attention, others):
    model = convert(checkpoints.tiny(), attention, skip="*.mlp")
    save_pretrained(convert(model, others, skip="*.self_attn"), tmp_path)
    assert_same_weights(model, without_ltbind(tmp_path))
    assert_is_never_misread(tmp_path, model)
    found = microscaled.read_with_compressed_tensors(tmp_path)
    for key, weight in restore(model).state_dict().items():
        torch.testing.assert_close(found[key], weight, rtol=3 * BFLOAT16, atol=0)


@pytest.mark.parametrize("format", ["nvfp4-weight", "mxfp4-weight"])
def test_experts_in_16_bits_are_read_beside_4_bits(tmp_path, format):
    model = convert(mixture("mixtral", "cpu"), format, skip="*.experts")
    save_pretrained(model, tmp_path)
    assert_same_numbers(from_pretrained(tmp_path, "cpu"), model)
    theirs = without_ltbind(tmp_path)
    assert_same_weights(model, theirs)
    assert_same_bits(experts_of(theirs), experts_of(model))


@pytest.mark.filterwarnings("ignore:ltbind can run this checkpoint")
def test_global_scales_that_no_checkpoint_can_hold_are_refused(tmp_path):
    model = convert(mixture("mixtral", "cpu"), "nvfp4")
    experts_of(model).down_proj_global_scale[1, 5] *= 2
    with pytest.raises(ValueError, match="down_proj_global_scale differs within one projection"):
        save_pretrained(model, tmp_path)


def gpt_oss(width):
    sizes = {"vocab_size": 96, "hidden_size": 96, "intermediate_size": width, "head_dim": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.GptOssConfig(**sizes, num_local_experts=4, num_experts_per_tok=4)
    model = transformers.GptOssForCausalLM(config).bfloat16()
    for parameter in experts_of(model).parameters():
        torch.nn.init.normal_(parameter, std=0.5)  # so that the gate's limit of 7 is reached
    return model


@pytest.mark.parametrize("width", [96, 160])  # the published stacks are square
def test_gpt_oss_is_what_transformers_dequantises(device, tmp_path, width):
    write_gpt_oss(gpt_oss(width), tmp_path)
    model = from_pretrained(tmp_path, device)
    assert formats(model) == ["mxfp4-weight"]
    theirs = transformers.GptOssForCausalLM.from_pretrained(
        tmp_path,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        experts_implementation="eager",
        device_map=device,
    )
    ours = experts_of(model)
    assert ours.gate_up_proj_values.shape == (4, 2 * width, 48)
    for name, expected in experts_of(theirs).named_parameters():
        assert torch.equal(getattr(ours, name), expected), name
    x, *routing = routed(device, 9)
    assert error(ours(x[:, :96], *routing), experts_of(theirs)(x[:, :96], *routing)) < 0.02
    assert distance(logits(model), logits(theirs)) < 0.02
    with pytest.raises(ValueError, match="save the model's state_dict"):
        save_pretrained(model, tmp_path / "saved")


def assert_each_is_refused(folder, cases):
    good = {key: tensor.clone() for key, tensor in stored(folder).items()}
    for key, change, message in cases:
        edit_tensors(folder, {key: change(good.get(key))})
        with pytest.raises(ValueError, match=message):
            from_pretrained(folder, "cpu")
        edit_tensors(folder, {key: good.get(key)})


def filled(byte):
    return lambda tensor: torch.full(tensor.shape, byte, dtype=torch.uint8).view(tensor.dtype)


def test_damaged_nvfp4_is_refused(emulated, tmp_path):
    write_modelopt(checkpoints.tiny(), tmp_path, "NVFP4")
    weight, whole = f"{DOWN}.weight", f"{DOWN}.weight_global_scale"
    cases = [
        (f"{weight}_scale_2", lambda _: None, "lacks .*weight_scale_2"),
        (f"{weight}_scale_2", lambda x: -x, "weight_scale_2 holds -"),
        (f"{weight}_scale_2", lambda x: x.expand(128), r"weight_scale_2 is .* \[128\]"),
        (f"{weight}_scale", lambda _: None, "lacks .*weight_scale"),
        (f"{weight}_scale", filled(0x7F), "weight_scale holds nan"),
        (f"{weight}_scale", filled(0xB8), "weight_scale holds -1.0"),
        (f"{weight}_scale", lambda x: x.float(), "weight_scale is torch.float32"),
        (f"{weight}_scale", lambda x: x[:, :8], r"weight_scale is .* \[128, 8\]"),
        (weight, lambda x: x[:, :64], r"weight is \[128, 128\], but .* \[128, 256\]"),
        (weight, lambda x: x.repeat(1, 2).view(FP8), "weight is torch.float8_e4m3fn"),
        (f"{DOWN}.input_scale", lambda _: None, "lacks .*input_scale"),
        (f"{DOWN}.pre_quant_scale", lambda _: torch.ones(256), "no place for .*pre_quant_scale"),
        (whole, lambda _: torch.ones(1), "no place for .*weight_global_scale"),
        (f"{weight}_packed", lambda _: torch.ones(128, 128).byte(), "under two names"),
    ]
    assert_each_is_refused(tmp_path, cases)
    save_pretrained(from_pretrained(tmp_path, "cpu"), tmp_path)
    cases = [
        (whole, lambda x: 0 * x, "weight_global_scale holds 0.0"),
        (whole, lambda x: x / 0, "weight_global_scale holds inf"),
        (f"{weight}_packed", lambda _: None, "lacks"),
    ]
    assert_each_is_refused(tmp_path, cases)


def test_damaged_gpt_oss_is_refused(tmp_path):
    write_gpt_oss(gpt_oss(160), tmp_path)
    down = "model.layers.0.mlp.experts.down_proj"
    cases = [
        (f"{down}_scales", lambda _: None, "lacks .*down_proj_scales"),
        (f"{down}_scales", filled(255), "down_proj_scale holds nan"),
        (f"{down}_scales", lambda x: x[:3], r"down_proj_scale is .* \[3, 96, 5\]"),
        (f"{down}_blocks", lambda x: x[:, :, :3], r"down_proj is .* \[4, 96, 48\], but .* 80\]"),
        (f"{down}_blocks", lambda _: None, "not its down_proj"),
        (f"{down}_bias", lambda _: None, "lacks .*down_proj_bias"),
    ]
    assert_each_is_refused(tmp_path, cases)


def test_a_stack_in_another_layout_is_refused(tmp_path):
    write_gpt_oss(gpt_oss(96), tmp_path)
    down, tensors = "model.layers.0.mlp.experts.down_proj", stored(tmp_path)
    changes = {down: tensors[f"{down}_blocks"].flatten(-2), f"{down}_blocks": None}
    changes |= {f"{down}_weight_scale": tensors[f"{down}_scales"], f"{down}_scales": None}
    edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match="down_proj holds all experts in MXFP4"):
        from_pretrained(tmp_path, "cpu")


def test_other_schemes_of_4_bits_are_refused_by_name(tmp_path):
    checkpoints.write_compressed_tensors(checkpoints.tiny(), tmp_path, "NVFP4")
    good = config_of(tmp_path)

    def group(**changes):
        (own,) = good["config_groups"].values()
        changed = own | {key: own[key] | change for key, change in changes.items()}
        return good | {"config_groups": {"group_0": changed}}

    def modelopt(algorithm, **others):
        return {"quant_method": "modelopt", "quant_algo": algorithm, **others}

    fp8 = {"num_bits": 8, "strategy": "token", "group_size": None}
    for settings, message in [
        ({"quant_method": "gptq", "bits": 4}, "quant_method='gptq'"),
        ({"quant_method": "awq", "bits": 4}, "quant_method='awq'"),
        ({"quant_method": "gguf"}, "quant_method='gguf'"),
        (modelopt("NVFP4_AWQ"), "quant_algo='NVFP4_AWQ'"),
        (modelopt("W4A8_NVFP4_FP8"), "quant_algo='W4A8_NVFP4_FP8'"),
        (modelopt("NVFP4", group_size=32), "group_size=32"),
        (modelopt("MIXED_PRECISION"), "malformed.*quantized_layers"),
        (
            modelopt("MIXED_PRECISION", quantized_layers={DOWN: {"quant_algo": "W4A8_AWQ"}}),
            "down_proj.quant_algo='W4A8_AWQ'",
        ),
        (modelopt("MXFP4"), "weight_scale is torch.float8_e4m3fn"),
        (group(weights={"type": "int"}), "num_bits=4 with type='int'"),
        (group(weights={"group_size": 64}), "group_size=64"),
        (group(weights={"num_bits": 6}), "num_bits=6"),
        (group(weights={"scale_dtype": "torch.float16"}), "scale_dtype='torch.float16'"),
        (group(weights={"strategy": "group"}), "nvfp4 weights with group scales"),
        (group(weights={"symmetric": False}), "zero points"),
        (group(input_activations=fp8), "type='float' beside weights of type 'nvfp4'"),
    ]:
        edit_config(tmp_path, quantization_config=settings)
        with pytest.raises(ValueError, match=message):
            from_pretrained(tmp_path, "cpu")


def test_mixed_layers_that_only_modelopt_s_own_file_lists(emulated, tmp_path):
    write_modelopt(checkpoints.tiny(), tmp_path, lambda x: "MXFP8" if "attn" in x else "MXFP4")
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    edit_config(tmp_path, quantization_config=settings)
    assert formats(from_pretrained(tmp_path, "cpu")) == ["mxfp8-weight"] * 4 + ["mxfp4-weight"] * 3
    edit_json(
        tmp_path / "hf_quant_config.json",
        lambda config: config["quantization"]["quantized_layers"].pop(DOWN),
    )
    with pytest.raises(ValueError, match=r"down_proj is quantised, but the config does not target"):
        from_pretrained(tmp_path, "cpu")


@pytest.mark.parametrize(
    "stated",
    [
        None,
        {"quant_method": "modelopt"},
        {"quant_method": "modelopt_fp4"},
        {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"},
    ],
)
def test_modelopt_under_a_server_s_name(emulated, tmp_path, stated):
    write_modelopt(checkpoints.tiny(), tmp_path, "NVFP4")
    edit_json(tmp_path / "hf_quant_config.json", lambda x: x.update(quant_method="modelopt_fp4"))
    edit_config(tmp_path, quantization_config=stated)
    assert formats(from_pretrained(tmp_path, "cpu")) == ["nvfp4-weight"] * 7


def test_mixed_layers_may_list_each_expert(emulated, tmp_path):
    write_modelopt(mixture("mixtral", "cpu"), tmp_path, lambda x: "FP8" if "attn" in x else "NVFP4")
    by_module = from_pretrained(tmp_path, "cpu")

    def spell_out(config):
        layers = config["quantization"]["quantized_layers"]
        names = [f"{EXPERTS}.{number}.w{part}" for number in range(4) for part in (1, 2, 3)]
        layers |= dict.fromkeys(names, layers.pop(EXPERTS))

    edit_json(tmp_path / "hf_quant_config.json", spell_out)
    assert_same_bits(from_pretrained(tmp_path, "cpu"), by_module)


def test_a_device_map_counts_4_bits_and_the_disk_holds_them(device, tmp_path):
    model = convert(tiny.llama(device), "nvfp4-weight")
    save_pretrained(model, tmp_path / "saved")
    places = {"model": "disk", "lm_head": 0 if device == "cuda" else "cpu"}
    loaded = from_pretrained(
        tmp_path / "saved", device_map=places, offload_folder=tmp_path / "disk"
    )
    assert loaded.get_submodule(DOWN).weight_values.is_meta
    ids = tiny.tokens(device)
    assert torch.equal(loaded(ids).logits, model(ids).logits)

    size = sum(x.nbytes for x in plain_state(model).values())
    room = {0 if device == "cuda" else "cpu": int(1.5 * size)}  # too little for 8 bits
    loaded = from_pretrained(tmp_path / "saved", max_memory=room)
    assert not any(x.is_meta for x in loaded.parameters())
