"""The path of every call: find the program for these arrays, and launch it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, reduce
from operator import or_
from typing import Any

from ltbind import _cuda
from ltbind._errors import UnsupportedError
from ltbind._runtime import context, streams
from ltbind._runtime.arrays import kind_of
from ltbind._runtime.arrays.foreign import RESIDENTS, Foreign, Resident
from ltbind._runtime.arrays.kind import Kind
from ltbind._runtime.planning import WRITTEN, Layout, Operation
from ltbind._runtime.program import Program
from ltbind._runtime.scalars import UNIT, Scalars
from ltbind._runtime.views import FULL_ALIGNMENT

_LOW_BITS = FULL_ALIGNMENT - 1


class Site:
    """One operation's entrance to the plan cache. Get it from `site_for`."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self._last: Program | None = None  # for aligned arrays that do not overlap
        self._kinds: dict[tuple[type, ...], Kind] = {}

    def call(self, arrays: Sequence[Any], scalars: Scalars = UNIT, stream: Any = None) -> Any:
        """Check the arrays and launch. Returns `out`, the new array, or a tuple of several."""
        program = self._last
        if stream is not None:
            return self._call_checked(arrays, scalars, stream)
        if program is None or not program.matches(*arrays):
            program = self._recall(arrays)
        if program is None or not program.device.thread.ready:
            return self._call_checked(arrays, scalars, stream)
        addresses = [*map(program.address, arrays)]
        if addresses != program.last_addresses:
            if reduce(or_, addresses) & _LOW_BITS:
                return self._call_checked(arrays, scalars, stream)
            for i, j, low, high in program.gaps:
                if low < addresses[i] - addresses[j] < high:
                    return self._call_checked(arrays, scalars, stream)
            program.last_addresses = addresses
        makers = program.makers
        if not makers:
            result = arrays[-1]
        elif len(makers) == 1:
            result = makers[0](arrays[0])
            addresses = [*addresses, program.address(result)]
        else:
            return tuple(program.run(arrays, scalars, program.current_stream()))
        program.launch(addresses, program.current_stream(), scalars)
        return result

    def keep(self, arrays: Sequence[Any]) -> Any:
        """Like `call`, but a result for NumPy or DLPack arrays stays on the device as it is."""
        return self._call_checked(arrays, UNIT, None, unload=False)

    def keep_private(self, arrays: Sequence[Any], stream: Any = None) -> list[Any]:
        """The new arrays, for a plan to keep. They outlive it if a graph captures their use."""
        with self.entered(arrays, stream) as (program, arrays, handle):
            if streams.is_capturing(handle):
                raise UnsupportedError(
                    "a CUDA graph is being captured, so a rearranged copy of the weight would stay "
                    "empty until the graph runs. Make the plan or layer before the capture."
                )
            results = program.run(arrays, UNIT, handle)
            _cuda.stream_synchronize(handle)  # the plan may then be used on any stream
        program.device.private.update({program.address(x): x for x in results})
        return results

    def program(self, arrays: Sequence[Any], stream: Any = None) -> Program:
        """Check the arrays and plan for them, but launch nothing."""
        with self.entered(arrays, stream) as (program, _, _):
            return program

    @contextmanager
    def entered(
        self, arrays: Sequence[Any], stream: Any
    ) -> Iterator[tuple[Program, Sequence[Any], int]]:
        """With the device and stream current: the program, its arrays and the stream's handle."""
        names = self.operation.names
        kind = kind_of(names, arrays)
        handle = None if stream is None else streams.parse(stream)
        if isinstance(kind, Foreign):
            arrays, kind = _load(kind, names, arrays, handle or 0), RESIDENTS
        key = (self, kind, *map(type, arrays), *map(kind.signature, arrays))
        plans = context.state.plans
        layout = plans.get(key) or plans.add(key, Layout(self.operation, kind, arrays))
        device = layout.device
        device.state.check("ltbind")
        with device.current():
            current = kind.stream_reader(device)()
            if handle is None or handle == current:
                yield self._find(layout, arrays, current), arrays, current
            else:
                with kind.using(handle, device):
                    yield self._find(layout, arrays, handle), arrays, handle

    def _recall(self, arrays: Sequence[Any]) -> Program | None:
        """The cached program for aligned arrays like these."""
        types = (*map(type, arrays),)
        if (kind := self._kinds.get(types)) is None:
            return None
        key = (self, types, None, *map(kind.signature, arrays))
        program: Program | None = context.state.plans.get(key)
        if program is not None:
            self._last = program
        return program

    def _find(self, layout: Layout, arrays: Sequence[Any], stream: int) -> Program:
        addresses = [*map(layout.kind.address, arrays)]
        placement = layout.placement(addresses)
        types = (*map(type, arrays),)
        key = (self, types, placement, *map(layout.kind.signature, arrays))
        program: Program | None = context.state.plans.get(key)
        if program is None:
            program = layout.plan(arrays, addresses, stream)
            if program.provisional:
                return program
            program = context.state.plans.add(key, program)
        assert program is not None
        if placement is None and layout.kind is not RESIDENTS:  # those must pass their adapter
            self._last, self._kinds[types] = program, layout.kind
        return program

    def _call_checked(
        self, given: Sequence[Any], scalars: Scalars, stream: Any, unload: bool = True
    ) -> Any:
        with self.entered(given, stream) as (program, arrays, handle):
            results = program.run(arrays, scalars, handle)
            if program.kind is RESIDENTS:
                _cuda.stream_synchronize(handle)
                home = arrays[0].home
                for name, array, original in zip(self.operation.names, arrays, given, strict=True):
                    if name in WRITTEN and array is not original:
                        home.unload(array, handle, into=original)
                if unload:
                    results = [home.unload(result, handle) for result in results]
        if len(results) > 1:
            return tuple(results)
        return results[0] if results else given[-1]


@lru_cache(maxsize=256)
def site_for(operation: Operation) -> Site:
    """Equal operations share one site, and so their programs."""
    return Site(operation)


def _load(
    kind: Foreign, names: Sequence[str], arrays: Sequence[Any], stream: int
) -> list[Resident]:
    if streams.is_capturing(stream):
        raise UnsupportedError(
            f"a CUDA graph is being captured, but a call on {kind.title} waits for its result. "
            "Pass torch or CuPy arrays."
        )
    return [
        array if type(array) is Resident else kind.load(name, array, stream, name in WRITTEN)
        for name, array in zip(names, arrays, strict=True)
    ]
