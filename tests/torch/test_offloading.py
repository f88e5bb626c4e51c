"""Converted models under accelerate's offloading."""

import copy
from pathlib import Path

import accelerate
import pytest
import torch
from torch import nn

import ltbind.torch
from ltbind.torch import convert, restore
from tests.torch import tiny
from tests.torch.mixtures import mixture


def to_cpu(model, device, folder):
    accelerate.cpu_offload(model, device)


def with_buffers(model, device, folder):
    accelerate.cpu_offload(model, device, offload_buffers=True)


def by_block(model, device, folder):
    accelerate.cpu_offload(model, device, preload_module_classes=["MixtralDecoderLayer"])


def to_disk(model, device, folder):
    accelerate.disk_offload(model, folder, device)


def dispatched(model, device, folder):
    places = {"model": "disk", "lm_head": 0 if device == "cuda" else "cpu"}
    accelerate.dispatch_model(model, places, offload_dir=folder)


@pytest.mark.parametrize("offload", [to_cpu, with_buffers, by_block, to_disk, dispatched])
@pytest.mark.parametrize("format", ["fp8", "int8", "nvfp4-weight"])
@pytest.mark.filterwarnings("ignore:ltbind can run this checkpoint")
@torch.no_grad()
def test_an_offloaded_model_runs_and_saves_but_is_not_restored(device, tmp_path, offload, format):
    model, ids = convert(mixture("mixtral", device), format), tiny.tokens(device)
    expected = model(ids).logits
    in_memory = copy.deepcopy(model)
    offload(model.cpu(), device, tmp_path / "offloaded")
    assert model.model.layers[0].self_attn.q_proj.weight_values.is_meta
    with pytest.raises(ValueError, match=r"q_proj is offloaded\. Restore before offloading"):
        restore(model)
    assert torch.equal(model(ids).logits, expected) and torch.equal(model(ids).logits, expected)
    if format != "int8":
        ltbind.torch.save_pretrained(model, tmp_path / "saved")
        loaded = ltbind.torch.from_pretrained(tmp_path / "saved", "cpu")
        tiny.assert_same_numbers(loaded, in_memory)


@pytest.mark.parametrize("offload", [to_cpu, by_block])
def test_an_offloaded_model_is_not_converted(offload):
    model = mixture("mixtral", "cpu")
    offload(model, "cpu", folder=None)
    with pytest.raises(ValueError, match="Convert before offloading"):
        convert(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_disk_gets_one_byte_for_each_weight(tmp_path, dtype):
    model = convert(nn.Sequential(nn.Linear(512, 512, dtype=dtype)))
    accelerate.disk_offload(model, tmp_path, "cpu")
    assert 512**2 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.05 * 512**2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_an_offloaded_state_has_no_other_tensor_under_a_weight_s_name(tmp_path, dtype):
    layer = convert(nn.Linear(32, 32, dtype=dtype))
    accelerate.utils.offload_state_dict(tmp_path, layer.state_dict())
    offloaded = accelerate.utils.OffloadedWeightsLoader(save_folder=tmp_path)
    assert torch.equal(offloaded["weight_values"], layer.weight_values)
    with pytest.raises((TypeError, ValueError), match=r"a quantised weight|greater than file size"):
        offloaded["weight"]


def mapped_from(folder):
    """The ranges of addresses at which this process has mapped files of the folder."""
    lines = [x.split() for x in Path("/proc/self/maps").read_text().splitlines()]
    spans = [line[0].split("-") for line in lines if line[-1].startswith(str(folder.resolve()))]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


@pytest.mark.parametrize("by_transformers", [False, True])
def test_a_save_maps_what_is_on_the_disk(device, tmp_path, monkeypatch, by_transformers):
    """Such a model does not fit in memory."""
    model = convert(mixture("mixtral", "cpu"))
    if by_transformers:
        ltbind.torch.save_pretrained(model, tmp_path / "first")
        places = {"model": "disk", "lm_head": 0 if device == "cuda" else "cpu"}
        model = ltbind.torch.from_pretrained(
            tmp_path / "first", device_map=places, offload_folder=tmp_path / "disk"
        )
    else:
        to_disk(model, device, tmp_path / "disk")
    are_mapped = []

    def looking(tensors, *_, **__):
        spans = mapped_from(tmp_path / "disk")
        values = [x for x in tensors.values() if x.itemsize == 1]
        are_mapped.extend(any(x.data_ptr() in span for span in spans) for x in values)

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", looking)
    ltbind.torch.save_pretrained(model, tmp_path / "saved")
    assert all(are_mapped) and len(are_mapped) == 4 + 4 * 3  # attention's layers, and the experts'


@torch.no_grad()
def test_a_state_is_loaded_into_an_empty_model_and_then_dispatched(device, tmp_path):
    """In the place of `load_checkpoint_and_dispatch`."""
    source, ids = convert(mixture("mixtral", device)), tiny.tokens(device)
    with accelerate.init_empty_weights():
        model = convert(type(source)(source.config).bfloat16().eval())
    state = {key: x.cpu() for key, x in ltbind.torch.plain_state(source).items()}
    model.load_state_dict(state, assign=True)
    dispatched(model, device, tmp_path)
    assert torch.equal(model(ids).logits, source(ids).logits)


def test_an_accelerator_saves_its_state_with_torch(tmp_path):
    accelerator, model = accelerate.Accelerator(), convert(nn.Sequential(nn.Linear(32, 32)))
    expected = accelerator.prepare(model)[0].weight.clone()
    accelerator.save_state(tmp_path, safe_serialization=False)
    model[0].reset_parameters()
    accelerator.load_state(tmp_path)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert torch.equal(model[0].weight, expected)
