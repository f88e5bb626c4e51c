"""Embedding and convolution beside their peers.

Each function takes `gpu_time`, which gives the microseconds of one call of a function by replaying
a CUDA graph of it, and returns {case: {contender: microseconds}}. Results are checked first.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

import ltbind

Timer = Callable[[Callable[[], Any]], float]
Table = dict[str, dict[str, float]]


class Conv(NamedTuple):
    channels: int
    side: int
    filters: int
    kernel: int = 3
    stride: int = 1
    groups: int = 1
    batch: int = 32
    dtype: torch.dtype = torch.float16

    def __str__(self) -> str:
        extras = f", stride {self.stride}" * (self.stride > 1)
        extras += f", {self.groups} groups" * (self.groups > 1)
        return (
            f"{self.kernel}x{self.kernel}, {self.channels} to {self.filters}, side {self.side}"
            f"{extras}, batch {self.batch}, {str(self.dtype).removeprefix('torch.')}"
        )


# The 3x3 layers of a ResNet's four stages.
RESNET = [Conv(c, side, c) for c, side in ((64, 56), (128, 28), (256, 14), (512, 7))]
OTHERS = [
    Conv(512, 7, 512, batch=1),
    Conv(256, 28, 256, batch=128),
    Conv(64, 56, 128, stride=2),
    Conv(32, 56, 64),
    Conv(256, 56, 64, kernel=1),
    Conv(3, 224, 64, kernel=7, stride=2),
    Conv(128, 56, 128, groups=32),
    Conv(144, 56, 144, groups=144),
    Conv(384, 14, 384, kernel=7, groups=384),
    Conv(128, 28, 128, dtype=torch.float32),
]


def embedding(gpu_time: Timer, count: int = 16384) -> Table:
    """Random rows of a float16 table of 128256 by 4096. A copy of as many bytes is the limit."""
    torch.manual_seed(0)
    table = torch.randn(128256, 4096, dtype=torch.float16, device="cuda")
    indices = torch.randint(len(table), (count,), device="cuda")
    contenders = {
        "ltbind": lambda: ltbind.embedding(indices, table, bounds="zero"),
        "PyTorch": lambda: F.embedding(indices, table),
        "copy": table[:count].clone,
    }
    assert torch.equal(contenders["ltbind"](), contenders["PyTorch"]())
    return {f"{count} rows": {name: gpu_time(call) for name, call in contenders.items()}}


def conv2d(gpu_time: Timer, cases: Sequence[Conv] = RESNET) -> Table:
    """Convolution, bias and ReLU, channels-last. cuDNN runs in benchmark mode, without TF32."""
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        return {
            str(case): {name: gpu_time(call) for name, call in _contenders(case).items()}
            for case in cases
        }


def _contenders(case: Conv) -> dict[str, Callable[[], Any]]:
    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=case.dtype, device="cuda")

    x = draw(case.batch, case.side, case.side, case.channels).permute(0, 3, 1, 2)
    weight = draw(case.filters, case.kernel, case.kernel, case.channels // case.groups)
    weight, bias = weight.permute(0, 3, 1, 2) / weight[0].numel() ** 0.5, draw(case.filters)
    stride, padding, groups = (case.stride,) * 2, (case.kernel // 2,) * 2, case.groups
    plan = ltbind.Conv2dPlan(
        x, weight, bias, stride=stride, padding=padding, groups=groups, activation="relu"
    )
    positional = (x, weight, bias, stride, padding, (1, 1), groups)
    contenders = {
        "ltbind": lambda: plan(x),
        "PyTorch": lambda: F.conv2d(*positional).relu_(),
        "cuDNN fused": lambda: torch.cudnn_convolution_relu(*positional),
    }
    torch.testing.assert_close(plan(x), contenders["PyTorch"](), atol=1e-2, rtol=1e-2)
    return contenders
