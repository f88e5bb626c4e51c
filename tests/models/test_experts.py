"""Mixtures of experts: converted, and loaded from checkpoints."""

import copy
import pickle
import statistics

import peft
import pytest
import torch
import transformers

import ltbind.torch
from ltbind.torch import convert, restore
from ltbind.torch._formats import FORMATS
from models import checkpoints, tiny
from models.tiny import error

SIZES = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
CONFIGS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32},  # transposed, and with biases
    "granitemoe": {"num_local_experts": 4},
}


def mixture(kind, device, dtype=torch.bfloat16):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **CONFIGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for parameter in experts_of(model).parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return model.to(device, dtype).eval()


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def routed(device, tokens, dtype=torch.bfloat16):
    weights, chosen = torch.rand(tokens, 4, device=device, dtype=dtype).topk(2)
    return torch.randn(tokens, 128, device=device, dtype=dtype), chosen, weights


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


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("format", ["fp8", "fp8-block", "int8-weight"])
def test_a_saved_mixture_is_read_back(device, tmp_path, kind, format, recwarn):
    model = convert(mixture(kind, device), format)
    ltbind.torch.save_pretrained(model, tmp_path)
    ours, expected = ltbind.torch.from_pretrained(tmp_path, device).state_dict(), model.state_dict()
    assert ours.keys() == expected.keys()
    assert all(torch.equal(ours[key].float(), expected[key].float()) for key in ours)
    warned = any("transformers cannot" in str(warning.message) for warning in recwarn)
    assert warned == (format != "fp8")
    if warned:
        return
    theirs = type(model).from_pretrained(tmp_path)
    for name, weight in experts_of(restore(model)).named_parameters():
        assert error(getattr(experts_of(theirs), name), weight.cpu()) < 2**-7


def test_experts_that_the_format_cannot_hold_are_refused(tmp_path):
    with pytest.raises(ValueError, match="save the model's state_dict"):
        ltbind.torch.save_pretrained(convert(mixture("gpt_oss", "cpu")), tmp_path)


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


def write_checkpoint(model, folder, format, settings):
    """As "fp8" checkpoints have it: a linear layer for each expert."""
    model.save_pretrained(folder)
    tensors, form = checkpoints.stored(folder), FORMATS[format]
    for key in [key for key in tensors if ".experts." in key]:
        tensors[key], tensors[f"{key}_scale_inv"] = form.quantized(tensors[key])
        if settings.get("activation_scheme") == "static":
            tensors[key.replace(".weight", ".input_scale")] = torch.ones(())
    checkpoints.edit_tensors(folder, tensors)
    settings = {"quant_method": "fp8", **settings}
    checkpoints.edit_json(folder / "config.json", lambda c: c.update(quantization_config=settings))
    return tensors


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize(
    ("stored", "settings", "format"),
    [
        ("fp8-block", {"weight_block_size": [128, 128]}, "fp8-block"),
        ("fp8-tensor", {"activation_scheme": "static"}, "fp8"),
    ],
)
@pytest.mark.filterwarnings("ignore:the input of an expert")
def test_experts_load_into_stacks(device, tmp_path, kind, stored, settings, format):
    original = mixture(kind, device)
    write_checkpoint(original, tmp_path, stored, settings)
    model, given = ltbind.torch.from_pretrained(tmp_path, device), routed(device, 7)
    assert experts_of(model).format == format
    assert error(experts_of(model)(*given), experts_of(original)(*given)) < 0.1
    for name, weight in experts_of(restore(model)).named_parameters():
        assert max(map(error, weight, getattr(experts_of(original), name))) < 0.04


@pytest.mark.parametrize(
    ("missing", "text"),
    [(".2.w3.", "all 4 experts"), (".w3.", "all 4 experts"), (".w2.", "not its down_proj")],
)
def test_a_missing_expert_is_named(tmp_path, missing, text):
    settings = {"weight_block_size": [128, 128]}
    tensors = write_checkpoint(mixture("mixtral", "cpu"), tmp_path, "fp8-block", settings)
    checkpoints.edit_tensors(tmp_path, {key: None for key in tensors if missing in key})
    with pytest.raises(ValueError, match=text):
        ltbind.torch.from_pretrained(tmp_path, "cpu")


def vision_mixture(device, inner=256):
    """Its experts are published as [experts, in, out], and transformers turns them."""
    rope = {"rope_type": "default", "mrope_section": [8, 4, 4]}
    text = {**SIZES, "num_experts": 4, "moe_intermediate_size": inner, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 128, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config).to(device, torch.bfloat16)


def write_stacks(model, folder, stored, turn=False, **settings):
    """Each projection's experts as one tensor. `turn` stores it against the model's layout."""
    experts, form = experts_of(model), FORMATS[stored]
    for weight in (experts.gate_up_proj, experts.down_proj):  # so that no two scales are alike
        for axis, size in enumerate(weight.shape):
            weight.data.movedim(axis, -1).mul_(torch.linspace(0.4, 1.6, size).to(weight))
    granite = model.config.model_type == "granitemoe"  # it has older names in its files
    model.save_pretrained(folder, save_original_format=granite)
    changes = {}
    for key, weight in checkpoints.stored(folder).items():
        if weight.ndim == 3:
            values, scale = form.quantized(weight.mT if experts.is_transposed else weight)
            if turn != experts.is_transposed:
                values, scale = values.mT, scale.mT if scale.ndim == 3 else scale
            suffix = "_scale_inv" if settings["quant_method"] == "fp8" else "_scale"
            changes |= {key: values.contiguous(), key + suffix: scale.contiguous()}
            if settings.get("activation_scheme") == "static":
                changes[f"{key}_activation_scale"] = torch.ones(len(weight))
    checkpoints.edit_tensors(folder, changes)
    checkpoints.edit_json(folder / "config.json", lambda c: c.update(quantization_config=settings))


def by_output(kind):
    groups = checkpoints.scheme(kind, "channel", "token")
    return {"quant_method": "compressed-tensors", "config_groups": groups}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss", "mixtral", "vision", "vision, turned"])
@pytest.mark.parametrize(
    ("stored", "settings"),
    [
        ("fp8", by_output("float")),
        ("int8", by_output("int")),
        ("fp8-block", BLOCKS),
        ("fp8-tensor", {"quant_method": "fp8"}),
    ],
)
@pytest.mark.filterwarnings("ignore:the input of an expert")
def test_experts_that_are_stored_stacked_load_unchanged(device, tmp_path, kind, stored, settings):
    original = vision_mixture(device) if "vision" in kind else mixture(kind, device)
    write_stacks(original, tmp_path, stored, "turned" in kind, **settings)
    ours, given = experts_of(ltbind.torch.from_pretrained(tmp_path, device)), routed(device, 7)
    assert ours.format == stored.removesuffix("-tensor") and ours.down_proj.is_contiguous()
    assert error(ours(*given), experts_of(original)(*given)) < 0.1
    expected = restore(convert(experts_of(original).cpu(), stored)).state_dict()
    torch.testing.assert_close(restore(ours).cpu().state_dict(), expected, rtol=0, atol=0)


def test_a_stack_from_transformers_own_quantiser_loads(tmp_path):
    original = mixture("granitemoe", "cpu")
    checkpoints.write_fp8(original, tmp_path, ("_proj.weight", "put_linear.weight"))
    model = ltbind.torch.from_pretrained(tmp_path, "cpu")
    assert experts_of(model).format == "fp8-block"
    for name, weight in experts_of(restore(model)).named_parameters():
        assert 0 < error(weight, getattr(experts_of(original), name)) < 0.04


def test_calibrated_scales_of_a_stack_are_left_with_a_warning(tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    write_stacks(mixture("mixtral", "cpu"), tmp_path, "fp8-tensor", **settings)
    with pytest.warns(UserWarning, match="finer scales") as warned:
        assert experts_of(ltbind.torch.from_pretrained(tmp_path, "cpu")).format == "fp8"
    assert warned[0].filename == __file__


@pytest.mark.parametrize(
    ("suffix", "tensor", "text"),
    [
        ("_scale_inv", None, r"lacks \S+down_proj_scale or \S+down_proj_scale_inv"),
        ("_scale_inv", torch.ones(4, 2, 1), r"\[4, 2, 1\], but .* \[4, 1, 2\]"),
        ("_scale_inv", torch.ones(1, 2), r"\[1, 2\], but .* \[4, 1, 2\]"),
        ("_scale_inv", -torch.ones(4, 1, 2), "holds -1.0"),
        ("_zero_point", torch.ones(4, 1, 2), "no zero points"),
        ("", torch.ones(3, 128, 256).to(torch.float8_e4m3fn), r"calls for .* \[4, 128, 256\]"),
        ("", torch.ones(4, 128, 256), "not its down_proj"),
    ],
)
def test_a_damaged_stack_is_named(tmp_path, suffix, tensor, text):
    write_stacks(mixture("mixtral", "cpu"), tmp_path, "fp8-block", **BLOCKS)
    checkpoints.edit_tensors(tmp_path, {f"model.layers.0.mlp.experts.down_proj{suffix}": tensor})
    with pytest.raises(ValueError, match=text):
        ltbind.torch.from_pretrained(tmp_path, "cpu")


def test_the_layout_of_a_square_stack_is_not_guessed(tmp_path):
    write_stacks(vision_mixture("cpu", inner=128), tmp_path, "fp8-block", turn=True, **BLOCKS)
    with pytest.raises(ValueError, match="down_proj is square"):
        ltbind.torch.from_pretrained(tmp_path, "cpu")
