"""Any DLPack producer, read in place. Its own array namespace allocates the results."""

import ctypes
from typing import Any, NamedTuple

from ltbind._formats import elements
from ltbind._runtime.arrays.foreign import Foreign, Resident
from ltbind._runtime.arrays.kind import Operand, Result
from ltbind._runtime.arrays.views import Shape, dense_strides
from ltbind._runtime.device import driver, streams
from ltbind._runtime.device.context import Device

# DLDeviceType
_CUDA = 2
_CUDA_MANAGED = 13

# The flags of a DLManagedTensorVersioned
_READ_ONLY = 1
_IS_COPY = 2

_DEFAULT_STREAM = 1  # the protocol forbids 0

_DTYPES = {  # by DLDataTypeCode and bits
    (0, 8): elements.I8,
    (0, 32): elements.I32,
    (0, 64): elements.I64,
    (1, 8): elements.U8,
    (2, 16): elements.F16,
    (2, 32): elements.F32,
    (2, 64): elements.F64,
    (4, 16): elements.BF16,
    (5, 64): elements.C64,
    (5, 128): elements.C128,
    (10, 8): elements.E4M3,
    (12, 8): elements.E5M2,
    (14, 8): elements.E8M0,
}
_PAIRS = {(17, 4): elements.E2M1_PAIRS}  # those with two lanes
_BY_LANES = {1: _DTYPES, 2: _PAIRS}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Export(NamedTuple):
    """The capsule is never marked as consumed, so dropping it releases the tensor."""

    capsule: object
    tensor: _DLTensor
    writable: bool


class _Owner(NamedTuple):
    """What keeps a resident's memory alive."""

    array: Any
    capsule: object
    axes: Shape = ()  # for a result: the permutation that turns `array` into it


def _export(array: Any, stream: int | None) -> _Export:
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(stream=stream)
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name != b"dltensor_versioned":
        return _Export(capsule, _DLTensor.from_address(pointer), writable=True)
    managed = _DLManagedTensorVersioned.from_address(pointer)
    return _Export(capsule, managed.tensor, writable=not managed.flags & (_READ_ONLY | _IS_COPY))


def _operand(name: str, array: Any, export: _Export) -> Operand:
    tensor = export.tensor
    dtype = _BY_LANES.get(tensor.lanes, {}).get((tensor.code, tensor.bits))
    if dtype is None:
        given = getattr(array, "dtype", f"DLPack type {tensor.code} of {tensor.bits} bits")
        raise TypeError(f"the dtype of {name} is {given}, which is not supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    if not tensor.data and 0 not in shape:
        raise ValueError(f"the storage of {name} was freed: its data pointer is null")
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    return Operand(dtype, shape, strides, tensor.device_id, export.writable)


class DLPack(Foreign):
    title = "a DLPack producer"
    places: tuple[int, ...] = (_CUDA, _CUDA_MANAGED)
    where = "on a CUDA device"
    has_streams = True
    default_namespace = "cupy"  # for the results of a producer that has none

    def _describe(self, name: str, array: Any) -> Operand:
        return self.load(name, array, streams.DEFAULT).operand

    def load(self, name: str, array: Any, stream: int, *, is_written: bool = False) -> Resident:
        if not hasattr(array, "__dlpack_device__"):
            raise TypeError(
                f"{name} is a {type(array).__name__}, which is being traced and has no memory. "
                "Call ltbind outside jax.jit, jax.vmap and jax.grad, or through jax.pure_callback."
            )
        device_type, _ = array.__dlpack_device__()
        if device_type not in self.places:
            raise ValueError(f"{name} is not {self.where}")
        export = _export(array, (stream or _DEFAULT_STREAM) if self.has_streams else None)
        if is_written and type(array).__module__.startswith("jax"):
            raise ValueError(f"{name} is a JAX array, and those are immutable")
        address = export.tensor.data + export.tensor.byte_offset
        return Resident(_operand(name, array, export), address, _Owner(array, export.capsule), self)

    def empty(self, result: Result, like: Resident, device: Device) -> Resident:
        """An array of the same library as `like`, and on its device."""
        example = like.owner.array
        namespace = self._namespace(example)
        place = {"device": example.device} if hasattr(example, "__array_namespace__") else {}
        dtype = getattr(namespace, result.dtype.name, None) or result.dtype.numpy()
        array = namespace.empty(result.stored_shape, dtype=dtype, **place)
        # Nobody else has seen this array yet, so it may be written even where arrays are immutable.
        stored = self.load("the result", array, streams.DEFAULT)
        if stored.operand.dtype is not result.dtype:
            raise TypeError(f"{namespace.__name__} cannot hold a result of dtype {result.dtype}")
        driver.stream_synchronize(streams.DEFAULT)  # the library may still be filling it
        strides = tuple(stored.operand.strides[axis] for axis in result.axes)
        operand = Operand(result.dtype, result.shape, strides, device.index)
        return Resident(operand, stored.address, stored.owner._replace(axes=result.axes), self)

    def unload(self, resident: Resident, stream: int, into: Any = None) -> Any:
        if into is not None:
            return into
        array, axes = resident.owner.array, resident.owner.axes
        if axes == tuple(range(len(axes))):
            return array
        return self._namespace(array).permute_dims(array, axes)

    def _namespace(self, array: Any) -> Any:
        if hasattr(array, "__array_namespace__"):
            return array.__array_namespace__()
        return __import__(self.default_namespace)


DLPACK = DLPack()
