"""Scratch memory: one workspace for each device and stream, and the rule for graph captures."""

import threading

from ltbind._runtime import streams
from ltbind._runtime.arrays.kind import Kind
from ltbind._runtime.context import Device
from ltbind._runtime.views import round_up

ALIGNMENT = 256


def workspace_size(device: Device) -> int:
    """What NVIDIA advises for the GPU's generation."""
    return (32 if device.capability >= (9, 0) else 4) << 20


class Scratch:
    """Memory from the array library, for work on one stream.

    Two threads may launch on one stream. Holding `lock` keeps the kernels of one call together.
    """

    def __init__(self, kind: Kind, device: Device, size: int, *, lasting: bool = False) -> None:
        allocate = kind.allocate_lasting if lasting else kind.allocate
        self._owner, self.address = allocate(size, device)
        if self.address % ALIGNMENT:
            self._owner, address = allocate(size + ALIGNMENT, device)
            self.address = round_up(address, ALIGNMENT)
        self.lock = threading.Lock()


def on_stream(kind: Kind, device: Device, stream: int, size: int) -> Scratch:
    """The stream's workspace, or new memory if that is too small. The stream must be current."""
    if size > workspace_size(device):
        return Scratch(kind, device, size)
    key = (stream, threading.get_ident()) if stream == streams.PER_THREAD else stream
    lane: Scratch | None = device.lanes.get(key)
    if lane is None:
        lane = device.lanes.add(key, Scratch(kind, device, workspace_size(device), lasting=True))
    return lane


def for_capture(kind: Kind, device: Device, size: int) -> Scratch:
    """Memory for a caller's graph alone, which may replay on any stream and at any later time."""
    scratch = Scratch(kind, device, size)
    if not kind.graph_keeps_memory():
        device.captured[id(scratch)] = scratch
    return scratch
