"""torch tensors. A few private functions of torch save microseconds; each has a public twin."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from threading import Thread
from typing import Any

import torch

from ltbind._formats import elements
from ltbind._runtime.arrays import dynamo, torch_gradients, torch_guards, torch_state
from ltbind._runtime.arrays.kind import AnyRows, Kind, Matcher, Operand, Result, Roles
from ltbind._runtime.arrays.views import Shape, dense_strides
from ltbind._runtime.device import rehearsal
from ltbind._runtime.device.context import Device

dynamo.hide()

# Those that this release of torch has. `elements.parse` words the refusal of any other.
_ELEMENTS = {
    getattr(torch, name): element
    for name, element in elements.BY_NAME.items()
    if hasattr(torch, name)
}


class Torch(Kind):
    title = "a torch tensor"
    address = staticmethod(torch.Tensor.data_ptr)
    written = staticmethod(torch.autograd.graph.increment_version)
    is_in_grad_mode = staticmethod(torch.is_grad_enabled)
    check_gradients = staticmethod(torch_gradients.check)
    stop_gradients = staticmethod(torch_gradients.stop)
    gradient_stopper = staticmethod(torch_gradients.stopper)
    out_of_memory = torch.cuda.OutOfMemoryError

    def signature(self, x: Any) -> Hashable:
        try:
            signs = x.is_conj(), x.is_neg()
            place = x.get_device(), x.is_meta
            return x.shape, x.stride(), x.dtype, place, signs, x.requires_grad
        except RuntimeError:  # it has no strides, which `describe` will refuse
            return None

    def describe(self, name: str, x: Any) -> Operand:
        """Refuses a tensor that is not plain strided memory on a GPU."""
        if x.layout is not torch.strided or x.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor. Pass a plain strided one.")
        if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"{name} is a {type(x).__name__}, which has no memory of its own. "
                "To trace or export a model, call ltbind from a custom op."
            )
        scene = rehearsal.scene.get() if x.is_meta else None
        if scene is None:
            self.check_place(name, x)
        torch_state.check_not_wrapped(name, x)
        return Operand(
            _ELEMENTS.get(x.dtype) or elements.parse(x.dtype, f"the dtype of {name}"),
            tuple(x.shape),
            x.stride(),
            scene.device.index if scene else x.device.index,
            conjugated=x.is_conj(),
            negated=x.is_neg(),
        )

    def has_dtype(self, element: elements.Element) -> bool:
        return element in _ELEMENTS.values()

    def is_stand_in(self, x: Any) -> bool:
        return bool(x.is_meta)

    def stand_in(self, result: Result) -> Any:
        strides = dense_strides(result.shape, result.order)
        dtype = getattr(torch, result.dtype.name)
        return torch.empty_strided(result.shape, strides, dtype=dtype, device="meta")

    def place(self, device: Device) -> Any:
        return torch.device("cuda", device.index)

    def check_place(self, name: str, x: Any) -> None:
        if x.device.type != "cuda":
            raise ValueError(
                f"{name} is on {x.device}, and ltbind computes on GPUs only. Pass {name}.cuda()."
            )

    def check(self, roles: Roles, arrays: Sequence[Any]) -> None:
        torch_state.check_not_traced()
        for name, x in zip(roles.names, arrays, strict=True):
            torch_state.check_tensor(name, x)
        torch_gradients.check(roles, arrays)

    def needs_gradient(self, arrays: Sequence[Any]) -> bool:
        return any(x.requires_grad for x in arrays)

    def version(self, x: Any) -> int | None:
        return None if x.is_inference() else int(x._version)

    def whereabouts(self, x: Any) -> object:
        # With the storage itself, whose address could otherwise be given to the next one.
        return x.untyped_storage(), x.data_ptr(), x.shape, x.stride()

    def watcher(self, arrays: Sequence[Any]) -> Callable[[], bool] | None:
        distinct = {id(x): x for x in arrays}
        return torch_guards.watcher(list(distinct.values()))

    def matcher(self, roles: Roles, arrays: Sequence[Any]) -> Matcher:
        matches = torch_guards.matcher(arrays) or super().matcher(roles, arrays)
        return _in_this_grad_mode(matches) if self.needs_gradient(arrays) else matches

    def any_rows(
        self, roles: Roles, arrays: Sequence[Any], result: Result, device: Device
    ) -> AnyRows | None:
        matches = torch_guards.matcher(arrays, any_rows=True)
        if not matches:
            return None
        if self.needs_gradient(arrays):
            matches = _in_this_grad_mode(matches)
        empty, dtype = self._empty_strided(device), getattr(torch, result.dtype.name)
        n = result.shape[-1]

        def make(x: Any, rows: int) -> Any:
            if x.ndim == 2:
                return empty((rows, n), (n, 1), dtype)
            return x.new_empty((*x.shape[:-1], n), dtype=dtype)

        return AnyRows(matches, make)

    def maker(self, result: Result, device: Device) -> Callable[[Any], Any]:
        shape, strides = result.shape, dense_strides(result.shape, result.order)
        empty, dtype = self._empty_strided(device), getattr(torch, result.dtype.name)
        return lambda _: empty(shape, strides, dtype)

    def _empty_strided(self, device: Device) -> Any:
        """A function of a shape, strides and a dtype. Inductor's saves 0.8 us on the CPU."""
        place = self.place(device)
        on_current_device = getattr(torch_guards.private, f"_empty_strided_{place.type}", None)
        if on_current_device and device.is_only_gpu:
            return on_current_device

        def empty_strided(shape: Shape, strides: Shape, dtype: Any) -> Any:
            return torch.empty_strided(shape, strides, dtype=dtype, device=place)

        return empty_strided

    def allocate(self, size: int, device: Device) -> tuple[object, int]:
        owner = torch.empty(size, dtype=torch.uint8, device=self.place(device))
        return owner, owner.data_ptr()

    def allocate_lasting(self, size: int, device: Device) -> tuple[object, int]:
        # torch.compile warms a graph up with this thread's allocations sent to the graph's pool,
        # where nothing may outlive the call. Another thread's go to the usual pool.
        stream = self.stream_reader(device)()
        found: list[tuple[object, int]] = []

        def allocate() -> None:
            with suppress(RuntimeError), self.using(stream, device):
                found.append(self.allocate(size, device))

        thread = Thread(target=allocate)
        with suppress(RuntimeError):  # no thread starts while Python shuts down
            thread.start()
            thread.join()
        return found[0] if found else self.allocate(size, device)  # which raises in this thread

    def stream_reader(self, device: Device) -> Callable[[], int]:
        if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            return partial(raw_stream, device.index)
        return lambda: int(torch.cuda.current_stream(device.index).cuda_stream)

    def stream_lasts(self, device: Device) -> bool:
        stream = torch.cuda.current_stream(device.index)
        return bool(stream.stream_id != stream.cuda_stream)  # an external one's id is its handle

    def using(self, stream: int, device: Device) -> AbstractContextManager[object]:
        place = self.place(device)
        if stream:
            own = torch.cuda.ExternalStream(stream, place)
        else:
            own = torch.cuda.default_stream(place)
        manager: AbstractContextManager[object] = torch.cuda.stream(own)
        return manager

    def pin(self, array: Any) -> Any:
        return array.detach()  # assigning to `array.data` would free the memory

    def graph_keeps_memory(self, device: Device) -> bool:
        return self.stream_lasts(device)  # on another library's stream, the capture may be theirs


def _in_this_grad_mode(matches: Matcher) -> Matcher:
    is_enabled, was_enabled = torch.is_grad_enabled, torch.is_grad_enabled()
    return lambda arrays: matches(arrays) if is_enabled() is was_enabled else None


TORCH = Torch()
