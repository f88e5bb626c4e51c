"""The step that calls `cublasLtMatmul`."""

import threading
from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import Any

from ltbind import lt
from ltbind._arrays.views import View
from ltbind._generated.cublaslt_api import _calls as calls
from ltbind._matmul.dense.algorithm import Algorithm
from ltbind._matmul.dense.native import Descriptors, new_layout
from ltbind._matmul.dense.problem import POINTERS, Arrays
from ltbind._plan.builder import Step
from ltbind._plan.scalars import BOTH, UNIT, Applies, Scalars, in_c

_COLUMNS = int(lt.MatrixLayoutAttribute.COLS)  # the library's columns are our rows


class Launch:
    """Launches the first of `choices`. One that is offered can still fail: then the next.

    There is one for each row count, so it is small: a closure would take 1 KB more.
    """

    def __init__(
        self,
        descriptors: Descriptors,
        arrays: Arrays,
        choices: Sequence[Algorithm],
        workspace: View,
        applies: Applies = BOTH,
    ) -> None:
        p, family = descriptors.problem, descriptors.family
        self._family, self._layouts = family, descriptors.layouts  # they own what is launched with
        self._choices, self._applies = tuple(choices), applies
        self._dtype, self._unit = p.scalar_dtype, in_c(UNIT, p.scalar_dtype)
        # Without c, beta is 0: d stands in for it, or nothing if their types differ.
        has_c, size = bool(arrays.c) or p.c == p.d, workspace.size
        views = (arrays.a, arrays.b, arrays.c or arrays.d, arrays.d, workspace)
        self._places = tuple(x for view in views for x in (view.slot, view.offset))
        handles: tuple[Any, ...] = (family.handle, family.launch_desc, *descriptors.layouts)
        self._fixed = (*map(int, handles), has_c, size)
        self._pointers = tuple(
            _pointer(name, view.slot, view.offset)
            for name in family.held
            for view in [getattr(arrays, name)]
        )
        self._matmul = family.matmul

    @property
    def step(self) -> Step:
        return self._write_pointers_and_launch if self._pointers else self._launch

    def _launch(self, at: list[int], stream: int, scalars: Scalars) -> None:
        a, a_at, b, b_at, c, c_at, d, d_at, w, w_at = self._places
        handle, desc, layout_b, layout_a, layout_c, layout_d, has_c, size = self._fixed
        numbers = self._unit if scalars is UNIT else in_c(scalars, self._dtype, self._applies)
        alpha, beta, _memory = numbers
        choices = self._choices
        arguments = (
            handle, desc, alpha, at[b] + b_at, layout_b, at[a] + a_at, layout_a,
            beta, has_c and at[c] + c_at, layout_c, at[d] + d_at, layout_d,
            choices[0].address, size and at[w] + w_at, size, stream,
        )  # fmt: skip
        if status := self._matmul(*arguments):
            if status != lt.Status.NOT_SUPPORTED or len(choices) == 1:
                return calls.check("cublasLtMatmul", status, arguments)
            self._choices = choices[1:]
            self._launch(at, stream, scalars)

    def _write_pointers_and_launch(self, at: list[int], stream: int, scalars: Scalars) -> None:
        family = self._family
        held, cell = family.held, family.cell
        with family.lock:
            for name, attribute, slot, offset in self._pointers:
                if held[name] != (address := at[slot] + offset):
                    held[name], cell[0] = 0, address  # an interrupt may come before the end
                    if status := family.write(attribute, cell, 8):
                        calls.check("cublasLtMatmulDescSetAttribute", status)
                    held[name] = address
            self._launch(at, stream, scalars)


class BandLaunch(Launch):
    """For any row count of a band. It has layouts of its own, and rewrites their sizes."""

    def __init__(
        self, most: Descriptors, arrays: Arrays, choices: Sequence[Algorithm], workspace: View
    ) -> None:
        p, own = most.problem, copy(most)
        a, d = (new_layout(most.device, x, p.m, size, 1) for x, size in ((p.a, p.k), (p.d, p.n)))
        own.layouts = most.layouts[0], a, d, d
        super().__init__(own, arrays, choices, workspace)
        self._resized = [lt.ffi.cast("cublasLtMatrixLayout_t", int(x)) for x in (a, d)]
        self._rows, self._lock, self._usual = p.m, threading.Lock(), self.step
        self._cell, self._set = lt.ffi.new("uint64_t *"), lt.raw.cublasLtMatrixLayoutSetAttribute
        self._rows_slot = arrays.d.slot + 1  # bands.py puts the row count after the addresses

    def band_step(self, at: list[int], stream: int, scalars: Scalars, rows: int = 0) -> None:
        rows = rows or at[self._rows_slot]
        with self._lock:
            if rows != self._rows:
                self._rows, self._cell[0] = 0, rows  # an interrupt may come before the end
                for layout in self._resized:
                    if status := self._set(layout, _COLUMNS, self._cell, 8):
                        calls.check("cublasLtMatrixLayoutSetAttribute", status)
                self._rows = rows
            self._usual(at, stream, scalars)


@lru_cache(maxsize=256)
def _pointer(name: str, slot: int, offset: int) -> tuple[str, int, int, int]:
    return name, int(lt.MatmulDescAttribute[POINTERS[name].upper()]), slot, offset
