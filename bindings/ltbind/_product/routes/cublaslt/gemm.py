"""Plans one call of `cublasLtMatmul`: its algorithm, its step, and the ways around faults."""

import os
import warnings
from functools import partial
from typing import NamedTuple

from ltbind import lt
from ltbind._binding.library import faults
from ltbind._binding.library.configurations import Config
from ltbind._binding.library.hazards import TENSOR_CORE_FAMILY
from ltbind._binding.library.loading import Version, dotted
from ltbind._formats.activations import Activation
from ltbind._formats.elements import F32, Element
from ltbind._formats.scalings import Modes
from ltbind._product.options import ProductOptions
from ltbind._product.routes.cublaslt import bands, in_place
from ltbind._product.routes.cublaslt.algorithm import DenseAlgorithm
from ltbind._product.routes.cublaslt.algorithms import NoAlgorithm, SoundAlgorithms
from ltbind._product.routes.cublaslt.descriptors import (
    ProblemDescriptors,
    is_marked_for_the_heuristic,
)
from ltbind._product.routes.cublaslt.device_scalars import DeviceAlphaLaunch
from ltbind._product.routes.cublaslt.launch import BandLaunch, DenseLaunch
from ltbind._product.routes.cublaslt.pieces import is_huge, pieces
from ltbind._product.routes.cublaslt.problem import DenseArrays, DenseProblem
from ltbind._product.routes.cublaslt.search import tuned_algorithm
from ltbind._runtime.device import streams
from ltbind._runtime.device.context import Device
from ltbind._runtime.plan import caches
from ltbind._runtime.plan.builder import NO_WORKSPACE, Builder, Step
from ltbind._runtime.plan.scalars import Applies, Scalars

_TINY_ALPHA = 1e-37  # a smaller one may count as 0


class PreparedProblem:
    """The descriptors and algorithms of one problem, shared by all programs that have it."""

    def __init__(self, descriptors: ProblemDescriptors) -> None:
        self.descriptors = descriptors
        self.algorithms = SoundAlgorithms(descriptors)
        self._tuned: DenseAlgorithm | None = None

    def tuned(
        self, builder: Builder, arrays: DenseArrays, options: ProductOptions
    ) -> DenseAlgorithm | None:
        if self._tuned is None:
            self._tuned = tuned_algorithm(
                builder, self.descriptors, self.algorithms, arrays, options
            )
        return self._tuned

    def with_stand_ins(self, chosen: DenseAlgorithm) -> list[DenseAlgorithm]:
        """It, and those that can take its place and its workspace if it fails to launch."""
        stand_ins = [
            algorithm
            for algorithm in self.algorithms.offered
            if algorithm is not chosen and algorithm.workspace <= chosen.workspace
        ]
        return [chosen, *stand_ins]


_PREPARED: caches.Cache[tuple[Device, DenseProblem], PreparedProblem] = caches.DENSE


class _AlgorithmNote(NamedTuple):
    """For `explain()`. Few programs are asked, so the text is made only then."""

    problem: DenseProblem
    config: Config
    workspace: int
    is_tuned: bool
    release: Version

    def __str__(self) -> str:
        config = " ".join(f"{field}={value}" for field, value in self.config.items())
        return (
            f"cuBLASLt {dotted(self.release)}: {self.problem}\n"
            f"Algorithm ({'tuned' if self.is_tuned else 'heuristic'}): {config}, "
            f"workspace {self.workspace:,} bytes."
        )


def add_gemm(
    builder: Builder,
    arrays: DenseArrays,
    options: ProductOptions,
    *,
    activation: Activation | None,
    modes: Modes,
    c_dtype: Element,
    applies: Applies,
    banded: bool = False,
) -> None:
    """Plan `arrays.d`. Raises NoAlgorithm if the library cannot compute it.

    `banded` says that this is the whole program, as it would be at other row counts.
    """
    if is_huge(arrays.a, arrays.b, arrays.c, arrays.d):
        builder.avoided.append(faults.HUGE_SPANS)
    for piece in pieces(arrays, modes):
        problem = DenseProblem.of(
            piece,
            options,
            activation=activation,
            modes=modes,
            c_dtype=c_dtype,
            workspace_limit=options.workspace(builder.device),
        )
        _add_call(builder, problem, piece, options, applies=applies, banded=banded)


def _add_call(
    builder: Builder,
    problem: DenseProblem,
    arrays: DenseArrays,
    options: ProductOptions,
    *,
    applies: Applies,
    banded: bool,
) -> None:
    """Choose the algorithm for one call, and add its step."""
    prepared = _prepared(builder, problem)
    tuned = prepared.tuned(builder, arrays, options) if options.tune else None
    chosen = tuned or prepared.algorithms.default
    choices = prepared.with_stand_ins(chosen)
    banded = banded and not _would_break_capture(builder)
    for_band = _workspace_for_band(builder, problem, chosen) if banded else None
    workspace = builder.workspace(chosen.workspace if for_band is None else for_band)

    step: Step
    if for_band is not None:
        launch = BandLaunch(prepared.descriptors, arrays, choices, workspace)
        builder.generalisation = _band(prepared, launch, for_band)
        step = launch.step
    elif arrays.alpha:
        beta_cell = builder.scratch(F32, (1,))
        step = DeviceAlphaLaunch(prepared.descriptors, arrays, choices, workspace, beta_cell).step
        if faults.EARLY_SCALARS.affects(builder.device.capability):
            builder.avoided.append(faults.EARLY_SCALARS)
    else:
        step = DenseLaunch(prepared.descriptors, arrays, choices, workspace, applies).step

    builder.avoided += prepared.algorithms.avoided
    adds_in_place = in_place.meets_fault(builder, problem, arrays, choices)
    if adds_in_place:
        step = in_place.with_beta_one_apart(builder, step, problem, arrays, choices, workspace)
        builder.avoided.append(faults.IN_PLACE_ROUNDING)
    if any(map(prepared.algorithms.fails_at_zero_alpha, choices)):
        step = _with_zero_alpha_apart(step, prepared, arrays, applies)
        builder.avoided.append(faults.ZERO_ALPHA)
    if _ignores_tf32_override(prepared):
        builder.avoided.append(faults.TF32_OVERRIDE)
    if is_marked_for_the_heuristic(problem, builder.device):
        builder.avoided.append(faults.MXFP8_HEURISTIC)
    _warn_of_tensor_memory(builder.device, chosen)

    note = _AlgorithmNote(
        problem,
        chosen.config,
        chosen.workspace,
        is_tuned=tuned is not None,
        release=lt.library.version,
    )
    builder.add(step, note)
    if not (adds_in_place or arrays.alpha):  # which may call the driver too
        builder.library_steps.append(step)


def _prepared(builder: Builder, problem: DenseProblem) -> PreparedProblem:
    """From the cache, if it is there. Only `strict` puts up with a slow algorithm."""
    prepared = _PREPARED.once((builder.device, problem), partial(_prepare, builder, problem))
    if fault := prepared.algorithms.slowed_by:
        if not builder.strict:
            raise NoAlgorithm(problem, fault)
        prepared.algorithms.accept_slow()
    return prepared


def _workspace_for_band(
    builder: Builder, problem: DenseProblem, chosen: DenseAlgorithm
) -> int | None:
    """What the algorithm needs in the problem's band, if it takes the fewest rows and the most."""
    band, needed = bands.band_of(problem.m), chosen.workspace
    for rows in {band[0], band[-1]} - {problem.m}:
        checked = ProblemDescriptors(builder.device, problem.with_rows(rows)).asker.check(
            chosen.algo
        )
        if not checked:
            return None
        needed = max(needed, checked.workspace_size)
    return needed if needed <= problem.workspace_limit else None


def _band(prepared: PreparedProblem, launch: BandLaunch, workspace: int) -> bands.Band | None:
    problem, algorithms = prepared.descriptors.problem, prepared.algorithms
    heuristic = bands.Heuristic(launch, algorithms.source.preference(problem))
    answer, chosen = heuristic.answer(problem.m), algorithms.default
    if answer is None:
        return None
    runs_answer = chosen is algorithms.first_offered and chosen.algo.to_bytes() == answer.algorithm
    return bands.Band(heuristic, answer, runs_answer, launch.band_step, workspace)


def _prepare(builder: Builder, problem: DenseProblem) -> PreparedProblem:
    if _would_break_capture(builder):
        cure = "Make this call once before the capture, or use a non-blocking stream"
        raise faults.CAPTURED_HEURISTIC.refusal(cure)
    return PreparedProblem(ProblemDescriptors(builder.device, problem))


def _would_break_capture(builder: Builder) -> bool:
    """Whether asking the heuristic would."""
    has_fault = builder.capturing and faults.CAPTURED_HEURISTIC.affects(builder.device.capability)
    return has_fault and streams.blocks(builder.stream)


def _with_zero_alpha_apart(
    usual: Step, prepared: PreparedProblem, arrays: DenseArrays, applies: Applies
) -> Step:
    """`usual`, except that another algorithm takes the calls with alpha 0."""
    algorithm = prepared.algorithms.for_zero_alpha
    if algorithm is None or arrays.alpha:  # the host does not know an alpha on the device
        raise NoAlgorithm(prepared.descriptors.problem, faults.ZERO_ALPHA)
    for_zero = DenseLaunch(prepared.descriptors, arrays, [algorithm], NO_WORKSPACE, applies).step

    def step(addresses: list[int], stream: int, scalars: Scalars) -> None:
        alpha, _ = scalars
        if abs(alpha) < _TINY_ALPHA:
            for_zero(addresses, stream, scalars)
        else:
            usual(addresses, stream, scalars)

    return step


def _ignores_tf32_override(prepared: PreparedProblem) -> bool:
    """Whether the variable is set, and the pedantic compute type keeps it from taking effect."""
    is_pedantic = prepared.descriptors.shared.compute_type is lt.ComputeType.COMPUTE_32F_PEDANTIC
    return is_pedantic and os.environ.get("NVIDIA_TF32_OVERRIDE", "0") != "0"


def _warn_of_tensor_memory(device: Device, chosen: DenseAlgorithm) -> None:
    """This fault has no way round."""
    fault = faults.TENSOR_MEMORY
    if fault.affects(device.capability) and chosen.get("id") == TENSOR_CORE_FAMILY:
        warnings.warn(fault.describe(), RuntimeWarning, stacklevel=1)
