"""Has cuBLASLt multiply a small exact problem, before it gets a caller's MXFP8 or NVFP4.

The route rests on NVIDIA's documentation of the scales' layout. The problem crosses the edges of
their tiles in every direction, and goes through the same steps as any other. Its operands have
gaps, which the library must not expect in their scales.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ltbind import lt
from ltbind._binding.library.errors import StatusError
from ltbind._binding.library.loading import dotted
from ltbind._binding.marshal import warn
from ltbind._formats.elements import BF16, E2M1, E4M3, F32, U8, Element
from ltbind._formats.encodings import Encoding
from ltbind._formats.scalings import NV, Scaling
from ltbind._kernels.epilogue import NO_EPILOGUE
from ltbind._kernels.factor import Factor
from ltbind._product.options import ProductOptions
from ltbind._product.product import Product
from ltbind._product.route import Platform, Reason
from ltbind._product.routes.cublaslt import microscaled
from ltbind._product.routes.cublaslt.algorithms import NoAlgorithm
from ltbind._product.routes.cublaslt.lower import add_calls
from ltbind._runtime.arrays.views import View, dense_strides, round_up
from ltbind._runtime.device import memory, rehearsal, scratch, streams
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.program import in_order
from ltbind._runtime.plan.scalars import UNIT

_M, _N = 169, 192
_K_OF_MXFP8, _K_OF_NVFP4 = 176, 160  # the last tile is not full, nor is MXFP8's last block
_GAP = 128  # bytes after an operand's row, and rows after its matrix: a tile or more of each
_IN_GAPS = 0x7F  # a NaN in e4m3, and ±6 in e2m1
_WHOLE_SCALE = 0.25  # of each NVFP4 operand
_OPTIONS = ProductOptions(workspace_limit=1 << 20)
_UNWRITTEN = 0xFFFF  # a NaN
_NO_MEMORY = ("OUT_OF_MEMORY", "ALLOC_FAILED")  # statuses that say nothing about the product


class Verdict(NamedTuple):
    doubt: Reason | None = None  # why the library is not to be used
    is_wrong: bool = False  # it ran and failed, and did not only decline
    # It is never freed, since that may wait for the whole GPU, which breaks a capture.
    block: memory.Allocation | None = None


def doubt(builder: Builder, mode: Scaling, *, is_batch: bool) -> Reason | None:
    """Why cuBLASLt must not multiply this format here. A batch has a problem of its own."""
    return _verdict(builder, mode, batch=1).doubt or (
        _verdict(builder, mode, batch=2).doubt if is_batch else None
    )


def _verdict(builder: Builder, mode: Scaling, *, batch: int) -> Verdict:
    """The first thread to ask runs the problem, and the others wait for it."""
    device, key = builder.device, (Verdict, lt.library.version, mode, batch)
    if rehearsal.listed.get() is not None and not device.has(key):
        return _run(builder, _Problem(mode, batch), only_plans=True)

    def judge() -> Verdict:
        verdict = _run(builder, _Problem(mode, batch))
        if verdict.doubt and verdict.is_wrong:
            warn.at_caller(
                f"On the {device.name}, {verdict.doubt.why}. ltbind's own kernels take its place, "
                f"which is right but slower. {verdict.doubt.cure}."
            )
        return verdict

    return device.once(key, judge)


class _Problem:
    """Its arrays as bits, in the order of their slots. No sum has more than 14 bits."""

    def __init__(self, mode: Scaling, batch: int) -> None:
        self.mode, self.batch = mode, batch
        self.arrays: list[NDArray[Any]] = []
        self._random = np.random.default_rng(0)
        a, a_values = self._factor("a", _M)
        b, b_values = self._factor("b", _N)
        d = self._view(np.full((batch, _M, _N), _UNWRITTEN, np.uint16), BF16)
        self.product = Product(a, b, d, NO_EPILOGUE, _OPTIONS)
        # Not `@`, which would wake the threads of the host's BLAS for so little.
        self._expected = np.einsum("bmk,bnk->bmn", a_values, b_values)

    def is_solved_by(self, result: NDArray[np.uint8]) -> bool:
        """Whether these bytes are the sums, rounded once."""
        found = (result.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        with np.errstate(invalid="ignore"):
            errors = np.abs(found - self._expected.ravel())
        return bool((errors <= np.abs(self._expected.ravel()) * 2.0**-8).all())

    def _factor(self, name: str, rows: int) -> tuple[Factor, NDArray[Any]]:
        """Values of ±1 and ±2 with scales of 1, 2 and 4, and the numbers that they stand for."""
        mode, element = self.mode, E2M1 if self.mode is NV else E4M3
        shape = (self.batch, rows, _K_OF_NVFP4 if mode is NV else _K_OF_MXFP8)
        signs, exponents = self._random.integers(2, size=(2, *shape))
        of_scales = self._random.integers(3, size=mode.shape(shape))
        spread = of_scales.repeat(mode.block.k, axis=2)[..., : shape[2]]
        values = (1 - 2 * signs) * 2.0 ** (exponents + spread)

        bits = _power_of_two(exponents, element) | (signs << element.bits - 1).astype(np.uint8)
        if mode is NV:
            stored = self._view_with_gaps(microscaled.packed(bits), U8)
        else:
            stored = self._view_with_gaps(bits, E4M3)
        scales = [self._view(_power_of_two(of_scales, mode.element), mode.element)]
        if mode is NV:
            scales.append(self._view(np.full((1, 1, 1), _WHOLE_SCALE, np.float32), F32))
            values *= _WHOLE_SCALE
        return Factor(stored, Encoding.of(element, mode), (*scales,), name), values

    def _view_with_gaps(self, array: NDArray[np.uint8], dtype: Element) -> View:
        larger = np.pad(array, ((0, 0), (0, _GAP), (0, _GAP)), constant_values=_IN_GAPS)
        return self._view(larger, dtype).corner(array.shape)

    def _view(self, array: NDArray[Any], dtype: Element) -> View:
        self.arrays.append(np.ascontiguousarray(array))
        return View(dtype, array.shape, dense_strides(array.shape), slot=len(self.arrays) - 1)


def _power_of_two(exponents: NDArray[Any], dtype: Element) -> NDArray[np.uint8]:
    return np.asarray(dtype.one + (exponents << dtype.mantissa_bits), np.uint8)


def _run(builder: Builder, problem: _Problem, *, only_plans: bool = False) -> Verdict:
    """A rehearsal `only_plans`, which lists the kernels that the first real call will need."""
    library = f"cuBLASLt {dotted(lt.library.version)}"
    kind = "batch" if problem.batch > 1 else "product"
    subject = f"a small {microscaled.title(problem.mode)} {kind} that ltbind checks it with"
    failed = partial(Reason, cure="Try another release of cuBLAS")
    trial = builder.for_trial({})
    trial.capturing = builder.capturing  # some releases' heuristic would break the capture
    try:
        add_calls(trial, Platform(builder.device.capability, lt.library), problem.product)
    except NoAlgorithm:
        return Verdict(failed(f"{library} has no algorithm for {subject}"))
    trial.conclude()
    if only_plans:
        return Verdict()

    sizes = [round_up(array.nbytes, scratch.ALIGNMENT) for array in problem.arrays]
    block = memory.Allocation(builder.device, sum(sizes) + trial.scratch_size)
    addresses = [block.address + sum(sizes[:slot]) for slot in range(len(sizes) + 1)]
    try:
        is_right = gives_the_sums(trial, problem, addresses)
    except StatusError as error:
        status = getattr(error.status, "name", error.status)
        if status in _NO_MEMORY:
            raise
        why = f"{library} failed with {status} on {subject}"
        return Verdict(failed(why), is_wrong=True, block=block)
    if is_right:
        return Verdict(block=block)
    return Verdict(
        failed(f"{library} gave a wrong result for {subject}"), is_wrong=True, block=block
    )


def gives_the_sums(trial: Builder, problem: _Problem, addresses: list[int]) -> bool:
    """It runs on a stream of its own, since the caller's may be capturing."""
    stream, d = streams.Stream(trial.device), problem.product.d
    for address, array in zip(addresses, problem.arrays, strict=False):  # the last is the scratch
        memory.upload(address, array, stream.handle)
    in_order(trial.steps)(addresses, stream.handle, UNIT)
    return problem.is_solved_by(memory.download(d.address(addresses), d.span.last, stream.handle))
