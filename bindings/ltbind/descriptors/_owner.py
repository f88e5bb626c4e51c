"""What every owning class does: lifetime, and attributes as properties."""

import enum
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar

from ltbind._errors import Error
from ltbind._lifetime import finalize
from ltbind._marshal.handles import Handle, unwrap
from ltbind._suggest import nearest

H = TypeVar("H", bound=Handle)


class Accessors(NamedTuple):
    """The enum of a class's attributes, and the low-level functions that take its members."""

    keys: type[enum.IntEnum]
    get: Callable[..., Any]
    set: Callable[..., None]


class _Native(Generic[H]):
    """A native object. It is destroyed once neither its owner nor a child refers to it."""

    def __init__(self, handle: H, destroy: Callable[[H], None]) -> None:
        self.handle = handle
        self.parents: dict[object, object] = {}
        finalize(self, handle._calls.library, partial(_destroy, destroy, handle, self.parents))


def _destroy(destroy: Callable[[H], None], handle: H, parents: dict[object, object]) -> None:
    if handle._ptr is not None:  # unless a borrower has destroyed it
        destroy(handle)
    parents.clear()


class Owning(Generic[H]):
    """Owns one low-level handle."""

    __slots__ = ("__weakref__", "_context", "_native")

    _native: _Native[H] | None
    _context: tuple[object, ...]  # cuSPARSELt's accessors take its library handle first

    def __init_subclass__(cls, accessors: Accessors | None = None) -> None:
        super().__init_subclass__()
        if accessors:
            for name, key in accessors.keys.__members__.items():
                setattr(cls, name.lower(), _property(accessors, key))

    def _own(
        self,
        handle: H,
        destroy: Callable[[H], None],
        attributes: Mapping[str, object] | None = None,
        parents: tuple[object, ...] = (),
    ) -> None:
        """Take over a new handle. `parents` are in C's order, so the library's handle is first."""
        self._native = _Native(handle, destroy)
        self._context = tuple(map(unwrap, parents[:1]))
        try:
            for position, parent in enumerate(parents):
                self._hold(position, parent)
            for name, value in (attributes or {}).items():
                self._require_attribute(name, TypeError)
                setattr(self, name, value)
        except BaseException:
            self.close()
            raise

    def _hold(self, slot: object, parent: object) -> None:
        self._open().parents[slot] = parent._open() if isinstance(parent, Owning) else None

    def _open(self) -> _Native[H]:
        native = self._native
        if native is None:
            raise Error(f"this {type(self).__name__} has been closed")
        return native

    @property
    def handle(self) -> H:
        """The low-level handle. It is borrowed: keep this object alive, and do not destroy it."""
        return self._open().handle

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._native is None

    def close(self) -> None:
        """Release the native object: now, or with the last open object that was made from it."""
        self._native = None

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __int__(self) -> int:
        return int(self.handle)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self._unknown(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            self._require_attribute(name, AttributeError)
        super().__setattr__(name, value)

    def _require_attribute(self, name: str, error: type[Exception]) -> None:
        if not isinstance(getattr(type(self), name, None), property):
            raise error(self._unknown(name))

    def _unknown(self, name: str) -> str:
        public = [known for known in dir(type(self)) if not known.startswith("_")]
        return f"{type(self).__name__} has no attribute {name!r}.{nearest(name, public)}"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled: make a new one")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {'closed' if self.closed else f'of {self.handle}'}>"


def _property(accessors: Accessors, key: enum.IntEnum) -> property:
    def get(self: Owning[Any]) -> Any:
        handle = self.handle
        return accessors.get(*self._context, handle, key)

    def set_(self: Owning[Any], value: object) -> None:
        handle = self.handle
        accessors.set(*self._context, handle, key, unwrap(value))
        self._hold(key.name, value)

    return property(get, set_, doc=f"The attribute ``{type(key).__name__}.{key.name}``.")
