"""What makes a module with quantised weights behave as modules do: reading, moving and pickling."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ltbind.torch._formats import FORMATS, LayerFormat, Quantized, input_scale_name
from ltbind.torch.layers import states
from ltbind.torch.layers.shards import Shards, is_sharded, local
from ltbind.torch.layers.weight import Absent, Parts, ReadOnly, Weight, refuse_write

# For each name that a weight can have. Joining them at each call would take 0.1 us.
_STORED_NAMES = {
    name: tuple(f"{name}_{field}" for field in Quantized._fields)
    for name in ("weight", "gate_up_proj", "up_proj", "down_proj")
}


def refuse_adapter(name: str) -> NoReturn:
    raise TypeError(
        f"{name} has an adapter on experts or another parameter, and a quantised weight is none. "
        "Skip its module in convert or QuantizationConfig, as skip='*.experts' does."
    )


class Converted(nn.Module):  # type: ignore[misc]
    """Each of its `_quantized` weights is a parameter `<name>_values` and a buffer `<name>_scale`.

    NVFP4 adds the buffer `<name>_global_scale`. These are plain tensors, so offloading, FSDP and
    compilers see nothing special. Under the weight's own name is a read-only view.
    """

    format: str
    compute_dtype: torch.dtype
    _quantized: tuple[str, ...] = ()
    _is_transposed: bool = False  # its floating-point weights are [in, out]
    _origin: type[nn.Module]
    _needed_gradients: bool = False

    # transformers' tensor parallelism then calls `forward` with each rank's part of the values.
    _hf_quantized_needs_local_tp = True

    def _become(self, origin: type[nn.Module], layer_format: LayerFormat, *, train: bool) -> None:
        """Called once the module has this class. Its weights are still floating-point."""
        raise NotImplementedError

    def _weight_names(self) -> tuple[str, ...]:
        """Those that are quantised once the conversion is complete."""
        raise NotImplementedError

    def _shards(self, name: str) -> Shards:
        """How the ranks hold this weight, or will, as `[..., out, in]`."""
        if name in self._quantized:
            of_values = Shards.of(self._parameters[f"{name}_values"])
            return of_values._replace(shape=FORMATS[self.format].weight_shape(of_values.shape))
        shards = Shards.of(self._parameters[name])
        return shards.transposed() if self._is_transposed else shards

    def _floating_shards(self, name: str) -> Shards:
        """As `_shards`, in the layout of the floating-point weight."""
        shards = self._shards(name)
        return shards.transposed() if self._is_transposed else shards

    def _is_tensor_parallel(self, name: str) -> bool:
        """Only that shards a scale. FSDP shards the values alone."""
        return is_sharded(self._buffers[f"{name}_scale"])

    def _rounded(self, shards: Shards, own: Tensor) -> Quantized:
        """The values and scales for this rank's part of a floating-point weight."""
        layer_format = FORMATS[self.format]
        with torch.inference_mode(False), torch.no_grad():  # or no gradient could pass this layer
            weight = own.mT if self._is_transposed else own
            quantized = shards.quantized(layer_format, weight)
            return quantized._replace(values=quantized.values.view(layer_format.storage))

    def _quantize(self) -> None:
        """Replace the floating-point weights. If that fails, nothing has changed."""
        rounded = {
            name: self._rounded(self._shards(name), local(self._parameters[name].detach()))
            for name in self._weight_names()
        }
        for name, quantized in rounded.items():
            self._store(name, quantized)

    def _store(self, name: str, own: Quantized) -> None:
        """Replace a floating-point weight with this rank's values and scales."""
        shards, layer_format = self._shards(name), FORMATS[self.format]
        with torch.inference_mode(False):
            joined = {
                f"{name}_{field}": shards.of_field(layer_format, field).joined(tensor)
                for field, tensor in own.present().items()
            }
            values = nn.Parameter(joined.pop(f"{name}_values"), requires_grad=False)
        self._needed_gradients = self._parameters.pop(name).requires_grad
        self._parameters[f"{name}_values"] = values
        self._buffers.update(joined)
        self._quantized = (*self._quantized, name)

    def _restore(self) -> None:
        """Become the former module again. If that fails, nothing has changed."""
        dense = {name: self._dequantized(name) for name in self._quantized}
        for name in dense:
            del self._parameters[f"{name}_values"], self._buffers[f"{name}_scale"]
            self._buffers.pop(f"{name}_global_scale", None)
            self._buffers.pop(input_scale_name(name), None)
        others = [*self._parameters]
        for name, weight in dense.items():
            self._parameters[name] = nn.Parameter(weight, requires_grad=self._needed_gradients)
        for name in others:  # an optimiser's state goes by the order of the parameters
            self._parameters[name] = self._parameters.pop(name)
        self._buffers.pop("input_scale", None)
        self.__class__ = self._origin
        for name in (*Converted.__annotations__, "trains"):
            self.__dict__.pop(name, None)

    def _dequantized(self, name: str) -> Tensor:
        return self._for_all_ranks(name, self._parts(name).dequantized())

    def _for_all_ranks(self, name: str, own: Tensor) -> Tensor:
        """The floating-point weight of which this rank holds `own`."""
        if not self._is_tensor_parallel(name):
            return own
        return self._floating_shards(name).joined(own)

    def _stored(self, name: str) -> tuple[Tensor, Tensor, Tensor | None]:
        """What a call multiplies with. As a `Quantized`, it would take 0.3 us more."""
        values_name, scale_name, global_scale_name = _STORED_NAMES[name]
        try:
            values = self._parameters[values_name]  # an attribute would take 0.7 us
        except KeyError:  # in a replica of DataParallel
            values = getattr(self, values_name)
        scale, global_scale = self._buffers[scale_name], self._buffers.get(global_scale_name)
        if type(scale) is not Tensor:
            scale, global_scale = local(scale), local(global_scale)
        return values, scale, global_scale

    def _parts(self, name: str) -> Parts:
        values, scale, global_scale = self._stored(name)
        if self._is_tensor_parallel(name):
            values = local(values)
        return Parts(
            values, scale, self.format, self.compute_dtype, self._is_transposed, global_scale
        )

    def __getattr__(self, name: str) -> Any:
        if name not in self._quantized:
            return super().__getattr__(name)
        if torch.compiler.is_compiling():
            return ReadOnly(self._parts(name).dequantized())
        view = self._for_all_ranks(name, Weight.of(self._parts(name)))
        values, *_ = self._stored(name)
        # After loading, transformers initialises each weight that lacks this mark.
        if getattr(values, "_is_hf_initialized", False):
            view._is_hf_initialized = True
        return view

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._quantized:
            super().__setattr__(name, value)
        elif not self._is_own_view(name, value):  # PEFT's `unload` assigns a layer its own weight
            refuse_write()

    def __delattr__(self, name: str) -> None:
        if name in self._quantized:
            refuse_write()
        super().__delattr__(name)

    def _is_own_view(self, name: str, value: Any) -> bool:
        view = local(value) if isinstance(value, Tensor) else None
        if not isinstance(view, Weight):
            return False
        return bool(torch._C._is_alias_of(view.parts.values, self._parts(name).values))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and self._quantized:
            raise RuntimeError(
                "a quantised weight requires a gradient, but it cannot be trained. Use "
                "convert(model, train=True), skip this layer, or train adapters around it."
            )
        super().requires_grad_(requires_grad)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast changes the bias and `compute_dtype`, and spares the values and the scales."""
        spared = {id(buffer) for buffer in self._buffers.values()}
        for name in self._quantized:
            values, *_ = self._stored(name)
            spared.add(id(values))

        def sparing(x: Tensor) -> Tensor:
            if id(x) in spared:
                sample = fn(torch.empty(0, dtype=x.dtype, device=x.device))
                if sample.dtype != x.dtype:
                    return x.to(sample.device)
            return fn(x)

        device = next(self.parameters()).device
        dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=device)).dtype
        super()._apply(sparing, recurse)
        self.compute_dtype = dtype
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_narrow" in state:  # a pickle of ltbind 0.1, whose values had the weight's name
            state["_quantized"] = state.pop("_narrow")
            state["_is_transposed"] = state.pop("_turned")
            for name in state["_quantized"]:
                values = state["_parameters"].pop(name).view(FORMATS[state["format"]].storage)
                state["_parameters"][f"{name}_values"] = nn.Parameter(values, requires_grad=False)
        super().__setstate__(state)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Without an entry under the weight's name, a plain model would keep random weights."""
        for name in self._quantized:
            parts = self._parts(name)
            if self._is_tensor_parallel(name):
                state[prefix + name] = Absent(torch.empty(0, dtype=parts.dtype, device="cpu"))
            elif is_sharded(parts.values):  # by FSDP, whose savers take no view
                state[prefix + name] = states.empty_entry(Weight.of(parts))
            else:
                parts = parts._replace(values=parts.values.detach())
                state[prefix + name] = Weight.of(parts, is_in_state=True)
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """`state` is torch's own shallow copy."""
        for key in state:  # PEFT loads without `strict`, and would go on without this part
            if self._quantized and key.startswith(prefix) and "lora_" in key.removeprefix(prefix):
                refuse_adapter(key)
        states.adapt(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *others)
