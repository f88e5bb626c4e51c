"""On Blackwell a layer tiles its weight's scales once, and still follows them."""

import gc

import numpy as np
import pytest

import ltbind
from ltbind._product import parts
from ltbind._product.routes.cublaslt import rules
from ltbind.testing import _memory, emulate
from ltbind.testing._driver import kernels
from ltbind.testing._twins import TWINS
from tests.support import reference
from tests.support.capturing import Graph
from tests.support.microscaled_problems import FORMATS, Operand
from tests.support.posing import posing
from tests.support.targets import BF16, F32, Target, poison

N, K, ROWS = 264, 160, 5
each_format = pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])


@pytest.fixture
def b200():
    with posing((10, 0), cublaslt=(13, 1, 1)) as gpu:
        yield gpu


@pytest.fixture
def tensors(b200, torch):
    return Target("torch", b200.emulation)


@pytest.fixture
def tiled_rows(monkeypatch):
    """The rows of each scale that is tiled, apart from those of x and of the route's check."""
    rows, twin = [], TWINS["tile_scales"]

    def noted(macros, p):
        work = twin(macros, p)

        def noted_work():
            is_sealed = p.seal and _memory.view(p.seal, "u4", (1,)).any()
            if p.rows not in (ROWS, 169, 192) and not is_sealed:
                rows.append(p.rows)
            work()

        return noted_work

    monkeypatch.setitem(TWINS, "tile_scales", noted)
    return rows


class Layer:
    """A `Linear` of a stored weight, and an x that is quantised already. Their sums are exact."""

    def __init__(self, gpu, random, name, n=N, **options):
        self._gpu = gpu
        self.w = Operand.drawn(random, (n, K), name, is_exact=True)
        self._x = Operand.drawn(random, (ROWS, K), name, is_exact=True)
        self.x, self.scale = gpu.put(self._x.values), self.w.scale(gpu.put)
        self.linear = ltbind.Linear(
            gpu.put(self.w.values),
            weight_scale=self.scale,
            weight_mode=self.w.mode,
            input_scale=self._x.scale(gpu.put),
            out_dtype=F32,
            **options,
        )

    @property
    def blocks(self):
        return blocks_of(self.scale)

    def sums(self):
        return self._x.scaled() @ self.w.scaled().T

    def double(self):
        """Doubles the expected scales, and gives their bits."""
        blocks = (2 * self.w.blocks.astype(F32)).astype(self.w.blocks.dtype)
        self.w = self.w._replace(blocks=blocks)
        return blocks.view("u1")

    def is_right(self):
        return np.array_equal(self._gpu.get(self.linear(self.x)), self.sums())


def blocks_of(scale):
    return scale[0] if isinstance(scale, tuple) else scale


class Computed:
    """A `Linear` that has quantised its weight, exactly, and an x."""

    def __init__(self, gpu, random, name):
        w, x = (random.choice([-6, 0, 6], (rows, K)).astype(BF16) for rows in (N, ROWS))
        own = FORMATS[name]
        self.linear = ltbind.Linear(gpu.put(w), weight_dtype=own.element, weight_mode=own.mode)
        self.x, self.out = gpu.put(x), gpu.poisoned((ROWS, N), BF16)
        self.sums = reference.product(x, w.T)
        self._gpu = gpu

    def halve(self, scale):
        blocks = blocks_of(scale)
        values = self._gpu.get(blocks)
        self._gpu.write(blocks, (values.astype(F32) / 2).astype(values.dtype))
        self.sums = self.sums / 2

    def check_call(self):
        reference.assert_close(self._gpu.get(self.linear(self.x)), self.sums)

    def check_replay(self, graph):
        self._gpu.write(self.out, poison((ROWS, N), BF16))
        graph.replay()
        reference.assert_close(self._gpu.get(self.out), self.sums)


@each_format
def test_a_scale_that_the_layer_has_computed_is_tiled_once(b200, random, tiled_rows, name):
    layer = Computed(b200, random, name)
    with Graph(b200) as graph:
        layer.linear(layer.x, layer.out, stream=graph.stream)
    for _ in range(3):
        layer.check_call()
        layer.check_replay(graph)
    assert tiled_rows == [N] and "tile the scale of weight" not in layer.linear.explain(layer.x)
    graph.destroy()


def check_that_an_earlier_graph_follows(gpu, layer, *, reads_in_capture=False):
    with Graph(gpu) as graph:
        layer.linear(layer.x, layer.out, stream=graph.stream)
        scale = layer.linear.weight_scale if reads_in_capture else None
    layer.check_replay(graph)
    scale = scale if reads_in_capture else layer.linear.weight_scale
    for _ in range(2):
        layer.halve(scale)
        layer.check_replay(graph)  # before any call could notice the change
        layer.check_call()
    layer.linear.weight_scale = None  # the graph keeps what it reads
    del scale
    gc.collect()
    layer.check_replay(graph)
    graph.destroy()


@each_format
@pytest.mark.parametrize("reads_in_capture", [False, True])
def test_a_graph_follows_a_computed_scale_that_is_read_later(b200, random, name, reads_in_capture):
    layer = Computed(b200, random, name)
    check_that_an_earlier_graph_follows(b200, layer, reads_in_capture=reads_in_capture)


@pytest.mark.parametrize("is_inference", [False, True])
def test_it_does_so_for_a_tensor(tensors, torch, random, is_inference):
    with torch.inference_mode(is_inference):
        check_that_an_earlier_graph_follows(tensors, Computed(tensors, random, "nvfp4"))


def test_a_layer_from_inference_mode_may_be_captured_outside_it(tensors, torch, random):
    with torch.inference_mode():
        layer = Computed(tensors, random, "nvfp4")
    layer.out = tensors.poisoned((ROWS, N), BF16)
    with Graph(tensors) as graph:
        layer.linear(layer.x, layer.out, stream=graph.stream)
    layer.check_replay(graph)
    graph.destroy()


def test_a_numpy_layer_that_is_uploaded_follows_its_computed_scale(random, tiled_rows):
    with emulate(capability=(10, 0), cublaslt="13.1.1") as emulation:
        layer = Computed(Target("numpy", emulation), random, "nvfp4")
        layer.check_call()
        assert tiled_rows == [N]
        layer.halve(layer.linear.weight_scale)
        layer.check_call()


@each_format
def test_a_scale_whose_changes_cannot_be_seen_is_tiled_by_each_call(b200, random, name):
    layer = Layer(b200, random, name)
    assert layer.is_right() and "tile the scale of weight" in layer.linear.explain(layer.x)
    layer.blocks[...] = layer.double()
    assert layer.is_right()


def test_so_is_an_inference_tensor(tensors, torch, random):
    with torch.inference_mode():
        layer = Layer(tensors, random, "nvfp4")
        assert layer.is_right()
        tensors.write(layer.blocks, layer.double())
        assert layer.is_right()


@each_format
def test_a_tensor_is_tiled_again_only_when_it_changes(tensors, random, tiled_rows, name):
    layer = Layer(tensors, random, name)
    assert layer.is_right() and layer.is_right() and len(tiled_rows) == 1
    tensors.write(layer.blocks, layer.double())
    assert layer.is_right() and layer.is_right() and len(tiled_rows) == 2
    layer.blocks.data = tensors.put(layer.double())
    assert layer.is_right() and layer.is_right() and len(tiled_rows) == 3
    layer.double()
    layer.linear.weight_scale = layer.w.scale(tensors.put)
    assert layer.is_right() and layer.is_right() and len(tiled_rows) == 4


def test_a_graph_follows_a_tensor_and_one_that_is_assigned_in_the_capture(tensors, random):
    layer = Layer(tensors, random, "nvfp4")
    outs = [tensors.poisoned((ROWS, N), F32) for _ in range(2)]
    other = layer.w.scale(tensors.put)
    with Graph(tensors) as graph:
        layer.linear(layer.x, outs[0], stream=graph.stream)
        layer.linear.weight_scale = other
        layer.linear(layer.x, outs[1], stream=graph.stream)
    bits = layer.double()
    for blocks in (layer.blocks, blocks_of(other)):
        tensors.write(blocks, bits)
    graph.replay()
    for out in outs:
        np.testing.assert_array_equal(tensors.get(out), layer.sums())
    graph.destroy()


def test_a_wrong_scale_gets_the_error_of_any_other_gpu(tensors, torch, random):
    layer = Layer(tensors, random, "mxfp8")
    for scale, error, message in (
        (layer.blocks[:-1], ValueError, "the scale of weight has shape"),
        (layer.blocks.float(), TypeError, "the scale of weight has dtype float32"),
        (layer.blocks.view(torch.int8), TypeError, "the scale of weight has dtype int8"),
        (1.0, TypeError, "weight_scale must be a torch"),
        (None, ValueError, "needs a weight_scale"),
    ):
        layer.linear.weight_scale = scale
        with pytest.raises(error, match=message):
            layer.linear(layer.x)
    layer.linear.weight_scale = layer.scale
    assert layer.is_right()


@each_format
def test_the_last_columns_of_a_large_weight_have_tiles_of_their_own(
    tensors, random, monkeypatch, tiled_rows, name
):
    monkeypatch.setattr(rules, "WORTH_PADDING", 1)
    layer = Layer(tensors, random, name, n=299)
    assert "the last 43 of the columns apart" in layer.linear.explain(layer.x)
    assert layer.is_right() and tiled_rows == [299]


@pytest.mark.parametrize("most_bytes", [1 << 10, 1 << 13])
@pytest.mark.parametrize("activation", ["silu", "swiglu"])
def test_parts_of_the_weight_get_their_own_rows_scales(
    tensors, random, monkeypatch, most_bytes, activation
):
    monkeypatch.setattr(parts, "MOST_BYTES", most_bytes)
    layer = Layer(tensors, random, "nvfp4", n=600, activation=activation)
    assert "Parts: the sums" in layer.linear.explain(layer.x)
    expected = reference.product(layer.sums(), np.eye(600), activation=activation)
    reference.assert_close(tensors.get(layer.linear(layer.x)), expected)


@each_format
def test_after_a_rehearsal_the_first_call_compiles_nothing(tensors, torch, monkeypatch, name):
    options = {"weight_dtype": FORMATS[name].element, "weight_mode": FORMATS[name].mode}
    layer = ltbind.Linear(torch.ones(N, K).bfloat16(), **options)
    rehearsal = ltbind.Rehearsal()
    rehearsal.plan(lambda rows: layer(torch.ones(rows, K, device="meta").bfloat16()), ROWS)
    assert not tensors.emulation.calls["cublasLtMatmul"]
    rehearsal.compile()
    monkeypatch.delattr(kernels, "load")
    assert (layer(torch.ones(ROWS, K).bfloat16()) == K).all()
    assert tensors.emulation.calls["cublasLtMatmul"] == 2  # the route's check, and the call


@pytest.mark.parametrize(
    ("capability", "options"),
    [((9, 0), {}), ((10, 0), {"input_dtype": "bfloat16"}), ((10, 0), {"weight_mode": "1x32"})],
    ids=str,
)
def test_no_tiles_are_kept_where_nothing_reads_them(tiled_rows, capability, options):
    with posing(capability, cublaslt=(13, 1, 1)):
        layer = ltbind.Linear(np.ones((N, K), BF16), weight_dtype="e2m1", **options)
        assert (layer(np.ones((ROWS, K), BF16)) == K).all() and not tiled_rows
