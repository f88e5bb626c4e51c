"""Calls of cuBLASLt whose alpha and beta lie on the device.

What the host knows of them is a constant there or is set by a memset, and never by a kernel,
because of faults.EARLY_SCALARS.
"""

import struct
from collections.abc import Sequence

import numpy as np

from ltbind._formats.elements import F32
from ltbind._product.routes.cublaslt.algorithm import DenseAlgorithm
from ltbind._product.routes.cublaslt.descriptors import ProblemDescriptors
from ltbind._product.routes.cublaslt.launch import DenseLaunch
from ltbind._product.routes.cublaslt.problem import DenseArrays
from ltbind._runtime.arrays.views import FULL_ALIGNMENT, View
from ltbind._runtime.device import driver, memory, streams
from ltbind._runtime.device.context import Device
from ltbind._runtime.plan.scalars import UNIT, InC, Scalars, in_c

_CONSTANTS = (0.0, 1.0)


class DeviceScalar:
    """Puts a float32 on the device. Any but 0 and 1 goes to `cell` at each call."""

    def __init__(self, device: Device, cell: View) -> None:
        self._constants, self._cell = _addresses_of_constants(device), cell

    def address(self, value: complex, addresses: list[int], stream: int) -> int:
        if constant := self._constants.get(value):
            return constant
        (bits,) = struct.unpack("I", struct.pack("f", value))
        address = self._cell.address(addresses)
        driver.memset_d32_async(address, bits, 1, stream)
        return address


class DeviceAlphaLaunch(DenseLaunch):
    """An earlier step has written `arrays.alpha`, and applied the caller's alpha to it."""

    def __init__(
        self,
        descriptors: ProblemDescriptors,
        arrays: DenseArrays,
        choices: Sequence[DenseAlgorithm],
        workspace: View,
        beta_cell: View,
    ) -> None:
        super().__init__(descriptors, arrays, choices, workspace)
        assert arrays.alpha
        self._alpha = arrays.alpha
        self._beta = DeviceScalar(descriptors.device, beta_cell)
        self._unit = None  # not even those are on the host

    def _scalars_in_c(self, addresses: list[int], stream: int, scalars: Scalars) -> InC:
        if scalars is not UNIT:
            in_c(scalars, F32)  # which raises if they do not fit
        beta = self._beta.address(scalars.beta, addresses, stream)
        return InC(self._alpha.address(addresses), beta, None)


def _addresses_of_constants(device: Device) -> dict[complex, int]:
    """They last, and each is aligned as an array of its own would be."""

    def upload() -> memory.Allocation:
        values = np.repeat(np.array(_CONSTANTS, np.float32), FULL_ALIGNMENT // F32.size)
        block = memory.Allocation(device, values.nbytes)
        own_stream = streams.Stream(device)  # the caller's may be capturing
        memory.upload(block.address, values, own_stream.handle)
        return block

    first = device.once("constants", upload).address
    return {value: first + i * FULL_ALIGNMENT for i, value in enumerate(_CONSTANTS)}
