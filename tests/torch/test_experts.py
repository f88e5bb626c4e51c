"""Mixtures of experts, converted."""

import copy
import pickle
import statistics

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.activations import ACT2FN

import ltbind
from ltbind.torch import convert, restore
from ltbind.torch._formats import FORMATS
from ltbind.torch.layers import grouped
from tests.torch import tiny
from tests.torch.mixtures import experts_of, mixture, routed
from tests.torch.tiny import EIGHT_BIT, error


@pytest.mark.parametrize("format", EIGHT_BIT)
@pytest.mark.parametrize(("kind", "tokens"), [("mixtral", 300), ("qwen3_moe", 1), ("gpt_oss", 9)])
def test_experts_compute_what_they_did_and_pass_gradients(device, format, kind, tokens):
    original = experts_of(mixture(kind, device))
    ours = pickle.loads(pickle.dumps(convert(copy.deepcopy(original), format)))
    assert ours.down_proj_values.itemsize == ours.gate_up_proj_values.itemsize == 1
    assert format in repr(ours) and error(ours.down_proj, original.down_proj) < 0.04
    stored = {"gate_up_proj_values", "gate_up_proj_scale", "down_proj_values", "down_proj_scale"}
    assert ours.state_dict().keys() == original.state_dict().keys() | stored
    x, chosen, weights = routed(device, tokens)
    wanted = x.requires_grad_(), weights.requires_grad_()
    found, expected = (own(x, chosen, weights) for own in (ours, original))
    assert error(found, expected) < 0.1
    gradients = (torch.autograd.grad(y.square().sum(), wanted) for y in (found, expected))
    assert max(map(error, *gradients)) < 0.15
    assert type(restore(ours)) is type(original)
    assert error(ours.gate_up_proj, original.gate_up_proj) < 0.04


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.filterwarnings("error:convert")
@torch.no_grad()
def test_a_mixture_converts_and_generates(device, kind):
    original, ids = mixture(kind, device, torch.float32), tiny.tokens(device)
    model = convert(copy.deepcopy(original), "int8-weight")
    found, expected = (own(ids).logits.flatten(0, 1) for own in (model, original))
    by_token = list(map(error, found, expected))
    assert 0 < statistics.median(by_token) < 0.03  # a token near a tie may go to another expert
    assert model.generate(ids, do_sample=False, min_new_tokens=2, max_new_tokens=2).shape == (2, 14)


def test_experts_compile(device):
    experts = convert(experts_of(mixture("mixtral", device)))
    backend = "inductor" if device == "cuda" else "aot_eager"
    fast = torch.compile(experts, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 90):
        x, *routing = routed(device, tokens)
        results = [own(x.requires_grad_(), *routing) for own in (fast, experts)]
        assert error(*results) < 0.04
        found, expected = (torch.autograd.grad(y.sum(), x)[0] for y in results)
        assert error(found, expected) < 0.04
    weights = experts.gate_up_proj_values.view(torch.int8), experts.gate_up_proj_scale
    offsets = torch.tensor([3, 3, 50, 90], device=device)
    torch.library.opcheck(torch.ops.ltbind.grouped_linear, (x, *weights, offsets, "fp8", x.dtype))


class Operators(TorchDispatchMode):
    """Notes the names of ltbind's operators that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "ltbind":
            self.names.append(function.name().removeprefix("ltbind::"))
        return function(*args, **kwargs or {})


def operators_of(experts, *inputs):
    with Operators() as seen:
        experts(*inputs)
    return seen.names


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_without_gradients_the_layer_is_one_call_that_agrees(device, format, tokens):
    experts = convert(experts_of(mixture("mixtral", device)), format)
    x, chosen, weights = routed(device, tokens)
    chosen[1::3, 0] = 4  # an expert of another rank
    prefix = "nvfp4_" if format.startswith("nvfp4") else ""
    assert operators_of(experts, x, chosen, weights) == [f"{prefix}mixture"]
    fused = experts(x, chosen, weights)
    assert fused.shape == x.shape and fused.dtype is x.dtype
    if tokens:
        weights.requires_grad_()
        assert operators_of(experts, x, chosen, weights) == [f"{prefix}grouped_linear"] * 2
        # A last bit of the hidden values may move them, or their scales, by a step of the format.
        step = 0.15 if format == "nvfp4" else 0.04
        assert error(fused, experts(x, chosen, weights)) < (0.01 if "weight" in format else step)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("number", [-1, 4, 99])
@pytest.mark.parametrize("learns", [False, True])
def test_a_number_that_is_no_experts_adds_nothing(device, kind, number, learns):
    experts = convert(experts_of(mixture(kind, device)), "int8-weight")
    x, chosen, weights = routed(device, 9)
    expected = experts(x, chosen[:, 1:], weights[:, 1:])
    chosen[:, 0], weights[::2, 0] = number, torch.nan
    found = experts(x.requires_grad_(learns), chosen, weights.requires_grad_(learns))
    assert error(found, expected) < 0.01
    if learns:
        dx, dweights = torch.autograd.grad(found.sum(), (x, weights))
        assert dx.isfinite().all() and dweights[:, 1].any() and not dweights[:, 0].any()


@pytest.mark.parametrize(
    ("activation", "has_gate", "is_fused"),
    [
        ("swish", True, True),
        ("gelu", True, False),
        ("relu2", False, False),
        *[
            (name, False, True)
            for name in ("silu", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh")
        ],
    ],
)
@torch.no_grad()
def test_only_a_known_activation_is_fused(device, activation, has_gate, is_fused):
    original = experts_of(mixture("mixtral", device, torch.float16))
    original.act_fn, original.has_gate = ACT2FN[activation], has_gate
    if not has_gate:
        original.up_proj = torch.nn.Parameter(original.gate_up_proj[:, :256].clone())
        del original.gate_up_proj
    experts, inputs = convert(original, "int8-weight"), routed(device, 9, torch.float16)
    assert (operators_of(experts, *inputs) == ["mixture"]) == is_fused
    found = experts(*inputs)
    experts.act_fn.register_forward_hook(lambda *_: None)
    assert "mixture" not in operators_of(experts, *inputs)
    assert error(found, experts(*inputs)) < 2e-3


@torch.no_grad()
def test_under_autocast_the_result_has_the_dtype_of_the_input(device):
    experts = convert(experts_of(mixture("mixtral", device, torch.float32)))
    inputs = routed(device, 9, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found = experts(*inputs)
    assert found.dtype is torch.float32 and error(found, experts(*inputs)) < 0.04


def test_the_one_call_compiles_and_exports(device):
    experts = convert(experts_of(mixture("mixtral", device)))
    backend = "inductor" if device == "cuda" else "aot_eager"
    fast = torch.compile(experts, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 90):
        x, chosen, weights = routed(device, tokens)
        assert torch.equal(fast(x, chosen, weights), experts(x, chosen, weights))
    program = torch.export.export(experts, (x, chosen, weights))
    assert "ltbind.mixture" in str(program.graph)

    wanted = x.requires_grad_(), weights.requires_grad_()
    results = [own(x, chosen, weights) for own in (program.module(), experts)]
    gradients = (torch.autograd.grad(y.sum(), wanted) for y in results)
    assert max(map(error, *gradients)) < 0.01
    up = experts.gate_up_proj_values.view(torch.int8), experts.gate_up_proj_scale
    down = experts.down_proj_values.view(torch.int8), experts.down_proj_scale
    arguments = (x, chosen, weights, *up, *down, "swiglu", "fp8", x.dtype)
    torch.library.opcheck(torch.ops.ltbind.mixture, arguments)


@pytest.mark.parametrize("format", ["mxfp4-weight", "nvfp4-weight"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_4_bit_experts_compile_and_export(device, kind, format):
    experts = convert(experts_of(mixture(kind, device)), format).requires_grad_(False)
    backend = "inductor" if device == "cuda" else "aot_eager"
    torch.compiler.reset()
    fast = torch.compile(experts, fullgraph=True, dynamic=True, backend=backend)
    x, chosen, weights = routed(device, 20)
    assert error(fast(x, chosen, weights), experts(x, chosen, weights)) < 0.01
    program = torch.export.export(experts, (x, chosen, weights)).module()
    wanted = x.requires_grad_(), weights.requires_grad_()
    expected = torch.autograd.grad(experts(x, chosen, weights).sum(), wanted)
    for own in (fast, program):
        found = torch.autograd.grad(own(x, chosen, weights).sum(), wanted)
        assert max(map(error, found, expected)) < 0.02


def test_opcheck_of_nvfp4_experts(device):
    experts = convert(experts_of(mixture("mixtral", device)), "nvfp4-weight")
    up = experts.gate_up_proj_values.view(torch.int8), experts.gate_up_proj_scale
    down = experts.down_proj_values.view(torch.int8), experts.down_proj_scale
    wholes = experts.gate_up_proj_global_scale, experts.down_proj_global_scale
    x, *routing = routed(device, 20)
    offsets, options = torch.tensor([3, 3, 9, 20], device=device), (experts.format, x.dtype)
    check, operators = torch.library.opcheck, torch.ops.ltbind
    check(operators.nvfp4_grouped_gradient, (x, *down, offsets, experts.format, wholes[1]))
    check(operators.nvfp4_grouped_linear, (x.requires_grad_(), *up, offsets, *options, wholes[0]))
    check(operators.nvfp4_mixture, (x, *routing, *up, *down, "swiglu", *options, *wholes))


@pytest.mark.parametrize(
    "format", ["fp8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp4-weight", "nvfp4"]
)
@pytest.mark.parametrize("columns", [32, 256])
def test_the_backward_pass_widens_a_part_at_a_time(device, monkeypatch, format, columns):
    weight = torch.randn(3, 200, 400, device=device) * torch.arange(1, 401, device=device)
    values, scale, global_scale = FORMATS[format].quantized(weight)
    dy = torch.randn(20, 200, device=device, dtype=torch.bfloat16)
    arguments = (
        dy,
        values.view(torch.int8),
        scale,
        torch.tensor([3, 3, 18], device=device),
        format,
    )
    gradient = torch.ops.ltbind.grouped_gradient
    if global_scale is not None:
        gradient, arguments = torch.ops.ltbind.nvfp4_grouped_gradient, (*arguments, global_scale)
    whole, sizes, multiply = gradient(*arguments), [], ltbind.grouped_matmul

    def noted(x, w, *others, **options):
        sizes.append(w.nbytes)
        return multiply(x, w, *others, **options)

    limit = 3 * 200 * columns * dy.itemsize
    monkeypatch.setattr(grouped, "_WIDENED_BYTES", limit)
    monkeypatch.setattr(ltbind, "grouped_matmul", noted)
    assert error(gradient(*arguments), whole) < 4e-3
    assert max(sizes) == limit


def test_an_adapter_on_converted_experts_is_refused():
    def adapted(model):
        config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
        return peft.get_peft_model(model, config)

    with pytest.raises(ValueError, match="no `target_parameters` found"):  # PEFT's own
        adapted(convert(mixture("mixtral", "cpu")))
    with pytest.raises(TypeError, match=r"skip='\*\.experts'"):
        convert(adapted(mixture("mixtral", "cpu")))
    assert "format='fp8'" in repr(convert(adapted(mixture("mixtral", "cpu")), skip="*.experts"))


@pytest.mark.filterwarnings("ignore:target_parameters")
def test_a_stored_adapter_on_experts_is_not_loaded_in_part(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    peft.get_peft_model(mixture("mixtral", "cpu"), config).save_pretrained(tmp_path)
    with pytest.raises(TypeError, match=r"adapter on experts.*skip='\*\.experts'"):
        peft.PeftModel.from_pretrained(convert(mixture("mixtral", "cpu")), tmp_path)


@pytest.mark.parametrize("format", ["fp8", "fp8-tensor", "fp8-block", "int8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_stack_is_quantised_one_expert_at_a_time(device, kind, format):
    experts, sizes = experts_of(mixture(kind, device)), []
    stack = experts.gate_up_proj.mT if experts.is_transposed else experts.gate_up_proj
    alone = [FORMATS[format].quantized(matrix) for matrix in stack]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.dtype is torch.float32:
                sizes.append(result.numel())
            return result

    with Watch():
        convert(experts, format)
    assert max(sizes) == stack[0].numel()
    for (values, scale, _), own, own_scale in zip(
        alone, experts.gate_up_proj_values, experts.gate_up_proj_scale, strict=True
    ):
        assert torch.equal(values.view(own.dtype), own) and torch.equal(scale, own_scale)
