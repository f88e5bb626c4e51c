"""An encoding that no route has heard of is right or refused, on every route and GPU."""

import itertools

import numpy as np
import pytest

import ltbind
from ltbind._formats import elements, scalings
from ltbind._formats.elements import F32, Element
from ltbind._formats.encodings import Encoding
from ltbind._formats.scalings import TENSOR, VECTOR, WHOLE, Block, Scaling
from ltbind._kernels.epilogue import NO_EPILOGUE
from ltbind._kernels.factor import Factor
from ltbind._product import multiply
from ltbind._product.choose import forced
from ltbind._product.options import ProductOptions
from ltbind._product.product import Product
from ltbind._product.routes.grouped import routes as grouped
from ltbind._runtime.plan import planning
from ltbind._runtime.plan.dispatcher import dispatcher_for
from scripts.posing import as_gpu
from tests.support.reference import assert_close, draw
from tests.support.targets import BF16, E4M3

BLOCKS = [Block(1, 64), Block(1, 48), Block(64, 64), Block(3, 128), Block(16, WHOLE), Block(0, 64)]
DENSE = [(type(route),) for route in multiply.QUANTISED_ROUTES]
GROUPED = [(type(route),) for route in multiply.GROUPED_ROUTES]
GROUPED += [(grouped.GroupedCuBlasLt, type(route)) for route in grouped.CALLS]


def names(routes):
    return routes[-1].__name__


@pytest.fixture(params=BLOCKS, ids=lambda block: f"{block.rows}x{block.k}")
def mode(request, monkeypatch):
    """A new row of `MODES`, and nothing else."""
    scaling = Scaling(request.param, F32)
    monkeypatch.setitem(scalings.MODES, scaling.name, scaling)
    return scaling


def drawn(random, shape, *modes, dtype=E4M3):
    """Values, a scale of powers of two for each mode, and the matrix that they stand for."""
    values = draw(random, shape, dtype)
    matrix, scales = values.astype("f8"), []
    for mode in modes:
        height, width = mode.block.rows or shape[-2], mode.block.k or shape[-1]
        batch = () if mode is TENSOR else shape[:-2]
        counts = (*batch, -(-shape[-2] // height), -(-shape[-1] // width))
        scales.append((2.0 ** random.integers(-2, 3, counts)).astype("f4"))
        matrix *= scales[-1].repeat(height, -2).repeat(width, -1)[..., : shape[-2], : shape[-1]]
    return values, scales, matrix


@pytest.mark.parametrize("routes", DENSE, ids=names)
@pytest.mark.parametrize("capability", [None, (8, 0)], ids=str)
def test_a_new_scaling_is_right_in_a_weight_only_layer(gpu, random, mode, routes, capability):
    w, (scale,), matrix = drawn(random, (100, 272), mode)
    x = draw(random, (8, 272), BF16)
    options = {"weight_scale": gpu.put(scale), "weight_mode": mode.name, "input_dtype": "bf16"}
    with as_gpu(capability or (9, 0)), forced(*routes):
        result = ltbind.Linear(gpu.put(w), **options)(gpu.put(x))
    assert_close(gpu.get(result), x.astype("f8") @ matrix.T)


@pytest.mark.parametrize("routes", DENSE, ids=names)
@pytest.mark.parametrize("dtype", [E4M3, np.dtype("i1"), BF16], ids=str)
@pytest.mark.parametrize("place", ["a", "b", "both"])
def test_a_new_scaling_is_right_in_a_batch(gpu, random, mode, routes, dtype, place):
    a_mode, b_mode = {"a": (mode, VECTOR), "b": (VECTOR, mode), "both": (mode, mode)}[place]
    x, (of_x,), x_matrix = drawn(random, (2, 20, 272), a_mode, dtype=dtype)
    w, (of_w,), w_matrix = drawn(random, (100, 272), b_mode, dtype=dtype)
    scales = ltbind.ScaleSet(gpu.put(of_x), gpu.put(of_w.T), a_mode=a_mode.name, b_mode=b_mode.name)
    with forced(*routes):
        result = ltbind.matmul(gpu.put(x), gpu.put(w.T), scales=scales, out_dtype="float32")
    assert_close(gpu.get(result), x_matrix @ w_matrix.T)


@pytest.mark.parametrize("routes", GROUPED, ids=names)
@pytest.mark.parametrize("x_dtype", [E4M3, BF16], ids=str)
def test_a_new_scaling_is_right_in_groups(gpu, random, mode, routes, x_dtype):
    w, (scale,), matrix = drawn(random, (2, 48, 272), mode)
    x, offsets = draw(random, (9, 272), x_dtype), np.int32([4, 9])
    scales = ltbind.ScaleSet(b=gpu.put(scale.mT), b_mode=mode.name)
    with forced(*routes):
        result = ltbind.grouped_matmul(*map(gpu.put, (x, w.mT, offsets)), scales=scales)
    rows = x.astype("f8")
    assert_close(gpu.get(result), np.vstack([rows[:4] @ matrix[0].T, rows[4:] @ matrix[1].T]))


def test_a_new_scaling_is_right_or_refused_by_the_quantiser(gpu, random, mode):
    x, w = draw(random, (40, 272), BF16), draw(random, (48, 272), E4M3)
    layer = ltbind.Linear(gpu.put(w), input_mode=mode.name, out_dtype="float32")
    if mode.block != (1, 64):
        for call in (layer, lambda x: ltbind.quantize(x, "e4m3", mode=mode.name)):
            with pytest.raises(ltbind.UnsupportedError, match="no kernel that quantises"):
                call(gpu.put(x))
        return
    values, scale = map(gpu.get, ltbind.quantize(gpu.put(x), "e4m3", mode=mode.name))
    seen = values.astype("f8") * scale.repeat(64, 1)[:, :272]
    assert np.abs(seen - x.astype("f8")).max() <= np.abs(x.astype("f8")).max() / 16
    assert_close(gpu.get(layer(gpu.put(x))), seen @ w.astype("f8").T)


def test_a_new_scaling_is_refused_with_a_compressed_weight(gpu, random, mode):
    x, (scale,), _ = drawn(random, (32, 256), mode, dtype=np.dtype("i1"))
    w = ltbind.sparse.compress(ltbind.sparse.prune(gpu.put(draw(random, (64, 256), x.dtype))))
    with pytest.raises(ltbind.UnsupportedError, match="Use tensor or vector scales"):
        ltbind.matmul(gpu.put(x), w.T, scales=ltbind.ScaleSet(gpu.put(scale), a_mode=mode.name))


def test_a_new_scaling_is_right_with_a_training_epilogue(gpu, random, mode):
    x = draw(random, (16, 272), BF16)
    w, (scale,), matrix = drawn(random, (48, 272), mode, dtype=BF16)
    aux, scales = (
        gpu.poisoned((16, 48), BF16),
        ltbind.ScaleSet(b=gpu.put(scale.T), b_mode=mode.name),
    )
    ltbind.matmul(gpu.put(x), gpu.put(w.T), scales=scales, activation="gelu", aux=aux)
    assert_close(gpu.get(aux), x.astype("f8") @ matrix.T)


def plan_with_encoding(builder, encoding):
    """No public function takes several scales or packed values yet, so this makes the factors."""
    views = builder.views
    x, w, groups = views["x"], views["w"], views.get("offsets")
    scales = [views[f"scale {i}"] for i in range(len(encoding.scalings))]
    scales = [scale.broadcast((w.shape[0], *scale.shape[-2:])) for scale in scales]
    d = planning.output(builder, elements.BF16, (1, x.shape[1], w.shape[1]))
    b = Factor(w, encoding, tuple(scales), "w")
    product = Product(Factor.of("x", x), b, d, NO_EPILOGUE, ProductOptions(), groups)
    (multiply.add_grouped if groups else multiply.add_product)(builder, product)


def multiplied(gpu, routes, x, w, scales, encoding):
    arrays = {"x": x, "w": w, **{f"scale {i}": scale for i, scale in enumerate(scales)}}
    if routes in GROUPED:
        arrays["offsets"] = np.int32([x.shape[1]])
    operation = planning.Operation(plan_with_encoding, encoding, tuple(arrays))
    with forced(*routes):
        return gpu.get(dispatcher_for(operation).call([*map(gpu.put, arrays.values())]))


@pytest.mark.parametrize("routes", DENSE + GROUPED, ids=names)
@pytest.mark.parametrize(
    ("finest", "x_dtype"),
    list(itertools.product([Scaling(Block(1, 16), F32), VECTOR], [BF16, E4M3])),
    ids=str,
)
def test_two_scales_are_both_applied(gpu, random, routes, finest, x_dtype):
    w, scales, matrix = drawn(random, (1, 48, 272), finest, TENSOR)
    scales[1], matrix = scales[1] * 8, matrix * 8  # so that it is not 1
    x = draw(random, (1, 8, 272), x_dtype)
    result = multiplied(gpu, routes, x, w, scales, Encoding(elements.E4M3, (finest, TENSOR)))
    assert_close(result, x.astype("f8") @ matrix.mT)


@pytest.mark.parametrize("routes", DENSE + GROUPED, ids=names)
def test_packed_elements_that_no_kernel_reads_are_refused(gpu, random, routes):
    nibbles = Element("float4_e2m1fn", bits=4, code=33, exponent_bits=2, largest=6)
    x, w = draw(random, (1, 8, 256), BF16), np.zeros((1, 48, 128), "u1")
    with pytest.raises(ltbind.UnsupportedError, match="no route multiplies bfloat16 by float4"):
        multiplied(gpu, routes, x, w, [np.ones((48, 1), "f4")], Encoding(nibbles, (VECTOR,)))
