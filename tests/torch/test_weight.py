"""What goes by a weight's name is the weight, or an error."""

import copy
import pickle
import pickletools

import numpy as np
import pytest
import torch
from torch import nn

import ltbind
from ltbind.torch import convert, restore
from tests.torch import tiny
from tests.torch.mixtures import mixture
from tests.torch.tiny import error

each_mode = pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode]
)

READS = [
    "w + 0",
    "w.clone().mul_(2)",
    "w.float()",
    "w.to('cpu', copy=True).add_(1)",
    "w.T.contiguous()",
    "w[2:5, ::2] * 1",
    "w.reshape(-1) * 1",
    "w.data.norm(dim=1)",
    "torch.cat([w, w])",
    "w[[0, 2]]",
    "w.new_tensor([1, 2])",
    "w.new(3).fill_(2)",
    "x @ w.T",
    "torch.nn.functional.linear(x, w)",
    "x.float().to(w.dtype).type_as(w)",
    "torch.zeros_like(w).copy_(w)",
    "torch.tensor(w.tolist())",
    "torch.from_numpy(np.array(w.detach().float().cpu()))",
    "torch.tensor(float(f'{w[0, 0]:.5f}'))",
    "copy.deepcopy(w) * 1",
    "pickle.loads(pickle.dumps(w.detach()[1])) * 1",
]
WRITES = [
    "layer.weight.zero_()",
    "layer.weight.data.zero_()",
    "layer.weight.data *= 0",
    "layer.weight.data = zeros",
    "layer.weight[:] = 0",
    "layer.weight.T[:].zero_()",
    "layer.weight.view(-1).zero_()",
    "[part.zero_() for part in layer.weight.chunk(2)]",
    "layer.weight.detach().to(zeros.device).zero_()",
    "torch.mul(zeros, 0, out=layer.weight)",
    "torch._foreach_zero_([layer.weight])",
    "nn.init.zeros_(layer.weight)",
    "weight = layer.weight; weight *= 0",
    "layer.weight = zeros",
]


def layer_on(device, format="fp8", dtype=torch.bfloat16):
    return convert(nn.Linear(48, 32, device=device, dtype=dtype), format)


@each_mode
@pytest.mark.parametrize("format", ["fp8", "fp8-block", "int8", "mxfp8", "mxfp4-weight", "nvfp4"])
def test_a_reader_gets_the_values(device, mode, format):
    layer, x = layer_on(device, format), torch.randn(3, 48, device=device).bfloat16()
    weight = restore(copy.deepcopy(layer)).weight.detach()
    assert (layer.weight.shape, layer.weight.dtype) == (weight.shape, torch.bfloat16)
    assert layer.weight.device == weight.device and not layer.weight.requires_grad
    for read in READS:
        with mode():
            found, expected = (
                eval(read, globals() | {"w": w, "x": x}) for w in (layer.weight, weight)
            )
        assert type(found) is torch.Tensor and torch.equal(found, expected), read


def test_numpy_gets_the_values_and_cannot_write_them():
    layer = layer_on("cpu", dtype=torch.float32)
    for weight in (layer.weight, layer.state_dict()["weight"]):
        array = weight.numpy()
        assert np.array_equal(array, layer.weight.dequantize()) and not array.flags.writeable


@each_mode
def test_a_write_is_refused(device, mode):
    layer = layer_on(device)
    before, zeros = layer.weight.clone(), torch.zeros_like(layer.weight)
    for write in (*WRITES, "layer.weight.requires_grad = True", "del layer.weight"):
        with mode(), pytest.raises(TypeError, match=r"read-only.*load_state_dict"):
            exec(write, globals() | {"layer": layer, "zeros": zeros})
    assert torch.equal(layer.weight, before)


def test_it_has_no_memory_to_point_to(device):
    weight, x = layer_on(device).weight, torch.randn(3, 48, device=device).bfloat16()
    for ask in (weight.data_ptr, weight.untyped_storage, weight[0].data_ptr, weight.__dlpack__):
        with pytest.raises(TypeError, match=r"no floating-point memory.*dequantize"):
            ask()
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):  # as C++ code would ask
        torch.utils.dlpack.to_dlpack(weight)
    for _ in range(3):  # a repeated call takes a shortcut
        with pytest.raises(TypeError, match="memory"):
            ltbind.matmul(x, weight.T)
        assert error(ltbind.matmul(x, weight.dequantize().T), x @ weight.T) < 0.01


@each_mode
def test_another_parameter_refuses_it_as_its_data(device, mode):
    """torch would copy a null pointer, and the next use would end the process."""
    layer, other = layer_on(device), nn.Linear(48, 32, device=device, dtype=torch.bfloat16)
    before = other.weight.detach().clone()
    with mode():
        weight, entry = layer.weight, layer.state_dict()["weight"]
        for view in (weight, weight.data, weight.T.T, weight[:], entry, entry.cpu()):
            with pytest.raises(RuntimeError, match="incompatible tensor type"):
                other.weight.data = view
    assert torch.equal(other.weight, before)
    other.weight.data = layer.weight.dequantize()
    assert torch.equal(other.weight, layer.weight)


FORWARD = """
def forward(self, x):
    layer = self.layer
    zeros = x.new_zeros(32, 48)
    y = x
    {line}
    return y
"""


class Parent(nn.Module):
    """It runs a line of code on its layer."""

    def __init__(self, device, format):
        super().__init__()
        self.layer = layer_on(device, format)

    @classmethod
    def running(cls, line, device, format="fp8"):
        namespace = {"torch": torch, "nn": nn}
        exec(FORWARD.format(line=line), namespace)
        return type("Running", (cls,), {"forward": namespace["forward"]})(device, format)


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager")


def exported(model, x):
    return torch.export.export(model, (x,), strict=False).module()


def exported_strictly(model, x):
    return torch.export.export(model, (x,), strict=True).module()


each_tracer = pytest.mark.parametrize("trace", [compiled, exported, exported_strictly])


@each_tracer
@torch.no_grad()
def test_a_write_in_traced_code_is_refused(device, trace):
    x = torch.randn(3, 48, device=device).bfloat16()
    for write in WRITES:
        with pytest.raises(Exception, match=r"read-only|refuse_write|mutate tensor data"):
            trace(Parent.running(write, device), x)(x)
            pytest.fail(f"lost: {write}")


@pytest.mark.parametrize("trace", [exported, exported_strictly, "aot_eager", "inductor"])
@pytest.mark.parametrize("format", ["fp8", "mxfp4-weight", "nvfp4"])
def test_a_reader_is_traced_whole_and_passes_gradients(device, trace, format):
    line = (
        "y = layer(x.to(layer.weight.dtype)) @ torch.cat([layer.weight, layer.weight.data]).T[:32]"
    )
    model, x = (
        Parent.running(line, device, format),
        torch.randn(3, 48, device=device, requires_grad=True),
    )
    torch.compiler.reset()
    if callable(trace):
        traced = trace(model, x)
    else:
        traced = torch.compile(model, fullgraph=True, backend=trace)
    results = traced(x), model(x)
    assert error(*results) < 0.01
    found, expected = (torch.autograd.grad(y.sum(), x)[0] for y in results)
    assert error(found, expected) < 0.01


def test_inductor_reads_a_last_block_that_is_partial(device):
    formats = ("fp8-block", "mxfp8", "nvfp4")
    layers = [convert(nn.Linear(136, 8, device=device), format) for format in formats]

    def read():
        return [layer.weight + 0 for layer in layers]

    torch.compiler.reset()
    assert all(map(torch.equal, torch.compile(read, fullgraph=True)(), read()))


@pytest.mark.parametrize("line", ["y = x @ weight.T", "y = x @ weight[1]"])
def test_a_weight_passes_a_break_in_the_graph(device, line):
    model = Parent.running(f"weight = layer.weight; torch._dynamo.graph_break(); {line}", device)
    x = torch.randn(3, 48, device=device).bfloat16()
    assert torch.equal(compiled(model, x)(x), model(x))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_weight_may_be_an_argument_of_a_compiled_function(device, format):
    weight, x = layer_on(device, format).weight, torch.randn(3, 48, device=device).bfloat16()
    assert torch.equal(compiled(lambda x, w: x @ w.T, x)(x, weight), x @ weight.T)


def test_a_former_conv1d_keeps_its_layout():
    original = tiny.gpt2()
    model = convert(copy.deepcopy(original))
    found, expected = (each.transformer.h[0].attn.c_attn.weight for each in (model, original))
    assert error(found, expected) < 0.04 and model.dtype is torch.bfloat16


def test_functional_call_takes_the_stored_tensors_and_no_other_weight(device):
    layer, other = layer_on(device), layer_on(device)
    x = torch.randn(3, 48, device=device).bfloat16()
    stored = dict(other.named_parameters()) | dict(other.named_buffers())
    assert torch.equal(torch.func.functional_call(layer, stored, x), other(x))
    assert torch.equal(torch.func.functional_call(layer, layer.state_dict(), x), layer(x))
    with pytest.raises(TypeError, match="read-only"):
        torch.func.functional_call(layer, {"weight": other.weight}, x)


def test_pickles_name_public_modules_only():
    models = [convert(model) for model in (tiny.gpt2(), tiny.llama(), mixture("mixtral", "cpu"))]
    data = pickle.dumps((models, models[0].state_dict(), ltbind.torch.QuantizationConfig()), 2)
    named = {str(text) for kind, text, _ in pickletools.genops(data) if kind.name == "GLOBAL"}
    assert {name.split()[0] for name in named if "ltbind" in name} == {"ltbind.torch"}
    assert {name.split()[1] for name in named if "ltbind" in name} <= set(ltbind.torch.__all__)
