"""What a kernel demands of its launcher, its twin demands too, so a mistake fails without a GPU.

Each fault here is planted in a launch that is right without it. Those that a macro alone shows must
also fail the source's static asserts.
"""

from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest

import ltbind
from ltbind._binding.generated import nvrtc_api as nvrtc
from ltbind._formats import activations, elements
from ltbind._kernels.epilogue import TERMS, activation_number
from ltbind._product import choose
from ltbind._product.routes.cublaslt.route import CuBlasLt
from ltbind._product.routes.few_rows import FewRows, GroupedFewRows
from ltbind._product.routes.grouped.routes import GroupedCuBlasLt, StridedCopies
from ltbind._runtime.jit.compiler import Variant
from ltbind._runtime.jit.launch import Kernel
from ltbind._runtime.jit.parameters import parameters_of
from ltbind.testing._memory import MemoryFault
from ltbind.testing._twins.macros import MacroFault
from tests.support import problems
from tests.support.posing import posing
from tests.support.targets import BF16, E4M3, F16, F32, I8
from tests.support.tiled_problems import on_tiled_kernel

FAULTS = (MemoryFault, MacroFault)


def ones(*shape, dtype=BF16):
    return np.ones(shape, dtype)


def block_layer(k, **options):
    """Its blocks of k have the scales 1, 2, 3 and so on."""
    scales = np.arange(1, -(-k // 128) + 1, dtype=F32)[None]
    weight = ones(32, k, dtype=E4M3)
    return ltbind.Linear(weight, weight_scale=scales, weight_mode="128x128", **options)


def weight_only(rows=4, k=256):
    with choose.forced(FewRows):
        return block_layer(k, input_dtype=BF16)(ones(rows, k))


def quantising(rows=1, k=2304):
    """Its x has more runs than a block has threads, and not a multiple of them."""
    with choose.forced(FewRows):
        return block_layer(k)(ones(rows, k))


def int8():
    layer = ltbind.Linear(ones(32, 64, dtype=I8), ones(32), weight_scale=ones(dtype=F32))
    with choose.forced(FewRows):
        return layer(ones(4, 64))


def grouped():
    x, weights = ones(16, 32, dtype=E4M3), ones(2, 16, 32, dtype=E4M3).swapaxes(1, 2)
    with choose.forced(GroupedFewRows):
        return ltbind.grouped_matmul(x, weights, np.int32([3, 16]), out_dtype=BF16)


def widened():
    with choose.forced(CuBlasLt):
        return block_layer(256, input_dtype=BF16)(ones(512, 256))


def to_nvfp4():
    return ltbind.quantize(ones(4, 64), "e2m1", mode="1x16")


def to_mxfp8():
    """Its rows end within a span."""
    return ltbind.quantize(ones(200, 40), "e4m3", mode="1x32")


def from_nvfp4():
    return ltbind.dequantize(*to_nvfp4(), mode="1x16")


def hopper(capability=None):
    """On the tiled kernel, with one step of k and a scale for each row of the weight."""
    scales = {"weight_scale": ones(160, dtype=F32), "weight_mode": "vector"}
    layer = ltbind.Linear(ones(160, 128, dtype=I8), ones(160), **scales)
    with on_tiled_kernel(capability):
        return layer(ones(40, 128))


def portable():
    return hopper(capability=(8, 0))


def tiled_blocks():
    with on_tiled_kernel():
        return block_layer(256, input_dtype=BF16)(ones(40, 256))


def tiled_groups():
    x, weights = ones(16, 32, dtype=E4M3), ones(2, 16, 32, dtype=E4M3).swapaxes(1, 2)
    with on_tiled_kernel():
        return ltbind.grouped_matmul(x, weights, np.int32([3, 16]), out_dtype=BF16)


def gated():
    return ltbind.Linear(ones(32, 32, dtype="f8"), activation="swiglu")(ones(8, 32, dtype="f8"))


def masked():
    a = ones(32, 32, dtype=F16)
    mask, sums = ones(32, 16, dtype="u1"), ones(32, dtype=F16)
    return ltbind.matmul(a, a, activation="drelu", aux=mask, bias_grad=sums)


@pytest.mark.parametrize("layer", [weight_only, quantising])
@pytest.mark.parametrize("rows", [1, 2, 40])
@pytest.mark.parametrize("k", [144, 2304, 8192])
def test_few_rows_apply_each_block_s_scale_to_all_of_x(emulated, layer, rows, k):
    expected = (np.arange(k) // 128 + 1).sum()
    np.testing.assert_allclose(layer(rows, k).astype(F32), expected, rtol=2**-7)


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (9, 0), (12, 0)], ids=str)
def test_the_largest_tiling_fits_each_gpu_s_shared_memory(capability):
    with posing(capability), choose.forced(FewRows):
        scales = {"weight_scale": ones(40, 1, dtype=F32), "weight_mode": "128x128"}
        layer = ltbind.Linear(ones(5120, 128, dtype=E4M3), **scales, input_dtype=BF16)
        assert (layer(ones(64, 128)) == 128).all()


@contextmanager
def planted(kernel, *, macros=None, fields=None, fewer_shared_bytes=0, fewer_blocks=0):
    """Changes the launches of one kernel, and yields its variants. A value may be a function."""
    initialize, make_step, variants = Kernel.__init__, Kernel.step, []

    def changed(given, changes):
        changes = changes or {}
        return given | {name: x(given[name]) if callable(x) else x for name, x in changes.items()}

    def initialized(self, device, file, name, defines, shared_bytes=0):
        self.is_planted = name == kernel
        if self.is_planted:
            defines = changed(defines, macros)
            shared_bytes -= fewer_shared_bytes
            variants.append(Variant(file, name, tuple(defines.items())))
        initialize(self, device, file, name, defines, shared_bytes)

    def step(self, blocks, threads, arrays, constants, set_others=None):
        if self.is_planted:
            blocks -= fewer_blocks
            constants = changed(constants, fields)
        return make_step(self, blocks, threads, arrays, constants, set_others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "__init__", initialized)
        patch.setattr(Kernel, "step", step)
        yield variants


def one_less(value):
    return value - 1


class WrongMacro(NamedTuple):
    call: object
    kernel: str
    name: str
    value: object
    fault: str  # the twin's
    assertion: str | None = None  # the source's, where it can know

    def __str__(self):
        return f"{self.kernel}-{self.name}"


WRONG_MACROS = [
    WrongMacro(weight_only, "few_rows", "SHARED_BYTES", one_less, "SHARED_BYTES", "another size"),
    WrongMacro(weight_only, "few_rows", "STAGES", 3, "SHARED_BYTES", "another size"),
    WrongMacro(weight_only, "few_rows", "TILES", 4, "more scales than lanes", "warp's lanes"),
    WrongMacro(weight_only, "few_rows", "ROWS", 2, "does not cover"),
    WrongMacro(weight_only, "few_rows", "WARPS", 4, "WARPS=4"),
    WrongMacro(weight_only, "few_rows", "W_BLOCK_WIDTH", 0, "only a row's first scale"),
    WrongMacro(weight_only, "few_rows", "W_BLOCK_WIDTH", 32, "no block has 32", "a block's width"),
    WrongMacro(weight_only, "few_rows", "SCALE_W_CODE", -1, "SCALE_W_CODE does not suit"),
    WrongMacro(weight_only, "few_rows", "TARGET_CODE", elements.F64.code, "takes no", "float32"),
    WrongMacro(weight_only, "few_rows", "HELD", 1, "HELD=1", "only an x that is quantised"),
    WrongMacro(quantising, "few_rows", "HELD", one_less, "do not hold all of x"),
    WrongMacro(quantising, "few_rows", "HELD", 32, "scales of x do not fit", "scales of x"),
    WrongMacro(int8, "few_rows", "W_CODE", elements.E4M3.code, "by int8 only", "int8 is"),
    WrongMacro(grouped, "few_rows", "GROUPED", 0, "GROUPED=0"),
    WrongMacro(hopper, "tiled_hopper", "SHARED_BYTES", one_less, "SHARED_BYTES"),
    WrongMacro(hopper, "tiled_hopper", "STAGES", 1, "ring is too short"),
    WrongMacro(hopper, "tiled_hopper", "STEP", 64, "no box has this k"),
    WrongMacro(hopper, "tiled_hopper", "TILES", 3, "not a warpgroup's places"),
    WrongMacro(hopper, "tiled_hopper", "W_SCALE_ROWS", 16, "do not share a scale"),
    WrongMacro(hopper, "tiled_hopper", "W_CODE", elements.E4M3.code, "do not mix", "do not mix"),
    WrongMacro(hopper, "tiled_hopper", "SCALE_X_CODE", elements.F16.code, "float32", "copied"),
    WrongMacro(hopper, "tiled_hopper", "BIAS_CODE", -1, "BIAS_CODE=-1"),
    WrongMacro(hopper, "tiled_hopper", "ACTIVATION", 1, "ACTIVATION=1"),
    WrongMacro(tiled_blocks, "tiled_hopper", "BLOCKED", 0, "only a row's first scale"),
    WrongMacro(tiled_groups, "tiled_hopper", "GROUPED", 0, "GROUPED=0"),
    WrongMacro(portable, "tiled_portable", "SHARED_BYTES", one_less, "SHARED_BYTES"),
    WrongMacro(portable, "tiled_portable", "WARP_ROWS", 8, "wrong threads"),
    WrongMacro(portable, "tiled_portable", "STEP", 64, "part of a span"),
    WrongMacro(grouped, "collect_rows", "TARGET_CODE", elements.I32.code, "round", "round"),
    WrongMacro(widened, "dequantize", "BLOCK_WIDTH", 0, "only a row's first scale"),
    WrongMacro(widened, "dequantize", "BLOCK_WIDTH", 16, "no block has 16", "a block's width"),
    WrongMacro(
        from_nvfp4, "dequantize_micro", "VALUE_CODE", elements.E4M3.code, "takes no", "such values"
    ),
    WrongMacro(to_nvfp4, "quantize_micro", "PHASE", "OWN", "lacks this phase", "lacks this phase"),
    WrongMacro(to_nvfp4, "quantize_micro", "HELD", 8, "too few registers", "64 registers"),
    WrongMacro(to_mxfp8, "quantize_micro", "WIDE", 1, "a span is not whole"),
    WrongMacro(to_mxfp8, "quantize_micro", "ONE_ROW", 1, "more than one row"),
    WrongMacro(gated, "finish", "REAL", "float", "float32 would round"),
    WrongMacro(masked, "sweep", "RUN_LENGTH", 4, "mask is no byte", "mask is one byte"),
    WrongMacro(masked, "sweep", "LANES", 12, "several warps", "one warp"),
    WrongMacro(masked, "sweep", "HELD", 3, "blocks would overlap"),
    WrongMacro(masked, "sweep", "SUMS_CODE", -1, "SUMS_CODE is wrong"),
]


@pytest.mark.parametrize("wrong", WRONG_MACROS, ids=str)
def test_a_wrong_macro(emulated, wrong):
    with (
        planted(wrong.kernel, macros={wrong.name: wrong.value}) as variants,
        pytest.raises(FAULTS, match=wrong.fault),
    ):
        wrong.call()
    if wrong.assertion and nvrtc.library.has("nvrtcVersion"):
        with pytest.raises(ltbind.Error, match=f"static assertion failed with .*{wrong.assertion}"):
            variants[0].cubin((9, 0))


@pytest.mark.parametrize(
    ("call", "kernel", "change", "fault"),
    [
        (weight_only, "few_rows", {"fewer_shared_bytes": 1}, "too little shared memory"),
        (quantising, "few_rows", {"fewer_shared_bytes": 1}, "too little shared memory"),
        (weight_only, "few_rows", {"fields": {"prefetch_bytes": 1024}}, "past a row"),
        (weight_only, "few_rows", {"fields": {"column_blocks": one_less}}, "does not cover"),
        (int8, "few_rows", {"fields": {"term_strides": [(), (0, 1, 1)]}}, "one row of the bias"),
        (hopper, "tiled_hopper", {"fewer_shared_bytes": 1}, "too little shared memory"),
        (hopper, "tiled_hopper", {"fields": {"column_tiles": one_less}}, "does not cover"),
        (hopper, "tiled_hopper", {"fields": {"m": one_less}}, "x does not match the array"),
        (hopper, "tiled_hopper", {"fields": {"k": 64}}, "w does not match the array"),
        (hopper, "tiled_hopper", {"fields": {"k": 1 << 18}}, "sums can overflow"),
        (portable, "tiled_portable", {"fewer_shared_bytes": 1}, "too little shared memory"),
        (portable, "tiled_portable", {"fields": {"k": 120}}, "misaligned"),
        (portable, "tiled_portable", {"fields": {"x_strides": (0, 1 << 32, 1)}}, "pitch"),
        (tiled_groups, "tiled_hopper", {"fields": {"target_strides": (8, 16, 1)}}, "have batches"),
        (grouped, "collect_rows", {"fields": {"stretch": 32}}, "stretches would overlap"),
        (grouped, "collect_rows", {"fewer_blocks": 1}, "does not cover"),
        (widened, "dequantize", {"fewer_blocks": 1}, "does not cover"),
        (to_mxfp8, "quantize_micro", {"fewer_blocks": 1}, "a span has no thread"),
        (masked, "sweep", {"fields": {"rows": 1000}}, "does not cover"),
    ],
)
def test_a_wrong_launch(emulated, call, kernel, change, fault):
    with planted(kernel, **change), pytest.raises(FAULTS, match=fault):
        call()


def test_the_launchers_list_terms_in_the_source_s_order():
    numbers = parameters_of("_kernels/finish/finish.cu", "finish").enumerators
    assert [numbers[f"TERM_{name.upper()}"] for name in TERMS] == [*range(numbers["TERMS"])]


def test_each_activation_has_a_number_of_its_own():
    numbers = {activation_number(row) for row in (None, *activations.FORWARD)}
    assert len(numbers) == 1 + len(activations.FORWARD)


def test_the_random_problems_draw_every_activation():
    assert set(problems.ACTIVATIONS) == {row.name for row in activations.FORWARD}


def test_a_kernel_that_does_not_wait_is_not_launched_early(emulated, monkeypatch):
    is_early, make = {}, Kernel.__init__

    def make_and_note(self, device, file, name, *others):
        make(self, device, file, name, *others)
        is_early[name] = self._early

    monkeypatch.setattr(Kernel, "__init__", make_and_note)
    with choose.forced(GroupedCuBlasLt, StridedCopies):
        ltbind.grouped_matmul(ones(16, 32), ones(2, 32, 16), np.int32([3, 16]))
    assert is_early["list_tiles"] and not is_early["move_tiles"]
