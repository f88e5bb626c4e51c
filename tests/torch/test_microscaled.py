"""What is particular to layers in MXFP8, MXFP4 and NVFP4. Other files have what all share."""

import copy
import math
from functools import partial

import peft
import pytest
import torch
from torch import nn

import ltbind
from ltbind.torch import Linear, convert, plain_state, restore
from ltbind.torch._formats import FORMATS
from tests.torch import tiny
from tests.torch.microscaled import FP8, decoded
from tests.torch.mixtures import experts_of, mixture, routed
from tests.torch.tiny import MICROSCALED, error

each_storage = pytest.mark.parametrize("format", ["mxfp8-weight", "mxfp4-weight", "nvfp4-weight"])


def holding(weight, format):
    layer = nn.Linear(*weight.shape[::-1], bias=False, device=weight.device, dtype=weight.dtype)
    layer.weight.data = weight.clone()
    return convert(layer, format)


def meaning_of(layer):
    values = layer.weight_values.view(FORMATS[layer.format].dtype)
    return decoded(values, layer.weight_scale, getattr(layer, "weight_global_scale", None))


@each_storage
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("k", [2, 50, 272])
def test_its_bytes_are_what_quantize_gives(device, format, dtype, k):
    weight = torch.randn(40, k, device=device) * torch.logspace(-7, 1, 40, device=device)[:, None]
    weight[3] = 0
    weight, layer_format = weight.to(dtype), FORMATS[format]
    quantize = partial(ltbind.quantize, weight, layer_format.element, mode=layer_format.weight_mode)
    values, scale = quantize()
    layer = holding(weight, format)
    if layer_format.has_global_scale:
        _, whole = scale
        assert layer.weight_global_scale.item() == 2.0 ** math.ceil(math.log2(whole.item()))
        values, (scale, _) = quantize(scale=layer.weight_global_scale)
    assert torch.equal(layer.weight_values, values.view(torch.uint8))
    assert torch.equal(layer.weight_scale, scale.view(torch.uint8))
    assert (layer.weight.shape, layer.weight.dtype) == (weight.shape, dtype)
    assert torch.equal(layer.weight.cpu(), meaning_of(layer).float().to(dtype))


def test_ties_go_to_the_even_code():
    row = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    layer = holding(torch.cat([row, -row])[None], "mxfp4-weight")
    assert layer.weight.tolist() == [[0, 1, 1, 2, 2, 4, 4, 6, 0, -1, -1, -2, -2, -4, -4, -6]]


@each_storage
def test_every_value_under_every_scale_is_read(format):
    scales = 127 if format == "nvfp4-weight" else 240
    layer = Linear(256 * FORMATS[format].per_byte, scales, format=format)
    layer.weight_values.data[:] = torch.arange(256)
    layer.weight_scale[:] = torch.arange(scales)[:, None]
    expected = meaning_of(layer).float()
    torch.testing.assert_close(layer.weight.dequantize(), expected, rtol=0, atol=0, equal_nan=True)


@each_storage
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_spoils_its_own_row_only(device, format, bad):
    weight = torch.randn(16, 64, device=device, dtype=torch.bfloat16)
    weight[5, 40] = 0
    clean = holding(weight, format)
    weight[5, 40] = bad
    layer, x = holding(weight, format), torch.ones(2, 64, device=device, dtype=torch.bfloat16)
    assert layer.weight[5, 40].isnan() and layer(x)[:, 5].isnan().all()
    assert torch.equal(layer(x)[:, 6:], clean(x)[:, 6:])


@pytest.mark.parametrize(
    ("format", "bits"), [("mxfp8", 8.25), ("mxfp4-weight", 4.25), ("nvfp4", 4.5)]
)
def test_nothing_more_is_held_between_calls(device, format, bits):
    layer = holding(torch.randn(256, 512, device=device, dtype=torch.bfloat16), format)
    x = torch.randn(3, 512, device=device, dtype=torch.bfloat16, requires_grad=True)
    layer(x).sum().backward()
    held = [*layer.parameters(), *layer.buffers(), *filter(torch.is_tensor, vars(layer).values())]
    assert 0 <= sum(x.untyped_storage().nbytes() for x in held) - 256 * 512 * bits / 8 <= 4


def test_an_odd_width_is_refused_before_anything_changes():
    model = nn.Sequential(nn.Linear(32, 33), nn.Linear(33, 32))
    with pytest.raises(ValueError, match=r"1\.weight has 33 inputs.*two share a byte"):
        convert(model, "nvfp4")
    assert "format=" not in repr(model)
    with pytest.raises(ValueError, match="33 inputs"):
        Linear(33, 8, format="mxfp4-weight")
    assert convert(model, "mxfp8")[1].weight.shape == (32, 33)


@pytest.mark.parametrize("format", MICROSCALED)
def test_none_trains_its_weights(format):
    with pytest.raises(ValueError, match="train=True takes 'fp8', 'fp8-tensor', 'fp8-block', not"):
        convert(nn.Linear(32, 32), format, train=True)


@pytest.mark.parametrize("k", [16, 64])  # at 16, each has one scale for a row
def test_no_format_takes_the_state_of_another(k):
    names = ["fp8", "mxfp8", "mxfp4-weight", "nvfp4"]
    for ours in names:
        layer = Linear(k, 8, format=ours)
        before = copy.deepcopy(plain_state(layer))
        for theirs in set(names) - {ours}:
            other = Linear(k, 8, format=theirs)
            for state in (other.state_dict(), plain_state(other)):
                with pytest.raises(ValueError, match=f"not the state of a layer .* '{ours}'"):
                    layer.load_state_dict(state, strict=False)
        torch.testing.assert_close(plain_state(layer), before, rtol=0, atol=0)


@each_storage
def test_values_under_the_weight_s_name_load_also_into_a_layer_that_was_left(format):
    source, layer = Linear(64, 8, format=format), Linear(64, 8, format=format)
    state = {"weight": source.weight_values.view(FORMATS[format].dtype), "bias": source.bias}
    if format == "nvfp4-weight":
        state["weight_scale"] = source.weight_scale.view(FP8)
        state["weight_global_scale"] = source.weight_global_scale[0]
    else:
        state["weight_scale"] = source.weight_scale.view(torch.float8_e8m0fnu)
    layer.load_state_dict(state)
    model = convert(nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 8)), skip="0")
    report = model.load_state_dict({f"0.{key}": x for key, x in state.items()}, strict=False)
    assert not report.unexpected_keys
    assert torch.equal(layer.weight, source.weight) and torch.equal(model[0].weight, source.weight)


def test_a_state_whose_scales_would_be_misread_is_refused():
    layer = Linear(64, 8, format="nvfp4")
    values, scale, whole = layer.weight_values, layer.weight_scale, layer.weight_global_scale
    for state, message in [
        ({"weight": values, "weight_scale": scale, "weight_scale_2": whole}, "no global scale"),
        ({"weight_packed": values, "weight_global_scale": whole}, "global scales divide"),
        ({"weight_scale": scale.float()}, "weight_scale is torch.float32"),
        ({"weight": torch.ones(8, 64), "weight_global_scale": whole}, "and a global scale"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.load_state_dict(state, strict=False)


def test_an_edit_of_the_global_scale_counts():
    source, layer = Linear(64, 8, format="nvfp4"), Linear(64, 8, format="nvfp4-weight")
    state = source.state_dict()
    state["weight_global_scale"] = 2 * state["weight_global_scale"]
    layer.load_state_dict(state)
    assert torch.equal(layer.weight, 2 * source.weight)
    with pytest.raises(ValueError, match="nothing tells which was edited"):
        layer.load_state_dict({key: tensor.clone() for key, tensor in state.items()})


@pytest.mark.parametrize("rows", [1, 70])
def test_a_calibrated_scale_saturates_or_is_only_kept(device, rows):
    options = {"bias": False, "device": device, "dtype": torch.bfloat16}
    layer, weight_only = (Linear(64, 32, format=x, **options) for x in ("nvfp4", "nvfp4-weight"))
    layer.input_scale = torch.tensor([1 / 2688], device=device)
    weight_only.load_state_dict(layer.state_dict())
    assert torch.equal(weight_only.half().bfloat16().input_scale, layer.input_scale)
    x = torch.ones(rows, 64, device=device, dtype=torch.bfloat16)
    assert torch.equal(layer(8 * x), layer(x)) and error(layer(x), weight_only(x)) < 6e-3
    assert torch.equal(weight_only(8 * x), 8 * weight_only(x))
    with pytest.raises(ValueError, match="input_scale is calibrated"):
        Linear(64, 32, format="mxfp8").load_state_dict({"input_scale": layer.input_scale})


@pytest.mark.parametrize("format", MICROSCALED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradient_in_16_bits_is_that_of_the_rounded_weight(device, format, dtype):
    layer = Linear(80, 48, device=device, dtype=dtype, format=format)
    x, dy = (torch.randn(5, size, device=device, dtype=dtype) for size in (80, 48))
    (found,) = torch.autograd.grad(layer(x.requires_grad_()), x, dy)
    assert error(found.cpu(), dy.cpu().double() @ meaning_of(layer)) < 2**-7


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4-weight"])
@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_learns(device, format, make):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj", "c_attn"], use_dora=True)
    model = peft.get_peft_model(convert(make(device, torch.float32), format), config)
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 1e-2)
    ids, losses = tiny.tokens(device), []
    for _ in range(6):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("format", MICROSCALED)
@pytest.mark.parametrize(("kind", "tokens"), [("mixtral", 150), ("qwen3_moe", 1), ("gpt_oss", 9)])
def test_experts_compute_with_their_rounded_weights(device, format, kind, tokens):
    original = experts_of(mixture(kind, device))
    ours = convert(copy.deepcopy(original), format)
    rounded = restore(copy.deepcopy(ours))
    assert type(rounded) is type(original)
    for name in ("gate_up_proj", "down_proj"):
        assert torch.equal(getattr(ours, name), getattr(rounded, name))
        limit = 0.04 if "fp8" in format else 0.13
        assert error(getattr(ours, name), getattr(original, name)) < limit
    # Two inputs are rounded, by 2.7% or 9.5% each, and the first enters twice.
    limit = {"mxfp8": 0.07, "nvfp4": 0.25}.get(format, 0.015)
    x, chosen, weights = routed(device, tokens)
    assert error(ours(x, chosen, weights), rounded(x, chosen, weights)) < limit
    wanted = x.requires_grad_(), weights.requires_grad_()
    found, expected = (own(x, chosen, weights) for own in (ours, rounded))
    assert error(found, expected) < limit
    gradients = (torch.autograd.grad(y.square().sum(), wanted) for y in (found, expected))
    assert max(map(error, *gradients)) < 1.5 * limit
    ours.load_state_dict(original.state_dict())
    assert torch.equal(ours.down_proj, rounded.down_proj)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
@torch.no_grad()
def test_blackwell_is_warmed_up_and_agrees_with_hopper(format):
    layer = Linear(256, 192, dtype=torch.bfloat16, format=format)
    x, results = torch.randn(2, 150, 256, dtype=torch.bfloat16), []
    for capability in ((9, 0), (10, 0)):
        with ltbind.testing.emulate(capability=capability, cublaslt="13.11.0"):  # without faults
            ltbind.torch.warm_up(layer)
            results.append(layer(x))
    assert error(*results) < 4e-3
