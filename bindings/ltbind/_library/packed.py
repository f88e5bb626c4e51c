"""The wheel has most private files in one archive, to be small. A checkout has no such archive."""

import os
import sys
import zipimport

TYPE_CHECKING = False  # type checkers take this as true, and these are slow to import
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_ARCHIVE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_packed.zip")


class _Finder:
    """Asked last, for the modules that are not files."""

    def find_spec(self, name: str, *_: object, **__: object) -> "ModuleSpec | None":
        top, *parts = name.split(".")
        if top != "ltbind":
            return None
        return zipimport.zipimporter(os.path.join(_ARCHIVE, *parts[:-1])).find_spec(name)


def install() -> None:
    if os.path.exists(_ARCHIVE):
        sys.meta_path.append(_Finder())
