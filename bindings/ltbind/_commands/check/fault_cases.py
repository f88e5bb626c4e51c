"""A case for each known fault, which is wrong or fails if the fault is not avoided."""

import numpy as np

from ltbind import sparse
from ltbind._api.matmul import matmul
from ltbind._api.transform import transform
from ltbind._commands.check.microscaled_cases import MICROSCALED_FAULTS
from ltbind._commands.check.product_case import ProductCase
from ltbind._commands.check.trial import Array, Case, Trial, Wrong, cast, wide
from ltbind._formats.activations import GELU
from ltbind._product.search.reference import GELU_ERROR, activate

_UNTUNED = {"tune": False}


def _tf32_override(trial: Trial) -> None:
    x = cast(np.full((256, 256), 1024.5), "float32")  # TF32 has no such number
    trial.compare(trial.call(matmul, x, cast(np.eye(256), "float32")), wide(x))


def _early_rounding(trial: Trial) -> None:
    """The sums are 257, which bfloat16 lacks, until the bias takes 256 away."""
    x, w = cast(np.ones((35, 257)), "bfloat16"), cast(np.ones((257, 35)), "bfloat16")
    c, bias = cast(np.full((35, 35), 2), "bfloat16"), cast(np.full(35, -256), "bfloat16")
    trial.compare(trial.call(matmul, x, w, c=c, bias=bias), np.full((35, 35), 3.0))


def _summing_to_257(m: int, n: int, k: int) -> tuple[Array, Array]:
    """`x[m, k]` and `w[n, k]` in bfloat16, which lacks that number."""
    x, w = (cast(np.zeros((rows, k)), "bfloat16") for rows in (m, n))
    x[:, 0] = w[:, 0] = 16
    x[:, -1] = w[:, -1] = 1
    return x, w


def _in_place_rounding(trial: Trial) -> None:
    x, w = _summing_to_257(128, 256, 512)
    for alpha in (1, 2):
        c = cast(np.full((128, 256), -256 * alpha), "bfloat16")
        trial.compare(trial.call(matmul, x, w.T, c=c, out=c, alpha=alpha), np.full(c.shape, alpha))


def _unfused_epilogue(trial: Trial) -> None:
    """Few rows and a long k, for which the older algorithms come first."""
    for m, n, k in ((1, 128, 64), (1, 256, 8192), (2, 128, 64), (16, 256, 8192), (16, 1024, 1024)):
        x, w = _summing_to_257(m, n, k)
        bias = cast(np.full(n, -256), "bfloat16")
        ones = np.ones((m, n))
        trial.compare(trial.call(matmul, x, w.T, bias=bias), ones)
        trial.compare(trial.call(matmul, x, w.T, bias=bias, c=cast(2 * ones, "bfloat16")), 3 * ones)
        result = trial.call(matmul, x, w.T, bias=bias, activation="gelu")
        trial.compare(result, activate(ones, GELU), GELU_ERROR)


def _relu_nan(trial: Trial) -> None:
    """A NaN in x must stay one through ReLU."""
    for dtype, m, n, k in (
        ("bfloat16", 2, 128, 64),
        ("bfloat16", 35, 129, 67),
        ("bfloat16", 256, 512, 512),
        ("float32", 256, 512, 512),
        ("float64", 256, 512, 512),
        ("e4m3", 256, 512, 512),
    ):
        x, w = trial.whole(dtype, m, k), trial.whole(dtype, n, k)
        x[0, 1] = np.nan
        precision = "tf32" if dtype == "float32" else "highest"
        result = trial.call(matmul, x, w.T, activation="relu", precision=precision)
        trial.compare(result, np.maximum(wide(x) @ wide(w).T, 0))


def _far_rows(trial: Trial) -> None:
    x, w = trial.whole("float32", 2, 1 << 22)[:, :64], trial.whole("float32", 64, 64)
    trial.compare(trial.call(matmul, x, w), wide(x) @ wide(w))


def _plain_transform(trial: Trial) -> None:
    a = trial.whole("float32", 3, 8, 8)
    trial.compare(trial.call(transform, a), wide(a))


def _sparse_int32(trial: Trial) -> None:
    x, w = np.full((16, 4096), 127, np.int8), cast(np.tile([127, 0], (32, 2048)), "int8")
    x[:, 0] = 2  # the sums are odd, and above 2^24
    weight = trial.call(sparse.compress, w)
    trial.compare(trial.call(matmul, x, weight.T, tune=False), wide(x) @ wide(w).T)


def _prune_int8(trial: Trial) -> None:
    w = cast(np.tile([-128, 1, 2, 3], (32, 8)), "int8")
    trial.compare(trial.call(sparse.prune, w), np.tile([-128.0, 0, 0, 3], (32, 8)))


def _prune_nan(trial: Trial) -> None:
    w = cast(np.tile([1, 2, 3, np.nan], (32, 8)), "float16")
    trial.compare(trial.call(sparse.prune, w), np.tile([0, 0, 3, np.nan], (32, 8)))


def _verdict(trial: Trial) -> None:
    ones = np.ones((32, 32), np.float16)
    verdicts = [trial.call(sparse.check, w) for w in (ones, 0 * ones)]
    if verdicts != [False, True]:
        raise Wrong(f"the verdicts on ones and on zeros are {verdicts}")


# By the name of the row. A call on NumPy arrays cannot meet the rows that have none.
FAULTS: dict[str, Case] = {
    # 240 stages and one term: most split counts divide that.
    "split-k-tail": ProductCase(
        "bfloat16",
        m=64,
        n=64,
        k=240 * 64 + 1,
        x_is_k_major=False,
        w_is_k_major=False,
        out_dtype="float32",
    ),
    "zero-alpha": ProductCase(
        "float32", m=1024, n=1, k=3, x_is_k_major=False, c=True, options={"alpha": 0}
    ),
    "vector-bias": ProductCase(
        "float32",
        m=100,
        n=1,
        k=3,
        x_is_k_major=False,
        w_is_k_major=False,
        c=True,
        bias=True,
        c_gap=1,
        options={"workspace_limit": 0},
    ),
    "mps-clusters": ProductCase("float16", m=16, n=2048, k=1000),
    "large-clusters": ProductCase("bfloat16", m=64, n=128, k=4096, c=True),
    "tensor-memory": ProductCase("bfloat16", m=512, n=512, k=512),
    "fp8-adds-c": ProductCase("e4m3", m=766, n=968, k=1072, c=True),
    "zero-c-scale": ProductCase("e4m3", c=True, scales={"c": 0}),
    "wrong-amax": ProductCase(
        "e4m3", m=256, n=256, k=256, out_dtype="e4m3", scales={"amax": 0, "d": 2}
    ),
    "in-place-rounding": _in_place_rounding,
    "unfused-epilogue": _unfused_epilogue,
    "relu-nan": _relu_nan,
    "int8-c-pitch": ProductCase("int8", m=64, n=128, k=100, c=True, c_gap=128),
    "split-k-amax": ProductCase(
        "e4m3", m=16, n=16, k=16384, out_dtype="e4m3", scales={"amax": 0, "d": 0.5}
    ),
    "tf32-override": _tf32_override,
    "early-rounding": _early_rounding,
    "ignored-d-scale": ProductCase("e4m3", scales={"d": 0.5}),
    "gelu-in-place": ProductCase("e4m3", c=True, options={"activation": "gelu"}),
    "first-bias": ProductCase(
        "float16", m=512, n=512, x_batch=(3,), batch_bias=True, options={"activation": "relu"}
    ),
    "long-vector": ProductCase("float32", m=3_200_000, n=1, k=2, c=True),
    "batched-c": ProductCase("float32", x_batch=(2,), w_batch=(2,), c=True),
    "batched-tf32": ProductCase(
        "float32", x_batch=(2,), w_batch=(2,), c=True, out_gap=1, options={"precision": "tf32"}
    ),
    "shared-batch": ProductCase("float16", w_batch=(5,)),
    "huge-spans": _far_rows,
    "int8-layouts": ProductCase("int8", x_is_k_major=False, w_is_k_major=False),
    "ada-fp8": ProductCase("e4m3"),
    "null-transform-b": _plain_transform,
    **MICROSCALED_FAULTS,
    "int8-sums": ProductCase("int8", m=17, n=16, k=16, c=True, options={"alpha": -3}),
    "geforce-access": ProductCase("e4m3", m=1024, n=1024, k=256),
    "cluster-launch": ProductCase("float16", m=1024, n=1024, k=256),
    "hopper-sigfpe": ProductCase("float16", m=1024, n=128, k=1024),
    "sparse-float32-hang": ProductCase("float32", is_sparse=True, options={"precision": "tf32"}),
    "sparse-float16-trap": ProductCase("float16", m=64, n=256, k=512, is_sparse=True),
    "sparse-float16-plans": ProductCase("float16", is_sparse=True, options=_UNTUNED),
    "sparse-overread": ProductCase("int8", m=16, n=32, k=32, is_sparse=True),
    "sparse-int32": _sparse_int32,
    "sparse-fp8-scales": ProductCase(
        "e4m3", is_sparse=True, a_mode="vector", b_mode="vector", options=_UNTUNED
    ),
    "sparse-prune-int8": _prune_int8,
    "sparse-prune-nan": _prune_nan,
    "sparse-verdict": _verdict,
    "sparse-batch": ProductCase("bfloat16", w_batch=(3,), is_sparse=True, options=_UNTUNED),
    "sparse-late-bias": ProductCase("bfloat16", is_sparse=True, bias=True, options=_UNTUNED),
    "sparse-scalar-beta": ProductCase(
        "int8",
        is_sparse=True,
        a_mode="tensor",
        b_mode="vector",
        out_dtype="float16",
        c=True,
        options=_UNTUNED,
    ),
}
