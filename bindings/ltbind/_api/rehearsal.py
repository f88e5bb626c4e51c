"""`Rehearsal`: finds the kernels that calls need at any row count, and compiles them at once."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import pairwise

from ltbind._runtime.arrays import dynamo
from ltbind._runtime.device import context, rehearsal
from ltbind._runtime.device.rehearsal import WantedKernel
from ltbind._runtime.jit.launch import is_loaded, load
from ltbind._runtime.plan import arguments

_EVERY_COUNT = 32  # up to here, each row count is planned
_STEPS_TO_DOUBLE = 8
_FINEST_STEP = 8  # no tile has fewer rows
_MOST_THREADS = 16  # each compilation takes some hundred MB


class Rehearsal:
    """Compiles kernels ahead of the calls that need them, side by side.

    `plan` finds them without a launch, and `compile` makes them ready.
    """

    __module__ = "ltbind"

    def __init__(self) -> None:
        self._kernels: set[WantedKernel] = set()

    @dynamo.entrance
    def plan(
        self, call: Callable[[int], object], most_rows: int, *, device: int | None = None
    ) -> None:
        """Find the kernels that `call(rows)` needs for 1 to `most_rows` rows.

        In `call`, torch tensors on the meta device stand in for tensors on the GPU `device`, by
        default the current one. A function of ltbind that gets one is only planned, and returns
        such tensors. `call` is made for a few hundred row counts, most densely where the kernels
        change.
        """
        if not callable(call):
            raise TypeError(f"call must be a function of the row count, not {type(call).__name__}")
        if arguments.integer("most_rows", most_rows) < 1:
            raise ValueError(f"most_rows must be at least 1, not {most_rows}")
        gpu = context.state.device(None if device is None else arguments.integer("device", device))
        by_rows: dict[int, set[WantedKernel]] = {}
        alternatives: set[WantedKernel] = set()
        expanded: list[set[WantedKernel]] = []  # the choices whose alternatives are listed

        def kernels_at(rows: int) -> set[WantedKernel]:
            if rows not in by_rows:
                with rehearsal.rehearsing(gpu) as scene:
                    call(rows)
                if scene.alternatives and scene.kernels not in expanded:
                    expanded.append(scene.kernels)
                    with gpu.current(), rehearsal.listing(alternatives):
                        for plan in scene.alternatives:
                            plan()
                by_rows[rows] = scene.kernels
            return by_rows[rows]

        def look_between(few: int, many: int, step: int) -> None:
            """A third choice may lie between two that differ."""
            if kernels_at(few) != kernels_at(many) and many - few >= 2 * step:
                middle = few + (many - few) // step // 2 * step
                look_between(few, middle, step)
                look_between(middle, many, step)

        for rows in range(1, min(_EVERY_COUNT, most_rows) + 1):
            kernels_at(rows)
        for few, many in pairwise(_round_counts(most_rows)):
            # Round counts and odd ones are compared among themselves, as only the odd are padded.
            look_between(few, many, _FINEST_STEP)
            look_between(few + 1, min(many + 1, most_rows), _FINEST_STEP)
        self._kernels.update(alternatives, *by_rows.values())

    def compile(self, progress: Callable[[int, int], object] | None = None) -> None:
        """Compile and load the kernels that were found. Those on the disk are only read.

        `progress(done, total)` is called in this thread after each.
        """
        if not (progress is None or callable(progress)):
            raise TypeError(f"progress must be a function of (done, total), not {progress!r}")
        kernels = [kernel for kernel in self._kernels if not is_loaded(kernel)]
        backend = context.state.backend
        for kernel in kernels:
            kernel.device.state.check("this Rehearsal")
        jobs: dict[tuple[object, tuple[int, int]], list[WantedKernel]] = {}
        for kernel in kernels:  # equal GPUs share their machine code
            jobs.setdefault((kernel.variant, kernel.device.capability), []).append(kernel)

        pool = ThreadPoolExecutor(_thread_count(), "ltbind compiler")  # NVRTC releases the GIL
        try:
            futures = {pool.submit(backend.compile_ahead, *job): job for job in jobs}
            for done, future in enumerate(as_completed(futures), start=1):
                future.result()
                for kernel in jobs[futures[future]]:
                    with kernel.device.current(), context.capture_relaxed():
                        load(kernel)
                if progress:
                    progress(done, len(jobs))
        finally:
            pool.shutdown(cancel_futures=True)
            backend.compiled_ahead.clear()
        self._kernels.clear()


def _round_counts(most_rows: int) -> Iterator[int]:
    """Multiples of 8, in eight steps to each doubling, and then `most_rows`."""
    rows = _EVERY_COUNT
    while rows < most_rows:
        yield rows
        power_of_two = 1 << (rows.bit_length() - 1)
        rows += max(power_of_two // _STEPS_TO_DOUBLE, _FINEST_STEP)
    yield most_rows


def _thread_count() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)
