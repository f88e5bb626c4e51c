"""2:4 sparse products with a bfloat16 result, beside PyTorch's and beside our dense ones."""

from collections.abc import Iterator
from typing import Any

import torch

import ltbind
from benchmarks import timing
from benchmarks.products import COPIES, NAMES, TOLERANCE, planned
from benchmarks.results import Comparison, Timing
from scripts.tensors import BF16, E4M3, draw, empty, product

ROWS = {(4096, 4096): (32, 4096), (28672, 4096): (32, 4096), (4096, 14336): (512,)}  # by (n, k)

_PEER, _DENSE = "torch._cslt_sparse_mm", "our tuned dense"
_ON_GPU = ("2:4 bf16", "2:4 FP8")
_EAGER = ("2:4 bf16, eager", "2:4 FP8, eager")

COMPARISONS = (
    Comparison("2:4, eager", _EAGER, "2:4", _PEER, 6, 7),
    Comparison("2:4, 4096 rows", _ON_GPU, "2:4", _DENSE, 1.3, 1.45, lambda s: s[0] == 4096),
    Comparison("2:4, bf16 4096³", "2:4 bf16", "2:4", _DENSE, 1.25, only=lambda s: s == (4096,) * 3),
    Comparison("2:4, eager", _EAGER, "2:4", f"{_PEER}, searched"),
    Comparison("2:4, below 4096 rows", _ON_GPU, "2:4", _DENSE, only=lambda s: s[0] < 4096),
)


def measure(budget_s: float) -> Iterator[Timing]:
    for dtype in (BF16, E4M3):
        for (n, k), rows in ROWS.items():
            # The dense product gets unpruned weights: zeros would save it power, and so time.
            weights = [_Weight(draw(dtype, n, k)) for _ in range(COPIES)]
            for m in rows:
                yield from _timings(draw(dtype, m, k), weights, budget_s)


class _Weight:
    """One weight `[k, n]` in each contender's form."""

    def __init__(self, dense: Any) -> None:
        pruned = ltbind.sparse.prune(dense)
        self.dense, self.pruned = dense.T, pruned.T
        self.ours, self.theirs = ltbind.sparse.compress(pruned).T, torch._cslt_compress(pruned)


def _timings(x: Any, weights: list[_Weight], budget_s: float) -> Iterator[Timing]:
    w = weights[0]
    (m, k), n, work = x.shape, w.dense.shape[1], f"2:4 {NAMES[x.dtype]}"
    out, expected = empty(BF16, m, n), product(x, w.pruned)
    sparse = planned(x, w.ours, out, budget_s, tune=False)
    dense = planned(x, w.dense, out, budget_s)
    ours, our_dense = {"2:4": lambda w: sparse(w.ours)}, {_DENSE: lambda w: dense(w.dense)}
    timing.check(ours, w, expected, TOLERANCE)
    timing.check(our_dense, w, product(x, w.dense), TOLERANCE)
    yield Timing(work, (m, n, k), timing.gpu_times(ours | our_dense, weights))

    # PyTorch's operator has the weight on the left, and gives the transpose.
    rest = (x.T, None, None, BF16 if x.dtype is E4M3 else None, False)
    searched = torch._C._cusparselt.mm_search(w.theirs, *rest)[:3]
    eager = {
        "2:4": lambda w: ltbind.matmul(x, w.ours),
        _PEER: lambda w: torch._cslt_sparse_mm(w.theirs, *rest).T,
        f"{_PEER}, searched": lambda w: torch._cslt_sparse_mm(w.theirs, *rest, *searched).T,
    }
    timing.check(eager, w, expected, TOLERANCE)
    yield Timing(f"{work}, eager", (m, n, k), timing.eager_times(eager, weights))
