"""Run code that uses ltbind without a GPU: `with ltbind.testing.emulate(): ...`."""

from ltbind.testing._emulation import Emulation, emulate

__all__ = ["Emulation", "emulate"]
