"""Where the two examples run: on a GPU, or slowly in ltbind's emulator."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

import ltbind


@contextmanager
def gpu_or_emulator() -> Iterator[str]:
    """Yields torch's name of the device."""
    if torch.cuda.is_available():
        print(f"On the {torch.cuda.get_device_name()}.")
        yield "cuda"
    else:
        print("No GPU: products run in ltbind's emulator, on the CPU.")
        with ltbind.testing.emulate():
            yield "cpu"
