"""A converted layer computes what its format says, and behaves as a module."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import ltbind
from ltbind.torch import Linear, convert, plain_state, restore
from ltbind.torch._formats import FORMATS
from tests.torch.tiny import EIGHT_BIT, error, rounded

each_format = pytest.mark.parametrize("format", FORMATS)
FP8 = torch.float8_e4m3fn


def plain(device, dtype=torch.bfloat16, sizes=(272, 136)):
    return nn.Linear(*sizes, device=device, dtype=dtype)


@each_format
@pytest.mark.parametrize("leading", [(), (3,), (2, 45)])
@pytest.mark.parametrize("sizes", [(512, 256), (100, 51)])
def test_it_multiplies_what_its_format_says(device, format, leading, sizes):
    layer, layer_format = plain(device, sizes=sizes), FORMATS[format]
    x = torch.randn(*leading, sizes[0], device=device, dtype=torch.bfloat16)
    rows = x.reshape(-1, sizes[0])
    rows = (
        rounded(rows, layer_format.element, layer_format.input_mode)
        if layer_format.input_mode
        else rows.double()
    )
    weight = rounded(layer.weight, layer_format.element, layer_format.weight_mode, is_weight=True)
    expected = rows @ weight.T + layer.bias.double()
    y = convert(layer, format)(x)
    assert (y.dtype, y.shape) == (x.dtype, (*leading, sizes[1]))
    assert error(y, expected.view(y.shape)) < 4e-3


@pytest.mark.parametrize("format", EIGHT_BIT)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_its_weight_is_what_quantize_gives(device, format, dtype):
    layer, layer_format = plain(device, dtype).requires_grad_(False), FORMATS[format]
    layer.weight[3] = 0
    values, scale = ltbind.quantize(layer.weight, layer_format.dtype, mode=layer_format.weight_mode)
    state = convert(layer, format).state_dict()
    assert [*state] == ["weight", "bias", "weight_values", "weight_scale"]
    assert not state["weight_values"].is_floating_point()
    assert torch.equal(state["weight_values"].view(layer_format.dtype).float(), values.float())
    assert torch.equal(state["weight_scale"].flatten(), scale.flatten())
    assert isinstance(layer, nn.Linear) and f"format={format!r}" in repr(layer)
    assert layer(torch.ones(2, 272, device=device, dtype=dtype)).dtype == dtype


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_format
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_a_copy_is_whole_and_apart(device, format, duplicate):
    model = convert(nn.Sequential(plain(device)), format)
    x = torch.randn(5, 272, device=device, dtype=torch.bfloat16)
    expected, other = model(x), duplicate(model)
    assert all(isinstance(each[0].weight_values, nn.Parameter) for each in (model, other))
    model[0].weight_values.data.zero_()
    assert torch.equal(other(x), expected)
    assert torch.equal(model(x), model[0].bias.expand(5, -1))
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(x), expected)


@each_format
@pytest.mark.parametrize(
    "cast", [nn.Module.half, lambda x: x.to(torch.float16), lambda x: x.type(torch.float16)]
)
def test_a_cast_spares_the_weight_and_the_scales(device, format, cast):
    layer = convert(plain("cpu", torch.float32), format)
    before = copy.deepcopy(layer.state_dict())
    cast(layer).to(device)
    assert (layer.compute_dtype, layer.bias.dtype) == (torch.float16, torch.float16)
    for name in before.keys() - {"weight", "bias"}:
        own = getattr(layer, name)
        assert own.dtype == before[name].dtype and own.device.type == device
        assert torch.equal(own.cpu().float(), before[name].float())
    assert layer.weight.dtype == restore(layer).weight.dtype == torch.float16


@each_format
def test_autocast_chooses_the_result_s_dtype(device, format):
    layer, x = plain(device, torch.float32), torch.randn(40, 272, device=device)
    expected = layer(x)
    with torch.autocast(device, torch.bfloat16):
        y = convert(layer, format)(x.requires_grad_())
    assert y.dtype == torch.bfloat16 and error(y, expected) < (0.16 if "fp4" in format else 0.05)
    y.sum().backward()
    assert x.grad.dtype == layer.bias.grad.dtype == torch.float32


def test_a_layer_converted_in_inference_mode_still_passes_gradients(device):
    layer, x = plain(device), torch.randn(4, 272, device=device, dtype=torch.bfloat16)
    with torch.inference_mode():
        expected = convert(layer)(x)
    y = layer(x.requires_grad_())
    y.sum().backward()
    assert torch.equal(y, expected) and x.grad.any()


@each_format
@pytest.mark.parametrize("assign", [False, True])
def test_it_loads_its_own_state_or_a_floating_point_one(device, format, assign):
    source = plain(device)
    floating = copy.deepcopy(source.state_dict())
    x = torch.randn(5, 272, device=device, dtype=torch.bfloat16)
    for state in (floating, convert(source, format).state_dict()):
        place = "meta" if assign else device
        layer = Linear(272, 136, device=place, dtype=torch.bfloat16, format=format)
        layer.load_state_dict(state, assign=assign)
        assert torch.equal(layer(x), source(x))
    assert [*floating] == ["weight", "bias"] and floating["weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("theirs", "ours", "train"),
    [
        ("int8", "fp8", False),
        ("fp8", "int8-weight", False),
        ("fp8-block", "fp8", False),
        ("fp8", "fp8-tensor", False),
        ("fp8", "fp8", True),
    ],
)
def test_another_format_s_state_is_refused_before_anything_is_copied(theirs, ours, train):
    def model():
        return nn.Sequential(nn.Embedding(4, 272), plain("cpu"))

    target = convert(model(), ours, train=train)
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(ValueError, match=rf"1\.weight is .* not the state of a layer .* '{ours}'"):
        target.load_state_dict(convert(model(), theirs).state_dict())
    assert all(torch.equal(x.float(), before[k].float()) for k, x in target.state_dict().items())


def test_an_8_bit_weight_without_its_scale_is_refused():
    layer = convert(plain("cpu"))
    with pytest.raises(ValueError, match="with no scale"):
        layer.load_state_dict({"weight": layer.weight_values.view(FP8)}, strict=False)
    with pytest.raises(ValueError, match="with no scale"):
        layer.load_state_dict({"weight_values": layer.weight_values}, strict=False)


@pytest.mark.parametrize("format", ["fp8", "fp8-tensor", "fp8-block", "int8"])
@pytest.mark.parametrize("rows", [1, 70])
def test_a_calibrated_scale_is_state_and_saturates(device, format, rows):
    source, layer = convert(plain(device), format), convert(plain(device), format)
    source.input_scale = torch.tensor([1 / (127 if format == "int8" else 448)], device=device)
    layer.load_state_dict(source.state_dict())
    x = torch.ones(rows, 272, device=device, dtype=torch.bfloat16)
    assert torch.equal(layer.half().bfloat16()(9 * x), layer(x))
    assert error(layer(x), restore(source)(x)) < 6e-3
    with pytest.raises(ValueError, match="input_scale is calibrated"):
        convert(plain(device), "fp8-weight").load_state_dict({"input_scale": layer.input_scale})


@each_format
def test_gradients_reach_the_input_and_the_bias(device, format):
    layer = convert(plain(device, torch.float32), format)
    x, dy = torch.randn(2, 7, 272, device=device), torch.randn(2, 7, 136, device=device)
    found, expected = (
        torch.autograd.grad(own(x.requires_grad_()).mul_(2), (x, own.bias), dy)
        for own in (layer, restore(copy.deepcopy(layer)))
    )
    assert max(map(error, found, expected)) < 1e-5


def test_misuse_is_explained(device):
    layer, x = convert(plain(device)), torch.randn(4, 272, device=device)
    with pytest.raises(TypeError, match="name the layer in convert's skip"):
        layer(x.to(layer.weight_values.dtype))
    with pytest.raises(ValueError, match=r"needs \[\.\.\., 272\]"):
        layer(x[:, :16])
    with pytest.raises(RuntimeError, match="train=True"):
        layer.requires_grad_()(x)
    layer.weight_values = nn.Parameter(torch.randn(136, 272, device=device), requires_grad=False)
    with pytest.raises(TypeError, match=r"have become torch\.float32"):
        layer(x)


def test_a_layer_on_the_meta_device_gives_shapes_and_can_be_initialised(device):
    layer = Linear(272, 136, device="meta", format="int8")
    assert layer(torch.empty(3, 272, device="meta")).shape == (3, 136)
    layer.to_empty(device=device).reset_parameters()
    assert 0.9 < restore(layer).weight.abs().max() * 272**0.5 < 1.001


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def each_entry(change):
    return lambda state: {key: change(tensor) for key, tensor in state.items()}


each_journey = pytest.mark.parametrize(
    "journey",
    [dict, through_torch, copy.deepcopy, each_entry(torch.clone), each_entry(torch.Tensor.cpu)],
)


@each_journey
@pytest.mark.parametrize(("format", "size"), [("int8", 1.2), ("nvfp4", 0.7)])
def test_a_state_gives_a_plain_layer_the_weight_and_stays_small(device, journey, format, size):
    layer, other = convert(plain(device), format), plain(device)
    state = journey(layer.state_dict())
    other.load_state_dict(state, strict=False)
    assert torch.equal(other.weight, restore(copy.deepcopy(layer)).weight)
    assert isinstance(state["weight"], ltbind.torch.Weight)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    assert file.tell() < size * 272 * 136


@each_journey
@pytest.mark.parametrize(
    ("key", "edit", "factor"),
    [("weight_scale", 2, 2), ("weight", 2, 2), ("weight_values", -1, -1), ("weight", 1, 1)],
)
def test_an_edit_of_a_state_counts(device, journey, key, edit, factor):
    source, layer = convert(plain(device), "int8"), convert(plain(device), "int8")
    state = journey(source.state_dict())
    is_apart = not torch._C._is_alias_of(state["weight"].parts.scale, state["weight_scale"])
    state[key] = state[key] * edit
    if is_apart and key != "weight":  # just so would a state look whose `weight` was replaced
        with pytest.raises(ValueError, match="nothing tells which was edited"):
            layer.load_state_dict(state)
        del state["weight"]
    layer.load_state_dict(state)
    assert error(layer.weight, source.weight * factor) < 2**-7


def test_a_state_that_holds_two_weights_is_refused(device):
    layer, other = convert(plain(device)), convert(plain(device))
    with pytest.raises(ValueError, match="weight is another weight than weight_values"):
        layer.load_state_dict(layer.state_dict() | {"weight": other.state_dict()["weight"]})
    layer.load_state_dict(layer.state_dict() | {"weight": other.weight})
    assert torch.equal(layer.weight_values, other.weight_values)


@each_journey
@pytest.mark.parametrize("change", [lambda weight: weight.flip(1), lambda weight: weight * 2])
def test_a_replaced_weight_with_equal_scales_or_values_is_not_ignored(device, journey, change):
    layer, other = plain(device), plain(device)
    other.weight.data = change(layer.weight.detach())
    convert(nn.Sequential(layer, other))
    state = journey(layer.state_dict() | {"weight": other.state_dict()["weight"]})
    with pytest.raises(ValueError, match="weight is another weight than weight_values"):
        layer.load_state_dict(state)


def with_a_left_layer(left):
    return convert(nn.Sequential(left, nn.Linear(16, 16)), skip="0")


@pytest.mark.parametrize(
    ("format", "shape"),
    [("fp8", (136,)), ("int8", (136, 1)), ("fp8-tensor", ()), ("fp8-block", (2, 3))],
)
@pytest.mark.parametrize("kind", [nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear])
def test_a_left_layer_gets_8_bit_values_dequantised(format, shape, kind):
    source, model = convert(nn.Linear(272, 136), format), with_a_left_layer(kind(272, 136))
    values = source.weight_values.view(FORMATS[format].dtype)
    state = {"0.weight": values, "0.weight_scale": source.weight_scale.reshape(shape)}
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    assert torch.equal(model[0].weight, source.weight)


@pytest.mark.parametrize(
    ("left", "dtype", "scales"),
    [
        (nn.Linear(16, 8), FP8, {}),
        (nn.Linear(16, 8), FP8, {"0.weight_scale_inv": torch.ones(1, 1)}),
        (nn.Linear(16, 8), torch.int8, {"0.weight_scale": torch.ones(8, 2)}),
        (nn.Linear(16, 8), torch.float8_e5m2, {"0.weight_scale": torch.ones(8, 1)}),
        (nn.Embedding(8, 16), FP8, {"0.weight_scale": torch.ones(8, 1)}),
    ],
)
def test_a_left_layer_never_takes_8_bit_values_for_its_weight(left, dtype, scales):
    model, before = with_a_left_layer(left), left.weight.clone()
    with pytest.raises(ValueError, match=rf"0\.weight is {dtype} with"):
        model.load_state_dict({"0.weight": torch.ones(8, 16).to(dtype), **scales}, strict=False)
    assert torch.equal(left.weight, before)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_a_plain_state_suits_torch_s_distributed_checkpoints(device, tmp_path):
    from torch.distributed import checkpoint

    source, layer = convert(plain(device)), convert(plain(device))
    checkpoint.save(plain_state(source), checkpoint_id=tmp_path)
    state = plain_state(layer)
    checkpoint.load(state, checkpoint_id=tmp_path)
    layer.load_state_dict(state)
    assert torch.equal(layer.weight, source.weight)


def test_safetensors_load_model_is_refused_with_the_cure(tmp_path):
    source, layer, file = convert(plain("cpu")), convert(plain("cpu")), tmp_path / "state"
    safetensors.torch.save_file(plain_state(source), file)
    with pytest.raises(TypeError, match=r"To load a file, use model\.load_state_dict"):
        safetensors.torch.load_model(layer, file)
    layer.load_state_dict(safetensors.torch.load_file(file))
    assert torch.equal(layer.weight, source.weight)


@each_format
def test_a_plain_state_suits_safetensors_and_no_plain_layer(device, format):
    source, layer = convert(plain(device), format), convert(plain(device), format)
    with pytest.raises(TypeError, match=r"ltbind\.torch\.plain_state"):
        safetensors.torch.save(source.state_dict())
    state = safetensors.torch.load(safetensors.torch.save(plain_state(source)))
    layer.load_state_dict(state)
    assert torch.equal(layer.weight, source.weight)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        plain(device).load_state_dict(state, strict=False)
    with pytest.raises(ValueError, match="lacks weight_values"):
        layer.load_state_dict({"weight": state["weight"]}, strict=False)


@pytest.mark.parametrize(("format", "shape"), [("fp8-tensor", ()), ("fp8", (136,))])
def test_it_loads_values_under_the_weight_s_name_and_scales_without_their_axis(format, shape):
    layer, values = convert(plain("cpu", torch.float32), format), torch.randn(136, 272).to(FP8)
    scales = {"weight_scale": torch.full(shape, 0.5), "input_scale": torch.tensor(0.25)}
    layer.load_state_dict({"weight": values, "bias": layer.bias, **scales})
    assert torch.equal(layer.weight, values.float() / 2) and layer.input_scale.tolist() == [0.25]


def test_a_weight_of_another_shape_is_refused():
    with pytest.raises(RuntimeError, match=r"size mismatch for weight: it is \[272, 136\]"):
        convert(plain("cpu")).load_state_dict(nn.Linear(136, 272).state_dict())


def test_restore_keeps_the_order_of_the_parameters():
    assert [*restore(convert(plain("cpu"))).state_dict()] == ["weight", "bias"]
