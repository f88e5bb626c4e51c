"""Mixtures of experts, converted."""

import copy
import pickle
import statistics

import peft
import pytest
import torch

from ltbind.torch import convert, restore
from ltbind.torch._formats import FORMATS
from models import tiny
from models.mixtures import experts_of, mixture, routed
from models.tiny import error


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("kind", "tokens"), [("mixtral", 300), ("qwen3_moe", 1), ("gpt_oss", 9)])
def test_experts_compute_what_they_did_and_pass_gradients(device, format, kind, tokens):
    original = experts_of(mixture(kind, device))
    ours = pickle.loads(pickle.dumps(convert(copy.deepcopy(original), format)))
    assert ours.down_proj.itemsize == ours.gate_up_proj.itemsize == 1 and format in repr(ours)
    scales = {"gate_up_proj_scale", "down_proj_scale"}
    assert ours.state_dict().keys() == original.state_dict().keys() | scales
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
    by_token = [*map(error, *(own(ids).logits.flatten(0, 1) for own in (model, original)))]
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
        assert error(*(torch.autograd.grad(y.sum(), x)[0] for y in results)) < 0.04
    weights = experts.gate_up_proj.view(torch.int8), experts.gate_up_proj_scale
    offsets = torch.tensor([3, 3, 50, 90], device=device)
    torch.library.opcheck(torch.ops.ltbind.grouped_linear, (x, *weights, offsets, "fp8", x.dtype))


def test_an_adapter_on_converted_experts_is_refused():
    def adapted(model):
        config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
        return peft.get_peft_model(model, config)

    with pytest.raises(TypeError, match=r"skip='\*\.experts'"):
        adapted(convert(mixture("mixtral", "cpu")))
    with pytest.raises(TypeError, match=r"skip='\*\.experts'"):
        convert(adapted(mixture("mixtral", "cpu")))
    assert "format='fp8'" in repr(convert(adapted(mixture("mixtral", "cpu")), skip="*.experts"))
