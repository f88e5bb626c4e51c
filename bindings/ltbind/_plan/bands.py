"""One program for a band of row counts, so that a layer need not plan each of them."""

from collections.abc import Callable, Sequence
from copy import copy
from math import prod
from typing import Any

from ltbind._arrays.kind import Matcher, Roles
from ltbind._arrays.views import Shape, round_up
from ltbind._plan.program import Program

# The library's tiles have multiples of 8 rows, so the counts in between need the same tiles.
_WIDTH = 8
FEWEST = 17  # fewer rows are offered other kinds of kernel


def band_of(rows: int) -> range:
    """The row counts that share a program with this one."""
    most = round_up(rows, _WIDTH)
    return range(most - _WIDTH + 1, most + 1)


def number(shape: Shape) -> int:
    """Equal for the inputs of one band."""
    return (prod(shape[:-1]) - 1) // _WIDTH


def shortcut(
    program: Program, roles: Roles, arrays: Sequence[Any]
) -> tuple[Matcher, Program] | None:
    """A test of calls like this one at any row count of its band, and their program."""
    launch, kind, (*leading, k) = program.launch_band, program.kind, arrays[0].shape
    sizes = frozenset(rows * k for rows in band_of(prod(leading)))
    if not (launch and (matches := kind.band_matcher(roles, arrays, sizes))):
        return None
    (result,), address = program.results, program.address
    makers: dict[Shape, tuple[Callable[[Any], Any], int]] = {}

    def run(x: Any, addresses: list[int], stream: int, scalars: Any) -> Any:
        if not (found := makers.get(shape := x.shape)):
            own = result._replace(shape=(*shape[:-1], result.shape[-1]))
            found = makers[shape] = kind.maker(own, program.device), prod(shape[:-1])
        make, rows = found
        out = make(x)
        launch([*addresses, address(out), rows], stream, scalars)
        return out

    banded = copy(program)
    banded.run_band = run
    return matches, banded
