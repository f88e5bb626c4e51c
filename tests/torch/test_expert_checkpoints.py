"""Mixtures of experts, saved and loaded."""

import pytest
import torch
import transformers
from packaging.version import Version

import ltbind.torch
from ltbind.torch import convert, restore
from ltbind.torch._formats import FORMATS
from tests.torch import checkpoints
from tests.torch.mixtures import SIZES, experts_of, mixture, routed
from tests.torch.tiny import error


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("format", ["fp8", "fp8-tensor", "fp8-block", "int8-weight"])
def test_a_saved_mixture_is_read_back(device, tmp_path, kind, format, recwarn):
    model = convert(mixture(kind, device), format)
    ltbind.torch.save_pretrained(model, tmp_path)
    loaded = ltbind.torch.from_pretrained(tmp_path, device)
    assert experts_of(loaded).format == format
    ours, expected = loaded.state_dict(), model.state_dict()
    assert ours.keys() == expected.keys()
    assert all(torch.equal(ours[key].float(), expected[key].float()) for key in ours)
    warned = any("transformers cannot" in str(warning.message) for warning in recwarn)
    assert warned == (format not in ("fp8", "fp8-tensor"))
    if warned:
        return
    theirs = type(model).from_pretrained(tmp_path)
    for name, weight in experts_of(restore(model)).named_parameters():
        assert error(getattr(experts_of(theirs), name), weight.cpu()) < 2**-7


def test_experts_that_the_format_cannot_hold_are_refused(tmp_path):
    with pytest.raises(ValueError, match="save the model's state_dict"):
        ltbind.torch.save_pretrained(convert(mixture("gpt_oss", "cpu")), tmp_path)


def write_checkpoint(model, folder, format, settings):
    """As "fp8" checkpoints have it: a linear layer for each expert."""
    model.save_pretrained(folder)
    tensors, layer_format = checkpoints.stored(folder), FORMATS[format]
    for key in [key for key in tensors if ".experts." in key]:
        tensors[key], tensors[f"{key}_scale_inv"], _ = layer_format.quantized(tensors[key])
        if settings.get("activation_scheme") == "static":
            tensors[key.replace(".weight", ".input_scale")] = torch.ones(())
    checkpoints.edit_tensors(folder, tensors)
    settings = {"quant_method": "fp8", **settings}
    checkpoints.edit_config(folder, quantization_config=settings)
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
    """Its experts are published as [experts, in, out], and transformers transposes them."""
    rope = {"rope_type": "default", "mrope_section": [8, 4, 4]}
    text = {**SIZES, "num_experts": 4, "moe_intermediate_size": inner, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 128, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config).to(device, torch.bfloat16)


def with_unlike_scales(model):
    for weight in (experts_of(model).gate_up_proj, experts_of(model).down_proj):
        for axis, size in enumerate(weight.shape):
            weight.data.movedim(axis, -1).mul_(torch.linspace(0.4, 1.6, size).to(weight))
    return model


def write_stacks(model, folder, stored, *, transposed=False, **settings):
    """Each projection's experts as one tensor, in the model's layout or `transposed`."""
    experts, layer_format = experts_of(with_unlike_scales(model)), FORMATS[stored]
    granite = model.config.model_type == "granitemoe"  # it has older names in its files
    model.save_pretrained(folder, save_original_format=granite)
    changes = {}
    for key, weight in checkpoints.stored(folder).items():
        if weight.ndim == 3:
            values, scale, _ = layer_format.quantized(
                weight.mT if experts.is_transposed else weight
            )
            if transposed != experts.is_transposed:
                values = values.mT
                scale = scale.mT if scale.ndim == 3 else scale
            suffix = "_scale_inv" if settings["quant_method"] == "fp8" else "_scale"
            changes |= {key: values.contiguous(), key + suffix: scale.contiguous()}
            if settings.get("activation_scheme") == "static":
                changes[f"{key}_activation_scale"] = torch.ones(len(weight))
    checkpoints.edit_tensors(folder, changes)
    checkpoints.edit_config(folder, quantization_config=settings)


def by_output(kind):
    groups = checkpoints.scheme(kind, "channel", "token")
    return {"quant_method": "compressed-tensors", "config_groups": groups}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    "kind", ["granitemoe", "gpt_oss", "mixtral", "vision", "vision, transposed"]
)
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
    write_stacks(original, tmp_path, stored, transposed="transposed" in kind, **settings)
    ours, given = experts_of(ltbind.torch.from_pretrained(tmp_path, device)), routed(device, 7)
    assert ours.format == stored.removesuffix("-tensor") and ours.down_proj_values.is_contiguous()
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
    write_stacks(vision_mixture("cpu", inner=128), tmp_path, "fp8-block", transposed=True, **BLOCKS)
    with pytest.raises(ValueError, match="down_proj is square"):
        ltbind.torch.from_pretrained(tmp_path, "cpu")


@pytest.mark.parametrize("kind", ["granitemoe", "mixtral", "qwen3_moe"])
@pytest.mark.parametrize("blocks", [(128, 128), None])
@pytest.mark.filterwarnings("ignore:the input of an expert")
def test_a_mixture_that_transformers_quantised_and_saved_loads(tmp_path, monkeypatch, kind, blocks):
    """It stores the weights under their former names, and the scales under the stack's."""
    if kind != "granitemoe" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("5.17 fails to save these, or saves scales that it cannot read itself")
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)  # needs a GPU
    original = with_unlike_scales(mixture(kind, "cpu"))
    original.save_pretrained(tmp_path / "plain")
    left = ["k_proj", "v_proj", "lm_head"]  # under a block high, they would get stray scales
    settings = transformers.FineGrainedFP8Config("dynamic", blocks, modules_to_not_convert=left)
    theirs = type(original).from_pretrained(
        tmp_path / "plain", quantization_config=settings, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "fp8")
    ours = experts_of(ltbind.torch.from_pretrained(tmp_path / "fp8", "cpu"))
    for name in ("gate_up_proj", "down_proj"):
        weight, scale = (getattr(experts_of(theirs), name + end) for end in ("", "_scale_inv"))
        assert torch.equal(getattr(ours, f"{name}_values"), weight.view(torch.uint8))
        assert (getattr(ours, f"{name}_scale") == scale).all()


@pytest.mark.parametrize(
    ("missing", "stack", "shape", "text"),
    [
        (("w2",), "down_proj", (3, 1, 2), r"down_proj_scale_inv is \[3, 1, 2\], not one for each"),
        (("w1", "w3"), "gate_up_proj", (4, 3, 1), r"gate_up_proj_scale_inv is \[4, 3, 1\]"),
        (("0.w1",), "gate_up_proj", (4, 4, 1), r"lacks \S+0\.w1\.weight_scale"),
    ],
)
def test_a_stacked_scale_that_cannot_be_shared_out_is_named(tmp_path, missing, stack, shape, text):
    tensors = write_checkpoint(mixture("mixtral", "cpu"), tmp_path, "fp8-block", BLOCKS)
    changes = {
        key: None for key in tensors if key.removesuffix(".weight_scale_inv").endswith(missing)
    }
    changes[f"model.layers.0.block_sparse_moe.experts.{stack}_scale_inv"] = torch.ones(shape)
    checkpoints.edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=text):
        ltbind.torch.from_pretrained(tmp_path, "cpu")


@pytest.mark.parametrize("ignored", ["model.layers.0.mlp.experts", "re:.*experts$"])
def test_ignoring_the_module_of_experts_leaves_their_layers_targeted(tmp_path, ignored):
    settings = by_output("float") | {"ignore": [ignored]}
    write_checkpoint(mixture("qwen3_moe", "cpu"), tmp_path, "fp8", settings)
    assert experts_of(ltbind.torch.from_pretrained(tmp_path, "cpu")).format == "fp8"


def write_modelopt(model, folder, algorithm, rewrite):
    """`rewrite(name, stack)` gives the tensors that stand for a stack in nvidia-modelopt 0.49."""
    model.save_pretrained(folder, save_original_format=False)
    changes = {}
    for key, stack in checkpoints.stored(folder).items():
        if stack.ndim == 3:
            changes |= {key: None} | rewrite(key, stack)
    checkpoints.edit_tensors(folder, changes)
    settings = {"quant_method": "modelopt", "quant_algo": algorithm}
    checkpoints.edit_config(folder, quantization_config=settings)


def as_layers(key, stack):
    module, _, name = key.rpartition(".")
    parts, tensors = name.removesuffix("_proj").split("_"), {}
    for i, expert in enumerate(stack):
        for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
            stored = f"{module}.{i}.{part}_proj"
            values, scale, _ = FORMATS["fp8"].quantized(weight)
            tensors |= {f"{stored}.weight": values, f"{stored}.weight_scale": scale.flatten()}
    return tensors


@pytest.mark.parametrize("kind", ["granitemoe", "vision"])
def test_stacks_that_modelopt_split_into_layers_load_unchanged(tmp_path, kind):
    original = vision_mixture("cpu") if kind == "vision" else mixture(kind, "cpu")
    write_modelopt(with_unlike_scales(original), tmp_path, "FP8_PER_CHANNEL_PER_TOKEN", as_layers)
    ours = restore(experts_of(ltbind.torch.from_pretrained(tmp_path, "cpu")))
    expected = restore(convert(experts_of(original)))
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_layers_of_experts_whose_gates_interleave_are_refused(tmp_path):
    write_modelopt(mixture("gpt_oss", "cpu"), tmp_path, "FP8_PER_CHANNEL_PER_TOKEN", as_layers)
    with pytest.raises(ValueError, match=r"experts\.0\.down_proj\.weight is quantised, but"):
        ltbind.torch.from_pretrained(tmp_path, "cpu")


@pytest.mark.filterwarnings("ignore:the input of an expert")
def test_one_scale_serves_a_whole_stack(tmp_path):
    def rewrite(key, stack):
        scale = stack.float().abs().max() / 448
        values = (stack.float() / scale).to(torch.float8_e4m3fn)
        return {key: values, f"{key}_weight_scale": scale, f"{key}_input_scale": torch.ones(())}

    original = mixture("gpt_oss", "cpu")
    write_modelopt(original, tmp_path, "FP8", rewrite)
    ours = restore(experts_of(ltbind.torch.from_pretrained(tmp_path, "cpu")))
    for name in ("gate_up_proj", "down_proj"):
        assert 0 < error(getattr(ours, name), getattr(experts_of(original), name)) < 0.04


def test_modelopts_block_scales_of_a_transposed_stack_are_refused_even_if_square(tmp_path):
    def rewrite(key, stack):
        count, down, across = FORMATS["fp8-block"].scale_shape(stack.shape)
        scale = torch.ones(count, down, 1, across, 1)
        return {key: stack.to(torch.float8_e4m3fn), f"{key}_weight_scale": scale}

    write_modelopt(mixture("gpt_oss", "cpu"), tmp_path, "FP8_PB_WO", rewrite)
    with pytest.raises(ValueError, match=r"down_proj_weight_scale is .* \[4, 2, 1, 1, 1\]"):
        ltbind.torch.from_pretrained(tmp_path, "cpu")


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize(
    "target", ["model.layers.0.mlp.experts", "re:.*experts$", "MixtralExperts"]
)
def test_a_config_may_name_the_module_of_the_experts(tmp_path, stacked, target):
    settings, model = by_output("float"), mixture("mixtral", "cpu")
    own = checkpoints.scheme("float", "channel")["group_0"] | {"targets": [target]}
    settings["config_groups"]["experts"] = own
    settings["ignore"] = ["re:.*gate"]  # the router, though it matches gate_up_proj too
    if stacked:
        write_stacks(model, tmp_path, "fp8", **settings | {"ignore": []})
    else:
        write_checkpoint(model, tmp_path, "fp8", settings)
    assert experts_of(ltbind.torch.from_pretrained(tmp_path, "cpu")).format == "fp8-weight"


def four_bits(*shape):
    return torch.zeros(shape, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


@pytest.mark.parametrize(
    ("key", "tensor", "text"),
    [
        ("mlp.experts.down_proj", four_bits(4, 128, 128), "is F4"),
        ("self_attn.q_proj.weight", four_bits(128, 64), "is F4"),
        ("block_sparse_moe.experts.0.w1.weight", torch.ones(256, 128), "under two names"),
    ],
)
def test_a_foreign_tensor_is_named(tmp_path, key, tensor, text):
    write_stacks(mixture("mixtral", "cpu"), tmp_path, "fp8-block", **BLOCKS)
    checkpoints.edit_tensors(tmp_path, {f"model.layers.0.{key}": tensor})
    with pytest.raises(ValueError, match=rf"model\.layers\.0\.\S+ {text}"):
        ltbind.torch.from_pretrained(tmp_path, "cpu")
