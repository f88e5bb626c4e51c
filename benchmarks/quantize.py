"""GPU time of `quantize` from bfloat16, beside a plain cast to e4m3, which finds no scale."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import ltbind
from benchmarks import timing
from benchmarks.products import COPIES
from benchmarks.results import Comparison, Timing
from scripts.tensors import BF16, E4M3, draw

SHAPES = ((4096, 4096), (8192, 14336))

_PEER = "x.to(float8)"
_FP8_ROUNDING = 0.04  # three bits of mantissa give 0.027
_FP4_ROUNDING = 0.14  # MXFP4 gives 0.12
_MICRO_MODES = ("1x32", "1x16")


class _Case(NamedTuple):
    mode: str
    axis: int = -1
    must: float | None = None
    aim: float | None = None
    dtype: str = "e4m3"

    def run(self, x: Any) -> tuple[Any, Any]:
        return ltbind.quantize(x, self.dtype, mode=self.mode, axis=self.axis)


_CASES = {
    "vector": _Case("vector", must=1.1, aim=1.35),
    "1x128": _Case("1x128", must=1.1, aim=1.35),
    "128x128": _Case("128x128"),
    "tensor": _Case("tensor", must=0.65),
    "vector with `axis=0`": _Case("vector", axis=0, must=0.55),
    "MXFP8": _Case("1x32", must=1.1, aim=1.35),
    "MXFP4": _Case("1x32", must=1.1, aim=1.35, dtype="e2m1"),
    "NVFP4": _Case("1x16", must=0.65, dtype="e2m1"),
    "MXFP8 with `axis=0`": _Case("1x32", axis=0, must=0.55),
}

COMPARISONS = tuple(
    Comparison(
        f"GPU time, `quantize`, {name}",
        "quantize",
        name,
        _PEER,
        must=case.must,
        aim=case.aim,
        headline=True,
    )
    for name, case in _CASES.items()
)


def measure(budget_s: float) -> Iterator[Timing]:
    peer = {_PEER: lambda x: x.to(E4M3)}
    for shape in SHAPES:
        inputs = [draw(BF16, *shape) for _ in range(COPIES)]
        for name, case in _CASES.items():
            rounding = _FP4_ROUNDING if case.dtype == "e2m1" else _FP8_ROUNDING
            timing.check({name: partial(_restored, case)}, inputs[0], inputs[0], rounding)
        ours = {name: case.run for name, case in _CASES.items()}
        yield Timing("quantize", shape, timing.gpu_times({**ours, **peer}, inputs))


def _restored(case: _Case, x: Any) -> Any:
    """`x` after quantising, as values times scales."""
    values, scale = case.run(x)
    if case.mode in _MICRO_MODES and case.axis == 0:
        return ltbind.dequantize(values.T, scale.T, mode=case.mode).T
    if case.mode in _MICRO_MODES:
        return ltbind.dequantize(values, scale, mode=case.mode)
    if scale.ndim < 2:
        scale = scale.reshape(-1).unsqueeze(case.axis)
    down, across = scale.shape
    tiles = values.float().reshape(down, len(x) // down, across, -1)
    return (tiles * scale[:, None, :, None]).reshape(x.shape)
