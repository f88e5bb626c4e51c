"""`Linear`: an `nn.Linear` that multiplies in 8 bits."""

from typing import Any

from torch import Tensor, nn

from ltbind.torch import _formats, _frozen, _training
from ltbind.torch._state import Converted


class Linear(Converted, nn.Linear):  # type: ignore[misc]
    """An `nn.Linear` in one of `convert`'s formats.

    Its state is `weight` (8 bits, `[out, in]`), `weight_scale`, `bias`, and `input_scale` if one
    was calibrated. Each call reads them afresh. `compute_dtype` is the floating-point type that
    the layer stands in for, and follows `.to(dtype)`. Gradients reach the input and the bias.

    With `train=True`, `weight` stays a floating-point parameter, and the three products of a step
    run in FP8.
    """

    trains: bool

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        format: str = "fp8",
        train: bool = False,
    ) -> None:
        form = _formats.parse(format, train)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._become(nn.Linear, form, train)

    def _become(self, origin: type[nn.Module], form: _formats.Format, train: bool) -> None:
        self._origin, self._turned = origin, origin is not nn.Linear
        self.out_features, self.in_features = (self.weight.T if self._turned else self.weight).shape
        self.compute_dtype, self.trains = self.weight.dtype, train
        self._adopt(form, () if train else ("weight",))
        self.register_buffer("input_scale", None)

    def reset_parameters(self) -> None:
        if not self._narrow:
            nn.Linear.reset_parameters(self)
            return
        sizes = self.in_features, self.out_features, self.bias is not None
        fresh = Linear(*sizes, self.weight.device, self.compute_dtype, format=self.format)
        self.load_state_dict(fresh.state_dict(), strict=False)

    def forward(self, input: Tensor) -> Tensor:
        dtype = _frozen.result_dtype(input)
        if self.trains:
            weight = self.weight.T if self._turned else self.weight
            return _training.linear(input, weight, self.bias, self.format, dtype)
        parameters, buffers = self._parameters, self._buffers  # attributes take 0.7 us each
        try:
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:  # in a replica of DataParallel, for one
            weight, bias = self.weight, self.bias
        scales = buffers["weight_scale"], buffers["input_scale"]
        return _frozen.linear(input, weight, bias, *scales, self.format, dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format!r}" + ", train=True" * self.trains
