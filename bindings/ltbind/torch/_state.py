"""What makes a module with 8-bit weights behave as modules do: moving, pickling and loading."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ltbind.torch import _saving_guard
from ltbind.torch._formats import FORMATS, Format


class Converted(nn.Module):  # type: ignore[misc]
    """Each parameter in `_narrow` has 8 bits, and a float32 buffer `<name>_scale` beside it."""

    format: str
    compute_dtype: torch.dtype
    _narrow: tuple[str, ...] = ()
    _turned: bool = False  # its floating-point weights are [in, out]
    _origin: type[nn.Module]
    _needed_gradients: bool = False

    def _adopt(self, form: Format, names: tuple[str, ...]) -> None:
        """Quantise these parameters. If that fails, nothing has changed."""
        _saving_guard.install(_has_8_bits)
        quantized = {name: self._quantized(form, getattr(self, name)) for name in names}
        self.format, self._narrow = form.name, names
        for name, (values, scale) in quantized.items():
            self._needed_gradients = getattr(self, name).requires_grad
            setattr(self, name, nn.Parameter(values, requires_grad=False))
            self.register_buffer(f"{name}_scale", scale)

    def _quantized(self, form: Format, weight: Tensor) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):  # or no gradient could ever pass this layer
            return form.quantized(weight.mT if self._turned else weight)

    def _restore(self) -> None:
        for name in self._narrow:
            values, scale = getattr(self, name), getattr(self, f"{name}_scale")
            weight = FORMATS[self.format].dequantized(values, scale, self.compute_dtype)
            weight = weight.mT.contiguous() if self._turned else weight
            setattr(self, name, nn.Parameter(weight, self._needed_gradients))
            delattr(self, f"{name}_scale")
        self._buffers.pop("input_scale", None)
        origin = self._origin
        for name in vars(self).keys() & {*Converted.__annotations__, "trains"}:
            delattr(self, name)
        self.__class__ = origin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        exact = {id(x) for x in (*map(self._parameters.get, self._narrow), *self._buffers.values())}

        def sparing(x: Tensor) -> Tensor:
            if id(x) in exact and (sample := fn(x.new_empty(0))).dtype != x.dtype:
                return x.to(sample.device)
            return fn(x)

        sample = fn(next(self.parameters()).new_empty(0, dtype=self.compute_dtype))
        super()._apply(sparing, recurse)
        self.compute_dtype = sample.dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` cannot write an FP8 tensor."""
        stored = {name: getattr(self, name).detach().view(torch.uint8) for name in self._narrow}
        return {**super().__getstate__(), "_parameters": self._parameters | stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _saving_guard.install(_has_8_bits)
        for name in self._narrow:
            values = self._parameters[name].view(FORMATS[self.format].dtype)
            self._parameters[name] = nn.Parameter(values, requires_grad=False)

    def _check_state(self, state: dict[str, Any], prefix: str) -> None:
        form = FORMATS[self.format]
        for name, own in self.named_parameters(recurse=False):
            weight, scale = state.get(prefix + name), state.get(f"{prefix}{name}_scale")
            if not isinstance(weight, Tensor) or (weight.itemsize > 1 and scale is None):
                continue
            has = f"a scale of shape {tuple(scale.shape)}" if scale is not None else "no scale"
            fits = scale is not None and scale.shape == form.scale_shape(own.shape)
            if not (name in self._narrow and weight.dtype == form.dtype and fits):
                raise ValueError(
                    f"{prefix}{name} is {weight.dtype} with {has}, which is not the state of a "
                    f"layer in format {form.name!r}{' with train=True' * (not self._narrow)}. "
                    "Convert the model as the saved one was converted."
                )
        if f"{prefix}input_scale" in state and not (form.input_mode and self._narrow):
            raise ValueError(
                f"{prefix}input_scale is calibrated, but this {form.name!r} layer has no use for "
                "it. Convert the model as the saved one was converted."
            )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """`state` is torch's own shallow copy."""
        self._check_state(state, prefix)
        for name in self._narrow:
            weight, own = state.get(key := prefix + name), getattr(self, name)
            if isinstance(weight, Tensor) and weight.itemsize > 1 and weight.ndim == own.ndim:
                state[key], state[f"{key}_scale"] = self._quantized(FORMATS[self.format], weight)
        for name, own in self._buffers.items():
            if isinstance(scale := state.get(prefix + name), Tensor):
                state[prefix + name] = scale.float()
                if own is None:
                    self._buffers[name] = next(self.parameters()).new_ones(1, dtype=torch.float32)
        super()._load_from_state_dict(state, prefix, *others)


def _has_8_bits(model: nn.Module) -> bool:
    return any(isinstance(module, Converted) and module._narrow for module in model.modules())


def check_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook of the whole model, since each layer's own check comes after others were loaded."""
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Converted):
            module._check_state(state, f"{prefix}{name}." if name else prefix)
