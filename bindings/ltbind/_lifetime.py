"""The one rule for when a native object is destroyed."""

import os
import weakref
from collections.abc import Callable

from ltbind._libraries import Library


def finalize(owner: object, library: Library, destroy: Callable[[], object]) -> Callable[[], None]:
    """Run `destroy` at most once: when the returned function is called or `owner` is collected.

    It never runs at interpreter shutdown or in a forked child. If an emulation has begun since,
    it waits for the end of that emulation; if the emulation that made the object has ended, it is
    dropped. `destroy` must not refer to `owner`. Whatever it does refer to, a parent for
    example, outlives it, even when both are garbage in one cycle.
    """
    side, pid = library._epoch, os.getpid()

    def run() -> None:
        if os.getpid() != pid:
            return
        if library._epoch is side:
            destroy()
        elif side in library._sides:
            side.deferred.append(run)

    finalizer = weakref.finalize(owner, run)
    finalizer.atexit = False
    return finalizer
