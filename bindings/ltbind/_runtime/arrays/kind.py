"""What ltbind needs to know of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ltbind._formats.elements import Element
from ltbind._runtime.arrays.views import Shape, View
from ltbind._runtime.device.context import Device
from ltbind._runtime.device.memory import Allocator

# Given a call's arrays: their addresses if they are like the ones it was made for, or else None.
Matcher = Callable[[Sequence[Any]], list[int] | None]


class Operand(NamedTuple):
    """An array without its address. Strides count elements."""

    dtype: Element
    shape: Shape
    strides: Shape
    device: int | None  # None: wherever the others are
    writable: bool = True
    conjugated: bool = False  # torch leaves these two signs for the reader to apply
    negated: bool = False

    @property
    def view(self) -> View:
        """As if it lay in the first slot, at an aligned address."""
        return View(self.dtype, self.shape, self.strides)


class Result(NamedTuple):
    """An array to allocate. `order` lists its axes from the slowest in memory to the fastest."""

    dtype: Element
    shape: Shape
    order: Shape

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def with_leading(self, leading: Sequence[int]) -> "Result":
        """The same row-major memory, with other sizes before its last."""
        assert self.order == tuple(range(len(self.shape)))
        return Result(self.dtype, (*leading, self.shape[-1]), tuple(range(len(leading) + 1)))

    @property
    def axes(self) -> Shape:
        """The permutation that turns `stored_shape` into `shape`."""
        return tuple(self.order.index(axis) for axis in range(len(self.order)))


class Roles(NamedTuple):
    """What the arrays of a call are for."""

    names: tuple[str, ...] = ()
    written: tuple[int, ...] = ()  # the places of those that the call overwrites
    returned: int = 0  # the place of the one that it returns, if it makes no array

    def returned_of(self, arrays: Sequence[Any], results: Sequence[Any]) -> Any:
        """What a call returns, given the arrays that it has made."""
        if len(results) > 1:
            return tuple(results)
        return results[0] if results else arrays[self.returned]


class AnyRows(NamedTuple):
    """`Kind.matcher` and `Kind.maker` for a dense first array of any leading sizes."""

    matcher: Matcher
    maker: Callable[[Any, int], Any]  # given that array and its row count


class Kind(Allocator, ABC):
    """An array library whose memory the GPU reads in place."""

    title: str
    address: Callable[[Any], int]
    written: Callable[[Any], object] | None = None  # tells the library that an array has changed

    @abstractmethod
    def signature(self, array: Any) -> Hashable:
        """A cheap value that is equal only for arrays with equal descriptions."""

    @abstractmethod
    def describe(self, name: str, array: Any) -> Operand: ...

    @abstractmethod
    def maker(self, result: Result, device: Device) -> Callable[[Any], Any]:
        """A function that allocates the result, given the call's first array."""

    def has_dtype(self, element: Element) -> bool:
        """Whether the library's own functions take arrays of this type."""
        return True

    def is_stand_in(self, array: Any) -> bool:
        """Whether it has a description and no memory, which will do for a rehearsal."""
        return False

    def stand_in(self, result: Result) -> Any:
        raise NotImplementedError

    def stream_reader(self, device: Device) -> Callable[[], int]:
        """A function that gives the library's current stream."""
        return int  # `int()` is 0, the default stream

    def using(self, stream: int, device: Device) -> AbstractContextManager[object]:
        """Make the stream current, so that the library allocates for it."""
        return nullcontext()

    def check(self, roles: Roles, arrays: Sequence[Any]) -> None:
        """Refuse what descriptions do not show, and what may thus differ between equal calls."""

    def check_gradients(self, roles: Roles, arrays: Sequence[Any]) -> None:
        """The part of `check` that concerns autograd."""

    def needs_gradient(self, arrays: Sequence[Any]) -> bool:
        """Whether one of them does, in grad mode or out of it."""
        return False

    def is_in_grad_mode(self) -> bool:
        return False

    def stop_gradients(self, roles: Roles, arrays: Sequence[Any], results: Sequence[Any]) -> None:
        """After a call: make a backward pass fail that would lose a gradient here."""

    def gradient_stopper(self, name: str, array: Any) -> Callable[[Any], None] | None:
        """`stop_gradients` for one result, of calls that read only what was made from `array`."""
        return None

    def version(self, array: Any) -> int | None:
        """A counter of the changes of the array's contents, if the library has one."""
        return None

    def whereabouts(self, array: Any) -> object:
        """A value that differs once this very array stands for other elements."""
        return None

    def watcher(self, arrays: Sequence[Any]) -> Callable[[], bool] | None:
        """A quick test that these very arrays keep their memory and description, and that nothing
        else has changed which `check` looks at. None if the library has none at present."""
        return lambda: True

    def matcher(self, roles: Roles, arrays: Sequence[Any]) -> Matcher:
        """A function that gives the addresses of arrays with the types and signatures of these.

        It raises what `check` would, except that it need not notice memory that was freed, nor
        do `check_gradients`. If one of them needs a gradient, it holds in this grad mode only.
        """
        signature = self.signature
        types, signatures = list(map(type, arrays)), list(map(signature, arrays))

        def matches(others: Sequence[Any]) -> list[int] | None:
            if list(map(type, others)) != types or list(map(signature, others)) != signatures:
                return None
            self.check(roles, others)
            return list(map(self.address, others))

        return matches

    def any_rows(
        self, roles: Roles, arrays: Sequence[Any], result: Result, device: Device
    ) -> AnyRows | None:
        """For calls like this one. None if the library has no quick way to tell them.

        The result has the leading sizes of the first array, and keeps the length of its last axis.
        """
        return None

    def prepare(self, builder: Any) -> None:
        """Plan what must come before and after any operator's steps."""

    def pin(self, array: Any) -> Any:
        """An object that keeps the array's present memory alive."""
        return array


def element_strides(name: str, address: int, strides: Shape, shape: Shape, size: int) -> Shape:
    """Strides in bytes as strides in elements."""
    used = (stride for stride, length in zip(strides, shape, strict=True) if length > 1)
    if address % size or any(stride % size for stride in used):
        raise ValueError(
            f"the address or strides of {name} are not multiples of its element size, "
            f"{size} bytes. Pass a copy."
        )
    return tuple(stride // size for stride in strides)
