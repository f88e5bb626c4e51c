"""Checked conversions between Python values and C arguments."""

import enum
import operator
import os
import struct
from collections.abc import Sequence
from typing import Any, TypeVar

from ltbind._suggest import nearest

FilePath = str | bytes | os.PathLike[str]
_E = TypeVar("_E", bound=int)

_RANGES = {f"uint{bits}_t": (0, 2**bits - 1) for bits in (8, 16, 32, 64)} | {
    f"int{bits}_t": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)
}
_MOST_RESULTS = 1 << 20
LOWEST_ADDRESS = 4096  # nothing is mapped in the first page


class RangeError(OverflowError, ValueError):
    """A value does not fit its C type."""


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {type(value).__name__}")


def integer(value: Any, c_type: str, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(name, "an integer", value) from None
    low, high = _RANGES[c_type]
    if not low <= number <= high:
        raise RangeError(f"{name} = {number} does not fit its C type {c_type} ({low} to {high})")
    return number


def packed_float(value: Any, code: str, c_type: str, name: str) -> bytes:
    """The bytes of a real number in the `struct` format `code`."""
    if isinstance(value, complex) or not hasattr(value, "__float__"):
        raise wrong_type(name, "a real number", value)
    try:
        return struct.pack("=" + code, float(value))
    except OverflowError:
        raise RangeError(f"{name} = {value} does not fit its C type {c_type}") from None


def require_member(value: object, kind: type[enum.Enum], name: str) -> None:
    """Refuse what is no integer, and members of our other enums. Other libraries' count as ints."""
    if not hasattr(type(value), "__index__"):
        expected = qualified_name(kind)
        hint = nearest(value, kind.__members__) if isinstance(value, str) else ""
        hint = hint.replace("'", f"{expected}.", 1).replace("'", "")  # a member, not a string
        raise TypeError(f"{name} must be {expected}, not {value!r}.{hint}")
    other = type(value)
    if (
        other is not kind
        and isinstance(value, enum.Enum)
        and other.__module__.startswith("ltbind.")
    ):
        given = f"{qualified_name(other)}.{value.name}"
        raise TypeError(f"{name} must be {qualified_name(kind)}, not {given}")


def qualified_name(kind: type) -> str:
    """A generated class as users know it, since cuBLASLt and cuSPARSELt share some names."""
    key = kind.__module__.rpartition(".")[2].partition("_")[0]
    return {"cublaslt": "lt.", "cusparselt": "splt."}.get(key, "") + kind.__name__


def enumerator(value: Any, kind: type[enum.IntEnum], name: str) -> int:
    """A member of `kind`, or any other value that fits: a newer release may know it."""
    if type(value) is kind:
        return int(value)
    require_member(value, kind, name)
    number = integer(value, "int32_t", name)
    if number < 0:
        raise RangeError(f"{name} = {number} is negative, which no {kind.__name__} is")
    return number


def member(kind: type[_E], value: Any) -> _E:
    """The member of `kind` with this value, or the int itself if no known release has one."""
    try:
        return kind(value)
    except ValueError:
        unknown: _E = value
        return unknown


def address(ffi: Any, value: object, name: str, c_type: str = "void*") -> Any:
    if value is None:
        return ffi.cast(c_type, 0)
    is_array = getattr(value, "ndim", 0) != 0
    if isinstance(value, bool) or is_array or not hasattr(value, "__index__"):
        raise wrong_type(name, "an address (an int)", value)
    return ffi.cast(c_type, integer(value, "uint64_t", name))


def host_address(ffi: Any, value: Any, name: str, c_type: str, expected: str) -> Any:
    """A pointer that the library follows at once, so that a stray small int would crash it."""
    pointer = address(ffi, value, name, c_type)
    if (number := operator.index(value)) < LOWEST_ADDRESS:
        given = f"{value!r}, which is no address" if number else "a null pointer"
        raise ValueError(f"{name} must be {expected}, not {given}")
    return pointer


def _sized(values: Any, name: str) -> Sequence[Any]:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise wrong_type(name, "a sequence of integers", values)
    return list(values)


def addresses(ffi: Any, values: Sequence[int], name: str, c_type: str) -> Any:
    """A C array of pointers; NULL for an empty sequence."""
    items = [address(ffi, value, name, c_type) for value in _sized(values, name)]
    return ffi.new(f"{c_type}[]", items) if items else ffi.NULL


def integers(
    ffi: Any, values: Sequence[int], c_type: str, element: str, name: str, length: int
) -> Any:
    items = [integer(value, element, name) for value in _sized(values, name)]
    if len(items) != length:
        raise ValueError(f"{name} must have {length} values, not {len(items)}")
    return ffi.new(c_type, items or [0])


def results(ffi: Any, c_type: str, length: int) -> Any:
    """Room for `length` results."""
    name = "the requested count"
    if not 1 <= integer(length, "int32_t", name) <= _MOST_RESULTS:
        raise ValueError(f"{name} must be from 1 to {_MOST_RESULTS}, not {length}")
    return ffi.new(f"{c_type}[]", operator.index(length))


def text(ffi: Any, pointer: Any) -> str:
    return str(ffi.string(pointer), errors="replace") if pointer else ""


def file_path(value: FilePath, name: str) -> bytes:
    try:
        path = os.fsencode(value)
    except TypeError:
        raise wrong_type(name, "a path", value) from None
    if b"\0" in path:
        raise ValueError(f"{name} contains a null character")
    return path
