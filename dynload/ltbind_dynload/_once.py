"""Values that are computed once, however many threads ask for them."""

import os
from _thread import RLock  # what `threading` offers, without the time to import it
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# One lock serves every table, so there is no lock order to get wrong. It is re-entrant because
# resolving a symbol opens its library, and because the garbage collector can run a finalizer.
lock = RLock()

if hasattr(os, "register_at_fork"):
    # A fork waits for a load in progress: the child inherits neither a held lock nor half a load.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


class Once(dict[K, V], Generic[K, V]):
    """A table whose `table[key]` is `compute(key)`, computed once.

    `None` is a result like any other. An exception is not: the next look-up tries again.
    A key that is present costs a plain dict look-up and no lock.
    """

    def __init__(self, compute: Callable[[K], V]) -> None:
        self._compute = compute

    def __missing__(self, key: K) -> V:
        with lock:
            if key not in self:
                self[key] = self._compute(key)
            return self[key]
