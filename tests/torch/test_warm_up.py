"""`warm_up`: afterwards no call of a converted layer loads a kernel."""

import copy

import pytest
import torch
from torch import nn

import ltbind
from ltbind._runtime.device import context
from ltbind._runtime.plan import program
from ltbind.torch import _warm_up, convert, warm_up
from ltbind.torch._formats import FORMATS
from tests.torch import tiny
from tests.torch.mixtures import experts_of, mixture, routed

BF16 = torch.bfloat16
ROWS = (*range(1, 70), *range(70, 1200, 37), *range(1200, 20_000, 1571), 20_000)


@pytest.fixture
def loaded(emulated, monkeypatch):
    """The variants that are loaded. Calls are planned as usual, but launch nothing."""
    backend, variants = context.state.backend, []
    load = backend.load_kernel

    def load_and_list(variant, capability):
        variants.append(variant)
        return load(variant, capability)

    monkeypatch.setattr(backend, "load_kernel", load_and_list)
    monkeypatch.setattr(program, "in_order", lambda steps: lambda *arguments: None)
    monkeypatch.setattr(context.state.device(), "l2_size", 8 << 20)
    return variants


def layer_of(format, device="cpu", k=1024, n=272, **options):
    return convert(nn.Sequential(nn.Linear(k, n, device=device, dtype=BF16)), format, **options)


def test_fp8_compiles_the_tiled_kernel_only_for_the_rows_that_take_it(loaded):
    warm_up(layer_of("fp8"))
    heights = {dict(x.defines)["ROWS"] for x in loaded if x.name == "tiled_hopper"}
    assert heights == {32}


def test_every_tiling_is_compiled_even_if_all_counts_choose_the_same(loaded):
    warm_up(layer_of("fp8-block-weight", k=128, n=16))
    assert max(dict(x.defines)["ROWS"] for x in loaded if x.name == "tiled_hopper") >= 128


@pytest.mark.parametrize("format", FORMATS)
def test_no_row_count_loads_a_kernel_afterwards(loaded, format):
    model = layer_of(format)
    warm_up(model)
    assert loaded
    loaded.clear()
    with torch.inference_mode():
        for rows in ROWS:
            model(torch.empty(rows, 1024, dtype=BF16))
        for leading in ((), (3, 1), (2, 300), (4, 5, 60)):
            model(torch.empty(*leading, 1024, dtype=BF16))
    x = torch.zeros(5, 1024, dtype=BF16, requires_grad=True)
    model(x).sum().backward()
    assert not loaded


@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-block"])
def test_nor_does_a_training_step_under_autocast(loaded, format):
    model = layer_of(format, train=True).float()
    with torch.autocast("cpu", BF16):
        warm_up(model)
    assert all(parameter.grad is None for parameter in model.parameters())
    loaded.clear()
    for rows in ROWS[::5]:
        for needs_gradient in (False, True):
            with torch.autocast("cpu", BF16):
                y = model(torch.empty(rows, 1024, requires_grad=needs_gradient))
            y.backward(torch.empty_like(y))
    assert not loaded


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("format", ["fp8", "nvfp4-weight"])
@torch.no_grad()
def test_nor_do_experts(loaded, kind, format):
    model = convert(mixture(kind, "cpu").eval(), format)
    warm_up(model)
    loaded.clear()
    for tokens in ROWS[::2]:
        experts_of(model)(*routed("cpu", tokens))
    assert not loaded


def test_nor_does_a_tiling_that_wins_at_one_count_of_tokens(loaded):
    """For Mixtral 8x7B's experts in int8, that is 581. Their memory is never touched."""
    up = torch.empty(8, 2 * 14336, 4096, dtype=torch.int8)
    down = torch.empty(8, 4096, 14336, dtype=torch.int8)
    scales = {"up_scale": torch.empty(up.shape[:2]), "down_scale": torch.empty(down.shape[:2])}

    def call(tokens, device="meta"):
        x = torch.empty(tokens, 4096, dtype=BF16, device=device)
        chosen = torch.zeros(tokens, 2, dtype=torch.int64, device=device)
        shares = torch.empty(tokens, 2, device=device)
        ltbind.mixture(x, chosen, shares, up, down, weight_mode="vector", **scales)

    rehearsal = ltbind.Rehearsal()
    rehearsal.plan(call, 1024)
    rehearsal.compile()
    loaded.clear()
    for tokens in range(1, 1025):
        call(tokens, "cpu")
    assert not loaded


def test_experts_are_rehearsed_whichever_weight_was_loaded_first(loaded):
    model = convert(mixture("mixtral", "cpu").eval(), "fp8")
    experts = experts_of(model)
    assert experts.gate_up_proj.shape[-1] != experts.down_proj.shape[-1]
    experts._quantized = experts._quantized[::-1]
    warm_up(model)
    assert loaded


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_in_training_are_rehearsed_in_steps_once(loaded, monkeypatch, kind):
    experts = convert(experts_of(mixture(kind, "cpu")), "fp8").train()
    cases = list(_warm_up._cases(experts, experts, torch.device("cpu")))
    assert len(cases) == (3 if kind == "mixtral" else 1)
    monkeypatch.setattr(_warm_up, "_MANY_ROWS", 8)
    monkeypatch.setattr(_warm_up, "_MANY_ELEMENTS", 0)
    warm_up(experts)
    loaded.clear()
    for router_dtype in (BF16, torch.float32):
        x, chosen, weights = routed("cpu", 7)
        weights = weights.to(router_dtype)
        experts(x, chosen, weights)
        experts(x.requires_grad_(), chosen, weights).sum().backward()
    assert not loaded


def test_equal_layers_are_planned_once_and_no_hook_is_called(loaded, monkeypatch):
    model = nn.Sequential(*(layer_of("fp8") for _ in range(50)), layer_of("fp8", n=64))
    for (layer,) in model:
        layer.register_forward_pre_hook(lambda *_: pytest.fail("a hook was called"))
    planned = []
    monkeypatch.setattr(_warm_up, "_plan", lambda _, layer, *others: planned.append(layer))
    warm_up(model)
    assert len(set(planned)) == 2


def test_an_offloaded_layer_stays_where_it_is(loaded):
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(layer_of("int8"), execution_device="cpu")
    warm_up(model)
    assert model[0].weight_values.is_meta and loaded
    loaded.clear()
    with torch.no_grad():
        for rows in ROWS[::5]:
            model(torch.empty(rows, 1024, dtype=BF16))
    assert not loaded


@torch.no_grad()
def test_the_model_computes_what_it_did(device, capsys, monkeypatch):
    model = layer_of("fp8", device)
    x = torch.randn(40, 1024, device=device, dtype=BF16)
    expected, state = model(x), copy.copy(vars(model[0]))
    monkeypatch.setattr(_warm_up, "_QUIET_S", 0)
    warm_up(model, progress=False)
    assert not capsys.readouterr().err
    assert vars(model[0]).keys() == state.keys()
    assert all(vars(model[0])[name] is value for name, value in state.items())
    assert torch.equal(model(x), expected)
    assert tiny.error(model(x[:3]), expected[:3]) < 0.01


def test_the_bar_counts_only_what_is_not_loaded(loaded, capsys, monkeypatch):
    monkeypatch.setattr(_warm_up, "_QUIET_S", 0)
    model = layer_of("int8-weight")
    warm_up(model)
    assert capsys.readouterr().err.endswith(f"| {len(loaded)}/{len(loaded)}\n")
    warm_up(model)
    assert not capsys.readouterr().err


def test_a_rehearsal_launches_nothing_for_stand_ins_and_runs_other_calls(emulated):
    weight, results = torch.ones(32, 64, dtype=BF16), []

    def call(rows):
        values, scale = ltbind.quantize(weight, "e4m3")
        x = torch.empty(rows, 64, dtype=BF16, device="meta")
        results.append((values, ltbind.linear(x, values, weight_scale=scale)))

    rehearsal = ltbind.Rehearsal()
    rehearsal.plan(call, 3)
    assert [(y.shape, y.is_meta) for _, y in results] == [((m, 32), True) for m in (1, 2, 3)]
    assert all((values.float() == 448).all() for values, _ in results)
    with pytest.raises(ltbind.Error, match="is on meta"):
        call(1)


def test_bad_arguments_are_named(emulated):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        warm_up("model")
    with pytest.raises(TypeError, match="progress must be"):
        warm_up(nn.ReLU(), progress="yes")
    with pytest.raises(ValueError, match="has a converted layer on meta"):
        warm_up(layer_of("fp8", "meta"))
    with pytest.raises(ValueError, match="most_rows must be at least 1"):
        ltbind.Rehearsal().plan(print, 0)
    with pytest.raises(TypeError, match="call must be a function"):
        ltbind.Rehearsal().plan(None, 1)
    with pytest.raises(TypeError, match="progress must be a function"):
        ltbind.Rehearsal().compile(progress=True)
    with pytest.raises(ltbind.UnsupportedError, match="Make plans and layers before"):
        ltbind.Rehearsal().plan(lambda _: ltbind.Linear(torch.empty(8, 8, device="meta")), 1)


@pytest.mark.parametrize("format", FORMATS)
@torch.no_grad()
def test_a_layer_plans_once_for_each_count_of_rows(device, format):
    model = layer_of(format, device, k=256)
    x = torch.randn(48, 256, device=device, dtype=BF16)
    expected = model(x.view(6, 8, 256))
    planned = ltbind.cache_info()["programs"].misses
    for leading in ((48,), (1, 48), (48, 1), (2, 3, 8)):
        for _ in range(2):
            y = model(x.view(*leading, 256))
            assert y.shape == (*leading, 272) and y.is_contiguous() and y._base is None
            assert torch.equal(y.view(6, 8, 272), expected)
    assert ltbind.cache_info()["programs"].misses == planned


def test_from_pretrained_warms_up_unless_told_not_to(tmp_path, monkeypatch):
    ltbind.torch.save_pretrained(convert(tiny.llama()), tmp_path)
    warmed = []

    def compile_for(model, **options):
        warmed.append(model)
        _warm_up.compile_for(model, **options)  # which passes over layers on the CPU

    monkeypatch.setattr("ltbind.torch._pretrained.compile_for", compile_for)
    ltbind.torch.from_pretrained(tmp_path, "cpu", warm_up=False)
    model = ltbind.torch.from_pretrained(tmp_path, "cpu")
    assert warmed == [model]


def test_a_model_that_cannot_be_rehearsed_is_still_loaded(tmp_path, monkeypatch):
    ltbind.torch.save_pretrained(convert(tiny.llama()), tmp_path)

    def compile_for(model, **options):
        torch.empty(1, device="meta").item()  # as a gate might

    monkeypatch.setattr("ltbind.torch._pretrained.compile_for", compile_for)
    with pytest.warns(UserWarning, match="could not be warmed up: .*meta"):
        assert isinstance(ltbind.torch.from_pretrained(tmp_path, "cpu"), nn.Module)
