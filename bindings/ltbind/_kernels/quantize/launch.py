"""Launches quantize.cu and quantize_transposed.cu, which quantise along one axis."""

from enum import Enum, auto
from math import prod
from typing import NamedTuple

from ltbind._binding.library.errors import UnsupportedError
from ltbind._formats.elements import E4M3, E5M2, F32, I8, I32, Element
from ltbind._formats.encodings import Encoding, Encodings
from ltbind._formats.scalings import SQUARES, TENSOR, VECTOR, Block, Scaling
from ltbind._kernels.finish.launch import convert
from ltbind._kernels.quantize.tiling import QuantizerLaunch, choose_launch, is_small_tensor
from ltbind._runtime.arrays.views import Shape, View
from ltbind._runtime.jit.launch import Defines, Kernel
from ltbind._runtime.jit.parameters import parameters_of
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder

_MOST_WHOLE_TILES = 32  # that each block measures for itself

# The types of values, each with the enumerator of include/quantize.cuh that has its largest.
_LARGEST = {E4M3: "LARGEST_E4M3", E5M2: "LARGEST_E5M2", I8: "LARGEST_I8"}
# A block of one row may have any width that is a power of two, in whole runs.
_ANY_STRIPS = tuple(Scaling(Block(1, 1 << power), F32) for power in range(3, 11))
ENCODINGS = Encodings(
    tuple(_LARGEST), (TENSOR, VECTOR, SQUARES, *_ANY_STRIPS), scale_elements=(F32,)
)


class Phase(Enum):
    """Where a launch takes its scales from. tiles.cuh and micro.cuh describe each."""

    OWN = auto()
    MEASURE = auto()
    MEASURED = auto()
    WHOLE = auto()
    GIVEN = auto()
    PRESET = auto()


class Prologue(NamedTuple):
    """What the quantiser of a layer's input does on the side, for the product that follows."""

    lets_next_start: bool = False  # at few rows our kernels gain from that; the library's do not
    narrow_scales: View | None = None  # dense, and to be converted into `wide_scales`
    wide_scales: View | None = None

    @property
    def arrays(self) -> dict[str, View | None]:
        return {"narrow_scales": self.narrow_scales, "wide_scales": self.wide_scales}

    @property
    def constants(self) -> dict[str, int]:
        found: dict[str, int] = {"lets_next_start": self.lets_next_start}
        if scales := self.narrow_scales:
            found |= {"narrow_code": scales.dtype.code, "scale_count": scales.size}
        return found


NO_PROLOGUE = Prologue()


def check_encoding(encoding: Encoding) -> None:
    if not ENCODINGS.takes(encoding):
        raise UnsupportedError(f"ltbind has no kernel that quantises to {encoding}")


def type_defines(x: Element, values: Element) -> Defines:
    """The macros for the types, in each of the quantiser's kernels."""
    enumerators = parameters_of("_kernels/quantize/quantize.cu", "quantize").enumerators
    assert enumerators[_LARGEST[values]] == values.largest, f"the kernels scale {values} otherwise"
    return {"X_CODE": x.code, "VALUE_CODE": values.code}


def load_defines(builder: Builder, x: View, values: View) -> Defines:
    """The macros of holding.cuh."""
    return {"X_CODE": x.dtype.code, "VALUES_FIT": int(2 * values.size <= builder.device.l2_size)}


def add_measurement(builder: Builder, x: View) -> View:
    """The bits of the largest finite magnitude in `x[batch, rows, k]`, which is not empty."""
    x = x.reshape((1, 1, x.size)) or x
    launch = choose_launch(x, TENSOR, builder.device.sm_count, measures=True)
    largest = builder.scratch(I32, (1,))
    builder.memset(largest, 0)
    # As for FP8, whose scale is of finite values only. This phase writes no values.
    defines = launch.defines | type_defines(x.dtype, E4M3)
    defines |= {"VALUES_FIT": 0, "PHASE": Phase.MEASURE.name}
    kernel = Kernel(builder.device, launch.file, launch.kernel, defines)
    constants = launch.constants | Prologue(lets_next_start=True).constants
    builder.add(kernel.step(launch.blocks, launch.threads, {"x": x, "largest": largest}, constants))
    return largest


def add_scale_of_nothing(builder: Builder, scale: View | None, given: View | None) -> None:
    """For an empty x: the given scale, or else 1."""
    if scale and given:
        convert(builder, scale, given.broadcast(scale.shape))
    elif scale:
        elementwise.fill(builder, scale, F32.one)


def add_quantizer(
    builder: Builder,
    x: View,
    values: View,
    mode: Scaling,
    scale: View | None,
    given: View | None,
    prologue: Prologue = NO_PROLOGUE,
) -> None:
    """Quantise `x[..., rows, k]` into the dense `values`, by the `given` scale or a measured one.

    `scale` receives it in float32, and for int8 a NaN where x is not finite. Both have the axes of
    x, and `given` may broadcast.
    """
    check_encoding(Encoding(values.dtype, (mode,)))
    if not x.size:
        add_scale_of_nothing(builder, scale, given)
        return

    *batch_shape, rows, k = x.shape if len(x.shape) >= 2 else (1, *x.shape)
    shape = (prod(batch_shape), rows, k)
    one_row = x.reshape((1, 1, x.size)) if mode is TENSOR else None
    x = one_row or reshaped(builder, x, shape)
    scale_shape = mode.shape(shape)
    if given:
        if mode is not TENSOR:
            given = given.broadcast((*batch_shape, *scale_shape[1:]))
        given = reshaped(builder, given, scale_shape)
    if scale:
        scale = scale.regroup(scale_shape)
    _add_launches(builder, x, values, mode, scale, given, prologue)


def _add_launches(
    builder: Builder,
    x: View,
    values: View,
    mode: Scaling,
    scale: View | None,
    given: View | None,
    prologue: Prologue,
) -> None:
    """The same for an x that is not empty, where x and the scales have three axes."""
    # An int8 tile measures even beside a given scale, which it may have to make NaN.
    measures = not given or values.dtype is I8
    launch = choose_launch(x, mode, builder.device.sm_count, measures=measures)
    phases = _phases(x, mode, launch, is_given=bool(given), measures=measures)
    largest = None
    if Phase.PRESET in phases:
        assert scale and given
        convert(builder, scale, given)
    elif Phase.MEASURE in phases:
        largest = builder.scratch(I32, mode.shape(x.shape))
        builder.memset(largest, 0)

    source = given or largest
    arrays = {"x": x, "values": values, "scales": scale, "given": given, "largest": largest}
    constants = launch.constants | {
        "scale_stride": scale.steps if scale else (0, 0, 0),
        "source_stride": source.steps if source else (0, 0, 0),
        "given_code": given.dtype.code if given else 0,
    }
    defines = launch.defines | type_defines(x.dtype, values.dtype)
    defines |= load_defines(builder, x, values)
    for phase in phases:
        own = Prologue(lets_next_start=True) if phase is Phase.MEASURE else prologue
        kernel = Kernel(builder.device, launch.file, launch.kernel, defines | {"PHASE": phase.name})
        builder.add(
            kernel.step(
                launch.blocks, launch.threads, arrays | own.arrays, constants | own.constants
            )
        )


def _phases(
    x: View, mode: Scaling, launch: QuantizerLaunch, *, is_given: bool, measures: bool
) -> list[Phase]:
    """One for each launch."""
    tiles_share_scales = launch.grid.shape != mode.shape(x.shape)
    if is_given:
        return [Phase.PRESET if measures and tiles_share_scales else Phase.GIVEN]
    if not tiles_share_scales:
        return [Phase.OWN]
    if is_small_tensor(x, mode) and launch.grid.size <= _MOST_WHOLE_TILES:
        return [Phase.WHOLE]
    return [Phase.MEASURE, Phase.MEASURED]


def reshaped(builder: Builder, view: View, shape: Shape) -> View:
    """Through a copy, if it needs one."""
    if reshaped := view.reshape(shape):
        return reshaped
    copy = builder.scratch(view.dtype, view.shape)
    elementwise.copy(builder, copy, view)
    return copy.regroup(shape)
