"""Warnings that point at the line which called ltbind."""

import sys
import warnings
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ltbind._binding.library.faults import Fault

_NOT_CALLERS = ("ltbind.", "contextlib")  # calls are planned within a context manager


def at_caller(message: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_NOT_CALLERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def once(fault: "Fault", cure: str = "") -> None:
    """Once for each fault in a process, and once in each emulation."""
    if not has_warned(fault):
        at_caller(f"{fault.describe()} {cure}." if cure else fault.describe())
        fault.library._side.warned.add(fault.name)  # not before: a filter may make it an error


def has_warned(fault: "Fault") -> bool:
    return fault.name in fault.library._side.warned
