"""Run code that uses ltbind without a GPU: `with ltbind.testing.emulate(): ...`."""

from ltbind.testing._emulation import Emulation, emulate
from ltbind.testing._gpu import NotEmulated

__all__ = ["Emulation", "NotEmulated", "emulate"]
