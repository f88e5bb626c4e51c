"""Calls that launch every kernel. The variants to compile are those that the planners ask for."""

from collections import defaultdict
from contextlib import suppress
from functools import cache
from unittest.mock import patch

import numpy as np

import ltbind
from ltbind._product import choose
from ltbind._product.routes.cublaslt.route import CuBlasLt
from ltbind._product.routes.few_rows import FewRows, GroupedFewRows
from ltbind._product.routes.tiled import GroupedTiled, Tiled
from ltbind.testing._driver import kernels
from tests.support.layers import E8M0
from tests.support.microscaled_problems import Operand
from tests.support.posing import posing
from tests.support.reference import scale_shape
from tests.support.scale_tiles import tiling
from tests.support.targets import BF16, E4M3, E5M2

F16, F32, F64, I8 = map(np.dtype, ("f2", "f4", "f8", "i1"))


def ones(*shape, dtype=BF16):
    return np.ones(shape, dtype)


def convolutions():
    def convolve(channels, filters, dtype, groups=1, side=8):
        x = ones(1, side, side, channels, dtype=dtype).transpose(0, 3, 1, 2)
        weight = ones(filters, 3, 3, channels // groups, dtype=dtype).transpose(0, 3, 1, 2)
        ltbind.conv2d(x, weight, padding=1, groups=groups)

    convolve(16, 16, F16, groups=16)
    convolve(4, 16, BF16)
    convolve(8, 64, F32)
    convolve(256, 64, F16)  # on Hopper, a cluster shares the tile
    convolve(32, 128, BF16, side=160)  # and here a block has two warpgroups


def embeddings():
    ltbind.embedding(np.arange(3), ones(4, 64))
    ltbind.embedding(np.arange(3), ones(4, 3))


def quantisers():
    ltbind.quantize(ones(128, 4096), E4M3, mode="vector")
    ltbind.quantize(ones(130, 129, dtype=F64), I8, mode="128x128")
    ltbind.quantize(ones(1024, 512, dtype=F32).T, I8, mode="tensor")
    ltbind.quantize_both(ones(16, 8), E5M2, mode="1x128")
    ltbind.quantize_both(ones(16, 8), E5M2, mode="tensor")


def microscaled_quantisers():
    """Each format, layout and phase, and the way back."""
    ltbind.quantize(ones(4, 64), E4M3, mode="1x32")
    ltbind.quantize(ones(3, 34, dtype=F64), "e2m1", mode="1x32", scale=ones(3, 2, dtype=E8M0))
    ltbind.quantize(ones(1024, 512, dtype=F32).T, "e2m1", mode="1x16")
    values, scale = ltbind.quantize(ones(4, 64, dtype=F16), "e2m1", mode="1x16")
    ltbind.dequantize(values, scale, mode="1x16")
    ltbind.dequantize(ones(4, 32, dtype=E4M3), ones(4, 1, dtype=E8M0), mode="1x32", dtype=F32)
    ltbind.dequantize(ones(4, 32, dtype=I8), ones(dtype=F32), dtype=F32)


def layers():
    """The few-row kernel with each kind of x, and the weight's widening for many rows."""
    weight, blocks = ones(64, 256, dtype=E4M3), ones(1, 2, dtype=F32)
    by_blocks = {"weight_scale": blocks, "weight_mode": "128x128"}
    by_rows = {"weight_scale": ones(64, dtype=E8M0), "weight_mode": "vector"}
    with choose.forced(FewRows):
        ltbind.Linear(weight, **by_blocks, input_dtype=BF16)(ones(4, 256))
        ltbind.Linear(weight, **by_blocks)(ones(1, 256, dtype=F16))
        ltbind.Linear(weight.astype(I8), **by_rows)(ones(4, 256, dtype=I8))
    with choose.forced(CuBlasLt):
        ltbind.Linear(weight, **by_rows, input_dtype=BF16)(ones(512, 256))


def tiles():
    """The tiled kernel with each way to add up its steps, with few and many rows and a long k."""

    def layer(dtype, mode, *, n=256, k=256, **options):
        scale = ones(*scale_shape(n, k, mode), dtype=F32)
        weight = ones(n, k, dtype=dtype)
        return ltbind.Linear(weight, weight_scale=scale, weight_mode=mode, **options)

    def grouped(rows, x_dtype, x_scale=None):
        x, weights = ones(rows, 256, dtype=x_dtype), ones(2, 256, 256, dtype=E4M3).mT
        x_mode = "tensor" if x_scale is None else "1x128"
        scales = ltbind.ScaleSet(x_scale, ones(2, 2, 2, dtype=F32), a_mode=x_mode, b_mode="128x128")
        ltbind.grouped_matmul(x, weights, np.int32([3, rows]), scales=scales)

    with choose.forced(Tiled, GroupedTiled):
        layer(E4M3, "vector", k=8192, input_dtype=BF16)(ones(32, 8192))
        layer(I8, "vector", n=4096, input_dtype=F16)(ones(2048, 256, dtype=F16))
        layer(I8, "vector", n=4096, activation="gelu")(ones(2048, 256), residual=ones(2048, 4096))
        layer(E4M3, "vector", activation="swiglu")(ones(64, 256))
        grouped(16, BF16)
        grouped(2048, E4M3, ones(2048, 2, dtype=F32))


def microscaled_weights():
    """Both kernels with each format, and with both widths of a step."""

    def layer(name, x_dtype, n=256):
        w = Operand.drawn(np.random.default_rng(0), (n, 256), name)
        options = {"weight_scale": w.scale(np.asarray), "weight_mode": w.mode}
        return ltbind.Linear(w.values, **options, input_dtype=x_dtype)

    for route, rows in ((FewRows, 4), (Tiled, 64)):
        with choose.forced(route):
            layer("nvfp4", BF16)(ones(rows, 256))
            layer("mxfp8", F16)(ones(rows, 256, dtype=F16))
    with choose.forced(Tiled):
        layer("mxfp4", BF16, n=4096)(ones(2048, 256))


def epilogues():
    x, weight = ones(256, 32, dtype=F16), ones(256, 32, dtype=F16)
    ltbind.Linear(weight, ones(256, dtype=F16), activation="gelu_erf")(x)
    ltbind.Linear(weight.astype(F64), activation="swiglu")(ones(8, 32, dtype=F64))


def training():
    a, wide = ones(32, 32, dtype=F16), ones(32, 32, dtype=F64)
    ltbind.matmul(a, a, activation="dgelu", aux=a, bias_grad=ones(32, dtype=F16))
    ltbind.matmul(wide[:, :30], wide[:30, :30], activation="relu", aux=ones(32, 16, dtype="u1"))


def groups():
    offsets = np.int32([3, 8])
    ltbind.grouped_matmul(ones(8, 32, dtype=F16), ones(2, 16, 32, dtype=F16).mT, offsets)
    scales = ltbind.ScaleSet(b=ones(dtype=F32))
    with choose.forced(GroupedFewRows):
        ltbind.grouped_matmul(
            ones(8, 32, dtype=F16), ones(2, 16, 32, dtype=E4M3).mT, offsets, scales=scales
        )


def mixtures():
    def mix(dtype, index_dtype, width):
        tokens = ones(3, width, dtype=dtype), ones(3, 2, dtype=index_dtype), ones(3, 2, dtype=dtype)
        ltbind.mixture(*tokens, ones(2, 32, width, dtype=dtype), ones(2, width, 16, dtype=dtype))

    mix(BF16, "i8", width=32)
    mix(F32, "i4", width=3)


def scale_tiles():
    """Only Blackwell's route launches it, but its tests run on any GPU."""
    tiling().call([ones(1, 4, 4, dtype="u1")])


def pruning():
    with suppress(ltbind.UnsupportedError):  # cuSPARSELt needs compute capability 8.0
        ltbind.sparse.prune(ones(32, 32, dtype=F16))


CALLS = (
    convolutions,
    embeddings,
    quantisers,
    microscaled_quantisers,
    layers,
    tiles,
    microscaled_weights,
    epilogues,
    training,
    groups,
    mixtures,
    scale_tiles,
    pruning,
)


@cache
def variants(capability):
    """By the kernel's name, those that the calls launch on such a GPU."""
    found, load = defaultdict(list), kernels.load

    def noted(gpu, variant):
        if variant not in found[variant.name]:
            found[variant.name].append(variant)
        return load(gpu, variant)

    with patch.object(kernels, "load", noted):
        with posing(capability):
            for call in CALLS:
                call()
        with posing(capability, cublaslt=(12, 6, 4)):  # which has no pointer-array batches
            groups()
    return dict(found)
