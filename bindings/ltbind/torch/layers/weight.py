"""What goes by a weight's name is the weight, or an error: never its stored bits."""

import copy
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from ltbind.torch._formats import FORMATS, Quantized
from ltbind.torch.layers.shards import is_sharded

aten = torch.ops.aten

_META = torch.device("meta")

# accelerate writes each entry of a state to disk, though it reads back only parameters and buffers,
# and it has no way to leave one out. The weight would triple the size of its files. So it gets this
# one byte, which it can write, and cannot read as a tensor. An empty array would need NumPy 2.2.
_NOT_OFFLOADED = np.zeros((), [("a quantised weight is offloaded as values and scales", np.uint8)])


def refuse_write(*_: Any) -> NoReturn:
    raise TypeError(
        "a quantised weight is read-only. Give it new values with load_state_dict. To train it, "
        "merge an adapter into it or start one from it, call ltbind.torch.restore(model) first, "
        "and convert afterwards."
    )


def _refuse_memory(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "a quantised weight has no floating-point memory to save or point to. Use "
        "ltbind.torch.save_pretrained(model, folder), ltbind.torch.plain_state(model) or "
        "torch.save, or restore the model first. To load a file, use model.load_state_dict. "
        "weight.dequantize() gives a plain tensor."
    )


class _WithoutMemory(Tensor):  # type: ignore[misc]
    """A tensor without memory. Each operation reads `_dense()` instead, and none may write."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def _without_memory(cls, inner: Tensor, shape: tuple[int, ...], **options: Any) -> Self:
        """On the device of `inner`, which it will read."""
        self: Self = Tensor._make_wrapper_subclass(cls, shape, device=inner.device, **options)
        torch._C._set_throw_on_mutable_data_ptr(self)  # or C++ code would get a null pointer
        is_plain = type(inner) in (Tensor, nn.Parameter)  # `is_fake` takes 1.9 us
        if not is_plain and is_fake(inner):  # a compiler's
            return self
        # `parameter.data = view` would copy that pointer, and the parameter's next use would end
        # the process. torch refuses the assignment if the view has the meta device's dispatch keys.
        with torch._C._DisableTorchDispatch():
            self = Tensor._make_subclass(cls, self, device_for_backend_keys=_META)
        return self

    def _dense(self) -> Tensor:
        raise NotImplementedError

    def _alias(self) -> Tensor:
        raise NotImplementedError

    def _copy(self, **options: Any) -> Tensor:
        """`options` are those of `aten._to_copy`."""
        return aten._to_copy.default(self._dense(), **options)

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Refuse a write, keep an alias without memory, and run all else on dequantised values."""
        kwargs = kwargs or {}
        if any(isinstance(x, _WithoutMemory) for x in _written(func, args, kwargs)):
            refuse_write()
        first = args[0] if args and isinstance(args[0], _WithoutMemory) else None
        if first is not None and _is_identity(func, *args):
            with torch.inference_mode(first.is_inference()):
                return first._alias()
        if first is not None and func in (aten.clone.default, aten._to_copy.default):
            return first._copy(**kwargs)
        # In inference mode, operations such as `to` and `reshape` arrive whole.
        result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        args, kwargs = tree_map_only(_WithoutMemory, lambda x: x._dense(), (args, kwargs))
        result = func(*args, **kwargs)
        if first is None or not func.is_view:
            return result
        with torch.inference_mode(first.is_inference()):  # or `weight[0].zero_()` would be lost
            return tree_map_only(Tensor, ReadOnly, result)

    def dequantize(self) -> Tensor:
        """A plain tensor, which is the caller's own."""
        return self._dense().clone()

    def numpy(self, **options: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") == "accelerate.utils.offload":
            return _NOT_OFFLOADED
        array = self._dense().numpy(**options)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._dense().tolist()

    # These two would take the device from the dispatch keys.
    def new(self, *arguments: Any, **options: Any) -> Tensor:
        return self.new_empty(0).new(*arguments, **options)

    def new_tensor(self, *arguments: Any, **options: Any) -> Tensor:
        return self.new_empty(0).new_tensor(*arguments, **options)

    def __format__(self, specification: str) -> str:
        return format(self._dense(), specification)

    def untyped_storage(self) -> Any:
        if torch._guards.CompileContext.try_get() is None:  # the compiler only compares storages
            _refuse_memory()
        return super().untyped_storage()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            refuse_write()
        return self

    requires_grad = property(lambda self: False, requires_grad_)
    data = property(Tensor.detach, refuse_write)
    data_ptr = storage = __dlpack__ = _refuse_memory
    # torch turns a TypeError of these into NotImplemented, and Python would then compute a copy.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = refuse_write
    __ifloordiv__ = __imod__ = __ipow__ = refuse_write


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operation would write, by its schema."""
    formals = func._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    written = [
        formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write
    ]
    return [*tree_leaves([given.get(name) for name in written])]


def _is_identity(func: Any, view: Tensor, *others: Any) -> bool:
    if func is aten.view.default:
        (shape,) = others
        return tuple(shape) == tuple(view.shape)
    return func in (aten.detach.default, aten.alias.default)


class ReadOnly(_WithoutMemory):
    """Dequantised values that cannot be written: a slice of a weight, or one in compiled code."""

    dense: Tensor

    def __new__(cls, dense: Tensor) -> Any:
        kind = _Exported if _is_exporting() else cls
        self = kind._without_memory(
            dense,
            dense.shape,
            strides=dense.stride(),
            storage_offset=dense.storage_offset(),
            dtype=dense.dtype,
        )
        self.dense = dense
        return self

    def _dense(self) -> Tensor:
        return self.dense

    def _alias(self) -> Tensor:
        return ReadOnly(self.dense.detach())

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> Tensor:
        return ReadOnly(tensors["dense"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.dequantize()

    def __repr__(self) -> str:
        return f"ReadOnly({self.dense!r})"


class Absent(ReadOnly):
    """The empty entry in a tensor-parallel state. transformers would save a plain one.

    Each rank moves it to the CPU, where it is already, and makes it contiguous. So all refuse.
    """

    contiguous = _refuse_memory

    def _alias(self) -> Tensor:
        return Absent(self.dense)


def _is_exporting() -> bool:
    return bool(torch._ops._len_torch_dispatch_stack_pre_dispatch())


class _Exported(ReadOnly):
    """`torch.export` records operations before they are dispatched, so this unwraps earlier."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Run the operation on the dense values, and refuse afterwards if it wrote them."""
        read = [x.dense for x in tree_leaves((args, kwargs)) if isinstance(x, ReadOnly)]
        versions = [x._version for x in read]
        # On lists of fake tensors, an operation counts no versions.
        is_in_place = (
            func.__name__.startswith("_foreach_")
            and func.__name__.endswith("_")
            and any(isinstance(x, ReadOnly) for x in args[0])
        )
        args, kwargs = tree_map_only(ReadOnly, ReadOnly._dense, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if is_in_place or versions != [x._version for x in read]:
            refuse_write()

        def guarded(tensor: Tensor) -> Tensor:
            is_alias = any(torch._C._is_alias_of(tensor, x) for x in read)
            return ReadOnly(tensor) if is_alias else tensor

        return tree_map_only(Tensor, guarded, result)


class Parts(NamedTuple):
    """What a weight is made of."""

    values: Tensor  # the bytes of [..., out, in]
    scale: Tensor
    format: str
    dtype: torch.dtype
    is_transposed: bool  # the weight is [..., in, out]
    global_scale: Tensor | None = None

    @property
    def quantized(self) -> Quantized:
        return Quantized(self.values, self.scale, self.global_scale)

    def dequantized(self) -> Tensor:
        device = self.values.device  # an offloaded layer keeps its scales
        global_scale = None if self.global_scale is None else self.global_scale.to(device)
        quantized = Quantized(self.values, self.scale.to(device), global_scale)
        dense = FORMATS[self.format].dequantized(quantized, self.dtype)
        return dense.mT.contiguous() if self.is_transposed else dense


class Weight(_WithoutMemory):
    """A quantised weight, with the shape and dtype that it had. Readers get dequantised values.

    Copies of a layer's weight are plain tensors. Those of a state's entry stay quantised.
    """

    __module__ = "ltbind.torch"

    parts: Parts
    is_in_state: bool

    def __new__(cls, fields: dict[str, Any], is_in_state: bool = False) -> Any:
        """Pickles call this with the fields of `Parts` by name, so that formats can add some."""
        parts = Parts(**fields)
        *stack, n, k = FORMATS[parts.format].weight_shape(parts.values.shape)
        shape = (*stack, k, n) if parts.is_transposed else (*stack, n, k)
        self = cls._without_memory(parts.values, shape, dtype=parts.dtype)
        self.parts, self.is_in_state = parts, is_in_state
        return self

    @classmethod
    def of(cls, parts: Parts, *, is_in_state: bool = False) -> "Weight":
        weight: Weight = cls(parts._asdict(), is_in_state)
        return weight

    def dequantize(self) -> Tensor:
        """The weight as a plain tensor."""
        if is_sharded(self.parts.values):
            raise TypeError("this quantised weight is sharded by FSDP. Call unshard() to read it.")
        return self.parts.dequantized()

    _dense = dequantize

    def _alias(self) -> Tensor:
        return Weight.of(self.parts, is_in_state=self.is_in_state)

    def _copy(self, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        if self.is_in_state and dtype in (None, self.dtype):
            parts = tree_map_only(Tensor, lambda x: x.to(device, copy=True), self.parts)
            return Weight.of(parts, is_in_state=True)
        return super()._copy(dtype=dtype, device=device, **options)

    # torch's compiler finds the tensors in it by these.
    _values_part = property(lambda self: self.parts.values)
    _scale_part = property(lambda self: self.parts.scale)
    _global_scale_part = property(lambda self: self.parts.global_scale)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        if self.is_in_state:  # or a host's save would refuse only once it has removed old files
            _refuse_memory()
        settings = (self.parts.format, self.parts.dtype, self.parts.is_transposed)
        return [f"_{field}_part" for field in self.parts.quantized.present()], settings

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], settings: Any, *_: Any) -> Tensor:
        values, scale, global_scale = (tensors.get(f"_{x}_part") for x in Quantized._fields)
        format, dtype, is_transposed = settings
        return Weight.of(Parts(values, scale, format, dtype, is_transposed, global_scale))

    def __reduce_ex__(self, protocol: Any) -> Any:
        parts = tree_map_only(Tensor, Tensor.detach, self.parts)
        return Weight, (parts._asdict(), self.is_in_state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return Weight(copy.deepcopy(self.parts._asdict(), memo), self.is_in_state)

    def __repr__(self) -> str:
        if is_sharded(self.parts.values):
            return f"Weight(size={tuple(self.shape)}, format={self.parts.format!r})"
        return f"Weight({self.dequantize()!r}, format={self.parts.format!r})"


torch.serialization.add_safe_globals([Weight])
