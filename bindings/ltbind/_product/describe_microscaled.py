"""The rules for operands in the modes "1x32" and "1x16": MXFP8, MXFP4 and NVFP4."""

from ltbind._formats.elements import E2M1, E2M1_PAIRS, SCALES, U8, Element, listed
from ltbind._formats.encodings import MICRO_ELEMENTS
from ltbind._formats.scalings import NV, TENSOR, VECTOR, Scaling
from ltbind._runtime.arrays.views import Shape, View

ONLY_THE_WHOLE = (
    "in mode '1x16' only the one float32 can be given. The blocks' scales are always measured."
)


def whole_of(name: str) -> str:
    """The name of the second array of a scale that is given as a pair."""
    return f"{name}[1]"


def element_of(stored: Element, mode: Scaling) -> Element:
    """What an array of this dtype holds, in this mode."""
    return E2M1 if mode.is_micro and stored in (U8, E2M1_PAIRS) else stored


def packing_of(element: Element) -> int:
    """How many such values one element of an array holds."""
    return max(U8.bits // element.bits, 1)


def check_element(name: str, element: Element, mode: Scaling) -> None:
    """A micro mode takes only some elements, and e2m1 no other mode."""
    if mode.is_micro and element not in MICRO_ELEMENTS[mode]:
        raise TypeError(
            f"{name} is {element}, but mode {mode!r} takes {listed(MICRO_ELEMENTS[mode])}. "
            "An array holds e2m1 as uint8, two values to a byte."
        )
    if element in (E2M1, E2M1_PAIRS) and not mode.is_micro:
        raise TypeError(
            f"{name} is e2m1, which needs the mode '1x16' (NVFP4) or '1x32' (MXFP4), not {mode!r}"
        )
    if element is U8:
        raise TypeError(
            f"{name} is uint8, which mode {mode!r} does not take. In the mode '1x16' (NVFP4) or "
            "'1x32' (MXFP4), uint8 holds e2m1."
        )


def block_scale(name: str, scale: View | None, mode: Scaling) -> View:
    """The scale of the blocks, in the type that its bytes have."""
    if scale is None:
        raise ValueError(f"{name} is in mode {mode!r}, but has no scale")
    if scale.dtype not in (mode.element, U8):
        pair = " They come first in a pair, before the one float32." if mode is NV else ""
        raise TypeError(
            f"the scale of {name} has dtype {scale.dtype}, but in mode {mode!r} the blocks' scales "
            f"are {mode.element}, or its bits as uint8.{pair}"
        )
    return scale._replace(dtype=mode.element)


def check_given_whole(name: str, scale: View) -> None:
    """For values that are still to be quantised to NVFP4."""
    if scale.size != 1:
        raise ValueError(f"{name} has shape {scale.shape}, but {ONLY_THE_WHOLE}")


def whole_scale(name: str, whole: View, shape: Shape, mode: Scaling) -> tuple[Scaling, View]:
    """NVFP4's second scale and its scaling, for an operand `[..., rows, k]`.

    It may differ between matrices, or between rows, as in a gate and its `up` that were quantised
    apart. Its axes are the operand's first ones, so that no shape has two meanings.
    """
    if mode is not NV:
        raise TypeError(f"the scale of {name} is a pair, which only mode '1x16' has, not {mode!r}")
    if whole.dtype not in SCALES:
        raise TypeError(
            f"the second scale of {name} has dtype {whole.dtype}, but needs {listed(SCALES)}"
        )
    if whole.size == 1:
        return TENSOR, whole.regroup((1, 1))
    of_matrices, of_rows = shape[:-2], shape[:-1]
    if whole.shape == of_rows:
        return VECTOR, whole.regroup((*of_rows, 1))
    if whole.shape == of_matrices:
        return VECTOR, whole.regroup((*of_matrices, 1, 1)).broadcast((*of_rows, 1))
    stacked = f", the shape {of_matrices} for one to each matrix" if of_matrices else ""
    raise ValueError(
        f"the second scale of {name} has shape {whole.shape}, but needs one element{stacked}, or "
        f"the shape {of_rows} for one to each run of k"
    )
