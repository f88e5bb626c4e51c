"""The cases: a sample of every route that a call can take, and one for each known fault.

A case's name seeds its data, and is what `ltbind check --only` takes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ltbind._api.conv.conv2d import conv2d
from ltbind._api.embedding import embedding
from ltbind._api.grouped import grouped_matmul
from ltbind._api.linear import Linear
from ltbind._api.matmul import matmul
from ltbind._api.mixture import mixture
from ltbind._api.quantize import quantize
from ltbind._api.scales import ScaleSet
from ltbind._api.transform import transform
from ltbind._commands.check.fault_cases import FAULTS as FAULTS
from ltbind._commands.check.microscaled_cases import microscaled_cases
from ltbind._commands.check.product_case import ProductCase
from ltbind._commands.check.trial import Case, Trial, cast, draw_scale, wide
from ltbind._formats.scalings import FLOAT_MODES, MODES
from ltbind._product.choose import forced
from ltbind._product.routes.tiled import GroupedTiled, Tiled

_Named = Iterator[tuple[str, Case]]

_REAL = ("float16", "bfloat16", "float32", "float64", "e4m3", "e5m2", "int8")
_RELU = {"activation": "relu"}


def _routes() -> _Named:
    """Each case that is not for a fault, with its name."""
    yield from _dense_cases()
    yield from _scaled_cases()
    yield from _sparse_cases()
    yield from _batch_bias_cases()
    yield from _layer_cases()
    for mode in FLOAT_MODES:
        yield f"quantize/turned/{mode}", partial(_quantize_transposed, mode=mode)
    yield "training/relu", partial(_training, activation="relu", n=256, strict=False)
    yield "training/gelu", partial(_training, activation="gelu", n=131, strict=False)
    yield "training/gelu/fused", partial(_training, activation="gelu", n=256, strict=True)
    for activation in ("relu", "gelu"):
        yield f"training/{activation}/e4m3", partial(_training_in_fp8, activation=activation)
    yield from _grouped_cases()
    for name, case in _tiled_cases():
        yield f"tiled/{name}", partial(_on_tiled_kernel, case=case)
    yield from _mixture_cases()
    yield from microscaled_cases()
    yield "transform", _transform
    yield "embedding", _embedding
    yield "conv2d/1x1", partial(_conv2d, dtype="float16", channels=32, side=1)
    yield "conv2d/float16", partial(_conv2d, dtype="float16", channels=64, side=3)
    yield "conv2d/float32", partial(_conv2d, dtype="float32", channels=8, side=3)
    yield "conv2d/depthwise", partial(_conv2d, dtype="float16", channels=16, side=3, groups=16)


def _dense_cases() -> _Named:
    """Each dtype in the shapes and layouts that take different routes, then the options."""
    for dtype in (*_REAL, "complex64", "complex128"):
        plain, name = ProductCase(dtype), f"dense/{dtype}"
        epilogue = replace(plain, bias=True, c=True, options=_RELU if dtype in _REAL else {})
        yield f"{name}/plain", plain
        yield f"{name}/epilogue", epilogue
        yield f"{name}/odd", replace(epilogue, odd=True, x_is_k_major=False, c_gap=1, out_gap=3)
        yield f"{name}/row", replace(epilogue, m=1, n=512, k=1024)
        yield f"{name}/column", replace(epilogue, n=1, w_is_k_major=False)
        yield f"{name}/batches", replace(plain, x_batch=(3,), w_batch=(3,), c=True)
        yield f"{name}/long", replace(plain, m=16, k=11_008)
        yield f"{name}/large", replace(plain, m=640, n=768, k=515)
    for dtype in ("float16", "bfloat16", "e4m3"):
        name = f"dense/{dtype}"
        yield f"{name}/gelu", ProductCase(dtype, bias=True, options={"activation": "gelu"})
        yield f"{name}/float32", ProductCase(dtype, out_dtype="float32")
        yield f"{name}/invariant", ProductCase(dtype, m=5, options={"batch_invariant": True})
    yield "dense/float32/tf32", ProductCase("float32", options={"precision": "tf32"})
    yield "dense/e4m3/fast", ProductCase("e4m3", options={"fast_accum": True})
    fast = ProductCase("float16", options={"fast_accum": True})  # its sums stay exact in float16
    yield "dense/float16/fast", fast
    yield "dense/float16/fast/float32", replace(fast, odd=True, out_dtype="float32")
    yield "dense/float16/fast/long", replace(fast, m=16, k=11_008)
    with_alpha = replace(fast, bias=True, c=True, options={"fast_accum": True, "alpha": -0.5})
    yield "dense/float16/fast/epilogue", with_alpha
    tuned = ProductCase("bfloat16", m=16, n=256, k=4096, options={"tune": True})
    yield "dense/bfloat16/tuned", tuned


def _scaled_cases() -> _Named:
    """Each pair of scale modes, at sizes for the library and for the few-row kernel."""
    pairs = [(mode, mode) for mode in FLOAT_MODES] + [("1x128", "128x128"), ("tensor", "vector")]
    for dtype in ("e4m3", "int8"):
        unscaled = ProductCase(dtype, m=132, n=256, k=640, out_dtype="bfloat16", bias=True)
        for a_mode, b_mode in pairs:
            scaled = replace(unscaled, a_mode=a_mode, b_mode=b_mode)
            name = f"scaled/{dtype}/{a_mode}-{b_mode}"
            yield name, scaled
            yield f"{name}/odd", replace(scaled, m=3, n=130, k=200)
            yield f"{name}/few", replace(scaled, m=13, n=515)
            yield f"{name}/tiles", replace(scaled, m=60, n=1024, k=1152)
        blocks = replace(unscaled, m=260, n=384, a_mode="1x128", b_mode="128x128")
        yield f"scaled/{dtype}/batches", replace(blocks, x_batch=(3,), w_batch=(3,))
    yield "scaled/e4m3/c", ProductCase("e4m3", c=True, scales={"c": 2})


def _sparse_cases() -> _Named:
    for dtype in ("float16", "bfloat16", "e4m3", "int8"):
        name = f"sparse/{dtype}"
        plain = ProductCase(dtype, is_sparse=True, options={"tune": False})
        epilogue = replace(plain, bias=True, c=True, options={"tune": False, **_RELU})
        yield f"{name}/plain", plain
        yield f"{name}/epilogue", epilogue
        yield f"{name}/odd", replace(epilogue, odd=True)
        yield f"{name}/searched", replace(plain, options={})
    scaled = ProductCase(
        "int8", is_sparse=True, a_mode="tensor", b_mode="vector", out_dtype="float16"
    )
    yield "sparse/int8/scaled", scaled


def _batch_bias_cases() -> _Named:
    """A bias for each batch, on each route that reads one."""
    plain = ProductCase("float16", m=72, x_batch=(3,), batch_bias=True)
    for dtype in ("float16", "bfloat16", "e4m3", "float32"):
        name, own = f"batch-bias/{dtype}", replace(plain, dtype=dtype)
        yield name, own
        yield f"{name}/long", replace(own, m=16, k=8192, w_batch=(3,), c=True)
    yield "batch-bias/tf32", replace(plain, dtype="float32", options={"precision": "tf32"})
    yield "batch-bias/gelu", replace(plain, options={"activation": "gelu"})
    yield "batch-bias/row", replace(plain, m=1)
    yield "batch-bias/sparse", replace(plain, is_sparse=True, options={"tune": False})
    scaled = replace(plain, dtype="int8", out_dtype="float32", a_mode="vector", b_mode="vector")
    yield "batch-bias/few", replace(scaled, m=5, n=515, k=640, w_batch=(3,))
    yield "batch-bias/tiled", partial(_on_tiled_kernel, case=replace(scaled, n=130))


def _layer_cases() -> _Named:
    """`Linear` with a quantised input, and with an 8-bit weight alone."""
    for dtype, mode in (
        ("e4m3", "tensor"),
        ("e4m3", "vector"),
        ("e4m3", "1x128"),
        ("int8", "vector"),
    ):
        layer = partial(_linear, dtype=dtype, mode=mode)
        yield f"linear/{dtype}/{mode}", partial(layer, input_dtype=dtype, m=5, n=100)
        for m in (1, 9, 300):
            yield f"linear/{dtype}/{mode}/{m}", partial(layer, input_dtype=dtype, m=m, n=512)
            yield f"weight-only/{dtype}/{mode}/{m}", partial(layer, input_dtype="f16", m=m, n=512)
    for m in (2, 300):
        yield f"linear/swiglu/{m}", partial(_swiglu, m=m)


def _grouped_cases() -> _Named:
    for dtype, mode in (("bfloat16", None), ("int8", None), ("e4m3", "vector"), ("e4m3", "1x128")):
        for mean_rows in (3, 40, 300):
            name = f"grouped/{dtype}/{mode or 'plain'}/{mean_rows}"
            yield name, partial(_grouped, dtype=dtype, mode=mode, mean_rows=mean_rows)


def _tiled_cases() -> _Named:
    """Each way in which the tiled kernel adds up its steps, with few and with many rows."""
    plain = ProductCase("int8", out_dtype="float32", a_mode="vector", b_mode="vector")
    blocks = replace(plain, dtype="e4m3", a_mode="1x128", b_mode="128x128")
    yield "int8/long", replace(plain, m=24, n=136, k=8208)
    yield "int8/large", replace(plain, m=2200, n=2100, k=272)
    yield "e4m3/odd", replace(plain, dtype="e4m3", odd=True, bias=True, c=True, options=_RELU)
    yield "e4m3/batches", replace(blocks, m=70, n=200, k=400, x_batch=(3,), w_batch=(3,))
    for dtype, mode, m in (("e4m3", "1x128", 40), ("int8", "vector", 300)):
        layer = partial(_linear, dtype=dtype, input_dtype="f16", mode=mode, m=m, n=300)
        yield f"weight-only/{dtype}", layer
    yield "swiglu", partial(_swiglu, m=70)
    yield "grouped/int8", partial(_grouped, dtype="int8", mode="vector", mean_rows=3)
    yield "grouped/e4m3", partial(_grouped, dtype="e4m3", mode="1x128", mean_rows=300)


def _on_tiled_kernel(trial: Trial, *, case: Case) -> None:
    """A GPU that is too old for it takes its usual route."""
    with forced(Tiled, GroupedTiled):
        case(trial)


def _mixture_cases() -> _Named:
    for dtype, input_dtype, mode in (
        ("e4m3", "e4m3", "vector"),
        ("e4m3", "e4m3", "128x128"),
        ("e4m3", "bfloat16", "vector"),
        ("int8", "int8", "vector"),
        ("bfloat16", "bfloat16", "tensor"),
    ):
        layer = partial(_mixture, dtype=dtype, input_dtype=input_dtype, mode=mode)
        for tokens in (1, 150):
            yield f"mixture/{dtype}/{input_dtype}/{mode}/{tokens}", partial(layer, tokens=tokens)


def _linear(trial: Trial, *, dtype: str, input_dtype: str, mode: str, m: int, n: int) -> None:
    """-1, 0 and 1 are quantised exactly, and their scales cost a float32 rounding or two."""
    x = trial.whole("float16", m, 256)
    w = trial.whole("float16", n, 256)
    bias = trial.whole("float16", n)
    modes = {"weight_mode": mode, "input_mode": mode if input_dtype == dtype else "tensor"}
    layer = trial.call(Linear, w, bias, weight_dtype=dtype, input_dtype=input_dtype, **modes)
    # Hopper adds FP8 products with about 14 bits, and these are 448 * 448 each.
    slack = 0.05 if dtype == "e4m3" else 1e-3
    trial.compare(trial.call(layer, x), wide(x) @ wide(w).T + wide(bias), slack)


def _swiglu(trial: Trial, *, m: int) -> None:
    x = trial.whole("f32", m, 256)
    w = trial.whole("int8", 512, 256)
    residual = trial.whole("f32", m, 256)
    layer = trial.call(Linear, w, activation="swiglu", input_scale=cast([1], "bf16"))
    gate, up = np.split(wide(x) @ wide(w).T, 2, axis=1)
    expected = gate / (1 + np.exp(-gate)) * up + residual
    trial.compare(trial.call(layer, x, residual=residual), expected, slack=1e-2)


def _grouped(trial: Trial, *, dtype: str, mode: str | None, mean_rows: int) -> None:
    """Empty groups at the start, within and at the end, and two rows that no group has."""
    ends = np.cumsum([0, mean_rows, 1, 0, 3 * mean_rows - 1, 0])
    x = trial.whole(dtype, ends[-1] + 2, 272)
    w = trial.whole(dtype, len(ends), 136, 272)
    rows, weights, scales = wide(x), wide(w), None
    if mode:
        x_scale, rows = draw_scale(trial, rows, mode)
        drawn = [draw_scale(trial, weight, mode) for weight in weights]
        w_scale = np.stack([scale for scale, _ in drawn])
        weights = np.stack([scaled for _, scaled in drawn])
        if w_scale.ndim == 3:
            w_scale = w_scale.mT
        scales = ScaleSet(x_scale, w_scale, a_mode=mode, b_mode=mode)
    expected = np.zeros((len(x), 136))
    start = 0
    for weight, end in zip(weights, ends, strict=True):
        expected[start:end] = rows[start:end] @ weight.T
        start = end
    trial.compare(trial.call(grouped_matmul, x, w.mT, ends, scales=scales), expected)


def _mixture(trial: Trial, *, dtype: str, input_dtype: str, mode: str, tokens: int) -> None:
    """Each output of `up` is 32 times one input, so the hidden rows are quantised exactly.

    At such a gate SiLU is ReLU. The number `count` is no expert's.
    """
    count, k, inner = 5, 256, 128
    x = trial.whole("bfloat16", tokens, k)
    up = cast(trial.random.integers(k, size=(count, 2 * inner, 1)) == np.arange(k), dtype)
    down = trial.whole(dtype, count, k, inner)
    experts = trial.random.integers(count + 1, size=(tokens, 3))
    shares = cast(trial.random.choice([-1, 0.5, 1], experts.shape), "float32")
    expected = np.zeros((tokens, k))
    for expert in range(count):
        gate, other = np.split(wide(x) @ wide(up[expert]).T, 2, axis=1)
        own_shares = np.where(experts == expert, shares, 0).sum(1, keepdims=True)
        expected += own_shares * ((np.maximum(gate, 0) * other) @ wide(down[expert]).T)
    options = {
        "up_scale": np.full(MODES[mode].shape(up.shape), 32, np.float32),
        "down_scale": np.full(MODES[mode].shape(down.shape), 1 / 32**2, np.float32),
        "weight_mode": mode,
        "input_dtype": input_dtype,
    }
    result = trial.call(mixture, x, experts, shares, up, down, **options)
    trial.compare(result, expected, slack=0.15 if input_dtype == "e4m3" else 1e-3)  # see `_linear`


def _training(trial: Trial, *, activation: str, n: int, strict: bool) -> None:
    """The sums are multiples of 16, at which GELU is ReLU, except for its slope of 1/2 at 0."""
    x = trial.whole("float16", 600, 64)
    w = cast(16 * trial.whole("int8", 64, n), "float16")
    before = wide(x) @ wide(w)
    is_relu = activation == "relu"
    aux = np.ones((600, 32), np.uint8) if is_relu else np.ones((600, n), np.float16)
    call = partial(trial.call, matmul, aux=aux, strict=strict)
    trial.compare(call(x, w, activation=activation), np.maximum(before, 0))

    dy = trial.whole("float16", 600, 64)
    back = wide(dy) @ wide(w) * np.heaviside(before, 0 if is_relu else 0.5)
    expected = {"bias_grad": back.sum(0), "a_sums": wide(dy).sum(1), "b_sums": wide(w).sum(0)}
    sums = {}
    if not strict:  # each starts out wrong
        sums = {name: cast(values + 1, "float32") for name, values in expected.items()}
    trial.compare(call(dy, w, activation="d" + activation, **sums), back)
    for name, result in sums.items():
        trial.compare(result, expected[name])


def _training_in_fp8(trial: Trial, *, activation: str) -> None:
    """With results in FP8, and their scale and amax. The sums are as in `_training`."""
    x, dy = trial.whole("e4m3", 2, 72, 64), trial.whole("e4m3", 2, 72, 64)
    w = cast(16 * trial.whole("int8", 144, 64), "e4m3").T
    before = wide(x) @ wide(w)
    is_relu = activation == "relu"
    aux = np.ones((2, 72, 32), np.uint8) if is_relu else cast(np.ones(before.shape), "bfloat16")
    back = wide(dy) @ wide(w) * np.heaviside(before, 0 if is_relu else 0.5)
    scales = ScaleSet(d=cast([0.25], "float32"), amax=cast([-1], "float32"))
    call = partial(trial.call, matmul, aux=aux, scales=scales, out_dtype="e4m3")
    for a, name, values in ((x, activation, np.maximum(before, 0)), (dy, "d" + activation, back)):
        trial.compare(call(a, w, activation=name), values / 4)
        trial.compare(scales.amax, np.abs(values).max().reshape(1))


def _quantize_transposed(trial: Trial, *, mode: str) -> None:
    x = trial.whole("bfloat16", 528, 520)
    x[::128] = 1  # so that every scale is the same
    values, _ = trial.call(quantize, x, "int8", mode=mode, axis=0)
    trial.compare(values, 127 * wide(x))


def _transform(trial: Trial) -> None:
    a = trial.whole("float32", 3, 20, 30)
    b = trial.whole("float32", 3, 30, 20).mT
    result = trial.call(transform, a, b, alpha=2, beta=-3, order="F")
    trial.compare(result, 2 * wide(a) - 3 * wide(b))


def _embedding(trial: Trial) -> None:
    indices = trial.random.integers(100, size=(7, 9))
    table = trial.whole("float16", 100, 72)
    trial.compare(trial.call(embedding, indices, table), wide(table)[indices])


def _conv2d(trial: Trial, *, dtype: str, channels: int, side: int, groups: int = 1) -> None:
    """With its channels last. `groups` is 1, or as many as the channels."""
    x = trial.whole(dtype, 2, 12, 12, channels).transpose(0, 3, 1, 2)
    w = trial.whole(dtype, channels, side, side, channels // groups).transpose(0, 3, 1, 2)
    bias = cast(trial.random.integers(-3, 4, channels), dtype)
    windows = np.lib.stride_tricks.sliding_window_view(wide(x), (side, side), axis=(2, 3))
    if groups == 1:
        expected = np.einsum("nchwij,ocij->nohw", windows, wide(w))
    else:
        expected = np.einsum("nchwij,cij->nchw", windows, wide(w)[:, 0])
    result = trial.call(conv2d, x, w, bias, groups=groups, activation="relu")
    trial.compare(result, np.maximum(expected + wide(bias)[:, None, None], 0))


CASES = FAULTS | dict(_routes())
