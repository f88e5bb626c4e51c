"""The layers under torch's compiler, its tracers and CUDA graphs."""

import pytest
import torch
import transformers
from torch import nn

from ltbind.torch import convert
from tests.torch import tiny
from tests.torch.tiny import error

TRAINED = ["fp8", "fp8-tensor", "fp8-block"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def network(device, format="fp8", *, train=False):
    layers = nn.Linear(256, 384), nn.ReLU(inplace=True), nn.Linear(384, 100, bias=False)
    return convert(nn.Sequential(*layers).to(device, torch.bfloat16), format, train=train)


def inputs(device, *leading):
    return torch.randn(*leading, 256, device=device, dtype=torch.bfloat16)


def compiled(model, device, **options):
    backend = "inductor" if device == "cuda" else "aot_eager"  # which needs no C++ compiler
    return torch.compile(model, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "int8-weight", "nvfp4", "mxfp4-weight"])
@torch.no_grad()
def test_one_graph_serves_any_row_count(device, format):
    model = network(device, format)
    fast = compiled(model, device, dynamic=True)
    fast(inputs(device, 3, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for leading in ((2, 7), (4, 64), (17, 3)):
            x = inputs(device, *leading)
            assert torch.equal(fast(x), model(x))


@pytest.mark.parametrize(
    ("format", "train"),
    [("fp8", False), ("nvfp4-weight", False), ("mxfp8", False)]
    + [(format, True) for format in TRAINED],
)
def test_gradients_compile(device, format, train):
    model = network(device, format, train=train)
    fast = compiled(model, device, dynamic=True)
    for rows in (37, 160):
        x = inputs(device, rows).requires_grad_()
        wanted = [x] + [parameter for parameter in model.parameters() if parameter.requires_grad]
        found = torch.autograd.grad(fast(x).square().sum(), wanted)
        expected = torch.autograd.grad(model(x).square().sum(), wanted)
        assert max(map(error, found, expected)) < 0.01


class Siblings(nn.Module):
    """Three layers read x, and the last after it has changed."""

    def __init__(self):
        super().__init__()
        self.q = nn.Linear(256, 384)
        self.k = nn.Linear(256, 100, bias=False)
        self.late = nn.Linear(256, 128, bias=False)

    def forward(self, x):
        return self.q(x), self.k(x), self.late(x.mul_(2))


def quantisations(model, *given, **options):
    """How often the compiled model quantises for several layers. It must give the eager bits."""
    fast = torch.compile(model, fullgraph=True, **options)
    for x in given:
        assert all(map(torch.equal, fast(x.clone()), model(x.clone())))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(given[0].clone())
    return sum(event.name == "ltbind::quantize_rows" for event in profile.events())


@pytest.mark.parametrize(
    ("format", "leading", "count"),
    [
        ("fp8", (2, 70), 1),
        ("int8", (99,), 1),
        ("fp8", (8,), 0),
        ("fp8-block", (99,), 0),
        ("mxfp8", (99,), 0),
    ],
)
@torch.inference_mode()
def test_inductor_quantises_an_input_once_for_all_its_layers(device, format, leading, count):
    model = convert(Siblings().to(device, torch.bfloat16), format)
    assert quantisations(model, inputs(device, *leading)) == count


@torch.no_grad()
def test_a_shared_input_may_have_any_rows_and_strides(device):
    model = convert(Siblings().to(device, torch.bfloat16))
    given = [inputs(device, *leading).transpose(0, 1) for leading in ((5, 40), (2, 3), (9, 2))]
    assert quantisations(model, *given, dynamic=True) == 1


@pytest.mark.parametrize("difference", ["format", "calibration"])
@torch.no_grad()
def test_layers_that_quantise_otherwise_share_nothing(device, difference):
    model = convert(Siblings().to(device, torch.bfloat16), skip="k")
    convert(model.k, "int8" if difference == "format" else "fp8")
    if difference == "calibration":
        model.k.input_scale = torch.tensor([0.01], device=device)
    assert quantisations(model, inputs(device, 99)) == 0


def test_gradients_pass_a_shared_input(device):
    model, x = convert(Siblings().to(device, torch.bfloat16)), inputs(device, 99).requires_grad_()

    def eager(x):
        return model(x + 1)

    def gradient(forward):
        loss = sum(y.float().square().sum() for y in forward(x))
        return torch.autograd.grad(loss, x)[0]

    assert error(gradient(torch.compile(eager, fullgraph=True)), gradient(eager)) < 0.01
    torch.library.opcheck(torch.ops.ltbind.quantize_rows, (x.detach()[None].mT, "fp8"))


@pytest.mark.parametrize("format", ["fp8", "int8"])
@torch.no_grad()
def test_the_product_of_quantised_rows_under_both_of_its_names(device, format):
    """AOTInductor's packages of ltbind 0.1 call it as `linear`, with " shared" after the format."""
    layer, x = network(device, format)[0], inputs(device, 2, 70)
    values, row_scales = torch.ops.ltbind.quantize_rows(x, format)
    weight = layer.weight_values.view(torch.int8)
    tensors = (values, weight, layer.bias.detach(), layer.weight_scale, row_scales)
    assert torch.equal(torch.ops.ltbind.linear_of_rows(*tensors, format, x.dtype), layer(x))
    assert torch.equal(torch.ops.ltbind.linear(*tensors, f"{format} shared", x.dtype), layer(x))
    torch.library.opcheck(torch.ops.ltbind.linear_of_rows, (*tensors, format, x.dtype))


@torch.no_grad()
def test_aot_inductor_quantises_an_input_once(device, tmp_path):
    if torch.__version__ < "2.13":  # it is refused, as another test shows
        return
    model, x = convert(Siblings().to(device, torch.bfloat16)), inputs(device, 99)
    program, path = torch.export.export(model, (x.clone(),)), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    packaged = torch._inductor.aoti_load_package(path)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = packaged(x.clone())
    assert all(map(torch.equal, found, model(x.clone())))
    assert sum(event.name == "ltbind::linear_of_rows" for event in profile.events()) == 2


@pytest.mark.parametrize("format", ["fp8", "int8", "fp8-weight"])
def test_an_exported_program_refuses_integers(device, format):
    x = inputs(device, 40)
    program = torch.export.export(network(device, format), (x,)).module()
    with pytest.raises(TypeError, match=r"the input of a converted layer is torch\.int8"):
        program(x.to(torch.int8))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@torch.no_grad()
def test_aot_inductor_is_right_or_refused(device, tmp_path, format):
    model, x = network(device, format), inputs(device, 40)
    program, path = torch.export.export(model, (x,)), str(tmp_path / "model.pt2")
    if torch.__version__ < "2.13":
        with pytest.raises(RuntimeError, match="AOTInductor needs torch"):
            torch._inductor.aoti_compile_and_package(program, package_path=path)
    else:
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        assert torch.equal(torch._inductor.aoti_load_package(path)(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("format", "operator"),
    [("fp8", "linear"), ("mxfp4-weight", "linear"), ("nvfp4", "nvfp4_linear")],
)
def test_export_saves_and_loads(device, strict, tmp_path, format, operator):
    model, shapes = network(device, format), ({0: torch.export.Dim("rows")},)
    program = torch.export.export(model, (inputs(device, 8),), dynamic_shapes=shapes, strict=strict)
    assert f"ltbind.{operator}" in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    x = inputs(device, 50)
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


@torch.no_grad()
def test_make_fx_sees_the_operator(device):
    from torch.fx.experimental.proxy_tensor import make_fx

    model, x = network(device), inputs(device, 5)
    assert torch.equal(make_fx(model)(inputs(device, 5))(x), model(x))


@pytest.mark.parametrize(
    "format", [*TRAINED, "int8", "fp8-weight", "int8-weight", *tiny.MICROSCALED]
)
def test_opcheck_of_a_frozen_layer(device, format):
    layer, x = network(device, format)[0], inputs(device, 2, 9).requires_grad_()
    arguments = (
        x,
        layer.weight_values.view(torch.int8),
        layer.bias,
        layer.weight_scale,
        None,
        format,
        x.dtype,
    )
    operator = torch.ops.ltbind.linear
    if format.startswith("nvfp4"):
        operator, arguments = torch.ops.ltbind.nvfp4_linear, (*arguments, layer.weight_global_scale)
    torch.library.opcheck(operator.default, arguments)


@pytest.mark.parametrize("format", TRAINED)
@pytest.mark.parametrize(("for_dx", "for_dw"), [(True, True), (False, True), (True, False)])
def test_opcheck_of_a_training_layer(device, format, for_dx, for_dw):
    layer = network(device, format, train=True)[0]
    x = inputs(device, 2, 70).requires_grad_(for_dx)
    weight = layer.weight.requires_grad_(for_dw)
    arguments = (x, weight, layer.bias, format, x.dtype, for_dx, for_dw)
    torch.library.opcheck(torch.ops.ltbind.training_linear.default, arguments)
    y, *saved = (result.detach() for result in torch.ops.ltbind.training_linear(*arguments))
    arguments = (y, saved, format, x.dtype, x.dtype)
    torch.library.opcheck(torch.ops.ltbind.training_gradients.default, arguments)


@torch.no_grad()
def test_generate_with_a_static_cache(device):
    model, ids = convert(tiny.llama(device, torch.float32)), tiny.tokens(device)
    options = {"do_sample": False, "max_new_tokens": 6}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, cache_implementation="static", disable_compile=True, **options)
    config = transformers.CompileConfig(fullgraph=True)
    if device == "cpu":
        config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    found = model.generate(ids, cache_implementation="static", compile_config=config, **options)
    assert hasattr(model, "_compiled_call")
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "fp8-block", "int8-weight", *tiny.MICROSCALED])
@pytest.mark.parametrize("rows", [1, 96])
@torch.no_grad()
def test_graphs_follow_the_input_and_the_weight(format, rows):
    model, x, graph = network("cuda", format), inputs("cuda", rows), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    fast = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        for _ in range(5):  # the compiler warms up, captures, then replays
            x.copy_(inputs("cuda", rows))
            model.load_state_dict(network("cuda", format).state_dict())
            graph.replay()
            assert torch.equal(y, model(x)) and torch.equal(fast(x), y)
