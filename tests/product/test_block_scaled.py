"""MXFP8 and NVFP4 as cuBLASLt's own products, in the emulator as a Blackwell GPU."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

import ltbind
from ltbind import lt
from ltbind._binding.library import faults
from ltbind._commands.check.cases import CASES
from ltbind._commands.check.microscaled_cases import MICROSCALED_FAULTS, microscaled_cases
from ltbind._commands.check.trial import Trial
from ltbind._product import parts
from ltbind._product.routes.cublaslt import pieces
from ltbind._runtime.device import driver, rehearsal
from ltbind._runtime.tuning import tuner
from ltbind.testing._driver import kernels
from ltbind.testing._lt import matmul as emulated_matmul
from ltbind.testing._lt import microscales
from ltbind.testing._lt import rules as emulated_rules
from ltbind.testing._lt.library import NOT_SUPPORTED
from ltbind.testing._twins import TWINS
from tests.support import block_scaled_problems, reference
from tests.support.capturing import Graph
from tests.support.drawing import pick
from tests.support.microscaled_problems import FORMATS, Dense, Operand, scale_set
from tests.support.posing import posing
from tests.support.scale_tiles import tiled
from tests.support.targets import BF16, E4M3, E8M0, F16, F32

B200, B300, RTX5090 = (10, 0), (10, 3), (12, 0)
RELEASE = (13, 1, 1)  # as torch's, but without the warning of `tensor-memory`
each_format = pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def b200():
    with posing(B200, cublaslt=RELEASE) as gpu:
        yield gpu


@pytest.fixture
def calls(monkeypatch):
    """What the emulator's library is asked to multiply, and with which algorithm."""
    seen, run = [], emulated_matmul._run

    def record(gpu, call, algo, *others):
        seen.append((call, algo))
        run(gpu, call, algo, *others)

    monkeypatch.setattr(emulated_matmul, "_run", record)
    return seen


def is_native(explanation):
    return bool(re.search(r"Route: cuBLASLt's (MXFP8|NVFP4) product", explanation))


def check_native(gpu, random, name, m=169, n=200, k=288, **others):
    explanation = Dense(m, n, k, x=name, w=name, **others).check(gpu, random)
    assert is_native(explanation), explanation
    return explanation


def described(dtype, rows, length):
    """A dense matrix of bytes for a plan's example. It has no memory, and must not be read."""
    memory = np.zeros(32, "u1")
    first = memory[-memory.ctypes.data % 16 :]
    return np.lib.stride_tricks.as_strided(first, (rows, length), (length, 1)).view(dtype)


class Exact:
    """`x[m, k] @ w[n, k].T` with exact sums, for calls with further arguments."""

    def __init__(self, gpu, random, name, m=40, n=136, k=160, whole="one"):
        x, w = (
            Operand.drawn(random, (rows, k), name, is_exact=True, whole=whole) for rows in (m, n)
        )
        self.sums = x.scaled() @ w.scaled().T
        self.arrays = gpu.put(x.values), gpu.put(w.values).T
        self.scales = scale_set(gpu.put, x, w)

    def __call__(self, **options):
        return ltbind.matmul(*self.arrays, **{"scales": self.scales, "out_dtype": F32} | options)

    def is_right(self, **options):
        return np.array_equal(self(**options), self.sums)

    def explain(self, **options):
        options = {"scales": self.scales, "out_dtype": F32} | options
        return ltbind.MatmulPlan(*self.arrays, **options).explain()


@each_format
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 2), (1, 128, 64), (5, 3, 30), (128, 128, 128), (129, 257, 130), (300, 136, 4144)],
)
def test_sums_are_exact_at_any_shape(b200, random, name, m, n, k):
    for out_dtype in (F32, BF16):
        check_native(b200, random, name, m, n, k, is_exact=True, out_dtype=out_dtype)


@pytest.mark.parametrize("seed", range(60))
def test_random_problems(seed):
    random = np.random.default_rng(seed)
    card, release = [(B200, (13, 11, 0)), (B300, RELEASE), (RTX5090, (12, 8, 4))][seed % 3]
    x, w = [("nvfp4", "nvfp4"), ("mxfp8", "mxfp8-e5m2")][seed % 2]
    with posing(card, cublaslt=release) as gpu:
        assert is_native(Dense.drawn(random)._replace(x=x, w=w).check(gpu, random))


@pytest.mark.parametrize("seed", range(48))
def test_random_calls_of_plans_and_layers(seed):
    warnings.filterwarnings("ignore", ".*tensor-memory")
    random = np.random.default_rng(seed)
    card = pick(random, (B200, B300, RTX5090))
    release = pick(random, ((12, 8, 4), (13, 1, 0), (13, 6, 0), (13, 7, 0), (13, 11, 0)))
    check = block_scaled_problems.check_plan if seed % 4 else block_scaled_problems.check_layer
    with posing(card, cublaslt=release) as gpu:
        assert is_native(check(gpu, random))


@each_format
@pytest.mark.parametrize(
    ("form", "is_fused"),
    [
        ({"terms": ("bias", "c")}, True),
        ({"terms": ("bias",), "activation": "gelu", "out_dtype": F16}, True),
        ({"terms": ("residual",)}, True),
        ({"terms": ("bias",), "activation": "relu"}, False),
        ({"terms": ("bias", "residual"), "activation": "swiglu"}, False),
        ({"terms": ("bias",), "out_dtype": F32}, False),
    ],
    ids=str,
)
def test_the_library_applies_the_epilogues_that_it_has(b200, random, name, form, is_fused):
    explanation = check_native(b200, random, name, **{"out_dtype": BF16} | form)
    assert ("with a kernel" not in explanation) == is_fused, explanation


def test_a_float32_for_each_row_is_applied_by_the_finishing_kernel(b200, random):
    explanation = check_native(b200, random, "nvfp4", whole="rows", terms=("bias", "c"))
    assert "not for each row" in explanation and "scalars_on_device" not in explanation


@each_format
def test_an_fp8_result_with_its_scale_and_amax(b200, random, name):
    product, amax = Exact(b200, random, name), b200.poisoned((1,), F32)
    options = {"scales": product.scales.replace(d=np.float32(0.25), amax=amax), "out_dtype": E4M3}
    assert is_native(product.explain(**options))
    expected = np.clip(product.sums / 4, -448, 448).astype(E4M3)
    np.testing.assert_array_equal(product(**options).astype(F32), expected.astype(F32))
    assert amax == np.abs(product.sums).max()


@each_format
def test_aux_gets_the_sums_before_the_activation(b200, random, name):
    product, aux = Exact(b200, random, name), b200.poisoned((40, 136), F32)
    result = product(activation="gelu", aux=aux)
    np.testing.assert_array_equal(aux, product.sums)
    reference.assert_close(result, reference.product(product.sums, np.eye(136), activation="gelu"))


@each_format
@pytest.mark.parametrize("is_in_place", [False, True])
def test_alpha_and_beta_may_change_between_calls(b200, random, name, is_in_place):
    product, given = Exact(b200, random, name), random.integers(-9, 10, (40, 136)).astype(BF16)
    for alpha, beta in ((1, 1), (-2, 0.5), (0, 3), (0.5, 0), (1, 1), (1, 0)):
        c = b200.put(given)
        out = c if is_in_place else b200.poisoned(c.shape, BF16)
        product(c=c, out=out, alpha=alpha, beta=beta, out_dtype=BF16)
        expected = alpha * product.sums + beta * given.astype("f8")
        np.testing.assert_array_equal(out, expected.astype(BF16))
    with pytest.raises(ValueError, match="too large"):
        product(c=c, beta=1e39, out_dtype=BF16)


@each_format
@pytest.mark.parametrize(
    ("batches", "count"), [(((3,), ()), 1), (((3,), (3,)), 1), (((), (3,)), 3)], ids=str
)
def test_a_batch_is_one_call_unless_it_shares_x(b200, random, calls, name, batches, count):
    check_native(b200, random, name, batches=batches, is_exact=True)
    calls.clear()
    check_native(b200, random, name, batches=batches, is_exact=True)
    assert len(calls) == count


@each_format
@pytest.mark.parametrize("rows", [8, 70])
@pytest.mark.parametrize("w_batch", [(), (3,)], ids=str)
def test_a_bias_for_each_batch(b200, random, calls, name, rows, w_batch):
    x = Operand.drawn(random, (3, rows, 96), name, is_exact=True)
    w = Operand.drawn(random, (*w_batch, 136, 96), name, is_exact=True)
    bias = random.integers(-9, 10, (3, 1, 136)).astype(BF16)
    scales = scale_set(b200.put, x, w)
    result = ltbind.matmul(x.values, w.values.mT, bias=bias, scales=scales, out_dtype=F32)
    np.testing.assert_array_equal(result, x.scaled() @ w.scaled().mT + bias.astype("f8"))
    assert all(call.is_microscaled and not call.desc.bias_stride for call, _ in calls)


@each_format
def test_a_nan_spoils_its_row_or_column_alone(b200, random, name):
    x, w = (Operand.drawn(random, (rows, 160), name, is_exact=True) for rows in (140, 131))
    x.blocks.view("u1")[133, -1] = w.blocks.view("u1")[130, 0] = 0xFF
    for activation in (None, "relu"):
        problem = Dense(140, 131, 160, name, name, activation=activation)
        result, _ = problem.run(b200, random, x, w, {})
        expected = reference.product(x.scaled(), w.scaled().T, activation=activation)
        np.testing.assert_array_equal(result, expected)


@each_format
def test_sums_go_in_parts_within_the_scratch_bound(b200, random, monkeypatch, name):
    monkeypatch.setattr(parts, "MOST_BYTES", 1 << 15)
    form = {"activation": "swiglu", "terms": ("bias", "residual"), "whole": "rows"}
    assert "Parts: the sums" in check_native(b200, random, name, 150, 300, **form)


@each_format
@pytest.mark.parametrize(
    "form", [{"m": 700, "n": 600}, {"batches": ((9,), (9,)), "m": 20}], ids=str
)
def test_no_call_spans_more_than_the_library_can_address(
    b200, random, monkeypatch, calls, name, form
):
    monkeypatch.setattr(pieces, "SPAN_LIMIT", 1 << 17)
    explanation = check_native(b200, random, name, k=256, is_exact=True, terms=("c",), **form)
    assert "Parts: one call would be too large" in explanation
    layouts = [layout for call, _ in calls for layout in call.layouts]
    assert max(x.batch * x.cols * x.ld for x in layouts) < 1 << 17


@each_format
@pytest.mark.parametrize(("m", "n", "k"), [(32768, 1 << 17, 1024), (16, 1 << 18, 1 << 14)])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_huge_product_is_planned_within_the_bounds(b200, name, m, n, k, activation):
    own = FORMATS[name]
    length, blocks = k // 2 if name == "nvfp4" else k, k // own.width
    x, w = (described(own.stored, rows, length) for rows in (m, n))
    of_x, of_w = (described("u1", rows, blocks) for rows in (m, n))
    scales = ltbind.ScaleSet(of_x, of_w.T, a_mode=own.mode, b_mode=own.mode)
    plan = ltbind.MatmulPlan(x, w.T, scales=scales, activation=activation)
    assert is_native(plan.explain()) and "huge-spans" not in plan.explain()
    assert plan.workspace_size <= parts.MOST_BYTES + of_x.size + of_w.size + (32 << 20)


# What torch 2.11 logs for `x[256, 512] @ w[384, 512].T`, apart from its addresses.
@pytest.mark.parametrize(
    ("name", "whole", "has_bias", "dtype", "mode", "pointer_mode"),
    [
        ("mxfp8", None, False, "CUDA_R_8F_E4M3", "VEC32_UE8M0", "HOST"),
        ("nvfp4", None, True, "CUDA_R_4F_E2M1", "VEC16_UE4M3", "HOST"),
        ("nvfp4", "one", False, "CUDA_R_4F_E2M1", "VEC16_UE4M3", "DEVICE"),
    ],
)
def test_the_descriptors_are_those_of_torch(
    b200, random, calls, name, whole, has_bias, dtype, mode, pointer_mode
):
    product = Exact(b200, random, name, m=256, n=384, k=512, whole=whole)
    product(out_dtype=BF16, bias=b200.put(np.ones(384, BF16)) if has_bias else None)
    call, _ = calls[-1]
    operand, result = lt.CudaDataType[dtype], lt.CudaDataType.CUDA_R_16BF
    layout, desc = type(call.a), type(call.desc)
    assert call.a == layout(operand, rows=512, cols=384, ld=512)
    assert call.b == layout(operand, rows=512, cols=256, ld=512)
    assert call.c == call.d == layout(result, rows=384, cols=256, ld=384)
    assert call.desc.a_scale and call.desc.b_scale and bool(call.desc.bias) == has_bias
    bias = {"epilogue": lt.Epilogue.BIAS, "bias": call.desc.bias, "bias_type": 14}
    assert call.desc == desc(
        compute=lt.ComputeType.COMPUTE_32F,
        scale_type=lt.CudaDataType.CUDA_R_32F,
        pointer_mode=lt.PointerMode[pointer_mode],
        op_a=lt.Operation.T,
        a_scale=call.desc.a_scale,
        b_scale=call.desc.b_scale,
        a_mode=lt.MatmulMatrixScale[mode],
        b_mode=lt.MatmulMatrixScale[mode],
        **bias if has_bias else {},
    )


@pytest.mark.parametrize(
    ("x", "w", "card", "release", "why"),
    [
        ("nvfp4", "nvfp4", (9, 0), RELEASE, "needs compute capability 10.0, and this GPU has 9.0"),
        ("mxfp8", "mxfp8", RTX5090, (12, 8, 3), "12.8.3 has no MXFP8 for compute capability 12.0"),
        ("nvfp4", "nvfp4", RTX5090, (12, 6, 4), "12.6.4 has no NVFP4"),
        ("mxfp4", "mxfp4", B200, RELEASE, "only MXFP8 by MXFP8 and NVFP4 by NVFP4"),
        ("mxfp8", "nvfp4", B200, RELEASE, "only MXFP8 by MXFP8 and NVFP4 by NVFP4"),
        ("mxfp8-e5m2", "mxfp8-e5m2", B200, RELEASE, "does not multiply e5m2 by e5m2"),
    ],
)
def test_explain_says_why_the_portable_route_runs(random, x, w, card, release, why):
    with posing(card, cublaslt=release) as gpu:
        explanation = Dense(20, 40, 64, x, w).check(gpu, random)
    assert not is_native(explanation) and why in explanation


@each_format
def test_strict_refuses_the_steps_that_explain_lists(b200, random, name):
    product = Exact(b200, random, name, whole=None)
    added = re.findall(r"Added step: (.*?),", product.explain())
    assert added == ["tile the scale of a", "tile the scale of b"]
    with pytest.raises(ltbind.UnsupportedError, match="forbids the added step 'tile the scale of"):
        product(strict=True)


def refusing(monkeypatch, is_refused):
    check = emulated_rules.check

    def check_more(call):
        check(call)
        emulated_rules.require(not (call.is_microscaled and is_refused(call)), NOT_SUPPORTED, "no")

    monkeypatch.setattr(emulated_rules, "check", check_more)


@each_format
def test_without_an_algorithm_for_the_epilogue_a_kernel_applies_it(b200, random, monkeypatch, name):
    refusing(monkeypatch, lambda call: call.desc.bias)
    explanation = check_native(b200, random, name, terms=("bias",), out_dtype=BF16)
    assert "with a kernel, because cuBLASLt has no algorithm with this epilogue" in explanation


@each_format
@pytest.mark.parametrize(("columns", "why"), [((40,), "for this"), (range(999), "for a small")])
def test_without_any_algorithm_the_portable_route_runs(
    b200, random, monkeypatch, name, columns, why
):
    refusing(monkeypatch, lambda call: call.d.cols in columns)
    product = Exact(b200, random, name)
    assert product.is_right()
    assert f"has no algorithm {why} {name.upper()} product" in product.explain()


@each_format
@pytest.mark.parametrize("form", [{}, {"k": 2080, "n": 131}], ids=str)
def test_a_search_finds_an_algorithm_whose_result_is_right(b200, random, name, form):
    product, bias = Exact(b200, random, name, **form), np.zeros(form.get("n", 136), BF16)
    with tuner.watched() as reports:
        assert product.is_right(tune=True, bias=b200.put(bias))
    (report,) = reports
    assert len(report.standings) > 1
    assert "Algorithm (tuned)" in product.explain(tune=True, bias=b200.put(bias))


# The library's faults.


def test_nvfp4_on_a_b300_gets_whole_multiples_of_64_columns(random, calls):
    with posing(B300, cublaslt=RELEASE) as gpu:
        assert "nvfp4-rows" in check_native(gpu, random, "nvfp4", n=200, is_exact=True)
        assert "nvfp4-rows" not in check_native(gpu, random, "nvfp4", n=192, is_exact=True)
    assert {call.d.rows for call, _ in calls} == {192, 256}
    with posing(B300, cublaslt=(13, 3, 0)) as gpu:
        assert "nvfp4-rows" not in check_native(gpu, random, "nvfp4", n=200)


@pytest.mark.parametrize("tune", [False, True])
def test_long_stages_never_run_where_they_are_faulty(random, calls, tune):
    with posing(B300, cublaslt=(13, 7, 0)) as gpu:
        product = Exact(gpu, random, "nvfp4")
        assert product.is_right(tune=tune)
        assert faults.NVFP4_STAGES.avoided in product.explain(tune=tune)
    assert {algo.stages for _, algo in calls} == {lt.MatmulStages.STAGES_256xAUTO}


def test_mxfp8_is_marked_for_a_heuristic_that_would_confuse_it(random, calls):
    with posing(B200, cublaslt=(12, 8, 3)) as gpu, pytest.warns(match="tensor-memory"):
        assert faults.MXFP8_HEURISTIC.avoided in check_native(gpu, random, "mxfp8")
    assert {call.desc.alpha_stride for call, _ in calls} == {1}


def test_a_kernel_that_starts_late_stands_between_alpha_and_the_library(b200, random, monkeypatch):
    order = []

    def noting(name, run):
        def noted(*arguments):
            order.append(name)
            return run(*arguments)

        return noted

    for name, twin in TWINS.items():
        monkeypatch.setitem(TWINS, name, noting(name, twin))
    monkeypatch.setattr(emulated_matmul, "_run", noting("library", emulated_matmul._run))
    layer = ltbind.Linear(reference.draw(random, (128, 128), BF16), weight_dtype="e2m1")
    x = reference.draw(random, (8, 128), BF16)
    layer(x)
    order.clear()
    layer(x)
    assert order[order.index("finish") : order.index("library")][1:2] == ["tile_scales"]
    assert faults.EARLY_SCALARS.avoided in layer.explain(x)


# The check before the first use.


def misread(monkeypatch, spoil):
    """The emulator's library gets the scales `[batch, rows, k]` wrong."""
    load = microscales.load
    monkeypatch.setattr(microscales, "load", lambda *arguments: spoil(load(*arguments)))


def from_the_first_tile(axis, length):
    def spoil(scales):
        return scales.take(np.arange(scales.shape[axis]) % length, axis)

    return spoil


MISREADINGS = {
    "rows beyond a tile": from_the_first_tile(1, 128),
    "rows within a tile": from_the_first_tile(1, 32),
    "blocks beyond a tile": from_the_first_tile(2, 128),
    "the last half block": lambda scales: scales * (np.arange(scales.shape[2]) < 144),
}


@each_format
@pytest.mark.parametrize("fault", MISREADINGS)
def test_a_wrong_library_is_warned_of_once_and_avoided(b200, random, monkeypatch, name, fault):
    misread(monkeypatch, MISREADINGS[fault])
    product = Exact(b200, random, name, m=200)
    with pytest.warns(RuntimeWarning, match=f"wrong result for a small {name.upper()}") as heard:
        assert product.is_right()
    assert len(heard) == 1 and heard[0].filename == __file__
    ltbind.clear_caches()
    assert Exact(b200, random, name, n=300).is_right()
    assert "because cuBLASLt 13.1.1 gave a wrong result" in product.explain()


def test_a_library_that_is_wrong_on_batches_keeps_single_products(b200, random, monkeypatch):
    misread(monkeypatch, from_the_first_tile(0, 1))
    check_native(b200, random, "nvfp4")
    with pytest.warns(RuntimeWarning, match="a small NVFP4 batch"):
        explanation = Dense(20, 40, 64, "nvfp4", batches=((2,), (2,))).check(b200, random)
    assert not is_native(explanation)


@each_format
def test_the_check_has_operands_with_gaps_as_a_caller_may(b200, random, calls, name):
    """A library that sized the scales' tiles by the strides would pass a check of dense ones."""
    check_native(b200, random, name, batches=((2,), (2,)))
    (single, _), (batch, _), _ = calls
    assert all(x.ld >= x.rows + 128 for call in (single, batch) for x in (call.a, call.b))
    assert all(x.batch_stride >= (x.cols + 128) * x.ld for x in (batch.a, batch.b))


def test_a_library_that_fails_is_avoided(b200, random):
    b200.emulation.fail("cublasLtMatmul", lt.Status.EXECUTION_FAILED)
    with pytest.warns(RuntimeWarning, match="failed with EXECUTION_FAILED"):
        assert Exact(b200, random, "mxfp8").is_right()


def test_a_lack_of_memory_is_no_verdict(b200, random):
    product = Exact(b200, random, "mxfp8")
    b200.emulation.fail("cuMemAlloc", driver.Status.OUT_OF_MEMORY)
    with pytest.raises(MemoryError):
        product()
    assert product.is_right() and is_native(product.explain())


@each_format
def test_threads_share_one_check(b200, random, calls, name):
    products, start = [Exact(b200, random, name, m=m) for m in range(1, 9)], Barrier(8)

    def run(product):
        start.wait(timeout=60)
        return product.is_right()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(run, products))
    assert sorted(call.d.cols for call, _ in calls) == [*range(1, 9), 169]


@each_format
@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_first_use_may_be_in_a_capture(b200, random, monkeypatch, calls, name, is_faulty):
    if is_faulty:
        misread(monkeypatch, MISREADINGS["blocks beyond a tile"])
    product, out = Exact(b200, random, name), b200.poisoned((40, 136), F32)
    with warnings.catch_warnings(record=True, action="always") as heard, Graph(b200) as graph:
        product(out=out, stream=graph.stream)
    assert len(calls) == 1 and len(heard) == is_faulty and np.isnan(out).all()
    graph.replay()
    np.testing.assert_array_equal(out, product.sums)
    assert sum(call.is_microscaled for call, _ in calls) == (1 if is_faulty else 2)
    graph.destroy()


@each_format
def test_a_rehearsal_runs_no_check_and_lists_its_kernels(random, calls, monkeypatch, name):
    loaded, load = [], kernels.load
    monkeypatch.setattr(kernels, "load", lambda gpu, x: loaded.append(x) or load(gpu, x))
    with posing(B200, cublaslt=RELEASE) as gpu, rehearsal.listing(listed := set()):
        assert is_native(Exact(gpu, random, name, whole="rows").explain())
        assert not calls and not loaded
    with posing(B200, cublaslt=RELEASE) as gpu:
        assert Exact(gpu, random, name, whole="rows").is_right()
    assert len(calls) == 2 and set(loaded) == {kernel.variant for kernel in listed}


@pytest.mark.parametrize("card", [B200, B300, RTX5090], ids=str)
def test_the_cases_of_ltbind_check_reach_the_library(calls, card):
    with posing(card, cublaslt=RELEASE):
        for name in (*dict(microscaled_cases()), *MICROSCALED_FAULTS):
            calls.clear()
            CASES[name](Trial(name))
            is_portable = name.startswith("mxfp4") or "weight-only" in name
            assert any(call.is_microscaled for call, _ in calls) != is_portable, name


def test_those_cases_have_each_kind_of_descriptor(b200, calls):
    for name, case in microscaled_cases():
        case(Trial(name))
    descs = [call.desc for call, _ in calls if call.is_microscaled]
    for mode in (lt.MatmulMatrixScale.VEC32_UE8M0, lt.MatmulMatrixScale.VEC16_UE4M3):
        own = [desc for desc in descs if desc.a_mode == mode]
        assert {desc.epilogue for desc in own} >= {lt.Epilogue.BIAS, lt.Epilogue.GELU_BIAS}
        assert {desc.pointer_mode for desc in own} == {lt.PointerMode.HOST, lt.PointerMode.DEVICE}
    assert any(call.b.dtype == lt.CudaDataType.CUDA_R_8F_E5M2 for call, _ in calls)


# The low level.


@pytest.mark.parametrize(
    ("mode", "dtype", "enumerator"), [("1x32", E8M0, "VEC32_UE8M0"), ("1x16", E4M3, "VEC16_UE4M3")]
)
def test_apply_passes_tiles_on_as_they_are(b200, mode, dtype, enumerator):
    bits = b200.put(tiled(np.ones((4, 4), "u1")))
    with ltbind.descriptors.MatmulDesc() as desc:
        ltbind.ScaleSet(bits, bits.view(dtype), a_mode=mode, b_mode=mode).apply(desc)
        assert desc.a_scale_mode is desc.b_scale_mode is lt.MatmulMatrixScale[enumerator]
        assert desc.a_scale_pointer == desc.b_scale_pointer == bits.ctypes.data
        with pytest.raises(TypeError, match=f"float32, but the library reads {dtype}"):
            ltbind.ScaleSet(np.ones(512, F32), a_mode=mode).apply(desc)
        with pytest.raises(TypeError, match="multiply alpha by it"):
            ltbind.ScaleSet((bits, np.ones(1, F32)), a_mode=mode).apply(desc)
        with pytest.raises(TypeError, match="uint8, but the library reads float32"):
            ltbind.ScaleSet(d=bits, a_mode=mode).apply(desc)


def test_apply_names_the_release_that_brought_the_modes():
    with posing(cublaslt=(12, 6, 4)), pytest.raises(ltbind.UnsupportedError, match=r"in 12\.8"):
        ltbind.ScaleSet(4096, a_mode="1x16").apply(ltbind.descriptors.MatmulDesc())
