"""Typed stand-ins for C pointers, which turn what would crash in C into exceptions."""

from typing import Any, ClassVar, NoReturn, Protocol, Self, TypeAlias, TypeVar

from ltbind._errors import Error
from ltbind._marshal.calls import Calls
from ltbind._marshal.storage import Storage, struct_size
from ltbind._marshal.values import host_address, qualified_name


class _Pointer:
    """What handles and values share. Subclasses are generated."""

    __slots__ = ("__weakref__", "_ptr", "_storage")
    _calls: ClassVar[Calls]
    _c_type: ClassVar[str]
    _struct: ClassVar[str]

    _ptr: Any  # the cdata pointer, for calls through `raw`; None once destroyed
    _storage: Storage | None  # the struct, if it is ours and not the library's

    def __init__(self) -> None:
        raise TypeError(f"{qualified_name(type(self))} comes from its create or init function")

    def __int__(self) -> int:
        pointer = self._pointer(self, "the handle")
        return int(self._calls.library.ffi.cast("uintptr_t", pointer))

    def _check(self, name: str) -> None:
        """Raise if this object may not be used now."""

    @classmethod
    def _pointer(cls, value: Any, name: str) -> Any:
        """The C pointer for an argument: an instance, an object that owns one, or an address."""
        value = unwrap(value)
        if isinstance(value, cls):
            value._check(name)
            return value._ptr
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise cls._wrong_type(value, name)
        return host_address(cls._calls.library.ffi, value, name, cls._c_type, qualified_name(cls))

    @classmethod
    def _pointer_or_null(cls, value: Any, name: str) -> Any:
        if value is None or (type(value) is int and value == 0):
            return cls._calls.library.ffi.NULL
        return cls._pointer(value, name)

    @classmethod
    def _wrong_type(cls, value: object, name: str) -> TypeError:
        return TypeError(f"{name} must be {qualified_name(cls)}, not {qualified_name(type(value))}")


class Handle(_Pointer):
    """An object of the library. As in C, it lives until its destroy function is called."""

    __slots__ = ("_epoch", "_live", "_owners", "_parents")

    _epoch: object
    _live: list[bool]  # emptied in one step, so that of two racing destroys only one goes on
    _parents: tuple["Handle", ...]  # every handle that the C object points to, nearest last
    _owners: tuple[object, ...]  # the objects that they were passed as, which may destroy them

    @classmethod
    def _adopt(cls, pointer: Any) -> Self:
        self = object.__new__(cls)
        self._ptr, self._storage, self._live = pointer, None, [True]
        self._epoch = cls._calls.library._epoch
        self._parents = self._owners = ()
        return self

    @classmethod
    def _allocate(cls, *parents: object) -> Self:
        library = cls._calls.library
        storage = Storage(library, cls._struct, struct_size(library, cls._struct))
        self = cls._adopt(storage.pointer)
        self._storage = storage
        self._hold(*parents)
        return self

    @property
    def _size(self) -> int:
        return struct_size(self._calls.library, self._struct)

    def _hold(self, *parents: object) -> None:
        handles = [parent for parent in map(unwrap, parents) if isinstance(parent, Handle)]
        inherited = [ancestor for handle in handles for ancestor in handle._parents]
        self._parents = tuple(dict.fromkeys(inherited + handles))
        self._owners = parents

    def _check(self, name: str) -> None:
        self._check_own(name)
        for parent in self._parents:
            if parent._ptr is None:
                raise Error(
                    f"{name} ({qualified_name(type(self))}) points to a handle that has been "
                    f"destroyed: its {qualified_name(type(parent))}"
                )

    def _check_own(self, name: str) -> None:
        if self._ptr is None:
            raise self._destroyed(name)
        if self._epoch is not self._calls.library._epoch:
            raise Error(
                f"{name} ({qualified_name(type(self))}) is from the other side of an emulation: "
                "a handle works only with the library, real or emulated, that made it"
            )

    def _destroyed(self, name: str) -> Error:
        return Error(f"{name} ({qualified_name(type(self))}) has already been destroyed")

    @classmethod
    def _destroy(cls, value: object, name: str, function: str | None) -> None:
        if not isinstance(value, cls):
            if isinstance(value, int) or isinstance(unwrap(value), cls):
                raise TypeError(f"{name} is borrowed: only its owner can destroy or close it")
            raise cls._wrong_type(value, name)
        value._check_own(name)
        # cuBLASLt's destroy functions call free(), which must not get a struct of ours.
        if value._storage is not None and not cls._c_type.endswith("*"):
            function = None
        destroy = getattr(cls._calls.library.raw, function) if function else None
        pointer = value._ptr
        try:
            value._live.pop()
        except IndexError:
            raise value._destroyed(name) from None
        value._ptr = None
        try:
            if function and destroy:
                cls._calls.check(function, destroy(pointer))
        finally:
            value._parents = value._owners = ()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{qualified_name(type(self))} cannot be copied or pickled")

    def __repr__(self) -> str:
        state = "destroyed"
        if self._ptr is not None:
            state = hex(int(self._calls.library.ffi.cast("uintptr_t", self._ptr)))
        return f"<{qualified_name(type(self))} {state}>"


class Value(_Pointer):
    """A struct that points to nothing: it can be copied and stored, and needs no destroy."""

    __slots__ = ()
    _storage: Storage

    @classmethod
    def _allocate(cls) -> Self:
        self = object.__new__(cls)
        self._storage = Storage(cls._calls.library, cls._struct)
        self._ptr = self._storage.pointer
        return self

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Self:
        """The inverse of `to_bytes`, for the same release of the library."""
        self, content = cls._allocate(), memoryview(data).tobytes()
        if len(content) != self._storage.size:
            raise ValueError(f"a {cls.__name__} has {self._storage.size} bytes, not {len(content)}")
        cls._calls.library.ffi.memmove(self._ptr, content, len(content))
        return self

    def to_bytes(self) -> bytes:
        """The struct's bytes; `bytes(value)` is the same."""
        return bytes(self._storage)

    def __bytes__(self) -> bytes:
        return self.to_bytes()

    def __eq__(self, other: object) -> bool:
        return bytes(self) == bytes(other) if isinstance(other, type(self)) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_bytes, (bytes(self),)

    def __repr__(self) -> str:
        return f"<{qualified_name(type(self))} {bytes(self).rstrip(bytes(1)).hex()}>"


_H = TypeVar("_H", bound=Handle)
_H_co = TypeVar("_H_co", bound=Handle, covariant=True)


class Owner(Protocol[_H_co]):
    """An object that owns a handle, as those of `ltbind.descriptors` do."""

    @property
    def handle(self) -> _H_co: ...


Ref: TypeAlias = _H | Owner[_H] | int


def unwrap(value: object) -> object:
    """The handle of an owner; anything else as it is."""
    if isinstance(value, _Pointer):
        return value
    handle = getattr(value, "handle", None)
    return handle if isinstance(handle, Handle) else value
