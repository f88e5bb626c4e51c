"""Checkpoints as they are published: older keys, other names, and tensors that no layer uses."""

import json
import time

import pytest
import torch
import transformers

from ltbind.torch import convert, from_pretrained, save_pretrained
from ltbind.torch._formats import FORMATS
from tests.torch import checkpoints, tiny
from tests.torch.checkpoints import (
    DECODER,
    distance,
    edit_config,
    edit_json,
    edit_tensors,
    logits,
    scheme,
    stored,
)
from tests.torch.mixtures import mixture
from tests.torch.tiny import assert_same_bits

DOWN = "model.layers.0.mlp.down_proj"
GROUPS = {"config_groups": scheme("float", "channel", "token"), "ignore": ["lm_head"]}
COMPRESSED = {"quant_method": "compressed-tensors", **GROUPS}


def write(model, folder, format="fp8", layers="_proj.weight", scale="weight_scale", **config):
    """Save with some layers in 8 bits, and with these entries in the config."""
    model.save_pretrained(folder)
    changes = {}
    for key, weight in stored(folder).items():
        if key.endswith(layers) and "layers." in key:
            scale_key = key.replace(".weight", f".{scale}")
            changes[key], changes[scale_key], _ = FORMATS[format].quantized(weight)
    edit_tensors(folder, changes)
    edit_config(folder, **config)
    return changes


def vision_model(name):
    """A Llava or a Qwen3-VL, whose config has a part for the text and one for the pictures."""
    text = {**DECODER, "model_type": "llama"}
    vision = {"hidden_size": 32, "intermediate_size": 32}
    if name == "LlavaForConditionalGeneration":
        vision |= {
            "model_type": "clip_vision_model",
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        vision |= {"image_size": 28, "patch_size": 14}
    else:
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]}
        text = {**DECODER, "head_dim": 64, "rope_parameters": rope}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
    kind = getattr(transformers, name)
    config = kind.config_class(text_config=text, vision_config=vision)
    return kind._from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.parametrize(
    "config",
    [
        {"compression_config": COMPRESSED},
        {
            "compression_config": {
                "quant_method": "compressed-tensors",
                "quantization_config": GROUPS,
            }
        },
        {"quantization_config": None, "compression_config": COMPRESSED},
        {"quantization_config": GROUPS},
        {"quantization_config": {"config_groups": {"FP8_DYNAMIC": ["Linear"]}}},
        {"quantization_config": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}},
        {"quantization_config": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}},
    ],
)
def test_other_spellings_of_one_scheme(device, tmp_path, config):
    write(checkpoints.tiny(), tmp_path, **config)
    expected = convert(checkpoints.tiny()).to(device)
    assert logits(from_pretrained(tmp_path, device)).equal(logits(expected))


def test_a_config_without_a_method_beside_modelopt_s_own(tmp_path):
    checkpoints.write_modelopt(checkpoints.tiny(), tmp_path, "FP8")
    settings = {"ignore": ["lm_head"], "producer": {"name": "modelopt"}}
    edit_config(tmp_path, quantization_config=settings)
    assert from_pretrained(tmp_path, "cpu").get_submodule(DOWN).format == "fp8-tensor"


@pytest.mark.parametrize("stated", ["dtype", "torch_dtype", None])
def test_a_dtype_that_only_the_text_model_or_the_tensors_have(tmp_path, stated):
    def move(config):
        del config["dtype"]
        config["text_config"].pop("dtype", None)
        config["text_config"] |= {"quantization_config": COMPRESSED}
        if stated:
            config["text_config"][stated] = "float16"

    write(vision_model("Qwen3VLForConditionalGeneration"), tmp_path)
    edit_json(tmp_path / "config.json", move)
    model = from_pretrained(tmp_path, "cpu")
    dtypes = {x.dtype for x in model.parameters() if x.is_floating_point()}
    assert dtypes == {torch.float16 if stated else torch.bfloat16} == {model.dtype}


def test_scales_of_attention_are_reported_as_unused(device, tmp_path):
    attention = {"targets": ["LlamaAttention"], "weights": None}
    attention["input_activations"] = {"type": "float", "strategy": "tensor"}
    groups = {"attention": attention, **GROUPS["config_groups"]}
    write(checkpoints.tiny(), tmp_path, quantization_config=COMPRESSED | {"config_groups": groups})
    names = ("q_scale", "k_scale", "v_scale", "k_zero_point", "attn.prob_scale")
    edit_tensors(tmp_path, {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in names})
    with pytest.warns(UserWarning, match="nor is attention.*prob_scale"):
        model = from_pretrained(tmp_path, device)
    assert logits(model).equal(logits(convert(checkpoints.tiny()).to(device)))


def test_tensors_that_the_model_does_not_use_are_no_damage(device, tmp_path):
    settings = {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head"]}
    written = write(checkpoints.tiny(), tmp_path, quantization_config=settings)
    extras = {key.replace("layers.0", "layers.1"): tensor for key, tensor in written.items()}
    extras["mtp.experts.weight"] = torch.zeros(4, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    for role in ("input_scale", "input_scale_ub", "output_scale", "weight_quantizer._amax"):
        extras[f"{DOWN}.{role}"] = torch.ones(1)
    extras |= {"lm_head.weight_scale": torch.ones(1), "value_head.weight": torch.ones(1, 128)}
    edit_tensors(tmp_path, extras)
    model, report = from_pretrained(tmp_path, device, output_loading_info=True)
    assert set(report["unexpected_keys"]) == extras.keys()
    assert logits(model).equal(logits(convert(checkpoints.tiny()).to(device)))


@pytest.mark.parametrize("role", ["0.w1.pre_quant_scale", "3.w2.weight_offset"])
def test_what_would_change_an_expert_is_refused(tmp_path, role):
    save_pretrained(convert(mixture("mixtral", "cpu")), tmp_path)
    key = f"model.layers.0.block_sparse_moe.experts.{role}"
    edit_tensors(tmp_path, {key: torch.ones(128)})
    with pytest.raises(ValueError, match=f"no place for {key}, which would change"):
        from_pretrained(tmp_path, "cpu")


def test_deepseek_v4_with_its_own_names_and_its_grouped_projection(device, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1, "head_dim": 128}
    sizes |= {"num_attention_heads": 2, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2}
    sizes |= {"moe_intermediate_size": 128, "n_routed_experts": 2, "num_experts_per_tok": 2}
    sizes |= {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    config = transformers.DeepseekV4Config(**sizes)
    original = transformers.DeepseekV4ForCausalLM._from_config(config, dtype=torch.bfloat16)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    layers = tuple(
        f".{x}.weight" for x in ("wq_a", "wq_b", "wkv", "wo_a", "wo_b", "w1", "w2", "w3")
    )
    write(original, tmp_path, "fp8-block", layers, "scale", quantization_config=settings)
    assert any(key.endswith("attn.wo_a.scale") for key in stored(tmp_path))
    # transformers 5.17 runs this architecture in no other dtype, quantised or not.
    model = from_pretrained(tmp_path, device, dtype=torch.float32)
    ours, theirs = (each.model.layers[0] for each in (model, original))
    assert ours.self_attn.o_b_proj.format == ours.mlp.experts.format == "fp8-block"
    assert type(ours.self_attn.o_a_proj) is type(theirs.self_attn.o_a_proj)
    widened = ours.self_attn.o_a_proj.weight.data.cpu()
    assert 0 < distance(widened, theirs.self_attn.o_a_proj.weight.data) < 0.03
    assert distance(logits(model), logits(original.float().eval())) < 0.1


@pytest.mark.parametrize(
    "make",
    [
        lambda: vision_model("LlavaForConditionalGeneration"),
        lambda: mixture("mixtral", "cpu"),
        lambda: checkpoints.tiny("GPTNeoXForCausalLM"),
    ],
)
def test_a_saved_model_has_its_publisher_s_names(tmp_path, make):
    model = make()
    model.save_pretrained(tmp_path / "plain")
    names = stored(tmp_path / "plain").keys()
    assert names != model.state_dict().keys()
    save_pretrained(convert(model), tmp_path / "first")
    loaded = from_pretrained(tmp_path / "first", "cpu")
    save_pretrained(loaded, tmp_path / "second")
    assert_same_bits(loaded, model)
    for folder in ("first", "second"):
        assert {key.removesuffix("_scale") for key in stored(tmp_path / folder)} == names


def test_the_model_s_own_names_stay_if_it_was_loaded_with_them(tmp_path):
    model = checkpoints.tiny("GPTNeoXForCausalLM")
    model.save_pretrained(tmp_path, save_original_format=False)
    save_pretrained(convert(type(model).from_pretrained(tmp_path)), tmp_path / "fp8")
    names = {key.removesuffix("_scale") for key in stored(tmp_path / "fp8")}
    assert names == model.state_dict().keys()


def test_a_model_that_was_cast_loads_with_its_buffers_as_they_were(device, tmp_path):
    model = convert(tiny.llama(device))
    save_pretrained(model, tmp_path)
    assert logits(from_pretrained(tmp_path, device)).equal(logits(model))
    other = from_pretrained(tmp_path, device, dtype=torch.float16)
    assert other.model.rotary_emb.inv_freq.dtype is torch.float32


def test_a_first_parameter_in_float32_does_not_become_the_model_s_dtype(tmp_path):
    model = convert(tiny.llama())
    model.model.embed_tokens.float()
    save_pretrained(model, tmp_path)
    assert from_pretrained(tmp_path, "cpu").get_submodule(DOWN).weight.dtype is torch.bfloat16


def test_what_the_model_computes_is_not_missed(tmp_path):
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "vocab_size": 64}
    ends = {"pad_token_id": 0, "decoder_start_token_id": 0}
    config = transformers.MarianConfig(**sizes, **ends, encoder_layers=1, decoder_layers=1)
    model = convert(transformers.MarianMTModel(config))
    save_pretrained(model, tmp_path)
    loaded = from_pretrained(tmp_path, "cpu")
    assert_same_bits(loaded, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000.*far fewer layers"),
        ({"text_config": {"n_layer": 10**6}}, "n_layer=1000000"),
        ({"num_local_experts": 10**9}, "num_local_experts=1000000000.*far fewer experts"),
        ({"num_hidden_layers": 100}, r"lacks model\.layers\.1\."),
        ({"num_local_experts": 400}, r"calls for \[400, 128\]"),
        ({"vocab_size": 10**12}, r"calls for \[1000000000000, 128\]"),
        ({"intermediate_size": 10**10}, r"calls for .* \[10000000000, 128\]|lacks"),
        ({"x": json.loads("[" * 200 + "]" * 200)}, "nested over 32 levels"),
    ],
)
def test_an_absurd_config_is_refused_at_once(tmp_path, change, message):
    save_pretrained(convert(mixture("mixtral", "cpu")), tmp_path)
    edit_config(tmp_path, **change)
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, "cpu")
    assert time.process_time() - start < 10


@pytest.fixture
def saved(tmp_path):
    model = convert(checkpoints.tiny())
    save_pretrained(model, tmp_path)
    return model


def test_the_host_s_options(saved, tmp_path):
    options = {"dtype": "float16", "attn_implementation": "eager", "use_cache": False}
    options |= {"token": False, "local_files_only": True, "trust_remote_code": True}
    model = from_pretrained(tmp_path.parent, device_map="cpu", subfolder=tmp_path.name, **options)
    assert model.dtype is torch.float16 and model.get_submodule(DOWN).weight.dtype is torch.float16
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.device.type == "cpu" and model.name_or_path == str(tmp_path.parent)
    (tmp_path / "model.safetensors").rename(tmp_path / "model.small.safetensors")
    config = transformers.AutoConfig.from_pretrained(tmp_path, rms_norm_eps=0.5)
    model = from_pretrained(tmp_path, "cpu", variant="small", config=config)
    assert model.config.rms_norm_eps == 0.5


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"revison": "main"}, TypeError, "revison"),
        ({"dtype": torch.int8}, ValueError, "dtype is torch.int8"),
        ({"use_safetensors": False}, ValueError, "only safetensors"),
        ({"state_dict": {}}, TypeError, "no state_dict"),
        ({"config": "elsewhere"}, TypeError, "must be a transformers config"),
    ],
)
def test_options_that_are_refused(saved, tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        from_pretrained(tmp_path, "cpu", **options)


def test_a_revision_is_pinned(tmp_path):
    """In a cache of the Hub's, which has two commits of a model."""
    repository, commits = tmp_path / "models--someone--tiny", {"fp8": "a" * 40, "int8": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for (format, commit), branch in zip(commits.items(), ("main", "older"), strict=True):
        save_pretrained(convert(checkpoints.tiny(), format), repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    for revision, format in [(None, "fp8"), ("older", "int8"), (commits["int8"], "int8")]:
        options = {"revision": revision, "cache_dir": tmp_path, "local_files_only": True}
        model = from_pretrained("someone/tiny", "cpu", **options)
        assert model.get_submodule(DOWN).format == format


def test_a_config_as_an_editor_on_windows_saves_it(saved, tmp_path):
    path = tmp_path / "config.json"
    text = path.read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode())
    assert from_pretrained(tmp_path, "cpu").get_submodule(DOWN).format == "fp8"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding)
        with pytest.raises(ValueError, match="byte order mark"):
            from_pretrained(tmp_path, "cpu")
