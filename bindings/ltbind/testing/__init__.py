"""Run code that uses ltbind without a GPU: `with ltbind.testing.emulate(): ...`."""

from ltbind._library import packed as _packed

__path__.append(_packed.folder_of(__name__))

from ltbind.testing._emulation import Emulation, emulate  # noqa: E402
from ltbind.testing._gpu import NotEmulated  # noqa: E402

__all__ = ["Emulation", "NotEmulated", "emulate"]
