"""CuPy arrays."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from math import prod
from operator import attrgetter
from typing import Any

import cupy

from ltbind._formats import elements
from ltbind._runtime.arrays.kind import Kind, Operand, Result, element_strides
from ltbind._runtime.device.context import Device


class _ExternalStream:
    """A handle, in the form in which CuPy takes the streams of other libraries."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        protocol_version = 0
        return protocol_version, self._stream


class CuPy(Kind):
    title = "a CuPy array"
    address = attrgetter("data.ptr")

    def signature(self, x: Any) -> Hashable:
        return x.shape, x.strides, x.dtype, x.data.device_id

    def describe(self, name: str, x: Any) -> Operand:
        dtype = elements.parse(x.dtype, f"the dtype of {name}")
        strides = element_strides(name, x.data.ptr, x.strides, x.shape, dtype.size)
        return Operand(dtype, x.shape, strides, device=x.data.device_id if x.size else None)

    def has_dtype(self, element: elements.Element) -> bool:
        return element not in (*elements.FP8, elements.E8M0)

    def maker(self, result: Result, device: Device) -> Callable[[Any], Any]:
        shape, dtype, axes = result.stored_shape, result.dtype.numpy(), result.axes
        size = prod(shape) * dtype.itemsize
        is_in_order = axes == tuple(range(len(axes)))

        def make(_: Any) -> Any:
            # CuPy holds FP8 only in memory that it is given.
            array = cupy.ndarray(shape, dtype, cupy.cuda.alloc(size))
            return array if is_in_order else array.transpose(axes)

        return make

    def allocate(self, size: int, device: Device) -> tuple[object, int]:
        owner = cupy.cuda.alloc(size)
        return owner, owner.ptr

    def stream_reader(self, device: Device) -> Callable[[], int]:
        current, index = cupy.cuda.get_current_stream, device.index
        return lambda: int(current(index).ptr)

    def hold_stream(self, device: Device) -> object:
        return cupy.cuda.get_current_stream(device.index)

    @contextmanager
    def using(self, stream: int, device: Device) -> Iterator[None]:
        with cupy.cuda.Stream.from_external(_ExternalStream(stream)):
            yield


CUPY = CuPy()
