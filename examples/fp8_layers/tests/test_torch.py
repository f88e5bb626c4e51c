"""The custom op: on the GPU if there is one, and otherwise on CPU tensors in the emulator."""

import pytest

torch = pytest.importorskip("torch")

from fp8_layers.nn import FP8Linear  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="torch has CUDA graphs on a GPU only")


@pytest.fixture
def original(request):
    if DEVICE == "cpu":
        request.getfixturevalue("emulated_gpu")
    torch.manual_seed(0)
    torch.compiler.reset()
    layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 100)
    with torch.no_grad():
        yield torch.nn.Sequential(*layers).to(DEVICE, torch.bfloat16)


@pytest.fixture
def model(original):
    return torch.nn.Sequential(FP8Linear(original[0]), original[1], FP8Linear(original[2]))


def inputs(*leading):
    return torch.randn(*leading, 256, device=DEVICE, dtype=torch.bfloat16)


def test_it_is_close_to_the_original(original, model):
    x = inputs(3, 11)
    expected = original(x).double()
    assert (model(x) - expected).norm() < 0.07 * expected.norm()


def test_it_compiles_to_one_graph_for_any_row_count(model):
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"  # which needs no C++ compiler
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for rows in (5, 64, 17):
        x = inputs(rows)
        assert torch.equal(compiled(x), model(x))


@needs_gpu
def test_a_captured_graph_follows_its_input(model):
    x, graph = inputs(32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    for _ in range(3):
        x.copy_(inputs(32))
        graph.replay()
        assert torch.equal(y, model(x))


@needs_gpu
def test_the_compiler_captures_graphs_of_its_own(model):
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        for _ in range(5):  # a warm-up, a capture, then replays
            x = inputs(32)
            assert torch.equal(compiled(x), model(x))
