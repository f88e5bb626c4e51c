"""The tasks of a process that runs under the double. Each returns its outcome, or raises."""

import warnings
from contextlib import nullcontext
from typing import NamedTuple
from unittest.mock import patch

from ltbind import LibraryNotFoundError
from ltbind._commands.check.cases import CASES
from ltbind._commands.check.run import is_lacking
from ltbind._commands.check.trial import Trial, Wrong
from ltbind._product.routes.block_scaled import self_check
from ltbind._product.routes.cublaslt import call
from ltbind._product.routes.cublaslt.algorithms import NoAlgorithm
from ltbind._runtime.device import context
from tests.other_cards import double
from tests.stress import seeded

RIGHT, PLANNED, REFUSED = "right", "planned only", "refused"


class CheckCase(NamedTuple):
    """A case of `ltbind check`."""

    card: str
    name: str

    def __call__(self):
        return judged(self.card, self._run)

    def _run(self):
        try:
            CASES[self.name](Trial(self.name))
        except Exception as error:
            if not is_lacking(error):
                raise
            return REFUSED
        return RIGHT

    def __str__(self):
        return f"check {self.name}"


class StressProblem(NamedTuple):
    """It runs on torch tensors, which keep their strides. CuPy would compile for the other card."""

    card: str
    family: str
    seed: int

    def __call__(self):
        return judged(self.card, lambda: seeded.check(self.family, "torch", self.seed))

    def __str__(self):
        return f"{self.family} {self.seed}"


def _excused_self_check():
    """It still runs. Were it to fail for a skipped kernel, no MXFP8 or NVFP4 would be planned."""
    gives_the_sums = self_check.gives_the_sums

    def gives_them_or_skips(*arguments):
        before = double.skipped_launches()
        return gives_the_sums(*arguments) or double.skipped_launches() != before

    return patch.object(self_check, "gives_the_sums", gives_them_or_skips)


def _refusals_as_errors(card):
    """Otherwise another route would hide that the library refuses an MXFP8 or NVFP4 product."""
    if double.CARDS[card].major != 10:  # as 12.x, the double hides these kernels
        return nullcontext()
    add_gemm = call.add_gemm

    def add_or_fail(*arguments, **options):
        try:
            add_gemm(*arguments, **options)
        except NoAlgorithm as refusal:
            if refusal.problem.modes[0].is_micro and not refusal.fault:
                raise RuntimeError(f"cuBLASLt has no algorithm for {refusal}") from None
            raise

    return patch.object(call, "add_gemm", add_or_fail)


def judged(card, run):
    """A wrong number is excused if a kernel was skipped. An error never is."""
    if context.state.device().capability != double.CARDS[card].capability:
        raise RuntimeError(f"the double is not in place: this process sees no {card}")
    double.load_own_kernels()
    before = double.skipped_launches()
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # as of a search whose kernels are skipped
            _excused_self_check(),
            _refusals_as_errors(card),
        ):
            warnings.filterwarnings("error", ".* that ltbind checks it with")  # the self-check's
            outcome = run()
    except LibraryNotFoundError:
        return REFUSED
    except (Wrong, AssertionError):
        if double.skipped_launches() == before:
            raise
        return PLANNED
    return outcome if double.skipped_launches() == before else PLANNED
