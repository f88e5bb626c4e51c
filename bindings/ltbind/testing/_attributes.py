"""Descriptors as dataclasses whose fields are the C attributes."""

import dataclasses
import functools
import struct
from typing import Any

from ltbind.testing._gpu import require
from ltbind.testing._memory import read, write


def attribute(
    number: int,
    code: str,
    default: float = 0,
    *,
    writable: bool = True,
    since: tuple[int, ...] = (),
) -> Any:
    """A field with its enumerator's value and its C type, as a character of the struct module."""
    return dataclasses.field(
        default=default, metadata={"c": (number, code, writable), "since": since}
    )


@functools.cache
def numbers_in(kind: Any, release: tuple[int, ...]) -> frozenset[int]:
    """The attributes that this release has."""
    facts = (field.metadata for field in dataclasses.fields(kind) if field.metadata)
    return frozenset(fact["c"][0] for fact in facts if fact["since"] <= release)


@functools.cache
def _table(kind: Any) -> dict[int, tuple[str, str, bool]]:
    fields = ((field.name, field.metadata.get("c")) for field in dataclasses.fields(kind))
    return {c[0]: (name, c[1], c[2]) for name, c in fields if c}


def _find(owner: object, number: int, invalid: int) -> tuple[str, str, bool]:
    table = _table(owner.__class__)  # type: ignore[arg-type]
    require(number in table, invalid, f"unknown attribute {number}")
    return table[number]


def size_of(owner: object, number: int, invalid: int) -> int:
    return struct.calcsize(_find(owner, number, invalid)[1])


def _checked(owner: object, number: int, buffer: int, size: int, invalid: int) -> tuple[str, str]:
    name, code, _ = _find(owner, number, invalid)
    needed = struct.calcsize(code)
    require(buffer and size == needed, invalid, f"{name} needs a buffer of {needed} bytes")
    return name, code


def incoming(owner: object, number: int, buffer: int, size: int, invalid: int) -> tuple[str, Any]:
    """The field and the value that a setter was given. `invalid` is the status of a mistake."""
    name, code = _checked(owner, number, buffer, size, invalid)
    require(_find(owner, number, invalid)[2], invalid, f"{name} is read-only")
    return name, read(buffer, code)


def copy_out(owner: object, number: int, buffer: int, size: int, invalid: int) -> None:
    name, code = _checked(owner, number, buffer, size, invalid)
    write(buffer, code, getattr(owner, name))
