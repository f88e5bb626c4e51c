"""Unchecked calls for the hot paths, and the way back to checked errors."""

from collections.abc import Callable
from typing import Any

from ltbind._generated import cuda_api
from ltbind._libraries import Library

DRIVER = cuda_api._calls


def by_address(library: Library, name: str, kinds: str) -> Callable[..., int]:
    """A C function that takes plain ints for some pointers, which saves a cast for each.

    `kinds` has a letter for each parameter: `a`ddress as an int, `p`ointer as cdata, `n`umber.
    """
    ffi, function = library.ffi, getattr(library.raw, name)
    if isinstance(function, ffi.CData):
        types = {"a": "uintptr_t", "p": "void *", "n": "size_t"}
        cast: Callable[..., int] = ffi.cast(
            f"int(*)({','.join(types[k] for k in kinds)})", function
        )
        return cast

    def emulated(*arguments: Any) -> int:
        return int(function(*as_pointers(library, kinds, arguments)))

    return emulated


def as_pointers(library: Library, kinds: str, arguments: tuple[Any, ...]) -> list[Any]:
    """The arguments of a `by_address` function, as `raw` takes them."""
    return [
        library.ffi.cast("void *", value) if kind == "a" else value
        for kind, value in zip(kinds, arguments, strict=True)
    ]
