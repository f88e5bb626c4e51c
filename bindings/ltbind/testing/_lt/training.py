"""The training epilogues' own buffers: aux, and the gradient of a bias."""

import numpy as np

from ltbind.testing._gpu import require
from ltbind.testing._lt import problem
from ltbind.testing._lt.library import INVALID_VALUE, NOT_SUPPORTED
from ltbind.testing._lt.problem import Problem
from ltbind.testing._memory import Array, MemoryFault, view
from ltbind.testing._numbers import STORAGE, gelu_slope, narrow, widen


def check_aux(p: Problem) -> None:
    """The library notices a null aux only at the launch, and launches with any other."""
    desc = p.desc
    is_read = desc.epilogue & (problem.DRELU | problem.DGELU)
    require(desc.aux, INVALID_VALUE if is_read else NOT_SUPPORTED, "aux is null")
    bytes_, unit = (16, 8) if p.has_gelu_aux else (2, 128)
    if desc.aux % bytes_ or desc.aux_ld % unit or desc.aux_stride % unit:
        raise MemoryFault(
            f"aux needs an address aligned to {bytes_} bytes, and strides in multiples of {unit}"
        )
    if p.d.batch > 1 and not is_read and desc.aux_stride < desc.aux_ld * p.d.cols:
        raise MemoryFault("the matrices of aux overlap")


def _mask(p: Problem) -> Array:
    """ReLU's aux as bytes of eight rows each."""
    shape = (p.d.batch, -(-p.d.rows // 8), p.d.cols)
    return view(p.desc.aux, "u1", shape, (p.desc.aux_stride // 8, 1, p.desc.aux_ld // 8))


def _values(p: Problem) -> Array:
    shape = (p.d.batch, p.d.rows, p.d.cols)
    return view(p.desc.aux, STORAGE[p.aux_type], shape, (p.desc.aux_stride, 1, p.desc.aux_ld))


def write_aux(p: Problem, before: Array) -> None:
    """Keep what the backward pass needs of the values before the activation."""
    if p.desc.epilogue & problem.RELU:
        _mask(p)[...] = np.packbits(before >= 0, axis=1, bitorder="little")  # also set for 0
        return
    if p.desc.aux_amax:
        view(p.desc.aux_amax, "f4", ())[...] = np.abs(before).max()
    if p.desc.aux_scale:
        before = before * view(p.desc.aux_scale, "f4", ())
    _values(p)[...] = narrow(before, p.aux_type)


def through_activation(p: Problem, gradient: Array) -> Array:
    """The gradient before the activation, from the one after it."""
    if p.desc.epilogue & problem.DRELU:
        return np.where(np.unpackbits(_mask(p), 1, p.d.rows, bitorder="little"), gradient, 0)
    before = widen(_values(p), p.aux_type).astype("f8")
    return np.asarray(gradient * gelu_slope(before), gradient.dtype)


def write_sums(p: Problem, values: Array) -> None:
    """Overwrite the bias with the sum of each row."""
    if p.d.batch > 1 and p.desc.bias_stride < values.shape[1]:
        raise MemoryFault("the gradients of the batch overlap")
    shape, strides = (p.d.batch, values.shape[1]), (p.desc.bias_stride, 1)
    sums = narrow(values.sum(2, dtype="f8"), p.bias_type)
    view(p.desc.bias, STORAGE[p.bias_type], shape, strides)[...] = sums
