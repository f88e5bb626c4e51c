"""`Linear`: an `nn.Linear` with a weight in 8 or 4 bits."""

from typing import Any

from torch import Tensor, nn

from ltbind.torch import _formats
from ltbind.torch.layers import frozen, training
from ltbind.torch.layers.converted import Converted


class ConvertedLinear(Converted):
    """What `Linear` and a converted `Conv1D` share."""

    trains: bool

    def _become(
        self, origin: type[nn.Module], layer_format: _formats.LayerFormat, *, train: bool
    ) -> None:
        self._origin, self.format, self.trains = origin, layer_format.name, train
        self._is_transposed = origin is not nn.Linear
        self.out_features, self.in_features = self._shards("weight").shape
        self.compute_dtype = self.weight.dtype
        self.register_buffer("input_scale", None)

    def _weight_names(self) -> tuple[str, ...]:
        return () if self.trains else ("weight",)

    def forward(self, input: Tensor) -> Tensor:
        dtype = frozen.result_dtype(input)
        if self.trains:
            weight = self.weight.T if self._is_transposed else self.weight
            return training.linear(input, weight, self.bias, self.format, dtype)
        values, scale, global_scale = self._stored("weight")
        try:
            bias = self._parameters["bias"]  # an attribute would take 0.7 us
        except KeyError:  # in a replica of DataParallel
            bias = self.bias
        input_scale = self._buffers["input_scale"]
        return frozen.linear(
            input, values, bias, scale, input_scale, self.format, dtype, global_scale
        )

    def extra_repr(self) -> str:
        text = f"{nn.Linear.extra_repr(self)}, format={self.format!r}"
        return f"{text}, train=True" if self.trains else text


class Linear(ConvertedLinear, nn.Linear):  # type: ignore[misc]
    """An `nn.Linear` in one of `convert`'s formats.

    It stores `weight_values` (bytes: `[out, in]`, or `[out, in / 2]` in 4 bits), `weight_scale`,
    for NVFP4 `weight_global_scale`, `bias`, and `input_scale` if one was calibrated. Each call
    reads them afresh. `weight` is a read-only view that gives dequantised values. `compute_dtype`
    is the floating-point type that the layer stands in for, and follows `.to(dtype)`. Gradients
    reach the input and the bias.

    With `train=True`, `weight` stays a floating-point parameter, and the three products of a step
    run in FP8.
    """

    __module__ = "ltbind.torch"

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
        layer_format = _formats.parse(format, train=train)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._become(nn.Linear, layer_format, train=train)
        self._shards("weight").check("the weight", layer_format)
        self._quantize()

    def reset_parameters(self) -> None:
        if not self._quantized:
            nn.Linear.reset_parameters(self)
            return
        fresh = nn.Linear(
            self.in_features,
            self.out_features,
            bias=self.bias is not None,
            device=self.weight.device,
            dtype=self.compute_dtype,
        )
        self.load_state_dict(fresh.state_dict(), strict=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._is_transposed:  # ltbind 0.1 made a `Conv1D` a `Linear`
            from ltbind.torch.layers.conv1d import Conv1D

            self.__class__ = Conv1D
