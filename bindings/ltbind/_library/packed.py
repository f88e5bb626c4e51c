"""The wheel has most private modules in one file, to be small. A checkout has no such file.

It holds each one's path and then its text, with a zero byte between any two.
"""

import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader

_ARCHIVE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_packed")


@cache
def _files() -> dict[str, bytes]:
    with open(_ARCHIVE, "rb") as archive:
        parts = archive.read().split(b"\0")
    paths = (os.path.join(_ARCHIVE, *name.decode().split("/")) for name in parts[::2])
    return dict(zip(paths, parts[1::2], strict=True))


class _Loader(SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        return _files()[path]

    def path_stats(self, path: str) -> dict[str, int]:
        raise OSError  # so that Python looks for no bytecode, and writes none


class _Finder:
    """Asked last, for the modules that are not files."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        top, *parts = name.split(".")
        if top != "ltbind":
            return None
        from importlib.util import spec_from_loader  # which `lt` is spared

        stem = os.path.join(_ARCHIVE, *parts)
        for path in (f"{stem}.py", os.path.join(stem, "__init__.py")):
            if path in _files():
                return spec_from_loader(name, _Loader(name, path))
        return None


def install() -> None:
    if os.path.exists(_ARCHIVE):
        sys.meta_path.append(_Finder())
