"""Set and get attributes as Python values, with the C types that the generator found."""

import enum
from collections.abc import Mapping
from typing import Any, SupportsFloat, SupportsIndex

from ltbind._errors import StatusError
from ltbind._loading import dotted
from ltbind._marshal import values
from ltbind._marshal.calls import Calls
from ltbind._marshal.handles import Handle, Owner, unwrap

AttributeValue = SupportsIndex | SupportsFloat | Handle | Owner[Handle] | None


class Attributes:
    """The attributes of one kind of object: for each, its C name, C type and Python type."""

    def __init__(
        self, calls: Calls, keys: type[enum.IntEnum], table: Mapping[int, tuple[str, str, type]]
    ) -> None:
        self._calls = calls
        self.keys = keys
        self.table = table

    def set(self, function: str, target: object, key: int, value: Any, *pointers: Any) -> None:
        """`pointers` are the C function's arguments before the attribute; the last is `target`."""
        ffi = self._calls.library.ffi
        number, c_name, c_type, kind = self._look_up(key)
        if issubclass(kind, Handle):
            item = kind._pointer_or_null(value, c_name)
        elif c_type == "void*":
            item = values.address(ffi, value, c_name)
        elif c_type == "float":
            values.packed_float(value, "f", c_type, c_name)
            item = float(value)
        else:
            # A mask is an int, and may be a member of the enum that it filters.
            if issubclass(kind, enum.Enum):
                values.require_member(value, kind, c_name)
            elif getattr(value, "dtype", None) == "bool":  # NumPy's is no integer
                value = bool(value)
            item = values.integer(value, c_type, c_name)
        buffer = ffi.new(f"{c_type}*", item)
        self._call(function, c_name, *pointers, number, buffer, ffi.sizeof(c_type))
        if issubclass(kind, Handle) and isinstance(target := unwrap(target), Handle):
            target._hold(value)

    def get(
        self, function: str, target: object, key: int, *pointers: Any, reports_size: bool = False
    ) -> Any:
        ffi = self._calls.library.ffi
        number, c_name, c_type, kind = self._look_up(key)
        element = c_type.removesuffix("[]")
        written = [ffi.new("size_t*")] * reports_size
        size = ffi.sizeof(element)
        if element != c_type:
            self._call(function, c_name, *pointers, number, ffi.NULL, 0, *written)
            size = written[0][0]
        buffer = ffi.new(f"{element}[]", size // ffi.sizeof(element))
        if size:
            self._call(function, c_name, *pointers, number, buffer, size, *written)
        if element != c_type:
            return [values.member(kind, item) for item in buffer]
        if c_type != "void*":
            return values.member(kind, buffer[0])
        if issubclass(kind, Handle) and isinstance(target := unwrap(target), Handle):
            for held in target._parents:
                if held._ptr == buffer[0]:
                    return held
        return int(ffi.cast("uintptr_t", buffer[0]))

    def _look_up(self, key: int) -> tuple[int, str, str, type]:
        number = values.enumerator(key, self.keys, "the attribute")
        if number not in self.table:
            raise ValueError(f"{number} is not a {self.keys.__name__} of any known release")
        return number, *self.table[number]

    def _call(self, function: str, c_name: str, *arguments: Any) -> None:
        library = self._calls.library
        try:
            self._calls.call(function, *arguments)
        except StatusError as error:
            reason = f"{c_name}: {error.reason}" if error.reason else f"it refused {c_name}"
            if not library.has(c_name):
                first, last = map(dotted, library._facts.ENUMERATORS[c_name])
                span = first if first == last else f"{first} to {last}"
                reason = f"release {dotted(library.version)} has no {c_name}, which is in {span}"
            raise StatusError(function, error.status, reason) from None
