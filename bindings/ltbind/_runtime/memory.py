"""Device memory for callers who bring no allocator, and copies to and from the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ltbind import _cuda
from ltbind._errors import StatusError
from ltbind._runtime.context import Device, capture_relaxed


class Allocation:
    """Memory from the driver. Freeing it waits for the work that uses it."""

    def __init__(self, device: Device, size: int) -> None:
        try:
            with device.current(), capture_relaxed():
                address = self.address = _cuda.mem_alloc(max(size, 1))
        except StatusError as error:
            if error.status == _cuda.Status.OUT_OF_MEMORY:
                raise MemoryError(f"GPU {device.index} has no {size:,} bytes free") from None
            raise

        def free() -> None:
            with device.current(), capture_relaxed():
                _cuda.mem_free(address)

        device.own(self, _cuda.library, free)


def upload(address: int, data: NDArray[Any], stream: int) -> None:
    """Copy the bytes of a dense array to the device, and wait."""
    if data.nbytes:
        _cuda.memcpy_htod_async(address, data.ctypes.data, data.nbytes, stream)
        _cuda.stream_synchronize(stream)


def download(address: int, size: int, stream: int) -> NDArray[np.uint8]:
    """Wait for the stream, and return these bytes of the device."""
    data = np.empty(size, np.uint8)
    if size:
        _cuda.memcpy_dtoh_async(data.ctypes.data, address, size, stream)
    _cuda.stream_synchronize(stream)
    return data
