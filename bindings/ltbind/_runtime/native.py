"""Unchecked calls for the hot paths, and the way back to checked errors."""

from collections.abc import Callable
from typing import Any

from ltbind._generated import cuda_api
from ltbind._libraries import Library

DRIVER = cuda_api._calls


def address(pointer: Any) -> int:
    """A cffi pointer as an int."""
    return int(cuda_api.ffi.cast("uintptr_t", pointer))


def by_address(library: Library, name: str, kinds: str) -> Callable[..., int]:
    """A C function that takes plain ints for its pointers, which saves a cast for each.

    `kinds` has a letter for each parameter: `p`ointer or `n`umber.
    """
    ffi, function = library.ffi, getattr(library.raw, name)
    if isinstance(function, ffi.CData):
        cast: Callable[..., int] = ffi.cast(
            f"int(*)({','.join(['size_t'] * len(kinds))})", function
        )
        return cast

    def emulated(*arguments: Any) -> int:
        return int(function(*as_pointers(library, kinds, arguments)))

    return emulated


def as_pointers(library: Library, kinds: str, arguments: tuple[int, ...]) -> list[Any]:
    """The arguments of a `by_address` function, as `raw` takes them."""
    return [
        library.ffi.cast("void *", value) if kind == "p" else value
        for kind, value in zip(kinds, arguments, strict=True)
    ]
