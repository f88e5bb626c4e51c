"""The step that calls `cublasLtMatmul`. It runs at every call, so it is written for host time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ltbind import lt
from ltbind._binding import unchecked
from ltbind._product.routes.cublaslt.algorithm import DenseAlgorithm
from ltbind._product.routes.cublaslt.descriptors import (
    UNKNOWN_ADDRESS,
    ProblemDescriptors,
    RowLayouts,
    new_layout,
)
from ltbind._product.routes.cublaslt.problem import POINTERS, DenseArrays
from ltbind._runtime.arrays.views import View
from ltbind._runtime.plan.scalars import BOTH, UNIT, Applies, InC, Scalars, in_c

_ADDRESS_BYTES = 8


@dataclass(frozen=True, slots=True)
class _DescriptorPointer:
    """An array whose address goes into an attribute of the descriptor."""

    name: str
    attribute: int
    slot: int
    offset: int


@lru_cache(maxsize=256)
def _descriptor_pointer(name: str, slot: int, offset: int) -> _DescriptorPointer:
    """The launches of all row counts share these."""
    attribute = lt.MatmulDescAttribute[POINTERS[name].upper()]
    return _DescriptorPointer(name, int(attribute), slot, offset)


class DenseLaunch:
    """Launches the first of `choices`. One that is offered can still fail: then the next.

    There is one for each row count, so it is small: a closure would take 1 KB more.
    """

    def __init__(
        self,
        descriptors: ProblemDescriptors,
        arrays: DenseArrays,
        choices: Sequence[DenseAlgorithm],
        workspace: View,
        applies: Applies = BOTH,
    ) -> None:
        problem, shared, layouts = descriptors.problem, descriptors.shared, descriptors.layouts
        self._shared, self._layouts = shared, layouts  # they own what is launched with
        self._matmul = shared.matmul
        self._choices = tuple(choices)
        self._applies, self._scalar_dtype = applies, problem.scalar_dtype
        self._unit: Scalars | None = UNIT  # for which `_unit_scalars` are ready
        self._unit_scalars = in_c(UNIT, problem.scalar_dtype)

        # Without c, beta is 0: d stands in for it, or nothing if their types differ.
        passes_c = arrays.c is not None or problem.c == problem.d
        a, b, c, d = arrays.a, arrays.b, arrays.c or arrays.d, arrays.d
        # Flat tuples of plain numbers: asking the views for their addresses takes 0.3 us more.
        self._places = (
            a.slot, a.offset, b.slot, b.offset, c.slot, c.offset, d.slot, d.offset,
            workspace.slot, workspace.offset,
        )  # fmt: skip
        self._constants = (
            int(shared.handle), int(shared.launch_desc),
            int(layouts.a), int(layouts.b), int(layouts.c), int(layouts.d),
            passes_c, workspace.size,
        )  # fmt: skip

        pointers = []
        for pointer in problem.pointers:
            view: View = getattr(arrays, pointer.name)
            pointers.append(_descriptor_pointer(pointer.name, view.slot, view.offset))
        self._pointers = tuple(pointers)

    @property
    def step(self) -> Callable[..., None]:
        """A `Step`, which takes the layouts of another row count too."""
        return self._write_pointers_and_launch if self._pointers else self._launch

    def _launch(
        self, addresses: list[int], stream: int, scalars: Scalars, rows: RowLayouts | None = None
    ) -> None:
        """Call the library, whose A is our b."""
        (
            a_slot, a_offset, b_slot, b_offset, c_slot, c_offset, d_slot, d_offset,
            workspace_slot, workspace_offset,
        ) = self._places  # fmt: skip
        (
            handle, desc,
            layout_a, layout_b, layout_c, layout_d,
            passes_c, workspace_size,
        ) = self._constants  # fmt: skip
        if rows is not None:
            layout_a = rows.address_of_a
            layout_c = layout_d = rows.address_of_d
        if scalars is self._unit:  # which spares the look-up in `in_c`, and 0.17 us
            alpha, beta, _keeps_them_alive = self._unit_scalars
        else:
            alpha, beta, _keeps_them_alive = self._scalars_in_c(addresses, stream, scalars)
        choices = self._choices
        arguments = (
            handle, desc,
            alpha,
            addresses[b_slot] + b_offset, layout_b,
            addresses[a_slot] + a_offset, layout_a,
            beta,
            addresses[c_slot] + c_offset if passes_c else 0, layout_c,
            addresses[d_slot] + d_offset, layout_d,
            choices[0].address,
            addresses[workspace_slot] + workspace_offset if workspace_size else 0, workspace_size,
            stream,
        )  # fmt: skip
        if status := self._matmul(*arguments):
            if status == lt.Status.NOT_SUPPORTED and len(choices) > 1:
                self._choices = choices[1:]
                self._launch(addresses, stream, scalars, rows)
            else:
                unchecked.cublaslt.check("cublasLtMatmul", status, arguments)

    def _scalars_in_c(self, addresses: list[int], stream: int, scalars: Scalars) -> InC:
        """Where the library finds alpha and beta. A subclass may put them on the device."""
        return in_c(scalars, self._scalar_dtype, self._applies)

    def _write_pointers_and_launch(
        self, addresses: list[int], stream: int, scalars: Scalars, rows: RowLayouts | None = None
    ) -> None:
        """Only an address that has changed is written, which spares a call of the library."""
        shared = self._shared
        written = shared.written_addresses
        with shared.lock:
            for pointer in self._pointers:
                address = addresses[pointer.slot] + pointer.offset
                if written[pointer.name] != address:
                    written[pointer.name] = UNKNOWN_ADDRESS  # an interrupt may come before the end
                    cell = shared.address_cell
                    cell[0] = address
                    if status := shared.set_attribute(pointer.attribute, cell, _ADDRESS_BYTES):
                        unchecked.cublaslt.check("cublasLtMatmulDescSetAttribute", status)
                    written[pointer.name] = address
            self._launch(addresses, stream, scalars, rows)


class BandLaunch(DenseLaunch):
    """For any row count that its algorithm takes. Each count gets layouts of its own."""

    def __init__(
        self,
        descriptors: ProblemDescriptors,
        arrays: DenseArrays,
        choices: Sequence[DenseAlgorithm],
        workspace: View,
    ) -> None:
        super().__init__(descriptors, arrays, choices, workspace)
        self.descriptors = descriptors
        self._device, self._problem = descriptors.device, descriptors.problem
        self._step = self.step
        self._rows_slot = arrays.d.slot + 1  # bands.py puts the row count after the addresses
        self._layouts_by_rows = descriptors.shared.layouts_by_rows
        own = RowLayouts.of(descriptors.layouts.a, descriptors.layouts.d)
        self._layouts_by_rows.add(self._problem.m, own)

    def band_step(self, addresses: list[int], stream: int, scalars: Scalars) -> None:
        rows = addresses[self._rows_slot]
        layouts = self._layouts_by_rows.get(rows) or self._add_layouts(rows)
        self._step(addresses, stream, scalars, layouts)

    def layouts_for(self, rows: int) -> RowLayouts:
        return self._layouts_by_rows.get(rows) or self._add_layouts(rows)

    def _add_layouts(self, rows: int) -> RowLayouts:
        a = new_layout(self._device, self._problem.a, rows, self._problem.k)
        d = new_layout(self._device, self._problem.d, rows, self._problem.n)
        return self._layouts_by_rows.add(rows, RowLayouts.of(a, d))
