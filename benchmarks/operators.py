"""GPU time of embedding and convolution, on the cases of `benchmarks.ops`."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import ops, timing
from benchmarks.products import COPIES, TOLERANCE
from benchmarks.results import Comparison, Timing

LOOKUPS = 16384

_EMBEDDING, _CONV = "GPU time, `embedding`", "GPU time, 3x3 `conv2d` with bias and ReLU"
_CUDNN = ("cuDNN fused", "PyTorch")  # the fused operator is far the slower on depthwise filters

COMPARISONS = (
    Comparison(_EMBEDDING, "embedding", "ltbind", "PyTorch", must=1.0, headline=True),
    Comparison(_EMBEDDING, "embedding", "ltbind", "copy"),
    Comparison(_CONV, "conv2d", "ltbind", "cuDNN fused", headline=True),
    Comparison(f"{_CONV}, which the peer does not fuse", "conv2d", "ltbind", "PyTorch", 1.0, 1.5),
    *(Comparison(f"GPU time, `conv2d` {case}", str(case), "ltbind", _CUDNN) for case in ops.OTHERS),
)


def measure(budget_s: float) -> Iterator[Timing]:
    (calls,) = ops.embedding(_untimed, LOOKUPS).values()
    yield Timing("embedding", (LOOKUPS,), timing.gpu_times(_contenders(calls), range(COPIES)))
    for case in (*ops.RESNET, *ops.OTHERS):
        (calls,) = ops.conv2d(_untimed, [case]).values()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            contenders = _contenders(calls)
            timing.check(contenders, None, contenders["PyTorch"](None), TOLERANCE)
            times = timing.gpu_times(contenders, range(COPIES))
        yield Timing(
            "conv2d" if case in ops.RESNET else str(case), (case.channels, case.side), times
        )


def _untimed(call: Any) -> Any:
    """Keeps the call in place of its time, so that the contenders can take turns."""
    return call


def _contenders(calls: dict[str, Any]) -> timing.Contenders:
    return {name: lambda _, call=call: call() for name, call in calls.items()}
