"""diffusers' models: converted, offloaded, adapted, saved and loaded."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from safetensors.torch import save_file

from ltbind.torch import (
    Linear,
    QuantizationConfig,
    convert,
    from_pretrained,
    restore,
    save_pretrained,
)
from tests.torch.checkpoints import edit_config, stored
from tests.torch.diffusion import FAMILIES, flux, pipeline, sample, wan, whole_pipeline
from tests.torch.tiny import assert_same_bits, error

each_family = pytest.mark.parametrize("make", FAMILIES)
QUERY = "transformer_blocks.0.attn.to_q"


def by_model(pipe, device):
    pipe.enable_model_cpu_offload(device=device)


def by_block(pipe, device, **options):
    # A move to "cpu:0" copies, as one to a GPU does.
    place = torch.device(f"{device}:0")
    pipe.transformer.enable_group_offload(place, num_blocks_per_group=1, **options)


def by_leaf(pipe, device, **options):
    place, has_streams = torch.device(f"{device}:0"), device == "cuda"
    pipe.transformer.enable_group_offload(
        place, offload_type="leaf_level", use_stream=has_streams, **options
    )


@each_family
@pytest.mark.parametrize("offload", [by_model, by_block, by_leaf])
@torch.no_grad()
def test_a_default_convert_runs_and_is_offloaded(device, make, offload):
    model = make().to(device)
    original = sample(pipeline(model), device)
    expected = sample(pipeline(convert(model)), device)
    assert model.dtype is torch.bfloat16 and 0 < error(expected, original) < 0.1
    pipe = pipeline(model.cpu())
    offload(pipe, device)
    for _ in range(2):  # the first call finds the order in which to fetch
        assert torch.equal(sample(pipe, device), expected)


@each_family
@torch.no_grad()
def test_a_lora_is_loaded_unloaded_and_fused_after_restore(device, tmp_path, make):
    trained = make()
    pipe = pipeline(convert(copy.deepcopy(trained)).to(device))
    bare = sample(pipe, device)
    targets = ["to_q", "to_v", "to_out.0"]
    trained.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets))
    for name, parameter in trained.named_parameters():
        if "lora_" in name:
            parameter.normal_(std=0.5)
    layers = peft.get_peft_model_state_dict(trained)
    type(pipe).save_lora_weights(tmp_path, transformer_lora_layers=layers)
    expected = sample(pipeline(trained.to(device)), device)

    pipe.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    found = sample(pipe, device)
    assert error(found, expected) < min(0.1, error(bare, expected) / 2)
    with pytest.raises(TypeError, match=r"ltbind\.torch\.restore"):
        pipe.fuse_lora()
    assert torch.equal(sample(pipe, device), found)
    fused = pipeline(restore(copy.deepcopy(pipe.transformer)))
    fused.fuse_lora()
    assert error(sample(fused, device), expected) < 0.1
    pipe.unload_lora_weights()
    assert torch.equal(sample(pipe, device), bare)


def test_modules_that_are_kept_in_float32_are_left():
    embedder = convert(wan()).condition_embedder
    assert type(embedder.time_embedder.linear_1) is torch.nn.Linear
    assert type(embedder.time_proj) is Linear


@pytest.mark.parametrize("offload", [by_block, by_leaf])
def test_an_offloaded_model_is_neither_converted_nor_restored(device, offload):
    for change, model in ((convert, flux()), (restore, convert(flux()))):
        offload(pipeline(model), device)
        with pytest.raises(ValueError, match="before offloading"):
            change(model)


@torch.no_grad()
def test_a_model_on_the_disk_runs_and_is_not_saved(device, tmp_path):
    pipe = pipeline(convert(flux().to(device)))
    expected = sample(pipe, device)
    by_block(pipe.to("cpu"), device, offload_to_disk_path=str(tmp_path))
    assert torch.equal(sample(pipe, device), expected)
    with pytest.raises(ValueError, match="before you offload it to disk"):
        save_pretrained(pipe.transformer, tmp_path / "fp8")


@each_family
@torch.no_grad()
def test_it_is_saved_and_loaded(device, tmp_path, make):
    model = convert(make().to(device))
    save_pretrained(model, tmp_path / "transformer")
    loaded = from_pretrained(tmp_path, device, subfolder="transformer")
    assert type(loaded) is type(model) and not loaded.training
    assert_same_bits(loaded, model)
    assert torch.equal(sample(pipeline(loaded), device), sample(pipeline(model), device))
    with pytest.raises(ValueError, match="Unknown quantization type"):
        type(model).from_pretrained(tmp_path / "transformer")


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4-weight", "mxfp8-weight"])
@torch.no_grad()
def test_a_microscaled_model_is_loaded_saved_and_offloaded(device, tmp_path, format):
    original, config = flux().to(device), QuantizationConfig(format)
    original.save_pretrained(tmp_path / "plain")
    model = from_pretrained(tmp_path / "plain", device, quantization_config=config)
    unrounded, expected = sample(pipeline(original), device), sample(pipeline(model), device)
    assert_same_bits(model, convert(original, format))
    assert 0 < error(expected, unrounded) < 0.3
    save_pretrained(model, tmp_path / "saved")
    assert (f"{QUERY}.weight_packed" in stored(tmp_path / "saved")) == ("fp4" in format)
    loaded = from_pretrained(tmp_path / "saved", "cpu", quantization_config=config)
    assert_same_bits(loaded, model)
    pipe = pipeline(loaded)
    by_leaf(pipe, device)
    assert torch.equal(sample(pipe, device), expected)


def test_diffusers_own_save_is_refused_until_the_model_is_restored(tmp_path):
    save_pretrained(convert(flux(), "int8"), tmp_path / "int8")
    for model in (convert(flux()), from_pretrained(tmp_path / "int8", "cpu")):
        for safe in (True, False):
            with pytest.raises(TypeError, match=r"ltbind\.torch\.save_pretrained"):
                model.save_pretrained(tmp_path / "plain", safe_serialization=safe)
        restore(model).save_pretrained(tmp_path / "plain")
        assert_same_bits(type(model).from_pretrained(tmp_path / "plain", dtype=model.dtype), model)
    with pytest.raises(FileExistsError, match="not part of a quantised checkpoint"):
        save_pretrained(convert(model), tmp_path / "plain")


@pytest.mark.parametrize("make", [flux, wan])
def test_it_is_quantised_while_it_loads(tmp_path, make):
    original = make()
    original.save_pretrained(tmp_path)
    config, dtype = QuantizationConfig("fp8-block", "proj_out"), torch.float16
    model = from_pretrained(tmp_path, "cpu", quantization_config=config, dtype=dtype)
    expected = type(original).from_pretrained(tmp_path, dtype=dtype)
    assert_same_bits(model, convert(expected, "fp8-block", "proj_out"))


@torch.no_grad()
def test_a_device_map_offloads_to_the_disk(device, tmp_path):
    for format in ("fp8", "int8"):  # the second must not get the files of the first
        model = convert(flux().to(device), format)
        save_pretrained(model, tmp_path / "saved")
        max_memory = {0 if device == "cuda" else "cpu": int(0.9 * model.get_memory_footprint())}
        options = {"max_memory": max_memory, "offload_folder": tmp_path / "disk"}
        loaded = from_pretrained(tmp_path / "saved", **options)
        assert len(set(loaded.hf_device_map.values())) == 2
        assert torch.equal(sample(pipeline(loaded), device), sample(pipeline(model), device))
    with pytest.raises(ValueError, match="give an offload_folder"):
        from_pretrained(tmp_path / "saved", max_memory=max_memory)


def test_a_model_that_was_cast_layerwise_is_not_saved(tmp_path):
    model = convert(flux())
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    with pytest.raises(ValueError, match="enable_layerwise_casting"):
        save_pretrained(model, tmp_path)
    assert not [*tmp_path.iterdir()]


def test_the_host_s_options_count_or_are_refused(tmp_path):
    model = convert(flux())
    save_pretrained(model, tmp_path)
    off = {"trust_remote_code": False, "ignore_mismatched_sizes": False, "parallel_config": None}
    assert_same_bits(from_pretrained(tmp_path, "cpu", **off), model)
    with pytest.raises(TypeError, match="takes no ignore_mismatched_sizes"):
        from_pretrained(tmp_path, "cpu", ignore_mismatched_sizes=True)
    for places in ("cpu", {"": "cpu"}):
        with pytest.raises(ValueError, match="max_memory would have no effect"):
            from_pretrained(tmp_path, device_map=places, max_memory={"cpu": 1000})


def test_what_is_refused_or_reported(tmp_path):
    model = convert(flux())
    save_pretrained(model, tmp_path)
    with pytest.raises(TypeError, match="such as a pipeline's transformer, not FluxPipeline"):
        save_pretrained(pipeline(model), tmp_path)
    with pytest.raises(TypeError, match="takes no attn_implementation"):
        from_pretrained(tmp_path, "cpu", attn_implementation="eager")
    good = {key: tensor.clone() for key, tensor in stored(tmp_path).items()}
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    for tensors, message in [
        ({key: good[key] for key in good if key != f"{QUERY}.bias"}, f"lacks {QUERY}.bias"),
        (good | {f"{QUERY}.bias": torch.ones(3)}, r"bias is \[3\]"),
        (good | {f"{QUERY}.pre_quant_scale": torch.ones(32)}, "no place for"),
    ]:
        save_file(tensors, file)
        with pytest.raises(ValueError, match=message):
            from_pretrained(tmp_path, "cpu")
    save_file(good | {"extra": torch.ones(1)}, file)
    with pytest.warns(UserWarning, match="no place for extra"):
        assert_same_bits(from_pretrained(tmp_path, "cpu"), model)
    for change, message in [({"num_layers": 10**7}, "fewer layers"), ({"_class_name": "X"}, "'X'")]:
        edit_config(tmp_path, **change)
        with pytest.raises(ValueError, match=message):
            from_pretrained(tmp_path, "cpu")
    (tmp_path / "config.json").unlink()
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "FluxPipeline"}))
    with pytest.raises(FileNotFoundError, match=r"is a pipeline.*subfolder="):
        from_pretrained(tmp_path, "cpu")


def test_the_example(tmp_path):
    """On a tiny pipeline, which encodes its prompt and decodes its image as a real one does."""
    whole_pipeline().save_pretrained(tmp_path / "pipeline")
    example = Path(__file__).parents[2] / "examples" / "diffusion.py"
    options = ["--model", "pipeline", "--size", "32", "--steps", "2"]
    subprocess.run([sys.executable, example, *options], cwd=tmp_path, check=True)
    assert diffusers.utils.load_image(str(tmp_path / "image.png")).size == (32, 32)
