"""Steps around the fault `in-place-rounding`, for a product that adds to its own result.

Told on the host that beta is 1, the newest kernels leave the addition to the memory system, which
gets the sums in the result's type. With alpha and beta on the device they read C like any other.
"""

from collections.abc import Sequence

from ltbind import lt
from ltbind._binding.library import faults
from ltbind._binding.library.errors import StatusError
from ltbind._binding.library.hazards import TENSOR_CORE_FAMILY
from ltbind._formats.elements import F32
from ltbind._product.routes.cublaslt.algorithm import DenseAlgorithm
from ltbind._product.routes.cublaslt.algorithms import NoAlgorithm
from ltbind._product.routes.cublaslt.descriptors import ProblemDescriptors
from ltbind._product.routes.cublaslt.device_scalars import DeviceScalar
from ltbind._product.routes.cublaslt.launch import DenseLaunch
from ltbind._product.routes.cublaslt.problem import DenseArrays, DenseProblem
from ltbind._runtime.arrays.views import View
from ltbind._runtime.plan.builder import Builder, Step
from ltbind._runtime.plan.scalars import InC, Scalars, in_c

_NEAR_ONE = 2.0**-23  # a beta within this of 1 may be 1 in float32


def meets_fault(
    builder: Builder, problem: DenseProblem, arrays: DenseArrays, choices: Sequence[DenseAlgorithm]
) -> bool:
    """Whether a call with beta 1 would round its sums before it adds them."""
    is_in_place = arrays.c is not None and builder.is_same(arrays.c, arrays.d)
    if not is_in_place or problem.d.dtype.size != 2 or problem.scalars_on_device:
        return False
    if problem.activation:  # then the memory system cannot add C
        return False
    if problem.has_float16_sums:  # they are in the result's type anyway
        return False
    has_family = any(algorithm.get("id") == TENSOR_CORE_FAMILY for algorithm in choices)
    return has_family and faults.IN_PLACE_ROUNDING.affects(builder.device.capability)


def with_beta_one_apart(
    builder: Builder,
    usual: Step,
    problem: DenseProblem,
    arrays: DenseArrays,
    choices: Sequence[DenseAlgorithm],
    workspace: View,
) -> Step:
    """`usual`, except that calls with beta 1 have their scalars on the device."""
    descriptors = ProblemDescriptors(builder.device, problem._replace(scalars_on_device=True))
    shared = descriptors.shared
    try:
        lt.matmul_algo_check(shared.handle, shared.desc, *descriptors.layouts, choices[0].algo)
    except StatusError:
        raise NoAlgorithm(problem, faults.IN_PLACE_ROUNDING) from None
    alpha_cell = builder.scratch(F32, (1,))
    for_beta_one = _BetaOneLaunch(descriptors, arrays, choices, workspace, alpha_cell).step

    def step(addresses: list[int], stream: int, scalars: Scalars) -> None:
        _, beta = scalars
        if abs(beta - 1) < _NEAR_ONE:
            for_beta_one(addresses, stream, scalars)
        else:
            usual(addresses, stream, scalars)

    return step


class _BetaOneLaunch(DenseLaunch):
    """Its beta is a 1 on the device. Its alpha may need `alpha_cell`."""

    def __init__(
        self,
        descriptors: ProblemDescriptors,
        arrays: DenseArrays,
        choices: Sequence[DenseAlgorithm],
        workspace: View,
        alpha_cell: View,
    ) -> None:
        super().__init__(descriptors, arrays, choices, workspace)
        self._scalar = DeviceScalar(descriptors.device, alpha_cell)

    def _scalars_in_c(self, addresses: list[int], stream: int, scalars: Scalars) -> InC:
        in_c(scalars, F32)  # which raises if they do not fit
        alpha = self._scalar.address(scalars.alpha, addresses, stream)
        return InC(alpha, self._scalar.address(1.0, addresses, stream), None)
