"""A pytest plugin. Name it in conftest.py: `pytest_plugins = ["ltbind.testing.fixtures"]`."""

from collections.abc import Iterator

import pytest

from ltbind.testing import Emulation, emulate


@pytest.fixture
def emulated_gpu() -> Iterator[Emulation]:
    """Run the test inside `ltbind.testing.emulate()`."""
    with emulate() as emulation:
        yield emulation
