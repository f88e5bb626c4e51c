"""torch tensors. Three private functions of torch save microseconds; each has a public twin."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from threading import Thread
from typing import Any

import torch

from ltbind._errors import Error
from ltbind._runtime import context, dtypes
from ltbind._runtime.arrays.kind import Kind, Operand, Result
from ltbind._runtime.context import Device
from ltbind._runtime.views import dense_strides

_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


def _guard(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Compares type, dtype, device, lazy signs, shape and strides of all tensors in one C call."""
    guards: Any = _guards
    check: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


@cache
def _guards_work() -> bool:
    x = torch.empty((2, 2), dtype=torch.complex64, device="cpu")
    others = (x.T, x[:1], x.conj(), torch.empty_like(x, dtype=torch.int8), None)
    try:
        check = _guard([x])
        return check(x) and not any(map(check, others))
    except (AttributeError, TypeError):
        return False


def _place(device: Device) -> Any:
    return torch.device("cpu") if device.state.emulated else torch.device("cuda", device.index)


class Torch(Kind):
    title = "a torch tensor"
    address = staticmethod(torch.Tensor.data_ptr)
    written = staticmethod(torch.autograd.graph.increment_version)

    def signature(self, x: Any) -> Hashable:
        try:
            return x.shape, x.stride(), x.dtype, x.get_device(), x.is_conj(), x.is_neg()
        except RuntimeError:  # it has no strides, which `describe` will refuse
            return None

    def describe(self, name: str, x: Any) -> Operand:
        if x.layout is not torch.strided or x.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor. Pass a plain strided one.")
        if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"{name} is a {type(x).__name__}, which has no memory of its own. "
                "Under torch.compile, call ltbind from a custom op."
            )
        if context.state.emulated:
            if x.device.type != "cpu":
                raise Error(f"{name} is on {x.device}, but the emulator takes CPU tensors only")
        elif x.device.type != "cuda":
            raise ValueError(
                f"{name} is on {x.device}, and ltbind computes on GPUs only. Pass {name}.cuda()."
            )
        dtype = dtypes.parse(x.dtype, f"the dtype of {name}")
        return Operand(
            dtype, tuple(x.shape), x.stride(), x.device.index, True, x.is_conj(), x.is_neg()
        )

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        if _guards_work() and (guard := _guard(arrays))(*arrays):  # it refuses one tensor twice
            return guard
        return super().matcher(arrays)

    def maker(self, result: Result, device: Device) -> Callable[[Any], Any]:
        shape, strides = result.shape, dense_strides(result.shape, result.order)
        dtype, place = getattr(torch, result.dtype.name), _place(device)
        on_current_device = getattr(_guards, f"_empty_strided_{place.type}", None)
        if on_current_device and device.alone:
            return lambda _: on_current_device(shape, strides, dtype)
        return lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=place)

    def allocate(self, size: int, device: Device) -> tuple[object, int]:
        owner = torch.empty(size, dtype=torch.uint8, device=_place(device))
        return owner, owner.data_ptr()

    def allocate_lasting(self, size: int, device: Device) -> tuple[object, int]:
        # torch.compile warms a graph up with this thread's allocations sent to the graph's pool,
        # where nothing may outlive the call. Another thread's go to the usual pool.
        stream, found = self.stream_reader(device)(), []

        def allocate() -> None:
            with suppress(RuntimeError), self.using(stream, device):
                found.append(self.allocate(size, device))

        with suppress(RuntimeError):  # no thread starts while Python shuts down
            (thread := Thread(target=allocate)).start()
            thread.join()
        return found[0] if found else self.allocate(size, device)  # which raises in this thread

    def stream_reader(self, device: Device) -> Callable[[], int]:
        if device.state.emulated:
            return int
        if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            return partial(raw_stream, device.index)
        return lambda: int(torch.cuda.current_stream(device.index).cuda_stream)

    def using(self, stream: int, device: Device) -> AbstractContextManager[object]:
        if device.state.emulated:
            return nullcontext()
        place = _place(device)
        own = (
            torch.cuda.ExternalStream(stream, place) if stream else torch.cuda.default_stream(place)
        )
        manager: AbstractContextManager[object] = torch.cuda.stream(own)
        return manager

    def pin(self, array: Any) -> Any:
        return array.detach()  # assigning to `array.data` would free the memory

    def graph_keeps_memory(self) -> bool:
        return not context.state.emulated


TORCH = Torch()
