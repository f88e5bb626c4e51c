"""Call a C function and raise its status."""

import enum
from collections.abc import Sequence
from typing import Any

from ltbind._errors import StatusError
from ltbind._libraries import Library
from ltbind._marshal.values import member, text


class Calls:
    """The checked way into one library."""

    def __init__(self, library: Library, statuses: type[enum.IntEnum]) -> None:
        self.library = library
        self._raw = library.raw
        self._statuses = statuses

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._raw, function)(*arguments):
            self.check(function, status, arguments)

    def check(self, function: str, status: int, arguments: Sequence[Any] | None = None) -> None:
        """Raise StatusError if a call through `raw` failed.

        With its `arguments`, the call may be repeated to learn the library's reason.
        """
        if status:
            status, reason = self._explain(function, status, arguments)
        if status:
            raise StatusError(function, member(self._statuses, status), reason)

    def _explain(
        self, function: str, status: int, arguments: Sequence[Any] | None
    ) -> tuple[int, str | None]:
        """The final status of a failed call, and its reason."""
        return status, None


class DriverCalls(Calls):
    """The driver has a sentence for each status."""

    def _explain(
        self, function: str, status: int, arguments: Sequence[Any] | None
    ) -> tuple[int, str | None]:
        ffi = self.library.ffi
        sentence = ffi.new("const char**")
        if self.library.has("cuGetErrorString"):
            self._raw.cuGetErrorString(status, sentence)
        return status, text(ffi, sentence[0]) or None
