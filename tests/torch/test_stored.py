"""What users of ltbind 0.1 have stored still opens. That release wrote the files in stored/."""

import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import ltbind.torch
from ltbind.torch._formats import FORMATS
from tests.torch.tiny import EIGHT_BIT, error

STORED = Path(__file__).with_name("stored")
X = torch.linspace(-2, 2, 3 * 144).reshape(3, 144).bfloat16()
TOKENS = torch.arange(3, 20)[None]


@pytest.fixture
def check(emulated):
    """The emulator computed the stored results, for tensors on the CPU."""
    results = torch.load(STORED / "results.pt")

    def close(name, found):
        assert error(found, results[name]) <= 0.01

    return close


@pytest.mark.parametrize("format", EIGHT_BIT)
def test_states_and_pickles(check, format):
    layers = nn.Linear(144, 48), nn.GELU(), nn.Linear(48, 16, bias=False)
    model = ltbind.torch.convert(nn.Sequential(*layers).bfloat16(), format)
    model.load_state_dict(torch.load(STORED / "states.pt")[format])
    check(format, model(X))

    pickled = torch.load(STORED / "modules.pt", weights_only=False)[format]
    check(format, pickled(X))
    torch.testing.assert_close(pickled.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert b"ltbind.torch._" not in pickle.dumps(pickled)
    assert type(ltbind.torch.restore(pickled)[0]) is nn.Linear
    assert not pickled._load_state_dict_pre_hooks


@pytest.mark.parametrize("format", EIGHT_BIT)
def test_a_state_with_a_layer_that_convert_now_leaves(format):
    layers = nn.Linear(144, 48), nn.GELU(), nn.Linear(48, 16, bias=False)
    model = ltbind.torch.convert(nn.Sequential(*layers).bfloat16(), format, skip="0")
    model.load_state_dict(torch.load(STORED / "states.pt")[format])
    pickled = torch.load(STORED / "modules.pt", weights_only=False)[format]
    assert type(model[0]) is nn.Linear and torch.equal(model[0].weight, pickled[0].weight)


def test_an_exported_program(check):
    check("fp8", torch.export.load(STORED / "exported.pt2").module()(X))


def test_a_mixture_s_state_and_checkpoint(check):
    loaded = ltbind.torch.from_pretrained(STORED / "mixture", "cpu")
    check("mixture", loaded(TOKENS).logits)
    config = transformers.AutoConfig.from_pretrained(STORED / "mixture")
    del config.quantization_config
    model = ltbind.torch.convert(transformers.Qwen3MoeForCausalLM(config).bfloat16().eval())
    model.load_state_dict(torch.load(STORED / "mixture-state.pt"))
    check("mixture", model(TOKENS).logits)


def test_a_mixture_s_state_for_experts_that_convert_has_left():
    loaded = ltbind.torch.from_pretrained(STORED / "mixture", "cpu")
    model = ltbind.torch.restore(ltbind.torch.from_pretrained(STORED / "mixture", "cpu"))
    for parameter in model.parameters():
        parameter.data.zero_()
    ltbind.torch.convert(model, skip="*.experts")
    model.load_state_dict(torch.load(STORED / "mixture-state.pt"))
    ours, theirs = (x.model.layers[0].mlp.experts for x in (model, loaded))
    assert type(ours.down_proj) is nn.Parameter and torch.equal(ours.down_proj, theirs.down_proj)
    assert torch.equal(ours.gate_up_proj, theirs.gate_up_proj)


def test_a_state_for_a_conv1d_that_convert_has_left():
    pickled, _ = torch.load(STORED / "conv1d.pt", weights_only=False)
    values = pickled[0].weight_values.view(FORMATS[pickled[0].format].dtype)  # as 0.1 saved them
    layers = transformers.pytorch_utils.Conv1D(16, 144), nn.Linear(16, 16)
    model = ltbind.torch.convert(nn.Sequential(*layers).bfloat16(), skip="0")
    state = {"0.weight": values, "0.weight_scale": pickled[0].weight_scale}
    model.load_state_dict(state, strict=False)
    assert torch.equal(model[0].weight, pickled[0].weight)


def test_scales():
    assert pickle.loads((STORED / "scales.pickle").read_bytes()).a == 3


def test_a_former_conv1d_is_one_again(emulated):
    model, expected = torch.load(STORED / "conv1d.pt", weights_only=False)
    assert [type(layer) for layer in model] == [ltbind.torch.Conv1D] * 2
    assert model[0].weight.shape == (144, 16) and error(model(X), expected) <= 0.01


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_methods_that_stood_in_an_adapter(emulated):
    """A stored adapter would tie this test to one release of PEFT, so it is put together here."""
    base = nn.Sequential(transformers.pytorch_utils.Conv1D(144, 144)).bfloat16()
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(ltbind.torch.convert(base), config)
    method, merge, update = (
        pickle.loads(f"cltbind.torch._guards\n{name}\n.".encode())
        for name in ("_Method", "_merge", "_update_layer")
    )
    wrapper, expected = base[0], model(X)
    wrapper.merge, wrapper.update_layer = method(merge, wrapper), method(update, wrapper)
    wrapper.fan_in_fan_out = False
    model.add_adapter("second", config)
    assert "second" in wrapper.lora_A
    assert error(ltbind.torch.restore(model).merge_and_unload()(X), expected) < 0.06
