"""The scales of a quantised product."""

import dataclasses
import operator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ltbind import lt
from ltbind._formats.elements import U8
from ltbind._formats.scalings import MODES, TENSOR, TENSORS, Modes, Scaling
from ltbind._product.describe_microscaled import whole_of
from ltbind._product.routes.cublaslt import modes as library_modes
from ltbind._runtime import arrays as _arrays
from ltbind._runtime.arrays.kind import Kind, Roles
from ltbind._runtime.plan import arguments
from ltbind._runtime.plan.collect import Names, collect

SLOTS = ("a", "b", "c", "d", "amax")
PAIR = (tuple, list)  # the types of NVFP4's two scales
# What needs `named_arrays`. One test for both keeps the path of a plain scale short.
NOT_ONE_ARRAY = (*PAIR, np.generic)

_POINTERS = {
    "a": "A_SCALE_POINTER",
    "b": "B_SCALE_POINTER",
    "c": "C_SCALE_POINTER",
    "d": "D_SCALE_POINTER",
    "amax": "AMAX_D_POINTER",
}


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class ScaleSet:
    """Scales of the operands' kind, in float32, bfloat16, float16 or e8m0. A missing one is 1.

    An operand's value is its stored value times its scale. The result is multiplied by `d` before
    it is narrowed, and `amax` receives its largest magnitude before that, in float32.

    Shapes for `a[m, k] @ b[k, n]`, with block counts rounded up and any further axes of length 1:

    - "tensor": one element
    - "vector": `[m]` and `[n]`
    - "1x128": `[m, k/128]` and `[k/128, n]`
    - "128x128": `[m/128, k/128]` and `[k/128, n/128]`
    - "1x32" (MXFP8, MXFP4): `[m, k/32]` and `[k/32, n]`, in e8m0
    - "1x16" (NVFP4): a pair, of `[m, k/16]` or `[k/16, n]` in e4m3, and one float32

    In the last two, uint8 stands for those scales' bits, and an operand of uint8 is e2m1.
    """

    __module__ = "ltbind"

    a: Any = None
    b: Any = None
    c: Any = None
    d: Any = None
    amax: Any = None
    a_mode: str = "tensor"
    b_mode: str = "tensor"

    def __init__(
        self,
        a: Any = None,
        b: Any = None,
        c: Any = None,
        d: Any = None,
        amax: Any = None,
        a_mode: str = "tensor",
        b_mode: str = "tensor",
    ) -> None:
        # A training step makes three. Writing to the dict of the frozen object, and knowing the
        # usual parts at once, saves each 2 us.
        modes = arguments.mode("a_mode", a_mode), arguments.mode("b_mode", b_mode)
        are_plain = not (isinstance(a, NOT_ONE_ARRAY) or isinstance(b, NOT_ONE_ARRAY))
        if not are_plain:
            a, b = as_array(a), as_array(b)
        fields = vars(self)
        fields.update(a=a, b=b, c=c, d=d, amax=amax, a_mode=modes[0].name, b_mode=modes[1].name)
        if c is not None or d is not None:
            fields.update(c=as_array(c), d=as_array(d))
        elif amax is None and a is not None and b is not None and are_plain:
            fields["_parts"] = ScaleParts(("scales.a", "scales.b"), modes, (a, b))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached_property
    def _parts(self) -> "ScaleParts":
        arrays: list[Any] = []
        names = collect(
            (),
            arrays,
            *named_arrays("scales.a", self.a),
            *named_arrays("scales.b", self.b),
            ("scales.c", self.c),
            ("scales.d", self.d),
            ("scales.amax", self.amax),
        )
        return ScaleParts(names, (MODES[self.a_mode], MODES[self.b_mode]), tuple(arrays))

    @property
    def is_empty(self) -> bool:
        """Whether no scale and no `amax` is set."""
        return not self._parts.arrays

    def replace(self, **changes: Any) -> "ScaleSet":
        """A copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    def apply(self, desc: Any) -> None:
        """Write the scales that are set, and their modes, into a cuBLASLt matmul descriptor.

        This is low-level: int addresses are accepted, `a` and `b` are the C library's A and B,
        and nothing is rearranged. So the scales of "1x32" and "1x16" must be in the library's
        tiles already, and NVFP4's float32 goes into alpha. The descriptor keeps the arrays alive.
        """
        modes = {"a": MODES[self.a_mode], "b": MODES[self.b_mode]}
        values: dict[str, Any] = {}
        for slot, attribute in _POINTERS.items():
            scale = getattr(self, slot)
            if scale is None:
                continue
            values[attribute] = _pointer(f"scales.{slot}", scale, modes.get(slot, TENSOR))
            if slot in modes:
                values |= library_modes.attribute(modes[slot], slot)
        for attribute, value in values.items():
            lt.matmul_desc_set_attribute(desc, lt.MatmulDescAttribute[attribute.upper()], value)


class ScaleParts(NamedTuple):
    """The arrays of a ScaleSet that are set, with their names."""

    names: Names
    modes: Modes
    arrays: tuple[Any, ...]


NO_SCALES = ScaleParts(names=(), modes=TENSORS, arrays=())


def as_array(scale: Any) -> Any:
    """NumPy gives a scalar for `1 / scale`."""
    return np.asarray(scale) if isinstance(scale, np.generic) else scale


def named_arrays(name: str, scale: Any) -> tuple[tuple[str, Any], ...]:
    """For `collect`: the one array of a scale, or both of a pair."""
    if not isinstance(scale, PAIR):
        return ((name, as_array(scale)),)
    if len(scale) != 2 or scale[0] is None:
        raise TypeError(
            f"{name} is a {type(scale).__name__} of {len(scale)}, but needs an array or, in mode "
            "'1x16', a pair of arrays: the blocks' scales and one float32"
        )
    blocks, whole = scale
    return (name, blocks), (whole_of(name), as_array(whole))


def parts_of(scales: Any) -> ScaleParts:
    if not isinstance(scales, ScaleSet):
        raise TypeError(f"scales must be an ltbind.ScaleSet, not {type(scales).__name__}")
    return scales._parts


class _Emulated:
    """A NumPy array, which in the emulator is on the device, in a form that `lt` takes."""

    def __init__(self, array: Any) -> None:
        self._array = array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"data": self._array.__array_interface__["data"]}


def _pointer(name: str, scale: Any, mode: Scaling) -> Any:
    """An address, or an array for the descriptor to keep."""
    if isinstance(scale, PAIR):
        raise TypeError(
            f"{name} is a pair, but the library has no attribute for NVFP4's float32. Give the "
            "blocks' scales alone, and multiply alpha by it."
        )
    if isinstance(scale, int | np.integer) and not isinstance(scale, bool):
        address = operator.index(scale)
        if not 0 <= address < 1 << 64:
            raise ValueError(f"{name}={address} is not an address")
        return address
    kind = _arrays.kind_of((name,), (scale,))
    if not isinstance(kind, Kind):
        raise TypeError(f"{name} is {kind.title}, but apply() needs a GPU array or an address")
    dtype = kind.describe(name, scale).dtype
    if dtype is not mode.element and not (mode.is_micro and dtype is U8):
        raise TypeError(f"{name} has dtype {dtype}, but the library reads {mode.element}")
    kind.check(Roles((name,)), [scale])
    return _Emulated(scale) if isinstance(scale, np.ndarray) else scale
